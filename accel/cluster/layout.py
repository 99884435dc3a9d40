"""Where this process stands in its job, and the base class of the launchers that say so."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from accel.common.errors import ConfigurationError
from accel.common.registrable import Registrable

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True, kw_only=True)
class Layout:
    launcher: str = "none"
    rank: int = 0
    world_size: int = 1
    local_rank: int | None = None
    """If the launcher doesn't tell, it is worked out when the ranks meet; so is `local_size`."""
    local_size: int | None = None
    address: str | None = None
    """The host of rank 0."""
    port: int | None = None
    """Unset: the ranks find each other among ports that follow from `job_id`."""
    store_is_served: bool = False
    """Whether the launcher already listens at that port."""
    job_id: str = ""
    """The same for all ranks of a job, after a restart too."""
    launch_id: str = ""
    """Tells the ranks of this launch from those of another in the same job, such as a second `mpiexec`'s."""
    restart_count: int = 0


class Launcher(Registrable):
    """A program that starts the ranks, recognised by the environment variables that it sets."""

    builtin_modules = ("accel.cluster.launchers",)

    precedence: ClassVar[int] = 0
    """Launchers nest, and the innermost counts: of those that are detected, the lowest number wins."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.environment = environment

    def detect(self) -> bool:
        """Whether this launcher started the process."""
        raise NotImplementedError

    def layout(self) -> Layout:
        raise NotImplementedError

    def number(self, name: str) -> int:
        value = self.environment.get(name)
        if value is None or not value.strip().isdecimal():
            found = "is not set" if value is None else f"is '{value}', not a number"
            raise ConfigurationError(f"The environment looks like {type(self).__name__}'s, but {name} {found}.")
        return int(value)

    def optional_number(self, name: str) -> int | None:
        return self.number(name) if self.environment.get(name) else None


def detect_layout(environment: Mapping[str, str] | None = None) -> Layout | None:
    """The layout that the innermost launcher gave this process; `None` if there is no launcher."""
    launchers = [
        Launcher.by_name(name)(os.environ if environment is None else environment) for name in Launcher.list_available()
    ]
    for launcher in sorted(launchers, key=lambda launcher: launcher.precedence):
        if launcher.detect():
            layout: Layout = launcher.layout()
            if layout.rank >= layout.world_size:
                raise ConfigurationError(
                    f"{layout.launcher} gives this process rank {layout.rank} of {layout.world_size}."
                )
            return layout
    return None
