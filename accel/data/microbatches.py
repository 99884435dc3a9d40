"""The input of a backend's step (`Microbatch`), its output (`StepResult`), and taking batches apart."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from accel.common import devices
from accel.common.errors import ConfigurationError
from accel.data.batching.costs import Packing
from accel.data.collation import IGNORED_LABEL, is_label_field
from accel.data.order import ExampleKey

_running_keys: ContextVar[tuple[ExampleKey, ...]] = ContextVar("running_keys", default=())
_FAILED_KEYS = "accel_keys"
_is_partial: ContextVar[bool] = ContextVar("is_partial", default=False)


@dataclass(frozen=True)
class Microbatch:
    batch: dict[str, Any]
    share: float = 1.0
    """Its part of the step's total `loss_weight`: over all data-parallel ranks, a training step's shares sum to 1."""
    is_filler: bool = False
    """Whether it is a dummy, run only so that all ranks make the same collective calls. Its share is 0."""
    keys: tuple[ExampleKey, ...] = ()
    """Which example each row is; empty if that isn't known."""
    is_final: bool = False
    """Whether the backend must run it as it is, even a filler. Otherwise a pipeline may divide it further."""

    @staticmethod
    def filler(batch: dict[str, Any]) -> "Microbatch":
        """Make a dummy microbatch. `batch` must have a finite loss: zero times NaN is NaN."""
        return Microbatch(batch, 0.0, is_filler=True)


def running_keys() -> tuple[ExampleKey, ...]:
    """Return the `keys` of the running microbatch, or an empty tuple. A model may call this in its forward pass."""
    return _running_keys.get()


@contextmanager
def running(keys: tuple[ExampleKey, ...]) -> Iterator[None]:
    """Set `running_keys()`. A backend puts this around a microbatch's forward pass, and around any recomputation."""
    token = _running_keys.set(keys)
    try:
        yield
    except Exception as error:
        vars(error)[_FAILED_KEYS] = keys
        raise
    finally:
        _running_keys.reset(token)


@contextmanager
def running_passes() -> Iterator[None]:
    """Put this around all of a step's passes, so that `keys_at_failure` also knows an error between two of them."""
    try:
        yield
    except Exception as error:
        vars(error).setdefault(_FAILED_KEYS, ())
        raise


def keys_at_failure(error: BaseException) -> tuple[ExampleKey, ...] | None:
    """Return the `keys` of the microbatch that raised `error`: empty if unknown, and `None` outside the passes."""
    return vars(error).get(_FAILED_KEYS)


def is_partial_pass() -> bool:
    """Return whether the running call of the model will end at a pipeline's cut, and so give no output."""
    return _is_partial.get()


@contextmanager
def partial_pass(is_partial: bool) -> Iterator[None]:
    token = _is_partial.set(is_partial)
    try:
        yield
    finally:
        _is_partial.reset(token)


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
    """Count the integer labels that aren't -100; or, in a batch without such labels, the rows."""
    labels = _labels_in(batch)
    if labels is not None:
        return int((labels != IGNORED_LABEL).sum()) if labels.dtype.is_signed else labels.numel()
    return first_dimension(batch) or 1


def _labels_in(batch: dict[str, Any]) -> torch.Tensor | None:
    """Return the integer field `labels`; or, in a batch without that name, the only one that is named like it."""
    keys = ["labels"] if "labels" in batch else filter(is_label_field, batch)
    tensors = [batch[key] for key in keys if isinstance(batch[key], torch.Tensor)]
    integers = [tensor for tensor in tensors if not tensor.is_floating_point() and tensor.dtype != torch.bool]
    return integers[0] if len(integers) == 1 else None


def add_counts(totals: dict[str, torch.Tensor], counts: Mapping[str, Any]) -> None:
    """Add `counts` to `totals`. A total is on the device if any term is: a copy to the host would synchronise."""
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
    """Yield the tensors in tuples, lists, mappings and dataclasses, at any depth."""
    for leaf in tree_leaves(value):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif isinstance(leaf, Mapping):
            yield from tensors_in(list(leaf.values()))
        elif is_dataclass(leaf):
            yield from tensors_in([getattr(leaf, member.name, None) for member in fields(leaf)])


def packing_of(model: Any) -> Packing:
    """Return the model's packing, or none if it is a plain module, as in a hand-written loop."""
    return getattr(model, "packed_parts", None) or Packing()


def as_packed(model: Any, batch: dict[str, Any], **options: Any) -> dict[str, Any]:
    """Let the model pack the batch. Start-up passes must too: a batch that fits in memory packed may not padded."""
    return model.pack_microbatch(batch, **options) if hasattr(model, "pack_microbatch") else batch


def to_device(batch: Any, device: torch.device) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, non_blocking=True), batch)


# Shrinking a batch of the built-in readers, so that the checks at start-up are cheap.


_ROWS = 2
_LENGTH = 48


def shortened(batch: dict[str, Any]) -> dict[str, Any]:
    """Return a few tokens of a few rows, with targets among them if the batch has any."""
    if not batch or not all(isinstance(value, torch.Tensor) and value.dim() for value in batch.values()):
        return batch
    labels = batch.get("labels")
    rows: torch.Tensor | slice = slice(_ROWS)
    if labels is not None and labels.dim() == 2:
        rows = (labels == IGNORED_LABEL).all(1).long().argsort(stable=True)[:_ROWS]
    short = {name: value[rows] for name, value in batch.items()}

    # The two sides of a pair are texts of their own. Cut to their prompt, they would have no gradient to compare.
    parting = None
    if all(key in short and short[key].dim() == 2 for key in ("chosen_tokens", "rejected_tokens")):
        chosen, rejected = short["chosen_tokens"], short["rejected_tokens"]
        parting = chosen[:, : rejected.shape[1]] != rejected[:, : chosen.shape[1]]
    for side in ("", "chosen_", "rejected_"):
        if (tokens := short.get(f"{side}tokens")) is not None and tokens.dim() == 2:
            fields = [f"{side}{name}" for name in ("tokens", "labels", "mask", "token_types")]
            alike = {name: short[name] for name in fields if name in short and short[name].shape == tokens.shape}
            own_labels = alike.get(f"{side}labels")
            places = _window(tokens, parting if own_labels is None else own_labels != IGNORED_LABEL)
            short |= {name: value.gather(1, places) for name, value in alike.items()}
    return short


def _window(tokens: torch.Tensor, matters: torch.Tensor | None) -> torch.Tensor:
    """Return the indices around each row's first token that `matters`: (rows, at most _LENGTH)."""
    rows, length = tokens.shape
    width = min(length, _LENGTH)
    starts = tokens.new_zeros(rows, dtype=torch.long)
    if matters is not None:
        starts = (matters.long().argmax(1) - width // 2).clamp(0, length - width)
    return starts[:, None] + torch.arange(width, device=tokens.device)


# Taking a batch apart by rows.


def first_dimension(batch: Mapping[str, Any]) -> int:
    """Return the length of the batch's first tensor or list, or 0 if it has neither."""
    columns: list[Any] = [*_tensors_with_rows(batch), *(value for value in batch.values() if isinstance(value, list))]
    return len(columns[0]) if columns else 0


def count_rows(batch: Mapping[str, Any]) -> int | None:
    """Return the size of the first dimension, if every tensor agrees on it. Only then can a batch be cut by rows."""
    sizes = {len(tensor) for tensor in _tensors_with_rows(batch)}
    return sizes.pop() if len(sizes) == 1 else None


def row_size(batch: Mapping[str, Any]) -> int:
    """Return the elements in one row of the batch's widest tensor: for text, the padded length."""
    sizes = [tensor.shape[1:].numel() for tensor in _tensors_with_rows(batch)]
    return max([1, *sizes])


def take_rows(batch: Mapping[str, Any], selections: Iterable[list[int]]) -> list[dict[str, Any]]:
    """Make a batch for each selection of rows. A list with an item for each row is cut along with the tensors."""
    count = count_rows(batch)

    def is_list_by_row(value: Any) -> bool:
        if not isinstance(value, list) or len(value) != count:
            return False
        return not any(torch.is_tensor(leaf) for leaf in tree_leaves(value))

    def take(leaf: Any, rows: list[int]) -> Any:
        if torch.is_tensor(leaf):
            return _rows_of(leaf, rows) if leaf.dim() else leaf
        if not isinstance(leaf, list):
            return leaf
        return [leaf[row] for row in rows]

    leaves, structure = tree_flatten(dict(batch), is_leaf=is_list_by_row)
    return [tree_unflatten([take(leaf, rows) for leaf in leaves], structure) for rows in selections]


def _rows_of(tensor: torch.Tensor, rows: list[int]) -> torch.Tensor:
    """Select rows. Consecutive ones are a view, which stays in pinned memory and needs no index on the device."""
    is_run = rows == list(range(rows[0], rows[0] + len(rows)))
    return tensor[rows[0] : rows[-1] + 1] if is_run else tensor[rows]


def _tensors_with_rows(batch: Mapping[str, Any]) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(batch) if torch.is_tensor(leaf) and leaf.dim()]
