"""A GPT-style language model."""

import math
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import nn
from torch.distributed.tensor import DTensor

from accel.data.collation import IGNORED_LABEL
from accel.data.reader import DatasetReader
from accel.models.model import Model
from accel.models.transformer import BLOCKS_PLAN, INIT_STD, Embeddings, build_blocks, hand_out
from accel.models.trial_batches import shortened
from accel.parallel.accelerator import DdpAccelerator
from accel.parallel.head.surprisal import score_targets
from accel.parallel.spans.split import TokenSplit

_LARGEST_EXPONENT = 700
"""Not far above it, `math.exp` overflows."""


@Model.register("transformer_lm")
class TransformerLanguageModel(Model):
    """A causal transformer that predicts `labels` from `tokens`. Reports perplexity."""

    def __init__(
        self,
        hidden_size: PositiveInt = 256,
        num_layers: PositiveInt = 4,
        num_heads: PositiveInt = 4,
        feedforward_size: PositiveInt | None = None,
        dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0,
        vocab_size: PositiveInt | None = None,
        max_length: PositiveInt | None = None,
        tie_embeddings: bool = True,
        dataset_reader: DatasetReader | None = None,
        ddp_accelerator: DdpAccelerator | None = None,
    ) -> None:
        super().__init__()
        self.task = "causal_lm"
        self._num_heads = num_heads
        self.split = TokenSplit()
        self.embeddings = Embeddings(hidden_size, vocab_size, max_length, dataset_reader)
        self.blocks = build_blocks(num_layers, hidden_size, num_heads, feedforward_size, dropout, ddp_accelerator)
        self.norm = nn.LayerNorm(hidden_size)
        self.head = nn.Linear(hidden_size, self.embeddings.tokens.num_embeddings, bias=False)
        if tie_embeddings:
            self.head.weight = self.embeddings.tokens.weight
        else:
            nn.init.normal_(self.head.weight, std=INIT_STD)

        self.longest_input = self.embeddings.positions.num_embeddings
        end_of_text = getattr(getattr(dataset_reader, "tokenizer", None), "end_of_text", None)
        self.stop_tokens = getattr(dataset_reader, "stop_tokens", [] if end_of_text is None else [end_of_text])

    def forward(
        self, tokens: torch.Tensor, labels: torch.Tensor | None = None, mask: torch.Tensor | None = None
    ) -> dict[str, Any]:
        """Without labels, returns the `logits`.

        Padding is on the right, where causal attention never looks, so a `mask` is not used.
        """
        with self.split.placing(tokens):
            hidden = self.embeddings(tokens)
            for block in self.blocks:
                hidden = block(hidden)
        hidden = self.norm(hidden)  # (rows, length, hidden)
        if labels is None:
            return {"logits": self.head(self.split.gather(hidden, tokens.shape[1]))}
        total = self.split.sum(self._surprisal(hidden, self.split.take(labels, IGNORED_LABEL)))
        targets = (labels != IGNORED_LABEL).sum()
        return {"loss": total / targets, "counts": {"surprisal": total.detach(), "targets": targets}}

    def _surprisal(self, hidden: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Summed over the targets."""
        weight = self.head.weight
        if isinstance(weight, DTensor):  # split by words, so that no rank holds all logits
            return score_targets(hidden.flatten(0, 1), weight, None, labels.flatten(), summed=True).surprisal
        logits = self.head(hidden)  # (rows, length, vocab_size)
        return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")

    def split_tokens(self, split: TokenSplit) -> None:
        hand_out(self, split)

    def tensor_parallel_plan(self) -> dict[str, str]:
        return BLOCKS_PLAN | {"head": "colwise_gather_output"}

    def tensor_parallel_counts(self) -> dict[str, int]:
        return {"attention heads": self._num_heads}

    def trial_batch(self, batch: dict[str, Any]) -> dict[str, Any]:
        return shortened(batch)

    def summarize(self, counts: dict[str, Any]) -> dict[str, float]:
        return {"perplexity": perplexity(counts)}


def perplexity(counts: dict[str, Any]) -> float:
    mean_surprisal = counts["surprisal"] / max(counts["targets"], 1)
    return math.exp(min(mean_surprisal, _LARGEST_EXPONENT))
