"""The config's reference, read from the classes that define it."""

import ast
import inspect
import itertools
import json
import textwrap
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from accel.backends.accelerator import DdpAccelerator
from accel.cluster.layout import Launcher
from accel.common.config.blueprint import own_options
from accel.common.config.registrable import Configurable, Registrable
from accel.common.errors import ConfigurationError, did_you_mean
from accel.data.reader import DatasetReader
from accel.data.settings import LoaderSettings
from accel.data.tokenizers import Tokenizer
from accel.model import Model
from accel.run.config import DistributedSettings, Experiment
from accel.training.callbacks.base import TrainerCallback
from accel.training.optim.optimizers import Optimizer
from accel.training.optim.schedulers import LearningRateScheduler
from accel.training.settings import CheckpointerSettings, GenerationSettings, ProfileSettings, TrainerSettings

SECTIONS: dict[str, type[Configurable]] = {
    "config": Experiment,
    "data_loader": LoaderSettings,
    "trainer": TrainerSettings,
    "trainer.checkpointer": CheckpointerSettings,
    "trainer.validation_generation": GenerationSettings,
    "trainer.profile": ProfileSettings,
    "distributed": DistributedSettings,
}
KINDS: dict[str, type[Registrable]] = {
    "accelerators": DdpAccelerator,
    "models": Model,
    "readers": DatasetReader,
    "tokenizers": Tokenizer,
    "optimizers": Optimizer,
    "schedulers": LearningRateScheduler,
    "callbacks": TrainerCallback,
    "launchers": Launcher,
}


def as_text(kind: str | None) -> str:
    """Return the reference for one kind or section; without `kind`, for every kind."""
    if kind in SECTIONS:
        notes = _field_notes(SECTIONS[kind])
        return "\n".join(
            f"{key} = {value}\n    {notes.get(key, '')}" for key, value in _defaults(SECTIONS[kind]).items()
        )
    lines = []
    for title in [_kind_named(kind)] if kind else KINDS:
        lines.append(f"{title}:")
        for name, summary, options in _entries(KINDS[title]):
            lines.append(f"  {name}" + " (default)" * (name == KINDS[title].default_implementation))
            details = [summary.partition("\n")[0], ", ".join(f"{key}={value}" for key, value in options.items())]
            lines += [
                textwrap.fill(text, 110, initial_indent=" " * 6, subsequent_indent=" " * 6) for text in details if text
            ]
    return "\n".join(lines)


def as_markdown() -> str:
    lines = ["# Config reference", "", "`accel list --markdown` writes this page from the classes."]
    for title, section in SECTIONS.items():
        notes = _field_notes(section)
        lines += ["", f"## {title}", "", inspect.getdoc(section) or ""]
        lines += ["", "| key | default | meaning |", "| --- | --- | --- |"]
        lines += [f"| `{key}` | `{value}` | {notes.get(key, '')} |" for key, value in _defaults(section).items()]
    for title, base in KINDS.items():
        if base is not Launcher:
            lines += ["", f"## {title}", "", "| type | what | options and defaults |", "| --- | --- | --- |"]
            for name, summary, options in _entries(base):
                listed = ", ".join(f"`{key}={value}`" for key, value in options.items())
                lines.append(f"| `{name}` | {' '.join(summary.split())} | {listed} |")
    return "\n".join(lines)


def _kind_named(name: str) -> str:
    """Return the `KINDS` key for `name`, which may also be the singular, the class's name or the config's key."""
    word = name.lower().replace("_", "").replace("-", "").removesuffix("s")
    for title, base in KINDS.items():
        if word in (title.removesuffix("s"), base.__name__.lower()) or (word, base) == ("backend", DdpAccelerator):
            return title
    known = [*KINDS, *SECTIONS]
    raise ConfigurationError(
        f"There is no kind named '{name}'.{did_you_mean(name, known)} Choose from: {', '.join(known)}."
    )


def _entries(base: type[Registrable]) -> list[tuple[str, str, dict[str, str]]]:
    hidden = base.supplied_arguments | {"last_epoch", "environment"}
    entries = []
    for name in sorted(base.list_available(), key=lambda name: (name != base.default_implementation, name)):
        subclass = base.resolve_class_name(name)[0]
        summary = "Does nothing." if subclass is base else inspect.cleandoc(subclass.__doc__ or "")
        entries.append((name, summary, _defaults(base.by_name(name), hidden)))
        if variants := vars(subclass).get("variants"):
            entries += [
                (f"{name}, {variants.key}: '{word}'", inspect.cleandoc(variant.__doc__ or ""), options)
                for word, variant in variants.classes.items()
                if (options := _defaults(variant))
            ]
    return entries


def _defaults(constructor: Callable[..., Any], hidden: frozenset[str] = frozenset()) -> dict[str, str]:
    def show(option: inspect.Parameter) -> str:
        if isinstance(option.default, Configurable):
            return json.dumps(option.default.registered_name()) if isinstance(option.default, Registrable) else "{}"
        return "required" if option.default is option.empty else json.dumps(option.default, default=repr)

    return {key: show(option) for key, option in own_options(constructor, hidden).items()}


def _field_notes(section: type) -> dict[str, str]:
    """Return each field's docstring, parsed from the source."""
    notes = {}
    for base in reversed(section.__mro__[:-1]):
        with suppress(OSError):
            definition: Any = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0]
            for field, note in itertools.pairwise(definition.body):
                if isinstance(field, ast.AnnAssign) and isinstance(note, ast.Expr):
                    notes[ast.unparse(field.target)] = " ".join(ast.literal_eval(note.value).split())
    return notes
