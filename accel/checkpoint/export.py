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
from accel.checkpoint.tensors import TensorInfo, TensorSource
from accel.common.devices import HOST
from accel.common.files import atomic_file, atomic_path, write_json
from accel.common.outputs import WEIGHTS_MARK

MAX_HUGGINGFACE_FILE_BYTES = 5 * 10**9
_WRITE_BEHIND_BYTES = 16 << 20

Advance = Callable[[int], None]
"""Told how many bytes have just been written."""


def write_safetensors(
    path: Path, source: TensorSource, advance: Advance = lambda size: None, metadata: Mapping[str, str] | None = None
) -> None:
    """The format has no ties, so a tied tensor is written under each of its names."""
    header, order = plan_file({name: source.catalog[name] for name in source.catalog.names()}, metadata or {})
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
        state = {n: torch.empty(i.shape, dtype=i.dtype, device=HOST) for n, i in source.catalog.tensors.items()}
    names = list(state)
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
                storage: Any = source.read(names[int(record.removeprefix("data/"))]).untyped_storage()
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
    groups: list[dict[str, TensorInfo]] = [{}]
    size = 0
    for name, info in source.catalog.tensors.items():
        if size and size + info.nbytes > MAX_HUGGINGFACE_FILE_BYTES:
            groups.append({})
            size = 0
        groups[-1][name] = info
        size += info.nbytes
    weight_map: dict[str, str] = {}
    for number, group in enumerate(groups, 1):
        file_name = "model.safetensors" if len(groups) == 1 else f"model-{number:05d}-of-{len(groups):05d}.safetensors"
        write_safetensors(folder / file_name, source.only(group), advance)
        weight_map |= dict.fromkeys(group, file_name)
    total = sum(info.nbytes for info in source.catalog.tensors.values())
    write_json(folder / HUGGINGFACE_INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})
    if files:
        shutil.copytree(files, folder, ignore=shutil.ignore_patterns(LAYOUT_NAME), dirs_exist_ok=True)
        config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
        floats = [info.dtype for info in source.catalog.tensors.values() if info.dtype.is_floating_point]
        write_json(folder / "config.json", config | {"dtype": str(floats[0]).removeprefix("torch.")})
