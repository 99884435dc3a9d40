"""A record of what a hollow pass does: each operation's arithmetic and traffic, and the life of each tensor.

The pass is cut into *stretches*, one for each call of a block and one for whatever runs between two calls. An operation
of the backward pass is booked to the stretch whose forward pass made its node.
"""

import math
import weakref
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from accel.costs.hollow import Hollow, is_hollow

_aten = torch.ops.aten
_ATTENTION_PRODUCTS = {
    _aten._scaled_dot_product_flash_attention_for_cpu: 2,
    _aten._scaled_dot_product_flash_attention_for_cpu_backward: 5,
}
_LOOK_UPS = {_aten.embedding, _aten.index, _aten.index_select, _aten.gather, _aten.nll_loss_forward}
_ONLY_ALLOCATE = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten._unsafe_view}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_HOST_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


class Work(NamedTuple):
    """Each is a number, or an array with one for each layer."""

    flops: Any = 0.0
    """In matrix products and convolutions."""
    attention_flops: Any = 0.0
    nbytes: Any = 0.0
    """Read and written."""
    operations: Any = 0.0


@dataclass(eq=False)
class Stretch:
    layer: int
    first_node: int
    """autograd's number for the first node that it makes."""
    forward: np.ndarray = field(default_factory=lambda: np.zeros(len(Work._fields)))
    backward: np.ndarray = field(default_factory=lambda: np.zeros(len(Work._fields)))
    peak: int = 0
    """The most bytes that the whole pass had while this ran, forward or backward."""
    kept: list["Allocation"] = field(default_factory=list)
    """What it made that outlives the forward pass."""
    output_bytes: int = 0


class Allocation(NamedTuple):
    nbytes: int
    stretch: Stretch
    width: int
    """The last dimension, if it may be hidden states that pass between products; else 0."""


class Ledger(TorchDispatchMode):
    def __init__(self, hollow: Hollow, weights: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.stretches: list[Stretch] = []
        self.users: list[set[int]] = [set() for _ in weights]
        """For each weight, the layers whose forward pass reads it."""
        self._hollow = hollow
        self._weight_numbers = {_storage_key(weight): number for number, weight in enumerate(weights)}
        self._alive: dict[int, Allocation] = {}
        self._alive_bytes = 0
        self._is_backward = False
        self.begin(0)

    def begin(self, layer: int) -> Stretch:
        self._current = Stretch(layer, torch.autograd._get_sequence_nr())
        self.stretches.append(self._current)
        return self._current

    def end_forward(self) -> None:
        for allocation in list(self._alive.values()):
            allocation.stretch.kept.append(allocation)
        self._first_nodes = [stretch.first_node for stretch in self.stretches]
        self._is_backward = True

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operation.namespace == "prim":  # a question, such as for the device
            return operation(*args, **kwargs)
        inputs = _tensors((args, kwargs))
        if operation.namespace == "accel" and any(map(is_hollow, inputs)):
            # Ours are written in torch's own operations, and can be followed inside. Others have their fake kernels.
            with self:
                return operation.redispatch(_HOST_KERNEL, *args, **kwargs)
        if _is_only_composite(operation):  # within a custom operation, these come whole
            with self:
                return operation._op_dk(_COMPOSITE, *args, **kwargs)

        result = self._hollow.run(operation, args, kwargs)
        outputs = _tensors(result)
        work = _work_of(operation, args, kwargs, result)
        if self._is_backward:
            self._follow_node()
            self._current.backward += work
        else:
            self._current.forward += work
            self._note_weights(inputs)

        existing = set(map(_storage_key, inputs))
        is_product = bool(work.flops or work.attention_flops)
        is_of_weights = existing <= self._weight_numbers.keys()  # such as a copy in half precision
        for output in outputs:
            may_be_states = output.dim() in (2, 3) and not is_product and not is_of_weights
            if _storage_key(output) not in existing:
                self._allocate(output, output.shape[-1] if may_be_states else 0)
        return result

    def _follow_node(self) -> None:
        node = torch._C._current_autograd_node()
        if node is not None and not hasattr(node, "variable"):  # a weight's own node has no number
            self._current = self.stretches[max(bisect_right(self._first_nodes, node._sequence_nr()) - 1, 0)]

    def _note_weights(self, inputs: list[torch.Tensor]) -> None:
        for tensor in inputs:
            if (number := self._weight_numbers.get(_storage_key(tensor))) is not None:
                self.users[number].add(self._current.layer)

    def _allocate(self, tensor: torch.Tensor, width: int) -> None:
        storage = tensor.untyped_storage()
        key = _storage_key(tensor)
        if key in self._alive:
            return
        self._alive[key] = Allocation(storage.nbytes(), self._current, width)
        self._alive_bytes += storage.nbytes()
        self._current.peak = max(self._current.peak, self._alive_bytes)
        weakref.finalize(storage, self._free, key)

    def _free(self, key: int) -> None:
        self._alive_bytes -= self._alive.pop(key).nbytes


@cache
def _is_only_composite(operation: Any) -> bool:
    """The dispatcher itself is asked. The operation would count kernels in Python too, which it can't call."""
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, operation.name())
    return operation.namespace == "aten" and has_kernel(_COMPOSITE) and not has_kernel(torch._C.DispatchKey.CPU)


def _work_of(operation: Any, args: Any, kwargs: Any, result: Any) -> Work:
    family = operation.overloadpacket
    if operation.is_view or family in _ONLY_ALLOCATE:
        return Work(operations=0.25)  # it launches no kernel

    written = sum(map(_touched_bytes, _tensors(result)))
    read = written if family in _LOOK_UPS else sum(map(_touched_bytes, _tensors(args)))
    if products := _ATTENTION_PRODUCTS.get(family):
        query, key = args[:2] if products == 2 else args[1:3]  # each (rows, heads, length, head size)
        is_causal = any(argument is True for argument in args)
        flops = 2 * products * query.numel() * key.shape[-2] * _share_of_scores(key.shape[-2], is_causal)
        return Work(0, flops, read + written, 1)
    flops = flop_registry[family](*args, **kwargs, out_val=result) if family in flop_registry else 0
    return Work(flops, 0, read + written, 1)


def _share_of_scores(keys: int, is_causal: bool) -> float:
    """A causal kernel skips only whole tiles, of up to 512 keys."""
    return (1 + 1 / math.ceil(max(keys, 1) / 512)) / 2 if is_causal else 1.0


def _touched_bytes(tensor: torch.Tensor) -> int:
    """An expanded tensor has fewer than its shape says."""
    return min(tensor.numel() * tensor.element_size(), tensor.untyped_storage().nbytes())


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided]


def _storage_key(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)
