"""Models from the transformers library."""

import logging
import os
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from pydantic import Field

from accel.checkpoint.sources import HUGGINGFACE_FILES
from accel.common.errors import ConfigurationError, did_you_mean, some_of
from accel.data.collation import IGNORED_LABEL
from accel.data.huggingface import loading
from accel.data.reader import DatasetReader
from accel.models.classification import class_counts, class_metrics
from accel.models.entities import EntityCounter, entity_metrics
from accel.models.model import Model
from accel.models.transformer_lm import perplexity
from accel.parallel.accelerator import DdpAccelerator

logger = logging.getLogger(__name__)

Task = Literal["causal_lm", "masked_lm", "seq2seq", "sequence_classification", "token_classification"]

# For each task, transformers' class and the built-in reader that gives its labels.
_TASKS = {
    "causal_lm": ("AutoModelForCausalLM", "text"),
    "masked_lm": ("AutoModelForMaskedLM", "masked_text"),
    "seq2seq": ("AutoModelForSeq2SeqLM", "text_pairs"),
    "sequence_classification": ("AutoModelForSequenceClassification", "labelled_text"),
    "token_classification": ("AutoModelForTokenClassification", "tagged_words"),
}


@Model.register("huggingface")
class HuggingfaceModel(Model):
    """A transformers model, by its name on the hub or its folder, with the head for `task`.

    `dropout` replaces every dropout rate, and `config` any other entries of the model's config. Without `pretrained`,
    weights start at random. For `causal_lm`, each of `labels` is the token after the one at its place.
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
    ) -> None:
        super().__init__()
        self.task, self._is_classifier = task, task.endswith("classification")
        self._tokenizer: Any = getattr(getattr(dataset_reader, "tokenizer", None), "inner", None)
        with loading(model_name) as transformers:
            self._config = transformers.AutoConfig.from_pretrained(name := os.path.expanduser(model_name))
            self._configure(dropout, config or {}, dataset_reader)
            self._check_reader(dataset_reader, model_name, pretrained)
            auto = getattr(transformers, _TASKS[task][0])
            if pretrained and not torch.empty(0).is_meta:
                loaded = self._load(transformers, auto, name)
                self.pretrained = (ddp_accelerator or DdpAccelerator()).adopt_pretrained(loaded).train()
            else:
                self.pretrained = auto.from_config(self._config, dtype=torch.float32)
        for buffer in self.pretrained.buffers():
            buffer.data = buffer.data.float() if buffer.is_floating_point() else buffer.data
        tags = [tag for _, tag in sorted(self._config.id2label.items())]
        has_entities = task == "token_classification" and EntityCounter.understands(tags)
        self.entity_counter = EntityCounter(tags) if has_entities else None

    def forward(
        self,
        tokens: torch.Tensor,
        labels: torch.Tensor,
        mask: torch.Tensor | None = None,
        token_types: torch.Tensor | None = None,
    ) -> dict[str, Any]:
        inputs: dict[str, Any] = {"input_ids": tokens}
        if token_types is not None:
            inputs["token_type_ids"] = token_types
        if mask is not None:
            inputs["attention_mask"] = mask
            # Some models find the padding by its id.
            inputs["input_ids"] = tokens.masked_fill(mask == 0, self._config.pad_token_id or 0)
        if hasattr(self._config, "use_cache"):
            inputs["use_cache"] = False
        if self.task == "causal_lm":
            logits = self.pretrained(**inputs).logits
            loss = F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())
        else:
            output = self.pretrained(**inputs, labels=labels)
            loss, logits = output.loss, output.logits
        if self._is_classifier:
            entities = self.entity_counter(logits.argmax(-1), labels) if self.entity_counter else {}
            return {"loss": loss, "counts": class_counts(logits, labels) | entities}
        targets = (labels != IGNORED_LABEL).sum()
        counts = {"surprisal": torch.where(targets > 0, loss.detach() * targets, 0.0), "targets": targets}
        if self.task != "causal_lm":
            counts["correct"] = (logits.argmax(-1) == labels).sum()
        return {"loss": loss, "counts": counts}

    def summarize(self, counts: dict[str, Any]) -> dict[str, float]:
        if self._is_classifier:
            return class_metrics(counts) | (entity_metrics(counts) if self.entity_counter else {})
        accuracy = {"accuracy": counts["correct"] / max(counts["targets"], 1)} if "correct" in counts else {}
        return {"perplexity": perplexity(counts), **accuracy}

    def save_files(self, serialization_dir: Path) -> None:
        folder = serialization_dir / HUGGINGFACE_FILES
        self.pretrained.config.architectures = [type(self.pretrained).__name__]
        generation = self.pretrained.generation_config if self.pretrained.can_generate() else None
        for part in (self.pretrained.config, self._tokenizer, generation):
            if part is not None:
                part.save_pretrained(folder)

    def _load(self, transformers: Any, auto: Any, name: str) -> Any:
        """In the file's own type, the weights stay mapped and unread until the backend takes its part."""
        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()  # or every rank prints its table of odd keys
        try:
            model, report = auto.from_pretrained(
                name, config=self._config, dtype="auto", ignore_mismatched_sizes=True, output_loading_info=True
            )
        finally:
            transformers.logging.set_verbosity(verbosity)
        resized = sorted(key for key, *_ in report["mismatched_keys"])
        in_body = [key for key in resized if key.startswith(f"{model.base_model_prefix}.") or not self._is_classifier]
        if in_body:
            raise ConfigurationError(
                f"config: changes the shape of {some_of(in_body, 3)}, so the weights of {name} don't fit. "
                "Set `pretrained` to false to start at random."
            )
        if fresh := sorted([*report["missing_keys"], *resized]):
            logger.info("%s has no weights that fit %s, which are initialised anew.", name, some_of(fresh))
        if unused := sorted(report["unexpected_keys"]):
            logger.info("This task does not use its %s.", some_of(unused))
        return model

    def _configure(self, dropout: float | None, changes: dict[str, Any], reader: DatasetReader | None) -> None:
        config, known = self._config, self._config.to_dict()
        rates = [
            key for key, value in known.items() if "drop" in key and type(value) in (int, float) and 0 <= value < 1
        ]
        for key, value in (dict.fromkeys(rates if dropout is not None else [], dropout) | changes).items():
            if not hasattr(config, key):
                raise ConfigurationError(f"config: {type(config).__name__} has no '{key}'.{did_you_mean(key, known)}")
            setattr(config, key, 0.0 if "layerdrop" in key and key not in changes else value)
        if names := getattr(getattr(reader, "labels", None), "names", None):
            if len(names) < 2:
                raise ConfigurationError(f"the data has only one label, '{names[0]}'.")
            # A head that was trained on these very labels has them in an order of its own.
            if list(config.id2label.values()) != names and set(config.id2label.values()) == set(names):
                raise ConfigurationError(
                    f"set the reader's `labels` to {list(config.id2label.values())}, the order of the model's head."
                )
            config.id2label = dict(enumerate(names))
            config.label2id = {name: number for number, name in enumerate(names)}
            config.problem_type = "single_label_classification" if self.task == "sequence_classification" else None
        if getattr(config, "pad_token_id", None) is None:
            config.pad_token_id = getattr(config, "eos_token_id", None) if self._is_classifier else None
        if self._is_classifier and self._tokenizer is not None and self._tokenizer.pad_token is None:
            self._tokenizer.pad_token = self._tokenizer.eos_token

    def _check_reader(self, reader: Any, model_name: str, pretrained: bool) -> None:
        built_in = [name for _, name in _TASKS.values()]
        if reader is None or reader.registered_name() not in built_in:
            return
        if reader.registered_name() != _TASKS[self.task][1]:
            raise ConfigurationError(
                f"the task '{self.task}' needs the reader '{_TASKS[self.task][1]}', not '{reader.registered_name()}'."
            )
        if (pretrained and self._tokenizer is None) or reader.tokenizer.vocab_size > self._config.vocab_size:
            raise ConfigurationError(
                f"needs its own tokens: give the reader tokenizer: {{type: 'huggingface', model_name: '{model_name}'}}."
            )
        most = getattr(self._config, "max_position_embeddings", None)
        if most and reader.sequence_length > most:
            raise ConfigurationError(
                f"takes at most {most} tokens, but the reader's sequence_length is {reader.sequence_length}."
            )
