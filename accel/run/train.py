"""`accel train`: from a config and a folder to the metrics, on every rank."""

import hashlib
import json
import logging
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist

from accel.cluster.job import Job
from accel.cluster.layout import detect_layout
from accel.cluster.start import run_job
from accel.common.config.loading import Overrides
from accel.common.config.registrable import import_plugins
from accel.common.credentials import without_secrets
from accel.common.errors import ConfigurationError, some_of
from accel.common.logs import configure_logging, write_run_log
from accel.common.ranks import Ranks, wait_until_all_see
from accel.common.storage.files import read_json, reporting_full_disk, write_json, writing_to
from accel.common.storage.kept_files import KeptFiles
from accel.common.streams import open_closed_streams, tolerant_streams
from accel.data.cached_reader import stored_state
from accel.migrations.runs import read_run
from accel.model import Model
from accel.run import takeover
from accel.run.auto_backend import set_up_as_chosen
from accel.run.config import Config, ConfigSource, Experiment
from accel.run.forks import Parent, check_same_parent, describe_fork, find_fork_point
from accel.run.inheritance import pinned_revision
from accel.run.recovery import (
    changes_scores,
    check_inputs_survive,
    check_same_run,
    implied_values,
    is_under,
    without_overruled,
)
from accel.training.checkpointer import Lineage
from accel.training.data_fingerprints import DataFingerprint, check_unchanged, fingerprint_on_all_nodes
from accel.training.run_folder import RunFolder, RunRecord
from accel.training.settings import Defaults
from accel.training.stored_weights import check_same_base, load_best_weights, recorded_base
from accel.training.trainer import GradientDescentTrainer
from accel.training.validation import Loaders

logger = logging.getLogger(__name__)

_TRAINING = "train_data_path"
_VALIDATION = "validation_data_path"


@dataclass(frozen=True)
class _Request:
    config: Config
    folder: str
    recover: bool
    force: bool
    allow_changed_data: bool
    fork_from: str | None


def train(
    config: ConfigSource,
    serialization_dir: str | os.PathLike[str],
    overrides: Overrides = None,
    recover: bool = False,
    force: bool = False,
    *,
    include_package: Sequence[str] = (),
    node_rank: int = 0,
    allow_changed_data: bool = False,
    max_restarts: int = 0,
    in_workers: bool = False,
    fork_from: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """The `train` command as a function: returns the metrics. `config` is a path or a dict.

    Lost workers are started again from the last checkpoint, up to `max_restarts` times. Raises `ConfigurationError`
    for bad input, `Preempted` after a stop signal, and `TrainingError` if a worker fails. With `in_workers`, even one
    process trains in a worker, so that the caller outlives its crash. `fork_from` is `--from`: a run, or a checkpoint.
    """
    if not isinstance(max_restarts, int) or max_restarts < 0:
        raise ConfigurationError(f"max_restarts must be a whole number from 0 up, not {max_restarts!r}.")
    open_closed_streams()
    configure_logging()
    import_plugins(include_package)
    source = None if fork_from is None else os.fspath(fork_from)
    loaded = Config.load(config, overrides)
    request = _Request(loaded, os.fspath(serialization_dir), recover, force, allow_changed_data, source)
    experiment = request.config.parse()
    folder = RunFolder(serialization_dir)
    with request.config.naming_errors():
        experiment.check_paths(is_resumed=source is not None or (recover and folder.has_checkpoint()))
    if detect_layout() is None and experiment.cluster.num_nodes == 1 and not folder.record.exists():
        if source is not None:
            find_fork_point(source, folder)
        folder.check(recover, force)  # the rest needs the folder's lock, which rank 0 takes

    # Separately launched nodes recognise each other by this id, so it includes only what is the same on all.
    identity = json.dumps([request.config.data, folder.path.name])
    job_id = hashlib.sha256(identity.encode()).hexdigest()[:16]
    work = partial(_train_rank, request)
    try:
        return run_job(work, experiment.cluster, node_rank, job_id, max_restarts=max_restarts, in_workers=in_workers)[0]
    except BaseException:
        # Rank 0 may have been killed. But a launcher may start the job again, which then goes on with the new run.
        if node_rank == 0 and detect_layout() is None and not dist.is_initialized():
            takeover.undo(folder, has_lock=False)
        raise


def _train_rank(request: _Request, job: Job) -> dict[str, Any]:
    with tolerant_streams(), reporting_full_disk(), ExitStack() as held, request.config.naming_errors():
        return _train(request, job, held)


def _train(request: _Request, job: Job, held: ExitStack) -> dict[str, Any]:
    experiment = request.config.parse()
    folder = RunFolder(request.folder)
    ranks = Ranks()
    experiment.build_accelerator(job.world_size, job.local_rank, job.device)  # only to check its options
    locations = experiment.data_paths(_TRAINING, _VALIDATION)
    fingerprints = fingerprint_on_all_nodes(locations, job, folder.path)
    opened = ranks.on_first(lambda: _open_folder(request, experiment, job, held, fingerprints))
    record = RunRecord.model_validate(opened["record"])
    kept = KeptFiles(folder.path, opened["has_weights"], opened["has_all_weights"])
    parent = None
    if record.fork and opened["needs_parent"]:
        checkpoint = Path(record.fork.checkpoint)
        parent = ranks.together(lambda: Parent.at(checkpoint, request.config, job.device, ranks))
        kept = parent.kept_files()
    pins = pinned_revision(RunFolder(kept.run), experiment.model) if kept.has_begun else {}
    pins |= without_overruled(record.pins, request.config.data)
    experiment = replace(request.config, pins=pins).parse().with_kept_files(kept)

    reader = experiment.build_reader(record.reader_state, ranks)
    loader = experiment.training_loader(reader, record.global_batch_size, ranks)
    fingerprints[_TRAINING].examples = loader.order.size
    for key, location in locations.items():
        check_unchanged(location, record.data.get(key), fingerprints[key], request.allow_changed_data)
    record.data = fingerprints
    fork_point = None
    if record.fork:
        loader.order.offsets = record.fork.offsets
    has_begun = False

    def set_up(chosen: Experiment) -> tuple[GradientDescentTrainer, Loaders]:
        """Return the trainer and the test loaders. After a refusal, `auto` calls this again with its next candidate."""
        nonlocal has_begun, fork_point
        accelerator = chosen.build_accelerator(job.world_size, job.local_rank, job.device)
        chosen = chosen.with_defaults(record.defaults_on(job.device, accelerator.splits_activations))
        model = chosen.build_model(reader, accelerator)
        evaluation_loaders = partial(
            chosen.evaluation_loaders,
            reader,
            world_size=job.world_size,
            global_batch_size=record.global_batch_size,
            ranks=ranks,
            has_step_loss=model.has_step_loss or model.on_policy_rollout is not None,
        )
        if model.on_policy_rollout:  # before the folder is touched, and before the free memory is measured
            ranks.together(partial(model.on_policy_rollout.load, job.device))
        validation = evaluation_loaders(chosen.validation_data_path)
        test = evaluation_loaders(chosen.test_data_path, whole=True) if chosen.evaluate_on_test else {}
        if not has_begun:
            record.reader_state = stored_state(reader)
            if parent:
                iterations = model.on_policy_rollout.iterations if model.on_policy_rollout else 1
                fork_point = parent.fork_point(experiment, record, loader, iterations, request.allow_changed_data)
            _take_over_folder(request, job, record, model, opened["is_resumed"], kept, parent)
            has_begun = True
        trainer = GradientDescentTrainer(
            model,
            loader,
            folder.path,
            chosen.trainer,
            ddp_accelerator=accelerator,
            validation_data_loader=validation,
            seed=chosen.random_seed,
            decisions=record.decisions,
            lineage=Lineage(fork_point, record.fork.extra_steps if record.fork else 0, record.yardstick),
        )
        return trainer, test

    trainer, test = set_up_as_chosen(request.config, experiment, job, record, loader, set_up)
    record.alone_above = trainer.model.alone_above
    # With what the trainer and the backend have decided. It waits for all ranks, since one that runs out of memory
    # writes the record too.
    ranks.barrier()
    ranks.on_first(lambda: folder.write_record(record))

    metrics = trainer.train(after_checks=lambda: ranks.on_first(lambda: takeover.commit(folder)))
    if test:
        wait_until_all_see(ranks, folder.best)
        ranks.together(lambda: load_best_weights(folder, trainer.model, trainer.wrapped))
        metrics |= {f"test_{name}": value for name, value in trainer.evaluate(test).items()}
        for test_loader in test.values():
            test_loader.close()
        ranks.on_first(lambda: folder.write_metrics(metrics))
    ranks.on_first(lambda: folder.update_record(is_finished=True))
    return metrics


def _take_over_folder(
    request: _Request,
    job: Job,
    record: RunRecord,
    model: Model,
    is_resumed: bool,
    kept: KeptFiles,
    parent: Parent | None,
) -> None:
    """Collective. Start writing to the folder, now that data and model are valid on all ranks."""
    folder = RunFolder(request.folder)
    ranks = Ranks()
    if is_resumed:  # before the run's config and the model's files are written over
        ranks.on_first(lambda: check_same_base(folder, model))
    if parent:
        ranks.together(lambda: parent.check_fits(model))
    ranks.barrier()
    ranks.on_first(lambda: _begin(folder, request.config, record, is_resumed))
    _check_shared(folder, record, job)
    log_name = f"out_worker{job.rank}.log" if job.rank else "out.log"
    write_run_log(folder.path / log_name)
    if parent and record.fork:
        logger.info("%s", describe_fork(record.fork))
        ranks.on_first(lambda: parent.copy_logs(folder))

    def save_files(path: Path) -> None:
        model.save_files(path)
        kept.save(path)

    ranks.on_first(lambda: folder.add_model_files(record, save_files))


def _open_folder(
    request: _Request, experiment: Experiment, job: Job, held: ExitStack, fingerprints: dict[str, DataFingerprint]
) -> dict[str, Any]:
    """Hold the folder's lock until `held` closes, and decide whether the run resumes or starts afresh."""
    folder = RunFolder(request.folder)
    if not folder.record.exists():  # nothing is put into a folder that isn't ours, not even a lock
        folder.check(request.recover, request.force)
    if request.fork_from is not None and not _may_resume_fork(folder, request, job):
        find_fork_point(request.fork_from, folder)  # nor into the parent's
    # After a restart, the attempt before may still be dying.
    patience = min(job.timeout, 40) if job.restart_count or job.attempt.cause else 2
    held.enter_context(folder.locked(patience))
    held.enter_context(_undoing_refused_start(folder))

    is_own_restart = _is_own_restart(folder, job)
    recover = request.recover or is_own_restart
    force = request.force and not is_own_restart
    folder.check(recover, force)
    is_resumed = recover and folder.config.exists()
    if is_resumed:
        record = _resumed_record(request, folder, job, fingerprints)
    else:
        rows = experiment.global_batch_size(job.world_size)
        record = RunRecord(global_batch_size=rows, model_files=[], defaults=Defaults.of(job.device), is_checked=False)
        if folder.record.exists():
            with request.config.naming_errors():
                check_inputs_survive(request.config.data, folder)

    has_weights = is_resumed and folder.has_weights()
    needs_parent = request.fork_from is not None or record.fork is not None
    needs_parent &= not (is_resumed and folder.has_checkpoint())
    if needs_parent:
        source = request.fork_from or ""
        # The parent may have trained on since this fork first started, which must not move the fork.
        if record.fork and (has_weights or not source or os.path.exists(record.fork.checkpoint)):
            source = record.fork.checkpoint
        Parent.at(find_fork_point(source, folder), request.config, job.device).hand_down(record, job.world_size)
    elif not has_weights:
        record.pins = request.config.as_first_started().pins
    _note_visit(record, experiment, job)
    return {
        "record": record.model_dump(mode="json"),
        "is_resumed": is_resumed,
        "needs_parent": needs_parent,
        "has_weights": has_weights,
        "has_all_weights": has_weights and folder.has_checkpoint() and recorded_base(folder) is None,
    }


@contextmanager
def _undoing_refused_start(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except ConfigurationError:
        takeover.undo(folder, has_lock=True)
        raise


def _may_resume_fork(folder: RunFolder, request: _Request, job: Job) -> bool:
    """Return whether the folder holds a fork that this command goes on with, and whose parent may thus be gone."""
    if not (folder.record.exists() and folder.config.exists()) or not (request.recover or _is_own_restart(folder, job)):
        return False
    check_same_parent(request.fork_from or "", folder.read_record(), folder)
    return True


def _resumed_record(
    request: _Request, folder: RunFolder, job: Job, fingerprints: dict[str, DataFingerprint]
) -> RunRecord:
    """Return the record of a run that goes on, if the config leaves its training as it is."""
    config = request.config.data
    record = read_run(folder, config, job.device)
    before = record.data.get(_TRAINING)
    has_same_data = bool(before and before.digest and before.has_content_of(fingerprints[_TRAINING]))
    saved = read_json(folder.config)
    changes = check_same_run(saved, config, record.global_batch_size, folder, implied_values(record), has_same_data)
    if changes_scores(changes, record.data, fingerprints):
        record.yardstick += 1
    # What the config itself changes is no accident, and is no longer as the run's first start found it.
    record.data = {key: value for key, value in record.data.items() if not any(is_under(each, key) for each in changes)}
    record.pins = {key: value for key, value in record.pins.items() if key not in changes}
    _forget_unused_data(record, folder, fingerprints)
    return record


def _is_own_restart(folder: RunFolder, job: Job) -> bool:
    """Return whether this job was restarted after it began the folder's run. It then resumes, whatever its flags."""
    if not (job.restart_count or job.attempt.cause):
        return False
    try:
        record = folder.read_record()
    except ConfigurationError:
        return False
    is_this_commands = bool(job.attempt.cause) and record.visit.startswith(job.attempt.command_id)
    return is_this_commands or (bool(job.restart_count) and record.job_id == job.job_id)


def _note_visit(record: RunRecord, experiment: Experiment, job: Job) -> None:
    accelerator = experiment.accelerator
    parts = [accelerator.name, accelerator.arguments, job.world_size, experiment.data_loader.batch_size]
    if experiment.data_loader.max_tokens:
        parts.append(experiment.data_loader.max_tokens)
    layout = json.dumps(parts, default=str)
    if layout != record.layout:  # timings from another layout don't apply to this one
        record.decisions = {}
    record.layout = layout
    record.job_id = job.job_id
    record.is_finished = False
    record.visit = job.attempt.command_id + uuid.uuid4().hex


def _forget_unused_data(record: RunRecord, folder: RunFolder, fingerprints: dict[str, DataFingerprint]) -> None:
    """Drop the fingerprints of data that no saved weights or scores depend on yet: such data may still change."""
    if not folder.has_been_scored():
        record.data = {key: value for key, value in record.data.items() if not key.startswith(_VALIDATION)}
    if not folder.has_weights():
        fingerprint = record.data.pop(_TRAINING, None)
        if fingerprint and not fingerprint.has_content_of(fingerprints[_TRAINING]):
            record.reader_state = None  # such as the labels of the earlier file


def _begin(folder: RunFolder, config: Config, record: RunRecord, is_resumed: bool) -> None:
    with writing_to(folder.record):
        takeover.make_way(folder, is_resumed)
        folder.write_record(record)
        write_json(folder.config, without_secrets(config.data))


def _check_shared(folder: RunFolder, record: RunRecord, job: Job) -> None:
    """Check that all ranks see the folder: each writes into it, and may have to read another's files."""
    if unsynced := wait_until_all_see(Ranks(), folder.record, lambda: folder.read_record().visit == record.visit):
        hosts = dict.fromkeys(job.members[rank].host for rank in unsynced)
        raise ConfigurationError(
            f"{folder.path}: "
            f"rank {some_of(unsynced)} (on {some_of(hosts)}) does not see what rank 0 (on {job.members[0].host}) "
            "wrote there. Every rank writes its part of a checkpoint, "
            "so the folder must be on a file system that all nodes share."
        )
