"""The check of training on the model's own samples. It is among the checks where transformers is installed."""

import json
import random
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from accel.common.ranks import Ranks
from accel.data.batching.costs import SHORTEST_SHARED_PREFIX
from accel.data.loader import DataLoader
from accel.data.reader import DatasetReader
from accel.data.settings import LoaderSettings
from accel.testing.bench import Bench
from accel.testing.task import SGD_OPTIONS, Row
from accel.testing.task_checks import WORDS, build_task_model, load_plain, save_tiny_model, task_check

_TEMPERATURE = 0.8


def sum_of_ids(completion_ids: list[list[int]], is_tied: list[bool]) -> list[float]:
    return [0.7 if tied else sum(ids) for ids, tied in zip(completion_ids, is_tied, strict=True)]


class _Prompts(DatasetReader):
    def __init__(self, rows: Sequence[Row]) -> None:
        super().__init__()
        self._rows = rows

    def read(self, path: str) -> Iterator[Row]:
        return iter(self._rows)


class _PromptsBench(Bench):
    def loader(self, rows: Sequence[Row], **settings: Any) -> DataLoader:
        return DataLoader(_Prompts(rows), __file__, LoaderSettings(global_batch_size=3, batch_size=4))


@task_check
def grpo(bench: Bench) -> None:
    """GRPO samples from the current weights, and trains on that as in a plain loop, also if groups are tied."""
    draws = random.Random(0)
    prompts = [draws.choices(range(3, WORDS), k=SHORTEST_SHARED_PREFIX + draws.randrange(-3, 4)) for _ in range(7)]
    # The last step has one prompt, and so nothing to learn from.
    rows: list[Any] = [{"tokens": ids, "prompt": "?", "is_tied": at in (1, 6)} for at, ids in enumerate(prompts)]
    folder = save_tiny_model(bench, layers=2)
    options = {"num_generations": 3, "max_new_tokens": 3, "temperature": _TEMPERATURE, "samples_every": 1}
    model = build_task_model(folder, "grpo", rewards={f"{__name__}.sum_of_ids": 1}, **options)
    trainer = _PromptsBench(bench.config, bench.job, bench.folder).trainer(rows, model=model)
    trainer.train()
    Ranks().barrier()
    lines = list(map(json.loads, (bench.folder / "run" / "samples.jsonl").read_text().splitlines()))

    plain = load_plain(folder)
    optimizer = torch.optim.SGD(plain.parameters(), **SGD_OPTIONS)
    expected: dict[str, list[float]] = {"loss": [], "grad_norm": [], "entropy": []}
    for step in (1, 2, 3):
        samples = [line for line in lines if line["step"] == step]
        losses, entropies = map(torch.cat, zip(*(_of_tokens(plain, line, samples) for line in samples), strict=True))
        optimizer.zero_grad()
        losses.mean().backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), torch.inf)
        for name, value in zip(expected, (losses.mean(), norm, entropies.mean()), strict=True):
            expected[name].append(value.item())
        optimizer.step()
    bench.expect_close("logs", {name: bench.logged(name) for name in expected}, expected)
    weights = trainer.wrapped.full_state_dict()
    bench.expect_close("weights", weights, {f"pretrained.{name}": each for name, each in plain.state_dict().items()})


def _of_tokens(model: Any, line: dict[str, Any], step: list[dict[str, Any]]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the loss and the entropy of each of a sample's tokens."""
    rewards = [other["reward"] for other in step if other["record"] == line["record"]]
    advantage = (line["reward"] - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-4)
    prompt, completion = line["prompt_ids"], line["completion_ids"]
    logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    log_probs = (logits / _TEMPERATURE).log_softmax(-1)  # (tokens, vocabulary)
    own = log_probs[range(len(completion)), completion]
    return -advantage * (own - own.detach()).exp(), -(log_probs.exp() * log_probs).sum(-1)
