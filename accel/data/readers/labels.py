"""The classes of a labelled dataset, and the number of each; and labels that are real numbers."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from accel.common.errors import ConfigurationError, DataError, did_you_mean, some_of
from accel.data.sources.cells import parse_list

logger = logging.getLogger("accel.data.labels")

MAX_LABELS = 100_000
_MOST_CLASSES_WITH_FRACTIONS = 20
_LARGEST_FLOAT32 = 3.4e38
_NUMBER = re.compile(r"[-+]?([0-9]+([.,][0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?")
_NO_NUMBER = re.compile(r"n/?a|nan|null|<na>|[-+]?inf(inity)?")
_THOUSANDS_OR_DECIMALS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")
_SPREADSHEET_ERRORS = re.compile(r"#(N/A|REF!|VALUE!|DIV/0!|NAME\?|NUM!|NULL!)")


class Labels:
    """Spellings that differ only in case, spacing or a trailing `.0` are one label, unless both are listed."""

    def __init__(self, names: Sequence[Any]) -> None:
        self.names = [spell(name, "labels") for name in names]
        self._numbers = {name: number for number, name in enumerate(self.names)}
        if len(self._numbers) < len(self.names):
            raise ConfigurationError(f"labels: '{Counter(self.names).most_common(1)[0][0]}' is listed twice.")
        self._folded = {_fold(name): number for name, number in reversed(self._numbers.items())}

    @staticmethod
    def discover(values: Iterable[tuple[str, Any]]) -> "Labels":
        """From (place, value) pairs: each label in its most common spelling, sorted."""
        return Labels.from_counts((place, spell(value, place), 1) for place, value in values)

    @staticmethod
    def from_counts(counts: Iterable[tuple[str, str, int]]) -> "Labels":
        """The same from (first place, name, count)."""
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
            if len(forms) > 1:
                logger.warning(
                    "Reading %s as one label. To keep them apart, list them in `labels`.", some_of(map(repr, forms))
                )
        if rare := [name for name, total in totals.items() if total == 1]:
            logger.warning("These labels occur only once, and may be slips: %s.", some_of(map(repr, rare)))
        is_numeric = all(re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", name) for name in totals)
        return Labels(sorted(totals, key=float) if is_numeric else sorted(totals, key=_fold))

    def same_names(self, others: Iterable[Any]) -> bool:
        """Whether `others` are these labels, in any order, case or spacing."""
        return sorted(_fold(spell(name, "labels")) for name in others) == sorted(map(_fold, self.names))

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
    """A label as a number, for a regression."""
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
    """A table's cell for what is refused in JSON: each set of labels would become a class."""
    if name.startswith("[") and parse_list(name) is not None:
        raise DataError(
            f"{place}: a label must be a name or a number, not the list {name[:40]}. "
            "If that is its name, list it in the reader's `labels`."
        )


def _refuse_gaps(first_places: dict[str, str]) -> None:
    """Among labels that are numbers, 'NA' is no class."""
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
    """A label's name."""
    if isinstance(value, list | dict):
        raise DataError(f"{place}: a label must be a name or a number, not {str(value)[:40]}.")
    if isinstance(value, bool):
        return str(value).lower()
    is_missing = value is None or value != value
    name = "" if is_missing else _tidy(value.decode(errors="replace") if isinstance(value, bytes) else str(value))
    if not name or _SPREADSHEET_ERRORS.fullmatch(name):
        raise DataError(f"{place}: the label is missing" + (f" ({name})." if name else "."))
    return name


@lru_cache(maxsize=4096)
def _tidy(text: str) -> str:
    name = " ".join(unicodedata.normalize("NFC", text).split())
    return re.sub(r"^(-?[0-9]+)[.,]00?$", r"\1", name)


def _fold(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().replace("\u2212", "-")
