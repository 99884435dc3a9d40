"""The `huggingface` model: a transformers model, a task, and the files that an export needs."""

import inspect
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import torch
from pydantic import Field

from accel.backends.accelerator import DdpAccelerator
from accel.checkpoint.adapter import Adapter
from accel.checkpoint.base import Base
from accel.checkpoint.pretrained_layout import SENTENCE_PREFIX
from accel.checkpoint.sources import HUGGINGFACE_FILES, HUGGINGFACE_PREFIX
from accel.checkpoint.tensors import TensorSource, plain_name
from accel.common.config.blueprint import located
from accel.common.devices import HOST
from accel.common.errors import ConfigurationError, some_of
from accel.common.storage.kept_files import next_copy, run_has_all_weights, run_has_begun
from accel.data.microbatches import shortened
from accel.data.reader import DatasetReader, ModelInputs
from accel.data.tokenizers import HuggingfaceTokenizer, loading
from accel.decoding.decoder import Decoder
from accel.model import Model
from accel.models.huggingface import configuration, export, generation, reader_checks
from accel.models.huggingface.deferred import read_now, seed_of_start
from accel.models.huggingface.loading import add_embeddings, build, check_quantization, find_origin, keep_settings
from accel.models.huggingface.lora import Adapters, LoraSettings
from accel.models.huggingface.packing import traits
from accel.models.huggingface.packing.packer import Packer
from accel.models.huggingface.tasks import TASK_KEYS, TASKS, build_task, check_ability
from accel.models.huggingface.tasks.distillation import Distillation
from accel.models.huggingface.tasks.objective import StepModels
from accel.models.huggingface.teacher import Teacher, load_teacher
from accel.models.huggingface.weights import (
    FrozenStorage,
    adopt,
    follow_autocast,
    for_reference,
    frozen_copy,
    hold_frozen,
    is_of_reference,
    start_magnitudes,
    warn_of_unquantized,
    without_dropout,
)
from accel.parallel.spans.split import TokenSplit
from accel.transforms.frozen import default_frozen_dtype

logger = logging.getLogger(__name__)

if TYPE_CHECKING:
    Task = str
else:
    Task = Literal[tuple(TASKS)]


@Model.register("huggingface")
class HuggingfaceModel(Model):
    """A transformers model, by its name on the hub or its folder, with the head for `task`.

    `dropout` replaces every dropout rate; unset, it is 0 on preferences and on samples, and else `'own'`: the model's.
    `config` replaces any other entries of the model's config. Without `pretrained`, weights start at random.
    `revision` and `trust_remote_code` are as in transformers. For `causal_lm`, each of `labels` is the token after the
    one at its place. `lora` freezes the model and trains adapters. Frozen weights are held in `frozen_dtype`; unset,
    that is `'auto'` on a GPU, for the type of the base's files, and float32 elsewhere; `'nf4'` is QLoRA's four bits.
    `packing` computes no padding, a shared prefix once, and the head only at targets: `'auto'` as far as that is exact,
    and true or is refused. A task may have keys of its own.
    """

    variants = TASK_KEYS

    def __init__(
        self,
        model_name: str,
        task: Task,
        dropout: Annotated[float, Field(ge=0, lt=1)] | Literal["own"] | None = None,
        config: dict[str, Any] | None = None,
        pretrained: bool = True,
        dataset_reader: DatasetReader | None = None,
        ddp_accelerator: DdpAccelerator | None = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
        lora: LoraSettings | None = None,
        frozen_dtype: Literal["auto", "float32", "bfloat16", "float16", "nf4"] | None = None,
        packing: Literal["auto"] | bool = "auto",
        **task_options: Any,
    ) -> None:
        super().__init__()
        self.task = task
        self.objective = build_task(task, **task_options)
        self.on_policy_rollout = self.objective.rollout
        self.default_validation_metric = self.objective.default_validation_metric
        # With dropout, the policy would differ from its reference at the start, and from what has drawn its samples.
        needs_same_passes = self.objective.needs_reference or self.objective.rollout
        if dropout is None and (needs_same_passes or not self.objective.keeps_own_dropout):
            dropout = 0.0
        rate = None if dropout == "own" else dropout
        accelerator = ddp_accelerator or DdpAccelerator()
        frozen_type = frozen_dtype or default_frozen_dtype(accelerator.device)
        changes = config or {}
        # A dry run builds the model without memory, and must not read its weights.
        reads_weights = pretrained and not torch.empty(0).is_meta

        reader_checks.check_kind(dataset_reader, self.objective)
        kept = next_copy("settings")
        self._origin = origin = find_origin(model_name, revision, trust_remote_code, kept.folder)
        with loading(origin.name):
            stored = origin.read_config()
            check_ability(self.objective, stored, origin)
            settings = configuration.changed(stored, rate, changes)
            check_quantization(origin, settings, pretrained)
            configuration.check_layer_drop(settings, accelerator)
            if not run_has_begun():
                configuration.check_attention(settings)
            own_tokenizer = reader_checks.own_tokenizer(dataset_reader, origin) if pretrained else None
            token_count = reader_checks.count_tokens(dataset_reader, settings, origin, own_tokenizer, pretrained)
            self.objective.configure(settings, dataset_reader, pretrained)
            seed = 0 if pretrained else seed_of_start(accelerator)
            model, fresh, unread = build(
                origin, settings, self.objective.auto_class, self.objective.has_own_head, reads_weights, seed
            )
            reads_weights = fresh is not None
            # A dry run downloads none.
            has_files = reads_weights or (pretrained and origin.commit is None and not run_has_all_weights())
            self._frozen = FrozenStorage.of(frozen_type, origin, stored, has_files)
            files_read = self.objective.read_base(origin.settings_file, origin.file if reads_weights else None)
        kept.promise(partial(keep_settings, origin, files_read))

        follow_autocast(model)
        fresh = (fresh or set()) | add_embeddings(model, token_count, unread)
        if rate is not None:
            configuration.set_dropout_modules(model, rate, changes)
        reader_checks.check_length(dataset_reader, model)
        self.objective.prepare(model, dataset_reader)
        self._note_limits(model, dataset_reader)
        self._stored_config = stored
        self._tokenizer = reader_checks.tokenizer_of(dataset_reader)
        self._layout = export.trace_layout(model)
        self._packer = Packer(packing, model, self.objective)

        if isinstance(lora, dict):  # from a program that builds the model itself
            lora = LoraSettings.from_config(lora)
        if lora and lora.modules_to_save is None and pretrained:
            read_now(configuration.token_tables(model), unread)
            fresh |= _embeddings_to_train(model, dataset_reader, own_tokenizer, reads_weights)
        self._adapters = Adapters(model, lora, self.objective.heads(model), fresh) if lora else None
        if self._adapters:
            start_magnitudes(self._adapters, unread, self._frozen.dtypes(model) if self._frozen else {})
        # Turning the adapters off would not undo what else trains, such as grown embeddings.
        is_own_reference = self._adapters is not None and not self._adapters.trains_more
        needs_copy = self.objective.needs_reference and not is_own_reference
        copy = frozen_copy(model, unread, is_mapped=reads_weights) if needs_copy else None

        self.pretrained = adopt(model, accelerator, self._frozen, unread, is_mapped=reads_weights).train()
        self.reference = adopt(copy, accelerator, self._frozen, unread, is_mapped=reads_weights) if needs_copy else None
        self._loaded_teacher: Teacher | None = None
        if isinstance(self.objective, Distillation) and self.objective.teacher_name:
            name, commit = self.objective.teacher_name, self.objective.teacher_revision
            with located("teacher"):
                teacher = load_teacher(name, commit, model, origin, dataset_reader, frozen_type)
            self.objective.words = teacher.words
            self._adopt_teacher(teacher, accelerator)
        self.hold_frozen()
        if frozen_type == "nf4":
            warn_of_unquantized(list(self._models().values())[-1])

        self._reads_weights = reads_weights
        self._describe()
        if packing is True:  # a refusal must come before the run's folder is touched
            self.settle_packing()

    @staticmethod
    def describe_inputs(options: Mapping[str, Any]) -> ModelInputs:
        # A subclass may have other options.
        if not {"model_name", "task"} <= options.keys():
            return ModelInputs()
        inputs = reader_checks.describe_inputs(options)
        if options["task"] == Distillation.name and options.get("teacher") and inputs.positions:
            theirs = {"model_name": options["teacher"], "revision": options.get("teacher_revision"), "config": None}
            limit = reader_checks.describe_inputs({**options, **theirs}).positions
            return replace(inputs, positions=min(inputs.positions, limit or inputs.positions))
        return inputs

    def forward(
        self,
        tokens: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
        mask: torch.Tensor | None = None,
        token_types: torch.Tensor | None = None,
        *,
        packed: dict[str, Any] | None = None,
        **fields: Any,
    ) -> dict[str, Any]:
        """Run the task's step, which names the further `fields` that it takes. Without labels, return the `logits`."""
        given = {"tokens": tokens, "labels": labels, "mask": mask, "token_types": token_types, **fields}
        batch = {name: value for name, value in given.items() if value is not None}
        self.objective.refuse_unknown_fields(batch)
        models = StepModels(self.pretrained, self._as_reference)
        if self._loaded_teacher:
            its_pass = self._packer.read(packed, self.teacher, of_teacher=True)
            models = replace(models, teacher=self.teacher, teacher_pass=its_pass)
        return self.objective.step(models, batch, self._packer.read(packed, self.pretrained))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for frozen in list(self._models().values())[1:]:
            frozen.eval()
        return self

    def loss_weight(self, batch: dict[str, Any]) -> float:
        # Every batch passes here while it is on the host, where looking at its values costs no wait.
        if missing := [field for field in self.objective.fields if field not in batch]:
            raise ConfigurationError(
                f"model: the task '{self.task}' needs {some_of(missing)} in a batch, "
                f"but the reader gives the fields {some_of(batch)}."
            )
        if type(self).forward is HuggingfaceModel.forward:  # a subclass may take fields of its own
            self.objective.refuse_unknown_fields(batch.keys() - {"packed"})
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

    def generation_decoder(self, device: torch.device, longest: int) -> Decoder:
        if not self.objective.generates or not self.pretrained.can_generate():
            raise ConfigurationError(f"model: this one, for the task '{self.task}', does not generate text.")
        decoder = self._choose_decoder(device, longest)
        decoder.unused_prefixes = tuple(f"{name}." for name in self._models() if name != "pretrained")
        return decoder

    def _choose_decoder(self, device: torch.device, longest: int) -> Decoder:
        model = self.pretrained
        if generation.own_loop_is_wrong(model):
            return super().generation_decoder(device, longest)
        # Above these lengths, a row's result depends on the others of its batch.
        limits = [each for each in (self.alone_above, traits.width_of_first_frequencies(model)) if each is not None]
        alone_above = min(limits, default=None)
        longest = min(longest, self.longest_input or longest)
        if (alone_above is None or longest <= alone_above) and self._packer.can_cache(model):
            return generation.CachingDecoder(model, self._packer.head, device, self.stop_tokens)
        return generation.OwnLoopDecoder(model, alone_above, device, self.stop_tokens)

    def find_batch_dependence(self, example: dict[str, Any]) -> tuple[int, str] | None:
        if self.objective.own_auxiliary_loss:
            return 0, "its auxiliary loss is over a whole batch"
        return self._packer.find_batch_dependence(example)

    # Packing.

    def settle_packing(
        self, example: dict[str, Any] | None = None, device: torch.device = HOST, portable_dropout: bool = False
    ) -> None:
        models = list(self._models().values())
        # A subclass may change a batch before it passes it on, and the tables would then be of another.
        knows_tables = "packed" in inspect.signature(self.forward).parameters
        unsupported = None if knows_tables else f"{type(self).__name__}.forward has no argument `packed`"
        self._packer.settle(models, example, device, self.packs_by_default, portable_dropout, unsupported)
        self.packed_parts = self._packer.parts(is_training=True)

    def limit_packing(self, part: str, reason: str) -> None:
        self._packer.limit(part, reason)
        self.packed_parts = self._packer.parts(is_training=True)

    def split_tokens(self, split: TokenSplit) -> None:
        """From now on, this rank computes only its slice of each microbatch's packed tokens."""
        if not self._packer.is_settled:
            self.settle_packing()
        self._packer.split_tokens(split)
        self.packed_parts = self._packer.parts(is_training=True)

    def pack_microbatch(self, batch: dict[str, Any], join: bool | None = None) -> dict[str, Any]:
        return self._packer.pack(batch, self.training, join)

    def tensor_parallel_plan(self) -> dict[str, str]:
        plans = {prefix: configuration.plan_of(model) for prefix, model in self._models().items()}
        return {f"{prefix}.{name}": style for prefix, plan in plans.items() for name, style in plan.items()}

    def tensor_parallel_counts(self) -> dict[str, int]:
        theirs = configuration.counts_of(self.teacher) if self._loaded_teacher else {}
        return configuration.counts_of(self.pretrained) | {f"{noun} of the teacher": theirs[noun] for noun in theirs}

    def trial_batch(self, batch: dict[str, Any]) -> dict[str, Any]:
        return shortened(batch)

    # Frozen weights and the base model.

    def expect_initial_weights(self) -> None:
        """Add a frozen reference adapter: the initial weights are the reference too, so disabling LoRA won't do."""
        if self._adapters and self.objective.needs_reference and self.reference is None:
            self._adapters.add_reference()
            self._describe()

    def hold_frozen(self) -> None:
        teacher = self._loaded_teacher
        for name, model in self._models().items():
            if storage := teacher.storage if teacher and name == "teacher" else self._frozen:
                hold_frozen(model, storage)

    def describe_base(self) -> Base | None:
        return self._base

    def describe_adapter(self) -> Adapter | None:
        return self._adapter

    def translate_weights(self, weights: TensorSource) -> TensorSource:
        weights = self._layout.from_stored(weights) if self._layout else weights
        policy = weights.renamed(self._policy_name)
        if self._adapters is None and self.reference is None:
            return policy if type(self) is HuggingfaceModel else weights
        if not self.objective.needs_reference:
            return policy
        return policy | for_reference(policy, is_copy=self.reference is not None)

    def save_files(self, serialization_dir: Path) -> None:
        folder = serialization_dir / HUGGINGFACE_FILES
        export.save_files(self.pretrained, self._stored_config, self._origin, self._tokenizer, self._layout, folder)
        self.objective.save_files(folder)

    def _models(self) -> dict[str, Any]:
        """Return the transformers models by their attributes' names, the one that trains first."""
        teacher = self.teacher if self._loaded_teacher else None
        models = {"pretrained": self.pretrained, "reference": self.reference, "teacher": teacher}
        return {name: model for name, model in models.items() if model is not None}

    def _adopt_teacher(self, teacher: Teacher, accelerator: DdpAccelerator) -> None:
        self._loaded_teacher = teacher
        self._packer.add_teacher(teacher.model, teacher.task)
        self.teacher = adopt(teacher.model, accelerator, teacher.storage, teacher.unread, teacher.is_mapped)
        self.unsaved_prefixes = ("teacher.",)
        limits = (self.longest_input, configuration.longest_input(teacher.model))
        self.longest_input = min(filter(None, limits), default=None)

    def _note_limits(self, model: Any, reader: DatasetReader | None) -> None:
        self.longest_input = configuration.longest_input(model)
        self.stop_tokens = generation.stop_tokens_of(model, reader)
        if getattr(reader, "stop_tokens", None) and model.can_generate():
            model.generation_config.eos_token_id = list(self.stop_tokens)  # the export stops at the end of a turn

    def _describe(self) -> None:
        """Record the base and the adapter now, since a backend changes the names in the state dict."""
        names = [name for name in self.state_dict() if not name.startswith((SENTENCE_PREFIX, *self.unsaved_prefixes))]
        # Without adapters the policy trains, and only its copy stays as it was loaded.
        kept = names if self._adapters else list(filter(is_of_reference, names))
        self._base: Base | None = None
        if self._reads_weights and kept:
            body = self.pretrained.base_model_prefix
            self._base = export.describe_base(kept, self._origin, self._layout, body)
        self._adapter: Adapter | None = None
        if self._adapters:
            self._adapter = export.describe_adapter(names, self._adapters, self._origin, self.objective.peft_task)

    @contextmanager
    def _as_reference(self) -> Iterator[Any]:
        if self.reference is not None:
            yield self.reference
            return
        assert self._adapters is not None
        with self._adapters.as_reference(), without_dropout(self.pretrained):
            yield self.pretrained

    def _policy_name(self, name: str) -> str | None:
        """Map a name in the initial weights to the policy's. The earlier run's reference model is dropped."""
        if is_of_reference(name):
            return None
        if name.startswith(SENTENCE_PREFIX):
            return name
        name = plain_name(name).removeprefix(HUGGINGFACE_PREFIX)
        return HUGGINGFACE_PREFIX + (self._adapters.adapted_name(name) if self._adapters else name)


def _embeddings_to_train(model: Any, reader: Any, own: HuggingfaceTokenizer | None, has_weights: bool) -> set[str]:
    """Return the names of the embedding matrices if some tokens are new to the model: no adapter could learn those."""
    if not (tokens := reader_checks.unlearnt_tokens(reader, own, model, has_weights)):
        return set()
    logger.info(
        "The base has not learnt %s, so its embeddings and head train too, unless `lora.modules_to_save` is set.",
        some_of(tokens),
    )
    tables = set(configuration.token_tables(model))
    return {name for name, parameter in model.named_parameters(remove_duplicate=False) if parameter in tables}
