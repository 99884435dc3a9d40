"""The pretrained model to which an adapter's checkpoint leaves most of its weights.

A model offers a `Base`: where its pretrained files are, and what its tensors are called there. A checkpoint keeps a
`BaseRecord`: the SHA-256 of each of those files, and the tensors that it did not store because the files have them. A
reader sees the whole model. When it first asks for one of those tensors, the files are found and their checksums
compared.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import torch
from pydantic import BaseModel, NonNegativeInt, field_validator, model_validator

from accel.checkpoint.file_digests import file_digest
from accel.checkpoint.pretrained_layout import Layout
from accel.checkpoint.regions import FlatRange, whole
from accel.checkpoint.safetensors_file import open_safetensors
from accel.checkpoint.tensors import Catalog, StoredPiece, TensorInfo, TensorSource, dtype_name, dtype_named
from accel.checkpoint.torch_file import TorchFile
from accel.common.devices import HOST
from accel.common.errors import CheckpointError

_CONFIG_NAME = "config.json"


@dataclass(frozen=True)
class BasePlace:
    """A commit of a repository on the hub; or, without a `revision`, a folder."""

    name: str
    revision: str | None = None

    @staticmethod
    def of_folder(folder: str) -> "BasePlace":
        return BasePlace(os.path.abspath(os.path.expanduser(folder)))

    def __str__(self) -> str:
        return f"{self.name} at revision {self.revision}" if self.revision else self.name

    def find(self, file_name: str) -> Path:
        """Raises an `OSError` if the file is not there, and can't be fetched."""
        if self.revision is None:
            return Path(self.name, file_name)
        try:
            from huggingface_hub import hf_hub_download

            return Path(hf_hub_download(self.name, file_name, revision=self.revision))
        except Exception as error:  # the hub's client has errors of many kinds
            raise OSError(f"it is not in the cache, and can't be downloaded ({type(error).__name__})") from None


@dataclass(frozen=True, kw_only=True)
class Base:
    """The pretrained model that a model was loaded from."""

    name: str
    """A repository on the hub, or a folder."""
    revision: str | None
    """The repository's commit. `None` for a folder."""
    weights_files: Sequence[Path]
    names: Mapping[str, str]
    """From names in the model's state dict to those in the pretrained model's, for the tensors that both have."""
    layout: Layout | None = None
    """How the files arrange the pretrained model's tensors, if not just as they are."""
    prefix: str = ""
    """The name of the pretrained model's body, with or without which a file may name its tensors."""

    @property
    def place(self) -> BasePlace:
        return BasePlace(self.name, self.revision) if self.revision else BasePlace.of_folder(self.name)


class BaseTensor(BaseModel, frozen=True):
    name: str
    """In the pretrained model."""
    shape: tuple[NonNegativeInt, ...]
    dtype: str
    """In which the model holds it. The base's values are converted to this."""

    @field_validator("dtype")
    @classmethod
    def _is_known(cls, name: str) -> str:
        if not isinstance(vars(torch).get(name), torch.dtype):
            raise ValueError(f"'{name}' is not a tensor type")
        return name


class BaseRecord(BaseModel, frozen=True):
    name: str
    revision: str | None = None
    files: dict[str, str]
    """The SHA-256 of each file, by its name."""
    prefix: str = ""
    layout: Layout | None = None
    """Only of the tensors that the files don't hold as they are."""
    tensors: dict[str, BaseTensor] = {}
    """What is left to the base, by its name in the model."""
    ties: dict[str, str] = {}
    changed: list[str] = []
    """The model's tensors that the base has too, but with other values."""

    @model_validator(mode="after")
    def _has_tied_tensors(self) -> "BaseRecord":
        if absent := set(self.ties.values()) - self.tensors.keys():
            raise ValueError(f"a name is tied to '{min(absent)}', which is not left to the base")
        return self

    @staticmethod
    def of(base: Base, catalog: Catalog) -> "BaseRecord":
        """Of the base as its files are now, with each tensor of the model's `catalog` that they have in its shape."""
        paths = [Path(path) for path in base.weights_files]
        configs = {path.with_name(_CONFIG_NAME) for path in paths}
        try:
            files = {path.name: file_digest(path) for path in [*paths, *filter(Path.exists, configs)]}
        except OSError as error:
            raise CheckpointError(f"{error.filename}: can't be read: {error.strerror}.") from None
        layout = base.layout.rearranged() if base.layout else None
        stored = _open_files(paths, set(base.names.values()), base.prefix, layout).catalog

        tensors: dict[str, BaseTensor] = {}
        for name in catalog.names():  # a file may have a tied tensor under any one of its names
            info = catalog[name]
            theirs = base.names.get(name, "")
            if theirs in stored and stored[theirs].shape == info.shape:
                tensor = BaseTensor(name=theirs, shape=info.shape, dtype=dtype_name(info.dtype))
                tensors.setdefault(catalog.ties.get(name, name), tensor)
        return BaseRecord(
            name=base.place.name,
            revision=base.revision,
            files=files,
            prefix=base.prefix,
            layout=layout,
            tensors=tensors,
            ties={alias: name for alias, name in catalog.ties.items() if name in tensors},
        )

    @property
    def place(self) -> BasePlace:
        return BasePlace(self.name, self.revision)

    def catalog(self) -> Catalog:
        tensors = {name: TensorInfo(tensor.shape, dtype_named(tensor.dtype)) for name, tensor in self.tensors.items()}
        return Catalog(tensors, dict(self.ties))

    def only(self, names: set[str]) -> "BaseRecord":
        """For a model in which just these are still as in the base."""
        tensors = {name: tensor for name, tensor in self.tensors.items() if name in names}
        ties = {alias: name for alias, name in self.ties.items() if name in tensors}
        changed = [name for name in self.tensors if name not in names]
        return self.model_copy(update={"tensors": tensors, "ties": ties, "changed": changed})

    def moved_to(self, place: BasePlace | None) -> "BaseRecord":
        """The same base, to be looked for somewhere else."""
        return self.model_copy(update={"name": place.name, "revision": place.revision}) if place else self

    def find_files(self, origin: str) -> list[Path]:
        """The base's weights files, if all its files are as they were. `origin` is what needs them, for a message."""
        paths = []
        for name, digest in self.files.items():
            try:
                path = self.place.find(Path(name).name)
                is_same = file_digest(path) == digest
            except OSError as error:
                raise self._unusable(origin, f"is missing: {name}: {error.strerror or error}") from None
            if not is_same:
                raise self._unusable(origin, f"has changed: {name} is not the file that it was trained on")
            paths.append(path)
        return [path for path in paths if path.name != _CONFIG_NAME]

    def open(self, origin: str) -> TensorSource:
        """The tensors that are left to the base, under the model's names. Nothing is looked for until one is read."""

        @cache
        def pretrained() -> TensorSource:
            wanted = {tensor.name for tensor in self.tensors.values()}
            source = _open_files(self.find_files(origin), wanted, self.prefix, self.layout)
            for tensor in self.tensors.values():
                if tensor.name not in source.catalog or source.catalog[tensor.name].shape != tensor.shape:
                    raise CheckpointError(f"{origin}: is corrupt: its base has no such tensor as '{tensor.name}'.")
            return source

        pieces = {
            name: [StoredPiece(whole(tensor.shape), partial(_fetch, pretrained, tensor))]
            for name, tensor in self.tensors.items()
        }
        return TensorSource(origin, self.catalog(), pieces)

    def _unusable(self, origin: str, cause: str) -> CheckpointError:
        return CheckpointError(
            f"{origin}: holds only what was trained, and its base model, {self.place}, {cause}. "
            "Put the original back, or say where it is: with `model.model_name` and `model.revision` in a config, "
            "or with --base for `accel consolidate` and `accel inspect`."
        )


def _fetch(pretrained: Callable[[], TensorSource], tensor: BaseTensor, start: int, stop: int) -> torch.Tensor:
    chunk = torch.empty(stop - start, dtype=dtype_named(tensor.dtype), device=HOST)
    pretrained().read_into(tensor.name, FlatRange(start, stop), chunk)
    return chunk


def _open_files(paths: Sequence[Path], wanted: set[str], prefix: str, layout: Layout | None) -> TensorSource:
    """The files' tensors, under the `wanted` names that they have in the pretrained model."""
    stored = TensorSource("The base model", Catalog(), {})
    for path in paths:
        if path.suffix == ".safetensors":
            stored |= open_safetensors(path)
        else:
            file = TorchFile(path)
            stored |= file.source(file.content)

    known = wanted.union(layout.stored if layout else ())

    def known_name(name: str) -> str:
        """transformers loads the file of a bare body into a model with a head, and the other way round."""
        # The first BERT models have other names for the weights of their norms.
        modern = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
        variants = [
            variant
            for spelling in (name, modern)
            for variant in (spelling, f"{prefix}.{spelling}", spelling.removeprefix(f"{prefix}."))
        ]
        free = [variant for variant in variants if variant in known and variant not in stored.catalog]
        return free[0] if free and name not in known else name

    renamed = stored.renamed(known_name)
    return layout.from_stored(renamed) if layout else renamed
