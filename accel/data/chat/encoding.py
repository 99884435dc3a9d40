"""The ids of a rendered conversation, and of an answer that follows it."""

from accel.data.huggingface_tokenizer import HuggingfaceTokenizer

_MAX_CHARACTERS_KEPT = 1 << 20


class ChatEncoder:
    """Each answer's context is encoded anew, so the ids of the turns that it has met are kept."""

    def __init__(self, tokenizer: HuggingfaceTokenizer, end_of_turn: str) -> None:
        self._tokenizer = tokenizer
        self._end = end_of_turn
        self._known: dict[str, list[int]] = {}
        self._characters_kept = 0
        # Such a token is cut out before anything else is done to a text, so that no other token reaches across it.
        self._splits_at_end = tokenizer.inner.is_fast and any(
            token.content == end_of_turn and not token.normalized and not token.single_word
            for token in tokenizer.inner.added_tokens_decoder.values()
        )

    def encode(self, text: str) -> list[int]:
        """As `apply_chat_template` would: the template has written all the special tokens."""
        *closed, rest = text.split(self._end)
        if not closed or not self._splits_at_end:
            return self._encode(text)
        # A piece is encoded with the token before it, since a tokenizer may treat the start of a text otherwise.
        ids = list(self._encode(closed[0] + self._end))
        for piece in closed[1:]:
            ids += self._encode(self._end + piece + self._end)[1:]
        return ids + self._encode(self._end + rest)[1:] if rest else ids

    def continuation(self, context: str, context_ids: list[int], answer: str) -> list[int] | None:
        """The ids with which the model would write `answer` after `context_ids`. None if none are found."""
        whole = self.encode(context + answer)
        if whole[: len(context_ids)] == context_ids:
            return whole[len(context_ids) :]

        # A token spans the two, such as a space with the word after it. At inference the context is already encoded.
        # Some tokenizers put a space before a text, which a lead then takes in the answer's place.
        wanted = self._tokenizer.inner.decode(whole)
        for lead in ("", "\n", self._end):
            lead_ids = self._encode(lead)
            ids = self._encode(lead + answer)[len(lead_ids) :]
            if self._tokenizer.inner.decode(context_ids + ids) == wanted:
                return ids
        return None

    def _encode(self, text: str) -> list[int]:
        if text not in self._known:
            if self._characters_kept > _MAX_CHARACTERS_KEPT:
                self._known.clear()
                self._characters_kept = 0
            self._characters_kept += len(text)
            self._known[text] = self._tokenizer.encode([text])[0]
        return self._known[text]
