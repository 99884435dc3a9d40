"""Passing tensors between the stages of one pipeline.

Both ends work the shapes out from the batch, so a message is only the tensors' bytes, one after the other.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from accel.common import devices
from accel.parallel.pipeline.graph.subgraphs import Slot

_ALIGNMENT = 64
"""In bytes. Each tensor starts at a multiple of this, as a device's kernels expect."""


@dataclass(frozen=True)
class _Transfer:
    """A message on its way. Its memory must stay alive until `wait` has returned."""

    packet: torch.Tensor
    work: dist.Work | None

    def wait(self) -> None:
        """Under NCCL the device's stream waits, and the host goes on."""
        if self.work is not None:
            self.work.wait()


class Incoming:
    """A receive that has been posted."""

    def __init__(self, transfer: _Transfer, slots: Sequence[Slot], device: torch.device) -> None:
        self._transfer = transfer
        self._slots = slots
        self._device = device

    def tensors(self) -> list[torch.Tensor]:
        self._transfer.wait()
        packet = self._transfer.packet.to(self._device, non_blocking=True)
        parts = _parts_of(packet, self._slots)
        return [part.to(slot.device).detach() for part, slot in zip(parts, self._slots, strict=True)]


class Messenger:
    """Sends and receives without waiting. The two ends of a pair must post their messages in the same order."""

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self._group = group
        self._device = device
        self._sending: dict[Hashable, _Transfer] = {}

        # Gloo takes a device's tensors in collectives, but sends and receives only the host's.
        self._wire_device = device
        if group is not None and devices.is_host(devices.collective_device(group)):
            self._wire_device = devices.HOST

    def send(self, tensors: Sequence[torch.Tensor], slots: Sequence[Slot], stage: int, lane: Hashable) -> None:
        """A lane has one message on its way at a time, which bounds the memory that sending takes."""
        if earlier := self._sending.pop(lane, None):
            earlier.wait()

        packet = _empty_packet(slots, self._device)
        for part, tensor in zip(_parts_of(packet, slots), tensors, strict=True):
            part.copy_(tensor.detach())
        packet = packet.to(self._wire_device)

        if packet.numel():
            work = dist.isend(packet, group=self._group, group_dst=stage)
            self._sending[lane] = _Transfer(packet, work)

    def receive(self, slots: Sequence[Slot], stage: int) -> Incoming:
        packet = _empty_packet(slots, self._wire_device)
        work = dist.irecv(packet, group=self._group, group_src=stage) if packet.numel() else None
        return Incoming(_Transfer(packet, work), slots, self._device)

    def finish_sending(self) -> None:
        while self._sending:
            _, transfer = self._sending.popitem()
            transfer.wait()


def _empty_packet(slots: Sequence[Slot], device: torch.device) -> torch.Tensor:
    return torch.empty(sum(map(_room_for, slots)), dtype=torch.uint8, device=device)


def _parts_of(packet: torch.Tensor, slots: Sequence[Slot]) -> list[torch.Tensor]:
    """A view of the packet for each slot, in the slot's type and shape."""
    parts = []
    start = 0
    for slot in slots:
        raw = packet[start : start + slot.nbytes]  # (bytes,)
        parts.append(raw.view(slot.dtype).view(slot.shape))
        start += _room_for(slot)
    return parts


def _room_for(slot: Slot) -> int:
    return math.ceil(slot.nbytes / _ALIGNMENT) * _ALIGNMENT
