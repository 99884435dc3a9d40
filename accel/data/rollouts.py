"""Training on the model's own samples: what a model says about them, and how a step of prompts becomes a step of rows.

The loader reads prompts, but a pass runs on prompts with completions. Until those are sampled, made-up ones of the
greatest length stand in for them, so that all that plans or probes before training sees rows like the real ones.
`accel.training.rollouts` samples, and puts the real rows in their place.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from accel.data.collation import IGNORED_LABEL, Instance
from accel.data.order import ExampleKey, Order, Position, Rows

MEAN = "mean/"
"""Starts the name of a count that is a sum and its number of terms. The rest is the name of their mean."""


@dataclass(frozen=True)
class Sample:
    tokens: list[int]
    """With the stop token, if it came to one."""
    finished: bool
    entropy: float
    """Summed over its tokens."""
    log_probs: list[float]
    """Of each token when it was drawn. Empty unless the sample is trained on in several steps."""
    text: str


@dataclass
class Group:
    """A prompt with its samples."""

    key: ExampleKey
    prompt: Instance
    """As the reader gave it, with its `tokens`."""
    samples: list[Sample] = field(default_factory=list)
    scores: Any = None
    """What `Rollout.score` gave for it."""

    @property
    def place(self) -> str:
        return str(self.prompt.get("place") or f"example {self.key.place + 1} in the order of epoch {self.key.cycle}")


@dataclass(frozen=True)
class TrainerState:
    """The part of transformers' class of this name that rewards read."""

    global_step: int = 0
    """The optimizer steps taken so far."""
    max_steps: int | None = None
    epoch: float = 0.0


@dataclass(kw_only=True, eq=False)
class Rollout:
    """How a model that trains on its own samples draws them. As it is, each sample becomes `tokens` and `labels`."""

    samples: int = 1
    """For each prompt."""
    max_new_tokens: int = 256
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = None
    iterations: int = 1
    """How many optimizer steps train on the same samples."""
    samples_every: int | None = None
    """The steps between two that write their samples into the run's folder."""

    def check(self) -> None:
        """Refuse now what `score` would fail on. A model that only predicts is not asked."""

    def load(self, device: torch.device) -> None:
        """Load what `score` needs, unless it is there."""

    def scoring_bytes(self, is_on_host: bool) -> int:
        """Return the bytes of the weights that `load` puts on the device."""
        return 0

    def score(self, groups: Sequence[Group], reader: Any, state: TrainerState, seed: int) -> list[Any]:
        """Return a JSON value for each group. One rank is asked for each, and must not communicate."""
        return [None] * len(groups)

    def rows(self, groups: Sequence[Group], is_reused: bool, keeps_all: bool) -> list[Instance | None]:
        """Return the row of each of a step's samples, or `None` for one that needs no pass, unless `keeps_all`.

        `is_reused` says that the weights have been updated since the samples were drawn.
        """
        return [row_of(group.prompt["tokens"], sample.tokens) for group in groups for sample in group.samples]

    def stand_in_fields(self) -> tuple[dict[str, float], tuple[str, ...]]:
        """Return what a row has beside `tokens` and `labels`: typical numbers, and the names of per-token fields."""
        return {}, ()

    def figures(self, group: Group) -> Iterator[tuple[str, float | None]]:
        """Yield values whose means over a step are metrics, each with the metric's name. `None` is left out."""
        for sample in group.samples:
            yield "completion_length", len(sample.tokens)
            yield "truncated_share", not sample.finished

    def counts(self, groups: Sequence[Group]) -> dict[str, list[float]]:
        counts: dict[str, list[float]] = {}
        for name, value in (figure for group in groups for figure in self.figures(group)):
            total, terms = counts.get(MEAN + name, (0.0, 0))
            counts[MEAN + name] = [total + (value or 0.0), terms + (value is not None)]
        samples = [sample for group in groups for sample in group.samples]
        entropy = [sum(sample.entropy for sample in samples), sum(len(sample.tokens) for sample in samples)]
        return counts | {MEAN + "entropy": entropy}

    def summarize(self, counts: Mapping[str, Any]) -> dict[str, Any]:
        means = {name.removeprefix(MEAN): count for name, count in counts.items() if name.startswith(MEAN)}
        return {name: total / terms if terms else None for name, (total, terms) in means.items()}

    def describe(self, group: Group) -> list[dict[str, Any]]:
        """Return the line of `samples.jsonl` for each of the group's samples."""
        return [
            {
                "record": group.prompt.get("record", group.key.place),
                "sample": number,
                "prompt_ids": list(map(int, group.prompt["tokens"])),
                "completion_ids": sample.tokens,
                "completion": sample.text,
                "finished": sample.finished,
            }
            for number, sample in enumerate(group.samples)
        ]


def row_of(prompt: Sequence[int], completion: Sequence[int] | np.ndarray) -> Instance:
    """Return the `tokens` that predict a completion, and as `labels` the next token wherever that is one of its own."""
    ids = np.concatenate([prompt, completion]).astype(np.int64)
    labels = ids[1:].copy()
    labels[: len(prompt) - 1] = IGNORED_LABEL
    return {"tokens": ids[:-1], "labels": labels}


# The order of a loader whose examples are prompts.


@dataclass(frozen=True)
class StandIns(Rows):
    """A step with a made-up row for each sample, group by group."""

    groups: Sequence[Group] = ()
    """The step's prompts, as yet without samples."""


class RolloutOrder(Order):
    """Gives each step of `prompts` as stand-ins. It holds nothing of the model, so a loader's workers can have it."""

    def __init__(self, prompts: Order, prompts_in_step: int, rollout: Rollout, longest_input: int | None) -> None:
        self.size = prompts.size and prompts.size * rollout.samples
        self._prompts = prompts
        self._prompts_in_step = prompts_in_step
        self._samples = rollout.samples
        self._new_tokens = rollout.max_new_tokens
        self._longest_input = longest_input
        self._numbers, self._per_token = rollout.stand_in_fields()

    def cycle(self, start: Position) -> Iterator[StandIns]:
        return map(self._stand_ins, self._prompts.cycle(start))

    def rows_from(self, start: Position) -> Iterator[StandIns]:
        return map(self._stand_ins, self._prompts.rows_from(start))

    def samples(self, count: int) -> Iterator[list[Instance]]:
        for prompts in self._prompts.samples(count):
            rows = count if len(prompts) == self._prompts.size else len(prompts)  # there may be few prompts in all
            yield [self._stand_in(prompts[row % len(prompts)], row) for row in range(rows)]

    def longest(self) -> Instance | None:
        prompt = self._prompts.longest()
        return prompt and self._stand_in(prompt, 0)

    def mean_share_of_longest(self) -> float:
        return self._prompts.mean_share_of_longest()

    def place_of(self, key: ExampleKey | None) -> str:
        """Return the file and line of a row's prompt. Without a key, of the longest."""
        if key is None:
            return str((self._prompts.longest() or {}).get("place") or "the longest prompt")
        step, prompt = divmod(key.place // self._samples, self._prompts_in_step)
        return next(self.rows_from(Position(key.cycle, step))).groups[prompt].place

    def _stand_ins(self, rows: Rows) -> StandIns:
        cycle, first = rows.position.cycle, rows.position.step * self._prompts_in_step
        groups = [Group(ExampleKey(cycle, first + row), rows.instance(row)) for row in range(len(rows.lengths))]
        sizes = [len(group.prompt["tokens"]) for group in groups]
        lengths = [size + self._room(size) - 1 for size in sizes for _ in range(self._samples)]
        return StandIns(rows.position, lengths, partial(self._row_among, groups), rows.ends_cycle, groups)

    def _row_among(self, groups: Sequence[Group], row: int) -> Instance:
        return self._stand_in(groups[row // self._samples].prompt, row % self._samples)

    def _room(self, prompt_length: int) -> int:
        """Return the most tokens of a completion. Its last is never fed to the model, so it needs no position."""
        if self._longest_input is None:
            return self._new_tokens
        return max(min(self._new_tokens, self._longest_input - prompt_length + 1), 1)

    def _stand_in(self, prompt: Instance, number: int) -> Instance:
        tokens = prompt["tokens"]
        # Ids that the model is known to have. Each sample starts with another, so that only the prompt is shared.
        completion = (np.arange(self._room(len(tokens))) + number + 3) % (int(max(tokens)) + 1)
        row = row_of(tokens, completion)
        return row | self._numbers | {name: np.zeros(len(row["tokens"]), np.float32) for name in self._per_token}
