"""What a job asks of any layout: its model, counted once, and the microbatches that its steps are dealt into."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import nn

from accel.costs.counts import LayerCounts, PassCounts
from accel.costs.layers import Weight
from accel.costs.rates import Rates


@dataclass(frozen=True)
class Load:
    """The microbatches of some of the job's steps, as they are dealt for one layout."""

    tokens: np.ndarray
    """Computed in each: (steps, data ranks, the most microbatches of a rank). It is 0 where a rank has fewer."""
    pairs: np.ndarray
    """The same shape: each row's tokens times its length, summed."""
    most_tokens: int
    """That any microbatch of the run can have."""
    can_accumulate: bool
    """Whether a rank can have more than one microbatch in any step of the run."""

    @property
    def microbatches(self) -> int:
        return int(self.tokens.shape[2])


@dataclass(frozen=True)
class Workload:
    """A model as a row of layers: whatever runs before its blocks, each block, and the rest."""

    counts: dict[int, LayerCounts]
    """By the tokens of the microbatch."""
    length: int
    """Of the rows that were counted, which are the job's longest."""
    weights: list[Weight]
    starts: list[str | None]
    """For each layer, the module with which it starts, if a stage may start there."""
    optimizer_states: int
    has_step_loss: bool = False
    """If so, a rank with several microbatches runs each forward once more."""
    obstacle: str | None = None
    """Why the counts are a guess, if they are."""
    runs_in_order: bool = True
    """Whether the layers run once each, one after the other. Stages are priced as if they did."""

    @staticmethod
    def of(
        model: nn.Module,
        blocks: Sequence[nn.Module],
        passes: Mapping[int, PassCounts],
        length: int,
        optimizer_states: int,
        has_step_loss: bool = False,
    ) -> "Workload":
        obstacles = [counted.obstacle for counted in passes.values() if counted.obstacle]
        users = passes[max(passes)].users
        return Workload(
            counts={tokens: passes[tokens].layers for tokens in sorted(passes)},
            length=length,
            weights=[Weight(weight.nbytes, weight.requires_grad, layers) for weight, layers in users.items()],
            starts=_starts(model, blocks, users),
            optimizer_states=optimizer_states,
            has_step_loss=has_step_loss,
            obstacle=obstacles[0] if obstacles else None,
            runs_in_order=passes[max(passes)].runs_in_order,
        )

    @property
    def num_layers(self) -> int:
        return len(self.starts)

    def at(self, tokens: float) -> LayerCounts:
        """On the line through the two nearest counts, or in proportion to a single one."""
        sizes = list(self.counts)
        if len(sizes) == 1:
            return LayerCounts(*(field * tokens / sizes[0] for field in self.counts[sizes[0]]))
        upper = min(max(int(np.searchsorted(sizes, tokens)), 1), len(sizes) - 1)
        few, many = sizes[upper - 1 : upper + 1]
        share = (tokens - few) / (many - few)
        pairs = zip(self.counts[few], self.counts[many], strict=True)
        return LayerCounts(*(np.maximum(low + (high - low) * share, 0) for low, high in pairs))

    def pass_seconds(
        self, rates: Rates, tokens: np.ndarray, pairs: np.ndarray, parts: np.ndarray | int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each layer's forward and backward pass, for microbatches of any shape: both (*that shape, layers).

        `parts` is among how many ranks each layer's arithmetic is divided. Each still launches all its operations.
        """
        most = max(self.counts)
        fixed = self.at(0)
        counted = self.counts[most]
        size = tokens[..., None] / most

        def seconds(fixed: np.ndarray, counted: np.ndarray) -> np.ndarray:
            flops, _, nbytes, operations = (low + (high - low) * size for low, high in zip(fixed, counted, strict=True))
            attention = counted[1] * pairs[..., None] / (most * self.length)
            spent = rates.seconds(
                flops / parts, nbytes / parts, attention_flops=attention / parts, operations=operations
            )
            return np.asarray(spent * (size > 0))

        return seconds(fixed.forward, counted.forward), seconds(fixed.backward, counted.backward)

    @cached_property
    def is_block(self) -> np.ndarray:
        layers = np.arange(self.num_layers)
        return np.asarray((layers > 0) & (layers < self.num_layers - 1))

    @cached_property
    def by_layer(self) -> "WeightsByLayer":
        totals = np.zeros((5, self.num_layers))
        for weight in self.weights:
            trainable = weight.nbytes * weight.is_trainable
            is_tied = len(weight.layers) > 1
            totals[:, weight.layers[-1]] += (weight.nbytes, trainable, 1, weight.is_trainable, trainable * is_tied)
        return WeightsByLayer(*totals)


@dataclass(frozen=True)
class WeightsByLayer:
    """Each is of shape (layers,). A weight that several layers use counts in the last."""

    nbytes: np.ndarray
    trainable_bytes: np.ndarray
    tensors: np.ndarray
    trainable_tensors: np.ndarray
    tied_bytes: np.ndarray
    """The part of `trainable_bytes` that an earlier layer uses too."""


def _starts(
    model: nn.Module, blocks: Sequence[nn.Module], users: Mapping[nn.Parameter, tuple[int, ...]]
) -> list[str | None]:
    paths = {module: path for path, module in model.named_modules()}
    starts: list[str | None] = [None, *(paths[block] for block in blocks), None]
    if not blocks:
        return starts
    if not any(0 in layers for layers in users.values()):  # the first stage would have no weight
        starts[1] = None

    modules = list(paths)
    for module in modules[modules.index(blocks[-1]) :]:
        if any(users[weight] == (len(blocks) + 1,) for weight in module.parameters(recurse=False)):
            starts[-1] = paths[module]
            break
    return starts
