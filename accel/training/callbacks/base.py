"""The base class of callbacks, and what they see of the trainer."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch

from accel.common.ranks import Ranks
from accel.common.registrable import Registrable
from accel.data.loader import DataLoader
from accel.models.model import Model
from accel.parallel.wrapped_model import DdpWrappedModel
from accel.training.generation import DEFAULT_NEW_TOKENS
from accel.training.progress import Progress


class TrainerView(Protocol):
    """What a callback can count on in the trainer that it is given."""

    model: Model
    wrapped: DdpWrappedModel
    optimizer: torch.optim.Optimizer
    ranks: Ranks
    progress: Progress
    total_steps: int | None
    """Unknown for a stream without `max_steps`."""
    should_validate: bool
    """Turn it off, on every rank, to skip the coming epoch's validation."""

    def request_stop(self) -> None:
        """End training after this step, on all ranks. Any one rank may call it."""

    def evaluate(self, loader: DataLoader) -> dict[str, Any]:
        """Collective. The metrics of the current weights over all of the loader's examples."""

    def generate(
        self, prompts: Sequence[Any], max_new_tokens: int = DEFAULT_NEW_TOKENS, keep_sharded: bool = False
    ) -> list[str]:
        """Collective. The greedy answer to each of the first rank's prompts, which are texts or lists of messages.

        Each rank gathers the whole model for it. `keep_sharded` is slower, and is for a model too large for that.
        """


class TrainerCallback(Registrable):
    """Hooks run on every rank, and should accept `**kwargs`. Any rank may call `trainer.request_stop()`."""

    builtin_modules = (
        "accel.training.callbacks.base",
        "accel.training.callbacks.epochs",
        "accel.training.callbacks.console",
        "accel.training.callbacks.tensorboard",
        "accel.training.callbacks.weights_and_biases",
        "accel.training.callbacks.mlflow_tracker",
    )
    supplied_arguments = frozenset({"serialization_dir"})
    refused_types = {
        "confidence_checks": "there are no confidence checks; remove it.",
        "mixed_precision_backward": "`trainer.use_amp` does that.",
    }

    only_reports = False
    """Whether it leaves training as it is, so that `--recover` lets it be added, changed or removed."""

    def __init__(self, serialization_dir: str = "") -> None:
        self.serialization_dir = serialization_dir

    def on_start(self, trainer: TrainerView, is_primary: bool = True, **kwargs: Any) -> None:
        """Before the first step, after any checkpoint has been loaded."""

    def on_batch(
        self,
        trainer: TrainerView,
        batch_inputs: list[dict[str, Any]],
        batch_outputs: list[dict[str, Any]],
        batch_metrics: dict[str, Any],
        epoch: int,
        batch_number: int,
        is_training: bool,
        is_primary: bool = True,
        batch_grad_norm: float | None = None,
        **kwargs: Any,
    ) -> None:
        """After each step. Inputs and outputs are this rank's microbatches; the metrics are of all ranks."""

    def on_validation(
        self, trainer: TrainerView, metrics: dict[str, Any], is_primary: bool = True, **kwargs: Any
    ) -> None:
        """After each validation that counts towards the best weights, with its metrics."""

    def on_epoch(
        self,
        trainer: TrainerView,
        metrics: dict[str, Any],
        epoch: int,
        is_primary: bool = True,
        **kwargs: Any,
    ) -> None:
        """After each whole epoch and its validation. Epochs count from 0."""

    def on_end(
        self,
        trainer: TrainerView,
        metrics: dict[str, Any],
        epoch: int,
        is_primary: bool = True,
        **kwargs: Any,
    ) -> None:
        """At the end, after a failure too."""

    def state_dict(self) -> dict[str, Any]:
        """Saved in checkpoints: numbers, strings, lists, dicts, arrays and tensors."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


TrainerCallback.register("null")(TrainerCallback)
