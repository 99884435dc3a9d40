"""The chunked head as operators, which export, compilation and recomputation take whole.

The gradient of a sum of surprisals is known but for one factor while the logits are at hand, so it is made in the
forward pass: three products in all, as the plain head has. Where each surprisal gets a weight of its own later, the
backward pass makes the logits again.

`accel::head` is what a captured graph holds. It looks at the gradient mode, at autocast and at what trains each time it
runs, and then calls `accel::head_forward`, in which all of that is settled.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.utils.flop_counter import register_flop_formula

from accel.parallel.head.chunks import Recipe, score

_library = torch.library.Library("accel", "FRAGMENT")
_library.define(
    "head(Tensor[] hiddens, Tensor[] weights, Tensor labels, float scale, float? cap, int words, int first_word, "
    "str? group, bool summed, bool with_argmax) -> (Tensor, Tensor)"
)


def _head(
    hiddens: list[Tensor],
    weights: list[Tensor],
    labels: Tensor,
    scale: float,
    cap: float | None,
    words: int,
    first_word: int,
    group: str | None,
    summed: bool,
    with_argmax: bool,
) -> tuple[Tensor, Tensor]:
    device_type = labels.device.type
    is_mixed = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    dtype = torch.get_autocast_dtype(device_type) if is_mixed else hiddens[0].dtype
    # In float16 a gradient underflows without the loss's scale, which only the backward pass knows.
    is_early = summed and torch.is_grad_enabled() and dtype != torch.float16
    wanted = [is_early and factor.requires_grad for factor in (*hiddens, *weights)]
    surprisal, likeliest, *_ = _forward(
        hiddens, weights, labels, dtype, scale, cap, words, first_word, group, wanted, summed, with_argmax
    )
    return surprisal, likeliest


_library.impl("head", _head, "CompositeImplicitAutograd")
head = torch.ops.accel.head.default


@torch.library.custom_op("accel::head_forward", mutates_args=())
def _forward(
    hiddens: list[Tensor],
    weights: list[Tensor],
    labels: Tensor,
    dtype: torch.dtype,
    scale: float,
    cap: float | None,
    words: int,
    first_word: int,
    group: str | None,
    wanted: list[bool],
    summed: bool,
    with_argmax: bool,
) -> list[Tensor]:
    """The surprisal, the likeliest words, and the gradients that are wanted now."""
    recipe = _recipe(dtype, scale, cap, words, first_word, group)
    with torch.autocast(labels.device.type, enabled=False):
        surprisal, likeliest, gradients = score(hiddens, weights, labels, recipe, with_argmax, wanted)
    return [surprisal.sum() if summed else surprisal, likeliest, *gradients]


@torch.library.custom_op("accel::head_backward", mutates_args=())
def _backward(
    hiddens: list[Tensor],
    weights: list[Tensor],
    labels: Tensor,
    dtype: torch.dtype,
    scale: float,
    cap: float | None,
    words: int,
    first_word: int,
    group: str | None,
    wanted: list[bool],
    importance: Tensor,
) -> list[Tensor]:
    recipe = _recipe(dtype, scale, cap, words, first_word, group)
    with torch.autocast(labels.device.type, enabled=False):
        return score(hiddens, weights, labels, recipe, False, wanted, importance)[2]


def _recipe(dtype: torch.dtype, scale: float, cap: float | None, words: int, first_word: int, group: Any) -> Recipe:
    return Recipe(dtype, scale, cap, words, first_word, None if group is None else _resolve_process_group(group))


@_forward.register_fake
def _outline_forward(
    hiddens: list[Tensor], weights: list[Tensor], labels: Tensor, dtype: torch.dtype, *settings: Any
) -> list[Tensor]:
    *_, wanted, summed, with_argmax = settings
    surprisal = labels.new_empty(() if summed else labels.shape, dtype=torch.promote_types(dtype, torch.float32))
    likeliest = labels.new_empty(labels.shape if with_argmax else 0)
    return [surprisal, likeliest, *_outline_gradients([*hiddens, *weights], wanted, dtype)]


@_backward.register_fake
def _outline_backward(
    hiddens: list[Tensor], weights: list[Tensor], labels: Tensor, dtype: torch.dtype, *settings: Any
) -> list[Tensor]:
    *_, wanted, _ = settings
    return _outline_gradients([*hiddens, *weights], wanted, dtype)


def _outline_gradients(factors: list[Tensor], wanted: list[bool], dtype: torch.dtype) -> list[Tensor]:
    wide = torch.promote_types(dtype, torch.float32)
    chosen = [factor for factor, is_wanted in zip(factors, wanted, strict=True) if is_wanted]
    return [factor.new_empty(factor.shape, dtype=wide) for factor in chosen]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    hiddens, weights, labels, *ctx.settings, wanted, _, _ = inputs
    ctx.is_early = any(wanted)
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*(output[2:] if ctx.is_early else (labels, *hiddens, *weights)))


def _differentiate(ctx: Any, of_outputs: list[Tensor | None]) -> tuple[Any, ...]:
    terms = len(ctx.needs_input_grad[0])
    wanted = [*ctx.needs_input_grad[0], *ctx.needs_input_grad[1]]
    importance = of_outputs[0]
    if torch.is_grad_enabled():
        raise RuntimeError("The chunked head has no second derivative, which create_graph needs. Turn `packing` off.")
    if importance is None:
        wanted = [False] * len(wanted)
        gradients = []
    elif ctx.is_early:
        gradients = [_times(gradient, importance) for gradient in ctx.saved_tensors]
    else:
        labels, *factors = ctx.saved_tensors
        gradients = _backward(factors[:terms], factors[terms:], labels, *ctx.settings, wanted, importance)

    remaining = iter(gradients)
    of_factors = [next(remaining) if is_wanted else None for is_wanted in wanted]
    # The result must be shaped like the arguments, lists and all.
    others = [[None] * len(needs) if isinstance(needs, list) else None for needs in ctx.needs_input_grad[2:]]
    return of_factors[:terms], of_factors[terms:], *others


def _times(gradient: Tensor, factor: Tensor) -> Tensor:
    """The weight's gradient is large, so it is copied only if another backward pass may need it, or one is traced."""
    is_last_use = type(gradient) is Tensor and not torch._C._autograd._get_current_graph_task_keep_graph()
    return gradient.mul_(factor) if is_last_use else gradient * factor


_forward.register_autograd(_differentiate, setup_context=_keep)


@register_flop_formula([torch.ops.accel.head_forward, torch.ops.accel.head_backward])
def _flops(hiddens: list[torch.Size], weights: list[torch.Size], *settings: Any, **unused: Any) -> int:
    wanted = next(setting for setting in settings if isinstance(setting, list))
    products = [2 * hidden[0] * weight[0] * weight[1] for hidden, weight in zip(hiddens, weights, strict=True)]
    return sum(products) + sum(product for product, is_wanted in zip(products * 2, wanted, strict=True) if is_wanted)
