"""A model's low-rank adapter, described so that it can be merged or exported without peft or the model's code."""

from functools import partial

import torch
from pydantic import BaseModel, JsonValue

from accel.checkpoint.regions import FlatRange, ceil_div, whole
from accel.checkpoint.tensors import Catalog, StoredPiece, TensorInfo, TensorSource
from accel.common.devices import HOST
from accel.common.errors import CheckpointError, some_of


class Update(BaseModel, frozen=True):
    """What is added to one weight: `scale * up @ down`."""

    down: str
    """The name of the factor of shape (rank, inputs)."""
    up: str
    """The name of the factor of shape (outputs, rank)."""
    scale: float
    is_transposed: bool = False
    """Whether the weight has the shape (inputs, outputs), as an embedding's has."""


class Adapter(BaseModel, frozen=True):
    """Keys are names in the state dict of the model that has the adapter."""

    config: dict[str, JsonValue]
    """The content of peft's `adapter_config.json`."""
    peft_names: dict[str, str]
    """The tensors of peft's `adapter_model.safetensors`, and their names there."""
    merged_names: dict[str, str | None]
    """The names that differ in the model without an adapter. `None` if it has no such tensor."""
    updates: dict[str, Update]

    def for_peft(self, weights: TensorSource) -> TensorSource:
        self._check_fits(weights)
        return _renamed(weights, {name: self.peft_names.get(name) for name in weights.catalog.names()})

    def merged(self, weights: TensorSource) -> TensorSource:
        """The weights of the model without an adapter that computes the same. Nothing is read until it is asked for."""
        self._check_fits(weights)
        factors = {name for update in self.updates.values() for name in (update.down, update.up)}
        names = {name: self.merged_names.get(name, name) for name in weights.catalog.names() if name not in factors}

        merger = _Merger(weights)
        tensors = {}
        pieces = {}
        for name, update in self.updates.items():
            if name in weights.catalog.ties or name in weights.catalog.ties.values():
                raise CheckpointError(
                    f"{weights.origin}: '{name}' is tied to another weight, so its adapter can't be merged into it. "
                    "Export the adapter alone, with --adapter."
                )
            info = weights.catalog[name]
            # In half precision, most of a small update would be rounded away.
            tensors[name] = TensorInfo(info.shape, torch.promote_types(info.dtype, torch.float32))
            pieces[name] = [StoredPiece(whole(info.shape), partial(merger.fetch, name, update, tensors[name].dtype))]
        return _renamed(weights | TensorSource(weights.origin, Catalog(tensors), pieces), names)

    def _check_fits(self, weights: TensorSource) -> None:
        factors = [name for update in self.updates.values() for name in (update.down, update.up)]
        if missing := [name for name in [*self.peft_names, *self.updates, *factors] if name not in weights.catalog]:
            raise CheckpointError(f"{weights.origin}: is corrupt: its adapter lacks {some_of(missing, 3)}.")


class _Merger:
    """Computes only the rows of an update that a chunk needs, and holds the factors of one weight at a time."""

    def __init__(self, weights: TensorSource) -> None:
        self._weights = weights
        self._held: dict[Update, tuple[torch.Tensor, torch.Tensor]] = {}

    def fetch(self, name: str, update: Update, dtype: torch.dtype, start: int, stop: int) -> torch.Tensor:
        left, right = self._factors(update, dtype)  # (rows, rank) and (rank, columns)
        columns = right.shape[1]
        if len(left) * columns != self._weights.catalog[name].numel or left.shape[1] != len(right):
            raise CheckpointError(f"{self._weights.origin}: the adapter of '{name}' does not have its shape.")

        first_row = start // columns
        change = left[first_row : ceil_div(stop, columns)] @ right  # (the chunk's rows, columns)
        skipped = start - first_row * columns

        chunk = torch.empty(stop - start, dtype=dtype, device=HOST)
        self._weights.read_into(name, FlatRange(start, stop), chunk)
        return chunk + change.view(-1)[skipped : skipped + len(chunk)] * update.scale

    def _factors(self, update: Update, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        if update not in self._held:
            # A convolution's factors have further dimensions, as its weight has.
            up = self._weights.read(update.up).flatten(1).to(dtype)  # (outputs, rank)
            down = self._weights.read(update.down).flatten(1).to(dtype)  # (rank, inputs)
            self._held = {update: (down.T, up.T) if update.is_transposed else (up, down)}
        return self._held[update]


def _renamed(weights: TensorSource, names: dict[str, str | None]) -> TensorSource:
    """Unlike `TensorSource.renamed`, this keeps a tied tensor as long as any of its names is kept."""
    catalog = Catalog()
    pieces = {}
    first_names: dict[str, str] = {}
    for name in weights.catalog.names():
        if (new := names.get(name)) is None:
            continue
        stored = weights.catalog.ties.get(name, name)
        first = first_names.setdefault(stored, new)
        if first == new:
            catalog.tensors[new] = weights.catalog[stored]
            pieces[new] = weights.pieces.get(stored, [])
        else:
            catalog.ties[new] = first
    return TensorSource(weights.origin, catalog, pieces)
