"""The `huggingface` model: a transformers model, a task, and the files that an export needs."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, PositiveFloat

from accel.checkpoint.adapter import Adapter
from accel.checkpoint.base import Base
from accel.checkpoint.sources import HUGGINGFACE_FILES, HUGGINGFACE_PREFIX
from accel.checkpoint.tensors import TensorSource, dtype_named
from accel.common.devices import HOST
from accel.common.errors import ConfigurationError, some_of
from accel.data.huggingface_tokenizer import loading
from accel.data.reader import DatasetReader
from accel.models.huggingface import (
    adoption,
    configuration,
    description,
    generation,
    reader_checks,
    reference,
    tensor_plan,
)
from accel.models.huggingface.export import Exporter
from accel.models.huggingface.loading import Origin, add_embeddings, load_pretrained, start_at_random
from accel.models.huggingface.lora import Adapters, LoraSettings
from accel.models.huggingface.packing.packer import Packer
from accel.models.huggingface.packing.tables import Text
from accel.models.huggingface.tasks import TASKS, check_ability
from accel.models.huggingface.tasks.embedding import Embedding
from accel.models.huggingface.tasks.preference import DEFAULT_BETA, Preference
from accel.models.model import Model
from accel.models.trial_batches import shortened
from accel.parallel.accelerator import DdpAccelerator
from accel.parallel.spans.split import TokenSplit

Task = Literal[
    "causal_lm",
    "masked_lm",
    "seq2seq",
    "sequence_classification",
    "token_classification",
    "regression",
    "preference",
    "embedding",
]


@Model.register("huggingface")
class HuggingfaceModel(Model):
    """A transformers model, by its name on the hub or its folder, with the head for `task`.

    `dropout` replaces every dropout rate, and `config` any other entries of the model's config. Without `pretrained`,
    weights start at random. `revision` and `trust_remote_code` are as in transformers. For `causal_lm`, each of
    `labels` is the token after the one at its place. `lora` freezes the model and trains adapters. Frozen weights are
    held in `frozen_dtype`. `beta` is for the task `preference`; unset, it is 0.1. `packing` computes no padding, a
    shared prefix once, and the head only at targets: `'auto'` as far as that is exact, and true or is refused.
    `temperature` divides the similarities of the task `embedding`; unset, it is 0.05.
    """

    def __init__(
        self,
        model_name: str,
        task: Task,
        dropout: Annotated[float, Field(ge=0, lt=1)] | None = None,
        config: dict[str, Any] | None = None,
        pretrained: bool = True,
        dataset_reader: DatasetReader | None = None,
        ddp_accelerator: DdpAccelerator | None = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
        lora: LoraSettings | None = None,
        frozen_dtype: Literal["float32", "bfloat16", "float16"] = "float32",
        beta: PositiveFloat | None = None,
        packing: Literal["auto"] | bool = "auto",
        temperature: PositiveFloat | None = None,
    ) -> None:
        super().__init__()
        self.task = task
        self.objective = TASKS[task]()
        if beta is not None and not self.objective.needs_reference:
            raise ConfigurationError(f"`beta` is for the task 'preference', not '{task}'.")
        self.beta = beta or DEFAULT_BETA
        if temperature is not None:
            if not isinstance(self.objective, Embedding):
                raise ConfigurationError(f"`temperature` is for the task 'embedding', not '{task}'.")
            self.objective.temperature = temperature
        self._frozen_dtype = None if frozen_dtype == "float32" else dtype_named(frozen_dtype)
        accelerator = ddp_accelerator or DdpAccelerator()
        changes = config or {}
        # A dry run builds the model without memory, and must not read its weights.
        reads_weights = pretrained and not torch.empty(0).is_meta

        reader_checks.check_kind(dataset_reader, self.objective)
        with loading(model_name):
            self._origin = Origin.find(model_name, revision, trust_remote_code)
            stored = self._origin.read_config()
            check_ability(self.objective, stored, self._origin)
            settings = configuration.changed(stored, dropout, changes)
            configuration.check_layer_drop(settings, accelerator)
            token_count = reader_checks.count_tokens(dataset_reader, settings, self._origin, pretrained)
            self.objective.configure(settings, dataset_reader, pretrained)
            if reads_weights:
                model, fresh = load_pretrained(self._origin, settings, self.objective)
            else:
                model = start_at_random(self._origin, settings, self.objective)
                fresh = set()

        fresh |= add_embeddings(model, token_count)
        if dropout is not None:
            configuration.set_dropout_modules(model, dropout, changes)
        reader_checks.check_length(dataset_reader, model)
        self.objective.prepare(model, dataset_reader)
        self._note_limits(model, dataset_reader)
        self._exporter = Exporter(model, stored, self._origin, reader_checks.tokenizer_of(dataset_reader))
        self._packer = Packer(packing, model, self.objective)

        if isinstance(lora, dict):  # from a program that builds the model itself
            lora = LoraSettings.from_config(lora)
        self._adapters = Adapters(model, lora, self.objective.heads(model), fresh) if lora else None
        # Turning the adapters off would not undo what else trains, such as grown embeddings.
        is_own_reference = self._adapters is not None and not self._adapters.trains_more
        needs_copy = self.objective.needs_reference and not is_own_reference
        copy = reference.frozen_copy(model, shares_values=reads_weights) if needs_copy else None

        def adopt(part: Any) -> Any:
            return adoption.adopt(part, accelerator, self._frozen_dtype) if reads_weights else part

        self.pretrained = adopt(model).train()
        self.reference = adopt(copy) if needs_copy else None
        self.hold_frozen()

        self._reads_weights = reads_weights
        self._describe()
        if packing is True:  # a refusal must come before the run's folder is touched
            self.settle_packing()

    def forward(
        self,
        tokens: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
        mask: torch.Tensor | None = None,
        token_types: torch.Tensor | None = None,
        *,
        decoder_tokens: torch.Tensor | None = None,
        chosen_tokens: torch.Tensor | None = None,
        chosen_labels: torch.Tensor | None = None,
        rejected_tokens: torch.Tensor | None = None,
        rejected_labels: torch.Tensor | None = None,
        target_tokens: torch.Tensor | None = None,
        target_mask: torch.Tensor | None = None,
        target_token_types: torch.Tensor | None = None,
        packed: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Without labels, returns the `logits`. For `seq2seq`, they then go on from `decoder_tokens`."""
        tables = self._packer.read(packed, self.pretrained)
        if tokens is None:
            if not isinstance(self.objective, Preference):
                raise ConfigurationError(f"model: the task '{self.task}' needs the field `tokens`.")
            pairs: dict[str, Any] = {
                "chosen_tokens": chosen_tokens,
                "chosen_labels": chosen_labels,
                "rejected_tokens": rejected_tokens,
                "rejected_labels": rejected_labels,
            }
            return self.objective.compare(self.pretrained, self._as_reference(), pairs, self.beta, tables)

        if isinstance(self.objective, Embedding):
            target = None if target_tokens is None else Text(target_tokens, target_mask, target_token_types)
            return self.objective.embed(self.pretrained, Text(tokens, mask, token_types), target, tables)

        inputs = self.objective.inputs(tokens, mask, token_types)
        if labels is None:
            return {"logits": self.objective.logits(self.pretrained, inputs, decoder_tokens)}
        if tables is None:
            return self.objective.run(self.pretrained, inputs, labels)
        return self.objective.run_packed(self.pretrained, inputs, labels, tables)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.reference is not None:
            self.reference.eval()
        return self

    def loss_weight(self, batch: dict[str, Any]) -> float:
        # Every batch passes here while it is on the host, where looking at its values costs no wait.
        if missing := [field for field in self.objective.fields if field not in batch]:
            raise ConfigurationError(
                f"model: the task '{self.task}' needs {some_of(missing)} in a batch, "
                f"but the reader gives the fields {some_of(batch)}."
            )
        self.objective.check_batch(batch)
        return self.objective.loss_weight(batch)

    @property
    def has_step_loss(self) -> bool:
        return self.objective.has_step_loss or type(self).step_loss is not HuggingfaceModel.step_loss

    def offer_step_loss(self, is_offered: bool) -> None:
        self.objective.offer_step_loss(is_offered)

    def step_loss(self, features: dict[str, torch.Tensor]) -> dict[str, Any]:
        return self.objective.step_loss(features)

    def summarize(self, counts: dict[str, Any]) -> dict[str, float]:
        return self.objective.summarize(counts)

    def generate(
        self, prompts: Sequence[Sequence[int]], max_new_tokens: int, stop_tokens: Sequence[int] = ()
    ) -> list[list[int]]:
        if not self.objective.generates or not self.pretrained.can_generate():
            raise ConfigurationError(f"model: this one, for the task '{self.task}', does not generate text.")
        return generation.generate(self.pretrained, prompts, max_new_tokens, [*self.stop_tokens, *stop_tokens])

    # Packing.

    def settle_packing(
        self, example: dict[str, Any] | None = None, device: torch.device = HOST, portable_dropout: bool = False
    ) -> None:
        models = [part for part in (self.pretrained, self.reference) if part is not None]
        # A subclass may change a batch before it passes it on, and the tables would then be of another.
        knows_tables = "packed" in inspect.signature(self.forward).parameters
        obstacle = None if knows_tables else f"{type(self).__name__}.forward has no argument `packed`"
        self._packer.settle(models, example, device, self.packs_by_default, portable_dropout, obstacle)
        self.packed_parts = self._packer.parts(is_training=True)

    def limit_packing(self, part: str, reason: str) -> None:
        self._packer.limit(part, reason)
        self.packed_parts = self._packer.parts(is_training=True)

    def split_tokens(self, split: TokenSplit) -> None:
        """From now on, this rank computes only its slice of each microbatch's joined tokens."""
        if not self._packer.is_settled:
            self.settle_packing()
        self._packer.split_tokens(split)
        self.packed_parts = self._packer.parts(is_training=True)

    def pack_microbatch(self, batch: dict[str, Any], join: bool | None = None) -> dict[str, Any]:
        return self._packer.pack(batch, self.training, join)

    def tensor_parallel_plan(self) -> dict[str, str]:
        plan = {f"pretrained.{name}": style for name, style in tensor_plan.plan_of(self.pretrained).items()}
        if self.reference is not None:
            plan |= {f"reference.{name}": style for name, style in tensor_plan.plan_of(self.reference).items()}
        return plan

    def tensor_parallel_counts(self) -> dict[str, int]:
        return tensor_plan.counts_of(self.pretrained)

    def trial_batch(self, batch: dict[str, Any]) -> dict[str, Any]:
        return shortened(batch)

    # What is frozen, and where it comes from.

    def expect_initial_weights(self) -> None:
        """They become the reference too, so turning off the adapter that trains is no longer enough."""
        if self._adapters and self.objective.needs_reference and self.reference is None:
            self._adapters.add_reference()
            self._describe()

    def hold_frozen(self) -> None:
        if self._frozen_dtype is not None:
            for part in (self.pretrained, self.reference):
                if part is not None:
                    adoption.hold_frozen(part, self._frozen_dtype)

    def describe_base(self) -> Base | None:
        return self._base

    def describe_adapter(self) -> Adapter | None:
        return self._adapter

    def translate_weights(self, weights: TensorSource) -> TensorSource:
        weights = self._exporter.from_stored(weights)
        if self._adapters is None and self.reference is None:
            return weights
        policy = weights.renamed(self._policy_name)
        if self.reference is not None:
            return policy | reference.for_copy(policy)
        return policy | reference.for_second_adapter(policy) if self.objective.needs_reference else policy

    def save_files(self, serialization_dir: Path) -> None:
        folder = serialization_dir / HUGGINGFACE_FILES
        self._exporter.save_files(self.pretrained, folder, follows_origin=self._base is None)
        self.objective.save_files(folder)

    def _note_limits(self, model: Any, reader: DatasetReader | None) -> None:
        self.longest_input = configuration.longest_input(model)
        self.stop_tokens = generation.stop_tokens_of(model, reader)
        if getattr(reader, "stop_tokens", None) and model.can_generate():
            model.generation_config.eos_token_id = list(self.stop_tokens)  # the export stops at the end of a turn

    def _describe(self) -> None:
        """This is done beforehand, since a backend changes the names in the state dict."""
        names = list(self.state_dict())
        # Without adapters the policy trains, and only its copy stays as it was loaded.
        kept = names if self._adapters else list(filter(reference.is_of_reference, names))
        self._base: Base | None = None
        if self._reads_weights and kept:
            body = self.pretrained.base_model_prefix
            self._base = description.describe_base(kept, self._origin, self._exporter.layout, body)
        self._adapter: Adapter | None = None
        if self._adapters:
            self._adapter = description.describe_adapter(names, self._adapters, self._origin, self.objective.peft_task)

    @contextmanager
    def _as_reference(self) -> Iterator[Any]:
        if self.reference is not None:
            yield self.reference
            return
        assert self._adapters is not None
        with self._adapters.as_reference(), reference.without_dropout(self.pretrained):
            yield self.pretrained

    def _policy_name(self, name: str) -> str | None:
        """Of a tensor in the initial weights. The reference of the run that they come from is of no use."""
        if reference.is_of_reference(name):
            return None
        name = name.removeprefix(HUGGINGFACE_PREFIX)
        return HUGGINGFACE_PREFIX + (self._adapters.adapted_name(name) if self._adapters else name)
