"""Whether a graph also holds where one of the batch's sizes is 0 or 1, which would otherwise take another capture.

Export takes every free size to be at least 2, and notes nothing that follows from that. The graph's operations are
the model's own, and do on a single row whatever they would do in the model. So two things can go wrong. The model's
Python may have taken another branch: each comparison that it makes of a size is noted, and must come out as it did. Or
a shape may be another than the graph says, as after `squeeze()`: each kind of operation is tried on stand-ins.
"""

import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves, tree_map

from accel.parallel.pipeline.graph.blocks import operation_of
from accel.parallel.pipeline.graph.side_effects import replaced
from accel.parallel.pipeline.graph.sizes import Sizes, expression

_TORCH = Path(torch.__file__).parent
_TRACER_FILES = tuple(str(_TORCH / start) for start in ("_", "fx", "export", "utils"))
_TENSOR_METHODS = str(_TORCH / "_tensor.py")

_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "__eq__": operator.eq,
    "__ne__": operator.ne,
    "__lt__": operator.lt,
    "__le__": operator.le,
    "__gt__": operator.gt,
    "__ge__": operator.ge,
    "__sym_max__": operator.ge,
    "__sym_min__": operator.ge,
}

_PASSING_ON = {"__bool__", "sym_max", "sym_min", "_tensor_min_max", "handle_torch_function", "__torch_function__"}

_AMPLE_SIZE = 8
"""What export assumed of a product of sizes holds once one of them is this large. So larger ones need no new trial."""


@dataclass(frozen=True)
class Comparison:
    compare: Callable[[Any, Any], Any]
    left: Any
    right: Any

    def at(self, sizes: Sizes) -> bool:
        return bool(self.compare(_value(self.left, sizes), _value(self.right, sizes)))


@contextmanager
def noting_comparisons(noted: list[Comparison]) -> Iterator[None]:
    """For a forward pass under export."""

    def noting(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        def compare(left: Any, right: Any) -> Any:
            is_number = isinstance(right, int | float | torch.SymInt | torch.SymFloat)
            if is_number and _is_models_own(sys._getframe(1)):
                noted.append(Comparison(_COMPARISONS[name], left, right))
            return original(left, right)

        return compare

    with ExitStack() as patches:
        for kind in (torch.SymInt, torch.SymFloat):
            for name in _COMPARISONS:
                patches.enter_context(replaced(kind, name, noting(name, getattr(kind, name))))
        yield


class SmallSizes:
    """`traced` has the sizes at which the graph was captured."""

    def __init__(
        self,
        graph: fx.Graph,
        comparisons: list[Comparison],
        traced: Sizes,
        device: torch.device,
        amp_dtype: torch.dtype | None,
    ) -> None:
        self._graph = graph
        self._comparisons = {
            Comparison(one.compare, expression(one.left), expression(one.right)) for one in comparisons
        }
        self._traced = traced
        self._device = device
        self._amp_dtype = amp_dtype
        self._trials: dict[object, bool] = {}

    def hold(self, sizes: Sizes, broken_guards: frozenset[Any]) -> bool:
        """`broken_guards` are those of export's noted assumptions that these sizes don't meet."""
        if not all(map(_only_excludes_small_sizes, broken_guards)):
            return False
        try:
            if any(comparison.at(sizes) != comparison.at(self._traced) for comparison in self._comparisons):
                return False
            key = (broken_guards, *(min(int(size), _AMPLE_SIZE) for size in sizes.values()))
            if key not in self._trials:
                self._trials[key] = self._shapes_hold(sizes)
            return self._trials[key]
        except Exception:
            # A size depends on values, or an operation fails. A new capture deals with either, and names any fault.
            return False

    @cached_property
    def _kinds_of_work(self) -> list[fx.Node]:
        """One node for each operation on each set of shapes. Most are repeated in every block."""

        def describe(source: fx.Node) -> Any:
            return tree_map(_outline, source.meta.get("val"))

        kinds = {}
        for node in self._graph.nodes:
            if node.op == "call_function" and node.target is not operator.getitem:
                kinds[repr((node.target, fx.node.map_arg((node.args, node.kwargs), describe)))] = node
        return list(kinds.values())

    def _shapes_hold(self, sizes: Sizes) -> bool:
        from torch._subclasses import FakeTensorMode

        def stand_in(source: fx.Node) -> Any:
            return tree_map(lambda value: _stand_in(value, sizes), source.meta["val"])

        autocast = torch.autocast(self._device.type, self._amp_dtype, enabled=self._amp_dtype is not None)
        with FakeTensorMode(allow_non_fake_inputs=True), autocast, torch.no_grad():
            for node in self._kinds_of_work:
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), stand_in)
                result = operation_of(node)(*args, **kwargs)
                if _shapes_in(result) != _shapes_in(stand_in(node)):
                    return False
        return True


def _is_models_own(caller: FrameType) -> bool:
    """The tracer's own comparisons only work out shapes."""
    if caller.f_code.co_filename == torch.__file__:  # `bool` and `max` reach a size through functions of torch's
        while caller.f_back and caller.f_code.co_name in _PASSING_ON:
            caller = caller.f_back
    file = caller.f_code.co_filename
    return file == _TENSOR_METHODS or not file.startswith(_TRACER_FILES)


def _only_excludes_small_sizes(guard: Any) -> bool:
    """Of a size that is worked out from others, export does note that it is neither 0 nor 1."""
    relation = (getattr(guard, "rel_op", None), getattr(guard, "rhs", None))
    return relation in [("!=", 0), ("!=", 1), (">", 1), (">=", 2)]


def _value(size: Any, sizes: Mapping[Any, int]) -> Any:
    """A symbolic number's value, as Python's. Anything else is left as it is."""
    size = expression(size)
    if not hasattr(size, "xreplace"):
        return size
    value = size.xreplace(sizes)
    if value.is_Boolean:
        return bool(value)
    return int(value) if value.is_integer else float(value)


def _outline(value: Any) -> Any:
    return (str(value.shape), str(value.dtype)) if torch.is_tensor(value) else str(value)


def _stand_in(value: Any, sizes: Sizes) -> Any:
    if not torch.is_tensor(value):
        return _value(value, sizes)
    return torch.empty([_value(size, sizes) for size in value.shape], dtype=value.dtype, device=value.device)


def _shapes_in(result: Any) -> list[Any]:
    return [leaf.shape if torch.is_tensor(leaf) else leaf for leaf in tree_leaves(result)]
