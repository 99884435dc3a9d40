"""The base class of tasks."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from accel.common.errors import ConfigurationError, some_of
from accel.data.microbatches import default_loss_weight
from accel.data.reader import DatasetReader
from accel.data.rollouts import Rollout
from accel.models.huggingface import configuration
from accel.models.huggingface.packing.passes import PackableTask, PackedPass, Text
from accel.models.huggingface.sentence_modules import Find


@dataclass(frozen=True)
class StepModels:
    """The transformers models that a task may run in a step."""

    policy: Any
    """The one that trains."""
    reference: Callable[[], AbstractContextManager[Any]]
    """Yields the model as it was loaded, if the task `needs_reference`. It may be the policy with its adapters off."""
    teacher: Any = None
    teacher_pass: PackedPass | None = None
    """The step's packed pass, with the teacher's head and way of counting positions."""


class Objective(nn.Module, PackableTask):
    """A task: how a transformers model is set up for it, and its step, from a batch's fields to the loss and metrics.

    The constructor takes the task's own config keys. `configure` is called before the model is built, and `read_base`
    and `prepare` after. It is a module so that its buffers follow the model to the device.
    """

    name: ClassVar[str]
    auto_class: str
    """The name of transformers' auto class."""
    peft_task: ClassVar[str | None] = None
    """peft's name for the task."""
    reader_names: ClassVar[tuple[str, ...]]
    """The built-in readers that give its labels."""
    optional_fields: ClassVar[tuple[str, ...]] = ("tokens", "labels", "mask", "token_types")
    """The fields that `step` takes beside `fields`, or in their place when no loss is wanted."""
    has_own_head = False
    """Whether a pretrained model is expected to come without this task's head."""
    needs_reference = False
    """Whether the loss compares the model with itself as it was loaded."""
    keeps_own_dropout = True
    """Whether the model has its config's rates of dropout unless `dropout` is set."""
    generates = False
    rollout: Rollout | None = None
    """Set by a task that trains on the model's own samples."""
    default_validation_metric = "-loss"
    own_auxiliary_loss = False
    """Whether the model adds a loss over its batch that is not known to be one of `step_loss`."""
    has_step_loss = False
    """Whether a pass returns `features` for `step_loss`."""

    @classmethod
    def suits(cls, config: Any) -> bool:
        import transformers

        is_remote = cls.auto_class in (getattr(config, "auto_map", None) or {})
        return is_remote or type(config) in getattr(transformers, cls.auto_class)._model_mapping

    def configure(self, config: Any, reader: DatasetReader | None, pretrained: bool) -> None:
        """Change the config as the task needs, or refuse."""

    def read_base(self, find_settings: Find, find_weights: Find | None) -> Sequence[str]:
        """Take what the task needs from the base's other files. Return the names of the settings files that it read."""
        return ()

    def prepare(self, model: Any, reader: DatasetReader | None) -> None:
        self._pad_id = configuration.token_id(model.config, "pad_token_id") or 0
        self._has_cache = any(hasattr(part, "use_cache") for _, part in configuration.parts(model.config))
        if getattr(model.config, "is_encoder_decoder", False):  # some of their classifiers turn it off themselves
            self._has_cache &= "use_cache" in inspect.signature(model.forward).parameters

    def heads(self, model: Any) -> list[str]:
        """Return the names of the task's head modules, which are fully fine-tuned under LoRA."""
        if not self.has_own_head:
            return []
        beside_body = {name: child for name, child in model.named_children() if child is not model.base_model}
        return [name for name, child in beside_body.items() if list(child.parameters())]

    def inputs(
        self, tokens: torch.Tensor, mask: torch.Tensor | None, token_types: torch.Tensor | None
    ) -> dict[str, Any]:
        """The model's keyword arguments. Each tensor is (rows, length)."""
        # A config may ask for tuples, as those that were saved for TorchScript do.
        inputs: dict[str, Any] = {"input_ids": tokens, "return_dict": True}
        if token_types is not None:
            inputs["token_type_ids"] = token_types
        if mask is not None:
            inputs["attention_mask"] = mask
            # Some models find the padding by its id.
            inputs["input_ids"] = tokens.masked_fill(mask == 0, self._pad_id)
        if self._has_cache:
            inputs["use_cache"] = False
        return inputs

    def refuse_unknown_fields(self, names: Iterable[str]) -> None:
        known = dict.fromkeys([*self.fields, *self.optional_fields])
        if unknown := sorted(name for name in names if name not in known):
            raise ConfigurationError(
                f"model: the task '{self.name}' takes the fields {', '.join(known)}, "
                f"but the batch also has {some_of(unknown)}. Leave those out in the reader."
            )

    def check_batch(self, batch: dict[str, Any]) -> None:
        """Refuse a batch, on the host, on which the model would fail or learn nonsense."""

    def loss_weight(self, batch: dict[str, Any]) -> float:
        return default_loss_weight(batch)

    def step(self, models: StepModels, batch: dict[str, torch.Tensor], packed: PackedPass | None) -> dict[str, Any]:
        """Run all passes over one microbatch. Return the `loss` and the `counts`, or without labels the `logits`."""
        source = self.source(batch)
        inputs = self.inputs(source.tokens, source.mask, source.token_types)
        if "labels" not in batch:
            return {"logits": self.logits(models.policy, inputs, batch)}
        if packed is None:
            return self.run(models.policy, inputs, batch["labels"])
        return self.run_packed(models.policy, inputs, batch["labels"], packed)

    def source(self, batch: dict[str, torch.Tensor]) -> Text:
        if "tokens" not in batch:
            raise ConfigurationError(f"model: the task '{self.name}' needs the field `tokens`.")
        return Text(batch["tokens"], batch.get("mask"), batch.get("token_types"))

    def logits(self, model: Any, inputs: dict[str, Any], batch: dict[str, torch.Tensor]) -> Any:
        """Return the logits for a batch without labels."""
        return model(**inputs).logits

    def run(self, model: Any, inputs: dict[str, Any], labels: torch.Tensor) -> dict[str, Any]:
        """Run the model, and return the `loss` and the `counts`."""
        raise NotImplementedError

    def run_packed(
        self, model: Any, inputs: dict[str, Any], labels: torch.Tensor, packed: PackedPass
    ) -> dict[str, Any]:
        """Like `run`, but packed. The `inputs` and the `labels` are those of the padded batch."""
        with packed.joining_in_body(model, ["tokens"]):
            return self.run(model, inputs, labels)

    def offer_step_loss(self, is_offered: bool) -> None:
        """Tell a task whose step loss is optional whether the caller supports one."""

    def step_loss(self, features: dict[str, torch.Tensor]) -> dict[str, Any]:
        raise NotImplementedError

    def save_files(self, folder: Path) -> None:
        """Add what an export needs beside transformers' own files."""

    def trial_values(self, model: Any, text: Text, packed: PackedPass | None) -> torch.Tensor:
        assert text.mask is not None
        with packed.joining_in_body(model, ["tokens"]) if packed else nullcontext():
            values: torch.Tensor = model(**self.inputs(text.tokens, text.mask, text.token_types))[0]
        return values[text.mask.bool()] if values.dim() == 3 else values

    def summarize(self, counts: dict[str, Any]) -> dict[str, float]:
        raise NotImplementedError
