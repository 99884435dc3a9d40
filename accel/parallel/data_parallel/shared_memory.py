"""All-reduce for CPU ranks that share a host: through shared memory within it, and one copy between hosts.

The memory is an anonymous file, passed over a local socket that admits only this job's processes. It has no name in
/dev/shm, takes none of its room, and is gone when the last rank is. The same sockets are the barrier, so a dead peer
is an end of file and a frozen one a timeout.
"""

import mmap
import os
import select
import socket
import struct
import sys
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import torch
import torch.distributed as dist

from accel.checkpoint.tensors import even_share
from accel.cluster.job import current_job
from accel.common.processes import host_identity
from accel.common.ranks import Ranks
from accel.parallel.rank_mesh import subgroup

_SLICE_BYTES = 512 << 10  # what a rank sums at a time: it should stay in the core's own cache
_MAX_BYTES = 64 << 20
_PAGE_BYTES = 4096
_SPIN_SECONDS = 0.002
_CREDENTIALS = struct.Struct("3i")


class HostGroup:
    """The ranks of one host."""

    def __init__(self, index: int, size: int, peers: list[socket.socket], memory: mmap.mmap, timeout: float) -> None:
        self.index = index
        self.size = size
        self._peers = peers
        self._timeout = timeout
        # (two alternating buffers, summing rank, writing rank, bytes); a rank's own slot holds its sum
        self._slots = torch.frombuffer(memory, dtype=torch.uint8).view(2, size, size, -1)
        self._turn = 0
        self._can_spin = size <= len(os.sched_getaffinity(0))

    @staticmethod
    def bytes_needed(size: int) -> int:
        slots = 2 * size * size
        affordable = _MAX_BYTES // slots // _PAGE_BYTES * _PAGE_BYTES
        return slots * max(_PAGE_BYTES, min(_SLICE_BYTES, affordable))

    def all_reduce(self, tensor: torch.Tensor, scale: float) -> None:
        """Replace a flat tensor by `scale` times its sum over the host."""
        if self.size == 2:
            self._swap_and_add(tensor, scale)
        else:
            self._sum_by_slices(tensor, scale)

    def _swap_and_add(self, tensor: torch.Tensor, scale: float) -> None:
        """For two ranks this moves no more bytes than summing by slices, in half the operations."""
        areas = [list(turn) for turn in self._slots.flatten(2).view(tensor.dtype)]  # by buffer, then by writer
        for chunk in tensor.split(len(areas[0][0])):
            pair = areas[self._turn]
            self._turn = 1 - self._turn
            if len(chunk) < len(pair[0]):
                pair = [area[: len(chunk)] for area in pair]
            torch.mul(chunk, scale, out=pair[self.index])
            self.barrier()
            torch.add(pair[0], pair[1], out=chunk)

    def _sum_by_slices(self, tensor: torch.Tensor, scale: float) -> None:
        """Each rank sums one slice of each chunk. A barrier serves a chunk's inputs and the last one's sums."""
        # By buffer, then by the rank that sums, then by writer.
        slots = [[list(row) for row in turn] for turn in self._slots.view(tensor.dtype)]
        others = [rank for rank in range(self.size) if rank != self.index]
        chunks = tensor.split(self.size * len(slots[0][0][0]))

        earlier: list[torch.Tensor] = []
        for slices in [*map(self._slices_of, chunks), []]:  # the last pass only fetches the last sums
            now = slots[self._turn]
            before = slots[1 - self._turn]
            self._turn = 1 - self._turn

            if slices:
                for rank in others:
                    torch.mul(slices[rank], scale, out=now[rank][self.index][: len(slices[rank])])
            self.barrier()
            if earlier:
                for rank in others:
                    earlier[rank].copy_(before[rank][rank][: len(earlier[rank])])
            if slices:
                mine = slices[self.index]
                inputs = now[self.index]
                torch.add(inputs[others[0]][: len(mine)], mine, alpha=scale, out=mine)
                for rank in others[1:]:
                    mine.add_(inputs[rank][: len(mine)])
                inputs[self.index][: len(mine)].copy_(mine)
            earlier = slices

    def _slices_of(self, chunk: torch.Tensor) -> list[torch.Tensor]:
        shares = [even_share(len(chunk), rank, self.size) for rank in range(self.size)]
        return [chunk[share.start : share.stop] for share in shares]

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Give every rank the first rank's flat tensor."""
        areas = self._slots.flatten(1).view(tensor.dtype)
        self.barrier()  # the last sums of an all-reduce may still be being read
        for chunk in tensor.split(areas.shape[1]):
            area = areas[self._turn, : len(chunk)]
            self._turn = 1 - self._turn
            if self.index == 0:
                area.copy_(chunk)
            self.barrier()
            if self.index > 0:
                chunk.copy_(area)

    def barrier(self) -> None:
        """Passing through the kernel also makes each rank's writes visible to the others."""
        # The first rank is the hub, and answers when all have come. Two ranks can simply tell each other.
        waits_for_all = self.index == 0 and self.size > 2
        acts = (self._receive, _send) if waits_for_all else (_send, self._receive)
        try:
            for act in acts:
                for peer in self._peers:
                    act(peer)
        except OSError as error:
            for peer in self._peers:  # so that the ranks that wait for this one stop too
                peer.close()
            raise dist.DistNetworkError(f"Shared-memory all-reduce: a rank on this host is lost: {error}") from None

    def _receive(self, peer: socket.socket) -> None:
        poll = select.poll()
        poll.register(peer, select.POLLIN)
        until = time.perf_counter() + _SPIN_SECONDS * self._can_spin  # waking from sleep takes longer than a chunk
        while not poll.poll(0) and time.perf_counter() < until:
            pass
        if not poll.poll(min(self._timeout * 1000, 2**31 - 1)):
            raise TimeoutError(f"no answer in {self._timeout:g} s")
        if not peer.recv(1):
            raise ConnectionError("its connection closed")


def _send(peer: socket.socket) -> None:
    peer.sendall(b"\0")


class SharedMemoryReducer:
    """Averages tensors over all ranks. `hook` is a DDP communication hook."""

    def __init__(self, host: HostGroup | None, leaders: dist.ProcessGroup | None, hosts: int) -> None:
        self._host = host
        self._leaders = leaders
        self._world_size = dist.get_world_size()
        self._thread = ThreadPoolExecutor(1, "accel-reduce") if hosts > 1 else None
        self._waiting: list[Callable[[], None]] = []
        self.busy_seconds = 0.0

    @staticmethod
    def connect() -> "SharedMemoryReducer | None":
        """Collective. Return a reducer; `None` on all ranks if no two share a host, or if any can't share memory."""
        ranks = Ranks()
        job = current_job()
        listener, name = _listen()
        everyone = ranks.gather([host_identity(), os.getpid(), name])
        hosts: dict[str, list[int]] = {}
        for rank, (identity, _, _) in enumerate(everyone):
            hosts.setdefault(identity, []).append(rank)
        mine = hosts[everyone[ranks.rank][0]]

        host = None
        has_failed = not all(name for _, _, name in everyone)
        if len(mine) > 1 and not has_failed and listener:
            try:
                pids = [everyone[rank][1] for rank in mine]
                _, _, leader = everyone[mine[0]]
                host = _join_host(listener, leader, pids, job.timeout if job else 1800)
            except OSError:
                has_failed = True
        if listener:
            listener.close()

        if ranks.any(has_failed) or len(hosts) == ranks.size:
            return None
        leaders = subgroup([[members[0] for members in hosts.values()]]) if len(hosts) > 1 else None
        return SharedMemoryReducer(host, leaders, len(hosts))

    def average(self, tensor: torch.Tensor) -> None:
        """Collective; in place."""
        if tensor.is_sparse:
            dist.all_reduce(tensor.div_(self._world_size))
            return
        flat = tensor.view(-1)
        if self._host:
            self._host.all_reduce(flat, 1 / self._world_size)
        else:
            flat.div_(self._world_size)
        if self._leaders:
            dist.all_reduce(flat, group=self._leaders)
        if self._host and self._thread:
            self._host.broadcast(flat)

    def hook(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        future = torch.futures.Future[torch.Tensor]()
        tensor = bucket.buffer()

        def reduce() -> None:
            self.average(tensor)
            future.set_result(tensor)

        # Between hosts the link works while the backward pass goes on. Within one there is no idle core to overlap
        # with, and reducing early would only make the ranks wait for each other at every bucket.
        self._waiting.append(self._thread.submit(reduce).result if self._thread else reduce)
        if bucket.is_last():
            start = time.thread_time()
            waiting = self._waiting
            self._waiting = []
            for finish in waiting:
                finish()
            self.busy_seconds += time.thread_time() - start
        return future


def _listen() -> tuple[socket.socket | None, str]:
    if sys.platform == "linux":
        with suppress(OSError):
            listener = socket.socket(socket.AF_UNIX)
            name = f"\0accel-{uuid.uuid4().hex}"
            listener.bind(name)
            listener.listen(1024)
            return listener, name
    return None, ""


def _is_one_of(peer: socket.socket, pids: list[int]) -> bool:
    """Check the peer's pid and user with the kernel, since any process on the host can connect to the socket."""
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, user, _ = _CREDENTIALS.unpack(credentials)
    return pid in pids and user == os.geteuid()


def _join_host(listener: socket.socket, leader: str, pids: list[int], timeout: float) -> HostGroup:
    """The host's first rank makes the memory, and hands it to each of the others as it connects."""
    index = pids.index(os.getpid())
    size = HostGroup.bytes_needed(len(pids))
    peers = []
    patience = min(timeout, 30)
    if index == 0:
        descriptor = os.memfd_create("accel-gradients")
    else:
        peers.append(socket.socket(socket.AF_UNIX))
        peers[0].settimeout(patience)
        peers[0].connect(leader)
        descriptor = next(iter(socket.recv_fds(peers[0], 1, 1)[1]), -1)
    try:
        if index == 0:
            os.fchmod(descriptor, 0o600)
            os.posix_fallocate(descriptor, 0, size)  # a lack of memory shows here, and not as SIGBUS in a step
            listener.settimeout(patience)
            while len(peers) < len(pids) - 1:
                peer, _ = listener.accept()
                if _is_one_of(peer, pids):
                    socket.send_fds(peer, [b"\0"], [descriptor])
                    peers.append(peer)
                else:
                    peer.close()
        os.fstat(descriptor)  # raises if the first rank has sent none
        for peer in peers:
            peer.settimeout(None)
        return HostGroup(index, len(pids), peers, mmap.mmap(descriptor, size), timeout)
    finally:
        with suppress(OSError):
            os.close(descriptor)
