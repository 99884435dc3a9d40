"""`torch.compile` as accel uses it: one graph for all lengths, and eager code where compiling fails.

Blocks go through `compiled`. The chunked head and dropout are custom operators, which the compiler doesn't look into,
so their elementwise parts are marked as `fusible`, and are compiled on their own while `fusing` is in force.
"""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

import torch

logger = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")
Function = Callable[..., Any]

MOST_GRAPHS = 32
"""Dynamo's recompile limit. Lengths share a graph, but modes, kinds of layer and a reference pass each add one."""


class _State:
    """A plain object, since a device's backward pass has a thread of its own, which wouldn't see a `ContextVar`."""

    def __init__(self) -> None:
        self.fuser: Callable[[Function], Function] | None = None
        self.has_failed = False


_state = _State()


def compiled(function: Callable[P, T], dynamic: bool | None = None, **inductor_options: Any) -> Callable[P, T]:
    """Compile the function at its first call. Any part that doesn't compile runs eagerly, and is reported."""
    # With torch's own generator, a pass that is run again draws the same numbers, whichever graph it takes.
    options: dict[str, Any] = {"fallback_random": True} | inductor_options
    graphs = torch.compile(function, backend=_inductor_or_eager, dynamic=dynamic, options=options)
    warnings.filterwarnings("ignore", "Dynamo detected a call to a `functools.lru_cache`")  # transformers has many
    # Graphs are then tried oldest first, so a recomputation takes that of the first pass, though a newer one would do.
    torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]

    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        with compiler_settings(suppress_errors=True):
            return graphs(*args, **kwargs)

    logging.getLogger("torch._dynamo.convert_frame").addFilter(_report_skipped_frame)
    return run


def has_failed() -> bool:
    """Whether some function that was to be compiled runs eagerly."""
    return _state.has_failed


def try_compiler(device: torch.device) -> str | None:
    """Compile a small function for the device. Return the cause if that fails, as it does without a C compiler."""
    _state.has_failed = False
    try:
        with compiler_settings(), torch.no_grad():
            torch.compile(_probe_function, dynamic=False)(torch.ones(8, device=device))
    except Exception as error:  # the tool chain may raise anything
        logger.debug("The compiler's trial failed.", exc_info=True)
        return cause_of(error)
    return None


def require_compiler() -> None:
    """For a function that must not run eagerly, as it would under TORCH_COMPILE_DISABLE."""
    if not torch.compiler.is_compiling():
        raise RuntimeError("torch.compile is turned off")


def cause_of(error: BaseException) -> str:
    """Return the first line of an error, without the compiler's wrapping."""
    error = getattr(error, "inner_exception", error)
    return f"{type(error).__name__}: {error}".strip().splitlines()[0][:200]


@contextmanager
def compiler_settings(**dynamo_options: Any) -> Iterator[None]:
    """Put this around each call of a compiled function, since any call may compile."""
    import torch._dynamo.config as dynamo
    import torch._functorch.config as functorch
    import torch.fx.experimental._config as shapes

    with ExitStack() as settings:
        # DDP would have each block cut into a graph for each of its buckets, though it overlaps between blocks anyway.
        settings.enter_context(dynamo.patch({"recompile_limit": MOST_GRAPHS, "optimize_ddp": False} | dynamo_options))
        # A backward pass that fails to compile must do so while the forward pass can still run eagerly.
        settings.enter_context(functorch.patch(force_non_lazy_backward_lowering=True))
        # Or else a graph would hold only while sizes that were equal by chance stay so.
        settings.enter_context(shapes.patch(use_duck_shape=False))  # type: ignore[attr-defined]
        yield


@contextmanager
def autograd_within_operator() -> Iterator[None]:
    """Let a custom operator's kernel, which runs below autograd, differentiate a function of its own."""
    # Leaving inference mode brings autograd's dispatch keys back. The hooks hide what is saved from any recomputation.
    own_tensors = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
    with torch.inference_mode(False), torch.enable_grad(), own_tensors:
        yield


def fusible(function: Callable[P, T]) -> Callable[P, T]:
    """Mark a function that the compiler can make one kernel of, for any sizes. It is not differentiated."""

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        if _state.fuser is None or torch.compiler.is_compiling():
            return function(*args, **kwargs)
        # Of a view, the compiler would guard on the base too, and write to it by way of a copy.
        plain = [argument.detach() if torch.is_tensor(argument) else argument for argument in args]
        result: T = _state.fuser(function)(*plain, **kwargs)
        return result

    return run


@cache
def _compiled_for_any_size(function: Function) -> Function:
    # The first call may have few rows, for which Inductor would split each row's reduction in all later calls too.
    graphs = compiled(function, dynamic=True, split_reductions=False)

    def run(first: torch.Tensor, *others: Any) -> Any:
        # One graph serves under any autocast and gradient mode, which make no difference to it.
        with torch.no_grad(), torch.autocast(first.device.type, enabled=False, cache_enabled=False):
            return graphs(first, *others)

    return run


@contextmanager
def fusing(fuser: Callable[[Function], Function] | None = _compiled_for_any_size) -> Iterator[None]:
    """Compile the `fusible` functions during the block. Memory estimation passes a `fuser` of its own."""
    outer = _state.fuser
    _state.fuser = fuser
    try:
        yield
    finally:
        _state.fuser = outer


def is_fusing() -> bool:
    return _state.fuser is not None


def changes_its_state(graph: torch.fx.GraphModule) -> bool:
    """Whether a graph that has a backward pass writes a buffer, other than batch norm's count.

    Such a graph stays eager: the compiled backward pass may compute a value again, from the buffer as it is by then.
    """
    inputs = {node.name: node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder")}
    tensors = {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor)}
    is_written = (each._version for name, each in tensors.items() if "buffers" in name and "num_batches" not in name)
    return any(tensor.requires_grad for tensor in tensors.values()) and any(is_written)


def _probe_function(values: torch.Tensor) -> torch.Tensor:
    require_compiler()
    return values.sin() + 1


def _inductor_or_eager(graph: torch.fx.GraphModule, inputs: list[Any], options: Any = None) -> Function:
    """The eager graph is cached like a compiled one, so a recomputation takes the path that the first pass took."""
    from torch._dynamo.exc import RestartAnalysis
    from torch._inductor.compile_fx import compile_fx

    if changes_its_state(graph):
        return graph.forward
    eager = torch.fx.GraphModule(graph, graph.graph.__deepcopy__())  # Inductor changes the one that it is given
    try:
        function: Function = compile_fx(graph, inputs, config_patches=options)  # type: ignore[assignment]
    except RestartAnalysis:
        raise
    except Exception as error:
        logger.debug("Inductor failed.", exc_info=True)
        _report(cause_of(error))
        return eager.forward
    return function


def _report_skipped_frame(record: logging.LogRecord) -> bool:
    """Dynamo tells that it has given up on a function only in its log, and at length."""
    if record.levelno < logging.WARNING:
        return True
    if "recompile_limit" in record.getMessage():
        _report(f"a function needs more than {MOST_GRAPHS} graphs")
    elif record.exc_info and record.exc_info[1]:
        _report(cause_of(record.exc_info[1]))
    else:
        return True
    logger.debug("Dynamo: %s", record.getMessage())
    return False


def _report(cause: str) -> None:
    if not _state.has_failed:
        logger.warning("Compiling failed (%s), so that part of the model runs eagerly.", cause)
    _state.has_failed = True
