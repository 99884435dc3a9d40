"""Labels that are classes: their names and numbers, and the base of the readers that have them."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from accel.common.errors import ConfigurationError, DataError, did_you_mean, some_of
from accel.common.ranks import Ranks
from accel.data.cache.filling import cached_rows
from accel.data.cache.rows import Block, Piece, Preprocessor, Start
from accel.data.collation import Instance
from accel.data.readers.record_reader import LabelNumbers, RecordReader
from accel.data.sources.corpus import Corpus
from accel.data.sources.fields import is_missing, parse_list
from accel.data.sources.records import Record

logger = logging.getLogger(__name__)


# The classes of a labelled dataset, and the number of each; and labels that are real numbers.


MAX_LABELS = 100_000
_MOST_CLASSES_WITH_FRACTIONS = 20
_LARGEST_FLOAT32 = 3.4e38
_NUMBER = re.compile(r"[-+]?([0-9]+([.,][0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?")
_NO_NUMBER = re.compile(r"n/?a|nan|null|<na>|[-+]?inf(inity)?")
_THOUSANDS_OR_DECIMALS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")
_SPREADSHEET_ERRORS = re.compile(r"#(N/A|REF!|VALUE!|DIV/0!|NAME\?|NUM!|NULL!)")


class Labels:
    """Spellings that differ only in spacing or a trailing `.0` are one label.

    Another case of a listed name is that label, unless it could be two of them.
    """

    def __init__(self, names: Sequence[Any]) -> None:
        self.names = [spell(name, "labels") for name in names]
        self._numbers = {name: number for number, name in enumerate(self.names)}
        if len(self._numbers) < len(self.names):
            raise ConfigurationError(f"labels: '{Counter(self.names).most_common(1)[0][0]}' is listed twice.")
        spellings = Counter(map(_fold, self.names))
        self._folded = {_fold(name): number for name, number in self._numbers.items() if spellings[_fold(name)] == 1}

    @staticmethod
    def from_counts(counts: Iterable[tuple[str, str, int]]) -> "Labels":
        """Build the sorted labels from (first place, name, count) triples, each in its most common spelling."""
        spellings: dict[str, Counter[str]] = {}
        first_places: dict[str, str] = {}
        for place, name, count in counts:
            if name not in first_places:
                first_places[name] = place
                _refuse_list(name, place)
            spellings.setdefault(_fold(name), Counter())[name] += count
            if len(spellings) > MAX_LABELS:
                _refuse_scores(first_places, examples=len(spellings))
                raise DataError(f"{place}: there are more than {MAX_LABELS:,} labels. Is `label_field` right?")
        totals = {forms.most_common(1)[0][0]: forms.total() for forms in spellings.values()}
        _refuse_gaps(first_places)
        _refuse_scores(first_places, examples=sum(totals.values()))

        for forms in spellings.values():
            _refuse_cases(forms, first_places)
        if rare := [name for name, total in totals.items() if total == 1]:
            logger.warning("These labels occur only once, and may be slips: %s.", some_of(map(repr, rare)))
        is_numeric = all(re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", name) for name in totals)
        return Labels(sorted(totals, key=float) if is_numeric else sorted(totals, key=_fold))

    def in_order_of(self, head: Sequence[str]) -> "Labels":
        """Reorder the labels to match a trained head with as many classes. Labels that it lacks fill the gaps."""
        if len(head) != len(self.names):
            return self
        left = list(self.names)
        places: list[str | None] = [None] * len(head)
        for spelling in (str, _loosely):
            for place, known in enumerate(head):
                if places[place] is None and (same := [name for name in left if spelling(name) == spelling(known)]):
                    places[place] = left.pop(left.index(same[0]))
        return Labels([name or left.pop(0) for name in places])

    def number(self, value: Any, place: str) -> int:
        name = spell(value, place)
        number = self._numbers.get(name, self._folded.get(_fold(name)))
        if number is None:
            raise DataError(
                f"{place}: the label '{name[:60]}' is not one of "
                f"{some_of(self.names)}.{did_you_mean(name, self.names)} "
                "Labels come from the reader's `labels`, or else from the training file."
            )
        return number


def real_label(value: Any, place: str) -> float:
    """Return a label as a number, for a regression."""
    if isinstance(value, bool):
        return float(value)
    text = _fold(spell(value, place))
    if _THOUSANDS_OR_DECIMALS.fullmatch(text):
        raise DataError(
            f"{place}: the comma in the label '{text}' may mark thousands or decimals. "
            f"Write {text.replace(',', '')} or {text.replace(',', '.')}."
        )
    if not _NUMBER.fullmatch(text):
        raise DataError(f"{place}: the label {text[:60]!r} is not a plain number, such as 3.5, which regression needs.")
    number = float(text.replace(",", "."))
    if abs(number) > _LARGEST_FLOAT32:
        raise DataError(f"{place}: the label {text[:60]} is too large for a 32-bit float. Scale the labels down.")
    return number


def _refuse_list(name: str, place: str) -> None:
    """Refuse a list written in a table's cell, as in JSON: each set of labels would become a class."""
    if name.startswith("[") and parse_list(name) is not None:
        raise DataError(
            f"{place}: a label must be a name or a number, not the list {name[:40]}. "
            "If that is its name, list it in the reader's `labels`."
        )


def _refuse_cases(forms: Counter[str], first_places: dict[str, str]) -> None:
    """Refuse labels that differ only in case: 'Mb' and 'MB' are two classes, but 'pos' and 'Pos' are one."""
    names = {unicodedata.normalize("NFKC", name).replace("\u2212", "-") for name in forms}
    if len(names) > 1 and not {name.lower() for name in names} <= {"true", "false"}:
        rarest = forms.most_common()[-1][0]
        raise DataError(
            f"{first_places[rarest]}: the labels {some_of(map(repr, forms))} differ only in case. List all the classes "
            "in the reader's `labels`: with each of these to keep them apart, or with one to read them as that."
        )


def _refuse_gaps(first_places: dict[str, str]) -> None:
    """Refuse a missing value, such as 'NA', among labels that are numbers."""
    words = [name for name in first_places if not _NUMBER.fullmatch(_fold(name))]
    has_numbers = len(first_places) - len(words) > 1
    if words and has_numbers and all(_NO_NUMBER.fullmatch(_fold(word)) for word in words):
        raise DataError(
            f"{first_places[words[0]]}: the label is missing ({words[0]}). "
            "If that is a class, list it with the others in the reader's `labels`."
        )


def _refuse_scores(first_places: dict[str, str], examples: int) -> None:
    """Numbers with fractions are scores if they are many or seldom repeat. A few that do, as half stars, may not be."""
    names = list(first_places)
    numbers = [name for name in names if _NUMBER.fullmatch(_fold(name))]
    fractions = [name for name in numbers if not float(_fold(name).replace(",", ".")).is_integer()]
    if not fractions or len(numbers) < 0.9 * len(names):  # a few slips don't make classes of the rest
        return
    finding = f"{first_places[fractions[0]]}: the labels look like scores ({some_of(fractions, 3)})"
    way_out = (
        "For a regression, give the model `task: 'regression'`, or the reader `real_labels: true`. "
        "If they are classes, list them in the reader's `labels`."
    )
    if len(names) > _MOST_CLASSES_WITH_FRACTIONS or len(names) > max(2, examples / 2):
        raise DataError(f"{finding}, and each of the {len(names):,} would become a class. {way_out}")
    logger.warning("%s, but are read as %d classes. %s", finding, len(names), way_out)


def spell(value: Any, place: str) -> str:
    """Return a label's normalised name. Refuse a missing label, or a list."""
    if isinstance(value, list | dict):
        raise DataError(f"{place}: a label must be a name or a number, not {str(value)[:40]}.")
    if isinstance(value, bool):
        return str(value).lower()
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    name = "" if is_missing(value) else _tidy(text)
    if not name or _SPREADSHEET_ERRORS.fullmatch(name):
        raise DataError(f"{place}: the label is missing" + (f" ({name})." if name else "."))
    return name


@lru_cache(maxsize=4096)
def _tidy(text: str) -> str:
    name = " ".join(unicodedata.normalize("NFC", text).split())
    return re.sub(r"^(-?[0-9]+)[.,]00?$", r"\1", name)


def _loosely(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", _fold(name))


def _fold(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().replace("\u2212", "-")


# The base of readers whose labels are classes, and the count of each file's labels that the cache keeps.


class LabelledReader(RecordReader):
    """A reader whose labels are listed in the config, or else found in the training data."""

    labels: Labels | None = None
    real_labels = False
    """Whether labels are numbers to regress on, so that there are no classes to find."""

    def labels_in(self, record: Record) -> Iterable[Any]:
        raise NotImplementedError

    def instance(self, example: Instance) -> Instance:
        return as_lists(example)

    def fit(self, path: str) -> None:
        self._find_labels(Corpus.of(path).files)

    def fit_files(self, paths: Sequence[str]) -> None:
        self._find_labels(paths)
        if self.overrides(LabelledReader, "fit"):
            super().fit_files(paths)

    def fit_together(self, paths: Sequence[str], ranks: Ranks | None) -> None:
        if self.labels and (order := self.labels.in_order_of(self.model_inputs.labels).names) != self.labels.names:
            raise ConfigurationError(
                f"dataset_reader.labels: the model's trained head has them in the order {order}. "
                "List them so, or leave `labels` out."
            )
        if not self.overrides(LabelledReader, "fit", "fit_files"):
            self._find_labels(paths, ranks)
        elif len(paths) == 1 and not self.overrides(LabelledReader, "fit_files"):
            self.fit(paths[0])
        else:
            self.fit_files(paths)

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
        if self.labels is not None or self.real_labels:
            return
        labels = Labels.from_counts(
            (f"{path}: {place}", name, count)
            for path, rows in zip(paths, cached_rows(_LabelCounts(self), paths, ranks), strict=True)
            for name, (place, count) in rows.summary["findings"].items()
        )
        if not labels.names:
            raise DataError(f"{some_of(paths, 3)}: holds no examples.")
        self.labels = labels.in_order_of(self.model_inputs.labels)


def as_lists(example: Instance) -> Instance:
    """Convert an example's arrays to lists, and add an all-ones `mask` before the labels."""
    fields = {key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in example.items()}
    labels = {"labels": fields.pop("labels")} if "labels" in fields else {}
    return {**fields, "mask": [1] * len(fields["tokens"]), **labels}


class _LabelCounts(Preprocessor):
    """Caches a file's label counts and no rows. Its `findings` map each label to its first location and its count."""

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
