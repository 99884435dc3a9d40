"""Running a forward pass in parts, each on the stage that holds its weights.

Every stage calls the model's own `forward`. The pass is a sequence of *events*: each call of a closed module (see
`placement`), and each torch function between those whose result depends on a weight or a random draw. What follows from
the batch alone, such as a mask, is no event, and every stage computes it.

A stage runs events and records the form of their results, until it comes to a weight that it doesn't hold. That is the
cut. It hands over its record, with each result that Python still refers to, since no other can be used again. The next
stage *replays* the record: each event returns a tensor that was sent, a placeholder for one that wasn't, or the number
that it gave. So it takes the same branches, has the same local variables, and computes from where the first stopped.
"""

import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.function import _SingleLevelFunction
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from accel.checkpoint.tensors import dtype_name, dtype_named
from accel.common import devices
from accel.common.errors import ConfigurationError
from accel.data.microbatches import tensors_in
from accel.parallel.dropout.passes import draw_counts, set_draw_counts
from accel.transforms.probe import METADATA, function_name, sets_requires_grad

ADVICE = "Set split_points to cut elsewhere, or use another backend."

_DRAWS = {
    "rand", "rand_like", "randn", "randn_like", "randint", "randint_like", "randperm", "bernoulli", "bernoulli_",
    "multinomial", "normal", "normal_", "uniform_", "random_", "exponential_", "poisson", "gumbel_softmax",
}  # fmt: skip
SCALARS = (type(None), bool, int, float, str)


class Absent(Tensor):
    """The shape and type of a tensor that another stage has. Any use of its values raises an error."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device, requires_grad: bool) -> Any:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device, requires_grad=requires_grad)

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if operation is torch.ops.aten.detach.default:
            return Absent(args[0].shape, args[0].dtype, args[0].device, False)
        raise ConfigurationError(
            f"model: {operation} was given a tensor that another stage of the pipeline has. Run the model through its "
            "wrapper, and call TorchScript or C++ code within a module of its own."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Absent(shape={tuple(self.shape)})"


def absent_weight(shape: Sequence[int], dtype: torch.dtype, device: torch.device, requires_grad: bool) -> Any:
    weight: Any = Absent(shape, dtype, device, requires_grad)
    weight._is_param = True  # torch's mark of a parameter of another class
    return weight


@dataclass
class Handover:
    """What crosses a cut. Each tensor that an event gave has a number."""

    tensors: dict[int, Tensor] = field(default_factory=dict)
    events: list[dict[str, Any]] = field(default_factory=list)
    aliased: list[int] = field(default_factory=list)
    """The tensors that shared their memory with another. Their copies don't."""
    count: int = 0
    """How many numbers are taken."""


class Cut(Exception):
    """Ends a stage's part of the forward pass."""


@dataclass(frozen=True)
class Holdings:
    """What a stage has and lacks. Weights and buffers are given by `id`."""

    state: Mapping[int, str]
    """The names of the model's weights and saved buffers."""
    foreign_state: Container[int]
    foreign_modules: Container[str]
    device: torch.device


class Replay(TorchFunctionMode):
    """One chunk's part of one forward pass."""

    running: ClassVar["Replay | None"] = None

    def __init__(self, received: Handover, holdings: Holdings, is_last: bool) -> None:
        super().__init__()
        self.handover: Handover | None = None
        """Set at the cut."""
        self.gradients: dict[int, Tensor] = {}
        """Of the received tensors. The backward pass fills it."""
        self.has_begun = False
        """Whether the replay is over, and this stage has begun to compute."""

        self._holdings = holdings
        self._is_last = is_last
        self._received = received.tensors
        self._events = list(received.events)
        self._earlier_events = len(received.events)
        self._position = 0
        self._count = received.count
        self._earlier_count = received.count
        self._aliased = set(received.aliased)
        self._is_within_event = False

        self._values: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._numbers = WeakIdKeyDictionary()
        self._written: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        """Memory that came from the batch alone, and that an event has written to since."""
        self._read_only: list[tuple[Tensor, int]] = []

    @property
    def is_replaying(self) -> bool:
        return self._position < self._earlier_events

    # What the model's patches call.

    def run_model(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run the model's `forward`. Unless this is the last chunk, it ends in a `Cut`."""
        with self, _applying_through(self._apply):
            output = forward(*args, **kwargs)
        if self.is_replaying:
            self._diverge("the end")
        if not self._is_last:
            self._cut("the end")
        self._check_aliases()
        return output

    def enter(self, path: str) -> None:
        """Cut here if the module is another stage's."""
        if not self.is_replaying and path in self._holdings.foreign_modules:
            with self.unseen():
                self._cut(path)

    def call(self, path: str, parts: Sequence[nn.Module], forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run or replay a closed module's call. `parts` are the module and all within it."""
        self.enter(path)
        with self.unseen():
            return self._event(path, forward, args, kwargs, parts)

    @contextmanager
    def unseen(self) -> Iterator[None]:
        """Take this mode off torch's stack, wherever it stands there."""
        stack = _get_current_function_mode_stack()
        above = stack[stack.index(self) :] if self in stack else []
        _replace_modes(len(above), above[1:])
        try:
            yield
        finally:
            _replace_modes(len(above[1:]), above)

    # Telling events from other work.

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = function_name(function)
        if name in METADATA or (sets_requires_grad(function) and isinstance(args[0], nn.Parameter)):
            return function(*args, **kwargs)
        is_draw = name in _DRAWS or "dropout" in name
        if not is_draw and not any(map(self._is_derived, tensors_in((args, kwargs)))):
            return function(*args, **kwargs)
        if name == "register_hook" and not self.is_replaying and self._was_received(args[0]):
            raise ConfigurationError(f"model: hooks the gradient of a tensor from an earlier stage. {ADVICE}")
        return self._event(name, function, args, kwargs)

    def _apply(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """A custom `autograd.Function` is one event. Its inner steps, replayed, would lose the received gradients."""
        apply = super(_SingleLevelFunction, function).apply  # type: ignore[misc]
        if self._is_within_event or self not in _get_current_function_mode_stack():
            return apply(*args, **kwargs)
        with self.unseen():
            if function.__name__ == "_NoopSaveInputs":  # each stage keeps the inputs of what it recomputes
                return apply(*args, **kwargs)
            return self._event(function.__name__, apply, args, kwargs)

    def _is_derived(self, tensor: Tensor) -> bool:
        if tensor.requires_grad or tensor in self._numbers or id(tensor) in self._holdings.state:
            return True
        if isinstance(_base_of(tensor), nn.Parameter | Absent):
            return True
        return bool(self._written) and torch._C._has_storage(tensor) and tensor.untyped_storage() in self._written

    def _was_received(self, tensor: Tensor) -> bool:
        return bool(self._numbers.get(tensor, self._earlier_count) < self._earlier_count)

    # Events.

    def _event(
        self, name: str, function: Callable[..., Any], args: Any, kwargs: Any, parts: Sequence[nn.Module] = ()
    ) -> Any:
        if self._is_within_event:
            return function(*args, **kwargs)
        inputs = list(tensors_in((args, kwargs)))
        if self.is_replaying:
            return self._replay(name, inputs, parts)
        if self.handover is not None:  # the model has caught the `Cut`
            raise Cut
        for tensor in inputs:
            if id(tensor) in self._holdings.foreign_state:
                self._cut(self._holdings.state[id(tensor)])

        self.has_begun = True
        with self._within_event():
            if self._is_last:
                return function(*args, **kwargs)
            return self._record(name, lambda: function(*args, **kwargs), inputs, parts)

    @contextmanager
    def _within_event(self) -> Iterator[None]:
        self._is_within_event = True
        try:
            yield
        finally:
            self._is_within_event = False

    def _record(self, name: str, run: Callable[[], Any], inputs: list[Tensor], parts: Sequence[nn.Module]) -> Any:
        versions = {place: _version(tensor) for place, tensor in enumerate(inputs) if not self._is_derived(tensor)}
        attributes = _tensor_attributes(parts)
        draws = draw_counts()
        result = run()

        event: dict[str, Any] = {"name": name}
        if written := [place for place, version in versions.items() if _version(inputs[place]) != version]:
            self._written.update(inputs[place].untyped_storage() for place in written)
            event["written"] = [[place, self._encode(_base_of(inputs[place]), [])] for place in written]
        event["result"] = self._encode(result, inputs)
        stored = {place: new for place, new in _tensor_attributes(parts).items() if attributes.get(place) is not new}
        if stored:
            event["stored"] = [[*place, self._encode(tensor, inputs)] for place, tensor in stored.items()]
        if draw_counts() != draws:
            event["draws"] = draw_counts()
        self._events.append(event)
        return result

    def _replay(self, name: str, inputs: list[Tensor], parts: Sequence[nn.Module]) -> Any:
        event = self._events[self._position]
        if event["name"] != name:
            self._diverge(name)
        self._position += 1

        for place, encoded in event.get("written", ()):
            target = _base_of(inputs[place])
            if not isinstance(final := self._decode(encoded, []), Absent):
                with torch.enable_grad():
                    target.copy_(final)
            self._written.add(target.untyped_storage())
            self._register(encoded["number"], target)
        result = self._decode(event["result"], inputs)
        for part, key, encoded in event.get("stored", ()):
            vars(parts[part])[key] = self._decode(encoded, inputs)
        if "draws" in event:
            set_draw_counts(event["draws"])
        return result

    def _diverge(self, name: str) -> NoReturn:
        raise ConfigurationError(
            f"model: its forward pass comes to '{name}' on one stage, and to '{self._events[self._position]['name']}' "
            f"on the stage before. It must take the same way each time that it is given the same batch. {ADVICE}"
        )

    def _cut(self, name: str) -> NoReturn:
        if self._is_last:
            raise ConfigurationError(
                f"model: uses '{name}' after the stage that holds it has had its turn, which it did not on the first "
                f"batch. {ADVICE}"
            )
        if self.handover is None:
            self._check_aliases()
            tensors = {number: tensor for number, tensor in self._values.items() if not isinstance(tensor, Absent)}
            sharers = Counter(tensor.untyped_storage() for tensor in tensors.values())
            aliased = [n for n, each in tensors.items() if sharers[each.untyped_storage()] > 1 or n in self._aliased]
            self.handover = Handover(tensors, self._events, aliased, self._count)
        raise Cut

    def _check_aliases(self) -> None:
        if any(tensor._version != version for tensor, version in self._read_only):
            raise ConfigurationError(
                "model: changes a tensor in place after a cut, while a view of it from before the cut is still "
                f"referred to, and would miss the change. Write `x = x + y` for `x += y`. {ADVICE}"
            )

    # Results as JSON.

    def _encode(self, value: Any, inputs: list[Tensor]) -> Any:
        if isinstance(value, Tensor):
            if places := [place for place, tensor in enumerate(inputs) if tensor is value]:
                return {"input": places[0]}
            if value not in self._numbers:
                self._register(self._count, value)
                self._count += 1
            return {"number": self._numbers[value], "form": form_of(value)}
        if type(value) in SCALARS:
            return value
        if not is_plain_container(value):
            return {"unknown": type(value).__name__}
        if type(value) is dict:
            return {"dict": {key: self._encode(item, inputs) for key, item in value.items()}}
        return {"items": [self._encode(item, inputs) for item in value], "type": type(value).__name__}

    def _decode(self, encoded: Any, inputs: list[Tensor]) -> Any:
        match encoded:
            case {"input": place}:
                return inputs[place]
            case {"number": number, "form": form}:
                tensor = self._values.get(number)
                return self._register(number, self._take(number, form)) if tensor is None else tensor
            case {"dict": items}:
                return {key: self._decode(item, inputs) for key, item in items.items()}
            case {"items": items, "type": kind}:
                container = _SEQUENCES.get(kind) or getattr(torch.return_types, kind)
                return container([self._decode(item, inputs) for item in items])
            case {"unknown": "RemovableHandle"}:
                return RemovableHandle(OrderedDict())
            case {"unknown": kind}:
                name = self._events[self._position - 1]["name"]
                raise ConfigurationError(f"model: '{name}' gives a {kind}, which can't cross a cut. {ADVICE}")
        return encoded

    def _register(self, number: int, tensor: Tensor) -> Tensor:
        self._values[number] = tensor
        self._numbers[tensor] = number
        return tensor

    def _take(self, number: int, form: Any) -> Tensor:
        """Return a received tensor, of which this keeps no reference, or else a placeholder."""
        if number not in self._received:
            return Absent(*parse_form(form, self._holdings.device))
        tensor = self._received.pop(number)
        if tensor.requires_grad:
            with torch.enable_grad():
                anchor = torch.empty(0, device=devices.HOST, requires_grad=True)
                tensor = _Arrival.apply(anchor, [tensor.detach()], self.gradients, number)
        if number in self._aliased:
            self._read_only.append((tensor.detach(), tensor._version))
        return tensor


class _Arrival(torch.autograd.Function):
    """Gives a received tensor a history, so that the model may change it in place, and notes its gradient."""

    @staticmethod
    def forward(context: Any, anchor: Tensor, boxed: list[Tensor], gradients: dict[int, Tensor], number: int) -> Tensor:
        context.set_materialize_grads(False)
        context.place = gradients, number
        return boxed.pop()

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> tuple[None, ...]:
        gradients, number = context.place
        if gradient is not None:
            gradients[number] = gradient.to_dense()
        return None, None, None, None


_SEQUENCES: dict[str, Callable[[list[Any]], Any]] = {"list": list, "tuple": tuple, "Size": torch.Size}


def is_plain_container(value: Any) -> bool:
    """Return whether a record can hold this kind of container, whatever its items are."""
    if type(value) is dict:
        return all(type(key) is str for key in value)
    return type(value) in (list, tuple, torch.Size) or type(value).__module__ == "torch.return_types"


def form_of(tensor: Tensor) -> list[Any]:
    return [list(tensor.shape), dtype_name(tensor.dtype), devices.is_host(tensor.device), tensor.requires_grad]


def parse_form(form: list[Any], device: torch.device) -> tuple[list[int], torch.dtype, torch.device, bool]:
    """Return the shape, type, device and `requires_grad` that `form_of` noted. `device` is this rank's."""
    shape, dtype, is_on_host, requires_grad = form
    return shape, dtype_named(dtype), devices.HOST if is_on_host else device, requires_grad


def _base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _tensor_attributes(parts: Sequence[nn.Module]) -> dict[tuple[int, str], Tensor]:
    """Return the modules' plain attributes that are tensors, such as an auxiliary loss that one has stored."""
    return {
        (number, key): value
        for number, part in enumerate(parts)
        if Tensor in map(type, vars(part).values())
        for key, value in vars(part).items()
        if type(value) is Tensor
    }


def _replace_modes(count: int, modes: Sequence[TorchFunctionMode]) -> None:
    for _ in range(count):
        _pop_mode()
    for mode in modes:
        _push_mode(mode)


@contextmanager
def _applying_through(apply: Callable[..., Any]) -> Iterator[None]:
    """No mode sees `Function.apply`. Every subclass's comes by this base class, even if it was bound earlier."""
    _SingleLevelFunction.apply = classmethod(lambda *args, **kwargs: apply(*args, **kwargs))  # type: ignore[attr-defined]
    try:
        yield
    finally:
        del _SingleLevelFunction.apply  # type: ignore[attr-defined]


@contextmanager
def replaying(replay: Replay) -> Iterator[None]:
    """Put this around the call of the model. It ends quietly at the cut."""
    with ExitStack() as contexts:
        contexts.callback(setattr, Replay, "running", Replay.running)
        Replay.running = replay
        try:
            yield
        except Cut:
            assert replay.handover is not None
