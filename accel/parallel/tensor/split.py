"""Tensor parallelism: applying a plan to a model, and slicing the activations that all ranks have alike.

Applying a plan takes three steps. The modules that it names get their styles around `forward` before activation
checkpointing or compilation, so that a recomputed block runs as it first did. They do nothing until `start`. Then `cut`
replaces the parameters with DTensors, a unit at a time, just before FSDP shards those further.
"""

import operator
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.utils.weak import WeakIdKeyDictionary

from accel.checkpoint.tensors import strides
from accel.common.arithmetic import ceil_div
from accel.parallel.blocks import pack_saved, unpack_saved
from accel.parallel.collectives import Peers
from accel.parallel.dropout.places import split_between
from accel.parallel.tensor.plan import TensorPlan, names_around
from accel.parallel.tensor.styles import (
    DividedNumber,
    LatentKeys,
    Mode,
    SharedParameters,
    SplitState,
    SplitVector,
    Style,
)
from accel.transforms.module_state import overridden
from accel.transforms.patching import Forward, Patch, is_callable, patch_forward

Around = Callable[[], AbstractContextManager[Any]]


class TensorSplit:
    def __init__(
        self, model: nn.Module, size: int, slices_activations: bool, divided_otherwise: Collection[str] = ()
    ) -> None:
        """Refuses a plan that doesn't fit. Doesn't communicate."""
        self.plan = TensorPlan(model, divided_otherwise)
        self.plan.check_size(size)
        self.size = size
        self.slices_activations = slices_activations
        self._model = model
        self._state = SplitState()
        self._smallest_sliced = SMALLEST_SLICED

        for style in self.plan.styles.values():
            if isinstance(style, DividedNumber | SharedParameters | SplitVector):
                _surround(style.module, partial(self._standing_in, style))
            else:
                patch_forward(style.module, Patch.TENSOR_PARALLEL, partial(_through_style, style, self._state))
        for name in self.plan.owners:
            _surround(model.get_submodule(name), self._ending_pairs)

    def start(self, mesh: DeviceMesh) -> None:
        """From now on the layers communicate over the mesh, which has one dimension."""
        self._mesh = mesh
        self._state.peers = Peers(mesh.get_group(), mesh.get_local_rank(), mesh.size())
        self._state.mode = Mode.PAIRED

        styles = self.plan.styles.values()
        # The projection to latent keys runs within a pair, on whole inputs.
        colwise = [style.module for style in styles if style.opens_pair or isinstance(style, LatentKeys)]
        rowwise = [style.module for style in styles if style.closes_pair]
        split_between(colwise, rowwise, self._state.peers.rank)
        if self.slices_activations:
            for block in self._blocks():
                _surround(block, self._keeping_slices)

    def cut(self, parameter: nn.Parameter) -> nn.Parameter:
        """Return the parameter; or if the plan splits it, the DTensor that replaces it wherever the model holds it."""
        if (dimension := self.plan.cuts.get(parameter)) is None:
            return parameter
        shape = parameter.shape
        share = self._state.peers.share_of(shape[dimension])
        part = parameter.data.narrow(dimension, share.start, share.numel).contiguous()
        spread = DTensor.from_local(part, self._mesh, [Shard(dimension)], shape=shape, stride=strides(shape))
        replacement = nn.Parameter(spread, parameter.requires_grad)
        for name in self.plan.holders[parameter]:
            module, key = self.plan.place_of(name)
            module._parameters[key] = replacement
        return replacement

    def suspended(self) -> AbstractContextManager[None]:
        """Turn tensor parallelism off, while the model has its whole weights back."""
        return overridden({(self._state, "mode"): Mode.OFF})

    def gathering(self) -> AbstractContextManager[None]:
        """Have every layer take and give whole tensors, so that the model computes what one process does."""
        return overridden({(self._state, "mode"): Mode.GATHERED})

    def slicing_all(self) -> AbstractContextManager[None]:
        """Slice saved activations of any size, so that a small batch takes the same code path as a large one."""
        return overridden({(self, "_smallest_sliced"): 1})

    def _blocks(self) -> list[nn.Module]:
        """Return the outermost members of module containers that have split layers in them."""
        modules = dict(self._model.named_modules())
        lists = nn.ModuleList | nn.ModuleDict | nn.Sequential
        blocks = []
        for name in self.plan.styles:
            outer_names = [outer for outer in names_around(name) if outer]
            members = [modules[outer] for outer in outer_names if isinstance(modules[next(names_around(outer))], lists)]
            blocks += [member for member in members if is_callable(member)][-1:]
        return list(dict.fromkeys(blocks))

    def _standing_in(self, style: Style) -> AbstractContextManager[None]:
        return nullcontext() if self._state.mode is Mode.OFF else overridden(style.stand_ins(self._state))

    @contextmanager
    def _ending_pairs(self) -> Iterator[None]:
        """Recomputation stops as soon as it has all that it needs, which may be in the middle of a pair."""
        was_in_pair = self._state.is_in_pair
        try:
            yield
        finally:
            if not was_in_pair:
                self._state.end_pair()

    def _keeping_slices(self) -> AbstractContextManager[None]:
        if self._state.is_paired and torch.is_grad_enabled():
            return _Keeper(self._state, self._smallest_sliced).keeping_slices()
        return nullcontext()


def _through_style(style: Style, state: SplitState, forward: Forward) -> Forward:
    """Route a module's `forward` through its style. `torch.compile` breaks its graph at such a layer."""

    @torch.compiler.disable
    @wraps(forward)
    def split_forward(*args: Any, **kwargs: Any) -> Any:
        if state.mode is Mode.OFF:
            return forward(*args, **kwargs)
        state.depth += 1
        try:
            return style.run(state, forward, *args, **kwargs)
        finally:
            state.depth -= 1

    return split_forward


def _surround(module: nn.Module, around: Around) -> None:
    """Run the module's `forward` in a context. A compiler sees nothing of the context, and all of what is in it."""
    patch_forward(module, Patch.TENSOR_PARALLEL, partial(_within, around))


def _within(around: Around, forward: Forward) -> Forward:
    @torch.compiler.disable(recursive=False)
    @wraps(forward)
    def surrounded(*args: Any, **kwargs: Any) -> Any:
        leave = _enter(around)
        try:
            return forward(*args, **kwargs)
        finally:
            _call(leave)

    return surrounded


@torch.compiler.disable
def _enter(around: Around) -> Callable[[], None]:
    contexts = ExitStack()
    contexts.enter_context(around())
    return contexts.close


@torch.compiler.disable
def _call(function: Callable[[], None]) -> None:
    function()


# Saving only a slice of the activations that are replicated across tensor-parallel ranks.
#
# Outside the colwise-rowwise pairs every rank computes the same: the norms, and the inputs of the colwise layers. That
# is few FLOPs, but a third of what a block saves for the backward pass. So each rank keeps its slice of such a tensor,
# and the ranks all-gather it when the backward pass needs it, prefetching one tensor ahead. This saves what sequence
# parallelism does, and the model still sees whole rows everywhere, so it may mix tokens where it likes.


SMALLEST_SLICED = 1 << 15
"""Below this many elements, an all-gather takes more time than the memory is worth."""

Fetch = Callable[[], torch.Tensor]
Keep = Callable[[torch.Tensor], Fetch]


class _Slice:
    """This rank's share of a contiguous tensor. It lives until the last node of the graph that saved it has run."""

    def __init__(self, whole: torch.Tensor, peers: Peers, keep: Keep, earlier: "_Slice | None") -> None:
        self.version = whole._version
        self._peers = peers
        self._earlier = earlier
        self._gathered: torch.Tensor | None = None
        self._work: Any = None

        share = peers.share_of(whole.numel())
        own = whole.new_empty(ceil_div(whole.numel(), peers.size))  # a gather takes equal parts
        own[: share.numel] = whole.detach().view(-1)[share.start : share.stop]
        self._fetch_own: Fetch | None = keep(own)

    def flat(self) -> torch.Tensor:
        """Return the whole tensor, flat and padded, and prefetch the one saved before it. Collective the first time."""
        self._start_gathering()
        if self._work is not None:
            self._work.wait()
            self._work = None
        if self._earlier is not None:
            self._earlier._start_gathering()
            self._earlier = None
        assert self._gathered is not None
        return self._gathered

    def _start_gathering(self) -> None:
        if self._fetch_own is None:
            return
        own = self._fetch_own().detach()
        self._fetch_own = None
        self._gathered = own.new_empty(self._peers.size * len(own))
        parts = list(self._gathered.view(self._peers.size, -1))
        self._work = dist.all_gather(parts, own, group=self._peers.group, async_op=True)


class _Keeper:
    """Decides how each tensor that one call of a block saves is kept."""

    def __init__(self, state: SplitState, smallest: int) -> None:
        self._state = state
        self._smallest = smallest
        # Hooks don't nest, so those around the block, such as a checkpoint's, are called from here.
        self._outer_hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
        self._slices = WeakIdKeyDictionary()
        self._latest: _Slice | None = None

    @contextmanager
    def keeping_slices(self) -> Iterator[None]:
        """Slice the replicated tensors that the call saves. Under activation checkpointing that is only its input."""
        try:
            with saved_tensors_hooks(self._pack, operator.call):
                yield
        finally:
            # The graph keeps its hooks, and through them this object, which must not keep the slices alive.
            self._slices.clear()
            self._latest = None

    @torch.compiler.disable
    def _pack(self, tensor: torch.Tensor) -> Fetch:
        # Several nodes save views of one tensor, which is then sliced and gathered once.
        base = _base_of(tensor)
        if not self._is_worth_slicing(base) or base.dtype != tensor.dtype or not self._is_whole(base):
            return self._keep(tensor)
        kept = self._slices.get(base)
        if kept is None or kept.version != base._version:
            kept = _Slice(base, self._state.peers, self._keep, self._latest)
            self._slices[base] = kept
            self._latest = kept
        view = (tensor.shape, tensor.stride(), tensor.storage_offset() - base.storage_offset())
        return lambda: kept.flat().as_strided(*view)

    def _is_worth_slicing(self, base: torch.Tensor) -> bool:
        is_plain = type(base) is torch.Tensor and base.layout == torch.strided  # and so not a parameter
        return is_plain and base.is_floating_point() and base.numel() >= self._smallest and base.is_contiguous()

    def _is_whole(self, base: torch.Tensor) -> bool:
        shared = self._state.shared_input
        return self._state.is_all_whole or (shared is not None and _base_of(shared) is base)

    def _keep(self, tensor: torch.Tensor) -> Fetch:
        if self._outer_hooks is not None:
            pack, unpack = self._outer_hooks
            packed = pack(tensor)
            return lambda: unpack(packed)

        return partial(unpack_saved, pack_saved(tensor))


def _base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base
