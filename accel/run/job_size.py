"""Sizing a batch job by the planner: the fewest nodes and processes on which it fits, and a node's main memory."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from accel.backends.accelerator import DdpAccelerator
from accel.backends.auto import AutoAccelerator
from accel.common import devices
from accel.common.config.loading import load_config
from accel.common.data_warnings import counted
from accel.common.errors import ConfigurationError
from accel.costs.layouts import Layout
from accel.costs.memory import USABLE_SHARE, ModelSize, describe_bytes, state_bytes
from accel.planning.offers import Offer
from accel.planning.search import Search
from accel.run.auto_backend import search_for
from accel.run.config import Config
from accel.run.planned_run import PlannedRun, Target
from accel.transforms.patching import find_blocks

logger = logging.getLogger(__name__)

_GPU_COUNTS = (1, 2, 4, 8)
"""The processes that a node is tried with, if nobody has said how many GPUs it has."""
_NODE_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_IDLE_BYTES = 2 << 30
"""The main memory of a process that has imported torch and transformers, and read its data."""
_IDLE_BYTES_WITH_GPU = 8 << 30
"""The same with the GPU's runtime, NCCL's buffers and the compiler."""


@dataclass(frozen=True, kw_only=True)
class Resources:
    """What a job asks for. `None` is for the planner to decide, and sizes are in bytes."""

    nodes: int | None
    processes: int | None
    """On each node, as is `memory`."""
    memory: float | None
    has_gpus: bool
    gpu_memory: float | None = None
    prediction: str = ""


class DoesNotFit(ConfigurationError):
    """The job was planned, and is too large for what it may ask for."""


@dataclass(frozen=True)
class _Need:
    """The layout with which a job would run on some ranks."""

    backend: str
    layout: Layout
    memory: float
    """The peak bytes on a rank's device."""


def size_job(config: Config, given: Resources) -> Resources:
    """Fill in what is not `given`. The model is not allocated, and no device is needed."""
    if given.has_gpus and config.parse().cluster.device == "auto":  # a login node would plan for its own CPU
        config = replace(config, data=load_config(config.data, {"distributed.device": devices.GPU.type}))
    smallest = None
    for plan, search in _plans(config, list(_sizes_to_try(given))):
        processes = plan.target.ranks_per_node
        nodes = plan.world_size // processes
        limit = _memory_limit(plan, given)
        if limit is None and given.has_gpus and not (given.nodes and given.processes):
            logger.warning("The GPUs' memory is unknown, so the job is taken to fit. Give it as --gpu-memory.")
        if (need := _need_on(plan, replace(search, memory_limit=limit))) is None:
            continue
        ranks = counted(plan.world_size, "rank")
        amount = f"'{need.backend}' on {ranks} is predicted to need {describe_bytes(need.memory)} a rank"
        if limit is None or need.memory * search.reserve <= limit:
            memory = given.memory or processes * _main_memory(plan, need, search.reserve)
            return replace(given, nodes=nodes, processes=processes, memory=memory, prediction=amount)
        if smallest and need.memory > 0.99 * smallest[0] and nodes > 1:  # more ranks have stopped helping
            break
        smallest = need.memory, f"{amount} and a tenth in reserve, and a rank can use {describe_bytes(limit)}"

    cause = smallest[1] if smallest else "its backend offers no layout"
    raise DoesNotFit(f"{config.name}: the job does not fit: {cause}. `accel train --dry-run` says what would.")


def _sizes_to_try(given: Resources) -> Iterator[tuple[int, int]]:
    """Yield (nodes, processes on each), the fewest ranks first. A node is filled before another is added."""
    counts = [given.processes] if given.processes else _GPU_COUNTS if given.has_gpus else [1]
    yield from ((given.nodes or 1, processes) for processes in counts)
    if not given.nodes:
        yield from ((nodes, counts[-1]) for nodes in _NODE_COUNTS[1:])


def _plans(config: Config, sizes: list[tuple[int, int]]) -> Iterator[tuple[PlannedRun, Search]]:
    """Yield the plan for each size that the backend takes, or raise its first refusal if it takes none."""
    experiment = config.parse()
    device = Target.of(experiment.cluster, 1).device
    refusals = []
    first = None
    for nodes, processes in sizes:
        ranks = nodes * processes
        try:
            with config.naming_errors():
                backend = experiment.build_accelerator(ranks, device=device)
        except ConfigurationError as error:  # such as a mesh whose degrees don't divide the ranks
            refusals.append(error)
            continue
        # The model is traced once, unless a step's size goes by the number of ranks.
        if first is None or experiment.global_batch_size(ranks) != first[0].options.global_batch_size:
            plan = PlannedRun.build(config, ranks, allocate=False, nodes=nodes)
            first = plan, search_for(config, plan, plan.hardware(measure=False), None)
        plan, search = first
        plan = replace(
            plan, world_size=ranks, accelerator=backend, target=replace(plan.target, ranks_per_node=processes)
        )
        yield plan, replace(search, world_size=ranks, hardware=plan.hardware(measure=False))
    if first is None:
        raise refusals[0]


def _memory_limit(plan: PlannedRun, given: Resources) -> float | None:
    """Return the bytes that a rank may use, if they are known."""
    if limit_gb := getattr(plan.accelerator, "memory_limit_gb", None):
        return min(limit_gb * 2**30, (given.gpu_memory or math.inf) * USABLE_SHARE)
    if not given.has_gpus:
        return given.memory and given.memory * USABLE_SHARE / plan.target.ranks_per_node
    if given.gpu_memory:
        return given.gpu_memory * USABLE_SHARE
    # This machine's GPU may be smaller than the nodes', so it overrules no size that the user has chosen.
    return None if given.nodes and given.processes else plan.target.free_memory()


def _need_on(plan: PlannedRun, search: Search) -> _Need | None:
    """Return `auto`'s choice, or the configured backend at its smallest; `None` if it has no layout here."""
    backend = plan.accelerator
    if isinstance(backend, AutoAccelerator):
        if not (candidates := search.all_candidates()):
            return None
        choice = candidates[0]
        backend = DdpAccelerator.from_config(choice.section, world_size=plan.world_size, cuda_device=backend.device)
        return _Need(choice.backend, backend.describe_layout(plan.model), choice.memory)

    layout = backend.describe_layout(plan.model)
    memory_of = backend.memory_estimator(plan.model, plan.options)
    situations = [estimate.situation for estimate in search.estimates(Offer(layout))]
    if plan.target.is_host and search.survey.pins.recompute is None:  # a run turns it on by itself only on a device
        situations = [situation for situation in situations if not situation.recompute]
    return _Need(backend.registered_name(), layout, min(map(memory_of, situations))) if situations else None


def _main_memory(plan: PlannedRun, need: _Need, reserve: float) -> float:
    """Estimate a process's peak bytes of main memory. Mapped files don't count, since they give way."""
    layout = need.layout
    size = ModelSize.of(plan.model, find_blocks(plan.model), activations=0)
    state = state_bytes(size.parameters, size.trainable, plan.options.optimizer_states)
    own_state = state * layout.replicas / layout.size
    checkpointer = plan.experiment.trainer.checkpointer
    copied = own_state if checkpointer and checkpointer.asynchronous else 0
    if plan.target.is_host:
        return _IDLE_BYTES + reserve * (need.memory + copied)
    # A replica is built in main memory before it moves to its GPU. Parts of a model pass through a unit at a time.
    loading = size.parameters if layout.replicas == layout.size else size.largest_unit
    is_offloaded = plan.experiment.accelerator.arguments.get("cpu_offload", False)
    return _IDLE_BYTES_WITH_GPU + reserve * (max(loading, copied) + own_state * is_offloaded)
