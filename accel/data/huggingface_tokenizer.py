"""A transformers tokenizer, and the one place that imports that library for a config."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from accel.common.errors import ConfigurationError
from accel.data.tokenizers import Tokenizer


@contextmanager
def loading(model_name: str) -> Iterator[Any]:
    """Gives the transformers module, and reports a failure to find or read `model_name` as the user's to mend."""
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
        self.inner = self._load()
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
            description = repr([type(self.inner), self.inner.name_or_path, sorted(self.inner.get_vocab().items())])
        options = sorted(self.options.items())
        habits = [self.inner.truncation_side, self.inner.split_special_tokens, self.inner.model_input_names]
        parts = [self.start_of_text, self.end_of_text, options, habits, description]
        return hashlib.sha256(" ".join(map(str, parts)).encode()).hexdigest()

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
        with loading(self.model_name) as transformers:
            try:
                inner = transformers.AutoTokenizer.from_pretrained(os.path.expanduser(self.model_name), **options)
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
        """Having a token for it is not enough: GPT-2 has one, and never puts it there."""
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


def model_inputs(encoded: Any, is_pair: bool = False) -> dict[str, list[int]]:
    """`tokens`, and `token_types` where they say something. XLNet and Funnel mark the class token of a single text."""
    types = encoded.get("token_type_ids")
    has_types = types is not None and (is_pair or any(types))
    return {"tokens": encoded["input_ids"]} | ({"token_types": types} if has_types else {})
