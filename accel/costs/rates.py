"""How fast hardware is taken to be where it isn't measured. How pieces of work compare matters, more than the rates."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rates:
    flops: float
    bytes_per_second: float

    def seconds(self, flops: float = 0, nbytes: float = 0) -> float:
        """For that much arithmetic, and that much traffic with memory."""
        return flops / self.flops + nbytes / self.bytes_per_second


# Averaged over a layer, with its small kernels.
HOST_RATES = Rates(flops=5e10, bytes_per_second=1e10)
ACCELERATOR_RATES = Rates(flops=1e14, bytes_per_second=1e12)

LAUNCH_SECONDS = 50e-6
"""Of the time that the host takes to launch the kernels that belong to one parameter, what the device doesn't hide."""
LAYER_SECONDS = 1e-5
"""What even the smallest layer takes."""
STAGE_SECONDS = 5e-4
"""What a pipeline's stage spends on each microbatch, whatever its size."""


def large_kernel_rates(is_half_precision: bool) -> Rates:
    """Those of a data-centre GPU within one large kernel."""
    return Rates(flops=400e12 if is_half_precision else 40e12, bytes_per_second=2.5e12)
