"""A job's workload for the cost model: its model's counts, and the microbatches of its steps."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from accel.common.flops import Rates
from accel.costs.counts import LayerCounts, PassCounts
from accel.costs.generation import Generation, Wave, wave_tokens

_ALLOCATORS_ROUNDING = 1.02
"""A device's allocator hands out somewhat larger blocks than it is asked for."""
_ALLOCATED = ("kept", "kept_states", "working")


@dataclass(frozen=True)
class Weight:
    nbytes: float
    is_trainable: bool
    layers: tuple[int, ...]
    """The layers that use it, in order."""
    is_of_experts: bool = False


@dataclass(frozen=True)
class WeightsByLayer:
    """Each is of shape (layers,). A weight that several layers use counts in the last."""

    nbytes: np.ndarray
    trainable_bytes: np.ndarray
    tensors: np.ndarray
    trainable_tensors: np.ndarray
    tied_bytes: np.ndarray
    """The part of `trainable_bytes` that an earlier layer uses too."""
    expert_bytes: np.ndarray
    """The part of `nbytes` that is in the experts of a mixture."""
    trainable_expert_bytes: np.ndarray


@dataclass(frozen=True)
class Load:
    """The microbatches of a sample of the job's steps, as they are partitioned for one layout."""

    tokens: np.ndarray
    """Tokens per microbatch: (steps, data ranks, most microbatches of a rank). It is 0 where a rank has fewer."""
    pairs: np.ndarray
    """Query-key pairs, in the same shape: each row's tokens times its length, summed."""
    most_tokens: int
    """The most tokens that any microbatch of the run can have."""
    can_accumulate: bool
    """Whether any step of the run can need gradient accumulation: more than one microbatch on a rank."""
    by_rows: int = 1
    """How many microbatches a rank needs for the limit on rows alone."""
    by_tokens: int = 1
    """How many it needs if all its rows are of the greatest length."""
    wave_tokens: int = 0
    """The limit on a wave of generation that follows from the loader's limits."""

    @staticmethod
    def of_size(tokens: int, microbatches: int) -> "Load":
        """Return a load that is enough to estimate memory."""
        table = np.full((1, 1, microbatches), float(tokens))
        return Load(table, table, tokens, True, by_rows=microbatches, wave_tokens=wave_tokens(None, tokens, 1))

    @property
    def microbatches(self) -> int:
        return int(self.tokens.shape[2])


class Workload:
    """A model's counts, for microbatches of any size. A size is traced only when an estimate first needs it."""

    def __init__(
        self,
        count: Callable[[int], PassCounts],
        sizes: Sequence[int],
        length: int,
        optimizer_states: int,
        has_step_loss: bool = False,
        is_on_host: bool = True,
        generation: Generation | None = None,
    ) -> None:
        """`count` traces a microbatch of one of the `sizes`, in tokens. Its rows have the greatest `length`."""
        self.sizes = sorted(sizes)
        self.length = length
        self.optimizer_states = optimizer_states
        self.has_step_loss = has_step_loss
        """If so, a rank with several microbatches runs each forward once more."""
        self.generation = generation
        self.scoring_bytes = generation.scoring_bytes if generation else 0
        self._count = count
        self._rounding = 1.0 if is_on_host else _ALLOCATORS_ROUNDING

        self.first = count(self.sizes[0])
        """The smallest microbatch's pass, which gives the layers."""
        self.weights = [
            Weight(weight.nbytes, weight.requires_grad, its, weight in self.first.experts)
            for weight, its in self.first.users.items()
        ]
        self._counts = {self.sizes[0]: self._as_allocated(self.first.layers)}

    @property
    def num_layers(self) -> int:
        return len(self.first.starts)

    def from_smallest(self) -> "Workload":
        """Return a workload that scales the smallest microbatch up. It traces no more, and can only overestimate."""
        scaled = copy.copy(self)
        scaled.sizes = self.sizes[:1]
        return scaled

    def at(self, tokens: float) -> LayerCounts:
        """Estimate the counts for `tokens`: linearly from the two nearest sizes, or in proportion to a single one."""
        sizes = self.sizes
        if tokens in sizes:  # so its neighbour need not be traced
            return self._counted(int(tokens))
        if len(sizes) == 1:
            return LayerCounts(*(field * max(tokens, 1e-9) / sizes[0] for field in self._counted(sizes[0])))
        upper = min(max(int(np.searchsorted(sizes, tokens)), 1), len(sizes) - 1)
        few, many = sizes[upper - 1 : upper + 1]
        share = (tokens - few) / (many - few)
        pairs = zip(self._counted(few), self._counted(many), strict=True)
        return LayerCounts(*(np.maximum(low + (high - low) * share, 0) for low, high in pairs))

    def _counted(self, size: int) -> LayerCounts:
        if size not in self._counts:
            counted = self._count(size)
            is_alike = counted.starts == self.first.starts  # or the model has taken another way
            self._counts[size] = self._as_allocated(counted.layers) if is_alike else self.from_smallest().at(size)
        return self._counts[size]

    def _as_allocated(self, counts: LayerCounts) -> LayerCounts:
        return counts._replace(**{name: getattr(counts, name) * self._rounding for name in _ALLOCATED})

    def wave_bytes(self, wave: Wave) -> float:
        """Estimate a wave's peak apart from its cache: a block of its largest pass, or the choice of a token."""
        counts = self.at(max(wave.prefilled, wave.rows))
        return float(((counts.kept + counts.working) * self.is_block).max() + wave.sampler)

    def pass_seconds(
        self,
        rates: Rates,
        tokens: np.ndarray,
        pairs: np.ndarray,
        parts: np.ndarray | int = 1,
        elsewhere: np.ndarray | float = 0.0,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Estimate each layer's forward and backward seconds: both (*tokens.shape, layers).

        `parts` is the number of ranks that split each layer's FLOPs. Each still launches all its operations.
        `elsewhere` is the share of each layer's weights that this rank doesn't read: other ranks' experts.
        """
        most = self.sizes[-1]
        fixed = self.at(0)
        counted = self.at(most)
        size = tokens[..., None] / most

        def seconds(fixed: np.ndarray, counted: np.ndarray) -> np.ndarray:
            flops, _, nbytes, operations = (low + (high - low) * size for low, high in zip(fixed, counted, strict=True))
            nbytes = nbytes - fixed[2] * elsewhere
            attention = counted[1] * pairs[..., None] / (most * self.length)
            spent = rates.seconds(
                flops / parts, nbytes / parts, attention_flops=attention / parts, operations=operations
            )
            return np.asarray(spent * (size > 0))

        return seconds(fixed.forward, counted.forward), seconds(fixed.backward, counted.backward)

    @cached_property
    def is_block(self) -> np.ndarray:
        return self.first.layers.in_block > 0

    @cached_property
    def by_layer(self) -> WeightsByLayer:
        totals = np.zeros((7, self.num_layers))
        for weight in self.weights:
            trainable = weight.nbytes * weight.is_trainable
            is_tied = len(weight.layers) > 1
            totals[:5, weight.layers[-1]] += (weight.nbytes, trainable, 1, weight.is_trainable, trainable * is_tied)
            if weight.is_of_experts:
                totals[5:, weight.layers[-1]] += (weight.nbytes, trainable)
        return WeightsByLayer(*totals)
