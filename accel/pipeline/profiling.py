"""What each layer costs: measured one layer at a time on stand-in weights, or estimated from its shapes."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

import torch
from torch import fx, nn

from accel.common import devices
from accel.pipeline.capture import FlatBatch
from accel.pipeline.graph import CutGraph, Layer
from accel.pipeline.stages import Subgraph, slots_at

_REPEATS = 3
# For estimates. What matters most is how layers compare, not the absolute rates.
_HOST_RATES = (5e10, 1e10)
_ACCELERATOR_RATES = (1e14, 1e12)


@dataclass(frozen=True)
class LayerCost:
    """For one microbatch."""

    forward: float
    backward: float
    activation_bytes: float
    input_bytes: float
    """What crosses the cut before the layer."""


class Profiler:
    def __init__(
        self,
        graph: CutGraph,
        layers: Sequence[Layer],
        model: nn.Module,
        device: torch.device,
        amp_dtype: torch.dtype | None,
    ) -> None:
        self._graph, self._device, self._amp_dtype = graph, device, amp_dtype
        self._parts = [Subgraph(graph, layer.start, layer.stop) for layer in layers]
        self._works = [_describe_work(graph.nodes[layer.start : layer.stop]) for layer in layers]
        self._state: Mapping[str, torch.Tensor] = dict(model.named_parameters()) | dict(model.named_buffers())
        self._rates = _HOST_RATES if devices.is_host(device) else _ACCELERATOR_RATES

    def measure(self, batch: FlatBatch) -> list[LayerCost]:
        """Layers that do the same work share one median, so that a slow moment doesn't move a cut between them."""
        costs, alike = self._walk(batch, self._time), defaultdict(list)
        # What a layer keeps for the backward pass tells whether a gradient goes through it.
        works = [(work, cost.activation_bytes) for work, cost in zip(self._works, costs, strict=True)]
        for work, cost in zip(works, costs, strict=True):
            alike[work].append(cost)
        medians = {
            work: {side: median(getattr(cost, side) for cost in group) for side in ("forward", "backward")}
            for work, group in alike.items()
        }
        return [replace(cost, **medians[work]) for work, cost in zip(works, costs, strict=True)]

    def estimate(self, batch: FlatBatch) -> list[LayerCost]:
        """From operation counts, with nothing allocated."""
        from torch._subclasses import FakeTensorMode
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        with FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()):
            return self._walk(batch, self._count)

    def update_seconds_per_byte(self, optimizer_states: int, is_measured: bool) -> float:
        """An optimizer step reads the gradient twice, and reads and writes the weight and each state."""
        passes = 2 + optimizer_states
        if not is_measured:
            return passes / self._rates[1]
        weights, gradients = torch.zeros(2, 1 << 22, device=self._device)
        return passes * min(self._seconds(lambda: weights.add_(gradients))[1] for _ in range(_REPEATS)) / weights.nbytes

    def _walk(self, batch: FlatBatch, cost: Callable[..., tuple[float, float]]) -> list[LayerCost]:
        sizes, costs = self._graph.capture.bind(batch), []
        assert sizes is not None
        crossing: Sequence[torch.Tensor] = []
        for part in self._parts:
            state = {name: self._stand_in(self._state[name]) for name in part.state_names}
            crossing = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in crossing]
            arguments = [*crossing, *part.arguments(state.__getitem__, batch.tensors, sizes, self._device)]

            def forward(part: Subgraph = part, arguments: list[Any] = arguments) -> tuple[torch.Tensor, ...]:
                with torch.autocast(self._device.type, self._amp_dtype) if self._amp_dtype else nullcontext():
                    return part.module(*arguments)

            crossing, kept = _with_saved_bytes(forward, list(state.values()))
            received = sum(slot.numel * slot.dtype.itemsize for slot in slots_at(self._graph, part.start, sizes))
            costs.append(
                LayerCost(*cost(forward, kept + sum(t.nbytes for t in state.values() if t.dim() == 1)), kept, received)
            )
        return costs

    def _stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, nn.Parameter) or tensor.is_meta:  # the real values may be in shards on other ranks
            value = torch.full(
                tensor.shape, 0.01 if tensor.is_floating_point() else 0, dtype=tensor.dtype, device=self._device
            )
            return value.requires_grad_(tensor.requires_grad)
        return tensor.to(self._device, copy=True)

    def _time(self, forward: Callable[[], Sequence[torch.Tensor]], moved_bytes: int) -> tuple[float, float]:
        forwards, backwards = [], []
        for _ in range(_REPEATS):  # all but the first add to existing gradients, as microbatches do
            outputs, seconds = self._seconds(forward)
            roots = [output for output in outputs if output.grad_fn]
            gradients = [torch.full_like(root, 1e-3) for root in roots]
            forwards.append(seconds)
            backwards.append(self._seconds(lambda: torch.autograd.backward(roots, gradients))[1])  # noqa: B023
        return median(forwards), median(backwards[1:])

    def _count(self, forward: Callable[[], Any], moved_bytes: int) -> tuple[float, float]:
        from torch.utils.flop_counter import FlopCounterMode

        def attention(query: Sequence[int], key: Sequence[int], *args: Any, **kwargs: Any) -> int:
            return 4 * math.prod(query) * key[-2]

        extra = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention}
        with FlopCounterMode(display=False, custom_mapping=extra) as counter, torch.no_grad():
            forward()
        seconds = _hint(counter.get_total_flops()) / self._rates[0] + 2 * moved_bytes / self._rates[1] + 1e-5
        return seconds, 2 * seconds

    def _seconds(self, action: Callable[[], Any]) -> tuple[Any, float]:
        devices.synchronize(self._device)
        start = time.perf_counter()
        result = action()
        devices.synchronize(self._device)
        return result, time.perf_counter() - start


def _describe_work(nodes: Sequence[fx.Node]) -> str:
    """The same for runs of the same operations on tensors of the same shapes."""

    def describe(source: fx.Node) -> Any:
        value = source.meta.get("val")
        return (value.shape, value.dtype, value.requires_grad) if torch.is_tensor(value) else source.target

    return repr([(node.target, fx.node.map_arg((node.args, node.kwargs), describe)) for node in nodes])


def _with_saved_bytes(forward: Callable[[], Any], weights: list[torch.Tensor]) -> tuple[Any, int]:
    """The outputs, and the bytes other than weights that the pass keeps for its backward pass."""
    kept: set[torch.UntypedStorage] = set()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.add(tensor.untyped_storage()), lambda _: None):  # type: ignore[arg-type,return-value]
        outputs = forward()
    return outputs, sum(_hint(storage.nbytes()) for storage in kept - {weight.untyped_storage() for weight in weights})


def _hint(size: Any) -> int:
    """A size that depends on the batch's values counts as nothing in an estimate."""
    return size if isinstance(size, int) else 0
