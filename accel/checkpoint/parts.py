"""Each rank's part of a manifest, and joining the parts.

A rank leaves its part as a file in the checkpoint's folder, and only the first rank reads them. A part has three
paragraphs: a line of JSON for each entry of the manifest; a line with the tensor's name for each piece; and the pieces'
rows and descriptions. Most ranks have nearly the same lines, so the first rank parses each distinct line once. It sorts
the rows as one array, and copies the descriptions unparsed.
"""

import itertools
import json
import time
import zlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from accel.checkpoint.manifest import PIECES_NAME, FileEntry, Manifest, PieceEntry, TableEntry, TensorEntry
from accel.checkpoint.piece_table import ROW, describe
from accel.checkpoint.state import CheckpointState
from accel.checkpoint.tensors import dtype_name
from accel.common.files import atomic_file

MOST_LISTED_PIECES = 8
"""A tensor with more pieces gets a table."""


def write_part(
    folder: Path,
    rank: int,
    state: CheckpointState,
    files: dict[str, FileEntry],
    pieces: Sequence[tuple[str, PieceEntry]],
    prefix: str = "",
) -> None:
    rows = np.empty(len(pieces), ROW)
    descriptions = bytearray()
    for index, (name, piece) in enumerate(pieces):
        rows[index], text = describe(piece, state.catalog[name].shape, len(descriptions))
        descriptions += text
    sections: dict[str, dict[str, Any]] = {
        "files": {name: entry.model_dump() for name, entry in files.items()},
        "tensors": {name: [info.shape, dtype_name(info.dtype)] for name, info in state.catalog.tensors.items()},
        "ties": state.catalog.ties,
        "values": state.values,
    }
    entries = [[section, name, item] for section, items in sections.items() for name, item in items.items()]
    names = [state.catalog.ties.get(name, name) for name, _ in pieces]
    paragraphs = [_lines(entries), _lines(names), rows.tobytes() + descriptions]
    _part_path(folder, prefix, rank).write_bytes(b"\n\n".join(paragraphs))


def join_parts(folder: Path, world_size: int, identifier: str, prefix: str = "") -> Manifest:
    """Turn the parts in `folder` into a manifest, and into `pieces.bin` if a tensor needs a table."""
    joined = _Joined()
    for rank in range(world_size):
        path = _part_path(folder, prefix, rank)
        joined.add(path.read_bytes())
        path.unlink()

    sections = joined.sections()
    rows = joined.rows_by_tensor()
    tables: dict[str, TableEntry] = {}
    large = {name: table for name, table in rows.items() if len(table) > MOST_LISTED_PIECES}
    if large:
        with atomic_file(folder / (prefix + PIECES_NAME)) as file:
            file.write(joined.descriptions)
            tables = {name: _write_table(file, table) for name, table in large.items()}

    tensors = {}
    for name, (shape, dtype) in sections["tensors"].items():
        listed = joined.pieces(rows[name]) if name in rows and name not in tables else []
        tensors[name] = TensorEntry(shape=shape, dtype=dtype, pieces=listed, table=tables.get(name))
    return Manifest(
        format_version=2 if tables else 1,  # without tables, every release can read it
        id=identifier,
        created=time.time(),
        world_size=world_size,
        files=sections["files"],
        tensors=tensors,
        ties=sections["ties"],
        values=sections["values"],
    )


class _Joined:
    """The parts so far. Where several have an entry of the same name, the first rank's stands."""

    def __init__(self) -> None:
        self.descriptions = bytearray()
        self._entries: dict[bytes, None] = {}  # a set that keeps its order
        self._numbers: dict[bytes, int] = defaultdict(itertools.count().__next__)  # by a tensor's name, as JSON
        self._rows: list[np.ndarray] = []
        self._owners: list[np.ndarray] = []  # for each row, its tensor's number

    def add(self, part: bytes) -> None:
        entries, names, rest = part.split(b"\n\n", 2)
        self._entries.update(dict.fromkeys(entries.splitlines()))
        owners = np.fromiter(map(self._numbers.__getitem__, names.splitlines()), np.int64)
        rows = np.frombuffer(rest, ROW, len(owners)).copy()
        # A part counts from its own first description, which will come after those of the earlier ranks.
        rows["position"] += len(self.descriptions)
        self.descriptions += rest[rows.nbytes :]
        self._rows.append(rows)
        self._owners.append(owners)

    def sections(self) -> dict[str, dict[str, Any]]:
        sections: dict[str, dict[str, Any]] = defaultdict(dict)
        for section, name, item in map(json.loads, self._entries):
            sections[section].setdefault(name, item)
        return sections

    def rows_by_tensor(self) -> dict[str, np.ndarray]:
        """Each tensor's rows, by their start."""
        rows = np.concatenate(self._rows)  # (pieces,)
        owners = np.concatenate(self._owners)  # (pieces,)
        rows = rows[np.lexsort((rows["start"], owners))]
        ends = np.cumsum(np.bincount(owners, minlength=len(self._numbers)))  # (tensors,)
        names = map(json.loads, self._numbers)
        tables = np.split(rows, ends)[:-1]  # nothing follows the last end
        return dict(zip(names, tables, strict=True))

    def pieces(self, rows: np.ndarray) -> list[PieceEntry]:
        places = rows[["position", "length"]].tolist()
        return [PieceEntry.model_validate_json(self.descriptions[at : at + length]) for at, length in places]


def _write_table(file: BinaryIO, rows: np.ndarray) -> TableEntry:
    data = rows.tobytes()
    entry = TableEntry(position=file.tell(), count=len(rows), checksum=zlib.crc32(data))
    file.write(data)
    return entry


def _lines(items: Sequence[Any]) -> bytes:
    return "\n".join(map(json.dumps, items)).encode()


def _part_path(folder: Path, prefix: str, rank: int) -> Path:
    return folder / f"{prefix}part-{rank:05d}"
