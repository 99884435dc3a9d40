"""Checking that all FSDP ranks issue their collectives in the same order.

Collectives carry no names. If one rank skips a block, its next all-gather is matched with the others' all-gather of the
skipped one: at best the job hangs, and between blocks of equal size it silently mixes their weights.

So each rank names every all-gather and gradient reduction before it issues it. If that is the collective that all ranks
agreed on when they last reached this point of a pass, nothing is sent. Any other waits, at the job's key-value store
and outside the process group, until every rank has named it too. A rank never issues a collective that it alone named.
"""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from accel.cluster.job import current_job
from accel.common.errors import ConfigurationError
from accel.common.ranks import Ranks

_PATIENCE_SECONDS = 120
"""How long to wait for the others to leave the usual order too. The last collective kept them within one block."""


class CollectiveOrder:
    """Its owner names each collective of a block to `announce`, before it is issued."""

    def __init__(self, root: nn.Module, ranks: Ranks, advice: str) -> None:
        """Collective over the `ranks`, which run the same layers."""
        self._identity = ranks.broadcast(uuid.uuid4().hex)
        self._size = ranks.size
        self._advice = advice
        self._is_checking = False
        self._place = 0  # a hash of the collectives so far in this pass
        self._usual_collectives: dict[int, str] = {}
        self._issued = 0
        root.register_forward_pre_hook(self._start, prepend=True)
        root.register_forward_hook(partial(self.announce, "the end of the forward pass"))

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Collective."""
        self._is_checking = self._size > 1
        try:
            yield
        finally:
            self._is_checking = False

    @torch.compiler.disable
    def _start(self, model: nn.Module, *unused: Any) -> None:
        self._place = hash((model.training, torch.is_grad_enabled()))

    @torch.compiler.disable
    def announce(self, collective: str, *unused: Any) -> None:
        if not self._is_checking:
            return
        usual = self._usual_collectives.get(self._place)
        if collective != usual:
            self._agree_on(collective, usual)
            self._usual_collectives[self._place] = collective
        self._place = hash((self._place, collective))
        self._issued += 1

    def _agree_on(self, collective: str, usual: str | None) -> None:
        job_store = dist.distributed_c10d._get_default_store()
        store = dist.PrefixStore(f"route/{self._identity}/{self._issued}", job_store)
        first = store.compare_set("turn", "", collective).decode()
        if first != collective:
            store.set("dissent", collective)
            store.set("over", "")
            raise self._mismatch_error(collective, first)
        if store.add("arrivals", 1) == self._size:
            store.set("over", "")

        job = current_job()
        timeout = job.timeout if job else dist.default_pg_timeout.total_seconds()
        # Ranks that keep the usual order don't come here. This one must raise before their collective times out.
        patience = timeout if usual is None else min(timeout / 2, _PATIENCE_SECONDS)
        try:
            store.wait(["over"], timedelta(seconds=patience))
        except dist.DistStoreError:
            if usual is None:  # all ranks check in at a new point of the pass, so one of them is frozen
                raise
            raise self._mismatch_error(collective, usual) from None
        if store.check(["dissent"]):
            raise self._mismatch_error(collective, store.get("dissent").decode())

    def _mismatch_error(self, own: str, other: str) -> ConfigurationError:
        return ConfigurationError(
            f"model: the ranks take different ways through it, as under layerdrop or with experts that some batches "
            f"skip: one comes to {own}, and another to {other}. {self._advice}"
        )
