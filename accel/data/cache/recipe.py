"""What a reader tells the cache: how to make pieces of a file's records, and rows of the pieces."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from accel.data.sources.records import Record


@dataclass(frozen=True)
class Piece:
    """What was made of a run of records. It must not depend on where in the file they are."""

    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)
    """JSON. A record is named by how many lines it is below the run's first."""


@dataclass(frozen=True)
class Start:
    """Where a piece's first record is."""

    place: str
    """Without the file's name, such as 'line 12'."""
    line: int

    def below(self, lines: int) -> str:
        """The place of a later record of the piece."""
        if self.line and self.place.endswith(f" {self.line}"):
            return f"{self.place.removesuffix(str(self.line))}{self.line + lines}"
        return f"{self.place} or soon after"


@dataclass(frozen=True)
class Block:
    """Finished rows."""

    values: np.ndarray
    """Of all the rows, one after the other."""
    sizes: np.ndarray
    """How many values each row has."""
    lengths: np.ndarray
    """What each row costs, in tokens."""


class Recipe(ABC):
    activity = "Tokenising"
    dtype: np.dtype = np.dtype(np.int32)
    """Of the rows."""
    piece_key: str
    """Changes whenever `make` would give something else for the same records."""
    entry_key: str
    """Changes whenever `records` or `join` would."""

    @abstractmethod
    def records(self, path: str) -> Iterator[Record]:
        """The cheap part: every rank that works on a file runs through all of them."""

    @abstractmethod
    def make(self, records: Sequence[Record]) -> Piece:
        """The costly part, which is divided among the ranks."""

    @abstractmethod
    def join(self, path: str, pieces: Iterator[tuple[Start, Piece]], findings: dict[str, Any]) -> Iterator[Block]:
        """The file's rows. What is put into `findings`, as JSON, is stored with them."""
