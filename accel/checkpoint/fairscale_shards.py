"""The shards that AllenNLP and FairScale write: `{"weights", "metadata"}`, with the rank in the file's name alone.

FairScale joins a unit's parameters into one flat tensor, and gives each rank an equal chunk of it, padded at the end.
The metadata lists the parameters' names and shapes in order, so each chunk maps to flat ranges of a few parameters.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from accel.checkpoint.regions import FlatRange, ceil_div, even_share, whole
from accel.checkpoint.shard_files import check_one_save, check_ranks
from accel.checkpoint.tensors import Catalog, StoredPiece, TensorInfo, TensorSource
from accel.checkpoint.torch_file import TorchFile, stored_identity
from accel.common.errors import CheckpointError

_RANK = re.compile(r"(.*(?:_w|rank[-_]?|shard[-_]?))(\d+)(\D*)|(.*?)(\d+)(\D*)")


def is_fairscale_shard(content: Any) -> bool:
    keys = content.keys() if isinstance(content, Mapping) else set()
    return {"weights", "metadata"} <= keys and "param_metadata" in content["metadata"]


def join_fairscale_shards(files: Sequence[TorchFile]) -> TensorSource:
    try:
        return _join(_in_rank_order(files))
    except (KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{files[0].path}: its metadata is not as FairScale writes it ({error!r}).") from None


def _in_rank_order(files: Sequence[TorchFile]) -> list[TorchFile]:
    stems = []
    ranks = []
    for file in files:
        match = _RANK.fullmatch(file.path.name)
        if not match and len(files) > 1:
            raise CheckpointError(f"{file.path}: FairScale's shards don't record their rank, so name it like *_w0.th.")
        before, rank, after = [part for part in match.groups() if part is not None] if match else ("", "0", "")
        stems.append((before, after))
        ranks.append(int(rank))
    check_one_save(files, stems, "another checkpoint, to judge by its name")
    check_one_save(files, [_layout(file) for file in files], "another model or process count")
    check_ranks(files, ranks, max(_least_world_size(files[0]), max(ranks) + 1))
    ordered = [files[ranks.index(rank)] for rank in sorted(ranks)]
    seen: dict[tuple[int, ...], TorchFile] = {}
    for file in ordered:
        if any(file.fingerprint) and (twin := seen.setdefault(file.fingerprint, file)) is not file:
            raise CheckpointError(f"{file.path}: holds the same data as {twin.path}, so one is a copy of the other.")
    return ordered


def _least_world_size(file: TorchFile) -> int:
    """No file says how many there are, but a chunk's size tells the least number that could hold its parameter."""
    least = 1
    for _, key, entry, is_sharded in _parameters(file):
        chunk = file.content["weights"][key].numel()
        if is_sharded and chunk:
            least = max(least, ceil_div(sum(entry["numels"]), chunk))
    return least


def _layout(file: TorchFile) -> list[Any]:
    """What all shards of one checkpoint have in common."""
    weights = file.content["weights"]
    return [
        (key, entry["names"], entry["shapes"], TensorInfo.of(weights[key])) for _, key, entry, _ in _parameters(file)
    ]


def _parameters(file: TorchFile) -> Iterator[tuple[str, str, dict[str, Any], bool]]:
    """For each stored parameter: its unit's prefix, its key, its metadata, and whether it is cut over ranks."""
    for unit in file.content["metadata"]["param_metadata"]:
        for name, entry in unit["params"].items():
            prefix = _prefix(unit)
            if prefix + name not in file.content["weights"]:
                raise CheckpointError(f"{file.path}: lacks '{prefix + name}', which its metadata lists.")
            yield prefix, prefix + name, entry, not unit["no_broadcast_optim_state"]


def _prefix(unit: dict[str, Any]) -> str:
    return unit["fsdp_path"] + "." if unit["fsdp_path"] else ""


def _join(files: list[TorchFile]) -> TensorSource:
    catalog = Catalog()
    pieces: dict[str, list[StoredPiece]] = {}
    first = files[0]
    weights = first.content["weights"]
    owners = {}  # by where a parameter is stored, its name
    stored_keys = set()
    for parts in zip(*map(_parameters, files), strict=True):
        prefix, key, entry, is_sharded = parts[0]
        holders = files if is_sharded else files[:1]
        shares = [even_share(sum(entry["numels"]), rank, len(holders)) for rank in range(len(holders))]
        for file, share, (_, _, its_entry, _) in zip(holders, shares, parts, strict=False):
            if file.content["weights"][key].numel() - its_entry["padding"] != share.numel:
                raise CheckpointError(
                    f"{file.path}: its part of '{key}' is not what rank {files.index(file)} of {len(files)} would "
                    "hold: the file is misnamed, or the last shard is missing."
                )
        offset = 0
        for name, shape in zip(entry["names"], entry["shapes"], strict=True):
            catalog.tensors[prefix + name] = TensorInfo(tuple(shape), weights[key].dtype)
            stored = pieces[prefix + name] = []
            for file, share in zip(holders, shares, strict=True):
                start = max(share.start, offset)
                stop = min(share.stop, offset + math.prod(shape))
                if start < stop:
                    region = FlatRange(start - offset, stop - offset)
                    stored.append(file.piece(region, file.content["weights"][key], start - share.start))
            offset += math.prod(shape)
        stored_keys.add(key)
        owners[stored_identity(weights[key])] = prefix + entry["names"][0]
    for unit in first.content["metadata"]["param_metadata"]:
        for source, alias in unit["shared_param_info"]:
            catalog.ties[_prefix(unit) + alias] = _prefix(unit) + source
    for key, tensor in weights.items():
        if key in stored_keys or not hasattr(tensor, "shape"):
            continue
        if stored_identity(tensor) in owners:  # without flattening, a tie shows only as shared storage
            if not key.rpartition(".")[2].startswith("flat_param"):
                catalog.ties[key] = owners[stored_identity(tensor)]
        else:  # a buffer
            catalog.tensors[key] = TensorInfo.of(tensor)
            pieces[key] = [first.piece(whole(tensor.shape), tensor)]
    return TensorSource(str(first.path.parent), catalog, pieces).check_complete()
