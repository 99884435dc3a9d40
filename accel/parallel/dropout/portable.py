"""Making a model's dropout portable, by hooks that leave its modules and their names as they are."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn
from torch.autograd.forward_ad import _set_fwd_grad_enabled
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils.hooks import RemovableHandle

from accel.checkpoint.tensors import plain_name
from accel.common import devices
from accel.common.randomness import (
    derive_seed,
    plain_generators_mark,
    preserved_randomness,
    seed_all,
    torch_generator_mark,
)
from accel.data.microbatches import as_packed, first_dimension, running, running_keys, to_device
from accel.data.order import ExampleKey
from accel.parallel.dropout import passes
from accel.parallel.dropout.attention import ATTENTIONS
from accel.parallel.dropout.functional import DRAWS, DROPOUTS
from accel.parallel.dropout.passes import Layout, Pass, Plan, Scope, Site, current
from accel.parallel.dropout.places import arrangement, as_now, unsplit
from accel.transforms.module_state import overridden
from accel.transforms.patching import find_blocks
from accel.transforms.probe import probing, proxy_weights

logger = logging.getLogger(__name__)


# Replacing torch's dropout with the portable one, in a forward pass and in its recomputation.
#
# A `TorchFunctionMode` sees each torch call. Recomputation happens in the backward pass, when the mode is gone and, on
# a device, in another thread. So while a pass runs, whatever is given to `torch.utils.checkpoint` is wrapped in a
# function that restores the mode, the counts of draws, the example keys and the token positions.


_REPLACEMENTS = DROPOUTS | ATTENTIONS | DRAWS

_REENTRANT = torch.utils.checkpoint.CheckpointFunction
_NOT_REENTRANT = torch.utils.checkpoint._checkpoint_without_reentrant_generator


class _Mode(TorchFunctionMode):
    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = _REPLACEMENTS[function](*args, **kwargs) if function in _REPLACEMENTS else None
        if result is None:
            result = function(*args, **kwargs)
        if not torch.compiler.is_compiling() and current.forward is not None:
            passes.follow(current.forward, function, args, result)
        return result


@contextmanager
def _intercepted(forward: Pass) -> Iterator[None]:
    replaced: dict[tuple[Any, str], Any] = {
        (current, "forward"): forward,
        (torch.utils.checkpoint, "CheckpointFunction"): SimpleNamespace(apply=_checkpoint_reentrant),
        (torch.utils.checkpoint, "_checkpoint_without_reentrant_generator"): _checkpoint_not_reentrant,
    }
    with overridden(replaced), _Mode():
        yield


def _checkpoint_not_reentrant(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Wrap `function` for recomputation only: torch makes the first call itself."""
    return _NOT_REENTRANT(_repeat_of(function, args), *args, **kwargs)


def _checkpoint_reentrant(function: Callable[..., Any], *args: Any) -> Any:
    repeat = _repeat_of(function, args)
    is_repeat = False

    def run(*inputs: Any) -> Any:
        nonlocal is_repeat
        with _set_fwd_grad_enabled(True):  # or else `pass_for` would take this for any other autograd function
            if is_repeat:
                return repeat(*inputs)
            is_repeat = True
            return function(*inputs)

    return _REENTRANT.apply(run, *args)


def _repeat_of(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Callable[..., Any]:
    """Wrap `function` to run later in the present state. `arguments` are torch's options, then the function's own."""
    if current.forward is None:
        return function
    start = current.forward.copy()
    keys = running_keys()
    arranged = as_now()
    gathers = [passes.gather_of(argument) for argument in arguments]

    def repeat(*inputs: Any, **keywords: Any) -> Any:
        for tensor, gather in zip(reversed(inputs), reversed(gathers), strict=False):
            passes.mark(tensor, gather)  # torch may have detached it
        with running(keys), arranged(), _intercepted(start.copy()):
            return function(*inputs, **keywords)

    return repeat


# Probing a model before training for the batch dimension of each dropout's input, and for other randomness.
#
# One shape can't tell: with as many rows as tokens, (rows, length) looks like (length, rows). So the model is run on
# two batches with different numbers of rows, and the axis that grows is the batch dimension. Where that axis has
# several entries for each row, the values show their order, since both batches start with the same row. Nothing is
# dropped in these passes, so a module during which a generator advances has randomness of another kind.
#
# The passes use random proxy weights, which take next to no memory. A sharding backend has no real ones yet, and every
# backend must come to the same result.


@dataclass(frozen=True)
class _Observation:
    shape: list[int]
    rows: int
    profiles: list[torch.Tensor]
    """For each of the first two axes, the sum of squares at each index along it."""


def _probe_dropout(
    model: nn.Module, names: Mapping[nn.Module, str], plan: Plan, example: dict[str, Any], device: torch.device
) -> bool:
    """Fill in the plan's layouts and its untied modules. Returns whether the model may have dropout."""
    # On padded rows in float32, a GPU's attention may hold all scores, which for a long row don't fit.
    example = model.trial_batch(example) if hasattr(model, "trial_batch") else example  # type: ignore[operator]

    def run(rows: int) -> _DropoutProbe:
        probe = _DropoutProbe(plan, device, rows)
        probe.run(model, names, example)
        return probe

    # Shuffling a single row, as mixup would, draws nothing. But two may be more than the limit on tokens allows.
    first = run(2 if first_dimension(example) > 1 else 1)
    if first.is_complete and not first.has_dropout:
        plan.note_untied(first.random_modules)
        return False

    fewer, more = (run(1), first) if first_dimension(example) > 1 else (first, run(2))
    if not fewer.is_complete or fewer.dimensions() != more.dimensions():  # a single row may be refused, or squeezed
        fewer = more
        more = run(3)

    for site, observation in more.observations.items():
        if site in fewer.observations:
            plan.layouts[site] = _layout(fewer.observations[site], observation)
    rowless = [site.module for site, layout in plan.layouts.items() if layout.axis is None]
    plan.note_untied([*more.random_modules, *rowless])
    return more.has_dropout or not more.is_complete


def _layout(fewer: _Observation, more: _Observation) -> Layout:
    dimensions = len(more.shape)
    if len(fewer.shape) != dimensions:
        return Layout(dimensions, None)
    grown = [axis for axis in range(dimensions) if fewer.shape[axis] != more.shape[axis]]
    if len(grown) != 1:
        return Layout(dimensions, None)
    (axis,) = grown
    if fewer.shape[axis] * more.rows != more.shape[axis] * fewer.rows:
        return Layout(dimensions, None)
    is_merged = more.shape[axis] != more.rows
    return Layout(dimensions, axis, is_merged, is_merged and _is_interleaved(fewer, more, axis))


def _is_interleaved(fewer: _Observation, more: _Observation, axis: int) -> bool:
    """Whether the first row is clearly more alike in both if the axis is (entries, rows) than if (rows, entries)."""
    if axis >= len(more.profiles) or more.shape[axis] % more.rows or fewer.shape[axis] % fewer.rows:
        return False
    apart = fewer.profiles[axis].view(fewer.rows, -1)[0] - more.profiles[axis].view(more.rows, -1)[0]
    interleaved = fewer.profiles[axis][:: fewer.rows] - more.profiles[axis][:: more.rows]
    return bool(interleaved.abs().sum() < apart.abs().sum() / 2)


class _DropoutProbe:
    """One probing forward pass, which changes nothing."""

    def __init__(self, plan: Plan, device: torch.device, rows: int) -> None:
        self.observations: dict[Site, _Observation] = {}
        self.random_modules: list[str] = []
        self.has_dropout = False
        self.is_complete = False

        self._plan = plan
        self._device = device
        self._rows = rows
        self._running: list[tuple[nn.Module, str]] = []
        self._mark: object = None

    def run(self, model: nn.Module, names: Mapping[nn.Module, str], example: dict[str, Any]) -> None:
        with ExitStack() as contexts:
            for module, name in names.items():
                contexts.enter_context(module.register_forward_pre_hook(partial(self._enter, name), prepend=True))
                contexts.enter_context(module.register_forward_hook(self._leave, always_call=True))
            contexts.enter_context(probing(model, self._device))
            contexts.enter_context(proxy_weights(model, self._device))

            start = torch_generator_mark(self._device)
            self._mark = self._generators()
            forward = Pass(self._plan, self._rows, [Scope("", 0, is_traced=False)], observer=self)
            try:
                # The rows stay apart, to be found. The head still runs in chunks, as a long row's logits may not fit.
                batch = to_device(as_packed(model, _variations(example, self._rows), join=False), self._device)
                with _intercepted(forward):
                    model(**batch)
                self.is_complete = True
            except Exception as error:  # a real fault comes again in the first step
                if devices.memory_failure(error) and self._rows <= first_dimension(example):
                    raise  # the run goes on with a smaller example, and must not with half of the findings
                logger.debug("The pass that looks for the model's dropout ended early: %r", error)
            self._plan.uses_generator |= torch_generator_mark(self._device) != start

    def dimensions(self) -> dict[Site, int]:
        return {site: len(observation.shape) for site, observation in self.observations.items()}

    def see(self, site: Site, tensor: torch.Tensor, shape: list[int]) -> None:
        self.has_dropout = True
        self._plan.drops_picked_tokens |= site.draw < 0
        tokens = arrangement.tokens
        is_per_token = tokens is not None and (tokens.positions is not None or tokens.rows.shape[1] > 1)
        if site.draw < 0 or is_per_token:  # its tokens are known without a layout
            return
        rows = self._rows if tokens is None else len(tokens.rows)
        profiles = [_profile(tensor, axis) for axis in range(min(tensor.ndim, 2))] if tensor.numel() else []
        self.observations[site] = _Observation(shape, rows, profiles)

    def see_draw_of_step(self) -> None:
        if self._running and _skips_no_layer(self._running[-1][0]):
            self._plan.uses_generator = True  # where nothing else is random, it is left to torch
        else:
            self.has_dropout = True

    def _enter(self, name: str, module: nn.Module, *_: Any) -> None:
        self._note_draws()
        self._running.append((module, name))

    def _leave(self, *_: Any) -> None:
        self._note_draws()
        del self._running[-1:]

    def _generators(self) -> object:
        return torch_generator_mark(self._device), plain_generators_mark()

    def _note_draws(self) -> None:
        mark = self._generators()
        if mark != self._mark and self._running:
            module, name = self._running[-1]
            if not _skips_no_layer(module):
                self.random_modules.append(name)
        self._mark = mark


def _skips_no_layer(module: nn.Module) -> bool:
    """Whether the module's layerdrop rate is 0. transformers draws for layerdrop even then."""
    return getattr(module, "layerdrop", getattr(getattr(module, "config", None), "layerdrop", None)) == 0


def _profile(tensor: torch.Tensor, axis: int) -> torch.Tensor:
    squares = tensor.abs().float().square()  # the weights of attention all have the same sum
    return squares.movedim(axis, 0).reshape(tensor.shape[axis], -1).sum(1).nan_to_num(0, 0, 0)


def _variations(batch: dict[str, Any], count: int) -> dict[str, Any]:
    """Make `count` rows from the batch's first, each rolled by one more token. A batch may have only one row."""
    rows = first_dimension(batch)

    def varied(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.ndim or len(tensor) != rows:
            return tensor
        return torch.cat([tensor[:1].roll(turns, 1) if tensor.ndim > 1 else tensor[:1] for turns in range(count)])

    def field(value: Any) -> Any:
        if isinstance(value, list) and len(value) == rows:
            return value[:1] * count
        return tree_map_only(torch.Tensor, varied, value)

    return {name: field(value) for name, value in batch.items()}


# The hooks.


_DROPOUT_LAYERS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
# These draw nothing, and are most of a model's modules. They are spared the cost of hooks.
_NEVER_RANDOM = (nn.Linear, nn.LayerNorm, nn.Embedding, nn.Identity, nn.ModuleList, nn.ModuleDict)


def make_dropout_portable(
    model: nn.Module, seed: int, example: dict[str, Any], device: torch.device, step_rows: int = 1
) -> None:
    """Install the hooks on an unwrapped model in training mode. `example` is a batch, the same on every rank.

    From then on, a call of the model in training mode draws its masks from `seed` and `running_keys()`.
    """
    restore_torch_dropout(model)
    _PortableDropout(model, seed, device, step_rows).start(model, example)


def restore_torch_dropout(model: nn.Module) -> None:
    _end_interrupted_calls(None)
    if (portable := _installed_on(model)) is not None:
        portable.remove()


def is_portable(model: nn.Module) -> bool:
    return _installed_on(model) is not None


def drops_picked_tokens(model: nn.Module) -> bool:
    portable = _installed_on(model)
    return portable is not None and portable.plan.drops_picked_tokens


def untied_modules(model: nn.Module) -> list[str]:
    """Return the modules whose randomness can't be tied to an example by a hash. `*` stands for any number."""
    portable = _installed_on(model)
    return sorted(portable.plan.untied) if portable else []


def seed_each_row(model: nn.Module) -> None:
    """From now on, all that a pass over a single row draws depends on that example alone."""
    if (portable := _installed_on(model)) is not None:
        portable.plan.seeds_each_row = True


def _installed_on(model: nn.Module) -> "_PortableDropout | None":
    owners = (getattr(hook, "__self__", None) for hook in model._forward_pre_hooks.values())
    return next((owner for owner in owners if isinstance(owner, _PortableDropout)), None)


@dataclass
class _Call:
    """One call of the whole model."""

    keys: tuple[ExampleKey, ...]
    contexts: ExitStack = field(default_factory=ExitStack)
    generator: object = None
    """The state of torch's generator at the start, if nothing should draw from it."""


_calls: list[_Call] = []
"""The calls in progress, of any model, outermost first."""


def _end_interrupted_calls(keys: tuple[ExampleKey, ...] | None) -> None:
    """Clean up calls that an interrupt ended without running their hooks: those with other keys than `keys`."""
    while _calls and _calls[-1].keys is not keys:
        _calls.pop().contexts.close()


class _PortableDropout:
    """A model without dropout gets no mode, and no hooks on its parts, until a rate rises or a pass draws after all."""

    def __init__(self, model: nn.Module, seed: int, device: torch.device, step_rows: int) -> None:
        self.plan = Plan(seed, type(model).__name__, step_rows)
        self._device = device
        # A backend may move modules later, so they are named now. A scripted one takes no hooks.
        named = [(module, plain_name(name)) for name, module in model.named_modules()]
        self._names = {module: name for module, name in named if not isinstance(module, torch.jit.ScriptModule)}
        self._blocks = [block for block in find_blocks(model) if block in self._names]
        self._zero_rates = [(module, name) for module, name in _rates_in(model) if not vars(module)[name]]

        self._hooks: list[RemovableHandle] = []
        self._is_awake = False

    def start(self, model: nn.Module, example: dict[str, Any]) -> None:
        self._wake(model)
        has_dropout = _probe_dropout(model, self._names, self.plan, example, self._device)
        # The example may not reach every module.
        layers = [module for module in model.modules() if isinstance(module, _DROPOUT_LAYERS)]
        if not has_dropout and not any(layer.training and layer.p for layer in layers):
            self.remove()
        self._hooks += [
            model.register_forward_pre_hook(self._enter, prepend=True),
            model.register_forward_hook(self._leave, always_call=True),
        ]

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._hooks = []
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
        self._hooks.append(module.register_forward_pre_hook(enter, prepend=True))
        self._hooks.append(module.register_forward_hook(leave, always_call=always_call))

    @torch._disable_dynamo
    def _enter(self, model: nn.Module, inputs: Any) -> None:
        keys = running_keys()
        _end_interrupted_calls(keys)
        call = _Call(keys)
        _calls.append(call)
        if not model.training or current.forward is not None:  # a model that calls itself goes on counting
            return
        if devices.is_planning_for_accelerator():  # as in a dry run, which has no such hooks; the memory is the same
            return

        if not self._is_awake and any(vars(module).get(name) for module, name in self._zero_rates):
            self._wake(model)
        is_traced = torch.compiler.is_compiling()
        if self.plan.seeds_each_row and len(keys) == 1 and not is_traced:
            call.contexts.enter_context(preserved_randomness(self._device))
            seed_all(derive_seed(self.plan.seed, *keys[0]))
        elif keys and not is_traced and not self.plan.uses_generator:
            call.generator = torch_generator_mark(self._device)
        if self._is_awake:
            call.contexts.enter_context(unsplit())
            call.contexts.enter_context(_intercepted(Pass(self.plan, len(keys), [Scope("", 0, is_traced)])))

    @torch._disable_dynamo
    def _leave(self, model: nn.Module, inputs: Any, output: Any) -> None:
        if not _calls:
            return
        call = _calls.pop()
        call.contexts.close()
        if call.generator is None or self.plan.uses_generator:
            return
        if torch_generator_mark(self._device) != call.generator:  # on a path that the example didn't take
            self.plan.note_generator("")
            if not self._is_awake:
                self._wake(model)


def _rates_in(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """Yield the attributes that look like dropout rates, which a callback may raise."""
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
