"""A pipeline as if it were one module: calling it in a hand-written loop, and running its own code on every stage."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from accel.common.errors import ConfigurationError
from accel.parallel.pipeline.replay import Absent
from accel.parallel.wrapped_model import ShardedModuleMixin
from accel.transforms.probe import needs_no_values

Backward = Callable[[torch.Tensor], None]


class StageModule(nn.Module, ShardedModuleMixin):
    """Has this rank's parameters, under their names in the whole model. Calling it runs the whole pipeline."""

    def __init__(self, whole: nn.Module, call: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
        super().__init__()
        self._whole = [whole]  # in a list, so that it doesn't count as a submodule
        self._call = call
        self._held: dict[str, nn.Parameter] | None = None
        self.training = whole.training

    def hold(self, parameters: dict[str, nn.Parameter]) -> None:
        self._held = parameters

    def get_original_module(self) -> nn.Module:
        return self._whole[0]

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        if self._held is None:
            raise needs_example()
        return ((f"{prefix}.{name}" if prefix else name, parameter) for name, parameter in self._held.items())

    def train(self, mode: bool = True) -> Self:
        self.get_original_module().train(mode)
        return super().train(mode)

    def forward(self, **batch: Any) -> dict[str, Any]:
        return self._call(batch)


def needs_example() -> ConfigurationError:
    return ConfigurationError(
        "The pipeline needs an example to partition the model: pass PipelineAccelerator(example_batch=...), "
        "or call wrapped.prepare(example_batch) before making the optimizer."
    )


def with_backward(loss: torch.Tensor, backward: Backward) -> torch.Tensor:
    """Return the loss, such that backpropagating through it calls `backward` with its gradient."""
    return _CallOnBackward.apply(loss.requires_grad_(torch.is_grad_enabled()), backward)


class _CallOnBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, loss: torch.Tensor, backward: Backward) -> torch.Tensor:
        context.run = backward
        return loss.clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[None, None]:
        context.run(gradient)
        return None, None


class Borrowing(TorchFunctionMode):
    """Gives each operation the values of the placeholders that it takes, so a rank needs room for one more weight.

    `lenders` has a collective for each placeholder, by its `id`. All ranks must run the same operations in order.
    """

    def __init__(self, lenders: Mapping[int, Callable[[], torch.Tensor]]) -> None:
        super().__init__()
        self._lenders = lenders

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not needs_no_values(function):
            args, kwargs = tree_map_only(Absent, lambda weight: self._lenders[id(weight)](), (args, kwargs))
        return function(*args, **kwargs or {})
