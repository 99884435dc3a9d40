"""What each layer costs: measured one layer at a time on stand-in weights, or estimated from its shapes."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import fx, nn

from accel.common import devices
from accel.costs.timing import Laps
from accel.parallel.pipeline.graph.batches import FlatBatch
from accel.parallel.pipeline.graph.cuts import CutGraph, Layer
from accel.parallel.pipeline.graph.subgraphs import Subgraph, slots_at

Forward = Callable[[], Sequence[torch.Tensor]]
Pricing = Callable[[Forward, int], tuple[float, float]]
"""From a layer's forward pass and the bytes that it moves, to its forward and backward seconds."""

_REPEATS = 3
_SECONDS_PER_LAYER = 1e-5
"""In an estimate, what even the smallest layer takes."""


@dataclass(frozen=True)
class Rates:
    """For estimates. What matters most is how layers compare, not the absolute rates."""

    flops: float
    bytes_per_second: float


HOST_RATES = Rates(flops=5e10, bytes_per_second=1e10)
ACCELERATOR_RATES = Rates(flops=1e14, bytes_per_second=1e12)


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
        rates: Rates,
    ) -> None:
        self._graph = graph
        self._device = device
        self._amp_dtype = amp_dtype
        self._rates = rates
        self._parts = [Subgraph(graph, layer.start, layer.stop) for layer in layers]
        self._works = [_describe_work(graph.nodes[layer.start : layer.stop]) for layer in layers]
        self._state: Mapping[str, torch.Tensor] = dict(model.named_parameters()) | dict(model.named_buffers())

    def measure(self, batch: FlatBatch) -> list[LayerCost]:
        """Layers that do the same work share one median, so that a slow moment doesn't move a cut between them."""
        costs = self._walk(batch, self._time)

        # What a layer keeps for the backward pass tells whether a gradient goes through it.
        kinds = [(work, cost.activation_bytes) for work, cost in zip(self._works, costs, strict=True)]
        alike = defaultdict(list)
        for kind, cost in zip(kinds, costs, strict=True):
            alike[kind].append(cost)

        smoothed = []
        for kind, cost in zip(kinds, costs, strict=True):
            forward = median(other.forward for other in alike[kind])
            backward = median(other.backward for other in alike[kind])
            smoothed.append(replace(cost, forward=forward, backward=backward))
        return smoothed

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
            return passes / self._rates.bytes_per_second

        # Larger than the cache, as a model's weights are.
        elements = 1 << (22 if devices.is_host(self._device) else 24)
        weights, gradients = torch.zeros(2, elements, device=self._device)
        laps = Laps(self._device)
        for _ in range(_REPEATS):
            with laps.timing():
                weights.add_(gradients)
        return passes * min(laps.seconds()) / weights.nbytes

    def _walk(self, batch: FlatBatch, price: Pricing) -> list[LayerCost]:
        """Run each layer on the outputs of the one before, with only its own weights in memory."""
        sizes = self._graph.capture.bind(batch)
        assert sizes is not None

        costs = []
        crossing: Sequence[torch.Tensor] = []
        for part in self._parts:
            state = {name: self._stand_in(self._state[name]) for name in part.state_names}
            inputs = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in crossing]
            arguments = part.arguments(state.__getitem__, batch.tensors, sizes, self._device)
            forward = partial(self._forward, part, [*inputs, *arguments])

            crossing, kept_bytes = _with_saved_bytes(forward, list(state.values()))
            # The reading of a matrix is in the price of its product.
            vector_bytes = sum(tensor.nbytes for tensor in state.values() if tensor.dim() == 1)
            forward_seconds, backward_seconds = price(forward, kept_bytes + vector_bytes)
            input_bytes = sum(slot.nbytes for slot in slots_at(self._graph, part.start, sizes))
            costs.append(LayerCost(forward_seconds, backward_seconds, kept_bytes, input_bytes))
        return costs

    def _forward(self, part: Subgraph, arguments: list[Any]) -> Sequence[torch.Tensor]:
        with torch.autocast(self._device.type, self._amp_dtype) if self._amp_dtype else nullcontext():
            return part.module(*arguments)

    def _stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        """A weight's real values may be in shards on other ranks. A buffer's may be indices, and so are kept."""
        if not isinstance(tensor, nn.Parameter) and not tensor.is_meta:
            return tensor.to(self._device, copy=True)
        fill = 0.01 if tensor.is_floating_point() else 0
        stand_in = torch.full(tensor.shape, fill, dtype=tensor.dtype, device=self._device)
        return stand_in.requires_grad_(tensor.requires_grad)

    def _time(self, forward: Forward, moved_bytes: int) -> tuple[float, float]:
        forwards = Laps(self._device)
        backwards = Laps(self._device)
        for _ in range(_REPEATS):
            with forwards.timing():
                outputs = forward()
            roots = [output for output in outputs if output.grad_fn]
            gradients = [torch.full_like(root, 1e-3) for root in roots]
            with backwards.timing():
                torch.autograd.backward(roots, gradients)

        # All backward passes but the first add to existing gradients, as those of microbatches do.
        return median(forwards.seconds()), median(backwards.seconds()[1:])

    def _count(self, forward: Forward, moved_bytes: int) -> tuple[float, float]:
        from torch.utils.flop_counter import FlopCounterMode

        uncounted = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops}
        with FlopCounterMode(display=False, custom_mapping=uncounted) as counter, torch.no_grad():
            forward()

        computing = _known(counter.get_total_flops()) / self._rates.flops
        moving = 2 * moved_bytes / self._rates.bytes_per_second  # read, and written
        seconds = computing + moving + _SECONDS_PER_LAYER
        return seconds, 2 * seconds


def _attention_flops(query: Sequence[int], key: Sequence[int], *args: Any, **kwargs: Any) -> int:
    """Two products. Both shapes are (rows, heads, length, head size)."""
    return 4 * math.prod(query) * key[-2]


def _describe_work(nodes: Sequence[fx.Node]) -> str:
    """The same for runs of the same operations on tensors of the same shapes."""

    def describe(source: fx.Node) -> Any:
        value = source.meta.get("val")
        return (value.shape, value.dtype, value.requires_grad) if torch.is_tensor(value) else source.target

    return repr([(node.target, fx.node.map_arg((node.args, node.kwargs), describe)) for node in nodes])


def _with_saved_bytes(forward: Forward, weights: list[torch.Tensor]) -> tuple[Sequence[torch.Tensor], int]:
    """The outputs, and the bytes other than weights that the pass keeps for its backward pass."""
    kept: set[torch.UntypedStorage] = set()

    def note(tensor: torch.Tensor) -> None:
        kept.add(tensor.untyped_storage())

    def never_unpacked(_: None) -> torch.Tensor:
        raise AssertionError("this pass has no backward pass")

    with torch.autograd.graph.saved_tensors_hooks(note, never_unpacked):
        outputs = forward()

    activations = kept - {weight.untyped_storage() for weight in weights}
    return outputs, sum(_known(storage.nbytes()) for storage in activations)


def _known(size: Any) -> int:
    """A size that depends on the batch's values counts as nothing in an estimate."""
    return size if isinstance(size, int) else 0
