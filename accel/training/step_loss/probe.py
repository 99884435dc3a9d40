"""Probing, before training, whether a row's result depends on its batch, its padding or earlier passes.

Two rows of the data are run alone, together, and one after the other. The weights are random stand-ins, as in the
dropout probe: a sharding backend has no real ones yet. A finding counts only if it is well above the model's rounding
error, and shows with two sets of weights.
"""

import itertools
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from accel.common import devices
from accel.common.randomness import seed_all, seeded
from accel.data.collation import Batch, Instance, some_rows
from accel.data.loader import DataLoader
from accel.data.microbatches import as_packed, running, to_device
from accel.data.order import ExampleKey
from accel.model import Model
from accel.training.step_loss.passes import corner
from accel.transforms.module_state import ModuleState, Place
from accel.transforms.probe import probing, proxy_weights

logger = logging.getLogger(__name__)

_ROWS_SEARCHED = 16
_MIN_DIFFERENCE = 2e-5
_PERTURBATION = 1e-6
_NOISE_MULTIPLIER = 20


class OnceAStep:
    """Makes state that advances with each pass, such as spectral norm's power iteration, advance once per step.

    Every pass of a step then starts from the same state, as a single pass over all its rows would.
    """

    def __init__(self, model: nn.Module, places: Collection[Place]) -> None:
        """Call this before a backend wraps the model."""
        self._model = model
        self._places = places
        self._start: ModuleState | None = None
        self._end: ModuleState | None = None
        model.register_forward_pre_hook(self._before)
        model.register_forward_hook(self._after)

    @contextmanager
    def step(self) -> Iterator[None]:
        self._start = ModuleState(self._model, self._places)
        try:
            yield
        finally:
            self._start = None
        if self._end:  # a backend undoes what a filler does, but a rank without rows must keep up
            self._end.restore()

    @torch.compiler.disable
    def _before(self, *unused: Any) -> None:
        if self._start:
            self._start.restore()

    @torch.compiler.disable
    def _after(self, *unused: Any) -> None:
        if self._start:
            self._end = ModuleState(self._model, self._places)


# The probe.


@dataclass(frozen=True)
class Findings:
    reads_padding: bool = False
    mixes_rows: bool = False
    """Also true if the loss weights rows differently from `loss_weight`."""
    step_state: set[Place] = field(default_factory=set)
    """State that a pass changes in the same way for any rows, and that the next pass reads."""
    row_state: set[Place] = field(default_factory=set)
    """State that a pass sets from its rows, and that the next pass reads."""

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def __and__(self, other: "Findings") -> "Findings":
        return Findings(**{name: value & getattr(other, name) for name, value in vars(self).items()})


def probe_rows(model: Model, loader: DataLoader, device: torch.device, has_untied_draws: bool) -> Findings:
    """Probe the unwrapped model, which is in training mode. Leaves it unchanged."""

    def attempt(seed: int) -> Findings:
        with probing(model, device, seed), proxy_weights(model, device):
            try:
                return _RowProbe(model, loader, device, rows).run(has_untied_draws)
            except Exception as error:  # a real fault comes again in the first step
                if devices.memory_failure(error):
                    raise  # or the run would go on as if the rows were known to be independent
                logger.debug("The probe of the model's rows ended early: %r", error)
                return Findings()

    rows = _rows_with_targets(model, loader)
    first = attempt(0) if len(rows) > 1 else Findings()
    return first and first & attempt(1)


def _rows_with_targets(model: Model, loader: DataLoader) -> list[Instance]:
    """Return rows with targets from the start of the data, shortest first."""
    reader = loader.reader
    with seeded(0):
        instances = itertools.islice(
            itertools.chain.from_iterable(loader.row_order.samples(_ROWS_SEARCHED)), _ROWS_SEARCHED
        )
        rows = [reader.randomize(row, (0, number)) for number, row in enumerate(instances)]
        return sorted((row for row in rows if model.loss_weight(reader.collate([row])) > 0), key=reader.length)


@dataclass(frozen=True)
class _Result:
    weight: float
    loss: float
    features: Mapping[str, torch.Tensor]
    """For a step loss."""


class _RowProbe:
    def __init__(self, model: Model, loader: DataLoader, device: torch.device, rows: Sequence[Instance]) -> None:
        self._model = model
        self._reader = reader = loader.reader
        self._device = device
        self._rows = rows
        self._start = ModuleState(model)
        # The second row is just long enough to force padding on the first.
        wanted = 2 * reader.length(rows[0])
        self._pair = [rows[0], next((row for row in rows[1:] if reader.length(row) >= wanted), rows[-1])]
        self._noise: float | None = None

    def run(self, has_untied_draws: bool) -> Findings:
        if has_untied_draws:  # rows will run alone anyway, unless that would change the loss
            return Findings(mixes_rows=self._mixes_despite_randomness())
        if not self._disable_randomness():
            return Findings()
        first = self._pass(self._collate(self._pair[:1]), [0])
        after_first = ModuleState(self._model)
        second_batch = self._collate(self._pair[1:])
        second = self._pass(second_batch, [1])
        state = self._state_findings(after_first, second_batch, second)

        both = self._collate(self._pair)
        together = self._pass(both, [0, 1])
        if not self._differ([first, second], [together]):
            return state
        apart = self._padded_rows_alone(both)
        mixes_rows = not apart or self._differ(apart, [together])
        return Findings(not mixes_rows, mixes_rows, state.step_state, state.row_state)

    def _state_findings(self, after_first: ModuleState, batch: Batch, fresh: _Result) -> Findings:
        """Find the state that affects later passes. The model must have just run `batch` from its initial state."""
        changed = after_first.differences(self._start)

        def matters(places: set[Place]) -> bool:
            return bool(places) and self._differ([self._pass(batch, [1], (after_first, places))], [fresh])

        by_rows = changed & after_first.differences(ModuleState(self._model))
        if not matters(changed):
            return Findings()
        return Findings(row_state=by_rows) if matters(by_rows) else Findings(step_state=changed - by_rows)

    def _mixes_despite_randomness(self) -> bool:
        """Detect row mixing under randomness. Batches of one shape draw alike, so swapping rows should keep the sum."""
        alike = [pair for pair in itertools.pairwise(self._rows) if len(set(map(self._reader.length, pair))) == 1]
        if alike and not self._model.has_step_loss:
            both = self._collate(alike[0])
            batches = [some_rows(both, 2, rows * 2) for rows in ([0, 0], [1, 1], [0, 1], [1, 0])]
            results = [self._pass(batch, [0, 1, 2, 3]) for batch in batches if batch]
            return bool(results) and self._differ(results[:2], results[2:])
        if not self._disable_randomness():
            return False
        both = self._collate(self._pair)
        together = self._pass(both, [0, 1])
        apart = self._padded_rows_alone(both)
        return bool(apart) and self._differ(apart, [together])

    def _padded_rows_alone(self, both: Batch) -> list[_Result]:
        """Run each row of the pair with the padding that it has there; none if the batch can't be cut into rows."""
        return [self._pass(batch, [row]) for row in (0, 1) if (batch := some_rows(both, 2, [row]))]

    def _disable_randomness(self) -> bool:
        """Go to evaluation mode if the loss depends on torch's generator. Return whether it no longer does."""
        both = self._collate(self._pair)

        def draws() -> bool:
            return _distance([self._pass(both, [0, 1])], [self._pass(both, [0, 1], seed=1)]) > _MIN_DIFFERENCE

        if not draws():
            return True
        self._model.eval()
        self._start = ModuleState(self._model)
        return not draws()

    def _collate(self, rows: Sequence[Instance]) -> Batch:
        with seeded(0):
            return self._reader.collate(list(rows))

    def _pass(
        self, batch: Batch, rows: Sequence[int], state: tuple[ModuleState, set[Place]] | None = None, seed: int = 0
    ) -> _Result:
        """Run the batch from the model's initial state, with the places in `state` taken from its snapshot."""
        self._start.restore(self._start.differences(ModuleState(self._model)))
        if state:
            state[0].restore(state[1])
        seed_all(seed)
        with running(tuple(ExampleKey(0, row) for row in rows)):
            output: Any = self._model(**to_device(as_packed(self._model, batch), self._device))
        features = output.get("features") if self._model.has_step_loss else None
        features = {name: each.to(devices.HOST).double() for name, each in (features or {}).items()}
        return _Result(self._model.loss_weight(batch), float(output.get("loss", 0.0)), features)

    def _differ(self, parts: Sequence[_Result], others: Sequence[_Result]) -> bool:
        """Return whether two splits of the same rows give different results. NaN counts as no difference."""
        distance = _distance(parts, others)
        return distance > _MIN_DIFFERENCE and distance > _NOISE_MULTIPLIER * self._rounding()

    def _rounding(self) -> float:
        """Return how far the result moves when the weights are perturbed by a few rounding errors."""
        if self._noise is None:
            both = self._collate(self._pair)
            before = self._pass(both, [0, 1])
            for weight in filter(torch.is_floating_point, self._model.parameters()):
                values = weight.data.as_strided([sum(weight.shape) + 1], [1])  # all of a stand-in's distinct values
                values.mul_(1 + _PERTURBATION * torch.randn(len(values)).sign().to(values))
            self._noise = _distance([before], [self._pass(both, [0, 1])])
        return self._noise


def _distance(parts: Sequence[_Result], others: Sequence[_Result]) -> float:
    first, second = (
        sum(each.weight * each.loss for each in side) / sum(each.weight for each in side) for side in (parts, others)
    )
    distances = [abs(first - second) / max(abs(first), abs(second), 1e-3)]
    for name in parts[0].features:
        rows = [[row for each in side for row in each.features[name].split(1)] for side in (parts, others)]
        for one, other in zip(*rows, strict=True):
            shape = torch.Size(map(min, zip(one.shape, other.shape, strict=True)))
            distances.append(float((corner(one, shape) - corner(other, shape)).norm() / (one.norm() + 1e-6)))
    return max(distances)
