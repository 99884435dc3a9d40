"""The backends that only state a `ParallelLayout`: `torch`, `torch_fsdp`, `mesh` and `pipeline`."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import nn

from accel.backends import offers
from accel.backends.accelerator import DdpAccelerator, M, ShardingAccelerator
from accel.common import devices
from accel.common.config.blueprint import check_arguments
from accel.common.errors import ConfigurationError
from accel.common.ranks import Ranks
from accel.common.storage import outputs
from accel.costs.calibration import measure_hardware
from accel.costs.layouts import Layout, ParallelLayout
from accel.costs.memory import least_usable_memory
from accel.costs.pricing import Hardware
from accel.costs.schedules import Schedule, chunks_per_rank, is_zero_bubble, open_schedules
from accel.costs.splits import check_split_indices
from accel.parallel.data_parallel.ddp import DdpSettings, ReplicatedModel
from accel.parallel.options import TrainingOptions, with_dense_gradients
from accel.parallel.parallel_model import ParallelModel
from accel.parallel.parallelize import Splits, parallelize
from accel.planning.deployment import Deployment
from accel.planning.offers import Offered, Prospect
from accel.planning.search import Estimate
from accel.planning.stages import as_deployment, best_pipeline, parameter_shapes
from accel.planning.survey import Survey
from accel.transforms.probe import find_model_facts

logger = logging.getLogger(__name__)
pipeline_logger = logging.getLogger("accel.parallel.pipeline")

Device = int | torch.device | None


@DdpAccelerator.register("torch")
class TorchDdpAccelerator(DdpAccelerator):
    """DistributedDataParallel: every rank holds the whole model, and gradients are averaged.

    `find_unused_parameters` is needed only in a hand-written loop, and only if the first batch uses a parameter that
    a later one doesn't. `shard_optimizer` divides the optimizer's state among the ranks (ZeRO-1). `split_indices`
    gives the last gradient of each all-reduce, counted from 0 in the order that they become ready.
    """

    def __init__(
        self,
        *,
        find_unused_parameters: bool = False,
        shard_optimizer: bool = False,
        split_indices: list[int] | None = None,
        shared_memory: bool = True,
        bucket_cap_mb: float | None = None,
        local_rank: int | None = None,
        world_size: int | None = None,
        cuda_device: int | torch.device | None = None,
    ) -> None:
        super().__init__(local_rank=local_rank, world_size=world_size, cuda_device=cuda_device)
        shares_memory = shared_memory and devices.is_host(self.device)
        self.layout = ParallelLayout(
            replicas=self.world_size, shard_optimizer=shard_optimizer, shares_memory=shares_memory
        )
        self.settings = DdpSettings(find_unused_parameters, bucket_cap_mb)
        if bucket_cap_mb is not None and bucket_cap_mb <= 0:
            raise ConfigurationError(f"bucket_cap_mb must be above 0, not {bucket_cap_mb}.")
        if split_indices is not None:
            self.set_split_strategy_by_idx(split_indices)

    def set_split_strategy_by_idx(self, indices: Sequence[int]) -> None:
        """Set `split_indices` before the first forward pass. Gradients past the last form one more group."""
        settings = self.settings
        if settings.find_unused_parameters or settings.bucket_cap_mb:
            other = (
                "bucket_cap_mb" if settings.bucket_cap_mb else "find_unused_parameters, under which DDP ignores them"
            )
            raise ConfigurationError(f"split_indices can't be combined with {other}.")
        if settings.has_buckets:
            raise ConfigurationError("The gradient splits must be set before the model's first forward pass.")
        settings.split_indices = check_split_indices(indices)

    def adopt_pretrained(self, module: M) -> M:
        self.settings.pretrained.update(map(id, module.parameters()))
        return super().adopt_pretrained(module)

    def wrap_model(self, model: M) -> tuple[M, ReplicatedModel]:
        self.settings.has_buckets = False
        wrapped = ReplicatedModel(model, self.layout, self.settings, self.device, self.local_rank)
        wrapped.options = self.options
        return model, wrapped

    def describe_layout(self, model: nn.Module) -> Layout:
        return Layout(**asdict(self.layout))

    @classmethod
    def offer_layouts(cls, prospect: Prospect) -> Iterator[Offered]:
        return offers.replicas(prospect)


class LayoutAccelerator(ShardingAccelerator):
    """Carries out a layout that divides the model. A subclass states it, and the planner decides what is left open."""

    layout: ParallelLayout
    fixed: Mapping[str, Any] = {}
    """What the config asks of a pipeline, by the names of a deployment's fields."""
    memory_limit_gb: float | None = None
    _splits: tuple[nn.Module, Splits] | None = None

    def state(self, layout: ParallelLayout) -> None:
        self.layout = layout
        self.runs_whole_microbatches = not layout.is_pipeline
        self.splits_activations = layout.context * layout.tensor > 1
        self.sharding.allows_skipped_layers = self.allows_skipped_layers = layout.experts == 1
        self.can_compile = layout.gathers_units or not is_zero_bubble(layout.schedule)

    @property
    def runs_step_losses(self) -> bool:
        return True

    def describe_layout(self, model: nn.Module) -> Layout:
        return offers.describe(self.layout, model)

    def configure(self, model: nn.Module, options: TrainingOptions) -> None:
        """Refuse what doesn't fit the model. Its blocks are compiled and recomputed when it is wrapped."""
        if options.compile and not self.can_compile:
            raise ConfigurationError(
                f"The schedule '{self.layout.schedule}' splits each backward pass, which trainer.compile makes one "
                "piece. Turn compile off, or leave the schedule to the search."
            )
        self.options = with_dense_gradients(model, options)
        self._splits_of(model)

    def wrap_model(self, model: M) -> tuple[M, ParallelModel]:
        splits = self._splits_of(model)
        self._splits = None
        self.options = self.sharding.start(model, self.options)
        distribute = partial(self._distribute, model, splits)
        wrapped = ParallelModel(
            model, self.device, self.local_rank, self.world_size, distribute if self.layout.is_pipeline else None
        )
        wrapped.options = self.options
        wrapped.gathers_in_half = self.sharding.mixed_precision
        if self.example is not None or not self.layout.is_pipeline:
            distribute(wrapped, self.example)
        return model, wrapped

    def _splits_of(self, model: nn.Module) -> Splits:
        if self._splits is None or self._splits[0] is not model:
            self._splits = model, Splits.of(model, self.layout)
        return self._splits[1]

    def _distribute(
        self, model: nn.Module, splits: Splits, wrapped: ParallelModel, example: dict[str, Any] | None
    ) -> None:
        layout, options = self.layout, self.options
        if layout.is_pipeline:
            wrapped.deployment = deployment = self._deploy(model, example)
            options = replace(options, activation_checkpointing=deployment.recompute)
            wrapped.options = self.options = options
            layout = replace(
                self._with_stages(deployment.num_stages),
                schedule=deployment.schedule,
                split_points=deployment.split_points,
                microbatches=deployment.num_microbatches,
                shard_optimizer=deployment.shard_optimizer,
            )
        wrapped.take(parallelize(model, layout, splits, self.sharding, options, example), example)
        self.sharding.deferred.fill(wrapped)
        wrapped.check_splits(example)

    # Planning a pipeline.

    def search(
        self, model: nn.Module, hardware: Hardware, rank_memory: float | None, example: dict[str, Any] | None = None
    ) -> tuple[Estimate, Survey]:
        """Search in this process alone. `memory_limit_gb` overrules `rank_memory`, which is in bytes."""
        options = replace(self.options, example_batch=example or self.example)
        recompute = self.fixed.get("recompute", options.activation_checkpointing)
        if recompute is None and options.activation_checkpointing:
            recompute = True
        layouts = [offers.describe(layout, model) for layout in self._open_layouts()]
        if find_model_facts(model, None, devices.HOST).written_by_batch:  # replicas would drift apart
            layouts = [layout for layout in layouts if layout.size == layout.stages] or layouts
        return best_pipeline(model, options, layouts, recompute, hardware, self._memory_limit(rank_memory))

    def plan(
        self,
        model: nn.Module,
        hardware: Hardware,
        rank_memory: float,
        is_measured: bool = True,
        example: dict[str, Any] | None = None,
    ) -> Deployment:
        """Return the deployment that `search` finds, or refuse if it doesn't fit."""
        best, survey = self.search(model, hardware, rank_memory, example)
        layout = best.offer.layout
        if not best.fits:
            dividing = "set shard_optimizer, " if layout.replicas > 1 and "shard_optimizer" in self.fixed else ""
            raise ConfigurationError(
                f"No pipeline fits in {best.situation.memory_limit / 2**30:.3g} GB on each of {self.world_size} ranks: "
                f"the smallest needs {best.cost.memory / 2**30:.3g} GB. Raise memory_limit_gb, {dividing}use more "
                "processes, or shorten the rows."
            )
        pipeline_logger.info(
            "Chose %d stages x %d replicas x %d microbatches, %s%s, cut before %s: %.4g s a step.",
            *(layout.stages, layout.data_ranks, best.cost.microbatches, layout.schedule),
            *(", recomputing" * best.situation.recompute, ", ".join(best.cost.cuts) or "nothing", best.cost.seconds),
        )
        return as_deployment(best, survey, is_measured)

    def _stage_counts(self) -> list[int]:
        return [self.layout.stages]

    def _with_stages(self, stages: int) -> ParallelLayout:
        return replace(self.layout, stages=stages, replicas=self.layout.replicas * self.layout.stages // stages)

    def _open_layouts(self) -> list[ParallelLayout]:
        """Return each number of stages with each schedule that is in question. Given cuts interleave only if asked."""
        points = self.layout.split_points or None
        asked = self.fixed.get("schedule")
        schedules = [asked] if asked else open_schedules(not self.options.compile and not self.layout.gathers_units)
        pairs = [
            (stages, schedule)
            for stages in self._stage_counts()
            for schedule in schedules[: 1 if stages == 1 else None]
        ]
        if points is not None:
            pairs = [(stages, each) for stages, each in pairs if asked or chunks_per_rank(each, stages) == 1]
            needed = [stages * chunks_per_rank(schedule, stages) - 1 for stages, schedule in pairs]
            if not (pairs := [pair for pair, count in zip(pairs, needed, strict=True) if count == len(points)]):
                choices = " or ".join(map(str, sorted(set(needed))))
                raise ConfigurationError(
                    f"split_points: {len(points)} are given, but {self.world_size} processes need {choices}."
                )
        return [
            replace(self._with_stages(stages), schedule=schedule, split_points=points if stages > 1 else ())
            for stages, schedule in pairs
        ]

    def _memory_limit(self, rank_memory: float | None) -> float | None:
        return self.memory_limit_gb * 2**30 if self.memory_limit_gb else rank_memory

    def _deploy(self, model: nn.Module, example: dict[str, Any] | None) -> Deployment:
        """Collective. One rank decides for all, and a run keeps what it began with."""
        decisions = self.options.decisions
        if "deployment" in decisions:
            pipeline_logger.info("Using the deployment with which this run began.")
        deployment = Deployment.parse(decisions.get("deployment") or self._decide(model, example), Path("run.json"))
        if self.options.batch_size:  # not in a hand-written loop, which may wrap another model next
            decisions["deployment"] = deployment.model_dump(mode="json")
        if self.options.compile and is_zero_bubble(deployment.schedule) and not self.layout.gathers_units:
            pipeline_logger.warning(
                "The deployment has the schedule '%s', but a compiled backward pass can't be split, so the stages "
                "will wait as long as under 1F1B.",
                deployment.schedule,
            )
        return deployment

    def _decide(self, model: nn.Module, example: dict[str, Any] | None) -> dict[str, Any]:
        """Collective. Return a new deployment, as JSON."""
        memory = least_usable_memory(self.device)
        hardware = measure_hardware(self.device, self.options.amp_dtype)
        return Ranks().on_first(lambda: self.plan(model, hardware, memory, example=example).model_dump(mode="json"))


@DdpAccelerator.register("torch_fsdp")
class TorchFsdpAccelerator(LayoutAccelerator):
    """torch's `fully_shard`: parameters, gradients and optimizer state are cut along their first dimension.

    With `shard_size`, each group of that many ranks holds one copy of the model (hybrid sharding). `cpu_offload` keeps
    the shards in main memory, and runs the optimizer there.
    """

    def __init__(
        self,
        *,
        mixed_precision: bool = False,
        reshard_after_forward: bool = True,
        shard_size: PositiveInt | None = None,
        cpu_offload: bool = False,
        auto_wrap: bool = True,
        example_batch: dict[str, Any] | None = None,
        local_rank: int | None = None,
        world_size: int | None = None,
        cuda_device: int | torch.device | None = None,
    ) -> None:
        placement = {"local_rank": local_rank, "world_size": world_size, "cuda_device": cuda_device}
        super().__init__(mixed_precision=mixed_precision, auto_wrap=auto_wrap, example_batch=example_batch, **placement)
        shards = shard_size or self.world_size
        if self.world_size % shards:
            raise ConfigurationError(
                f"shard_size ({shard_size}) must divide the number of processes ({self.world_size})."
            )
        self.state(_sharded(self.world_size, shards, reshard_after_forward, cpu_offload, self.device))

    @classmethod
    def offer_layouts(cls, prospect: Prospect) -> Iterator[Offered]:
        return offers.shards(prospect)


@DdpAccelerator.register("mesh")
class MeshAccelerator(LayoutAccelerator):
    """`tensor_parallel` ranks split each layer, `context_parallel` ranks each row, and `pipeline_parallel` ranks the
    layers. The rest shard the data. Each `expert_parallel` of those divide the experts of a mixture between them.

    `schedule`, `split_points` and `num_microbatches` are the pipeline's, and the other options `torch_fsdp`'s.
    `shard_size` counts ranks that get different rows. With `slice_activations`, a tensor-parallel rank keeps only a
    slice of the activations that all have alike.
    """

    def __init__(
        self,
        *,
        tensor_parallel: PositiveInt = 1,
        context_parallel: PositiveInt = 1,
        pipeline_parallel: PositiveInt = 1,
        expert_parallel: PositiveInt = 1,
        schedule: Schedule | None = None,
        split_points: list[str] | None = None,
        num_microbatches: PositiveInt | None = None,
        slice_activations: bool = True,
        mixed_precision: bool = False,
        reshard_after_forward: bool = True,
        shard_size: PositiveInt | None = None,
        cpu_offload: bool = False,
        auto_wrap: bool = True,
        example_batch: dict[str, Any] | None = None,
        local_rank: int | None = None,
        world_size: int | None = None,
        cuda_device: int | torch.device | None = None,
    ) -> None:
        placement = {"local_rank": local_rank, "world_size": world_size, "cuda_device": cuda_device}
        super().__init__(mixed_precision=mixed_precision, auto_wrap=auto_wrap, example_batch=example_batch, **placement)
        self.fixed = check_arguments(MeshAccelerator, {"schedule": schedule, "num_microbatches": num_microbatches})
        same_rows = tensor_parallel * context_parallel * pipeline_parallel
        degrees = f"tensor_parallel ({tensor_parallel}) times context_parallel ({context_parallel})"
        degrees += f" times pipeline_parallel ({pipeline_parallel})" * (pipeline_parallel != 1)
        if same_rows < 1 or self.world_size % same_rows:
            raise ConfigurationError(f"{degrees} must divide the number of processes ({self.world_size}).")
        data_ranks = self.world_size // same_rows
        if data_ranks % (shards := shard_size or data_ranks):
            raise ConfigurationError(
                f"shard_size ({shard_size}) must divide the {data_ranks} of the {self.world_size} processes that "
                f"{degrees} leaves to shard the data."
            )
        if expert_parallel < 1 or shards % expert_parallel:
            source = "shard_size" if shard_size else f"of {self.world_size} processes, what {degrees} leaves"
            raise ConfigurationError(
                f"expert_parallel ({expert_parallel}) must divide the {shards} ranks that shard the data ({source})."
            )
        if pipeline_parallel == 1 and (schedule or split_points or num_microbatches):
            raise ConfigurationError("schedule, split_points and num_microbatches need a pipeline_parallel above 1.")

        layout = _sharded(data_ranks, shards, reshard_after_forward, cpu_offload, self.device)
        is_alone_in_stage = 1 < pipeline_parallel == self.world_size and not layout.is_offloaded
        layout = replace(
            layout,
            stages=pipeline_parallel,
            context=context_parallel,
            tensor=tensor_parallel,
            experts=expert_parallel,
            gathers_units=not is_alone_in_stage,
            splits_states=slice_activations,
            schedule=self.fixed["schedule"] or "1f1b",
            split_points=tuple(split_points) if split_points else None,
            microbatches=num_microbatches,
        )
        self.state(layout)

    @classmethod
    def offer_layouts(cls, prospect: Prospect) -> Iterator[Offered]:
        return offers.meshes(prospect)


def _sharded(ranks: int, shards: int, reshards: bool, cpu_offload: bool, device: torch.device) -> ParallelLayout:
    is_offloaded = cpu_offload and not devices.is_host(device)  # on the CPU the shards are in main memory as it is
    return ParallelLayout(
        replicas=ranks // shards,
        shards=shards,
        gathers_units=True,
        keeps_gathered=not reshards,
        is_offloaded=is_offloaded,
    )


@DdpAccelerator.register("pipeline")
class PipelineAccelerator(LayoutAccelerator):
    """Cuts the model into stages by itself, and runs replicas of that pipeline side by side.

    The search decides whatever is unset, but for `shard_optimizer`, which divides each stage's optimizer state among
    its replicas (ZeRO-1). `save_deployment` and `load_deployment` are true, for `deployment_file`, or a path; with
    `deployment_file` alone, it is loaded if it exists and saved if not.
    """

    runs_whole_microbatches = False  # it cuts them finer, and runs each in parts

    def __init__(
        self,
        *,
        num_stages: PositiveInt | None = None,
        num_microbatches: PositiveInt | None = None,
        schedule: Schedule | None = None,
        recompute: bool | None = None,
        shard_optimizer: bool | None = None,
        memory_limit_gb: PositiveFloat | None = None,
        split_points: list[str] | None = None,
        deployment_file: str | None = None,
        save_deployment: bool | str | None = None,
        load_deployment: bool | str | None = None,
        example_batch: Mapping[str, Any] | None = None,
        local_rank: int | None = None,
        world_size: int | None = None,
        cuda_device: int | torch.device | None = None,
    ) -> None:
        placement = {"local_rank": local_rank, "world_size": world_size, "cuda_device": cuda_device}
        example = None if example_batch is None else dict(example_batch)
        super().__init__(mixed_precision=False, auto_wrap=False, example_batch=example, **placement)
        fixed = {"num_stages": num_stages, "num_microbatches": num_microbatches, "schedule": schedule}
        self.fixed = check_arguments(
            PipelineAccelerator, fixed | {"recompute": recompute, "shard_optimizer": shard_optimizer}
        )
        stages = num_stages or self.world_size
        if self.world_size % stages:
            raise ConfigurationError(
                f"num_stages ({num_stages}) must divide the number of processes ({self.world_size})."
            )
        self.memory_limit_gb = memory_limit_gb
        self.save_to, self.load_from = _deployment_paths(deployment_file, save_deployment, load_deployment)
        layout = ParallelLayout(
            replicas=self.world_size // stages,
            stages=stages,
            shard_optimizer=bool(shard_optimizer),
            schedule=self.fixed["schedule"] or "1f1b",
            split_points=tuple(split_points or ()) if split_points or stages == 1 else None,
            microbatches=num_microbatches,
        )
        self.state(layout)

    @classmethod
    def offer_layouts(cls, prospect: Prospect) -> Iterator[Offered]:
        return offers.pipelines(prospect)

    def _stage_counts(self) -> list[int]:
        """One stage on several ranks is no pipeline, so it is only taken if asked for."""
        if self.fixed["num_stages"]:
            return [self.fixed["num_stages"]]
        return [count for count in range(min(2, self.world_size), self.world_size + 1) if self.world_size % count == 0]

    def _deploy(self, model: nn.Module, example: dict[str, Any] | None) -> Deployment:
        ranks = Ranks()
        if save_to := self.save_to:  # a file that must not be overwritten is found before the time is spent
            ranks.on_first(lambda: str(outputs.claim(save_to, outputs.DEPLOYMENT)))
        deployment = super()._deploy(model, example)
        if self.fixed["shard_optimizer"] is not None:  # the cuts hold either way
            deployment = deployment.model_copy(update={"shard_optimizer": self.fixed["shard_optimizer"]})
        if save_to:
            ranks.on_first(lambda: deployment.write(save_to))
        return deployment

    def _decide(self, model: nn.Module, example: dict[str, Any] | None) -> dict[str, Any]:
        if not (path := self.load_from):
            return super()._decide(model, example)
        limit = self._memory_limit(least_usable_memory(self.device))
        return Ranks().on_first(lambda: self._load(path, model, limit or 0).model_dump(mode="json"))

    def _load(self, path: str, model: nn.Module, memory_limit: float) -> Deployment:
        deployment = Deployment.read(path)
        deployment.check_fits(parameter_shapes(model), self.world_size, path)
        implied = {"ranks_a_layer": 1, "split_points": self.layout.split_points or None}
        for key, asked in (implied | dict(self.fixed)).items():
            planned = getattr(deployment, key)
            only_saves_memory = key == "shard_optimizer" and asked
            if asked is not None and asked != planned and not only_saves_memory:
                raise ConfigurationError(f"{path}: has {key} {planned}, but the config asks for {asked}.")

        pipeline_logger.info("Loaded the deployment %s.", path)
        if deployment.memory > memory_limit:
            pipeline_logger.warning(
                "%s: plans on %.3g GB for a rank, which has %.3g GB here. If it runs out, plan a new deployment.",
                *(path, deployment.memory / 2**30, memory_limit / 2**30),
            )
        return deployment


def _deployment_paths(file: str | None, save: bool | str | None, load: bool | str | None) -> list[str | None]:
    """Return the file to save to and the one to load from, as the options of these names mean them."""
    if file and save is None and load is None:
        load = os.path.exists(file) or "://" in str(file)
        save = not load
    if not file and (save is True or load is True):
        raise ConfigurationError(
            "save_deployment and load_deployment need a deployment_file, or must be paths themselves."
        )
    return [file if choice is True else choice or None for choice in (save, load)]
