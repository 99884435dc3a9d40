"""Curves for Weights & Biases."""

from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from accel.common.errors import Preempted
from accel.training.callbacks.base import TrainerCallback
from accel.training.callbacks.tracker import Tracker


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
