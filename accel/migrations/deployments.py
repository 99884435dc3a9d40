"""Deployments of earlier releases, which cut a captured graph, and recomputed whole chunks."""

from contextlib import suppress
from typing import Any


def migrate_deployment(data: Any) -> Any:
    """Return a stored deployment's JSON in today's format. An unsound one is left for the reader to refuse."""
    with suppress(AttributeError, IndexError, KeyError, TypeError, ValueError):
        if data["format_version"] < 3:
            chunks = [_chunk(chunk, data["recompute"]) for chunk in data["chunks"]]
            chunks[0]["starts_at"] = None
            return {"shard_optimizer": False} | data | {"format_version": 3, "chunks": chunks}
    return data


def _chunk(chunk: dict[str, Any], recompute: bool) -> dict[str, Any]:
    weight, use = chunk["starts_at"]  # the cut lay before that use of a weight, as a tied head is the second
    activations = chunk["activation_bytes"]
    return {
        "deferred_seconds": 0.0,
        "deferred_bytes": 0.0,
        **chunk,
        "starts_at": (chunk["modules"][0] or weight) if use else weight,
        "activation_bytes": 0.0 if recompute else activations,
        "working_bytes": activations if recompute else 0.0,
        "backward_seconds": chunk["backward_seconds"] + chunk["forward_seconds"] * recompute,
    }
