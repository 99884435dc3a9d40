"""The `auto` backend: choosing a layout before the model is built, and falling back if a backend refuses it.

`predict_ranking` makes the same choice offline, for a cluster that need not be available.
"""

import gc
import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from accel.backends.accelerator import DdpAccelerator
from accel.backends.auto import AutoAccelerator, announce_choice, offering_backends
from accel.cluster.job import Job
from accel.common.config.blueprint import Blueprint, SectionError
from accel.common.errors import ConfigurationError
from accel.common.logs import silenced
from accel.common.ranks import Ranks
from accel.costs.pricing import Hardware
from accel.data.loader import DataLoader
from accel.planning.search import Candidate, Ranking, Search
from accel.planning.survey import Pins, Sizing, Survey
from accel.run.config import Config, Experiment
from accel.run.planned_run import PlannedRun, Target
from accel.training.run_folder import RunRecord

logger = logging.getLogger(__name__)

T = TypeVar("T")

_PLACE = ("distributed", "ddp_accelerator")
_SECONDS_FOR_ALL_TO_REFUSE = 120


def set_up_as_chosen(
    config: Config,
    experiment: Experiment,
    job: Job,
    record: RunRecord,
    loader: DataLoader,
    set_up: Callable[[Experiment], T],
) -> T:
    """Collective. Call `set_up`, which builds the model and its trainer, with an experiment that names its backend.

    If `auto` chose the backend, `loader` has been resized to the chosen microbatch size.
    """
    accelerator = experiment.build_accelerator(job.world_size, job.local_rank, job.device)
    if not isinstance(accelerator, AutoAccelerator):
        return set_up(experiment)
    return _BackendChooser(config, experiment, job, record, loader, accelerator).set_up(set_up)


def _pins_of(config: Config) -> Pins:
    experiment = config.parse()
    sizing = Sizing(experiment.data_loader.batch_size, experiment.data_loader.max_tokens)
    return Pins(
        sizing=None if sizing == Sizing() else sizing,
        recompute=experiment.trainer.activation_checkpointing,
    )


def search_for(config: Config, planned: PlannedRun, hardware: Hardware, memory_limit: float | None) -> Search:
    is_on_host = not hardware.rates.is_accelerator
    survey = Survey.of(planned.model, planned.options, _pins_of(config), is_on_host)
    return Search(survey, hardware, planned.world_size, memory_limit, offering_backends())


def _pinned(experiment: Experiment, choice: Candidate) -> Experiment:
    """Return the experiment with the candidate's settings, as `choice.overrides()` would set them."""
    backend = Blueprint.parse(DdpAccelerator, choice.section)
    return replace(
        experiment,
        distributed=replace(experiment.cluster, ddp_accelerator=backend),
        data_loader=replace(experiment.data_loader, batch_size=choice.batch_size, max_tokens=choice.max_tokens),
        trainer=replace(experiment.trainer, activation_checkpointing=choice.recompute),
    )


@dataclass
class _BackendChooser:
    config: Config
    experiment: Experiment
    job: Job
    record: RunRecord
    loader: DataLoader
    auto: AutoAccelerator

    def set_up(self, set_up: Callable[[Experiment], T]) -> T:
        ranking = self._saved_ranking() or self._rank()
        refusals: list[tuple[Candidate, str]] = []
        while ranking.fitting:
            choice = ranking.candidates[0]
            try:
                return self._try(ranking, set_up)
            except ConfigurationError as error:
                if not _may_be_refusal(error) or not self._all_refuse(len(refusals)):
                    raise
                reason = str(error)

            # If a backend refuses twice, assume that it rejects the model itself, not just this layout.
            is_second = any(earlier.backend == choice.backend for earlier, _ in refusals)
            refusals.append((choice, reason))
            ranking = ranking.without(choice, reason, whole_backend=is_second)
            self.record.decisions.clear()
            gc.collect()  # the model that was refused
            if self.job.rank == 0 and ranking.fitting:
                logger.warning("Going on to %s, since %s refused: %s", ranking.candidates[0].name, choice.name, reason)
        raise _failure(ranking, refusals)

    def _try(self, ranking: Ranking, set_up: Callable[[Experiment], T]) -> T:
        choice = ranking.candidates[0]
        self.record.decisions["auto"] = {"question": self._cache_key(), "ranking": ranking.model_dump(mode="json")}
        announce_choice(ranking, self.auto)
        _resize(self.loader, choice)
        return set_up(_pinned(self.experiment, choice))

    def _cache_key(self) -> dict[str, Any]:
        """Return the inputs that must match to reuse a saved choice. The run record checks the ranks and the limit."""
        return {
            **asdict(_pins_of(self.config)),
            "compile": self.experiment.trainer.compile,
            "device": self.job.device.type,
            "hosts": len({member.host for member in self.job.members}),
        }

    def _saved_ranking(self) -> Ranking | None:
        kept = self.record.decisions.get("auto")
        if kept and kept.get("question") == self._cache_key():
            ranking = Ranking.model_validate(kept["ranking"])
            if ranking.candidates[0].backend in DdpAccelerator.list_available():
                if self.job.rank == 0:
                    logger.info("Keeping the choice with which this run began on these ranks.")
                return ranking
        self.record.decisions.clear()
        return None

    def _rank(self) -> Ranking:
        experiment = self.experiment.with_defaults(self.record.defaults_on(self.job.device))
        settings = experiment.trainer
        hardware, limit = self.auto.measure(settings.half_dtype if settings.use_amp else None)

        def search() -> dict[str, Any]:
            alone = DdpAccelerator(world_size=1)  # the other ranks are waiting
            with self.config.naming_errors(), silenced():  # the real model will give the same warnings
                planned = PlannedRun.around(
                    experiment, self.job.world_size, Target(self.job.device), self.loader, alone
                )
            return search_for(self.config, planned, hardware, limit).ranking().model_dump(mode="json")

        return Ranking.model_validate(Ranks().on_first(search))

    def _all_refuse(self, number: int) -> bool:
        """Return whether every rank refused. Uses the store, since a rank that didn't is blocked in a collective."""
        if self.job.world_size == 1:
            return True
        store = dist.PrefixStore(f"auto/{self.record.visit}/{number}", dist.distributed_c10d._get_default_store())
        if store.add("refusals", 1) == self.job.world_size:
            store.set("all", "")
        try:
            store.wait(["all"], timedelta(seconds=min(self.job.timeout / 2, _SECONDS_FOR_ALL_TO_REFUSE)))
        except dist.DistError:
            return False
        return True


def _resize(loader: DataLoader, choice: Candidate) -> None:
    """Set the microbatch size. A step's examples don't depend on it, so the data need not be read again."""
    loader.resize(choice.batch_size, choice.max_tokens)
    loader.goes_by_memory = False


def _may_be_refusal(error: ConfigurationError) -> bool:
    """Return whether another backend might succeed. Errors in files or backend-independent sections would recur."""
    if isinstance(error, SectionError):
        return not error.path or error.path[0] in ("model", "distributed") or "optimizer" in error.path
    return type(error) is ConfigurationError


def _failure(ranking: Ranking, refusals: list[tuple[Candidate, str]]) -> ConfigurationError:
    if not refusals:
        return SectionError(_PLACE, ranking.explain_failure())
    by_reason = {reason: choice for choice, reason in reversed(refusals)}
    if len(by_reason) == 1 and not ranking.candidates:
        return ConfigurationError(refusals[0][1])
    reasons = [f"{choice.name}: {reason}" for reason, choice in reversed(by_reason.items())]
    return SectionError(_PLACE, " ".join(["every layout that fits refused the job.", *reasons]))


# Offline prediction of `auto`'s choice.


def predict_ranking(
    config: Config, planned: PlannedRun, bandwidth: float | None = None, latency: float | None = None
) -> Ranking | None:
    """Return the layouts as `auto` would rank them, or `None` if the config names its backend."""
    if not isinstance(planned.accelerator, AutoAccelerator):
        return None
    limit = planned.accelerator.memory_limit or planned.target.free_memory()
    ranking = search_for(config, planned, planned.hardware(bandwidth, latency), limit).ranking()
    if limit is not None:
        return ranking
    note = "The device's memory is unknown, so everything is taken to fit. Give it as memory_limit_gb."
    return ranking.model_copy(update={"notes": [*ranking.notes, note]})
