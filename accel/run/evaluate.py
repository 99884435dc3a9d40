"""`accel evaluate`: the metrics of a run's best weights, of a checkpoint, or of a config's untrained model."""

import logging
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from typing import Any

from accel.backends.accelerator import DdpAccelerator
from accel.common.config.blueprint import check_value
from accel.common.config.loading import Overrides
from accel.common.flops import FlopsPerToken
from accel.common.ranks import Ranks
from accel.data.loader import DataLoader
from accel.data.sources.corpus import AnyDataPath, DataSets, sets_of
from accel.decoding.decoder import check_new_tokens
from accel.run.config import ConfigSource
from accel.run.trained import Backend, TrainedModel, TrainedRun, first_with_targets, leave_if_signalled
from accel.training.generation import (
    DEFAULT_NEW_TOKENS,
    ReferenceSet,
    import_sacrebleu,
    score_answers,
)
from accel.training.prepare import plan_steps
from accel.training.settings import GenerationSettings, numerics
from accel.training.steps import StepRunner
from accel.training.throughput import Stopwatch
from accel.training.validation import SetSums

logger = logging.getLogger(__name__)


def evaluate(
    serialization_dir: ConfigSource,
    data_path: AnyDataPath | Mapping[str, AnyDataPath],
    overrides: Overrides = None,
    device: str = "auto",
    *,
    generate: bool = False,
    max_new_tokens: int = DEFAULT_NEW_TOKENS,
    num_processes: int | None = None,
    accelerator: Backend = None,
) -> dict[str, Any]:
    """Return the best weights' metrics on `data_path`. `generate` adds scores of generated text against references.

    In place of a run's folder it takes a checkpoint's, or a config, whose model is scored before any training. A dict
    of data paths names its sets.
    `accelerator` is a backend's name or section. Unset, the processes shard the model if a whole copy doesn't fit.
    """
    if generate:
        check_new_tokens(max_new_tokens)
        import_sacrebleu("--generate")
    sets = sets_of(check_value("data_path", data_path, DataSets))
    run = TrainedRun.open(serialization_dir, overrides, device, num_processes, accelerator)
    run = run.for_data(next(iter(sets.values())))
    in_validation = run.config.parse().trainer.validation_generation
    if max_new_tokens == DEFAULT_NEW_TOKENS and isinstance(in_validation, GenerationSettings):
        max_new_tokens = in_validation.max_new_tokens or max_new_tokens  # so that the two scores can be compared
    return run.on_each_process(partial(_evaluate, sets, max_new_tokens if generate else None))


def _evaluate(sets: Mapping[str, AnyDataPath], max_new_tokens: int | None, trained: TrainedModel) -> dict[str, Any]:
    logger.info("Evaluating %s.", trained.run.describe_weights())
    with trained.run.config.naming_errors():
        # The steps are those of one process, however many share them.
        step_size = trained.run.record.global_batch_size
        goes_by_steps = trained.model.has_step_loss or trained.model.on_policy_rollout is not None
        loaders = trained.experiment.evaluation_loaders(
            trained.reader, sets, 1, step_size, Ranks(), whole=True, has_step_loss=goes_by_steps
        )
    references = {
        name: ReferenceSet.read(trained.reader, loader.files, trained.model, "--generate", max_new_tokens)
        for name, loader in loaders.items()
        if max_new_tokens
    }
    runner = _prepare(trained, list(loaders.values()))
    sums = SetSums(loaders)
    with numerics(trained.experiment.trainer, trained.wrapped.device):
        scores = score_answers(trained.wrapped, references, leave_if_signalled, keep_sharded=bool(trained.backend))
        for name, loader in loaders.items():
            with closing(loader):
                for step in loader.steps():
                    leave_if_signalled()
                    sums.add(name, runner.evaluate(step))
    return sums.metrics(trained.model, scores)


def _prepare(trained: TrainedModel, loaders: list[DataLoader]) -> StepRunner:
    """Collective. Load the weights, and divide the loaders' steps among the ranks."""
    experiment = trained.experiment
    first = loaders[0]
    flops_per_token = FlopsPerToken.of(trained.model)
    plan = plan_steps(trained.model, trained.backend or DdpAccelerator(), experiment.trainer, first)
    trained.load_weights(first_with_targets(trained.model, first) or None, first)
    filler = first_with_targets(trained.model, first)  # within the limit that the loader has by now
    runner = StepRunner(trained.model, trained.wrapped, filler, Stopwatch(), plan, experiment.random_seed)
    for loader in loaders:
        loader.follow_limit(first)
        runner.distribute(loader, flops_per_token)
    return runner
