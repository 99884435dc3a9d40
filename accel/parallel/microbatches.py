"""What goes into a backend's step, and what comes out."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from accel.common import devices
from accel.common.errors import ConfigurationError
from accel.data.collation import IGNORED_LABEL, is_label_field
from accel.data.order import ExampleKey

_running_keys: ContextVar[tuple[ExampleKey, ...]] = ContextVar("running_keys", default=())


@dataclass(frozen=True)
class Microbatch:
    batch: dict[str, Any]
    share: float = 1.0
    """Its part of the step's total `loss_weight`: over all data-parallel ranks, a training step's shares sum to 1."""
    is_filler: bool = False
    """Run only so that all ranks make the same collective calls. Its share is 0, and it counts for nothing."""
    keys: tuple[ExampleKey, ...] = ()
    """Which example each row is; empty if that isn't known."""

    @staticmethod
    def filler(batch: dict[str, Any]) -> "Microbatch":
        """`batch` must have a finite loss: zero times NaN is NaN."""
        return Microbatch(batch, 0.0, is_filler=True)


def running_keys() -> tuple[ExampleKey, ...]:
    """For a model to call in its forward pass: the `keys` of the microbatch that is running, or else none."""
    return _running_keys.get()


@contextmanager
def running(keys: tuple[ExampleKey, ...]) -> Iterator[None]:
    """A backend puts this around a microbatch's forward pass, and around any part of it that is computed again."""
    token = _running_keys.set(keys)
    try:
        yield
    finally:
        _running_keys.reset(token)


@dataclass
class StepResult:
    """This rank's contribution: summed over all ranks, the loss and the counts are the step's."""

    loss: torch.Tensor | float = 0.0
    counts: dict[str, torch.Tensor] = field(default_factory=dict)
    outputs: list[dict[str, Any]] = field(default_factory=list)
    """What the model returned for each microbatch, detached."""

    def add(self, microbatch: Microbatch, output: Mapping[str, Any]) -> None:
        if microbatch.is_filler:
            return
        if microbatch.share:  # with no targets the loss is NaN, though the counts still hold
            self.loss = self.loss + loss_of(output).detach().double() * microbatch.share
        add_counts(self.counts, output.get("counts") or {})
        self.outputs.append(tree_map_only(torch.Tensor, torch.Tensor.detach, dict(output)))


def default_loss_weight(batch: dict[str, Any]) -> float:
    """The number of integer labels that aren't -100, or else of rows."""
    labels = _labels_in(batch)
    if labels is not None:
        return int((labels != IGNORED_LABEL).sum()) if labels.dtype.is_signed else labels.numel()
    tensors = [leaf for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor) and leaf.dim()]
    lists = [value for value in batch.values() if isinstance(value, list)]
    columns: list[Any] = [*tensors, *lists]
    return len(columns[0]) if columns else 1


def _labels_in(batch: dict[str, Any]) -> torch.Tensor | None:
    """The integer field `labels`; or, in a batch without that name, the only one that is named like it."""
    keys = ["labels"] if "labels" in batch else filter(is_label_field, batch)
    tensors = [batch[key] for key in keys if isinstance(batch[key], torch.Tensor)]
    integers = [tensor for tensor in tensors if not tensor.is_floating_point() and tensor.dtype != torch.bool]
    return integers[0] if len(integers) == 1 else None


def add_counts(totals: dict[str, torch.Tensor], counts: Mapping[str, Any]) -> None:
    """A total is on the device if any of its terms is: a copy to the host would wait for all the device's work."""
    for name, count in counts.items():
        value = count.detach().double() if isinstance(count, torch.Tensor) else torch.tensor(count, dtype=torch.float64)
        if name in totals:
            device = totals[name].device if devices.is_host(value.device) else value.device
            value = totals[name].to(device, non_blocking=True) + value.to(device, non_blocking=True)
        totals[name] = value


def loss_of(output: Any) -> torch.Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else None
    if loss is None and isinstance(output, Mapping) and "features" in output:
        raise ConfigurationError(
            "model: forward gave `features` and no 'loss'. Define step_loss(self, features), which returns the loss."
        )
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        got = f"a dict of {list(output)}" if isinstance(output, Mapping) else f"a {type(output).__name__}"
        got = f"a loss of shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else got
        raise ConfigurationError(
            f"model: forward must return a dict whose 'loss' is a scalar tensor, but it gave {got}."
        )
    return loss.reshape(())


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """In tuples, lists, mappings and dataclasses, at any depth."""
    for leaf in tree_leaves(value):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif isinstance(leaf, Mapping):
            yield from tensors_in(list(leaf.values()))
        elif is_dataclass(leaf):
            yield from tensors_in([getattr(leaf, member.name, None) for member in fields(leaf)])


def as_packed(model: Any, batch: dict[str, Any], **options: Any) -> dict[str, Any]:
    """For every pass, those at start-up too: a microbatch that fits in memory when packed may not when padded."""
    # A hand-written loop's model may be any module.
    return model.pack_microbatch(batch, **options) if hasattr(model, "pack_microbatch") else batch


def to_device(batch: Any, device: torch.device) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, non_blocking=True), batch)
