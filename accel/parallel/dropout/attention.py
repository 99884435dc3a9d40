"""Dropout of attention weights. torch's fused kernels draw their own masks, so attention is written out here."""

from collections.abc import Callable
from inspect import unwrap
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F

from accel.parallel.dropout.functional import DROPOUTS, dropped, pass_for
from accel.parallel.dropout.noise import random_seeds, seeds_for
from accel.parallel.dropout.passes import current


def attention_seeds(query: torch.Tensor) -> torch.Tensor:
    """A seed for each head of each query, for `span_mask`: int32 (rows, heads, length).

    `query` is (rows, heads, length, head_size). Call this once for each attention that has dropout, outside any custom
    op. Where dropout is not portable, the seeds come from torch's generator.
    """
    if current.forward is None:
        return random_seeds(query.shape[:-1], query.device)
    return seeds_for(current.forward, query)


def _scaled_dot_product(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor | None:
    forward = pass_for(dropout_p, query, key, value, attn_mask)
    if forward is None:
        return None
    if enable_gqa:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
        value = value.repeat_interleave(query.shape[-3] // value.shape[-3], -3)

    scale = query.shape[-1] ** -0.5 if scale is None else scale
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


def _or_torch(function: Callable[..., Any], stand_in: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        result = stand_in(*args, **kwargs)
        return function(*args, **kwargs) if result is None else result

    return call


def _check_padding_mask(*arguments: Any) -> None:
    if not torch.compiler.is_compiling():  # which can't trace this check
        vars(F)["_check_key_padding_mask"](*arguments)


def _opened_multi_head_attention() -> Callable[..., Any]:
    """torch's own code, with the stand-ins as its globals: a mode doesn't see the calls within a call that it sees."""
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
"""As `DROPOUTS`."""
