"""Which values of a graph a gradient may pass. Where that is in doubt, it is taken to: a needless one is only zeros.

Both walks follow memory and not just edges. After `x[0] = y`, what uses `x` depends on `y`, though no edge says so.
"""

from collections.abc import Iterable

import torch
from torch import fx

from accel.parallel.pipeline.graph.blocks import is_under_no_grad
from accel.parallel.pipeline.graph.nodes import memory_of, sources_of, written_by


def requiring_gradient(graph: fx.Graph, leaves: Iterable[fx.Node]) -> set[fx.Node]:
    """Walk on from the leaves, which are what trains."""
    memories = set(map(memory_of, leaves))
    for node in graph.nodes:
        is_recorded = _may_have_gradient(node) and not is_under_no_grad(node)
        if is_recorded and not memories.isdisjoint(map(memory_of, sources_of(node))):
            memories.add(memory_of(node))
            memories.update(map(memory_of, written_by(node)))
    return {node for node in graph.nodes if memory_of(node) in memories}


def reached_from_loss(graph: fx.Graph) -> set[fx.Node]:
    """Walk back from the loss, which is the graph's first output."""
    loss = graph.output_node().all_input_nodes[0]
    needed = {loss}
    needed_memory = {memory_of(loss)}
    reached = set()
    for node in reversed(graph.nodes):
        is_needed = node in needed or not needed_memory.isdisjoint(map(memory_of, written_by(node)))
        if is_needed and _may_have_gradient(node):
            reached.add(node)
            needed.update(sources_of(node))
            needed_memory.update(map(memory_of, sources_of(node)))
    return reached


def _may_have_gradient(node: fx.Node) -> bool:
    if node.target is torch.ops.aten.detach.default:
        return False
    value = node.meta.get("val")
    return not torch.is_tensor(value) or value.is_floating_point() or value.is_complex()
