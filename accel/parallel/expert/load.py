"""Measuring how evenly a training step's tokens are spread over the experts, on any backend.

Each call of a layer's experts counts its tokens on the device, and starts a copy of the counts to the host. Those have
arrived when the trainer has read the step's loss, so nothing waits for them.
"""

from itertools import accumulate
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from accel.common import devices
from accel.common.ranks import Ranks
from accel.data.microbatches import running_keys
from accel.transforms.experts import find_experts


class ExpertLoad:
    """Construct it before the model is wrapped. For a model without experts it does nothing."""

    calls: ClassVar[list[tuple[int, Tensor]] | None] = None
    """During a step: for each call, the number of its layer's first expert among all, and each expert's tokens."""

    def __init__(self, model: nn.Module) -> None:
        layers = find_experts(model)
        self._sizes = [layer.count for layer in layers]
        for layer, start in zip(layers, accumulate(self._sizes, initial=0), strict=False):
            if "expert_range" not in vars(layer.module):  # an earlier trainer may have had the same model
                layer.module.register_forward_pre_hook(_count_choices)
            # As numbers, they would have `torch.compile` make a graph for each block.
            vars(layer.module)["expert_range"] = torch.tensor([start, layer.count], device=devices.HOST)

    def before_step(self) -> None:
        ExpertLoad.calls = []

    def after_step(self) -> dict[str, float]:
        """Collective, once the step's loss has been read. Return the metrics of the step's tokens on all ranks."""
        calls, ExpertLoad.calls = ExpertLoad.calls or [], None
        if not self._sizes:
            return {}
        tokens = torch.zeros(sum(self._sizes), dtype=torch.int64, device=devices.HOST)
        for start, counts in calls:
            tokens[start : start + len(counts)] += counts
        if (ranks := Ranks()).size > 1:
            dist.all_reduce(tokens, group=ranks.group)

        # A reference model or a teacher, which runs without gradients, has counted nothing.
        layers = [counts.double() for counts in tokens.split(self._sizes) if counts.any()]
        if not layers:
            return {}
        return {
            "expert_load": max(float(counts.max() / counts.mean()) for counts in layers),
            "idle_experts": float((torch.cat(layers) == 0).double().mean()),
        }


def _count_choices(module: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if not torch.is_grad_enabled() or len(args) < 2:
        return None
    return args[0], _counted(args[1], module.expert_range), *args[2:]


@torch.library.custom_op("accel::count_choices", mutates_args=())
def _counted(chosen: Tensor, expert_range: Tensor) -> Tensor:
    """Return a copy of `chosen`. As an operator whose result is used, it stays in a compiled graph, and whole."""
    is_recomputed = torch._C._current_graph_task_id() != -1
    if ExpertLoad.calls is not None and running_keys() and not is_recomputed:  # a dummy microbatch has no keys
        start, count = expert_range.tolist()
        choices = chosen.flatten().clamp(0, count)  # a number after the last stands for no expert
        counts = choices.new_zeros(count + 1).index_add_(0, choices, torch.ones_like(choices))
        ExpertLoad.calls.append((start, counts[:count].to(devices.HOST, non_blocking=True)))
    return chosen.clone()


@_counted.register_fake
def _counted_fake(chosen: Tensor, expert_range: Tensor) -> Tensor:
    return torch.empty_like(chosen)
