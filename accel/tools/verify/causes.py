"""Why a step depends on its layout, found by experiments on a few of its rows.

A correct model's loss and gradient on any rows are the mean of those on each row alone, weighted by `loss_weight`.
Each experiment changes one thing that should then not matter, and holds the rest fixed:

1. the seeds;
2. which other rows share a row's microbatch, as seen in the modules' outputs;
3. the padding;
4. whether the rows run together or apart. If that matters, other weights may still make the mean come out right;
   if none do, the loss mixes rows.

Gradients are compared by their sketches (random projections), which are linear in the gradient.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from accel.checkpoint.tensors import plain_name
from accel.common import devices
from accel.common.errors import some_of
from accel.common.randomness import seeded
from accel.common.ranks import Ranks
from accel.data.collation import Instance, is_label_field, some_rows
from accel.data.loader import Example
from accel.data.microbatches import tensors_in
from accel.parallel.state.gradients import local
from accel.tools.verify.comparing import Comparison, Pass, Precision, Reading, Side, relative_difference
from accel.tools.verify.report import Cause

ReadStep = Callable[[int], Sequence[Example]]
"""Returns the step's examples, given a seed for the reader's own randomness."""

_MAX_ROWS = 6

_BACKEND = Cause(
    "backend",
    "the backend, or code that acts on the rank. No experiment on the model alone repeats the difference. "
    "Look for uses of torch.distributed in the model, try without `compile`, `packing` and the backend's options, "
    "and run `accel check-accelerator` on a backend of your own.",
)

_MIXED_ROWS = Cause(
    "mixed rows",
    "a loss that mixes rows. For several rows it is no mean of what each gives alone, so it depends on which "
    "share a microbatch. Have `forward` return `features`, and compute the loss in `step_loss`.",
)

OPTIMIZER = Cause(
    "optimizer",
    "the optimizer. From the same weights and gradient it makes another update on this layout, as one does that goes "
    "by the shape, the size or the norm of whole parameters. Use the backend 'torch', which keeps them whole.",
)


# Finding the first module whose output differs between two passes.


@dataclass(frozen=True)
class OutputSample:
    """A sample of a module's output, whose batch dimension is 0 or 1."""

    shape: tuple[int, ...]
    edges: list[torch.Tensor]
    """The slice at index 0 along each of those dimensions."""


OutputSamples = dict[str, OutputSample]
"""By module name, in the order in which the modules' forward calls returned."""

Pairs = list[tuple[torch.Tensor, torch.Tensor]]
Pairing = Callable[[OutputSample, OutputSample], Pairs]


@contextmanager
def watching(model: nn.Module) -> Iterator[OutputSamples]:
    """Record a sample of each submodule's output in its first call."""
    samples: OutputSamples = {}

    @torch.compiler.disable
    def note(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        tensor = next((each for each in tensors_in(output) if each.is_floating_point() and each.numel()), None)
        if name not in samples and tensor is not None and tensor.layout == torch.strided and not tensor.is_nested:
            values = local(tensor.detach())
            edges = [values.narrow(axis, 0, 1) for axis in range(min(values.dim(), 2))] or [values]
            copies = [edge.to(devices.HOST, torch.float32, copy=True) for edge in edges]
            samples[name] = OutputSample(tuple(values.shape), copies)

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if name and not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                hooks.enter_context(module.register_forward_hook(partial(note, plain_name(name))))
        yield samples


def first_to_differ(before: OutputSamples, after: OutputSamples, pair_up: Pairing, tolerance: float) -> str | None:
    for name, sample in before.items():
        for first, second in pair_up(sample, after[name]) if name in after else []:
            size = max(float(first.norm()), float(second.norm()))
            if float((first - second).norm()) > tolerance * size:
                return name
    return None


def as_they_are(first: OutputSample, second: OutputSample) -> Pairs:
    """Pair up the samples of two passes over the same batch."""
    return list(zip(first.edges, second.edges, strict=True)) if first.shape == second.shape else []


def first_row(first: OutputSample, second: OutputSample) -> Pairs:
    """Pair up row 0 of a batch and of the same with more rows. Skips per-row losses and (rows, rows) matrices."""
    if len(first.shape) != len(second.shape) or len(first.shape) < 2:
        return []
    grown = [axis for axis, (one, other) in enumerate(zip(first.shape, second.shape, strict=True)) if one != other]
    return [(first.edges[grown[0]], second.edges[grown[0]])] if grown in ([0], [1]) else []


def common_part(first: OutputSample, second: OutputSample) -> Pairs:
    """Pair up the overlap of a batch and of the same with more padding."""
    if len(first.shape) != len(second.shape):
        return []
    common = tuple(slice(size) for size in map(min, first.edges[0].shape, second.edges[0].shape))
    return [(first.edges[0][common], second.edges[0][common])]


# Finding the cause.


def find_causes(
    side: Side, read: ReadStep, most_rows: int, comparison: Comparison, precision: Precision
) -> list[Cause]:
    """Collective over the side. Return the likely causes. No experiment puts more than `most_rows` into a pass."""
    return list(_Experiments(side, read, most_rows, comparison, precision).causes()) or [_BACKEND]


class _Experiments:
    def __init__(
        self, side: Side, read: ReadStep, most_rows: int, comparison: Comparison, precision: Precision
    ) -> None:
        self._side = side
        self._read = read
        self._model = side.trainer.model
        self._reader = side.trainer.data_loader.reader
        self._is_about_metrics = comparison.differs_only_in_metrics
        self._sizes = np.array([size or 1.0 for size in comparison.sizes])
        self._floor = precision.gradient
        self._tolerance = float(np.median([each.tolerance or 0.0 for each in comparison.gradients]))

        examples = read(0)
        self._places = self._choose(examples, min(most_rows, _MAX_ROWS))
        self._rows = [examples[place] for place in self._places]
        """From the shortest to the longest, each with a target."""

    def causes(self) -> Iterator[Cause]:
        if not self._rows:
            return
        if cause := self._randomness():
            yield cause
            return
        if len(self._rows) < 2:
            return
        if module := self._module_that_mixes_rows():
            yield _batch_statistics(module, is_torch_layer=module in self._batch_norms())
        # The ranks may have synchronised torch's batch norm exactly, so keep searching with it in evaluation mode.
        with self._batch_norm_frozen():
            if module and self._module_that_mixes_rows():
                return
            if cause := self._padding() or self._rows_apart():
                yield cause

    # The experiments.

    def _randomness(self) -> Cause | None:
        batch = self._pass(self._rows)
        first, first_outputs = self._watched(batch, seed=1)
        for seed, source in (1, "from a generator of its own, or keeps state between passes"), (2, "random numbers"):
            again, again_outputs = self._watched(batch, seed)
            if self._differ(first, again):
                where = self._where(first_outputs, again_outputs, as_they_are)
                return Cause(
                    "randomness",
                    f"randomness. Two passes over the same batch differ, so the model draws {source}.{where} "
                    + self._advice_on_randomness(),
                )
        examples = self._read(1)
        reread = self._pass([examples[place] for place in self._places], seed=1)
        if self._differ(first, self._side.trial([reread], seed=1)):
            return Cause(
                "randomness",
                f"randomness in {type(self._reader).__name__}. It gives other values for the same examples when the "
                "generators are seeded otherwise. Draw in `randomize`, from the seed that it is given.",
            )
        return None

    def _module_that_mixes_rows(self) -> str | None:
        if self._model.packed_parts.joins_rows:  # packing was checked to isolate rows, and no output has a row axis
            return None
        # Batch norm refuses a single row.
        kept = 2 if len(self._rows) > 2 or self._batch_norms() else 1
        rows = self._rows[::-1] if len(self._rows) > kept else [*self._rows[::-1], self._rows[0]]
        _, among_few = self._watched(self._part(rows, slice(kept)) or self._pass(rows[:kept]))
        _, among_all = self._watched(self._pass(rows))
        return self._first_module(among_few, among_all, first_row)

    def _padding(self) -> Cause | None:
        shortest = self._rows[:1]
        padded = self._part(self._rows, slice(1))
        if padded is None:
            return None
        plain, plain_outputs = self._watched(self._pass(shortest))
        longer, longer_outputs = self._watched(padded)
        if self._differ(plain, longer):
            where = self._where(plain_outputs, longer_outputs, common_part)
            return Cause(
                "padding",
                f"padding that leaks. A row gives another result when it is padded to a longer one's length.{where} "
                "Mask the padding in attention, pooling, convolutions, the loss and the counts.",
            )
        if relative_difference(plain.weight, longer.weight) > self._floor:
            return Cause(
                "loss_weight",
                f"a `loss_weight` that isn't what the loss is a mean over. For one row it is {plain.weight:g}, but "
                f"{longer.weight:g} in the shape of a longer one, with the same loss. Count only what the loss does.",
            )
        return None

    def _rows_apart(self) -> Cause | None:
        rows = self._rows
        together = self._side.trial([self._pass(rows)])
        singles = [self._part(rows, slice(at, at + 1)) or self._pass([row]) for at, row in enumerate(rows)]
        apart = self._side.trial(singles)
        if not self._differ(together, apart):
            return None
        if self._is_about_metrics:
            names = [name for name, count in together.counts.items() if self._counts_differ(count, apart, name)]
            return Cause(
                "counts",
                f"`counts` that are not sums. For some rows together, {some_of(names)} is not the sum of what each "
                "gives alone. Return sums and their denominators, and divide in `summarize`.",
            )
        if self._model.has_step_loss:
            return Cause(
                "mixed rows",
                "a `forward` that mixes rows, or gives a `loss` of its own with another weight than the model states. "
                "The step's loss changes when its features are computed row by row. Mix rows only in `step_loss`.",
            )
        alone = [self._side.trial([single]) for single in singles]
        return self._other_weights(together, alone) or self._same_shape_rows() or _MIXED_ROWS

    def _other_weights(self, together: Reading, alone: Sequence[Reading]) -> Cause | None:
        """Check whether a linear combination of the rows' own gradients gives the batch's, implying other weights."""
        if not all(reading.is_finite for reading in (together, *alone)):
            return None
        target = self._vector(together)
        basis = np.stack([self._vector(reading) for reading in alone], axis=1)  # (numbers, rows)
        shares = np.linalg.lstsq(basis, target, rcond=None)[0]
        if not self._is_near(basis @ shares, target):
            return None
        opening = "a `loss_weight` that isn't what the loss is a mean over."
        if self._is_near(basis.sum(axis=1), target):
            return Cause("loss_weight", f"{opening} The loss of a batch is the sum of its rows' losses. Return a mean.")
        # A function of a mean, such as its root, also passes that test, but its coefficients don't sum to 1.
        if abs(shares.sum() - 1) > 10 * self._tolerance:
            return None
        weights = np.array([reading.weight for reading in alone])
        return Cause(
            "loss_weight",
            f"{opening} In the loss of {len(alone)} rows they count {_percentages(shares)}, but `loss_weight` says "
            f"{_percentages(weights / weights.sum())}. Have `loss_weight(batch)` return what the loss is divided by.",
        )

    def _same_shape_rows(self) -> Cause | None:
        """Test two rows of the same shape, which have equal weights in any mean, whatever it averages over."""
        first = self._rows[0]
        same_shape = Example(self._rows[-1].key, _in_shape_of(first.instance, self._rows[-1].instance))
        together = self._side.trial([self._pass([first, same_shape])])
        alone = [self._side.trial([self._pass([row])]) for row in (first, same_shape)]
        if not self._is_near(self._vector(together), np.mean([self._vector(each) for each in alone], axis=0)):
            return None
        return Cause(
            "loss_weight",
            "a `loss_weight` that isn't what the loss is a mean over. Rows of one shape give the mean of their losses, "
            "but no one weight serves for others, so the loss has terms that are means over different things. "
            "Divide them all by one count, or compute one in `step_loss`.",
        )

    # Running.

    def _choose(self, examples: Sequence[Example], count: int) -> list[int]:
        """Return the indices of up to `count` rows with targets, spread over the step's range of lengths."""
        by_length = sorted(range(len(examples)), key=lambda place: self._reader.length(examples[place].instance))
        usable = [place for place in by_length if self._model.loss_weight(self._pass([examples[place]]).batch) > 0]
        picks = np.linspace(0, len(usable) - 1, min(count, len(usable))).round()
        return [usable[int(pick)] for pick in picks]

    def _pass(self, rows: Sequence[Example], seed: int = 0) -> Pass:
        with seeded(seed):
            return Pass(self._reader.collate([row.instance for row in rows]), tuple(row.key for row in rows))

    def _part(self, rows: Sequence[Example], part: slice) -> Pass | None:
        """Return some rows, padded as in the full batch; `None` if the reader's batches can't be sliced."""
        whole = self._pass(rows)
        batch = some_rows(whole.batch, len(rows), range(len(rows))[part])
        return None if batch is None else Pass(batch, whole.keys[part])

    def _watched(self, batch: Pass, seed: int = 0) -> tuple[Reading, OutputSamples]:
        with watching(self._model) as samples:
            return self._side.trial([batch], seed), samples

    def _batch_norms(self) -> dict[str, _BatchNorm]:
        modules = self._model.named_modules()
        return {plain_name(name): layer for name, layer in modules if isinstance(layer, _BatchNorm) and layer.training}

    @contextmanager
    def _batch_norm_frozen(self) -> Iterator[None]:
        layers = self._batch_norms().values()
        for layer in layers:
            layer.eval()
        try:
            yield
        finally:
            for layer in layers:
                layer.train()

    # Comparing. Every rank has the same readings, but only rank 0 is sure to have run the rows.

    def _differ(self, first: Reading, second: Reading) -> bool:
        if self._is_about_metrics:
            return any(self._counts_differ(count, second, name) for name, count in first.counts.items())
        if not first.is_finite and not second.is_finite:  # as a loss over one row may be, whatever is changed
            return False
        return not self._is_near(self._vector(first), self._vector(second))

    def _counts_differ(self, count: Any, other: Reading, name: str) -> bool:
        return relative_difference(count, other.counts.get(name)) > self._floor

    def _vector(self, reading: Reading) -> np.ndarray:
        """Return the gradient sketch, normalised per parameter and flattened, with the loss appended."""
        assert reading.sketch is not None
        return np.append(reading.sketch / self._sizes[:, None], reading.loss or 0.0)

    def _is_near(self, first: np.ndarray, second: np.ndarray) -> bool:
        size = max(np.linalg.norm(first[:-1]), np.linalg.norm(second[:-1]))
        has_same_gradient = np.linalg.norm(first[:-1] - second[:-1]) <= self._tolerance * size
        return bool(has_same_gradient) and relative_difference(float(first[-1]), float(second[-1])) <= self._floor

    def _first_module(self, before: OutputSamples, after: OutputSamples, pair_up: Pairing) -> str | None:
        name: str | None = Ranks().broadcast(first_to_differ(before, after, pair_up, self._floor))
        return name

    def _where(self, before: OutputSamples, after: OutputSamples, pair_up: Pairing) -> str:
        name = self._first_module(before, after, pair_up)
        return f" It first shows in the output of '{name}'." if name else ""

    def _advice_on_randomness(self) -> str:
        if self._side.trainer.settings.has_portable_dropout(self._side.wrapped.device):
            return "Draw it from torch's own generator, or in the reader's `randomize`."
        return "If it is dropout, set trainer.portable_dropout to true."


def _batch_statistics(module: str, is_torch_layer: bool) -> Cause:
    advice = "Let each rank run its share of a step as one microbatch, or use" if is_torch_layer else "Use"
    return Cause(
        "batch statistics",
        f"batch statistics. What '{module}' puts out for a row changes with the other rows of its microbatch. "
        f"{advice} a norm that keeps to one row, such as LayerNorm or GroupNorm.",
    )


def _percentages(shares: np.ndarray) -> str:
    return ", ".join(f"{share:.0%}" for share in shares)


def _in_shape_of(model: Mapping[str, Any], other: Mapping[str, Any]) -> Instance:
    """Return `other`'s values truncated to `model`'s lengths. Masks and label sequences stay: they set the weight."""

    def cut(key: str, value: Any) -> Any:
        given = other[key]
        if isinstance(value, Mapping):
            return _in_shape_of(value, given)
        if not isinstance(value, list | tuple) and not getattr(value, "ndim", 0):
            return given if is_label_field(key) else value
        is_kept = is_label_field(key) or "mask" in key or len(given) < len(value)
        return value if is_kept else given[: len(value)]

    return {key: cut(key, value) for key, value in model.items()}
