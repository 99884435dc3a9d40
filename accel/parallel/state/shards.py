"""Describing the shards that a rank holds, and putting whole tensors and models back together from them.

A backend's state dicts, checkpoints and gradient norm all follow from its list of `Shard`s.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from accel.checkpoint.state import CheckpointState, StateReader
from accel.checkpoint.tensors import (
    Catalog,
    FlatRange,
    Piece,
    Region,
    TensorInfo,
    TensorSource,
    dtype_name,
    dtype_named,
    is_extra_state,
    plain_name,
    whole,
)
from accel.common import devices
from accel.common.ranks import Ranks
from accel.parallel.state.gradients import local

_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")


# Temporarily unsharding a model.
#
# Backends shard a model in place. They replace its parameters or take them off, put wrappers in the places of its
# parts, and add hooks that gather. All of that is in a few tables of each module, so the tables are noted before
# sharding. Swapping them in gives the user's own object back, whatever the backend, with no copy of anything else that
# it holds.


class ModuleSnapshot:
    """A model's submodules, the places of its parameters, and its forward hooks, as they are now."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        names = {parameter: plain_name(name) for name, parameter in model.named_parameters()}
        self._modules = [_ModuleTables(module, names) for module in model.modules()]

    @contextmanager
    def restored(self, parameters: Mapping[str, nn.Parameter]) -> Iterator[nn.Module]:
        """Yield the model as it was, with these parameters. A tied one is given once, under the first of its names."""
        with ExitStack() as contexts:
            for module in self._modules:
                contexts.enter_context(module.restored(parameters))
            yield self._model


class _ModuleTables:
    def __init__(self, module: nn.Module, names: Mapping[nn.Parameter, str]) -> None:
        self._module = module
        self._children = dict(module._modules)
        self._names = {key: None if value is None else names[value] for key, value in module._parameters.items()}
        self._hook_ids = {table: set(getattr(module, table)) for table in _HOOK_TABLES}

    @contextmanager
    def restored(self, parameters: Mapping[str, nn.Parameter]) -> Iterator[None]:
        attributes = vars(self._module)
        tables: dict[str, object] = {
            "_modules": dict(self._children),
            "_parameters": {key: None if name is None else parameters[name] for key, name in self._names.items()},
        }
        for table, ids in self._hook_ids.items():
            hooks = attributes[table]
            tables[table] = type(hooks)((number, hook) for number, hook in hooks.items() if number in ids)

        # A backend may have left a plain attribute in a parameter's place, which would hide the parameter.
        replaced = [key for key in (*tables, *self._names) if key in attributes]
        as_sharded = {key: attributes.pop(key) for key in replaced}
        attributes.update(tables)
        try:
            yield
        finally:
            attributes.update(as_sharded)


# Gathering the ranks' pieces into whole tensors, on every rank.


def gather_state(state: CheckpointState) -> StateReader:
    """Collective. Gather all ranks' contributions into whole tensors, in the CPU memory of each."""
    described = {name: [info.shape, dtype_name(info.dtype)] for name, info in state.catalog.tensors.items()}
    catalog = Catalog()
    values: dict[str, Any] = {}
    for tensors, ties, their_values in Ranks().gather([described, state.catalog.ties, state.values]):
        for name, (shape, dtype) in tensors.items():
            catalog.tensors[name] = TensorInfo(tuple(shape), dtype_named(dtype))
        catalog.ties.update(ties)
        values = their_values | values

    gathered = {name: tensor.to(devices.HOST) for name, tensor in gather_tensors(catalog.tensors, state.pieces)}
    source = TensorSource.of_state_dict(gathered, "the gathered state")
    return StateReader(TensorSource(source.origin, catalog, source.pieces), values)


def gather_tensors(wanted: Mapping[str, TensorInfo], pieces: Iterable[Piece]) -> Iterator[tuple[str, torch.Tensor]]:
    """Collective. Yield whole tensors one at a time. Over all ranks, the pieces must hold each element once."""
    is_alone = Ranks().size == 1
    device = devices.HOST if is_alone else devices.collective_device()
    pieces_of = defaultdict[str, list[Piece]](list)
    for piece in pieces:
        pieces_of[piece.name].append(piece)

    for name, info in wanted.items():
        tensor = torch.zeros(info.shape, dtype=info.dtype, device=device)
        for piece in pieces_of[name]:
            target = select(tensor, piece.region)
            target.copy_(piece.tensor.reshape(target.shape))
        if info.numel and not is_alone:  # each byte is zero on all ranks but one, so the sum is exact for any type
            dist.all_reduce(tensor.view(-1).view(torch.uint8))
        yield name, tensor


def select(tensor: torch.Tensor, region: Region) -> torch.Tensor:
    """Return a view of that region of a whole, contiguous tensor."""
    if isinstance(region, FlatRange):
        return tensor.view(-1)[region.start : region.stop]
    slices = [slice(offset, offset + size) for offset, size in zip(region.offsets, region.sizes, strict=True)]
    return tensor[tuple(slices)]


# Describing what a rank holds.


@dataclass(frozen=True)
class Shard:
    """A part of one of the unwrapped model's tensors that this rank holds."""

    name: str
    holder: torch.Tensor
    """The local parameter, as the optimizer sees it, or the buffer."""
    region: Region
    """Which elements of the whole tensor. List a shard even if this is empty."""
    start: int = 0
    """Where they begin in the flattened holder."""
    owned: bool = True
    """Of the ranks that hold the same elements, exactly one owns them: it saves them and counts them in the norm."""

    @property
    def is_trainable(self) -> bool:
        return isinstance(self.holder, nn.Parameter) and self.holder.requires_grad

    def view(self, tensor: torch.Tensor | None = None) -> torch.Tensor:
        """Return the shard's elements of the holder, or of a tensor laid out like it, such as its gradient."""
        data = local(self.holder if tensor is None else tensor)
        if self.start == 0 and data.numel() == self.region.numel:
            return data
        return data.view(-1)[self.start : self.start + self.region.numel]


class ModelOutline:
    """The names and shapes of a model. Take it before sharding changes them."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.snapshot = ModuleSnapshot(model)
        self.parameters: dict[str, nn.Parameter] = {}
        """By every name, tied ones too. Sharding may replace these objects."""
        self._buffers: dict[str, tuple[nn.Module, str]] = {}
        self.extra_state_modules: dict[str, nn.Module] = {}
        for path, module in model.named_modules(remove_duplicate=False):
            prefix = plain_name(f"{path}.") if path else ""
            self.parameters |= {prefix + key: value for key, value in module._parameters.items() if value is not None}
            saved = [key for key in module._buffers if key not in module._non_persistent_buffers_set]
            self._buffers |= {prefix + key: (module, key) for key in saved}
            if type(module).get_extra_state is not nn.Module.get_extra_state:
                self.extra_state_modules[prefix + "_extra_state"] = module
        self._parameter_catalog = Catalog.of(self.parameters)

    def buffers(self) -> dict[str, torch.Tensor]:
        """Return the persistent buffers, looked up anew each time, since modules replace their buffers."""
        found = {name: module._buffers[key] for name, (module, key) in self._buffers.items()}
        return {name: buffer for name, buffer in found.items() if buffer is not None}

    def catalog(self) -> Catalog:
        buffers = Catalog.of(self.buffers())
        return Catalog(self._parameter_catalog.tensors | buffers.tensors, self._parameter_catalog.ties | buffers.ties)

    def buffer_shards(self, owned: bool) -> list[Shard]:
        buffers = self.buffers()
        untied = Catalog.of(buffers).tensors
        return [Shard(name, buffers[name], whole(info.shape), owned=owned) for name, info in untied.items()]

    def extra_state(self) -> dict[str, Any]:
        return {name: module.get_extra_state() for name, module in self.extra_state_modules.items()}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            if is_extra_state(name) and name in self.extra_state_modules:
                self.extra_state_modules[name].set_extra_state(value)


def flat_shards(
    holder: torch.Tensor, members: Sequence[tuple[str, int]], share: FlatRange, owned: bool = True
) -> list[Shard]:
    """Describe a flat holder that is the range `share` of several concatenated tensors, given as (name, numel)."""
    shards = []
    offset = 0
    for name, numel in members:
        # The share's ends, counted from this member's beginning, and kept within it.
        start = min(max(share.start - offset, 0), numel)
        stop = min(max(share.stop - offset, 0), numel)
        start_in_holder = max(offset + start - share.start, 0)
        shards.append(Shard(name, holder, FlatRange(start, stop), start_in_holder, owned))
        offset += numel
    return shards


def spread(sizes: dict[str, int], ranks: int) -> dict[str, int]:
    """Assign each name to a rank, such that the ranks' total sizes are about equal."""
    loads = [(0, rank) for rank in range(ranks)]
    owners = {}
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        load, rank = loads[0]
        owners[name] = rank
        heapq.heapreplace(loads, (load + sizes[name], rank))
    return owners
