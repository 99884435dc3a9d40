"""`ShardedWrappedModel`: the base class of wrappers whose ranks each hold a part of the model."""

import uuid
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from accel.checkpoint.shard_files import SHARD_KEY, ShardInfo, is_shard, pack_shard
from accel.checkpoint.state import CheckpointState
from accel.checkpoint.tensors import Catalog, Piece, StoredPiece, TensorSource
from accel.common import devices
from accel.common.errors import CheckpointError
from accel.common.ranks import Ranks
from accel.data.batching.costs import GATHERING_OVERHEAD
from accel.parallel.rank_mesh import RankMesh
from accel.parallel.state import gradients
from accel.parallel.state.shards import ModelOutline, Shard, gather_state, gather_tensors
from accel.parallel.wrapped_model import DdpWrappedModel, LoadStateDictReturnType, StateDictType, T
from accel.transforms.patching import Forward, Patch, patched


def in_place_of_forward(wrapper: Callable[..., Any], module: nn.Module, function: Callable[[nn.Module], T]) -> T:
    """Call `wrapper`, and have `function(module)` run where the wrapper would run the module's `forward`.

    The backend sees one long forward pass: it gathers the module's own weights once, and a block's for each call.
    """
    results: list[T] = []
    is_running = False

    def substitute(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_running
        if is_running:  # the function calls the module
            return forward(*args, **kwargs)
        is_running = True
        results.append(function(module))
        return {}

    with patched(module, Patch.SUBSTITUTE, lambda forward: wraps(forward)(partial(substitute, forward))):
        wrapper(unused=None)  # on a device, FSDP fails on a call without arguments
    return results[0]


class ShardedWrappedModel(DdpWrappedModel):
    """A subclass runs the model and implements `parameter_shards`; state, checkpoints and clipping follow from that."""

    microbatch_overhead = GATHERING_OVERHEAD
    ungathered_prefixes: tuple[str, ...] = ()
    """`whole_model` gives no values to the parameters whose names start so."""

    def __init__(
        self, model: nn.Module, outline: ModelOutline, local_rank: int | None = None, world_size: int | None = None
    ) -> None:
        """Collective. `outline` was taken from the model before it was sharded."""
        super().__init__(model, local_rank, world_size)
        self.outline = outline
        self._identity = Ranks().broadcast(uuid.uuid4().hex)
        self._passes = 0
        model.register_forward_pre_hook(self._count_pass)

    # Required of a subclass.

    def parameter_shards(self) -> list[Shard]:
        """Return this rank's part of each parameter, under the first of its names if it is tied."""
        raise NotImplementedError

    # The defaults that differ for a sharded model.

    def arrange_ranks(self) -> RankMesh:
        return RankMesh(rank=self.rank, shards=self.world_size)

    @property
    def is_sharded(self) -> bool:
        return True

    def catalog(self) -> Catalog:
        return self.outline.catalog()

    def shards(self) -> list[Shard]:
        return self.parameter_shards() + self.outline.buffer_shards(owned=self.rank == 0)

    def call_module(self, function: Callable[[nn.Module], T]) -> T:
        return in_place_of_forward(self.model, self.outline.model, function)

    def accumulating(self) -> AbstractContextManager[Any]:
        """Reducing after every microbatch keeps the gradients sharded; delaying it would hold them whole."""
        return nullcontext()

    def grad_norm(self) -> torch.Tensor:
        owned = [shard for shard in self.parameter_shards() if shard.owned and shard.region.numel]
        parts = [shard.view(shard.holder.grad) for shard in owned if shard.holder.grad is not None]
        squares = gradients.squared_norm(parts, self.device)
        if self.world_size > 1:
            dist.all_reduce(squares)
        return squares.sqrt().float()

    def local_gradients(self) -> list[torch.Tensor]:
        holders = {id(shard.holder): shard.holder for shard in self.parameter_shards()}
        return [gradients.local(holder.grad) for holder in holders.values() if holder.grad is not None]

    def extra_state(self) -> dict[str, Any]:
        return self.outline.extra_state()

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.outline.set_extra_state(state)

    def state_dict(self, *args: Any, **kwargs: Any) -> StateDictType:
        """Return a copy of this rank's shard, labelled with its rank and the world size. Never communicates."""
        shards = self.shards()
        pieces = [Piece(shard.name, shard.region, shard.view().clone()) for shard in shards]
        owned = [shard.name for shard in shards if shard.owned]
        save_id = f"{self._identity}/{self._passes if self.lockstep else 0}"
        return pack_shard(self.catalog(), pieces, owned, self.rank, self.world_size, save_id) | self.extra_state()

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> LoadStateDictReturnType:
        """Load a full state dict; or, collectively, each rank its own shard. Raises the same errors as torch's."""
        if is_shard(state_dict):
            return self._load_shard(state_dict, strict)
        names = self.match_names(list(state_dict))
        state = {names[key]: value for key, value in state_dict.items()}
        expected = self._expected_names()
        missing = [name for name in expected if name not in state]
        unexpected = [name for name in state if name not in expected]
        keys = _checked(missing, unexpected, strict)
        self._load(TensorSource.of_state_dict(state, "The state dict"), state)
        return keys

    def _unsharded(self, with_values: bool) -> AbstractContextManager[nn.Module]:
        originals = self.outline.parameters
        infos = {name: info for name, info in self.catalog().tensors.items() if name in originals}
        tensors = {name: torch.empty(info.shape, dtype=info.dtype, device=devices.META) for name, info in infos.items()}
        if with_values:
            wanted = {name: info for name, info in infos.items() if not name.startswith(self.ungathered_prefixes)}
            owned = [Piece(shard.name, shard.region, shard.view()) for shard in self.parameter_shards() if shard.owned]
            tensors |= {name: tensor.to(self.device) for name, tensor in gather_tensors(wanted, owned)}
        parameters = {name: nn.Parameter(tensor, originals[name].requires_grad) for name, tensor in tensors.items()}
        return self.outline.snapshot.restored(parameters)

    def _load_shard(self, state: Mapping[str, Any], strict: bool) -> LoadStateDictReturnType:
        """Collective. Load this rank's shard. A key that is wrong on one rank is reported on all."""
        ranks = Ranks()
        catalog = self.catalog()
        info = ranks.together(lambda: self._own_shard_info(state))

        expected = self._expected_names()
        absent = [name for name in expected if name not in state and catalog.ties.get(name, name) in info.regions]
        missing = absent + [name for name in catalog.names() if name not in info.catalog]
        unexpected = [name for name in state if name not in expected and name != SHARD_KEY]
        everywhere = ranks.gather([missing, unexpected])
        missing = list(dict.fromkeys(name for names, _ in everywhere for name in names))
        unexpected = list(dict.fromkeys(name for _, names in everywhere for name in names))
        keys = _checked(missing, unexpected, strict)

        present = {name: state[name] for name in info.regions if name in catalog and name not in missing}
        has_other_cuts = any(info.regions.get(shard.name) != shard.region for shard in self.shards())
        if ranks.any(has_other_cuts):
            # The shards' boundaries have moved, as after replanning a pipeline, so the ranks exchange what they got.
            given = CheckpointState()
            for name in info.owned:
                if name in present:
                    given.add_piece(name, info.catalog[name], info.regions[name], present[name])
            source = gather_state(given).tensors
        else:
            pieces = {name: [StoredPiece.in_memory(info.regions[name], value)] for name, value in present.items()}
            source = TensorSource("The shard", info.catalog, pieces).only(pieces)
        self._load(source, dict(state))
        return keys

    def _own_shard_info(self, state: Mapping[str, Any]) -> ShardInfo:
        info = ShardInfo.within(state, "The state dict")
        if (info.rank, info.world_size) != (self.rank, self.world_size):
            raise CheckpointError(
                f"Rank {self.rank} of {self.world_size} was given the shard of rank {info.rank} of "
                f"{info.world_size}. Load the result of consolidate_sharded_state instead."
            )
        return info

    def _expected_names(self) -> dict[str, None]:
        """Return the state dict's keys as an ordered set, in the model's order."""
        return dict.fromkeys([*self.catalog().names(), *self.outline.extra_state_modules])

    def _load(self, source: TensorSource, state: dict[str, Any]) -> None:
        try:
            self.load_weights(source, strict=False)
        except CheckpointError as error:
            raise RuntimeError(f"Error(s) in loading state_dict: size mismatch. {error}") from None
        self.set_extra_state(state)

    def _count_pass(self, module: nn.Module, inputs: Any) -> None:
        """Count training passes, so that shards saved at different steps can be told apart."""
        self._passes += torch.is_grad_enabled()


def _checked(missing: list[str], unexpected: list[str], strict: bool) -> LoadStateDictReturnType:
    faults = [
        f"{kind} key(s) in state_dict: " + ", ".join(f'"{name}"' for name in names) + "."
        for kind, names in (("Missing", missing), ("Unexpected", unexpected))
        if names
    ]
    if strict and faults:
        raise RuntimeError("Error(s) in loading state_dict: " + " ".join(faults))
    return LoadStateDictReturnType(missing, unexpected)
