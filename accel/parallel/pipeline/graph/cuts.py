"""Where a captured graph can be cut, and what crosses each cut.

A node is *pinned* if it must run exactly once: it depends on a parameter or a saved buffer, draws random numbers, or
takes part in an in-place update. Any other node (a mask, a size) is computed again by each stage that needs it, so only
pinned values cross. Cuts lie just before uses of parameters, which is what lets one cut be found again in the graphs
of other modes and shapes. A cut is given by the position of the first node after it.
"""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import fx, nn

from accel.common.errors import ConfigurationError
from accel.parallel.pipeline.graph.batches import FlatBatch
from accel.parallel.pipeline.graph.capture import Capture, module_path
from accel.parallel.pipeline.graph.gradients import reached_from_loss, requiring_gradient
from accel.parallel.pipeline.graph.nodes import (
    has_known_shape,
    is_known_size,
    is_random,
    memory_of,
    sources_of,
    written_by,
)
from accel.parallel.pipeline.graph.second_pass import merge_passes
from accel.parallel.pipeline.graph.side_effects import OTHER_BACKENDS

Anchor = tuple[str, int]
"""A parameter's name, and which of its uses is meant."""


@dataclass(frozen=True)
class Layer:
    """The nodes from one possible cut to the next."""

    anchor: Anchor
    module: str
    start: int
    stop: int


class _Span(NamedTuple):
    """The positions between which something is needed."""

    first: int
    last: int

    def is_split_by(self, cut: int) -> bool:
        return self.first < cut <= self.last


class CutGraph:
    """The model's graph for batches like this one. No gradient is sent for the sake of the `frozen` parameters."""

    def __init__(
        self,
        model: nn.Module,
        batch: FlatBatch,
        device: torch.device,
        amp_dtype: torch.dtype | None,
        frozen: frozenset[str] = frozenset(),
    ) -> None:
        self.capture = Capture(model, batch, device, amp_dtype)
        self.parameters = {name for name, _ in model.named_parameters()}
        graph = self.capture.module.graph

        weights = {node: name for node, name in self.capture.state.items() if name in self.parameters}
        leaves = [node for node, name in weights.items() if name not in frozen]
        for node, tensor in zip(self.capture.inputs, batch.tensors, strict=True):
            if tensor.requires_grad:
                leaves.append(node)
        with_gradient = requiring_gradient(graph, leaves)
        merge_passes(graph, weights, with_gradient)

        self.nodes: list[fx.Node] = [node for node in graph.nodes if node.op != "placeholder"]
        self._position = {node: index for index, node in enumerate(self.nodes)}
        self._last_write = {
            memory_of(target): position for position, node in enumerate(self.nodes) for target in written_by(node)
        }
        self._refuse_written_constants()

        kept = self.parameters | _saved_buffers(model)
        self.state = {node: name for node, name in self.capture.state.items() if name in kept or self.is_written(node)}
        """The parameters and buffers that belong to the stages which use them."""
        self.written_state = {name: node for node, name in self.state.items() if self.is_written(node)}
        """Those of them that the forward pass updates."""
        self.pinned = self._find_pinned()
        self.differentiated = with_gradient & reached_from_loss(graph)
        """The nodes that the loss's gradient may pass on its way to a weight that trains."""
        self.anchors = self._find_anchors()
        """The position of each use of each parameter."""

        self._lives = {node: self._life_of(node) for node in graph.nodes if node in self.pinned}
        self._uncuttable = self._spans_of_written_state()

    def layers(self) -> list[Layer]:
        """The finest way to cut the graph."""
        anchor_at: dict[int, Anchor] = {}
        for anchor, position in self.anchors.items():
            anchor_at.setdefault(position, anchor)

        first_use, *later_uses = sorted(anchor_at) or [0]
        cuts = [position for position in later_uses if self.can_cut(position)]

        # The first layer is named after its first parameter, and also has whatever comes before that.
        layers = []
        for named_at, start, stop in zip([first_use, *cuts], [0, *cuts], [*cuts, len(self.nodes)], strict=True):
            anchor = anchor_at.get(named_at, ("", 0))
            layers.append(Layer(anchor, module_path(self.nodes[named_at]), start, stop))
        return layers

    def crossing(self, cut: int) -> list[fx.Node]:
        """The pinned values that are made before the cut and used after it."""
        if not 0 < cut < len(self.nodes):
            return []
        return [node for node, life in self._lives.items() if life.is_split_by(cut)]

    def can_cut(self, cut: int) -> bool:
        # Each stage has its own copy of a buffer or a weight, and would not see another stage's update.
        if any(span.is_split_by(cut) for span in self._uncuttable):
            return False

        crossing = self.crossing(cut)
        if not all(map(has_known_shape, crossing)):
            return False

        # Two views of one tensor arrive as two tensors, so a later update of one would miss the other.
        memories = Counter(map(memory_of, crossing))
        return all(views == 1 or self._last_write.get(memory, -1) < cut for memory, views in memories.items())

    def state_in(self, start: int, stop: int) -> list[str]:
        """The names of the parameters and buffers that a run of nodes uses."""
        sources = (source for node in self.nodes[start:stop] for source in sources_of(node))
        return list(dict.fromkeys(self.state[source] for source in sources if source in self.state))

    def is_written(self, node: fx.Node) -> bool:
        return memory_of(node) in self._last_write

    def _find_pinned(self) -> set[fx.Node]:
        pinned = {node for node in self.capture.inputs if self.is_written(node)}
        for node in self.nodes:
            if is_known_size(node):
                continue
            depends = any(source in pinned or source in self.state for source in node.all_input_nodes)
            if depends or is_random(node) or self.is_written(node):
                pinned.add(node)
        return pinned

    def _find_anchors(self) -> dict[Anchor, int]:
        anchors = {}
        uses = Counter[str]()
        for position in range(len(self.nodes)):
            for name in self.state_in(position, position + 1):
                if name in self.parameters:
                    anchors[name, uses[name]] = position
                    uses[name] += 1
        return anchors

    def _life_of(self, node: fx.Node) -> _Span:
        uses = [self._position[user] for user in node.users if not is_known_size(user)]
        return _Span(self._position.get(node, -1), max(uses, default=-1))

    def _spans_of_written_state(self) -> list[_Span]:
        """For each parameter or buffer that the pass updates, from its first use to its last, by any view."""
        uses: dict[object, list[int]] = {memory_of(node): [] for node in self.written_state.values()}
        for position, node in enumerate(self.nodes):
            for memory in map(memory_of, sources_of(node)):
                if memory in uses:
                    uses[memory].append(position)
        return [_Span(positions[0], positions[-1]) for positions in uses.values()]

    def _refuse_written_constants(self) -> None:
        for node in self.capture.constants:
            if self.is_written(node):
                raise ConfigurationError(
                    f"model: forward updates a tensor that is no buffer ('{node.name.removeprefix('c_model_')}'), "
                    f"and the pipeline would lose the update. Use register_buffer for it. {OTHER_BACKENDS}"
                )


def _saved_buffers(model: nn.Module) -> set[str]:
    names = set()
    for path, module in model.named_modules():
        for name in module._buffers.keys() - module._non_persistent_buffers_set:
            names.add(f"{path}.{name}".lstrip("."))
    return names
