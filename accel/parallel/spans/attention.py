"""Attention over packed sequences, on the CPU or a device: `span_attention`, and the custom op behind it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from accel.common import devices
from accel.kernels import device_attention
from accel.kernels.attention import Fused, Kernel, Scoring, Tile, Tiled, WrittenOut, plan, upcast
from accel.kernels.spans import AttentionTables, AttentionWindow, Spans
from accel.parallel.dropout.functional import attention_seeds
from accel.parallel.dropout.places import current_places

# The custom op and its gradient. Its queries, keys and values are (tokens, heads, size).
#
# The op chooses a kernel each time it runs, so a compiled graph holds for any spans. Whichever it chooses,
# it saves only its inputs, its output and the log-sum-exp of each query and head.


@torch.library.custom_op("accel::span_attention", mutates_args=())
def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    seeds: Tensor | None,
    positions: Tensor | None,
    tables: list[Tensor],
    is_causal: bool,
    window: int | None,
    chunk: int | None,
    scale: float,
    cap: float | None,
    dropout: float,
) -> tuple[Tensor, Tensor]:
    """Return the output, and each softmax's log-sum-exp: (tokens, heads)."""
    query, key, value = map(_dense_vectors, (query, key, value))
    reach = AttentionWindow(is_causal, window, chunk)
    scoring = Scoring(scale, cap, dropout, seeds, positions)
    with torch.autocast(query.device.type, enabled=False):
        kernel = _kernel([query, key, value], AttentionTables(*tables), reach, scoring, is_backward=False)
        output, log_sum = kernel.forward(query, key, value)
        if sinks is not None:  # a sink is one more key, whose value is zero
            output *= (log_sum - sinks).sigmoid_().unsqueeze(-1)
            log_sum.copy_(torch.logaddexp(log_sum, sinks))
    return output.to(query.dtype).contiguous(), log_sum.contiguous()


@torch.library.custom_op("accel::span_attention_backward", mutates_args=())
def _attend_backward(
    gradient: Tensor,
    output: Tensor,
    log_sum: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    seeds: Tensor | None,
    positions: Tensor | None,
    tables: list[Tensor],
    is_causal: bool,
    window: int | None,
    chunk: int | None,
    scale: float,
    cap: float | None,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = map(_dense_vectors, (query, key, value))
    reach = AttentionWindow(is_causal, window, chunk)
    scoring = Scoring(scale, cap, dropout, seeds, positions)
    with torch.autocast(query.device.type, enabled=False):
        kernel = _kernel([query, key, value], AttentionTables(*tables), reach, scoring, is_backward=True)
        gradients = kernel.backward(_dense_vectors(gradient), query, key, value, output, log_sum)
    grad_query, grad_key, grad_value = (each.to(query.dtype).contiguous() for each in gradients)
    return grad_query, grad_key, grad_value


def _kernel(
    inputs: list[Tensor], tables: AttentionTables, reach: AttentionWindow, scoring: Scoring, is_backward: bool
) -> Kernel:
    query, key, value = inputs
    if len(tables.positions) != len(key):
        raise ValueError(f"The spans are of {len(tables.positions)} tokens, but attention was given {len(key)}.")
    if not devices.is_host(query.device):
        return device_attention.choose_kernel(inputs, tables, reach, scoring, is_backward)

    if devices.is_planning_for_accelerator():  # whose kernels hold no scores in any case
        scoring = Scoring(scoring.scale)
        reach = AttentionWindow(reach.is_causal)
    is_written_out = scoring.cap is not None or scoring.seeds is not None or key.shape[-1] != value.shape[-1]
    tiles = plan(tuple(tables.bounds.tolist()), tuple(tables.parents.tolist()), reach, is_written_out)
    mask = partial(_window_mask, reach)
    return Tiled(WrittenOut(mask, scoring) if is_written_out else Fused(mask, scoring.scale), tiles)


def _window_mask(reach: AttentionWindow, tile: Tile) -> Tensor | None:
    if tile.positions is None:
        return None
    return reach.allows(*(torch.arange(run.start, run.stop, device=devices.HOST) for run in tile.positions))


def _dense_vectors(tensor: Tensor) -> Tensor:
    """Make the last dimension contiguous. The flash kernels follow every stride but the last."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


@attend.register_fake
def _fake_forward(query: Tensor, key: Tensor, value: Tensor, *unused: Any) -> tuple[Tensor, Tensor]:
    upcast_dtype = torch.promote_types(query.dtype, torch.float32)
    return query.new_empty(*query.shape[:2], value.shape[2]), query.new_empty(query.shape[:2], dtype=upcast_dtype)


@_attend_backward.register_fake
def _fake_backward(
    gradient: Tensor, output: Tensor, log_sum: Tensor, query: Tensor, key: Tensor, value: Tensor, *unused: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(key.shape), value.new_empty(value.shape)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*output, *inputs[:6], *inputs[6])
    ctx.settings = inputs[7:]


def _backward(ctx: Any, gradient: Tensor, unused: Tensor) -> tuple[Any, ...]:
    output, log_sum, query, key, value, sinks, seeds, positions, *tables = ctx.saved_tensors
    gradients = _attend_backward(gradient, output, log_sum, query, key, value, seeds, positions, tables, *ctx.settings)
    grad_sinks = None
    if sinks is not None:
        delta = (upcast(gradient) * output).sum(-1)  # (tokens, heads)
        grad_sinks = -((sinks - log_sum).exp() * delta).sum(0).to(sinks.dtype)
    return *gradients, grad_sinks, None, None, [None] * len(tables), *[None] * len(ctx.settings)


attend.register_autograd(_backward, setup_context=_setup_context)


# The entry point.


def span_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: Spans,
    reach: AttentionWindow,
    scale: float | None = None,
    cap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Attend from (1, heads, tokens, size) to (1, tokens, heads, size). Keys and values may have fewer heads.

    Scores are `cap * tanh(scores / cap)`. `sinks` (heads,) are the scores of one more key, whose value is zero.
    """
    device = query.device
    scale = query.shape[-1] ** -0.5 if scale is None else float(scale)
    cap = None if cap is None else float(cap)
    dtype = devices.autocast_dtype(device) or query.dtype
    inputs = [tensor.squeeze(0).transpose(0, 1).to(dtype) for tensor in (query, key, value)]  # (tokens, heads, size)
    if not devices.has_host_kernels(device):  # here the compiler can fuse the copy, and in the operator it can't
        inputs = [tensor.contiguous() for tensor in inputs]

    noise = (attention_seeds(query), _positions(spans)) if dropout else (None, None)
    settings = (reach.is_causal, reach.window, reach.chunk, scale, cap, float(dropout))
    output: Tensor = attend(*inputs, sinks, *noise, list(spans.for_attention()), *settings)[0]
    return output[None]


def _positions(spans: Spans) -> Tensor:
    """Return the tokens' positions in their examples: (tokens,)."""
    places = current_places()
    return spans.positions if places is None or places.positions is None else places.positions[0]
