"""Putting the features of all microbatches, on all ranks, together in the step's order.

The ranks first tell each other, on the host, which rows they have and in which shapes. Each then writes its own rows
into zeros of the whole step's shape, and the bytes are summed over the ranks. That is one exchange for features of any
type and for any division of the rows, and the host never waits for the device.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from accel.checkpoint.tensors import dtype_name
from accel.common.errors import ConfigurationError, some_of
from accel.common.ranks import Ranks
from accel.data.collation import padding_for
from accel.data.order import ExampleKey
from accel.parallel.groups import Group
from accel.training.whole_step.outputs import Features, count_rows


@dataclass(frozen=True)
class Part:
    """The features of one microbatch, without gradients."""

    features: Features
    keys: tuple[ExampleKey, ...]
    """Empty in a step that was made by hand, whose rows then go by rank and microbatch."""


@dataclass(frozen=True)
class Gathered:
    features: Features
    keys: tuple[ExampleKey, ...]
    places: list[torch.Tensor]
    """For each of this rank's parts, where its rows stand in the step."""
    ranks_with_rows: int
    is_first_with_rows: bool


def gather_features(parts: Sequence[Part], like: Features, peers: Group | None, device: torch.device) -> Gathered:
    """Collective over `peers`, which have different rows. `like` has the names and types, even without parts."""
    own: dict[str, Any] = {
        "forms": [_form_of(features) for features in (like, *(part.features for part in parts))],
        "keys": [list(part.keys or [None] * count_rows(part.features)) for part in parts],
    }
    everyone = peers.ranks.gather(own) if peers else [own]
    rank = peers.ranks.rank if peers else 0
    _check_forms([form for other in everyone for form in other["forms"]])

    rows_by_rank = [list(itertools.chain.from_iterable(other["keys"])) for other in everyone]
    keys, place_of_row = _ordered(list(itertools.chain.from_iterable(rows_by_rank)))
    first_own = sum(map(len, rows_by_rank[:rank]))
    own_places = place_of_row[first_own : first_own + len(rows_by_rank[rank])].to(device, non_blocking=True)
    places = list(own_places.split([len(part_keys) for part_keys in own["keys"]])) if parts else []

    whole: Features = {}
    forms_of_parts = [form for other in everyone for form in other["forms"][1:]]
    for name, feature in like.items():
        widest = [max(sizes) for sizes in zip(*(form[name]["shape"] for form in forms_of_parts), strict=True)]
        whole[name] = torch.zeros(len(place_of_row), *widest, dtype=feature.dtype, device=device)
        for part, part_places in zip(parts, places, strict=True):
            whole[name].index_copy_(0, part_places, _padded(name, part.features[name].to(device), widest))
    if peers:
        _sum_bytes([whole[name] for name in sorted(whole)], peers)

    with_rows = [number for number, rows in enumerate(rows_by_rank) if rows]
    return Gathered(whole, keys, places, len(with_rows), is_first_with_rows=rank == with_rows[0])


def corner(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """A view of the part of a padded tensor that has this shape."""
    return tensor[tuple(map(slice, shape))]


def _form_of(features: Features) -> dict[str, Any]:
    return {name: {"type": dtype_name(value.dtype), "shape": list(value.shape[1:])} for name, value in features.items()}


def _check_forms(forms: list[dict[str, Any]]) -> None:
    """All ranks see the same forms, and so refuse together."""
    first = forms[0]
    for form in forms:
        if form.keys() != first.keys():
            raise ConfigurationError(
                f"model: forward gave the features {some_of(first)} for one microbatch, and {some_of(form)} for "
                "another. Return the same ones for every batch."
            )
        for name in first:
            kinds = [f"{other[name]['type']} with {1 + len(other[name]['shape'])} axes" for other in (first, form)]
            if kinds[0] != kinds[1]:
                raise ConfigurationError(
                    f"model: the feature '{name}' is {kinds[0]} in one microbatch, and {kinds[1]} in another. "
                    "Only the lengths of its axes may differ; a `squeeze()` drops the axis of a single row."
                )


def _ordered(keys: list[Any]) -> tuple[tuple[ExampleKey, ...], torch.Tensor]:
    """The keys in the step's order, and for each of the given ones its place in that order."""
    if None in keys:
        return (), torch.arange(len(keys))
    order = sorted(range(len(keys)), key=keys.__getitem__)
    return tuple(ExampleKey(*keys[row]) for row in order), torch.tensor(order).argsort()


def _padded(name: str, feature: torch.Tensor, widest: list[int]) -> torch.Tensor:
    """As a batch's field of that name would be."""
    if list(feature.shape[1:]) == widest:
        return feature
    padded = feature.new_full([len(feature), *widest], padding_for(name, feature.dtype))
    corner(padded, feature.shape).copy_(feature)
    return padded


def _sum_bytes(tensors: list[torch.Tensor], peers: Group) -> None:
    """In place. Each byte is zero on all ranks but one, so its sum is that rank's."""
    as_bytes = [tensor.view(-1).view(torch.uint8) for tensor in tensors if tensor.numel()]
    if not as_bytes:
        return
    joined = torch.cat(as_bytes)
    dist.all_reduce(joined, group=peers.device)
    for own, summed in zip(as_bytes, joined.split(list(map(len, as_bytes))), strict=True):
        own.copy_(summed)


def find_peers(data_parallel_rank: int) -> Group | None:
    """Collective. One rank for each share of a step's rows, this one among them; `None` if it has them all."""
    sharing: dict[int, list[int]] = {}
    for rank, number in enumerate(Ranks().gather(data_parallel_rank)):
        sharing.setdefault(number, []).append(rank)
    return Group.among([sorted(ranks) for ranks in zip(*sharing.values(), strict=True)])
