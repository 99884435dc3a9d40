"""Finding out, before training, where each tensor that a model drops has its rows, and what else in it is random.

One shape can't tell: with as many rows as tokens, (rows, length) looks like (length, rows). So the model is run on two
batches with different numbers of rows, and the axis that grows is that of the rows. Where that axis has several entries
for each row, the values show their order, since both batches start with the same row. Nothing is dropped in these
passes, so a module during which a generator moves has randomness of another kind.

The passes use made-up weights, which take next to no memory. A sharding backend has no real ones yet, and every
backend must come to the same result.
"""

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from accel.common.randomness import plain_generators_mark, preserved_randomness, seeded, torch_generator_mark
from accel.parallel.dropout.interception import intercepted
from accel.parallel.dropout.layouts import Layout
from accel.parallel.dropout.passes import Pass, Plan, Scope, Site
from accel.parallel.dropout.places import arrangement
from accel.parallel.habits.watch import attributes_kept
from accel.parallel.microbatches import as_packed, tensors_in, to_device

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Sighting:
    shape: list[int]
    rows: int
    profiles: list[torch.Tensor]
    """For each of the first two axes, a number for each index along it."""


def survey(
    model: nn.Module, names: Mapping[nn.Module, str], plan: Plan, example: dict[str, Any], device: torch.device
) -> bool:
    """Fill in the plan, and warn of what can't be tied to an example. Returns whether the model may have dropout."""

    def run(rows: int) -> _Trial:
        trial = _Trial(plan, device)
        trial.run(model, names, example, rows)
        return trial

    fewer = run(1)
    if fewer.is_complete and not fewer.has_dropout:
        plan.warn(fewer.random_modules)
        return False

    more = run(2)
    if not fewer.is_complete or fewer.dimensions() != more.dimensions():  # a single row may be refused, or squeezed
        fewer = more
        more = run(3)

    for site, sighting in more.sightings.items():
        if site in fewer.sightings:
            plan.layouts[site] = _layout(fewer.sightings[site], sighting)
    rowless = [site.module for site, layout in plan.layouts.items() if layout.axis is None]
    plan.warn([*more.random_modules, *rowless])
    return more.has_dropout or not more.is_complete


def _layout(fewer: _Sighting, more: _Sighting) -> Layout:
    dimensions = len(more.shape)
    if len(fewer.shape) != dimensions:
        return Layout(dimensions, None)
    grown = [axis for axis in range(dimensions) if fewer.shape[axis] != more.shape[axis]]
    if len(grown) != 1:
        return Layout(dimensions, None)
    (axis,) = grown
    if fewer.shape[axis] * more.rows != more.shape[axis] * fewer.rows:
        return Layout(dimensions, None)
    is_merged = more.shape[axis] != more.rows
    return Layout(dimensions, axis, is_merged, is_merged and _is_interleaved(fewer, more, axis))


def _is_interleaved(fewer: _Sighting, more: _Sighting, axis: int) -> bool:
    """Whether the first row is clearly more alike in both if the axis is (entries, rows) than if (rows, entries)."""
    if axis >= len(more.profiles) or more.shape[axis] % more.rows or fewer.shape[axis] % fewer.rows:
        return False
    apart = fewer.profiles[axis].view(fewer.rows, -1)[0] - more.profiles[axis].view(more.rows, -1)[0]
    interleaved = fewer.profiles[axis][:: fewer.rows] - more.profiles[axis][:: more.rows]
    return bool(interleaved.abs().sum() < apart.abs().sum() / 2)


class _Trial:
    """One forward pass that changes nothing."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self.sightings: dict[Site, _Sighting] = {}
        self.random_modules: list[str] = []
        self.has_dropout = False
        self.is_complete = False

        self._plan = plan
        self._device = device
        self._rows = 0
        self._running: list[tuple[nn.Module, str]] = []
        self._mark: object = None

    def run(self, model: nn.Module, names: Mapping[nn.Module, str], example: dict[str, Any], rows: int) -> None:
        self._rows = rows
        with ExitStack() as contexts:
            for module, name in names.items():
                contexts.enter_context(module.register_forward_pre_hook(partial(self._enter, name), prepend=True))
                contexts.enter_context(module.register_forward_hook(self._leave, always_call=True))
            contexts.enter_context(preserved_randomness(self._device))
            contexts.enter_context(seeded(0))
            contexts.enter_context(attributes_kept(model))
            contexts.enter_context(_made_up_weights(model, self._device))
            contexts.enter_context(warnings.catch_warnings(action="ignore"))

            start = torch_generator_mark(self._device)
            self._mark = self._generators()
            forward = Pass(self._plan, rows, [Scope("", 0, is_traced=False)], observer=self)
            try:
                # The rows stay apart, to be found. The head still runs in chunks, as a long row's logits may not fit.
                batch = to_device(as_packed(model, _variations(example, rows), join=False), self._device)
                with torch.no_grad(), torch.compiler.set_stance("force_eager"), intercepted(forward):
                    model(**batch)
                self.is_complete = True
            except Exception as error:  # a real fault comes again in the first step
                logger.debug("The pass that looks for the model's dropout ended early: %r", error)
            self._plan.uses_generator |= torch_generator_mark(self._device) != start

    def dimensions(self) -> dict[Site, int]:
        return {site: len(sighting.shape) for site, sighting in self.sightings.items()}

    def see(self, site: Site, tensor: torch.Tensor, shape: list[int]) -> None:
        self.has_dropout = True
        tokens = arrangement.tokens
        is_per_token = tokens is not None and (tokens.positions is not None or tokens.rows.shape[1] > 1)
        if site.draw < 0 or is_per_token:  # its tokens are known without a layout
            return
        rows = self._rows if tokens is None else len(tokens.rows)
        profiles = [_profile(tensor, axis) for axis in range(min(tensor.ndim, 2))] if tensor.numel() else []
        self.sightings[site] = _Sighting(shape, rows, profiles)

    def _enter(self, name: str, module: nn.Module, *_: Any) -> None:
        self._note_draws()
        self._running.append((module, name))

    def _leave(self, *_: Any) -> None:
        self._note_draws()
        del self._running[-1:]

    def _generators(self) -> object:
        return torch_generator_mark(self._device), plain_generators_mark()

    def _note_draws(self) -> None:
        mark = self._generators()
        if mark != self._mark and self._running:
            module, name = self._running[-1]
            if not _skips_no_layer(module):
                self.random_modules.append(name)
        self._mark = mark


def _skips_no_layer(module: nn.Module) -> bool:
    """transformers draws for layerdrop even at a rate of 0."""
    return getattr(module, "layerdrop", getattr(getattr(module, "config", None), "layerdrop", None)) == 0


def _profile(tensor: torch.Tensor, axis: int) -> torch.Tensor:
    squares = tensor.abs().float().square()  # the weights of attention all have the same sum
    return squares.movedim(axis, 0).reshape(tensor.shape[axis], -1).sum(1).nan_to_num(0, 0, 0)


def _variations(batch: dict[str, Any], count: int) -> dict[str, Any]:
    """So many rows from the batch's first, each turned round by one more token. A batch may have only one row."""
    lists = [value for value in batch.values() if isinstance(value, list)]
    columns: list[Any] = [*(tensor for tensor in tensors_in(batch) if tensor.ndim), *lists]
    rows = len(columns[0]) if columns else 0

    def varied(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.ndim or len(tensor) != rows:
            return tensor
        return torch.cat([tensor[:1].roll(turns, 1) if tensor.ndim > 1 else tensor[:1] for turns in range(count)])

    def field(value: Any) -> Any:
        if isinstance(value, list) and len(value) == rows:
            return value[:1] * count
        return tree_map_only(torch.Tensor, varied, value)

    return {name: field(value) for name, value in batch.items()}


@contextmanager
def _made_up_weights(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Buffers keep their values, and are lent to the device."""
    tables: list[dict[str, Any]] = [table for m in model.modules() for table in (m._parameters, m._buffers)]
    places = [(table, key, tensor) for table in tables for key, tensor in table.items() if tensor is not None]
    stand_ins: dict[int, torch.Tensor] = {}  # tied tensors share one
    try:
        for table, key, tensor in places:
            if id(tensor) not in stand_ins:
                is_weight = isinstance(tensor, nn.Parameter)
                stand_ins[id(tensor)] = _made_up(tensor, device) if is_weight else tensor.to(device)
            table[key] = stand_ins[id(tensor)]
        yield
    finally:
        for table, key, tensor in places:
            table[key] = tensor


def _made_up(parameter: torch.Tensor, device: torch.device) -> nn.Parameter:
    """Each row is the one before, moved along by one."""
    shape = parameter.shape
    values = torch.randn(sum(shape) + 1) * max(shape[1:].numel(), 1) ** -0.5
    overlapping = values.to(device, parameter.dtype).as_strided(shape, [1] * len(shape))
    return nn.Parameter(overlapping, parameter.requires_grad)
