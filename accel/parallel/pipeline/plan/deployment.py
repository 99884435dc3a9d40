"""A deployment: a pipeline's plan as a JSON file. Using one needs neither profiling nor a search."""

import os
from typing import Self

from pydantic import BaseModel, ConfigDict, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from accel.common import outputs
from accel.common.errors import ConfigurationError, some_of
from accel.common.files import parse_record, read_json, write_json, writing_to
from accel.common.paths import local_path
from accel.parallel.pipeline.plan.schedules import Schedule, bytes_in_flight, chunks_per_rank

FORMAT_VERSION = 2
"""Version 1 has no zero-bubble schedule and no `shard_optimizer`. The fields that it lacks have defaults."""


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Chunk(_Record):
    """A run of the graph. Times and activations are those of one microbatch of the deployment's `microbatch_rows`."""

    starts_at: tuple[str, NonNegativeInt]
    """A parameter, and before which of its uses the cut lies."""
    modules: list[str]
    operations: list[str]
    parameters: list[str]
    parameter_count: NonNegativeInt
    state_bytes: NonNegativeFloat
    """Weights, gradients and optimizer state."""
    activation_bytes: NonNegativeFloat
    input_bytes: NonNegativeFloat
    forward_seconds: NonNegativeFloat
    backward_seconds: NonNegativeFloat
    deferred_seconds: NonNegativeFloat = 0.0
    """The part of the backward pass that a zero-bubble schedule can put off."""
    deferred_bytes: NonNegativeFloat = 0.0
    """What it then keeps for that part."""


class Deployment(_Record):
    format_version: int = FORMAT_VERSION
    model: str
    parameter_shapes: dict[str, list[int]]
    world_size: PositiveInt
    num_stages: PositiveInt
    schedule: Schedule
    num_microbatches: PositiveInt
    microbatch_rows: PositiveInt
    recompute: bool
    shard_optimizer: bool = False
    predicted_seconds: NonNegativeFloat
    is_measured: bool
    """Whether the costs were profiled, and not estimated from shapes."""
    chunks: list[Chunk]

    @model_validator(mode="after")
    def _check_counts(self) -> Self:
        chunks = self.num_stages * chunks_per_rank(self.schedule, self.num_stages)
        if self.world_size % self.num_stages or len(self.chunks) != chunks:
            raise ValueError("its numbers of ranks, stages and chunks don't fit together")
        return self

    @property
    def replicas(self) -> int:
        return self.world_size // self.num_stages

    def ranks_of(self, stage: int) -> list[int]:
        """Neighbouring ranks form one pipeline."""
        return list(range(stage, self.world_size, self.num_stages))

    def chunk_memory(self, index: int, count: int, rows: int) -> float:
        """A chunk's predicted bytes, in a step of `count` microbatches of up to that many rows."""
        chunk = self.chunks[index]
        is_last = index == len(self.chunks) - 1
        output_bytes = 0 if is_last else self.chunks[index + 1].input_bytes
        passing = bytes_in_flight(
            self.schedule,
            self.num_stages,
            count,
            index,
            recompute=self.recompute,
            activation_bytes=chunk.activation_bytes,
            message_bytes=chunk.input_bytes + output_bytes,
            deferred_bytes=chunk.deferred_bytes,
        )
        return chunk.state_bytes + passing * rows / self.microbatch_rows

    @property
    def memory(self) -> float:
        """The predicted bytes of the stage that needs most."""
        by_stage = [0.0] * self.num_stages
        for index in range(len(self.chunks)):
            by_stage[index % self.num_stages] += self.chunk_memory(index, self.num_microbatches, self.microbatch_rows)
        return max(by_stage)

    @staticmethod
    def read(location: str | os.PathLike[str]) -> "Deployment":
        """From a deployment file, or the folder of a run that used a pipeline."""
        path = local_path(location)
        if path.is_dir():
            path = local_path(path / "run.json")
            record = read_json(path)
            data = record.get("decisions", {}).get("deployment") if isinstance(record, dict) else None
        else:
            data = read_json(path)
        return parse_record(Deployment, data, path, "deployment", FORMAT_VERSION)

    def write(self, path: str | os.PathLike[str]) -> None:
        target = outputs.claim(path, outputs.DEPLOYMENT)
        with writing_to(target):
            write_json(target, self.model_dump(mode="json") | {"format_version": FORMAT_VERSION})

    def check_fits(self, shapes: dict[str, list[int]], world_size: int, origin: str) -> None:
        own = self.parameter_shapes
        differences = []
        if self.world_size != world_size:
            differences.append(f"it is for {self.world_size} processes, not {world_size}")
        if lacking := [name for name in shapes if name not in own]:
            differences.append(f"it lacks {some_of(lacking, 3)}")
        if extra := [name for name in own if name not in shapes]:
            differences.append(f"the model lacks {some_of(extra, 3)}")
        if changed := [name for name, shape in shapes.items() if own.get(name, shape) != shape]:
            changes = [f"{name} is {own[name]} there and {shapes[name]} here" for name in changed]
            differences.append(some_of(changes, 3))
        if differences:
            raise ConfigurationError(
                f"{origin}: this deployment doesn't fit: {'; '.join(differences)}. Plan a new one."
            )
