"""Describing and verifying a checkpoint."""

from collections.abc import Callable
from typing import Any

from accel.checkpoint.base import BaseRecord
from accel.checkpoint.export import Advance
from accel.checkpoint.manifest import MODEL
from accel.checkpoint.reader import Checkpoint
from accel.checkpoint.sources import Saved
from accel.checkpoint.tensors import dtype_name


def summarize(saved: Saved) -> dict[str, Any]:
    """Of the whole model, with what is left to a base. The base itself is not looked for."""
    catalog = saved.weights.catalog
    summary: dict[str, Any] = {"path": saved.weights.origin, "format": saved.kind}
    if saved.checkpoint:
        summary |= _of_checkpoint(saved.checkpoint)

    summary["parameters"] = sum(info.numel for info in catalog.tensors.values())
    summary["weight_bytes"] = catalog.nbytes
    summary["optimizer_bytes"] = saved.optimizer.catalog.nbytes if saved.optimizer else 0
    frozen = _frozen_names(saved.checkpoint) if saved.checkpoint else set()
    if frozen:
        summary["frozen_bytes"] = sum(catalog[name].nbytes for name in frozen)
    if saved.adapter:
        summary["adapter_bytes"] = saved.adapter.for_peft(saved.weights).catalog.nbytes
    if saved.base:
        summary["base"] = _of_base(saved.base)

    tensors: dict[str, dict[str, Any]] = {}
    for name, info in catalog.tensors.items():
        pieces = len(saved.weights.pieces[name])
        tensors[name] = {"shape": list(info.shape), "dtype": dtype_name(info.dtype), "pieces": pieces}
        if name in frozen:
            tensors[name]["frozen"] = True
        if saved.base and name in saved.base.tensors:
            tensors[name]["in_base"] = True
    return summary | {"tensors": tensors, "ties": catalog.ties}


def verify(saved: Saved, progress: Callable[[int], Advance] = lambda total: lambda size: None) -> None:
    """Read every tensor, those in a base too, which checks whatever checksums its format has."""
    if saved.checkpoint:
        sources = [saved.checkpoint.tensors]
    else:
        sources = [source for source in (saved.weights, saved.optimizer) if source]
    advance = progress(sum(source.catalog.nbytes for source in sources))
    for source in sources:
        for name in source.catalog.tensors:
            for chunk in source.chunks(name):
                advance(chunk.nbytes)


def _of_checkpoint(checkpoint: Checkpoint) -> dict[str, Any]:
    manifest = checkpoint.manifest
    summary: dict[str, Any] = {"format_version": manifest.format_version, "world_size": manifest.world_size}
    if trainer := checkpoint.value("trainer", {}):
        with checkpoint.decoding("trainer"):
            summary["step"] = trainer["progress"]["step"]
            summary["epoch"] = trainer["progress"]["epoch"]
            summary["accelerator"] = trainer["accelerator"]
    return summary


def _frozen_names(checkpoint: Checkpoint) -> set[str]:
    sets = checkpoint.manifest.frozen or {}
    return {name.removeprefix(MODEL) for names in sets.values() for name in names if name.startswith(MODEL)}


def _of_base(base: BaseRecord) -> dict[str, Any]:
    return {
        "name": base.name,
        "revision": base.revision,
        "files": base.files,
        "tensors": len(base.tensors),
        "bytes": base.catalog().nbytes,
    }
