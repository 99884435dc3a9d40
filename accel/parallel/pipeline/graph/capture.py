"""A model's forward pass, loss included, as a graph that takes batches of any size.

`torch.export` traces the model on stand-ins that have shapes and no data, with a symbol for each of the batch's sizes.
It notes what the trace assumed of those symbols, and `Capture.bind` holds each later batch against those assumptions.
"""

import gc
import logging
import traceback
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, redirect_stderr
from io import StringIO
from typing import Any

import torch
from torch import fx, nn

from accel.common.errors import STALE_PARAMETER, ConfigurationError
from accel.common.logs import silenced
from accel.parallel.pipeline.graph.batches import FlatBatch
from accel.parallel.pipeline.graph.blocks import open_blocks
from accel.parallel.pipeline.graph.side_effects import Attribute, refusal, replaced, watched
from accel.parallel.pipeline.graph.sizes import Sizes, expression
from accel.parallel.pipeline.graph.small_sizes import Comparison, SmallSizes, noting_comparisons

_LEAST_TRACED_SIZE = 2
"""Export fixes a size below this, and takes a free one to be no less."""

_CHECKS = ("_assert_tensor_metadata", "_assert_scalar", "sym_constrain_range", "_assert_async")
"""Export's checks at run time. `bind` stands in for them."""

_TRACER_MODULES = ("torch.fx", "torch._dynamo", "torch._export", "torch._subclasses")
_TRACER_WORDS = (
    "FakeTensor",
    "tensor subclass",
    "SymInt",
    "symbolic",
    "torch.export",
    "list of strings",
    "data pointer",
)
_BRANCHING_ADVICE = (
    "A forward pass must not branch on a tensor's value or make it a Python number: use torch.where or a mask."
)


class Capture:
    """Needs only the parameters' shapes, so a rank can capture again after it has dropped most of them."""

    def __init__(self, model: nn.Module, batch: FlatBatch, device: torch.device, amp_dtype: torch.dtype | None) -> None:
        notes = _Notes()
        program = _export(_Root(model, batch, notes), batch, device, amp_dtype)

        self.module: fx.GraphModule = program.graph_module
        self.count_names = notes.count_names
        """Of the graph's outputs after the first, which is the loss."""
        self.inputs: list[fx.Node] = []
        """The nodes of the batch's tensors."""
        self.state: dict[fx.Node, str] = {}
        """The nodes of parameters and buffers, each with its first name in the model."""
        self.constants: dict[fx.Node, torch.Tensor] = {}
        self._sort_placeholders(program, model)
        open_blocks(self.module)
        self._erase_checks()

        # Export has stand-ins in some attributes while it traces, so their values are taken now.
        self._attributes = [Attribute.of(attribute.module, attribute.name) for attribute in notes.attributes]
        self._shapes = [[expression(size) for size in node.meta["val"].shape] for node in self.inputs]
        self._ranges = {symbol: bounds for symbol, bounds in program.range_constraints.items() if symbol.is_Symbol}
        self._signature = batch.signature
        self._guards = _guards_on(self.inputs)
        traced = _values_of(self._pair_sizes(batch))
        self._small_sizes = SmallSizes(self.module.graph, notes.comparisons, traced, device, amp_dtype)

    @property
    def is_current(self) -> bool:
        """Whether the attributes that the forward pass read are as they were. A callback may have set one since."""
        return all(attribute.is_unchanged for attribute in self._attributes)

    def bind(self, batch: FlatBatch) -> Sizes | None:
        """The value of each size symbol for this batch; `None` if the graph doesn't hold for it."""
        import sympy

        if batch.signature != self._signature:
            return None
        pairs = self._pair_sizes(batch)
        values = _values_of(pairs)
        for symbol, value in values.items():
            bounds = self._ranges.get(symbol)
            if bounds is not None and not bounds.lower <= max(value, _LEAST_TRACED_SIZE) <= bounds.upper:
                return None
        if any(sympy.sympify(size).xreplace(values) != actual for size, actual in pairs):
            return None

        try:
            broken = frozenset(guard for guard in self._guards if guard.xreplace(values) is sympy.false)
        except ZeroDivisionError:
            return None
        if not broken and all(value >= _LEAST_TRACED_SIZE for value in values.values()):
            return values
        return values if self._small_sizes.hold(values, broken) else None

    def _pair_sizes(self, batch: FlatBatch) -> list[tuple[Any, int]]:
        """Each size as the graph has it, and as the batch has it."""
        pairs: list[tuple[Any, int]] = []
        for shape, tensor in zip(self._shapes, batch.tensors, strict=True):
            pairs += zip(shape, tensor.shape, strict=True)
        return pairs

    def _sort_placeholders(self, program: Any, model: nn.Module) -> None:
        first_names = _first_names(model)
        weights = {parameter.untyped_storage() for parameter in model.parameters()}
        placeholders = self.module.graph.find_nodes(op="placeholder")

        for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
            if spec.kind.name == "USER_INPUT":
                self.inputs.append(node)
            elif spec.kind.name in ("PARAMETER", "BUFFER"):
                self.state[node] = first_names[str(spec.target).removeprefix("model.")]
            else:
                constant = program.constants[str(spec.target)]
                if torch.is_tensor(constant) and constant.untyped_storage() in weights:
                    raise ConfigurationError(STALE_PARAMETER)
                self.constants[node] = constant

    def _erase_checks(self) -> None:
        for node in reversed(self.module.graph.nodes):
            if node.op == "call_function" and any(check in str(node.target) for check in _CHECKS):
                self.module.graph.erase_node(node)


def module_path(node: fx.Node) -> str:
    """The name of the innermost module in whose forward pass the node arose."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return str(paths[-1]).removeprefix("model").removeprefix(".") if paths else ""


class _Notes:
    """What a trace finds beside the graph. Export undoes any change to a module's own attributes."""

    def __init__(self) -> None:
        self.count_names: list[str] = []
        self.attributes: list[Attribute] = []
        self.comparisons: list[Comparison] = []


class _Root(nn.Module):
    """Takes the batch's tensors, and returns the loss and then each count."""

    def __init__(self, model: nn.Module, batch: FlatBatch, notes: _Notes) -> None:
        super().__init__()
        self.model = model
        self._batch = batch
        self._notes = notes

    def forward(self, tensors: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        with watched(self.model) as attributes, noting_comparisons(self._notes.comparisons):
            output = self.model(**self._batch.with_tensors(tensors))
        if not isinstance(output, Mapping) or not torch.is_tensor(output.get("loss")):
            raise ConfigurationError("model: forward must return a dict whose 'loss' is a scalar tensor.")

        counts = output.get("counts") or {}
        self._notes.count_names = list(counts)
        self._notes.attributes = attributes

        results = [output["loss"].reshape(())]
        for count in counts.values():
            results.append(count if torch.is_tensor(count) else torch.full((), count, dtype=torch.float64))
        return tuple(results)


def _export(root: _Root, batch: FlatBatch, device: torch.device, amp_dtype: torch.dtype | None) -> Any:
    from torch._subclasses import FakeTensorMode

    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        tensors = [torch.empty(tensor.shape, dtype=tensor.dtype, device=device) for tensor in batch.tensors]
    free_sizes = [
        {dimension: torch.export.Dim.AUTO for dimension, size in enumerate(tensor.shape) if size >= _LEAST_TRACED_SIZE}
        for tensor in tensors
    ]
    autocast = torch.autocast(device.type, amp_dtype, cache_enabled=False) if amp_dtype else nullcontext()

    try:
        with _shapes_only(root, mode, device), _quiet(), _hastened(), autocast, torch.enable_grad():
            return torch.export.export(root, (tensors,), dynamic_shapes=[free_sizes], strict=False)
    except ConfigurationError:
        raise
    except Exception as error:
        if not _is_capture_limit(error):
            raise  # the model's own fault, which it would have on any backend
        first_line = str(error).strip().partition("\n")[0]
        raise refusal(first_line[:200], traceback.extract_tb(error.__traceback__), _BRANCHING_ADVICE) from None


def _is_capture_limit(error: Exception) -> bool:
    return type(error).__module__.startswith(_TRACER_MODULES) or any(word in str(error) for word in _TRACER_WORDS)


def _values_of(pairs: list[tuple[Any, int]]) -> Sizes:
    import sympy

    return {size: sympy.Integer(actual) for size, actual in pairs if getattr(size, "is_Symbol", False)}


def _guards_on(inputs: list[fx.Node]) -> list[Any]:
    """What the trace assumed of the batch's sizes, as sympy expressions."""
    symbols = [size for node in inputs for size in node.meta["val"].shape if isinstance(size, torch.SymInt)]
    if not symbols:
        return []
    environment = symbols[0].node.shape_env
    return list({environment.replace(guard.expr) for guard in environment.guards})


def _first_names(model: nn.Module) -> dict[str, str]:
    """For each name of a parameter or a buffer, the first name of the same tensor."""
    first: dict[int, str] = {}
    named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    return {name: first.setdefault(id(tensor), name) for name, tensor in named}


@contextmanager
def _shapes_only(root: nn.Module, mode: Any, device: torch.device) -> Iterator[None]:
    """Put stand-ins without data in place of the parameters and buffers."""
    tables: list[dict[str, Any]] = [table for m in root.modules() for table in (m._parameters, m._buffers)]
    places = [(table, key, tensor) for table in tables for key, tensor in table.items()]

    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        with mode:
            fake = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
            return nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else fake

    fakes: dict[int, torch.Tensor] = {}  # tied tensors share one
    try:
        for table, key, tensor in places:
            if tensor is None:
                continue
            if id(tensor) not in fakes:
                fakes[id(tensor)] = stand_in(tensor)
            table[key] = fakes[id(tensor)]
        yield
    finally:
        for table, key, tensor in places:
            table[key] = tensor


@contextmanager
def _hastened() -> Iterator[None]:
    """Export makes millions of objects that the collector would keep walking, and a traceback for every node."""
    from torch.fx import config

    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with replaced(config, "do_not_emit_stack_traces", True):
            yield
    finally:
        if was_collecting:
            gc.enable()


@contextmanager
def _quiet() -> Iterator[None]:
    """Export prints its partial graph when it fails."""
    with silenced(logging.ERROR), warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
        yield
