"""The layers that the built-in models share."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from accel.common.errors import ConfigurationError, DataError
from accel.data.reader import DatasetReader
from accel.parallel.accelerator import DdpAccelerator
from accel.parallel.spans.split import TokenSplit

INIT_STD = 0.02
# For a model whose reader says nothing of them.
_DEFAULT_VOCAB_SIZE = 258
_DEFAULT_MAX_LENGTH = 1024

BLOCKS_PLAN = {
    "blocks.*.query_key_value": "qkv_colwise",
    "blocks.*.attention_output": "rowwise",
    "blocks.*.up": "colwise",
    "blocks.*.down": "rowwise",
}
"""How tensor parallelism splits a model's `blocks`."""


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


def hand_out(model: nn.Module, split: TokenSplit) -> None:
    """Have the model, and these layers in it, work on a slice of each row."""
    for module in model.modules():
        if module is model or isinstance(module, Block | Embeddings):
            vars(module)["split"] = split


def linear(inputs: int, outputs: int, std: float = INIT_STD) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=std)
    nn.init.zeros_(layer.bias)
    return layer


def build_blocks(
    num_layers: int,
    hidden_size: int,
    num_heads: int,
    feedforward_size: int | None,
    dropout: float,
    accelerator: DdpAccelerator | None,
) -> nn.ModuleList:
    """Each block goes through `wrap_module` as soon as it exists, so a sharding rank never holds them all."""
    if hidden_size % num_heads:
        raise ConfigurationError(f"hidden_size ({hidden_size}) must be a multiple of num_heads ({num_heads}).")
    blocks = nn.ModuleList()
    for _ in range(num_layers):
        block = Block(hidden_size, num_heads, feedforward_size or 4 * hidden_size, dropout, num_layers)
        blocks.append(accelerator.wrap_module(block) if accelerator else block)
    return blocks
