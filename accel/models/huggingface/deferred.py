"""Building a transformers model without computing its large weights, so that each rank can compute only its own part.

transformers' own code runs under a dispatch mode, which notes some operations instead of running them, and keeps their
results' storages empty. If any other operation needs such a result, it is computed then. So every model comes out
right, and the usual ones take no memory.
"""

import math
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from accel.backends.accelerator import DdpAccelerator, ShardingAccelerator
from accel.checkpoint.pretrained_layout import Join, View, ViewReader
from accel.checkpoint.tensors import Fetch, FlatRange, TensorInfo, cut_range, read_whole, shape_only
from accel.common import devices
from accel.common.arithmetic import ceil_div
from accel.common.ranks import Ranks
from accel.data.microbatches import tensors_in

aten = torch.ops.aten

Unread = dict[nn.Parameter, Fetch]
"""The parameters that have only their shapes so far, and how to get their values."""


def read_now(parameters: Iterable[nn.Parameter], unread: Unread) -> None:
    """Give these parameters their values, if they are among the `unread`."""
    for parameter in parameters:
        if parameter in unread:
            parameter.data = read_whole(TensorInfo.of(parameter), unread.pop(parameter))


@dataclass
class _Pending:
    """The values of a storage that is empty."""

    info: TensorInfo

    def fetch(self, start: int, stop: int) -> torch.Tensor:
        raise NotImplementedError


class _Deferring(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._pending: WeakKeyDictionary[torch.UntypedStorage, _Pending] = WeakKeyDictionary()

    def finish(self, model: nn.Module) -> Unread:
        """Call this after the mode has ended. Return the parameters that stay unread, and compute all else."""
        unread: Unread = {}
        for parameter in model.parameters():
            pending = self._pending_of(parameter)
            if pending and parameter.is_contiguous() and parameter.nbytes == pending.info.nbytes:
                unread[parameter] = pending.fetch
                parameter.data = shape_only(parameter.shape, parameter.dtype)
        for storage in list(self._pending):
            self._compute(storage)
        return unread

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (result := self._defer(function, args, kwargs)) is not None:
            return result
        if function.is_view and (pending := self._pending_of(args[0])):
            # A view must lie within its storage. Memory that is never touched costs nothing.
            args[0].untyped_storage().resize_(pending.info.nbytes)
            try:
                return function(*args, **kwargs)
            finally:
                args[0].untyped_storage().resize_(0)
        for value in (*args, *tensors_in((args, kwargs))):
            if isinstance(value, torch.UntypedStorage) and value in self._pending:  # as `deepcopy` passes it
                self._compute(value)
            elif self._pending_of(value):
                self._compute(value.untyped_storage())
        return function(*args, **kwargs)

    def _defer(self, function: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
        """Note the operation and return its result, or return `None` if it must run."""
        raise NotImplementedError

    def _pending_of(self, tensor: Any) -> Any:
        has_storage = isinstance(tensor, torch.Tensor) and torch._C._has_storage(tensor)
        return self._pending.get(tensor.untyped_storage()) if has_storage else None

    def _new_tensor(self, pending: _Pending) -> torch.Tensor:
        tensor = torch.empty(pending.info.shape, dtype=pending.info.dtype, device=devices.HOST)
        tensor.untyped_storage().resize_(0)
        self._pending[tensor.untyped_storage()] = pending
        return tensor

    def _compute(self, storage: torch.UntypedStorage) -> None:
        pending = self._pending.pop(storage)
        storage.resize_(pending.info.nbytes)
        values = torch.empty(0, dtype=pending.info.dtype, device=devices.HOST).set_(storage)
        for part in cut_range(0, len(values), 1 << 20):
            values[part.start : part.stop] = pending.fetch(part.start, part.stop)


# Loading. transformers stacks and concatenates some of a file's tensors, such as a mixture's experts.


@dataclass
class _Joined(_Pending):
    join: Join
    reader: ViewReader

    def __post_init__(self) -> None:
        self._view = View.of(torch.empty(self.info.shape, device=devices.META), self.join)

    def fetch(self, start: int, stop: int) -> torch.Tensor:
        return self.reader.fetch(self._view, start, stop)


class DeferredCopies(_Deferring):
    """Defers the operations that only rearrange memory-mapped tensors."""

    def __init__(self) -> None:
        super().__init__()
        mapped: dict[str, torch.Tensor] = {}
        self._mapped = mapped
        self._reader = ViewReader(lambda name, span: mapped[name][span.start : span.stop])

    def _defer(self, function: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
        if function not in (aten.cat.default, aten.stack.default, aten.clone.default):
            return None
        parts = [args[0]] if function is aten.clone.default else args[0]
        if not all(self._is_from_file(part) and part.dtype == parts[0].dtype and part.dim() for part in parts):
            return None
        dim = args[1] if len(args) > 1 else 0
        shapes = [torch.empty_strided(part.shape, part.stride(), device=devices.META) for part in parts]
        if function is aten.stack.default:
            shapes = [shape.unsqueeze(dim) for shape in shapes]
        views = [
            View(base=self._base_of(part), shape=shape.shape, stride=shape.stride(), offset=part.storage_offset())
            for part, shape in zip(parts, shapes, strict=True)
        ]
        info = TensorInfo(tuple(torch.cat(shapes, dim).shape), parts[0].dtype)
        return self._new_tensor(_Joined(info, Join(parts=tuple(views), dim=dim), self._reader))

    def _is_from_file(self, tensor: torch.Tensor) -> bool:
        if not (devices.is_host(tensor.device) and tensor.numel() and torch._C._has_storage(tensor)):
            return False
        pending = self._pending_of(tensor)
        # What torch has allocated itself can be resized, and may yet be written to.
        return pending.info.dtype == tensor.dtype if pending else not tensor.untyped_storage().resizable()

    def _base_of(self, tensor: torch.Tensor) -> str | Join:
        if pending := self._pending_of(tensor):
            join: Join = pending.join
            return join
        name = str(len(self._mapped))
        self._mapped[name] = tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1], 0)
        return name


# A random start. Each block of a weight has a generator of its own, so a rank draws only the blocks that it holds.


_BLOCK_ELEMENTS = 1 << 14
"""A smaller weight is drawn at once, from torch's own generator."""
_ODD_FACTOR = 0x9E3779B1
"""Spreads the blocks' numbers over the 32 bits of a seed that the CPU's generator takes, with no two alike."""

_DRAWS = (aten.normal_.default, aten.uniform_.default)
_OVERWRITES = (*_DRAWS, aten.zero_.default, aten.fill_.Scalar)
_FACTORIES = {
    aten.empty.memory_format: None,
    aten.zeros.default: None,
    aten.ones.default: (aten.fill_.Scalar, 1),
    aten.randn.default: (aten.normal_.default,),
    aten.rand.default: (aten.uniform_.default,),
}


def seed_of_start(accelerator: DdpAccelerator) -> int:
    """Return a seed that follows from torch's generator. Collective if the backend shards: the first rank's counts."""
    seed = zlib.crc32(torch.get_rng_state().numpy().tobytes())
    return Ranks().broadcast(seed) if isinstance(accelerator, ShardingAccelerator) else seed


class _Write(NamedTuple):
    span: FlatRange
    operation: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    first_seed: int


@dataclass
class _Drawn(_Pending):
    writes: list[_Write] = field(default_factory=list)

    def fetch(self, start: int, stop: int) -> torch.Tensor:
        first = start // _BLOCK_ELEMENTS * _BLOCK_ELEMENTS
        last = min(ceil_div(stop, _BLOCK_ELEMENTS) * _BLOCK_ELEMENTS, self.info.numel)
        values = torch.zeros(last - first, dtype=self.info.dtype, device=devices.HOST)
        generator = torch.Generator(devices.HOST)
        for write in self.writes:
            operation = partial(write.operation, generator=generator) if write.operation in _DRAWS else write.operation
            for block in cut_range(first, last, _BLOCK_ELEMENTS):
                low, high = max(block.start, write.span.start), min(block.stop, write.span.stop)
                if low < high:
                    generator.manual_seed((write.first_seed + block.start // _BLOCK_ELEMENTS) * _ODD_FACTOR % 2**32)
                    operation(values[low - first : high - first], *write.args, **write.kwargs)
        return values[start - first : stop - first]


class DeferredDraws(_Deferring):
    """Defers making large tensors, and what initialisers do to them: drawing, filling, and arithmetic in place."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._next_seed = seed

    def _defer(self, function: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
        if function in _FACTORIES:
            return self._make(function, args[0], kwargs)
        is_arithmetic = torch.Tag.pointwise in function.tags and function._schema.is_mutable
        if not (is_arithmetic or function in _OVERWRITES) or not (pending := self._pending_of(args[0])):
            return None
        target: torch.Tensor = args[0]
        has_other_inputs = kwargs.get("generator") is not None or len(list(tensors_in((args, kwargs)))) > 1
        if has_other_inputs or not target.is_contiguous() or target.dtype != pending.info.dtype:
            return None
        self._note(target, function, args[1:], {key: value for key, value in kwargs.items() if key != "generator"})
        return target

    def _make(self, factory: Any, shape: list[int], options: dict[str, Any]) -> torch.Tensor | None:
        if math.prod(shape) < _BLOCK_ELEMENTS or len(shape) < 2:
            return None
        sample = factory([0] * len(shape), **options)
        if not (sample.is_floating_point() and devices.is_host(sample.device)) or options.get("memory_format"):
            return None
        tensor = self._new_tensor(_Drawn(TensorInfo(tuple(shape), sample.dtype)))
        if first_write := _FACTORIES[factory]:
            self._note(tensor, first_write[0], first_write[1:], {})
        return tensor

    def _note(self, target: torch.Tensor, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        pending = self._pending_of(target)
        if operation in _OVERWRITES and target.numel() == pending.info.numel:
            pending.writes.clear()
        start = int(target.storage_offset())
        span = FlatRange(start, start + target.numel())
        pending.writes.append(_Write(span, operation, args, kwargs, self._next_seed))
        if operation in _DRAWS:
            self._next_seed += ceil_div(pending.info.numel, _BLOCK_ELEMENTS)
            torch.rand((), device=devices.HOST)  # so that a model that is built next gets another seed
