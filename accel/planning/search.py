"""Estimating the cost of each offered layout, at each microbatch size, with and without activation checkpointing.

There are at most a few thousand combinations, and an estimate takes about a millisecond, so all are tried.
"""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from pydantic import BaseModel, ConfigDict

from accel.common.arithmetic import ceil_div
from accel.common.data_warnings import counted
from accel.common.flops import FlopsPerToken
from accel.costs.layouts import CostEstimate, Layout
from accel.costs.memory import describe_bytes
from accel.costs.pricing import CostContext, Hardware
from accel.costs.workload import Load
from accel.data.batching.costs import GATHERING_OVERHEAD, PLAIN_OVERHEAD, device_overhead
from accel.data.microbatches import count_rows
from accel.planning.offers import Offer, Prospect, Unfit
from accel.planning.survey import Batching, Sizing, Survey, has_batch_statistics

_RESERVE = 1.1
"""A layout fits if this many times its predicted memory does: a prediction is not exact."""
_MOST_RANKS = 1 << 14
_MOST_LINES = 8


# The result of `auto`'s search, as a record that ranks can exchange and a run can store, and as text.


class Candidate(BaseModel):
    """A backend with all its settings decided, and its predicted step time (seconds) and memory a rank (bytes)."""

    model_config = ConfigDict(frozen=True)

    backend: str
    options: dict[str, Any]
    layout: str
    """In words."""
    batch_size: int | None
    max_tokens: int | None
    microbatches: int
    recompute: bool
    seconds: float
    memory: float
    fits: bool

    @property
    def name(self) -> str:
        return f"'{self.backend}' ({self.layout})"

    @property
    def section(self) -> dict[str, Any]:
        return {"type": self.backend, **self.options}

    def overrides(self) -> dict[str, Any]:
        """Return the config overrides that pin this candidate."""
        limits = {"data_loader.batch_size": self.batch_size, "data_loader.max_tokens": self.max_tokens}
        return {
            "distributed.ddp_accelerator": self.section,
            **{key: value for key, value in limits.items() if value},
            "trainer.activation_checkpointing": self.recompute,
        }

    def describe_microbatches(self) -> str:
        limits = [(self.batch_size, "row"), (self.max_tokens, "token")]
        return f"{self.microbatches} x " + ", ".join(counted(limit, unit) for limit, unit in limits if limit)


class Ranking(BaseModel):
    model_config = ConfigDict(frozen=True)

    candidates: list[Candidate]
    """The best of each layout: those that fit by their time, and then the others by their memory."""
    world_size: int
    memory_limit: float | None
    """In bytes; `None` if it is not known."""
    notes: list[str] = []
    """The assumptions behind the predictions, and why any backend is missing."""
    ranks_needed: int | None = None
    """If nothing fits, a number of ranks on which something would."""

    @property
    def fitting(self) -> list[Candidate]:
        return [candidate for candidate in self.candidates if candidate.fits]

    def without(self, refused: Candidate, reason: str, whole_backend: bool) -> "Ranking":
        def stays(candidate: Candidate) -> bool:
            return candidate.backend != refused.backend if whole_backend else candidate != refused

        notes = [*self.notes, f"{refused.name} refused the job: {reason}"]
        return self.model_copy(update={"candidates": list(filter(stays, self.candidates)), "notes": notes})

    def lines(self) -> list[str]:
        """Format the table with the choice marked, the notes, and the overrides that pin the choice."""
        rows = [("", "backend", "layout", "microbatches", "recompute", "step", "memory", "")]
        for candidate in self._shown():
            row = (
                "*" if candidate is self.candidates[0] and candidate.fits else "",
                candidate.backend,
                candidate.layout,
                candidate.describe_microbatches(),
                "yes" if candidate.recompute else "no",
                _describe_seconds(candidate.seconds),
                describe_bytes(candidate.memory),
                "" if candidate.fits else "(too much)",
            )
            rows.append(row)

        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        alignments = "<<<<<>><"
        table = [
            "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, alignments, widths, strict=True))
            for row in rows
        ]
        lines = [*map(str.rstrip, table), *self.notes]
        if self.fitting:
            lines.append(f"To pin this choice: --overrides '{json.dumps(self.candidates[0].overrides())}'")
        return lines

    def explain_failure(self) -> str:
        """Say why nothing can be chosen, and what to change."""
        if not self.candidates or self.memory_limit is None:
            return " ".join(["no backend offers a layout for this job.", *self.notes])
        least = self.candidates[0]
        more = "No number of ranks would change that."
        if self.ranks_needed:
            more = f"It would fit on {self.ranks_needed} ranks with that much each."
        return (
            f"no layout fits in {describe_bytes(self.memory_limit)} on each of {counted(self.world_size, 'rank')}: "
            f"the smallest, {least.name}, is predicted to take {describe_bytes(least.memory)}, and a tenth more is "
            f"kept in reserve. {more} Or raise memory_limit_gb, shorten the rows, train less of the model, or leave "
            "batch_size, max_tokens and activation_checkpointing unset."
        )

    def _shown(self) -> list[Candidate]:
        """Return the best few candidates, and the best of each backend."""
        firsts = {candidate.backend: candidate for candidate in reversed(self.candidates)}
        return [
            candidate
            for place, candidate in enumerate(self.candidates)
            if place < _MOST_LINES - len(firsts) + 1 or firsts[candidate.backend] is candidate
        ]


def _describe_layout(layout: Layout) -> str:
    axes = {axis: getattr(layout, axis) for axis in ("replicas", "shards", "stages", "context", "tensor")}
    parts = [" x ".join(f"{length} {axis}" for axis, length in axes.items() if length > 1) or "1 rank"]
    if layout.experts > 1:
        parts.append(f"experts over {layout.experts}")
    if layout.stages > 1:
        parts.append(layout.schedule)
    if layout.shard_optimizer:
        parts.append("sharded optimizer")
    if layout.keeps_gathered:
        parts.append("kept gathered")
    return ", ".join(parts)


def _describe_seconds(seconds: float) -> str:
    return f"{seconds:,.1f} s" if seconds >= 10 else f"{seconds * 1e3:,.{int(seconds < 0.01)}f} ms"


# The search.


@dataclass(frozen=True)
class Estimate:
    """An offer at one microbatch size, with or without activation checkpointing."""

    offer: Offer
    sizing: Sizing
    """The limits for the loader. A pipeline may cut its microbatches finer."""
    situation: CostContext
    cost: CostEstimate

    @property
    def fits(self) -> bool:
        return self.cost.memory <= self.situation.memory_limit

    @property
    def order(self) -> tuple[bool, float, float]:
        """Those that fit come first, by their time, and then the others by their memory."""
        return not self.fits, self.cost.seconds if self.fits else self.cost.memory, self.cost.memory


@dataclass(frozen=True)
class Search:
    survey: Survey
    hardware: Hardware
    world_size: int
    memory_limit: float | None
    backends: Mapping[str, Any] = field(default_factory=dict)
    """The `DdpAccelerator` classes whose offers `ranking` compares, by name."""
    reserve: float = _RESERVE
    _loads: dict[Batching, Load] = field(default_factory=dict, init=False)

    def ranking(self) -> Ranking:
        offers, notes = self._offers()
        bests = self._candidates(offers, most_of_each=1)
        return Ranking(
            candidates=bests,
            world_size=self.world_size,
            memory_limit=self.memory_limit,
            notes=[*self._describe_basis(), *notes],
            ranks_needed=self._ranks_needed() if bests and not bests[0].fits else None,
        )

    def all_candidates(self) -> list[Candidate]:
        """Return every candidate, the best first."""
        offers, _ = self._offers()
        return self._candidates(offers)

    # The search space.

    def _offers(self) -> tuple[list[tuple[str, Offer]], list[str]]:
        """Return the usable offers, each with its backend's name, and notes on why the others were left out."""
        survey = self.survey
        prospect = Prospect(
            model=survey.model,
            world_size=self.world_size,
            ranks_per_host=min(self.hardware.network.ranks_per_host, self.world_size),
            is_on_host=survey.is_on_host,
            options=survey.options,
        )
        offers = []
        notes = []
        for name, backend in self.backends.items():
            for offer in backend.offer_layouts(prospect):
                if isinstance(offer, Unfit):
                    notes.append(f"Left out of '{name}': {offer.reason}.")
                elif reason := self._unsupported_reason(backend, offer.layout):
                    notes.append(f"Left out of '{name}': {reason}.")
                else:
                    offers.append((name, offer))
        return offers, list(dict.fromkeys(notes))

    def _unsupported_reason(self, backend: Any, layout: Layout) -> str | None:
        survey = self.survey
        if layout.size != self.world_size:
            return f"a layout that it offers has {layout.size} ranks, and the job {self.world_size}"
        runs_whole = backend.runs_whole_microbatches and not layout.is_pipeline
        if survey.workload.has_step_loss and not (runs_whole or layout.is_pipeline):
            return "it can't compute a loss over the whole step"
        if (not runs_whole or layout.context > 1) and has_batch_statistics(survey.model):
            return "it would change the model's batch statistics"
        if not survey.options.is_for_trainer and (layout.data_ranks < layout.size or layout.shard_optimizer):
            return "a hand-written loop is taken to give each rank its own rows, and to build its own optimizer"
        return None

    def _sizings(self, layout: Layout) -> Iterator[tuple[Sizing, Sizing]]:
        """Yield pairs of microbatch limits: those given to the loader, and those that the microbatches run at."""
        survey = self.survey
        pinned = survey.pins.sizing
        sizings = list(survey.rows.sizings(layout.data_ranks, by_rows=layout.is_pipeline))
        if pinned and layout.is_pipeline and count_rows(survey.options.example_batch or {}):
            # A pipeline cuts the loader's microbatches finer, into equal parts.
            share = survey.rows.share(layout.data_ranks)
            counts = (
                [layout.microbatches] if layout.microbatches else [ceil_div(share, s.batch_size or 1) for s in sizings]
            )
            fewest = ceil_div(share, pinned.batch_size or share)
            rows = {ceil_div(share, max(count, fewest)) for count in counts}
            yield from ((pinned, replace(pinned, batch_size=count)) for count in sorted(rows))
        elif pinned:
            yield pinned, pinned
        elif has_batch_statistics(survey.model):  # they are those of one process only if a rank has one microbatch
            whole = Sizing(batch_size=survey.rows.step_rows)
            yield whole, whole
        else:
            yield from zip(sizings, sizings, strict=True)

    # Cost estimates.

    def estimates(self, offer: Offer, only_smallest: bool = False) -> Iterator[Estimate]:
        pinned = self.survey.pins.recompute
        limit = (self.memory_limit or math.inf) / self.reserve
        for told, sizing in self._sizings(offer.layout):
            load = replace(self.load(offer.layout, sizing), wave_tokens=self.survey.rows.wave_tokens(told))
            for recompute in (False, True) if pinned is None else (pinned,):
                situation = CostContext(self.survey.workload, self.hardware, load, recompute, limit)
                if (cost := offer.price(situation)) is not None:
                    yield Estimate(offer, told, situation, cost)
            if only_smallest:
                return

    def _candidates(self, offers: list[tuple[str, Offer]], most_of_each: int | None = None) -> list[Candidate]:
        """Return the best candidates of each offer, all in the order of `Estimate.order`."""
        named = [
            (backend, estimate)
            for backend, offer in offers
            for estimate in sorted(self.estimates(offer), key=lambda each: each.order)[:most_of_each]
        ]
        return [self._candidate(*pair) for pair in sorted(named, key=lambda pair: pair[1].order)]

    def _candidate(self, backend: str, estimate: Estimate) -> Candidate:
        recompute = estimate.situation.recompute
        options = estimate.offer.options_at(estimate.cost, recompute, self.memory_limit or math.inf)
        return Candidate(
            backend=backend,
            options={key: value for key, value in options.items() if value != math.inf},
            layout=_describe_layout(estimate.offer.layout),
            batch_size=estimate.sizing.batch_size,
            max_tokens=estimate.sizing.max_tokens,
            microbatches=estimate.cost.microbatches,
            recompute=recompute,
            seconds=estimate.cost.seconds,
            memory=estimate.cost.memory,
            fits=estimate.fits,
        )

    def load(self, layout: Layout, sizing: Sizing) -> Load:
        overhead = GATHERING_OVERHEAD if layout.gathers_units else PLAIN_OVERHEAD
        batching = Batching(layout.data_ranks, sizing, overhead + self._device_overhead, lockstep=layout.gathers_units)
        if batching not in self._loads:
            self._loads[batching] = self.survey.rows.load(batching)
        return self._loads[batching]

    @cached_property
    def _device_overhead(self) -> float:
        survey = self.survey
        if survey.is_on_host:
            return 0.0
        return device_overhead(FlopsPerToken.of(survey.model), is_half_precision=survey.options.amp_dtype is not None)

    def _describe_basis(self) -> Iterable[str]:
        network = self.hardware.network
        spans_hosts = self.world_size > network.ranks_per_host
        link = (network.between if spans_hosts else network.within)["all_reduce"]
        over = f", and a link of {link}" if self.world_size > 1 else ""
        yield f"Predicted for a device of {self.hardware.rates}{over}."
        if reason := self.survey.workload.first.obstacle:
            yield f"The model can't run without its values ({reason}), so its activations are a rough guess."

    # If nothing fits.

    def _ranks_needed(self) -> int | None:
        """Find a world size that fits: double it until one does, then bisect, by whole hosts if the job spans hosts."""
        too_few = self.world_size
        least = self._least_memory(too_few)
        while True:
            enough = 2 * too_few
            memory = self._least_memory(enough)
            if memory * _RESERVE <= (self.memory_limit or math.inf):
                break
            # From one rank to two, the first gathered weights may cost more than sharding saves.
            if enough >= _MOST_RANKS or (memory > 0.99 * least and too_few > 2):
                return None
            too_few = enough
            least = memory

        per_host = self.hardware.network.ranks_per_host
        stride = per_host if self.world_size > per_host and self.world_size % per_host == 0 else 1
        while enough - too_few > stride:
            middle = too_few + (enough - too_few) // stride // 2 * stride
            if self._least_memory(middle) * _RESERVE <= (self.memory_limit or math.inf):
                enough = middle
            else:
                too_few = middle
        return enough

    def _least_memory(self, world_size: int) -> float:
        other = replace(self, world_size=world_size)
        offers, _ = other._offers()
        estimates = (each for _, offer in offers for each in other.estimates(offer, only_smallest=True))
        return min((estimate.cost.memory for estimate in estimates), default=math.inf)
