"""Portable dropout of attention weights. torch's fused kernels draw their own masks, so attention is unfused here."""

from collections.abc import Callable, Iterator
from inspect import unwrap
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accel.common import devices
from accel.common.compilation import fusible
from accel.kernels.dropout_masks import column_bits, survives, threshold_of
from accel.parallel.dropout.functional import DROPOUTS, attention_seeds, dropped, pass_for
from accel.parallel.dropout.places import current_places

_SCORES_IN_A_BLOCK = 2**26
_FEWEST_QUERIES = 16


# Blockwise attention for padded rows on a device, in memory that is linear in their length.
#
# Tensors are (rows, heads, length, size). The queries go a block at a time, and no attention weights are saved: the
# backward pass recomputes each block's weights and mask.


@torch.library.custom_op("accel::dropped_attention", mutates_args=())
def attend_in_blocks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    seeds: Tensor,
    key_positions: Tensor,
    is_causal: bool,
    scale: float,
    rate: float,
) -> Tensor:
    """`mask` is as for `scaled_dot_product_attention`. `seeds` are (rows, heads, queries), positions (rows, keys)."""
    output = query.new_empty(*query.shape[:-1], value.shape[-1])
    columns = column_bits(key_positions)[:, None, None]  # (rows, 1, 1, keys)
    numbers = (scale, 1 / (1 - rate), threshold_of(rate))
    with torch.autocast(query.device.type, enabled=False):
        for queries, keys in _blocks(query, key, is_causal):
            products = query[:, :, queries] @ key[:, :, keys].mT  # (rows, heads, queries, keys)
            masks = (_bias(mask, queries, keys, is_causal, query), seeds[:, :, queries, None], columns[..., keys])
            output[:, :, queries] = _dropped_weights(products, *masks, *numbers) @ value[:, :, keys]
    return output


@torch.library.custom_op("accel::dropped_attention_backward", mutates_args=())
def _attend_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    seeds: Tensor,
    key_positions: Tensor,
    is_causal: bool,
    scale: float,
    rate: float,
    mask_trains: bool,
) -> list[Tensor]:
    """Return the gradients of the queries, the keys, the values and, if it trains, the mask."""
    upcast_dtype = torch.promote_types(query.dtype, torch.float32)
    inputs = [query, key, value, *([mask] if mask is not None and mask_trains else [])]
    grad_query, grad_key, grad_value, *grad_mask = totals = [
        each.new_zeros(each.shape, dtype=upcast_dtype) for each in inputs
    ]
    columns = column_bits(key_positions)[:, None, None]
    numbers = (scale, 1 / (1 - rate), threshold_of(rate))
    with torch.autocast(query.device.type, enabled=False):
        for queries, keys in _blocks(query, key, is_causal):
            own_query, own_key, grad_output = query[:, :, queries], key[:, :, keys], gradient[:, :, queries]
            masks = (_bias(mask, queries, keys, is_causal, query), seeds[:, :, queries, None], columns[..., keys])
            grad_weights = grad_output @ value[:, :, keys].mT
            weights, grad_scores = _weights_and_gradient(own_query @ own_key.mT, grad_weights, *masks, *numbers)
            grad_query[:, :, queries].add_(grad_scores @ own_key, alpha=scale)
            grad_key[:, :, keys].add_(grad_scores.mT @ own_query, alpha=scale)
            grad_value[:, :, keys].add_(weights.mT @ grad_output)
            for total in grad_mask:
                part = _part_of(total, queries, keys)
                part += grad_scores.to(upcast_dtype).sum_to_size(part.shape)
    return [total.to(given.dtype) for total, given in zip(totals, inputs, strict=True)]


def _blocks(query: Tensor, key: Tensor, is_causal: bool) -> Iterator[tuple[slice, slice]]:
    """Yield each block's queries, and the keys that they may attend to."""
    rows, heads, length, _ = query.shape
    size = max(_SCORES_IN_A_BLOCK // max(rows * heads * key.shape[2], 1), _FEWEST_QUERIES)
    for start in range(0, length, size):
        stop = min(start + size, length)
        yield slice(start, stop), slice(0, min(stop, key.shape[2]) if is_causal else key.shape[2])


def _part_of(mask: Tensor, queries: slice, keys: slice) -> Tensor:
    """Return a 4-D view of the mask that broadcasts to a block's scores."""
    mask = mask[(None,) * (4 - mask.dim())]
    return mask[:, :, queries if mask.shape[2] > 1 else slice(None), keys if mask.shape[3] > 1 else slice(None)]


def _bias(mask: Tensor | None, queries: slice, keys: slice, is_causal: bool, like: Tensor) -> Tensor | None:
    """Return the additive mask for a block's scores."""
    bias = None if mask is None else _part_of(mask, queries, keys)
    if bias is not None and bias.dtype == torch.bool:
        bias = torch.where(bias, like.new_zeros(()), -torch.inf)
    if is_causal:
        later = like.new_full((queries.stop - queries.start, keys.stop), -torch.inf).triu(queries.start + 1)
        bias = later if bias is None else bias + later
    return bias


def _softmax(products: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    scores = products.to(torch.promote_types(products.dtype, torch.float32)) * scale
    # A query that may see no key gets zeros, as from torch's kernels, and not NaN.
    return scores.softmax(-1) if bias is None else torch.ops.aten._safe_softmax(scores + bias, -1)


@fusible
def _dropped_weights(
    products: Tensor, bias: Tensor | None, seeds: Tensor, columns: Tensor, scale: float, gain: float, threshold: int
) -> Tensor:
    return (_softmax(products, bias, scale) * survives(seeds, columns, threshold) * gain).to(products.dtype)


@fusible
def _weights_and_gradient(
    products: Tensor,
    grad_weights: Tensor,
    bias: Tensor | None,
    seeds: Tensor,
    columns: Tensor,
    scale: float,
    gain: float,
    threshold: int,
) -> tuple[Tensor, Tensor]:
    """Return the attention weights after dropout, and the gradient of the scores."""
    weights = _softmax(products, bias, scale)
    dropped = weights * survives(seeds, columns, threshold) * gain
    weighted_grads = dropped * grad_weights
    grad_scores = weighted_grads - weights * weighted_grads.sum(-1, keepdim=True)
    return dropped.to(products.dtype), grad_scores.to(products.dtype)


@attend_in_blocks.register_fake
def _fake_forward(query: Tensor, key: Tensor, value: Tensor, *unused: Any) -> Tensor:
    return query.new_empty(*query.shape[:-1], value.shape[-1])


@_attend_backward.register_fake
def _fake_backward(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *settings: Any
) -> list[Tensor]:
    inputs = [query, key, value, *([mask] if mask is not None and settings[-1] else [])]
    return [given.new_empty(given.shape) for given in inputs]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:6])
    ctx.settings = inputs[6:]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    gradients = _attend_backward(gradient, *ctx.saved_tensors, *ctx.settings, ctx.needs_input_grad[3])
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


attend_in_blocks.register_autograd(_backward, setup_context=_setup_context)


# Replacements for torch's attention functions.


def _scaled_dot_product(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    forward = pass_for(dropout_p, query, key, value, attn_mask)
    if forward is None:
        return None
    if enable_gqa:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
        value = value.repeat_interleave(query.shape[-3] // value.shape[-3], -3)

    scale = query.shape[-1] ** -0.5 if scale is None else scale
    is_by_head = query.dim() == key.dim() == value.dim() == 4 and query.shape[:2] == key.shape[:2] == value.shape[:2]
    if is_by_head and not devices.is_host(query.device):
        dtype = devices.autocast_dtype(query.device) or query.dtype
        inputs = [tensor.to(dtype) for tensor in (query, key, value)]
        noise = (attention_seeds(query), _key_positions(query, key))
        return attend_in_blocks(*inputs, attn_mask, *noise, is_causal, scale, dropout_p)

    scores = (query * scale) @ key.transpose(-2, -1)  # (..., queries, keys)
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    if is_causal:
        scores = scores + scores.new_full(scores.shape[-2:], -torch.inf).triu(1)
    if attn_mask is None:
        weights = scores.softmax(-1)
    else:
        if attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, 0.0, -torch.inf)
        # A query that may see no key gets zeros, as from torch's kernels, and not NaN.
        weights = torch.ops.aten._safe_softmax(scores + attn_mask, -1)

    weights = dropped(forward, weights, list(weights.shape), dropout_p, is_attention=True)
    return weights.to(value.dtype) @ value


def _key_positions(query: Tensor, key: Tensor) -> Tensor:
    """Return the keys' positions as `locate` counts them: (rows or 1, keys)."""
    places = current_places()
    positions = None if places is None else places.positions
    if positions is not None and positions.shape[1] == query.shape[2] == key.shape[2]:
        return positions
    return torch.arange(key.shape[2], device=key.device)[None]


def _or_torch(function: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        result = replacement(*args, **kwargs)
        return function(*args, **kwargs) if result is None else result

    return call


def _check_padding_mask(*arguments: Any) -> None:
    if not torch.compiler.is_compiling():  # which can't trace this check
        vars(F)["_check_key_padding_mask"](*arguments)


def _opened_multi_head_attention() -> Callable[..., Any]:
    """Copy torch's function with the replacements as its globals: a mode doesn't see calls within one that it sees."""
    original = unwrap(F.multi_head_attention_forward)
    names = original.__globals__ | {
        "has_torch_function": lambda tensors: False,
        "_check_key_padding_mask": _check_padding_mask,
        "dropout": _or_torch(F.dropout, DROPOUTS[F.dropout]),
        "scaled_dot_product_attention": _or_torch(F.scaled_dot_product_attention, _scaled_dot_product),
    }
    del names["__name__"]  # by which `torch.compile` would find the globals of the original
    return FunctionType(original.__code__, names, original.__name__, original.__defaults__)


ATTENTIONS: dict[Any, Callable[..., Any]] = {
    F.scaled_dot_product_attention: _scaled_dot_product,
    F.multi_head_attention_forward: _opened_multi_head_attention(),
}
"""The replacement for each of torch's attention functions, as in `DROPOUTS`."""
