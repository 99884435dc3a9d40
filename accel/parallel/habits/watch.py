"""Watching a forward pass for what a backend must know about the model before it trains it.

The pass runs under a function mode that sees every torch call. The mode follows which memory belongs to a parameter,
and which was computed from the batch. It lends parameters to the device one use at a time, so that the model need not
fit there, and it turns every write to a parameter aside, so that the pass changes nothing. If the pass draws single
random numbers, it is repeated with other draws, to see whether they decide which blocks run.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from accel.checkpoint.tensors import plain_name
from accel.common.randomness import plain_generators_mark, preserved_randomness, seeded
from accel.parallel.microbatches import as_packed, tensors_in, to_device

logger = logging.getLogger(__name__)

# More calls than this are taken for a loop over the input. Ranks with other lengths would gather unequally often.
_MOST_CALLS = 4
# Whatever rate a model compares a uniform draw with, these two fall on either side of it.
_HIGH_DRAW = 1 - 1e-6
_LOW_DRAW = 1e-6
# Python's and NumPy's draws can't be dictated, so this many other seeds are tried.
_OTHER_SEEDS = 6

_CHANGES_NO_VALUE = {"detach_", "share_memory_"}
_WRITING_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"}

SKIPPED_AT_RANDOM = "they are skipped at random (layerdrop)"
RENORMALISED = "an embedding's max_norm rescales the rows that a batch uses"
FROM_THE_BATCH = "its new values depend on the batch"


@dataclass
class Habits:
    """Parameters are listed by their names, and blocks by their paths."""

    written: list[str] = field(default_factory=list)
    """Parameters that the forward pass changes."""
    written_by_batch: dict[str, str] = field(default_factory=dict)
    """Those of them that another batch would change otherwise, each with the reason."""
    sparse: list[str] = field(default_factory=list)
    """Parameters that get sparse gradients."""
    scaled_by_frequency: list[str] = field(default_factory=list)
    """Embeddings whose gradient is divided by how often the batch has each token."""
    obstacles: dict[str, str] = field(default_factory=dict)
    """For a block that can't be gathered on its own, the reason."""


def find_habits(
    model: nn.Module,
    example: dict[str, Any] | None,
    device: torch.device,
    blocks: Mapping[str, nn.Module] | None = None,
) -> Habits:
    """Without an example, only what the model's embedding layers declare."""
    watch = _Watch(model, blocks or {}, device)
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            watch.note_embedding(module._parameters.get("weight"), vars(module))
    if example is None:
        return watch.habits

    batch = to_device(as_packed(model, example), device)
    calls = [watch.run(batch, _HIGH_DRAW, seed=0)]
    if blocks and watch.has_drawn_from_torch:
        calls.append(watch.run(batch, _LOW_DRAW, seed=0))
    if blocks and watch.has_drawn_elsewhere:
        calls += [watch.run(batch, _HIGH_DRAW, seed) for seed in range(1, 1 + _OTHER_SEEDS)]

    finished = [counts for counts in calls if counts is not None]
    for path in blocks or {}:
        if len({counts[path] for counts in finished}) > 1:
            watch.habits.obstacles[path] = SKIPPED_AT_RANDOM
    return watch.habits


class _Watch(TorchFunctionMode):
    def __init__(self, model: nn.Module, blocks: Mapping[str, nn.Module], device: torch.device) -> None:
        super().__init__()
        self.habits = Habits()
        self.has_drawn_from_torch = False
        self.has_drawn_elsewhere = False

        self._model = model
        self._device = device
        self._paths = {block: path for path, block in blocks.items()}
        self._names: dict[torch.Tensor, str] = {p: plain_name(name) for name, p in model.named_parameters()}
        self._holders: dict[torch.Tensor, set[str]] = defaultdict(set)
        for path, block in blocks.items():
            for parameter in block.parameters():
                self._holders[parameter].add(path)

        self._draw = _HIGH_DRAW
        self._running: set[str] = set()
        self._calls = Counter[str]()
        self._of_parameters: WeakKeyDictionary[torch.UntypedStorage, str] = WeakKeyDictionary()
        self._of_the_batch: WeakSet[torch.UntypedStorage] = WeakSet()

    def run(self, batch: dict[str, Any], draw: float, seed: int) -> Counter[str] | None:
        """How often the pass calls each block; `None` if it doesn't get to its end."""
        self._draw = draw
        self._running = set()
        self._calls = Counter()
        self._of_the_batch.update(_memory_in(batch))
        with ExitStack() as contexts:
            for block in self._paths:
                contexts.enter_context(block.register_forward_pre_hook(self._enter, prepend=True))
                contexts.enter_context(block.register_forward_hook(self._leave))
            contexts.enter_context(attributes_kept(self._model))
            contexts.enter_context(preserved_randomness(self._device))
            contexts.enter_context(seeded(seed))
            before = plain_generators_mark()
            try:
                with torch.no_grad(), torch.compiler.set_stance("force_eager"), self:
                    self._model(**batch)
            except Exception as error:  # stashed weights are zeros here; a real fault comes again in the first step
                logger.debug("The pass that watches the model ended early: %r", error)
                return None
            self.has_drawn_elsewhere |= plain_generators_mark() != before
        return self._calls

    def note_embedding(self, weight: torch.Tensor | None, options: Mapping[str, Any]) -> None:
        if weight is None or (name := self._name_of(weight)) is None:
            return
        if options.get("max_norm") is not None:
            self._note_write(name, RENORMALISED)
        if options.get("sparse") and weight.requires_grad:
            _add(self.habits.sparse, name)
        if options.get("scale_grad_by_freq") and weight.requires_grad:
            _add(self.habits.scaled_by_frequency, name)

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "").partition(".")[0]
        parameters = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, nn.Parameter)]
        uses_batch = any(memory in self._of_the_batch for memory in _memory_in((args, kwargs)))

        if _sets_requires_grad(function, name):
            return function(*args, **kwargs)  # peft does so to turn adapters off and on; it needs no values
        if name == "__set__" and args[0] in self._names:
            self._note_assignment(function, args[0], args[1], uses_batch)
            return None
        if function in (F.embedding, F.embedding_bag):
            self.note_embedding(args[1], kwargs)
            kwargs = kwargs | {"max_norm": None}
        elif kwargs.get("sparse_grad") and args and args[0] in self._names:
            _add(self.habits.sparse, self._names[args[0]])

        if parameters:
            args, kwargs = tree_map_only(nn.Parameter, self._lend, (args, kwargs))
        args, kwargs = self._turn_writes_aside(name, args, kwargs, uses_batch)
        result = function(*args, **kwargs)

        if uses_batch:
            self._note_use_of_batch(args[0] if name == "__setitem__" else result)
        if name in ("rand", "uniform_") and result.dim() <= 1:
            self.has_drawn_from_torch = True
            result.fill_(self._draw)
        if not isinstance(result, torch.dtype | torch.device | bool):  # a shard gives the same answers to these
            for parameter in parameters:
                for path in self._holders[parameter] - self._running:
                    self.habits.obstacles[path] = "their parameters are used outside their own call"
        return result

    def _lend(self, parameter: nn.Parameter) -> torch.Tensor:
        lent = parameter.to(self._device)
        if parameter in self._names:
            self._of_parameters.update(dict.fromkeys(_memory_in(lent), self._names[parameter]))
        return lent

    def _name_of(self, tensor: torch.Tensor) -> str | None:
        """That of the parameter which the tensor is, or is a view of."""
        if tensor in self._names:
            return self._names[tensor]
        return next((self._of_parameters.get(memory) for memory in _memory_in(tensor)), None)

    def _turn_writes_aside(self, name: str, args: Any, kwargs: dict[str, Any], uses_batch: bool) -> tuple[Any, Any]:
        """The call's arguments, with a copy in the place of each parameter that it would write."""

        def spare(tensor: torch.Tensor) -> torch.Tensor:
            if (parameter := self._name_of(tensor)) is None:
                return tensor
            self._note_write(parameter, FROM_THE_BATCH if uses_batch else None)
            return tensor.clone()

        is_in_place = name.endswith("_") and not name.endswith("__") and name not in _CHANGES_NO_VALUE
        if args and (is_in_place or name in _WRITING_OPERATORS or kwargs.get("inplace")):
            args = (tree_map_only(torch.Tensor, spare, args[0]), *args[1:])
        # The functions of `nn.init` pass on what they fill as `tensor`.
        targets = kwargs.keys() & ({"out", "tensor"} if is_in_place else {"out"})
        return args, kwargs | {key: tree_map_only(torch.Tensor, spare, kwargs[key]) for key in targets}

    def _note_assignment(self, setter: Any, parameter: torch.Tensor, value: Any, uses_batch: bool) -> None:
        name = self._names[parameter]
        if setter.__self__.__name__ == "data" and self._name_of(value) != name:
            self._note_write(name, FROM_THE_BATCH if uses_batch else None)

    def _note_use_of_batch(self, result: Any) -> None:
        # `weight.type_as(hidden)` has an argument from the batch, yet gives back the weight.
        self._of_the_batch.update(memory for memory in _memory_in(result) if memory not in self._of_parameters)

    def _note_write(self, name: str, dependence: str | None) -> None:
        _add(self.habits.written, name)
        if dependence:
            self.habits.written_by_batch.setdefault(name, dependence)

    def _enter(self, block: nn.Module, inputs: Any) -> None:
        path = self._paths[block]
        self._running.add(path)
        self._calls[path] += 1
        if self._calls[path] > _MOST_CALLS:
            self.habits.obstacles[path] = "they are called in a loop"

    def _leave(self, block: nn.Module, inputs: Any, output: Any) -> None:
        path = self._paths[block]
        self._running.discard(path)
        if next(tensors_in(output), None) is None:
            self.habits.obstacles[path] = "they return no tensor, or hide it in an object"


def _sets_requires_grad(function: Any, name: str) -> bool:
    return name == "requires_grad_" or (name == "__set__" and function.__self__.__name__ == "requires_grad")


def _memory_in(value: Any) -> Iterator[torch.UntypedStorage]:
    for tensor in tensors_in(value):
        if torch._C._has_storage(tensor):  # sparse tensors have none, nor have those inside `vmap`
            yield tensor.untyped_storage()


def _add(names: list[str], name: str) -> None:
    if name not in names:
        names.append(name)


@contextmanager
def attributes_kept(model: nn.Module) -> Iterator[None]:
    """Whatever the modules cache or count during the block is forgotten."""
    tables = [(table, dict(table)) for module in model.modules() for table in (vars(module), module._buffers)]
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    yield
    for table, before in tables:
        table.clear()
        table.update(before)
    for buffer, values in buffers:
        buffer.data = values
