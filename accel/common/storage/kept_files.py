"""A run's own copies of the small files that its tokenizers and models were first loaded from.

A base model may change or disappear, so code that loads such files calls `next_copy` first. While a run's reader or
model is built, that returns the run's copy if there is one, and else a way to register a writer (`promise`), which is
called when the run begins.
"""

import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from accel.common.storage.files import staging_path
from accel.common.storage.outputs import files_under

_FOLDER = "kept"

Writer = Callable[[Path], object]


@dataclass
class KeptFiles:
    run: Path
    has_begun: bool
    """Whether the run has weights of its own, which were made with these files."""
    has_all_weights: bool = False
    """Whether the run's weights are complete without those of the base model."""
    renewed: tuple[str, ...] = ()
    """The kinds of copy that a fork doesn't take from its parent, since its config names something else."""
    _writers: dict[str, Writer] = field(default_factory=dict)

    @contextmanager
    def building(self, section: str) -> Iterator[None]:
        """Serve `next_copy` in the block. Copies are keyed by section and load order, since a base may be renamed."""
        token = _building.set((self, section, Counter()))
        try:
            yield
        finally:
            _building.reset(token)

    def save(self, run: Path) -> None:
        """Write the copies that were promised. If `run` is a fork of the one that served the others, copy those too."""
        if run != self.run and (self.run / _FOLDER).is_dir():
            # The parent may be read-only, which the copies must not be.
            for path in files_under(self.run / _FOLDER):
                copy = run / path.relative_to(self.run)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy)
        for name, write in self._writers.items():
            folder = run / _FOLDER / name
            staged = staging_path(run / name)
            staged.mkdir()
            write(staged)
            shutil.rmtree(folder, ignore_errors=True)
            folder.parent.mkdir(exist_ok=True)
            staged.rename(folder)


@dataclass(frozen=True)
class Copy:
    folder: Path | None = None
    """`None` if there is none yet."""
    promise: Callable[[Writer], None] = lambda write: None


_building: ContextVar[tuple[KeptFiles, str, Counter[str]] | None] = ContextVar("building", default=None)


def next_copy(kind: str) -> Copy:
    if (building := _building.get()) is None:
        return Copy()
    kept, section, counts = building
    counts[kind] += 1
    name = f"{section}-{kind}-{counts[kind]}"
    folder = kept.run / _FOLDER / name
    if kept.has_begun and kind not in kept.renewed and folder.is_dir():
        return Copy(folder)
    return Copy(None, lambda write: kept._writers.update({name: write}))


def run_has_begun() -> bool:
    """Whether the reader or model that is being built belongs to a run that has trained already."""
    building = _building.get()
    return building is not None and building[0].has_begun


def run_has_all_weights() -> bool:
    building = _building.get()
    return building is not None and building[0].has_all_weights
