"""Keeping only a slice of the activations that all tensor-parallel ranks have alike.

Outside the pairs of split layers every rank computes the same: the norms, and the inputs of the colwise layers. That is
little arithmetic, but a third of what a block keeps for the backward pass. So each rank keeps its slice of such a
tensor, and the ranks gather it again when the backward pass needs it, one tensor ahead. This saves what sequence
parallelism does, and the model still sees whole rows everywhere, so it may mix tokens where it likes.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.weak import WeakIdKeyDictionary

from accel.common.arithmetic import ceil_div
from accel.parallel.mesh.collectives import Peers
from accel.parallel.mesh.state import SplitState

SMALLEST_SLICED = 1 << 15
"""Below so many elements, a gather takes more time than the memory is worth."""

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
        """Collective, the first time."""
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

    @torch.compiler.disable
    def pack(self, tensor: torch.Tensor) -> Fetch:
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

    def close(self) -> None:
        """The graph keeps its hooks, and through them this object."""
        self._slices = WeakIdKeyDictionary()
        self._latest = None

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

        kept = tensor.detach()
        version = kept._version

        def fetch() -> torch.Tensor:
            if kept._version != version:  # under hooks, autograd doesn't look
                raise RuntimeError(
                    f"A tensor of shape {tuple(kept.shape)} that is needed for gradient computation has been modified "
                    "by an inplace operation."
                )
            return kept

        return fetch


def _base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def _unpack(fetch: Fetch) -> torch.Tensor:
    return fetch()


@contextmanager
def keeping_slices(state: SplitState, smallest: int) -> Iterator[None]:
    """Around the call of a block. If that is recomputed, only its input is saved, and so sliced."""
    keeper = _Keeper(state, smallest)
    try:
        with saved_tensors_hooks(keeper.pack, _unpack):
            yield
    finally:
        keeper.close()
