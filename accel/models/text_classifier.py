"""A transformer that gives a text one label."""

from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import nn

from accel.common.errors import ConfigurationError
from accel.data.reader import DatasetReader
from accel.models.classification import class_counts, class_metrics
from accel.models.model import Model
from accel.models.transformer import Embeddings, build_blocks, linear
from accel.parallel.accelerator import DdpAccelerator


@Model.register("text_classifier")
class TextClassifier(Model):
    """A transformer encoder, averaged over the tokens. Reports accuracy, and macro precision, recall and F1."""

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
    ) -> None:
        super().__init__()
        needed = len(getattr(getattr(dataset_reader, "labels", None), "names", []))
        if not (num_labels or needed):
            raise ConfigurationError("needs `num_labels`, or a reader that has labels, such as 'labelled_text'.")
        if num_labels and num_labels < needed:
            raise ConfigurationError(f"num_labels is {num_labels}, but the data has {needed} labels.")
        self.embeddings = Embeddings(hidden_size, vocab_size, max_length, dataset_reader)
        self.blocks = build_blocks(num_layers, hidden_size, num_heads, feedforward_size, dropout, ddp_accelerator)
        self.norm = nn.LayerNorm(hidden_size)
        self.head = linear(hidden_size, num_labels or needed)

    def forward(
        self,
        tokens: torch.Tensor,
        mask: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
        token_types: torch.Tensor | None = None,
    ) -> dict[str, Any]:
        """Without a `mask`, token 0 is padding. Without labels, returns the `logits`. `token_types` are not used."""
        real = (tokens if mask is None else mask) != 0  # (rows, length)
        hidden = self.embeddings(tokens)
        for block in self.blocks:
            hidden = block(hidden, real[:, None, None, :])
        logits = self.head((self.norm(hidden) * real[..., None]).sum(1) / real.sum(1, keepdim=True))
        if labels is None:
            return {"logits": logits}
        return {"loss": F.cross_entropy(logits.float(), labels), "counts": class_counts(logits, labels)}

    def summarize(self, counts: dict[str, Any]) -> dict[str, float]:
        return class_metrics(counts)
