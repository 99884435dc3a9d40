"""A model as a row of layers, and what any run of them costs on one rank.

All runs are priced at once, as tables of shape (layers + 1, layers + 1) that are indexed [start, stop].
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from accel.costs.link import Link
from accel.costs.memory import state_bytes
from accel.costs.passes import update_seconds
from accel.costs.rates import STAGE_SECONDS


class LayerCost(NamedTuple):
    """For one microbatch."""

    forward: float
    backward: float
    activation_bytes: float
    input_bytes: float
    """What crosses the cut before the layer."""


class LayerCosts(NamedTuple):
    """`LayerCost`'s fields for all layers, each of shape (layers,)."""

    forward: np.ndarray
    backward: np.ndarray
    activation_bytes: np.ndarray
    input_bytes: np.ndarray


@dataclass(frozen=True)
class Weight:
    nbytes: int
    is_trainable: bool
    layers: tuple[int, ...]
    """The layers that use it, in order."""


class WeightTables(NamedTuple):
    """In bytes, for each run of layers."""

    held: np.ndarray
    trainable: np.ndarray
    shared: np.ndarray
    """The trainable weights that layers outside the run use too."""


@dataclass(frozen=True)
class ModelCosts:
    """A model on some hardware."""

    profiles: dict[float, list[LayerCost]]
    """By the rows of the microbatch. Joined rows count as their tokens over those of the longest."""
    weights: list[Weight]
    optimizer_states: int
    seconds_per_byte: float
    """Of an update in place."""
    link: Link

    @property
    def num_layers(self) -> int:
        return len(next(iter(self.profiles.values())))

    def at(self, rows: float) -> LayerCosts:
        """For a microbatch of any size: on the line through two profiles, or in proportion to a single one."""
        few = min(self.profiles)
        many = max(self.profiles)
        low = np.array(self.profiles[few]).T  # (fields, layers)
        high = np.array(self.profiles[many]).T

        slope = high / many
        if many > few:
            # Noise must not make more rows cheaper, nor a cost at no rows negative.
            slope = np.clip((high - low) / (many - few), 0, slope)
        return LayerCosts(*(high + slope * (rows - many)))

    def compute_seconds(self, rows: float, recompute: bool) -> np.ndarray:
        """A microbatch's forward and backward passes."""
        layers = self.at(rows)
        forward_passes = 2 if recompute else 1
        return run_sums(forward_passes * layers.forward + layers.backward) + STAGE_SECONDS

    def message_seconds(self, rows: float) -> np.ndarray:
        """Passing a microbatch over the cuts at the run's ends."""
        return _at_both_ends(self.link.send_seconds(self.at(rows).input_bytes))

    def seconds_after_passes(self, replicas: int) -> np.ndarray:
        """From a step's last backward pass until the weights are updated."""
        weights = self.weight_tables
        averaging = self.link.all_reduce_seconds(weights.trainable, replicas)
        summing_ties = weights.shared / self.link.bandwidth
        updating = update_seconds(weights.trainable, self.optimizer_states, self.seconds_per_byte)
        return np.asarray(averaging + summing_ties + updating)

    def activation_bytes(self, rows: float) -> np.ndarray:
        return run_sums(self.at(rows).activation_bytes)

    def message_bytes(self, rows: float) -> np.ndarray:
        return _at_both_ends(self.at(rows).input_bytes)

    @cached_property
    def state_bytes(self) -> np.ndarray:
        return state_bytes(self.weight_tables.held, self.weight_tables.trainable, self.optimizer_states)

    @cached_property
    def weight_tables(self) -> WeightTables:
        return tabulate_weights(tuple(self.weights), self.num_layers)


@lru_cache(maxsize=1)
def tabulate_weights(weights: tuple[Weight, ...], num_layers: int) -> WeightTables:
    # A weight counts in all runs that start at or before one layer and stop after another. It is entered at the
    # corner of that rectangle, and running sums then fill all rectangles at once.
    corners = np.zeros((3, num_layers + 1, num_layers + 1))
    held, trainable, private = corners
    for weight in weights:
        for table in (held, trainable) if weight.is_trainable else (held,):
            for layer in weight.layers:
                table[layer, layer + 1] += weight.nbytes
            for layer, next_use in itertools.pairwise(weight.layers):  # a run with both has it once
                table[layer, next_use + 1] -= weight.nbytes
        if weight.is_trainable:
            private[weight.layers[0], weight.layers[-1] + 1] += weight.nbytes

    held, trainable, private = np.flip(np.flip(corners, 1).cumsum(1), 1).cumsum(2)
    return WeightTables(held, trainable, shared=trainable - private)


def least_largest(tables: Iterable[np.ndarray], cuts: Sequence[int] | None = None) -> list[int] | None:
    """The bounds for which the largest entry, each chunk's from its own table, is least; `None` if that is infinite."""
    # For each place, the least that the largest entry can be if the chunks so far end there: (layers + 1,)
    worst = np.empty(0)
    best_starts = []

    for chunk, table in enumerate(tables):
        places = np.arange(len(table))
        if chunk == 0:
            worst = np.where(places == 0, -np.inf, np.inf)
        elif cuts is not None:
            worst = np.where(places == cuts[chunk - 1], worst, np.inf)

        has_layers = places[:, None] < places[None, :]  # (start, stop)
        options = np.where(has_layers, np.maximum(worst[:, None], table), np.inf)
        worst = options.min(axis=0)
        best_starts.append(options.argmin(axis=0))

    if worst[-1] == np.inf:
        return None
    bounds = [len(worst) - 1]
    for starts in reversed(best_starts):
        bounds.insert(0, int(starts[bounds[0]]))
    return bounds


def run_sums(by_layer: np.ndarray) -> np.ndarray:
    """The sum over each run."""
    totals = np.concatenate([[0], np.cumsum(by_layer)])  # (layers + 1,)
    return np.asarray(totals[None, :] - totals[:, None])


def _at_both_ends(before_layer: np.ndarray) -> np.ndarray:
    """For each run, the value at the cut before it plus that at the cut after it. The model's ends are no cuts."""
    at_cut = np.concatenate([[0], before_layer[1:], [0]])  # (layers + 1,)
    return np.asarray(at_cut[:, None] + at_cut[None, :])
