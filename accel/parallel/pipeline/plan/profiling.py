"""What each layer costs: measured one layer at a time on stand-in weights, or estimated from its shapes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import fx, nn

from accel.costs.layers import LayerCost
from accel.costs.passes import Forward, PassSeconds, estimate_passes, time_passes, with_activation_bytes
from accel.costs.rates import Rates
from accel.parallel.pipeline.graph.batches import FlatBatch
from accel.parallel.pipeline.graph.cuts import CutGraph, Layer
from accel.parallel.pipeline.graph.subgraphs import Subgraph, slots_at

_MOST_TIMED_OF_A_KIND = 5


@dataclass(frozen=True)
class _Trial:
    """A layer that has run once, and can run again."""

    forward: Forward
    activation_bytes: int
    input_bytes: int
    vector_bytes: int
    """Of its weights of one dimension. The reading of a matrix is in the price of its product."""


class Profiler:
    def __init__(
        self,
        graph: CutGraph,
        layers: Sequence[Layer],
        model: nn.Module,
        device: torch.device,
        amp_dtype: torch.dtype | None,
    ) -> None:
        self._graph = graph
        self._device = device
        self._amp_dtype = amp_dtype
        self._parts = [Subgraph(graph, layer.start, layer.stop) for layer in layers]
        self._works = [_describe_work(graph.nodes[layer.start : layer.stop]) for layer in layers]
        self._state: Mapping[str, torch.Tensor] = dict(model.named_parameters()) | dict(model.named_buffers())

    def measure(self, batch: FlatBatch) -> list[LayerCost]:
        """Layers that do the same work share one median, so that a slow moment doesn't move a cut between them."""
        timings: dict[object, list[PassSeconds]] = defaultdict(list)
        layers = []
        for work, trial in zip(self._works, self._trials(batch), strict=True):
            # What a layer keeps for the backward pass tells whether a gradient goes through it.
            alike = timings[work, trial.activation_bytes]
            if len(alike) < _MOST_TIMED_OF_A_KIND:
                alike.append(time_passes(trial.forward, self._device))
            layers.append((alike, trial.activation_bytes, trial.input_bytes))

        costs = []
        for alike, activation_bytes, input_bytes in layers:
            forward = median(seconds.forward for seconds in alike)
            backward = median(seconds.backward for seconds in alike)
            costs.append(LayerCost(forward, backward, activation_bytes, input_bytes))
        return costs

    def estimate(self, batch: FlatBatch, rates: Rates) -> list[LayerCost]:
        """From operation counts, with nothing allocated."""
        from torch._subclasses import FakeTensorMode
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        costs = []
        with FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()):
            for trial in self._trials(batch):
                seconds = estimate_passes(trial.forward, trial.activation_bytes + trial.vector_bytes, rates)
                costs.append(LayerCost(seconds.forward, seconds.backward, trial.activation_bytes, trial.input_bytes))
        return costs

    def deferrable(self, batch: FlatBatch, costs: Sequence[LayerCost]) -> list[LayerCost]:
        """Of each layer's costs, the backward seconds that a zero-bubble schedule can put off, and what it keeps."""
        sizes = self._graph.capture.bind(batch)
        assert sizes is not None
        layers = [(part.deferred(sizes), cost) for part, cost in zip(self._parts, costs, strict=True)]

        # A weight's product is as large as that of the forward pass, whose speed shows where little else is done.
        seconds_per_flop = min((cost.forward / size.flops for size, cost in layers if size.flops), default=0.0)
        deferrable = []
        for size, cost in layers:
            seconds = min(size.flops * seconds_per_flop, cost.backward)
            deferrable.append(LayerCost(forward=0.0, backward=seconds, activation_bytes=size.nbytes, input_bytes=0))
        return deferrable

    def _trials(self, batch: FlatBatch) -> Iterator[_Trial]:
        """Run each layer on the outputs of the one before, with only its own weights in memory."""
        sizes = self._graph.capture.bind(batch)
        assert sizes is not None

        crossing: Sequence[torch.Tensor] = []
        for part in self._parts:
            state = {name: self._stand_in(self._state[name]) for name in part.state_names}
            inputs = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in crossing]
            arguments = part.arguments(state.__getitem__, batch.tensors, sizes, self._device)
            forward = partial(self._forward, part, [*inputs, *arguments])

            crossing, activation_bytes = with_activation_bytes(forward, state.values())
            input_bytes = sum(slot.nbytes for slot in slots_at(self._graph, part.start, sizes))
            vector_bytes = sum(tensor.nbytes for tensor in state.values() if tensor.dim() == 1)
            yield _Trial(forward, activation_bytes, input_bytes, vector_bytes)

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


def _describe_work(nodes: Sequence[fx.Node]) -> str:
    """The same for runs of the same operations on tensors of the same shapes."""

    def describe(source: fx.Node) -> Any:
        value = source.meta.get("val")
        return (value.shape, value.dtype, value.requires_grad) if torch.is_tensor(value) else source.target

    return repr([(node.target, fx.node.map_arg((node.args, node.kwargs), describe)) for node in nodes])
