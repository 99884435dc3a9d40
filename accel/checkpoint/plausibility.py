"""Whether a manifest's numbers and names can be true. Its checksum shows only that it is as someone wrote it.

Each function returns the fault in words, or an empty string.
"""

import math
import re

from accel.checkpoint.manifest import SET_ID_LENGTH, Manifest, PieceEntry, TensorEntry
from accel.checkpoint.regions import fits
from accel.checkpoint.safetensors_file import can_hold
from accel.checkpoint.tensors import TensorInfo, dtype_named
from accel.common.errors import CheckpointError

_MOST_DIMENSIONS = 64
_MOST_ELEMENTS = 1 << 56
_MOST_BLOCK_BYTES = 1 << 28
_LARGEST_ITEM_BYTES = 8


def manifest_fault(manifest: Manifest) -> str:
    if not 0 < manifest.block_bytes <= _MOST_BLOCK_BYTES or manifest.block_bytes % _LARGEST_ITEM_BYTES:
        return f"block_bytes is {manifest.block_bytes}"
    if not manifest.files or manifest.world_size != len(manifest.files):
        return f"world_size is {manifest.world_size}, with {len(manifest.files)} files"
    for name, file in manifest.files.items():
        if not re.fullmatch(r"rank-[0-9]{5,9}\.safetensors", name):
            return f"it names {name!r}, a file that is not one of the checkpoint's"
        if not 0 < file.header_size <= file.size:
            return f"the header of {name} has {file.header_size:,} of its {file.size:,} bytes"

    stored = set(manifest.tensors)
    for set_id, names in (manifest.frozen or {}).items():
        if not re.fullmatch(f"[0-9a-f]{{{SET_ID_LENGTH}}}", set_id):
            return f"it names {set_id!r}, which is not a set of frozen weights"
        if twice := stored.intersection(names):
            return f"it holds {min(twice)!r} twice"
        stored.update(names)
    for alias, name in manifest.ties.items():
        if name not in stored or alias in stored:
            return f"{alias!r} can't be tied to {name!r}"

    room = sum(file.size for file in manifest.files.values())
    for name, tensor in manifest.tensors.items():
        if fault := _tensor_fault(tensor):
            return f"{name!r} {fault}"
        room -= TensorInfo(tensor.shape, dtype_named(tensor.dtype)).nbytes
        if room < 0:
            return f"{name!r} has shape {list(tensor.shape)}, for which the files have no room"
    return ""


def piece_fault(manifest: Manifest, info: TensorInfo, piece: PieceEntry) -> str:
    if piece.file not in manifest.files:
        return f"is in {piece.file!r}, a file that is not one of the checkpoint's"
    if not fits(piece.region, info.shape):
        return f"lies outside the shape {list(info.shape)}"
    file = manifest.files[piece.file]
    size = piece.region.numel * info.dtype.itemsize
    if not file.header_size <= piece.offset <= file.size - size:
        return f"lies outside the data of {piece.file}"
    if len(piece.checksums) != math.ceil(size / manifest.block_bytes):
        return f"has {len(piece.checksums)} checksums for {size:,} bytes"
    return ""


def _tensor_fault(tensor: TensorEntry) -> str:
    if len(tensor.shape) > _MOST_DIMENSIONS:
        return f"has {len(tensor.shape)} dimensions"
    # An empty tensor needs no room, but its other dimensions still have to be numbers that torch can hold.
    if min(tensor.shape, default=0) < 0 or math.prod(filter(None, tensor.shape)) > _MOST_ELEMENTS:
        return f"has shape {list(tensor.shape)}"
    try:
        is_known = can_hold(dtype_named(tensor.dtype)) or 0 in tensor.shape
    except CheckpointError:
        is_known = False
    if not is_known:
        return f"has type {tensor.dtype!r}"
    if tensor.table and tensor.pieces:
        return "has both a list and a table of pieces"
    return ""
