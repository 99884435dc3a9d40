"""Running one rank's chunks over a step's microbatches, in the order that `schedules` gives.

torch's own schedules are built for one number of microbatches, all of one shape. Ours differ from step to step, so
each message here has its own size, and nothing is built for a shape.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from accel.data.order import ExampleKey
from accel.parallel.microbatches import running
from accel.parallel.pipeline.graph.batches import FlatBatch
from accel.parallel.pipeline.graph.deferral import WeightProducts
from accel.parallel.pipeline.graph.subgraphs import Function, Slot, Subgraph
from accel.parallel.pipeline.messages import Incoming, Messenger
from accel.parallel.pipeline.plan.deployment import Deployment
from accel.parallel.pipeline.plan.schedules import Task, actions_of, defers_weights
from accel.parallel.pipeline.program import Bound

Tensors = Sequence[torch.Tensor]


@dataclass
class Work:
    """A microbatch. After the last chunk has run, `output` is its loss and counts."""

    batch: FlatBatch
    bound: Bound
    keys: tuple[ExampleKey, ...]
    output: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Stage:
    """What stays the same on a rank from step to step."""

    deployment: Deployment
    number: int
    messenger: Messenger
    device: torch.device
    compile: bool


class Step:
    """Some microbatches on their way through a stage. Every method is collective over the ranks of one pipeline.

    `state` gives a parameter or a buffer by its name. `scales` are the gradients of the microbatches' losses.
    """

    def __init__(
        self,
        stage: Stage,
        works: Sequence[Work],
        state: Callable[[str], torch.Tensor],
        amp_dtype: torch.dtype | None,
    ) -> None:
        self._stage = stage
        self._works = works
        self._state = state
        self._amp_dtype = amp_dtype

        deployment = stage.deployment
        self._last_chunk = len(deployment.chunks) - 1
        self._actions = actions_of(deployment.schedule, deployment.num_stages, len(works), stage.number)

        self._incoming: dict[Task, Incoming] = {}
        self._ends: dict[tuple[int, int], tuple[Tensors, Tensors]] = {}
        """By chunk and microbatch, the inputs and outputs of each forward pass whose backward pass is yet to come."""
        self._products: dict[tuple[int, int], WeightProducts] = {}
        """By the same, what the backward pass leaves to the weights' task."""

    def train(self, scales: Tensors) -> None:
        """Forward and backward passes, in the deployment's schedule."""
        self._run(scales, forward=True, backward=True)

    def forward(self) -> None:
        self._run([], forward=True, backward=False)

    def backward(self, scales: Tensors) -> None:
        """After `forward`, which makes it GPipe's order."""
        self._run(scales, forward=False, backward=True)

    def _run(self, scales: Tensors, forward: bool, backward: bool) -> None:
        for task, is_receive in self._actions:
            is_wanted = backward if task.is_backward else forward
            if not is_wanted:
                continue
            if is_receive:
                self._post_receive(task)
            elif task.is_for_weights:
                self._weights_pass(task)
            elif task.is_backward:
                self._backward_pass(task, scales[task.microbatch])
            else:
                self._forward_pass(task)
        self._stage.messenger.finish_sending()

    def _forward_pass(self, task: Task) -> None:
        work = self._works[task.microbatch]

        inputs = self._incoming.pop(task).tensors() if task.chunk else []
        for tensor, slot in zip(inputs, work.bound.slots(task.chunk), strict=True):
            tensor.requires_grad_(slot.has_gradient and torch.is_grad_enabled())

        outputs = self._call(task, inputs)

        if task.chunk < self._last_chunk:
            self._send(task, outputs)
            ends = _with_gradients(outputs, work.bound.slots(task.chunk + 1))
        else:
            loss, *counts = (output.detach() for output in outputs)
            names = work.bound.variant.graph.capture.count_names
            work.output = {"loss": loss, "counts": dict(zip(names, counts, strict=True))}
            ends = [outputs[0]]

        if torch.is_grad_enabled():
            starts = _with_gradients(inputs, work.bound.slots(task.chunk))
            self._ends[task.chunk, task.microbatch] = (starts, ends)

    def _backward_pass(self, task: Task, scale: torch.Tensor) -> None:
        inputs, outputs = self._ends.pop((task.chunk, task.microbatch))
        arrived = [scale] if task.chunk == self._last_chunk else self._incoming.pop(task).tensors()

        roots = []
        gradients = []
        for output, gradient in zip(outputs, arrived, strict=True):
            if output.requires_grad:  # what comes from frozen weights alone has no backward pass
                roots.append(output)
                gradients.append(gradient.to(output))
        if roots:
            torch.autograd.backward(roots, gradients)

        if task.chunk:
            self._send(task, [torch.zeros_like(x) if x.grad is None else x.grad.to_dense() for x in inputs])
        if products := self._products.get((task.chunk, task.microbatch)):
            subgraph = self._works[task.microbatch].bound.variant.chunk(task.chunk)
            products.part_from_gradients(map(self._state, subgraph.state_names))

    def _weights_pass(self, task: Task) -> None:
        if products := self._products.pop((task.chunk, task.microbatch), None):
            products.finish()

    def _post_receive(self, task: Task) -> None:
        sender = task.source.chunk % self._stage.deployment.num_stages
        self._incoming[task] = self._stage.messenger.receive(self._slots_into(task), sender)

    def _send(self, task: Task, tensors: Tensors) -> None:
        receiver = task.target.chunk % self._stage.deployment.num_stages
        lane = (task.chunk, task.is_backward)
        self._stage.messenger.send(tensors, self._slots_into(task.target), receiver, lane)

    def _slots_into(self, task: Task) -> list[Slot]:
        bound = self._works[task.microbatch].bound
        if task.is_backward:
            return [slot for slot in bound.slots(task.chunk + 1) if slot.has_gradient]
        return bound.slots(task.chunk)

    def _function_for(self, task: Task, subgraph: Subgraph) -> Function:
        if self._stage.compile:
            return subgraph.compiled
        deployment = self._stage.deployment
        if not torch.is_grad_enabled() or not defers_weights(deployment.schedule, deployment.num_stages, task.chunk):
            return subgraph.module
        products = WeightProducts()
        self._products[task.chunk, task.microbatch] = products
        return partial(subgraph.deferring, products)

    def _call(self, task: Task, inputs: Tensors) -> Tensors:
        """One chunk's forward pass.

        The pass updates copies of the buffers that it writes. Later microbatches change the real ones before this
        one's backward pass, which must see them as they were, and must not update them again if it recomputes.
        """
        work = self._works[task.microbatch]
        subgraph = work.bound.variant.chunk(task.chunk)
        module = self._function_for(task, subgraph)
        device = self._stage.device
        before = {name: self._state(name).clone() for name in subgraph.written_buffers}

        def run(*_: torch.Tensor) -> tuple[Tensors, Mapping[str, torch.Tensor]]:
            buffers = {name: buffer.clone() for name, buffer in before.items()}

            def state(name: str) -> torch.Tensor:
                return buffers[name] if name in buffers else self._state(name)

            arguments = subgraph.arguments(state, work.batch.tensors, work.bound.sizes, device)
            autocast = torch.autocast(device.type, self._amp_dtype, enabled=self._amp_dtype is not None)
            with running(work.keys), autocast:
                return module(*inputs, *arguments), buffers

        if self._stage.deployment.recompute and torch.is_grad_enabled():
            # torch repeats the random draws only of the devices that it finds among the arguments.
            outputs, after = checkpoint(run, torch.empty(0, device=device), use_reentrant=False)
        else:
            outputs, after = run()

        for name, buffer in after.items():
            self._state(name).data.copy_(buffer.detach())
        return outputs


def _with_gradients(tensors: Tensors, slots: Sequence[Slot]) -> Tensors:
    return [tensor for tensor, slot in zip(tensors, slots, strict=True) if slot.has_gradient]
