"""Telling what kind of checkpoint some paths are, and opening it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from accel.checkpoint.dcp_folder import METADATA_NAME, open_dcp
from accel.checkpoint.fairscale_shards import is_fairscale_shard, join_fairscale_shards
from accel.checkpoint.manifest import MANIFEST_NAME, MODEL, OPTIMIZER
from accel.checkpoint.pretrained_layout import HUGGINGFACE_PREFIX as HUGGINGFACE_PREFIX
from accel.checkpoint.reader import Checkpoint, list_checkpoints
from accel.checkpoint.safetensors_file import open_safetensors, read_metadata
from accel.checkpoint.shard_files import check_one_save, is_shard, join_shards
from accel.checkpoint.tensors import Catalog, TensorSource, plain_names
from accel.checkpoint.torch_file import TorchFile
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
    optimizer: TensorSource | None = None
    """Tensors named `<parameter>/<key>`."""
    checkpoint: Checkpoint | None = None
    """If it is in our own format."""
    extra_state: dict[str, Any] = field(default_factory=dict)
    """The entries of the model's state dict that are not tensors."""
    huggingface_files: Path | None = None


def open_saved(locations: Sequence[str | os.PathLike[str]]) -> Saved:
    """Open a run folder (its newest checkpoint), a checkpoint folder, a weights file, or all the shard files."""
    paths = [local_path(location) for location in locations]
    if not paths:
        raise CheckpointError("No checkpoint was given.")
    if len(paths) == 1 and paths[0].is_dir():
        return _open_folder(paths[0])
    if folder := next((path for path in paths if path.is_dir()), None):
        raise CheckpointError(f"{folder}: is a folder; give one folder, or files only.")
    return _open_files(paths)


def _open_folder(folder: Path) -> Saved:
    if saved := list_checkpoints(folder / "checkpoints") or list_checkpoints(folder):
        folder = saved[-1]
    if (folder / MANIFEST_NAME).exists() or any(folder.glob("rank-*.safetensors")):
        checkpoint = Checkpoint(folder)
        extra_state = checkpoint.extra_state()
        files = _huggingface_files(folder.resolve().parent.parent)
        return Saved("accel", checkpoint.weights, checkpoint.tensors.under(OPTIMIZER), checkpoint, extra_state, files)
    if (folder / METADATA_NAME).exists() or any(folder.glob("*.distcp")):
        tensors = open_dcp(folder)
        return Saved("torch.distributed.checkpoint", _plain(tensors.under(MODEL)), tensors.under(OPTIMIZER))
    if (folder / HUGGINGFACE_INDEX).exists():
        return _open_safetensors(_indexed_files(folder / HUGGINGFACE_INDEX))
    for pattern in ("model_state_e*_w*.th", "best_w*.th", "model.safetensors", "best.safetensors", "best.th"):
        if files_found := sorted(folder.glob(pattern)):
            return _open_files(_newest_save(files_found))
    if (folder / _HUGGINGFACE_TORCH_INDEX).exists():
        parts = [TorchFile(path) for path in _indexed_files(folder / _HUGGINGFACE_TORCH_INDEX)]
        return Saved("torch.save", _plain(_joined(str(folder), [part.source(_state_dict_in(part)) for part in parts])))
    if (folder / "pytorch_model.bin").exists():
        return _open_files([folder / "pytorch_model.bin"])
    raise CheckpointError(f"{folder}: holds no checkpoint. Give a run folder, a checkpoint folder, or shard files.")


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

    return [path for path in paths if moment(path) == max(map(moment, paths))]


def _open_files(paths: list[Path]) -> Saved:
    for index, path in enumerate(paths):
        if any(path.samefile(other) for other in paths[:index]):
            raise CheckpointError(f"{path}: is given twice.")
    if all(path.suffix == ".distcp" or path.name in (METADATA_NAME, MANIFEST_NAME) for path in paths):
        return _open_folder(paths[0].parent)
    if any(map(_is_safetensors, paths)):
        if any("accel_checkpoint" in read_metadata(path) for path in paths if _is_safetensors(path)):
            if stray := next((path for path in paths if not path.parent.samefile(paths[0].parent)), None):
                raise CheckpointError(
                    f"{stray}: does not belong with {paths[0]}: it is in another checkpoint's folder."
                )
            return _open_folder(paths[0].parent)
        return _open_safetensors(paths)
    files = [TorchFile(path) for path in paths]
    check_one_save(files, [(is_shard(f.content), is_fairscale_shard(f.content)) for f in files], "another library")
    if is_shard(files[0].content):
        extra_state = {k: v for file in files for k, v in file.content.items() if k.endswith("_extra_state")}
        return Saved("accel shards", join_shards(files), extra_state=extra_state)
    if is_fairscale_shard(files[0].content):
        return Saved("FairScale shards", _plain(join_fairscale_shards(files)))
    if len(files) > 1:
        raise CheckpointError(f"{paths[0]}: is not a shard, so it can't be joined with other files.")
    return Saved("torch.save", _plain(files[0].source(_state_dict_in(files[0]))))


def _open_safetensors(paths: list[Path]) -> Saved:
    origin = paths[0] if len(paths) == 1 else paths[0].parent
    joined = _joined(str(origin), [open_safetensors(path) for path in paths])
    weights = joined.renamed(lambda name: None if name.startswith(OPTIMIZER) else name)
    files = _huggingface_files(paths[0].parent)
    return Saved("safetensors", _plain(weights), joined.under(OPTIMIZER), huggingface_files=files)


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
