"""The small task of the conformance suite, and what plain PyTorch makes of it in one process."""

import json
import random
import re
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from accel.backends.accelerator import DdpAccelerator
from accel.common import devices
from accel.data.reader import DatasetReader
from accel.model import Model
from accel.parallel.spans.split import TokenSplit

VOCAB = 19
WIDTH = 10
SEED = 5
SGD_OPTIONS: dict[str, Any] = {"lr": 0.2, "momentum": 0.9, "weight_decay": 0.03}
Row = dict[str, list[int]]

expert_count: ContextVar[int] = ContextVar("expert_count", default=0)
"""How many experts each block of the suite's models gets. Only a backend that divides experts is given any."""


def make_rows(count: int, seed: int = 0, lengths: Sequence[int] | None = None) -> list[Row]:
    generator = random.Random(seed)
    sizes = lengths or [generator.randint(3, 12) for _ in range(count)]
    rows = [[generator.randrange(1, VOCAB) for _ in range(size)] for size in sizes]
    return [{"tokens": row, "labels": [3 * token % VOCAB for token in row]} for row in rows]


def pad(rows: Sequence[Row], device: torch.device = devices.HOST) -> dict[str, torch.Tensor]:
    fills = {"tokens": 0, "labels": -100}
    pad_sequence = nn.utils.rnn.pad_sequence
    return {
        key: pad_sequence([torch.tensor(row[key]) for row in rows], True, fill).to(device)
        for key, fill in fills.items()
    }


class RowsReader(DatasetReader):
    def read(self, path: str) -> Iterator[dict[str, Any]]:
        with open(path) as lines:
            yield from map(json.loads, lines)


class Experts(nn.Module):
    holds_experts = True

    def __init__(self, count: int) -> None:
        super().__init__()
        self.num_experts = count
        self.weight = nn.Parameter(torch.rand(count, WIDTH, WIDTH) * 2 / WIDTH)

    def forward(self, tokens: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        results = torch.einsum("ti,tkio->tko", tokens, self.weight[chosen])
        return (results * weights[..., None]).sum(1)


class Mixture(nn.Module):
    """Sends each token to two experts, by a fixed router. With `is_linear`, no gradient goes through that."""

    def __init__(self, count: int, is_linear: bool) -> None:
        super().__init__()
        self.experts = Experts(count)
        self._count = count
        self._is_linear = is_linear

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        tokens = hidden.flatten(0, -2)
        router = torch.arange(WIDTH * self._count, device=hidden.device).square().sin().view(WIDTH, -1)
        scores, chosen = ((tokens.detach() if self._is_linear else tokens) @ router).topk(2)
        mixed: torch.Tensor = self.experts(tokens, chosen, scores.softmax(-1))
        return mixed.view_as(hidden)


def mixture_if_wanted(is_linear: bool = False) -> Callable[[torch.Tensor], torch.Tensor]:
    return Mixture(count, is_linear) if (count := expert_count.get()) else _unchanged


def _unchanged(hidden: torch.Tensor) -> torch.Tensor:
    return hidden


class Block(nn.Module):
    """Has the tensors that sharding finds awkward: a scalar, one of a single element, and one of odd size."""

    def __init__(self, dropout: float, batch_norm: bool) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH) if batch_norm else nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 13)
        self.down = nn.Linear(13, WIDTH)
        self.gate = nn.Parameter(torch.tensor(0.7))
        self.shift = nn.Parameter(torch.tensor([0.1]))
        self.dropout = nn.Dropout(dropout)
        self.mixture = mixture_if_wanted()
        self.split = TokenSplit()

    def forward(self, hidden: torch.Tensor, length: int | None = None) -> torch.Tensor:
        """`length` is that of the whole rows, if `hidden` is a slice of them."""
        normed = self.mixture(self.split.mix(self._running_sum, hidden, length))
        return hidden + self.gate * self.dropout(self.down(torch.tanh(self.up(normed) + self.shift)))

    def _running_sum(self, hidden: torch.Tensor) -> torch.Tensor:
        """It mixes a row's tokens as causal attention would, so padding on the right changes nothing."""
        return self.norm(hidden.cumsum(1).flatten(0, 1)).view_as(hidden)


class TiedModel(Model):
    """A language model whose first and last layers share a weight, with a skip connection past all its blocks."""

    def __init__(
        self, dropout: float = 0.0, batch_norm: bool = False, ddp_accelerator: DdpAccelerator | None = None
    ) -> None:
        super().__init__()
        wrap = ddp_accelerator.wrap_module if ddp_accelerator else lambda module: module
        self.embed = nn.Embedding(VOCAB, WIDTH)
        nn.init.normal_(self.embed.weight, std=0.4)
        self.blocks = nn.ModuleList(wrap(Block(dropout, batch_norm)) for _ in range(3))
        self.head = nn.Linear(WIDTH, VOCAB)
        self.head.weight = self.embed.weight
        self.order: torch.Tensor
        self.register_buffer("order", torch.randperm(VOCAB))
        self.split: TokenSplit | None = None

    def forward(self, tokens: torch.Tensor, labels: torch.Tensor) -> dict[str, Any]:
        logits = self.head(self._hidden(tokens)).float()
        real = labels != -100
        # Odd tokens are the positive class of an F1.
        predicted = (logits.argmax(-1) % 2 == 1) & real
        actual = (labels % 2 == 1) & real
        total = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
        counts = {"both": (predicted & actual).sum(), "either": predicted.sum() + actual.sum(), "rows": tokens.shape[0]}
        return {"loss": total / real.sum(), "counts": counts}

    def tensor_parallel_plan(self) -> dict[str, str]:
        """The 13 features between a block's layers divide among no ranks, so each layer is split on its own."""
        return {
            "blocks.*.up": "rowwise_split_input",
            "blocks.*.down": "colwise_gather_output",
            "head": "colwise_gather_output",
        }

    def split_tokens(self, split: TokenSplit) -> None:
        for module in (self, *self.blocks):
            vars(module)["split"] = split

    def _hidden(self, tokens: torch.Tensor) -> torch.Tensor:
        split = self.split or TokenSplit()
        length = () if self.split is None else (tokens.shape[1],)  # tests put blocks of their own here
        with split.placing(tokens):
            hidden = first = self.embed(self.order[split.take(tokens)])
            for block in self.blocks:
                hidden = block(hidden, *length)
        return split.gather(hidden + first, *length)

    def summarize(self, counts: dict[str, Any]) -> dict[str, float]:
        return {"f1": 2 * counts["both"] / max(counts["either"], 1), "rows": counts["rows"]}


def build_model(accelerator: DdpAccelerator | None = None, seed: int = SEED, **options: Any) -> TiedModel:
    torch.manual_seed(seed)
    return TiedModel(ddp_accelerator=accelerator, **options)


def loss_of_batch(model: Model, rows: Sequence[Row]) -> torch.Tensor:
    loss: torch.Tensor = model(**pad(rows))["loss"]
    return loss


@dataclass
class Reference:
    """A plain loop in one process, over whole steps. It shares no code with the trainer."""

    optimizer_options: dict[str, Any] = field(default_factory=SGD_OPTIONS.copy)
    adam: bool = False
    max_norm: float = float("inf")
    frozen: Sequence[str] = ()
    undecayed: Sequence[str] = ()
    build: Callable[[], Model] = build_model
    loss_of: Callable[[Model, Sequence[Row]], torch.Tensor] = loss_of_batch

    def __post_init__(self) -> None:
        self.model = self.build()
        undecayed: list[nn.Parameter] = []
        decayed: list[nn.Parameter] = []
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(not any(re.search(pattern, name) for pattern in self.frozen))
            is_undecayed = any(re.search(pattern, name) for pattern in self.undecayed)
            (undecayed if is_undecayed else decayed).append(parameter)
        groups: list[dict[str, Any]] = [{"params": undecayed, "weight_decay": 0}, {"params": decayed}]
        self.optimizer = (torch.optim.AdamW if self.adam else torch.optim.SGD)(groups, **self.optimizer_options)
        self.losses: list[float | None] = []
        self.norms: list[float | None] = []

    def step(self, rows: Sequence[Row], rate: float | None = None) -> None:
        if all(label == -100 for row in rows for label in row["labels"]):
            self.losses.append(None)
            self.norms.append(None)
            return
        for group in self.optimizer.param_groups if rate is not None else []:
            group["lr"] = rate
        loss = self.loss_of(self.model, rows)
        loss.backward()
        self.losses.append(loss.item())
        self.norms.append(nn.utils.clip_grad_norm_(self.model.parameters(), self.max_norm).item())
        self.optimizer.step()
        self.optimizer.zero_grad()

    def train(self, rows: Sequence[Row], size: int, epochs: int = 1) -> "Reference":
        for start in [*range(0, len(rows), size)] * epochs:
            self.step(rows[start : start + size])
        return self

    @torch.no_grad()
    def metrics(self, rows: Sequence[Row]) -> dict[str, float]:
        output = self.model(**pad(rows))
        return {
            "loss": output["loss"].item(),
            **self.model.summarize({k: float(v) for k, v in output["counts"].items()}),
        }
