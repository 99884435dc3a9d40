"""The rollout phase of a step: sampling completions of its prompts, scoring them, and making ordinary rows of them.

Data-parallel ranks divide the prompts for sampling, and all ranks divide them for scoring. Then every rank has all
samples and scores, so the rows are balanced and cut into microbatches as those of any other step are.
"""

import json
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from accel.common.randomness import preserved_randomness
from accel.common.ranks import Ranks
from accel.costs.generation import wave_tokens
from accel.data.loader import DataLoader, Step
from accel.data.rollouts import Group, Sample, TrainerState
from accel.decoding.sampling import Completion, Request, Sampling
from accel.generation import generate
from accel.model import Model
from accel.parallel.wrapped_model import DdpWrappedModel
from accel.training.throughput import Stopwatch


class Rollouts:
    """Does nothing for a model without an `on_policy_rollout`. `roll_out` is collective, and the rest local."""

    def __init__(self, model: Model, wrapped: DdpWrappedModel, clock: Stopwatch, seed: int) -> None:
        self._model = model
        self._wrapped = wrapped
        self._clock = clock
        self._seed = seed
        self._ranks = Ranks()
        self.memory_limit: int | None = None
        """A bound on the cached tokens of a wave, since a larger one has run out of memory."""
        self._kept: dict[str, Any] | None = None
        """The samples and scores that the next step trains on again, as JSON, with a digest of their `prompts`."""
        if model.on_policy_rollout:
            model.on_policy_rollout.check()

    def roll_out(
        self, step: Step, state: TrainerState | None = None, is_training: bool = False, keeps_all: bool = False
    ) -> Step:
        """Return a step of prompts with batches of their samples. Any other step stays as it is."""
        rollout, loader = self._model.on_policy_rollout, step.loader
        if rollout is None or loader is None:
            return step
        prompts = _digest(step.groups)
        # A fork may begin with other prompts than its parent would have gone on with.
        drawn = self._kept if is_training and step.iteration and self._kept else None
        is_reused = drawn is not None and drawn["prompts"] == prompts
        if drawn is None or not is_reused:
            with self._clock("generation"):
                samples = self._sample(step.groups, loader)
            with self._clock("reward"):
                scores = self._score(_filled(step.groups, samples), loader.reader, state or TrainerState())
            drawn = {"prompts": prompts, "samples": samples, "scores": scores}
        if is_training:
            self._kept = drawn if step.iteration + 1 < rollout.iterations else None

        with self._clock("data"):
            groups = _filled(step.groups, drawn["samples"], drawn["scores"])
            counts = rollout.counts(groups) if self._ranks.rank == 0 else {}
            rows = rollout.rows(groups, is_reused, keeps_all)
            return loader.with_rows(replace(step, groups=groups, counts=counts), rows)

    def sample_lines(self, step: Step, number: int) -> list[dict[str, Any]]:
        """Return the lines of `samples.jsonl` for optimizer step `number`."""
        rollout = self._model.on_policy_rollout
        if not rollout or not rollout.samples_every or number % rollout.samples_every:
            return []
        return [{"step": number, **line} for group in step.groups for line in rollout.describe(group)]

    def state(self) -> torch.Tensor | None:
        """Return the bytes that a checkpoint must hold. The weights that drew the kept samples are gone by now."""
        return torch.frombuffer(bytearray(json.dumps(self._kept).encode()), dtype=torch.uint8) if self._kept else None

    def load_state(self, state: torch.Tensor | None) -> None:
        self._kept = None if state is None else json.loads(state.numpy().tobytes())

    def _sample(self, groups: Sequence[Group], loader: DataLoader) -> list[Any]:
        """Return the fields of each group's `Sample`s, on every rank."""
        rollout, wrapped = self._model.on_policy_rollout, self._wrapped
        reader: Any = loader.reader
        assert rollout is not None
        by_length = sorted(range(len(groups)), key=lambda index: len(groups[index].prompt["tokens"]))
        own = by_length[wrapped.data_parallel_rank :: wrapped.data_parallel_size]
        stop_tokens = tuple(getattr(reader, "stop_tokens", ()))
        requests = [
            Request(list(map(int, groups[index].prompt["tokens"])), groups[index].key, rollout.samples, stop_tokens)
            for index in own
        ]
        sampling = Sampling(rollout.temperature, rollout.top_p, rollout.top_k, self._seed)
        cached = wave_tokens(loader.settings.batch_size, loader.max_tokens, loader.longest_length())
        cached = min(cached, self.memory_limit or cached)
        completions = generate(wrapped, requests, rollout.max_new_tokens, sampling, max_cached_tokens=cached)
        if wrapped.mesh.index("stages", "context", "tensor"):  # another rank has the same to report
            return self._gathered([], len(groups))

        def fields(completion: Completion) -> tuple[Any, ...]:
            log_probs = completion.log_probs if rollout.iterations > 1 else []
            text = reader.tokenizer.decode(completion.answer) if hasattr(reader, "tokenizer") else ""
            return completion.tokens, completion.finished, completion.entropy, log_probs, text

        return self._gathered(list(zip(own, ([*map(fields, each)] for each in completions), strict=True)), len(groups))

    def _score(self, groups: Sequence[Group], reader: Any, state: TrainerState) -> list[Any]:
        """Return each group's scores, on every rank. An error on one rank is raised on all."""
        rollout, device = self._model.on_policy_rollout, self._wrapped.device
        assert rollout is not None
        own = range(self._ranks.rank, len(groups), self._ranks.size)

        def score() -> list[Any]:
            with preserved_randomness(device):
                rollout.load(device)
                return rollout.score([groups[index] for index in own], reader, state, self._seed)

        return self._gathered(list(zip(own, self._ranks.together(score), strict=True)), len(groups))

    def _gathered(self, own: list[tuple[int, Any]], count: int) -> list[Any]:
        values = {index: value for theirs in self._ranks.gather(own) for index, value in theirs}
        return [values[index] for index in range(count)]


def _filled(groups: Sequence[Group], samples: Sequence[Any], scores: Sequence[Any] | None = None) -> list[Group]:
    return [
        replace(group, samples=[Sample(*fields) for fields in own], scores=scores and scores[index])
        for index, (group, own) in enumerate(zip(groups, samples, strict=True))
    ]


def _digest(groups: Sequence[Group]) -> list[int]:
    return [zlib.crc32(np.array([*group.key, *group.prompt["tokens"]], np.int64).tobytes()) for group in groups]
