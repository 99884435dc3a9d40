"""Checks that a built-in dataset reader, with its tokenizer, suits the model."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from accel.common.devices import META
from accel.common.errors import ConfigurationError
from accel.common.storage.kept_files import run_has_begun
from accel.data.reader import NO_LIMIT, DatasetReader, ModelInputs
from accel.data.tokenizers import HuggingfaceTokenizer, loading
from accel.models.huggingface import configuration
from accel.models.huggingface.loading import Origin, find_origin, quietly, start_at_random
from accel.models.huggingface.sentence_modules import SentenceModules
from accel.models.huggingface.tasks import TASKS, Objective
from accel.models.huggingface.tasks.classifiers import trained_labels
from accel.models.huggingface.tasks.embedding import Embedding
from accel.models.huggingface.tasks.reranking import Reranking

_ROWS_FOR_A_USUAL_NORM = 256
_MIN_SHARE_OF_USUAL_NORM = 0.05
_MAX_SIMILARITY = 0.999


def describe_inputs(options: Mapping[str, Any]) -> ModelInputs:
    """Return what the `huggingface` model with these options expects. If it can't be loaded, building it says why."""
    objective = TASKS[options["task"]]
    try:
        with loading(options["model_name"]), quietly():
            origin = find_origin(options["model_name"], options.get("revision"), bool(options.get("trust_remote_code")))
            config = configuration.changed(origin.read_config(), None, options.get("config") or {})
            positions = _positions(origin, config, objective) or NO_LIMIT
            if issubclass(objective, Embedding | Reranking):
                read = SentenceModules.read if issubclass(objective, Embedding) else SentenceModules.read_cross_encoder
                own = read(origin.settings_file)
                positions = min(positions, own.longest or positions)
                return ModelInputs(positions, positions, own.source_prefix, own.target_prefix, own.lowercases)
    except ConfigurationError:
        return ModelInputs()
    labels = trained_labels(config) if objective.has_own_head and options.get("pretrained", True) else []
    return ModelInputs(positions, configuration.longest_target(config) or NO_LIMIT, labels=labels)


def _positions(origin: Origin, config: Any, objective: type[Objective]) -> int | None:
    limit = configuration.stated_positions(config)
    if not limit or objective.generates or getattr(config, "rope_parameters", None) or not objective.suits(config):
        return limit
    with META:  # an encoder's table may begin with rows that are no positions
        return configuration.longest_input(start_at_random(origin, config, objective.auto_class))


def tokenizer_of(reader: DatasetReader | None) -> HuggingfaceTokenizer | None:
    tokenizer = getattr(reader, "tokenizer", None)
    return tokenizer if isinstance(tokenizer, HuggingfaceTokenizer) else None


def check_kind(reader: Any, objective: Objective) -> None:
    if _is_built_in(reader) and reader.registered_name() not in objective.reader_names:
        suitable = " or ".join(f"'{name}'" for name in objective.reader_names)
        raise ConfigurationError(
            f"the task '{objective.name}' needs the reader {suitable}, not '{reader.registered_name()}'."
        )


def count_tokens(
    reader: Any, config: Any, origin: Origin, own: HuggingfaceTokenizer | None, pretrained: bool
) -> int | None:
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

    # transformers' `vocab_size` leaves out the added tokens.
    if not _is_own(tokenizer, origin) and tokenizer.inner.vocab_size > rows:
        raise ConfigurationError(f"needs its own tokens: {advice}")
    if own and pretrained and not run_has_begun() and tokenizer.renumbers(own):
        raise ConfigurationError(
            f"the tokenizer of {tokenizer.model_name} numbers its tokens otherwise than that of {origin.name}, whose "
            f"weights would mean nothing. Set `pretrained` to false, or {advice}"
        )
    return tokenizer.vocab_size


def own_tokenizer(reader: DatasetReader | None, origin: Origin) -> HuggingfaceTokenizer | None:
    """Return the model's own tokenizer, if it has one and the reader's is of transformers too."""
    tokenizer = tokenizer_of(reader)
    if tokenizer is None or _is_own(tokenizer, origin):
        return tokenizer
    try:
        return HuggingfaceTokenizer(origin.name, origin.options)
    except ConfigurationError:
        return None


def unlearnt_tokens(reader: Any, own: HuggingfaceTokenizer | None, model: Any, has_weights: bool) -> list[str]:
    """Return the tokens of the reader's vocabulary or chat template that the pretrained model was not trained on."""
    if (tokenizer := tokenizer_of(reader)) is None:
        return []
    added = tokenizer.inner.get_added_vocab()
    found = set() if own is None or own is tokenizer else added.keys() - own.inner.get_vocab().keys()
    in_template = reader.template_tokens() if hasattr(reader, "template_tokens") else set()
    for token, number in added.items():
        if number not in in_template:
            continue
        if own and own.own_template != tokenizer.inner.chat_template and token not in str(own.own_template):
            ends = (own.inner.bos_token, own.inner.eos_token, own.inner.cls_token, own.inner.sep_token)
            found |= {token} - set(ends)
        if has_weights and any(
            _is_untrained(table, number, added.values()) for table in configuration.token_tables(model)
        ):
            found.add(token)
    return sorted(found)


def _is_untrained(table: torch.Tensor, token: int, added: Iterable[int]) -> bool:
    """Detect an untrained token's embedding: it has decayed to near zero, or is parallel to another such row."""
    row = table[token].detach().float()
    usual = table[:: max(len(table) // _ROWS_FOR_A_USUAL_NORM, 1)].detach().float().norm(dim=1).median()
    others = table[sorted({*added, len(table) - 1} - {token})].detach().float()
    is_like_another = (torch.cosine_similarity(others, row[None]) > _MAX_SIMILARITY).any()
    return bool(row.norm() < _MIN_SHARE_OF_USUAL_NORM * usual or is_like_another)


def check_length(reader: Any, model: Any) -> None:
    most = configuration.longest_input(model)
    if _is_built_in(reader) and most and reader.sequence_length > most:
        raise ConfigurationError(
            f"takes at most {most} tokens, but the reader's sequence_length is {reader.sequence_length}."
        )


def _is_built_in(reader: DatasetReader | None) -> bool:
    built_in = {name for task in TASKS.values() for name in task.reader_names}
    return reader is not None and reader.registered_name() in built_in


def _is_own(tokenizer: HuggingfaceTokenizer, origin: Origin) -> bool:
    return os.path.realpath(os.path.expanduser(tokenizer.model_name)) == os.path.realpath(origin.name)
