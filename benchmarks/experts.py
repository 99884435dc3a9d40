"""The bytes that expert parallelism and FSDP send in a step of a mixture: `python -m benchmarks.experts [--tiny]`."""

import tempfile
from collections import Counter
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
import transformers as hf
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from accel.common.ranks import Ranks
from accel.testing import run_distributed
from benchmarks.harness import Accel, parse_command
from benchmarks.mesh import LongRows

MIXTURE = {"hidden_size": 128, "moe_intermediate_size": 64, "num_experts": 64, "num_experts_per_tok": 4}
TINY_MIXTURE = {"hidden_size": 32, "moe_intermediate_size": 32, "num_experts": 32, "num_experts_per_tok": 2}
REST = {"num_hidden_layers": 2, "vocab_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
RANKS = 2
BACKENDS = {"FSDP": "torch_fsdp", "expert parallelism": {"type": "mesh", "expert_parallel": RANKS}}


class SentBytes(TorchDispatchMode):
    """Counts the bytes that leave this rank, from the arguments of each collective that reaches torch's dispatcher.

    An all-reduce is counted as a ring sends it. A collective that is not known here is an error.
    """

    def __init__(self):
        super().__init__()
        self.by_kind = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if "c10d" in operation.namespace:
            names = [argument.name for argument in operation._schema.arguments]
            kind, nbytes = _sent(operation._opname, dict(zip(names, args, strict=False)))
            self.by_kind[kind] += nbytes
        return operation(*args, **kwargs or {})


def _sent(name, arguments):
    group = dist.ProcessGroup.unbox(arguments["process_group"])
    ranks = group.size()
    inputs = next(value for key, value in arguments.items() if key.startswith("input") or key == "tensors")
    nbytes = sum(tensor.nbytes for tensor in tree_leaves(inputs))
    if "alltoall" in name:
        sizes = arguments["input_split_sizes"] or [1] * ranks
        return "all-to-all", nbytes * (1 - sizes[group.rank()] / max(sum(sizes), 1))
    if "allgather" in name or "all_gather" in name:
        return "all-gather", nbytes * (ranks - 1)
    if "reduce_scatter" in name:
        return "reduce-scatter", nbytes * (ranks - 1) / ranks
    if "allreduce" in name:
        return "all-reduce", 2 * nbytes * (ranks - 1) / ranks
    raise NotImplementedError(name)


@dataclass(frozen=True)
class RowEach(LongRows):
    rows = RANKS

    def config(self, accelerator):
        return super().config(accelerator) | {"data_loader": {"global_batch_size": RANKS, "batch_size": 1}}


def measure(folder, length, job):
    """For each backend: all ranks' bytes in the second step, by kind of collective; and on rank 0, the losses."""
    work = RowEach(folder, length, REST["vocab_size"])
    results = {}
    for name, backend in BACKENDS.items():
        run = Accel(work, backend)
        run.step()
        with SentBytes() as sent:
            run.step()
        results[name] = sum(map(Counter, Ranks().gather(sent.by_kind)), Counter()), [] if job.rank else run.losses()
    return results


def save_mixture(folder, sizes):
    torch.manual_seed(0)
    hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig(**sizes, **REST)).save_pretrained(folder)


def main():
    is_tiny = parse_command(__doc__).tiny
    sizes = TINY_MIXTURE if is_tiny else MIXTURE
    for length in [16] if is_tiny else [128, 512, 2048]:
        print(f"\nQwen3-MoE with {sizes['num_experts']} experts on {RANKS} ranks, {length} tokens a rank")
        with tempfile.TemporaryDirectory() as folder:
            save_mixture(folder, sizes)
            results = run_distributed(partial(measure, folder, length), RANKS, time_limit=600, device="cpu")[0]
        for name, (sent, losses) in results.items():
            share = sent.total() / results["FSDP"][0].total()
            kinds = ", ".join(f"{kind} {nbytes / 1e6:.2f}" for kind, nbytes in sent.most_common() if nbytes >= 5e3)
            print(f"  {name:<20}{sent.total() / 1e6:>7.2f} MB  {share:.2f}x  loss {losses[-1]:.6f}  ({kinds})")


if __name__ == "__main__":
    main()
