"""The classes of a labelled dataset, and the number of each."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from accel.common.errors import ConfigurationError, DataError, did_you_mean, some_of

logger = logging.getLogger(__name__)

MAX_LABELS = 100_000
_SPREADSHEET_ERRORS = re.compile(r"#(N/A|REF!|VALUE!|DIV/0!|NAME\?|NUM!|NULL!)")


class Labels:
    """Spellings that differ only in case, spacing or a trailing `.0` are one label, unless both are listed."""

    def __init__(self, names: Sequence[Any]) -> None:
        self.names = [_spell(name, "labels") for name in names]
        self._numbers = {name: number for number, name in enumerate(self.names)}
        if len(self._numbers) < len(self.names):
            raise ConfigurationError(f"labels: '{Counter(self.names).most_common(1)[0][0]}' is listed twice.")
        self._folded = {_fold(name): number for name, number in reversed(self._numbers.items())}

    @staticmethod
    def discover(values: Iterable[tuple[str, Any]]) -> "Labels":
        """From (place, value) pairs: each label in its most common spelling, sorted."""
        spellings: dict[str, Counter[str]] = {}
        for place, value in values:
            name = _spell(value, place)
            spellings.setdefault(_fold(name), Counter())[name] += 1
            if len(spellings) > MAX_LABELS:
                raise DataError(f"{place}: there are more than {MAX_LABELS:,} labels. Is `label_field` right?")
        for forms in spellings.values():
            if len(forms) > 1:
                logger.warning(
                    "Reading %s as one label. To keep them apart, list them in `labels`.", some_of(map(repr, forms))
                )
        totals = {forms.most_common(1)[0][0]: forms.total() for forms in spellings.values()}
        if rare := [name for name, total in totals.items() if total == 1]:
            logger.warning("These labels occur only once, and may be slips: %s.", some_of(map(repr, rare)))
        is_numeric = all(re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", name) for name in totals)
        return Labels(sorted(totals, key=float) if is_numeric else sorted(totals, key=_fold))

    def number(self, value: Any, place: str) -> int:
        name = _spell(value, place)
        number = self._numbers.get(name, self._folded.get(_fold(name)))
        if number is None:
            raise DataError(
                f"{place}: the label '{name[:60]}' is not one of "
                f"{some_of(self.names)}.{did_you_mean(name, self.names)} "
                "Labels come from the reader's `labels`, or else from the training file."
            )
        return number


def _spell(value: Any, place: str) -> str:
    if isinstance(value, list | dict):
        raise DataError(f"{place}: a label must be a name or a number, not {str(value)[:40]}.")
    name = "" if value is None or value != value else " ".join(unicodedata.normalize("NFC", str(value)).split())
    if not name or _SPREADSHEET_ERRORS.fullmatch(name):
        raise DataError(f"{place}: the label is missing" + (f" ({name})." if name else "."))
    return name.lower() if isinstance(value, bool) else re.sub(r"^(-?[0-9]+)[.,]00?$", r"\1", name)


def _fold(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().replace("\u2212", "-")
