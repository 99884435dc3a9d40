"""The `distributed` section of a config."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from accel.common.registrable import Configurable


@dataclass(frozen=True, kw_only=True)
class ClusterSettings(Configurable):
    """How many processes there are, on which devices, and how they find each other."""

    key_aliases = {"dist_timeout": "timeout", "master_port": "primary_port", "master_address": "primary_address"}

    num_processes: PositiveInt | None = None
    """Processes on each node; a launcher's count wins. Unset: one for each of `cuda_devices`, or else one."""
    num_nodes: PositiveInt = 1
    """Without a launcher, run the command on each node, with `--node-rank`."""
    device: str = "auto"
    """A device type. `auto` takes the machine's accelerators if it has any."""
    cuda_devices: Annotated[list[Annotated[int, Field(ge=-1)]], Field(min_length=1)] | None = None
    """The device index of each process on a node; -1 is the CPU."""
    backend: str = "auto"
    """torch's communication backend. `auto` is torch's default for the device."""
    timeout: Annotated[PositiveFloat, Field(le=10**7)] = 1800
    """Seconds that a rank waits for the others, at start-up and in each collective."""
    primary_address: str | None = None
    """The host of rank 0. Unset: what the launcher says."""
    primary_port: Annotated[int, Field(ge=1, le=65535)] | None = None
    """The port at which ranks meet. Unset: a free one."""

    @property
    def processes_per_node(self) -> int:
        return self.num_processes or len(self.cuda_devices or [0])
