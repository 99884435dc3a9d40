"""The built-in transformers: a GPT-style language model, a text classifier, and the layers that they share."""

import math
from functools import partial
from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import nn
from torch.distributed.tensor import DTensor

from accel.backends.accelerator import DdpAccelerator
from accel.common.errors import ConfigurationError, DataError
from accel.data.collation import IGNORED_LABEL
from accel.data.microbatches import shortened
from accel.data.reader import DatasetReader
from accel.model import Model
from accel.models.metrics import (
    class_counts,
    class_metrics,
    perplexity,
    regression_counts,
    regression_metrics,
    squared_error,
)
from accel.parallel.head import score_targets
from accel.parallel.spans.split import TokenSplit

INIT_STD = 0.02
# For a model whose reader says nothing of them.
_DEFAULT_VOCAB_SIZE = 258
_DEFAULT_MAX_LENGTH = 1024


class Block(nn.Module):
    """A pre-norm transformer layer."""

    def __init__(self, hidden_size: int, num_heads: int, feedforward_size: int, dropout: float, depth: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.head_size = hidden_size // num_heads
        self.dropout = dropout
        self.split = TokenSplit()
        # Each of the 2 * depth branches adds to one stream, whose variance should not grow with the depth.
        output_std = INIT_STD / math.sqrt(2 * depth)

        self.attention_norm = nn.LayerNorm(hidden_size)
        self.query_key_value = linear(hidden_size, 3 * hidden_size)
        self.attention_output = linear(hidden_size, hidden_size, output_std)

        self.feedforward_norm = nn.LayerNorm(hidden_size)
        self.up = linear(hidden_size, feedforward_size)
        self.down = linear(feedforward_size, hidden_size, output_std)

    def forward(self, hidden: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        """Without a `mask` of the tokens to attend to, attention is causal."""
        projected = self.query_key_value(self.attention_norm(hidden))  # (rows, length, 3 * hidden)
        heads = projected.unflatten(-1, (3, -1, self.head_size))  # (rows, length, 3, heads, head_size)
        query, key, value = heads.permute(2, 0, 3, 1, 4).unbind(0)  # each (rows, heads, length, head_size)
        attended = self.split.around_attention(partial(_attend, mask=mask), query, key, value)
        update = self.attention_output(attended.flatten(2))  # (rows, length, hidden)
        hidden = hidden + F.dropout(update, self.dropout, self.training)

        expanded = F.gelu(self.up(self.feedforward_norm(hidden)))  # (rows, length, feedforward)
        update = self.down(expanded)
        return hidden + F.dropout(update, self.dropout, self.training)


def _attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    """From (rows, heads, length, head_size) to (rows, length, heads, head_size)."""
    return F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None).transpose(1, 2)


class Embeddings(nn.Module):
    """Tokens plus learnt positions. Sizes that are not given come from the reader."""

    def __init__(
        self, hidden_size: int, vocab_size: int | None, max_length: int | None, reader: DatasetReader | None
    ) -> None:
        super().__init__()
        needed = getattr(getattr(reader, "tokenizer", None), "vocab_size", None)
        longest = getattr(reader, "sequence_length", None)
        if vocab_size and needed and vocab_size < needed:
            raise ConfigurationError(f"vocab_size is {vocab_size}, but the reader's tokenizer has {needed} tokens.")
        if max_length and longest and max_length < longest:
            raise ConfigurationError(f"max_length is {max_length}, but the reader's sequence_length is {longest}.")
        self.split = TokenSplit()
        self.tokens = nn.Embedding(vocab_size or needed or _DEFAULT_VOCAB_SIZE, hidden_size)
        self.positions = nn.Embedding(max_length or longest or _DEFAULT_MAX_LENGTH, hidden_size)
        nn.init.normal_(self.tokens.weight, std=INIT_STD)
        nn.init.normal_(self.positions.weight, std=INIT_STD)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        if not torch.compiler.is_compiling() and tokens.shape[1] > self.positions.num_embeddings:
            raise DataError(
                f"A row has {tokens.shape[1]} tokens, and the model's max_length is {self.positions.num_embeddings}."
            )
        positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
        embedded = self.tokens(self.split.take(tokens))  # (rows, slice, hidden)
        return embedded + self.positions(self.split.take(positions))


def linear(inputs: int, outputs: int, std: float = INIT_STD) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=std)
    nn.init.zeros_(layer.bias)
    return layer


class _Transformer(Model):
    """The body of both models: embeddings, blocks and a final norm, and how ranks split them."""

    def __init__(
        self,
        embeddings: Embeddings,
        num_layers: int,
        num_heads: int,
        feedforward_size: int | None,
        dropout: float,
        accelerator: DdpAccelerator | None,
    ) -> None:
        super().__init__()
        hidden_size = embeddings.tokens.embedding_dim
        if hidden_size % num_heads:
            raise ConfigurationError(f"hidden_size ({hidden_size}) must be a multiple of num_heads ({num_heads}).")
        self._num_heads = num_heads
        self.split = TokenSplit()
        self.longest_input = embeddings.positions.num_embeddings
        self.embeddings = embeddings
        self.blocks = nn.ModuleList()
        for _ in range(num_layers):
            block = Block(hidden_size, num_heads, feedforward_size or 4 * hidden_size, dropout, num_layers)
            # Each is wrapped as soon as it exists, so a sharding rank never holds them all.
            self.blocks.append(accelerator.wrap_module(block) if accelerator else block)
        self.norm = nn.LayerNorm(hidden_size)

    def split_tokens(self, split: TokenSplit) -> None:
        """Set `split` on the model and its layers, so that each works on this rank's slice of each row."""
        for module in self.modules():
            if module is self or isinstance(module, Block | Embeddings):
                vars(module)["split"] = split

    def tensor_parallel_plan(self) -> dict[str, str]:
        return {
            "blocks.*.query_key_value": "qkv_colwise",
            "blocks.*.attention_output": "rowwise",
            "blocks.*.up": "colwise",
            "blocks.*.down": "rowwise",
        }

    def tensor_parallel_counts(self) -> dict[str, int]:
        return {"attention heads": self._num_heads}

    def trial_batch(self, batch: dict[str, Any]) -> dict[str, Any]:
        return shortened(batch)


@Model.register("transformer_lm")
class TransformerLanguageModel(_Transformer):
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
        embeddings = Embeddings(hidden_size, vocab_size, max_length, dataset_reader)
        super().__init__(embeddings, num_layers, num_heads, feedforward_size, dropout, ddp_accelerator)
        self.task = "causal_lm"
        self.head = nn.Linear(hidden_size, self.embeddings.tokens.num_embeddings, bias=False)
        if tie_embeddings:
            self.head.weight = self.embeddings.tokens.weight
        else:
            nn.init.normal_(self.head.weight, std=INIT_STD)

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
        total = self.split.sum(self._summed_nll(hidden, self.split.take(labels, IGNORED_LABEL)))
        targets = (labels != IGNORED_LABEL).sum()
        return {"loss": total / targets, "counts": {"surprisal": total.detach(), "targets": targets}}

    def _summed_nll(self, hidden: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Return the NLL, summed over the targets."""
        weight = self.head.weight
        if isinstance(weight, DTensor):  # sharded by vocabulary, so that no rank holds all logits
            return score_targets(hidden.flatten(0, 1), weight, None, labels.flatten(), summed=True).nll
        logits = self.head(hidden)  # (rows, length, vocab_size)
        return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")

    def tensor_parallel_plan(self) -> dict[str, str]:
        return super().tensor_parallel_plan() | {"head": "colwise_gather_output"}

    def summarize(self, counts: dict[str, Any]) -> dict[str, float]:
        return {"perplexity": perplexity(counts)}


@Model.register("text_classifier")
class TextClassifier(_Transformer):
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
        is_regression = task == "regression"
        if getattr(dataset_reader, "real_labels", is_regression) != is_regression:
            raise ConfigurationError("`task: 'regression'` and the reader's `real_labels` go together; set both.")
        if is_regression and num_labels not in (None, 1):
            raise ConfigurationError("a regression gives one number. Remove `num_labels`.")
        outputs = 1 if is_regression else _count_classes(num_labels, dataset_reader)
        embeddings = Embeddings(hidden_size, vocab_size, max_length, dataset_reader)
        super().__init__(embeddings, num_layers, num_heads, feedforward_size, dropout, ddp_accelerator)
        self.task = task
        self.head = linear(hidden_size, outputs)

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
        if self.task == "regression":
            scores = logits.squeeze(-1)  # (rows,)
            return {"loss": squared_error(scores, labels), "counts": regression_counts(scores, labels)}
        return {"loss": F.cross_entropy(logits.float(), labels), "counts": class_counts(logits, labels)}

    def summarize(self, counts: dict[str, Any]) -> dict[str, float]:
        return regression_metrics(counts) if self.task == "regression" else class_metrics(counts)


def _count_classes(num_labels: int | None, reader: DatasetReader | None) -> int:
    needed = len(getattr(getattr(reader, "labels", None), "names", []))
    if not (num_labels or needed):
        raise ConfigurationError("needs `num_labels`, or a reader that has labels, such as 'labelled_text'.")
    if num_labels and num_labels < needed:
        raise ConfigurationError(f"num_labels is {num_labels}, but the data has {needed} labels.")
    return num_labels or needed
