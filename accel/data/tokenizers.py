"""Tokenizers: text to token ids, by bytes or by transformers."""

import hashlib
import os
import pickle
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from accel.common.config.registrable import Registrable
from accel.common.errors import ConfigurationError
from accel.common.storage.kept_files import next_copy

_DEEPEST_STATE = 8


class Tokenizer(Registrable):
    default_implementation = "bytes"
    builtin_modules = ("accel.data.tokenizers",)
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
        state = hashlib.sha256(repr(describe_state(vars(self))).encode()).hexdigest()
        return f"{type(self).__module__}.{type(self).__qualname__} {self.vocab_size} {state}"


def describe_state(value: object, depth: int = 0) -> object:
    """Describe a value for a cache key, the same in every process: without addresses, line numbers or unsorted sets."""
    if isinstance(value, str | bytes | int | float | None):
        return value
    if isinstance(value, CodeType):  # it can't hold itself, so its depth needs no limit
        return describe_state([value.co_code, value.co_names, value.co_consts])
    if depth < _DEEPEST_STATE:
        if isinstance(value, Mapping):
            return [(describe_state(key, depth + 1), describe_state(item, depth + 1)) for key, item in value.items()]
        if isinstance(value, list | tuple):
            return [describe_state(item, depth + 1) for item in value]
        if isinstance(value, Set):
            return sorted(repr(describe_state(item, depth + 1)) for item in value)
        if isinstance(value, FunctionType):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return describe_state([value.__code__, value.__defaults__, cells], depth + 1)
    try:
        return hashlib.sha256(pickle.dumps(value)).hexdigest()
    except Exception:  # such as a lock or an open file, which an object's own `__reduce__` may refuse in any way
        return type(value).__qualname__


@Tokenizer.register("bytes")
class ByteTokenizer(Tokenizer):
    """Each byte of UTF-8 is a token. Id 0 is padding, and 1 ends a text."""

    vocab_size = 258
    end_of_text = 1

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(errors="replace"), dtype=np.uint8).astype(np.int32) + 2 for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(token - 2 for token in ids if 2 <= token < self.vocab_size).decode(errors="replace")


# A transformers tokenizer, and the one place that imports that library for a config.


_WHERE_FROM = ("revision", "subfolder", "token", "use_auth_token", "cache_dir", "gguf_file")


@contextmanager
def loading(model_name: str) -> Iterator[Any]:
    """Yield the transformers module, and report a failure to find or read `model_name` as a `ConfigurationError`."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores are divided among the ranks
    try:
        import transformers
        from huggingface_hub.errors import StrictDataclassError
    except ImportError:
        raise ConfigurationError("needs the transformers package: pip install 'transformers>=5'.") from None
    transformers.logging.disable_progress_bar()
    if model_name.startswith((".", "/", "~")) and not os.path.isdir(os.path.expanduser(model_name)):
        raise ConfigurationError(f"there is no folder '{model_name}'.")
    try:
        yield transformers
    except (OSError, ValueError, ImportError, StrictDataclassError) as error:
        if "trust_remote_code=True" in str(error):
            raise ConfigurationError(
                f"'{model_name}' comes with code of its own. If you trust that code, set `trust_remote_code` to true: "
                "in the model, and in the tokenizer's `options`."
            ) from None
        # Most messages go on with advice for programmers, but a config's has its cause on the second line.
        lines = str(error).strip().splitlines()[: 2 if isinstance(error, StrictDataclassError) else 1]
        raise ConfigurationError(f"can't load '{model_name}': {' '.join(map(str.strip, lines))}") from None


@Tokenizer.register("huggingface")
class HuggingfaceTokenizer(Tokenizer):
    """The tokenizer of a model on the hub, or in a folder.

    `options` are passed to its `from_pretrained`: `src_lang`, `tgt_lang`, `revision`, `trust_remote_code` and others.
    """

    def __init__(self, model_name: str, options: dict[str, Any] | None = None) -> None:
        self.model_name = model_name
        self.options = options or {}
        copy = next_copy("tokenizer")
        self._kept = copy.folder
        self.inner = self._load()
        copy.promise(lambda folder: self._load().save_pretrained(folder))  # `inner` may have been changed by then
        self.own_template = self.inner.chat_template
        """The chat template that the tokenizer came with."""
        self.vocab_size = len(self.inner)
        self.end_of_text = self._find_end()
        self.start_of_text = self._find_start()
        # Each call leaves its own limits in the backend, which saves them with the vocabulary.
        self._own_limits = (self._backend.truncation, self._backend.padding) if self._backend else (None, None)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return list(self.inner(list(texts), add_special_tokens=False, verbose=False)["input_ids"])

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.inner.decode(list(ids), skip_special_tokens=True))

    def encode_input(self, text: str, pair: str | None, max_length: int) -> dict[str, list[int]]:
        encoded = self.inner(text, pair, truncation=True, max_length=max_length)
        return model_inputs(encoded, is_pair=pair is not None)

    def expect_words(self) -> str:
        """Get ready for texts that are split into words. Returns what to put before each word.

        Many vocabularies make the space before a word part of its first token, and a word without it is another word.
        """
        if "add_prefix_space" in self.options or self._splits_words_as_in_a_text(""):
            return ""
        # As an option, it is saved with the tokenizer, and whoever uses the export gets it too.
        self.inner = self._load(add_prefix_space=True)
        return " " if not self._splits_words_as_in_a_text("") and self._splits_words_as_in_a_text(" ") else ""

    def fingerprint(self) -> str:
        self._restore_limits()
        if self._backend:
            description = self._backend.to_str()
        else:
            description = repr([type(self.inner), self.model_name, sorted(self.inner.get_vocab().items())])
        options = sorted(item for item in self.options.items() if item[0] not in _WHERE_FROM)
        behaviour = [self.inner.truncation_side, self.inner.split_special_tokens, self.inner.model_input_names]
        parts = [self.start_of_text, self.end_of_text, options, behaviour, description]
        return hashlib.sha256(" ".join(map(str, parts)).encode()).hexdigest()

    def renumbers(self, other: "HuggingfaceTokenizer") -> bool:
        """Whether the ids of the other's tokens mean something else here."""
        numbers = self.inner.get_vocab()
        theirs = other.inner.get_vocab()
        if any(numbers.get(token, number) != number for token, number in theirs.items()):
            return True
        # Reserved tokens may be given new names, but a vocabulary of other words is another one.
        taken = set(numbers.values())
        ordinary = theirs.keys() - other.inner.get_added_vocab().keys()
        return sum(token not in numbers and theirs[token] in taken for token in ordinary) > len(ordinary) / 10

    def save(self, folder: Path) -> None:
        self._restore_limits()
        self.inner.save_pretrained(folder)

    @property
    def _backend(self) -> Any:
        """`None` for the tokenizers that are written in Python."""
        return getattr(self.inner, "backend_tokenizer", None)

    def _load(self, **further: Any) -> Any:
        # Left unset, `trust_remote_code` would have each rank ask at the terminal.
        options = {"trust_remote_code": False} | self.options | further
        source = self.model_name
        if self._kept:
            source = str(self._kept)
            options = {key: value for key, value in options.items() if key not in _WHERE_FROM}
        with loading(source) as transformers:
            try:
                inner = transformers.AutoTokenizer.from_pretrained(os.path.expanduser(source), **options)
            except (TypeError, KeyError, AttributeError) as error:
                hint = "Check `options`, and that it has" if self.options else "Check that it has"
                raise ValueError(f"{type(error).__name__}: {error}. {hint} a tokenizer's files.") from None
        # From a config alone, transformers makes a tokenizer with next to no vocabulary.
        if len(inner) - len(set(inner.all_special_ids)) < 2:
            raise ConfigurationError(
                f"'{self.model_name}' has no tokenizer files. Save the tokenizer there, or name the model it came from."
            )
        return inner

    def _find_end(self) -> int:
        ends = (self.inner.eos_token_id, self.inner.sep_token_id, self.inner.pad_token_id, 0)
        return int(next(token for token in ends if token is not None))

    def _find_start(self) -> int | None:
        """Return the id that the tokenizer puts before a text. GPT-2 has a `bos_token`, but never puts it there."""
        first = next(iter(self.inner("a")["input_ids"]), None)
        is_start = first in (self.inner.bos_token_id, self.inner.cls_token_id)
        # Where one token does both jobs, the end of a text already starts the next.
        return first if is_start and first != self.end_of_text else None

    def _splits_words_as_in_a_text(self, prefix: str) -> bool:
        running, first = self.encode(["of the", "of"])
        word = self.inner([prefix + "the"], is_split_into_words=True, add_special_tokens=False)["input_ids"]
        return bool(running[len(first) :] == word)

    def _restore_limits(self) -> None:
        if self._backend:
            truncation, padding = self._own_limits
            self._backend.enable_truncation(**truncation) if truncation else self._backend.no_truncation()
            self._backend.enable_padding(**padding) if padding else self._backend.no_padding()


def require_huggingface(tokenizer: Tokenizer) -> HuggingfaceTokenizer:
    if not isinstance(tokenizer, HuggingfaceTokenizer):
        raise ConfigurationError("this reader needs a tokenizer of type 'huggingface'.")
    return tokenizer


def model_inputs(encoded: Any, is_pair: bool = False) -> dict[str, list[int]]:
    """Return `tokens`, and `token_types` if informative. XLNet and Funnel mark the class token of a single text."""
    types = encoded.get("token_type_ids")
    has_types = types is not None and (is_pair or any(types))
    return {"tokens": encoded["input_ids"]} | ({"token_types": types} if has_types else {})
