"""Building a transformers model that computes as it would if it were loaded in float32.

A half-precision file is loaded in its own type, because its weights then stay mapped and unread until the backend takes
this rank's part of them and widens it. What that type would round is put right afterwards: the buffers that the
constructor computes, and the few tensors that the file holds in float32.
"""

import copy
import logging
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn

from accel.checkpoint.sources import indexed_names
from accel.common.devices import HOST, META
from accel.common.errors import ConfigurationError, some_of
from accel.models.huggingface import configuration

logger = logging.getLogger("accel.models.huggingface")

# In the order in which transformers looks for them.
_WEIGHTS_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class Head(Protocol):
    """What loading needs to know of a task."""

    auto_class: str
    has_own_head: bool


@dataclass(frozen=True)
class Origin:
    """A folder, or one commit of a repository on the hub."""

    name: str
    commit: str | None
    trust_remote_code: bool

    @staticmethod
    def find(model_name: str, revision: str | None, trust_remote_code: bool) -> "Origin":
        from transformers.utils import cached_file

        name = os.path.expanduser(model_name)
        if not os.path.isdir(name):
            # The cache keeps each commit's files in a folder that is named after it.
            commit = Path(cached_file(name, "config.json", revision=revision)).parent.name
            return Origin(name, commit, trust_remote_code)
        if revision is not None:
            raise ConfigurationError(f"`revision` is for a model on the hub, but '{model_name}' is a folder.")
        return Origin(name, None, trust_remote_code)

    @property
    def options(self) -> dict[str, Any]:
        """For `from_pretrained`. Left unset, `trust_remote_code` would have each rank ask at the terminal."""
        return {"revision": self.commit, "trust_remote_code": self.trust_remote_code}

    @property
    def location(self) -> str:
        """Its name, as it holds from any working directory."""
        return self.name if self.commit else os.path.abspath(self.name)

    def read_config(self) -> Any:
        from transformers import AutoConfig

        return AutoConfig.from_pretrained(self.name, **self.options)

    def weights_files(self) -> list[str]:
        """Fetches them, if they are not in the cache."""
        for name in _WEIGHTS_FILES:
            path = self._file(name)
            if path and name.endswith(".json"):
                return [found for part in indexed_names(Path(path)) if (found := self._file(part))]
            if path:
                return [path]
        return []

    def _file(self, name: str) -> str | None:
        from transformers.utils import cached_file

        return cached_file(self.name, name, revision=self.commit, _raise_exceptions_for_missing_entries=False)


def start_at_random(origin: Origin, config: Any, head: Head) -> Any:
    import transformers

    auto = getattr(transformers, head.auto_class)
    # For a class that it knows already, transformers would hand this option on to the constructor.
    fetches_code = type(config) not in auto._model_mapping
    pinned = {"code_revision": origin.commit} if fetches_code else {}
    return auto.from_config(config, dtype=torch.float32, trust_remote_code=origin.trust_remote_code, **pinned)


def load_pretrained(origin: Origin, config: Any, head: Head) -> tuple[Any, set[str]]:
    """The model, and the names of its tensors that start at random.

    Its parameters may be in half precision, until `adopt_pretrained` widens them. All else is float32.
    """
    stored = _stored_tensors(origin)
    dtype = _main_type(stored)
    model, report = _load(origin, config, head, dtype)
    if dtype != torch.float32 and not _restore_precision(model, report, origin, config, head, stored):
        model, report = _load(origin, config, head, torch.float32)
    _check_report(model, report, origin, head)

    for _, part in configuration.parts(model.config):
        part.dtype = torch.float32
    # Tables that `save_pretrained` leaves out, such as Marian's positions, are computed anew by whoever loads it.
    for name, parameter in model.named_parameters():
        if name in (model._keys_to_ignore_on_save or ()):
            parameter.requires_grad_(False)
    return model, _fresh_names(report)


def add_embeddings(model: Any, token_count: int | None) -> set[str]:
    """Give each token that was added to the tokenizer a row. Returns the names of the parameters that have grown."""
    if token_count is None:
        return set()
    rows = configuration.text_part(model.config).vocab_size
    if token_count <= rows:
        return set()

    shapes = {name: parameter.shape for name, parameter in model.named_parameters(remove_duplicate=False)}
    with quietly():
        model.resize_token_embeddings(token_count, mean_resizing=not torch.empty(0).is_meta)
    logger.info("The tokenizer has added tokens, so the embeddings grow from %d to %d rows.", rows, token_count)
    parameters = model.named_parameters(remove_duplicate=False)
    return {name for name, parameter in parameters if parameter.shape != shapes.get(name)}


@dataclass(frozen=True)
class _Stored:
    """A floating-point tensor in a weights file."""

    name: str
    file: str
    dtype: torch.dtype
    numel: int


def _stored_tensors(origin: Origin) -> list[_Stored]:
    """From the files' headers. The `dtype` in a config is often not that of the weights beside it."""
    from transformers.modeling_utils import load_state_dict

    stored = []
    for file in origin.weights_files():
        try:
            outline = load_state_dict(file, map_location=META.type)
        except Exception as error:  # a damaged file can raise anything
            raise ConfigurationError(
                f"{file}: is truncated, corrupt, or holds more than tensors ({type(error).__name__}). "
                "Copy or download it again."
            ) from None
        for name, tensor in outline.items():
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                stored.append(_Stored(name, file, tensor.dtype, tensor.numel()))
    return stored


def _main_type(stored: list[_Stored]) -> torch.dtype:
    elements: Counter[torch.dtype] = Counter()
    for tensor in stored:
        elements[tensor.dtype] += tensor.numel
    main = max(elements, key=elements.__getitem__, default=torch.float32)
    return main if main in (torch.float16, torch.bfloat16) else torch.float32


def _load(origin: Origin, config: Any, head: Head, dtype: torch.dtype) -> tuple[Any, dict[str, Any]]:
    import transformers

    with quietly():
        model, report = getattr(transformers, head.auto_class).from_pretrained(
            origin.name,
            config=config,
            dtype=dtype,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **origin.options,
        )
    if getattr(model, "is_quantized", False):
        raise ConfigurationError(f"{origin.name} is quantized, and can't be trained. Name the model that it came from.")
    return model, report


def _fresh_names(report: dict[str, Any]) -> set[str]:
    resized = [name for name, *_ in report["mismatched_keys"]]
    return {*report["missing_keys"], *resized}


def _restore_precision(
    model: Any, report: dict[str, Any], origin: Origin, config: Any, head: Head, stored: list[_Stored]
) -> bool:
    """Undo the rounding of a load in half precision. False if some of it can't be undone in place."""
    from transformers.modeling_utils import load_state_dict

    state = model.state_dict(keep_vars=True)
    fresh = _fresh_names(report)
    try:
        with _parameters_without_memory(), quietly():
            exact = start_at_random(origin, copy.deepcopy(config), head)
    except RuntimeError:  # its constructor computes with the values of its parameters
        return False
    for name, buffer in model.named_buffers():
        if buffer.is_floating_point():
            is_computed = name not in state or name in fresh
            buffer.data = (exact.get_buffer(name) if is_computed else buffer.data).float()
    # A table that is never saved has been computed in half precision, and no report lists it.
    if any(name in state for name in model._keys_to_ignore_on_save or ()):
        return False

    main_type = _main_type(stored)
    prefix = f"{model.base_model_prefix}."
    for file in dict.fromkeys(tensor.file for tensor in stored if tensor.dtype != main_type):
        for name, values in load_state_dict(file, map_location=HOST.type).items():
            if not values.is_floating_point() or values.dtype == main_type or name in report["unexpected_keys"]:
                continue
            own_name = next((key for key in (name, prefix + name, name.removeprefix(prefix)) if key in state), None)
            if own_name is None:  # transformers has renamed it, or fused it with others
                return False
            if own_name not in fresh:
                state[own_name].data = values.to(torch.float32, copy=True)
    return True


def _check_report(model: Any, report: dict[str, Any], origin: Origin, head: Head) -> None:
    def is_new_head(key: str) -> bool:
        is_in_body = key.startswith(f"{model.base_model_prefix}.") and ".pooler." not in key
        return (head.has_own_head and not is_in_body) or key.startswith("pooler.")  # a bare body's is never used

    resized = sorted(key for key, *_ in report["mismatched_keys"])
    if misfits := [key for key in resized if not is_new_head(key)]:
        raise ConfigurationError(
            f"config: changes the shape of {some_of(misfits, 3)}, so the weights of {origin.name} don't fit. "
            "Set `pretrained` to false to start at random."
        )
    missing = sorted(report["missing_keys"])
    if {name for name, _ in model.named_parameters()} <= set(missing):
        raise ConfigurationError(
            f"{origin.name} has none of the weights of a {type(model).__name__}: "
            f"its file has {some_of(sorted(report['unexpected_keys']), 3)}. "
            "Set `pretrained` to false to start at random."
        )
    if lacking := [key for key in missing if not is_new_head(key)]:
        logger.warning("%s has no weights for %s, which start at random.", origin.name, some_of(lacking))
    if resized:
        logger.warning("The head of %s is for another number of labels, so a new one starts at random.", origin.name)
    if new_head := list(filter(is_new_head, missing)):
        logger.info("%s has no weights that fit %s, which are initialised anew.", origin.name, some_of(new_head))
    if unused := sorted(report["unexpected_keys"]):
        logger.info("This task does not use its %s.", some_of(unused))


@contextmanager
def _parameters_without_memory() -> Iterator[None]:
    """Modules that are built in the block have real buffers, but only the shapes of their parameters."""

    def hollow(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to(META), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(hollow):  # type: ignore[arg-type]
        yield


@contextmanager
def quietly() -> Iterator[None]:
    """Or every rank prints transformers' own notes, such as its table of odd keys."""
    import transformers

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
