"""The shards that AllenNLP and FairScale write: `{"weights", "metadata"}`, with the rank in the file's name alone.

FairScale joins a unit's parameters into one flat tensor, and gives each rank an equal chunk of it, padded at the end.
The metadata lists the parameters' names and shapes in order, so each chunk maps to flat ranges of a few parameters.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from accel.checkpoint.regions import FlatRange, Shape, ceil_div, even_share, whole
from accel.checkpoint.shard_files import check_one_save, check_ranks
from accel.checkpoint.tensors import Catalog, StoredPiece, TensorInfo, TensorSource
from accel.checkpoint.torch_file import TorchFile, stored_identity
from accel.common.errors import CheckpointError

# The rank is the number after `_w`, `rank` or `shard`, or else the last number in the name.
_RANK = re.compile(r"(.*(?:_w|rank[-_]?|shard[-_]?))(\d+)(\D*)|(.*?)(\d+)(\D*)")


def is_fairscale_shard(content: Any) -> bool:
    keys = content.keys() if isinstance(content, Mapping) else set()
    return {"weights", "metadata"} <= keys and "param_metadata" in content["metadata"]


def join_fairscale_shards(files: Sequence[TorchFile]) -> TensorSource:
    try:
        return _join(_in_rank_order(files))
    except (KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{files[0].path}: its metadata is not as FairScale writes it ({error!r}).") from None


@dataclass(frozen=True)
class _Parameter:
    """One of FairScale's own parameters, which is one of the model's or several of them laid end to end."""

    key: str
    """Where the file's `weights` have this rank's chunk of it."""
    names: list[str]
    shapes: list[Shape]
    numel: int
    padding: int
    """At the end of this rank's chunk."""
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
    check_ranks(files, ranks, max(_least_world_size(files[0]), max(ranks) + 1))

    ordered = [files[ranks.index(rank)] for rank in sorted(ranks)]
    seen: dict[tuple[int, ...], TorchFile] = {}
    for file in ordered:
        twin = seen.setdefault(file.fingerprint, file)
        if twin is not file and any(file.fingerprint):
            raise CheckpointError(f"{file.path}: holds the same data as {twin.path}, so one is a copy of the other.")
    return ordered


def _split_name(file: TorchFile, is_alone: bool) -> tuple[tuple[str, str], int]:
    """What stands before and after the rank in the file's name, and the rank."""
    if match := _RANK.fullmatch(file.path.name):
        before, rank, after = [part for part in match.groups() if part is not None]
        return (before, after), int(rank)
    if not is_alone:
        raise CheckpointError(f"{file.path}: FairScale's shards don't record their rank, so name it like *_w0.th.")
    return ("", ""), 0


def _least_world_size(file: TorchFile) -> int:
    """No file says how many there are, but a chunk's size tells the least number that could hold its parameter."""
    least = 1
    for parameter in _parameters(file):
        chunk = file.content["weights"][parameter.key].numel()
        if parameter.is_sharded and chunk:
            least = max(least, ceil_div(parameter.numel, chunk))
    return least


def _layout(file: TorchFile) -> list[Any]:
    """What all shards of one checkpoint have in common."""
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


def _join(files: list[TorchFile]) -> TensorSource:
    first = files[0]
    joined = TensorSource(str(first.path.parent), Catalog(), {})
    for by_rank in zip(*map(_parameters, files), strict=True):
        joined |= _members(files, by_rank)

    for unit in first.content["metadata"]["param_metadata"]:
        for name, alias in unit["shared_param_info"]:
            joined.catalog.ties[_prefix(unit) + alias] = _prefix(unit) + name
    return (joined | _unlisted(first)).check_complete()


def _members(files: list[TorchFile], by_rank: Sequence[_Parameter]) -> TensorSource:
    """The model's parameters that one of FairScale's is made of. `by_rank` is what each file says of it."""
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
    """The entries of `weights` that the metadata does not list: buffers, and other names of parameters."""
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
