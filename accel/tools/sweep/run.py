"""A sweep's folder: which run is which point's, what is left to do, and doing it."""

import gc
import json
import logging
import os
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from accel.cluster.layout import detect_layout
from accel.cluster.placement import choose_device
from accel.common.config.loading import flatten
from accel.common.credentials import without_secrets, without_secrets_in
from accel.common.data_warnings import counted
from accel.common.errors import AccelError, ConfigurationError, Preempted, some_of
from accel.common.processes import is_asked_to_stop
from accel.common.storage.files import read_json, write_json, writing_to
from accel.data.sources.corpus import sources_of
from accel.models.huggingface.tasks import TASKS
from accel.run.planned_run import Target
from accel.run.train import train
from accel.tools.compare import printable
from accel.tools.sweep.grid import Point, result_keys
from accel.tools.sweep.table import FORMAT_VERSION, Result, Table, tabulate
from accel.training.data_fingerprints import sampled_digest
from accel.training.run_folder import RunFolder, RunRecord

logger = logging.getLogger(__name__)

TABLE_NAME = "sweep.json"
"""The results, and the mark of a sweep's folder."""
_DATA_KEYS = ("train_data_path", "validation_data_path", "test_data_path")
_WAY_OUT = "Its results can't be compared with new ones. Undo the change, or sweep into a new folder."

State = Literal["new", "running", "unfinished", "failed", "finished"]


@dataclass(frozen=True)
class _StoredRun:
    folder: RunFolder
    config: dict[str, Any]
    record: RunRecord

    @property
    def has_results(self) -> bool:
        return self.record.is_finished or self.folder.has_weights() or self.folder.is_in_use()


@dataclass
class Member:
    """A point, and the folder of its run."""

    point: Point
    folder: RunFolder
    earlier: _StoredRun | None = None
    """The run that the folder held when the command began, if it goes on or has finished."""
    is_stale: bool = False
    """Whether the folder holds a run of another config, which never saved anything."""
    error: AccelError | None = None

    @property
    def state(self) -> State:
        """Look at the folder anew, since another job may be working on the same sweep."""
        if self.folder.is_in_use():
            return "running"
        has_begun = self.folder.config.exists() and not self.is_stale
        if has_begun and self.folder.metrics.exists() and self.folder.read_record().is_finished:
            return "finished"
        return "failed" if self.error else "unfinished" if has_begun else "new"

    @property
    def is_left(self) -> bool:
        return self.state not in ("finished", "running")


class Sweep:
    """Constructing it checks the folder against the points, and writes nothing."""

    def __init__(self, points: list[Point], folder: str | os.PathLike[str]) -> None:
        self.path = Path(folder)
        self.table_path = self.path / TABLE_NAME
        self._check_folder(points)
        self._swept = list(points[0].values)
        self._digests: dict[str, str] = {}
        stored = {path.name: run for path in RunFolder(self.path).contents() if (run := _read_run(path))}
        # A run is known by its config, so one from a grid with other keys is found under its earlier name.
        by_config = defaultdict(list)
        for run in stored.values():
            if run.record.fork is None:  # a fork's config doesn't tell how it was trained
                by_config[self._identity(run.config)].append(run)
        matches = [self._match(point, by_config[self._identity(point.config.data)]) for point in points]
        taken = {run.folder.path.name for run in matches if run}
        self.members = [
            Member(point, run.folder, run) if run else self._new_member(point, stored.get(point.name), taken)
            for point, run in zip(points, matches, strict=True)
        ]
        if others := sorted(stored.keys() - {member.folder.path.name for member in self.members}):
            logger.info("Not in this grid, and left as they are: %s.", printable(some_of(others)))

    def _check_folder(self, points: list[Point]) -> None:
        if os.path.lexists(self.path) and not self.path.is_dir():
            raise ConfigurationError(f"{self.path}: is not a folder.")
        with writing_to(self.path, make_folder=False):
            names = [path.name for path in RunFolder(self.path).contents()]
        table = read_json(self.table_path) if self.table_path.is_file() else None
        if names and not (isinstance(table, dict) and {"format_version", "settings", "runs"} <= table.keys()):
            raise ConfigurationError(
                f"{self.path}: is not an accel sweep, and holds {printable(some_of(names, 3))}. "
                "It is left as it is; choose another folder."
            )
        if table and table["format_version"] != FORMAT_VERSION:
            raise ConfigurationError(f"{self.table_path}: was written by a later release. Upgrade accel.")
        paths = (path for point in points for path in point.experiment.data_paths(*_DATA_KEYS).values())
        for location in {location for path in paths for source in sources_of(path) for location in source.locations}:
            if os.path.isdir(location) and self.path.resolve().is_relative_to(Path(location).resolve()):
                raise ConfigurationError(
                    f"{self.path}: is within the data folder {location}, where its {TABLE_NAME} would be read as data. "
                    "Choose another folder."
                )

    def _identity(self, config: dict[str, Any]) -> str:
        return json.dumps(result_keys(config, self._swept), sort_keys=True)

    def _match(self, point: Point, candidates: list[_StoredRun]) -> _StoredRun | None:
        for run in sorted(candidates, key=lambda run: run.folder.path.name != point.name):
            if not self._changes(point, run):
                if run.has_results:
                    self._check_data(point, run)
                return run
        return None

    def _changes(self, point: Point, run: _StoredRun) -> list[str]:
        """Describe each difference between the run and the point that can show in the results."""
        before = result_keys(run.config, self._swept)
        after = result_keys(point.config.data, self._swept)
        # With the very same config, another batch size was a launcher's doing.
        if dict(flatten(run.config)) != dict(flatten(without_secrets(point.config.data))):
            before["data_loader.global_batch_size"] = str(run.record.global_batch_size)
            after["data_loader.global_batch_size"] = str(point.experiment.global_batch_size(point.world_size))
        return [
            f"{key} ({before.get(key, 'unset')} to {after.get(key, 'unset')})"
            for key in before | after
            if before.get(key) != after.get(key)
        ]

    def _check_data(self, point: Point, run: _StoredRun) -> None:
        locations = point.experiment.data_paths(*_DATA_KEYS)
        for key in run.record.data.keys() & locations.keys():
            if (spelling := json.dumps(locations[key])) not in self._digests:
                self._digests[spelling] = sampled_digest(locations[key], self.path)
            if self._digests[spelling] != run.record.data[key].digest:
                raise ConfigurationError(
                    f"{run.folder.path}: was trained when {key} had other content than now. {_WAY_OUT}"
                )

    def _new_member(self, point: Point, in_the_way: _StoredRun | None, taken: set[str]) -> Member:
        folder = RunFolder(self.path / point.name)
        if in_the_way and in_the_way.record.fork:
            raise ConfigurationError(f"{folder.path}: holds a fork, and so no point of a sweep. Move it elsewhere.")
        if in_the_way and (in_the_way.has_results or point.name in taken):
            changes = printable(some_of(self._changes(point, in_the_way)))
            raise ConfigurationError(f"{folder.path}: was trained before a change of {changes}. {_WAY_OUT}")
        folder.check(recover=True, force=False)
        return Member(point, folder, is_stale=in_the_way is not None)

    def begin(self, job_size: int | None = None) -> None:
        """Check the points that are left on their number of ranks, which `job_size` overrules, and make the folder."""
        left = [member for member in self.members if member.is_left]
        starts_anew = any(member.earlier is None for member in left)
        for member in self.members:
            point = member.point
            world_size = job_size or point.world_size
            rows = point.experiment.global_batch_size(world_size)
            if starts_anew and member.earlier and (earlier := member.earlier.record.global_batch_size) != rows:
                raise ConfigurationError(
                    f"{member.folder.path}: took steps of {earlier} examples, and on {counted(world_size, 'rank')} "
                    f"the new runs would take {rows}. Pass -o data_loader.global_batch_size={earlier}."
                )
        for member in left:
            experiment = member.point.experiment
            with member.point.config.naming_errors():
                device = Target.of(experiment.cluster, 1).device
                experiment.build_accelerator(job_size or member.point.world_size, device=device)
        self.write(self.table())
        for member in left:
            if member.is_stale:
                with member.folder.locked(patience=0), writing_to(member.folder.record):
                    member.folder.clear()
                member.is_stale = False

    def run(self, max_restarts: int = 0) -> None:
        """Train what is left, one point after another, until all have been tried or a signal stops the sweep."""
        launcher = detect_layout()
        for member in self.members:
            cluster = member.point.experiment.cluster
            if not member.is_left:
                continue
            if (launcher.world_size if launcher else cluster.num_nodes) > 1:
                raise ConfigurationError(
                    "A sweep starts the processes of its runs itself, on one node, by distributed.num_processes. "
                    "For a scheduler or several nodes, pass --job-script, and submit the job array that it prints."
                )
            if not launcher:
                choose_device(cluster, 0, cluster.processes_per_node)
        self.begin(launcher.world_size if launcher else None)

        for number, member in enumerate(self.members, 1):
            if is_asked_to_stop():
                return
            if not member.is_left:
                continue
            logger.info("Run %d of %d: %s", number, len(self.members), member.folder.path)
            try:
                _train(member, max_restarts)
            except Preempted as stop:
                logger.info("%s", str(stop).removesuffix(" Pass --recover to go on."))
                return
            except AccelError as error:
                logger.error("%s: %s", member.folder.path, error)
                # Its traceback would keep the job's store, and so its port.
                member.error = (ConfigurationError if isinstance(error, ConfigurationError) else AccelError)(str(error))
            gc.collect()
            with suppress(ConfigurationError):  # on a full disk, the last attempt reports it
                self.write(self.table())

    def table(self) -> Table:
        results = []
        for member in self.members:
            state = member.state
            metrics = read_json(member.folder.metrics) if state == "finished" else {}
            error = without_secrets_in(str(member.error)) if state == "failed" else None
            results.append(Result(str(member.folder.path), member.point.values, state, error, metrics))
        experiment = self.members[0].point.experiment
        task = TASKS.get(str(experiment.model.arguments.get("task")))
        usual = getattr(task or experiment.model.constructor, "default_validation_metric", "-loss")
        named = experiment.trainer.signed_metrics if experiment.trainer.validation_metric else [usual]
        return tabulate(results, named if experiment.validation_data_path else None, usual)

    def write(self, table: Table) -> None:
        with writing_to(self.table_path):
            write_json(self.table_path, table.as_json())


def _train(member: Member, max_restarts: int) -> None:
    """Train in workers, forked from a server that has imported torch. Only they die if the point crashes."""
    train(member.point.config.data, member.folder.path, recover=True, max_restarts=max_restarts, in_workers=True)


def _read_run(path: Path) -> _StoredRun | None:
    """Return the run in that folder, if one has begun there."""
    folder = RunFolder(path)
    if not (folder.record.is_file() and folder.config.is_file()):
        return None
    config = read_json(folder.config)
    if not isinstance(config, dict) or not isinstance(config.get("trainer") or {}, dict):
        raise ConfigurationError(f"{folder.config}: is not a config. Save the run's config there as JSON.")
    return _StoredRun(folder, config, folder.read_record())
