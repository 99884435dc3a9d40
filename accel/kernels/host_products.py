"""Large float32 matrix products by oneDNN, on processors whose vector units MKL uses only half of.

The CPU's kernels of `mm` and `addmm` are replaced, so autograd, tracing and sharding see the same operations as ever.
oneDNN compiles and keeps code for each shape, and a microbatch may have any number of tokens. So a product is computed
in tiles, whose tokens are padded to one of a few sizes. That also keeps each temporary copy small.
"""

import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accel.common import devices

_TILE_TOKENS = 512
_TILE_WIDTH = 2048
_TOKEN_MULTIPLE = 32
# With fewer tokens than one multiple, or a weight below these, the copies cost more than the kernel saves.
_LEAST_WIDTH = 128
_LEAST_WEIGHT = 2**16

_owners: list[int] = []
"""The id of the process that has replaced the kernels. One that it forks, such as a loader's worker, keeps to MKL."""


@contextmanager
def fast_products(device: torch.device) -> Iterator[None]:
    """Use oneDNN for large products during the block, if `device` is such a processor. Blocks may nest."""
    is_exact = not any(map(os.environ.get, ("ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE")))
    with ExitStack() as undo:
        if not _owners and devices.has_slow_blas(device) and is_exact and torch.backends.mkldnn.enabled:
            library = undo.enter_context(torch.library._scoped_library("aten", "IMPL"))
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                for name in ("mm", "mm.out", "addmm", "addmm.out", "addmm_"):
                    kernel = partial(_kernel, torch.library.get_kernel(f"aten::{name}", "CPU"), name == "addmm_")
                    library.impl(name, torch.compiler.disable(kernel), "CPU", with_keyset=True)
            _owners.append(os.getpid())
            undo.callback(_owners.clear)
        yield


def _kernel(original: Any, is_in_place: bool, keys: Any, *operands: Tensor, **options: Any) -> Tensor:
    with torch._C.DisableTorchFunction():
        left, right = operands[-2:]
        if right.numel() >= _TOKEN_MULTIPLE * _LEAST_WIDTH and _is_worth_tiling(left, right):
            shape = (len(left), right.shape[1])
            out = operands[0] if is_in_place else options.get("out")
            beta = options.get("beta", 1)
            is_float32 = all(each.dtype == torch.float32 for each in (*operands, left if out is None else out))
            if is_float32 and (out is None or out.shape == shape) and options.get("alpha", 1) == 1 and beta in (0, 1):
                addend = operands[0].expand(shape) if len(operands) == 3 and beta else None
                return _multiply(left, right, addend, left.new_empty(shape) if out is None else out)
        return original.call_boxed(keys, *operands, **options)


def _is_worth_tiling(left: Tensor, right: Tensor) -> bool:
    if left.dim() != 2 or right.dim() != 2 or left.shape[1] != len(right):
        return False
    sums_tokens = _sums_tokens(left)
    tokens, width = left.shape[::-1] if sums_tokens else left.shape
    if tokens < _TOKEN_MULTIPLE or min(width, right.shape[1]) < _LEAST_WIDTH or width * right.shape[1] < _LEAST_WEIGHT:
        return False
    is_dense = sums_tokens or right.is_contiguous() or right.T.is_contiguous()
    onednn: Any = torch.backends.mkldnn
    # Where bfloat16 is allowed, torch calls oneDNN itself.
    is_wanted = onednn.enabled and onednn.matmul.fp32_precision != "bf16"
    return is_dense and is_wanted and os.getpid() in _owners


def _sums_tokens(left: Tensor) -> bool:
    """Tell a weight's gradient, (width, tokens) @ (tokens, width), from (tokens, width) @ weight."""
    return left.stride(0) == 1


def _multiply(left: Tensor, right: Tensor, addend: Tensor | None, out: Tensor) -> Tensor:
    """Write `addend + left @ right` to `out`, which may be the addend."""
    sums_tokens = _sums_tokens(left)
    sizes = (*out.shape, len(right))
    if sums_tokens:
        steps = (_TILE_WIDTH, _TILE_WIDTH, _TILE_TOKENS)
    else:  # a weight is only cut between its stored rows, so that no part of it is copied
        steps = (
            (_TILE_TOKENS, sizes[1], _TILE_WIDTH) if right.is_contiguous() else (_TILE_TOKENS, _TILE_WIDTH, sizes[2])
        )
    cuts = ([slice(at, at + step) for at in range(0, size, step)] for size, step in zip(sizes, steps, strict=True))
    for rows, columns, inner in product(*cuts):
        first, second, target = left[rows, inner], right[inner, columns], out[rows, columns]
        first, second = (_padded(first.T).T, _padded(second)) if sums_tokens else (_padded(first), second)
        tile = torch.ops.mkldnn._linear_pointwise.default(first, second.T, None, "none", [], "")[: len(target)]
        if inner.start:
            target.add_(tile)
        elif addend is None:
            target.copy_(tile)
        else:
            torch.add(addend[rows, columns], tile, out=target)
    return out


def _padded(tokens: Tensor) -> Tensor:
    missing = -len(tokens) % _TOKEN_MULTIPLE
    return (F.pad(tokens, (0, 0, 0, missing)) if missing else tokens).contiguous()
