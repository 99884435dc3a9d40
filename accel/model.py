"""The base class of models."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from accel.checkpoint.adapter import Adapter
from accel.checkpoint.base import Base
from accel.checkpoint.tensors import TensorSource
from accel.common.config.registrable import Registrable
from accel.common.devices import HOST
from accel.data.batching.costs import Packing
from accel.data.microbatches import default_loss_weight
from accel.data.reader import ModelInputs
from accel.data.rollouts import Rollout
from accel.decoding.decoder import Decoder, RerunningDecoder
from accel.decoding.sampling import GREEDY, Request


class Model(torch.nn.Module, Registrable):
    """Called as `model(**batch)`. Returns a dict with `loss`, a mean, and optionally `counts`, a dict of sums.

    A loss that mixes rows is written in two parts: `forward` returns `features`, and `step_loss` takes them.
    A constructor that names `ddp_accelerator` or `dataset_reader` is given it.
    """

    builtin_modules = ("accel.models.transformer", "accel.models.huggingface.model")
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

    # A name here hides a subclass's submodule of that name, so a new one must not be a common word, such as `decoder`.
    stop_tokens: Sequence[int] = ()
    """`generate` ends a text at any of these."""
    longest_input: int | None = None
    """How many tokens the model has positions for, if that is limited."""
    packed_parts = Packing()
    """The parts of packing that `pack_microbatch` uses in training. The loader's load balancing depends on it."""
    alone_above: int | None = None
    """A row of more tokens than this gets a microbatch to itself, and no padding. The trainer finds that out."""
    on_policy_rollout: Rollout | None = None
    """For a model that trains on its own samples of the reader's prompts: how they are drawn, and made into rows."""
    default_validation_metric = "-loss"
    """The trainer's `validation_metric`, unless that is set."""
    unsaved_prefixes: tuple[str, ...] = ()
    """Checkpoints leave out the frozen tensors whose names start so. The constructor must load and check those."""
    packs_by_default = True
    """False in the plain model that `accel verify` compares a layout with."""

    def __init__(self) -> None:
        super().__init__()

    @staticmethod
    def describe_inputs(options: Mapping[str, Any]) -> ModelInputs:
        """Describe the inputs that a model with these options expects of its reader, which is built first."""
        return ModelInputs()

    def loss_weight(self, batch: dict[str, Any]) -> float:
        """Return the loss's denominator: by default the count of integer `labels` that aren't -100, or else of rows."""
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
        device = next((parameter.device for parameter in self.parameters()), HOST)
        decoder = self.generation_decoder(device, max(map(len, prompts), default=0) + max_new_tokens)
        requests = [Request(prompt, stop_tokens=stop_tokens) for prompt in prompts]
        return [samples[0].answer for samples in decoder.generate(requests, max_new_tokens, GREEDY)]

    def generation_decoder(self, device: torch.device, longest: int) -> Decoder:
        """Return what runs the model's passes in generation, for texts that grow to at most `longest` tokens."""
        return RerunningDecoder(self, device)

    def find_batch_dependence(self, example: dict[str, Any]) -> tuple[int, str] | None:
        """Return `alone_above` and its reason, if the model knows of one that the trainer's probe may not see."""
        return None

    def tensor_parallel_plan(self) -> dict[str, str]:
        """For the `mesh` backend: patterns of module names to `'colwise'` or `'rowwise'`. Empty, it has no plan."""
        return {}

    def tensor_parallel_counts(self) -> dict[str, int]:
        """Return the counts that the plan splits, such as attention heads. `tensor_parallel` must divide each."""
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
        """Convert a padded microbatch, on the host, to the input of `forward`, which must accept the padded one too.

        With `join` true, rows are packed even where that saves nothing; with false, they stay padded.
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
        """Rename `trainer.initial_weights` to this model's names, if files of its kind have others."""
        return weights

    def save_files(self, serialization_dir: Path) -> None:
        """Write into the run's folder whatever an export needs beside the weights. Called once, on the first rank."""
