"""A model under a deployment: its captures, each cut into the same chunks."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import nn

from accel.common.errors import ConfigurationError
from accel.pipeline.capture import FlatBatch
from accel.pipeline.graph import Anchor, CutGraph
from accel.pipeline.planner import cut_graph
from accel.pipeline.stages import Sizes, Slot, Subgraph, slots_at

logger = logging.getLogger("accel.pipeline")

_MANY_CAPTURES = 16
_MOST_CAPTURES = 64
_MOST_SHAPES = 4096


class Variant:
    """One capture. `cut` must be called before its chunks are asked for."""

    def __init__(self, graph: CutGraph) -> None:
        self.graph = graph
        self.bounds: list[int] = []
        self._chunks: dict[int, Subgraph] = {}

    def cut(self, anchors: Sequence[Anchor]) -> None:
        """A cut whose parameter this graph doesn't use falls together with the next, and leaves a chunk empty."""
        bounds = [len(self.graph.nodes) - 1]
        for anchor in reversed(anchors):
            bounds.append(min(self.graph.anchors.get(anchor, bounds[-1]), bounds[-1]))
            if not self.graph.can_cut(bounds[-1]):
                raise ConfigurationError(
                    f"The pipeline can't cut this batch's graph before {anchor[0]}. Set split_points."
                )
        self.bounds = [0, *bounds[:0:-1], len(self.graph.nodes)]

    def chunk(self, index: int) -> Subgraph:
        if index not in self._chunks:
            self._chunks[index] = Subgraph(self.graph, *self.bounds[index : index + 2])
        return self._chunks[index]

    @cached_property
    def state_names(self) -> list[list[str]]:
        """The parameters and saved buffers that each chunk uses."""
        return [self.graph.state_in(start, stop) for start, stop in zip(self.bounds, self.bounds[1:], strict=False)]


@dataclass(frozen=True)
class Bound:
    """A variant with the sizes of one batch."""

    variant: Variant
    sizes: Sizes
    _slots: dict[int, list[Slot]]

    def slots(self, cut: int) -> list[Slot]:
        """What enters chunk number `cut`."""
        if cut not in self._slots:
            self._slots[cut] = slots_at(self.variant.graph, self.variant.bounds[cut], self.sizes)
        return self._slots[cut]


class Program:
    """Captures again only for what a graph can't express: another mode, other constants, or a size of 1."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model, self._device = model, device
        self.amp_dtype: torch.dtype | None = None
        self.anchors: list[Anchor] | None = None
        self.captures = 0
        self._variants: list[tuple[object, Variant]] = []
        self._bound: dict[object, Bound] = {}

    def bind(self, batch: FlatBatch) -> Bound:
        kind = (tuple(module.training for module in self._model.modules()), self.amp_dtype, batch.signature)
        key = (kind, tuple(tensor.shape for tensor in batch.tensors))
        if key not in self._bound:
            if len(self._bound) >= _MOST_SHAPES:
                self._bound.clear()
            self._bound[key] = self._find(kind, batch) or self._capture(kind, batch)
        bound = self._bound[key]
        if self.anchors is not None and not bound.variant.bounds:
            bound.variant.cut(self.anchors)
        return bound

    def _find(self, kind: object, batch: FlatBatch) -> Bound | None:
        for its_kind, variant in self._variants:
            if its_kind == kind and (sizes := variant.graph.capture.bind(batch)) is not None:
                return Bound(variant, sizes, {})
        return None

    def _capture(self, kind: object, batch: FlatBatch) -> Bound:
        mode = "training" if self._model.training else "evaluation"
        logger.info("Capturing the model for %s, on shapes %s.", mode, [list(tensor.shape) for tensor in batch.tensors])
        variant = Variant(cut_graph(self._model, batch, self._device, self.amp_dtype))
        self.captures += 1
        if self.captures == _MANY_CAPTURES:
            logger.warning(
                "The model keeps having to be captured again, which is slow. Its forward pass loops over a dimension "
                "of the batch, or takes an argument that is not a tensor and changes. Pad to one size, "
                "or pass a tensor."
            )
        if len(self._variants) >= _MOST_CAPTURES:
            self._variants.pop()
            self._bound.clear()
        self._variants.append((kind, variant))
        sizes = variant.graph.capture.bind(batch)
        assert sizes is not None, "a graph holds for the batch that it was captured on"
        return Bound(variant, sizes, {})
