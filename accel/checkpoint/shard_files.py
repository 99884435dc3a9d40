"""Formats with a file for each rank: accel's saved shards, FairScale's, and `torch.distributed.checkpoint`."""

import pickle
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel

from accel.checkpoint.manifest import MODEL, OPTIMIZER
from accel.checkpoint.safetensors_file import read_bytes
from accel.checkpoint.tensors import (
    Box,
    Catalog,
    FlatRange,
    Piece,
    Region,
    Shape,
    StoredPiece,
    TensorInfo,
    TensorSource,
    dtype_name,
    dtype_named,
    even_share,
    whole,
)
from accel.checkpoint.torch_file import TorchFile, load_bytes, stored_identity
from accel.common.arithmetic import ceil_div
from accel.common.errors import CheckpointError, some_of
from accel.common.storage.files import parse_record

SHARD_KEY = "_accel_shard"
FORMAT_VERSION = 1
_MAX_RANKS = 1 << 20
"""A cap for error checks, since a damaged file may claim any world size."""

# The rank is the number after `_w`, `rank` or `shard`, or else the last number in the name.
_RANK = re.compile(r"(.*(?:_w|rank[-_]?|shard[-_]?))(\d+)(\D*)|(.*?)(\d+)(\D*)")


# accel's shards, as returned by a sharded model's `state_dict()`.


class ShardInfo(BaseModel, frozen=True):
    """Stored under `SHARD_KEY`, beside the rank's part of each tensor, which is under the tensor's own name."""

    format_version: int = FORMAT_VERSION
    rank: int
    world_size: int
    save_id: str
    """The same for the shards of one model at one moment."""
    tensors: dict[str, tuple[tuple[int, ...], str]]
    ties: dict[str, str]
    regions: dict[str, Region]
    owned: list[str]
    """The tensors for which this rank's copy is the one that counts."""

    @staticmethod
    def within(state: Mapping[str, Any], origin: str) -> "ShardInfo":
        return parse_record(ShardInfo, state[SHARD_KEY], Path(origin), "shard", FORMAT_VERSION)

    @property
    def catalog(self) -> Catalog:
        tensors = {name: TensorInfo(shape, dtype_named(dtype)) for name, (shape, dtype) in self.tensors.items()}
        return Catalog(tensors, self.ties)


def pack_shard(
    catalog: Catalog, pieces: Sequence[Piece], owned: list[str], rank: int, world_size: int, save_id: str
) -> dict[str, Any]:
    info = ShardInfo(
        rank=rank,
        world_size=world_size,
        save_id=save_id,
        tensors={name: (tensor.shape, dtype_name(tensor.dtype)) for name, tensor in catalog.tensors.items()},
        ties=catalog.ties,
        regions={piece.name: piece.region for piece in pieces},
        owned=owned,
    )
    state: dict[str, Any] = {piece.name: piece.tensor for piece in pieces}
    state |= {alias: state[name] for alias, name in catalog.ties.items() if name in state}
    return state | {SHARD_KEY: info.model_dump(mode="json")}


def is_shard(content: Any) -> bool:
    return isinstance(content, Mapping) and SHARD_KEY in content


def join_shards(files: Sequence[TorchFile]) -> TensorSource:
    infos = [ShardInfo.within(file.content, str(file.path)) for file in files]
    check_one_save(files, [(info.save_id, info.world_size) for info in infos], "another run or another step")
    check_ranks(files, [info.rank for info in infos], infos[0].world_size)
    pieces: dict[str, list[StoredPiece]] = {}
    for file, info in zip(files, infos, strict=True):
        for name in info.owned:
            if name not in file.content or file.content[name].numel() != info.regions[name].numel:
                raise CheckpointError(f"{file.path}: lacks its part of '{name}'.")
            pieces.setdefault(name, []).append(file.piece(info.regions[name], file.content[name]))
    return TensorSource(str(files[0].path.parent), infos[0].catalog, pieces).check_complete()


def check_one_save(files: Sequence[TorchFile], marks: Sequence[Any], elsewhere: str) -> None:
    """Raise for a file whose entry in `marks` differs from the majority's. `elsewhere` ends the message."""
    if marks.count(marks[0]) == len(marks):  # spares the usual case a comparison of every pair
        return
    usual = max(marks, key=marks.count)
    for file, mark in zip(files, marks, strict=True):
        if mark != usual:
            other = files[marks.index(usual)].path
            raise CheckpointError(f"{file.path}: does not belong with {other}: it is from {elsewhere}.")


def check_ranks(files: Sequence[TorchFile], ranks: Sequence[int], world_size: int) -> None:
    seen: dict[int, Path] = {}
    for file, rank in zip(files, ranks, strict=True):
        if rank in seen:
            raise CheckpointError(f"{file.path}: rank {rank}'s shard is given twice; the other is {seen[rank]}.")
        seen[rank] = file.path
    if missing := [rank for rank in range(min(world_size, _MAX_RANKS)) if rank not in seen]:
        raise CheckpointError(
            f"{files[0].path.parent}: the shard of rank {some_of(missing)} is missing: "
            f"{len(files)} of {world_size} files were given."
        )


# The shards that AllenNLP and FairScale write: `{"weights", "metadata"}`, with the rank in the file's name alone.
#
# FairScale joins a unit's parameters into one flat tensor, and gives each rank an equal chunk of it, padded at the end.
# The metadata lists the parameters' names and shapes in order, so each chunk maps to flat ranges of a few parameters.


def is_fairscale_shard(content: Any) -> bool:
    keys = content.keys() if isinstance(content, Mapping) else set()
    return {"weights", "metadata"} <= keys and "param_metadata" in content["metadata"]


def join_fairscale_shards(files: Sequence[TorchFile]) -> TensorSource:
    try:
        return _join_fairscale(_in_rank_order(files))
    except (KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{files[0].path}: its metadata is not as FairScale writes it ({error!r}).") from None


@dataclass(frozen=True)
class _Parameter:
    """A FairScale parameter: one of the model's parameters, or several flattened and concatenated."""

    key: str
    """The key of this rank's chunk in the file's `weights`."""
    names: list[str]
    shapes: list[Shape]
    numel: int
    padding: int
    """The number of padding elements at the end of this rank's chunk."""
    is_sharded: bool


def _in_rank_order(files: Sequence[TorchFile]) -> list[TorchFile]:
    stems = []
    ranks = []
    for file in files:
        stem, rank = _split_name(file, is_alone=len(files) == 1)
        stems.append(stem)
        ranks.append(rank)
    check_one_save(files, stems, "another checkpoint, to judge by its name")
    check_one_save(files, [_layout(file) for file in files], "another model or process count")
    check_ranks(files, ranks, max(_min_world_size(files[0]), max(ranks) + 1))

    ordered = [files[ranks.index(rank)] for rank in sorted(ranks)]
    seen: dict[tuple[int, ...], TorchFile] = {}
    for file in ordered:
        original = seen.setdefault(file.fingerprint, file)
        if original is not file and any(file.fingerprint):
            raise CheckpointError(
                f"{file.path}: holds the same data as {original.path}, so one is a copy of the other."
            )
    return ordered


def _split_name(file: TorchFile, is_alone: bool) -> tuple[tuple[str, str], int]:
    """Return the parts of the file name before and after the rank, and the rank."""
    if match := _RANK.fullmatch(file.path.name):
        before, rank, after = [part for part in match.groups() if part is not None]
        return (before, after), int(rank)
    if not is_alone:
        raise CheckpointError(f"{file.path}: FairScale's shards don't record their rank, so name it like *_w0.th.")
    return ("", ""), 0


def _min_world_size(file: TorchFile) -> int:
    """Infer a lower bound on the world size from the chunk sizes, since no file records it."""
    least = 1
    for parameter in _parameters(file):
        chunk = file.content["weights"][parameter.key].numel()
        if parameter.is_sharded and chunk:
            least = max(least, ceil_div(parameter.numel, chunk))
    return least


def _layout(file: TorchFile) -> list[Any]:
    """Return the metadata that all shards of one checkpoint have in common."""
    weights = file.content["weights"]
    return [
        (parameter.key, parameter.names, parameter.shapes, TensorInfo.of(weights[parameter.key]))
        for parameter in _parameters(file)
    ]


def _parameters(file: TorchFile) -> Iterator[_Parameter]:
    for unit in file.content["metadata"]["param_metadata"]:
        prefix = _prefix(unit)
        for key, entry in unit["params"].items():
            if prefix + key not in file.content["weights"]:
                raise CheckpointError(f"{file.path}: lacks '{prefix + key}', which its metadata lists.")
            yield _Parameter(
                key=prefix + key,
                names=[prefix + name for name in entry["names"]],
                shapes=[tuple(shape) for shape in entry["shapes"]],
                numel=sum(entry["numels"]),
                padding=entry["padding"],
                is_sharded=not unit["no_broadcast_optim_state"],
            )


def _prefix(unit: dict[str, Any]) -> str:
    return unit["fsdp_path"] + "." if unit["fsdp_path"] else ""


def _join_fairscale(files: list[TorchFile]) -> TensorSource:
    first = files[0]
    joined = TensorSource(str(first.path.parent))
    for by_rank in zip(*map(_parameters, files), strict=True):
        joined |= _members(files, by_rank)

    for unit in first.content["metadata"]["param_metadata"]:
        for name, alias in unit["shared_param_info"]:
            joined.catalog.ties[_prefix(unit) + alias] = _prefix(unit) + name
    return (joined | _unlisted(first)).check_complete()


def _members(files: list[TorchFile], by_rank: Sequence[_Parameter]) -> TensorSource:
    """Split a FairScale parameter into the model's parameters. `by_rank` has each file's metadata for it."""
    parameter = by_rank[0]
    holders = files if parameter.is_sharded else files[:1]
    chunks = [file.content["weights"][parameter.key] for file in holders]
    shares = [even_share(parameter.numel, rank, len(holders)) for rank in range(len(holders))]
    for rank, file in enumerate(holders):
        if chunks[rank].numel() - by_rank[rank].padding != shares[rank].numel:
            raise CheckpointError(
                f"{file.path}: its part of '{parameter.key}' is not what rank {rank} of {len(files)} would "
                "hold: the file is misnamed, or the last shard is missing."
            )

    catalog = Catalog()
    pieces: dict[str, list[StoredPiece]] = {}
    offset = 0  # of the member, in the flat parameter
    for name, shape in zip(parameter.names, parameter.shapes, strict=True):
        info = TensorInfo(shape, chunks[0].dtype)
        catalog.tensors[name] = info
        pieces[name] = []
        for file, chunk, share in zip(holders, chunks, shares, strict=True):
            start = max(share.start, offset)
            stop = min(share.stop, offset + info.numel)
            if start < stop:
                region = FlatRange(start - offset, stop - offset)
                pieces[name].append(file.piece(region, chunk, start - share.start))
        offset += info.numel
    return TensorSource(str(files[0].path), catalog, pieces)


def _unlisted(file: TorchFile) -> TensorSource:
    """Collect the entries of `weights` that the metadata does not list: buffers, and aliases of parameters."""
    weights = file.content["weights"]
    parameters = list(_parameters(file))
    listed = {parameter.key for parameter in parameters}
    # Without flattening, a tie shows only as shared storage.
    owners = {stored_identity(weights[parameter.key]): parameter.names[0] for parameter in parameters}

    catalog = Catalog()
    pieces = {}
    for key, tensor in weights.items():
        if key in listed or not hasattr(tensor, "shape"):
            continue
        owner = owners.get(stored_identity(tensor))
        if owner is None:
            catalog.tensors[key] = TensorInfo.of(tensor)
            pieces[key] = [file.piece(whole(tensor.shape), tensor)]
        elif not key.rpartition(".")[2].startswith("flat_param"):
            catalog.ties[key] = owner
    return TensorSource(str(file.path), catalog, pieces)


# Folders that `torch.distributed.checkpoint` (DCP) wrote: a pickled index, and files of `torch.save` archives.


DCP_METADATA = ".metadata"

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
    """A data-only replacement for any of the pickled classes."""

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
    """Open the folder's tensors, named as in our own checkpoints: under `model/` and `optimizer/`."""
    try:
        with open(folder / DCP_METADATA, "rb") as file:
            return _dcp_source(folder, _MetadataUnpickler(file).load())
    except CheckpointError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise CheckpointError(f"{folder / DCP_METADATA}: is corrupt or refused: {error}.") from None


def _check_dcp_files(folder: Path, metadata: Any) -> None:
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


def _dcp_source(folder: Path, metadata: Any) -> TensorSource:
    _check_dcp_files(folder, metadata)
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
    names = _dcp_names({key: tuple(map(str, nesting.get(key, [key]))) for key in entries})
    catalog = Catalog()
    pieces = {}
    for key, name in names.items():
        catalog.tensors[name] = TensorInfo(tuple(entries[key].size), entries[key].properties.dtype)
        chunks = [Box(tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in entries[key].chunks]
        pieces[name] = [StoredPiece(box, partial(fetch, key, box)) for box in chunks if box.numel]
    return TensorSource(str(folder), catalog, pieces).check_complete()


def _dcp_names(paths: dict[str, tuple[str, ...]]) -> dict[str, str]:
    """Map each key to a model or optimizer name, by its path in a nest like `{"model": ..., "optimizer": ...}`."""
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
