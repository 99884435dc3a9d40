"""Lines of a data file that are left out or may be misread. A reader goes on past them, but never in silence."""

import logging
from collections import Counter
from types import TracebackType

from accel.common.notices import counted
from accel.common.remarks import remark

logger = logging.getLogger(__name__)

_SHOWN_CHARACTERS = 50


class Oddities:
    """Gives one warning for each kind when the block ends, with how many there were and where the first is."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._counts: Counter[str] = Counter()
        self._firsts: dict[str, str] = {}

    def add(self, what: str, line: int, text: str = "") -> None:
        """`what` has `{}` where the count of lines goes."""
        self._counts[what] += 1
        if what not in self._firsts:
            shown = text.strip()[:_SHOWN_CHARACTERS]
            self._firsts[what] = f"line {line}: {shown!r}" if shown else f"line {line}"

    def __enter__(self) -> "Oddities":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        # A reader that has had enough closes the generator. After an error, that is the one thing to say.
        if kind is None or kind is GeneratorExit:
            for what, count in self._counts.items():
                first = self._firsts[what] if count == 1 else f"the first is {self._firsts[what]}"
                remark(logger, self._path, f"{what.format(counted(count, 'line'))} ({first}).")
