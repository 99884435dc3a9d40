"""Joining a checkpoint's shards into one weights file or folder, a tensor at a time."""

import json
import logging
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from accel.checkpoint.adapter import Adapter
from accel.checkpoint.manifest import OPTIMIZER
from accel.checkpoint.pretrained_layout import LAYOUT_NAME, REFERENCE_PREFIX, SENTENCE_PREFIX, as_pretrained
from accel.checkpoint.safetensors_file import bytes_of, plan_file
from accel.checkpoint.sources import (
    EXTRA_STATE_FILE,
    HUGGINGFACE_INDEX,
    Adaptation,
    Saved,
    encode_extra_state,
    encode_nf4,
)
from accel.checkpoint.tensors import Catalog, TensorInfo, TensorSource, dtype_name
from accel.common.devices import HOST
from accel.common.errors import CheckpointError, ConfigurationError, did_you_mean, some_of
from accel.common.logs import Advance
from accel.common.storage import outputs
from accel.common.storage.files import atomic_file, move_into_place, staging_folder, write_json, writing_to
from accel.common.storage.outputs import WEIGHTS_MARK

logger = logging.getLogger(__name__)


# Writing whole tensors to a weights file, one after another.


_NOT_FOR_AN_ADAPTER = ("config.json", "origin.json", LAYOUT_NAME)
MAX_HUGGINGFACE_FILE_BYTES = 5 * 10**9
_WRITE_BEHIND_BYTES = 16 << 20
_SPARE_CARD_NAME = "README.accel.md"


def write_safetensors(
    path: Path, source: TensorSource, advance: Advance = lambda size: None, metadata: Mapping[str, str] | None = None
) -> None:
    """The format has no ties, so a tied tensor is written under each of its names."""
    tensors = {name: source.catalog[name] for name in source.catalog.names()}
    header, order = plan_file(tensors, {**(metadata or {}), **encode_nf4(source.catalog)})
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
    """Write a state dict for `torch.load`, in which tied tensors share their storage."""
    from torch._subclasses import FakeTensorMode

    # torch.save wants every tensor at once. So it saves tensors without data, and the records are filled in after.
    fake_mode = FakeTensorMode()
    readers: list[Callable[[], torch.Tensor]] = []  # torch numbers the records of data in this order

    def placeholder(like: Any, read: Callable[[], torch.Tensor]) -> torch.Tensor:
        readers.append(read)
        with fake_mode:
            return torch.empty(like.shape, dtype=like.dtype, device=HOST)

    state = {name: placeholder(info, partial(source.read, name)) for name, info in source.catalog.tensors.items()}
    state |= {alias: state[name] for alias, name in source.catalog.ties.items()}
    state |= tree_map_only(
        torch.Tensor,
        lambda tensor: placeholder(tensor, partial(tensor.clone, memory_format=torch.contiguous_format)),
        dict(extra),
    )
    # `path` is in a staging folder, which is deleted with all that a failure leaves in it.
    with _as_os_error(), tempfile.NamedTemporaryFile(dir=path.parent) as skeleton:
        with torch.serialization.skip_data(materialize_fake_tensors=True):
            torch.save(state, skeleton.name)
        reader = torch._C.PyTorchFileReader(skeleton.name)
        writer = torch._C.PyTorchFileWriter(str(path))
        with zipfile.ZipFile(skeleton.name) as archive:
            records = [name.partition("/")[2] for name in archive.namelist()]
        for record in records:
            if record.startswith("data/"):
                storage: Any = readers[int(record.removeprefix("data/"))]().untyped_storage()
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
    """Write weights and an index for `from_pretrained`, with each tied tensor once. Copy `files` beside them."""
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
    """Write a folder for peft, without the model's config: transformers would take it for a whole model."""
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


def write_sentence_modules(folder: Path, source: TensorSource) -> None:
    """Put the weights of a sentence-transformer's dense layers beside their configs, which `folder` has already."""
    layers = source.under(SENTENCE_PREFIX)
    for module in filter(Path.is_dir, folder.iterdir()):
        if (own := layers.under(f"{module.name}.")).catalog.tensors:
            write_safetensors(module / "model.safetensors", own)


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


# From any checkpoint to one weights file or folder, offline: no process group, GPU or model code.


_TORCH_SUFFIXES = (".pt", ".th", ".pth", ".bin")
_SUFFIXES = (".safetensors", *_TORCH_SUFFIXES)
_HALF_DTYPES = (torch.float16, torch.bfloat16)


def consolidate(
    saved: Saved,
    output: Path,
    dtype: torch.dtype | None = None,
    with_optimizer: bool = False,
    progress: Callable[[int], Advance] = lambda total: lambda size: None,
    sources: Sequence[outputs.Location] = (),
    adapter_only: bool = False,
    card: str | None = None,
) -> int:
    """Export `saved` and return the number of model tensors written. An adapter is merged unless `adapter_only`.

    `dtype` applies to floating-point weights. `progress` takes the total bytes and returns a progress callback.
    `sources` are the locations that `saved` was opened from, which are never overwritten. `card` is the text of a
    folder's model card.
    """
    suffix = output.suffix.lower()
    is_folder = suffix not in _SUFFIXES
    adapter = _adapter_to_export(saved, output, is_folder) if adapter_only else None
    if saved.adapter and with_optimizer and not adapter_only:
        raise ConfigurationError(
            "--optimizer: its state is that of the adapter, which a merged model no longer has. Add --adapter."
        )
    output = _claim(output, is_folder, _inputs(saved, sources))

    weights = adapter.for_peft(saved.weights) if adapter else _whole_model(saved, is_folder)
    if dtype:
        weights = _cast(weights, dtype)
    moments, groups = _optimizer_state(saved) if with_optimizer else (TensorSource(""), {})
    groups_metadata = {key: json.dumps(value) for key, value in groups.items()}
    extra_tensors, extra_metadata = encode_extra_state({} if suffix in _TORCH_SUFFIXES else saved.extra_state)

    # Only a single safetensors file holds a tied tensor once for each name.
    names = weights.catalog.names() if suffix == ".safetensors" else weights.catalog.tensors
    weight_bytes = sum(weights.catalog[name].nbytes for name in names)
    advance = progress(weight_bytes + moments.catalog.nbytes)

    with writing_to(output), staging_folder(output) as staging:
        staged = staging / f"export{suffix}"
        if suffix == ".safetensors":
            metadata = groups_metadata | extra_metadata | {outputs.WEIGHTS_MARK: "1"}
            write_safetensors(staged, weights | moments | extra_tensors, advance, metadata)
            move_into_place(staged, output)
        elif suffix in _TORCH_SUFFIXES:
            write_torch(staged, weights | moments, advance, saved.extra_state | groups)
            move_into_place(staged, output)
        else:
            staged.mkdir()
            if adapter:
                write_adapter(staged, weights, advance, saved.huggingface_files, _peft_config(saved, adapter))
            else:
                write_huggingface(staged, weights, advance, saved.huggingface_files)
            if saved.huggingface_files:
                write_sentence_modules(staged, _cast(saved.weights, dtype) if dtype else saved.weights)
            if extra_metadata:
                write_safetensors(staged / EXTRA_STATE_FILE, extra_tensors, metadata=extra_metadata)
            if with_optimizer:
                write_safetensors(staged / "optimizer.safetensors", moments, advance, groups_metadata)
            if card:
                (staged / _card_name(output)).write_text(card, encoding="utf-8")
            outputs.replace_export(output, staged)
    return len(weights.catalog.names())


def _card_name(folder: Path) -> str:
    if not outputs.has_users_card(folder):
        return outputs.CARD_NAME
    logger.warning(
        "%s is yours, so it stays, and may describe other weights. The card of this export is %s.",
        *(folder / outputs.CARD_NAME, _SPARE_CARD_NAME),
    )
    return _SPARE_CARD_NAME


def _inputs(saved: Saved, sources: Sequence[outputs.Location]) -> list[outputs.Location]:
    """List the paths not to overwrite. They include a local base model, which may itself be an earlier export."""
    bases = [saved.base.name] if saved.base and saved.base.revision is None else []
    # A checkpoint that holds all weights names no base, but its run's best weights may.
    if saved.huggingface_files and (best := saved.huggingface_files.with_name("best.safetensors")).is_file():
        with suppress(CheckpointError):
            base = Adaptation.of_file(best).base
            bases += [base.name] if base and base.revision is None else []
    return [*sources, saved.weights.origin, *bases]


def _claim(output: Path, is_folder: bool, inputs: Sequence[outputs.Location]) -> Path:
    """Check that the output may be written, and return its path."""
    if not is_folder:
        return outputs.claim(output, outputs.WEIGHTS, inputs)
    suffix = output.suffix.lower()
    if not output.is_dir() and (output.exists() or suffix[1:].isalpha()):
        raise ConfigurationError(
            f"{output}: the output must end in .safetensors, .pt or .th, "
            f"or be a folder (make it first, if its name has a dot).{did_you_mean(suffix, _SUFFIXES)}"
        )
    outputs.claim_folder(output, inputs)
    return output


# The whole model.


def _whole_model(saved: Saved, is_folder: bool) -> TensorSource:
    weights = saved.weights
    if saved.adapter:
        if saved.base:
            saved.base.find_files(weights.origin)  # before any folder is made
        weights = _upcast(saved.adapter.merged(weights))
    if saved.huggingface_files:
        weights = weights.renamed(lambda name: None if name.startswith(REFERENCE_PREFIX) else name)
    if is_folder and saved.huggingface_files:
        weights = as_pretrained(_upcast(weights), saved.huggingface_files)
    return weights


def _upcast(source: TensorSource) -> TensorSource:
    """Upcast half-precision tensors if any other is float32, since a model is loaded in a single dtype."""
    if all(info.dtype != torch.float32 for info in source.catalog.tensors.values()):
        return source
    return _cast(source, torch.float32, lambda dtype: dtype in _HALF_DTYPES)


def _cast(
    source: TensorSource,
    dtype: torch.dtype,
    applies_to: Callable[[torch.dtype], bool] = lambda dtype: dtype.is_floating_point,
) -> TensorSource:
    """Change the dtypes in the metadata only; the data is cast as it is read."""
    tensors = {
        name: TensorInfo(info.shape, dtype) if applies_to(info.dtype) else info
        for name, info in source.catalog.tensors.items()
    }
    return TensorSource(source.origin, Catalog(tensors, source.catalog.ties), source.pieces)


# The adapter alone.


def _adapter_to_export(saved: Saved, output: Path, is_folder: bool) -> Adapter:
    origin = saved.weights.origin
    if saved.adapter is None:
        raise ConfigurationError(f"--adapter: {origin} was not trained with `model.lora`. Leave --adapter out.")
    if not is_folder:
        raise ConfigurationError(f"--adapter: peft loads a folder, and {output} names a file. Give a folder.")
    if saved.base is None:
        raise ConfigurationError(
            f"--adapter: the frozen weights of {origin} are not those of a pretrained model, "
            "so its adapter is of no use without them. Leave --adapter out, to export the merged model."
        )

    unmatched = _in_neither(saved, saved.adapter)
    if changed := [name for name in saved.base.changed if name in unmatched]:
        raise ConfigurationError(
            f"--adapter: {origin} was trained with other values of {some_of(changed, 3)} than its base has, as "
            "`trainer.initial_weights` or a callback can give. Leave --adapter out, to export the merged model."
        )
    if unmatched:
        raise ConfigurationError(
            f"--adapter: neither the adapter of {origin} nor its base's files have {some_of(unmatched, 3)}, which "
            "transformers would initialise anew. Leave --adapter out, to export the merged model."
        )

    # The adapter is whole without the base, and this may be the way to save it. So it is not refused.
    try:
        saved.base.find_files(origin)
    except CheckpointError as error:
        logger.warning("%s The adapter is exported, and is right only with the original.", error)
    return saved.adapter


def _in_neither(saved: Saved, adapter: Adapter) -> list[str]:
    """List the tensors that the model uses but that peft will find neither in the adapter nor in the base."""
    found = {*adapter.peft_names, *(saved.base.tensors if saved.base else ())}
    unused = {name for name, merged in adapter.merged_names.items() if merged is None}
    others = [name for name in saved.weights.catalog.tensors if not name.startswith(SENTENCE_PREFIX)]
    if adapter.config.get("task_type") == "FEATURE_EXTRACTION":  # which pools the hidden states itself
        unused.update(name for name in others if ".pooler." in name)
    return [name for name in others if name not in found and name not in unused]


def _peft_config(saved: Saved, adapter: Adapter) -> dict[str, Any]:
    """Return peft's config, with the base's current location in a form that works from any directory."""
    place = {"base_model_name_or_path": saved.base.name, "revision": saved.base.revision} if saved.base else {}
    return {**adapter.config, **place}


# The optimizer.


def _optimizer_state(saved: Saved) -> tuple[TensorSource, dict[str, Any]]:
    """Return the tensors, named `optimizer/<parameter>/<key>`, and the entry `optimizer/param_groups` if known."""
    moments = saved.optimizer
    groups = []
    if saved.checkpoint:
        groups = saved.checkpoint.optimizer_groups()
        with saved.checkpoint.decoding(OPTIMIZER):
            scalars = {
                f"{name}/{key}": torch.as_tensor(value)
                for name, state in saved.checkpoint.values_under(OPTIMIZER).items()
                for key, value in dict(state).items()
                if isinstance(value, torch.Tensor | int | float)
            }
        moments |= TensorSource.of_state_dict(scalars, moments.origin)
    if not groups and not moments.catalog.tensors:
        raise ConfigurationError(f"--optimizer: {saved.weights.origin} holds no optimizer state that can be read.")
    return moments.renamed(lambda name: OPTIMIZER + name), {f"{OPTIMIZER}param_groups": groups} if groups else {}
