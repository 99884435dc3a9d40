"""The check of frozen weights in four bits. It is among the checks where bitsandbytes is installed."""

import importlib.util

import torch
from torch import nn

from accel.checkpoint.sources import open_saved
from accel.common import nf4
from accel.common.ranks import Ranks
from accel.testing.bench import Bench, check
from accel.testing.task import SEED, WIDTH, Reference, TiedModel, make_rows
from accel.transforms.frozen import hold_downcast


class _Experts(nn.Module):
    holds_experts = True

    def __init__(self, count: int) -> None:
        super().__init__()
        self.num_experts = count
        self.weight = nn.Parameter(torch.randn(count, nf4.BLOCK, nf4.BLOCK) / 8)

    def forward(self, tokens: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        shares = weights.new_zeros(len(tokens), self.num_experts).scatter(1, chosen, weights)
        return (torch.bmm(tokens.expand(self.num_experts, -1, -1), self.weight) * shares.T[..., None]).sum(0)


class _FrozenLayers(nn.Module):
    """For a block's `down`. Two tensor-parallel ranks cut `first` between blocks of NF4, and `last` through one."""

    def __init__(self, experts: int) -> None:
        super().__init__()
        self.trained = nn.Linear(13, 2 * nf4.BLOCK)
        self.first = nn.Linear(2 * nf4.BLOCK, nf4.BLOCK)
        self.second = nn.Linear(nf4.BLOCK, nf4.BLOCK)
        self.experts = _Experts(experts)
        self.last = nn.Linear(nf4.BLOCK, WIDTH)
        self._count = experts

    def matrices(self) -> list[nn.Parameter]:
        return [self.get_parameter(f"{name}.weight") for name in ("first", "second", "experts", "last")]

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        tokens = self.second(self.first(self.trained(hidden)).tanh()).flatten(0, -2)
        scores, chosen = tokens[:, : self._count].topk(2)
        output: torch.Tensor = self.last(tokens + self.experts(tokens, chosen, scores.softmax(-1)))
        return output.view(*hidden.shape[:-1], WIDTH)


class _Quantized(TiedModel):
    """Its frozen matrices are packed, or else are floats that bitsandbytes has rounded."""

    def __init__(self, experts: int, is_packed: bool) -> None:
        torch.manual_seed(SEED)
        super().__init__()
        for block in self.blocks:
            block.down = layers = _FrozenLayers(experts)
            matrices = [weight.requires_grad_(False) for weight in layers.matrices()]
            if is_packed:
                hold_downcast(layers, dict.fromkeys(layers.matrices(), nf4.PACKED))
                continue
            for weight in matrices:
                codes, state = nf4.library().quantize_4bit(weight.data, blocksize=64, quant_type="nf4")
                weight.data = nf4.library().dequantize_4bit(codes, state)

    def tensor_parallel_plan(self) -> dict[str, str]:
        return {
            "blocks.*.down.first": "rowwise_split_input",
            "blocks.*.down.second": "colwise_gather_output",
            "blocks.*.down.last": "rowwise_split_input",
        }


def four_bits(bench: Bench) -> None:
    """Frozen weights in NF4 give the training of their rounded values, across a resume, and are saved as those."""
    rows = make_rows(15)
    experts = min(2 * bench.job.world_size, nf4.BLOCK)
    frozen = [r"down\.(first|second|experts|last)\.weight"]
    reference = Reference(frozen=frozen, build=lambda: _Quantized(experts, is_packed=False)).train(rows, 5)
    for steps in (2, None):
        bench.trainer(rows, model=_Quantized(experts, is_packed=True), max_steps=steps).train()
    bench.expect_close("loss of step", bench.logged("loss"), reference.losses)
    bench.expect_close("gradient norm of step", bench.logged("grad_norm"), reference.norms)
    Ranks().barrier()
    bench.expect_close("weights", open_saved([bench.folder / "run"]).weights.state_dict(), reference.model.state_dict())


if importlib.util.find_spec("bitsandbytes"):
    check(four_bits)
