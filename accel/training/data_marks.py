"""Noticing that a run's data has changed, by its content."""

import hashlib
import logging
from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel

from accel.cluster.job import Job
from accel.common.errors import ConfigurationError, DataError, some_of
from accel.common.files import sample_digest
from accel.common.outputs import files_under
from accel.common.paths import local_path
from accel.common.ranks import Ranks

logger = logging.getLogger(__name__)

MOST_DIGESTED_BYTES = 2 << 30
"""Larger data is sampled, so that the other ranks don't wait long."""


class DataMark(BaseModel):
    """What a run remembers of a data file."""

    digest: str
    """Empty for what can't be read twice, such as a pipe."""
    examples: int | None = None


def digest_on_all_nodes(locations: Mapping[str, str], job: Job, run_folder: Path) -> dict[str, str]:
    """Collective. The digest of each location, under the same key. Refuses nodes whose copies differ."""

    def digests() -> dict[str, str]:
        return {key: _digest(local_path(location), run_folder) for key, location in locations.items()}

    ranks = Ranks()
    reports = ranks.gather(ranks.together(digests if job.local_rank == 0 or job.rank == 0 else dict))
    for key, location in locations.items():
        others = [rank for rank, report in enumerate(reports) if report and report[key] != reports[0][key]]
        if others:
            raise DataError(
                f"{location}: has other content on {some_of(job.members[rank].host for rank in others)} than on "
                f"{job.members[0].host}. Every node must read the same data: copy it again."
            )
    return dict(reports[0])


def check_unchanged(location: str, before: DataMark | None, now: DataMark, is_allowed: bool) -> None:
    """Refuse data that is not what the run began with; or warn, if the user has allowed it."""
    if before is None or before.digest == now.digest:
        return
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


def _digest(path: Path, run_folder: Path) -> str:
    try:
        if not path.is_dir():
            return sample_digest(path, MOST_DIGESTED_BYTES) if path.is_file() else ""
        files = _data_files(path.resolve(), run_folder.resolve())
        digest = hashlib.sha256()
        for file in files:
            digest.update(bytes(file.relative_to(path.resolve())))
            digest.update(sample_digest(file, MOST_DIGESTED_BYTES // len(files)).encode())
        return digest.hexdigest()
    except OSError as error:
        raise DataError(f"{error.filename or path}: can't be read: {error.strerror}.") from None


def _data_files(folder: Path, run_folder: Path) -> list[Path]:
    """Without hidden files, and without the run's own if its folder lies within."""
    files = [file for file in files_under(folder) if file.is_file()]
    if run_folder.is_relative_to(folder):
        files = [file for file in files if not file.is_relative_to(run_folder)]
    return [file for file in files if not any(part.startswith(".") for part in file.relative_to(folder).parts)]
