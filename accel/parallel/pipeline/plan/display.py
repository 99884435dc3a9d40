"""Showing a deployment."""

import itertools
import json
import os
import re
import textwrap
from typing import Any

from accel.common.errors import ConfigurationError
from accel.parallel.pipeline.plan.deployment import Deployment
from accel.parallel.pipeline.plan.schedules import ChunkSeconds, Task, is_zero_bubble, simulate

_TEXT_WIDTH = 110
_TIMELINE_WIDTH = 96
_MOST_DRAWN = 64
_FORWARD_MARKS = "0123456789"
_BACKWARD_MARKS = "abcdefghij"
_NUMBERED_BLOCK = re.compile(r".*?\.\d+\.")


def show_deployment(path: str | os.PathLike[str], batch_size: int, as_json: bool = False) -> None:
    """Print each stage's subgraph, ranks, parameters, memory and microbatches, for a global batch of that many rows."""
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
        "batch_size": batch_size,
        "microbatch_sizes": sizes,
        "stages": [_summarize_chunk(deployment, index, count, rows) for index in range(len(deployment.chunks))],
    }


def _summarize_chunk(deployment: Deployment, index: int, count: int, rows: int) -> dict[str, Any]:
    chunk = deployment.chunks[index]
    scale = rows / deployment.microbatch_rows
    recomputing_seconds = chunk.forward_seconds if deployment.recompute else 0
    return {
        "ranks": deployment.ranks_of(index % deployment.num_stages),
        "modules": chunk.modules,
        "operations": chunk.operations,
        "parameters": chunk.parameters,
        "parameter_count": chunk.parameter_count,
        "memory_bytes": round(deployment.chunk_memory(index, count, rows)),
        "input_bytes": round(scale * chunk.input_bytes),
        "forward_seconds": scale * chunk.forward_seconds,
        "backward_seconds": scale * (chunk.backward_seconds + recomputing_seconds),
        "deferred_seconds": scale * chunk.deferred_seconds,
    }


def _split(total: int, parts: int) -> list[int]:
    """As evenly as can be, the larger parts first."""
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
    ]
    for index, stage in enumerate(summary["stages"]):
        lines += ["", *_stage_lines(index, stage)]
    lines += ["", *_timeline(deployment, summary)]
    return "\n".join(lines)


def _stage_lines(index: int, stage: dict[str, Any]) -> list[str]:
    passes = f"{stage['forward_seconds'] * 1e3:,.1f} ms forward, {stage['backward_seconds'] * 1e3:,.1f} ms backward"
    subgraph = f"{' > '.join(_outline(stage['modules']))} ({len(stage['operations'])} operations)"
    label = "  subgraph    "
    return [
        f"Stage {index}, on ranks {', '.join(map(str, stage['ranks']))}",
        f"  parameters  {stage['parameter_count']:,} in {len(stage['parameters'])} tensors",
        f"  memory      {stage['memory_bytes'] / 2**20:,.1f} MB",
        f"  microbatch  {stage['input_bytes'] / 2**20:,.2f} MB in, {passes}",
        textwrap.fill(subgraph, _TEXT_WIDTH, initial_indent=label, subsequent_indent=" " * len(label)),
    ]


def _outline(modules: list[str]) -> list[str]:
    """Modules in order, with those inside one numbered block shown as a range: 'blocks.0.[norm .. down]'."""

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
