"""`accel evaluate`: a finished run's best weights on other data."""

import logging
import os
from contextlib import closing
from functools import partial
from typing import Any

from accel.backends.accelerator import DdpAccelerator
from accel.common.config.loading import Overrides
from accel.common.flops import FlopsPerToken
from accel.common.ranks import Ranks
from accel.data.loader import DataLoader
from accel.run.predict import generation_metrics, import_sacrebleu
from accel.run.trained import Backend, TrainedModel, TrainedRun, first_with_targets, leave_if_signalled
from accel.training.generation import DEFAULT_NEW_TOKENS, check_new_tokens
from accel.training.prepare import plan_steps
from accel.training.progress import MetricSums
from accel.training.run_folder import RunFolder
from accel.training.settings import numerics
from accel.training.steps import StepRunner
from accel.training.throughput import Stopwatch

logger = logging.getLogger(__name__)


def evaluate(
    serialization_dir: str | os.PathLike[str],
    data_path: str,
    overrides: Overrides = None,
    device: str = "auto",
    *,
    generate: bool = False,
    max_new_tokens: int = DEFAULT_NEW_TOKENS,
    num_processes: int | None = None,
    accelerator: Backend = None,
) -> dict[str, Any]:
    """Return the best weights' metrics on `data_path`. `generate` adds scores of generated text against references.

    `accelerator` is a backend's name or section. Unset, the processes shard the model if a whole copy doesn't fit.
    """
    if generate:
        check_new_tokens(max_new_tokens)
        import_sacrebleu()
    run = TrainedRun.open(serialization_dir, overrides, device, num_processes, accelerator).for_data(data_path)
    return run.on_each_process(partial(_evaluate, run, data_path, max_new_tokens if generate else None))


def _evaluate(run: TrainedRun, data_path: str, max_new_tokens: int | None, trained: TrainedModel) -> dict[str, Any]:
    logger.info("Evaluating the weights in %s.", RunFolder(run.path).best)
    with run.config.naming_errors():
        # The steps are those of one process, however many share them.
        step_size = run.record.global_batch_size
        loader = trained.experiment.evaluation_loader(
            trained.reader, data_path, 1, step_size, Ranks(), whole=True, has_step_loss=trained.model.has_step_loss
        )
    with closing(loader):
        runner = _prepare(trained, loader)
        scores = generation_metrics(trained, data_path, max_new_tokens) if max_new_tokens else {}
        return _model_metrics(trained, runner, loader) | scores


def _prepare(trained: TrainedModel, loader: DataLoader) -> StepRunner:
    """Collective. Load the weights, and divide the loader's steps among the ranks."""
    experiment = trained.experiment
    flops_per_token = FlopsPerToken.of(trained.model)
    plan = plan_steps(trained.model, trained.backend or DdpAccelerator(), experiment.trainer, loader)
    trained.load_weights(first_with_targets(trained.model, loader) or None, loader)
    filler = first_with_targets(trained.model, loader)  # within the limit that the loader has by now
    runner = StepRunner(trained.model, trained.wrapped, filler, Stopwatch(), plan, experiment.random_seed)
    runner.distribute(loader, flops_per_token)
    return runner


def _model_metrics(trained: TrainedModel, runner: StepRunner, loader: DataLoader) -> dict[str, Any]:
    metric_sums = MetricSums()
    with numerics(trained.experiment.trainer, trained.wrapped.device):
        for step in loader.steps():
            leave_if_signalled()
            outcome = runner.evaluate(step)
            metric_sums.add(outcome.loss, outcome.weight, outcome.counts)
    return metric_sums.metrics(trained.model)
