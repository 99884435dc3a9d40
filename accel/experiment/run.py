"""`accel train`: from a config and a folder to the metrics, on every rank."""

import hashlib
import json
import logging
import os
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from accel.cluster.job import Job
from accel.cluster.layout import detect_layout
from accel.cluster.start import run_job
from accel.common.config import Overrides
from accel.common.errors import ConfigurationError, some_of
from accel.common.files import read_json, reporting_full_disk, write_json, writing_to
from accel.common.logs import configure_logging, write_run_log
from accel.common.plugins import import_plugins
from accel.common.ranks import Ranks
from accel.common.shared_folders import wait_until_all_see
from accel.common.streams import open_closed_streams, tolerant_streams
from accel.data.corpus_reading import stored_state
from accel.data.loader import DataLoader
from accel.experiment.choosing import set_up_as_chosen
from accel.experiment.config import Config, ConfigSource, Experiment
from accel.experiment.recovery import check_inputs_survive, check_same_run
from accel.models.model import Model
from accel.training.data_marks import DataMark, check_unchanged, digest_on_all_nodes
from accel.training.run_folder import RunFolder, RunRecord
from accel.training.stored_weights import check_same_base, load_best_weights
from accel.training.trainer import GradientDescentTrainer

logger = logging.getLogger("accel.training.run")

_TRAINING = "train_data_path"
_VALIDATION = "validation_data_path"


@dataclass(frozen=True)
class _Request:
    config: Config
    folder: str
    recover: bool
    force: bool
    allow_changed_data: bool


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
) -> dict[str, Any]:
    """The `train` command as a function: returns the metrics. `config` is a path or a dict.

    Raises `ConfigurationError` for bad input, `Preempted` after a stop signal, and `TrainingError` if a worker fails.
    """
    open_closed_streams()
    configure_logging()
    import_plugins(include_package)
    request = _Request(
        config=Config.load(config, overrides),
        folder=os.fspath(serialization_dir),
        recover=recover,
        force=force,
        allow_changed_data=allow_changed_data,
    )
    experiment = request.config.parse()
    folder = RunFolder(serialization_dir)
    with request.config.naming_errors():
        experiment.check_paths(is_resumed=recover and folder.has_checkpoint())
    if detect_layout() is None and experiment.cluster.num_nodes == 1 and not folder.record.exists():
        folder.check(recover, force)  # the rest needs the folder's lock, which rank 0 takes

    # Nodes that are started apart know each other by this, so it has only what is the same on all of them.
    identity = json.dumps([request.config.data, folder.path.name])
    job_id = hashlib.sha256(identity.encode()).hexdigest()[:16]
    return run_job(partial(_train_rank, request), experiment.cluster, node_rank, job_id)[0]


def _train_rank(request: _Request, job: Job) -> dict[str, Any]:
    with tolerant_streams(), reporting_full_disk(), ExitStack() as held:
        experiment = request.config.parse()
        with request.config.naming_errors():
            return _train(request, experiment, job, held)


def _train(request: _Request, experiment: Experiment, job: Job, held: ExitStack) -> dict[str, Any]:
    folder = RunFolder(request.folder)
    ranks = Ranks()
    experiment.build_accelerator(job.world_size, job.local_rank, job.device)  # only to check its options
    locations = {key: location for key in (_TRAINING, _VALIDATION) if (location := getattr(experiment, key))}
    digests = digest_on_all_nodes(locations, job, folder.path)
    opened = ranks.on_first(lambda: _open_folder(request, experiment, job, held, digests))
    record = RunRecord.model_validate(opened["record"])
    if record.keeps_first_defaults:
        experiment = experiment.with_first_defaults()

    reader = experiment.build_reader(record.reader_state, ranks)
    loader = experiment.training_loader(reader, record.global_batch_size, ranks)
    marks = {key: DataMark(digest=digest) for key, digest in digests.items()}
    marks[_TRAINING].examples = loader.order.size
    for key, location in locations.items():
        check_unchanged(location, record.data.get(key), marks[key], request.allow_changed_data)
    record.data = marks
    has_begun = False

    def set_up(chosen: Experiment) -> tuple[GradientDescentTrainer, DataLoader | None]:
        """With the loader of the test data. `auto` calls this again, with its runner-up, after a refusal."""
        nonlocal has_begun
        accelerator = chosen.build_accelerator(job.world_size, job.local_rank, job.device)
        model = chosen.build_model(reader, accelerator)
        model.packs_by_default = not record.keeps_first_defaults
        evaluation_loader = partial(
            chosen.evaluation_loader,
            reader,
            world_size=job.world_size,
            global_batch_size=record.global_batch_size,
            ranks=ranks,
            has_step_loss=model.has_step_loss,
        )
        validation = evaluation_loader(chosen.validation_data_path) if chosen.validation_data_path else None
        test_path = chosen.test_data_path if chosen.evaluate_on_test else None
        test = evaluation_loader(test_path, whole=True) if test_path else None
        for each in filter(None, [loader, validation, test]):
            each.goes_by_memory &= not record.keeps_first_defaults
        if not has_begun:
            record.reader_state = stored_state(reader)
            _take_over_folder(request, job, record, model, opened["is_resumed"])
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
        )
        return trainer, test

    trainer, test = set_up_as_chosen(request.config, experiment, job, record, loader, set_up)
    if job.rank == 0:
        folder.write_record(record)  # with what the backend has decided

    metrics = trainer.train()
    if test:
        wait_until_all_see(ranks, folder.best)
        ranks.together(lambda: load_best_weights(folder, trainer.model, trainer.wrapped))
        metrics |= {f"test_{name}": value for name, value in trainer.evaluate(test).items()}
        test.close()
        ranks.on_first(lambda: folder.write_metrics(metrics))
    return metrics


def _take_over_folder(request: _Request, job: Job, record: RunRecord, model: Model, is_resumed: bool) -> None:
    """Collective. Only now, when the data and the model have proved sound on every rank, does --force delete."""
    folder = RunFolder(request.folder)
    ranks = Ranks()
    if is_resumed:  # before the run's config and the model's files are written over
        ranks.on_first(lambda: check_same_base(folder, model))
    ranks.barrier()
    ranks.on_first(lambda: _begin(folder, request.config, record, is_resumed))
    _check_shared(folder, record, job)
    log_name = f"out_worker{job.rank}.log" if job.rank else "out.log"
    write_run_log(folder.path / log_name)
    ranks.on_first(lambda: folder.add_model_files(record, model.save_files))


def _open_folder(
    request: _Request, experiment: Experiment, job: Job, held: ExitStack, digests: dict[str, str]
) -> dict[str, Any]:
    """Take the folder's lock for as long as `held` is open, and decide whether a run goes on or starts."""
    folder = RunFolder(request.folder)
    if not folder.record.exists():  # nothing is put into a folder that isn't ours, not even a lock
        folder.check(request.recover, request.force)
    # After a restart, the attempt before may still be dying.
    patience = min(job.timeout, 40) if job.restart_count else 2
    held.enter_context(folder.locked(patience))

    is_own_restart = _is_own_restart(folder, job)
    recover = request.recover or is_own_restart
    force = request.force and not is_own_restart
    folder.check(recover, force)
    is_resumed = recover and folder.config.exists()
    if is_resumed:
        record = folder.read_record()
        check_same_run(read_json(folder.config), request.config.data, record.global_batch_size, folder)
        _forget_unused_data(record, folder, digests)
    else:
        rows = experiment.global_batch_size(job.world_size)
        record = RunRecord(global_batch_size=rows, model_files=[], keeps_first_defaults=False)
        if folder.record.exists():
            with request.config.naming_errors():
                check_inputs_survive(request.config.data, folder)

    _note_visit(record, experiment, job)
    return {"record": record.model_dump(mode="json"), "is_resumed": is_resumed}


def _is_own_restart(folder: RunFolder, job: Job) -> bool:
    """A job that its launcher starts again goes on with its run, whatever flags it was first given."""
    if not job.restart_count:
        return False
    try:
        return folder.read_record().job_id == job.job_id
    except ConfigurationError:
        return False


def _note_visit(record: RunRecord, experiment: Experiment, job: Job) -> None:
    accelerator = experiment.accelerator
    parts = [accelerator.name, accelerator.arguments, job.world_size, experiment.data_loader.batch_size]
    if experiment.data_loader.max_tokens:
        parts.append(experiment.data_loader.max_tokens)
    layout = json.dumps(parts, default=str)
    if layout != record.layout:  # what was timed on another layout says nothing of this one
        record.decisions = {}
    record.layout = layout
    record.job_id = job.job_id
    record.visit = uuid.uuid4().hex


def _forget_unused_data(record: RunRecord, folder: RunFolder, digests: dict[str, str]) -> None:
    """Data may change freely until something that the run keeps has come of it."""
    if not folder.has_been_scored():
        record.data.pop(_VALIDATION, None)
    if not folder.has_checkpoint() and not folder.best.exists():
        mark = record.data.pop(_TRAINING, None)
        if mark and mark.digest != digests[_TRAINING]:
            record.reader_state = None  # such as the labels of the earlier file


def _begin(folder: RunFolder, config: Config, record: RunRecord, is_resumed: bool) -> None:
    with writing_to(folder.record):
        if not is_resumed:
            folder.clear()
        folder.write_record(record)
        write_json(folder.config, config.data)


def _check_shared(folder: RunFolder, record: RunRecord, job: Job) -> None:
    """Every rank writes into the folder, and may have to read what another wrote."""
    if blind := wait_until_all_see(Ranks(), folder.record, lambda: folder.read_record().visit == record.visit):
        hosts = dict.fromkeys(job.members[rank].host for rank in blind)
        raise ConfigurationError(
            f"{folder.path}: "
            f"rank {some_of(blind)} (on {some_of(hosts)}) does not see what rank 0 (on {job.members[0].host}) "
            "wrote there. Every rank writes its part of a checkpoint, "
            "so the folder must be on a file system that all nodes share."
        )
