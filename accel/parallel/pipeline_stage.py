"""What a pipeline's stage looks like from outside: a module with its parameters, whose loss can be backpropagated."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import nn

from accel.common import devices
from accel.common.errors import ConfigurationError
from accel.parallel.microbatches import Microbatch
from accel.parallel.wrapped_model import ShardedModuleMixin
from accel.pipeline.planner import count_rows, take_rows


class StageModule(nn.Module, ShardedModuleMixin):
    """Has this rank's parameters, under their names in the whole model. Calling it runs the whole pipeline."""

    def __init__(self, whole: nn.Module, forward: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
        super().__init__()
        self._hidden = (whole, forward)  # in a tuple, or the whole model would count as a submodule
        self._held: dict[str, nn.Parameter] | None = None
        self.training = whole.training

    @property
    def is_partitioned(self) -> bool:
        return self._held is not None

    @property
    def held(self) -> dict[str, nn.Parameter]:
        if self._held is None:
            raise ConfigurationError(
                "The pipeline needs an example to partition the model: pass PipelineAccelerator(example_batch=...), "
                "or call wrapped.prepare(example_batch) before making the optimizer."
            )
        return self._held

    def hold(self, parameters: dict[str, nn.Parameter]) -> None:
        """Keep these. The whole model's others become shapes on the meta device."""
        self._held, kept, shapes = parameters, set(parameters.values()), dict[nn.Parameter, nn.Parameter]()
        for module in self.get_original_module().modules():
            for key, parameter in module._parameters.items():
                if parameter is not None and parameter not in kept:
                    shape = nn.Parameter(
                        torch.empty(parameter.shape, dtype=parameter.dtype, device=devices.META),
                        parameter.requires_grad,
                    )
                    module._parameters[key] = shapes.setdefault(parameter, shape)

    def get_original_module(self) -> nn.Module:
        return self._hidden[0]

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        return ((f"{prefix}.{name}" if prefix else name, parameter) for name, parameter in self.held.items())

    def train(self, mode: bool = True) -> Self:
        self.get_original_module().train(mode)
        return super().train(mode)

    def forward(self, **batch: Any) -> dict[str, Any]:
        self.held  # noqa: B018 (raises if there is no partition yet)
        return self._hidden[1](batch)


def cut_finer(
    microbatches: Sequence[Microbatch], count: int, loss_weight: Callable[[dict[str, Any]], float]
) -> list[Microbatch]:
    """Cut by rows until there are `count` microbatches, as far as the rows go. Each part gets its part of the share."""
    rows = [(count_rows(microbatch.batch) or 1) if microbatch.share else 1 for microbatch in microbatches]
    parts = [1] * len(rows)
    for _ in range(min(count, sum(rows)) - len(rows)):
        parts[max(range(len(rows)), key=lambda index: rows[index] / parts[index])] += 1
    finer = []
    for microbatch, size, number in zip(microbatches, rows, parts, strict=True):
        ends = [size * index // number for index in range(number + 1)]
        batches = [take_rows(microbatch.batch, slice(*pair)) for pair in itertools.pairwise(ends)] if number > 1 else []
        weights = list(map(loss_weight, batches))
        if weights and all(weights):  # a part without targets would have a NaN loss
            finer += [
                Microbatch(batch, microbatch.share * w / sum(weights))
                for batch, w in zip(batches, weights, strict=True)
            ]
        else:
            finer.append(microbatch)
    return finer


def with_backward(loss: torch.Tensor, backward: Callable[[torch.Tensor], None]) -> torch.Tensor:
    """The loss, such that backpropagating through it calls `backward` with its gradient."""
    return _Backward.apply(loss.requires_grad_(torch.is_grad_enabled()), backward)


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, loss: torch.Tensor, backward: Callable[[torch.Tensor], None]) -> torch.Tensor:
        context.run = backward
        return loss.clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[None, None]:
        context.run(gradient)
        return None, None
