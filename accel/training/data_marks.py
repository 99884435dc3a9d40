"""Noticing that a run's data has changed, by its content."""

import hashlib
import json
import logging
from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel

from accel.cluster.job import Job
from accel.common.errors import ConfigurationError, DataError, some_of
from accel.common.files import sample_digest
from accel.common.ranks import Ranks
from accel.data.sources.corpus import AnyDataPath, describe, files_in, local_paths, sources_of, without_bystanders

logger = logging.getLogger(__name__)

MOST_DIGESTED_BYTES = 2 << 30
"""Larger data is sampled, so that the other ranks don't wait long."""
_FEWEST_DIGESTED_BYTES = 1 << 12


class DataMark(BaseModel):
    """What a run remembers of a data file."""

    digest: str
    """Empty for what can't be read twice, such as a pipe."""
    examples: int | None = None


def digest_on_all_nodes(locations: Mapping[str, AnyDataPath], job: Job, run_folder: Path) -> dict[str, str]:
    """Collective. The digest of each location, under the same key. Refuses nodes whose copies differ."""

    def digests() -> dict[str, str]:
        return {key: _digest(location, run_folder) for key, location in locations.items()}

    ranks = Ranks()
    reports = ranks.gather(ranks.together(digests if job.local_rank == 0 or job.rank == 0 else dict))
    for key, location in locations.items():
        others = [rank for rank, report in enumerate(reports) if report and report[key] != reports[0][key]]
        if others:
            hosts = some_of(job.members[rank].host for rank in others)
            raise DataError(
                f"{describe(location)}: has other content on {hosts} than on "
                f"{job.members[0].host}. Every node must read the same data: copy it again."
            )
    return dict(reports[0])


def check_unchanged(path: AnyDataPath, before: DataMark | None, now: DataMark, is_allowed: bool) -> None:
    """Refuse data that is not what the run began with; or warn, if the user has allowed it."""
    if before is None or before.digest == now.digest:
        return
    location = describe(path)
    way_out = "Put the earlier data back, or train on in a new folder with trainer.initial_weights."
    if None not in (before.examples, now.examples) and before.examples != now.examples:
        raise ConfigurationError(
            f"{location}: has {now.examples} examples, but had {before.examples} when the run was saved, "
            f"so its place in the data is lost. {way_out}"
        )
    if not is_allowed:
        raise ConfigurationError(
            f"{location}: its content has changed since the run was saved, so this would not be the same training. "
            f"{way_out} After a mere correction, pass --allow-changed-data."
        )
    logger.warning("%s: its content has changed since the run was saved. The run goes on with it.", location)


def _digest(data_path: AnyDataPath, run_folder: Path) -> str:
    """Of the files' contents in their order. The config, which can't change, has the weights."""
    locations = [location for source in sources_of(data_path) for location in source.locations]
    groups = [without_bystanders(local_paths(location)) for location in locations]
    try:
        if len(groups) == 1 and len(groups[0]) == 1 and not groups[0][0].is_dir():
            return sample_digest(groups[0][0], MOST_DIGESTED_BYTES) if groups[0][0].is_file() else ""
        listed = [[named for path in group for named in _data_files(path, run_folder)] for group in groups]
        bytes_each = max(MOST_DIGESTED_BYTES // max(sum(map(len, listed)), 1), _FEWEST_DIGESTED_BYTES)
        marks = [[(name, sample_digest(file, bytes_each)) for name, file in files] for files in listed]
    except OSError as error:
        raise DataError(f"{error.filename or describe(data_path)}: can't be read: {error.strerror}.") from None
    return hashlib.sha256(json.dumps(marks).encode()).hexdigest()


def _data_files(path: Path, run_folder: Path) -> list[tuple[str, Path]]:
    """Each after its name within `path`, which to some readers is its label. The run's own files are left out."""
    if not path.is_dir():
        return [("", path)] if path.is_file() else []
    files = without_bystanders([file for file in files_in(path) if file.is_file()])
    if run_folder.resolve().is_relative_to(path.resolve()):
        files = [file for file in files if not file.resolve().is_relative_to(run_folder.resolve())]
    return [(file.relative_to(path).as_posix(), file) for file in files]
