"""Files in `torch.save`'s format, read without running pickled code and without holding them in memory."""

import io
import zipfile
import zlib
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import IO, Any

import torch

from accel.checkpoint.safetensors_file import read_elements
from accel.checkpoint.tensors import Catalog, Region, StoredPiece, TensorSource, whole
from accel.common.devices import HOST, META
from accel.common.errors import CheckpointError


class TorchFile:
    """`content` is what was saved, with its tensors left on disk; `piece` and `read` reach their data."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_file():
            raise CheckpointError(f"{path}: is missing.")
        self.fingerprint: tuple[int, ...] = ()
        """The checksums of the tensors' data, where the file records them."""
        if zipfile.is_zipfile(path):
            self.fingerprint = _verify_archive(path, str(path))
            self.content = _load(path, str(path), META)
        else:  # the format before torch 1.6, or no checkpoint at all
            self.content = _load(path, str(path), HOST)

    def piece(self, region: Region, tensor: torch.Tensor, start: int = 0) -> StoredPiece:
        """Return a lazy piece for `region`, whose data is a flattened tensor of `content` from `start` on."""
        if tensor.is_meta and tensor.is_contiguous():
            offset = _offset(tensor) + start * tensor.dtype.itemsize
            return StoredPiece(region, partial(read_elements, self.path, offset, tensor.dtype))
        return StoredPiece(region, lambda first, last: self.read(tensor).reshape(-1)[start + first : start + last])

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_meta:
            return tensor
        # Read from its first element to its last, whatever lies between them.
        span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
        data = read_elements(self.path, _offset(tensor), tensor.dtype, 0, span if tensor.numel() else 0)
        return data.as_strided(tensor.shape, tensor.stride())

    def source(self, state: Mapping[str, Any]) -> TensorSource:
        """Wrap a state dict within `content` as a `TensorSource`."""
        catalog = Catalog.of(state, stored_identity)
        pieces = {name: [self.piece(whole(info.shape), state[name])] for name, info in catalog.tensors.items()}
        return TensorSource(str(self.path), catalog, pieces)


def stored_identity(tensor: torch.Tensor) -> object:
    """Return a key that is equal for tensors of one file that were views of the same elements when saved."""
    if not tensor.numel():
        return id(tensor)
    place = _offset(tensor) if tensor.is_meta else tensor.data_ptr()
    return place, tensor.shape, tensor.stride()


def load_bytes(data: bytes, origin: str) -> Any:
    """Load the output of `torch.save` that was embedded in a larger file."""
    _verify_archive(io.BytesIO(data), origin)
    return _load(io.BytesIO(data), origin, HOST)


def _offset(tensor: torch.Tensor) -> int:
    """Return the file offset of the tensor's data in bytes. torch notes it on storages loaded without data."""
    storage: Any = tensor.untyped_storage()
    return int(storage._checkpoint_offset + tensor.storage_offset() * tensor.dtype.itemsize)


def _verify_archive(file: Path | IO[bytes], origin: str) -> tuple[int, ...]:
    """Check the zip archive's own checksums, which `torch.load` does not."""
    try:
        with zipfile.ZipFile(file) as archive:
            checksums = tuple(entry.CRC for entry in archive.infolist() if "/data/" in entry.filename)
            if any(checksums) and (damaged := archive.testzip()):  # torch can be told to write none
                raise CheckpointError(f"{origin}: is corrupt: the checksum of its record '{damaged}' does not match.")
    except (zipfile.BadZipFile, zlib.error, OSError, ValueError, NotImplementedError, EOFError, RuntimeError) as error:
        raise CheckpointError(f"{origin}: is truncated or corrupt ({error}).") from None
    return checksums


def _load(file: Path | IO[bytes], origin: str, device: torch.device) -> Any:
    try:
        return torch.load(file, map_location=device, weights_only=True)
    except Exception as error:  # a damaged pickle can raise anything
        if "zipfile format" in str(error):
            raise CheckpointError(
                f"{origin}: is truncated, or in the format before torch 1.6, which this torch doesn't read safely."
            ) from None
        if "GLOBAL" in str(error):
            name = str(error).partition("GLOBAL ")[2].split()[0]
            raise CheckpointError(
                f"{origin}: holds a pickled {name}; only tensors and plain values are read."
            ) from None
        raise CheckpointError(f"{origin}: is truncated, corrupt, or not a file that torch.save wrote.") from None
