"""Configs and metrics side by side, as plain text."""

import json
import re
from collections.abc import Sequence
from typing import Any

from rich.cells import cell_len

from accel.common.config import flatten
from accel.experiment.compare.runs import RunSummary, printable

_ABSENT = "-"
_RANK_MEMORY = re.compile(r"(peak|training)_(worker|gpu)_\d+_memory_MB")


def config_table(runs: Sequence[RunSummary]) -> str:
    """The keys that differ."""
    configs = [_config_keys(run.config) for run in runs]
    keys = dict.fromkeys(key for config in configs for key in config)
    differing = [key for key in keys if any(config.get(key) != configs[0].get(key) for config in configs)]
    if not differing:
        return "The configs are the same."
    rows = [[key, *(_exact(config.get(key)) for config in configs)] for key in differing]
    return _table("config", runs, rows)


def metrics_table(runs: Sequence[RunSummary]) -> str:
    metrics = [_with_peak_memory(run.metrics) for run in runs]
    names = dict.fromkeys(name for figures in metrics for name, value in figures.items() if value is not None)
    if not names:
        return "There are no metrics yet."
    rows = [[name, *(_rounded(figures.get(name)) for figures in metrics)] for name in names]
    return _table("metric", runs, rows)


def _config_keys(config: dict[str, Any]) -> dict[str, Any]:
    """`{type: 'x'}` and its short form `'x'` come out the same."""
    return {key.removesuffix(".type"): value for key, value in flatten(config) if key}


def _with_peak_memory(metrics: dict[str, Any]) -> dict[str, Any]:
    """A row for each rank would fill the screen, so only the largest is kept."""
    kept: dict[str, Any] = {}
    for name, value in metrics.items():
        match = _RANK_MEMORY.fullmatch(name)
        if match and isinstance(value, int | float):
            peak = f"peak_{match[2]}_memory_MB"
            kept[peak] = max(kept.get(peak, 0), value)
        else:
            kept[name] = value
    return kept


def _exact(value: Any) -> str:
    return _ABSENT if value is None else json.dumps(value, ensure_ascii=False)


def _rounded(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return value if isinstance(value, str) else _exact(value)


def _table(title: str, runs: Sequence[RunSummary], rows: list[list[str]]) -> str:
    """Nothing is cut or wrapped: the difference between two paths may be anywhere in them."""
    header = [title, *(run.letter for run in runs)]
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])

    lines = []
    for row in cells:
        padded = [cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(padded).rstrip())
    return "\n".join(lines)
