"""Curves for MLflow."""

import json
import os
import re
import time
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from accel.common.errors import Preempted
from accel.training.callbacks.base import TrainerCallback
from accel.training.callbacks.tracker import Tracker

# MLflow refuses a whole batch for one name with another character, or one value that is too long.
_NOT_IN_A_NAME = re.compile(r"[^\w ./-]")
_LONGEST_VALUE = 500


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
