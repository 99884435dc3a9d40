"""Building a transformers model that computes as it would if it were loaded in float32.

A half-precision file is loaded in its own dtype, because its weights then stay memory-mapped and unread until the
backend takes this rank's shard and upcasts it. Anything that this dtype would round is restored afterwards: the buffers
that the constructor computes, and the few tensors that the file holds in float32. Weights that transformers would put
together in memory, or draw at random, are left unread too; see `deferred.py`.
"""

import copy
import logging
import os
import shutil
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from accel.checkpoint.quantized import check_no_scales, refuse_quantized
from accel.checkpoint.sources import indexed_names
from accel.common.devices import HOST, META
from accel.common.errors import ConfigurationError, some_of
from accel.common.storage.kept_files import run_has_all_weights, run_has_begun
from accel.data.tokenizers import loading
from accel.models.huggingface import configuration
from accel.models.huggingface.deferred import DeferredCopies, DeferredDraws, Unread, read_now

logger = logging.getLogger(__name__)

_GENERATION_CONFIG = "generation_config.json"
# In the order in which transformers looks for them.
_WEIGHTS_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


@dataclass(frozen=True)
class Origin:
    """A folder, or one commit of a repository on the hub."""

    name: str
    commit: str | None
    trust_remote_code: bool
    kept: Path | None = None
    """A run's copy of all but the weights and the tokenizer."""

    @property
    def options(self) -> dict[str, Any]:
        """For `from_pretrained`. Left unset, `trust_remote_code` would have each rank ask at the terminal."""
        return {"revision": self.commit, "trust_remote_code": self.trust_remote_code}

    @property
    def location(self) -> str:
        """Its name in a form that is valid from any working directory."""
        return self.name if self.commit else os.path.abspath(self.name)

    def read_config(self) -> Any:
        from transformers import AutoConfig

        if self.kept is None or self.trust_remote_code:  # code is found by the name
            return AutoConfig.from_pretrained(self.name, **self.options)
        config = AutoConfig.from_pretrained(self.kept, trust_remote_code=False)
        config.name_or_path = self.name
        return config

    def settings_file(self, name: str) -> Path | None:
        """Return a small file, such as `modules.json`, if the model came with it."""
        if self.kept is not None:
            return self.kept / name if (self.kept / name).is_file() else None
        return Path(found) if (found := self.file(name)) else None

    def weights_files(self) -> list[str]:
        """Return the paths of the weights files, and download any that are not in the cache."""
        for name in _WEIGHTS_FILES:
            path = self.file(name)
            if path and name.endswith(".json"):
                return [found for part in indexed_names(Path(path)) if (found := self.file(part))]
            if path:
                return [path]
        return []

    def file(self, name: str) -> str | None:
        from transformers.utils import cached_file

        return cached_file(self.name, name, revision=self.commit, _raise_exceptions_for_missing_entries=False)


def find_origin(model_name: str, revision: str | None, trust_remote_code: bool, kept: Path | None = None) -> Origin:
    """Locate the model. If it is gone and the run has all its weights, use the run's `kept` files instead."""
    name = os.path.expanduser(model_name)
    try:
        with loading(model_name):
            from transformers.utils import cached_file

            commit = None
            if not os.path.isdir(name):
                # The cache keeps each commit's files in a folder that is named after it.
                commit = Path(cached_file(name, "config.json", revision=revision)).parent.name
            elif revision is not None:
                raise ConfigurationError(f"`revision` is for a model on the hub, but '{model_name}' is a folder.")
            return Origin(name, commit, trust_remote_code, kept)
    except ConfigurationError:
        if kept is None or trust_remote_code or not run_has_all_weights():
            raise
        return Origin(str(kept), None, False, kept)


def keep_settings(origin: Origin, further: Collection[str], folder: Path) -> None:
    """Copy the model's config, its settings for generating, and the `further` files."""
    for name in ("config.json", _GENERATION_CONFIG, *further):
        if source := origin.settings_file(name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, folder / name)


def check_quantization(origin: Origin, config: Any, pretrained: bool) -> None:
    """Refuse a quantized model by its config, since what transformers makes of one depends on the machine."""
    for _, part in configuration.parts(config):
        if not (settings := getattr(part, "quantization_config", None)):
            continue
        if not pretrained:
            del part.quantization_config
        elif not run_has_begun():  # an earlier release let some through, and their runs hold the weights
            refuse_quantized(origin.name, settings)


def build(
    origin: Origin, config: Any, auto_class: str, has_own_head: bool, reads_weights: bool, seed: int
) -> tuple[Any, set[str] | None, Unread]:
    """Return the model; the names of its tensors that start at random, `None` if all do; and its unread weights.

    `auto_class` names one of transformers' auto classes. With `has_own_head`, the files may lack the task's head.
    `seed` is for the large weights of a model that reads none.
    """

    def at_random() -> tuple[Any, None, Unread]:
        with DeferredDraws(seed) as deferred:
            model = start_at_random(origin, config, auto_class)
        return model, None, deferred.finish(model)

    if not reads_weights:
        return at_random()
    fresh: set[str] | None = None
    try:
        model, fresh, unread = _load_pretrained(origin, config, auto_class, has_own_head)
    except (ConfigurationError, OSError):
        if origin.kept is None or not run_has_all_weights():
            raise
        model, fresh, unread = at_random()  # the run's own weights replace all of these
    if origin.kept and origin.settings_file(_GENERATION_CONFIG) and model.can_generate():
        model.generation_config = type(model.generation_config).from_pretrained(origin.kept)
    return model, fresh, unread


def start_at_random(origin: Origin, config: Any, auto_class: str) -> Any:
    import transformers

    auto = getattr(transformers, auto_class)
    # For a class that it knows already, transformers would hand this option on to the constructor.
    fetches_code = type(config) not in auto._model_mapping
    pinned = {"code_revision": origin.commit} if fetches_code else {}
    return auto.from_config(config, dtype=torch.float32, trust_remote_code=origin.trust_remote_code, **pinned)


def _load_pretrained(origin: Origin, config: Any, auto_class: str, has_own_head: bool) -> tuple[Any, set[str], Unread]:
    """Return the model, the names of its randomly initialised tensors, and its unread weights.

    Its parameters may be in half precision, until `adopt_pretrained` upcasts them. All else is float32.
    """
    stored = _stored_tensors(origin)
    dtype = _main_type(stored)
    model, report, unread = _load(origin, config, auto_class, dtype)
    if dtype != torch.float32 and not _restore_precision(model, report, origin, config, auto_class, stored):
        model, report, unread = _load(origin, config, auto_class, torch.float32)
    _check_report(model, report, origin, has_own_head)

    for _, part in configuration.parts(model.config):
        part.dtype = torch.float32
    # Tables that `save_pretrained` leaves out, such as Marian's positions, are computed anew by whoever loads it.
    for name, parameter in model.named_parameters():
        if name in (model._keys_to_ignore_on_save or ()):
            parameter.requires_grad_(False)
    return model, _fresh_names(report), unread


def stored_types(origin: Origin) -> tuple[torch.dtype, frozenset[str]]:
    """Return the dtype of most of the files' weights, and the names of the tensors that have another."""
    stored = _stored_tensors(origin)
    main = _main_type(stored)
    return main, frozenset(tensor.name for tensor in stored if tensor.dtype != main)


def add_embeddings(model: Any, token_count: int | None, unread: Unread) -> set[str]:
    """Give each token that was added to the tokenizer a row. Returns the names of the parameters that have grown."""
    if token_count is None:
        return set()
    rows = configuration.text_part(model.config).vocab_size
    if token_count <= rows:
        return set()

    read_now(configuration.token_tables(model), unread)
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
    """List the tensors from the files' headers. A config's `dtype` is often not that of the weights beside it."""
    from transformers.modeling_utils import load_state_dict

    stored = []
    for file in origin.weights_files():
        try:
            meta_state = load_state_dict(file, map_location=META.type)
        except Exception as error:  # a damaged file can raise anything
            raise ConfigurationError(
                f"{file}: is truncated, corrupt, or holds more than tensors ({type(error).__name__}). "
                "Copy or download it again."
            ) from None
        if not run_has_begun():
            check_no_scales(meta_state, origin.name)
        for name, tensor in meta_state.items():
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                stored.append(_Stored(name, file, tensor.dtype, tensor.numel()))
    return stored


def _main_type(stored: list[_Stored]) -> torch.dtype:
    elements: Counter[torch.dtype] = Counter()
    for tensor in stored:
        elements[tensor.dtype] += tensor.numel
    main = max(elements, key=elements.__getitem__, default=torch.float32)
    return main if main in (torch.float16, torch.bfloat16) else torch.float32


def _load(origin: Origin, config: Any, auto_class: str, dtype: torch.dtype) -> tuple[Any, dict[str, Any], Unread]:
    import transformers

    with quietly(), DeferredCopies() as deferred:
        model, report = getattr(transformers, auto_class).from_pretrained(
            origin.name,
            config=config,
            dtype=dtype,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **origin.options,
        )
    if getattr(model, "is_quantized", False):
        refuse_quantized(origin.name, model.config.quantization_config.to_dict())
    return model, report, deferred.finish(model)


def _fresh_names(report: dict[str, Any]) -> set[str]:
    resized = [name for name, *_ in report["mismatched_keys"]]
    return {*report["missing_keys"], *resized}


def _restore_precision(
    model: Any, report: dict[str, Any], origin: Origin, config: Any, auto_class: str, stored: list[_Stored]
) -> bool:
    """Undo the rounding of a load in half precision. False if some of it can't be undone in place."""
    from transformers.modeling_utils import load_state_dict

    state = model.state_dict(keep_vars=True)
    fresh = _fresh_names(report)
    try:
        with _parameters_without_memory(), quietly():
            exact = start_at_random(origin, copy.deepcopy(config), auto_class)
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


def _check_report(model: Any, report: dict[str, Any], origin: Origin, has_own_head: bool) -> None:
    def is_new_head(key: str) -> bool:
        is_in_body = key.startswith(f"{model.base_model_prefix}.") and ".pooler." not in key
        return (has_own_head and not is_in_body) or key.startswith("pooler.")  # a bare body's is never used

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
    if (new_head := list(filter(is_new_head, missing))) and not run_has_begun():  # else the run has its own
        logger.info("%s has no weights that fit %s, which are initialised anew.", origin.name, some_of(new_head))
    if unused := sorted(report["unexpected_keys"]):
        logger.info("This task does not use its %s.", some_of(unused))


@contextmanager
def _parameters_without_memory() -> Iterator[None]:
    """Put new modules' parameters on the meta device, while their buffers stay real."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to(META), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield


@contextmanager
def quietly() -> Iterator[None]:
    """Silence transformers' warnings, such as its table of unexpected keys, which every rank would print."""
    import transformers

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
