"""Drawing a mask, as a custom op, so that `torch.export` and `torch.compile` keep a draw as one node.

An op is given the draw's place and the tensor's sizes, and reads `running_keys()` when it runs. So one graph serves
every microbatch, and tracing assumes nothing of the sizes.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch

from accel.data.order import ExampleKey
from accel.parallel.dropout.gathers import locate_gathered, tokens_in
from accel.parallel.dropout.hashing import code_of, kept, line_seeds
from accel.parallel.dropout.layouts import Located, locate
from accel.parallel.dropout.passes import Pass, Plan, Site, current, joined, plans
from accel.parallel.dropout.places import TokenPlaces, arrangement
from accel.parallel.microbatches import running_keys

_DRAW = (
    "SymInt[] shape, Device device, Tensor? rows, Tensor? positions, SymInt part, "
    "int plan, str block, int block_call, str module, SymInt draw"
)
# In the place of a plan's number: the plan and the block are those of the pass that is running.
_RUNNING = -1


def noise_for(
    forward: Pass,
    tensor: torch.Tensor,
    shape: list[int],
    rate: float,
    scale: float,
    dtype: torch.dtype,
    is_attention: bool = False,
) -> torch.Tensor:
    """`scale` where `tensor` is kept, and 0 where it is dropped. `shape` broadcasts to the tensor's."""
    is_eager = not torch.compiler.is_compiling()
    if is_eager and forward.observer is not None:
        _show(forward, tensor, shape)
        return torch.ones((), dtype=dtype, device=tensor.device).expand(shape)

    if is_eager and running_keys() and (gather := tokens_in(forward, tensor)):
        scope = forward.scopes[-1]
        scope.draws.setdefault(scope.modules[-1], 0)  # the block's call counts as one that drew
        located = locate_gathered(forward, gather, shape[-1], tensor.device)
        site = Site(scope.running_module(), scope.call, -1)
        return _scaled(_mask(forward.plan, site, located, shape, tensor.device, rate), scale, dtype)

    draw = _next_draw(forward, shape, tensor.device)
    noise: torch.Tensor = torch.ops.accel.dropout_noise(*draw, rate, scale, dtype, is_attention)
    return noise


def seeds_for(forward: Pass, query: torch.Tensor) -> torch.Tensor:
    """The seeds that `noise_for` would use for the weights of this attention: (rows, heads, length)."""
    shape = list(query.shape[:-1])
    if not torch.compiler.is_compiling() and forward.observer is not None:
        _show(forward, query, [*shape, 1])
        return torch.zeros(shape, dtype=torch.int32, device=query.device)
    seeds: torch.Tensor = torch.ops.accel.dropout_seeds(*_next_draw(forward, shape, query.device))
    return seeds


def random_seeds(shape: Sequence[int], device: torch.device) -> torch.Tensor:
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device=device)


def _show(forward: Pass, tensor: torch.Tensor, shape: list[int]) -> None:
    assert forward.observer is not None
    scope = forward.scopes[-1]
    draw = -1 if tokens_in(forward, tensor) else forward.next_draw()[1]
    scope.draws.setdefault(scope.modules[-1], 0)
    forward.observer.see(Site(scope.running_module(), scope.call, draw), tensor, shape)


def _next_draw(forward: Pass, shape: list[int], device: torch.device) -> tuple[Any, ...]:
    """The arguments that both ops begin with."""
    tokens = arrangement.tokens
    places = (None, None) if tokens is None else (tokens.rows, tokens.positions)
    scope = forward.scopes[-1]
    block = (forward.plan.number, scope.block, scope.call) if scope.is_traced else (_RUNNING, "", 0)
    return (shape, device, *places, arrangement.part, *block, *forward.next_draw())


# What the ops run.


def _noise(shape: list[int], device: torch.device, *arguments: Any) -> torch.Tensor:
    *draw, rate, scale, dtype, is_attention = arguments
    plan, site, located = _resolve(shape, device, is_attention, *draw)
    return _scaled(_mask(plan, site, located, shape, device, rate), scale, dtype)


def _seeds(shape: list[int], device: torch.device, *draw: Any) -> torch.Tensor:
    plan, site, located = _resolve([*shape, 1], device, True, *draw)
    if located is None:
        _note_untied(plan, site, shape)
        return random_seeds(shape, device)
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
        return torch.rand(shape, device=device) >= rate
    return kept(_seeds_of(plan, site, located), located.coordinates[-1], rate).expand(shape).contiguous()


def _note_untied(plan: Plan, site: Site, shape: list[int]) -> None:
    if running_keys() and 0 not in shape:  # a filler has no keys, and counts for nothing
        plan.uses_generator = True
        plan.warn([site.module])


def _seeds_of(plan: Plan, site: Site, located: Located) -> torch.Tensor:
    codes = torch.tensor(_example_codes(running_keys())) + code_of(plan.seed, *site)  # (examples,)
    codes = codes.to(located.examples.device, non_blocking=True)
    return line_seeds(codes[located.examples], located.coordinates[:-1])


@lru_cache(maxsize=64)
def _example_codes(keys: tuple[ExampleKey, ...]) -> list[int]:
    return [code_of(*key) for key in keys]


def _scaled(mask: torch.Tensor, scale: float, dtype: torch.dtype) -> torch.Tensor:
    if dtype == torch.bool:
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
