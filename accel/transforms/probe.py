"""The probe: a forward pass, before training, that changes nothing and shows what the model does.

Every such pass runs within `probing`. `Probe` watches one for the `ModelFacts` that backends need. It tracks which
storages belong to a parameter and which were computed from the batch. It copies parameters to the device one use at a
time, so that the model need not fit there, and redirects every write to a parameter to a copy. If the pass draws single
random numbers, it is repeated with other draws, to see whether they decide which blocks run (layerdrop).
"""

import logging
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from accel.checkpoint.tensors import is_shape_only, plain_name
from accel.common import compilation, devices, nf4
from accel.common.errors import ConfigurationError, some_of
from accel.common.randomness import plain_generators_mark, preserved_randomness, seeded
from accel.data.microbatches import as_packed, tensors_in, to_device
from accel.transforms.module_state import attributes_kept

logger = logging.getLogger(__name__)

# More calls of a block than this are taken for a loop over the input. Ranks with other sequence lengths would then
# all-gather its weights unequally often.
MOST_CALLS = 4
# Whatever rate a model compares a uniform draw with, these two fall on either side of it.
_HIGH_DRAW = 1 - 1e-6
_LOW_DRAW = 1e-6
# Python's and NumPy's draws can't be dictated, so this many other seeds are tried.
_OTHER_SEEDS = 6

_ALIGNMENT = 8  # elements: 16 bytes of a half type

METADATA = {
    "shape", "dtype", "device", "layout", "ndim", "nbytes", "requires_grad", "is_leaf", "grad", "grad_fn", "is_meta",
    "is_sparse", "is_nested", "size", "numel", "nelement", "dim", "element_size", "is_floating_point", "is_complex",
    "__len__", "__hash__",
}  # fmt: skip
"""What can be asked of a tensor that has no values."""
_NEED_A_GRAPH = {"register_hook", "retain_grad", "backward"}
_CHANGES_NO_VALUE = {"detach_", "share_memory_"}
_WRITING_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"}

SKIPPED_AT_RANDOM = "they are skipped at random (layerdrop)"
RENORMALISED = "an embedding's max_norm rescales the rows that a batch uses"
FROM_THE_BATCH = "its new values depend on the batch"


@contextmanager
def probing(model: nn.Module, device: torch.device, seed: int = 0) -> Iterator[None]:
    """Run passes eagerly, in full precision and without gradients, and then restore the modules' state and the RNGs."""
    with ExitStack() as contexts:
        if (precision := torch.get_float32_matmul_precision()) != "highest":
            contexts.callback(torch.set_float32_matmul_precision, precision)
            torch.set_float32_matmul_precision("highest")
        contexts.enter_context(compilation.fusing(None))
        contexts.enter_context(preserved_randomness(device))
        contexts.enter_context(seeded(seed))
        contexts.enter_context(attributes_kept(model))
        contexts.enter_context(warnings.catch_warnings(action="ignore"))
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield


def function_name(function: Any) -> str:
    """Name a function that a `TorchFunctionMode` sees. Reading an attribute arrives as its descriptor's `__get__`."""
    if function is torch.autograd.grad:  # and not the attribute
        return "autograd.grad"
    name: str = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", name) if name == "__get__" else name.partition(".")[0]


def sets_requires_grad(function: Any) -> bool:
    name = function_name(function)
    return name == "requires_grad_" or (name == "__set__" and function.__self__.__name__ == "requires_grad")


def needs_no_values(function: Any) -> bool:
    """Return whether a torch function only reads a tensor's shape or type, or freezes it."""
    return function_name(function) in METADATA or sets_requires_grad(function)


# Proxy weights. A sharding backend has no real ones yet, and every backend must come to the same result.


@contextmanager
def proxy_weights(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Give the model random weights that take next to no memory. Buffers keep their values, on the device."""
    tables: list[dict[str, Any]] = [table for m in model.modules() for table in (m._parameters, m._buffers)]
    places = [(table, key, tensor) for table in tables for key, tensor in table.items() if tensor is not None]
    proxies: dict[int, torch.Tensor] = {}  # tied tensors share one
    matrices: dict[tuple[torch.Size, torch.dtype], torch.Tensor] = {}
    # These passes are in float32, and a layer's frozen experts might not fit if they were all upcast at once.
    experts: list[Any] = list(filter(_holds_downcast_experts, model.modules()))
    for weight in (weight for module in experts for weight in module.parameters(recurse=False)):
        upcast = torch.empty(nf4.weight_shape(weight), dtype=torch.float32, device=devices.META)
        proxies[id(weight)] = _proxy_weight(upcast.requires_grad_(weight.requires_grad), device, matrices)
    kernels = [(module.config, module.config._experts_implementation) for module in experts]
    try:
        for table, key, tensor in places:
            if id(tensor) not in proxies:
                is_weight = isinstance(tensor, nn.Parameter)
                proxies[id(tensor)] = _proxy_weight(tensor, device, matrices) if is_weight else tensor.to(device)
            table[key] = proxies[id(tensor)]
        for config, _ in kernels:
            config._experts_implementation = "eager"  # the grouped kernel is for half precision
        yield
    finally:
        for config, kernel in kernels:
            config._experts_implementation = kernel
        for table, key, tensor in places:
            table[key] = tensor


def _holds_downcast_experts(module: Any) -> bool:
    is_experts = {"num_experts", "cast_names", "config"} <= vars(module).keys()
    return is_experts and any(weight.dtype != torch.float32 for weight in module.parameters(recurse=False))


def _proxy_weight(
    parameter: torch.Tensor, device: torch.device, matrices: dict[tuple[torch.Size, torch.dtype], torch.Tensor]
) -> nn.Parameter:
    """Make a random weight as an overlapping strided view. 3-D stacks of matrices share storage via `matrices`."""
    shape = parameter.shape

    def drawn(count: int) -> torch.Tensor:
        return (torch.randn(count) * max(shape[1:].numel(), 1) ** -0.5).to(device, parameter.dtype)

    if nf4.is_packed(parameter):  # each row begins one block after the row before it
        scales = torch.full([sum(shape)], nf4.weight_shape(parameter)[-1] ** -0.5, dtype=torch.float32)
        blocks = nf4.with_scales(torch.randint(256, [len(scales) * nf4.BLOCK // 2], dtype=nf4.PACKED), scales)
        stride = [nf4.BLOCK_BYTES] * (len(shape) - 1) + [1]
        return nn.Parameter(blocks.to(device).as_strided(shape, stride), requires_grad=False)
    if len(shape) != 3:
        return nn.Parameter(drawn(sum(shape) + 1).as_strided(shape, [1] * len(shape)), parameter.requires_grad)
    # The experts' `grouped_mm` refuses rows that overlap. So whole matrices do, and all layers share them.
    if (key := (shape, parameter.dtype)) not in matrices:
        matrices[key] = drawn(shape[1] * shape[2] + _ALIGNMENT * shape[0])
    return nn.Parameter(matrices[key].as_strided(shape, [_ALIGNMENT, shape[2], 1]), parameter.requires_grad)


# What a pass does with the parameters and the blocks.


@dataclass
class ModelFacts:
    """Parameters are listed by their names, and blocks by their paths."""

    written: list[str] = field(default_factory=list)
    """Parameters that the forward pass changes."""
    written_by_batch: dict[str, str] = field(default_factory=dict)
    """Those of `written` whose new values depend on the batch, each with the reason."""
    sparse: list[str] = field(default_factory=list)
    """Parameters that get sparse gradients."""
    scaled_by_frequency: list[str] = field(default_factory=list)
    """Embeddings whose gradient is divided by how often the batch has each token."""
    obstacles: dict[str, str] = field(default_factory=dict)
    """For each block that can't be its own FSDP unit, the reason."""


def find_model_facts(
    model: nn.Module,
    example: dict[str, Any] | None,
    device: torch.device,
    blocks: Mapping[str, nn.Module] | None = None,
) -> ModelFacts:
    """Probe forward passes on `example`. Without one, report only what the model's embedding layers declare."""
    probe = Probe(model, device, blocks)
    if example is None:
        return probe.facts

    batch = to_device(as_packed(model, example), device)
    calls = [probe.count_calls(batch, _HIGH_DRAW, seed=0)]
    if blocks and probe.has_drawn_from_torch:
        calls.append(probe.count_calls(batch, _LOW_DRAW, seed=0))
    if blocks and probe.has_drawn_elsewhere:
        calls += [probe.count_calls(batch, _HIGH_DRAW, seed) for seed in range(1, 1 + _OTHER_SEEDS)]

    finished = [counts for counts in calls if counts is not None]
    for path in blocks or {}:
        if len({counts[path] for counts in finished}) > 1:
            probe.facts.obstacles[path] = SKIPPED_AT_RANDOM
    return probe.facts


class Probe(TorchFunctionMode):
    def __init__(self, model: nn.Module, device: torch.device, blocks: Mapping[str, nn.Module] | None = None) -> None:
        super().__init__()
        blocks = blocks or {}
        self.facts = ModelFacts()
        self.has_drawn_from_torch = False
        self.has_drawn_elsewhere = False

        self._model = model
        self._device = device
        self._paths = {block: path for path, block in blocks.items()}
        self._names: dict[torch.Tensor, str] = {p: plain_name(name) for name, p in model.named_parameters()}
        self._blocks_of: dict[torch.Tensor, set[str]] = defaultdict(set)
        for path, block in blocks.items():
            for parameter in block.parameters():
                self._blocks_of[parameter].add(path)

        self._draw = _HIGH_DRAW
        self._running: set[str] = set()
        self._calls = Counter[str]()
        self._of_parameters: WeakKeyDictionary[torch.UntypedStorage, str] = WeakKeyDictionary()
        self._of_the_batch: WeakSet[torch.UntypedStorage] = WeakSet()

        matrices: dict[tuple[torch.Size, torch.dtype], torch.Tensor] = {}
        with seeded(0), torch._C.DisableTorchFunctionSubclass():  # a deferred parameter refuses to show its strides
            deferred = list(filter(is_shape_only, self._names))
            self._proxies = {weight: _proxy_weight(weight, device, matrices) for weight in deferred}
        for module in model.modules():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                self._note_embedding(module._parameters.get("weight"), vars(module))

    @contextmanager
    def watching(self, seed: int = 0) -> Iterator[None]:
        """Probe the passes that run in this context."""
        with probing(self._model, self._device, seed):
            before = plain_generators_mark()
            with self:
                yield
            self.has_drawn_elsewhere |= plain_generators_mark() != before

    def run(self, batch: dict[str, Any]) -> Any:
        """Call the model, while `watching`."""
        self._of_the_batch.update(_memory_in(batch))
        return self._model(**batch)

    def count_calls(self, batch: dict[str, Any], draw: float, seed: int) -> Counter[str] | None:
        """Run one pass, and return how often it calls each block; `None` if it raises."""
        self._draw = draw
        self._running = set()
        self._calls = Counter()
        with ExitStack() as hooks:
            for block in self._paths:
                hooks.enter_context(block.register_forward_pre_hook(self._enter, prepend=True))
                hooks.enter_context(block.register_forward_hook(self._leave))
            try:
                with self.watching(seed):
                    self.run(batch)
            except Exception as error:  # some weights are proxies here; a real fault recurs in the first step
                if devices.memory_failure(error):
                    raise  # the run goes on with a smaller example, and must not with half of the facts
                logger.debug("The pass that watches the model ended early: %r", error)
                return None
        return self._calls

    def _note_embedding(self, weight: torch.Tensor | None, options: Mapping[str, Any]) -> None:
        if weight is None or (name := self._name_of(weight)) is None:
            return
        if options.get("max_norm") is not None:
            self._note_write(name, RENORMALISED)
        if options.get("sparse") and weight.requires_grad:
            _add(self.facts.sparse, name)
        if options.get("scale_grad_by_freq") and weight.requires_grad:
            _add(self.facts.scaled_by_frequency, name)

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = function_name(function)
        parameters = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, nn.Parameter)]
        uses_batch = any(memory in self._of_the_batch for memory in _memory_in((args, kwargs)))

        if sets_requires_grad(function):
            return function(*args, **kwargs)  # peft does so to turn adapters off and on; it needs no values
        if function is torch.autograd.grad:
            return tuple(map(torch.zeros_like, args[1]))
        if name in _NEED_A_GRAPH:
            return None
        if name == "__set__" and args[0] in self._names:
            self._note_assignment(function, args[0], args[1], uses_batch)
            return None
        if function in (F.embedding, F.embedding_bag):
            self._note_embedding(args[1], kwargs)
            kwargs = kwargs | {"max_norm": None}
        elif kwargs.get("sparse_grad") and args and args[0] in self._names:
            _add(self.facts.sparse, self._names[args[0]])

        if parameters:
            args, kwargs = tree_map_only(nn.Parameter, partial(self._values_for, name), (args, kwargs))
        args, kwargs = self._redirect_writes(name, args, kwargs, uses_batch)
        result = function(*args, **kwargs)

        if uses_batch:
            # `weight.type_as(hidden)` has an argument from the batch, yet gives back the weight.
            computed = _memory_in(args[0] if name == "__setitem__" else result)
            self._of_the_batch.update(memory for memory in computed if memory not in self._of_parameters)
        if name in ("rand", "uniform_") and result.dim() <= 1:
            self.has_drawn_from_torch = True
            result.fill_(self._draw)
        if not isinstance(result, torch.dtype | torch.device | bool):  # a shard gives the same answers to these
            for parameter in parameters:
                for path in self._blocks_of[parameter] - self._running:
                    self.facts.obstacles[path] = "their parameters are used outside their own call"
        return result

    def _values_for(self, function: str, parameter: nn.Parameter) -> torch.Tensor:
        on_device = self._proxies.get(parameter, parameter).to(self._device)
        if parameter in self._proxies and function in ("view", "view_as", "data", "detach"):
            on_device = on_device.contiguous()  # a proxy's elements overlap
        if parameter in self._names:
            self._of_parameters.update(dict.fromkeys(_memory_in(on_device), self._names[parameter]))
        return on_device

    def _name_of(self, tensor: torch.Tensor) -> str | None:
        """Return the name of the parameter that the tensor is, or is a view of."""
        if tensor in self._names:
            return self._names[tensor]
        return next((self._of_parameters.get(memory) for memory in _memory_in(tensor)), None)

    def _redirect_writes(self, name: str, args: Any, kwargs: dict[str, Any], uses_batch: bool) -> tuple[Any, Any]:
        """Return the call's arguments, with a copy in place of each parameter that it would write."""

        def redirect(tensor: torch.Tensor) -> torch.Tensor:
            if (parameter := self._name_of(tensor)) is None:
                return tensor
            self._note_write(parameter, FROM_THE_BATCH if uses_batch else None)
            return tensor.clone()

        is_in_place = name.endswith("_") and not name.endswith("__") and name not in _CHANGES_NO_VALUE
        if args and (is_in_place or name in _WRITING_OPERATORS or kwargs.get("inplace")):
            args = (tree_map_only(torch.Tensor, redirect, args[0]), *args[1:])
        # The functions of `nn.init` pass on what they fill as `tensor`.
        targets = kwargs.keys() & ({"out", "tensor"} if is_in_place else {"out"})
        return args, kwargs | {key: tree_map_only(torch.Tensor, redirect, kwargs[key]) for key in targets}

    def _note_assignment(self, setter: Any, parameter: torch.Tensor, value: Any, uses_batch: bool) -> None:
        name = self._names[parameter]
        if setter.__self__.__name__ == "data" and self._name_of(value) != name:
            self._note_write(name, FROM_THE_BATCH if uses_batch else None)

    def _note_write(self, name: str, dependence: str | None) -> None:
        _add(self.facts.written, name)
        if dependence:
            self.facts.written_by_batch.setdefault(name, dependence)

    def _enter(self, block: nn.Module, inputs: Any) -> None:
        path = self._paths[block]
        self._running.add(path)
        self._calls[path] += 1
        if self._calls[path] > MOST_CALLS:
            self.facts.obstacles[path] = "they are called in a loop"

    def _leave(self, block: nn.Module, inputs: Any, output: Any) -> None:
        path = self._paths[block]
        self._running.discard(path)
        if next(tensors_in(output), None) is None:
            self.facts.obstacles[path] = "they return no tensor, or hide it in an object"


def _memory_in(value: Any) -> Iterator[torch.UntypedStorage]:
    for tensor in tensors_in(value):
        if torch._C._has_storage(tensor):  # sparse tensors have none, nor have those inside `vmap`
            yield tensor.untyped_storage()


def _add(names: list[str], name: str) -> None:
    if name not in names:
        names.append(name)


# Refusing models that would not train on several ranks, or on shards, as they do in one process.


def refuse_on_several_ranks(facts: ModelFacts) -> None:
    for name, reason in facts.written_by_batch.items():
        raise ConfigurationError(
            f"model: the forward pass changes '{name}', and {reason}, so the ranks' copies would drift apart. "
            "Compute with a changed copy, and leave the parameter as it is; or train on one process."
        )
    if facts.scaled_by_frequency:
        raise ConfigurationError(
            f"model: scale_grad_by_freq would count the tokens of '{facts.scaled_by_frequency[0]}' on each rank "
            "alone. Turn it off, or train on one process."
        )


def refuse_on_shards(facts: ModelFacts) -> None:
    for name in facts.written:
        reason = f" ({facts.written_by_batch[name]})" if name in facts.written_by_batch else ""
        raise ConfigurationError(
            f"model: the forward pass changes '{name}'{reason}. A sharded backend gives it only a gathered copy, so "
            "the change would be lost. Compute with a changed copy, and leave the parameter as it is."
        )
    if facts.sparse:
        raise ConfigurationError(
            f"model: the forward pass asks for a sparse gradient of {some_of(facts.sparse, 3)}, which can't be "
            "scattered. Use nn.Embedding(sparse=True), or the 'torch' backend."
        )


@torch.no_grad()
def refuse_writes_that_add_up(written: Mapping[str, nn.Parameter], forward: Callable[[], object]) -> None:
    """Refuse writes to parameters that aren't idempotent, like a moving average: ranks run unequal numbers of passes.

    Leaves the parameters changed.
    """
    for parameter in written.values():
        if parameter.is_floating_point():  # as initialised, a moving average equals what it follows
            parameter.add_(torch.randn_like(parameter))
    forward()
    after_one = {name: parameter.clone() for name, parameter in written.items()}
    forward()
    for name, parameter in written.items():
        if not torch.allclose(parameter, after_one[name], rtol=1e-5, atol=1e-6, equal_nan=True):
            raise ConfigurationError(
                f"model: each forward pass changes '{name}' further, so its value would depend on how many "
                "microbatches a rank runs. Make the change once a step, in a callback's on_batch."
            )
