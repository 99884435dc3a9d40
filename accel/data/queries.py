"""What a record asks of a trained model. A reader's `queries` gives one of these for each record, without its label."""

from collections.abc import Sequence
from dataclasses import dataclass

from accel.data.collation import Instance


@dataclass(frozen=True)
class Query:
    """A record that is one row, and is answered as a whole: with a label, a score or a vector."""

    place: str
    """The file and line, to start a message with."""
    rows: Sequence[Instance]
    """The model's arguments, ready for the reader's `collate`."""


@dataclass(frozen=True)
class Words(Query):
    """A sentence that wants a tag for each word. A long one is several rows."""

    words: Sequence[str]
    positions: Sequence[Sequence[int]]
    """For each row, where each of its words has its first token."""


@dataclass(frozen=True)
class Blanks(Query):
    """A text whose mask tokens are to be filled in. A long one is several rows."""

    text: str
    mask_token: str
    positions: Sequence[Sequence[int]]
    """For each row, where its mask tokens are."""


@dataclass(frozen=True)
class Prompt:
    """A text to go on from, or the source of a sequence-to-sequence model."""

    place: str
    tokens: Sequence[int]
    stop_tokens: Sequence[int] = ()
    """Any of these ends the answer, as do the ones that the model itself names."""
    reference: str | None = None
    """The answer that the record gives, if it has one."""
