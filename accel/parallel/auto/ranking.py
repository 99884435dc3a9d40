"""What `auto` has found, as a record that ranks can exchange and a run can keep, and as text."""

import json
from typing import Any

from pydantic import BaseModel, ConfigDict

from accel.costs.layouts import Layout

_MOST_LINES = 8


class Candidate(BaseModel):
    """A backend with all that it leaves open decided, and what is predicted for that."""

    model_config = ConfigDict(frozen=True)

    backend: str
    options: dict[str, Any]
    layout: str
    """In words."""
    batch_size: int | None
    max_tokens: int | None
    microbatches: int
    recompute: bool
    seconds: float
    memory: float
    fits: bool

    @property
    def name(self) -> str:
        return f"'{self.backend}' ({self.layout})"

    @property
    def section(self) -> dict[str, Any]:
        return {"type": self.backend, **self.options}

    def overrides(self) -> dict[str, Any]:
        """The keys that pin it in a config."""
        limits = {"data_loader.batch_size": self.batch_size, "data_loader.max_tokens": self.max_tokens}
        return {
            "distributed.ddp_accelerator": self.section,
            **{key: value for key, value in limits.items() if value},
            "trainer.activation_checkpointing": self.recompute,
        }

    def describe_microbatches(self) -> str:
        limits = [(self.batch_size, "row"), (self.max_tokens, "token")]
        return f"{self.microbatches} x " + ", ".join(_count(limit, unit) for limit, unit in limits if limit)


class Ranking(BaseModel):
    model_config = ConfigDict(frozen=True)

    candidates: list[Candidate]
    """The best of each layout: those that fit by their time, and then the others by their memory."""
    world_size: int
    memory_limit: float | None
    """In bytes; `None` if it is not known."""
    notes: list[str] = []
    """What the predictions rest on, and why any backend is missing."""
    ranks_needed: int | None = None
    """If nothing fits, a number of ranks on which something would."""

    @property
    def fitting(self) -> list[Candidate]:
        return [candidate for candidate in self.candidates if candidate.fits]

    def without(self, refused: Candidate, reason: str, whole_backend: bool) -> "Ranking":
        def stays(candidate: Candidate) -> bool:
            return candidate.backend != refused.backend if whole_backend else candidate != refused

        notes = [*self.notes, f"{refused.name} refused the job: {reason}"]
        return self.model_copy(update={"candidates": list(filter(stays, self.candidates)), "notes": notes})

    def lines(self) -> list[str]:
        """The table, with the choice marked; the notes; and the config that pins the choice."""
        rows = [("", "backend", "layout", "microbatches", "recompute", "step", "memory", "")]
        for candidate in self._shown():
            row = (
                "*" if candidate is self.candidates[0] and candidate.fits else "",
                candidate.backend,
                candidate.layout,
                candidate.describe_microbatches(),
                "yes" if candidate.recompute else "no",
                describe_seconds(candidate.seconds),
                describe_bytes(candidate.memory),
                "" if candidate.fits else "(too much)",
            )
            rows.append(row)

        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        alignments = "<<<<<>><"
        table = [
            "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, alignments, widths, strict=True))
            for row in rows
        ]
        if not self.fitting:
            return [*map(str.rstrip, table), *self.notes]
        pinning = f"To pin this choice: --overrides '{json.dumps(self.candidates[0].overrides())}'"
        return [*map(str.rstrip, table), *self.notes, pinning]

    def explain_failure(self) -> str:
        """Why nothing can be chosen, and the way out."""
        if not self.candidates or self.memory_limit is None:
            return " ".join(["no backend offers a layout for this job.", *self.notes])
        least = self.candidates[0]
        more = "No number of ranks would change that."
        if self.ranks_needed:
            more = f"It would fit on {self.ranks_needed} ranks with that much each."
        return (
            f"no layout fits in {describe_bytes(self.memory_limit)} on each of {_count(self.world_size, 'rank')}: "
            f"the smallest, {least.name}, is predicted to take {describe_bytes(least.memory)}, and a tenth more is "
            f"kept in reserve. {more} Or raise memory_limit_gb, shorten the rows, train less of the model, or leave "
            "batch_size, max_tokens and activation_checkpointing unset."
        )

    def _shown(self) -> list[Candidate]:
        """The first few, and the first of each backend."""
        firsts = {candidate.backend: candidate for candidate in reversed(self.candidates)}
        return [
            candidate
            for place, candidate in enumerate(self.candidates)
            if place < _MOST_LINES - len(firsts) + 1 or firsts[candidate.backend] is candidate
        ]


def describe_layout(layout: Layout) -> str:
    axes = {axis: getattr(layout, axis) for axis in ("replicas", "shards", "stages", "context", "tensor")}
    parts = [" x ".join(f"{length} {axis}" for axis, length in axes.items() if length > 1) or "1 rank"]
    if layout.stages > 1:
        parts.append(layout.timetable.name)
    if layout.shard_optimizer:
        parts.append("sharded optimizer")
    if layout.keeps_gathered:
        parts.append("kept gathered")
    return ", ".join(parts)


def describe_bytes(nbytes: float) -> str:
    if nbytes < 1 << 20:
        return f"{nbytes / 2**10:,.0f} kB"
    return f"{nbytes / 2**30:,.1f} GB" if nbytes >= 10 * 2**30 else f"{nbytes / 2**20:,.{int(nbytes < 10 << 20)}f} MB"


def describe_seconds(seconds: float) -> str:
    return f"{seconds:,.1f} s" if seconds >= 10 else f"{seconds * 1e3:,.{int(seconds < 0.01)}f} ms"


def _count(number: int, unit: str) -> str:
    return f"{number:,} {unit}{'s' * (number != 1)}"
