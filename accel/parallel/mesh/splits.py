"""The two ways in which ranks with the same rows divide their work."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from torch import nn

from accel.parallel.mesh.context import ContextSplit
from accel.parallel.mesh.tensor import TensorSplit


@dataclass(frozen=True)
class Splits:
    model: nn.Module
    tensor: TensorSplit | None
    context: ContextSplit | None

    @staticmethod
    def of(model: nn.Module, tensor_parallel: int, context_parallel: int, slice_activations: bool) -> "Splits":
        """Refuses sizes that don't fit the model. Doesn't communicate."""
        tensor = TensorSplit(model, tensor_parallel, slice_activations) if tensor_parallel > 1 else None
        context = ContextSplit(model, context_parallel, tensor_parallel) if context_parallel > 1 else None
        return Splits(model, tensor, context)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """For a model that has its whole weights back: nothing communicates."""
        with ExitStack() as contexts:
            for split in (self.tensor, self.context):
                if split is not None:
                    contexts.enter_context(split.suspended())
            yield
