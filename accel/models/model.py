"""The base class of models."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from accel.checkpoint.adapter import Adapter
from accel.checkpoint.base import Base
from accel.checkpoint.tensors import TensorSource
from accel.common.devices import HOST
from accel.common.registrable import Registrable
from accel.costs.packing import Packing
from accel.models.generation import continue_greedily
from accel.parallel.microbatches import default_loss_weight


class Model(torch.nn.Module, Registrable):
    """Called as `model(**batch)`. Returns a dict with `loss`, a mean, and optionally `counts`, a dict of sums.

    A loss that mixes rows is written in two parts: `forward` returns `features`, and `step_loss` takes them.
    A constructor that names `ddp_accelerator` or `dataset_reader` is given it.
    """

    builtin_modules = ("accel.models.transformer_lm", "accel.models.text_classifier", "accel.models.huggingface")
    supplied_arguments = frozenset({"ddp_accelerator", "dataset_reader"})
    refused_types = {
        "basic_classifier": "use 'text_classifier', or 'huggingface' with the task 'sequence_classification'.",
        "simple_tagger": "use 'huggingface' with the task 'token_classification'.",
        "from_archive": "name the model itself, and set `trainer.initial_weights`.",
    }
    refused_keys = {
        "vocab": (
            "there is no vocabulary. Take the argument out of the constructor; "
            "one named `dataset_reader` is given the reader, with its labels and tokenizer."
        ),
        "regularizer": "use the optimizer's `weight_decay`, or add the penalty to the loss.",
        "initializer": "initialise in the constructor, or set `trainer.initial_weights`.",
    }

    stop_tokens: Sequence[int] = ()
    """`generate` ends a text at any of these."""
    longest_input: int | None = None
    """How many tokens the model has positions for, if that is limited."""
    packed_parts = Packing()
    """What `pack_microbatch` leaves out of a batch in training. The loader deals by it."""
    packs_by_default = True
    """False in a run that began before packing was the default."""

    def __init__(self) -> None:
        super().__init__()

    def loss_weight(self, batch: dict[str, Any]) -> float:
        """What the batch's loss is a mean over: by default its integer `labels` that aren't -100, or else its rows."""
        return default_loss_weight(batch)

    def step_loss(self, features: dict[str, torch.Tensor]) -> dict[str, Any]:
        """The `loss`, and optionally `counts`, from the `features` of all rows of a step, in the step's order.

        If `forward` returns a `loss` too, the two are added.
        """
        raise NotImplementedError(f"{type(self).__name__} defines no step_loss.")

    @property
    def has_step_loss(self) -> bool:
        """Whether `forward` returns `features` for `step_loss`. By default, whether that is defined."""
        return type(self).step_loss is not Model.step_loss

    def offer_step_loss(self, is_offered: bool) -> None:
        """Called before the model is wrapped, for one that can do without a step loss where none is offered."""

    def summarize(self, counts: dict[str, Any]) -> dict[str, float]:
        """Metrics from the `counts`, summed over batches and ranks. By default, the sums themselves."""
        return {name: count for name, count in counts.items() if not isinstance(count, list)}

    def generate(
        self, prompts: Sequence[Sequence[int]], max_new_tokens: int, stop_tokens: Sequence[int] = ()
    ) -> list[list[int]]:
        """The likeliest tokens after each prompt, up to a stop token. The model must be whole, and not in training.

        `stop_tokens` add to its own. By default, `forward(tokens=...)` must give the `logits` of the token after each.
        """
        ends = [*self.stop_tokens, *stop_tokens]
        return continue_greedily(self, prompts, max_new_tokens, ends, self.longest_input)

    def tensor_parallel_plan(self) -> dict[str, str]:
        """For the `mesh` backend: patterns of module names to `'colwise'` or `'rowwise'`. Empty, it has no plan."""
        return {}

    def tensor_parallel_counts(self) -> dict[str, int]:
        """What the plan shares out and can't cut, such as attention heads. `tensor_parallel` must divide each."""
        return {}

    def trial_batch(self, batch: dict[str, Any]) -> dict[str, Any]:
        """A small batch like this one, for comparisons at start-up."""
        return batch

    def settle_packing(
        self, example: dict[str, Any] | None = None, device: torch.device = HOST, portable_dropout: bool = False
    ) -> None:
        """Called before the model is wrapped, when its weights may have no values. It sets `packed_parts`."""

    def limit_packing(self, part: str, reason: str) -> None:
        """Turn off a part of `packed_parts` that a backend can't run, or refuse."""

    def pack_microbatch(self, batch: dict[str, Any], join: bool | None = None) -> dict[str, Any]:
        """From a padded microbatch, on the host, to what `forward` gets. `forward` must take the padded one too.

        With `join` true, rows are joined even where that saves nothing; with false, they stay padded.
        """
        return batch

    def expect_initial_weights(self) -> None:
        """Called before the model is wrapped if its run has `trainer.initial_weights`, also when the run resumes."""

    def hold_frozen(self) -> None:
        """Called before the model is wrapped, once `no_grad` is applied. It may change the type of what is frozen."""

    def describe_base(self) -> Base | None:
        """The pretrained model whose tensors a checkpoint may name, and not store, while they are frozen."""
        return None

    def describe_adapter(self) -> Adapter | None:
        """How the model's low-rank adapter is merged or exported, if it has one."""
        return None

    def translate_weights(self, weights: TensorSource) -> TensorSource:
        """`trainer.initial_weights` under this model's names, if files of its kind have others."""
        return weights

    def save_files(self, serialization_dir: Path) -> None:
        """Write into the run's folder whatever an export needs beside the weights. Called once, on the first rank."""
