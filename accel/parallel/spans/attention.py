"""Attention over joined rows, wherever they are."""

import torch
from torch import Tensor

from accel.common import devices
from accel.parallel.dropout.attention import attention_seeds
from accel.parallel.dropout.places import current_places
from accel.parallel.spans import on_device, on_host
from accel.parallel.spans.reach import Reach
from accel.parallel.spans.tree import Spans


def span_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: Spans,
    reach: Reach,
    scale: float | None = None,
    cap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """From (1, heads, tokens, size) to (1, tokens, heads, size). Keys and values may have fewer heads.

    Scores are `cap * tanh(scores / cap)`. `sinks` (heads,) are the scores of one more key, whose value is zero.
    """
    device = query.device
    scale = query.shape[-1] ** -0.5 if scale is None else float(scale)
    cap = None if cap is None else float(cap)
    is_mixed = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    dtype = torch.get_autocast_dtype(device.type) if is_mixed else query.dtype
    # (tokens, heads, size)
    queries, keys, values = (tensor.squeeze(0).transpose(0, 1).to(dtype) for tensor in (query, key, value))

    if devices.is_host(device):
        seeds = attention_seeds(query) if dropout else None
        positions = _positions(spans) if dropout else None
        tables = (spans.bounds, spans.parents, seeds, positions)
        settings = (reach.is_causal, reach.window, reach.chunk, scale, cap, float(dropout))
        output: Tensor = on_host.attend(queries, keys, values, sinks, *tables, *settings)[0]
        return output[None]

    reach = reach.within(spans.grid.shape[1])
    is_plain = cap is None and sinks is None and not dropout and reach.chunk is None
    if is_plain and on_device.has_kernel(queries, values):
        return on_device.variable_length(queries, keys, values, spans, reach, scale)[None]
    return on_device.on_padded_rows(queries, keys, values, spans, reach, scale, cap, sinks, dropout)[None]


def _positions(spans: Spans) -> Tensor:
    """Of the tokens in their examples: (tokens,)."""
    places = current_places()
    if places is None or places.positions is None:
        return spans.places % spans.grid.shape[1]
    return places.positions[0]
