"""A rank's stage: cutting the model, and running its chunks over a step's microbatches in the schedule's order.

torch's own schedules are built for one number of microbatches, all of one shape. Ours differ from step to step, so
nothing here is built for a shape.
"""

import logging
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._pytree import tree_map_only

from accel.checkpoint.tensors import plain_name
from accel.common import devices
from accel.common.errors import ConfigurationError, some_of
from accel.common.randomness import preserved_randomness, random_state, set_random_state
from accel.common.ranks import Ranks
from accel.costs.layouts import ParallelLayout
from accel.costs.schedules import Task, actions_of, defers_weights
from accel.data.microbatches import Microbatch, as_packed, loss_of, partial_pass, running, tensors_in, to_device
from accel.parallel.blocks import pack_saved, unpack_saved
from accel.parallel.pipeline.messages import Incoming, Message, Messenger
from accel.parallel.pipeline.placement import CallTrace, Placement, place_on_stages, refuse_on_stages, state_of
from accel.parallel.pipeline.replay import ADVICE, Absent, Handover, Holdings, Replay, replaying
from accel.parallel.pipeline.weight_gradients import WeightGradients
from accel.parallel.rank_mesh import RankMesh
from accel.transforms.module_state import attributes_kept
from accel.transforms.patching import Forward, Patch, find_blocks, has_parameters, patch_forward
from accel.transforms.probe import Probe

logger = logging.getLogger(__name__)

_TOLERANCE = 1e-3


# Cutting a model.


def cut_into_stages(
    model: nn.Module, layout: ParallelLayout, example: dict[str, Any], device: torch.device
) -> Placement:
    """Collective. Probe the whole model, patch it to run in parts, and check that those give its result."""
    trial = model.trial_batch(example) if hasattr(model, "trial_batch") else example  # type: ignore[operator]
    trace = CallTrace(model, device)
    batch = to_device(as_packed(model, trial), device)
    output = trace.trace(batch)
    if model.training:
        try:
            with attributes_kept(model):
                trace.trace(to_device(as_packed(model.eval(), trial), device))
        except Exception as error:  # it may never be evaluated; if it is, the fault comes again
            if devices.memory_failure(error):
                raise
            logger.debug("The probe of the model in evaluation mode ended early: %r", error)
            del trace.timelines[1:]

    def decide() -> dict[str, Any]:
        placement = place_on_stages(model, trace, layout.split_points or (), layout.stages)
        if layout.size > 1:
            refuse_on_stages(trace, placement, layout)
        return asdict(placement)

    placement = Placement(**Ranks().on_first(decide))
    _patch(model, placement)
    if layout.stages > 1:
        Ranks().together(lambda: check_parts(model, placement, layout, batch, output, device))
    return placement


def _patch(model: nn.Module, placement: Placement) -> None:
    patch_forward(model, Patch.STAGE, _in_parts)
    for path in placement.closed:
        module = model.get_submodule(path)
        patch_forward(module, Patch.STAGE, partial(_as_event, path, list(module.modules())))
    for path in placement.callers:
        if not isinstance(module := model.get_submodule(path), torch.jit.ScriptModule):  # which takes no hooks
            module.register_forward_pre_hook(partial(_enter, path), prepend=True)


def _in_parts(forward: Forward) -> Forward:
    is_running = False

    @wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_running
        if Replay.running is None or is_running:  # a model may call itself
            return forward(*args, **kwargs)
        is_running = True
        try:
            return Replay.running.run_model(forward, *args, **kwargs)
        finally:
            is_running = False

    return run


def _as_event(path: str, parts: list[nn.Module], forward: Forward) -> Forward:
    @wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        if Replay.running is None:  # it is being recomputed, or the model is whole for the time being
            return forward(*args, **kwargs)
        return Replay.running.call(path, parts, forward, args, kwargs)

    return run


def _enter(path: str, *unused: Any) -> None:
    if Replay.running is not None:
        Replay.running.enter(path)


def check_parts(
    model: nn.Module,
    placement: Placement,
    layout: ParallelLayout,
    batch: dict[str, Any],
    wanted: Any,
    device: torch.device,
) -> None:
    """Run all chunks in this process, each on the modules' first state, and refuse another result than `wanted`."""
    probe = Probe(model, device)
    chunks = (len(layout.split_points or ()) + 1) * placement.laps
    handover = Handover()
    output = None
    with probe.watching():
        for chunk in range(chunks):
            is_last = chunk == chunks - 1
            with attributes_kept(model):
                replay = Replay(handover, _holdings(state_of(model), placement, chunk % layout.stages, device), is_last)
                with partial_pass(not is_last), replaying(replay):
                    output = probe.run(tree_map_only(Tensor, torch.clone, batch))
                if replay.handover is not None:
                    handover = replay.handover
                    handover.tensors = {number: tensor.clone() for number, tensor in handover.tensors.items()}

    def compared(result: Any) -> list[Tensor]:
        parts = {key: result.get(key) for key in ("loss", "counts")} if isinstance(result, Mapping) else None
        return [tensor.double() for tensor in tensors_in(parts) if tensor.is_floating_point()]

    for got, expected in zip(compared(output), compared(wanted), strict=False):
        if (got - expected).norm() > _TOLERANCE * expected.norm() + 1e-6:
            raise ConfigurationError(
                f"model: gives another result when it is cut before {some_of(layout.split_points or ())}. A module "
                f"hands something on in a way that can't be followed. Return it from `forward`. {ADVICE}"
            )


def _holdings(state: Mapping[str, Tensor], placement: Placement, stage: int, device: torch.device) -> Holdings:
    return Holdings(
        state={id(tensor): name for name, tensor in state.items()},
        foreign_state={
            id(tensor) for name, tensor in state.items() if stage not in placement.holders.get(name, [stage])
        },
        foreign_modules={path for path, stages in placement.callers.items() if stage not in stages},
        device=device,
    )


def units_of_work(model: nn.Module, placement: Placement) -> tuple[list[nn.Module], list[nn.Module]]:
    """Return the modules to compile, and those to recompute: the blocks, or else the closed modules in their place."""
    closed = [module for module in map(model.get_submodule, placement.closed) if has_parameters(module)]
    paths = {module: path for path, module in model.named_modules()}
    blocks = find_blocks(model)
    if not blocks:
        return closed, closed
    whole = [block for block in blocks if len(placement.callers.get(paths[block], ())) == 1]
    within_cut = {part for block in blocks if block not in whole for part in block.modules()}
    if opened := [paths[block] for block in whole if block not in closed]:
        logger.info("Later stages follow the code of %s, which give more than their results.", some_of(opened, 3))
    return [block for block in blocks if block in closed], whole + [part for part in closed if part in within_cut]


# Running a stage.


@dataclass
class Work:
    """A microbatch on its way. After the last chunk has run, `output` is the model's."""

    microbatch: Microbatch
    inputs: dict[str, Any]
    output: dict[str, Any] = field(default_factory=dict)


class Chunks(nn.Module):
    """Runs a chunk. It is FSDP's root, whose hooks must see each pass end, though the model's ends in an exception."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, call: Callable[[], Any]) -> Any:
        return call()


class Stage:
    """Every method that runs passes is collective over the ranks of one pipeline."""

    def __init__(
        self, model: nn.Module, placement: Placement, layout: ParallelLayout, mesh: RankMesh, device: torch.device
    ) -> None:
        """Collective."""
        self.root = Chunks(model)
        self.placement = placement
        self.holders = {plain_name(name): tuple(stages) for name, stages in placement.holders.items()}
        self.number = mesh.index("stages")
        self.pipeline = mesh.group("stages")
        self.chunks = (len(layout.split_points or ()) + 1) * placement.laps
        self.layout = layout
        self.device = device
        self.messenger = self.pipeline and Messenger(self.pipeline, device)
        self.weights: list[nn.Parameter] = []
        """Those whose gradients a zero-bubble schedule may defer."""
        self.first_draws: dict[Any, dict[str, Any]] = {}
        """For a step loss: the RNG state of a microbatch's pass without gradients, for its second pass."""

        self._model = model
        self._holdings = Holdings({}, (), (), device)
        self._buffers = {
            name: (model.get_submodule(name.rpartition(".")[0])._buffers, name.rpartition(".")[2])
            for name, tensor in state_of(model).items()
            if not isinstance(tensor, nn.Parameter)
        }
        self._known_buffers: list[Any] | None = None

    def holds(self, name: str) -> bool:
        return self.number in self.holders[plain_name(name)]

    def keeps(self, name: str) -> bool:
        """Return whether this stage's copy of a weight is the one that is saved."""
        return self.number == self.holders[plain_name(name)][0]

    @contextmanager
    def hiding_hooks(self) -> Iterator[None]:
        """The forward hooks that FSDP adds in this context are no part of the record, and don't run in a replay."""
        kinds = [(True, "_forward_pre_hooks"), (False, "_forward_hooks")]
        tables = [(is_before, getattr(module, key)) for module in self._model.modules() for is_before, key in kinds]
        earlier = [set(table) for _, table in tables]
        yield
        for (is_before, table), known in zip(tables, earlier, strict=True):
            table.update({key: partial(_hidden, is_before, hook) for key, hook in table.items() if key not in known})

    def run_chunk(self, chunk: int, work: Work, received: Handover, autocast: Callable[[], Any]) -> Replay:
        is_last = chunk == self.chunks - 1
        buffers = self._note_buffers()
        replay = Replay(received, self._holdings, is_last)
        inputs = work.inputs
        if self.chunks > self.layout.stages:  # the model may change its batch in place, and this rank runs it again
            inputs = tree_map_only(Tensor, torch.clone, inputs)

        def call() -> list[Tensor]:
            with replaying(replay):
                work.output = self._model(**inputs)
                return [loss_of(work.output)]
            return list(replay.handover.tensors.values())

        with ExitStack() as contexts:
            updated = {id(buffers[name]) for name in self.placement.updated_buffers}
            if updated or not is_last:
                contexts.enter_context(saved_tensors_hooks(partial(_pack, updated), unpack_saved))
            if work.microbatch.is_final and self._model.training:
                contexts.enter_context(self._drawing_as_before(chunk, work.microbatch))
            with running(work.microbatch.keys), partial_pass(not is_last), autocast():
                self.root(call)
        return replay

    def infer(self, forward: Callable[[], Tensor]) -> Tensor | None:
        """Run this stage's chunks of one pass without gradients. Only the last stage has its result."""
        outputs: list[Tensor] = []

        def call(replay: Replay) -> None:
            with replaying(replay):
                outputs.append(forward())

        self._note_buffers()
        stages = self.layout.stages
        handover = Handover()
        for chunk in range(self.number, self.chunks, stages):
            if chunk and self.messenger:
                info, tensors = self.messenger.receive((chunk - 1) % stages).wait()
                handover = Handover(tensors, **info)  # type: ignore[arg-type]
            replay = Replay(handover, self._holdings, is_last=chunk == self.chunks - 1)
            with partial_pass(chunk < self.chunks - 1):
                self.root(partial(call, replay))
            handover = replay.handover or handover
            if replay.handover and self.messenger:
                self.messenger.send(_as_message(handover), (chunk + 1) % stages, lane=chunk)
        if self.messenger:
            self.messenger.finish()
        return outputs[0] if outputs else None

    def _note_buffers(self) -> dict[str, Any]:
        """Return the buffers, and take note of any that a module has replaced."""
        buffers = {name: table[key] for name, (table, key) in self._buffers.items()}
        if self._known_buffers is None or any(map(operator.is_not, buffers.values(), self._known_buffers)):
            self._known_buffers = list(buffers.values())
            self._holdings = _holdings(state_of(self._model), self.placement, self.number, self.device)
        return buffers

    @contextmanager
    def _drawing_as_before(self, chunk: int, microbatch: Microbatch) -> Iterator[None]:
        key = (chunk, microbatch.keys)
        if not torch.is_grad_enabled():
            self.first_draws[key] = random_state(self.device)
        is_repeat = torch.is_grad_enabled() and key in self.first_draws
        with preserved_randomness(self.device) if is_repeat else nullcontext():
            if is_repeat:
                set_random_state(self.device, self.first_draws.pop(key))
            yield


def _as_message(handover: Handover) -> Message:
    return Message({key: value for key, value in vars(handover).items() if key != "tensors"}, handover.tensors)


def _hidden(is_before: bool, hook: Callable[..., Any], *args: Any) -> Any:
    replay = Replay.running
    if replay is None:
        return hook(*args)
    replay.has_begun |= is_before and not replay.is_replaying
    with replay.unseen():
        return hook(*args) if replay.has_begun else None


def _pack(updated_buffers: set[int], tensor: Tensor) -> tuple[Tensor, int]:
    """Autograd must not keep a tensor's Python object alive, or it would be handed over.

    A buffer is copied, since later microbatches update it before this one's backward pass.
    """
    with torch._C.DisableTorchFunction():
        if isinstance(tensor, Absent):
            return tensor, tensor._version
        is_updated = updated_buffers and (id(tensor) in updated_buffers or id(tensor._base) in updated_buffers)
        return pack_saved(tensor.clone() if is_updated else tensor)


class Step:
    """Some microbatches on their way through a stage. `around` gives a context for each pass of a microbatch."""

    def __init__(
        self,
        stage: Stage,
        works: Sequence[Work],
        autocast: Callable[[], Any],
        around: Callable[[Microbatch], AbstractContextManager[Any]],
    ) -> None:
        self._stage = stage
        self._works = works
        self._autocast = autocast
        self._around = around
        layout = stage.layout
        self._actions = actions_of(layout.schedule, layout.stages, len(works), stage.number, stage.placement.laps)

        self._incoming: dict[Task, Incoming] = {}
        self._in_flight: dict[tuple[int, int], tuple[Mapping[int, Tensor], dict[int, Tensor]]] = {}
        """By chunk and microbatch: the outputs of a forward pass, and where its inputs' gradients will be."""
        self._deferred: dict[tuple[int, int], WeightGradients] = {}

    def run(self, forward: bool = True, scales: Sequence[Tensor] | None = None) -> None:
        """`scales` are the gradients of the microbatches' losses. With them, the backward passes run too."""
        for task, is_receive in self._actions:
            if not (scales is not None if task.is_backward else forward):
                continue
            if is_receive:
                assert self._stage.messenger
                self._incoming[task] = self._stage.messenger.receive(task.source.chunk % self._stage.layout.stages)
            elif task.is_for_weights:
                self._deferred.pop((task.chunk, task.microbatch)).finish()
            else:
                with self._around(self._works[task.microbatch].microbatch):
                    self._backward(task, scales) if scales is not None and task.is_backward else self._forward(task)
        if self._stage.messenger:
            self._stage.messenger.finish()

    def _forward(self, task: Task) -> None:
        work = self._works[task.microbatch]
        received = Handover()
        if task.chunk:
            info, tensors = self._incoming.pop(task).wait()
            received = Handover(tensors, **info)  # type: ignore[arg-type]
        replay = self._stage.run_chunk(task.chunk, work, received, self._autocast)

        if (handover := replay.handover) is None:
            outputs = {0: loss_of(work.output)}
        else:
            outputs = handover.tensors
            self._send(task, _as_message(handover))
        if torch.is_grad_enabled():
            roots = {number: tensor for number, tensor in outputs.items() if tensor.requires_grad}
            self._in_flight[task.chunk, task.microbatch] = roots, replay.gradients

    def _backward(self, task: Task, scales: Sequence[Tensor]) -> None:
        key = (task.chunk, task.microbatch)
        roots, of_inputs = self._in_flight.pop(key)
        is_last = task.chunk == self._stage.chunks - 1
        arrived = {0: scales[task.microbatch]} if is_last else self._incoming.pop(task).wait().tensors

        with ExitStack() as contexts:
            if defers_weights(self._stage.layout.schedule, self._stage.layout.stages, task.chunk):
                self._deferred[key] = WeightGradients()
                contexts.enter_context(self._deferred[key].deferring(self._stage.weights))
            if numbers := [number for number in roots if number in arrived]:
                gradients = [arrived[number].to(roots[number]) for number in numbers]
                with running(self._works[task.microbatch].microbatch.keys):
                    torch.autograd.backward([roots[number] for number in numbers], gradients)
        if task.chunk:
            self._send(task, Message(None, of_inputs))
        of_inputs.clear()

    def _send(self, task: Task, message: Message) -> None:
        assert self._stage.messenger
        receiver = task.target.chunk % self._stage.layout.stages
        self._stage.messenger.send(message, receiver, lane=(task.chunk, task.is_backward))
