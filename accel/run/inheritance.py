"""The settings that come with a run's initial weights, and those that a run must keep from its first start.

Both are *pins*: values for dotted keys that the config leaves unset. `run.json` stores them, so the run needs their
sources only once.
"""

import logging
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accel.checkpoint.adapter import PEFT_PREFIX
from accel.checkpoint.sources import HUGGINGFACE_FILES, Saved, open_saved
from accel.common.config.blueprint import Blueprint, options_of
from accel.common.errors import ConfigurationError, some_of
from accel.common.storage.files import read_json
from accel.common.storage.paths import local_path
from accel.data.chat.template import read_template
from accel.data.tokenizers import HuggingfaceTokenizer
from accel.models.huggingface.export import ORIGIN_NAME
from accel.models.huggingface.lora import is_adapter
from accel.models.huggingface.model import HuggingfaceModel
from accel.models.huggingface.sentence_modules import SentenceModules
from accel.training.best_weights import best_weights_at
from accel.training.run_folder import RunFolder
from accel.training.stored_weights import SCALE_KEYS, adapter_config_of, check_same_scale

logger = logging.getLogger(__name__)

Pins = dict[str, Any]

_WEIGHTS_FILE_NAME = re.compile(r"best\.|model[.-]|adapter_model\.|pytorch_model|rank-|manifest\.")
_ONLY_FOR_TRAINING = re.compile("drop|jitter|router_logits|loss|label")


@dataclass(frozen=True)
class WeightsSource:
    """The files that accompany `trainer.initial_weights`."""

    location: str
    run: RunFolder | None
    files: Path | None
    """The folder with the config and the tokenizer."""

    @staticmethod
    def at(location: str) -> "WeightsSource":
        folder = Path(os.path.abspath(local_path(location)))
        if not folder.is_dir():
            if not _WEIGHTS_FILE_NAME.match(folder.name):
                return WeightsSource(location, None, None)
            folder = folder.parent
        for name in (r"step-\d+", "checkpoints"):
            folder = folder.parent if re.fullmatch(name, folder.name) else folder
        run = RunFolder(folder)
        is_run = run.record.is_file()
        return WeightsSource(location, run if is_run else None, folder / HUGGINGFACE_FILES if is_run else folder)

    def file(self, name: str) -> Path | None:
        return self.files / name if self.files and (self.files / name).is_file() else None

    def labels(self) -> list[str]:
        """Return the classes of the weights' head, in its order."""
        if self.run:
            names = (self.run.read_record().reader_state or {}).get("labels")
            return list(map(str, names)) if isinstance(names, list) else []
        config = read_json(path) if (path := self.file("config.json")) else {}
        names = config.get("id2label") if isinstance(config, dict) else None
        return [str(names.get(str(number))) for number in range(len(names))] if isinstance(names, dict) else []

    def section(self, name: str) -> dict[str, Any]:
        """Return a section of the config of the run that the weights come from, with that run's own pins."""
        if not self.run or not self.run.config.is_file():
            return {}
        section = read_json(self.run.config).get(name)
        pins = self.run.read_record().pins
        own = {key.removeprefix(f"{name}."): value for key, value in pins.items() if key.startswith(f"{name}.")}
        return (section if isinstance(section, dict) else {}) | own


def first_pins(config: dict[str, Any], reader: Blueprint[Any], model: Blueprint[Any]) -> Pins:
    """Return the pins of a run that starts now."""
    pins: Pins = {}
    if location := config["trainer"].get("initial_weights"):
        source = WeightsSource.at(location)
        pins |= _tokenizer_pins(source, reader)
        if _is_huggingface(model):
            pins |= _adapter_pins(source, config["model"]) | _model_pins(source, model, reader)
        if pins:
            logger.info("As in %s: %s.", location, some_of(pins, 12))
    for section in ("dataset_reader", "validation_dataset_reader"):
        given = config[section].get("chat_template") if isinstance(config.get(section), dict) else None
        with suppress(ConfigurationError):  # it may be the name of a template; a fault shows when the reader is built
            if isinstance(given, str) and (text := read_template(given, None)) != given:
                pins[f"{section}.chat_template"] = text
    return pins


def pinned_revision(folder: RunFolder, model: Blueprint[Any]) -> Pins:
    """Return the pin that keeps a run on the commit of the hub that it began with."""
    path = folder.path / HUGGINGFACE_FILES / ORIGIN_NAME
    origin = read_json(path) if path.is_file() and _is_huggingface(model) else {}
    is_same = origin.get("commit") and origin.get("model_name") == model.arguments.get("model_name")
    return {"model.revision": origin["commit"]} if is_same and "revision" in options_of(model.constructor) else {}


def _is_huggingface(model: Blueprint[Any]) -> bool:
    is_subclass = isinstance(model.constructor, type) and issubclass(model.constructor, HuggingfaceModel)
    return is_subclass and "task" in model.arguments


def _unset(section: str, blueprint: Blueprint[Any], values: dict[str, Any]) -> Pins:
    """Return the pins for those of `values` that the section takes and doesn't set."""
    takes = options_of(blueprint.constructor)
    wanted = {key: value for key, value in values.items() if value and key in takes}
    return {f"{section}.{key}": value for key, value in wanted.items() if blueprint.arguments.get(key) is None}


def _tokenizer_pins(source: WeightsSource, reader: Blueprint[Any]) -> Pins:
    tokenizer = reader.arguments.get("tokenizer")
    if getattr(tokenizer, "constructor", None) is not HuggingfaceTokenizer or not source.file("tokenizer_config.json"):
        return {}
    assert tokenizer is not None
    own = tokenizer.build()
    theirs = HuggingfaceTokenizer(str(source.files), own.options)
    if own.renumbers(theirs):
        raise ConfigurationError(
            f"trainer.initial_weights: {source.location} was trained with a tokenizer that numbers its tokens "
            f"otherwise than that of {own.model_name}. Set the tokenizer's model_name to '{source.files}'."
        )
    template = theirs.own_template if theirs.own_template != own.own_template else None
    values = {"chat_template": template if isinstance(template, str) else None}
    values["chat_template_kwargs"] = source.section("dataset_reader").get("chat_template_kwargs")
    has_more = theirs.vocab_size > own.vocab_size
    return _unset("dataset_reader", reader, values) | (
        {"dataset_reader.tokenizer.model_name": str(source.files)} if has_more else {}
    )


def _model_pins(source: WeightsSource, model: Blueprint[Any], reader: Blueprint[Any]) -> Pins:
    earlier = source.section("model")
    changes = earlier.get("config") if earlier.get("model_name") == model.arguments.get("model_name") else None
    lasting = {key: value for key, value in (changes or {}).items() if not _ONLY_FOR_TRAINING.search(key)}
    given = model.arguments.get("config") or {}
    pins = {"model.config": lasting | given} if lasting.keys() - given.keys() else {}
    if model.arguments["task"] == "reranking" and source.file("modules.json"):
        prefix = SentenceModules.read_cross_encoder(source.file).source_prefix
        return pins | _unset("dataset_reader", reader, {"source_prefix": prefix or None})
    if model.arguments["task"] != "embedding" or not source.file("modules.json"):
        return pins

    modules = SentenceModules.read(source.file)
    is_plain = len(modules.pooling) == 1 and modules.pools_prompt and not (modules.layers or modules.unknown)
    if not is_plain and source.run is None:
        raise ConfigurationError(
            f"trainer.initial_weights: {source.location} has modules of its own after the transformer. "
            "Make it the model's `model_name` instead."
        )
    pins |= _unset("model", model, {"pooling": modules.pooling[0] if is_plain else None})
    prefixes = {"source_prefix": modules.source_prefix, "target_prefix": modules.target_prefix}
    return pins | _unset("dataset_reader", reader, prefixes)


def _adapter_pins(source: WeightsSource, model: dict[str, Any]) -> Pins:
    """Return an adapter's pins. Without `lora`, a run's adapter is merged; a peft one has no base, so it trains on."""
    saved = open_saved([best_weights_at(source.location)])
    theirs = adapter_config_of(saved)
    if theirs is None or (saved.adapter and model.get("lora") is None):
        return {}
    given = {key.removeprefix("lora_"): value for key, value in (model.get("lora") or {}).items()}
    check_same_scale(
        theirs, theirs | {key: given[name] for key, name in SCALE_KEYS.items() if name in given}, source.location
    )
    values = {name: theirs.get(key) for key, name in SCALE_KEYS.items() if theirs.get(key)} | _trained_parts(
        saved, theirs
    )
    return {f"model.lora.{name}": value for name, value in values.items() if name not in given}


def _trained_parts(saved: Saved, config: dict[str, Any]) -> dict[str, Any]:
    """Infer the adapter's targets from its tensor names, since peft's config has many ways to select layers."""
    stored = saved.adapter.peft_names.values() if saved.adapter else saved.weights.catalog.names()
    names = [name.removeprefix(PEFT_PREFIX) for name in stored]
    parameters = list(config.get("target_parameters") or [])
    owners = tuple(f".{name.rpartition('.')[0]}" for name in parameters)
    layers = [name.removesuffix(".lora_A.weight") for name in names if name.endswith(".lora_A.weight")]
    parts: dict[str, Any] = {
        "target_modules": [name for name in layers if not f".{name}".replace(".base_layer", "").endswith(owners)]
    }
    whole = [name for name in names if name.endswith(".weight") and not is_adapter(name) and ".base_layer." not in name]
    if whole and config.get("task_type") not in ("SEQ_CLS", "TOKEN_CLS"):  # whose heads train anyway, or are left out
        parts["modules_to_save"] = [name.removesuffix(".weight") for name in whole]
    return parts | ({"target_parameters": parameters} if parameters else {})
