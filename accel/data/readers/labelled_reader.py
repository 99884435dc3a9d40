"""The base of readers whose labels are classes, and the count of each file's labels that the cache keeps."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from accel.common.errors import DataError, some_of
from accel.common.ranks import Ranks
from accel.data.cache.filling import cached_rows
from accel.data.cache.recipe import Block, Piece, Recipe, Start
from accel.data.collation import Instance
from accel.data.readers.labels import MAX_LABELS, Labels, spell
from accel.data.readers.record_reader import LabelNumbers, RecordReader
from accel.data.sources.corpus import Corpus
from accel.data.sources.records import Record


class LabelledReader(RecordReader):
    """A reader whose labels are listed in the config, or else found in the training data."""

    labels: Labels | None = None

    def labels_in(self, record: Record) -> Iterable[Any]:
        raise NotImplementedError

    def needs_labels(self) -> bool:
        return True

    def label_values(self, path: str) -> Iterator[tuple[str, Any]]:
        """Each label in the file, with its place."""
        return ((record.place, value) for record in self.records(path) for value in self.labels_in(record))

    def fit(self, path: str) -> None:
        self._find_labels(Corpus.of(path).files)

    def fit_files(self, paths: Sequence[str]) -> None:
        self._find_labels(paths)
        if self.overrides(LabelledReader, "fit"):
            super().fit_files(paths)

    def fit_together(self, paths: Sequence[str], ranks: Ranks | None) -> None:
        if not self.overrides(LabelledReader, "fit", "fit_files"):
            self._find_labels(paths, ranks)
        elif len(paths) == 1 and not self.overrides(LabelledReader, "fit_files"):
            self.fit(paths[0])
        else:
            self.fit_files(paths)

    def labels_for(self, path: str) -> Labels:
        self._find_labels(Corpus.of(path).files)
        assert self.labels is not None
        return self.labels

    def read_files(self, paths: Sequence[str]) -> Iterator[Instance]:
        self._find_labels(paths)
        return super().read_files(paths)

    def label_numbers(self, paths: Sequence[str]) -> tuple[object, LabelNumbers]:
        self._find_labels(paths)
        return (self.labels.names, self.labels.number) if self.labels else super().label_numbers(paths)

    def state_dict(self) -> dict[str, Any]:
        return {"labels": self.labels.names} if self.labels else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "labels" in state:
            self.labels = Labels(state["labels"])

    def _find_labels(self, paths: Sequence[str], ranks: Ranks | None = None) -> None:
        if self.labels is not None or not self.needs_labels():
            return
        if self.overrides(LabelledReader, "label_values"):
            labels = Labels.discover(itertools.chain.from_iterable(map(self.label_values, paths)))
        else:
            labels = Labels.from_counts(
                (f"{path}: {place}", name, count)
                for path, rows in zip(paths, cached_rows(_LabelCounts(self), paths, ranks), strict=True)
                for name, (place, count) in rows.summary["findings"].items()
            )
        if not labels.names:
            raise DataError(f"{some_of(paths, 3)}: holds no examples.")
        self.labels = labels


def as_lists(example: Instance) -> Instance:
    """An instance of lists, with a mask before the labels."""
    fields = {key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in example.items()}
    labels = {"labels": fields.pop("labels")} if "labels" in fields else {}
    return {**fields, "mask": [1] * len(fields["tokens"]), **labels}


class _LabelCounts(Recipe):
    """Makes no rows. Its findings are the first place and the count of each name."""

    activity = "Counting the labels of"

    def __init__(self, reader: LabelledReader) -> None:
        self._reader = reader
        self.piece_key = repr(["labels", reader.code_key()])
        self.entry_key = repr(reader.records_key())

    def records(self, path: str) -> Iterator[Record]:
        return self._reader.records(path)

    def make(self, records: Sequence[Record]) -> Piece:
        counts: dict[str, list[int]] = {}
        for record in records:
            for value in self._reader.labels_in(record):
                counts.setdefault(spell(value, record.place), [record.line - records[0].line, 0])[1] += 1
        return Piece(notes=counts)

    def join(self, path: str, pieces: Iterator[tuple[Start, Piece]], findings: dict[str, Any]) -> Iterator[Block]:
        most_names = MAX_LABELS
        for start, piece in pieces:
            for name, (lines, count) in piece.notes.items():
                findings.setdefault(name, [start.below(lines), 0])[1] += count
            if len(findings) > most_names:
                # This refuses them before they fill the memory, unless many are spellings of one label.
                Labels.from_counts((f"{path}: {place}", name, count) for name, (place, count) in findings.items())
                most_names *= 2
        return iter(())
