"""Loss curves in plain characters, which read the same in a terminal, a log file and an e-mail."""

from collections.abc import Mapping
from itertools import pairwise
from statistics import fmean

from accel.experiment.compare.runs import Curve

_HEIGHT = 14
_LEAST_WIDTH = 30
_SEVERAL = "*"


def plot_in_text(title: str, curves: Mapping[str, Curve], width: int) -> str:
    """Each curve is drawn with its key, a single character. At least one must have a point."""
    first_step = min(min(curve) for curve in curves.values() if curve)
    last_step = max(max(curve) for curve in curves.values() if curve)
    label_width = 10
    columns = max(width - label_width - 2, _LEAST_WIDTH)
    lines = {mark: _by_column(curve, first_step, last_step, columns) for mark, curve in curves.items()}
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
    """The mean of the steps that fall into each column, and a straight line across columns that get none."""
    losses: dict[int, list[float]] = {}
    for step, loss in curve.items():
        column = round((step - first_step) / max(last_step - first_step, 1) * (columns - 1))
        losses.setdefault(column, []).append(loss)
    means = {column: fmean(losses[column]) for column in sorted(losses)}

    line = dict(means)
    for left, right in pairwise(means):
        slope = (means[right] - means[left]) / (right - left)
        line |= {column: means[left] + slope * (column - left) for column in range(left + 1, right)}
    return line
