"""Running two passes over the same weights side by side, where one of them needs no gradient.

DPO with LoRA runs the model with its adapter off, and then again with it on. In that order, a stage would run all of
one pass and so hold every weight. So each use of a weight waits for the last use of the same kind, and what depends on
it waits too. The passes then go through the layers together, and a cut parts the weights as it does for one pass.
"""

from collections import defaultdict
from collections.abc import Container, Sequence

from torch import fx

from accel.parallel.pipeline.graph.capture import module_path
from accel.parallel.pipeline.graph.nodes import memory_of, sources_of, written_by


def merge_passes(graph: fx.Graph, weights: Container[fx.Node], with_gradient: Container[fx.Node]) -> None:
    """Reorder the graph if it has two such passes. Every node computes what it did."""
    *nodes, output = (node for node in graph.nodes if node.op != "placeholder")
    repeats = _repeated_uses(nodes, weights)
    if not any(len({use in with_gradient for use in uses}) == 2 for uses in repeats):
        return

    positions = {node: position for position, node in enumerate(nodes)}
    earliest = positions | {use: positions[uses[-1]] for uses in repeats for use in uses}
    written = {memory_of(target) for node in nodes for target in written_by(node)}

    places: dict[fx.Node, int] = {}
    last_touch: dict[object, int] = {}
    for node in nodes:
        # No edge says that a read must keep its place between two updates in place.
        touched = written.intersection(map(memory_of, node.all_input_nodes))
        after = [places.get(source, 0) for source in node.all_input_nodes]
        after += [last_touch.get(memory, 0) for memory in touched]

        places[node] = max([earliest[node], *after])
        last_touch.update(dict.fromkeys(touched, places[node]))

    for node in sorted(nodes, key=places.__getitem__):  # nodes of one place stay in their order
        output.prepend(node)


def _repeated_uses(nodes: Sequence[fx.Node], weights: Container[fx.Node]) -> list[list[fx.Node]]:
    """Each set of nodes in which one module does the same with the same weights. A tied head is no such repeat."""
    uses = defaultdict(list)
    for node in nodes:
        if own_weights := tuple(source for source in sources_of(node) if source in weights):
            uses[module_path(node), node.target, own_weights].append(node)
    return [same for same in uses.values() if len(same) > 1]
