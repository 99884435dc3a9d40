"""Joining the ranks' pieces into whole tensors, on every rank."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from accel.checkpoint.regions import FlatRange, Region
from accel.checkpoint.state import CheckpointState, StateReader
from accel.checkpoint.tensors import Catalog, Piece, TensorInfo, TensorSource, dtype_name, dtype_named
from accel.common import devices
from accel.common.ranks import Ranks


def gather_state(state: CheckpointState) -> StateReader:
    """Collective. All ranks' contributions, as whole tensors in the main memory of each."""
    described = {name: [info.shape, dtype_name(info.dtype)] for name, info in state.catalog.tensors.items()}
    catalog = Catalog()
    values: dict[str, Any] = {}
    for tensors, ties, their_values in Ranks().gather([described, state.catalog.ties, state.values]):
        for name, (shape, dtype) in tensors.items():
            catalog.tensors[name] = TensorInfo(tuple(shape), dtype_named(dtype))
        catalog.ties.update(ties)
        values = their_values | values

    gathered = {name: tensor.to(devices.HOST) for name, tensor in gather_tensors(catalog.tensors, state.pieces)}
    source = TensorSource.of_state_dict(gathered, "the gathered state")
    return StateReader(TensorSource(source.origin, catalog, source.pieces), values)


def gather_tensors(wanted: Mapping[str, TensorInfo], pieces: Iterable[Piece]) -> Iterator[tuple[str, torch.Tensor]]:
    """Collective, a tensor at a time. Over all ranks, the pieces must hold each element once."""
    is_alone = Ranks().size == 1
    device = devices.HOST if is_alone else devices.collective_device()
    pieces_of = defaultdict[str, list[Piece]](list)
    for piece in pieces:
        pieces_of[piece.name].append(piece)

    for name, info in wanted.items():
        tensor = torch.zeros(info.shape, dtype=info.dtype, device=device)
        for piece in pieces_of[name]:
            target = select(tensor, piece.region)
            target.copy_(piece.tensor.reshape(target.shape))
        if info.numel and not is_alone:  # each byte is zero on all ranks but one, so the sum is exact for any type
            dist.all_reduce(tensor.view(-1).view(torch.uint8))
        yield name, tensor


def select(tensor: torch.Tensor, region: Region) -> torch.Tensor:
    """A view of that region of a whole, contiguous tensor."""
    if isinstance(region, FlatRange):
        return tensor.view(-1)[region.start : region.stop]
    slices = [slice(offset, offset + size) for offset, size in zip(region.offsets, region.sizes, strict=True)]
    return tensor[tuple(slices)]
