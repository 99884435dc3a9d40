"""Runs of earlier releases.

Such a run's config left keys unset whose defaults have since changed. Its migration pins each of them to the value that
the run had.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from accel.checkpoint.sources import open_saved
from accel.common import devices
from accel.common.config.blueprint import Blueprint, options_of
from accel.common.errors import CheckpointError, DataError
from accel.common.storage.files import read_json
from accel.common.storage.text_files import format_suffix
from accel.data.reader import DatasetReader
from accel.data.readers.text import holds_records
from accel.data.sources.columnar import is_columnar
from accel.data.sources.corpus import Corpus
from accel.data.tokenizers import HuggingfaceTokenizer, model_inputs
from accel.model import Model
from accel.training.run_folder import FORMAT_VERSION, RunFolder, RunRecord
from accel.training.settings import Defaults

Settings = Iterator[tuple[str, Any]]
"""Dotted keys within one section of a config, with their values."""


def read_run(folder: RunFolder, config: dict[str, Any], device: torch.device) -> RunRecord:
    """Return the run's record in today's format. The file is left as it is.

    `config` is the run's, and has been checked. `device` is where the run is to be used.
    """
    record = folder.read_record()
    if record.format_version == FORMAT_VERSION:
        return record

    # Version 3 marks the runs that it took over from versions 1 and 2.
    began_with_3 = not read_json(folder.record).get("keeps_first_defaults", True)
    record.defaults = Defaults(portable_dropout=began_with_3 and devices.is_host(device))
    if not began_with_3:
        record.pins["trainer.whole_step_statistics"] = False

    model = Blueprint.parse(Model, config["model"])
    record.pins |= _pins("model", model, _model_settings(model, folder, began_with_3))
    embeds = model.arguments.get("task") == "embedding"
    metric = str(config.get("trainer", {}).get("validation_metric"))
    if embeds and ("mrr" in metric or "accuracy" in metric):  # they were within each step, so its best is scored again
        record.yardstick = 1
    reading_rules = (record.reader_state or {}).pop("accel_reading_version", 1)
    for section in filter(config.get, ("dataset_reader", "validation_dataset_reader")):
        reader = Blueprint.parse(DatasetReader, config[section])
        record.pins |= _pins(section, reader, _reader_settings(reader, reading_rules, config["train_data_path"]))
        if embeds:  # it has trained without its file's negatives
            record.pins |= _pins(section, reader, iter([("fields.negative", None), ("fields.negatives", None)]))
    record.format_version = FORMAT_VERSION
    return record


def _pins(section: str, blueprint: Blueprint[Any], settings: Settings) -> dict[str, Any]:
    """Leave out the settings that the section's class does not take."""
    takes = options_of(blueprint.constructor)
    return {f"{section}.{key}": value for key, value in settings if key.partition(".")[0] in takes}


def _model_settings(model: Blueprint[Any], folder: RunFolder, began_with_3: bool) -> Settings:
    options = model.arguments
    if not began_with_3 and options.get("packing", "auto") == "auto":
        yield "packing", False
    if options.get("task") == "preference" and options.get("dropout") is None:
        yield "dropout", "own"
    if options.get("task") == "embedding":
        yield "pooling", "mean"
    if options.get("lora"):
        yield "lora.modules_to_save", []
        with suppress(CheckpointError):
            if adapter := open_saved([folder.path]).adapter:
                yield "lora.target_modules", adapter.config["target_modules"]


def _reader_settings(reader: Blueprint[Any], reading_rules: int, data_path: Any) -> Settings:
    """The rules have numbers of their own: 1 in the first release, and 2 in the next two."""
    yield "train_on_empty_answers", True
    yield "parse_special_tokens", True
    yield "padding_tags", []
    takes = options_of(reader.constructor)
    if "text_field" in takes and "format" in takes and reader.arguments.get("text_field") is None:
        encoding = reader.arguments.get("encoding")
        if reading_rules == 1 or any(_was_prose(path, encoding) for path in Corpus.inputs_of(data_path)):
            yield "format", "plain"
    if reading_rules > 1:
        return

    yield "add_start_token", False
    yield "mask_special_tokens", True
    yield "truncate", True
    section = reader.arguments.get("tokenizer")
    if section is None or section.constructor is not HuggingfaceTokenizer:
        return
    tokenizer = section.build()
    as_loaded = tokenizer.inner
    if not reader.arguments.get("pair_field") and "token_types" in model_inputs(as_loaded("a")):
        yield "tokenizer.options.model_input_names", ["input_ids", "attention_mask"]
    if "words_field" in takes and (tokenizer.expect_words() or tokenizer.inner is not as_loaded):
        yield "tokenizer.options.add_prefix_space", False


def _was_prose(path: str, encoding: str | None) -> bool:
    """Whether the second rules took a local file for prose, and today's take it for records or refuse it."""
    if not Path(path).is_file() or is_columnar(path):
        return False
    try:
        return holds_records(path, encoding) and format_suffix(path) == ".txt"
    except DataError:
        return True
