"""Fingerprints of a run's data files, to detect that their content changed before a resume or differs across nodes."""

import hashlib
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from accel.cluster.job import Job
from accel.common.errors import ConfigurationError, DataError, some_of
from accel.common.ranks import Ranks
from accel.common.storage.cache import file_digest
from accel.common.storage.files import sample_digest
from accel.data.sources.corpus import AnyDataPath, data_files_only, describe, files_in, local_paths, sources_of

logger = logging.getLogger(__name__)

T = TypeVar("T")

MOST_DIGESTED_BYTES = 2 << 30
"""The most bytes a rank hashes between collectives. For larger data, each node's own copy is only sampled."""
_MIN_DIGESTED_BYTES = 1 << 12
_PART_BYTES = 1 << 28

_Listing = list[list[tuple[str, Path]]]
"""The files of each location, each with its name there."""


class DataFingerprint(BaseModel):
    """Hashes of a data path's content, stored in `run.json`."""

    digest: str
    """A hash of samples from each file. Empty for input that can't be read twice, such as a pipe."""
    whole_digest: str | None = None
    """A hash of every byte. If a stored fingerprint lacks it, the sampled hashes are compared."""
    examples: int | None = None

    def has_content_of(self, other: "DataFingerprint") -> bool:
        if self.whole_digest and other.whole_digest:
            return self.whole_digest == other.whole_digest
        return self.digest == other.digest


def fingerprint_on_all_nodes(
    locations: Mapping[str, AnyDataPath], job: Job, run_folder: Path
) -> dict[str, DataFingerprint]:
    """Collective. Return each location's fingerprint, under the same key. Refuses nodes whose copies differ."""
    return {key: _fingerprint(location, job, run_folder) for key, location in locations.items()}


def _fingerprint(location: AnyDataPath, job: Job, run_folder: Path) -> DataFingerprint:
    ranks = Ranks()

    def read(action: Callable[[], T]) -> T:
        def naming_errors() -> T:
            try:
                return action()
            except OSError as error:
                raise DataError(f"{error.filename or describe(location)}: can't be read: {error.strerror}.") from None

        return ranks.together(naming_errors)

    def of_this_node() -> tuple[str, str | None]:
        listing = _list(location, run_folder)
        parts = _parts(listing)
        is_small = sum(len(part) for _, part in parts) <= MOST_DIGESTED_BYTES
        return _sampled_digest(location, listing), _joined(listing, _digests(parts)) if is_small else None

    reports = ranks.gather(read(of_this_node if job.local_rank == 0 or job.rank == 0 else lambda: None))
    if others := [rank for rank, report in enumerate(reports) if report and report != reports[0]]:
        raise DataError(
            f"{describe(location)}: has other content on {some_of(job.members[rank].host for rank in others)} than on "
            f"{job.members[0].host}. Every node must read the same data: copy it again."
        )
    sampled, whole = reports[0]
    if whole is None:
        logger.info("%s: reading all of it once, so that a resume can tell whether it has changed.", describe(location))
        listing = read(lambda: _list(location, run_folder))
        parts = read(lambda: _parts(listing))
        # In rounds, so that no rank waits in a collective for as long as a large corpus takes.
        each = max(MOST_DIGESTED_BYTES // _PART_BYTES, 1)
        digests: list[str] = []
        for start in range(0, len(parts), each * ranks.size):
            own = parts[start + each * ranks.rank :][:each]
            digests += chain.from_iterable(ranks.gather(read(partial(_digests, own))))
        whole = _joined(listing, digests)
    return DataFingerprint(digest=sampled, whole_digest=whole)


def sampled_digest(location: AnyDataPath, run_folder: Path) -> str:
    """Return the `digest` that a fingerprint of the location would have now. It needs no process group."""
    try:
        return _sampled_digest(location, _list(location, run_folder))
    except OSError as error:
        raise DataError(f"{error.filename or describe(location)}: can't be read: {error.strerror}.") from None


def check_unchanged(path: AnyDataPath, before: DataFingerprint | None, now: DataFingerprint, is_allowed: bool) -> None:
    """Refuse data that is not what the run began with; or warn, if the user has allowed it."""
    if before is None:
        return
    location = describe(path)
    way_out = "Put the earlier data back, or go on with the new in a fork: -s NEW --from RUN."
    if None not in (before.examples, now.examples) and before.examples != now.examples:
        if before.has_content_of(now):  # as when this release obeys a mark that an earlier one passed over
            way_out = "The same file is read otherwise now. Go on in a fork: -s NEW --from RUN."
        raise ConfigurationError(
            f"{location}: has {now.examples} examples, but had {before.examples} when the run was saved, "
            f"so its place in the data is lost. {way_out}"
        )
    if before.has_content_of(now):
        return
    if not is_allowed:
        raise ConfigurationError(
            f"{location}: its content has changed since the run was saved, so this would not be the same training. "
            f"{way_out} After a mere correction, pass --allow-changed-data."
        )
    logger.warning("%s: its content has changed since the run was saved. The run goes on with it.", location)


def _groups(data_path: AnyDataPath) -> list[list[Path]]:
    locations = [location for source in sources_of(data_path) for location in source.locations]
    return [data_files_only(local_paths(location)) for location in locations]


def _list(data_path: AnyDataPath, run_folder: Path) -> _Listing:
    return [[named for path in group for named in _data_files(path, run_folder)] for group in _groups(data_path)]


def _parts(listing: _Listing) -> list[tuple[Path, range]]:
    """Cut the files into byte ranges, which ranks can hash in parallel."""
    sizes = [(file, file.stat().st_size) for files in listing for _, file in files]
    return [
        (file, range(start, min(start + _PART_BYTES, size)))
        for file, size in sizes
        for start in range(0, max(size, 1), _PART_BYTES)
    ]


def _digests(parts: Sequence[tuple[Path, range]]) -> list[str]:
    return [file_digest(file, part) for file, part in parts]


def _joined(listing: _Listing, digests: list[str]) -> str:
    names = [[name for name, _ in files] for files in listing]
    return hashlib.sha256(json.dumps([names, digests]).encode()).hexdigest()


def _sampled_digest(data_path: AnyDataPath, listing: _Listing) -> str:
    """Hash samples of the files in order. Mixing weights are left out: they are in the config, which can't change."""
    groups = _groups(data_path)
    if len(groups) == 1 and len(groups[0]) == 1 and not groups[0][0].is_dir():
        return sample_digest(groups[0][0], MOST_DIGESTED_BYTES) if groups[0][0].is_file() else ""
    bytes_each = max(MOST_DIGESTED_BYTES // max(sum(map(len, listing)), 1), _MIN_DIGESTED_BYTES)
    samples = [[(name, sample_digest(file, bytes_each)) for name, file in files] for files in listing]
    return hashlib.sha256(json.dumps(samples).encode()).hexdigest()


def _data_files(path: Path, run_folder: Path) -> list[tuple[str, Path]]:
    """Return (name within `path`, file) pairs; some readers use the name as a label. Skips the run's own files."""
    if not path.is_dir():
        return [("", path)] if path.is_file() else []
    files = data_files_only([file for file in files_in(path) if file.is_file()])
    if run_folder.resolve().is_relative_to(path.resolve()):
        files = [file for file in files if not file.resolve().is_relative_to(run_folder.resolve())]
    return [(file.relative_to(path).as_posix(), file) for file in files]
