"""What goes into a backend's step, and what comes out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from accel.common.errors import ConfigurationError
from accel.data.collation import IGNORED_LABEL


@dataclass(frozen=True)
class Microbatch:
    batch: dict[str, Any]
    share: float = 1.0
    """Its part of the step's total `loss_weight`: over all data-parallel ranks, a training step's shares sum to 1."""
    is_filler: bool = False
    """Run only so that all ranks make the same collective calls. Its share is 0, and it counts for nothing."""

    @staticmethod
    def filler(batch: dict[str, Any]) -> "Microbatch":
        """`batch` must have a finite loss: zero times NaN is NaN."""
        return Microbatch(batch, 0.0, is_filler=True)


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
    """The number of integer `labels` that aren't -100, or else of rows."""
    labels = batch.get("labels")
    if isinstance(labels, torch.Tensor) and not labels.is_floating_point() and labels.dtype != torch.bool:
        return int((labels != IGNORED_LABEL).sum()) if labels.dtype.is_signed else labels.numel()
    tensors = [leaf for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor) and leaf.dim()]
    lists = [value for value in batch.values() if isinstance(value, list)]
    return len(tensors[0]) if tensors else len(lists[0]) if lists else 1


def add_counts(totals: dict[str, torch.Tensor], counts: Mapping[str, Any]) -> None:
    for name, count in counts.items():
        value = count.detach().double() if isinstance(count, torch.Tensor) else torch.tensor(count, dtype=torch.float64)
        totals[name] = totals[name].to(value.device) + value if name in totals else value


def loss_of(output: Any) -> torch.Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else None
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        got = f"a dict of {list(output)}" if isinstance(output, Mapping) else f"a {type(output).__name__}"
        got = f"a loss of shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else got
        raise ConfigurationError(
            f"model: forward must return a dict whose 'loss' is a scalar tensor, but it gave {got}."
        )
    return loss.reshape(())


def to_device(batch: Any, device: torch.device) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, non_blocking=True), batch)
