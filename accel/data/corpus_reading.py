"""Having one reader read all the files of a data path."""

import itertools
import logging
import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from accel.common.cache import CacheError
from accel.common.errors import ConfigurationError
from accel.common.randomness import seeded
from accel.common.ranks import Ranks
from accel.data.cached_reader import CachedReader
from accel.data.collation import Instance
from accel.data.datasets import concatenate
from accel.data.reader import READING_VERSION, Dataset, DatasetReader
from accel.data.sources.corpus import AnyDataPath, Corpus

logger = logging.getLogger(__name__)

_VERSION_KEY = "accel_reading_version"


def corpus_for(reader: DatasetReader, path: AnyDataPath) -> Corpus:
    return Corpus.of(path, partial(_takes_folder, reader))


def files_for(reader: DatasetReader, path: AnyDataPath) -> list[str]:
    """What the reader is given, one after the other."""
    return corpus_for(reader, path).files


def fit_reader(reader: DatasetReader, path: AnyDataPath, ranks: Ranks | None = None) -> None:
    """With `ranks` it is collective."""
    files = list(dict.fromkeys(files_for(reader, path)))
    if isinstance(reader, CachedReader):
        return reader.fit_together(files, ranks)
    try:
        reader.fit_files(files)
    except Exception as error:
        # Its `read` could not be tried before `fit`.
        if reader.reads_folders is not None or not any(map(os.path.isdir, files)) or not _wanted_a_file(error):
            raise
        reader.reads_folders = False
        fit_reader(reader, path)


def stored_state(reader: DatasetReader) -> dict[str, Any]:
    """What a run keeps of its reader. The version is added here, where no subclass can leave it out."""
    return {**reader.state_dict(), _VERSION_KEY: reader.reading_version}


def restore_state(reader: DatasetReader, stored: dict[str, Any]) -> None:
    state = dict(stored)
    version = state.pop(_VERSION_KEY, 1)
    if version not in range(1, READING_VERSION + 1):
        raise ConfigurationError(
            f"The run's data was read by the rules of version {version}, and this release knows up to "
            f"{READING_VERSION}. Upgrade accel."
        )
    reader.set_reading_version(version)
    reader.load_state_dict(state)


def load_files(reader: DatasetReader, files: Sequence[str], ranks: Ranks | None = None) -> Dataset:
    """With `ranks` it is collective."""
    if isinstance(reader, CachedReader) and _is_cached(reader):
        return reader.load_files(files, ranks)
    return concatenate(map(reader.load, files), reader.max_instances)


def stream_files(reader: DatasetReader, files: Sequence[str]) -> Iterator[Instance]:
    return itertools.islice(itertools.chain.from_iterable(map(reader.instances, files)), reader.max_instances)


def cached_stream(reader: DatasetReader, files: Sequence[str], ranks: Ranks | None = None) -> Dataset | None:
    """What `stream_files` gives, if that can be had in any order without holding it in memory."""
    if not isinstance(reader, CachedReader) or not _is_cached(reader):
        return None
    try:
        return reader.load_files(files, ranks, may_hold=False)
    except CacheError as error:
        logger.warning("%s This run tokenises its stream as it goes, and from the top after a resume.", error)
        return None


def _is_cached(reader: CachedReader) -> bool:
    return reader.uses_cache() and not reader.overrides(CachedReader, "load")


def _takes_folder(reader: DatasetReader, folder: str) -> bool:
    """A reader of images, say, has its own idea of what a folder holds. Only trying it tells."""
    if reader.reads_folders is not None:
        return reader.reads_folders
    try:
        with seeded(0):
            if type(reader).load is not DatasetReader.load and type(reader).read is DatasetReader.read:
                return len(reader.load(folder).lengths) > 0
            return next(iter(reader.read(folder)), None) is not None
    except Exception as error:  # any other fault comes up again when the folder is read
        return not _wanted_a_file(error)


def _wanted_a_file(error: BaseException | None) -> bool:
    """Whether something tried to open a folder as a file. Some libraries say so only in words."""
    while error is not None:
        if isinstance(error, IsADirectoryError) or "is a directory" in str(error).lower():
            return True
        error = error.__cause__ or error.__context__
    return False
