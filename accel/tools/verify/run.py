"""Taking a few steps on a config's layout, and each again on a reference that starts from the same weights."""

import hashlib
import json
import logging
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from functools import partial
from typing import get_args

import torch
import torch.distributed as dist

from accel.cluster.job import Job
from accel.cluster.layout import detect_layout
from accel.cluster.start import run_job
from accel.common.config.loading import Overrides
from accel.common.config.registrable import import_plugins
from accel.common.errors import ConfigurationError, DataError, TrainingError
from accel.common.logs import configure_logging
from accel.common.ranks import Ranks
from accel.common.streams import open_closed_streams, tolerant_streams
from accel.data.loader import DataLoader, Example, Step
from accel.data.order import Position
from accel.run.auto_backend import set_up_as_chosen
from accel.run.config import Config, ConfigSource, Experiment
from accel.run.trained import leave_if_signalled
from accel.tools.verify.causes import OPTIMIZER, ReadStep, find_causes
from accel.tools.verify.comparing import (
    Comparison,
    Pass,
    Precision,
    Reading,
    Side,
    compare,
    compare_updates,
    rounding_noise,
)
from accel.tools.verify.references import Against, Chooser, Reference
from accel.tools.verify.report import Cause, Difference, Verification
from accel.training.run_folder import RunRecord
from accel.training.settings import Defaults, TrainerSettings, numerics
from accel.training.step_loss.hook import diagnosing
from accel.training.trainer import GradientDescentTrainer

logger = logging.getLogger(__name__)

DEFAULT_STEPS = 3
_MAX_IDLE_STEPS = 50
"""The limit on steps that have no targets, or that overflow while the loss scale adjusts."""


def verify(
    config: ConfigSource,
    overrides: Overrides = None,
    *,
    steps: int = DEFAULT_STEPS,
    against: Against = "auto",
    include_package: Sequence[str] = (),
    node_rank: int = 0,
    show: bool = False,
) -> Verification:
    """The `verify` command as a function. The result is true if the config's layout computes what one process would.

    `against` is `'one-process'`, or `'layout'` for a model that is too large for one; `'auto'` goes by the memory.
    With `show`, the result is also printed, once for the whole job.
    """
    if not isinstance(steps, int) or steps < 1:
        raise ConfigurationError(f"steps must be a whole number above 0, not {steps!r}.")
    if against not in get_args(Against):
        raise ConfigurationError(f"against must be one of {', '.join(get_args(Against))}, not {against!r}.")
    open_closed_streams()
    configure_logging()
    import_plugins(include_package)
    loaded = Config.load(config, overrides).as_first_started()
    experiment = loaded.parse()
    with loaded.naming_errors():
        replace(experiment, evaluate_on_test=False).check_paths()
    job_id = hashlib.sha256(json.dumps([loaded.data, "verify"]).encode()).hexdigest()[:16]
    is_launched = detect_layout() is not None or dist.is_initialized()
    on_rank = partial(_verify_rank, loaded, steps, against, show and is_launched)
    verification = run_job(on_rank, experiment.cluster, node_rank, job_id)[0]
    if show and not is_launched:
        print(verification)
    return verification


def _verify_rank(config: Config, steps: int, against: Against, show: bool, job: Job) -> Verification:
    with diagnosing(), tolerant_streams(), config.naming_errors():
        verification = _verify(config, steps, against, job)
    if show:
        if job.rank == 0:
            print(verification, flush=True)
        Ranks().barrier()  # a launcher ends all ranks as soon as one exits with 1
    return verification


def _verify(config: Config, steps: int, against: Against, job: Job) -> Verification:
    # A trainer must have a folder, though nothing is written there.
    with tempfile.TemporaryDirectory(prefix="accel-verify-") as folder:
        defaults = Defaults.of(job.device).in_full_precision()
        experiment = config.parse().with_defaults(defaults)
        ranks = Ranks()
        asked = experiment.build_accelerator(job.world_size, job.local_rank, job.device)
        reader = experiment.build_reader(None, ranks)
        record = RunRecord(
            global_batch_size=experiment.global_batch_size(job.world_size),
            visit=ranks.broadcast(uuid.uuid4().hex),
            defaults=defaults,
        )
        loader = experiment.training_loader(reader, record.global_batch_size, ranks)
        set_up = partial(_set_up, job, loader, record, folder)
        trainer = set_up_as_chosen(config, experiment, job, record, loader, set_up)

        with closing(loader), numerics(trainer.settings, job.device), _cudnn_precision(trainer.settings):
            layout = Side(trainer, trainer.scaler)
            reference = Chooser(experiment, job, layout, getattr(asked, "memory_limit", None)).choose(against)
            return _Verifier(layout, reference).verify(steps)


@contextmanager
def _cudnn_precision(settings: TrainerSettings) -> Iterator[None]:
    """Turn off cuDNN's TensorFloat-32, which is on by default, if `matmul_precision` is 'highest'."""
    before = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = before and settings.matmul_precision != "highest"
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


def _set_up(
    job: Job, loader: DataLoader, record: RunRecord, folder: str, experiment: Experiment
) -> GradientDescentTrainer:
    """Build the trainer as for a run, but without callbacks, checkpoints or validation."""
    settings = replace(
        experiment.trainer,
        callbacks=None,
        enable_default_callbacks=False,
        checkpointer=None,
        profile=False,
        validate_every_num_batches=None,
    )
    accelerator = experiment.build_accelerator(job.world_size, job.local_rank, job.device)
    model = experiment.build_model(loader.reader, accelerator)
    seed = experiment.random_seed
    return GradientDescentTrainer(
        model, loader, folder, settings, ddp_accelerator=accelerator, seed=seed, decisions=record.decisions
    )


class _Verifier:
    """Every method is collective."""

    def __init__(self, layout: Side, reference: Reference) -> None:
        self._layout = layout
        self._reference = reference
        self._loader = layout.trainer.data_loader
        self._precision = Precision.of(layout)
        self._causes: list[Cause] = []
        self._updates: list[Difference] = []

    def verify(self, steps: int) -> Verification:
        self._layout.trainer.seed_generators()
        comparisons = []
        for number, (position, step) in enumerate(self._steps(), 1):
            leave_if_signalled()
            if comparison := self._take_step(number, position, step):
                comparisons.append(comparison)
                logger.info("Step %d: %s.", number, "different" if self._causes else "equal")
            if len(comparisons) == steps or self._causes:
                break
            if number - len(comparisons) == _MAX_IDLE_STEPS:
                if comparisons:
                    break
                raise DataError(
                    f"{self._loader.path}: none of the first {number} steps has a target and a finite gradient, "
                    "so there is nothing to compare."
                )
        return Verification(
            layout=self._describe_layout(),
            reference=self._reference.description,
            precision=self._precision.name,
            steps=len(comparisons),
            losses=[each for comparison in comparisons for each in comparison.losses],
            gradients=[each for comparison in comparisons for each in comparison.gradients],
            metrics=[each for comparison in comparisons for each in comparison.metrics],
            causes=self._causes,
            updates=self._updates,
        )

    def _steps(self) -> Iterator[tuple[Position, Step]]:
        """Yield (position, step) endlessly, across epochs."""
        position = Position()
        while True:
            for step in self._loader.steps(position):
                yield position, step
                position = step.following

    def _take_step(self, number: int, position: Position, step: Step) -> Comparison | None:
        """Run and compare one step on both sides. Returns `None` if it has nothing to compare."""
        layout = self._layout
        reference = self._reference
        reference.take_weights()
        # Rounding would soon make two sides draw other samples, so the reference is given the layout's.
        step = replace(layout.trainer.rollouts.roll_out(step, is_training=True, keeps_all=True), counts={})
        layout_passes = round(Ranks().sum([len(step.batches)])[0] / layout.wrapped.mesh.ranks_with_same_rows)

        def read(seed: int = 0) -> Sequence[Example]:
            return step.examples or self._loader.examples_at(position, seed)

        passes = reference.do(lambda side: reference.passes(side, read(), layout_passes)) or []
        theirs = reference.do(lambda side: side.trial(passes, keep_gradient=True))
        if theirs and reference.is_layout_itself:  # a backend may use a gradient's memory again
            theirs = replace(theirs, pieces=[replace(piece, tensor=piece.tensor.clone()) for piece in theirs.pieces])

        ours = layout.run(step)
        are_finite = [ours.is_finite, not Ranks().any(theirs is not None and not theirs.is_finite)]
        if not any(are_finite) and not layout.scaler:
            raise TrainingError(
                f"Step {number}: the loss or the gradient is NaN or infinite, on the layout and on its reference, "
                "so there is nothing to compare. Try a lower learning rate, a warm-up, or trainer.grad_norm."
            )
        comparison = None
        if ours.loss is not None and (all(are_finite) or not layout.scaler):
            comparison = compare(layout, ours, theirs, number, self._precision)
        # Within a flat parameter, the layout has zeros for what the step doesn't use.
        used = {
            name for names in Ranks().gather([each.name for each in theirs.pieces] if theirs else []) for name in names
        }
        theirs = theirs and replace(theirs, pieces=())

        if comparison and not comparison.is_equal:
            if reference.is_layout_itself:  # the trials reuse the same gradient tensors
                layout.wrapped.model.zero_grad()
            comparison = self._look_closer(comparison, theirs, passes, read)
            if not comparison.is_equal:
                return comparison
            if reference.is_layout_itself:
                ours = layout.run(step)
        if comparison is None or reference.is_layout_itself:
            layout.update(ours.loss, number)
            return comparison
        reference.update(ours.pieces, sorted(used), number)
        updates = compare_updates(layout, reference.weights(), partial(layout.update, ours.loss, number), number)
        self._updates += [each for each in updates if each.name not in reference.not_updated]
        if any(each.is_too_large for each in self._updates):
            self._causes = [OPTIMIZER]
        return comparison

    def _look_closer(
        self, comparison: Comparison, theirs: Reading | None, passes: Sequence[Pass], read: ReadStep
    ) -> Comparison:
        """Widen the tolerances by this model's rounding sensitivity, and find the causes of any difference left."""

        def noise(side: Side) -> list[float]:
            assert theirs is not None
            return rounding_noise(side, passes, theirs, comparison, self._precision)

        def causes(side: Side) -> list[dict[str, str]]:
            most_rows = max(len(each.keys) for each in passes)
            rows = min(max(most_rows, 2), side.trainer.data_loader.settings.batch_size or 1)
            return list(map(asdict, find_causes(side, read, rows, allowed, self._precision)))

        allowed = comparison.allowing(self._reference.ask(noise))
        if not allowed.is_equal:
            self._causes = [Cause(**fields) for fields in self._reference.ask(causes)]
        return allowed

    def _describe_layout(self) -> str:
        count = Ranks().size
        return f"'{self._layout.trainer.accelerator.registered_name()}' on {count} process{'es' * (count > 1)}"
