"""NF4, the four-bit format of QLoRA (Dettmers et al., 2023, https://arxiv.org/abs/2305.14314), by bitsandbytes.

Each *block* of 64 weights along a tensor's last dimension is packed into 36 bytes: its codes, and then its scale as a
float32. Nothing depends on another block, so a rank packs its own part to the same bits as any other layout would. A
packed weight is one uint8 tensor with the weight's name and its leading dimensions, which backends cut like any other.
"""

import logging
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from accel.common import devices
from accel.common.errors import ConfigurationError

PACKED = torch.uint8
BLOCK = 64
BLOCK_BYTES = 36
_CODE_WORDS = 8
_MOST_BLOCKS_A_CALL = 2**31 // BLOCK - 1  # bitsandbytes' kernels count elements in 32 bits

# When it is imported, which peft does for any adapter, it warns of a missing kernel that accel doesn't use.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


@cache
def library() -> Any:
    try:
        import bitsandbytes.functional
    except ImportError:
        raise ConfigurationError("NF4 needs the bitsandbytes package: install accel's extra 'qlora'.") from None
    return bitsandbytes.functional


def can_pack(shape: Sequence[int]) -> bool:
    return len(shape) > 1 and shape[-1] % BLOCK == 0 and 0 not in shape


def is_packed(tensor: Any) -> bool:
    """Return whether a tensor, or its description, has the type and the shape of a packed weight."""
    return bool(tensor.dtype == PACKED and len(tensor.shape) > 1 and tensor.shape[-1] % BLOCK_BYTES == 0)


def packed_shape(shape: Sequence[int]) -> tuple[int, ...]:
    return (*shape[:-1], shape[-1] // BLOCK * BLOCK_BYTES)


def weight_shape(tensor: Any) -> torch.Size:
    """Return the shape of the weight that a tensor holds, packed or not."""
    shape = tensor.shape
    return torch.Size((*shape[:-1], shape[-1] // BLOCK_BYTES * BLOCK) if is_packed(tensor) else shape)


def pack(weights: torch.Tensor) -> torch.Tensor:
    codes, state = library().quantize_4bit(weights.float().contiguous(), blocksize=BLOCK, quant_type="nf4")
    return with_scales(codes, state.absmax).view(packed_shape(weights.shape))


def with_scales(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Pack 32 bytes of `codes` with each of the float32 `scales`: (blocks, 36)."""
    return torch.cat([codes.view(len(scales), -1), scales.view(-1, 1).view(PACKED)], dim=1)


@torch.library.custom_op("accel::nf4_unpack", mutates_args=())
def unpack(packed: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    parts = []
    for words in packed.contiguous().view(-1, BLOCK_BYTES).view(torch.int32).split(_MOST_BLOCKS_A_CALL):
        codes = words[:, :_CODE_WORDS].flatten().view(PACKED).view(-1, 1)
        scales = words[:, _CODE_WORDS].clone(memory_format=torch.contiguous_format).view(torch.float32)
        parts.append(_dequantize(codes, scales, dtype))
    weights: torch.Tensor = parts[0] if len(parts) == 1 else torch.cat(parts)
    return weights.view(weight_shape(packed))


def _dequantize(codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> Any:
    """From (32 * blocks, 1) and (blocks,) to (blocks, 64)."""
    functional = library()
    if devices.is_host(codes.device) or devices.is_gpu(codes.device):
        state = functional.QuantState(scales, (len(scales), BLOCK), blocksize=BLOCK, quant_type="nf4", dtype=dtype)
        return functional.dequantize_4bit(codes, state)
    # For any other device, bitsandbytes would compile a kernel for each shape.
    levels = functional.get_4bit_type("nf4", codes.device)[torch.cat([codes >> 4, codes & 15], dim=1).int()]
    return (levels.view(-1, BLOCK) * scales[:, None]).to(dtype)


@unpack.register_fake
def _unpack_fake(packed: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return packed.new_empty(weight_shape(packed), dtype=dtype)
