"""Folders that `torch.distributed.checkpoint` wrote."""

import pickle
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch

from accel.checkpoint.manifest import MODEL, OPTIMIZER
from accel.checkpoint.regions import Box
from accel.checkpoint.safetensors_file import read_bytes
from accel.checkpoint.tensors import Catalog, StoredPiece, TensorInfo, TensorSource
from accel.checkpoint.torch_file import load_bytes
from accel.common.errors import CheckpointError

METADATA_NAME = ".metadata"

_RECORDS = {
    "Metadata",
    "TensorStorageMetadata",
    "BytesStorageMetadata",
    "ChunkStorageMetadata",
    "TensorProperties",
    "MetadataIndex",
    "StorageMeta",
    "_StorageInfo",
    "_MEM_FORMAT_ENCODING",
}
_MODEL_KEYS = ("model", "model_state", "model_state_dict", "state_dict", "module")
_IGNORED = {
    ("torch.serialization", "_get_layout"),
    ("pathlib", "PosixPath"),
    ("pathlib._local", "PosixPath"),
    ("builtins", "getattr"),  # early releases of Python 3.11 pickle an enum's member as a call of it
}


class _Record:
    """Stands for any of the pickled classes, and holds only data."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update(state)
        else:  # TensorProperties pickles itself as a tuple
            self.dtype = state[0]


class _MetadataUnpickler(pickle.Unpickler):
    """Runs none of the code that the file names."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype)):
            return vars(torch)[name]
        is_record = module.startswith("torch.distributed.checkpoint.") and name in _RECORDS
        if is_record or (module, name) in _IGNORED:
            return _Record
        raise pickle.UnpicklingError(f"it names {module}.{name}, which no checkpoint needs")


def open_dcp(folder: Path) -> TensorSource:
    """The tensors, named as in our own checkpoints: under `model/` and `optimizer/`."""
    try:
        with open(folder / METADATA_NAME, "rb") as file:
            return _describe(folder, _MetadataUnpickler(file).load())
    except CheckpointError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise CheckpointError(f"{folder / METADATA_NAME}: is corrupt or refused: {error}.") from None


def _check_files(folder: Path, metadata: Any) -> None:
    """The format has no checksums of whole files, so only a file's size can show that it is the wrong one."""
    sizes: dict[Path, int] = {}  # of each file: where its last chunk ends
    for place in metadata.storage_data.values():
        path = folder / Path(place.relative_path).name
        sizes[path] = max(sizes.get(path, 0), place.offset + place.length)
        if getattr(place, "transform_descriptors", None):
            raise CheckpointError(f"{path}: is compressed or encrypted by an extension, which is not supported.")
    for path, size in sorted(sizes.items()):
        if not path.is_file():
            raise CheckpointError(f"{path}: is missing.")
        if (actual := path.stat().st_size) != size:
            cause = "is truncated, or another" if actual < size else "is another"
            raise CheckpointError(f"{path}: {cause} rank's or checkpoint's: it has {actual:,} bytes, not {size:,}.")


def _describe(folder: Path, metadata: Any) -> TensorSource:
    _check_files(folder, metadata)
    places = {}  # by a tensor's key and a chunk's offsets
    for index, place in metadata.storage_data.items():
        offsets = tuple(getattr(index, "offset", None) or ())
        places[index.fqn, offsets] = place

    @lru_cache(maxsize=1)  # a chunk is read in several parts, one after another
    def load(key: str, box: Box) -> torch.Tensor:
        place = places[key, box.offsets]
        path = folder / Path(place.relative_path).name
        data = read_bytes(path, place.offset, place.length)
        chunk = load_bytes(data.numpy().tobytes(), str(path))
        if not isinstance(chunk, torch.Tensor) or chunk.shape != box.sizes:
            raise CheckpointError(
                f"{path}: is another rank's or checkpoint's: its part of '{key}' has the wrong shape."
            )
        return chunk.reshape(-1)

    def fetch(key: str, box: Box, start: int, stop: int) -> torch.Tensor:
        return load(key, box)[start:stop]

    entries = {key: entry for key, entry in metadata.state_dict_metadata.items() if hasattr(entry, "chunks")}
    nesting = metadata.planner_data or {}
    names = _names({key: tuple(map(str, nesting.get(key, [key]))) for key in entries})
    catalog = Catalog()
    pieces = {}
    for key, name in names.items():
        catalog.tensors[name] = TensorInfo(tuple(entries[key].size), entries[key].properties.dtype)
        chunks = [Box(tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in entries[key].chunks]
        pieces[name] = [StoredPiece(box, partial(fetch, key, box)) for box in chunks if box.numel]
    return TensorSource(str(folder), catalog, pieces).check_complete()


def _names(paths: dict[str, tuple[str, ...]]) -> dict[str, str]:
    """Sort the keys by where they were in the saved nest of dicts, such as `{"model": ..., "optimizer": ...}`."""
    weights = {}
    moments = {}
    others = {}  # these are the weights, if a bare state dict was saved
    for key, path in paths.items():
        if any(part.startswith("optim") for part in path[:-1]):
            # A parameter's state is at `state`, its name, and a key.
            own_path = path[-2:] if "state" in path[:-2] else path[-1:]
            moments[key] = OPTIMIZER + "/".join(own_path)
        elif len(path) > 1 and path[-2] in _MODEL_KEYS:
            weights[key] = MODEL + path[-1]
        else:
            others[key] = MODEL + key
    return (weights or others) | moments
