"""A run of a graph's nodes as a function of its own."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import fx

from accel.parallel.pipeline.graph.blocks import Operation, operation_of
from accel.parallel.pipeline.graph.cuts import CutGraph
from accel.parallel.pipeline.graph.deferral import ProductSize, deferring_operation, product_size
from accel.parallel.pipeline.graph.nodes import has_known_shape, is_known_size, sources_of
from accel.parallel.pipeline.graph.sizes import Sizes, evaluate, expression

Function = Callable[..., tuple[torch.Tensor, ...]]


@dataclass(frozen=True)
class Slot:
    """A tensor that crosses a cut."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    has_gradient: bool
    """Whether it may lie on a smooth way from a weight that trains to the loss, so that a gradient comes back."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def slots_at(graph: CutGraph, cut: int, sizes: Sizes) -> list[Slot]:
    """What crosses the cut, for a batch of these sizes."""
    slots = []
    for node in graph.crossing(cut):
        value = node.meta["val"]
        shape = tuple(evaluate(size, sizes) for size in value.shape)
        slots.append(Slot(shape, value.dtype, value.device, has_gradient=node in graph.differentiated))
    return slots


class Subgraph:
    """Takes what crosses the cut before it. Returns what crosses the cut after it, or else the loss and the counts."""

    def __init__(self, graph: CutGraph, start: int, stop: int) -> None:
        self.start = start
        self._capture = graph.capture

        own = graph.nodes[start:stop]
        incoming = graph.crossing(start)
        outgoing = graph.crossing(stop)
        if own and own[-1].op == "output":
            fx.node.map_arg(own.pop().args, outgoing.append)

        # Pinned nodes run here even if nothing reads them, since one may be an update in place.
        pinned = [node for node in own if node in graph.pinned]
        needed = _needed_for([*pinned, *outgoing], given=incoming)
        ordered = [node for node in graph.capture.module.graph.nodes if node in needed]

        size_nodes = [node for node in ordered if is_known_size(node)]
        self._sizes = [expression(node.meta["val"]) for node in size_nodes]
        self._placeholders = [node for node in ordered if node.op == "placeholder"]
        self._build = partial(_as_function, graph, [*incoming, *self._placeholders, *size_nodes], ordered, outgoing)
        self.module = self._build()
        self._deferring = {node: operation for node in pinned if (operation := deferring_operation(graph, node))}

        self.state_names = [graph.capture.state[node] for node in self._placeholders if node in graph.capture.state]
        self.written_buffers = [
            name for name in self.state_names if name in graph.written_state and name not in graph.parameters
        ]

    @cached_property
    def compiled(self) -> Function:
        return torch.compile(self.module)

    @cached_property
    def deferring(self) -> Function:
        """Takes a `WeightProducts` first, and its backward pass leaves the weights' products there."""
        return self._build(self._deferring)

    def deferred(self, sizes: Sizes) -> ProductSize:
        """All that the backward pass of `deferring` puts off. A size that depends on values counts as nothing."""
        products = [product_size(node, sizes) for node in self._deferring if has_known_shape(node)]
        return ProductSize(sum(product.nbytes for product in products), sum(product.flops for product in products))

    def arguments(
        self, state: Callable[[str], torch.Tensor], batch: Sequence[torch.Tensor], sizes: Sizes, device: torch.device
    ) -> list[Any]:
        """What `module` takes after the incoming tensors."""
        capture = self._capture
        arguments: list[Any] = []
        for node in self._placeholders:
            if node in capture.state:
                arguments.append(state(capture.state[node]))
            elif node in capture.constants:
                arguments.append(capture.constants[node])
            else:
                tensor = batch[capture.inputs.index(node)]
                arguments.append(tensor.to(device, non_blocking=True).contiguous())
        return arguments + [evaluate(size, sizes) for size in self._sizes]


def _needed_for(wanted: Sequence[fx.Node], given: Sequence[fx.Node]) -> set[fx.Node]:
    """The wanted nodes and all that they are computed from, back to the given ones."""
    needed: set[fx.Node] = set()
    waiting = list(wanted)
    while waiting:
        node = waiting.pop()
        if node not in needed and node not in given:
            needed.add(node)
            waiting += sources_of(node)
    return needed


def _as_function(
    graph: CutGraph,
    inputs: list[fx.Node],
    body: list[fx.Node],
    outputs: list[fx.Node],
    deferring: Mapping[fx.Node, Operation] | None = None,
) -> Function:
    new = fx.Graph()
    products = None if deferring is None else new.placeholder("weight_products")
    copies = {node: new.placeholder(f"in_{node.name}") for node in inputs}

    # An update in place must not reach a received message, or the caller's batch.
    for node in inputs:
        if graph.is_written(node) and node not in graph.capture.state:
            copies[node] = new.call_method("clone", (copies[node],))

    for node in body:
        if node not in copies:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), copies.__getitem__)
            replacement = deferring.get(node) if deferring else None
            if replacement:
                args = (products, *args)
            copies[node] = new.create_node(node.op, operation_of(node, replacement), args, kwargs, node.name)
    new.output(tuple(copies[node] for node in outputs))
    return fx.GraphModule(graph.capture.module, new)
