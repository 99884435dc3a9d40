"""Following tokens that a model picks out of the batch, as it does for an expert.

The result of `hidden[chosen]` is marked with the index, and the mark passes from each operation's first argument to
its result while that is still (chosen, features). A traced graph has no marks.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from accel.parallel.dropout.layouts import Layout, Located, locate
from accel.parallel.dropout.passes import Pass, Site
from accel.parallel.dropout.places import arrangement

_MARK = "_accel_gather"
_SELECTIONS = (torch.index_select, torch.Tensor.index_select)


@dataclass(frozen=True)
class Gather:
    index: torch.Tensor
    """Integers or a mask, over the batch's tokens one row after the other."""
    tokens: int

    def chosen(self) -> torch.Tensor:
        if self.index.dtype == torch.bool:
            return self.index.flatten().nonzero()[:, 0]
        return self.index.long() % self.tokens


def gather_of(value: Any) -> Gather | None:
    return getattr(value, _MARK, None) if type(value) is torch.Tensor else None


def mark(value: Any, gather: Gather | None) -> None:
    if gather is not None:
        setattr(value, _MARK, gather)


def follow(forward: Pass, function: Callable[..., Any], args: Any, result: Any) -> None:
    if type(result) is not torch.Tensor or not args or result.ndim != 2:
        return
    source = args[0]
    earlier = gather_of(source)
    index = _index_of(function, args)
    if index is None:
        if earlier is not None and len(result) == len(source):
            mark(result, earlier)
    elif earlier is not None:
        mark(result, Gather(earlier.chosen()[index], earlier.tokens))
    elif source.is_floating_point() and not isinstance(source, nn.Parameter) and source.ndim == index.ndim + 1:
        rows = _rows(forward)
        tokens = source.shape[:-1].numel()
        if rows and tokens and not tokens % rows:
            mark(result, Gather(index, tokens))


def tokens_in(forward: Pass, tensor: torch.Tensor) -> Gather | None:
    """Which of the batch's tokens a tensor that is about to be dropped holds, if they were picked."""
    gather = gather_of(tensor)
    if gather is None or gather.tokens > _rows(forward):
        return gather
    # Either each row has one token, or these are whole rows, such as sorted ones that were put back in order.
    scope = forward.scopes[-1]
    site = Site(scope.running_module(), scope.call, scope.draws.get(scope.modules[-1], 0))
    return None if forward.observer is not None or site in forward.plan.layouts else gather


def _rows(forward: Pass) -> int:
    return forward.examples if arrangement.tokens is None else len(arrangement.tokens.rows)


def _index_of(function: Callable[..., Any], args: Any) -> torch.Tensor | None:
    if function is torch.Tensor.__getitem__:
        index = args[1]
    elif function in _SELECTIONS and len(args) == 3 and args[1] == 0:
        index = args[2]
    else:
        return None
    is_index = isinstance(index, torch.Tensor) and (index.ndim == 1 or index.dtype == torch.bool)
    return index if is_index else None


def locate_gathered(forward: Pass, gather: Gather, width: int, device: torch.device) -> Located | None:
    """For a tensor of (chosen, width).

    How often a module is called may depend on the other rows, as when an expert without tokens is skipped. So its
    draws are counted for each token, and that count is one more coordinate.
    """
    layout = Layout(2, 0, is_merged=True)
    whole = locate(
        (gather.tokens, width), layout, forward.examples, arrangement.tokens, arrangement.part, False, device
    )
    if whole is None:
        return None
    positions, features = whole.coordinates
    chosen = gather.chosen().to(device)

    scope = forward.scopes[-1]
    name = f"{scope.modules[-1]} {gather.tokens}"
    earlier = scope.token_draws.get(name, chosen.new_zeros(gather.tokens))
    scope.token_draws[name] = earlier.index_add(0, chosen, torch.ones_like(chosen))

    draws = earlier[chosen] + _repeats_before(chosen)
    return Located(whole.examples[chosen], [draws[:, None], positions[chosen], features])


def _repeats_before(values: torch.Tensor) -> torch.Tensor:
    """For each value, how many before it are equal to it."""
    ordered, order = values.sort(stable=True)
    repeats = torch.arange(len(values), device=values.device) - torch.searchsorted(ordered, ordered)
    return torch.empty_like(repeats).scatter_(0, order, repeats)
