"""The pipeline's side of packing: rows are split first, each part is then packed, and the graph takes that."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from accel.costs.packing import Packing
from accel.data.row_tree import batch_tokens, joined_tokens, rows_of, texts_of
from accel.parallel.pipeline.graph.batches import FlatBatch, count_rows, row_size, take_rows

Batch = Mapping[str, Any]


def packing_of(model: nn.Module) -> Packing:
    return getattr(model, "packed_parts", Packing())


def packed(model: nn.Module, batch: Batch, join: bool = True) -> FlatBatch:
    """Rows are joined even where that saves nothing, since a batch of another form would need another capture."""
    if not hasattr(model, "pack_microbatch"):  # a plain module
        return FlatBatch.of(batch)
    pack: Any = model.pack_microbatch
    return FlatBatch.of(pack(dict(batch), join=join) if packing_of(model).joins_rows else pack(dict(batch)))


def tokens_if_joined(batch: Batch, packing: Packing) -> int:
    """The tokens that the model computes, or 0 if it doesn't join this batch's rows."""
    return batch_tokens(dict(batch), packing) if packing.joins_rows else 0


def longest_row(batch: Batch, packing: Packing) -> int:
    """In the tokens by which a microbatch is limited: joined ones, or else padded ones."""
    rows = rows_of(dict(batch)) if packing.joins_rows else []
    return max((joined_tokens([texts_of(row)], packing) for row in rows), default=0) or row_size(batch)


def with_rows(batch: Batch, rows: int, packing: Packing) -> dict[str, Any]:
    """That many of the batch's rows, repeated if need be. Texts begin apart, so that they cost what most rows do."""
    own_rows = count_rows(batch) or 1
    [repeated] = take_rows(batch, [[row % own_rows for row in range(rows)]])
    if packing.shares_prefixes:
        for key, tokens in repeated.items():
            if key.endswith("tokens") and torch.is_tensor(tokens) and tokens.dim() == 2:
                numbers = torch.arange(rows)
                firsts = tokens[numbers, numbers % tokens.shape[1]]  # (rows,)
                repeated[key] = torch.cat([firsts[:, None], tokens[:, 1:]], 1)
    return repeated
