"""What a backend is told about the training that it will run."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from accel.data.loader import DataLoader
from accel.parallel.state.sparse_rows import use_dense_gradients


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """The trainer sets these on the accelerator before `wrap_model`. The defaults suit a hand-written loop."""

    amp_dtype: torch.dtype | None = None
    """The type to autocast to, if any."""
    half_dtype: torch.dtype = torch.bfloat16
    """The type that a backend's own `mixed_precision` stands for."""
    activation_checkpointing: bool = False
    compile: bool = False
    has_parameter_groups: bool = False
    """Whether the optimizer treats parameters differently by name."""
    optimizer_states: int = 2
    """How many tensors of a parameter's size the optimizer keeps for it."""
    sparse_parameters: frozenset[str] = frozenset()
    """Names of parameters whose gradients the model wanted sparse. The backend adds them as it makes them dense."""
    global_batch_size: int | None = None
    batch_size: int | None = None
    max_tokens: int | None = None
    """The most tokens that the loader puts into a microbatch, padded or packed, unless one row has more."""
    example_batch: dict[str, Any] | None = None
    """A microbatch with the longest training example, the same on every rank."""
    loader: DataLoader | None = None
    """The training data, from which the planner samples. A backend must not read from it."""
    decisions: dict[str, Any] = field(default_factory=dict)
    """What the backend chose by timing when this run last started on this layout. JSON; `prepare` may add to it."""

    @property
    def is_for_trainer(self) -> bool:
        """Whether all backward passes go through `forward_backward`. Only the trainer gives its example here."""
        return self.example_batch is not None


def with_dense_gradients(model: nn.Module, options: TrainingOptions) -> TrainingOptions:
    """Have the model's embedding layers give dense gradients, and list their weights in the options."""
    names = use_dense_gradients(model)
    return replace(options, sparse_parameters=options.sparse_parameters | names) if names else options
