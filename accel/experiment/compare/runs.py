"""What a run's folder says of it. The run may be under way, or may have crashed."""

import json
import logging
import math
import os
import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accel.common.errors import ConfigurationError
from accel.common.files import read_json
from accel.common.notices import counted

logger = logging.getLogger(__name__)

Curve = dict[int, float]
"""A loss for each step that has one."""

LETTERS = string.ascii_uppercase
_LARGEST_NUMBER = 1e100


@dataclass(frozen=True)
class RunSummary:
    letter: str
    """Stands for the run in tables and plots."""
    name: str
    """Its path, safe to show."""
    config: dict[str, Any]
    metrics: dict[str, Any]
    training_loss: Curve
    validation_loss: Curve
    sources: list[Path]
    """The files that were read."""


def read_runs(folders: Sequence[str | os.PathLike[str]]) -> list[RunSummary]:
    if len(folders) > len(LETTERS):
        raise ConfigurationError(f"At most {len(LETTERS)} runs can be compared at once, not {len(folders)}.")
    return [_read_run(letter, Path(folder)) for letter, folder in zip(LETTERS, folders, strict=False)]


def printable(text: str) -> str:
    """With an escape for each character that could steer a terminal, break a line, or spoil an SVG file."""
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
    validation_loss = _curve(_read_lines(validations), "step", "loss")
    if not validation_loss:
        validation_loss = _curve(map(_read_object, epochs), "steps", "validation_loss")
    # A resumed run has dropped the steps after its checkpoint, but not yet their epochs' files.
    last_step = max(training_loss, default=0)
    return RunSummary(
        letter=letter,
        name=name,
        config=_read_object(config),
        metrics=_read_object(metrics),
        training_loss=training_loss,
        validation_loss={step: loss for step, loss in validation_loss.items() if step <= last_step},
        sources=[folder / "run.json", config, metrics, steps, validations, *epochs],
    )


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


def _curve(entries: Iterator[dict[str, Any]], step_key: str, loss_key: str) -> Curve:
    points = ((entry.get(step_key), entry.get(loss_key)) for entry in entries)
    numbers: list[Any] = [point for point in points if all(map(_is_plottable, point))]
    return {int(step): float(loss) for step, loss in sorted(numbers)}


def _is_plottable(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < _LARGEST_NUMBER and math.isfinite(value)
