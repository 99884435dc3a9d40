"""Where a captured graph can be cut, and what crosses each cut.

A node is *pinned* if it must run exactly once: it depends on a parameter or a saved buffer, draws random numbers, or
takes part in an in-place update. Any other node (a mask, a size) is computed again by each stage that needs it, so only
pinned values cross. Cuts lie just before uses of parameters, which is what lets one cut be found again in the graphs
of other modes and shapes.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from accel.pipeline.capture import Capture, expression, module_path

Anchor = tuple[str, int]
"""A parameter's name, and which of its uses is meant."""


@dataclass(frozen=True)
class Layer:
    """The nodes from one possible cut to the next."""

    anchor: Anchor
    module: str
    start: int
    stop: int


class CutGraph:
    def __init__(self, capture: Capture, parameters: Collection[str], saved_buffers: Collection[str]) -> None:
        self.capture = capture
        self.nodes: list[fx.Node] = [node for node in capture.module.graph.nodes if node.op != "placeholder"]
        self._position = {node: index for index, node in enumerate(self.nodes)}
        self._last_write = self._find_writes()
        kept = {node for node, name in capture.state.items() if name in parameters or name in saved_buffers}
        self.state = {node: name for node, name in capture.state.items() if node in kept or self.is_written(node)}
        """The parameters and buffers that belong to the stages which use them."""
        self.pinned = {node for node in capture.inputs if self.is_written(node)}
        for node in self.nodes:
            depends = any(source in self.pinned or source in self.state for source in node.all_input_nodes)
            if (depends or _is_random(node) or self.is_written(node)) and not self.is_known_size(node):
                self.pinned.add(node)
        self._spans = [
            (node, self._position.get(node, -1), self._last_use(node))
            for node in capture.module.graph.nodes
            if node in self.pinned
        ]
        self.anchors: dict[Anchor, int] = {}
        uses = Counter[str]()
        for index, node in enumerate(self.nodes):
            for name in dict.fromkeys(self.state.get(source, "") for source in self.sources(node)):
                if name in parameters:
                    self.anchors[name, uses[name]] = index
                    uses[name] += 1

    def layers(self) -> list[Layer]:
        first_at = {index: anchor for anchor, index in reversed(self.anchors.items())}
        first, *later = sorted(first_at) or [0]
        starts = [first, *filter(self.can_cut, later)]
        return [
            Layer(first_at.get(start, ("", 0)), module_path(self.nodes[start]), start if start > first else 0, stop)
            for start, stop in zip(starts, [*starts[1:], len(self.nodes)], strict=True)
        ]

    def crossing(self, cut: int) -> list[fx.Node]:
        """The pinned values that are made before node number `cut` and used from there on."""
        return [node for node, made, used in self._spans if made < cut <= used] if 0 < cut < len(self.nodes) else []

    def can_cut(self, cut: int) -> bool:
        """The receiver must know each shape, and two views of a tensor that is yet to be updated can't part."""
        crossing = self.crossing(cut)
        values = [node.meta.get("val") for node in crossing]
        if not all(torch.is_tensor(v) and v.layout == torch.strided and all(map(_is_backed, v.shape)) for v in values):
            return False
        updated = Counter(_memory(node) for node in crossing if self._last_write.get(_memory(node), -1) >= cut)
        return max(updated.values(), default=0) <= 1

    def state_in(self, start: int, stop: int) -> list[str]:
        sources = (source for node in self.nodes[start:stop] for source in self.sources(node))
        return list(dict.fromkeys(self.state[source] for source in sources if source in self.state))

    def sources(self, node: fx.Node) -> list[fx.Node]:
        """What must exist for the node to run."""
        return [] if self.is_known_size(node) else node.all_input_nodes

    def is_known_size(self, node: fx.Node) -> bool:
        """Whether it is a number that follows from the batch's shapes, whichever tensor it was read off."""
        value = node.meta.get("val")
        return node.op == "call_function" and isinstance(value, torch.SymInt | int) and _is_backed(value)

    def is_written(self, node: fx.Node) -> bool:
        return _memory(node) in self._last_write

    def _last_use(self, node: fx.Node) -> int:
        return max((self._position[user] for user in node.users if not self.is_known_size(user)), default=-1)

    def _find_writes(self) -> dict[object, int]:
        writes: dict[object, int] = {}
        for index, node in enumerate(self.nodes):
            arguments = getattr(getattr(node.target, "_schema", None), "arguments", [])
            given = dict(zip((argument.name for argument in arguments), node.args, strict=False)) | dict(node.kwargs)
            for argument in arguments:
                # batch_norm's schema doesn't say that it updates the statistics.
                if (argument.alias_info and argument.alias_info.is_write) or argument.name.startswith("running_"):
                    targets: list[fx.Node] = []
                    fx.node.map_arg(given.get(argument.name), targets.append)
                    writes |= {_memory(target): index for target in targets}
        return writes


def _memory(node: fx.Node) -> object:
    value = node.meta.get("val")
    return value.untyped_storage()._cdata if torch.is_tensor(value) and value.layout == torch.strided else node


def _is_backed(size: Any) -> bool:
    """Whether the batch's shapes decide it, and not its values."""
    return not any(str(symbol).startswith("u") for symbol in getattr(expression(size), "free_symbols", ()))


def _is_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
