"""The memory of a block under `torch.compile`, found by tracing it on fake tensors, without generating any code.

A compiled block keeps about half of what an eager one does: its backward pass computes cheap values again, and a value
that passes between two fused operations is never stored. The first is read from the compiler's own partition of the
graph. For the second, elementwise operations are taken to fuse with their neighbours.
"""

import logging
import warnings
from collections import defaultdict
from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from accel.common.compilation import changes_its_state

logger = logging.getLogger(__name__)

_aten = torch.ops.aten
_REDUCTIONS = {_aten.sum, _aten.mean, _aten.var_mean, _aten.amax, _aten.max, _aten.any}
_FUSED_LIKE_ELEMENTWISE = {_aten.cat, _aten.full, _aten.slice_scatter, _aten.select_scatter, _aten.index, _aten.gather}


class BlockMemory(NamedTuple):
    """In bytes."""

    kept: int
    """Saved from the forward pass until the backward pass, including the output."""
    working: int
    """The peak temporary memory of either pass."""


class _Traced(BaseException):
    """Stops the compiler. As a `BaseException`, it passes through the compiler's error handlers."""

    def __init__(self, memory: BlockMemory) -> None:
        self.memory = memory


def compiled_memory(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> BlockMemory | None:
    """Estimate a compiled block's memory. Return `None` (count it as eager) unless it is one graph with a backward."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._inductor.decomposition import select_decomp_table

    def call() -> Any:  # a function of our own, so that the block's graphs and guards are left as they are
        return forward(*args, **kwargs)

    def backend(graph: fx.GraphModule, inputs: list[Any]) -> Any:
        trace = aot_autograd(fw_compiler=_refuse, partition_fn=_partition, decompositions=select_decomp_table())
        return (_refuse if changes_its_state(graph) else trace)(graph, inputs)

    try:
        # The real compilation gives the warnings that matter.
        with _disable_current_modes(), torch.compiler.set_stance("default"), warnings.catch_warnings(action="ignore"):
            torch.compile(call, backend=backend, fullgraph=True, dynamic=False)()
    except _Traced as traced:
        return traced.memory
    except Exception:  # a break in the graph, or anything else that the model does on fake tensors
        logger.debug("A block can't be traced as one graph.", exc_info=True)
    finally:
        torch._dynamo.reset_code(call.__code__)
    return None


def _refuse(graph: fx.GraphModule, inputs: list[Any]) -> Any:
    raise NotImplementedError("The block has no compiled backward pass.")


def _partition(joint: fx.GraphModule, inputs: Any, **options: Any) -> Any:
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    forward, backward = min_cut_rematerialization_partition(joint, inputs, compiler="inductor", **options)
    forward_peak, kept = _peak_and_results(forward.graph)
    backward_peak, _ = _peak_and_results(backward.graph)
    raise _Traced(BlockMemory(kept, max(forward_peak - kept, backward_peak)))


def _peak_and_results(graph: fx.Graph) -> tuple[int, int]:
    """Return the graph's peak allocated bytes, and the bytes of its results. Inputs are not counted."""
    nodes = list(graph.nodes)
    makers: dict[int, int] = {}  # by storage, the node's number
    sizes: dict[int, int] = {}
    readers: dict[int, list[int]] = defaultdict(list)
    for number, node in enumerate(nodes):
        own = _storages(node)
        for storage, nbytes in own.items():
            makers.setdefault(storage, number)
            sizes[storage] = nbytes
        for source in node.all_input_nodes:
            for storage in _storages(source).keys() - own.keys():  # a view reads nothing
                readers[storage].append(number)

    changes = [0] * (len(nodes) + 1)
    for storage, maker in makers.items():
        users = [nodes[number] for number in readers[storage]]
        is_fused = _is_elementwise(nodes[maker]) and all(_is_elementwise(user) or _reduces(user) for user in users)
        if nodes[maker].op == "call_function" and not is_fused:
            changes[maker] += sizes[storage]
            changes[max(readers[storage], default=maker) + 1] -= sizes[storage]
    alive = list(accumulate(changes))
    return max(alive), alive[len(nodes) - 1]


def _storages(node: fx.Node) -> dict[int, int]:
    """The bytes of each storage behind the node's result."""
    results = [] if node.op == "output" else tree_leaves(node.meta.get("val"))
    storages = [result.untyped_storage() for result in results if isinstance(result, torch.Tensor)]
    return {storage._cdata: storage.nbytes() for storage in storages}


def _is_elementwise(node: fx.Node) -> bool:
    operation = node.target
    if not isinstance(operation, torch._ops.OpOverload):
        return False
    is_tagged = torch.Tag.pointwise in operation.tags
    return is_tagged or operation.namespace == "prims" or operation.overloadpacket in _FUSED_LIKE_ELEMENTWISE


def _reduces(node: fx.Node) -> bool:
    return getattr(node.target, "overloadpacket", None) in _REDUCTIONS
