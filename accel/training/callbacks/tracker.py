"""What the callbacks for experiment trackers share: which figures are sent when, and going on after a resume."""

import importlib.util
import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

from pydantic import PositiveInt

from accel.common.config import flatten
from accel.common.errors import ConfigurationError
from accel.common.files import read_json
from accel.common.randomness import preserved_randomness
from accel.training.callbacks.base import TrainerCallback, TrainerView

logger = logging.getLogger(__name__)

_OF_A_STEP = {"batch_loss": "loss", "grad_norm": "grad_norm", "lr": "lr", "tokens": "tokens"}


class Tracker(TrainerCallback):
    """Only the first rank talks to the tracker. A subclass writes `open`, `send` and `close`."""

    only_reports = True
    package: ClassVar[str]

    def __init__(self, serialization_dir: str = "", summary_interval: PositiveInt = 1) -> None:
        super().__init__(serialization_dir)
        if not importlib.util.find_spec(self.package):
            raise ConfigurationError(f"the '{self.package}' callback needs accel's extra of that name.")
        self.run_id: str | None = None
        """The tracker's name for this run. It is in every checkpoint."""
        self._interval = summary_interval
        self._is_open = False
        self._has_warned = False

    def open(self, config: dict[str, Any]) -> str:
        """Go on with the tracked run `run_id`, or start one if that is unset. Returns its id."""
        raise NotImplementedError

    def send(self, figures: dict[str, float], step: int) -> None:
        raise NotImplementedError

    def close(self, failure: BaseException | None) -> None:
        raise NotImplementedError

    def on_start(self, trainer: TrainerView, is_primary: bool = True, **kwargs: Any) -> None:
        if not is_primary:
            return
        try:
            with preserved_randomness(trainer.wrapped.device):  # a client may draw its ids and names from them
                self.run_id = self.open(self._config())
        except Exception as error:  # each client has errors of its own
            raise ConfigurationError(f"trainer.callbacks: {self.package} can't start its run: {error}") from None
        self._is_open = True

    def on_batch(self, trainer: TrainerView, *args: Any, **call: Any) -> None:
        if call["is_training"] and trainer.progress.step % self._interval == 0:
            self._report("train", {name: call["batch_metrics"][key] for key, name in _OF_A_STEP.items()}, trainer)

    def on_validation(self, trainer: TrainerView, metrics: dict[str, Any], *args: Any, **call: Any) -> None:
        self._report("validation", metrics, trainer)

    def on_epoch(self, trainer: TrainerView, *args: Any, **call: Any) -> None:
        self._report("epoch", trainer.progress.latest["training"], trainer)

    def on_end(self, trainer: TrainerView, metrics: dict[str, Any], *args: Any, **call: Any) -> None:
        failure = sys.exception()  # this hook runs while it passes
        if failure is None:
            self._report("final", metrics, trainer)
        if self._is_open:
            self._is_open = False
            with self._surviving():
                self.close(failure)

    def state_dict(self) -> dict[str, Any]:
        return {"run_id": self.run_id}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.run_id = state_dict["run_id"]

    def _config(self) -> dict[str, Any]:
        """By dotted keys. A trainer that was made by hand has none."""
        path = Path(self.serialization_dir, "config.json")
        return dict(flatten(read_json(path))) if path.exists() else {}

    def _report(self, group: str, metrics: Mapping[str, Any], trainer: TrainerView) -> None:
        if self._is_open:
            figures = {f"{group}/{name}": value for name, value in metrics.items() if isinstance(value, int | float)}
            with self._surviving():
                self.send(figures, trainer.progress.step)

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        """A tracker that is down is not worth a run."""
        try:
            yield
        except Exception as error:
            if not self._has_warned:
                logger.warning("%s failed, so its curves may have gaps: %s", self.package, error)
            self._has_warned = True
