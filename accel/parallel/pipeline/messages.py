"""Passing tensors between the stages of one pipeline.

A message is a JSON header, sent between the hosts, and then the tensors that it lists. So each has its own shapes, and
no rank waits for its device to learn them.
"""

import json
import threading
from collections.abc import Hashable, Mapping
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from accel.common import devices
from accel.parallel.pipeline.replay import form_of, parse_form
from accel.parallel.rank_mesh import Group


class Message(NamedTuple):
    info: Any
    """Any JSON."""
    tensors: Mapping[int, Tensor]


class _Transfer(NamedTuple):
    """A tensor on its way, whose memory must stay alive until `wait` has returned."""

    tensor: Tensor
    work: dist.Work | None

    def wait(self) -> Tensor:
        """Under NCCL the device's stream waits, and the host goes on."""
        if self.work is not None:
            self.work.wait()
        return self.tensor


class Incoming:
    """A receive that has been posted."""

    def __init__(self, device: torch.device) -> None:
        self.posted: Future[tuple[Any, list[_Transfer]]] = Future()
        self._device = device

    def wait(self) -> Message:
        (info, forms), transfers = self.posted.result()
        tensors = {}
        for (number, form), transfer in zip(forms, transfers, strict=True):
            _, _, device, requires_grad = parse_form(form, self._device)
            tensors[number] = transfer.wait().to(device, non_blocking=True).requires_grad_(requires_grad)
        return Message(info, tensors)


class Messenger:
    """Sends without waiting. The two ends of a pair must post their messages in the same order."""

    def __init__(self, group: Group, device: torch.device) -> None:
        self._group = group
        self._device = device
        # Gloo takes a device's tensors in collectives, but sends and receives only the host's.
        self._is_through_host = devices.is_host(devices.collective_device(group.device))
        self._sending: dict[Hashable, list[_Transfer]] = {}
        self._to_receive: SimpleQueue[tuple[Incoming, int] | None] | None = None

    def send(self, message: Message, stage: int, lane: Hashable) -> None:
        """A lane has one message on its way at a time, which bounds the memory that sending takes."""
        for transfer in self._sending.pop(lane, ()):
            transfer.wait()
        forms = [[number, form_of(tensor)] for number, tensor in message.tensors.items()]
        header = torch.frombuffer(bytearray(json.dumps([message.info, forms]).encode()), dtype=torch.uint8)
        # Copies, since a buffer or a gradient may change while it is on its way.
        copies = [
            tensor.detach().to(self._wire_for(tensor.device), memory_format=torch.contiguous_format, copy=True)
            for tensor in message.tensors.values()
        ]
        length = torch.tensor([len(header)], device=devices.HOST)
        self._sending[lane] = [self._post(tensor, stage, is_send=True) for tensor in (length, header, *copies)]

    def receive(self, stage: int) -> Incoming:
        """Over Gloo, a thread waits for the header. NCCL's receives must keep their place among this thread's sends."""
        incoming = Incoming(self._device)
        if not self._is_through_host:
            self._post_receives(incoming, stage)
            return incoming
        if self._to_receive is None:
            self._to_receive = SimpleQueue()
            threading.Thread(target=self._receive_all, args=[self._to_receive], name="accel-stage", daemon=True).start()
        self._to_receive.put((incoming, stage))
        return incoming

    def finish(self) -> None:
        """End a step, all of whose messages have been received."""
        if self._to_receive is not None:
            self._to_receive.put(None)
            self._to_receive = None
        while self._sending:
            for transfer in self._sending.popitem()[1]:
                transfer.wait()

    def _receive_all(self, requests: "SimpleQueue[tuple[Incoming, int] | None]") -> None:
        while request := requests.get():
            try:
                self._post_receives(*request)
            except Exception as error:  # it is raised in the thread that waits for the message
                request[0].posted.set_exception(error)

    def _post_receives(self, incoming: Incoming, stage: int) -> None:
        def post(shape: list[int], dtype: torch.dtype, device: torch.device = devices.HOST) -> _Transfer:
            return self._post(torch.empty(shape, dtype=dtype, device=self._wire_for(device)), stage, is_send=False)

        length = post([1], torch.int64).wait().tolist()
        header = json.loads(post(length, torch.uint8).wait().numpy().tobytes())
        incoming.posted.set_result((header, [post(*parse_form(form, self._device)[:3]) for _, form in header[1]]))

    def _wire_for(self, device: torch.device) -> torch.device:
        return devices.HOST if self._is_through_host else device

    def _post(self, tensor: Tensor, stage: int, is_send: bool) -> _Transfer:
        if not tensor.numel():
            return _Transfer(tensor, None)
        group = self._group.host if devices.is_host(tensor.device) else self._group.device
        raw = tensor.view(-1).view(torch.uint8)  # not every backend sends every type
        work = (
            dist.isend(raw, group=group, group_dst=stage) if is_send else dist.irecv(raw, group=group, group_src=stage)
        )
        return _Transfer(tensor, work)
