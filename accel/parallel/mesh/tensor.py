"""Tensor parallelism: a plan, put into a model.

That takes three steps. The modules that the plan names get their styles around `forward` before anything is recomputed
or compiled, so that a block that runs again runs as it did. They do nothing until `start`. Then `cut` puts DTensors in
the parameters' places, a unit at a time, just before FSDP shards those further.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial, wraps
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from accel.checkpoint.regions import strides
from accel.parallel.dropout.places import split_between
from accel.parallel.mesh.activations import SMALLEST_SLICED, keeping_slices
from accel.parallel.mesh.collectives import Peers
from accel.parallel.mesh.plan import TensorPlan, names_around
from accel.parallel.mesh.state import Mode, SplitState
from accel.parallel.mesh.styles import DividedNumber, LatentKeys, SharedParameters, SplitVector, Style, hidden_by

Around = Callable[[], AbstractContextManager[Any]]


class TensorSplit:
    def __init__(self, model: nn.Module, size: int, slices_activations: bool) -> None:
        """Refuses a plan that doesn't fit. Doesn't communicate."""
        self.plan = TensorPlan(model)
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
                _take_over(style, self._state)
        for name in self.plan.owners:
            _surround(model.get_submodule(name), self._ending_pairs)

    def start(self, mesh: DeviceMesh) -> None:
        """From now on the layers communicate over the mesh, which has one dimension."""
        self._mesh = mesh
        self._state.peers = Peers.of(mesh.get_group())
        self._state.mode = Mode.PAIRED

        styles = self.plan.styles.values()
        # The projection to latent keys runs within a pair, on whole inputs.
        colwise = [style.module for style in styles if style.opens_pair or isinstance(style, LatentKeys)]
        rowwise = [style.module for style in styles if style.closes_pair]
        split_between(colwise, rowwise, self._state.peers.rank)
        if self.slices_activations:
            for block in self._blocks():
                _surround(block, self._keeping_slices)

    def cut(self, parameters: Iterable[nn.Parameter]) -> None:
        """Replace those that the plan splits, wherever the model holds them."""
        for parameter in parameters:
            dimension = self.plan.cuts.get(parameter)
            if dimension is None:
                continue
            shape = parameter.shape
            share = self._state.peers.share_of(shape[dimension])
            part = parameter.data.narrow(dimension, share.start, share.numel).contiguous()
            spread = DTensor.from_local(part, self._mesh, [Shard(dimension)], shape=shape, stride=strides(shape))
            replacement = nn.Parameter(spread, parameter.requires_grad)
            for name in self.plan.holders[parameter]:
                module, key = self.plan.place_of(name)
                module._parameters[key] = replacement

    def suspended(self) -> AbstractContextManager[None]:
        """For the time in which the model has its whole weights back."""
        return self._state.switched(Mode.OFF)

    def gathering(self) -> AbstractContextManager[None]:
        """The model computes what one process does, whatever the plan."""
        return self._state.switched(Mode.GATHERED)

    @contextmanager
    def slicing_all(self) -> Iterator[None]:
        """So that a small batch goes the way of a large one."""
        self._smallest_sliced = 1
        try:
            yield
        finally:
            self._smallest_sliced = SMALLEST_SLICED

    def _blocks(self) -> list[nn.Module]:
        """The outermost members of lists that have split layers in them."""
        modules = dict(self._model.named_modules())
        lists = nn.ModuleList | nn.ModuleDict | nn.Sequential
        blocks = []
        for name in self.plan.styles:
            outer_names = [outer for outer in names_around(name) if outer]
            members = [modules[outer] for outer in outer_names if isinstance(modules[next(names_around(outer))], lists)]
            blocks += [member for member in members if type(member).forward is not nn.Module.forward][-1:]
        return list(dict.fromkeys(blocks))

    def _standing_in(self, style: Style) -> AbstractContextManager[None]:
        return nullcontext() if self._state.mode is Mode.OFF else hidden_by(style.stand_ins(self._state))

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
            return keeping_slices(self._state, self._smallest_sliced)
        return nullcontext()


def _take_over(style: Style, state: SplitState) -> None:
    """A compiled block is compiled up to such a layer, and again after it."""
    forward = style.module.forward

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

    style.module.forward = split_forward


def _surround(module: nn.Module, around: Around) -> None:
    """Run the module's `forward` in a context. A compiler sees nothing of the context, and all of what is in it."""
    forward = module.forward

    @torch.compiler.disable(recursive=False)
    @wraps(forward)
    def surrounded(*args: Any, **kwargs: Any) -> Any:
        leave = _enter(around)
        try:
            return forward(*args, **kwargs)
        finally:
            _call(leave)

    module.forward = surrounded


@torch.compiler.disable
def _enter(around: Around) -> Callable[[], None]:
    contexts = ExitStack()
    contexts.enter_context(around())
    return contexts.close


@torch.compiler.disable
def _call(function: Callable[[], None]) -> None:
    function()
