"""Writing whole tensors to a weights file, one after another. A failure leaves no output."""

import json
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from accel.checkpoint.pretrained_layout import LAYOUT_NAME
from accel.checkpoint.safetensors_file import bytes_of, plan_file
from accel.checkpoint.sources import HUGGINGFACE_INDEX
from accel.checkpoint.tensors import TensorInfo, TensorSource, dtype_name
from accel.common.devices import HOST
from accel.common.files import atomic_file, atomic_path, write_json
from accel.common.outputs import WEIGHTS_MARK

_NOT_FOR_AN_ADAPTER = ("config.json", "origin.json", LAYOUT_NAME)
MAX_HUGGINGFACE_FILE_BYTES = 5 * 10**9
_WRITE_BEHIND_BYTES = 16 << 20

Advance = Callable[[int], None]
"""Told how many bytes have just been written."""


def write_safetensors(
    path: Path, source: TensorSource, advance: Advance = lambda size: None, metadata: Mapping[str, str] | None = None
) -> None:
    """The format has no ties, so a tied tensor is written under each of its names."""
    tensors = {name: source.catalog[name] for name in source.catalog.names()}
    header, order = plan_file(tensors, metadata or {})
    with atomic_file(path) as file:
        file.write(header)
        flushed = 0
        for name in order:
            for chunk in source.chunks(name):
                file.write(bytes_of(chunk))
                advance(chunk.nbytes)
                if file.tell() - flushed >= _WRITE_BEHIND_BYTES and hasattr(os, "posix_fadvise"):
                    # This starts the disk on what is written, which otherwise waits for the sync at the end.
                    os.posix_fadvise(file.fileno(), flushed, file.tell() - flushed, os.POSIX_FADV_DONTNEED)
                    flushed = file.tell()


def write_torch(path: Path, source: TensorSource, advance: Advance, extra: Mapping[str, Any]) -> None:
    """A state dict for `torch.load`, in which tied tensors share their storage."""
    from torch._subclasses import FakeTensorMode

    # torch.save wants every tensor at once. So it saves tensors without data, and the records are filled in after.
    with FakeTensorMode():
        state = {
            name: torch.empty(info.shape, dtype=info.dtype, device=HOST)
            for name, info in source.catalog.tensors.items()
        }
    names = list(state)  # torch numbers the records of data in this order
    state |= {alias: state[name] for alias, name in source.catalog.ties.items()}
    with (
        _as_os_error(),
        tempfile.NamedTemporaryFile(dir=path.parent, prefix=".", suffix=".partial") as outline,
        atomic_path(path) as staged,
    ):
        with torch.serialization.skip_data(materialize_fake_tensors=True):
            torch.save(state | dict(extra), outline.name)
        reader = torch._C.PyTorchFileReader(outline.name)
        writer = torch._C.PyTorchFileWriter(str(staged))
        with zipfile.ZipFile(outline.name) as archive:
            records = [name.partition("/")[2] for name in archive.namelist()]
        for record in records:
            if record.startswith("data/"):
                name = names[int(record.removeprefix("data/"))]
                storage: Any = source.read(name).untyped_storage()
                writer.write_record(record, storage, storage.nbytes())
                advance(storage.nbytes())
            elif record not in ("version", ".data/serialization_id"):  # the writer adds these
                data = reader.get_record(record)
                writer.write_record(record, data, len(data))
        writer.write_record(WEIGHTS_MARK, b"1", 1)
        writer.write_end_of_file()


@contextmanager
def _as_os_error() -> Iterator[None]:
    """torch's archive writer reports a failed write as a `RuntimeError`, without the cause."""
    try:
        yield
    except RuntimeError as error:
        if not any(sign in str(error) for sign in ("iostream error", "inline_container", "PytorchStreamWriter")):
            raise
        raise OSError("torch could not write it; the disk may be full") from None


def write_huggingface(folder: Path, source: TensorSource, advance: Advance, files: Path | None) -> None:
    """Weights with an index, as `from_pretrained` reads them: a tied tensor once. `files` are copied beside them."""
    groups = _grouped_by_file(source.catalog.tensors)
    weight_map: dict[str, str] = {}
    for number, group in enumerate(groups, 1):
        file_name = "model.safetensors" if len(groups) == 1 else f"model-{number:05d}-of-{len(groups):05d}.safetensors"
        write_safetensors(folder / file_name, source.only(group), advance)
        weight_map |= dict.fromkeys(sorted(group), file_name)
    index = {"metadata": {"total_size": source.catalog.nbytes}, "weight_map": weight_map}
    write_json(folder / HUGGINGFACE_INDEX, index)

    if files:
        shutil.copytree(files, folder, ignore=shutil.ignore_patterns(LAYOUT_NAME), dirs_exist_ok=True)
        # `from_pretrained` loads in the type that the config states.
        config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
        floats = [info.dtype for info in source.catalog.tensors.values() if info.dtype.is_floating_point]
        write_json(folder / "config.json", config | {"dtype": dtype_name(floats[0])})


def write_adapter(
    folder: Path, source: TensorSource, advance: Advance, files: Path | None, config: Mapping[str, Any]
) -> None:
    """A folder that peft loads. With the model's config in it, transformers would take it for a whole model."""
    if files:
        # Only at the top: a folder within may have a config of its own.
        shutil.copytree(
            files,
            folder,
            ignore=lambda place, _: _NOT_FOR_AN_ADAPTER if Path(place) == files else (),
            dirs_exist_ok=True,
        )
    write_safetensors(folder / "adapter_model.safetensors", source, advance)
    write_json(folder / "adapter_config.json", dict(config))


def _grouped_by_file(tensors: Mapping[str, TensorInfo]) -> list[set[str]]:
    groups: list[set[str]] = [set()]
    size = 0
    for name, info in tensors.items():
        if size and size + info.nbytes > MAX_HUGGINGFACE_FILE_BYTES:
            groups.append(set())
            size = 0
        groups[-1].add(name)
        size += info.nbytes
    return groups
