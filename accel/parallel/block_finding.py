"""Finding a model's repeated blocks."""

from collections import Counter
from collections.abc import Iterator

from torch import nn


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost modules that stand in a list with others of their class, and have parameters."""
    return list(dict.fromkeys(_blocks_in(model)))


def _blocks_in(module: nn.Module) -> Iterator[nn.Module]:
    is_list = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
    classes = Counter(map(type, module.children()))
    for child in module.children():
        is_callable = type(child).forward is not nn.Module.forward
        if is_list and is_callable and classes[type(child)] > 1 and any(True for _ in child.parameters()):
            yield child
        else:
            yield from _blocks_in(child)
