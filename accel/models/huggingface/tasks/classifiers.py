"""The tasks that put a small head on the model: a class for each row or word, or a number for each row."""

import logging
import re
from typing import Any

import torch

from accel.common.errors import ConfigurationError, some_of
from accel.common.storage.kept_files import run_has_begun
from accel.data.reader import DatasetReader
from accel.data.readers.labels import Labels
from accel.models.huggingface import configuration
from accel.models.huggingface.tasks.objective import Objective
from accel.models.metrics import (
    EntityCounter,
    class_counts,
    class_metrics,
    entity_metrics,
    regression_counts,
    regression_metrics,
    squared_error,
)

logger = logging.getLogger(__name__)


class _Head(Objective):
    has_own_head = True

    def prepare(self, model: Any, reader: DatasetReader | None) -> None:
        """A decoder's head finds the end of a row by the padding's id, which many decoders come without.

        It is set only now, since a model that is built with one gives that token's embedding no gradient.
        """
        tokenizer = getattr(getattr(reader, "tokenizer", None), "inner", None)
        choices = [
            configuration.token_id(model.config, "pad_token_id"),
            getattr(tokenizer, "pad_token_id", None),
            configuration.token_id(model.config, "eos_token_id"),
            getattr(tokenizer, "eos_token_id", None),
        ]
        pad_id = next((choice for choice in choices if choice is not None), None)
        model.config.pad_token_id = pad_id
        configuration.text_part(model.config).pad_token_id = pad_id
        # Whoever uses the export must pad with the same token.
        if tokenizer is not None and tokenizer.pad_token is None and pad_id is not None and pad_id < len(tokenizer):
            tokenizer.pad_token = tokenizer.convert_ids_to_tokens(pad_id)
        super().prepare(model, reader)


class _RowHead(_Head):
    auto_class = "AutoModelForSequenceClassification"
    peft_task = "SEQ_CLS"
    reader_names = ("labelled_text",)

    def prepare(self, model: Any, reader: DatasetReader | None) -> None:
        super().prepare(model, reader)
        if model.config.pad_token_id is None:
            raise ConfigurationError("has no token to pad with. Name one, as in `config: {pad_token_id: 0}`.")
        summary = getattr(getattr(model, "sequence_summary", None), "summary_type", "first")
        # XLNet's positions are relative, so moving a row changes nothing else.
        self._pads_on_the_left = summary in ("last", "cls_index") and model.config.model_type == "xlnet"
        if summary != "first" and not self._pads_on_the_left:
            raise ConfigurationError(
                f"its summary_type is '{summary}', so its head would read the padding. "
                "Set `config: {summary_type: 'first'}`."
            )

    def inputs(
        self, tokens: torch.Tensor, mask: torch.Tensor | None, token_types: torch.Tensor | None
    ) -> dict[str, Any]:
        if self._pads_on_the_left and mask is not None:
            order = mask.long().argsort(dim=1, stable=True)  # (rows, length): the padding's places, then the tokens'
            tokens = tokens.gather(1, order)
            mask = mask.gather(1, order)
            token_types = None if token_types is None else token_types.gather(1, order)
        return super().inputs(tokens, mask, token_types)


class SequenceClassification(_RowHead):
    name = "sequence_classification"

    def configure(self, config: Any, reader: DatasetReader | None, pretrained: bool) -> None:
        if getattr(reader, "real_labels", False):
            raise ConfigurationError("the reader has `real_labels`, which need the task 'regression'.")
        if _name_labels(config, reader, pretrained):
            config.problem_type = "single_label_classification"

    def run(self, model: Any, inputs: dict[str, Any], labels: torch.Tensor) -> dict[str, Any]:
        output = model(**inputs, labels=labels)
        return {"loss": output.loss, "counts": class_counts(output.logits, labels)}

    def summarize(self, counts: dict[str, Any]) -> dict[str, float]:
        return class_metrics(counts)


class Regression(_RowHead):
    name = "regression"

    def configure(self, config: Any, reader: DatasetReader | None, pretrained: bool) -> None:
        if not getattr(reader, "real_labels", True):
            raise ConfigurationError("the task 'regression' needs numbers: give the reader `real_labels: true`.")
        config.num_labels = 1
        config.problem_type = "regression"

    def run(self, model: Any, inputs: dict[str, Any], labels: torch.Tensor) -> dict[str, Any]:
        scores = model(**inputs).logits.squeeze(-1)  # (rows,)
        return {"loss": squared_error(scores, labels), "counts": regression_counts(scores, labels)}

    def summarize(self, counts: dict[str, Any]) -> dict[str, float]:
        return regression_metrics(counts)


class TokenClassification(_Head):
    name = "token_classification"
    auto_class = "AutoModelForTokenClassification"
    peft_task = "TOKEN_CLS"
    reader_names = ("tagged_words",)

    def configure(self, config: Any, reader: DatasetReader | None, pretrained: bool) -> None:
        if _name_labels(config, reader, pretrained):
            config.problem_type = None

    def prepare(self, model: Any, reader: DatasetReader | None) -> None:
        super().prepare(model, reader)
        tags = _label_names(model.config)
        self.entity_counter = EntityCounter(tags) if EntityCounter.understands(tags) else None

    def run(self, model: Any, inputs: dict[str, Any], labels: torch.Tensor) -> dict[str, Any]:
        output = model(**inputs, labels=labels)
        counts = class_counts(output.logits, labels)
        if self.entity_counter:
            counts |= self.entity_counter(output.logits.argmax(-1), labels)
        return {"loss": output.loss, "counts": counts}

    def summarize(self, counts: dict[str, Any]) -> dict[str, float]:
        return class_metrics(counts) | (entity_metrics(counts) if self.entity_counter else {})


def _label_names(config: Any) -> list[str]:
    return [str(name) for _, name in sorted(config.id2label.items())]


def _name_labels(config: Any, reader: DatasetReader | None, pretrained: bool) -> bool:
    """Give the config the reader's labels. False if it has none."""
    names = getattr(getattr(reader, "labels", None), "names", None)
    if not names:
        return False
    if len(names) < 2:
        raise ConfigurationError(f"the data has only one label, '{names[0]}'.")
    trained = trained_labels(config) if pretrained and not run_has_begun() else []
    if len(trained) == len(names):
        _check_trained_head(trained, Labels(names))
    config.id2label = dict(enumerate(names))
    config.label2id = {name: number for number, name in enumerate(names)}
    return True


def trained_labels(config: Any) -> list[str]:
    """Return the names of the classes of a pretrained model's head, if it has any."""
    # A config that names no architecture may be a classifier's.
    may_have_head = not config.architectures or any("Classification" in name for name in config.architectures)
    names = _label_names(config) if may_have_head and getattr(config, "id2label", None) else []
    return [] if all(re.fullmatch(r"LABEL_\d+", name) for name in names) else names


def _check_trained_head(trained: list[str], labels: Labels) -> None:
    """A head with as many classes as the data is kept, so each class must go on meaning what it meant."""
    if (order := labels.in_order_of(trained).names) != labels.names:
        raise ConfigurationError(f"set the reader's `labels` to {order}, the order of the model's head.")
    if renamed := [(old, new) for old, new in zip(trained, order, strict=True) if _fold(old) != _fold(new)]:
        logger.warning(
            "The model's head was trained on other labels, and goes on with %s. "
            "If those don't belong together, order the reader's `labels` as the head's.",
            some_of(f"'{old}' as '{new}'" for old, new in renamed),
        )


def _fold(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name.casefold())
