"""All that `accel compare` prints."""

from collections.abc import Sequence

from accel.experiment.compare.runs import RunSummary
from accel.experiment.compare.tables import config_table, metrics_table
from accel.experiment.compare.terminal_plot import plot_in_text


def describe_runs(runs: Sequence[RunSummary], plot_width: int | None) -> str:
    """Without a `plot_width`, the curves are left out."""
    sections = ["\n".join(f"{run.letter}: {run.name}" for run in runs)]
    if len(runs) > 1:
        sections.append(config_table(runs))
    sections.append(metrics_table(runs))

    plots = {
        "training loss": {run.letter: run.training_loss for run in runs},
        "validation loss": {run.letter: run.validation_loss for run in runs},
    }
    for title, curves in plots.items():
        if plot_width and any(curves.values()):
            sections.append(plot_in_text(title, curves, plot_width))
    return "\n\n".join(sections)
