"""A deployment: a pipeline's plan as a JSON file, and as text for people."""

import itertools
import json
import os
import re
import textwrap
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from accel.common.errors import ConfigurationError, some_of
from accel.common.storage import outputs
from accel.common.storage.files import parse_record, read_json, write_json, writing_to
from accel.common.storage.paths import local_path
from accel.costs.memory import describe_bytes
from accel.costs.schedules import (
    ChunkSeconds,
    Schedule,
    Task,
    bytes_in_flight,
    chunks_per_rank,
    is_zero_bubble,
    simulate,
)
from accel.migrations.deployments import migrate_deployment

FORMAT_VERSION = 3


class Chunk(BaseModel, frozen=True, allow_inf_nan=False):
    """A run of layers. Times and activations are those of one microbatch of the deployment's `microbatch_rows`."""

    starts_at: str | None
    """The module or weight before which the cut lies; `None` for the first chunk."""
    modules: list[str]
    parameters: list[str]
    parameter_count: NonNegativeInt
    state_bytes: NonNegativeFloat
    """Weights, gradients and optimizer state."""
    activation_bytes: NonNegativeFloat
    """Held for each microbatch in flight."""
    working_bytes: NonNegativeFloat
    """Needed only while a pass runs."""
    input_bytes: NonNegativeFloat
    forward_seconds: NonNegativeFloat
    backward_seconds: NonNegativeFloat
    """With any recomputation."""
    deferred_seconds: NonNegativeFloat
    """The part of the backward pass that a zero-bubble schedule can defer."""
    deferred_bytes: NonNegativeFloat
    """The tensors that it then keeps for that part."""


class Deployment(BaseModel, frozen=True, allow_inf_nan=False):
    format_version: int = FORMAT_VERSION
    model: str
    parameter_shapes: dict[str, list[int]]
    world_size: PositiveInt
    num_stages: PositiveInt
    schedule: Schedule
    num_microbatches: PositiveInt
    microbatch_rows: PositiveInt
    recompute: bool
    shard_optimizer: bool
    ranks_a_layer: PositiveInt = 1
    """How many ranks compute each layer together, by tensor and context parallelism."""
    laps: PositiveInt = 1
    predicted_seconds: NonNegativeFloat
    is_measured: bool
    """Whether the device's rates were measured, and not taken as typical."""
    chunks: list[Chunk]

    @model_validator(mode="after")
    def _check_counts(self) -> Self:
        chunks = self.num_stages * chunks_per_rank(self.schedule, self.num_stages)
        if self.world_size % (self.num_stages * self.ranks_a_layer) or len(self.chunks) != chunks:
            raise ValueError("its numbers of ranks, stages and chunks don't fit together")
        return self

    @property
    def replicas(self) -> int:
        return self.world_size // self.num_stages // self.ranks_a_layer

    @property
    def split_points(self) -> tuple[str, ...]:
        return tuple(str(chunk.starts_at) for chunk in self.chunks[1:])

    def ranks_of(self, stage: int) -> list[int]:
        """Return the ranks that run a stage. Neighbouring ranks form one pipeline."""
        return [rank for rank in range(self.world_size) if rank // self.ranks_a_layer % self.num_stages == stage]

    def chunk_memory(self, index: int, count: int, rows: int) -> float:
        """Return a chunk's predicted bytes, in a step of `count` microbatches of up to that many rows."""
        chunk = self.chunks[index]
        is_last = index == len(self.chunks) - 1
        output_bytes = 0 if is_last else self.chunks[index + 1].input_bytes
        passing = bytes_in_flight(
            self.schedule,
            self.num_stages,
            count,
            index,
            self.laps,
            activation_bytes=chunk.activation_bytes,
            message_bytes=chunk.input_bytes + output_bytes,
            deferred_bytes=chunk.deferred_bytes,
        )
        return chunk.state_bytes + (chunk.working_bytes + passing) * rows / self.microbatch_rows

    @property
    def memory(self) -> float:
        """The predicted bytes of the stage that needs most."""
        return self.memory_for(self.num_microbatches, self.microbatch_rows)

    def memory_for(self, count: int, rows: int) -> float:
        by_chunk = [self.chunk_memory(index, count, rows) for index in range(len(self.chunks))]
        return max(sum(by_chunk[stage :: self.num_stages]) for stage in range(self.num_stages))

    @staticmethod
    def read(location: str | os.PathLike[str]) -> "Deployment":
        """Read a deployment file, or the folder of a run that used a pipeline."""
        path = local_path(location)
        if path.is_dir():
            path = local_path(path / "run.json")
            record = read_json(path)
            data = record.get("decisions", {}).get("deployment") if isinstance(record, dict) else None
        else:
            data = read_json(path)
        return Deployment.parse(data, path)

    @staticmethod
    def parse(data: Any, origin: Path) -> "Deployment":
        return parse_record(Deployment, migrate_deployment(data), origin, "deployment", FORMAT_VERSION)

    def write(self, path: str | os.PathLike[str]) -> None:
        target = outputs.claim(path, outputs.DEPLOYMENT)
        with writing_to(target):
            write_json(target, self.model_dump(mode="json"))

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


# Showing a deployment.


_TEXT_WIDTH = 110
_TIMELINE_WIDTH = 96
_MOST_DRAWN = 64
_FORWARD_MARKS = "0123456789"
_BACKWARD_MARKS = "abcdefghij"
_NUMBERED_BLOCK = re.compile(r".*?\.\d+\.")


def show_deployment(path: str | os.PathLike[str], batch_size: int, as_json: bool = False) -> None:
    """Print each stage's modules, ranks, parameters, memory and microbatches, for a global batch of that many rows."""
    if batch_size < 1:
        raise ConfigurationError(f"The batch size must be at least 1, not {batch_size}.")
    deployment = Deployment.read(path)
    summary = summarize(deployment, batch_size)
    print(json.dumps(summary, indent=2) if as_json else _as_text(deployment, summary))


def summarize(deployment: Deployment, batch_size: int) -> dict[str, Any]:
    replica_rows = _split(batch_size, deployment.replicas)
    sizes = [_split(rows, min(rows, deployment.num_microbatches)) for rows in replica_rows]

    # The first replica has the most rows, and its first microbatch is the largest.
    count = len(sizes[0])
    rows = sizes[0][0]
    return {
        **deployment.model_dump(include={"model", "world_size", "num_stages", "schedule", "recompute"}),
        "shard_optimizer": deployment.shard_optimizer,
        "replicas": deployment.replicas,
        "predicted_seconds": deployment.predicted_seconds,
        "is_measured": deployment.is_measured,
        "memory_bytes": round(deployment.memory_for(count, rows)),
        "batch_size": batch_size,
        "microbatch_sizes": sizes,
        "stages": [_summarize_chunk(deployment, index, count, rows) for index in range(len(deployment.chunks))],
    }


def _summarize_chunk(deployment: Deployment, index: int, count: int, rows: int) -> dict[str, Any]:
    chunk = deployment.chunks[index]
    scale = rows / deployment.microbatch_rows
    return {
        "ranks": deployment.ranks_of(index % deployment.num_stages),
        "modules": chunk.modules,
        "parameters": chunk.parameters,
        "parameter_count": chunk.parameter_count,
        "memory_bytes": round(deployment.chunk_memory(index, count, rows)),
        "input_bytes": round(scale * chunk.input_bytes),
        "forward_seconds": scale * chunk.forward_seconds,
        "backward_seconds": scale * chunk.backward_seconds,
        "deferred_seconds": scale * chunk.deferred_seconds,
    }


def _split(total: int, parts: int) -> list[int]:
    """Split a number as evenly as can be, the larger parts first."""
    size, left_over = divmod(total, parts or 1)
    return [size + 1 if index < left_over else size for index in range(parts)]


def _as_text(deployment: Deployment, summary: dict[str, Any]) -> str:
    layout = f"{deployment.num_stages} stages x {deployment.replicas} replicas, schedule {deployment.schedule}"
    if deployment.recompute:
        layout += ", recomputing"
    if deployment.shard_optimizer:
        layout += ", optimizer divided among the replicas"
    runs = [f"{len(list(same))} x {size}" for size, same in itertools.groupby(summary["microbatch_sizes"][0])]
    source = "measured" if deployment.is_measured else "estimated"

    lines = [
        f"{deployment.model} on {deployment.world_size} ranks: {layout}",
        f"A batch of {summary['batch_size']} gives a replica microbatches of {' and '.join(runs)} rows.",
        f"Planned at {deployment.predicted_seconds:.3g} s a step, from {source} costs.",
        f"A rank needs up to {describe_bytes(summary['memory_bytes'])}.",
    ]
    for index, stage in enumerate(summary["stages"]):
        lines += ["", *_stage_lines(index, stage)]
    lines += ["", *_timeline(deployment, summary)]
    return "\n".join(lines)


def _stage_lines(index: int, stage: dict[str, Any]) -> list[str]:
    passes = f"{stage['forward_seconds'] * 1e3:,.1f} ms forward, {stage['backward_seconds'] * 1e3:,.1f} ms backward"
    modules = " > ".join(_outline(stage["modules"]))
    label = "  modules     "
    return [
        f"Stage {index}, on ranks {', '.join(map(str, stage['ranks']))}",
        f"  parameters  {stage['parameter_count']:,} in {len(stage['parameters'])} tensors",
        f"  memory      {describe_bytes(stage['memory_bytes'])}",
        f"  microbatch  {describe_bytes(stage['input_bytes'])} in, {passes}",
        textwrap.fill(modules, _TEXT_WIDTH, initial_indent=label, subsequent_indent=" " * len(label)),
    ]


def _outline(modules: list[str]) -> list[str]:
    """List the modules in order, with those inside one numbered block shown as a range: 'blocks.0.[norm .. down]'."""

    def block_of(name: str) -> str:
        match = _NUMBERED_BLOCK.match(name)
        return match[0] if match else name

    outline = []
    for block, group in itertools.groupby(modules, block_of):
        inside = [name.removeprefix(block) for name in group]
        if len(inside) > 1:
            outline.append(f"{block}[{inside[0]} .. {inside[-1]}]")
        else:
            outline.append(block + inside[0] or "(model)")
    return outline


def _timeline(deployment: Deployment, summary: dict[str, Any]) -> list[str]:
    count = len(summary["microbatch_sizes"][0])
    seconds = [
        ChunkSeconds(stage["forward_seconds"], stage["backward_seconds"], stage["deferred_seconds"])
        for stage in summary["stages"]
    ]
    timelines = simulate(deployment.schedule, deployment.num_stages, min(count, _MOST_DRAWN), seconds)
    total_seconds = max(timeline[-1].end for timeline in timelines)
    columns_per_second = _TIMELINE_WIDTH / (total_seconds or 1)

    cut_short = f", the first {_MOST_DRAWN} only" if count > _MOST_DRAWN else ""
    deferred = "capitals: weights' gradients, " if is_zero_bubble(deployment.schedule) else ""
    lines = [f"Timeline (digits: forward passes, letters: backward passes, {deferred}dots: idle{cut_short})"]
    for stage, timeline in enumerate(timelines):
        row = ["."] * _TIMELINE_WIDTH
        for task, start, end in timeline:
            for column in range(round(start * columns_per_second), round(end * columns_per_second)):
                row[column] = _mark_of(task)
        lines.append(f"  rank {stage:<3} {''.join(row)}")
    return lines


def _mark_of(task: Task) -> str:
    marks = _BACKWARD_MARKS if task.is_backward else _FORWARD_MARKS
    mark = marks[task.microbatch % len(marks)]
    return mark.upper() if task.is_for_weights else mark
