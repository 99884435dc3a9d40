"""A run of a graph's nodes as a function of its own."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from accel.pipeline.capture import expression
from accel.pipeline.graph import CutGraph

Sizes = dict[Any, int]
"""The value of each of the graph's size symbols."""


@dataclass(frozen=True)
class Slot:
    """A tensor that crosses a cut."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


def slots_at(graph: CutGraph, cut: int, sizes: Sizes) -> list[Slot]:
    values = [node.meta["val"] for node in graph.crossing(cut)]
    return [Slot(tuple(_evaluate(expression(size), sizes) for size in value.shape), value.dtype) for value in values]


class Subgraph:
    """Takes what crosses the cut before it. Returns what crosses the cut after it, or else the loss and the counts."""

    def __init__(self, graph: CutGraph, start: int, stop: int) -> None:
        self._capture, self.start, self.stop = graph.capture, start, stop
        incoming, own = graph.crossing(start), graph.nodes[start:stop]
        outgoing: list[fx.Node] = list(own[-1].args[0]) if own and own[-1].op == "output" else graph.crossing(stop)  # type: ignore[arg-type]
        wanted = [node for node in own if node in graph.pinned and node.op != "output"] + outgoing
        needed: set[fx.Node] = set()
        while wanted:
            if (node := wanted.pop()) not in needed and node not in incoming:
                needed.add(node)
                wanted += graph.sources(node)
        ordered = [node for node in graph.capture.module.graph.nodes if node in needed]
        self._placeholders = [node for node in ordered if node.op == "placeholder"]
        self._sizes = [expression(node.meta["val"]) for node in ordered if graph.is_known_size(node)]
        new = fx.Graph()
        given = [*incoming, *self._placeholders, *filter(graph.is_known_size, ordered)]
        copies = {node: new.placeholder(f"in_{node.name}") for node in given}
        for node in given:  # an update in place must not reach a receive buffer, or the caller's batch
            if graph.is_written(node) and node not in graph.capture.state:
                copies[node] = new.call_method("clone", (copies[node],))
        for node in ordered:
            if node not in copies:
                copies[node] = new.node_copy(node, copies.__getitem__)
        new.output(tuple(copies[node] for node in outgoing))
        self.module: Callable[..., tuple[torch.Tensor, ...]] = fx.GraphModule(graph.capture.module, new)
        self.state_names = [graph.capture.state[node] for node in self._placeholders if node in graph.capture.state]

    def arguments(
        self, state: Callable[[str], torch.Tensor], batch: Sequence[torch.Tensor], sizes: Sizes, device: torch.device
    ) -> list[Any]:
        """What `module` takes after the incoming tensors."""
        capture = self._capture

        def value(node: fx.Node) -> torch.Tensor:
            if node in capture.state:
                return state(capture.state[node])
            if node in capture.constants:
                return capture.constants[node]
            return batch[capture.inputs.index(node)].to(device, non_blocking=True).contiguous()

        return [*map(value, self._placeholders), *(_evaluate(size, sizes) for size in self._sizes)]


def _evaluate(size: Any, sizes: Sizes) -> int:
    return size if isinstance(size, int) else int(size.xreplace(sizes))
