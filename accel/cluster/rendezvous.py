"""Rendezvous: finding rank 0's store, and a membership check that can say which ranks are missing."""

import hashlib
import json
import os
import socket
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass
from datetime import timedelta

import torch.distributed as dist

from accel.cluster.layout import LOOPBACK, Layout
from accel.common.errors import ConfigurationError, RankLost, TrainingError, some_of
from accel.common.processes import host_identity, usable_cores

_PORTS = range(20000, 32000)  # below those that Linux hands out by itself
_CANDIDATES = 8
_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Member:
    """The identity that each rank shares with the others."""

    host: str
    host_identity: str
    pid: int
    cores: str
    """Equal for ranks that compete for the same cores."""

    @staticmethod
    def this_process() -> "Member":
        cores = hashlib.sha256(repr(usable_cores()).encode()).hexdigest()[:12]
        return Member(socket.gethostname(), host_identity(), os.getpid(), cores)


def listen(address: str | None, port: int = 0) -> socket.socket:
    """Open a listening socket. It is bound to loopback unless the job has other machines."""
    if address == LOOPBACK:
        return socket.create_server((LOOPBACK, port), backlog=4096)
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096)
    return socket.create_server(("", port), backlog=4096)


def serve_store(address: str | None, port: int | None, timeout: float) -> dist.TCPStore:
    try:
        listener = listen(address, port or 0)
    except OSError as error:
        raise ConfigurationError(
            f"Can't listen on port {port}: {os.strerror(error.errno or 0)}. "
            "Leave distributed.primary_port and MASTER_PORT unset, and a free port is chosen."
        ) from None
    port = listener.getsockname()[1]
    options = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
    return dist.TCPStore(LOOPBACK, port, is_master=True, timeout=timedelta(seconds=timeout), **options)  # type: ignore[arg-type]


def meet(layout: Layout, timeout: float) -> tuple[dist.Store, list[Member]]:
    """Wait for all ranks. Returns a store that holds no keys of an earlier attempt, and who each rank is."""
    if layout.world_size == 1:
        return dist.HashStore(), [Member.this_process()]
    if layout.address is None:
        raise ConfigurationError(
            f"{layout.launcher} does not say where rank 0 runs. Set distributed.primary_address, or MASTER_ADDR."
        )
    deadline = time.monotonic() + timeout
    while True:
        try:
            return _meet_at_store(layout, deadline, timeout)
        except dist.DistError:
            # After a restart, the store may have been that of the old rank 0, which was slower to end.
            if not (layout.attempt.cause and layout.rank and time.monotonic() < deadline):
                raise RankLost(f"Rank {layout.rank} lost rank 0, at {layout.address}, during start-up.") from None
        time.sleep(_POLL_SECONDS)


def _meet_at_store(layout: Layout, deadline: float, timeout: float) -> tuple[dist.Store, list[Member]]:
    assert layout.address is not None
    with ExitStack() as stack:
        if layout.rank == 0 and not layout.store_is_served:
            store = serve_store(layout.address, layout.port, timeout)
            if layout.port is None:
                stack.enter_context(_beacon(layout, store.port))
        else:
            port = _find_store(layout, deadline, timeout)
            store = dist.TCPStore(layout.address, port, timeout=timedelta(seconds=timeout), wait_for_workers=False)
        take_part = _collect_members if layout.rank == 0 else _register_member
        session, members = take_part(store, layout, deadline, timeout)
    return dist.PrefixStore(session, store), [Member(**member) for member in members]


def _collect_members(store: dist.Store, layout: Layout, deadline: float, timeout: float) -> tuple[str, list[dict]]:
    """Run rank 0's side. torchrun keeps its store over restarts, so each rank's nonce is answered with a new prefix."""
    session = uuid.uuid4().hex
    absent = list(range(1, layout.world_size))
    store.set(f"{session}/member/0", json.dumps(asdict(Member.this_process())))
    while absent and time.monotonic() < deadline:
        for rank in absent:
            if store.check([_greeting_key(layout, rank)]):
                greeting = store.get(_greeting_key(layout, rank)).decode()
                store.set(f"accel/reply/{greeting}", session)
        time.sleep(_POLL_SECONDS)
        absent = [rank for rank in absent if not store.check([f"{session}/member/{rank}"])]
    if absent:
        message = (
            f"Start-up timed out after {timeout:g} s: rank{'s' * (len(absent) > 1)} {some_of(absent, 64)} "
            f"of {layout.world_size} never came to {layout.address}. Look at their output, "
            "or raise distributed.timeout."
        )
        store.set(f"{session}/roll", json.dumps(message))
        time.sleep(0.5)  # for those who came to read it, before the store goes away
        raise TrainingError(message)
    members = [json.loads(store.get(f"{session}/member/{rank}")) for rank in range(layout.world_size)]
    store.set(f"{session}/roll", json.dumps(members))
    return session, members


def _register_member(store: dist.Store, layout: Layout, deadline: float, timeout: float) -> tuple[str, list[dict]]:
    def wait_for(key: str, until: float) -> str:
        while not store.check([key]):
            if time.monotonic() > until:
                raise _no_first_rank(layout, timeout)
            time.sleep(_POLL_SECONDS)
        return store.get(key).decode()

    greeting = uuid.uuid4().hex
    store.set(_greeting_key(layout, layout.rank), greeting)
    session = wait_for(f"accel/reply/{greeting}", deadline)
    store.set(f"{session}/member/{layout.rank}", json.dumps(asdict(Member.this_process())))
    members = json.loads(wait_for(f"{session}/roll", time.monotonic() + timeout + 5))
    if isinstance(members, str):
        raise TrainingError(members)
    return session, members


def _greeting_key(layout: Layout, rank: int) -> str:
    """Two launches that were given the same port reach the same store, and must not fill each other's gaps."""
    return f"accel/greeting/{layout.launch_id}/{rank}"


def _signature(layout: Layout) -> bytes:
    """Return a hash that tells this job from others on the host. Without a launcher's id, it uses the arguments."""
    job = [layout.launch_id or layout.job_id or sys.argv[1:], layout.job_id, layout.restart_count, layout.world_size]
    return hashlib.sha256(json.dumps(job).encode()).hexdigest().encode()


def _candidate_ports(layout: Layout) -> list[int]:
    first = int(_signature(layout), 16)
    return [_PORTS[(first + 997 * index) % len(_PORTS)] for index in range(_CANDIDATES)]


@contextmanager
def _beacon(layout: Layout, store_port: int) -> Iterator[None]:
    """Listen on the job's first free candidate port, and tell each client the store's port."""
    for port in _candidate_ports(layout):
        with suppress(OSError):
            listener = listen(layout.address, port)
            break
    else:
        raise ConfigurationError(
            "None of the ports that follow from this job's id is free. Set distributed.primary_port."
        )

    def answer() -> None:
        while listener.fileno() >= 0:
            with suppress(OSError), closing(listener.accept()[0]) as visitor:
                visitor.sendall(b"%s %d" % (_signature(layout), store_port))

    listener.settimeout(0.1)
    threading.Thread(target=answer, daemon=True).start()
    with listener:
        yield


def _find_store(layout: Layout, deadline: float, timeout: float) -> int:
    """The store's port, once something listens there."""
    while time.monotonic() < deadline:
        for port in [layout.port] if layout.port else _candidate_ports(layout):
            with suppress(OSError), socket.create_connection((layout.address, port), timeout=1) as visit:
                if layout.port:
                    return port
                signature, _, store_port = visit.recv(100).partition(b" ")
                if signature == _signature(layout):
                    return int(store_port)
        time.sleep(0.1)
    raise _no_first_rank(layout, timeout)


def _no_first_rank(layout: Layout, timeout: float) -> TrainingError:
    place = f"{layout.address}:{layout.port}" if layout.port else layout.address
    return TrainingError(
        f"Start-up timed out after {timeout:g} s: rank 0 never came, or rank {layout.rank} can't reach it at {place}."
    )
