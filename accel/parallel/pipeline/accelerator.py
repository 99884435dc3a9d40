"""The `pipeline` backend: its options, and how a deployment is arrived at."""

import logging
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import nn

from accel.common import devices, outputs
from accel.common.arithmetic import ceil_div
from accel.common.blueprint import check_arguments
from accel.common.errors import ConfigurationError
from accel.common.randomness import preserved_randomness
from accel.common.ranks import Ranks
from accel.costs.capacity import least_usable_memory, usable_memory
from accel.costs.link import DEFAULT_LINK, Link, calibrate
from accel.costs.memory import ModelSize, rank_bytes
from accel.parallel.accelerator import DdpAccelerator, M
from accel.parallel.offers import Offered, Prospect
from accel.parallel.options import TrainingOptions, with_dense_gradients
from accel.parallel.pipeline.example import capture_example
from accel.parallel.pipeline.graph.batches import count_rows
from accel.parallel.pipeline.graph.packing import longest_row, packing_of
from accel.parallel.pipeline.plan.deployment import Deployment
from accel.parallel.pipeline.plan.offers import offer_pipelines
from accel.parallel.pipeline.plan.planner import Example, Hardware, plan_deployment
from accel.parallel.pipeline.plan.schedules import Schedule, is_zero_bubble
from accel.parallel.pipeline.plan.search import Problem
from accel.parallel.pipeline.plan.storage import deployment_paths, load_deployment_for
from accel.parallel.pipeline.program import Program
from accel.parallel.pipeline.wrapped_model import PipelineWrappedModel
from accel.parallel.state.stash import Stash

logger = logging.getLogger("accel.pipeline")


@DdpAccelerator.register("pipeline")
class PipelineAccelerator(DdpAccelerator):
    """Cuts the model into stages by itself, and runs replicas of that pipeline side by side.

    The search decides whatever is unset, but for `shard_optimizer`, which divides each stage's optimizer state among
    its replicas (ZeRO-1). `save_deployment` and `load_deployment` are true, for `deployment_file`, or a path; with
    `deployment_file` alone, it is loaded if it exists and saved if not.
    """

    allows_skipped_layers = False  # a graph can't branch on a random draw
    runs_whole_microbatches = False  # it cuts them finer, and runs a graph in the model's place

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
        super().__init__(local_rank=local_rank, world_size=world_size, cuda_device=cuda_device)
        fixed = {
            "num_stages": num_stages,
            "num_microbatches": num_microbatches,
            "schedule": schedule,
            "recompute": recompute,
            "shard_optimizer": shard_optimizer,
        }
        self.fixed = check_arguments(PipelineAccelerator, fixed)
        if num_stages and self.world_size % num_stages:
            raise ConfigurationError(
                f"num_stages ({num_stages}) must divide the number of processes ({self.world_size})."
            )

        self.memory_limit_gb = memory_limit_gb
        self.split_points = split_points
        self.example_batch = example_batch
        self.stash = Stash(self.device)
        self.save_to, self.load_from = deployment_paths(deployment_file, save_deployment, load_deployment)

    @classmethod
    def offer_layouts(cls, prospect: Prospect) -> Iterator[Offered]:
        return offer_pipelines(prospect)

    def wrap_module(self, module: M) -> M:
        self.stash.add(module)
        return module

    def adopt_pretrained(self, module: M) -> M:
        self.stash.defer(module)
        return module

    def configure(self, model: nn.Module, options: TrainingOptions) -> None:
        """Stages, and not blocks, are what is recomputed and compiled here."""
        schedule = self.fixed["schedule"]
        if options.compile and schedule and is_zero_bubble(schedule):
            raise ConfigurationError(
                f"The schedule '{schedule}' splits each backward pass, which trainer.compile makes one piece. "
                "Turn compile off, or leave the schedule to the search."
            )
        self.options = with_dense_gradients(model, options)

    def wrap_model(self, model: M) -> tuple[M, PipelineWrappedModel]:
        self.stash.unseal(model)
        wrapped = PipelineWrappedModel(model, self.stash, self.device, self._deploy, self.local_rank, self.world_size)
        wrapped.options = self.options
        if self.example_batch is not None:
            wrapped.prepare(dict(self.example_batch))
        return model, wrapped

    def estimate_memory(self, size: ModelSize, options: TrainingOptions) -> int:
        stages = self.fixed["num_stages"] or self.world_size
        optimizer_shards = self.world_size // stages if self.fixed["shard_optimizer"] else 1
        return rank_bytes(size, options.optimizer_states, stages=stages, optimizer_shards=optimizer_shards)

    def plan(
        self,
        model: nn.Module,
        example: Mapping[str, Any],
        program: Program,
        link: Link,
        measure: bool = True,
        *,
        rank_memory: float | None = None,
        for_accelerator: bool = False,
    ) -> Deployment:
        """Profile and search, in this process alone.

        `rank_memory` is the bytes that a rank may use, if it doesn't have this device to itself; `memory_limit_gb`
        overrules it. With `for_accelerator`, an estimate takes an accelerator's rates even if it is made on the host.
        """
        options = self.options
        recompute = self.fixed["recompute"]
        if recompute is None and options.activation_checkpointing:
            recompute = True

        with preserved_randomness(self.device):
            graph = capture_example(model, program, example).variant.graph
        row_tokens = longest_row(example, packing_of(model))

        problem = Problem(
            world_size=self.world_size,
            schedule=self.fixed["schedule"],
            memory_limit=self._memory_limit(rank_memory or usable_memory(self.device, sharing_ranks=1)),
            batch_size=options.batch_size or count_rows(example) or 1,
            global_batch_size=options.global_batch_size,
            num_stages=self.fixed["num_stages"],
            num_microbatches=self.fixed["num_microbatches"],
            recompute=recompute,
            can_defer=not options.compile,
            shard_optimizer=bool(self.fixed["shard_optimizer"]),
            rows_within_limit=ceil_div(options.max_tokens, row_tokens) if options.max_tokens else None,
        )
        hardware = Hardware(
            device=self.device,
            is_accelerator=for_accelerator or not devices.is_host(self.device),
            amp_dtype=options.amp_dtype,
            optimizer_states=options.optimizer_states,
            link=link,
        )
        with preserved_randomness(self.device):
            return plan_deployment(model, Example(example, graph), problem, hardware, self.split_points, measure)

    def _memory_limit(self, rank_memory: float) -> float:
        return self.memory_limit_gb * 2**30 if self.memory_limit_gb else rank_memory

    def _deploy(self, model: nn.Module, example: Mapping[str, Any], program: Program) -> Deployment:
        """Collective. One rank decides for all."""
        ranks = Ranks()
        save_to = self.save_to
        if save_to:  # a file that must not be overwritten is found before the time is spent
            ranks.on_first(lambda: str(outputs.claim(save_to, outputs.DEPLOYMENT)))

        decisions = self.options.decisions
        if "deployment" in decisions:
            logger.info("Using the deployment with which this run began.")
            record = decisions["deployment"]
        else:
            record = self._decide(model, example, program)
        if self.options.batch_size:  # not in a hand-written loop, which may wrap another model next
            decisions["deployment"] = record

        deployment = Deployment.model_validate(record)
        if self.fixed["shard_optimizer"] is not None:  # the cuts hold either way
            deployment = deployment.model_copy(update={"shard_optimizer": self.fixed["shard_optimizer"]})
        if self.options.compile and is_zero_bubble(deployment.schedule):
            logger.warning(
                "The deployment has the schedule '%s', but a compiled backward pass can't be split, so the stages "
                "will wait as long as under 1F1B.",
                deployment.schedule,
            )
        if save_to:
            ranks.on_first(lambda: deployment.write(save_to))
        return deployment

    def _decide(self, model: nn.Module, example: Mapping[str, Any], program: Program) -> dict[str, Any]:
        """Collective. Load a deployment or plan one, and return it as JSON."""
        ranks = Ranks()
        memory = least_usable_memory(self.device)
        if self.load_from:
            limit = self._memory_limit(memory)
            load = partial(load_deployment_for, str(self.load_from), model, self.world_size, self.fixed, limit)
            return ranks.on_first(lambda: load().model_dump(mode="json"))
        link = calibrate(self.device, quick=True) if ranks.size > 1 else DEFAULT_LINK
        plan = partial(self.plan, model, example, program, link, rank_memory=memory)
        return ranks.on_first(lambda: plan().model_dump(mode="json"))
