"""Opening a checkpoint of any format as a `Saved`, and describing it for `accel inspect`."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from torch.utils._pytree import tree_map_only

from accel.checkpoint.adapter import Adapter
from accel.checkpoint.base import BasePlace, BaseRecord
from accel.checkpoint.manifest import EXTRA_STATE, MANIFEST_NAME, MODEL, OPTIMIZER
from accel.checkpoint.pretrained_layout import HUGGINGFACE_PREFIX as HUGGINGFACE_PREFIX
from accel.checkpoint.quantized import marked_as_nf4, nf4_names, unpacked
from accel.checkpoint.reader import Checkpoint, list_checkpoints
from accel.checkpoint.safetensors_file import open_safetensors, read_metadata
from accel.checkpoint.shard_files import (
    DCP_METADATA,
    check_one_save,
    is_fairscale_shard,
    is_shard,
    join_fairscale_shards,
    join_shards,
    open_dcp,
)
from accel.checkpoint.state import decode, encode
from accel.checkpoint.tensors import Catalog, TensorSource, dtype_name, is_extra_state, plain_name, plain_names
from accel.checkpoint.torch_file import TorchFile
from accel.common.errors import CheckpointError
from accel.common.logs import Advance
from accel.common.storage.files import parse_record, read_json
from accel.common.storage.paths import local_path

# The metadata of a safetensors file that accel wrote: its base, its adapter, ties, and a model's extra state.


FORMAT_VERSION = 2
EXTRA_STATE_FILE = "extra_state.safetensors"
"""A separate file in an exported folder, since transformers would take its tensors for weights."""
_KEY = "accel_adaptation"
_EXTRA_STATE_KEY = "accel_extra_state"
_TIES_KEY = "accel_ties"
_NF4_KEY = "accel_nf4"


class Adaptation(BaseModel):
    """The base model that a weights file relies on, and the adapter that it holds."""

    format_version: int = FORMAT_VERSION
    base: BaseRecord | None = None
    adapter: Adapter | None = None

    def to_metadata(self) -> dict[str, str]:
        return {_KEY: self.model_dump_json()} if self.base or self.adapter else {}

    @staticmethod
    def of_file(path: Path) -> "Adaptation":
        text = read_metadata(path).get(_KEY)
        if text is None:
            return Adaptation()
        try:
            data = json.loads(text)
        except (ValueError, RecursionError):
            raise CheckpointError(f"{path}: is corrupt: the description of its adapter is not JSON.") from None
        return parse_record(Adaptation, data, path, "description of an adapter", FORMAT_VERSION)


def encode_extra_state(state: Mapping[str, Any]) -> tuple[TensorSource, dict[str, str]]:
    """Return the tensors and the header entries that store what modules' `get_extra_state` gave."""
    tensors: dict[str, torch.Tensor] = {}
    tree = encode(dict(state), EXTRA_STATE.rstrip("/"), tensors)
    return TensorSource.of_state_dict(tensors, "extra state"), {_EXTRA_STATE_KEY: json.dumps(tree)} if state else {}


def read_extra_state(path: Path, tensors: TensorSource) -> dict[str, Any]:
    """Decode the extra state of a file. `tensors` are all of the file's tensors."""
    try:
        return dict(decode(json.loads(read_metadata(path).get(_EXTRA_STATE_KEY, "{}")), tensors.read))
    except (LookupError, TypeError, ValueError, RecursionError):
        raise CheckpointError(f"{path}: is corrupt: the model's extra state is malformed.") from None


def encode_ties(catalog: Catalog) -> dict[str, str]:
    return {_TIES_KEY: json.dumps(catalog.ties)} if catalog.ties else {}


def with_ties(path: Path, tensors: TensorSource) -> TensorSource:
    """Tie again the tensors that the file holds once under each name."""
    stored = tensors.catalog.tensors
    try:
        listed = json.loads(read_metadata(path).get(_TIES_KEY, "{}"))
        ties = {alias: name for alias, name in listed.items() if alias in stored and name in stored}
    except (AttributeError, TypeError, ValueError, RecursionError):
        raise CheckpointError(f"{path}: is corrupt: its list of tied tensors is malformed.") from None
    untied = tensors.only(stored.keys() - ties.keys())
    return TensorSource(tensors.origin, Catalog(untied.catalog.tensors, ties), untied.pieces)


def encode_nf4(catalog: Catalog) -> dict[str, str]:
    return {_NF4_KEY: json.dumps(names)} if (names := nf4_names(catalog)) else {}


def _with_nf4(path: Path, tensors: TensorSource) -> TensorSource:
    """Mark the tensors that the file lists as packed in NF4."""
    try:
        catalog = marked_as_nf4(tensors.catalog, json.loads(read_metadata(path).get(_NF4_KEY, "[]")), str(path))
    except (TypeError, ValueError, RecursionError):
        raise CheckpointError(f"{path}: is corrupt: its list of weights in NF4 is malformed.") from None
    return TensorSource(tensors.origin, catalog, tensors.pieces)


# Detecting the format of a checkpoint, and opening it.


HUGGINGFACE_INDEX = "model.safetensors.index.json"
_HUGGINGFACE_TORCH_INDEX = "pytorch_model.bin.index.json"
PEFT_CONFIG = "adapter_config.json"
_PEFT_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
HUGGINGFACE_FILES = "huggingface"
"""The folder of a run that holds a Hugging Face model's config and tokenizer."""


@dataclass(frozen=True)
class Saved:
    """A checkpoint of any library."""

    kind: str
    weights: TensorSource
    """The whole model's weights, including those that are read from its `base`. Those in NF4 are unpacked."""
    optimizer: TensorSource = field(default_factory=lambda: TensorSource(""))
    """Tensors named `<parameter>/<key>`; none if the format has no optimizer state."""
    checkpoint: Checkpoint | None = None
    """Set if it is in accel's own format."""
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
    if (folder / DCP_METADATA).exists() or any(folder.glob("*.distcp")):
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
    for name in ("pytorch_model.bin", *_PEFT_WEIGHTS):
        if (folder / name).exists():
            return _open_files([folder / name], base_place)
    raise CheckpointError(f"{folder}: holds no checkpoint. Give a run folder, a checkpoint folder, or shard files.")


def _open_checkpoint(folder: Path, base_place: BasePlace | None) -> Saved:
    checkpoint = Checkpoint(folder, base_place=base_place)
    # The run's `checkpoints` may be a link to another disk, and `folder` itself a link into a run.
    runs = (Path(os.path.abspath(folder)).parent.parent, folder.resolve().parent.parent)
    return Saved(
        "accel",
        unpacked(checkpoint.weights),
        optimizer=checkpoint.tensors.under(OPTIMIZER),
        checkpoint=checkpoint,
        extra_state=checkpoint.extra_state(),
        huggingface_files=next(filter(None, map(_huggingface_files, runs)), None),
        base=checkpoint.base,
        adapter=checkpoint.manifest.adapter,
    )


def indexed_names(index: Path) -> list[str]:
    """Return the names of the weights files that a Hugging Face index lists."""
    content = read_json(index)
    weight_map = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) and name for name in weight_map.values()):
        raise CheckpointError(f"{index}: is damaged: its `weight_map` must name a file for each tensor. Copy it again.")
    return sorted(set(weight_map.values())) or [index.name.removesuffix(".index.json")]


def _indexed_files(index: Path) -> list[Path]:
    return [local_path(index.parent / Path(name).name) for name in indexed_names(index)]


def _joined(origin: str, sources: Sequence[TensorSource]) -> TensorSource:
    joined = TensorSource(origin)
    for source in sources:
        if doubled := set(source.catalog.names()).intersection(joined.catalog.names()):
            raise CheckpointError(f"{source.origin}: holds '{min(doubled)}', as another of the files does.")
        joined |= source
    return joined


def _newest_save(paths: list[Path]) -> list[Path]:
    """Keep the files of the last epoch and batch, among AllenNLP's `model_state_e{epoch}_b{batch}_w{rank}.th`."""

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
    if all(path.suffix == ".distcp" or path.name in (DCP_METADATA, MANIFEST_NAME) for path in paths):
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
        extra_state = {name: value for file in files for name, value in _extra_state(file, file.content).items()}
        return Saved("accel shards", join_shards(files), extra_state=extra_state)
    if is_fairscale_shard(first.content):
        return Saved("FairScale shards", _plain(join_fairscale_shards(files)))
    if len(files) > 1:
        raise CheckpointError(f"{first.path}: is not a shard, so it can't be joined with other files.")
    state = _state_dict_in(first)
    extra_state = {plain_name(name): value for name, value in _extra_state(first, state).items()}
    return Saved("torch.save", _plain(first.source(state)), extra_state=extra_state)


def _extra_state(file: TorchFile, state: Mapping[str, Any]) -> dict[str, Any]:
    """Return the extra-state entries of a state dict in the file, with their tensors loaded."""
    entries = {name: value for name, value in state.items() if is_extra_state(str(name))}
    return dict(tree_map_only(torch.Tensor, file.read, entries))


def _open_safetensors(paths: list[Path], base_place: BasePlace | None) -> Saved:
    origin = str(paths[0] if len(paths) == 1 else paths[0].parent)
    joined = _joined(origin, [open_safetensors(path) for path in paths])
    weights = with_ties(paths[0], _with_nf4(paths[0], joined)).renamed(
        lambda name: None if name.startswith((OPTIMIZER, EXTRA_STATE)) else name
    )
    extra_state = read_extra_state(paths[0], joined)
    if paths[0].name.startswith("model") and (beside := paths[0].with_name(EXTRA_STATE_FILE)).is_file():
        extra_state |= read_extra_state(beside, open_safetensors(beside))

    adaptation = Adaptation.of_file(paths[0])
    base = adaptation.base.moved_to(base_place) if adaptation.base else None
    if base:
        weights |= base.open(origin)
    return Saved(
        "safetensors",
        _plain(unpacked(weights)),
        optimizer=joined.under(OPTIMIZER),
        extra_state=extra_state,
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


# Describing and verifying what was opened.


def summarize(saved: Saved) -> dict[str, Any]:
    """Summarize the whole model, including the tensors in its base. The base's files are not opened."""
    catalog = saved.weights.catalog
    summary: dict[str, Any] = {"path": saved.weights.origin, "format": saved.kind}
    if saved.checkpoint:
        summary |= _of_checkpoint(saved.checkpoint)

    summary["parameters"] = sum(info.numel for info in catalog.tensors.values())
    summary["weight_bytes"] = catalog.nbytes
    summary["optimizer_bytes"] = saved.optimizer.catalog.nbytes
    frozen = _frozen_names(saved.checkpoint) if saved.checkpoint else set()
    if frozen:
        summary["frozen_bytes"] = sum(catalog[name].nbytes for name in frozen)
    if saved.adapter:
        summary["adapter_bytes"] = saved.adapter.for_peft(saved.weights).catalog.nbytes
    if base := saved.base:
        sizes = {"tensors": len(base.tensors), "bytes": base.catalog().nbytes}
        summary["base"] = {"name": base.name, "revision": base.revision, "files": base.files} | sizes

    tensors: dict[str, dict[str, Any]] = {}
    for name, info in catalog.tensors.items():
        pieces = len(saved.weights.pieces[name])
        tensors[name] = {"shape": list(info.shape), "dtype": dtype_name(info.dtype), "pieces": pieces}
        if name in frozen:
            tensors[name]["frozen"] = True
        if saved.base and name in saved.base.tensors:
            tensors[name]["in_base"] = True
    return summary | {"tensors": tensors, "ties": catalog.ties}


def verify(saved: Saved, progress: Callable[[int], Advance] = lambda total: lambda size: None) -> None:
    """Read every tensor, those in a base too, which checks whatever checksums its format has."""
    sources = [saved.checkpoint.tensors] if saved.checkpoint else [saved.weights, saved.optimizer]
    advance = progress(sum(source.catalog.nbytes for source in sources))
    for source in sources:
        for name in source.catalog.tensors:
            for chunk in source.chunks(name):
                advance(chunk.nbytes)


def _of_checkpoint(checkpoint: Checkpoint) -> dict[str, Any]:
    manifest = checkpoint.manifest
    summary: dict[str, Any] = {"format_version": manifest.format_version, "world_size": manifest.world_size}
    if trainer := checkpoint.value("trainer", {}):
        with checkpoint.decoding("trainer"):
            summary["step"] = trainer["progress"]["step"]
            summary["epoch"] = trainer["progress"]["epoch"]
            summary["accelerator"] = trainer["accelerator"]
    return summary


def _frozen_names(checkpoint: Checkpoint) -> set[str]:
    sets = checkpoint.manifest.frozen or {}
    return {name.removeprefix(MODEL) for names in sets.values() for name in names if name.startswith(MODEL)}
