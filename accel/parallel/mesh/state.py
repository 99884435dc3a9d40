"""What the split layers of one model know together while it runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto

import torch

from accel.parallel.mesh.collectives import Peers


class Mode(Enum):
    OFF = auto()
    """The model has its whole weights, and nothing communicates."""
    PAIRED = auto()
    """As the plan says: between a colwise layer and its rowwise one, each rank has a part of the features."""
    GATHERED = auto()
    """Every layer takes and gives whole tensors. That is slow, and right under any plan."""


class SplitState:
    peers: Peers
    """Set before the mode leaves `OFF`."""

    def __init__(self) -> None:
        self.mode = Mode.OFF
        self.is_in_pair = False
        """Whether a colwise layer has run, and its rowwise one not yet."""
        self.depth = 0
        """How many split layers are in the middle of their call."""
        self.shared_input: torch.Tensor | None = None
        """What the latest colwise layer multiplied. It is whole."""
        self._given: tuple[torch.Tensor, int] | None = None

    @property
    def is_paired(self) -> bool:
        return self.mode is Mode.PAIRED

    @property
    def is_all_whole(self) -> bool:
        """Whether whatever is computed now is the same on all the ranks."""
        return not self.is_in_pair and not self.depth

    def share_input(self, given: torch.Tensor) -> torch.Tensor:
        """Layers that read one tensor, as those of queries, keys and values do, sum its gradient once between them."""
        version = 0 if given.is_inference() else given._version
        is_known = self._given is not None and self._given[0] is given and self._given[1] == version
        if self.shared_input is None or not is_known:
            self._given = (given, version)
            self.shared_input = self.peers.shared(_as_autocast_would(given))
        return self.shared_input

    def forget_input(self) -> None:
        self.shared_input = None
        self._given = None

    def end_pair(self) -> None:
        self.is_in_pair = False
        self.forget_input()

    @contextmanager
    def switched(self, mode: Mode) -> Iterator[None]:
        before = self.mode
        self.mode = mode
        try:
            yield
        finally:
            self.mode = before


def _as_autocast_would(tensor: torch.Tensor) -> torch.Tensor:
    """Left to autocast, each layer would keep a copy of its own, and the ranks would sum the gradient in float32."""
    device_type = tensor.device.type
    if tensor.dtype == torch.float32 and torch.is_autocast_enabled(device_type):
        return tensor.to(torch.get_autocast_dtype(device_type))
    return tensor
