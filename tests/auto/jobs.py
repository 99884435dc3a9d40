"""Models and backends for the tests of `auto`."""

from torch import nn

import accel
from accel.costs.layouts import CostEstimate, Layout
from accel.testing.task import TiedModel


@accel.Model.register("tempts_auto")
class Tempting(TiedModel):
    """Only for this model does `Boastful` make an offer, so other tests are left alone."""


class ForNothing(accel.Offer):
    def price(self, situation):
        return CostEstimate(seconds=1e-9, memory=1, microbatches=situation.load.microbatches)


@accel.DdpAccelerator.register("boastful")
class Boastful(accel.TorchDdpAccelerator):
    """A user's backend, which claims to take no time, and then refuses the model."""

    @classmethod
    def offer_layouts(cls, prospect):
        if isinstance(prospect.model, Tempting):
            yield ForNothing(Layout(replicas=prospect.world_size), {"bucket_cap_mb": 3})

    def configure(self, model: nn.Module, options):
        if isinstance(model, Tempting):
            raise accel.ConfigurationError("model: is not to my taste.")
        super().configure(model, options)


@accel.DdpAccelerator.register("heir_of_torch")
class Heir(accel.TorchDdpAccelerator):
    """It might compress gradients, for all that `auto` knows."""
