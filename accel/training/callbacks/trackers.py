"""Callbacks that send a run's curves to MLflow, Weights & Biases or TensorBoard."""

import importlib.util
import json
import logging
import os
import re
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

from pydantic import PositiveInt

from accel.common.config.loading import flatten
from accel.common.errors import ConfigurationError, Preempted
from accel.common.randomness import preserved_randomness
from accel.common.storage.files import read_json
from accel.training.callbacks.base import TrainerCallback, TrainerView

logger = logging.getLogger(__name__)


_STEP_METRICS = {"batch_loss": "loss", "grad_norm": "grad_norm", "lr": "lr", "tokens": "tokens"}

# MLflow refuses a whole batch for one name with another character, or one value that is too long.
_NOT_IN_A_NAME = re.compile(r"[^\w ./-]")
_LONGEST_VALUE = 500


# The base class: which metrics are sent when, and continuing a tracked run after a resume.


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
            with preserved_randomness(trainer.wrapped.device):  # a client may draw ids and names from the global RNGs
                self.run_id = self.open(self._config())
        except Exception as error:  # each client has errors of its own
            raise ConfigurationError(f"trainer.callbacks: {self.package} can't start its run: {error}") from None
        self._is_open = True

    def on_batch(self, trainer: TrainerView, *args: Any, **call: Any) -> None:
        if call["is_training"] and trainer.progress.step % self._interval == 0:
            self._report("train", {name: call["batch_metrics"][key] for key, name in _STEP_METRICS.items()}, trainer)

    def on_validation(self, trainer: TrainerView, metrics: dict[str, Any], *args: Any, **call: Any) -> None:
        self._report("validation", metrics, trainer)

    def on_epoch(self, trainer: TrainerView, *args: Any, **call: Any) -> None:
        self._report("epoch", trainer.progress.latest["training"], trainer)

    def on_end(self, trainer: TrainerView, metrics: dict[str, Any], *args: Any, **call: Any) -> None:
        failure = sys.exception()  # `on_end` runs while the exception propagates
        if failure is None:
            self._report("final", metrics, trainer)
        if self._is_open:
            self._is_open = False
            with self._ignoring_failures():
                self.close(failure)

    def state_dict(self) -> dict[str, Any]:
        return {"run_id": self.run_id}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.run_id = state_dict["run_id"]

    def _config(self) -> dict[str, Any]:
        """Return the run's config by dotted keys. It is empty for a trainer that was built without one."""
        path = Path(self.serialization_dir, "config.json")
        return dict(flatten(read_json(path))) if path.exists() else {}

    def _report(self, group: str, metrics: Mapping[str, Any], trainer: TrainerView) -> None:
        if self._is_open:
            figures = {f"{group}/{name}": value for name, value in metrics.items() if isinstance(value, int | float)}
            with self._ignoring_failures():
                self.send(figures, trainer.progress.step)

    @contextmanager
    def _ignoring_failures(self) -> Iterator[None]:
        """Warn once about a tracker's failure instead of stopping the run."""
        try:
            yield
        except Exception as error:
            if not self._has_warned:
                logger.warning("%s failed, so its curves may have gaps: %s", self.package, error)
            self._has_warned = True


# MLflow.


@TrainerCallback.register("mlflow")
class Mlflow(Tracker):
    """Sends the config and the metrics to MLflow. A resumed run goes on in the same tracked run.

    Without `tracking_uri` or MLFLOW_TRACKING_URI, they go into the run's `mlflow` folder.
    """

    package = "mlflow"

    def __init__(
        self,
        serialization_dir: str = "",
        tracking_uri: str | None = None,
        experiment: str = "accel",
        name: str | None = None,
        tags: dict[str, str] | None = None,
        summary_interval: PositiveInt = 1,
    ) -> None:
        super().__init__(serialization_dir, summary_interval)
        self._uri = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        self._experiment = experiment
        self._name = name or Path(serialization_dir).resolve().name
        self._tags = tags
        self._requests: list[Any] = []

    def open(self, config: dict[str, Any]) -> str:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        if not self._uri:
            # A database, which MLflow prefers, needs its full package and locks that a cluster's storage may lack.
            os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
        self._client: Any = MlflowClient(self._uri or Path(self.serialization_dir, "mlflow").resolve().as_uri())
        if self.run_id:
            self._client.update_run(self.run_id, status="RUNNING")
            return self.run_id  # its parameters stay those of its start: MLflow lets none change
        known = self._client.get_experiment_by_name(self._experiment)
        experiment_id = known.experiment_id if known else self._client.create_experiment(self._experiment)
        run_id: str = self._client.create_run(experiment_id, tags=self._tags, run_name=self._name).info.run_id
        self._client.log_batch(run_id, params=[Param(_name(key), _text(value)) for key, value in config.items()])
        return run_id

    def send(self, figures: dict[str, float], step: int) -> None:
        from mlflow.entities import Metric

        milliseconds = int(time.time() * 1000)
        metrics = [Metric(_name(name), float(value), milliseconds, step) for name, value in figures.items()]
        # In the background, so that a step doesn't wait for the server.
        self._requests.append(self._client.log_batch(self.run_id, metrics=metrics, synchronous=False))

    def close(self, failure: BaseException | None) -> None:
        status = "FINISHED" if failure is None else "KILLED" if isinstance(failure, Preempted) else "FAILED"
        try:
            while self._requests:
                self._requests.pop().wait()
        finally:
            self._client.set_terminated(self.run_id, status)


def _name(key: str) -> str:
    return _NOT_IN_A_NAME.sub("_", key)


def _text(value: Any) -> str:
    return (value if isinstance(value, str) else json.dumps(value))[:_LONGEST_VALUE]


# Weights & Biases.


@TrainerCallback.register("wandb")
class WeightsAndBiases(Tracker):
    """Sends the config and the metrics to Weights & Biases. A resumed run goes on in the same tracked run.

    `wandb_kwargs` go to `wandb.init`, such as `{mode: 'offline'}`; wandb's environment variables work too.
    """

    package = "wandb"
    refused_keys = {
        "watch_model": "only scalars are logged, since no rank of a sharded model has whole parameters.",
        "files_to_save": "the config is sent by itself; send other files from a callback of your own.",
    }

    def __init__(
        self,
        serialization_dir: str = "",
        project: str | None = None,
        entity: str | None = None,
        group: str | None = None,
        name: str | None = None,
        notes: str | None = None,
        tags: list[str] | None = None,
        summary_interval: PositiveInt = 1,
        wandb_kwargs: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(serialization_dir, summary_interval)
        self._options = {
            "dir": serialization_dir,
            "project": project,
            "entity": entity,
            "group": group,
            "name": name or Path(serialization_dir).resolve().name,
            "notes": notes,
            "tags": tags,
            "resume": "allow",
            "settings": {"console": "off"},  # or it would take over the streams that the progress bar draws on
            **(wandb_kwargs or {}),
        }

    def open(self, config: dict[str, Any]) -> str:
        import wandb

        options: dict[str, Any] = {"config": config, "allow_val_change": True, **self._options}
        if self.run_id:
            options["id"] = self.run_id
        self._run = wandb.init(**options)
        # wandb's own step may only rise, and a resumed run repeats the steps after its checkpoint.
        self._run.define_metric("*", step_metric="step")
        return str(self._run.id)

    def send(self, figures: dict[str, float], step: int) -> None:
        self._run.log({"step": step, **figures})

    def close(self, failure: BaseException | None) -> None:
        has_failed = failure is not None and not isinstance(failure, Preempted)
        self._run.finish(exit_code=int(has_failed))


# Curves for TensorBoard.


@TrainerCallback.register("tensorboard")
class TensorBoard(TrainerCallback):
    """Writes each epoch's metrics, and every `summary_interval` steps the loss and gradient norm, under `log`."""

    only_reports = True
    refused_keys = dict.fromkeys(
        ["distribution_interval", "batch_size_interval", "should_log_parameter_statistics"],
        "only scalars are logged, since no rank of a sharded model has whole parameters.",
    )

    def __init__(
        self, serialization_dir: str = "", summary_interval: PositiveInt = 100, should_log_learning_rate: bool = True
    ) -> None:
        super().__init__(serialization_dir)
        if not importlib.util.find_spec("tensorboard"):
            raise ConfigurationError("the 'tensorboard' callback needs that package: pip install tensorboard.")
        self._interval = summary_interval
        self._names = ["batch_loss", "grad_norm"]
        if should_log_learning_rate:
            self._names.append("lr")
        self._writers: dict[str, Any] = {}
        self._has_failed = False
        self._earlier_hook = threading.excepthook

    def on_start(self, trainer: TrainerView, is_primary: bool = True, **kwargs: Any) -> None:
        if is_primary:
            from torch.utils.tensorboard import SummaryWriter

            self._earlier_hook = threading.excepthook
            threading.excepthook = self._on_thread_error
            for split, name in ("training", "train"), ("validation", "validation"):
                # A resumed run repeats the steps after its checkpoint, so their earlier points are hidden.
                folder = Path(self.serialization_dir, "log", name)
                with self._ignoring_failures():
                    self._writers[split] = SummaryWriter(str(folder), purge_step=trainer.progress.step + 1)

    def on_batch(self, trainer: TrainerView, *args: Any, **call: Any) -> None:
        if call["is_training"] and trainer.progress.step % self._interval == 0:
            self._write("training", {name: call["batch_metrics"][name] for name in self._names}, trainer.progress.step)

    def on_validation(self, trainer: TrainerView, metrics: dict[str, Any], *args: Any, **call: Any) -> None:
        self._write("validation", metrics, trainer.progress.step, prefix="epoch/")

    def on_epoch(self, trainer: TrainerView, *args: Any, **call: Any) -> None:
        self._write("training", trainer.progress.latest["training"], trainer.progress.step, prefix="epoch/")

    def on_end(self, *args: Any, **call: Any) -> None:
        for writer in self._writers.values():
            with self._ignoring_failures():
                writer.close()
        if threading.excepthook == self._on_thread_error:
            threading.excepthook = self._earlier_hook

    def _write(self, split: str, scalars: dict[str, Any], step: int, prefix: str = "") -> None:
        for name, value in scalars.items():
            if split in self._writers and isinstance(value, int | float) and not self._has_failed:
                with self._ignoring_failures():
                    self._writers[split].add_scalar(prefix + name, value, step)

    @contextmanager
    def _ignoring_failures(self) -> Iterator[None]:
        """Warn once about a write error instead of stopping the run."""
        try:
            yield
        except OSError as error:
            if not self._has_failed:
                folder = Path(self.serialization_dir, "log")
                logger.warning("%s: can't be written: %s. Training goes on without it.", folder, error.strerror)
            self._has_failed = True

    def _on_thread_error(self, failure: threading.ExceptHookArgs) -> None:
        """TensorBoard's writing thread dies with a traceback, and then raises the same error in the next call."""
        is_writer = type(failure.thread).__module__.startswith("tensorboard.")
        if not (is_writer and isinstance(failure.exc_value, OSError)):
            self._earlier_hook(failure)
