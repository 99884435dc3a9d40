"""The pretrained base model, whose weights an adapter's checkpoint refers to instead of storing them.

A model offers a `Base`: where its pretrained files are, and what its tensors are called there. A checkpoint keeps a
`BaseRecord`: the SHA-256 of each of those files, and the tensors that it did not store because the files have them. A
reader sees the whole model. When it first asks for one of those tensors, the files are found and their checksums
compared.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from pydantic import BaseModel, NonNegativeInt, field_validator, model_validator

from accel.checkpoint.pretrained_layout import Layout
from accel.checkpoint.quantized import Unpacking, is_packed_form, packing
from accel.checkpoint.safetensors_file import open_safetensors
from accel.checkpoint.tensors import (
    Catalog,
    Fetch,
    FlatRange,
    TensorInfo,
    TensorSource,
    dtype_name,
    dtype_named,
)
from accel.checkpoint.torch_file import TorchFile
from accel.common import nf4
from accel.common.errors import CheckpointError
from accel.common.storage.cache import file_digests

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
        """Return the file's local path. Raises an `OSError` if it is missing and can't be downloaded."""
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
    """How the files rearrange the pretrained model's tensors, if they do."""
    prefix: str = ""
    """The name of the pretrained model's body, with or without which a file may name its tensors."""

    @property
    def place(self) -> BasePlace:
        return BasePlace(self.name, self.revision) if self.revision else BasePlace.of_folder(self.name)


class BaseTensor(BaseModel, frozen=True):
    name: str
    """Its name in the pretrained model."""
    shape: tuple[NonNegativeInt, ...]
    dtype: str
    """The dtype in which the model holds it. The base's values are cast to this."""
    is_nf4: bool = False
    """Whether they are rounded to NF4 first. With the dtype uint8, they stay packed."""

    @property
    def info(self) -> TensorInfo:
        dtype = dtype_named(self.dtype)
        is_packed = self.is_nf4 and dtype == nf4.PACKED
        return TensorInfo(nf4.packed_shape(self.shape) if is_packed else self.shape, dtype, is_packed)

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
    """Covers only the tensors that the files store rearranged."""
    tensors: dict[str, BaseTensor] = {}
    """The tensors that are read from the base, by their names in the model."""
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
        """Record the base's current files, and each tensor of `catalog` that they hold with the same shape."""
        paths = [Path(path) for path in base.weights_files]
        configs = {path.with_name(_CONFIG_NAME) for path in paths}
        try:
            digests = file_digests([*paths, *filter(Path.exists, configs)])
        except OSError as error:
            raise CheckpointError(f"{error.filename}: can't be read: {error.strerror}.") from None
        layout = base.layout.rearranged() if base.layout else None
        stored = _open_files(paths, set(base.names.values()), base.prefix, layout).catalog

        tensors: dict[str, BaseTensor] = {}
        for name in catalog.names():  # a file may have a tied tensor under any one of its names
            info = catalog[name]
            theirs = base.names.get(name, "")
            if theirs not in stored:
                continue
            is_nf4 = is_packed_form(info, stored[theirs])
            if is_nf4 or stored[theirs].shape == info.shape:
                shape = stored[theirs].shape
                tensor = BaseTensor(name=theirs, shape=shape, dtype=dtype_name(info.dtype), is_nf4=is_nf4)
                tensors.setdefault(catalog.ties.get(name, name), tensor)
        return BaseRecord(
            name=base.place.name,
            revision=base.revision,
            files={path.name: digest for path, digest in digests.items()},
            prefix=base.prefix,
            layout=layout,
            tensors=tensors,
            ties={alias: name for alias, name in catalog.ties.items() if name in tensors},
        )

    @property
    def place(self) -> BasePlace:
        return BasePlace(self.name, self.revision)

    def catalog(self) -> Catalog:
        return Catalog({name: tensor.info for name, tensor in self.tensors.items()}, dict(self.ties))

    def rounded(self, names: Iterable[str]) -> "BaseRecord":
        """Return the record for a model that holds these tensors as floats, with the values that NF4 gives them."""
        rounded = {name: self.tensors[name].model_copy(update={"is_nf4": True}) for name in names}
        return self.model_copy(update={"tensors": self.tensors | rounded})

    def only(self, names: set[str]) -> "BaseRecord":
        """Return the record for a model in which only the tensors in `names` still equal the base's."""
        tensors = {name: tensor for name, tensor in self.tensors.items() if name in names}
        ties = {alias: name for alias, name in self.ties.items() if name in tensors}
        changed = [name for name in self.tensors if name not in names]
        return self.model_copy(update={"tensors": tensors, "ties": ties, "changed": changed})

    def moved_to(self, place: BasePlace | None) -> "BaseRecord":
        """Return the record of the same base, to be looked for at `place` if one is given."""
        return self.model_copy(update={"name": place.name, "revision": place.revision}) if place else self

    def find_files(self, origin: str) -> list[Path]:
        """Verify the base's checksums and return its weights files. `origin` names the checkpoint in errors."""
        paths = {}
        try:
            for name in self.files:
                paths[name] = self.place.find(Path(name).name)
                paths[name].stat()  # so that all ranks name the same file
            digests = file_digests(list(paths.values()))
        except OSError as error:
            missing = Path(error.filename or name).name
            raise self._unusable(origin, f"is missing: {missing}: {error.strerror or error}") from None
        for name, path in paths.items():
            if digests[path] != self.files[name]:
                raise self._unusable(origin, f"has changed: {name} is not the file that it was trained on")
        return [path for path in paths.values() if path.name != _CONFIG_NAME]

    def open(self, origin: str) -> TensorSource:
        """Return the base's tensors under the model's names. The files are not looked for until one is read."""

        @cache
        def pretrained() -> TensorSource:
            wanted = {tensor.name for tensor in self.tensors.values()}
            source = _open_files(self.find_files(origin), wanted, self.prefix, self.layout)
            for tensor in self.tensors.values():
                if tensor.name not in source.catalog or source.catalog[tensor.name].shape != tensor.shape:
                    raise CheckpointError(f"{origin}: is corrupt: its base has no such tensor as '{tensor.name}'.")
            return source

        def fetch_of(name: str) -> Fetch:
            tensor = self.tensors[name]

            def fetch(start: int, stop: int) -> torch.Tensor:
                return pretrained().read(tensor.name, FlatRange(start, stop))

            if tensor.info.is_nf4:
                return packing(fetch)
            values: Fetch = Unpacking(packing(fetch)) if tensor.is_nf4 else fetch
            return lambda start, stop: values(start, stop).to(tensor.info.dtype)

        catalog = self.catalog()
        return TensorSource(origin, catalog, TensorSource.computed(origin, catalog.tensors, fetch_of).pieces)

    def _unusable(self, origin: str, cause: str) -> CheckpointError:
        return CheckpointError(
            f"{origin}: holds only what was trained, and its base model, {self.place}, {cause}. "
            "Put the original back, or say where it is: with `model.model_name` and `model.revision` in a config, "
            "or with --base for `accel consolidate` and `accel inspect`."
        )


def _open_files(paths: Sequence[Path], wanted: set[str], prefix: str, layout: Layout | None) -> TensorSource:
    """Open the files, and rename their tensors to the `wanted` names that the pretrained model uses."""
    stored = TensorSource("The base model")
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
