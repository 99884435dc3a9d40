"""The base class of tasks."""

import logging
from contextlib import nullcontext
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from accel.data.reader import DatasetReader
from accel.models.huggingface import configuration
from accel.models.huggingface.packing.passes import PackedPass
from accel.models.huggingface.packing.tables import Text
from accel.models.huggingface.packing.task import PackableTask
from accel.parallel.microbatches import default_loss_weight

logger = logging.getLogger(__name__)

# These convolve, pool or transform along a row, padding and all, whatever the mask says.
_SEE_PADDING = {"canine", "convbert", "fnet", "funnel", "mobilebert", "nystromformer", "prophetnet", "yoso"}


class Objective(nn.Module, PackableTask):
    """How a transformers model is set up for a task, called and scored.

    `configure` is called before the model is built, and `prepare` after. It is a module so that its buffers follow the
    model to the device.
    """

    name: ClassVar[str]
    auto_class: str
    """transformers' class."""
    peft_task: ClassVar[str | None] = None
    """peft's name for it."""
    reader_names: ClassVar[tuple[str, ...]]
    """The built-in readers that give its labels."""
    has_own_head = False
    """Whether a pretrained model is expected to come without this task's head."""
    needs_reference = False
    """Whether the loss compares the model with itself as it was loaded."""
    generates = False
    has_step_loss = False
    """Whether a pass returns `features` for `step_loss`."""

    @classmethod
    def suits(cls, config: Any) -> bool:
        import transformers

        is_remote = cls.auto_class in (getattr(config, "auto_map", None) or {})
        return is_remote or type(config) in getattr(transformers, cls.auto_class)._model_mapping

    def configure(self, config: Any, reader: DatasetReader | None, pretrained: bool) -> None:
        """Change the config as the task needs, or refuse."""

    def prepare(self, model: Any, reader: DatasetReader | None) -> None:
        self._pad_id = configuration.token_id(model.config, "pad_token_id") or 0
        self._has_cache = any(hasattr(part, "use_cache") for _, part in configuration.parts(model.config))
        if model.config.model_type in _SEE_PADDING:
            logger.warning(
                "A model of type '%s' sees the padding of a row, as it does in transformers, so its results depend a "
                "little on which rows share a microbatch. With data_loader.batch_size 1 they don't.",
                model.config.model_type,
            )

    def heads(self, model: Any) -> list[str]:
        """The modules that belong to the task, and train whole under LoRA."""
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

    def check_batch(self, batch: dict[str, Any]) -> None:
        """Refuse a batch, on the host, on which the model would fail or learn nonsense."""

    def loss_weight(self, batch: dict[str, Any]) -> float:
        return default_loss_weight(batch)

    def logits(self, model: Any, inputs: dict[str, Any], decoder_tokens: torch.Tensor | None) -> Any:
        """For a batch without labels."""
        return model(**inputs).logits

    def run(self, model: Any, inputs: dict[str, Any], labels: torch.Tensor) -> dict[str, Any]:
        """The `loss` and the `counts`."""
        raise NotImplementedError

    def run_packed(
        self, model: Any, inputs: dict[str, Any], labels: torch.Tensor, packed: PackedPass
    ) -> dict[str, Any]:
        """The same, by a packed batch's tables. The `inputs` and the `labels` are padded."""
        with packed.joining_in_body(model, ["tokens"]):
            return self.run(model, inputs, labels)

    def offer_step_loss(self, is_offered: bool) -> None:
        """For a task that can do without one."""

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
