"""Pairs of a better and a worse answer to one prompt."""

from collections.abc import Iterable, Sequence

import numpy as np

from accel.common.errors import DataError
from accel.data.chat.forms import Conversation, read_pair
from accel.data.chat.rows import Row
from accel.data.collation import IGNORED_LABEL, Instance
from accel.data.cut_off import CutOff
from accel.data.reader import DatasetReader
from accel.data.readers.chat import NO_ROOM, ConversationReader
from accel.data.sources.records import Record


@DatasetReader.register("preferences")
class PreferencesReader(ConversationReader):
    """Records with `prompt`, `chosen` and `rejected`, as texts or messages, with the options of `chat`.

    Without a `prompt`, it is the messages that both sides begin with. A pair is one row: `chosen_tokens`,
    `chosen_labels`, `rejected_tokens` and `rejected_labels`. Each side has the prompt, and `sequence_length` to itself.
    """

    def examples(self, record: Record, cuts: CutOff) -> Iterable[Instance]:
        chats = read_pair(record.values[0], record.place)
        chosen, rejected = map(self._row, chats)
        self._note_oddities(chats, cuts)
        if chosen is None or rejected is None:
            cuts.note(record.place, "left out {} with no answer to train on")
            return []

        cuts.add(record.place, max(row.tokens_past(self.sequence_length) for row in (chosen, rejected)))
        chosen_tokens, chosen_labels = chosen.fields(self.sequence_length)
        rejected_tokens, rejected_labels = rejected.fields(self.sequence_length)
        if any((labels == IGNORED_LABEL).all() for labels in (chosen_labels, rejected_labels)):
            cuts.note(record.place, NO_ROOM)
            return []
        if np.array_equal(chosen_tokens, rejected_tokens) and np.array_equal(chosen_labels, rejected_labels):
            cuts.note(record.place, "left out {} whose two sides are the same, as far as they fit in `sequence_length`")
            return []
        return [
            {
                "chosen_tokens": chosen_tokens,
                "chosen_labels": chosen_labels,
                "rejected_tokens": rejected_tokens,
                "rejected_labels": rejected_labels,
            }
        ]

    def length(self, instance: Instance) -> int:
        return len(instance["chosen_tokens"]) + len(instance["rejected_tokens"])

    def padded_length(self, instances: Sequence[Instance]) -> int:
        """Both sides go through the model as one batch."""
        return 2 * max(len(instance[key]) for instance in instances for key in ("chosen_tokens", "rejected_tokens"))

    def _row(self, chat: Conversation) -> Row | None:
        rows = self._maker.rows(chat, self.train_on)
        first = next(rows, None)
        if next(rows, None) is not None:
            raise DataError(
                f"{chat.place}: a side has several answers, and the chat template rewrites the earlier ones, so one "
                "row can't hold their targets. Set `train_on: 'last'`, or end each side with its first answer."
            )
        return first
