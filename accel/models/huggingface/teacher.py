"""The frozen teacher of distillation: loading it, checking that it suits the student, and knowing it again.

No checkpoint holds the teacher. A run keeps the digests of its files, and loads it from those whenever it needs it.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel

from accel.common.errors import ConfigurationError, some_of
from accel.common.storage.cache import file_digests
from accel.common.storage.files import parse_record, read_json, write_json
from accel.common.storage.kept_files import next_copy
from accel.data.reader import DatasetReader
from accel.data.tokenizers import HuggingfaceTokenizer, loading
from accel.models.huggingface import configuration, reader_checks
from accel.models.huggingface.deferred import Unread, read_now
from accel.models.huggingface.loading import Origin, build, check_quantization, find_origin, quietly
from accel.models.huggingface.tasks.language_models import CausalLm
from accel.models.huggingface.weights import FrozenStorage, follow_autocast

FORMAT_VERSION = 1
_RECORD = "teacher.json"
# Later releases of a model give such tokens a meaning, and leave all others as they are.
_PLACEHOLDER = re.compile(r"[<\[].*(reserved|unused|placeholder|dummy).*[>\]]", re.IGNORECASE)


class TeacherRecord(BaseModel):
    """What a run knows its teacher by."""

    format_version: int = FORMAT_VERSION
    name: str
    commit: str | None
    files: dict[str, str]
    """The SHA-256 of the config and of each weights file, by its name."""
    is_nf4: bool


@dataclass(frozen=True)
class Teacher:
    """A loaded teacher, before a backend has adopted its weights."""

    model: Any
    task: CausalLm
    unread: Unread
    storage: FrozenStorage | None
    is_mapped: bool
    words: int
    """How many of the first rows of its matrices both it and the student came with."""


def load_teacher(
    name: str, revision: str | None, student: Any, student_origin: Origin, reader: DatasetReader | None, dtype: str
) -> Teacher:
    """Load the teacher of `student`, to be held in the `frozen_dtype` that `dtype` names. Doesn't communicate."""
    kept = next_copy("teacher")
    record = None
    if kept.folder:
        path = kept.folder / _RECORD
        record = parse_record(TeacherRecord, read_json(path), path, "record of a teacher", FORMAT_VERSION)
        revision = revision or (record.commit if record.name == name else None)
    if Path(name, "run.json").expanduser().is_file():
        raise ConfigurationError(f"{name} is a run. Export it with `accel consolidate`, and name the export.")
    origin = find_origin(name, revision, student_origin.trust_remote_code)
    reads_weights = not torch.empty(0).is_meta  # a dry run doesn't

    task = CausalLm()
    with loading(origin.name):
        config = origin.read_config()
        if not task.suits(config):
            raise ConfigurationError(f"{name}, a model of type '{config.model_type}', is no causal language model.")
        check_quantization(origin, config, pretrained=True)
        task.configure(config, None, pretrained=True)
        for _, part in configuration.parts(config):
            for key in filter(partial(hasattr, part), ("use_cache", "output_router_logits")):
                setattr(part, key, False)
        if record is None:
            _check_vocabulary(origin, config, student, student_origin, reader)
        if reads_weights:
            found = _describe(origin, dtype == "nf4")
            _check_same(found, record or found)
            kept.promise(lambda folder: write_json(folder / _RECORD, found.model_dump()))
        model, fresh, unread = build(origin, config, task.auto_class, False, reads_weights, seed=0)
        storage = FrozenStorage.of(dtype, origin, origin.read_config(), reads_weights or origin.commit is None)
    if fresh:
        raise ConfigurationError(
            f"{name} has no weights for {some_of(sorted(fresh), 3)}, so it would teach noise. "
            "Name a trained language model."
        )

    reader_checks.check_length(reader, model)
    words = _fit_rows(model, _rows_of(student.config), unread)
    follow_autocast(model)
    task.prepare(model, None)
    return Teacher(model.requires_grad_(False).eval(), task, unread, storage, reads_weights, words)


def _describe(origin: Origin, is_nf4: bool) -> TeacherRecord:
    paths = [Path(path) for path in (origin.file("config.json"), *origin.weights_files()) if path]
    files = {path.name: digest for path, digest in file_digests(paths).items()}
    return TeacherRecord(name=origin.location, commit=origin.commit, files=files, is_nf4=is_nf4)


def _check_same(found: TeacherRecord, recorded: TeacherRecord) -> None:
    if changed := [name for name in recorded.files | found.files if found.files.get(name) != recorded.files.get(name)]:
        raise ConfigurationError(
            f"{found.name} is not the teacher that this run began with: {some_of(changed, 3)} has changed. "
            "Put the original back or name its new place, or fork the run with --from, and name the new teacher there."
        )
    if found.is_nf4 != recorded.is_nf4:
        raise ConfigurationError(
            f"this run's teacher is {'' if recorded.is_nf4 else 'not '}rounded to NF4, and would otherwise teach "
            "something else. Leave `frozen_dtype` as it was."
        )


def _check_vocabulary(
    origin: Origin, config: Any, student: Any, student_origin: Origin, reader: DatasetReader | None
) -> None:
    """Compare the tokenizers. Where a model comes without one, only the sizes can be compared."""
    ours = reader_checks.tokenizer_of(reader) or _tokenizer_at(student_origin)
    theirs = _tokenizer_at(origin)
    if ours is None or theirs is None:
        sizes = _rows_of(config), _rows_of(student.config)
        cause = f"it has {sizes[0]:,} tokens, and the student {sizes[1]:,}" if sizes[0] != sizes[1] else None
    else:
        cause = _first_difference(theirs.inner.get_vocab(), ours.inner.get_vocab())
    if cause:
        raise ConfigurationError(
            f"{origin.name} has another vocabulary than the student: {cause}. Choose a teacher with the student's "
            "tokenizer, or train the student on the teacher's answers with the task 'causal_lm'."
        )


def _first_difference(teacher: dict[str, int], student: dict[str, int]) -> str | None:
    theirs, ours = ({number: token for token, number in numbers.items()} for numbers in (teacher, student))
    for number in sorted(theirs.keys() | ours.keys()):
        tokens = theirs.get(number), ours.get(number)
        if tokens[0] != tokens[1] and not any(_PLACEHOLDER.fullmatch(token or "") for token in tokens):
            its, own = ("no token" if token is None else repr(token[:30]) for token in tokens)
            return f"the id {number} is {its} for it, and {own} for the student"
    return None


def _tokenizer_at(origin: Origin) -> HuggingfaceTokenizer | None:
    with suppress(ConfigurationError), quietly():
        return HuggingfaceTokenizer(origin.name, origin.options)
    return None


def _rows_of(config: Any) -> int:
    return int(configuration.text_part(config).vocab_size)


def _fit_rows(model: Any, rows: int, unread: Unread) -> int:
    """Pad or cut the teacher's matrices to the student's `rows`, so that ranks split both alike. Return the fewer."""
    own = _rows_of(model.config)
    if own != rows:
        read_now(configuration.token_tables(model), unread)
        with quietly():
            model.resize_token_embeddings(rows, mean_resizing=False)
        for table in configuration.token_tables(model):
            table.data[own:] = 0
    return min(own, rows)
