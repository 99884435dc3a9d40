"""The base of readers whose instances come from the cache."""

import hashlib
import inspect
import itertools
import math
from collections.abc import Iterator, Sequence
from types import CodeType

from accel.common.ranks import Ranks
from accel.data.cache.filling import cached_rows
from accel.data.cache.recipe import Recipe
from accel.data.cache.rows import Rows
from accel.data.collation import Instance
from accel.data.datasets import concatenate
from accel.data.queries import Prompt, Query
from accel.data.reader import Dataset, DatasetReader
from accel.data.sources.corpus import Corpus


class CachedReader(DatasetReader):
    reads_folders = False
    most_uncached_bytes: float = math.inf
    """Of the files whose rows every rank may hold in memory, if the cache can't be written."""

    def read_file(self, path: str) -> Iterator[Instance]:
        """The same instances as the cache gives, made as they are asked for."""
        raise NotImplementedError

    def recipe(self, paths: Sequence[str]) -> Recipe:
        raise NotImplementedError

    def dataset(self, path: str, rows: Rows) -> Dataset:
        """The instances of the rows that the recipe made of a file."""
        raise NotImplementedError

    def file_queries(self, path: str) -> Iterator[Query | Prompt]:
        """What `queries` gives, unless a subclass has its own `read`."""
        return super().queries(path)

    def queries(self, path: str) -> Iterator[Query | Prompt]:
        return super().queries(path) if self.overrides(CachedReader, "read") else self.file_queries(path)

    def uses_cache(self) -> bool:
        """Not if a subclass has its own way of reading, which the recipe would pass by."""
        return not self.overrides(CachedReader, "read", "instances")

    def overrides(self, base: type, *names: str) -> bool:
        return any(getattr(type(self), name) is not getattr(base, name) for name in names)

    def fit_together(self, paths: Sequence[str], ranks: Ranks | None) -> None:
        """`fit_files`, for a reader that can divide that work. With `ranks` it is collective."""
        self.fit_files(paths)

    def read(self, path: str) -> Iterator[Instance]:
        yield from self.read_files(Corpus.of(path).files)

    def read_files(self, paths: Sequence[str]) -> Iterator[Instance]:
        for path in paths:
            yield from self.read_file(path)

    def load(self, path: str) -> Dataset:
        return self.load_files(Corpus.of(path).files) if self.uses_cache() else super().load(path)

    def load_files(self, paths: Sequence[str], ranks: Ranks | None = None, may_hold: bool = True) -> Dataset:
        """With `ranks` it is collective. Unless it `may_hold` the rows in memory, it needs the cache."""
        recipe = self.recipe(paths)
        limit = self.most_uncached_bytes if may_hold else -1
        # Files beyond `max_instances` are not read at all.
        groups = [paths] if self.max_instances is None else [[path] for path in paths]
        datasets = itertools.chain.from_iterable(
            map(self.dataset, group, cached_rows(recipe, group, ranks, limit)) for group in groups
        )
        return concatenate(datasets, self.max_instances)

    def code_key(self) -> str:
        """Changes with the methods of the reader and its tokenizer, and with the options that a subclass adds."""
        parts: list[object] = []
        for owner in (self, getattr(self, "tokenizer", None)):
            for base in type(owner).__mro__:
                methods = filter(inspect.isfunction, vars(base).values())
                parts += [base.__qualname__, *(_describe_code(method.__code__) for method in methods)]
        if not type(self).__module__.startswith("accel."):
            options = inspect.signature(type(self).__init__).parameters
            parts += [
                (name, value)
                for name, value in vars(self).items()
                if name.lstrip("_") in options and isinstance(value, str | int | float | list | tuple | dict)
            ]
        return hashlib.sha256(repr(parts).encode()).hexdigest()


def _describe_code(code: object) -> object:
    """Without line numbers or addresses, and with sets in order, so that it is the same in every process."""
    if isinstance(code, CodeType):
        return code.co_code, code.co_names, list(map(_describe_code, code.co_consts))
    return sorted(map(repr, code)) if isinstance(code, frozenset) else code
