"""What a pipeline's stage looks like from outside: a module with its parameters, whose loss can be backpropagated."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn

from accel.common import devices
from accel.common.errors import ConfigurationError
from accel.parallel.wrapped_model import ShardedModuleMixin

Forward = Callable[[dict[str, Any]], dict[str, Any]]
Backward = Callable[[torch.Tensor], None]


@dataclass(frozen=True)
class _Hidden:
    """Keeps the whole model from counting as a submodule."""

    whole: nn.Module
    forward: Forward


class StageModule(nn.Module, ShardedModuleMixin):
    """Has this rank's parameters, under their names in the whole model. Calling it runs the whole pipeline."""

    def __init__(self, whole: nn.Module, forward: Forward) -> None:
        super().__init__()
        self._hidden = _Hidden(whole, forward)
        self._held: dict[str, nn.Parameter] | None = None
        self.training = whole.training

    @property
    def is_partitioned(self) -> bool:
        return self._held is not None

    @property
    def held(self) -> dict[str, nn.Parameter]:
        if self._held is None:
            raise _needs_example()
        return self._held

    def hold(self, parameters: dict[str, nn.Parameter]) -> None:
        """Keep these. The whole model's others become shapes on the meta device."""
        self._held = parameters
        kept = set(parameters.values())
        shapes: dict[nn.Parameter, nn.Parameter] = {}  # tied parameters share one

        for module in self.get_original_module().modules():
            for key, parameter in module._parameters.items():
                if parameter is not None and parameter not in kept:
                    empty = torch.empty(parameter.shape, dtype=parameter.dtype, device=devices.META)
                    module._parameters[key] = shapes.setdefault(parameter, nn.Parameter(empty, parameter.requires_grad))

    def get_original_module(self) -> nn.Module:
        return self._hidden.whole

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        return ((f"{prefix}.{name}" if prefix else name, parameter) for name, parameter in self.held.items())

    def train(self, mode: bool = True) -> Self:
        self.get_original_module().train(mode)
        return super().train(mode)

    def forward(self, **batch: Any) -> dict[str, Any]:
        if not self.is_partitioned:
            raise _needs_example()
        return self._hidden.forward(batch)


def with_backward(loss: torch.Tensor, backward: Backward) -> torch.Tensor:
    """The loss, such that backpropagating through it calls `backward` with its gradient."""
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


def _needs_example() -> ConfigurationError:
    return ConfigurationError(
        "The pipeline needs an example to partition the model: pass PipelineAccelerator(example_batch=...), "
        "or call wrapped.prepare(example_batch) before making the optimizer."
    )
