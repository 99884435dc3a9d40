"""Counting what steps ask of a GPU, on the CUDA stand-in, and estimating their time on an H100 from that.

A kernel takes the longer of its traffic and its arithmetic, and kernels run one after the other. torch's operators are
seen by a dispatch mode, accel's own are followed inside, and Inductor's kernels are seen as they are launched.
"""

import ctypes
from collections import Counter
from contextlib import ExitStack
from unittest.mock import patch

import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from accel.kernels.flex_attention import BLOCK, Flex, Visibility
from accel.kernels.spans import AttentionWindow
from accel.models.huggingface.packing import passes as packing_tables

BYTES_A_SECOND = 2.8e12
HALF_RATE = 700e12
TENSOR_FLOAT_RATE = 350e12
FLOAT_RATE = 50e12
ATTENTION_RATE = 300e12

aten = torch.ops.aten
_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
_WRITE_ONLY = (aten.copy_, aten.zero_, aten.fill_)
_LOOK_UPS = (aten.index_select, aten.embedding, aten.index)
_TOUCH_FEW = (aten.gather, aten.scatter_add_, aten.nll_loss_forward)
_SAME_PRODUCT = {aten.addmm_: aten.addmm, aten.matmul: aten.mm}
# Products of a query with a key or value, in the forward and the backward pass.
_ATTENTION = {
    aten._scaled_dot_product_flash_attention: 2,
    aten._scaled_dot_product_flash_attention_backward: 5,
    aten._flash_attention_forward: 2,
    aten._flash_attention_backward: 5,
}


def stand_in_counts():
    """Launches, products, waits, pageable copies and their bytes, so far."""
    return (ctypes.c_int64 * 6).in_dll(ctypes.CDLL(None), "stand_in_counts")


class Roofline(TorchDispatchMode):
    """For causal models. Attention counts the blocks of 128 by 128 scores that a kernel can't skip."""

    def __init__(self):
        super().__init__()
        self.seconds = Counter()
        self.nbytes = 0
        self.flops = 0
        self._counts = stand_in_counts()
        self._blocks = {}
        """By the tokens of a microbatch. The spans on the stand-in have no values, so these are taken on the host."""
        self._patches = ExitStack()

    @classmethod
    def ignore_compile_internals(cls):
        return True  # or else compiled functions would run eagerly

    def __enter__(self):
        if not self.is_open:
            self._start()
        self._depth += 1
        return super().__enter__()

    def __exit__(self, *error):
        self._depth -= 1
        if not self.is_open:
            self._patches.close()
            self.launches, _, self.waits, *_ = (now - then for now, then in zip(self._counts, self._first, strict=True))
            self.peak = torch.cuda.max_memory_allocated()
        return super().__exit__(*error)

    _depth = 0

    @property
    def is_open(self):
        return self._depth > 0

    def _start(self):
        torch.cuda.reset_peak_memory_stats()
        self._first = list(self._counts)
        self._watch(CachingAutotuner, "run", self._compiled_kernel)
        self._watch(packing_tables, "lay_out", self._spans)
        self._watch(Flex, "forward", lambda result, kernel, query, *_: self._attention(query, 2))
        # Its backward pass runs the forward one again, and makes the scores twice: for the queries and for the keys.
        self._watch(Flex, "backward", lambda result, kernel, query, *_: self._attention(query, 2 + 7))

    def _watch(self, owner, name, note):
        original = getattr(owner, name)

        def watched(*args, **kwargs):
            result = original(*args, **kwargs)
            note(result, *args)
            return result

        self._patches.enter_context(patch.object(owner, name, watched))

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operation.namespace == "accel" and any(tensor.is_cuda for tensor in _tensors(args)):
            with self:
                return operation.redispatch(_KERNEL, *args, **kwargs)
        before = self._counts[0]
        result = operation(*args, **kwargs)
        if self._counts[0] == before:
            return result

        family = operation.overloadpacket
        if family in _ATTENTION:
            self._attention(args[0], _ATTENTION[family])
            return result
        assert "attention" not in family.__name__, f"{operation} is not counted"
        formula = flop_registry.get(_SAME_PRODUCT.get(family, family))
        operands = [each for each in args[:3] if not isinstance(each, torch.dtype)]  # a product may name its result's
        flops = formula(*operands, out_val=result) if formula else 0
        is_optimizer = "adam" in family.__name__ or "foreach" in family.__name__
        kind = "products" if flops else "optimizer" if is_optimizer else "elementwise"
        self._add(kind, _traffic(family, args, result), flops, _rate(args))
        return result

    def _compiled_kernel(self, result, kernel, *args):
        """It is taken to read or write all of each tensor, though it may need only a slice."""
        if kernel.inductor_meta["kernel_name"].startswith("triton_tem"):  # FlexAttention's, counted by its blocks
            return
        nbytes = 0
        for name, argument in zip(kernel.fn.arg_names, args, strict=False):
            if torch.is_tensor(argument):
                is_rewritten = name.startswith("in_out") or name in kernel.mutated_arg_names
                # A row of logits is longer than a kernel holds, so a reduction over it reads it in each of its loops.
                loops = max(kernel.fn.src.count("for r0_offset in"), 1) if argument.shape[-1:] > (16384,) else 1
                nbytes += _size(argument) * max(loops, 1 + (is_rewritten and name.startswith("in")))
        self._add("compiled", nbytes)

    def _spans(self, spans, *unused):
        masked, full = Visibility.of(spans.for_attention(), AttentionWindow(is_causal=True)).blocks()
        self._blocks[len(spans.places)] = int((masked | full).sum())

    def _attention(self, query, products):
        if query.dim() == 3:  # (tokens, heads, size)
            blocks = self._blocks[len(query)] * query.shape[1]
        else:  # (rows, heads, length, size)
            side = -(-query.shape[2] // BLOCK)
            blocks = query.shape[0] * query.shape[1] * side * (side + 1) // 2
        self._add(
            "attention", _size(query) * products, 2 * products * blocks * BLOCK**2 * query.shape[-1], ATTENTION_RATE
        )

    def _add(self, kind, nbytes, flops=0, rate=HALF_RATE):
        self.nbytes += nbytes
        self.flops += flops
        self.seconds[kind] += max(nbytes / BYTES_A_SECOND, flops / rate)


def _traffic(family, args, result):
    tensors = _tensors([args[1:] if family in _WRITE_ONLY else args, result])
    if family in _LOOK_UPS:
        return 2 * _size(result)
    if family in _TOUCH_FEW:
        return 2 * min(map(_size, tensors))
    nbytes = sum(map(_size, tensors))
    if "adam" in family.__name__:  # it reads four tensors and writes three of them
        return nbytes * 7 / 4
    return nbytes * 2 if family is aten._foreach_mul_ else nbytes


def _rate(args):
    if not any(tensor.dtype == torch.float32 for tensor in _tensors(args)):
        return HALF_RATE
    return FLOAT_RATE if torch.get_float32_matmul_precision() == "highest" else TENSOR_FLOAT_RATE


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _size(tensor):
    """An expanded tensor has fewer bytes than its shape says."""
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())
