"""Describing and verifying a checkpoint."""

from collections.abc import Callable
from typing import Any

from accel.checkpoint.export import Advance
from accel.checkpoint.sources import Saved
from accel.checkpoint.tensors import dtype_name


def summarize(saved: Saved) -> dict[str, Any]:
    catalog = saved.weights.catalog
    summary: dict[str, Any] = {"path": saved.weights.origin, "format": saved.kind}
    if checkpoint := saved.checkpoint:
        trainer = checkpoint.value("trainer", {})
        summary |= {"format_version": checkpoint.manifest.format_version, "world_size": checkpoint.manifest.world_size}
        if trainer:
            with checkpoint.decoding("trainer"):
                summary |= {key: trainer["progress"][key] for key in ("step", "epoch")}
                summary["accelerator"] = trainer["accelerator"]
    moments = saved.optimizer.catalog.tensors.values() if saved.optimizer else []
    return summary | {
        "parameters": sum(info.numel for info in catalog.tensors.values()),
        "weight_bytes": sum(info.nbytes for info in catalog.tensors.values()),
        "optimizer_bytes": sum(info.nbytes for info in moments),
        "tensors": {
            name: {
                "shape": list(info.shape),
                "dtype": dtype_name(info.dtype),
                "pieces": len(saved.weights.pieces[name]),
            }
            for name, info in catalog.tensors.items()
        },
        "ties": catalog.ties,
    }


def verify(saved: Saved, progress: Callable[[int], Advance] = lambda total: lambda size: None) -> None:
    """Read every tensor, which checks whatever checksums its format has."""
    sources = [saved.checkpoint.tensors] if saved.checkpoint else list(filter(None, [saved.weights, saved.optimizer]))
    advance = progress(sum(info.nbytes for source in sources for info in source.catalog.tensors.values()))
    for source in sources:
        for name in source.catalog.tensors:
            for chunk in source.chunks(name):
                advance(chunk.nbytes)
