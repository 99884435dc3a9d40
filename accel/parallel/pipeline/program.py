"""A model under a deployment: its captures, each cut into the same chunks."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import nn

from accel.common.errors import ConfigurationError
from accel.parallel.pipeline.graph.batches import FlatBatch
from accel.parallel.pipeline.graph.cuts import Anchor, CutGraph
from accel.parallel.pipeline.graph.sizes import Sizes
from accel.parallel.pipeline.graph.subgraphs import Slot, Subgraph, slots_at

logger = logging.getLogger("accel.pipeline")

_MANY_CAPTURES = 16
_MOST_CAPTURES = 64
_MOST_SHAPES = 4096


@dataclass(frozen=True)
class _Mode:
    """What decides a graph, apart from the batch."""

    training: tuple[bool, ...]
    """Of each module: a frozen part may stay in evaluation mode while the rest trains."""
    amp_dtype: torch.dtype | None
    frozen: frozenset[str]


class Variant:
    """One capture. `cut` must be called before its chunks are asked for."""

    def __init__(self, graph: CutGraph, mode: _Mode, signature: str) -> None:
        self.graph = graph
        self.mode = mode
        self.bounds: list[int] = []
        """Chunk k is the nodes from `bounds[k]` to `bounds[k + 1]`."""

        self._signature = signature
        self._chunks: dict[int, Subgraph] = {}
        self._by_shapes: dict[object, Bound | None] = {}

    def bind(self, batch: FlatBatch) -> "Bound | None":
        """`None` if the graph doesn't hold for this batch."""
        if batch.signature != self._signature:
            return None
        shapes = tuple(tensor.shape for tensor in batch.tensors)
        if shapes not in self._by_shapes:  # sympy is slow
            if len(self._by_shapes) >= _MOST_SHAPES:
                self._by_shapes.clear()
            sizes = self.graph.capture.bind(batch)
            self._by_shapes[shapes] = None if sizes is None else Bound(self, sizes)
        return self._by_shapes[shapes]

    def cut(self, anchors: Sequence[Anchor]) -> None:
        """A cut whose parameter this graph doesn't use falls together with the next, and leaves a chunk empty."""
        cuts: list[int] = []
        cut = len(self.graph.nodes) - 1  # just before the output
        for anchor in reversed(anchors):
            cut = min(self.graph.anchors.get(anchor, cut), cut)
            if not self.graph.can_cut(cut):
                raise ConfigurationError(
                    f"The pipeline can't cut this batch's graph before {anchor[0]}. Set split_points."
                )
            cuts.insert(0, cut)
        self.bounds = [0, *cuts, len(self.graph.nodes)]

    def chunk(self, index: int) -> Subgraph:
        if index not in self._chunks:
            self._chunks[index] = Subgraph(self.graph, self.bounds[index], self.bounds[index + 1])
        return self._chunks[index]

    @cached_property
    def state_names(self) -> list[list[str]]:
        """The parameters and saved buffers that each chunk uses."""
        return [self.graph.state_in(start, stop) for start, stop in itertools.pairwise(self.bounds)]


@dataclass(frozen=True)
class Bound:
    """A variant with the sizes of one batch."""

    variant: Variant
    sizes: Sizes
    _slots: dict[int, list[Slot]] = field(default_factory=dict)

    def slots(self, chunk: int) -> list[Slot]:
        """What enters the chunk."""
        if chunk not in self._slots:
            self._slots[chunk] = slots_at(self.variant.graph, self.variant.bounds[chunk], self.sizes)
        return self._slots[chunk]


class Program:
    """Captures again only for what a graph can't express: another mode, other constants, or another branch."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.amp_dtype: torch.dtype | None = None
        self.anchors: list[Anchor] | None = None
        """Where each chunk but the first starts, once that is decided."""
        self.frozen: frozenset[str] = frozenset()
        """The parameters for whose sake no gradient need be sent. It must be the same on all stages."""
        self.captures = 0

        self._model = model
        self._device = device
        self._variants: list[Variant] = []

    def follow(self, amp_dtype: torch.dtype | None) -> None:
        """Before the model is partitioned: take this precision, and what is frozen in the model now."""
        self.amp_dtype = amp_dtype
        self.frozen = frozenset(name for name, weight in self._model.named_parameters() if not weight.requires_grad)

    def bind(self, batch: FlatBatch) -> Bound:
        """A graph of the model as it is now, which holds for this batch."""
        return self.bind_all([batch])[0]

    def bind_all(self, batches: Sequence[FlatBatch]) -> list[Bound]:
        training = tuple(module.training for module in self._model.modules())
        mode = _Mode(training, self.amp_dtype, self.frozen)
        usable = [variant for variant in self._variants if variant.mode == mode and variant.graph.capture.is_current]

        bounds = []
        for batch in batches:
            bound = next(filter(None, (variant.bind(batch) for variant in usable)), None)
            if bound is None:
                usable.append(self._capture(batch, mode))
                bound = usable[-1].bind(batch)
                assert bound is not None, "a graph holds for the batch that it was captured on"
            if self.anchors is not None and not bound.variant.bounds:
                bound.variant.cut(self.anchors)
            bounds.append(bound)
        return bounds

    def _capture(self, batch: FlatBatch, mode: _Mode) -> Variant:
        purpose = "training" if self._model.training else "evaluation"
        shapes = [list(tensor.shape) for tensor in batch.tensors]
        logger.info("Capturing the model for %s, on shapes %s.", purpose, shapes)
        graph = CutGraph(self._model, batch, self._device, self.amp_dtype, self.frozen)
        variant = Variant(graph, mode, batch.signature)

        self.captures += 1
        if self.captures == _MANY_CAPTURES:
            logger.warning(
                "The model keeps having to be captured again, which is slow. Its forward pass loops over a dimension "
                "of the batch, or reads an argument or an attribute that is not a tensor and changes. "
                "Pad to one size, or use a tensor."
            )

        # The earliest graphs are the ones that keep being used, so it is the latest that makes room.
        if len(self._variants) >= _MOST_CAPTURES:
            self._variants.pop()
        self._variants.append(variant)
        return variant
