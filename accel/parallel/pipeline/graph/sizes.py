"""The sizes of a captured graph, which are expressions in a symbol for each of the batch's."""

from typing import Any

import torch

Sizes = dict[Any, int]
"""The value of each of the graph's size symbols."""


def expression(size: Any) -> Any:
    """A size as a number or a sympy expression."""
    return size.node.expr if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) else size


def evaluate(size: Any, sizes: Sizes) -> int:
    size = expression(size)
    return size if isinstance(size, int) else int(size.xreplace(sizes))
