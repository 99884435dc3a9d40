"""How a backend says what it holds. From that alone follow its state dicts, checkpoints and gradient norm."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from accel.checkpoint.regions import FlatRange, Region, whole
from accel.checkpoint.tensors import (
    Catalog,
    is_extra_state,
    plain_name,
)
from accel.parallel.state.gradients import local
from accel.parallel.state.wiring import Wiring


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
        """The shard's elements of the holder, or of a tensor laid out like it, such as its gradient."""
        data = local(self.holder if tensor is None else tensor)
        if self.start == 0 and data.numel() == self.region.numel:
            return data
        return data.view(-1)[self.start : self.start + self.region.numel]


class ModelOutline:
    """The names and shapes of a model. Take it before sharding changes them."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.wiring = Wiring(model)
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
        """Looked up anew each time, since modules replace their buffers."""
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
    """For a holder that is the range `share` of several tensors, given as (name, elements), laid end to end."""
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
    """A rank for each name, such that their totals are about equal."""
    loads = [(0, rank) for rank in range(ranks)]
    owners = {}
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        load, rank = loads[0]
        owners[name] = rank
        heapq.heapreplace(loads, (load + sizes[name], rank))
    return owners
