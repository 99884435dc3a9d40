"""Latency and bandwidth models of collectives, within a host and between hosts."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, NonNegativeFloat, PositiveFloat

# A single link.


class Link(BaseModel):
    """A ring all-reduce over n ranks takes 2(n - 1) hops, each of `latency` plus 1/n of the data at `bandwidth`."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    bandwidth: PositiveFloat
    """Bytes a second, in each direction."""
    latency: NonNegativeFloat
    """Seconds."""
    source: str

    def send_seconds(self, nbytes: Any) -> Any:
        """Return the time of a point-to-point send. `nbytes` is a number or an array, here and below."""
        return self.latency + nbytes / self.bandwidth

    def all_reduce_seconds(self, nbytes: Any, world_size: int) -> Any:
        return 2 * (world_size - 1) * self.send_seconds(nbytes / world_size)

    def __str__(self) -> str:
        gbit = f"{self.bandwidth * 8e-9:.3g}"
        return f"{float(gbit):,g} Gbit/s, {self.latency * 1e6:.0f} us ({self.source})"


DEFAULT_LINK = Link(bandwidth=10e9 / 8, latency=100e-6, source="the default")


# Collectives by kind.


Kind = Literal["all_reduce", "gather", "scatter", "exchange", "broadcast"]
"""`gather` is an all-gather, `scatter` a reduce-scatter, and `exchange` an all-to-all."""
KINDS: tuple[Kind, ...] = get_args(Kind)

Links = dict[Kind, Link]
"""The effective link for each kind of collective. Gloo's differ widely in efficiency."""

_WITHIN_HOST_OF_ACCELERATORS = Link(bandwidth=200e9, latency=5e-6, source="the default")
_WITHIN_HOST = Link(bandwidth=2e9, latency=100e-6, source="the default")
_SHARES_THAT_GLOO_REACHES = {"gather": 0.65, "scatter": 0.45, "exchange": 0.55}
"""As shares of its all-reduce's bandwidth."""


def hops_and_share(kind: Kind, size: int) -> tuple[int, float]:
    """Return the number of sequential messages, and the share of the whole tensor that a rank sends in total."""
    if kind == "broadcast":
        return (size - 1).bit_length(), float(size > 1)
    rounds = 2 if kind == "all_reduce" else 1
    return rounds * (size - 1), rounds * (size - 1) / size


@dataclass(frozen=True)
class Ring:
    """A group of ranks that run a collective together, and their links."""

    size: int
    links: Links
    spans_hosts: bool
    sharing: int = 1
    """How many such groups use a host's link at once."""

    def seconds(self, kind: Kind, nbytes: Any, calls: Any = 1) -> Any:
        """Return the time of `calls` collectives on full tensors of `nbytes` in total. Both are numbers or arrays."""
        link = self.links[kind]
        hops, share = hops_and_share(kind, self.size)
        sharing = 1 if kind == "exchange" else self.sharing  # an all-to-all's link is one rank's part of its host's
        return calls * hops * link.latency + nbytes * share * sharing / link.bandwidth

    def send_seconds(self, nbytes: Any) -> Any:
        """Return the time of a point-to-point send."""
        return self.links["broadcast"].send_seconds(nbytes * self.sharing)


class Network(BaseModel):
    model_config = ConfigDict(frozen=True)

    ranks_per_host: int
    within: Links
    between: Links

    @staticmethod
    def of_link(link: Link, ranks_per_host: int, is_only_host: bool, is_accelerator: bool) -> "Network":
        """Build a network in which `link` is the job's slowest."""
        usual = _WITHIN_HOST_OF_ACCELERATORS if is_accelerator else _WITHIN_HOST
        within = link if is_only_host and link.source != usual.source else usual
        shares = {} if is_accelerator else _SHARES_THAT_GLOO_REACHES

        def by_kind(link: Link, shares: dict[str, float]) -> Links:
            return {kind: link.model_copy(update={"bandwidth": link.bandwidth * shares.get(kind, 1)}) for kind in KINDS}

        # A ring leaves a host once. In an all-to-all, all of the host's ranks send over its link.
        between = shares | {"exchange": shares.get("exchange", 1) / (1 if is_only_host else ranks_per_host)}
        return Network(ranks_per_host=ranks_per_host, within=by_kind(within, shares), between=by_kind(link, between))

    def ring(self, size: int, stride: int = 1) -> Ring:
        """Return the ring of `size` ranks whose numbers are `stride` apart."""
        if size == 1 or self.ranks_per_host % (size * stride) == 0:
            return Ring(size, self.within, spans_hosts=False)
        return Ring(size, self.between, spans_hosts=True, sharing=min(stride, self.ranks_per_host))
