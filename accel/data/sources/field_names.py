"""A reader's `fields` option, and keeping track of the fields that a file has and the reader doesn't read.

A field whose name suggests that it holds content, or says what to train on, must be read or be set to null in `fields`.
Any other is metadata, which one line of the log names.
"""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from accel.common.errors import ConfigurationError, DataError, did_you_mean, some_of
from accel.data.sources.fields import fold_name, is_blank
from accel.data.sources.records import Record, read_records

logger = logging.getLogger(__name__)

Fields = dict[str, str | None]
"""The reader's own names to the file's. None leaves the field of that name unread."""

VERDICTS = ("label", "correct", "is_correct", "desirable", "is_good", "accepted", "is_valid")
"""Fields that may say that a record is an example of what not to do."""
WEIGHTS = ("weight", "sample_weight", "loss_weight", "train")

_FLAGS = {"true": True, "yes": True, "false": False, "no": False}
_BAD = ("-1", "-1.0", "bad", "wrong", "incorrect", "rejected", "undesirable", "contradiction")


class FieldNames:
    def __init__(self, fields: Fields | None = None, own_names: Collection[str] = ()) -> None:
        self.renamed = {fold_name(name): column for name, column in (fields or {}).items() if column is not None}
        self.ignored = frozenset(fold_name(name) for name, column in (fields or {}).items() if column is None)
        for name in self.renamed:
            if name not in own_names:
                raise ConfigurationError(
                    f"`fields`: the reader has no field '{name}'.{did_you_mean(name, own_names)} "
                    f"Keys are the reader's names ({some_of(own_names, len(own_names))}), and values the file's."
                )
        self.unread: dict[str, dict[str, None]] = defaultdict(dict)
        """For each file that this process has read, the names of the fields that were passed over."""
        self.reported: list[str] = []
        """The unread fields that have been logged."""

    def key(self) -> object:
        return sorted(self.renamed.items()), sorted(self.ignored)

    def column(self, name: str, option: str | int | None) -> str:
        """Return the file's name for the field `name`, which the option `<name>_field` may give too."""
        if name in self.renamed and option not in (None, name, self.renamed[name]):
            raise ConfigurationError(f"`fields.{name}` and `{name}_field` name different fields. Give only one.")
        column = self.renamed.get(name, name if option is None else str(option))
        if fold_name(column) in self.ignored:
            raise ConfigurationError(f"`fields`: '{column}' can't be left unread, since it is the reader's `{name}`.")
        return column

    def records(
        self,
        path: str,
        columns: Sequence[str],
        encoding: str | None,
        content: str = "",
        marks: Collection[str] = (),
        optional: Sequence[str] = (),
        numbered: str = "",
    ) -> Iterator[Record]:
        """Read `columns`, and refuse a record that would lose something with its other fields.

        `content` is a pattern for the names of fields that bear content, and `marks` are those of `VERDICTS` and
        `WEIGHTS` that this reader would have to obey. The values of the `optional` columns follow the others, and then
        those of all fields whose names match the pattern `numbered`, which `content` must match too.
        """

        def matters(name: str) -> bool:
            name = fold_name(name)
            return name not in self.ignored and (name in marks or bool(content and re.fullmatch(content, name)))

        @cache
        def is_numbered(name: str) -> bool:
            return bool(numbered and matters(name) and re.fullmatch(numbered, fold_name(name)))

        checked: dict[str, bool] = {}
        for record in read_records(path, columns, encoding, optional, also=matters):
            if further := [value for name, value in record.others.items() if is_numbered(name)]:
                record = replace(record, values=(*record.values, *further))
            for name, value in record.others.items():
                if is_numbered(name):
                    continue
                if name not in checked:
                    checked[name] = matters(name)
                    self.unread[path][name] = None
                if not checked[name] or is_blank(value):
                    continue
                if fold_name(name) in marks:
                    check_mark(name, value, record.place)
                elif isinstance(value, str | list | dict) and not is_among(value, record.values):
                    raise unread_content(name, record.place)
            yield record

    def report(self, path: str, names: Iterable[str]) -> None:
        """Log the unread fields that no earlier file had, so that a thousand shards give one line."""
        if new := [name for name in names if name not in self.reported]:
            self.reported += new
            logger.info("%s: these fields are not read: %s.", path, some_of((repr(name[:40]) for name in new), 30))


def as_flag(value: Any) -> bool | None:
    """Return what a yes-or-no field says, in JSON's spelling or a table's. None if it is neither."""
    text = str(value).strip().lower()
    try:
        return {0.0: False, 1.0: True}.get(float(text.replace(",", ".")))
    except ValueError:
        return _FLAGS.get(text)


def check_mark(
    name: str, value: Any, place: str, way_out: str = "Remove the records that are not to be learnt"
) -> None:
    """Refuse a record whose quality label or weight says that it is not to be trained like the others."""
    if fold_name(name) in VERDICTS:
        is_refused = as_flag(value) is False or str(value).strip().lower() in _BAD
    else:
        is_refused = not as_flag(value)
    if is_refused:
        raise DataError(
            f"{place}: '{name}' is {str(value)[:40]}, and the record would be trained like any other. "
            f"{way_out}. If the field means something else, {how_to_ignore(name)}."
        )


def is_among(value: Any, texts: Iterable[Any]) -> bool:
    """Whether each text in `value` stands in one of `texts`, as whole words, so that it is read after all."""
    known = {" ".join(str(text).split()) for text in texts}

    def is_known(part: Any) -> bool:
        if isinstance(part, dict | list):
            return all(map(is_known, part.values() if isinstance(part, dict) else part))
        wanted = " ".join(str(part).split())
        return is_blank(part) or wanted in known or any(_has_words(text, wanted) for text in known)

    return is_known(value)


def unread_content(name: str, place: str, advice: str = "Put it into a field that is read") -> DataError:
    return DataError(f"{place}: '{name}' has content that would not be trained on. {advice}, or {how_to_ignore(name)}.")


def how_to_ignore(name: str) -> str:
    key = name if name.isidentifier() else json.dumps(name)
    return f"give the reader `fields: {{{key}: null}}` to leave it unread"


def _has_words(text: str, wanted: str) -> bool:
    def is_inside_word(place: int) -> bool:
        pair = text[place - 1 : place + 1]
        return 0 < place < len(text) and pair.isascii() and pair.isalnum()

    start = text.find(wanted)
    while start >= 0 and (is_inside_word(start) or is_inside_word(start + len(wanted))):
        start = text.find(wanted, start + 1)
    return start >= 0
