"""One side of the comparison: a trainer whose gradient can be looked at before anything is updated."""

import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from accel.checkpoint.tensors import Piece
from accel.common import devices
from accel.common.ranks import Ranks
from accel.data.collation import Batch
from accel.data.loader import Step
from accel.data.order import ExampleKey, Position
from accel.parallel.state.gathering import select
from accel.parallel.state.shards import Shard
from accel.training.tally import Tally
from accel.training.trainer import GradientDescentTrainer
from accel.training.updates import Updater

_SKETCH_WIDTH = 61  # a prime, so that it falls in with no layer's width
_SIZE_OF_A_NEW_WEIGHT = 0.02


class Pass(NamedTuple):
    batch: Batch
    keys: tuple[ExampleKey, ...]


@dataclass(frozen=True)
class Reading:
    """What a step gave, over all of a side's ranks."""

    loss: float | None
    weight: float
    is_finite: bool
    counts: dict[str, Any]
    metrics: dict[str, Any]
    sketch: np.ndarray | None = None
    """A few random sums of each parameter's gradient: (parameters, sums). Its rows keep about the gradients' norms."""
    pieces: Sequence[Piece] = ()
    """This rank's part of the gradient, as the scaler has left it."""


class _Holding(Updater):
    """Leaves the gradient as the backward passes made it."""

    def clip(self) -> torch.Tensor:
        return self.wrapped.grad_norm()

    def apply(self, loss: float, norm: float) -> None:
        pass


class Side:
    """Making it and its methods are collective over the trainer's ranks, unless they say otherwise."""

    def __init__(self, trainer: GradientDescentTrainer, scaler: torch.amp.GradScaler | None) -> None:
        """Both sides must scale their losses by the same `scaler`."""
        self.trainer = trainer
        self.wrapped = trainer.wrapped
        self.scaler = scaler
        trainable = {name for names in Ranks().gather([shard.name for shard in self._trainable()]) for name in names}
        self.parameters = [name for name in self.wrapped.catalog().tensors if name in trainable]
        """Those that train, in the model's order."""

    @property
    def scale(self) -> float:
        return self.scaler.get_scale() if self.scaler else 1.0

    def run(self, step: Step) -> Reading:
        """Compute the step's gradient, and leave it in the model."""
        trainer = self.trainer
        outcome = trainer.run_step(step, _Holding(self.wrapped, trainer.optimizer, self.scaler, trainer.settings))
        tally = Tally(counts=outcome.counts)
        counts = tally.state_dict()["counts"]
        metrics = counts
        with suppress(ArithmeticError, LookupError, ValueError):  # such as a precision, when nothing was predicted
            metrics = {name: value for name, value in tally.metrics(trainer.model).items() if name != "loss"}
        owned = [shard for shard in self._trainable() if shard.owned and shard.holder.grad is not None]
        pieces = [Piece(shard.name, shard.region, _gradient_of(shard)) for shard in owned if shard.region.numel]
        is_finite = math.isfinite(outcome.loss or 0.0) and math.isfinite(outcome.grad_norm or 0.0)
        return Reading(outcome.loss, outcome.weight, is_finite, counts, metrics, pieces=pieces)

    def trial(self, passes: Sequence[Pass], seed: int = 0, keep_gradient: bool = False) -> Reading:
        """Run the passes as one step, which the ranks take in turn. The model is then as it was, with no gradient."""
        own = passes[self.wrapped.data_parallel_rank :: self.wrapped.data_parallel_size]
        step = Step(
            batches=[each.batch for each in own],
            keys=[each.keys for each in own],
            spare=None,
            rows=sum(len(each.keys) for each in passes),
            tokens=0,
            padded_tokens=0,
            following=Position(),
            ends_epoch=False,
        )
        with self.wrapped.leaving_no_trace():
            self.trainer.seed_generators(1, seed)
            reading = self.run(step)
            return replace(reading, sketch=self._sketch(reading.pieces), pieces=reading.pieces if keep_gradient else ())

    def update(self, reading: Reading, number: int) -> None:
        """Take the optimizer's step, as the run would, with the gradient that `run` has left."""
        trainer = self.trainer
        if reading.loss is not None:
            trainer.scheduler.step_batch(number)
            updater = Updater(self.wrapped, trainer.optimizer, self.scaler, trainer.settings)
            updater.apply(reading.loss, float(updater.clip()))

    @contextmanager
    def shaken(self, amount: float) -> Iterator[None]:
        """Move each trainable element up or down by that share of its tensor's usual size. A sign turns all round."""
        shards = [shard for shard in self._trainable() if shard.region.numel]
        sizes = [float(shard.view().detach().abs().mean()) or _SIZE_OF_A_NEW_WEIGHT for shard in shards]

        @torch.no_grad()
        def move(by: float) -> None:
            for shard, size in zip(shards, sizes, strict=True):
                values = shard.view()
                signs = _signs(f"{shard.name}/{shard.region}", values.numel())  # alike on replicas
                values.add_(signs.view(values.shape).to(values), alpha=by * size)

        move(amount)
        try:
            yield
        finally:
            move(-amount)

    @torch.no_grad()
    def take_tensor(self, shards: Sequence[Shard], whole: torch.Tensor) -> None:
        """Not collective. Fill this side's shards of one tensor."""
        for shard in shards:
            if shard.region.numel:
                values = shard.view()
                values.copy_(select(whole, shard.region).reshape(values.shape))

    def _trainable(self) -> list[Shard]:
        return [shard for shard in self.wrapped.shards() if shard.is_trainable]

    def _sketch(self, pieces: Sequence[Piece]) -> np.ndarray:
        places = {name: place for place, name in enumerate(self.parameters)}
        sketch = torch.zeros(len(places), _SKETCH_WIDTH, dtype=torch.float64)
        for piece in pieces:
            values = piece.tensor.reshape(-1).float()
            folded = torch.nn.functional.pad(values, (0, -len(values) % _SKETCH_WIDTH)).view(-1, _SKETCH_WIDTH)
            signs = _signs(f"{piece.name}/{piece.region}", len(folded)).to(folded)  # (folds,)
            sketch[places[piece.name]] += (folded * signs[:, None]).sum(0).to(devices.HOST)
        if Ranks().size > 1:
            sketch = sketch.float().to(devices.collective_device())
            dist.all_reduce(sketch)
        return sketch.to(devices.HOST).double().numpy() / self.scale


def _gradient_of(shard: Shard) -> torch.Tensor:
    gradient = shard.holder.grad
    assert gradient is not None
    return shard.view(gradient.to_dense() if gradient.is_sparse else gradient)


def _signs(name: str, count: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.randint(2, (count,), generator=generator, dtype=torch.int8) * 2 - 1
