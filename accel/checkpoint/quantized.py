"""Quantized weights in files. accel's own NF4 is packed and unpacked as it is read; other libraries' are refused."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import torch

from accel.checkpoint.tensors import Catalog, Fetch, FlatRange, TensorInfo, TensorSource, cut_range
from accel.common import nf4
from accel.common.arithmetic import ceil_div
from accel.common.errors import ConfigurationError, DamagedCheckpoint
from accel.common.storage.files import read_json

# accel's own.


_BLOCKS_AT_A_TIME = 1 << 12


def packing(weights: Fetch) -> Fetch:
    """Return a reader of the packed bytes of these weights."""
    if isinstance(weights, Unpacking):  # packing them again would give the same bytes
        return weights.packed

    def fetch(start: int, stop: int) -> torch.Tensor:
        first = start // nf4.BLOCK_BYTES
        runs = cut_range(first, ceil_div(stop, nf4.BLOCK_BYTES), _BLOCKS_AT_A_TIME)
        packed = torch.cat([nf4.pack(weights(run.start * nf4.BLOCK, run.stop * nf4.BLOCK)) for run in runs])
        return packed[start - first * nf4.BLOCK_BYTES :][: stop - start]

    return fetch


@dataclass(frozen=True)
class Unpacking:
    """A reader of the float32 weights that these bytes stand for."""

    packed: Fetch

    def __call__(self, start: int, stop: int) -> torch.Tensor:
        first = start // nf4.BLOCK
        blocks = self.packed(first * nf4.BLOCK_BYTES, ceil_div(stop, nf4.BLOCK) * nf4.BLOCK_BYTES)
        weights: torch.Tensor = nf4.unpack(blocks.view(-1, nf4.BLOCK_BYTES), torch.float32)
        return weights.view(-1)[start - first * nf4.BLOCK :][: stop - start]


def is_packed_form(packed: TensorInfo, weight: TensorInfo) -> bool:
    return nf4.is_packed(packed) and weight.dtype.is_floating_point and nf4.weight_shape(packed) == weight.shape


def as_held(source: TensorSource, model: Catalog) -> TensorSource:
    """Pack the tensors that the model holds in NF4, and unpack those that it holds as floats."""
    pairs = {name: (info, model[name]) for name, info in source.catalog.tensors.items() if name in model}
    to_pack = {name: held for name, (info, held) in pairs.items() if is_packed_form(held, info)}
    to_unpack = [name for name, (info, held) in pairs.items() if is_packed_form(info, held)]
    packed = TensorSource.computed(source.origin, to_pack, lambda name: packing(_fetch_of(source, name)))
    return unpacked(source, to_unpack) | packed


def unpacked(source: TensorSource, names: Collection[str] | None = None) -> TensorSource:
    """Return the source with these tensors in float32; by default, all that are marked as NF4."""
    names = nf4_names(source.catalog) if names is None else names
    tensors = {name: TensorInfo(tuple(nf4.weight_shape(source.catalog[name])), torch.float32) for name in names}
    return source | TensorSource.computed(source.origin, tensors, lambda name: Unpacking(_fetch_of(source, name)))


def nf4_names(catalog: Catalog) -> list[str]:
    return [name for name, info in catalog.tensors.items() if info.is_nf4]


def marked_as_nf4(catalog: Catalog, names: Iterable[str], origin: str) -> Catalog:
    tensors = dict(catalog.tensors)
    for name in names:
        if name not in tensors or not nf4.is_packed(tensors[name]):
            raise DamagedCheckpoint(f"{origin}: is corrupt: it has no weight '{name}' in NF4.")
        tensors[name] = replace(tensors[name], is_nf4=True)
    return Catalog(tensors, catalog.ties)


def _fetch_of(source: TensorSource, name: str) -> Fetch:
    pieces = source.pieces_of(name)
    if len(pieces) == 1 and isinstance(pieces[0].fetch, Unpacking):
        return pieces[0].fetch
    return lambda start, stop: source.read(name, FlatRange(start, stop))


# Other libraries', which mean nothing without their scales.


# How FP8, MXFP4, bitsandbytes, GPTQ and AWQ name the scales beside a weight.
_SCALES = re.compile(r"(weight_scale|weight_scale_inv|_proj_scales|\.absmax|\.SCB|\.qzeros)$")


def refuse_quantized(place: str, evidence: Mapping[str, Any] | str) -> NoReturn:
    """`evidence` is a `quantization_config`, or a clause."""
    if not isinstance(evidence, str):
        evidence = f"its quantization_config says '{evidence.get('quant_method', 'bitsandbytes')}'"
    raise ConfigurationError(
        f"{place} is quantized ({evidence}), and only unquantized weights can be read. Name the model that it came "
        "from, or a copy that transformers has dequantized and saved. For QLoRA, add `frozen_dtype: 'nf4'`."
    )


def check_no_scales(names: Iterable[str], place: str) -> None:
    if scales := next(filter(_SCALES.search, names), None):
        refuse_quantized(place, f"it has '{scales}'")


def check_unquantized(weights: TensorSource, model: Catalog, place: str) -> None:
    """Refuse weights that come with scales for which the model has no place, or with a config that tells of some."""
    check_no_scales((name for name in weights.catalog.names() if name not in model), place)
    origin = Path(weights.origin)
    path = (origin if origin.is_dir() else origin.parent) / "config.json"
    config = read_json(path) if path.is_file() and (origin.is_dir() or "model" in origin.name) else None
    if isinstance(config, dict) and isinstance(settings := config.get("quantization_config"), dict):
        refuse_quantized(place, settings)
