"""What one node of a captured graph does, beside giving its value."""

from typing import Any

import torch
from torch import fx

from accel.parallel.pipeline.graph.sizes import expression


def memory_of(node: fx.Node) -> object:
    """Equal for nodes whose values are views of one tensor."""
    value = node.meta.get("val")
    if torch.is_tensor(value) and value.layout == torch.strided:
        return value.untyped_storage()._cdata
    return node


def arguments_of(node: fx.Node) -> dict[str, Any]:
    """What an operator is given, by name. Defaults may be left out."""
    schema = getattr(node.target, "_schema", None)
    names = [argument.name for argument in schema.arguments] if schema else []
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def written_by(node: fx.Node) -> list[fx.Node]:
    """Those of the node's inputs that it updates in place."""
    schema = getattr(node.target, "_schema", None)
    if schema is None:
        return []
    given = arguments_of(node)

    # The schemas of batch_norm and instance_norm don't say that they update their statistics.
    updates_statistics = given.get("training", given.get("use_input_stats", True))

    targets: list[fx.Node] = []
    for argument in schema.arguments:
        is_declared = argument.alias_info is not None and argument.alias_info.is_write
        if is_declared or (updates_statistics and argument.name.startswith("running_")):
            fx.node.map_arg(given.get(argument.name), targets.append)
    return targets


def is_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def is_known_size(node: fx.Node) -> bool:
    """Whether it is a number that follows from the batch's shapes, whichever tensor it was read off."""
    value = node.meta.get("val")
    return node.op == "call_function" and isinstance(value, torch.SymInt | int) and _follows_from_shapes(value)


def has_known_shape(node: fx.Node) -> bool:
    """Whether it is a dense tensor whose shape another rank can work out from the batch's."""
    value = node.meta.get("val")
    return torch.is_tensor(value) and value.layout == torch.strided and all(map(_follows_from_shapes, value.shape))


def sources_of(node: fx.Node) -> list[fx.Node]:
    """What must exist for the node to run."""
    return [] if is_known_size(node) else node.all_input_nodes


def _follows_from_shapes(size: Any) -> bool:
    """torch names a size that depends on a tensor's values u0, u1 and so on."""
    symbols = getattr(expression(size), "free_symbols", ())
    return not any(str(symbol).startswith("u") for symbol in symbols)
