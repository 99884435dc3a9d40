"""The base of readers that make examples of each record on its own."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from accel.data.cache.recipe import Block, Piece, Recipe, Start
from accel.data.cache.rows import Rows
from accel.data.cached_reader import CachedReader
from accel.data.collation import Instance
from accel.data.cut_off import CutOff
from accel.data.reader import Dataset
from accel.data.readers.packed_examples import Form, Packer, renumber, unpack, with_numbers
from accel.data.sources.records import Record

_FEW_INSTANCES = 100_000

LabelNumbers = Callable[[str, str], int]
"""Gives the number of a label, from its name and its place."""


class RecordReader(CachedReader):
    """Records in, examples of integers out. A subclass defines `records`, `examples` and `cache_key`."""

    def records(self, path: str) -> Iterator[Record]:
        """Of one file. The work that takes time belongs in `examples`."""
        raise NotImplementedError

    def examples(self, record: Record, cuts: CutOff) -> Iterable[Instance]:
        """Any number, which depend on the record's values alone. A field is a number or a flat list of integers."""
        raise NotImplementedError

    def cache_key(self) -> object:
        """Its `repr` changes whenever `examples` would give something else for the same record."""
        raise NotImplementedError

    def records_key(self) -> object:
        """Its `repr` changes whenever `records` would give something else for the same file."""
        return getattr(self, "fields", None), getattr(self, "encoding", None)

    def instance(self, example: Instance) -> Instance:
        """Add what need not be stored, such as a mask. The example's lists have become int64 arrays."""
        return example

    def label_numbers(self, paths: Sequence[str]) -> tuple[object, LabelNumbers]:
        """For a reader whose examples have `Named` labels: a key that changes with the numbers, and the numbers."""
        return None, _no_labels

    def uses_cache(self) -> bool:
        """A trial on the first few examples should not wait for all the others."""
        is_trial = self.max_instances is not None and self.max_instances <= _FEW_INSTANCES
        return not is_trial and super().uses_cache()

    def read_file(self, path: str) -> Iterator[Instance]:
        _, number_of = self.label_numbers([path])

        def number_at(place: str, name: str) -> int:
            return number_of(name, place)

        with self.counting_cuts(path) as cuts:
            for record in self.records(path):
                for example in self.examples(record, cuts):
                    yield self.instance(with_numbers(example, partial(number_at, record.place)))

    def recipe(self, paths: Sequence[str]) -> Recipe:
        return _ExamplesRecipe(self, paths)

    def dataset(self, path: str, rows: Rows) -> Dataset:
        findings = rows.summary["findings"]
        with self.counting_cuts(path) as cuts:
            cuts.merge(findings["cuts"], lambda place: f"{path}: {place}")
        return _Examples(rows, findings["forms"], self.instance)


def _no_labels(name: str, place: str) -> int:
    raise NotImplementedError("A reader with `Named` labels must define `label_numbers`.")


class _ExamplesRecipe(Recipe):
    def __init__(self, reader: RecordReader, paths: Sequence[str]) -> None:
        self._reader = reader
        labels_key, self._number_of = reader.label_numbers(paths)
        self.piece_key = repr([reader.code_key(), reader.reading_version, reader.cache_key()])
        self.entry_key = repr([reader.records_key(), labels_key])

    def records(self, path: str) -> Iterator[Record]:
        return self._reader.records(path)

    def make(self, records: Sequence[Record]) -> Piece:
        reader = self._reader
        packer = Packer()
        cuts = CutOff("")
        for record in records:
            for example in reader.examples(record, cuts):
                length = reader.length(reader.instance(with_numbers(example, lambda _: 0)))
                packer.add(example, length, record.place, record.line - records[0].line)

        def lines_below(place: str) -> int:
            owner = next((record for record in records if f"{place}:".startswith(f"{record.place}:")), records[0])
            return owner.line - records[0].line

        return packer.piece(cuts=cuts.state(lines_below))

    def join(self, path: str, pieces: Iterator[tuple[Start, Piece]], findings: dict[str, Any]) -> Iterator[Block]:
        def number_at(start: Start, name: str, lines: int) -> int:
            return self._number_of(name, f"{path}: {start.below(lines)}")

        forms: list[Form] = []
        cuts = CutOff(path)
        for start, piece in pieces:
            cuts.merge(piece.notes["cuts"], start.below)
            yield renumber(piece, forms, partial(number_at, start))
        findings["forms"] = forms
        findings["cuts"] = cuts.state(str)


class _Examples:
    def __init__(self, rows: Rows, forms: Sequence[Form], to_instance: Callable[[Instance], Instance]) -> None:
        self._rows = rows
        self._forms = forms
        self._to_instance = to_instance
        self.lengths: np.ndarray = rows.lengths

    def __getitem__(self, index: int) -> Instance:
        return self._to_instance(unpack(self._rows[index], self._forms))
