"""A model's forward pass, loss included, as a graph that takes batches of any size."""

import logging
import random
import traceback
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, redirect_stderr
from dataclasses import dataclass
from functools import partial
from io import StringIO
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import fx, nn
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import CheckpointFunction

from accel.common.errors import STALE_PARAMETER, ConfigurationError

logger = logging.getLogger("accel.pipeline")

_CHECKS = ("_assert_tensor_metadata", "_assert_scalar", "sym_constrain_range", "_assert_async")


class _Text:
    """Stands for a list of strings, which differs in every batch and so can't be a constant of the graph."""

    def __iter__(self) -> Any:
        raise TypeError("a list of strings in the batch can be passed along, but not read")

    __len__ = __getitem__ = __iter__


_TEXT = _Text()


@dataclass(frozen=True)
class FlatBatch:
    tensors: list[torch.Tensor]
    constants: list[Any]
    """The batch's leaves, with `torch.Tensor` standing where a tensor was."""
    structure: pytree.TreeSpec

    @staticmethod
    def of(batch: Mapping[str, Any]) -> "FlatBatch":
        def is_text(value: Any) -> bool:
            return isinstance(value, list) and any(isinstance(leaf, str) for leaf in pytree.tree_leaves(value))

        leaves, structure = pytree.tree_flatten(dict(sorted(batch.items())), is_leaf=is_text)
        constants = [torch.Tensor if torch.is_tensor(leaf) else _TEXT if is_text(leaf) else leaf for leaf in leaves]
        return FlatBatch([leaf for leaf in leaves if torch.is_tensor(leaf)], constants, structure)

    @property
    def signature(self) -> str:
        """Batches with the same signature differ only in the sizes and values of their tensors."""
        return repr([self.structure, self.constants, [(tensor.dtype, tensor.dim()) for tensor in self.tensors]])


class _Root(nn.Module):
    """Takes the batch's tensors, and returns the loss and then each count."""

    def __init__(self, model: nn.Module, batch: FlatBatch, count_names: list[str]) -> None:
        super().__init__()
        self.model, self._batch, self._count_names = model, batch, count_names.append

    def forward(self, tensors: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        given = iter(tensors)
        leaves = [next(given) if leaf is torch.Tensor else leaf for leaf in self._batch.constants]
        generators = _plain_generators()
        output = self.model(**pytree.tree_unflatten(leaves, self._batch.structure))
        if generators != _plain_generators():
            raise ConfigurationError(
                "model: forward draws from Python's or NumPy's random generator, and the pipeline's graph would "
                "repeat one draw for ever. Draw with torch.rand and select with torch.where, or choose another backend."
            )
        if not isinstance(output, Mapping) or not torch.is_tensor(output.get("loss")):
            raise ConfigurationError("model: forward must return a dict whose 'loss' is a scalar tensor.")
        results = [output["loss"].reshape(())]
        for name, count in (output.get("counts") or {}).items():
            self._count_names(name)
            results.append(count if torch.is_tensor(count) else torch.full((), count, dtype=torch.float64))
        return tuple(results)


class Capture:
    """Needs only the parameters' shapes, so a rank can capture again after it has dropped most of them."""

    def __init__(self, model: nn.Module, batch: FlatBatch, device: torch.device, amp_dtype: torch.dtype | None) -> None:
        self.count_names: list[str] = []
        program = _export(_Root(model, batch, self.count_names), batch, device, amp_dtype)
        self.module: fx.GraphModule = program.graph_module
        self.inputs: list[fx.Node] = []
        self.state: dict[fx.Node, str] = {}
        """The nodes of parameters and buffers, each with its first name in the model."""
        self.constants: dict[fx.Node, torch.Tensor] = {}
        first_names, weights = _first_names(model), {parameter.untyped_storage() for parameter in model.parameters()}
        placeholders = self.module.graph.find_nodes(op="placeholder")
        for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
            if spec.kind.name == "USER_INPUT":
                self.inputs.append(node)
            elif spec.kind.name in ("PARAMETER", "BUFFER"):
                self.state[node] = first_names[str(spec.target).removeprefix("model.")]
            else:
                self.constants[node] = program.constants[str(spec.target)]
                if torch.is_tensor(self.constants[node]) and self.constants[node].untyped_storage() in weights:
                    raise ConfigurationError(STALE_PARAMETER)
        for node in reversed(self.module.graph.nodes):
            if node.op == "call_function" and any(check in str(node.target) for check in _CHECKS):
                self.module.graph.erase_node(node)
        self._sizes = [[expression(size) for size in node.meta["val"].shape] for node in self.inputs]
        self._ranges = {symbol: bounds for symbol, bounds in program.range_constraints.items() if symbol.is_Symbol}
        symbolic = [size for node in self.inputs for size in node.meta["val"].shape if isinstance(size, torch.SymInt)]
        shapes = symbolic[0].node.shape_env if symbolic else None
        self._guards = list({shapes.replace(guard.expr) for guard in shapes.guards}) if shapes else []

    def bind(self, batch: FlatBatch) -> dict[Any, int] | None:
        """The value of each size symbol for this batch; `None` if the graph doesn't hold for its shapes."""
        import sympy

        pairs = [
            pair
            for sizes, t in zip(self._sizes, batch.tensors, strict=True)
            for pair in zip(sizes, t.shape, strict=True)
        ]
        values = {size: sympy.Integer(actual) for size, actual in pairs if getattr(size, "is_Symbol", False)}
        # Sizes 0 and 1 broadcast and squeeze differently, so a graph for general sizes says nothing about them.
        in_range = all(
            max(2, self._ranges[s].lower) <= v <= self._ranges[s].upper for s, v in values.items() if s in self._ranges
        )
        if not in_range or any(sympy.sympify(size).xreplace(values) != actual for size, actual in pairs):
            return None
        return None if any(guard.xreplace(values) is sympy.false for guard in self._guards) else values


def expression(size: Any) -> Any:
    """A size as a number or a sympy expression."""
    return size.node.expr if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) else size


def module_path(node: fx.Node) -> str:
    """The name of the innermost module in whose forward pass the node arose."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return str(paths[-1]).removeprefix("model").removeprefix(".") if paths else ""


def _plain_generators() -> tuple[Any, ...]:
    _, words, *position = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), position


def _first_names(model: nn.Module) -> dict[str, str]:
    first: dict[int, str] = {}
    named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    return {name: first.setdefault(id(tensor), name) for name, tensor in named}


def _export(root: _Root, batch: FlatBatch, device: torch.device, amp_dtype: torch.dtype | None) -> Any:
    from torch._subclasses import FakeTensorMode

    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        tensors = [torch.empty(tensor.shape, dtype=tensor.dtype, device=device) for tensor in batch.tensors]
    shapes = [
        [{dimension: torch.export.Dim.AUTO for dimension, size in enumerate(t.shape) if size > 1} for t in tensors]
    ]
    autocast = torch.autocast(device.type, amp_dtype, cache_enabled=False) if amp_dtype else nullcontext()
    try:
        with _shapes_only(root, mode, device), _quiet(), _no_custom_backward(), autocast, torch.enable_grad():
            return torch.export.export(root, (tensors,), dynamic_shapes=shapes, strict=False)
    except ConfigurationError:
        raise
    except Exception as error:
        if not _is_capture_limit(error):
            raise  # the model's own fault, which it would have on any backend
        raise _refusal(error, str(error).strip().partition("\n")[0][:200]) from None


def _is_capture_limit(error: Exception) -> bool:
    is_torchs = type(error).__module__.startswith(("torch.fx", "torch._dynamo", "torch._export", "torch._subclasses"))
    signs = ("FakeTensor", "tensor subclass", "SymInt", "symbolic", "torch.export", "list of strings", "data pointer")
    return is_torchs or any(sign in str(error) for sign in signs)


def _refusal(error: Exception | None, cause: str) -> ConfigurationError:
    libraries = (str(Path(torch.__file__).parent), str(Path(__file__).parent), "<")
    frames = traceback.extract_tb(error.__traceback__) if error else traceback.extract_stack()
    own = [frame for frame in frames if not frame.filename.startswith(libraries)]
    place = f"{own[-1].filename}:{own[-1].lineno}: `{own[-1].line}`" if own else "model"
    advice = (
        "A forward pass must not branch on a tensor's value or make it a Python number: use torch.where or a mask. "
    )
    return ConfigurationError(
        f"{place}: the pipeline can't capture this as a graph: {cause}\n{advice if error else ''}"
        "The other backends, such as 'torch_fsdp', run a model as it is."
    )


@contextmanager
def _shapes_only(root: nn.Module, mode: Any, device: torch.device) -> Iterator[None]:
    """Put stand-ins without data in place of the parameters and buffers."""
    places = [
        (table, key, table[key]) for m in root.modules() for table in (m._parameters, m._buffers) for key in table
    ]
    fakes: dict[int, Any] = {}
    try:
        for table, key, tensor in places:
            if tensor is not None:
                if id(tensor) not in fakes:
                    with mode:
                        fake = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
                        fakes[id(tensor)] = (
                            nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else fake
                        )
                table[key] = fakes[id(tensor)]
        yield
    finally:
        for table, key, tensor in places:
            table[key] = tensor  # type: ignore[assignment]


@contextmanager
def _no_custom_backward() -> Iterator[None]:
    """Export keeps only the forward half of an autograd function, and no hook, so the gradient would be wrong."""
    apply = vars(torch.autograd.Function)["apply"]

    def checked_apply(function: type, *args: Any, **kwargs: Any) -> Any:
        if function is CheckpointFunction:  # it only saves memory, and the planner decides on recomputation
            return args[0](*args[2:])
        if not function.__module__.startswith("torch._"):  # export knows the backward pass of its own
            raise _refusal(None, f"the backward pass of {function.__name__} would be lost.")
        return apply.__func__(function, *args, **kwargs)

    def refuse(cause: str, *args: Any, **kwargs: Any) -> Any:
        raise _refusal(None, cause)

    with (
        patch.object(torch.autograd.Function, "apply", classmethod(checked_apply)),
        patch.object(torch.Tensor, "register_hook", partial(refuse, "the hook on this gradient would be lost.")),
        patch.object(torch.autograd, "grad", partial(refuse, "a gradient can't be taken across stages in mid-pass.")),
    ):
        yield


@contextmanager
def _quiet() -> Iterator[None]:
    """Export prints its partial graph when it fails."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(before)
