"""Which parameters a step has used on any rank.

One process leaves a parameter that a step doesn't use without a gradient, and the optimizer then skips it: no decay,
no momentum. Ranks must all send the same gradients, so each sends zeros for what it hasn't used. Afterwards they agree,
on the host, on the parameters that none of them used, and take those zeros away again.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
import torch.distributed as dist

from accel.common import devices
from accel.common.ranks import Ranks


class Usage:
    def __init__(self, names: Iterable[str]) -> None:
        """Every rank gives the same names in the same order."""
        self._names = list(names)
        self._used: set[str] = set()
        self._is_counting = True

    def note(self, name: str) -> None:
        if self._is_counting:
            self._used.add(name)

    def forget(self) -> None:
        self._used.clear()

    @contextmanager
    def counting(self, counts: bool) -> Iterator[None]:
        """What a filler uses doesn't count."""
        before = self._is_counting
        self._is_counting = counts
        try:
            yield
        finally:
            self._is_counting = before

    def unused(self) -> list[str]:
        """Collective. The names that no rank has noted since the last call."""
        is_used = [name in self._used for name in self._names]
        self.forget()
        ranks = Ranks()
        if ranks.size > 1 and is_used:
            flags = torch.tensor(is_used, dtype=torch.uint8, device=devices.collective_device(ranks.group))
            dist.all_reduce(flags, dist.ReduceOp.MAX, ranks.group)
            is_used = flags.tolist()
        return [name for name, flag in zip(self._names, is_used, strict=True) if not flag]

    @contextmanager
    def dropping_unused(self, parameters: Mapping[str, torch.Tensor]) -> Iterator[None]:
        """Collective. Around a step: a parameter that no rank uses in it gets no gradient from it."""
        self._used = {name for name, parameter in parameters.items() if parameter.grad is not None}
        yield
        for name in self.unused():
            parameters[name].grad = None
