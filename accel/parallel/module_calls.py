"""Running other code than `forward` on a model that gathers its weights around each forward pass."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

T = TypeVar("T")


def in_place_of_forward(wrapper: nn.Module, module: nn.Module, function: Callable[[nn.Module], T]) -> T:
    """Call `wrapper`, and have `function(module)` run where the wrapper would run the module's `forward`.

    The backend sees one long forward pass: it gathers the module's own weights once, and a block's for each call.
    """
    replaced = vars(module).get("forward")  # mixed precision and compilation put theirs on the instance
    results: list[T] = []

    def put_back() -> None:
        vars(module).pop("forward", None)
        if replaced is not None:
            vars(module)["forward"] = replaced

    def stand_in(**unused: Any) -> dict[str, Any]:
        put_back()  # the function may call it
        results.append(function(module))
        return {}

    vars(module)["forward"] = stand_in
    try:
        wrapper(unused=None)  # on a device, FSDP fails on a call without arguments
    finally:
        put_back()
    return results[0]
