"""Counting the tokens of a file that don't fit a reader's limits."""

import logging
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

    def add(self, place: str, tokens_lost: int, option: str = "sequence_length") -> None:
        """Count one example, which lost no tokens if it fits."""
        cuts = self.limits.setdefault(option, Cuts())
        cuts.examples += 1
        if tokens_lost > 0:
            cuts.examples_cut += 1
            cuts.tokens_cut += tokens_lost
            cuts.most_tokens_cut = max(cuts.most_tokens_cut, tokens_lost)
            cuts.first_place = cuts.first_place or place

    def as_dict(self) -> dict[str, Any]:
        return {option: asdict(cuts) for option, cuts in self.limits.items()}

    def report(self, is_whole_file: bool = True) -> None:
        among = "" if is_whole_file else "the first "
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
