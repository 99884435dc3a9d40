"""Making a model's dropout portable, by hooks that leave its modules and their names as they are."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from accel.checkpoint.tensors import plain_name
from accel.common.randomness import torch_generator_mark
from accel.data.order import ExampleKey
from accel.parallel.block_finding import find_blocks
from accel.parallel.dropout import passes
from accel.parallel.dropout.interception import intercepted
from accel.parallel.dropout.passes import Pass, Plan, Scope, current
from accel.parallel.dropout.places import unsplit
from accel.parallel.dropout.survey import survey
from accel.parallel.microbatches import running_keys

_DROPOUT_LAYERS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
# These draw nothing, and are most of a model's modules. They are spared the cost of hooks.
_NEVER_RANDOM = (nn.Linear, nn.LayerNorm, nn.Embedding, nn.Identity, nn.ModuleList, nn.ModuleDict)


def make_dropout_portable(model: nn.Module, seed: int, example: dict[str, Any], device: torch.device) -> None:
    """Call it on the model in training mode, before it is wrapped. `example` is a batch, and the same on every rank.

    From then on, a call of the model in training mode draws its masks from `seed` and `running_keys()`.
    """
    restore_torch_dropout(model)
    _PortableDropout(model, seed, device).start(model, example)


def restore_torch_dropout(model: nn.Module) -> None:
    _end_interrupted_calls(None)
    if (portable := _installed_on(model)) is not None:
        portable.remove()


def is_portable(model: nn.Module) -> bool:
    return _installed_on(model) is not None


def untied_modules(model: nn.Module) -> list[str]:
    """Those whose randomness has been warned of. A star stands for any number in a name."""
    portable = _installed_on(model)
    return sorted(portable.plan.untied) if portable else []


def _installed_on(model: nn.Module) -> "_PortableDropout | None":
    owners = (getattr(hook, "__self__", None) for hook in model._forward_pre_hooks.values())
    return next((owner for owner in owners if isinstance(owner, _PortableDropout)), None)


@dataclass
class _Call:
    """One of the whole model."""

    keys: tuple[ExampleKey, ...]
    contexts: ExitStack = field(default_factory=ExitStack)
    generator: object = None
    """The state of torch's at the start, if nothing should draw from it."""


_calls: list[_Call] = []
"""Those that are under way, of any model, outermost first."""


def _end_interrupted_calls(keys: tuple[ExampleKey, ...] | None) -> None:
    """An interrupt runs no hook. A call for other keys than the running ones was ended by one."""
    while _calls and _calls[-1].keys is not keys:
        _calls.pop().contexts.close()


class _PortableDropout:
    """A model without dropout gets no mode, and no hooks on its parts, until a rate rises or a pass draws after all."""

    def __init__(self, model: nn.Module, seed: int, device: torch.device) -> None:
        self.plan = Plan(seed, type(model).__name__)
        self._device = device
        # A backend may move modules later, so they are named now. A scripted one takes no hooks.
        named = [(module, plain_name(name)) for name, module in model.named_modules()]
        self._names = {module: name for module, name in named if not isinstance(module, torch.jit.ScriptModule)}
        self._blocks = [block for block in find_blocks(model) if block in self._names]
        self._zero_rates = [(module, name) for module, name in _rates_in(model) if not vars(module)[name]]

        self._model_hooks: list[RemovableHandle] = []
        self._part_hooks: list[RemovableHandle] = []
        self._is_awake = False

    def start(self, model: nn.Module, example: dict[str, Any]) -> None:
        self._wake(model)
        has_dropout = survey(model, self._names, self.plan, example, self._device)
        # The example may not reach every module.
        layers = [module for module in model.modules() if isinstance(module, _DROPOUT_LAYERS)]
        if not has_dropout and not any(layer.training and layer.p for layer in layers):
            self.remove()
        self._model_hooks = [
            model.register_forward_pre_hook(self._enter, prepend=True),
            model.register_forward_hook(self._leave, always_call=True),
        ]

    def remove(self) -> None:
        for hook in (*self._model_hooks, *self._part_hooks):
            hook.remove()
        self._model_hooks = []
        self._part_hooks = []
        self._is_awake = False

    def _wake(self, model: nn.Module) -> None:
        self._is_awake = True
        blocks = {self._names[block] for block in self._blocks}
        for module, name in self._names.items():
            if module in self._blocks:
                self._hook(module, partial(passes.enter_block, name), passes.leave_block, always_call=True)
            elif module is not model and type(module) not in _NEVER_RANDOM:
                # With `always_call`, torch.compile would guard on each hook's id, and compile every block anew.
                own_name = _within_block(name, blocks)
                self._hook(module, partial(passes.enter_module, own_name), partial(passes.leave_module, own_name))

    def _hook(self, module: nn.Module, enter: Any, leave: Any, always_call: bool = False) -> None:
        self._part_hooks.append(module.register_forward_pre_hook(enter, prepend=True))
        self._part_hooks.append(module.register_forward_hook(leave, always_call=always_call))

    @torch._disable_dynamo
    def _enter(self, model: nn.Module, inputs: Any) -> None:
        keys = running_keys()
        _end_interrupted_calls(keys)
        call = _Call(keys)
        _calls.append(call)
        if not model.training or current.forward is not None:  # a model that calls itself goes on counting
            return

        if not self._is_awake and any(vars(module).get(name) for module, name in self._zero_rates):
            self._wake(model)
        is_traced = torch.compiler.is_compiling()
        if keys and not is_traced and not self.plan.uses_generator:
            call.generator = torch_generator_mark(self._device)
        if self._is_awake:
            call.contexts.enter_context(unsplit())
            call.contexts.enter_context(intercepted(Pass(self.plan, len(keys), [Scope("", 0, is_traced)])))

    @torch._disable_dynamo
    def _leave(self, model: nn.Module, inputs: Any, output: Any) -> None:
        if not _calls:
            return
        call = _calls.pop()
        call.contexts.close()
        if call.generator is None or self.plan.uses_generator:
            return
        if torch_generator_mark(self._device) != call.generator:  # on a path that the example didn't take
            self.plan.uses_generator = True
            self.plan.warn([""])
            if not self._is_awake:
                self._wake(model)


def _rates_in(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """The attributes that look like rates of dropout, which a callback may raise."""
    for module in model.modules():
        for name, value in vars(module).items():
            is_rate = "drop" in name or (name == "p" and isinstance(module, _DROPOUT_LAYERS))
            if is_rate and type(value) in (int, float):
                yield module, name


def _within_block(name: str, blocks: set[str]) -> str:
    parts = name.split(".")
    for end in range(1, len(parts) + 1):
        if ".".join(parts[:end]) in blocks:
            return ".".join(parts[end:])
    return name
