"""Span attention on the host, as one operator with a gradient of its own.

Autograd would give each slice of the queries a gradient of their whole size, and export can't follow a loop whose
length is in a tensor. The operator loops over the tiles inside, and adds their results into one tensor. Its queries,
keys and values are (tokens, heads, size).
"""

from typing import Any

import torch
from torch import Tensor

from accel.parallel.spans.kernels import Fused, WrittenOut, widened
from accel.parallel.spans.reach import Reach
from accel.parallel.spans.tiles import Tile, plan


@torch.library.custom_op("accel::span_attention", mutates_args=())
def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    bounds: Tensor,
    parents: Tensor,
    seeds: Tensor | None,
    positions: Tensor | None,
    is_causal: bool,
    window: int | None,
    chunk: int | None,
    scale: float,
    cap: float | None,
    dropout: float,
) -> tuple[Tensor, Tensor]:
    """The output, and the logarithm of each softmax's sum: (tokens, heads)."""
    reach = Reach(is_causal, window, chunk)
    kernel, tiles = _prepare(key, value, bounds, parents, seeds, positions, reach, scale, cap, dropout)
    query, key, value = map(_dense_vectors, (query, key, value))
    output, log_sum = _empty_results(query, value)
    output = widened(output)

    with torch.autocast(query.device.type, enabled=False):
        for tile in tiles:
            part, part_sum = kernel.forward(tile, _queries(query, tile), _keys(key, tile), _keys(value, tile))
            so_far = _queries(output, tile)
            sum_so_far = _queries(log_sum, tile)
            if tile.is_first:
                so_far.copy_(part)
                sum_so_far.copy_(part_sum)
            else:
                so_far.lerp_(widened(part), (part_sum - sum_so_far).sigmoid_().unsqueeze(-1))
                sum_so_far.copy_(torch.logaddexp(sum_so_far, part_sum))

        if sinks is not None:  # a sink is one more key, whose value is zero
            output *= (log_sum - sinks).sigmoid_().unsqueeze(-1)
            log_sum.copy_(torch.logaddexp(log_sum, sinks))
    return output.to(query.dtype), log_sum


@torch.library.custom_op("accel::span_attention_backward", mutates_args=())
def _attend_backward(
    gradient: Tensor,
    output: Tensor,
    log_sum: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    parents: Tensor,
    seeds: Tensor | None,
    positions: Tensor | None,
    is_causal: bool,
    window: int | None,
    chunk: int | None,
    scale: float,
    cap: float | None,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    reach = Reach(is_causal, window, chunk)
    kernel, tiles = _prepare(key, value, bounds, parents, seeds, positions, reach, scale, cap, dropout)
    gradient, query, key, value = map(_dense_vectors, (gradient, query, key, value))
    of_query, of_key, of_value = (given.new_zeros(given.shape, dtype=log_sum.dtype) for given in (query, key, value))

    with torch.autocast(query.device.type, enabled=False):
        for tile in tiles:
            inputs = (_queries(query, tile), _keys(key, tile), _keys(value, tile))
            results = (_queries(output, tile), _queries(log_sum, tile))
            parts = kernel.backward(tile, _queries(gradient, tile), *inputs, *results)
            totals = (_queries(of_query, tile), _keys(of_key, tile), _keys(of_value, tile))
            for total, part in zip(totals, parts, strict=True):
                total += part
    return of_query.to(query.dtype), of_key.to(key.dtype), of_value.to(value.dtype)


def _prepare(
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    parents: Tensor,
    seeds: Tensor | None,
    positions: Tensor | None,
    reach: Reach,
    scale: float,
    cap: float | None,
    dropout: float,
) -> tuple[Fused | WrittenOut, list[Tile]]:
    ends = tuple(bounds.tolist())
    if ends[-1] != len(key):
        raise ValueError(f"The spans are of {ends[-1]} tokens, but attention was given {len(key)}.")
    is_written_out = cap is not None or seeds is not None or key.shape[-1] != value.shape[-1]
    planned = plan(ends, tuple(parents.tolist()), reach, is_written_out)
    if is_written_out:
        return WrittenOut(planned.reach, scale, cap, dropout, seeds, positions), planned.tiles
    return Fused(planned.reach, scale), planned.tiles


def _queries(tensor: Tensor, tile: Tile) -> Tensor:
    """A view: from (tokens, heads, ...) to (spans, heads, length, ...)."""
    return tensor[tile.queries].unflatten(0, (tile.count, -1)).transpose(1, 2)


def _keys(tensor: Tensor, tile: Tile) -> Tensor:
    return tensor[tile.keys].unflatten(0, (tile.count, -1)).transpose(1, 2)


def _dense_vectors(tensor: Tensor) -> Tensor:
    """The flash kernel follows every stride but the last."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _empty_results(query: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(query.dtype, torch.float32)
    return query.new_empty(*query.shape[:2], value.shape[2]), query.new_empty(query.shape[:2], dtype=wide)


@attend.register_fake
def _outline(query: Tensor, key: Tensor, value: Tensor, *unused: Any) -> tuple[Tensor, Tensor]:
    return _empty_results(query, value)


@_attend_backward.register_fake
def _outline_backward(
    gradient: Tensor, output: Tensor, log_sum: Tensor, query: Tensor, key: Tensor, value: Tensor, *unused: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(key.shape), value.new_empty(value.shape)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:8])
    ctx.settings = inputs[8:]


def _backward(ctx: Any, gradient: Tensor, unused: Tensor) -> tuple[Tensor | None, ...]:
    output, log_sum, query, key, value, sinks, *tables = ctx.saved_tensors
    gradients = _attend_backward(gradient, output, log_sum, query, key, value, *tables, *ctx.settings)
    of_sinks = None
    if sinks is not None:
        pull = (widened(gradient) * output).sum(-1)  # (tokens, heads)
        of_sinks = -((sinks - log_sum).exp() * pull).sum(0).to(sinks.dtype)
    return *gradients, of_sinks, *[None] * (len(tables) + len(ctx.settings))


attend.register_autograd(_backward, setup_context=_keep)
