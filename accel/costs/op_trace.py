"""Running a pass on fake tensors, and tracing the FLOPs and the memory of its operations."""

import math
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

from accel.common import devices

_aten = torch.ops.aten

# Running a model on fake tensors, which takes no memory and almost no time, and imitating a GPU's kernels.
#
# The weights are swapped for torch's fake tensors, and so is all that is computed from them. The batch stays real, and
# so does what follows from it alone: masks, positions, the places of targets. A model may therefore branch on its
# batch, or size a tensor by it, as it does in training.


# CUDA's autocast runs these in float32, and the CPU's in the type that they are given.
_IN_FLOAT32 = {
    *(F.softmax, torch.softmax, Tensor.softmax, F.log_softmax, torch.log_softmax, Tensor.log_softmax),
    *(F.layer_norm, F.group_norm, F.softplus, torch.pow, Tensor.pow, Tensor.__pow__, torch.exp, Tensor.exp),
    *(torch.log, Tensor.log, torch.rsqrt, Tensor.rsqrt, torch.sum, Tensor.sum, torch.cumsum, Tensor.cumsum),
}

_COMMON_VIEWS = {_aten.view, _aten._unsafe_view, _aten.t, _aten.transpose, _aten.slice, _aten.unsqueeze}
"""About half of a pass's operations. Their own kernels are several times faster than the dispatch of fake tensors."""

_MAX_REAL_ELEMENTS = 1 << 22
_MAX_READS = 100
"""The limit on `.item()` calls on fake tensors. A loop that waits for a value, as `generate` does, would never end."""


# Making CPU fake tensors save the activations that a GPU would.
#
# Fake GPU tensors would choose its kernels themselves, but they have no backward pass and no autocast on a machine
# without a GPU, and a dry run there must match the real run's estimate. So the differences that matter are listed here.


class GpuRules(TorchFunctionMode):
    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention:
            return _attention(*args, **kwargs)
        if function is F.dropout:
            return _dropout(*args, **kwargs)
        if function in _IN_FLOAT32 and args and _is_autocast_result(args[0]) and "dtype" not in kwargs:
            args = (args[0].float(), *args[1:])
        return function(*args, **kwargs)


def _is_autocast_result(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == devices.autocast_dtype(value.device)


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Use the GPU's dropout, which saves a one-byte mask for each element; the CPU's saves a float."""
    return torch.native_dropout(input, p, True)[0] if training and p else input


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Imitate flash or memory-efficient attention with the CPU's fused kernel; else save all scores in float32."""
    dtype = devices.autocast_dtype(query.device) or query.dtype
    size = query.shape[-1]
    is_grouped = enable_gqa and key.shape[-3] != query.shape[-3]
    suits_flash = dtype.itemsize == 2 and attn_mask is None and size <= 256 and size == value.shape[-1]
    suits_efficient = dtype.itemsize <= 4 and not is_grouped and size * dtype.itemsize % 16 == 0
    options: dict[str, Any] = {"is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}

    if query.dim() == 4 and (suits_flash or suits_efficient):
        mask = None if attn_mask is None else attn_mask.detach()  # the CPU's has no gradient for it, nor dropout
        return F.scaled_dot_product_attention(query, key, value, mask, **options)
    with torch.autocast(query.device.type, enabled=False):
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, 0.0, -torch.inf)
        inputs = [tensor.to(torch.promote_types(dtype, torch.float32)) for tensor in (query, key, value)]
        output: Tensor = _aten._scaled_dot_product_attention_math(*inputs, attn_mask, dropout_p, **options)[0]
    return output.to(dtype)


# Fake weights.


class FakeModel:
    """Makes fake tensors, and runs operations on any mix of fake and real ones."""

    def __init__(self) -> None:
        self._mode = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self._reads = 0

    def like(self, tensor: torch.Tensor) -> torch.Tensor:
        with _disable_current_modes():
            return FakeTensor(
                self._mode, torch.empty(tensor.shape, dtype=tensor.dtype, device=devices.META), devices.HOST
            )

    @contextmanager
    def fake_weights(self, model: nn.Module) -> Iterator[dict[nn.Parameter, torch.Tensor]]:
        """Swap in fake weights, and yield a map from real to fake. Attributes set meanwhile are restored on exit."""
        weights = {weight: self.like(weight).requires_grad_(weight.requires_grad) for weight in model.parameters()}
        attributes = {module: dict(vars(module)) for module in model.modules()}
        try:
            for module in attributes:
                own = {name: None if weight is None else weights[weight] for name, weight in module._parameters.items()}
                vars(module)["_parameters"] = own
                vars(module)["_buffers"] = tree_map_only(torch.Tensor, self._copy_of_buffer, dict(module._buffers))
            yield weights
        finally:
            for module, before in attributes.items():
                vars(module).clear()
                vars(module).update(before)

    def run(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an operation on behalf of a dispatch mode."""
        if operation.overloadpacket in _COMMON_VIEWS and is_fake(args[0]):
            with in_kernel_invocation_manager(self._mode):
                view = operation(*args, **kwargs)
            return FakeTensor(self._mode, view, args[0].fake_device)

        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if any(map(_is_on_meta, tensors)):  # a plain attribute of a model that was built without memory
            args, kwargs = tree_map_only(_is_on_meta, self.like, (args, kwargs))
        elif not any(map(is_fake, tensors)):
            return self._run_on_real(operation, args, kwargs)

        if operation is _aten._local_scalar_dense.default:  # mostly a check for a fault, or a number to log
            self._reads += 1
            if self._reads > _MAX_READS:
                raise RuntimeError("The pass goes on for as long as the values that it computes say.")
            return torch.zeros((), dtype=args[0].dtype).item()
        result = operation(*args, **kwargs)
        if operation is _aten.topk.default:
            return result[0], _even_choices(args[0], result[1], args[2] if len(args) > 2 else -1)
        return result

    def as_one_kernel(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a function that will be compiled, so that the trace sees only its results take memory."""

        def run(*args: Any) -> Any:
            with _disable_current_modes():  # so nothing would keep a large result of real inputs from being computed
                results = function(*tree_map_only(torch.Tensor, self.like, args))
            return tree_map_only(torch.Tensor, torch.clone, results)

        return run

    def _run_on_real(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an operation on real inputs. A large result, such as a long sequence's mask, is made fake instead."""
        if not operation.is_view and not operation._schema.is_mutable:
            with suppress(RuntimeError), self._mode:  # it raises if the result's size depends on values
                result = operation(*args, **kwargs)
                if isinstance(result, torch.Tensor) and result.numel() > _MAX_REAL_ELEMENTS:
                    return result
        return operation(*args, **kwargs)

    def _copy_of_buffer(self, buffer: torch.Tensor) -> torch.Tensor:
        if buffer.is_meta or buffer.is_floating_point():
            return self.like(buffer)
        return buffer.to(devices.HOST, copy=True)  # its values may be indices


def is_fake(tensor: Any) -> bool:
    return isinstance(tensor, FakeTensor)


def _is_on_meta(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and not is_fake(leaf) and leaf.is_meta


def _even_choices(scores: torch.Tensor, chosen: torch.Tensor, dim: int) -> torch.Tensor:
    """Return real round-robin indices for a fake `topk`. An MoE sizes its work by them, so experts get equal loads."""
    return torch.arange(chosen.numel()).remainder(scores.shape[dim]).view(chosen.shape)


# An op trace of a pass on fake tensors: each operation's FLOPs and memory traffic, and each tensor's lifetime.
#
# The pass is cut into *segments*, one for each call of a block and one for whatever runs between two calls. An
# operation of the backward pass counts towards the segment whose forward pass made its autograd node.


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
class Segment:
    layer: int
    first_node: int
    """autograd's sequence number for the segment's first node."""
    forward: np.ndarray = field(default_factory=lambda: np.zeros(len(Work._fields)))
    backward: np.ndarray = field(default_factory=lambda: np.zeros(len(Work._fields)))
    peak: int = 0
    """The whole pass's peak bytes while this segment ran, forward or backward."""
    kept: list["Allocation"] = field(default_factory=list)
    """Its allocations that outlive the forward pass."""
    output_bytes: int = 0


class Allocation(NamedTuple):
    nbytes: int
    segment: Segment
    width: int
    """The last dimension, if it may be hidden states that pass between products; else 0."""


class OpTrace(TorchDispatchMode):
    def __init__(self, fake_model: FakeModel, weights: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.segments: list[Segment] = []
        self.users: list[set[int]] = [set() for _ in weights]
        """For each weight, the layers whose forward pass reads it."""
        self._fake_model = fake_model
        self._weight_numbers = {_storage_key(weight): number for number, weight in enumerate(weights)}
        self._alive: dict[int, Allocation] = {}
        self._alive_bytes = 0
        self._is_backward = False
        self.begin(0)

    def begin(self, layer: int) -> Segment:
        self._current = Segment(layer, torch.autograd._get_sequence_nr())
        self.segments.append(self._current)
        return self._current

    def end_forward(self) -> None:
        for allocation in list(self._alive.values()):
            allocation.segment.kept.append(allocation)
        self._first_nodes = [segment.first_node for segment in self.segments]
        self._is_backward = True

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operation.namespace == "prim":  # a metadata query, such as for the device
            return operation(*args, **kwargs)
        inputs = _tensors((args, kwargs))
        if operation.namespace == "accel" and any(map(is_fake, inputs)):
            # Ours are written in torch's own operations, so we trace inside them. Others have their fake kernels.
            with self:
                return operation.redispatch(_HOST_KERNEL, *args, **kwargs)
        if _is_only_composite(operation):  # within a custom operation, these come whole
            with self:
                return operation._op_dk(_COMPOSITE, *args, **kwargs)

        result = self._fake_model.run(operation, args, kwargs)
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
            self._current = self.segments[max(bisect_right(self._first_nodes, node._sequence_nr()) - 1, 0)]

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
    """Ask the dispatcher directly: the operation's own check also counts Python kernels, which it can't call."""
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
    if family is _aten._grouped_mm:  # torch has no formula. Each row is multiplied by one expert's matrix.
        return Work(2 * args[0].shape[-2:].numel() * args[1].shape[-1], 0, read + written, 1)
    flops = flop_registry[family](*args, **kwargs, out_val=result) if family in flop_registry else 0
    return Work(flops, 0, read + written, 1)


def _share_of_scores(keys: int, is_causal: bool) -> float:
    """Return the share of the scores that attention computes. A causal kernel skips only whole tiles of 512 keys."""
    return (1 + 1 / math.ceil(max(keys, 1) / 512)) / 2 if is_causal else 1.0


def _touched_bytes(tensor: torch.Tensor) -> int:
    """Return the bytes that an operation moves for a tensor. An expanded one has fewer than its shape says."""
    return min(tensor.numel() * tensor.element_size(), tensor.untyped_storage().nbytes())


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided]


def _storage_key(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)
