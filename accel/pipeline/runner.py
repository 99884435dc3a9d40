"""Running one rank's chunks over a step's microbatches.

torch's schedules want the same shapes in every microbatch. So whatever crosses a cut is packed into a flat tensor of
the step's largest size (and one of bytes, if anything is not floating-point), and a stage is told only which
microbatch to run.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from accel.common import devices
from accel.pipeline.capture import FlatBatch
from accel.pipeline.deployment import Deployment
from accel.pipeline.program import Bound
from accel.pipeline.stages import Slot

Tensors = tuple[torch.Tensor, ...]
Backward = Callable[[Sequence[torch.Tensor]], None]
"""Takes the gradient of each microbatch's loss."""


@dataclass
class Work:
    """A microbatch. After the last chunk has run, `output` is its loss and counts."""

    batch: FlatBatch
    bound: Bound
    output: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class _Packet:
    """The sizes of what is sent over one cut."""

    floats: int
    dtype: torch.dtype
    other_bytes: int

    @staticmethod
    def holding(microbatches: Sequence[list[Slot]]) -> "_Packet":
        floats = [[slot for slot in slots if slot.dtype.is_floating_point] for slots in microbatches]
        dtype = reduce(torch.promote_types, {slot.dtype for slots in floats for slot in slots} or {torch.float32})
        other = max(
            sum(_padded_bytes(slot) for slot in slots if not slot.dtype.is_floating_point) for slots in microbatches
        )
        return _Packet(max(1, *(sum(slot.numel for slot in slots) for slots in floats)), dtype, other)

    def empty(self, device: torch.device) -> Tensors:
        floats = torch.empty(self.floats, dtype=self.dtype, device=device, requires_grad=True)
        return (
            (floats, torch.empty(self.other_bytes, dtype=torch.uint8, device=device)) if self.other_bytes else (floats,)
        )

    def pack(self, tensors: Sequence[torch.Tensor], device: torch.device) -> Tensors:
        floats = [tensor.to(device, self.dtype).reshape(-1) for tensor in tensors if tensor.is_floating_point()]
        if missing := self.floats - sum(map(len, floats)):
            floats.append(torch.zeros(missing, dtype=self.dtype, device=device))
        packed = floats[0].contiguous() if len(floats) == 1 else torch.cat(floats)
        if not self.other_bytes:
            return (packed,)
        other, offset = torch.zeros(self.other_bytes, dtype=torch.uint8, device=device), 0
        for tensor in tensors:
            if not tensor.is_floating_point():
                if tensor.requires_grad:
                    raise RuntimeError("A complex activation can't cross a pipeline's cut. Set split_points elsewhere.")
                other[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
                offset += _padded_bytes(Slot(tuple(tensor.shape), tensor.dtype))
        return packed, other


def _unpack(packed: Tensors, slots: list[Slot]) -> list[torch.Tensor]:
    sizes = [slot.numel for slot in slots if slot.dtype.is_floating_point]
    whole = packed[0]
    floats = iter([whole] if sizes == [len(whole)] else whole.split([*sizes, len(whole) - sum(sizes)]))
    tensors, offset = [], 0
    for slot in slots:
        if slot.dtype.is_floating_point:
            tensors.append(next(floats).view(slot.shape).to(slot.dtype))
        else:
            tensors.append(
                packed[1][offset : offset + slot.numel * slot.dtype.itemsize].view(slot.dtype).view(slot.shape)
            )
            offset += _padded_bytes(slot)
    return tensors


def _padded_bytes(slot: Slot) -> int:
    return -(-slot.numel * slot.dtype.itemsize // 16) * 16


class Runner:
    """`call(work, chunk, inputs)` runs a chunk. Every method is collective over `group`, the ranks of one pipeline."""

    def __init__(
        self,
        deployment: Deployment,
        group: dist.ProcessGroup | None,
        device: torch.device,
        call: Callable[[Work, int, Sequence[torch.Tensor]], Tensors],
    ) -> None:
        self._deployment, self._group, self._device, self._call = deployment, group, device, call
        self._last = len(deployment.chunks) - 1
        self.chunks = list(range(dist.get_rank(group) if group else 0, self._last + 1, deployment.num_stages))
        self._works: Sequence[Work] = []
        self._packets: dict[int, _Packet] = {}
        self._schedule: tuple[object, Any] = (None, None)

    def train(self, works: Sequence[Work], scales: torch.Tensor) -> None:
        """Forward and backward passes in the deployment's schedule. Each loss is multiplied by its scale."""
        if self._last == 0:
            for work, scale in zip(works, scales, strict=True):
                self.forward([work])([scale])
            return
        self._works, self._packets = works, self._packets_for(works)
        if self._schedule[0] != (key := (len(works), self._packets)):
            self._schedule = key, None  # free the old receive buffers first
            self._schedule = key, self._build_schedule(len(works))
        numbers = torch.arange(len(works), device=devices.HOST)
        try:
            self._schedule[1].step(*[numbers] * (0 in self.chunks), number=numbers, target=scales, return_outputs=False)
        except RuntimeError as error:  # torch wraps what a stage raises in a dump of its arguments
            raise error.__cause__ if error.__cause__ and "failed to run" in str(error) else error from None
        finally:
            self._works = []

    def forward(self, works: Sequence[Work]) -> Backward:
        """Only the forward passes. Returns a function that runs the backward passes, which makes it GPipe's order."""
        tape = []
        for index, work in enumerate(works):
            packets = self._packets_for([work])
            for chunk in self.chunks:
                received = packets[chunk].empty(self._device) if chunk else ()
                for tensor in received:
                    dist.recv(tensor.detach(), group=self._group, group_src=self._stage(chunk - 1))
                sent = self._run(work, chunk, received, packets)
                for tensor in sent if chunk < self._last else ():
                    dist.send(tensor.detach(), group=self._group, group_dst=self._stage(chunk + 1))
                if torch.is_grad_enabled():
                    tape.append((index, chunk, received[:1], sent[0]))

        def backward(scales: Sequence[torch.Tensor]) -> None:
            while tape:
                index, chunk, received, sent = tape.pop()
                gradient = scales[index].to(sent).reshape(sent.shape) if chunk == self._last else torch.empty_like(sent)
                if chunk < self._last:
                    dist.recv(gradient, group=self._group, group_src=self._stage(chunk + 1))
                if sent.requires_grad:
                    sent.backward(gradient)
                for tensor in received:
                    back = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
                    dist.send(back, group=self._group, group_dst=self._stage(chunk - 1))

        return backward

    def _stage(self, chunk: int) -> int:
        return chunk % self._deployment.num_stages

    def _packets_for(self, works: Sequence[Work]) -> dict[int, _Packet]:
        """Of every cut, not only this rank's: all ranks must rebuild their schedules at the same steps."""
        return {cut: _Packet.holding([work.bound.slots(cut) for work in works]) for cut in range(1, self._last + 1)}

    def _run(self, work: Work, chunk: int, received: Tensors, packets: dict[int, _Packet]) -> Tensors:
        outputs = self._call(work, chunk, _unpack(received, work.bound.slots(chunk)) if chunk else [])
        if chunk < self._last:
            return packets[chunk + 1].pack(outputs, self._device)
        loss, *counts = (output.detach() for output in outputs)
        work.output = {
            "loss": loss,
            "counts": dict(zip(work.bound.variant.graph.capture.count_names, counts, strict=True)),
        }
        return (outputs[0].float().view(1),)

    def _run_numbered(self, chunk: int, number: int, received: Tensors) -> Tensors:
        return self._run(self._works[number], chunk, received, self._packets)

    def _build_schedule(self, count: int) -> Any:
        from torch.distributed import pipelining

        stages, stages_per_rank, ranks = list[Any](), len(self.chunks), self._deployment.num_stages
        for chunk in self.chunks:
            inputs = self._packets[chunk].empty(devices.META) if chunk else (torch.zeros(1, dtype=torch.long),)
            is_last = chunk == self._last
            outputs = (torch.zeros(1, requires_grad=True),) if is_last else self._packets[chunk + 1].empty(devices.META)
            module = _Stage(partial(self._run_numbered, chunk))
            stages.append(
                pipelining.PipelineStage(
                    module, chunk, self._last + 1, self._device, inputs, outputs, group=self._group
                )
            )
        options: dict[str, Any] = {"loss_fn": lambda loss, scale: (loss[0] * scale).sum(), "scale_grads": False}
        if stages_per_rank > 1:
            interleaves = count >= ranks and count % (count // ranks) == 0
            kind = pipelining.ScheduleInterleaved1F1B if interleaves else pipelining.ScheduleLoopedBFS
            return kind(stages, count, **options)
        is_gpipe = self._deployment.schedule == "gpipe" or count < ranks
        return (pipelining.ScheduleGPipe if is_gpipe else pipelining.Schedule1F1B)(stages[0], count, **options)


class _Stage(nn.Module):
    def __init__(self, run: Callable[[int, Tensors], Tensors]) -> None:
        super().__init__()
        self._run = run

    def forward(self, *received: torch.Tensor, number: torch.Tensor) -> Tensors:
        return self._run(int(number), received)
