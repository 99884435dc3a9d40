"""What each kind of collective costs, for ranks of one host and for ranks of several."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict

from accel.costs.link import Link

Kind = Literal["all_reduce", "gather", "scatter", "exchange", "broadcast"]
"""`gather` is an all-gather, `scatter` a reduce-scatter, and `exchange` an all-to-all."""
KINDS: tuple[Kind, ...] = get_args(Kind)

Links = dict[Kind, Link]
"""A link as each kind of collective finds it. Gloo's are far from equally good."""

_WITHIN_HOST_OF_ACCELERATORS = Link(bandwidth=200e9, latency=5e-6, source="the default")
_WITHIN_HOST = Link(bandwidth=2e9, latency=100e-6, source="the default")
_SHARES_THAT_GLOO_REACHES = {"gather": 0.65, "scatter": 0.45, "exchange": 0.55}
"""Of the bandwidth that its all-reduce does."""


def hops_and_share(kind: Kind, size: int) -> tuple[int, float]:
    """How many messages follow each other, and the share of the whole tensor that a rank sends in all of them."""
    if kind == "broadcast":
        return (size - 1).bit_length(), float(size > 1)
    rounds = 2 if kind == "all_reduce" else 1
    return rounds * (size - 1), rounds * (size - 1) / size


@dataclass(frozen=True)
class Circle:
    """Some ranks that take part in a collective together."""

    size: int
    links: Links
    spans_hosts: bool
    sharing: int = 1
    """How many such groups use a host's link at once."""

    def seconds(self, kind: Kind, nbytes: Any, calls: Any = 1) -> Any:
        """For that many collectives, whose whole tensors have `nbytes` together. Both are numbers or arrays."""
        link = self.links[kind]
        hops, share = hops_and_share(kind, self.size)
        return calls * hops * link.latency + nbytes * share * self.sharing / link.bandwidth

    def send_seconds(self, nbytes: Any) -> Any:
        """From one rank to another."""
        return self.links["broadcast"].send_seconds(nbytes * self.sharing)


class Network(BaseModel):
    model_config = ConfigDict(frozen=True)

    ranks_per_host: int
    within: Links
    between: Links

    @staticmethod
    def of_link(link: Link, ranks_per_host: int, is_only_host: bool, is_accelerator: bool) -> "Network":
        """`link` is the slowest that the job has."""
        usual = _WITHIN_HOST_OF_ACCELERATORS if is_accelerator else _WITHIN_HOST
        within = link if is_only_host and link.source != usual.source else usual
        shares = {} if is_accelerator else _SHARES_THAT_GLOO_REACHES

        def by_kind(link: Link) -> Links:
            return {kind: link.model_copy(update={"bandwidth": link.bandwidth * shares.get(kind, 1)}) for kind in KINDS}

        return Network(ranks_per_host=ranks_per_host, within=by_kind(within), between=by_kind(link))

    def circle(self, size: int, stride: int = 1) -> Circle:
        """Of `size` ranks whose numbers are `stride` apart."""
        if size == 1 or self.ranks_per_host % (size * stride) == 0:
            return Circle(size, self.within, spans_hosts=False)
        return Circle(size, self.between, spans_hosts=True, sharing=min(stride, self.ranks_per_host))
