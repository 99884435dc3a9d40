"""Streaming access to safetensors files. The library itself holds a whole file's tensors in memory, or maps them."""

import json
import os
import struct
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from accel.checkpoint.tensors import Catalog, StoredPiece, TensorInfo, TensorSource, whole
from accel.common.devices import HOST
from accel.common.errors import CheckpointError, DamagedCheckpoint

_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}
_LENGTH = struct.Struct("<Q")


def can_hold(dtype: torch.dtype) -> bool:
    return dtype in _CODES


def plan_file(tensors: Mapping[str, TensorInfo], metadata: Mapping[str, str]) -> tuple[bytes, list[str]]:
    """Return a file's header, and the order in which the tensors' data must follow it."""
    order = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)  # keeps every tensor aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    offset = 0
    for name in order:
        info = tensors[name]
        if not can_hold(info.dtype):
            raise CheckpointError(f"'{name}' has type {info.dtype}, which safetensors can't hold.")
        header[name] = {
            "dtype": _CODES[info.dtype],
            "shape": info.shape,
            "data_offsets": [offset, offset + info.nbytes],
        }
        offset += info.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return _LENGTH.pack(len(text)) + text, order


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """Return the tensor's bytes in row-major order; a view if it is contiguous and in CPU memory."""
    flat = tensor.detach().to(HOST).contiguous().view(-1)
    # A tensor of one element counts as contiguous with any stride, but `view` to another type wants a stride of 1.
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy().data


def read_bytes(path: Path, offset: int, size: int) -> torch.Tensor:
    try:
        with open(path, "rb") as file:
            end = os.fstat(file.fileno()).st_size
            # Before any memory is taken, since the numbers may come from a damaged file.
            if offset >= 0 and offset + size <= end:
                # Not by torch: glibc can't reuse a freed aligned block for its own size, so each would leave a hole.
                data = torch.from_numpy(np.empty(size, np.uint8))
                file.seek(offset)
                if file.readinto(data.numpy().data) == size:
                    return data
    except OSError as error:
        raise DamagedCheckpoint(f"{path}: can't be read: {error.strerror}.") from None
    raise DamagedCheckpoint(f"{path}: is truncated: it ends at byte {end:,}.")


def read_elements(path: Path, offset: int, dtype: torch.dtype, start: int, stop: int) -> torch.Tensor:
    """Read elements `start` to `stop` of the array that begins at byte `offset`."""
    return read_bytes(path, offset + start * dtype.itemsize, (stop - start) * dtype.itemsize).view(dtype)


def read_metadata(path: Path) -> dict[str, str]:
    """Return the header's metadata. The library also checks that the header is valid and the file complete."""
    try:
        with safe_open(path, "numpy") as file:
            return file.metadata() or {}
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path}: is truncated, corrupt or not a safetensors file ({error}).") from None


def open_safetensors(path: Path) -> TensorSource:
    read_metadata(path)
    with open(path, "rb") as file:
        (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    catalog = Catalog()
    pieces = {}
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise CheckpointError(f"{path}: '{name}' has type {entry['dtype']}, which is not supported.")
        info = TensorInfo(tuple(entry["shape"]), _DTYPES[entry["dtype"]])
        offset = _LENGTH.size + length + entry["data_offsets"][0]
        fetch = partial(read_elements, path, offset, info.dtype)
        catalog.tensors[name] = info
        pieces[name] = [StoredPiece(whole(info.shape), fetch)]
    return TensorSource(str(path), catalog, pieces)
