"""What may be deleted or overwritten: only what accel wrote, and never an input. This module alone decides it.

A file that the user names must prove that it is an earlier output of the same kind. Weights and deployments carry a
marker inside. Metrics, predictions and plots have no room for one, so the cache keeps a receipt: an empty file named by
the hash of their content. An exported folder has a manifest of its files' hashes. In a run's folder, which was empty
when the run began, the run's files are known by their names. Whatever fails these tests is the user's: it is left
alone, refused, or kept under another name.
"""

import logging
import os
import re
import shutil
import uuid
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from safetensors import SafetensorError, safe_open

from accel.common.errors import ConfigurationError, some_of
from accel.common.storage.cache import cache_root
from accel.common.storage.files import (
    atomic_file,
    is_staging_name,
    read_json,
    sample_digest,
    staging_path,
    to_json,
    write_json,
    writing_to,
)
from accel.common.storage.paths import local_source

logger = logging.getLogger(__name__)

Location = str | os.PathLike[str]

WEIGHTS_MARK = "accel_export"
"""A key of a safetensors file's metadata, or the name of a record in a `torch.save` archive."""
MANIFEST_NAME = ".accel-export.json"
MANIFEST_VERSION = 1
CARD_NAME = "README.md"
_SIGNED_BYTES = 16 << 20

_RUN_FILE = re.compile(
    r"config\.json|metrics(_epoch_\d+)?\.json|(steps|validations|samples)\.jsonl|best\.safetensors"
    r"|out(_worker\d+)?\.log|profile/rank-\d+\.json|log/(train|validation)/events\.out\.tfevents\.[^/]+"
)
_RUN_SUBFOLDERS = ("profile", "log/train", "log/validation")
_TRACKER_FOLDERS = ("wandb", "mlflow")
_CHECKPOINT_FOLDER = re.compile(r"step-\d+(\.replaced|\.damaged-[0-9a-f]+)?")
_CHECKPOINT_FILE = re.compile(r"(frozen-[0-9a-f]{12}-)?(manifest\.json|pieces\.bin|rank-\d+\.safetensors)")
# For a run record that does not list the model's files: the names that transformers gives them.
_UNLISTED_MODEL_FILE = re.compile(
    r"((generation_|tokenizer_)?config|tokenizer|special_tokens_map|added_tokens|vocab)\.json|(vocab|merges)\.txt"
    r"|chat_template\.jinja|(tokenizer|spiece|spm|sentencepiece(\.bpe)?)\.model|(source|target)\.spm"
)


# Files that the user names.


@dataclass(frozen=True)
class Kind:
    """A kind of output, and how to tell that a file is one."""

    name: str
    is_ours: Callable[[Path], bool]
    receipts: str = ""
    """The cache folder of the content hashes, for a kind that is recognised by them."""


def _has_weights_mark(path: Path) -> bool:
    with suppress(SafetensorError, OSError), safe_open(path, "numpy") as file:
        return WEIGHTS_MARK in (file.metadata() or {})
    with suppress(zipfile.BadZipFile, OSError), zipfile.ZipFile(path) as archive:
        return any(name.endswith(f"/{WEIGHTS_MARK}") for name in archive.namelist())
    return False


def _is_record_with(*keys: str) -> Callable[[Path], bool]:
    return lambda path: {"format_version", *keys} <= _read_object(path).keys()


def _receipt(path: Path, receipts: str) -> Path:
    return cache_root() / receipts / sample_digest(path, _SIGNED_BYTES)


def _known_by_receipt(name: str, receipts: str) -> Kind:
    return Kind(name, lambda path: _receipt(path, receipts).exists(), receipts)


WEIGHTS = Kind("a weights file from `accel consolidate`", _has_weights_mark)
DEPLOYMENT = Kind("a deployment", _is_record_with("parameter_shapes", "chunks"))
BANK_ENTRY = Kind("an entry of the tuning bank", _is_record_with("link"))
METRICS = _known_by_receipt("a file from `accel evaluate`", "receipts")
PREDICTIONS = _known_by_receipt("a file from `accel predict`", "receipts/predictions")
PLOT = _known_by_receipt("a plot from `accel compare`", "receipts/plots")


def claim(path: Location, kind: Kind, inputs: Iterable[Location] = ()) -> Path:
    """Refuse an output that would lose something. Returns where to write, which for a link is its target."""
    path = Path(path)
    with writing_to(path, make_folder=False):
        if path.exists():
            _refuse_inputs(path, [path], inputs)
            if path.is_dir():
                raise ConfigurationError(f"{path}: is a folder, so a file of that name can't be written.")
            if not path.is_file():
                raise ConfigurationError(f"{path}: is a device or a pipe. Name a file.")
            if path.stat().st_size and not kind.is_ours(path):  # an empty one is what `mktemp` makes
                raise ConfigurationError(
                    f"{path}: exists, and is not known to be {kind.name}, so it is left as it is. "
                    "Choose another output, or delete it first."
                )
        return Path(os.path.realpath(path)) if path.is_symlink() else path


def make_way(path: Path, kind: Kind) -> None:
    """Rename a file that is in the way of an output whose name the user can't choose, unless it is an earlier one."""
    if os.path.lexists(path) and not (path.is_file() and kind.is_ours(path)):
        logger.warning("%s is not %s. It is kept as %s.", path, kind.name, set_aside(path).name)


def write_metrics(path: Path, metrics: Mapping[str, Any]) -> None:
    with hashed_output(path, METRICS) as file:
        file.write(to_json(metrics, indent=2).encode() + b"\n")


@contextmanager
def hashed_output(path: Path, kind: Kind) -> Iterator[BinaryIO]:
    """Write to a path that `claim` returned, and record the content's hash so that a later claim knows the file."""
    with writing_to(path), atomic_file(path) as file:
        yield file
    with suppress(OSError):  # without a receipt, the file is only safer
        receipt = _receipt(path, kind.receipts)
        receipt.parent.mkdir(parents=True, exist_ok=True)
        receipt.touch()


def set_aside(path: Path) -> Path:
    """Rename it to something that is never read, pruned or deleted."""
    return path.rename(path.with_name(f"{path.stem}.kept-{uuid.uuid4().hex[:6]}{path.suffix}"))


def input_among(paths: Iterable[Path], inputs: Iterable[Location]) -> Location | None:
    """Return an input that is one of `paths`, by whatever name or link, or is a member of one."""
    sources = {location: local_source(location) for location in inputs}
    existing = {_identity(source): location for location, source in sources.items() if source}
    if not existing:
        return None
    return next((existing[identity] for identity in map(_identity, paths) if identity and identity in existing), None)


def _refuse_inputs(output: Path, paths: Iterable[Path], inputs: Iterable[Location]) -> None:
    if (location := input_among(paths, inputs)) is not None:
        relation = "is" if input_among([output], [location]) else f"holds {location}, which is"
        raise ConfigurationError(f"{output}: {relation} one of the sources, and would be lost. Choose another output.")


def _identity(location: Location) -> tuple[int, int] | None:
    try:
        status = os.stat(location)
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def _read_object(path: Path) -> dict[str, Any]:
    with suppress(ConfigurationError, OSError):
        if isinstance(data := read_json(path), dict):
            return data
    return {}


# Exported folders.


def claim_folder(folder: Path, inputs: Iterable[Location] = ()) -> list[Path]:
    """Refuse a folder that is neither empty nor an earlier export. Returns the files that a new export replaces."""
    with writing_to(folder, make_folder=False):
        if not folder.exists() or not any(folder.iterdir()):
            return []
        manifest = _read_manifest(folder)
        earlier = [path for path in files_under(folder) if _name_in(folder, path) in manifest]
        if has_users_card(folder):
            earlier = [path for path in earlier if path != folder / CARD_NAME]
        _refuse_inputs(folder, [folder, *earlier], inputs)
        if not manifest:
            raise ConfigurationError(
                f"{folder}: is not empty, and is not known to be an earlier export, so it is left as it is. "
                "Choose another folder."
            )
        _refuse_others(folder, [path for path in earlier if _signature(path) not in manifest[_name_in(folder, path)]])
        return earlier


def has_users_card(folder: Path) -> bool:
    """Return whether the user has written or edited an export's README, which is there to be edited."""
    path = folder / CARD_NAME
    if not path.is_file():
        return os.path.lexists(path)
    return _signature(path) not in _read_manifest(folder).get(CARD_NAME, [])


def replace_export(folder: Path, staging: Path) -> None:
    """Move the finished export in `staging` to `folder`, in place of an earlier one and beside the user's files."""
    signatures = {_name_in(staging, path): [_signature(path)] for path in files_under(staging)}
    if not folder.exists():
        _write_manifest(staging, signatures)
        staging.rename(os.path.realpath(folder))
        return
    earlier = claim_folder(folder)
    targets = [folder / name for name in signatures]
    _refuse_others(folder, [path for path in targets if os.path.lexists(path) and path not in earlier])
    subfolders = {folder / parent for name in signatures for parent in Path(name).parents[:-1]}
    _refuse_others(folder, sorted(filter(Path.is_symlink, subfolders)))

    # While files are moved, the manifest lists the old and the new, so an interrupted export can be repeated.
    old = _read_manifest(folder)
    _write_manifest(folder, {name: old.get(name, []) + signatures.get(name, []) for name in old | signatures})
    for name in sorted(signatures, key=lambda name: name.endswith(".index.json")):  # the index names the others
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):
            shutil.copymode(folder / name, staging / name)
        shutil.move(staging / name, folder / name)
    for path in set(earlier) - set(targets):
        path.unlink()
    _write_manifest(folder, signatures)


def _refuse_others(folder: Path, paths: list[Path]) -> None:
    if paths:
        raise ConfigurationError(
            f"{folder}: a new export would replace {some_of(_name_in(folder, path) for path in paths)}, which the "
            "earlier one did not write as it is now. Choose another folder, or move that away first."
        )


def _signature(path: Path) -> str:
    return "" if path.is_symlink() else sample_digest(path, _SIGNED_BYTES)


def _read_manifest(folder: Path) -> dict[str, list[str]]:
    """Return, for each file of the export, the content hashes that it may have."""
    data = _read_object(folder / MANIFEST_NAME)
    files = data.get("files")
    if data.get("format_version") != MANIFEST_VERSION or not isinstance(files, dict):
        return {}
    return {name: signatures for name, signatures in files.items() if isinstance(signatures, list)}


def _write_manifest(folder: Path, signatures: dict[str, list[str]]) -> None:
    write_json(folder / MANIFEST_NAME, {"format_version": MANIFEST_VERSION, "files": signatures})


# A run's folder.


def run_files(folder: Path, listed: Iterable[str] | None) -> list[Path]:
    """List the files that the run wrote, but for its record and checkpoints. `listed` is the record's `model_files`."""
    candidates = [path for name in ("", *_RUN_SUBFOLDERS) for path in _entries(folder / name)]
    named = [path for path in candidates if _RUN_FILE.fullmatch(_name_in(folder, path))]
    return sorted({*named, *model_files(folder, listed)})


def model_files(folder: Path, listed: Iterable[str] | None) -> list[Path]:
    """List the model's files by searching the folder, so that a tampered `listed` reaches nothing outside it."""
    if listed is None:
        return [path for path in _entries(folder / "huggingface") if _UNLISTED_MODEL_FILE.fullmatch(path.name)]
    names = set(listed)
    return [path for path in files_under(folder) if _name_in(folder, path) in names]


def tracker_folders(folder: Path) -> list[Path]:
    """Where the run's experiment trackers keep their files. A link of such a name is the user's."""
    candidates = [folder / name for name in _TRACKER_FOLDERS]
    return [path for path in candidates if path.is_dir() and not path.is_symlink()]


def delete_tracker_folders(folder: Path) -> None:
    """Delete the folders whole, since the trackers choose the names inside. Links are removed, and not followed."""
    for path in tracker_folders(folder):
        shutil.rmtree(path)


def checkpoint_folders(parent: Path) -> list[Path]:
    """List the checkpoints in a run's `checkpoints` folder, damaged ones too."""
    return [path for path in _entries(parent) if _CHECKPOINT_FOLDER.fullmatch(path.name) and checkpoint_files(path)]


def checkpoint_files(folder: Path) -> list[Path]:
    """A checkpoint's own files, the manifest first."""
    own = [path for path in _entries(folder) if _CHECKPOINT_FILE.fullmatch(path.name)]
    return sorted(own, key=lambda path: path.name != "manifest.json")


def delete(paths: Iterable[Path], within: Path) -> None:
    """Delete files that this module has listed, and the folders below `within` that this leaves empty."""
    for path in paths:
        if path.is_symlink() or not path.is_file():  # it has one of our names, but we write neither links nor these
            set_aside(path)
            continue
        path.unlink()
        with suppress(OSError):
            for parent in path.relative_to(within).parents[:-1]:
                (within / parent).rmdir()


def delete_checkpoint(folder: Path) -> None:
    """Delete a checkpoint's own files, leaving any that the user added. A link is set aside, and its target kept."""
    own = checkpoint_files(folder)
    if folder.is_symlink():
        set_aside(folder)
    elif len(own) == len(_entries(folder)) and not any(path.is_symlink() for path in own):
        # Renamed first, so that a folder under a checkpoint's name is always whole.
        shutil.rmtree(folder.rename(staging_path(folder)))
    else:
        delete(own, within=folder)


def delete_leftovers(parent: Path) -> None:
    """Delete what a writer that was killed had staged in `parent`."""
    for path in _entries(parent):
        if is_staging_name(path.name) and not path.is_symlink():
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


def files_under(folder: Path) -> list[Path]:
    """List the files at any depth. A link to a folder is not followed."""
    return sorted(Path(parent, name) for parent, _, names in os.walk(folder) for name in names)


def _entries(folder: Path) -> list[Path]:
    return sorted(folder.iterdir()) if folder.is_dir() else []


def _name_in(folder: Path, path: Path) -> str:
    return path.relative_to(folder).as_posix()
