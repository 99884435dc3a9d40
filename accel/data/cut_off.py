"""Counting the tokens of a file that don't fit a reader's limits."""

import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from accel.common.notices import counted, tell_once

logger = logging.getLogger(__name__)


@dataclass
class Cuts:
    """What one limit has cut off."""

    examples: int = 0
    examples_cut: int = 0
    tokens_cut: int = 0
    most_tokens_cut: int = 0
    first_place: str | None = None


class CutOff:
    """The cuts in one file, by the name of the option that sets each limit."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.limits: dict[str, Cuts] = {}
        self.notes: dict[str, tuple[int, str]] = {}
        """For each thing that was noted: of how many records, and the place of the first."""

    def add(self, place: str, tokens_lost: int, option: str = "sequence_length") -> None:
        """Count one example, which lost no tokens if it fits."""
        cuts = self.limits.get(option) or self.limits.setdefault(option, Cuts())
        cuts.examples += 1
        if tokens_lost > 0:
            cuts.examples_cut += 1
            cuts.tokens_cut += tokens_lost
            cuts.most_tokens_cut = max(cuts.most_tokens_cut, tokens_lost)
            cuts.first_place = cuts.first_place or place

    def note(self, place: str, what: str, count: int = 1) -> None:
        """Count a record for a warning of its own. `what` has `{}` where the count of records goes."""
        before, first = self.notes.get(what, (0, place))
        self.notes[what] = (before + count, first)

    def state(self, store_place: Callable[[str], Any]) -> dict[str, Any]:
        """All of it as JSON, for `merge`."""
        limits = self.as_dict()
        for cuts in limits.values():
            if cuts["first_place"] is not None:
                cuts["first_place"] = store_place(cuts["first_place"])
        notes = {what: (count, store_place(place)) for what, (count, place) in self.notes.items()}
        return {"limits": limits, "notes": notes}

    def merge(self, state: dict[str, Any], load_place: Callable[[Any], str]) -> None:
        """Add what was counted in a later part of the file."""
        for option, later in state["limits"].items():
            cuts = self.limits.setdefault(option, Cuts())
            cuts.examples += later["examples"]
            cuts.examples_cut += later["examples_cut"]
            cuts.tokens_cut += later["tokens_cut"]
            cuts.most_tokens_cut = max(cuts.most_tokens_cut, later["most_tokens_cut"])
            if cuts.first_place is None and later["first_place"] is not None:
                cuts.first_place = load_place(later["first_place"])
        for what, (count, place) in state["notes"].items():
            self.note(load_place(place), what, count)

    def as_dict(self) -> dict[str, Any]:
        return {option: asdict(cuts) for option, cuts in self.limits.items()}

    def report(self, is_whole_file: bool = True) -> None:
        among = "" if is_whole_file else "the first "
        for what, (count, place) in self.notes.items():
            first = ("" if count == 1 else "the first is ") + place.removeprefix(f"{self.path}: ")
            tell_once(logger, self.path, f"{what.replace('{}', counted(count, 'record'))} ({first}).")
        for option, cuts in self.limits.items():
            if cuts.first_place:
                first = cuts.first_place.removeprefix(f"{self.path}: ")
                tell_once(
                    logger,
                    self.path,
                    f"{counted(cuts.tokens_cut, 'token')} cut off, from {cuts.examples_cut:,} of "
                    f"{among}{counted(cuts.examples, 'example')}, starting at {first}. "
                    f"To keep them all, raise the reader's `{option}` by {cuts.most_tokens_cut:,}.",
                )
