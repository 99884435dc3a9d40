"""Running a whole model's own code on every stage of a pipeline, without a captured graph.

All stages run the same operations in the same order. When one of them takes a weight, the stage that holds it
broadcasts it, and the others drop their copy with the operation's end. So a rank needs room for one more weight, and
not for the model.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

# The placeholder of another stage's weight answers these as the weight would.
_WITHOUT_VALUES = {
    "shape", "dtype", "layout", "ndim", "nbytes", "requires_grad", "is_leaf", "grad", "size", "numel", "dim",
    "element_size", "is_floating_point", "is_complex", "__len__", "__hash__",
}  # fmt: skip


class Borrowing(TorchFunctionMode):
    """Collective over `group`, and without gradients. `lenders` gives the stage that sends each weight."""

    def __init__(
        self, lenders: Mapping[nn.Parameter, int], stage: int, group: dist.ProcessGroup, device: torch.device
    ) -> None:
        super().__init__()
        self._lenders = {id(weight): lender for weight, lender in lenders.items()}
        self._stage = stage
        self._group = group
        self._device = device

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = _name_of(function)
        if name == "device" and id(args[0] if args else None) in self._lenders:
            return self._device
        if name not in _WITHOUT_VALUES:
            args, kwargs = tree_map_only(nn.Parameter, self._borrow, (args, kwargs))
        return function(*args, **kwargs or {})

    def _borrow(self, weight: nn.Parameter) -> torch.Tensor:
        lender = self._lenders.get(id(weight))
        if lender is None:
            return weight
        if lender == self._stage:
            values = weight.detach().contiguous()
        else:
            values = torch.empty(weight.shape, dtype=weight.dtype, device=self._device)
        # As bytes, since not every backend sends every type.
        dist.broadcast(values.view(-1).view(torch.uint8), group=self._group, group_src=lender)
        return values


def _name_of(function: Any) -> str:
    """Reading a tensor's attribute arrives as a call of its descriptor's `__get__`."""
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", "") if name == "__get__" else name
