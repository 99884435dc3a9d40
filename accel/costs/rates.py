"""How fast a device computes: measured by `calibration`, or else taken to be that of a common one of its kind."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Rates:
    flops: float
    """In a large matrix product."""
    bytes_per_second: float
    """Read and written."""
    attention_share: float = 0.6
    """Of `flops`, what fused attention reaches."""
    operation_seconds: float = 0.0
    """What the host spends on an operation, however small."""
    is_accelerator: bool = False
    """If so, the host launches operations while earlier ones run, and collectives run beside them."""

    def seconds(self, flops: Any = 0, nbytes: Any = 0, *, attention_flops: Any = 0, operations: Any = 0) -> Any:
        """For that much arithmetic and traffic with memory. Each is a number or an array."""
        computing = (flops + attention_flops / self.attention_share) / self.flops + nbytes / self.bytes_per_second
        launching = operations * self.operation_seconds
        return np.maximum(computing, launching) if self.is_accelerator else computing + launching

    def __str__(self) -> str:
        return f"{self.flops / 1e12:.3g} TFLOP/s, {self.bytes_per_second / 1e9:,.0f} GB/s"


def default_rates(is_accelerator: bool, is_half_precision: bool = False) -> Rates:
    """Those of a data-centre GPU, or of one core."""
    if is_accelerator:
        return Rates(400e12 if is_half_precision else 40e12, 2.5e12, operation_seconds=10e-6, is_accelerator=True)
    return Rates(5e10, 1e10, operation_seconds=10e-6)


LAUNCH_SECONDS = 50e-6
"""Of the time that the host takes to launch the kernels that belong to one parameter, what the device doesn't hide."""
LAYER_SECONDS = 1e-5
"""What even the smallest layer takes."""
STAGE_SECONDS = 5e-4
"""What a pipeline's stage spends on each microbatch, whatever its size."""
