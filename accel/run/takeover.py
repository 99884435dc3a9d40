"""Starting in a folder that holds a run, so that a start which fails its checks loses nothing.

The last checks need the trainer, and the trainer needs the folder. So what the new start replaces is first put aside:
the whole run under `--force`, and under `--recover` its config and its record. It is deleted once the checks have
passed, and put back if they fail. Each function needs the folder's lock, and may be cut short and called again.
"""

import errno
import logging
import shutil
from contextlib import suppress
from pathlib import Path

from accel.common.errors import AccelError
from accel.common.storage import outputs
from accel.common.storage.files import atomic_file
from accel.training.run_folder import ASIDE_NAME, RunFolder

logger = logging.getLogger(__name__)


def make_way(folder: RunFolder, is_resumed: bool) -> None:
    """Put aside what this start replaces. If an earlier start has left something there, that is what is kept."""
    if not folder.record.exists():
        return
    try:
        if not is_resumed:
            _put_run_aside(folder)
        elif not _aside(folder).record.exists():
            _keep_copies(folder, folder.config, folder.record)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        _delete_aside(folder)  # on a full disk, only deleting the old run makes room for the new one
    if not is_resumed:
        folder.clear()
        folder.warn_of_other_files()


def commit(folder: RunFolder) -> None:
    """Note that the start has passed its checks, and delete what it replaces."""
    _delete_aside(folder)
    if not folder.read_record().is_checked:
        folder.update_record(is_checked=True)


def undo(folder: RunFolder, has_lock: bool) -> None:
    """Undo a start that has not passed its checks, if there is one. Raises nothing that would hide its error."""
    try:
        if has_lock:
            _put_back(folder)
        elif _aside(folder).record.exists():
            with suppress(AccelError), folder.locked(patience=0):  # else the start is another job's
                _put_back(folder)
    except (OSError, AccelError) as error:
        logger.warning("%s: holds the run as it was, which can't be put back: %s", _aside(folder).path, error)


def _put_run_aside(folder: RunFolder) -> None:
    aside = _aside(folder)
    if not (aside.record.exists() and _mark_of_force(folder).exists()):
        _put_back(folder)
        _keep_copies(folder, folder.record)
        _mark_of_force(folder).touch()
    if _has_other_record(folder):
        return
    files = outputs.run_files(folder.path, folder.read_record().model_files)
    # The config goes first, so that half a run is never resumed. Links are the user's.
    for path in sorted(files, key=lambda path: path != folder.config):
        if path.is_file() and not path.is_symlink():
            _move(path, folder.path, aside.path)
    for path in outputs.tracker_folders(folder.path):
        _move(path, folder.path, aside.path)
    for checkpoint in outputs.checkpoint_folders(folder.checkpoints):
        for path in [] if checkpoint.is_symlink() else outputs.checkpoint_files(checkpoint):
            _move(path, folder.checkpoints, _checkpoints_aside(folder))


def _put_back(folder: RunFolder) -> None:
    aside = _aside(folder)
    if not aside.record.exists():
        return
    is_forced = _mark_of_force(folder).exists()
    if is_forced and _has_other_record(folder):
        folder.clear()
    _copy(aside.record, folder.record)
    for path in outputs.files_under(_checkpoints_aside(folder)):
        _move(path, _checkpoints_aside(folder), folder.checkpoints)
    for path in outputs.tracker_folders(aside.path):
        _move(path, aside.path, folder.path)
    for path in sorted(outputs.files_under(aside.path), key=lambda path: path == aside.config):
        if path not in (aside.record, _mark_of_force(folder)):
            _move(path, aside.path, folder.path)
    _delete_aside(folder)
    if is_forced and folder.read_record().is_checked:
        logger.info("%s: the new run did not start, so the old one is still there.", folder.path)


def _delete_aside(folder: RunFolder) -> None:
    _aside(folder).record.unlink(missing_ok=True)  # without it, what is left counts for nothing
    for path in _checkpoints_aside(folder), _aside(folder).path:
        shutil.rmtree(path, ignore_errors=True)


def _aside(folder: RunFolder) -> RunFolder:
    return RunFolder(folder.path / ASIDE_NAME)


def _checkpoints_aside(folder: RunFolder) -> Path:
    """`checkpoints` may be a link to another disk, on which they must stay."""
    return folder.checkpoints / ASIDE_NAME


def _mark_of_force(folder: RunFolder) -> Path:
    return _aside(folder).path / "forced"


def _has_other_record(folder: RunFolder) -> bool:
    """Return whether a new run has begun in the folder, so that no file there is the old one's."""
    return folder.record.read_bytes() != _aside(folder).record.read_bytes()


def _keep_copies(folder: RunFolder, *paths: Path) -> None:
    _delete_aside(folder)
    _aside(folder).path.mkdir()
    for path in paths:
        _copy(path, _aside(folder).path / path.name)


def _copy(source: Path, target: Path) -> None:
    with atomic_file(target) as file:
        file.write(source.read_bytes())
    with suppress(OSError):  # some file systems keep no permissions
        shutil.copystat(source, target)


def _move(path: Path, root: Path, new_root: Path) -> None:
    """Move `path` to the same place under `new_root`, and remove the folders that this leaves empty."""
    relative = path.relative_to(root)
    (new_root / relative).parent.mkdir(parents=True, exist_ok=True)
    shutil.move(path, new_root / relative)
    with suppress(OSError):
        for parent in relative.parents[:-1]:
            (root / parent).rmdir()
