"""Text to token ids."""

from collections.abc import Sequence

import numpy as np

from accel.common.errors import ConfigurationError
from accel.common.registrable import Registrable


class Tokenizer(Registrable):
    default_implementation = "bytes"
    builtin_modules = ("accel.data.tokenizers", "accel.data.huggingface_tokenizer")
    refused_types = {
        "pretrained_transformer": "it is named 'huggingface' here, and takes the same `model_name`.",
        **dict.fromkeys(
            ["spacy", "whitespace", "just_spaces", "character", "letters_digits"],
            "there is no vocabulary to number its tokens. Use 'bytes' or 'huggingface'.",
        ),
    }

    vocab_size: int
    end_of_text: int
    """The id that separates paragraphs."""
    start_of_text: int | None = None
    """The id that the model expects before each text, if there is one."""

    def encode(self, texts: Sequence[str]) -> Sequence[Sequence[int] | np.ndarray]:
        """The ids of each text, without special tokens."""
        raise NotImplementedError

    def decode(self, ids: Sequence[int]) -> str:
        """The text of ids that a model has generated, without special tokens."""
        raise ConfigurationError(f"{type(self).__name__} can't turn ids into text. Define its `decode(self, ids)`.")

    def encode_input(self, text: str, pair: str | None, max_length: int) -> dict[str, list[int]]:
        """One text or two as a classifier's input: `tokens`, special ones included, and whatever else it needs."""
        parts = [
            np.asarray(ids, dtype=np.int64).tolist() for ids in self.encode([text] if pair is None else [text, pair])
        ]
        while (excess := sum(len(part) + 1 for part in parts) - max_length) > 0 and any(parts):
            longest = max(parts, key=len)
            del longest[-max(1, min(excess, len(longest) // 8)) :]
        return {"tokens": [token for part in parts for token in (*part, self.end_of_text)]}

    def fingerprint(self) -> str:
        """Changes whenever the ids would; it names the cache of a tokenised file."""
        plain = {key: value for key, value in vars(self).items() if isinstance(value, str | int | float | list | dict)}
        return f"{type(self).__module__}.{type(self).__qualname__} {self.vocab_size} {plain}"


@Tokenizer.register("bytes")
class ByteTokenizer(Tokenizer):
    """Each byte of UTF-8 is a token. Id 0 is padding, and 1 ends a text."""

    vocab_size = 258
    end_of_text = 1

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(errors="replace"), dtype=np.uint8).astype(np.int32) + 2 for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(token - 2 for token in ids if 2 <= token < self.vocab_size).decode(errors="replace")
