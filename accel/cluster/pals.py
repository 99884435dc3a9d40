"""The file in which HPE Cray's PALS describes a launch. Its variables don't always give the number of ranks."""

import struct
from dataclasses import dataclass
from pathlib import Path

from accel.common.errors import ConfigurationError

# C structures as they lie in memory. The header is the format's version and the file's size, and then for each table
# the size of an entry, the offset and the count. Versions differ only in what follows these four tables.
_HEADER = struct.Struct("@iN" + "NNi" * 4)  # network profiles, commands, ranks, nodes
_RANK = struct.Struct("@iii")  # local rank, command, node
_NODE = struct.Struct("@i64s")  # id, host name


@dataclass(frozen=True)
class PalsApplication:
    world_size: int
    node_count: int
    first_host: str
    """That of rank 0."""


def read_application(path: str) -> PalsApplication:
    try:
        data = Path(path).read_bytes()
        fields = _HEADER.unpack_from(data)
        _, ranks_offset, world_size = fields[8:11]
        node_size, nodes_offset, node_count = fields[11:14]
        _, _, first_node = _RANK.unpack_from(data, ranks_offset)
        if world_size < 1 or not 0 <= first_node < node_count:
            raise ValueError("its counts make no sense")
        _, name = _NODE.unpack_from(data, nodes_offset + first_node * node_size)
        return PalsApplication(world_size, node_count, name.partition(b"\0")[0].decode())
    except (OSError, ValueError, OverflowError, struct.error) as error:
        raise ConfigurationError(
            f"PALS_APINFO: can't read the number of ranks from '{path}': {error}. Export it as PMI_SIZE."
        ) from None
