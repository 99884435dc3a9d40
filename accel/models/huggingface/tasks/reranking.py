"""A cross-encoder: one score for a query and a document that the model reads together."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from accel.common.errors import ConfigurationError
from accel.data.reader import NO_LIMIT, DatasetReader
from accel.models.huggingface.packing.passes import PackedPass
from accel.models.huggingface.sentence_modules import Find, SentenceModules, activation_class, pad_on_the_right
from accel.models.huggingface.tasks.classifiers import Regression
from accel.models.huggingface.tasks.objective import Objective, StepModels

_DEFAULT_ACTIVATION = "torch.nn.modules.activation.Sigmoid"


class Reranking(Regression):
    """Binary cross-entropy on one score for a source and its target together. A label from 0.5 up means relevant.

    A prediction is the score's sigmoid, unless the base is a cross-encoder that names another activation.
    """

    name = "reranking"
    reader_names = ("text_pairs",)
    optional_fields = (*Objective.optional_fields, "query_key")
    sentence_modules = SentenceModules()

    def configure(self, config: Any, reader: DatasetReader | None, pretrained: bool) -> None:
        config.num_labels = 1
        config.problem_type = "multi_label_classification"  # transformers' name for this loss

    def read_base(self, find_settings: Find, find_weights: Find | None) -> Sequence[str]:
        self.sentence_modules = SentenceModules.read_cross_encoder(find_settings)
        if self.sentence_modules.unknown:
            raise ConfigurationError(
                f"it is a cross-encoder with {self.sentence_modules.unknown}, which can't be trained here. "
                "Choose one that is a sequence classifier, or a plain encoder."
            )
        return self.sentence_modules.files

    def prepare(self, model: Any, reader: DatasetReader | None) -> None:
        super().prepare(model, reader)
        # sentence-transformers has kept the activation in three places, of which this is the newest first.
        in_config = getattr(model.config, "sentence_transformers", None) or {}
        activation = (
            self.sentence_modules.activation
            or in_config.get("activation_fn")
            or getattr(model.config, "sbert_ce_default_activation_function", None)
            or _DEFAULT_ACTIVATION
        )
        self.activation = activation_class(activation, "it")()
        model.config.sentence_transformers = in_config | {"activation_fn": activation}

        longest = getattr(reader, "sequence_length", NO_LIMIT)
        modules = self.sentence_modules.with_prefixes(getattr(reader, "source_prefix", ""), "")
        self.sentence_modules = replace(modules, longest=longest if longest < NO_LIMIT else None, activation=activation)
        if (tokenizer := getattr(getattr(reader, "tokenizer", None), "inner", None)) is not None:
            tokenizer.model_max_length = self.sentence_modules.longest or tokenizer.model_max_length
            if not self._pads_on_the_left:
                pad_on_the_right(tokenizer)

    def step(self, models: StepModels, batch: dict[str, torch.Tensor], packed: PackedPass | None) -> dict[str, Any]:
        output = super().step(models, batch, packed)
        scores = output.pop("logits").squeeze(-1).float()  # (rows,)
        if "labels" not in batch:
            return {"prediction": self.activation(scores)}
        if "query_key" in batch and not self.training:
            is_relevant = batch["labels"] >= 0.5
            output["ranking"] = {"query_keys": batch["query_key"], "scores": scores, "is_relevant": is_relevant}
        return output

    def run(self, model: Any, inputs: dict[str, Any], labels: torch.Tensor) -> dict[str, Any]:
        logits = model(**inputs).logits
        scores = logits.squeeze(-1).float()  # (rows,)
        is_correct = (scores > 0) == (labels >= 0.5)
        return {
            "loss": F.binary_cross_entropy_with_logits(scores, labels.float()),
            "counts": {"pairs": torch.ones_like(is_correct).sum(), "correct": is_correct.sum()},
            "logits": logits,
        }

    def loss_weight(self, batch: dict[str, Any]) -> float:
        return len(batch["tokens"])

    def summarize(self, counts: dict[str, Any]) -> dict[str, float]:
        return {"accuracy": counts["correct"] / max(counts["pairs"], 1)}

    def save_files(self, folder: Path) -> None:
        self.sentence_modules.save_cross_encoder(folder)
