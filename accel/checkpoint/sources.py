"""Telling what kind of checkpoint some paths are, and opening it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from accel.checkpoint.adapter import Adapter
from accel.checkpoint.base import BasePlace, BaseRecord
from accel.checkpoint.dcp_folder import METADATA_NAME, open_dcp
from accel.checkpoint.fairscale_shards import is_fairscale_shard, join_fairscale_shards
from accel.checkpoint.manifest import MANIFEST_NAME, MODEL, OPTIMIZER
from accel.checkpoint.pretrained_layout import HUGGINGFACE_PREFIX as HUGGINGFACE_PREFIX
from accel.checkpoint.reader import Checkpoint, list_checkpoints
from accel.checkpoint.safetensors_file import open_safetensors, read_metadata
from accel.checkpoint.shard_files import check_one_save, is_shard, join_shards
from accel.checkpoint.tensors import Catalog, TensorSource, plain_names
from accel.checkpoint.torch_file import TorchFile
from accel.checkpoint.weights_metadata import Adaptation
from accel.common.errors import CheckpointError
from accel.common.files import read_json
from accel.common.paths import local_path

HUGGINGFACE_INDEX = "model.safetensors.index.json"
_HUGGINGFACE_TORCH_INDEX = "pytorch_model.bin.index.json"
HUGGINGFACE_FILES = "huggingface"
"""The folder of a run that holds a Hugging Face model's config and tokenizer."""


@dataclass(frozen=True)
class Saved:
    """A checkpoint of any library."""

    kind: str
    weights: TensorSource
    """Of the whole model, with those that are read from its `base`."""
    optimizer: TensorSource | None = None
    """Tensors named `<parameter>/<key>`."""
    checkpoint: Checkpoint | None = None
    """If it is in our own format."""
    extra_state: dict[str, Any] = field(default_factory=dict)
    """The entries of the model's state dict that are not tensors."""
    huggingface_files: Path | None = None
    base: BaseRecord | None = None
    adapter: Adapter | None = None


def open_saved(locations: Sequence[str | os.PathLike[str]], base_place: BasePlace | None = None) -> Saved:
    """Open a run folder (its newest checkpoint), a checkpoint folder, a weights file, or all the shard files.

    If it leaves weights to a base, that is looked for at `base_place`, or else where it was.
    """
    paths = [local_path(location) for location in locations]
    if not paths:
        raise CheckpointError("No checkpoint was given.")
    if len(paths) == 1 and paths[0].is_dir():
        return _open_folder(paths[0], base_place)
    if folder := next((path for path in paths if path.is_dir()), None):
        raise CheckpointError(f"{folder}: is a folder; give one folder, or files only.")
    return _open_files(paths, base_place)


def _open_folder(folder: Path, base_place: BasePlace | None) -> Saved:
    if saved := list_checkpoints(folder / "checkpoints") or list_checkpoints(folder):
        folder = saved[-1]
    if (folder / MANIFEST_NAME).exists() or any(folder.glob("rank-*.safetensors")):
        return _open_checkpoint(folder, base_place)
    if (folder / METADATA_NAME).exists() or any(folder.glob("*.distcp")):
        tensors = open_dcp(folder)
        return Saved("torch.distributed.checkpoint", _plain(tensors.under(MODEL)), tensors.under(OPTIMIZER))
    if (folder / HUGGINGFACE_INDEX).exists():
        return _open_safetensors(_indexed_files(folder / HUGGINGFACE_INDEX), base_place)
    for pattern in ("model_state_e*_w*.th", "best_w*.th", "model.safetensors", "best.safetensors", "best.th"):
        if files_found := sorted(folder.glob(pattern)):
            return _open_files(_newest_save(files_found), base_place)
    if (folder / _HUGGINGFACE_TORCH_INDEX).exists():
        files = [TorchFile(path) for path in _indexed_files(folder / _HUGGINGFACE_TORCH_INDEX)]
        parts = [file.source(_state_dict_in(file)) for file in files]
        return Saved("torch.save", _plain(_joined(str(folder), parts)))
    if (folder / "pytorch_model.bin").exists():
        return _open_files([folder / "pytorch_model.bin"], base_place)
    raise CheckpointError(f"{folder}: holds no checkpoint. Give a run folder, a checkpoint folder, or shard files.")


def _open_checkpoint(folder: Path, base_place: BasePlace | None) -> Saved:
    checkpoint = Checkpoint(folder, base_place=base_place)
    run = folder.resolve().parent.parent
    return Saved(
        "accel",
        checkpoint.weights,
        optimizer=checkpoint.tensors.under(OPTIMIZER),
        checkpoint=checkpoint,
        extra_state=checkpoint.extra_state(),
        huggingface_files=_huggingface_files(run),
        base=checkpoint.base,
        adapter=checkpoint.manifest.adapter,
    )


def indexed_names(index: Path) -> list[str]:
    """The files over which a Hugging Face folder spreads its weights."""
    content = read_json(index)
    weight_map = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) and name for name in weight_map.values()):
        raise CheckpointError(f"{index}: is damaged: its `weight_map` must name a file for each tensor. Copy it again.")
    return sorted(set(weight_map.values())) or [index.name.removesuffix(".index.json")]


def _indexed_files(index: Path) -> list[Path]:
    return [local_path(index.parent / Path(name).name) for name in indexed_names(index)]


def _joined(origin: str, sources: Sequence[TensorSource]) -> TensorSource:
    joined = TensorSource(origin, Catalog(), {})
    for source in sources:
        if doubled := set(source.catalog.names()).intersection(joined.catalog.names()):
            raise CheckpointError(f"{source.origin}: holds '{min(doubled)}', as another of the files does.")
        joined |= source
    return joined


def _newest_save(paths: list[Path]) -> list[Path]:
    """Of AllenNLP's `model_state_e{epoch}_b{batch}_w{rank}.th`, those of the last epoch and batch."""

    def moment(path: Path) -> list[int]:
        return [int(part[1:]) for part in path.stem.split("_")[2:4] if part[1:].isdecimal()]

    newest = max(map(moment, paths))
    return [path for path in paths if moment(path) == newest]


def _open_files(paths: list[Path], base_place: BasePlace | None) -> Saved:
    for index, path in enumerate(paths):
        if any(path.samefile(other) for other in paths[:index]):
            raise CheckpointError(f"{path}: is given twice.")

    # Some files of a folder's format stand for the whole folder.
    folder = paths[0].parent
    if all(path.suffix == ".distcp" or path.name in (METADATA_NAME, MANIFEST_NAME) for path in paths):
        return _open_folder(folder, base_place)
    safetensors_files = list(filter(_is_safetensors, paths))
    if any("accel_checkpoint" in read_metadata(path) for path in safetensors_files):
        if stray := next((path for path in paths if not path.parent.samefile(folder)), None):
            raise CheckpointError(f"{stray}: does not belong with {paths[0]}: it is in another checkpoint's folder.")
        return _open_folder(folder, base_place)

    if safetensors_files:
        return _open_safetensors(paths, base_place)
    return _open_torch_files([TorchFile(path) for path in paths])


def _open_torch_files(files: list[TorchFile]) -> Saved:
    kinds = [(is_shard(file.content), is_fairscale_shard(file.content)) for file in files]
    check_one_save(files, kinds, "another library")
    first = files[0]
    if is_shard(first.content):
        entries = [entry for file in files for entry in file.content.items()]
        extra_state = {name: value for name, value in entries if name.endswith("_extra_state")}
        return Saved("accel shards", join_shards(files), extra_state=extra_state)
    if is_fairscale_shard(first.content):
        return Saved("FairScale shards", _plain(join_fairscale_shards(files)))
    if len(files) > 1:
        raise CheckpointError(f"{first.path}: is not a shard, so it can't be joined with other files.")
    return Saved("torch.save", _plain(first.source(_state_dict_in(first))))


def _open_safetensors(paths: list[Path], base_place: BasePlace | None) -> Saved:
    origin = str(paths[0] if len(paths) == 1 else paths[0].parent)
    joined = _joined(origin, [open_safetensors(path) for path in paths])
    weights = joined.renamed(lambda name: None if name.startswith(OPTIMIZER) else name)

    adaptation = Adaptation.of_file(paths[0])
    base = adaptation.base.moved_to(base_place) if adaptation.base else None
    if base:
        weights |= base.open(origin)
    return Saved(
        "safetensors",
        _plain(weights),
        optimizer=joined.under(OPTIMIZER),
        huggingface_files=_huggingface_files(paths[0].parent),
        base=base,
        adapter=adaptation.adapter,
    )


def _state_dict_in(file: TorchFile) -> Mapping[str, Any]:
    content = file.content
    keys = ("model", "state_dict", "model_state_dict") if isinstance(content, Mapping) else ()
    nested = [content.get(key) for key in keys]
    for state in (*nested, content):
        if isinstance(state, Mapping) and any(isinstance(value, torch.Tensor) for value in state.values()):
            return {name: value for name, value in state.items() if not str(name).startswith(OPTIMIZER)}
    raise CheckpointError(f"{file.path}: holds no state dict.")


def _is_safetensors(path: Path) -> bool:
    with open(path, "rb") as file:  # a download's name in the cache has no suffix
        return path.suffix.lower() == ".safetensors" or file.read(10)[8:] == b'{"'


def _plain(source: TensorSource) -> TensorSource:
    return source.renamed(plain_names(source.catalog.names()).__getitem__)


def _huggingface_files(run: Path) -> Path | None:
    # Other folders have this name too, such as the library's cache.
    return run / HUGGINGFACE_FILES if (run / HUGGINGFACE_FILES / "config.json").is_file() else None
