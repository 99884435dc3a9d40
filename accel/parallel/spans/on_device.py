"""Span attention on a device. Queries, keys and values are (tokens, heads, size).

The spans are on the device too, and reading them would make the host wait, so nothing here loops over them. torch's
variable-length kernel takes them as they are. For what that can't do, attention alone runs on padded rows.
"""

import inspect
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import varlen
from torch.utils.checkpoint import checkpoint

from accel.common.arithmetic import ceil_div
from accel.parallel.dropout.attention import attention_seeds
from accel.parallel.dropout.hashing import span_mask
from accel.parallel.dropout.places import TokenPlaces, current_places, placed
from accel.parallel.spans.reach import Reach
from accel.parallel.spans.tree import NOT_COMPUTED, Order, Spans, lay_out

logger = logging.getLogger(__name__)

# In 2.11 the kernel takes grouped heads without being told.
_GROUPED: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters else {}
)

_proven: set[tuple[str, torch.dtype, int]] = set()
"""The types of device, the types of number and the sizes of head for which the kernel has passed its trial."""


def has_kernel(query: Tensor, value: Tensor) -> bool:
    return query.shape[-1] == value.shape[-1] and (query.device.type, query.dtype, query.shape[-1]) in _proven


def variable_length(query: Tensor, key: Tensor, value: Tensor, spans: Spans, reach: Reach, scale: float) -> Tensor:
    """Each span is given its ancestors' keys before its own. The kernel lines its last query up with the last key."""
    key_bounds = spans.bounds
    if reach.is_causal:  # nothing else has ancestors
        key = key.index_select(0, spans.keys)
        value = value.index_select(0, spans.keys)
        key_bounds = spans.key_bounds
    longest = spans.grid.shape[1]
    before = -1 if reach.window is None else reach.window
    window = (before, 0 if reach.is_causal else before)
    output = varlen.varlen_attn(
        query, key, value, spans.bounds, key_bounds, longest, longest, scale=scale, window_size=window, **_GROUPED
    )
    assert isinstance(output, Tensor)
    return output


def on_padded_rows(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: Spans,
    reach: Reach,
    scale: float,
    cap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Padded rows may be many times the joined tokens, for which the microbatch was sized.

    They then go a few at a time, and are padded again for the backward pass.
    """
    attend = partial(_attend_padded, reach=reach, scale=scale, cap=cap, dropout=dropout)
    # A graph can't hold a loop over the rows, and portable dropout tells its masks apart by the count of calls.
    if torch.compiler.is_compiling() or dropout or spans.grid.numel() <= 2 * len(query):
        output = attend(query, key, value, sinks, spans)
    else:
        grids = spans.grid.split(ceil_div(len(query), spans.grid.shape[1]))
        parts = (replace(spans, grid=grid) for grid in grids)
        output = torch.cat([checkpoint(attend, query, key, value, sinks, part, use_reentrant=False) for part in parts])
    return output.flatten(0, 1).index_select(0, spans.places)


def _attend_padded(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    spans: Spans,
    *,
    reach: Reach,
    scale: float,
    cap: float | None,
    dropout: float,
) -> Tensor:
    """(rows, length, heads, size)"""
    # Given grouped heads, torch may turn to the kernel that holds all scores.
    repeats = query.shape[1] // key.shape[1]
    if repeats > 1:
        key, value = (tensor.unsqueeze(2).expand(-1, -1, repeats, -1).flatten(1, 2) for tensor in (key, value))
    query, key, value = (spans.pad(tensor).transpose(1, 2) for tensor in (query, key, value))

    is_fused = cap is None and sinks is None
    needs_mask = reach.is_local or not reach.is_causal or not is_fused
    mask = _mask(spans, reach) if needs_mask else None
    with placed(_padded_places(spans) if dropout else None):
        if is_fused:
            output = F.scaled_dot_product_attention(query, key, value, mask, dropout, not needs_mask, scale=scale)
        else:
            assert mask is not None
            output = _weights(query, key, mask, scale, cap, sinks, dropout).to(value.dtype) @ value
    return output.transpose(1, 2)


def _mask(spans: Spans, reach: Reach) -> Tensor:
    """It broadcasts to (rows, heads, length, length)."""
    positions = torch.arange(spans.grid.shape[1], device=spans.grid.device)
    if reach.is_causal:  # padding comes after the tokens that count
        return reach.allows(positions, positions)
    is_key = (spans.grid != NOT_COMPUTED)[:, None, None]
    # Every query must see some key, or its gradient would be NaN.
    if reach.is_local:
        return (reach.allows(positions, positions) & is_key) | (positions[:, None] == positions)
    return is_key | (positions == 0)


def _padded_places(spans: Spans) -> TokenPlaces | None:
    joined = current_places()
    if joined is None or joined.positions is None:
        return None
    return TokenPlaces(spans.pad(joined.rows[0])[:, :1], spans.pad(joined.positions[0]))


def _weights(
    query: Tensor, key: Tensor, mask: Tensor, scale: float, cap: float | None, sinks: Tensor | None, dropout: float
) -> Tensor:
    scores = (query @ key.mT).float() * scale  # (rows, heads, length, length)
    if cap is not None:
        scores = torch.tanh(scores / cap) * cap
    scores = scores.masked_fill(~mask, float("-inf"))
    weights = scores.softmax(-1)
    if sinks is not None:
        weights = weights * (scores.logsumexp(-1, keepdim=True) - sinks[:, None, None]).sigmoid()
    if not dropout:
        return weights
    places = current_places()
    positions = torch.arange(key.shape[2], device=key.device)[None]
    positions = positions if places is None or places.positions is None else places.positions
    return weights * span_mask(attention_seeds(query), positions[:, None, None], dropout) / (1 - dropout)


def try_kernel(device: torch.device, head_size: int) -> None:
    """From now on, use the variable-length kernel for heads of this size, if the device has it and it is right."""
    for dtype in (torch.bfloat16, torch.float16):
        try:
            agrees = _kernel_agrees(device, dtype, head_size)
        except (RuntimeError, NotImplementedError):  # no such kernel for this device, type or size
            continue
        if agrees:
            _proven.add((device.type, dtype, head_size))
        else:
            logger.warning("torch's variable-length attention is wrong here in %s, so it runs on padded rows.", dtype)


def _kernel_agrees(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    generator = torch.Generator().manual_seed(0)
    shared = Order(rows=[0, 1, 2], reused=[0, 9, 4], lengths=[12, 14, 7])
    apart = Order.apart([12, 14, 7])
    cases = [(shared, Reach(True)), (shared, Reach(True, 3)), (apart, Reach(False)), (apart, Reach(False, 3))]
    for order, reach in cases:
        spans = Spans(**{name: table.to(device) for name, table in lay_out(order, (3, 14)).as_dict().items()})
        # The queries, the keys, the values, and the output's gradient.
        shapes = [(order.tokens, heads, head_size) for heads in (4, 2, 2, 4)]
        tensors = [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]
        found = _with_gradients(variable_length, tensors, spans, reach)
        expected = _with_gradients(on_padded_rows, [tensor.float() for tensor in tensors], spans, reach)
        # bfloat16 has 8 bits, and a key that is seen wrongly changes a result by about its size.
        if not (found - expected).norm() <= 0.03 * expected.norm():
            return False
    return True


def _with_gradients(attend: Callable[..., Tensor], tensors: list[Tensor], spans: Spans, reach: Reach) -> Tensor:
    *inputs, gradient = tensors
    with torch.enable_grad():
        inputs = [tensor.detach().requires_grad_() for tensor in inputs]
        output = attend(*inputs, spans, reach, gradient.shape[-1] ** -0.5)
        gradients = torch.autograd.grad(output, inputs, gradient)
    return torch.cat([tensor.detach().float().flatten() for tensor in (output, *gradients)])
