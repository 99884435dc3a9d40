"""`accel compare`: the configs, metrics and loss curves of several runs, side by side."""

import json
import logging
import os
import re
import string
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from rich.cells import cell_len

from accel.common.arithmetic import ceil_div
from accel.common.config.loading import flatten
from accel.common.data_warnings import counted
from accel.common.errors import ConfigurationError
from accel.common.storage import outputs
from accel.common.storage.files import read_json

logger = logging.getLogger(__name__)

Curve = dict[int, float]
"""A loss, or another metric, for each step that has one."""

LETTERS = string.ascii_uppercase
_LARGEST_NUMBER = 1e100

_ABSENT = "-"
_RANK_MEMORY = re.compile(r"(peak|training)_(worker|gpu)_\d+_memory_MB")

_HEIGHT = 14
_MIN_WIDTH = 30
_SEVERAL = "*"

_FORMATS = ("png", "svg")
_PANELS_IN_A_ROW = 3
_MAX_POINTS = 1000
_MAX_MARKED_POINTS = 30
_LONGEST_NAME = 90
_COLOURS = 10  # in matplotlib's default cycle
# Runs that are equal lie on top of each other, and only their dashes show that both are there.
_DASHES = ("-", "--", "-.", ":")
_STYLE = {
    "text.parse_math": False,  # a run's name may have dollar signs
    "svg.fonttype": "none",  # text stays text, and is not drawn as outlines
    "svg.hashsalt": "accel",  # the same runs give the same file
}


# Reading a run's folder. The run may be under way, or may have crashed.


@dataclass(frozen=True)
class RunSummary:
    letter: str
    """Stands for the run in tables and plots."""
    name: str
    """Its path, safe to show."""
    config: dict[str, Any]
    metrics: dict[str, Any]
    training_loss: Curve
    validation_curves: dict[str, Curve]
    """By metric: the loss, each named set's loss, and the metrics that pick the best weights."""
    sources: list[Path]
    """The files that were read."""


def read_runs(folders: Sequence[str | os.PathLike[str]]) -> list[RunSummary]:
    if len(folders) > len(LETTERS):
        raise ConfigurationError(f"At most {len(LETTERS)} runs can be compared at once, not {len(folders)}.")
    return [_read_run(letter, Path(folder)) for letter, folder in zip(LETTERS, folders, strict=False)]


def printable(text: str) -> str:
    """Escape each character that could control a terminal, break a line, or corrupt an SVG file."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _read_run(letter: str, folder: Path) -> RunSummary:
    name = printable(str(folder))
    if not os.path.isfile(folder / "run.json"):
        cause = "it has no run.json" if os.path.isdir(folder) else "there is no such folder"
        raise ConfigurationError(f"{name}: is not the folder of an accel run: {cause}.")
    config = folder / "config.json"
    metrics = folder / "metrics.json"
    steps = folder / "steps.jsonl"
    validations = folder / "validations.jsonl"
    epochs = sorted(folder.glob("metrics_epoch_*.json"))

    training_loss = _curve(_read_lines(steps), "step", "loss")
    settings = _read_object(config)
    by_step = list(_read_lines(validations))
    by_epoch = list(map(_read_object, epochs))
    curves = {
        metric: _curve(by_step, "step", metric) or _curve(by_epoch, "steps", f"validation_{metric}")
        for metric in _plotted_metrics(settings)
    }
    # A resumed run has dropped the steps after its checkpoint, but not yet their epochs' files.
    last_step = max(training_loss, default=0)
    return RunSummary(
        letter=letter,
        name=name,
        config=settings,
        metrics=_read_object(metrics),
        training_loss=training_loss,
        validation_curves={
            metric: {step: value for step, value in curve.items() if step <= last_step}
            for metric, curve in curves.items()
        },
        sources=[folder / "run.json", config, metrics, steps, validations, *epochs],
    )


def _plotted_metrics(config: dict[str, Any]) -> list[str]:
    sets = config.get("validation_data_path")
    losses = ["loss", *(f"{name}_loss" for name in (sets if isinstance(sets, dict) else ()))]
    signed = [str(value) for key, value in flatten(config) if key.startswith("trainer.validation_metric")]
    is_rewarded = any(key.startswith("model.rewards") for key, _ in flatten(config))
    return list(dict.fromkeys([*losses, *["reward"] * is_rewarded, *(name[1:] for name in signed)]))


def _read_object(path: Path) -> dict[str, Any]:
    data = read_json(path) if path.exists() else {}
    if not isinstance(data, dict):
        raise ConfigurationError(f"{printable(str(path))}: must hold a JSON object ({{...}}).")
    return data


def _read_lines(path: Path) -> Iterator[dict[str, Any]]:
    if not path.exists():
        return
    damaged = []
    try:
        with open(path, "rb") as file:
            for number, line in enumerate(file, 1):
                if (entry := _parse(line)) is not None:
                    yield entry
                elif line.strip() and line.endswith(b"\n"):  # a last line without its end is still being written
                    damaged.append(number)
    except OSError as error:
        raise ConfigurationError(f"{printable(str(path))}: can't be read: {error.strerror}.") from None
    if damaged:
        lines = counted(len(damaged), "damaged line")
        logger.warning("%s: leaving out %s, starting at line %d.", printable(str(path)), lines, damaged[0])


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return entry if isinstance(entry, dict) else None


def _curve(entries: Iterable[dict[str, Any]], step_key: str, loss_key: str) -> Curve:
    points = ((entry.get(step_key), entry.get(loss_key)) for entry in entries)
    numbers: list[Any] = [point for point in points if all(map(_is_plottable, point))]
    return {int(step): float(loss) for step, loss in sorted(numbers)}


def _is_plottable(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < _LARGEST_NUMBER  # false for NaN too


# Configs and metrics side by side, as plain text.


def config_table(runs: Sequence[RunSummary]) -> str:
    """Return a table of the config keys that differ."""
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
    rows = [[name, *(rounded(figures.get(name)) for figures in metrics)] for name in names]
    return _table("metric", runs, rows)


def _config_keys(config: dict[str, Any]) -> dict[str, Any]:
    """Flatten the config, so that `{type: 'x'}` and its short form `'x'` compare equal."""
    return {key.removesuffix(".type"): value for key, value in flatten(config) if key}


def _with_peak_memory(metrics: dict[str, Any]) -> dict[str, Any]:
    """Replace the per-rank memory metrics, which would fill the screen, by their maximum."""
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


def rounded(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return value if isinstance(value, str) else _exact(value)


def _table(title: str, runs: Sequence[RunSummary], rows: list[list[str]]) -> str:
    return format_table([title, *(run.letter for run in runs)], rows)


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Format a table without truncating or wrapping: two paths may differ anywhere."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])

    lines = []
    for row in cells:
        padded = [cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(padded).rstrip())
    return "\n".join(lines)


# Loss curves in plain characters, which read the same in a terminal, a log file and an e-mail.


def plot_in_text(title: str, curves: Mapping[str, Curve], width: int) -> str:
    """Draw each curve with its key, a single character. At least one must have a point."""
    first_step = min(min(curve) for curve in curves.values() if curve)
    last_step = max(max(curve) for curve in curves.values() if curve)
    label_width = 10
    columns = max(width - label_width - 2, _MIN_WIDTH)
    lines = {mark: _by_column(curve, first_step, last_step, columns) for mark, curve in curves.items() if curve}
    highest = max(loss for line in lines.values() for loss in line.values())
    lowest = min(loss for line in lines.values() for loss in line.values())
    loss_per_row = (highest - lowest) / (_HEIGHT - 1)

    grid = [[" "] * columns for _ in range(_HEIGHT if loss_per_row else 1)]
    for mark, line in lines.items():
        for column, loss in line.items():
            cells = grid[round((highest - loss) / (loss_per_row or 1))]
            cells[column] = mark if cells[column] == " " else _SEVERAL

    has_overlap = any(_SEVERAL in cells for cells in grid)
    text = [title + (f" ({_SEVERAL} is several runs)" if has_overlap else "")]
    for row, cells in enumerate(grid):
        is_labelled = row in (0, _HEIGHT // 2, _HEIGHT - 1)
        label = f"{highest - row * loss_per_row:.4g}" if is_labelled else ""
        text.append(f"{label:>{label_width}} |{''.join(cells)}".rstrip())
    text.append(f"{'':>{label_width}} +{'-' * columns}")
    left = f"{first_step:,}"
    right = f"{last_step:,}" if last_step > first_step else ""
    text.append(f"{'step':>{label_width}}  {left}{right:>{max(columns - len(left), 0)}}".rstrip())
    return "\n".join(text)


def _by_column(curve: Curve, first_step: int, last_step: int, columns: int) -> dict[int, float]:
    """Return each column's mean loss, interpolating linearly across columns that have no step."""
    losses: dict[int, list[float]] = {}
    for step, loss in curve.items():
        column = round((step - first_step) / max(last_step - first_step, 1) * (columns - 1))
        losses.setdefault(column, []).append(loss)
    filled = sorted(losses)
    covered = range(filled[0], filled[-1] + 1)
    line = np.interp(covered, filled, [fmean(losses[column]) for column in filled])
    return dict(zip(covered, line.tolist(), strict=True))


# The printed report.


def describe_runs(runs: Sequence[RunSummary], plot_width: int | None) -> str:
    """Return the text that `accel compare` prints. Without a `plot_width`, the curves are left out."""
    sections = ["\n".join(f"{run.letter}: {run.name}" for run in runs)]
    if len(runs) > 1:
        sections.append(config_table(runs))
    sections.append(metrics_table(runs))
    if plot_width:
        sections += [plot_in_text(title, curves, plot_width) for title, curves in _panels(runs).items()]
    return "\n\n".join(sections)


def _panels(runs: Sequence[RunSummary]) -> dict[str, dict[str, Curve]]:
    """Return the plots that have any points, by title. Each has a curve for each run, by its letter."""
    panels = {"training loss": {run.letter: run.training_loss for run in runs}}
    for metric in dict.fromkeys(metric for run in runs for metric in run.validation_curves):
        panels[f"validation {printable(metric)}"] = {run.letter: run.validation_curves.get(metric, {}) for run in runs}
    return {title: curves for title, curves in panels.items() if any(curves.values())}


# Loss curves as a PNG or SVG file.


def write_figure(runs: Sequence[RunSummary], path: str | os.PathLike[str]) -> None:
    format = Path(path).suffix.lower().removeprefix(".")
    if format not in _FORMATS:
        raise ConfigurationError(f"{path}: a plot's name must end in .png or .svg.")
    if not any(run.training_loss for run in runs):
        raise ConfigurationError(f"{path}: there is nothing to plot, since none of the runs has taken a step.")
    target = outputs.claim(path, outputs.PLOT, [source for run in runs for source in run.sources])
    try:
        import matplotlib.style
    except ImportError:
        raise ConfigurationError("--plot needs matplotlib: install accel's extra 'results'.") from None

    # The default style comes first, since the user's own settings may send all text through TeX.
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        figure = _draw(runs)
        with outputs.hashed_output(target, outputs.PLOT) as file:
            figure.savefig(file, format=format, dpi=150, bbox_inches="tight", metadata={"Date": None})
    if format == "png" and any("missing from" in str(warning.message) for warning in caught):
        logger.warning("%s: the font lacks some characters of the runs' names. An SVG file would show them.", path)


def _draw(runs: Sequence[RunSummary]) -> Any:
    from matplotlib.figure import Figure  # not pyplot, which would look for a display
    from matplotlib.ticker import MaxNLocator

    panels = _panels(runs)
    columns = min(len(panels), _PANELS_IN_A_ROW)
    rows = ceil_div(len(panels), columns)
    figure = Figure(figsize=(6 * columns, 4 * rows), layout="constrained")

    for place, (title, curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, place, sharex=figure.axes[0] if figure.axes else None)
        for number, curve in enumerate(curves.values()):
            steps, losses = _downsampled(curve)
            marker = "o" if len(steps) <= _MAX_MARKED_POINTS else ""
            dashes = _DASHES[number % len(_DASHES)]
            axes.plot(steps, losses, color=f"C{number % _COLOURS}", linestyle=dashes, marker=marker, markersize=3)
        axes.set(xlabel="step", ylabel=title)
        axes.xaxis.set_major_locator(MaxNLocator(nbins=6, integer=True))
        axes.grid(alpha=0.3)
    labels = [f"{run.letter}: {_shortened(run.name)}" for run in runs]
    figure.legend(figure.axes[0].lines, labels, loc="upper center", bbox_to_anchor=(0.5, 0), frameon=False)
    return figure


def _downsampled(curve: Curve) -> tuple[list[float], list[float]]:
    """Downsample a long curve to at most `_MAX_POINTS` points, by averaging over windows of steps."""
    points = list(curve.items())
    size = max(ceil_div(len(points), _MAX_POINTS), 1)
    windows = [points[start : start + size] for start in range(0, len(points), size)]
    steps = [fmean(step for step, _ in window) for window in windows]
    losses = [fmean(loss for _, loss in window) for window in windows]
    return steps, losses


def _shortened(name: str) -> str:
    """Truncate a path from the left, since paths differ at their ends."""
    return name if len(name) <= _LONGEST_NAME else "..." + name[-_LONGEST_NAME:]
