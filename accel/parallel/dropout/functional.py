"""Portable replacements for torch's dropout and sampling functions, with torch's signatures, and the ops they call."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F

from accel.common import devices
from accel.data.microbatches import running_keys
from accel.data.order import ExampleKey
from accel.kernels.dropout_masks import code_of, kept, line_seeds, uniform
from accel.parallel.dropout.passes import (
    Located,
    Pass,
    Plan,
    Site,
    current,
    joined,
    locate,
    locate_gathered,
    plans,
    tokens_in,
)
from accel.parallel.dropout.places import TokenPlaces, arrangement

# Drawing a mask, as a custom op, so that `torch.compile` keeps a draw as one node.
#
# An op is given the draw's site and the tensor's sizes, and reads `running_keys()` when it runs. So one graph serves
# every microbatch, and tracing assumes nothing of the sizes.


_DRAW = (
    "SymInt[] shape, Device device, Tensor? rows, Tensor? positions, SymInt part, "
    "int plan, str block, int block_call, str module, SymInt draw"
)
# In the place of a plan's number: the plan and the block are those of the pass that is running.
_RUNNING = -1
# In the place of a rate: the uniform numbers themselves are wanted, and no mask.
_UNIFORM = -1.0


def _noise_for(
    forward: Pass,
    tensor: torch.Tensor,
    shape: list[int],
    rate: float,
    scale: float,
    dtype: torch.dtype,
    is_attention: bool = False,
) -> torch.Tensor:
    """Return `scale` where `tensor` is kept, and 0 where it is dropped. `shape` broadcasts to the tensor's."""
    is_eager = not torch.compiler.is_compiling()
    if is_eager and forward.observer is not None:
        _show(forward, tensor, shape)
        return torch.ones((), dtype=dtype, device=tensor.device).expand(shape)

    if is_eager and running_keys() and (gather := tokens_in(forward, tensor)):
        scope = forward.scopes[-1]
        scope.draws.setdefault(scope.modules[-1], 0)  # the block's call counts as one that drew
        located = locate_gathered(forward, gather, shape[-1], tensor.device)
        return _scaled(_mask(forward.plan, scope.site(-1), located, shape, tensor.device, rate), scale, dtype)

    draw = _next_draw(forward, shape, tensor.device)
    return torch.ops.accel.dropout_noise(*draw, rate, scale, dtype, is_attention)


def attention_seeds(query: torch.Tensor) -> torch.Tensor:
    """Return a seed for each head of each query, for `span_mask`: int32 (rows, heads, length).

    `query` is (rows, heads, length, head_size). Call this once for each attention that has dropout, outside any custom
    op. Where dropout is not portable, the seeds come from torch's generator.
    """
    forward = current.forward
    shape = list(query.shape[:-1])
    if forward is None:
        return _random_seeds(shape, query.device)
    if not torch.compiler.is_compiling() and forward.observer is not None:
        _show(forward, query, [*shape, 1])
        return torch.zeros(shape, dtype=torch.int32, device=query.device)
    return torch.ops.accel.dropout_seeds(*_next_draw(forward, shape, query.device))


def _random_seeds(shape: list[int], device: torch.device) -> torch.Tensor:
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device=device)


def _show(forward: Pass, tensor: torch.Tensor, shape: list[int]) -> None:
    assert forward.observer is not None
    scope = forward.scopes[-1]
    draw = -1 if tokens_in(forward, tensor) else forward.next_draw()[1]
    scope.draws.setdefault(scope.modules[-1], 0)
    forward.observer.see(scope.site(draw), tensor, shape)


def _next_draw(forward: Pass, shape: list[int], device: torch.device) -> tuple[Any, ...]:
    """Count a draw, and return the arguments that both ops begin with."""
    tokens = arrangement.tokens
    places = (None, None) if tokens is None else (tokens.rows, tokens.positions)
    scope = forward.scopes[-1]
    block = (forward.plan.number, scope.block, scope.call) if scope.is_traced else (_RUNNING, "", 0)
    return (shape, device, *places, arrangement.part, *block, *forward.next_draw())


# The ops' implementations.


def _noise(shape: list[int], device: torch.device, *arguments: Any) -> torch.Tensor:
    *draw, rate, scale, dtype, is_attention = arguments
    plan, site, located = _resolve(shape, device, is_attention, *draw)
    return _scaled(_mask(plan, site, located, shape, device, rate), scale, dtype)


def _seeds(shape: list[int], device: torch.device, *draw: Any) -> torch.Tensor:
    plan, site, located = _resolve([*shape, 1], device, True, *draw)
    if located is None:
        _note_untied(plan, site, shape)
        return _random_seeds(shape, device)
    return _seeds_of(plan, site, located).squeeze(-1).expand(shape).contiguous()


def _resolve(
    shape: list[int],
    device: torch.device,
    is_attention: bool,
    rows: torch.Tensor | None,
    positions: torch.Tensor | None,
    part: int,
    number: int,
    block: str,
    block_call: int,
    module: str,
    draw: int,
) -> tuple[Plan, Site, Located | None]:
    if number == _RUNNING:
        assert current.forward is not None, "A graph that was traced within a forward pass is run outside one."
        plan = current.forward.plan
        block = current.forward.scopes[-1].block
        block_call = current.forward.scopes[-1].call
    else:
        plan = plans[number]
    site = Site(joined(block, module), block_call, draw)

    examples = len(running_keys())
    if not examples or 0 in shape:
        return plan, site, None
    tokens = None if rows is None else TokenPlaces(rows, positions)
    return plan, site, locate(shape, plan.layouts.get(site), examples, tokens, part, is_attention, device)


def _mask(
    plan: Plan, site: Site, located: Located | None, shape: list[int], device: torch.device, rate: float
) -> torch.Tensor:
    if located is None:
        _note_untied(plan, site, shape)
        drawn = torch.rand(shape, device=device)
        return drawn.clamp_(min=2**-24) if rate == _UNIFORM else drawn >= rate
    if rate == _UNIFORM:
        return uniform(_seeds_of(plan, site, located), located.coordinates[-1]).expand(shape).contiguous()
    return kept(_seeds_of(plan, site, located), located.coordinates[-1], rate).expand(shape).contiguous()


def _note_untied(plan: Plan, site: Site, shape: list[int]) -> None:
    if running_keys() and 0 not in shape:  # a filler has no keys, and counts for nothing
        plan.note_generator(site.module)


def _seeds_of(plan: Plan, site: Site, located: Located) -> torch.Tensor:
    codes = torch.tensor(_example_codes(running_keys())) + code_of(plan.seed, *site)  # (examples,)
    codes = codes.to(located.examples.device, non_blocking=True)
    return line_seeds(codes[located.examples], located.coordinates[:-1])


@lru_cache(maxsize=64)
def _example_codes(keys: tuple[ExampleKey, ...]) -> list[int]:
    return [code_of(*key) for key in keys]


def _scaled(mask: torch.Tensor, scale: float, dtype: torch.dtype) -> torch.Tensor:
    if dtype == mask.dtype:
        return mask
    return mask.view(torch.uint8).to(dtype).mul_(scale)  # the CPU converts bytes faster than truth values


def _noise_like(shape: list[int], device: torch.device, *arguments: Any) -> torch.Tensor:
    *_, dtype, _is_attention = arguments
    return torch.empty(shape, dtype=dtype, device=device)


def _seeds_like(shape: list[int], device: torch.device, *draw: Any) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.int32, device=device)


torch.library.define(
    "accel::dropout_noise", f"({_DRAW}, float rate, float scale, ScalarType dtype, bool is_attention) -> Tensor"
)
torch.library.impl("accel::dropout_noise", "default", _noise)
torch.library.register_fake("accel::dropout_noise", _noise_like)

torch.library.define("accel::dropout_seeds", f"({_DRAW}) -> Tensor")
torch.library.impl("accel::dropout_seeds", "default", _seeds)
torch.library.register_fake("accel::dropout_seeds", _seeds_like)


# Replacements for torch's dropout functions.


# SELU's limit for low inputs is minus this.
_SATURATION = 1.7580993408473766

_ANY_RATE = 0.5
_PLAIN_OPTIONS = {"dtype", "device"}


def pass_for(rate: float, *tensors: torch.Tensor | None) -> Pass | None:
    """Return the running pass if dropout at this rate on these tensors can be portable; `None` leaves it to torch."""
    forward = current.forward
    if forward is None or not 0 < rate < 1:
        return None
    if torch.compiler.is_compiling():
        return forward
    # An autograd function may run its code again in its backward pass, and count on torch's generator for that.
    is_in_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    if is_in_function or not all(tensor is None or _is_plain(tensor) for tensor in tensors):
        forward.plan.note_generator(forward.scopes[-1].site(0).module)
        return None
    return forward


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not hasattr(tensor, "placements")


def dropped(
    forward: Pass,
    tensor: torch.Tensor,
    shape: list[int],
    rate: float,
    inplace: bool = False,
    is_attention: bool = False,
) -> torch.Tensor:
    scale = 1 / (1 - rate)
    if devices.is_host(tensor.device):
        noise = _noise_for(forward, tensor, shape, rate, scale, tensor.dtype, is_attention)
        return tensor.mul_(noise) if inplace else tensor * noise
    # As in torch's own kernel for a device, the backward pass keeps a byte for each element.
    mask = _noise_for(forward, tensor, shape, rate, 1.0, torch.bool, is_attention)
    return tensor.mul_(mask).mul_(scale) if inplace else tensor * mask * scale


def _alpha_dropped(forward: Pass, tensor: torch.Tensor, shape: list[int], rate: float, inplace: bool) -> torch.Tensor:
    """Apply alpha dropout: dropped elements saturate, and the result is rescaled to the input's mean and variance."""
    scale = ((1 - rate) * (1 + rate * _SATURATION**2)) ** -0.5
    mask = _noise_for(forward, tensor, shape, rate, 1.0, tensor.dtype)
    shift = (mask - 1 + rate) * (_SATURATION * scale)
    return tensor.mul_(mask * scale).add_(shift) if inplace else tensor * (mask * scale) + shift


def _mask_shape(tensor: torch.Tensor, spread: str) -> list[int] | None:
    """Return the mask's shape; `None` for a tensor that torch refuses."""
    shape = list(tensor.shape)
    if spread == "elements":
        return shape
    if len(shape) not in {"1d": (2, 3), "3d": (4, 5)}.get(spread, range(2, 65)):
        return None
    is_unbatched = (spread, len(shape)) in (("1d", 2), ("3d", 4))
    drawn = 1 if is_unbatched else 2
    return shape[:drawn] + [1] * (len(shape) - drawn)


def _functional(
    spread: str,
    is_alpha: bool,
    input: torch.Tensor,
    p: float = 0.5,
    training: bool | None = None,
    inplace: bool = False,
) -> torch.Tensor | None:
    is_training = not is_alpha if training is None else training  # as the defaults of torch's functions are
    shape = _mask_shape(input, spread) if is_training and not input.is_nested else None
    forward = None if shape is None else pass_for(p, input)
    if forward is None or shape is None:
        return None
    if is_alpha:
        return _alpha_dropped(forward, input, shape, p, inplace)
    return dropped(forward, input, shape, p, inplace)


def _builtin(
    spread: str, is_alpha: bool, inplace: bool, input: torch.Tensor, p: float, train: bool
) -> torch.Tensor | None:
    return _functional(spread, is_alpha, input, p, train, inplace)


def _native(input: torch.Tensor, p: float, train: bool | None) -> tuple[torch.Tensor, torch.Tensor] | None:
    forward = None if train is False else pass_for(p, input)
    if forward is None:
        return None
    mask = _noise_for(forward, input, list(input.shape), p, 1.0, torch.bool)
    return input * mask / (1 - p), mask


DROPOUTS: dict[Any, Callable[..., Any]] = {
    F.dropout: partial(_functional, "elements", False),
    F.dropout1d: partial(_functional, "1d", False),
    F.dropout2d: partial(_functional, "channels", False),
    F.dropout3d: partial(_functional, "3d", False),
    F.alpha_dropout: partial(_functional, "elements", True),
    F.feature_alpha_dropout: partial(_functional, "channels", True),
    torch.dropout: partial(_builtin, "elements", False, False),
    torch.dropout_: partial(_builtin, "elements", False, True),
    torch.feature_dropout: partial(_builtin, "channels", False, False),
    torch.feature_dropout_: partial(_builtin, "channels", False, True),
    torch.alpha_dropout: partial(_builtin, "elements", True, False),
    torch.alpha_dropout_: partial(_builtin, "elements", True, True),
    torch.feature_alpha_dropout: partial(_builtin, "channels", True, False),
    torch.feature_alpha_dropout_: partial(_builtin, "channels", True, True),
    torch.native_dropout: _native,
}
"""The replacement for each of torch's dropout functions. It returns `None` to leave a call to torch."""


# torch's uniform, normal and Bernoulli draws, from the same hashes as dropout.
#
# A tensor of numbers belongs to its examples, as a router's jitter or a VAE's noise does. A single number belongs to
# the step, so that LayerDrop skips the same layers in all its microbatches, on all ranks.


def _uniform(like: torch.Tensor) -> torch.Tensor | None:
    """Return uniform numbers strictly between 0 and 1, in float32 and in the shape of `like`."""
    forward = pass_for(_ANY_RATE, like) if like.is_floating_point() else None
    if forward is None:
        return None
    if not like.dim():
        return _of_the_step(forward, like)
    drawn = _noise_for(forward, like.detach(), list(like.shape), _UNIFORM, 1.0, torch.float32)
    return drawn / 2 if forward.observer is not None else drawn  # an observer is given ones


def _of_the_step(forward: Pass, like: torch.Tensor) -> torch.Tensor | None:
    if torch.compiler.is_compiling():
        return None
    if forward.observer is not None:
        forward.observer.see_draw_of_step()
        return torch.full((), 1 - 1e-6, device=like.device)  # at which no layer is skipped
    if not (keys := running_keys()):
        return None
    # These draws are counted apart from dropout's, whose sites would otherwise shift with the skipped layers.
    forward.step_draws += 1
    epoch, place = keys[0]
    code = code_of(forward.plan.seed, epoch, place // forward.plan.step_rows, forward.step_draws)
    return torch.full((), (code % 2**23 + 0.5) / 2**23, device=like.device)


def _normal(like: torch.Tensor) -> torch.Tensor | None:
    drawn = _uniform(like)
    return None if drawn is None else torch.erfinv(2 * drawn - 1) * math.sqrt(2)


def _like(draw: Callable[..., Any], input: torch.Tensor, **options: Any) -> torch.Tensor | None:
    if options.keys() - _PLAIN_OPTIONS:
        return None
    like = input.to(**options)
    drawn = draw(like)
    return None if drawn is None else drawn.to(like.dtype)


def _of_size(draw: Callable[..., Any], *size: Any, **options: Any) -> torch.Tensor | None:
    if options.keys() - {"size", *_PLAIN_OPTIONS}:
        return None
    return _like(draw, torch.zeros(*size, **options))


def _filling(tensor: torch.Tensor, draw: Callable[..., Any], change: Callable[..., Any], options: Any) -> Any:
    # Filling a weight is initialisation, and what the tensor held before may be anything.
    drawn = None if options or tensor.requires_grad else draw(torch.zeros_like(tensor))
    return None if drawn is None else tensor.copy_(change(drawn))


def _uniform_(tensor: torch.Tensor, low: float = 0.0, high: float = 1.0, /, **options: Any) -> Any:
    return _filling(tensor, _uniform, lambda drawn: low + drawn * (high - low), options)


def _normal_(tensor: torch.Tensor, mean: float = 0.0, std: float = 1.0, **options: Any) -> Any:
    return _filling(tensor, _normal, lambda drawn: mean + drawn * std, options)


def _bernoulli_(tensor: torch.Tensor, p: Any = 0.5, **options: Any) -> Any:
    return _filling(tensor, _uniform, lambda drawn: drawn < p, options)


def _bernoulli(input: torch.Tensor, *others: Any, **options: Any) -> torch.Tensor | None:
    drawn = None if others or options else _uniform(input)
    return None if drawn is None else (drawn < input).to(input.dtype)


DRAWS: dict[Any, Callable[..., Any]] = {
    torch.rand: partial(_of_size, _uniform),
    torch.randn: partial(_of_size, _normal),
    torch.rand_like: partial(_like, _uniform),
    torch.randn_like: partial(_like, _normal),
    torch.bernoulli: _bernoulli,
    torch.Tensor.bernoulli: _bernoulli,
    torch.Tensor.bernoulli_: _bernoulli_,
    torch.Tensor.uniform_: _uniform_,
    torch.Tensor.normal_: _normal_,
}
"""The replacement for each of torch's sampling functions. It returns `None` to leave a call to torch."""
