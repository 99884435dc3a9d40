"""A run whose backend is `auto`: choosing before the model is built, and going on to the runner-up after a refusal."""

import gc
import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from accel.cluster.job import Job
from accel.common.blueprint import Blueprint, SectionError
from accel.common.errors import ConfigurationError
from accel.common.logs import silenced
from accel.common.ranks import Ranks
from accel.costs.pricing import Hardware
from accel.data.loader import DataLoader
from accel.experiment.config import Config, Experiment
from accel.experiment.rehearsal import Rehearsal
from accel.experiment.target import Target
from accel.parallel.accelerator import DdpAccelerator
from accel.parallel.auto.accelerator import AutoAccelerator, keep_heap_small, log_ranking
from accel.parallel.auto.ranking import Candidate, Ranking
from accel.parallel.auto.rows import Sizing
from accel.parallel.auto.search import Search
from accel.parallel.auto.survey import Pins, Survey
from accel.training.run_folder import RunRecord

logger = logging.getLogger("accel.auto")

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

    If `auto` has chosen that, `loader` has been given the chosen size of microbatch.
    """
    accelerator = experiment.build_accelerator(job.world_size, job.local_rank, job.device)
    if not isinstance(accelerator, AutoAccelerator):
        return set_up(experiment)
    return _Choosing(config, experiment, job, record, loader, accelerator).set_up(set_up)


def pins_of(config: Config) -> Pins:
    experiment = config.parse()
    sizing = Sizing(experiment.data_loader.batch_size, experiment.data_loader.max_tokens)
    is_decided = "activation_checkpointing" in config.data["trainer"]  # false is a decision too
    return Pins(
        sizing=None if sizing == Sizing() else sizing,
        recompute=experiment.trainer.activation_checkpointing if is_decided else None,
    )


def search_for(config: Config, rehearsal: Rehearsal, hardware: Hardware, memory_limit: float | None) -> Search:
    is_on_host = not hardware.rates.is_accelerator
    survey = Survey.of(
        rehearsal.model,
        rehearsal.loader,
        rehearsal.options,
        pins_of(config),
        is_on_host,
        fuses_dropout=not is_on_host and not rehearsal.experiment.trainer.portable_dropout,
    )
    return Search(survey, hardware, rehearsal.world_size, memory_limit)


def pinned(experiment: Experiment, choice: Candidate) -> Experiment:
    """As `choice.overrides()` would make it."""
    backend = Blueprint.parse(DdpAccelerator, choice.section)
    return replace(
        experiment,
        distributed=replace(experiment.cluster, ddp_accelerator=backend),
        data_loader=replace(experiment.data_loader, batch_size=choice.batch_size, max_tokens=choice.max_tokens),
        trainer=replace(experiment.trainer, activation_checkpointing=choice.recompute),
    )


@dataclass
class _Choosing:
    config: Config
    experiment: Experiment
    job: Job
    record: RunRecord
    loader: DataLoader
    auto: AutoAccelerator

    def set_up(self, set_up: Callable[[Experiment], T]) -> T:
        ranking = self._kept_ranking() or self._rank()
        refusals: list[tuple[Candidate, str]] = []
        while ranking.fitting:
            choice = ranking.candidates[0]
            try:
                return self._try(ranking, set_up)
            except ConfigurationError as error:
                if not _may_be_refusal(error) or not self._all_refuse(len(refusals)):
                    raise
                reason = str(error)

            # A second refusal is taken to be of the model, and not of the layout.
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
        self.record.decisions["auto"] = {"question": self._question(), "ranking": ranking.model_dump(mode="json")}
        if self.job.rank == 0:
            log_ranking(ranking)
        keep_heap_small(choice, ranking, self.job.device)
        _resize(self.loader, choice)
        return set_up(pinned(self.experiment, choice))

    def _question(self) -> dict[str, Any]:
        """What a kept choice must answer, beside the number of ranks and the limit, which the record watches."""
        return {
            **asdict(pins_of(self.config)),
            "compile": self.experiment.trainer.compile,
            "device": self.job.device.type,
            "hosts": len({member.host for member in self.job.members}),
        }

    def _kept_ranking(self) -> Ranking | None:
        kept = self.record.decisions.get("auto")
        if kept and kept.get("question") == self._question():
            ranking = Ranking.model_validate(kept["ranking"])
            if ranking.candidates[0].backend in DdpAccelerator.list_available():
                if self.job.rank == 0:
                    logger.info("Keeping the choice with which this run began on these ranks.")
                return ranking
        self.record.decisions.clear()
        return None

    def _rank(self) -> Ranking:
        experiment = self.experiment
        settings = experiment.trainer
        hardware, limit = self.auto.measure(settings.half_dtype if settings.use_amp else None)

        def search() -> dict[str, Any]:
            alone = DdpAccelerator(world_size=1)  # the other ranks are waiting
            with self.config.naming_errors(), silenced():  # the real model will give the same warnings
                rehearsal = Rehearsal.around(
                    experiment,
                    self.job.world_size,
                    Target(self.job.device),
                    self.loader,
                    alone,
                    packs_by_default=not self.record.keeps_first_defaults,
                )
            return search_for(self.config, rehearsal, hardware, limit).ranking().model_dump(mode="json")

        return Ranking.model_validate(Ranks().on_first(search))

    def _all_refuse(self, number: int) -> bool:
        """Asked through the store: a rank that has not refused is waiting in some collective."""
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
    """Which examples make up a step doesn't depend on this, so the data need not be read again."""
    loader.settings = replace(loader.settings, batch_size=choice.batch_size, max_tokens=choice.max_tokens).resolved(1)
    loader.max_tokens = choice.max_tokens
    loader.goes_by_memory = False


def _may_be_refusal(error: ConfigurationError) -> bool:
    """A fault in a file, or in a section that no backend looks at, would be the same for all."""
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
