"""A sweep's results: each setting's mean and spread over seeds, and the best run, as text and as JSON."""

import json
import math
from collections import defaultdict
from dataclasses import asdict, dataclass
from statistics import fmean, stdev
from typing import Any

from accel.tools.compare import format_table, printable
from accel.tools.sweep.grid import SEED_KEYS, short_keys, spelt

FORMAT_VERSION = 1
_VALIDATION = "best_validation_"
_TRAINING_LOSS = "training_loss"


@dataclass(frozen=True)
class Result:
    """What has become of one point."""

    folder: str
    values: dict[str, Any]
    state: str
    error: str | None
    metrics: dict[str, Any]
    """Empty unless it has finished."""


@dataclass(frozen=True)
class Spread:
    mean: float | None
    """None if any of the runs has no number, as after a NaN: the mean of the others would flatter the setting."""
    std: float | None
    """The sample standard deviation, which takes two runs."""

    @staticmethod
    def of(numbers: list[Any]) -> "Spread":
        if not numbers or not all(map(_is_number, numbers)):
            return Spread(None, None)
        return Spread(fmean(numbers), stdev(numbers) if len(numbers) > 1 else None)

    def __str__(self) -> str:
        if self.mean is None:
            return "-"
        return f"{self.mean:.5g}" + ("" if self.std is None else f" +/- {self.std:.2g}")


@dataclass(frozen=True)
class Setting:
    """The points that differ only in their seeds."""

    values: dict[str, Any]
    runs: int
    finished: int
    metrics: dict[str, Spread]


@dataclass(frozen=True)
class Table:
    ranked_by: list[str]
    """Names in `metrics.json`, each after its sign. Their sum decides."""
    best: Result | None
    settings: list[Setting]
    """The best first. Those with unfinished runs come last."""
    runs: list[Result]

    def as_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    def as_text(self, width: int) -> str:
        """Show the metrics that decide, and as many of the others as fit into `width` columns."""
        keys = short_keys(self.settings[0].values)
        header = [*keys.values(), "runs"]
        rows = [[*map(spelt, each.values.values()), f"{each.finished}/{each.runs}"] for each in self.settings]
        deciding = [signed[1:] for signed in self.ranked_by]
        for name in self.settings[0].metrics:
            wider_header = [*header, name.removeprefix(_VALIDATION)]
            wider = [[*row, str(each.metrics[name])] for row, each in zip(rows, self.settings, strict=True)]
            if name not in deciding and max(map(len, format_table(wider_header, wider).splitlines())) > width:
                break
            header, rows = wider_header, wider

        notes = [f"{run.folder}: {run.error or run.state}" for run in self.runs if run.state not in ("finished", "new")]
        if self.best:
            scores = (f"{name.removeprefix(_VALIDATION)} {self.best.metrics[name]:.5g}" for name in deciding)
            notes.append(f"Best run: {self.best.folder} ({', '.join(scores)})")
        return "\n".join([format_table(header, rows), "", *map(printable, notes)]).rstrip()


def tabulate(runs: list[Result], validation_metric: list[str] | None, usual_metric: str = "-loss") -> Table:
    """Rank by the validation metric at each run's best weights, or without validation by the usual one in training."""
    prefix = _VALIDATION if validation_metric else "training_"
    ranked_by = [signed[0] + prefix + signed[1:] for signed in validation_metric or [usual_metric]]
    figures = (name for run in runs for name, value in run.metrics.items() if _is_number(value))
    scores = [name for name in figures if name.startswith((_VALIDATION, "test_"))]
    # The deciding metric on the other sets comes next: its name has the same ending.
    endings = ["_" + ranked_by[0].split("_", count)[-1] for count in range(1, ranked_by[0].count("_") + 1)]
    scores.sort(key=lambda name: -sum(map(name.endswith, endings)))
    names = dict.fromkeys([*(signed[1:] for signed in ranked_by), *scores, _TRAINING_LOSS])

    def score(metrics: dict[str, Any]) -> float:
        if not all(_is_number(metrics.get(signed[1:])) for signed in ranked_by):
            return -math.inf
        return float(sum(metrics[signed[1:]] * (1 if signed[0] == "+" else -1) for signed in ranked_by))

    groups = defaultdict(list)
    for run in runs:
        groups[json.dumps({key: value for key, value in run.values.items() if key not in SEED_KEYS})].append(run)
    settings = []
    for values, group in groups.items():
        finished = [run for run in group if run.state == "finished"]
        spreads = {name: Spread.of([run.metrics.get(name) for run in finished]) for name in names}
        settings.append(Setting(json.loads(values), len(group), len(finished), spreads))
    settings.sort(key=lambda each: (each.finished < each.runs, -score({n: s.mean for n, s in each.metrics.items()})))
    scored = [run for run in runs if score(run.metrics) > -math.inf]
    return Table(ranked_by, max(scored, key=lambda run: score(run.metrics), default=None), settings, runs)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
