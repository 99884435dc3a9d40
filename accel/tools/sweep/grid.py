"""From `KEY=A,B` to the points of a grid, each with a checked config and a name for its folder."""

import hashlib
import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from accel.common.config.blueprint import located
from accel.common.config.loading import flatten, load_config, parse_override, split_choices
from accel.common.credentials import without_secrets
from accel.common.errors import ConfigurationError
from accel.run.config import Config, Experiment
from accel.run.recovery import LOADER_MECHANICS, only_reports
from accel.tools.compare import printable

MAX_POINTS = 1000
"""Slurm's default limit on a job array."""
SEED_KEYS = ("random_seed", "numpy_seed", "pytorch_seed")

_LONGEST_VALUE = 32
_LONGEST_NAME = 160
# Fewer than --recover takes: a run that was made longer, or scored otherwise, can't be compared with a new one.
_MECHANICS = (
    "distributed",
    "data_loader.global_batch_size",  # checked against the run's, however that was arrived at
    "model.packing",
    "model.samples_every",
    *(f"{loader}.{key}" for loader in ("data_loader", "validation_data_loader") for key in LOADER_MECHANICS),
    *(f"trainer.{key}" for key in ("checkpointer", "activation_checkpointing", "compile", "profile", "cuda_device")),
    "trainer.enable_default_callbacks",
)


@dataclass(frozen=True)
class Point:
    name: str
    """For its folder, such as `lr=0.001,random_seed=1`."""
    values: dict[str, Any]
    """By the grid's keys, without secrets."""
    overrides: list[str]
    """The same as they were typed, in the order in which `-o` must get them."""
    config: Config
    experiment: Experiment

    @property
    def world_size(self) -> int:
        return self.experiment.cluster.processes_per_node * self.experiment.cluster.num_nodes


def read_grid(config: str, grid: Sequence[str], overrides: Sequence[str] = ()) -> list[Point]:
    """Return the points, the last key changing fastest. Those that give the same config count once."""
    axes = _read_axes(grid)
    base = Config.load(config)
    shared = [parse_override(override) for override in overrides]
    short = short_keys(axes)
    points: dict[str, Point] = {}
    for choices in itertools.product(*axes.values()):
        chosen = dict(zip(axes, choices, strict=True))
        values = {key: _canonical(without_secrets(value, f".{key}")) for key, (_, value) in chosen.items()}
        # A section and its type come before its options, whatever the order of the grid.
        keys = sorted(axes, key=lambda key: (key.count("."), not key.endswith(".type")))
        data = load_config(base.data, [*shared, *({key: chosen[key][1]} for key in keys)])
        identity = json.dumps(result_keys(data, axes), sort_keys=True)
        if identity not in points:
            label = ", ".join(f"{short[key]}={spelt(value)}" for key, value in values.items())
            own = Config(data, f"{base.name} (with {printable(label)})")
            name = _folder_name({short[key]: value for key, value in values.items()})
            points[identity] = Point(name, values, [f"{key}={chosen[key][0]}" for key in keys], own, _checked(own))
    return list(points.values())


def _read_axes(grid: Sequence[str]) -> dict[str, list[tuple[str, Any]]]:
    """Return each key's values, as text and as read."""
    texts: dict[str, list[str]] = {}
    for key, choices in map(split_choices, grid):
        if key in texts:
            raise ConfigurationError(f"{key}: is in the grid twice. Give all its values at once, as {key}=A,B.")
        texts[key] = choices
    if (size := math.prod(map(len, texts.values()))) > MAX_POINTS:
        raise ConfigurationError(
            f"The grid has {size:,} points, and the limit is {MAX_POINTS:,}. Sweep it in parts, or with fewer values."
        )
    return {key: [(text, parse_override(f"{key}={text}")[key]) for text in each] for key, each in texts.items()}


def _checked(config: Config) -> Experiment:
    """Check all that needs neither the data's content nor the model."""
    experiment = config.parse()
    with config.naming_errors():
        experiment.check_paths()
        with located("trainer", "learning_rate_scheduler"):
            if experiment.trainer.learning_rate_scheduler:
                experiment.trainer.learning_rate_scheduler.build()
    return experiment


# When two configs are the same point.


def result_keys(config: dict[str, Any], swept: Collection[str]) -> dict[str, str]:
    """Return the dotted keys that can change a run's results, and the `swept` ones, each with its value as JSON."""
    trainer = dict(config.get("trainer") or {})
    if not any(_is_under(key, ["trainer.callbacks"]) or key == "trainer" for key in swept):
        trainer["callbacks"] = [entry for entry in trainer.get("callbacks") or [] if not only_reports(entry)]
    swept = [key.removesuffix(".type") for key in swept]
    # `{type: 'x'}` equals its short form. Null stays, since it may mean something else than an unset key.
    return {
        key.removesuffix(".type"): json.dumps(value, ensure_ascii=False)
        for key, value in flatten(_canonical(without_secrets(config | {"trainer": trainer})))
        if _is_under(key, swept) or not _is_under(key, _MECHANICS)
    }


def _is_under(key: str, sections: Collection[str]) -> bool:
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def _canonical(value: Any) -> Any:
    """Give each value one spelling: 1.0 is 1, as it is in Jsonnet."""
    if isinstance(value, dict):
        return {key: _canonical(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_canonical, value))
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


# Names.


def short_keys(keys: Collection[str]) -> dict[str, str]:
    """Shorten each key to its last word, unless another key has the same."""
    last = {key: re.sub(r"^.*\.(?!type$|\d+$)", "", key).removesuffix(".type") for key in keys}
    counts = Counter(last.values())
    return {key: word if counts[word] == 1 else key for key, word in last.items()}


def spelt(value: Any) -> str:
    """Return a value as one would type it: a plain word without quotes, and all else as JSON."""
    is_word = isinstance(value, str) and re.fullmatch(r"(?!(true|false|null)$)[^\W\d][\w./-]*", value)
    return value if is_word else json.dumps(value, ensure_ascii=False, sort_keys=True)


def _folder_name(values: dict[str, Any]) -> str:
    parts = [f"{_slug(key, _LONGEST_NAME)}={_slug(spelt(value), _LONGEST_VALUE)}" for key, value in values.items()]
    name = ",".join(parts)
    return name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]}-{_digest(name)}"


def _slug(text: str, longest: int) -> str:
    """Keep only what is safe in a path and a shell. If that loses anything, a digest tells the texts apart."""
    # Of a path only the last part, since a run's name goes into its model card.
    names = re.sub(r'[^"]*[/\\](?=[^"/\\])', "", text)
    slug = re.sub(r"[^A-Za-z0-9_.+-]+", "_", names).strip("_")[-longest:]
    return text if slug == text else f"{slug}-{_digest(text)}"


def _digest(text: str) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:8]
