"""What a backend may change about saving and loading. All of it follows from `catalog` and `shards`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from accel.checkpoint.manifest import EXTRA_STATE, MODEL
from accel.checkpoint.sources import HUGGINGFACE_PREFIX
from accel.checkpoint.state import CheckpointState, StateReader
from accel.checkpoint.tensors import TensorSource, is_extra_state, plain_name, plain_names
from accel.common.errors import CheckpointError, some_of
from accel.parallel.seam.layout import LayoutSeam, StateDictType
from accel.parallel.state import optimizer_state


class LoadStateDictReturnType(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class SavingSeam(LayoutSeam):
    # Checkpoints.

    def checkpoint_state(self, optimizer: torch.optim.Optimizer | None = None) -> CheckpointState:
        """This rank's part of a checkpoint. A backend with state of its own adds it with `add_value`."""
        catalog = self.catalog()
        state = CheckpointState(catalog.renamed(lambda name: MODEL + name))
        for shard in self.shards():
            if shard.owned:
                state.add_piece(MODEL + shard.name, catalog[shard.name], shard.region, shard.view())
        if self.rank == 0:
            for name, value in self.extra_state().items():
                state.add_value(EXTRA_STATE + name, value)
        if optimizer is not None:
            self.save_optimizer(state, optimizer)
        return state

    def load_checkpoint_state(self, checkpoint: StateReader, optimizer: torch.optim.Optimizer | None = None) -> None:
        """Load what any backend saved, on any number of ranks. Must not communicate: another rank's read may fail."""
        self.load_weights(checkpoint.weights)
        self.set_extra_state(checkpoint.extra_state())
        if optimizer is not None:
            self.load_optimizer(checkpoint, optimizer)

    def save_optimizer(self, state: CheckpointState, optimizer: torch.optim.Optimizer) -> None:
        optimizer_state.save_optimizer(state, optimizer, self.shards(), self.catalog())

    def load_optimizer(self, saved: StateReader, optimizer: torch.optim.Optimizer) -> None:
        optimizer_state.load_optimizer(saved, optimizer, self.shards())

    # Weights.

    def state_dict(self, *args: Any, **kwargs: Any) -> StateDictType:
        """Never communicates."""
        return self._plain_state(*args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> LoadStateDictReturnType:
        own = {plain_name(name): name for name in self.module.state_dict()}
        names = self.match_names(list(state_dict))
        renamed = {own.get(names[key], names[key]): value for key, value in state_dict.items()}
        loaded = self.module.load_state_dict(renamed, strict)
        return LoadStateDictReturnType([plain_name(name) for name in loaded.missing_keys], loaded.unexpected_keys)

    def load_weights(self, source: TensorSource, strict: bool = True) -> LoadStateDictReturnType:
        """Read this rank's part of each tensor that `source` has under any of its tied names."""
        catalog = self.catalog()
        source = source.renamed(self.match_names(source.catalog.names()).__getitem__)
        # From the first of a tensor's names in the model, to the name that the source has it under.
        found = {catalog.ties.get(name, name): name for name in catalog.names() if name in source.catalog}
        missing = [name for name in catalog.names() if catalog.ties.get(name, name) not in found]
        unexpected = [name for name in source.catalog.names() if name not in catalog]
        for name, stored in found.items():
            if source.catalog[stored].shape != catalog[name].shape:
                shapes = f"{source.catalog[stored].shape} there and {catalog[name].shape} in the model"
                raise CheckpointError(f"{source.origin}: is of another model: '{stored}' has shape {shapes}.")
        if strict and (missing or unexpected):
            raise CheckpointError(
                f"{source.origin}: is of another model. Missing: {some_of(missing) or 'nothing'}. "
                f"Unexpected: {some_of(unexpected) or 'nothing'}."
            )
        for shard in self.shards():
            if shard.name in found:
                source.read_into(found[shard.name], shard.region, shard.view())
        return LoadStateDictReturnType(missing, unexpected)

    def match_names(self, names: Sequence[str]) -> dict[str, str]:
        """For each of another state dict's names, this model's, if they differ only by what wrappers add."""
        catalog = self.catalog()
        matched = {}
        for name, plain in plain_names(names).items():
            candidates = (name, plain, f"module.{plain}", HUGGINGFACE_PREFIX + plain)
            matched[name] = next((candidate for candidate in candidates if candidate in catalog), plain)
        return matched

    def extra_state(self) -> dict[str, Any]:
        return {name: value for name, value in self._plain_state().items() if is_extra_state(name)}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        if state:
            self.load_state_dict(state, strict=False)
