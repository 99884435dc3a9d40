"""`accel train --dry-run`: the plan of a run, with what `auto` would choose, or else its memory on each backend."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from accel.backends.accelerator import DdpAccelerator
from accel.backends.auto import AutoAccelerator
from accel.backends.layouts import LayoutAccelerator
from accel.common import nf4
from accel.common.config.blueprint import Blueprint, options_of
from accel.common.data_warnings import counted
from accel.common.errors import AccelError
from accel.common.logs import silenced
from accel.costs.memory import describe_bytes
from accel.costs.pricing import CostContext, Hardware
from accel.data.sources.corpus import sets_of
from accel.planning.search import Ranking, Search
from accel.planning.survey import Pins, Sizing, Survey
from accel.run.auto_backend import predict_ranking
from accel.run.config import Config
from accel.run.planned_run import PlannedRun
from accel.training.token_limit import Need, find_limit, training_need

_MAX_RANKS = 4096
_SHARDING_BACKEND = "torch_fsdp"


# Memory estimate for an explicit backend: whether it fits, and if not, what would.


class MemoryPlan:
    """Per-rank memory estimates. Construction sets the loader's `max_tokens` as the run would, if memory is known."""

    def __init__(self, plan: PlannedRun, bandwidth: float | None = None, latency: float | None = None) -> None:
        self._plan = plan
        self._link = bandwidth, latency
        target = plan.target
        self.survey = Survey.of(plan.model, plan.options, Pins(), target.is_host)
        self.chosen = plan.accelerator
        self.budget = target.free_memory()
        """Usable memory per rank, in bytes."""
        self.recompute = plan.options.activation_checkpointing

        if plan.loader.goes_by_memory and self.budget is not None:
            is_open = plan.experiment.trainer.activation_checkpointing is None and not target.is_host
            wanted = None if is_open else self.recompute
            limit = find_limit(self.survey.workload, plan.loader, self._need(self.chosen), self.budget, wanted)
            plan.loader.max_tokens, self.recompute, _ = limit

    def backends(self) -> Iterator[tuple[str, DdpAccelerator]]:
        """Yield the configured backend with its options, and every other backend with its defaults."""
        for name in DdpAccelerator.list_available():
            is_chosen = name == self._plan.experiment.accelerator.name
            backend = self.chosen if is_chosen else self._backend(name, self._plan.world_size)
            if backend is not None and not isinstance(backend, AutoAccelerator):
                yield name, backend

    def situation(self, backend: DdpAccelerator) -> CostContext:
        """Return the run's microbatches on a backend. Under a limit that memory sets, they are as large as they get."""
        plan = self._plan
        layout = backend.describe_layout(plan.model)
        sizing = Sizing(plan.loader.settings.batch_size, plan.loader.max_tokens)
        wave_tokens = self.survey.rows.wave_tokens(sizing)
        if plan.loader.goes_by_memory:
            enough = self.survey.rows.enough_tokens(layout.data_ranks)
            sizing = Sizing(max_tokens=min(sizing.max_tokens or enough, enough))
        search = Search(self.survey, self._hardware, plan.world_size, self.budget)
        load = replace(search.load(layout, sizing), wave_tokens=wave_tokens)
        return CostContext(self.survey.workload, self._hardware, load, self.recompute, 0)

    def needed(self, backend: DdpAccelerator) -> float:
        """Return a rank's peak bytes. A pipeline's are those of the deployment that the run would plan."""
        plan = self._plan
        if isinstance(backend, LayoutAccelerator) and backend.layout.is_pipeline:
            backend.options = replace(
                plan.options, max_tokens=plan.loader.max_tokens, activation_checkpointing=self.recompute
            )
            with suppress(*() if backend is self.chosen else [AccelError]):
                return backend.search(plan.model, self._hardware, self.budget)[0].cost.memory
        return backend.memory_estimator(plan.model, plan.options)(self.situation(backend))

    def verdict(self, needed: float) -> list[str]:
        if self.budget is None:
            least = _gigabytes(self._for_one_row(self.chosen, recompute=True))
            return [
                f"unknown without the device. A rank needs {_gigabytes(needed)} for these microbatches, and "
                f"{least} for one row at a time with activation checkpointing."
            ]
        amounts = f"a rank needs {_gigabytes(needed)}, and can use {_gigabytes(self.budget)}"
        if needed <= self.budget:
            return [f"fits: {amounts}."]
        remedies = list(self._remedies())
        ending = "Each of these would fit, with batch_size and max_tokens unset:" if remedies else "Shorten the rows."
        return [f"does not fit: {amounts}. {ending}", *remedies]

    @cached_property
    def _hardware(self) -> Hardware:
        """Only a pipeline's memory depends on the rates, which choose its cuts."""
        return self._plan.hardware(*self._link, measure=self.chosen.describe_layout(self._plan.model).is_pipeline)

    def _remedies(self) -> Iterator[str]:
        """Yield the smallest config change of each kind with which the longest example fits."""
        plan = self._plan
        if fit := self._least_that_fits(self.chosen):
            yield f"this backend{fit}"
            return
        for name, backend in self.backends():
            if fit := self._least_that_fits(backend):
                yield f"the backend '{name}'{fit}"
        for ranks in (2**power for power in range(plan.world_size.bit_length(), _MAX_RANKS.bit_length())):
            if fit := self._least_that_fits(self._backend(_SHARDING_BACKEND, ranks)):
                yield f"the backend '{_SHARDING_BACKEND}' on {ranks} ranks{fit}"
                break
        offloading = self._backend({"type": _SHARDING_BACKEND, "cpu_offload": True}, plan.world_size)
        if not plan.target.is_host and (fit := self._least_that_fits(offloading)):
            yield f"the backend '{_SHARDING_BACKEND}' with cpu_offload{fit}"
        if (adapted := self._with_lora()) and (fit := adapted._least_that_fits(self.chosen)):
            yield f"model.lora: {{ r: 16 }}{fit}"

    def _least_that_fits(self, backend: DdpAccelerator | None) -> str | None:
        """Return the end of a remedy's line, or `None` if the longest example can't fit on this backend."""
        assert self.budget is not None
        if backend is None:
            return None
        for recompute in (False, True):
            needed = self._for_one_row(backend, recompute)
            if needed <= self.budget:
                return f"{', with trainer.activation_checkpointing' * recompute}: {_gigabytes(needed)} or more"
        return None

    def _with_lora(self) -> "MemoryPlan | None":
        plan = self._plan
        model = plan.experiment.model
        if "lora" not in options_of(model.constructor) or model.arguments.get("lora"):
            return None
        adapted = Blueprint(model.name, model.constructor, model.arguments | {"lora": {"r": 16}})
        loader = plan.loader.resized(1, None)
        try:
            with silenced():
                experiment = replace(plan.experiment, model=adapted)
                return MemoryPlan(PlannedRun.around(experiment, plan.world_size, plan.target, loader, self.chosen))
        except AccelError:  # such as without peft
            return None

    def _backend(self, section: Any, ranks: int) -> DdpAccelerator | None:
        try:
            return DdpAccelerator.from_config(section, world_size=ranks, cuda_device=self._plan.target.device)
        except (AccelError, ImportError):  # a plugin that needs options, or a launcher
            return None

    def _need(self, backend: DdpAccelerator) -> Need:
        return training_need(self._plan.model, backend, self._plan.options, self._plan.target.is_host)

    def _for_one_row(self, backend: DdpAccelerator, recompute: bool) -> float:
        return self._need(backend)(self.survey.workload, self._plan.loader.longest_length(), recompute)


def _gigabytes(nbytes: float) -> str:
    return f"{nbytes / 2**30:,.1f} GB"


# The printed report.


def describe_plan(
    config: Config, world_size: int, nodes: int, bandwidth: float | None = None, latency: float | None = None
) -> str:
    """Return the text that `accel train --dry-run` prints."""
    plan = PlannedRun.build(config, world_size, allocate=False, nodes=nodes)
    trainer = plan.experiment.trainer
    epoch_steps = plan.loader.steps_per_epoch
    total_steps = trainer.total_steps(epoch_steps)
    if trainer.learning_rate_scheduler:  # it checks its options against the run's length
        with config.naming_errors():
            trainer.learning_rate_scheduler.build().attach(trainer.optimizer.build([]), total_steps)

    step_rows = plan.loader.settings.global_batch_size or 1
    if ranking := predict_ranking(config, plan, bandwidth, latency):
        division = ""
        ending = _describe_ranking(ranking)
    else:
        memory = MemoryPlan(plan, bandwidth, latency)
        division = _describe_division(plan, math.ceil(step_rows / world_size))
        ending = _describe_memory(plan, memory)

    lines = [
        f"Ranks    {world_size} on {nodes} node{'s' * (nodes > 1)}, backend '{plan.experiment.accelerator.name}'",
        f"Device   {plan.target}",
        f"Data     {_describe_data(plan, step_rows)}",
        f"Batch    {step_rows} rows a step{_describe_samples(plan)}{division}",
        f"Steps    {epoch_steps or 'an unknown number'} an epoch, {total_steps or 'an unknown number'} in all",
        f"Model    {_describe_model(plan)}",
        f"Compute  {_describe_compute(plan)}",
        *ending,
    ]
    return "\n".join(lines)


def _describe_samples(plan: PlannedRun) -> str:
    if (rollout := plan.model.on_policy_rollout) is None:
        return ""
    prompts = counted(plan.loader.prompts_in_step or 1, "prompt")
    return f" ({prompts} x {counted(rollout.samples, 'sample')} of up to {rollout.max_new_tokens:,} tokens)"


def _describe_division(plan: PlannedRun, rank_rows: int) -> str:
    rows = min(plan.loader.settings.batch_size or 1, rank_rows)
    text = f": up to {rank_rows} for each rank, in {math.ceil(rank_rows / rows)} or more microbatches of up to {rows}"
    return f"{text} rows and {plan.loader.max_tokens:,} tokens" if plan.loader.max_tokens else text


def _describe_data(plan: PlannedRun, step_rows: int) -> str:
    experiment = plan.experiment
    size = plan.loader.order.size
    parts = [f"{size:,} training examples" if size else "a stream of training examples"]
    step_rows = plan.loader.prompts_in_step or step_rows

    paths = {
        "validation": experiment.validation_data_path,
        "test": experiment.test_data_path if experiment.evaluate_on_test else None,
    }
    for purpose, path in paths.items():
        for name, of_set in sets_of(path).items():
            size = experiment.evaluation_loader(plan.loader.reader, of_set, plan.world_size, step_rows).order.size
            use = f"{purpose} ({name})" if name else purpose
            parts.append(f"{size:,} for {use}" if size else f"a stream for {use}")
    return ", ".join(parts)


def _describe_model(plan: PlannedRun) -> str:
    total = sum(nf4.weight_shape(parameter).numel() for parameter in plan.model.parameters())
    trainable = sum(parameter.numel() for parameter in plan.model.parameters() if parameter.requires_grad)
    allocation = " (not allocated)" if any(parameter.is_meta for parameter in plan.model.parameters()) else ""
    return f"{type(plan.model).__name__}: {total:,} parameters, {trainable:,} trainable{allocation}"


def _describe_ranking(ranking: Ranking) -> list[str]:
    within = f", within {describe_bytes(ranking.memory_limit)} a rank" if ranking.memory_limit else ""
    lines = [f"Layouts  as predicted{within}", *(f"  {line}" for line in ranking.lines())]
    if not ranking.fitting:
        return [*lines, f"Verdict  does not fit. The run would be refused: {ranking.explain_failure()}"]
    if not ranking.memory_limit:
        return [*lines, "Verdict  unknown without the device's memory."]
    best = ranking.candidates[0]
    return [*lines, f"Verdict  fits: with {best.name}, a rank needs {describe_bytes(best.memory)}."]


def _describe_compute(plan: PlannedRun) -> str:
    options = plan.options
    precision = f"{str(options.amp_dtype).removeprefix('torch.')} autocast" if options.amp_dtype else "no autocast"
    return f"{precision}, {'compiled' if options.compile else 'eager'}"


def _describe_memory(plan: PlannedRun, memory: MemoryPlan) -> list[str]:
    tokens = memory.situation(memory.chosen).load.most_tokens
    heading = f"Memory   estimated for each rank, above an idle process, for a microbatch of {tokens:,} tokens"
    if memory.survey.workload.generation:
        heading += " or for generating"
    if memory.recompute:
        heading += ", with activation checkpointing"
    if memory.survey.workload.first.obstacle:
        heading += ", with a rough guess for the activations"
    lines = [heading]

    of_chosen = memory.needed(memory.chosen)
    for name, backend in memory.backends():
        needed = of_chosen if backend is memory.chosen else memory.needed(backend)
        line = f"  {name:<16}{needed / 2**20:>10,.0f} MB"
        if backend is memory.chosen:
            line += "  (chosen)"
        if needed > (memory.budget or math.inf):
            line += "  (more than a rank has)"
        lines.append(line)
    verdict, *details = memory.verdict(of_chosen)
    return [*lines, f"Verdict  {verdict}", *(f"  {line}" for line in details)]
