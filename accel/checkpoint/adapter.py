"""A model's LoRA adapter, described so that it can be merged or exported without peft or the model's code."""

from functools import partial

import torch
from pydantic import BaseModel, JsonValue

from accel.checkpoint.tensors import Catalog, FlatRange, StoredPiece, TensorInfo, TensorSource, whole
from accel.common.arithmetic import ceil_div
from accel.common.errors import CheckpointError, some_of

PEFT_PREFIX = "base_model.model."
"""The prefix of tensor names in peft's files."""


class Update(BaseModel, frozen=True):
    """The low-rank update that is added to one weight: `scale * up @ down`."""

    down: str
    """The name of the factor of shape (rank, inputs)."""
    up: str
    """The name of the factor of shape (outputs, rank)."""
    scale: float
    is_transposed: bool = False
    """Whether the weight has the shape (inputs, outputs), as an embedding's has."""
    experts: int = 1
    """How many matrices the weight stacks. Each has its own part of the factors."""
    magnitudes: str | None = None
    """For DoRA, the name of the norm that each output's weights are given after the update."""

    @property
    def parts(self) -> list[str]:
        return [self.down, self.up, *([self.magnitudes] if self.magnitudes else [])]


def factors_by_expert(
    up: torch.Tensor, down: torch.Tensor, experts: int, is_transposed: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return peft's two factors as (experts, rows, rank) and (experts, rank, columns) of the weight."""
    ups = up.unflatten(1, (-1, experts)).permute(2, 0, 1)  # (experts, outputs, rank)
    downs = down.unflatten(0, (experts, -1))  # (experts, rank, inputs)
    return (downs.mT, ups.mT) if is_transposed else (ups, downs)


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
        return weights.renamed(self.peft_names.get)

    def merged(self, weights: TensorSource) -> TensorSource:
        """Return the weights with the adapter merged in. Tensors are read lazily."""
        self._check_fits(weights)
        factors = {name for update in self.updates.values() for name in update.parts}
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
        return (weights | TensorSource(weights.origin, Catalog(tensors), pieces)).renamed(names.get)

    def _check_fits(self, weights: TensorSource) -> None:
        factors = [name for update in self.updates.values() for name in update.parts]
        if missing := [name for name in [*self.peft_names, *self.updates, *factors] if name not in weights.catalog]:
            raise CheckpointError(f"{weights.origin}: is corrupt: its adapter lacks {some_of(missing, 3)}.")


class _Merger:
    """Computes only the rows of an update that a chunk needs, and holds the factors of one weight at a time."""

    def __init__(self, weights: TensorSource) -> None:
        self._weights = weights
        self._held: dict[Update, tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]] = {}

    def fetch(self, name: str, update: Update, dtype: torch.dtype, start: int, stop: int) -> torch.Tensor:
        if update not in self._held:
            self._held = {update: self._factors(name, update, dtype)}
        left, right, rescaling = self._held[update]
        rows, columns = left.shape[1], right.shape[2]
        first, last = start // columns, ceil_div(stop, columns)  # counted through all experts
        changes = [
            left[expert, max(first - expert * rows, 0) : last - expert * rows] @ right[expert]
            for expert in range(first // rows, ceil_div(last, rows))
        ]
        wanted = slice(start - first * columns, stop - first * columns)

        chunk = self._weights.read(name, FlatRange(start, stop), dtype)
        merged = chunk + torch.cat(changes).view(-1)[wanted] * update.scale
        return merged if rescaling is None else merged * rescaling[first:last].reshape(-1)[wanted]

    def _factors(
        self, name: str, update: Update, dtype: torch.dtype
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        """Return the result of `factors_by_expert`, and for DoRA a view with a scale for each weight element."""
        # A convolution's factors have further dimensions, as its weight has.
        up, down = (self._weights.read(part).flatten(1).to(dtype) for part in (update.up, update.down))
        numel = update.experts * len(up) * down.shape[1]
        if numel != self._weights.catalog[name].numel or up.shape[1] != len(down) or len(down) % update.experts:
            raise CheckpointError(f"{self._weights.origin}: the adapter of '{name}' does not have its shape.")
        left, right = factors_by_expert(up, down, update.experts, update.is_transposed)
        if update.magnitudes is None:
            return left, right, None
        weight = torch.addmm(self._weights.read(name).to(dtype), left[0], right[0], alpha=update.scale)
        norms = weight.norm(dim=0 if update.is_transposed else 1, keepdim=True)
        return left, right, (self._weights.read(update.magnitudes).view_as(norms) / norms).expand(weight.shape)
