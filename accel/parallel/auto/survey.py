"""All that `auto` needs to know of a job, found without running it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from accel.common.randomness import seeded
from accel.costs.counts import begun_apart, count_pass
from accel.costs.packing import Packing
from accel.costs.workload import Workload
from accel.data.collation import Batch, Instance
from accel.data.loader import DataLoader
from accel.parallel.auto.rows import RowSample, Sizing
from accel.parallel.blocks import find_blocks
from accel.parallel.microbatches import default_loss_weight
from accel.parallel.options import TrainingOptions

_MOST_COUNTED_TOKENS = 16_384
"""Beyond this everything grows in proportion, a chunked head's memory too."""
_ROWS_SEARCHED_FOR_TARGETS = 16


@dataclass(frozen=True)
class Pins:
    """What the user has decided. `None` is for `auto` to choose."""

    sizing: Sizing | None = None
    recompute: bool | None = None


@dataclass(frozen=True)
class Survey:
    model: nn.Module
    options: TrainingOptions
    pins: Pins
    rows: RowSample
    workload: Workload
    is_on_host: bool
    is_prepared: bool = False
    """Whether this is the model that will train, whose dropout has been settled without knowing the backend."""

    @staticmethod
    def of(
        model: nn.Module,
        loader: DataLoader,
        options: TrainingOptions,
        pins: Pins,
        is_on_host: bool,
        fuses_dropout: bool,
    ) -> "Survey":
        """The model is adapted and not wrapped. It needs no memory.

        With `fuses_dropout`, attention keeps no scores although it has dropout.
        """
        rows = RowSample.of(loader, packing_of(model), is_on_host)
        row = _longest_with_targets(model, loader)
        length = max(loader.reader.padded_length([row]), 1)

        batches: dict[int, Batch] = {}
        count = 2 if _has_batch_statistics(model) else 1  # batch norm refuses one row
        while len(batches) < 2 or max(batches) < min(rows.step_rows * length, _MOST_COUNTED_TOKENS):
            with seeded(0):
                batches[count * length] = _packed(model, loader.reader.collate([row] * count), not rows.is_uniform)
            count *= 4 if count * length < _MOST_COUNTED_TOKENS else 2
        return Survey(model, options, pins, rows, _count(model, batches, length, options, fuses_dropout), is_on_host)

    @staticmethod
    def of_example(model: nn.Module, options: TrainingOptions, world_size: int, is_on_host: bool) -> "Survey":
        """Where the loader is out of reach. All rows are taken to be as long as those of the example, if any."""
        example = options.example_batch or {}
        count, length = _shape_of(example)
        step_rows = options.global_batch_size or (options.batch_size or count) * world_size
        rows = RowSample([[length] * step_rows], step_rows, length)
        workload = _count(
            model,
            {count * length: _packed(model, example, is_ragged=False)},
            length,
            options,
            fuses_dropout=not is_on_host,
        )
        sizing = Sizing(options.batch_size or count, options.max_tokens)
        pins = Pins(sizing, recompute=options.activation_checkpointing or None)
        return Survey(model, options, pins, rows, workload, is_on_host, is_prepared=True)

    @property
    def has_batch_statistics(self) -> bool:
        return _has_batch_statistics(self.model)


def packing_of(model: nn.Module) -> Packing:
    return getattr(model, "packed_parts", None) or Packing()


def _has_batch_statistics(model: nn.Module) -> bool:
    return any(isinstance(module, nn.modules.batchnorm._BatchNorm) and module.training for module in model.modules())


def _count(
    model: nn.Module, batches: dict[int, Batch], length: int, options: TrainingOptions, fuses_dropout: bool
) -> Workload:
    blocks = find_blocks(model)
    passes = {
        tokens: count_pass(model, batch, blocks, options.amp_dtype, is_on_host=not fuses_dropout)
        for tokens, batch in batches.items()
    }
    has_step_loss = getattr(model, "has_step_loss", False)
    return Workload.of(model, blocks, passes, length, options.optimizer_states, has_step_loss)


def _packed(model: Any, batch: Batch, is_ragged: bool) -> Batch:
    """The counted rows are copies of one. They stand for rows that share nothing, and may have padding to lose."""
    packing = packing_of(model)
    if packing == Packing():
        return batch
    if packing.shares_prefixes:
        batch = begun_apart(batch)
    return model.pack_microbatch(batch, join=True if is_ragged and packing.joins_rows else None)


def _longest_with_targets(model: nn.Module, loader: DataLoader) -> Instance:
    """A row whose answer was cut off would leave the head nothing to do."""
    reader = loader.reader
    loss_weight = getattr(model, "loss_weight", default_loss_weight)
    with seeded(0):
        instances = next(loader.order.samples(_ROWS_SEARCHED_FOR_TARGETS))
        rows = [reader.randomize(row, (0,)) for row in sorted(instances, key=reader.length, reverse=True)]
        return next((row for row in rows if loss_weight(reader.collate([row]))), rows[0])


def _shape_of(batch: dict[str, Any]) -> tuple[int, int]:
    """Its rows, and the tokens of each."""
    tensors = [leaf for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor) and leaf.dim() and leaf.numel()]
    lengths = [tensor.shape[1] for tensor in tensors if tensor.dim() > 1 and not tensor.is_floating_point()]
    return len(tensors[0]) if tensors else 1, max(lengths, default=1)
