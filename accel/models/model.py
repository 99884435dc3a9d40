"""The base class of models."""

from pathlib import Path
from typing import Any

import torch

from accel.checkpoint.tensors import TensorSource
from accel.common.registrable import Registrable
from accel.parallel.microbatches import default_loss_weight


class Model(torch.nn.Module, Registrable):
    """Called as `model(**batch)`. Returns a dict with `loss`, a mean, and optionally `counts`, a dict of sums.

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

    def __init__(self) -> None:
        super().__init__()

    def loss_weight(self, batch: dict[str, Any]) -> float:
        """What the batch's loss is a mean over: by default its integer `labels` that aren't -100, or else its rows."""
        return default_loss_weight(batch)

    def summarize(self, counts: dict[str, Any]) -> dict[str, float]:
        """Metrics from the `counts`, summed over batches and ranks. By default, the sums themselves."""
        return {name: count for name, count in counts.items() if not isinstance(count, list)}

    def translate_weights(self, weights: TensorSource) -> TensorSource:
        """`trainer.initial_weights` under this model's names, if files of its kind have others."""
        return weights

    def save_files(self, serialization_dir: Path) -> None:
        """Write into the run's folder whatever an export needs beside the weights. Called once, on the first rank."""
