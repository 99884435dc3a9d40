"""The `data_loader` section of a config."""

from dataclasses import dataclass, replace
from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from accel.common.arithmetic import ceil_div
from accel.common.config.registrable import Configurable
from accel.common.errors import ConfigurationError


@dataclass(frozen=True, kw_only=True)
class LoaderSettings(Configurable):
    """How examples are ordered, grouped into steps and microbatches, and read."""

    refused_keys = {
        "batch_sampler": (
            "it would change what each step trains on. Set `batch_size`; rows are sorted within each step."
        ),
        "max_instances_in_memory": "set `streaming: true`, and `shuffle_buffer` for how many to hold.",
        "collate_fn": "override `collate` in your DatasetReader.",
    }

    type: Literal["multiprocess", "simple"] = "multiprocess"
    """AllenNLP's names; both mean this loader."""
    batch_size: PositiveInt | None = None
    """The most rows in one forward pass. Unset: as many as `max_tokens` allows."""
    max_tokens: PositiveInt | None = None
    """The most tokens that a pass computes; a longer row goes alone. Unset, without `batch_size`: as many as fit."""
    global_batch_size: PositiveInt | None = None
    """Rows in an optimizer step, over all ranks. Unset: `batch_size` x processes x accumulation steps."""
    shuffle: bool = False
    """A new order in each epoch, which depends on the seed and the epoch alone."""
    drop_last: bool = False
    """Leave out an epoch's last step if it is short."""
    batches_per_epoch: PositiveInt | None = None
    """End an epoch after this many steps (divided by the accumulation steps); the next goes on from there."""
    balance: bool = True
    """Sort each step's rows by length, and balance the ranks with the least padding. On a device, round lengths too."""
    streaming: bool = False
    """Go through the data in its order, and hold only a step of it (or `shuffle_buffer` examples)."""
    cache_stream: bool = True
    """With `streaming` and a built-in reader, tokenise all of it first. Off, a resume reads up to its place."""
    shuffle_buffer: PositiveInt = 10_000
    """With `streaming`, how many examples are shuffled at a time."""
    num_workers: NonNegativeInt = 0
    """Processes for each rank that read and collate ahead."""
    persistent_workers: bool = False
    """Keep them from one epoch to the next."""
    start_method: Literal["fork", "spawn", "forkserver"] = "fork"
    """How they are started."""
    pin_memory: bool | None = None
    """Put batches in page-locked memory. Unset: on an accelerator."""
    quiet: bool = False
    """Don't log how many examples were read."""

    def __post_init__(self) -> None:
        if self.batch_size is None and self.global_batch_size is None:
            raise ConfigurationError("needs `batch_size`, `global_batch_size`, or both.")

    def resolved(self, world_size: int, accumulation_steps: int = 1) -> "LoaderSettings":
        """With both batch sizes filled in, and `batches_per_epoch` counted in steps."""
        settings = self.in_steps(world_size, accumulation_steps)
        share = ceil_div(settings.global_batch_size or 1, accumulation_steps)
        return replace(settings, batch_size=self.batch_size or share)

    def in_steps(self, world_size: int, accumulation_steps: int = 1) -> "LoaderSettings":
        """As `resolved`, but an unset `batch_size` stays so, which leaves the size of a pass to the memory."""
        rows = self.global_batch_size or (self.batch_size or 1) * world_size * accumulation_steps
        steps = self.batches_per_epoch and ceil_div(self.batches_per_epoch, accumulation_steps)
        return replace(self, global_batch_size=rows, batches_per_epoch=steps)

    def for_evaluation(self) -> "LoaderSettings":
        """The same, but for what would change which examples are counted."""
        return replace(self, shuffle=False, drop_last=False, batches_per_epoch=None)
