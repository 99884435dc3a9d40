"""`accel evaluate`: a finished run's best weights on other data."""

import logging
import os
from contextlib import closing
from functools import partial
from typing import Any

from accel.common.config import Overrides
from accel.common.ranks import Ranks
from accel.data.loader import DataLoader
from accel.experiment.predict.scores import generation_metrics, import_sacrebleu
from accel.experiment.trained import TrainedModel, TrainedRun, leave_if_signalled
from accel.parallel.accelerator import DdpAccelerator
from accel.training.generation import DEFAULT_NEW_TOKENS, check_new_tokens
from accel.training.numerics import numerics
from accel.training.run_folder import RunFolder
from accel.training.steps import StepRunner, check_fields
from accel.training.tally import Tally
from accel.training.timing import Stopwatch
from accel.training.token_limit import limit_for_evaluation
from accel.training.wrapping import plan_steps

logger = logging.getLogger("accel.training.evaluation")


def evaluate(
    serialization_dir: str | os.PathLike[str],
    data_path: str,
    overrides: Overrides = None,
    device: str = "auto",
    *,
    generate: bool = False,
    max_new_tokens: int = DEFAULT_NEW_TOKENS,
    num_processes: int | None = None,
) -> dict[str, Any]:
    """With `generate`, the metrics also say how near the model's own answers are to the data's."""
    if generate:
        check_new_tokens(max_new_tokens)
        import_sacrebleu()
    run = TrainedRun.open(serialization_dir, overrides, device, num_processes)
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
        scores = generation_metrics(trained, data_path, max_new_tokens) if max_new_tokens else {}
        return _model_metrics(trained, loader) | scores


def _model_metrics(trained: TrainedModel, loader: DataLoader) -> dict[str, Any]:
    example = next(loader.samples(), {})
    if example:
        check_fields(trained.model, loader, example)
        trained.model.settle_packing(example, trained.wrapped.device)
        if loader.goes_by_memory:
            limit_for_evaluation(trained.model, trained.wrapped.device, trained.wrapped.options, loader)
            example = next(loader.samples())
    ranks = Ranks()
    loader.distribute(ranks.rank, ranks.size, packing=trained.model.packed_parts)
    plan = plan_steps(trained.model, DdpAccelerator(), trained.experiment.trainer, loader)
    runner = StepRunner(trained.model, trained.wrapped, example, Stopwatch(), plan, trained.experiment.random_seed)
    tally = Tally()
    with numerics(trained.experiment.trainer):
        for step in loader.steps():
            leave_if_signalled()
            outcome = runner.evaluate(step)
            tally.add(outcome.loss, outcome.weight, outcome.counts)
    return tally.metrics(trained.model)
