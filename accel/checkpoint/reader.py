"""Reading a checkpoint: its own tensors, the frozen ones that it shares with others, and those of its base."""

import re
from pathlib import Path

from accel.checkpoint.base import BasePlace
from accel.checkpoint.manifest import MODEL
from accel.checkpoint.state import StateReader
from accel.checkpoint.tensor_files import TensorFiles
from accel.checkpoint.tensors import Catalog, TensorSource
from accel.common import outputs


def checkpoint_name(step: int) -> str:
    return f"step-{step:08d}"


def list_checkpoints(parent: Path) -> list[Path]:
    """The checkpoints in a run's `checkpoints` folder, oldest first."""
    found = [path for path in outputs.checkpoint_folders(parent) if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))


class Checkpoint(StateReader):
    """An open checkpoint folder. Opening finds a file that is missing, truncated or another checkpoint's.

    Ranks that all open it can share the checking: each gives its `rank` and the `world_size`. A base is looked for
    when one of its tensors is first read: at `base_place`, or else where it was when the checkpoint was written.
    """

    def __init__(self, folder: Path, rank: int = 0, world_size: int = 1, base_place: BasePlace | None = None) -> None:
        own = TensorFiles(folder)
        own.check(rank, world_size)
        self.folder = folder
        self.manifest = own.manifest
        self.base = self.manifest.base.moved_to(base_place) if self.manifest.base else None

        tensors = own.tensors
        for set_id, names in (self.manifest.frozen or {}).items():
            frozen = TensorFiles.of_frozen_set(folder, set_id, names)
            frozen.check(rank, world_size)
            tensors |= frozen.tensors.only(set(names))
        tensors = TensorSource(str(folder), Catalog(tensors.catalog.tensors, dict(self.manifest.ties)), tensors.pieces)
        if self.base:
            tensors |= self.base.open(str(folder)).renamed(lambda name: MODEL + name)
        super().__init__(tensors, self.manifest.values)
