"""The chunked head as custom ops, which are opaque to compilation and activation checkpointing.

While the logits are at hand, the gradient of a summed NLL is known up to one scalar, so it is computed in the forward
pass: three matrix products in all, as the plain head has. Where each token's NLL gets its own weight later, the
backward pass recomputes the logits.

`accel::head` is what a compiled graph holds. Each time it runs it reads the grad mode, autocast and `requires_grad`,
and passes the outcome to `accel::head_forward` as arguments. `score_targets` is the entry point, and for distillation
`sum_divergences`, whose gradient is always computed in the forward pass.
"""

from dataclasses import astuple
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.distributed.tensor import DTensor, Shard
from torch.library import custom_op
from torch.utils.flop_counter import register_flop_formula

from accel.common import devices
from accel.common.arithmetic import ceil_div
from accel.kernels.chunked_divergence import Divergence, diverge
from accel.kernels.chunked_head import HeadOptions, score

# Every op takes the factors of the logits, and then the fields of `HeadOptions`, with the group's name for the group.
_FACTORS = "Tensor[] hiddens, Tensor[] weights, Tensor labels"
_OPTIONS = "float scale, float? cap, int words, int first_word, str? group"
_SHARED = f"{_FACTORS}, ScalarType dtype, {_OPTIONS}, bool[] wanted"

_library = torch.library.Library("accel", "FRAGMENT")
_library.define(f"head({_FACTORS}, {_OPTIONS}, bool summed, bool with_argmax) -> (Tensor, Tensor)")


def _head(hiddens: list[Tensor], weights: list[Tensor], labels: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    *options, summed, with_argmax = settings
    dtype = devices.autocast_dtype(labels.device) or hiddens[0].dtype
    # In float16 a gradient underflows without the loss's scale, which only the backward pass knows.
    is_early = summed and torch.is_grad_enabled() and dtype != torch.float16
    wanted = [is_early and factor.requires_grad for factor in (*hiddens, *weights)]
    nll, likeliest, *_ = _forward(hiddens, weights, labels, dtype, *options, wanted, summed, with_argmax)
    return nll, likeliest


_library.impl("head", _head, "CompositeImplicitAutograd")
head = torch.ops.accel.head.default


@custom_op("accel::head_forward", mutates_args=(), schema=f"({_SHARED}, bool summed, bool with_argmax) -> Tensor[]")
def _forward(hiddens: list[Tensor], weights: list[Tensor], labels: Tensor, *settings: Any) -> list[Tensor]:
    """Return the NLL, the argmax, and the `wanted` gradients, which are computed now."""
    *options, wanted, summed, with_argmax = settings
    with torch.autocast(labels.device.type, enabled=False):
        nll, likeliest, gradients = score(hiddens, weights, labels, _head_options(options), with_argmax, wanted)
    return [nll.sum() if summed else nll, likeliest, *gradients]


@custom_op("accel::head_backward", mutates_args=(), schema=f"({_SHARED}, Tensor importance) -> Tensor[]")
def _backward(hiddens: list[Tensor], weights: list[Tensor], labels: Tensor, *settings: Any) -> list[Tensor]:
    *options, wanted, importance = settings
    with torch.autocast(labels.device.type, enabled=False):
        return score(hiddens, weights, labels, _head_options(options), False, wanted, importance)[2]


def _head_options(arguments: list[Any]) -> HeadOptions:
    dtype, scale, cap, words, first_word, group = arguments
    return HeadOptions(dtype, scale, cap, words, first_word, None if group is None else _resolve_process_group(group))


@_forward.register_fake
def _fake_forward(
    hiddens: list[Tensor], weights: list[Tensor], labels: Tensor, dtype: torch.dtype, *settings: Any
) -> list[Tensor]:
    *_, wanted, summed, with_argmax = settings
    nll = labels.new_empty(() if summed else labels.shape, dtype=torch.promote_types(dtype, torch.float32))
    likeliest = labels.new_empty(labels.shape if with_argmax else 0)
    return [nll, likeliest, *_fake_gradients([*hiddens, *weights], wanted, dtype)]


@_backward.register_fake
def _fake_backward(
    hiddens: list[Tensor], weights: list[Tensor], labels: Tensor, dtype: torch.dtype, *settings: Any
) -> list[Tensor]:
    *_, wanted, _ = settings
    return _fake_gradients([*hiddens, *weights], wanted, dtype)


def _fake_gradients(factors: list[Tensor], wanted: list[bool], dtype: torch.dtype) -> list[Tensor]:
    upcast_dtype = torch.promote_types(dtype, torch.float32)
    chosen = [factor for factor, is_wanted in zip(factors, wanted, strict=True) if is_wanted]
    return [factor.new_empty(factor.shape, dtype=upcast_dtype) for factor in chosen]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    hiddens, weights, labels, *ctx.settings, wanted, _, _ = inputs
    ctx.is_early = any(wanted)
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*(output[2:] if ctx.is_early else (labels, *hiddens, *weights)))


def _differentiate(ctx: Any, grad_outputs: list[Tensor | None]) -> tuple[Any, ...]:
    terms = len(ctx.needs_input_grad[0])
    wanted = [*ctx.needs_input_grad[0], *ctx.needs_input_grad[1]]
    importance = grad_outputs[0]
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
    grad_factors = [next(remaining) if is_wanted else None for is_wanted in wanted]
    # The result must be shaped like the arguments, lists and all.
    others = [[None] * len(needs) if isinstance(needs, list) else None for needs in ctx.needs_input_grad[2:]]
    return grad_factors[:terms], grad_factors[terms:], *others


def _times(gradient: Tensor, factor: Tensor) -> Tensor:
    """Scale a gradient, in place because it is large, unless another backward pass may need it or one is traced."""
    is_last_use = type(gradient) is Tensor and not torch._C._autograd._get_current_graph_task_keep_graph()
    return gradient.mul_(factor) if is_last_use else gradient * factor


_forward.register_autograd(_differentiate, setup_context=_setup_context)


@register_flop_formula([torch.ops.accel.head_forward, torch.ops.accel.head_backward])
def _flops(hiddens: list[torch.Size], weights: list[torch.Size], *settings: Any, **unused: Any) -> int:
    wanted = next(setting for setting in settings if isinstance(setting, list))
    products = [2 * hidden[0] * weight[0] * weight[1] for hidden, weight in zip(hiddens, weights, strict=True)]
    return sum(products) + sum(product for product, is_wanted in zip(products * 2, wanted, strict=True) if is_wanted)


_TEACHER = "Tensor[] teacher_hiddens, Tensor[] teacher_weights, float teacher_scale, float? teacher_cap"
_DIVERGENCE = "float temperature, bool is_reverse, int shared_words"


@custom_op("accel::divergence", mutates_args=(), schema=f"({_SHARED}, {_TEACHER}, {_DIVERGENCE}) -> Tensor[]")
def _divergence(hiddens: list[Tensor], weights: list[Tensor], labels: Tensor, *settings: Any) -> list[Tensor]:
    """Return the three sums of `diverge`, and the `wanted` gradients."""
    *options, wanted, teacher_hiddens, teacher_weights, scale, cap = settings[:-3]
    models = (hiddens, weights), (teacher_hiddens, teacher_weights)
    divergence = Divergence(*settings[-3:])
    with torch.autocast(labels.device.type, enabled=False):
        sums, gradients = diverge(*models, labels, _head_options(options), (scale, cap), divergence, wanted)
    return [*(each.clone() for each in sums), *gradients]


@_divergence.register_fake
def _fake_divergence(
    hiddens: list[Tensor], weights: list[Tensor], labels: Tensor, dtype: torch.dtype, *settings: Any
) -> list[Tensor]:
    wanted = next(setting for setting in settings if isinstance(setting, list))
    sums = [labels.new_empty((), dtype=torch.promote_types(dtype, torch.float32)) for _ in range(3)]
    return [*sums, *_fake_gradients([*hiddens, *weights], wanted, dtype)]


def _keep_gradients(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.is_early = True
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*output[3:])


_divergence.register_autograd(_differentiate, setup_context=_keep_gradients)


# The entry points.


class Scores(NamedTuple):
    nll: Tensor
    """The NLL of each target, (targets,), or their sum. At least float32, and 0 where the label is -100."""
    likeliest: Tensor
    """(targets,), the token id with the highest logit; empty unless it was asked for."""


def score_targets(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    *,
    scale: float = 1.0,
    cap: float | None = None,
    summed: bool = False,
    with_argmax: bool = False,
    update: tuple[Tensor, Tensor] | None = None,
) -> Scores:
    """Compute the cross-entropy of `cap * tanh(scale * F.linear(hidden, weight, bias) / cap)`, in chunks of tokens.

    `hidden` is (targets, width), `weight` (vocabulary, width) and `labels` (targets,). `summed` saves a quarter of the
    FLOPs, and holds the weight's gradient from now until the backward pass. `update` is a second pair of hidden states
    and weight, whose product adds to the first. A weight that is a DTensor, sharded over the vocabulary, makes this
    collective: the ranks give the same hidden states and labels, and get the same scores.
    """
    hiddens, weights, options = Logits(hidden, weight, bias, update, scale, cap).arguments()
    return Scores(*head(hiddens, weights, labels, *options, summed, with_argmax))


class Logits(NamedTuple):
    """Logits that are not computed yet. The fields are as in `score_targets`."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None = None
    update: tuple[Tensor, Tensor] | None = None
    scale: float = 1.0
    cap: float | None = None

    def arguments(self) -> tuple[list[Tensor], list[Tensor], tuple[Any, ...]]:
        """Return an op's hidden states, this rank's weights, and its `_OPTIONS`."""
        terms = [(self.hidden, self.weight)]
        if self.update is not None:
            terms.append(self.update)
        if self.bias is not None:
            terms.append((self.hidden.new_ones(self.hidden.shape[0], 1), self.bias[:, None]))

        words = self.weight.shape[0]
        first_word = 0
        group = None
        if is_split_by_words(self.weight):
            ranks = self.weight.device_mesh
            first_word = ranks.get_local_rank() * ceil_div(words, ranks.size())
            group = ranks.get_group().group_name

        weights = [matrix.to_local() if isinstance(matrix, DTensor) else matrix for _, matrix in terms]
        return [states for states, _ in terms], weights, (self.scale, self.cap, words, first_word, group)


def sum_divergences(student: Logits, teacher: Logits, labels: Tensor, divergence: Divergence) -> tuple[Tensor, ...]:
    """Return three sums over the targets: of the divergence, of the student's NLL, and of agreeing argmaxes.

    The two weights have the same number of rows, and are split alike. The teacher gets no gradient.
    """
    hiddens, weights, options = student.arguments()
    *factors, _ = teacher.arguments()
    taught = [[factor.detach() for factor in each] for each in factors]
    dtype = devices.autocast_dtype(labels.device) or hiddens[0].dtype
    if dtype == torch.float16:  # a gradient would underflow without the loss's scale, which is not known yet
        dtype = torch.float32
    wanted = [torch.is_grad_enabled() and factor.requires_grad for factor in (*hiddens, *weights)]
    settings = (teacher.scale, teacher.cap, *astuple(divergence))
    return tuple(_divergence(hiddens, weights, labels, dtype, *options, wanted, *taught, *settings)[:3])


def is_split_by_words(weight: Tensor) -> TypeGuard[DTensor]:
    return isinstance(weight, DTensor) and weight.placements == (Shard(0),)
