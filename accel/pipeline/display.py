"""Showing a deployment."""

import itertools
import json
import os
import re
import textwrap
from typing import Any

from accel.common.errors import ConfigurationError
from accel.pipeline.deployment import Deployment
from accel.pipeline.schedules import in_flight, simulate

_TIMELINE_WIDTH = 96
_MOST_DRAWN = 64


def show_deployment(path: str | os.PathLike[str], batch_size: int, as_json: bool = False) -> None:
    """Print each stage's subgraph, ranks, parameters, memory and microbatches, for a global batch of that many rows."""
    if batch_size < 1:
        raise ConfigurationError(f"The batch size must be at least 1, not {batch_size}.")
    deployment = Deployment.read(path)
    summary = summarize(deployment, batch_size)
    print(json.dumps(summary, indent=2) if as_json else _as_text(deployment, summary))


def summarize(deployment: Deployment, batch_size: int) -> dict[str, Any]:
    sizes = [_split(rows, min(rows, deployment.num_microbatches)) for rows in _split(batch_size, deployment.replicas)]
    scale, count, stages = sizes[0][0] / deployment.microbatch_rows, len(sizes[0]), []
    for index, chunk in enumerate(deployment.chunks):
        alive = 1 if deployment.recompute else in_flight(deployment.schedule, deployment.num_stages, count, index)
        edges = chunk.input_bytes + sum(later.input_bytes for later in deployment.chunks[index + 1 : index + 2])
        stage = {
            "ranks": deployment.ranks_of(index % deployment.num_stages),
            "modules": chunk.modules,
            "operations": chunk.operations,
            "parameters": chunk.parameters,
            "parameter_count": chunk.parameter_count,
            "memory_bytes": round(chunk.state_bytes + scale * (alive * chunk.activation_bytes + count * edges)),
            "input_bytes": round(scale * chunk.input_bytes),
            "forward_seconds": scale * chunk.forward_seconds,
            "backward_seconds": scale * (chunk.backward_seconds + deployment.recompute * chunk.forward_seconds),
        }
        stages.append(stage)
    return {
        **deployment.model_dump(include={"model", "world_size", "num_stages", "schedule", "recompute"}),
        "replicas": deployment.replicas,
        "predicted_seconds": deployment.predicted_seconds,
        "is_measured": deployment.is_measured,
        "batch_size": batch_size,
        "microbatch_sizes": sizes,
        "stages": stages,
    }


def _split(total: int, parts: int) -> list[int]:
    return [total // parts + (index < total % parts) for index in range(parts)]


def _as_text(deployment: Deployment, summary: dict[str, Any]) -> str:
    runs = [f"{len(list(same))} x {size}" for size, same in itertools.groupby(summary["microbatch_sizes"][0])]
    lines = [
        f"{deployment.model} on {deployment.world_size} ranks: {deployment.num_stages} stages x {deployment.replicas} "
        f"replicas, schedule {deployment.schedule}" + ", recomputing" * deployment.recompute,
        f"A batch of {summary['batch_size']} gives a replica microbatches of {' and '.join(runs)} rows.",
        f"Planned at {deployment.predicted_seconds:.3g} s a step, "
        f"from {'measured' if deployment.is_measured else 'estimated'} costs.",
    ]
    for index, stage in enumerate(summary["stages"]):
        subgraph = " > ".join(_outline(stage["modules"]))
        lines += [
            f"\nStage {index}, on ranks {', '.join(map(str, stage['ranks']))}",
            f"  parameters  {stage['parameter_count']:,} in {len(stage['parameters'])} tensors",
            f"  memory      {stage['memory_bytes'] / 2**20:,.1f} MB",
            f"  microbatch  {stage['input_bytes'] / 2**20:,.2f} MB in, "
            f"{stage['forward_seconds'] * 1e3:,.1f} ms forward, "
            f"{stage['backward_seconds'] * 1e3:,.1f} ms backward",
            textwrap.fill(
                f"{subgraph} ({len(stage['operations'])} operations)",
                110,
                initial_indent="  subgraph    ",
                subsequent_indent=" " * 14,
            ),
        ]
    return "\n".join([*lines, "", *_timeline(deployment, summary)])


def _outline(modules: list[str]) -> list[str]:
    """Modules in order, with those inside one numbered block shown as a range."""
    outline = []
    for block, group in itertools.groupby(modules, lambda name: (re.match(r".*?\.\d+\.|.*", name) or [""])[0]):
        inside = [name.removeprefix(block) for name in group]
        outline.append(f"{block}[{inside[0]} .. {inside[-1]}]" if len(inside) > 1 else (block + inside[0]) or "(model)")
    return outline


def _timeline(deployment: Deployment, summary: dict[str, Any]) -> list[str]:
    count = len(summary["microbatch_sizes"][0])
    seconds = [(stage["forward_seconds"], stage["backward_seconds"]) for stage in summary["stages"]]
    stages = simulate(deployment.schedule, deployment.num_stages, min(count, _MOST_DRAWN), seconds)
    scale = _TIMELINE_WIDTH / (max(line[-1][2] for line in stages) or 1)
    cut_short = f", the first {_MOST_DRAWN} only" * (count > _MOST_DRAWN)
    lines = [f"Timeline (digits: forward passes, letters: backward passes, dots: idle{cut_short})"]
    for stage, tasks in enumerate(stages):
        row = ["."] * _TIMELINE_WIDTH
        for task, start, end in tasks:
            for column in range(round(start * scale), round(end * scale)):
                row[column] = ("abcdefghij" if task.is_backward else "0123456789")[task.microbatch % 10]
        lines.append(f"  rank {stage:<3} {''.join(row)}")
    return lines
