"""Whether what a built-in reader gives suits the model. Of a user's own reader, nothing is known beforehand."""

import logging
import os
from typing import Any

from accel.common.errors import ConfigurationError
from accel.data.huggingface_tokenizer import HuggingfaceTokenizer
from accel.data.reader import DatasetReader
from accel.models.huggingface import configuration
from accel.models.huggingface.loading import Origin
from accel.models.huggingface.tasks import TASKS, Objective

logger = logging.getLogger(__name__)


def tokenizer_of(reader: DatasetReader | None) -> HuggingfaceTokenizer | None:
    tokenizer = getattr(reader, "tokenizer", None)
    return tokenizer if isinstance(tokenizer, HuggingfaceTokenizer) else None


def check_kind(reader: Any, objective: Objective) -> None:
    if _is_built_in(reader) and reader.registered_name() not in objective.reader_names:
        suitable = " or ".join(f"'{name}'" for name in objective.reader_names)
        raise ConfigurationError(
            f"the task '{objective.name}' needs the reader {suitable}, not '{reader.registered_name()}'."
        )


def count_tokens(reader: Any, config: Any, origin: Origin, pretrained: bool) -> int | None:
    """How many rows the embeddings need, if that may be more than they have."""
    tokenizer = tokenizer_of(reader)
    rows = getattr(configuration.text_part(config), "vocab_size", None)
    advice = f"give the reader tokenizer: {{type: 'huggingface', model_name: '{origin.name}'}}."
    if tokenizer is None:
        if _is_built_in(reader) and (pretrained or (rows and reader.tokenizer.vocab_size > rows)):
            raise ConfigurationError(f"needs its own tokens: {advice}")
        return None
    if rows is None:  # CANINE reads code points
        return None

    is_own = os.path.realpath(os.path.expanduser(tokenizer.model_name)) == os.path.realpath(origin.name)
    # transformers' `vocab_size` leaves out the added tokens.
    if not is_own and tokenizer.inner.vocab_size > rows:
        raise ConfigurationError(f"needs its own tokens: {advice}")
    if not is_own and pretrained and _numbers_tokens_otherwise(tokenizer, origin):
        logger.warning(
            "The tokenizer of %s numbers its tokens otherwise than that of %s, whose weights then mean little. "
            "If that is not meant, %s",
            tokenizer.model_name,
            origin.name,
            advice,
        )
    return tokenizer.vocab_size


def check_length(reader: Any, model: Any) -> None:
    most = configuration.longest_input(model)
    if _is_built_in(reader) and most and reader.sequence_length > most:
        raise ConfigurationError(
            f"takes at most {most} tokens, but the reader's sequence_length is {reader.sequence_length}."
        )


def _is_built_in(reader: DatasetReader | None) -> bool:
    built_in = {name for task in TASKS.values() for name in task.reader_names}
    return reader is not None and reader.registered_name() in built_in


def _numbers_tokens_otherwise(tokenizer: HuggingfaceTokenizer, origin: Origin) -> bool:
    try:
        own = HuggingfaceTokenizer(origin.name, origin.options)
    except ConfigurationError:  # the model comes without one
        return False
    numbers = tokenizer.inner.get_vocab()
    return any(numbers.get(token, number) != number for token, number in own.inner.get_vocab().items())
