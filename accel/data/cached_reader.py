"""Readers whose instances come from the cache, and having one reader read all the files of a data path."""

import hashlib
import inspect
import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import cached_property, partial
from typing import Any

import numpy as np

from accel.common.randomness import seeded
from accel.common.ranks import Ranks
from accel.common.storage.cache import CacheError
from accel.data.cache.filling import cached_rows
from accel.data.cache.rows import Preprocessor, Rows
from accel.data.collation import Instance
from accel.data.reader import Dataset, DatasetReader, ModelInputs, Prompt, Query, concatenate
from accel.data.sources.corpus import AnyDataPath, Corpus
from accel.data.sources.field_names import FieldNames
from accel.data.tokenizers import describe_state

logger = logging.getLogger(__name__)


class CachedReader(DatasetReader):
    """The base of readers whose instances come from the cache."""

    reads_folders = False
    most_uncached_bytes: float = math.inf
    """The most bytes of files whose rows each rank may hold in memory, if the cache can't be written."""

    @cached_property
    def field_names(self) -> FieldNames:
        """The reader's `fields` option, and the record of the fields that it doesn't read."""
        return FieldNames()

    def read_file(self, path: str) -> Iterator[Instance]:
        """Yield the same instances as the cache holds, tokenising them lazily."""
        raise NotImplementedError

    def make_preprocessor(self, paths: Sequence[str]) -> Preprocessor:
        raise NotImplementedError

    def row_decoder(self, path: str, findings: dict[str, Any]) -> Callable[[np.ndarray], Instance]:
        """Return the function that makes an instance of a file's cached row, given the `findings` stored with it."""
        raise NotImplementedError

    def file_queries(self, path: str) -> Iterator[Query | Prompt]:
        """Implement `queries`, for a subclass that doesn't override `read`."""
        return super().queries(path)

    def queries(self, path: str) -> Iterator[Query | Prompt]:
        return super().queries(path) if self.overrides(CachedReader, "read") else self.file_queries(path)

    def uses_cache(self) -> bool:
        """Return False if a subclass overrides how files are read, since the preprocessor would bypass that."""
        return not self.overrides(CachedReader, "read", "instances")

    def overrides(self, base: type, *names: str) -> bool:
        return any(getattr(type(self), name) is not getattr(base, name) for name in names)

    def fit_together(self, paths: Sequence[str], ranks: Ranks | None) -> None:
        """Do `fit_files`, dividing the work among `ranks` if the reader can. With `ranks` it is collective."""
        self.fit_files(paths)

    def read(self, path: str) -> Iterator[Instance]:
        yield from self.read_files(Corpus.of(path).files)

    def read_files(self, paths: Sequence[str]) -> Iterator[Instance]:
        for path in paths:
            try:
                yield from self.read_file(path)
            finally:
                self.field_names.report(path, self.field_names.unread[path])

    def load(self, path: str) -> Dataset:
        return self.load_files(Corpus.of(path).files) if self.uses_cache() else super().load(path)

    def load_files(self, paths: Sequence[str], ranks: Ranks | None = None, may_hold: bool = True) -> Dataset:
        """Load the files through the cache. With `ranks` it is collective.

        If the cache can't be written, the rows are held in memory if `may_hold`, and otherwise `CacheError` is raised.
        """
        preprocessor = self.make_preprocessor(paths)
        limit = self.most_uncached_bytes if may_hold else -1
        # Files beyond `max_instances` are not read at all.
        groups = [paths] if self.max_instances is None else [[path] for path in paths]

        def datasets() -> Iterator[Dataset]:
            for group in groups:
                for path, rows in zip(group, cached_rows(preprocessor, group, ranks, limit), strict=True):
                    findings = rows.summary["findings"]
                    self.field_names.report(path, findings.get("unread", ()))
                    yield _CachedDataset(rows, self.row_decoder(path, findings))

        return concatenate(datasets(), self.max_instances)

    def code_key(self) -> str:
        """Hash the methods of the reader and its tokenizer, and the options that a subclass adds, for cache keys."""
        parts: list[object] = []
        for owner in (self, getattr(self, "tokenizer", None)):
            for base in type(owner).__mro__:
                methods = filter(inspect.isfunction, vars(base).values())
                parts += [base.__qualname__, *(describe_state(method.__code__) for method in methods)]
        if not type(self).__module__.startswith("accel."):
            options = inspect.signature(type(self).__init__).parameters
            parts += [
                (name, value)
                for name, value in vars(self).items()
                if name.lstrip("_") in options and isinstance(value, str | int | float | list | tuple | dict)
            ]
        return hashlib.sha256(repr(parts).encode()).hexdigest()


class _CachedDataset:
    def __init__(self, rows: Rows, decode: Callable[[np.ndarray], Instance]) -> None:
        self._rows = rows
        self._decode = decode
        self.lengths: np.ndarray = rows.lengths

    def __getitem__(self, index: int) -> Instance:
        return self._decode(self._rows[index])


# Having one reader read all the files of a data path.


_INPUTS_KEY = "accel_model_inputs"


def corpus_for(reader: DatasetReader, path: AnyDataPath) -> Corpus:
    return Corpus.of(path, partial(_takes_folder, reader))


def files_for(reader: DatasetReader, path: AnyDataPath) -> list[str]:
    """Return the paths that the reader is given, in order."""
    return corpus_for(reader, path).files


def fit_reader(reader: DatasetReader, path: AnyDataPath, ranks: Ranks | None = None) -> None:
    """Fit the reader to the training data. With `ranks` it is collective."""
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
    """Return the reader state that a run saves. The model's inputs are added here, where no subclass can omit them."""
    inputs = {key: value for key, value in asdict(reader.model_inputs).items() if value and key != "labels"}
    return reader.state_dict() | ({_INPUTS_KEY: inputs} if inputs else {})


def tell_of_model(reader: DatasetReader, inputs: ModelInputs) -> None:
    reader.model_inputs = inputs
    reader.set_model(inputs)


def restore_state(reader: DatasetReader, stored: dict[str, Any]) -> None:
    state = dict(stored)
    tell_of_model(reader, ModelInputs(**state.pop(_INPUTS_KEY, {})))
    reader.load_state_dict(state)


def load_files(reader: DatasetReader, files: Sequence[str], ranks: Ranks | None = None) -> Dataset:
    """Load the files as one dataset with random access. With `ranks` it is collective."""
    if isinstance(reader, CachedReader) and _is_cached(reader):
        return reader.load_files(files, ranks)
    return concatenate(map(reader.load, files), reader.max_instances)


def load_stream(reader: DatasetReader, files: Sequence[str], ranks: Ranks | None = None) -> Dataset | None:
    """Load a stream's files through the cache, for random access. None if the cache can't be used."""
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
    """Return whether the reader reads a folder itself, as one of images might. Unless it says so, try it."""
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
