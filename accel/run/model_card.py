"""The model card of an export: a README in the Hugging Face hub's format.

A card is meant to be published, and a config may hold anything. So the card shows only what is listed here: numbers
and the names of registered things, a model's id on the hub, and of a path or URL only its last part.
"""

import json
import logging
import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import yaml

from accel.checkpoint.sources import HUGGINGFACE_FILES, Saved
from accel.checkpoint.tensors import dtype_name
from accel.common.config.loading import flatten, load_config
from accel.common.credentials import without_secrets_in
from accel.common.errors import ConfigurationError
from accel.common.storage.files import read_json
from accel.data.sources.corpus import Source, sets_of, sources_of
from accel.models.huggingface.export import ORIGIN_NAME
from accel.run.inheritance import WeightsSource
from accel.run.recovery import is_under
from accel.training.best_weights import BestScore
from accel.training.run_folder import RunFolder, RunRecord

logger = logging.getLogger(__name__)

Scores = dict[str, float]

_TASKS = {
    "causal_lm": ("text-generation",),
    "masked_lm": ("fill-mask",),
    "seq2seq": ("text2text-generation",),
    "sequence_classification": ("text-classification",),
    "token_classification": ("token-classification",),
    "regression": ("text-classification", "regression"),
    "preference": ("text-generation", "dpo"),
    "grpo": ("text-generation", "grpo"),
    "reward": ("text-classification", "reward-model"),
    "distillation": ("text-generation", "distillation"),
    "embedding": ("sentence-similarity", "sentence-transformers", "feature-extraction"),
    "reranking": ("text-ranking", "sentence-transformers", "cross-encoder", "reranker"),
}
"""For each task, the hub's `pipeline_tag`, and further tags."""

_SHOWN_SECTIONS = (
    "model",
    "dataset_reader",
    "random_seed",
    *(f"data_loader.{key}" for key in ("global_batch_size", "shuffle", "drop_last", "batches_per_epoch")),
    *(f"trainer.{key}" for key in ("optimizer", "learning_rate_scheduler", "num_epochs", "max_steps", "patience")),
    *(f"trainer.{key}" for key in ("grad_norm", "grad_clipping", "use_amp", "amp_dtype", "validation_metric")),
    "trainer.validation_generation",
)
_TAKES_NAME = re.compile(
    r"(model|dataset_reader|trainer\.(optimizer|learning_rate_scheduler|amp_dtype|validation_metric)"
    r"|model\.(task|pooling|frozen_dtype|loss_type|scale_rewards|divergence|lora\.target_modules))(\.\d+)?"
)
_NAME = re.compile(r"[+-]?\w[\w.@-]{0,60}")
_NUMBER = re.compile(r"[\d.]{1,12}(e-?\d+)?")
_PLAIN_KEY = re.compile(r"\w+(\.\w+)*")
_MAY_BE_SECRET = re.compile(
    r"(^|[._])(options|token|key|apikey|secret|password|passwd|pin|auth|credentials?)($|\.)", re.I
)
_HUB_DATASET = re.compile(r"(?:hf://|https://huggingface\.co/)datasets/([\w.-]+/[\w.-]+)")
_ROOTED_PATH = re.compile(r"(?<![^\W_])[~.]*[/\\]\S*[/\\]|~[/\\]")


def model_card(saved: Saved, is_adapter: bool = False, dtype: torch.dtype | None = None) -> str | None:
    """Return the card for an export of `saved`, or `None` if those weights are not in a run's folder."""
    path = Path(saved.weights.origin)
    best = BestScore.of_file(path) if saved.kind == "safetensors" and path.is_file() else None
    if not (saved.checkpoint or best):
        return None
    folder = WeightsSource.at(str(path)).run or WeightsSource.at(str(path.resolve())).run
    if folder is None:
        return None
    try:
        record = folder.read_record()
        config = load_config(folder.config, record.pins)
        step, scores = _scores(saved, best, folder, record)
        return _Card(folder, record, config, step, scores, is_adapter, dtype).text()
    except (ConfigurationError, KeyError) as error:  # the weights are worth more than their card
        logger.warning("%s: its config or its record can't be read, so there is no model card: %s", folder.path, error)
        return None


# The scores of the exported weights, and of no others.


def _scores(
    saved: Saved, best: BestScore | None, folder: RunFolder, record: RunRecord
) -> tuple[int, dict[str, Scores]]:
    """Return the weights' step, and their metrics under `validation` and `test`."""
    state = saved.checkpoint.value("trainer", {}) if saved.checkpoint else {}
    progress = state.get("progress", {})
    step = best.step if best else progress.get("step", 0)
    best = best or BestScore.of_file(folder.best)
    final = read_json(folder.metrics) if record.is_finished and folder.metrics.is_file() else {}

    found: dict[str, Any] = {}
    is_best = best is not None and best.step == step and best.yardstick == record.yardstick
    if best and is_best and best.metrics:
        found = best.metrics
    elif final.get("steps") == step:  # a run validates its last step
        found = _with_prefix(final, "validation_")
        found.pop("seconds", None)
    elif "validation" in progress.get("latest", {}) and state.get("yardstick", 0) == record.yardstick:
        is_by_steps = folder.validations.exists()
        if _is_logged(folder.validations, step) if is_by_steps else not progress["step_in_epoch"]:
            found = progress["latest"]["validation"]
    test = _with_prefix(final, "test_") if is_best and final.get("best_step") == step else {}
    return step, {"validation": _numbers(found), "test": _numbers(test)}


def _is_logged(path: Path, step: int) -> bool:
    with open(path, "rb") as lines:
        return any(line.startswith(b'{"step": %d,' % step) for line in lines)


def _with_prefix(metrics: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {name.removeprefix(prefix): value for name, value in metrics.items() if name.startswith(prefix)}


def _numbers(metrics: Mapping[str, Any]) -> Scores:
    return {name: value for name, value in metrics.items() if isinstance(value, int | float) and math.isfinite(value)}


# The card.


@dataclass(frozen=True)
class _Card:
    folder: RunFolder
    record: RunRecord
    config: dict[str, Any]
    step: int
    scores: dict[str, Scores]
    is_adapter: bool
    dtype: torch.dtype | None

    def text(self) -> str:
        header = yaml.safe_dump(self._metadata(), allow_unicode=True, sort_keys=False, width=math.inf)
        sections = [self._summary(), self._scores_section(), self._data_section(), self._settings_section()]
        paragraphs = [f"# {_code(self._name)}", *(paragraph for section in sections for paragraph in section)]
        return f"---\n{header}---\n\n" + "\n\n".join(paragraphs) + "\n"

    @property
    def _name(self) -> str:
        return _last_part(str(self.folder.path))

    @property
    def _model(self) -> dict[str, Any]:
        return model if isinstance(model := self.config.get("model"), dict) else {}

    def _base(self) -> tuple[str, str | None]:
        """Return the name of the model's files, and their commit if that is an id on the hub."""
        path = self.folder.path / HUGGINGFACE_FILES / ORIGIN_NAME
        origin = read_json(path) if path.is_file() else {}
        name = str(self._model.get("model_name") or "")
        is_on_hub = origin.get("commit") and origin.get("model_name") == name
        return (_printable(name), origin["commit"]) if is_on_hub else (name and _last_part(name), None)

    def _sets(self, key: str) -> dict[str, list[Source]]:
        return {name: sources_of(path) for name, path in sets_of(self.config.get(key)).items()}

    def _metadata(self) -> dict[str, Any]:
        pipeline, *tags = _TASKS.get(str(self._model.get("task")), ("",))
        library = "sentence-transformers" if "sentence-transformers" in tags else "transformers"
        base, commit = self._base()
        has_base = commit and self._model.get("pretrained", True)
        locations = [each for source in sources_of(self.config["train_data_path"]) for each in source.locations]
        results = [
            {
                "task": {"type": pipeline or "other"},
                "dataset": {
                    "name": _names(self._sets(f"{split}_data_path")) or split,
                    "type": "custom",
                    "split": split,
                },
                "metrics": [{"type": self._metric_name(name), "value": value} for name, value in scores.items()],
            }
            for split, scores in self.scores.items()
            if scores
        ]
        metadata = {
            "library_name": "peft" if self.is_adapter else pipeline and library,
            "pipeline_tag": pipeline,
            "base_model": has_base and base,
            "base_model_relation": has_base and ("adapter" if self.is_adapter else "finetune"),
            "datasets": list(dict.fromkeys(found[1] for found in map(_HUB_DATASET.match, locations) if found)),
            "tags": ["accel", *tags, *(["lora"] if self._model.get("lora") is not None else [])],
            "model-index": results and [{"name": self._name, "results": results}],
        }
        return {key: value for key, value in metadata.items() if value}

    def _summary(self) -> Iterator[str]:
        base, commit = self._base()
        start = ""  # another kind of model may have read its first weights from anywhere
        if base:
            place = f"revision {_code(commit)}" if commit else "a local folder"
            relation = "from" if self._model.get("pretrained", True) else "from random weights, in the shape of"
            start = f", {relation} {_code(base)} ({place})"
        kind = "A LoRA adapter" if self.is_adapter else "A model"
        yield f"{kind} trained with accel for {self.step:,} steps{start}."
        if weights := self.config["trainer"].get("initial_weights"):
            yield f"Its training began with the weights of {_code(_last_part(weights))}."
        if fork := self.record.fork:
            yield f"It was forked from the run {_code(_last_part(fork.run))} at step {fork.step:,}."
            if any(is_under(key, "train_data_path") for key in fork.changes):
                before = [old for key, (old, _) in fork.changes.items() if is_under(key, "train_data_path")]
                files = ", ".join(_code(_last_part(old)) for old in before if isinstance(old, str))
                yield "That run had other data or another mix" + (f", with {files}." if files else ".")
            changes = [
                [_code(name), *("unset" if value is None else _code(value) for value in values)]
                for key, values in fork.changes.items()
                if (name := _shown_key(key)) and all(value is None or _may_show(key, value) for value in values)
            ]
            yield from _table(["setting", "before the fork", "after it"], changes)

    def _scores_section(self) -> Iterator[str]:
        yield "## Scores"
        rows = [
            [split, _code(self._metric_name(name)), f"{value:.6g}"]
            for split, scores in self.scores.items()
            for name, value in scores.items()
        ]
        if not rows:
            yield "These weights were not scored."
            return
        cast = f", before they were converted to {dtype_name(self.dtype)}" if self.dtype else ""
        yield f"Of these weights, at step {self.step:,}{cast}."
        yield from _table(["data", "metric", "value"], rows)

    def _data_section(self) -> Iterator[str]:
        yield "## Data"
        rows = []
        uses = {"train": "training", "validation": "validation"} | ({"test": "test"} if self.scores["test"] else {})
        for prefix, use in uses.items():
            for name, sources in self._sets(f"{prefix}_data_path").items():
                for source in sources:
                    files = ", ".join(_code(_last_part(location)) for location in source.locations)
                    weight = f", with weight {source.weight:g}" if source.weight else ""
                    rows.append([f"{use} {_code(_last_part(name))}" if name else use, files + weight])
        yield from _table(["use", "files"], rows)
        if (fingerprint := self.record.data.get("train_data_path")) and fingerprint.examples:
            yield f"The training data has {fingerprint.examples:,} examples."

    def _settings_section(self) -> Iterator[str]:
        yield "## Settings"
        settings = {key.removesuffix(".type"): value for key, value in flatten(self.config)}
        settings["data_loader.global_batch_size"] = self.record.global_batch_size
        if self.record.defaults.use_amp and settings.get("trainer.use_amp") is None:
            settings["trainer.use_amp"] = True
        rows = [
            [_code(name), _code(value)]
            for key, value in settings.items()
            if (name := _shown_key(key)) and _may_show(key, value)
        ]
        if isinstance(teacher := self._model.get("teacher"), str):
            rows.append([_code("model.teacher"), _code(_last_part(teacher))])
        yield from _table(["setting", "value"], rows)

    def _metric_name(self, name: str) -> str:
        """A reward model's metric is named after its folder."""
        rewards = self._model.get("rewards")
        for reward in rewards if isinstance(rewards, dict) else ():
            name = name.replace(reward, _last_part(reward))
        return _printable(_ROOTED_PATH.sub("", name).replace("\\", "/"))


# What may be shown, and how it stays text.


def _shown_key(key: str) -> str | None:
    if key.startswith("model.rewards."):
        return "model.rewards." + _last_part(key.removeprefix("model.rewards."))
    is_shown = is_under(key, *_SHOWN_SECTIONS) and _PLAIN_KEY.fullmatch(key) and not _MAY_BE_SECRET.search(key)
    return key if is_shown else None


def _may_show(key: str, value: Any) -> bool:
    if isinstance(value, str):
        is_number = is_under(key, "trainer") and _NUMBER.fullmatch(value)  # as an environment variable gives it
        return bool(is_number or (_TAKES_NAME.fullmatch(key) and _NAME.fullmatch(value)))
    return isinstance(value, int | float)


def _last_part(location: str) -> str:
    """Return the name of a file or folder, without its parents, and without a URL's host, user and query."""
    if "://" in location:
        location = re.split(r"[?#;]", location.partition("://")[2])[0].partition("/")[2]
    parts = [part for part in re.split(r"[/\\]", location) if part not in ("", ".", "..", "~")]
    is_home = location.rstrip("/") == os.path.expanduser("~")  # whose last part is the user's name
    return _printable(parts[-1]) if parts and not is_home else "unnamed"


def _names(sets: Mapping[str, list[Source]]) -> str:
    files = {name: [each for source in sources for each in source.locations] for name, sources in sets.items()}
    return ", ".join(_last_part(each) for name, locations in files.items() for each in ([name] if name else locations))


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in without_secrets_in(text))


def _code(value: Any) -> str:
    """Return a code span, in which Markdown and HTML mean nothing."""
    text = _printable(value) if isinstance(value, str) else json.dumps(value)
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if len(fence) > 1 else f"`{text}`"


def _table(header: list[str], rows: list[list[str]]) -> Iterator[str]:
    if rows:
        lines = [header, ["---"] * len(header), *rows]
        yield "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)
