"""Opening the blocks that a forward pass runs under `torch.no_grad` or `torch.autocast`.

Export makes such a block one node with a graph inside. A frozen teacher would then be a single layer, which no cut can
part. So the block's nodes take its place in the model's graph, and each remembers the settings under which it runs.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

Operation = Callable[..., Any]


class _Setting(NamedTuple):
    context: Callable[..., Any]
    arguments: tuple[Any, ...]


_CONTEXTS = {"wrap_with_set_grad_enabled": torch.set_grad_enabled, "wrap_with_autocast": torch.autocast}


def open_blocks(module: fx.GraphModule) -> None:
    # A block may have blocks inside it.
    while blocks := [node for node in module.graph.nodes if _kind_of(node) in _CONTEXTS]:
        for block in blocks:
            _open(module, block)


def is_under_no_grad(node: fx.Node) -> bool:
    switches = [setting.arguments[0] for setting in _settings_of(node) if setting.context is torch.set_grad_enabled]
    return bool(switches) and not switches[-1]


def operation_of(node: fx.Node, replacement: Operation | None = None) -> Any:
    """What to call in the node's place: its target, or else the replacement, under its settings."""
    operation: Any = replacement or node.target
    for setting in reversed(_settings_of(node)):
        operation = _under(setting, operation)
    return operation


def _open(module: fx.GraphModule, block: fx.Node) -> None:
    """A block's arguments are its setting's, then the graph inside, and then what that graph takes."""
    graph = module.graph
    body = block.all_input_nodes[0]
    place = block.args.index(body)
    setting = _Setting(_CONTEXTS[_kind_of(block)], block.args[:place])

    inner: Any = module.get_submodule(str(body.target)).graph
    copies = dict(zip(inner.find_nodes(op="placeholder"), block.args[place + 1 :], strict=True))
    results: Any = ()
    with graph.inserting_before(block):
        for node in inner.nodes:
            if node.op == "output":
                results = fx.node.map_arg(node.args[0], copies.__getitem__)
            elif node.op == "get_attr":
                copies[node] = graph.get_attr(f"{body.target}.{node.target}")
            elif node.op != "placeholder":
                copy = graph.node_copy(node, copies.__getitem__)
                copy.meta["settings"] = (*_settings_of(block), setting)
                copies[node] = copy

    for item in list(block.users):
        _, index = item.args
        item.replace_all_uses_with(results[index])
        graph.erase_node(item)
    graph.erase_node(block)
    graph.erase_node(body)


def _kind_of(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "")


def _settings_of(node: fx.Node) -> tuple[_Setting, ...]:
    """From the outermost in."""
    return tuple(node.meta.get("settings", ()))


def _under(setting: _Setting, operation: Operation) -> Operation:
    context = setting.context
    arguments = setting.arguments

    # Not a decorator that copies the operation's name: fx would call the operation by that name, and skip this.
    def run_under_setting(*args: Any, **kwargs: Any) -> Any:
        with context(*arguments):
            return operation(*args, **kwargs)

    return run_under_setting
