"""Pricing every way to run a job: each layout that a backend offers, with each size of microbatch and recomputation.

There are at most a few thousand, and a price takes about a millisecond, so all are tried.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from accel.costs.flops import Arithmetic
from accel.costs.layouts import Layout
from accel.costs.microbatches import GATHERING_OVERHEAD, PLAIN_OVERHEAD, device_overhead
from accel.costs.pricing import Hardware, Situation
from accel.costs.workload import Load
from accel.parallel.accelerator import DdpAccelerator
from accel.parallel.auto.ranking import Candidate, Ranking, describe_layout
from accel.parallel.auto.rows import Dealing, Sizing
from accel.parallel.auto.survey import Survey
from accel.parallel.offers import Offer, Prospect, Unfit

_RESERVE = 1.1
"""A layout fits if this many times its predicted memory does: a prediction is not exact."""
_MOST_RANKS = 1 << 14


@dataclass(frozen=True)
class Search:
    survey: Survey
    hardware: Hardware
    world_size: int
    memory_limit: float | None
    _loads: dict[Dealing, Load] = field(default_factory=dict, init=False)

    def ranking(self) -> Ranking:
        offers, notes = self._offers()
        bests = [min(each, key=_order) for offer in offers if (each := list(self._candidates_of(*offer)))]
        bests.sort(key=_order)
        return Ranking(
            candidates=bests,
            world_size=self.world_size,
            memory_limit=self.memory_limit,
            notes=[*self._describe_basis(), *notes],
            ranks_needed=self._ranks_needed() if bests and not bests[0].fits else None,
        )

    def all_candidates(self) -> list[Candidate]:
        """The choice first."""
        offers, _ = self._offers()
        return sorted((candidate for offer in offers for candidate in self._candidates_of(*offer)), key=_order)

    # What there is to choose from.

    def _offers(self) -> tuple[list[tuple[str, Offer]], list[str]]:
        """With the names of their backends; and why there are no others."""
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
        for name, backend in _offering_backends():
            for offer in backend.offer_layouts(prospect):
                if isinstance(offer, Unfit):
                    notes.append(f"Left out of '{name}': {offer.reason}.")
                elif obstacle := self._obstacle(backend, offer.layout):
                    notes.append(f"Left out of '{name}': {obstacle}.")
                else:
                    offers.append((name, offer))
        return offers, list(dict.fromkeys(notes))

    def _obstacle(self, backend: type[DdpAccelerator], layout: Layout) -> str | None:
        survey = self.survey
        if layout.size != self.world_size:
            return f"a layout that it offers has {layout.size} ranks, and the job {self.world_size}"
        runs_whole = backend.runs_whole_microbatches
        if survey.workload.has_step_loss and not runs_whole:
            return "it can't compute a loss over the whole step"
        if layout.stages > 1 and not survey.workload.runs_in_order:
            return "the model's blocks don't run once each and in order, so its stages can't be priced"
        if survey.has_batch_statistics and (not runs_whole or layout.context > 1):
            return "it would change the model's batch statistics"
        if not survey.options.is_for_trainer and (layout.data_ranks < layout.size or layout.shard_optimizer):
            return "a hand-written loop is taken to give each rank its own rows, and to build its own optimizer"
        if survey.is_prepared and not survey.is_on_host and layout.tensor * layout.context > 1:
            return "on a device it must be named before the trainer is built, which then makes dropout portable"
        return None

    def _sizings(self, layout: Layout) -> Iterator[tuple[Sizing, Sizing]]:
        """Each as the loader is told it, and as the microbatches run."""
        survey = self.survey
        pinned = survey.pins.sizing
        sizings = list(survey.rows.sizings(layout.data_ranks, by_rows=layout.stages > 1))
        if pinned and layout.stages > 1:  # a pipeline cuts the loader's microbatches finer
            rows = {min(sizing.batch_size or 1, pinned.batch_size or survey.rows.step_rows) for sizing in sizings}
            yield from ((pinned, replace(pinned, batch_size=count)) for count in sorted(rows))
        elif pinned:
            yield pinned, pinned
        elif survey.has_batch_statistics:  # they are those of one process only if a rank has one microbatch
            whole = Sizing(batch_size=survey.rows.step_rows)
            yield whole, whole
        else:
            yield from zip(sizings, sizings, strict=True)

    # Prices.

    def _candidates_of(self, backend: str, offer: Offer, only_smallest: bool = False) -> Iterator[Candidate]:
        pinned = self.survey.pins.recompute
        limit = self.memory_limit or math.inf
        for told, sizing in self._sizings(offer.layout):
            load = self._load(offer.layout, sizing)
            for recompute in (False, True) if pinned is None else (pinned,):
                price = offer.price(Situation(self.survey.workload, self.hardware, load, recompute, limit / _RESERVE))
                if price is None:
                    continue
                options = offer.options_at(price, recompute, limit)
                yield Candidate(
                    backend=backend,
                    options={key: value for key, value in options.items() if value != math.inf},
                    layout=describe_layout(offer.layout),
                    batch_size=told.batch_size,
                    max_tokens=told.max_tokens,
                    microbatches=price.microbatches,
                    recompute=recompute,
                    seconds=price.seconds,
                    memory=price.memory,
                    fits=price.memory * _RESERVE <= limit,
                )
            if only_smallest:
                return

    def _load(self, layout: Layout, sizing: Sizing) -> Load:
        overhead = GATHERING_OVERHEAD if layout.gathers_units else PLAIN_OVERHEAD
        dealing = Dealing(layout.data_ranks, sizing, overhead + self._device_overhead, lockstep=layout.gathers_units)
        if dealing not in self._loads:
            self._loads[dealing] = self.survey.rows.load(dealing)
        return self._loads[dealing]

    @cached_property
    def _device_overhead(self) -> float:
        survey = self.survey
        if survey.is_on_host:
            return 0.0
        return device_overhead(Arithmetic.of(survey.model), is_half_precision=survey.options.amp_dtype is not None)

    def _describe_basis(self) -> Iterable[str]:
        network = self.hardware.network
        spans_hosts = self.world_size > network.ranks_per_host
        link = (network.between if spans_hosts else network.within)["all_reduce"]
        over = f", and a link of {link}" if self.world_size > 1 else ""
        yield f"Predicted for a device of {self.hardware.rates}{over}."
        if obstacle := self.survey.workload.obstacle:
            yield f"The model can't run without its values ({obstacle}), so its activations are a rough guess."

    # If nothing fits.

    def _ranks_needed(self) -> int | None:
        """Doubles them until something fits, and then goes back in steps of whole hosts as far as that holds."""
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
        candidates = (candidate for offer in offers for candidate in other._candidates_of(*offer, only_smallest=True))
        return min((candidate.memory for candidate in candidates), default=math.inf)


def _offering_backends() -> Iterator[tuple[str, type[DdpAccelerator]]]:
    for name in DdpAccelerator.list_available():
        backend, _ = DdpAccelerator.resolve_class_name(name)
        if issubclass(backend, DdpAccelerator) and "offer_layouts" in vars(backend):
            yield name, backend


def _order(candidate: Candidate) -> tuple[bool, float, float]:
    return not candidate.fits, candidate.seconds if candidate.fits else candidate.memory, candidate.memory
