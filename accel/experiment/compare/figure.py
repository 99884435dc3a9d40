"""Loss curves as a PNG or SVG file."""

import logging
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from accel.common import outputs
from accel.common.arithmetic import ceil_div
from accel.common.errors import ConfigurationError
from accel.experiment.compare.runs import Curve, RunSummary

logger = logging.getLogger(__name__)

_FORMATS = ("png", "svg")
_MOST_POINTS = 1000
_MOST_MARKED_POINTS = 30
_LONGEST_NAME = 90
_COLOURS = 10  # in matplotlib's default cycle
# Runs that are equal lie on top of each other, and only their dashes show that both are there.
_DASHES = ("-", "--", "-.", ":")
_STYLE = {
    "text.parse_math": False,  # a run's name may have dollar signs
    "svg.fonttype": "none",  # text stays text, and is not drawn as outlines
    "svg.hashsalt": "accel",  # the same runs give the same file
}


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
        with outputs.receipted_file(target, outputs.PLOT) as file:
            figure.savefig(file, format=format, dpi=150, bbox_inches="tight", metadata={"Date": None})
    if format == "png" and any("missing from" in str(warning.message) for warning in caught):
        logger.warning("%s: the font lacks some characters of the runs' names. An SVG file would show them.", path)


def _draw(runs: Sequence[RunSummary]) -> Any:
    from matplotlib.figure import Figure  # not pyplot, which would look for a display
    from matplotlib.ticker import MaxNLocator

    panels = {"training loss": [run.training_loss for run in runs]}
    if any(run.validation_loss for run in runs):
        panels["validation loss"] = [run.validation_loss for run in runs]
    figure = Figure(figsize=(6 * len(panels), 4), layout="constrained")
    all_axes = figure.subplots(1, len(panels), sharex=True, squeeze=False)[0]

    for axes, (title, curves) in zip(all_axes, panels.items(), strict=True):
        for number, curve in enumerate(curves):
            steps, losses = _thinned(curve)
            marker = "o" if len(steps) <= _MOST_MARKED_POINTS else ""
            dashes = _DASHES[number % len(_DASHES)]
            axes.plot(steps, losses, color=f"C{number % _COLOURS}", linestyle=dashes, marker=marker, markersize=3)
        axes.set(xlabel="step", ylabel=title)
        axes.xaxis.set_major_locator(MaxNLocator(nbins=6, integer=True))
        axes.grid(alpha=0.3)
    labels = [f"{run.letter}: {_shortened(run.name)}" for run in runs]
    figure.legend(all_axes[0].lines, labels, loc="upper center", bbox_to_anchor=(0.5, 0), frameon=False)
    return figure


def _thinned(curve: Curve) -> tuple[list[float], list[float]]:
    """Of a long run, the means over stretches of steps."""
    points = list(curve.items())
    size = max(ceil_div(len(points), _MOST_POINTS), 1)
    stretches = [points[start : start + size] for start in range(0, len(points), size)]
    steps = [fmean(step for step, _ in stretch) for stretch in stretches]
    losses = [fmean(loss for _, loss in stretch) for stretch in stretches]
    return steps, losses


def _shortened(name: str) -> str:
    """Paths differ at their ends."""
    return name if len(name) <= _LONGEST_NAME else "..." + name[-_LONGEST_NAME:]
