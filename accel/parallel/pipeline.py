"""The `pipeline` backend: its options, and how a deployment is arrived at."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import nn

from accel.cluster.job import current_job
from accel.common import devices
from accel.common.blueprint import check_arguments
from accel.common.errors import ConfigurationError
from accel.common.randomness import preserved_randomness
from accel.common.ranks import Ranks
from accel.parallel.accelerator import DdpAccelerator, M, ModelSize
from accel.parallel.options import TrainingOptions
from accel.parallel.pipeline_model import PipelineWrappedModel
from accel.parallel.stash import Stash
from accel.pipeline.deployment import Deployment
from accel.pipeline.planner import Hardware, count_rows, parameter_shapes, plan_deployment
from accel.pipeline.program import Program
from accel.pipeline.schedules import Schedule
from accel.pipeline.search import Problem
from accel.tuning.link import DEFAULT_LINK, Link, calibrate

logger = logging.getLogger("accel.pipeline")

_USABLE_MEMORY = 0.85


@DdpAccelerator.register("pipeline")
class PipelineAccelerator(DdpAccelerator):
    """Cuts the model into stages by itself, and runs replicas of that pipeline side by side.

    The search decides whatever is unset. `save_deployment` and `load_deployment` are true, for `deployment_file`, or
    a path; with `deployment_file` alone, it is loaded if it exists and saved if not.
    """

    def __init__(
        self,
        *,
        num_stages: PositiveInt | None = None,
        num_microbatches: PositiveInt | None = None,
        schedule: Schedule | None = None,
        recompute: bool | None = None,
        memory_limit_gb: PositiveFloat | None = None,
        split_points: list[str] | None = None,
        deployment_file: str | None = None,
        save_deployment: bool | str | None = None,
        load_deployment: bool | str | None = None,
        example_batch: Mapping[str, Any] | None = None,
        local_rank: int | None = None,
        world_size: int | None = None,
        cuda_device: int | torch.device = -1,
    ) -> None:
        super().__init__(local_rank=local_rank, world_size=world_size, cuda_device=cuda_device)
        fixed = {
            "num_stages": num_stages,
            "num_microbatches": num_microbatches,
            "schedule": schedule,
            "recompute": recompute,
        }
        self.fixed = check_arguments(PipelineAccelerator, fixed)
        self.memory_limit_gb, self.split_points, self.example_batch = memory_limit_gb, split_points, example_batch
        if num_stages and self.world_size % num_stages:
            raise ConfigurationError(
                f"num_stages ({num_stages}) must divide the number of processes ({self.world_size})."
            )
        if deployment_file and save_deployment is None and load_deployment is None:
            load_deployment = os.path.exists(deployment_file) or "://" in str(deployment_file)
            save_deployment = not load_deployment
        if not deployment_file and (save_deployment is True or load_deployment is True):
            raise ConfigurationError(
                "save_deployment and load_deployment need a deployment_file, or must be paths themselves."
            )
        self.save_to = deployment_file if save_deployment is True else save_deployment or None
        self.load_from = deployment_file if load_deployment is True else load_deployment or None
        self.stash = Stash(self.device)

    def wrap_module(self, module: M) -> M:
        self.stash.add(module)
        return module

    def adopt_pretrained(self, module: M) -> M:
        self.stash.defer(module)
        return module

    def configure(self, model: nn.Module, options: TrainingOptions) -> None:
        """Stages, and not blocks, are what is recomputed and compiled here."""
        self.options = options

    def wrap_model(self, model: M) -> tuple[M, PipelineWrappedModel]:
        self.stash.unseal(model)
        wrapped = PipelineWrappedModel(model, self.stash, self.device, self._deploy, self.local_rank, self.world_size)
        wrapped.options = self.options
        if self.example_batch is not None:
            wrapped.prepare(dict(self.example_batch))
        return model, wrapped

    def estimate_memory(self, size: ModelSize, options: TrainingOptions) -> int:
        """A stage has its share of the layers, and as many microbatches in flight as there are stages."""
        state = super().estimate_memory(replace(size, activations=0), options)
        return state // (self.fixed["num_stages"] or self.world_size) + size.activations

    def plan(
        self, model: nn.Module, example: Mapping[str, Any], program: Program, link: Link, measure: bool = True
    ) -> Deployment:
        """Profile and search, in this process alone."""
        options, recompute = self.options, self.fixed["recompute"]
        if recompute is None and options.activation_checkpointing:
            recompute = True
        problem = Problem(
            world_size=self.world_size,
            schedule=self.fixed["schedule"] or "1f1b",
            memory_limit=self._memory_limit(),
            batch_size=options.batch_size or count_rows(example) or 1,
            global_batch_size=options.global_batch_size,
            num_stages=self.fixed["num_stages"],
            num_microbatches=self.fixed["num_microbatches"],
            recompute=recompute,
        )
        hardware = Hardware(self.device, options.amp_dtype, options.optimizer_states, link.bandwidth, link.latency)
        with preserved_randomness(self.device):
            return plan_deployment(
                model,
                example,
                lambda batch: program.bind(batch).variant.graph,
                problem,
                hardware,
                self.split_points,
                measure,
            )

    def _memory_limit(self) -> float:
        if self.memory_limit_gb:
            return self.memory_limit_gb * 2**30
        job = current_job()
        sharing = job.local_size if job and devices.is_host(self.device) else 1
        return devices.total_memory(self.device) * _USABLE_MEMORY / sharing

    def _deploy(self, model: nn.Module, example: Mapping[str, Any], program: Program) -> Deployment:
        """Collective. One rank decides for all."""
        ranks, decisions = Ranks(), self.options.decisions
        if "deployment" in decisions:
            logger.info("Using the deployment with which this run began.")
        elif self.load_from:
            decisions["deployment"] = ranks.on_first(lambda: self._load(model).model_dump(mode="json"))
        else:
            link = calibrate(self.device, quick=True) if ranks.size > 1 else DEFAULT_LINK
            decisions["deployment"] = ranks.on_first(
                lambda: self.plan(model, example, program, link).model_dump(mode="json")
            )
        deployment = Deployment.model_validate(decisions["deployment"])
        if not self.options.batch_size:  # a hand-written loop, which may wrap another model next
            del decisions["deployment"]
        if self.save_to:
            ranks.on_first(lambda: deployment.write(str(self.save_to)))
        return deployment

    def _load(self, model: nn.Module) -> Deployment:
        deployment = Deployment.read(str(self.load_from))
        deployment.check_fits(parameter_shapes(model), self.world_size, str(self.load_from))
        for key, value in self.fixed.items():
            if value is not None and value != getattr(deployment, key):
                raise ConfigurationError(
                    f"{self.load_from}: has {key} {getattr(deployment, key)}, but the config asks for {value}."
                )
        logger.info("Loaded the deployment %s.", self.load_from)
        return deployment
