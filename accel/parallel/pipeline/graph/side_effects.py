"""What a forward pass may do that an exported graph would lose in silence.

A graph has the operations on tensors, and nothing else: no backward function or hook of the model's own, no draw from
Python's generator, no assignment to an attribute. While the model is captured, each of these is watched for, and is
either put in a form that the graph keeps, or refused with the line that did it.
"""

import random
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointFunction

from accel.common.errors import ConfigurationError

OTHER_BACKENDS = "The other backends, such as 'torch_fsdp', run a model as it is."

_ABSENT = object()
_SCALARS = (bool, int, float, str, type(None))


@dataclass(frozen=True)
class Attribute:
    """A plain attribute of a module that the forward pass read. Its value is a constant of the graph."""

    module: nn.Module
    name: str
    value: Any

    @staticmethod
    def of(module: nn.Module, name: str) -> "Attribute":
        value = vars(module).get(name, _ABSENT)
        return Attribute(module, name, list(value) if isinstance(value, list) else value)

    @property
    def is_unchanged(self) -> bool:
        now = vars(self.module).get(self.name, _ABSENT)
        if now is self.value:
            return True
        if torch.is_tensor(now) and torch.is_tensor(self.value):
            return _share_memory(now, self.value)
        return _is_plain(now) and _is_plain(self.value) and now == self.value


def refusal(cause: str, frames: traceback.StackSummary, advice: str = "") -> ConfigurationError:
    """An error that names the model's own line among `frames`."""
    libraries = (str(Path(torch.__file__).parent), str(Path(__file__).parent), "<")
    own = [frame for frame in frames if not frame.filename.startswith(libraries)]
    place = f"{own[-1].filename}:{own[-1].lineno}: `{own[-1].line}`" if own else "model"
    way_out = f"{advice} {OTHER_BACKENDS}".lstrip()
    return ConfigurationError(f"{place}: the pipeline can't capture this as a graph: {cause}\n{way_out}")


@contextmanager
def watched(model: nn.Module) -> Iterator[list[Attribute]]:
    """For one forward pass under export. When it is over, the list has the attributes that it read."""
    with (
        _no_plain_random_draws(),
        _no_custom_backward(),
        _data_as_detach(),
        _inference_as_no_grad(),
        _no_new_state(model),
        _attributes_read(model) as attributes,
    ):
        yield attributes


@contextmanager
def _no_plain_random_draws() -> Iterator[None]:
    def generators() -> tuple[Any, ...]:
        _, words, *position = np.random.get_state()
        return random.getstate(), np.asarray(words).tobytes(), position

    before = generators()
    yield
    if generators() != before:
        raise ConfigurationError(
            "model: forward draws from Python's or NumPy's random generator, and the pipeline's graph would "
            "repeat one draw for ever. Draw with torch.rand and select with torch.where, or choose another backend."
        )


@contextmanager
def _no_custom_backward() -> Iterator[None]:
    """Export keeps only the forward half of an autograd function, and no hook, so the gradient would be wrong."""
    apply = vars(torch.autograd.Function)["apply"].__func__

    def checked_apply(function: type, *args: Any, **kwargs: Any) -> Any:
        if function is CheckpointFunction:  # it only saves memory, and the planner decides on recomputation
            forward, _preserves_randomness, *inputs = args
            return forward(*inputs)
        if not function.__module__.startswith("torch._"):  # export knows the backward pass of its own
            _refuse(f"the backward pass of {function.__name__} would be lost.")
        return apply(function, *args, **kwargs)

    with (
        replaced(torch.autograd.Function, "apply", classmethod(checked_apply)),
        replaced(torch.Tensor, "register_hook", partial(_refuse, "the hook on this gradient would be lost.")),
        replaced(torch.autograd, "grad", partial(_refuse, "a gradient can't be taken across stages in mid-pass.")),
    ):
        yield


@contextmanager
def _data_as_detach() -> Iterator[None]:
    """Export takes `tensor.data` for a constant with no values. It follows `detach`, which means the same."""

    def assign(tensor: torch.Tensor, value: torch.Tensor) -> None:
        if not _share_memory(tensor, value):
            _refuse("an assignment to `.data` would be lost. Update the tensor in place, with copy_.")

    with replaced(torch.Tensor, "data", property(lambda tensor: tensor.detach(), assign)):
        yield


@contextmanager
def _inference_as_no_grad() -> Iterator[None]:
    """Export doesn't see `torch.inference_mode`, so a gradient would go back into such a block. It sees `no_grad`."""
    switches: list[torch.set_grad_enabled] = []

    def enter(block: torch.inference_mode) -> None:
        switches.append(torch.set_grad_enabled(not block.mode))

    def leave(block: torch.inference_mode, *error: Any) -> None:
        switches.pop().__exit__(*error)

    with replaced(torch.inference_mode, "__enter__", enter), replaced(torch.inference_mode, "__exit__", leave):
        yield


@contextmanager
def _no_new_state(model: nn.Module) -> Iterator[None]:
    """A graph can update a buffer in place, but can't put another tensor in its place."""

    def state() -> dict[str, torch.Tensor]:
        return dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))

    before = state()
    yield
    for name, tensor in state().items():
        if name in before and not _share_memory(tensor, before[name]):
            raise ConfigurationError(
                f"model: forward assigns a new tensor to '{name}', which the pipeline's graph would not repeat. "
                f"Update it in place, with copy_. {OTHER_BACKENDS}"
            )


@contextmanager
def _attributes_read(model: nn.Module) -> Iterator[list[Attribute]]:
    """An attribute that the pass reads and then changes, such as a count of steps, would stand still."""
    # Export may put a proxy in a module's place, which shares the module's `__dict__`.
    paths = {id(vars(module)): path for path, module in model.named_modules()}
    unread = {
        (id(vars(module)), name): Attribute.of(module, name)
        for module in model.modules()
        for name, value in vars(module).items()
        if name != "training" and (_is_plain(value) or torch.is_tensor(value))  # each mode has its own graph
    }
    names = {name for _, name in unread}
    read: list[Attribute] = []

    def get_attribute(module: nn.Module, name: str) -> Any:
        if name in names:
            attribute = unread.pop((id(vars(module)), name), None)
            if attribute and attribute.is_unchanged:  # otherwise the pass has only read what it wrote itself
                read.append(attribute)
        return object.__getattribute__(module, name)

    with replaced(nn.Module, "__getattribute__", get_attribute):
        yield read

    for attribute in read:
        is_empty_cache = attribute.value is None or (isinstance(attribute.value, list) and not attribute.value)
        if not is_empty_cache and not attribute.is_unchanged:
            name = f"{paths[id(vars(attribute.module))]}.{attribute.name}".lstrip(".")
            raise ConfigurationError(
                f"model: forward reads the attribute '{name}' and then changes it, and the pipeline's graph would "
                f"keep its first value for ever. Make it a buffer and update that in place. {OTHER_BACKENDS}"
            )


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Give a class or a module another attribute for a while."""
    original = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if original is _ABSENT:  # it was inherited
            delattr(owner, name)
        else:
            setattr(owner, name, original)


def _refuse(cause: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise refusal(cause, traceback.extract_stack())


def _is_plain(value: Any) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(item, _SCALARS) for item in items)


def _share_memory(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    """Under export, even a `to` that changes nothing gives a new object."""
    if tensor is other:
        return True
    are_dense = tensor.layout == other.layout == torch.strided
    return are_dense and tensor.untyped_storage() is other.untyped_storage()
