"""A transformer that gives a text one label."""

from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import nn

from accel.common.errors import ConfigurationError
from accel.data.reader import DatasetReader
from accel.models.classification import class_counts, class_metrics
from accel.models.model import Model
from accel.models.regression import regression_counts, regression_metrics, squared_error
from accel.models.transformer import BLOCKS_PLAN, Embeddings, build_blocks, hand_out, linear
from accel.models.trial_batches import shortened
from accel.parallel.accelerator import DdpAccelerator
from accel.parallel.spans.split import TokenSplit


@Model.register("text_classifier")
class TextClassifier(Model):
    """A transformer encoder, averaged over the tokens. Reports accuracy, and macro precision, recall and F1.

    With `task: 'regression'` it gives a number, and reports the mean squared error and Pearson's correlation.
    """

    def __init__(
        self,
        hidden_size: PositiveInt = 128,
        num_layers: PositiveInt = 2,
        num_heads: PositiveInt = 4,
        feedforward_size: PositiveInt | None = None,
        dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0,
        num_labels: PositiveInt | None = None,
        vocab_size: PositiveInt | None = None,
        max_length: PositiveInt | None = None,
        dataset_reader: DatasetReader | None = None,
        ddp_accelerator: DdpAccelerator | None = None,
        task: Literal["sequence_classification", "regression"] = "sequence_classification",
    ) -> None:
        super().__init__()
        self.task = task
        self._num_heads = num_heads
        self.split = TokenSplit()
        self._is_regression = task == "regression"
        if getattr(dataset_reader, "real_labels", self._is_regression) != self._is_regression:
            raise ConfigurationError("`task: 'regression'` and the reader's `real_labels` go together; set both.")
        if self._is_regression and num_labels not in (None, 1):
            raise ConfigurationError("a regression gives one number. Remove `num_labels`.")
        outputs = 1 if self._is_regression else _count_classes(num_labels, dataset_reader)
        self.embeddings = Embeddings(hidden_size, vocab_size, max_length, dataset_reader)
        self.blocks = build_blocks(num_layers, hidden_size, num_heads, feedforward_size, dropout, ddp_accelerator)
        self.norm = nn.LayerNorm(hidden_size)
        self.head = linear(hidden_size, outputs)
        self.longest_input = self.embeddings.positions.num_embeddings

    def forward(
        self,
        tokens: torch.Tensor,
        mask: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
        token_types: torch.Tensor | None = None,
    ) -> dict[str, Any]:
        """Without a `mask`, token 0 is padding. Without labels, returns the `logits`. `token_types` are not used."""
        real = (tokens if mask is None else mask) != 0  # (rows, length)
        with self.split.placing(tokens):
            hidden = self.embeddings(tokens)
            for block in self.blocks:
                hidden = block(hidden, self.split.filled(real)[:, None, None, :])
        total = self.split.sum((self.norm(hidden) * self.split.take(real)[..., None]).sum(1))  # (rows, hidden)
        pooled = total / real.sum(1, keepdim=True)
        logits = self.head(pooled)  # (rows, classes)

        if labels is None:
            return {"logits": logits}
        if self._is_regression:
            scores = logits.squeeze(-1)  # (rows,)
            return {"loss": squared_error(scores, labels), "counts": regression_counts(scores, labels)}
        return {"loss": F.cross_entropy(logits.float(), labels), "counts": class_counts(logits, labels)}

    def split_tokens(self, split: TokenSplit) -> None:
        hand_out(self, split)

    def tensor_parallel_plan(self) -> dict[str, str]:
        return dict(BLOCKS_PLAN)

    def tensor_parallel_counts(self) -> dict[str, int]:
        return {"attention heads": self._num_heads}

    def trial_batch(self, batch: dict[str, Any]) -> dict[str, Any]:
        return shortened(batch)

    def summarize(self, counts: dict[str, Any]) -> dict[str, float]:
        return regression_metrics(counts) if self._is_regression else class_metrics(counts)


def _count_classes(num_labels: int | None, reader: DatasetReader | None) -> int:
    needed = len(getattr(getattr(reader, "labels", None), "names", []))
    if not (num_labels or needed):
        raise ConfigurationError("needs `num_labels`, or a reader that has labels, such as 'labelled_text'.")
    if num_labels and num_labels < needed:
        raise ConfigurationError(f"num_labels is {num_labels}, but the data has {needed} labels.")
    return num_labels or needed
