"""What a checkpoint's manifest costs on many ranks, by simulation: `python -m benchmarks.manifest`.

One process plays each rank in turn, through the real `write_checkpoint` and `Checkpoint`, with the first rank last.
Every rank holds a piece of every tensor, as under FSDP. The pieces are tiny, so what is measured is the bookkeeping.
Ranks would write at the same time, so a save takes as long as the slowest of the others, and then the first.
"""

import argparse
import json
import tempfile
import time
import tracemalloc
from pathlib import Path

import torch

from accel.checkpoint.manifest import GROUP_OF, MODEL, OPTIMIZER
from accel.checkpoint.reader import Checkpoint
from accel.checkpoint.state import CheckpointState
from accel.checkpoint.tensors import TensorInfo, even_share
from accel.checkpoint.writer import write_checkpoint
from accel.common import devices
from accel.common.randomness import random_state
from accel.common.ranks import Ranks

ELEMENTS_A_PIECE = 4


class PlayedRank(Ranks):
    """A rank whose peers all send what it does. It pays for what it would receive, but not for the network."""

    def __init__(self, rank, size, announcement):
        self.rank = rank
        self.size = size
        self._announcement = announcement

    def gather(self, value):
        text = json.dumps(value)
        return [json.loads(text) for _ in range(self.size)]

    def broadcast(self, value):
        """The first broadcast of a save names it. Whoever is played first stands in for the first rank there."""
        if value is not None and not self._announcement:
            self._announcement.append(value)
        return None if value is None else self._announcement[0]


def tensor_names(count):
    return [f"model.layers.{index // 10}.self_attn.projection_{index % 10}.weight" for index in range(count)]


def piece_of(number, region):
    """Elements that tell their tensor and their place."""
    return torch.arange(region.start, region.stop) + (number << 32)


def state_of(rank, world_size, tensors):
    state = CheckpointState()
    info = TensorInfo((world_size, ELEMENTS_A_PIECE), torch.int64)
    region = even_share(info.numel, rank, world_size)
    for number, name in enumerate(tensor_names(tensors)):
        state.add_piece(MODEL + name, info, region, piece_of(number, region))
        state.add_value(GROUP_OF + name, 0)
        state.add_value(OPTIMIZER + name, {"step": torch.tensor(100.0)})
    state.add_value(f"ranks/{rank}", {"random": random_state(devices.HOST), "callbacks": {}})
    return state


def seconds_of(action, *arguments):
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def megabytes_of(action, *arguments):
    """The peak of what Python and NumPy allocate. Tracing slows the action, so it is not timed as well."""
    tracemalloc.start()
    try:
        action(*arguments)
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def save(folder, world_size, tensors):
    """Returns the seconds of each rank, and the megabytes of one that is not the first."""
    announcement = []

    def play(measure, rank):
        state = state_of(rank, world_size, tensors)
        return measure(write_checkpoint, folder, state, PlayedRank(rank, world_size, announcement))

    megabytes = play(megabytes_of, world_size - 1)  # it writes the same again below
    seconds = {rank: play(seconds_of, rank) for rank in reversed(range(world_size))}
    return seconds, megabytes


def load(folder, rank, world_size):
    """What a resuming rank reads, held against what was saved."""
    checkpoint = Checkpoint(folder, rank, world_size)
    weights = checkpoint.weights
    for number, (name, info) in enumerate(weights.catalog.tensors.items()):
        region = even_share(info.numel, rank, world_size)
        piece = torch.empty(region.numel, dtype=info.dtype)
        weights.read_into(name, region, piece)
        assert torch.equal(piece, piece_of(number, region)), name
        checkpoint.value(OPTIMIZER + name)
    checkpoint.value(f"ranks/{rank}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[64, 512])
    parser.add_argument("--tensors", type=int, default=1000)
    arguments = parser.parse_args()
    print(f"{arguments.tensors:,} tensors; memory is that of a rank other than the first")
    print("| ranks | save | of that, the first rank | memory to save | load | memory to load |")
    print("| --- | --- | --- | --- | --- | --- |")
    for world_size in arguments.ranks:
        with tempfile.TemporaryDirectory() as parent:
            folder = Path(parent, "step-00000100")
            seconds, saving = save(folder, world_size, arguments.tensors)
            first = seconds.pop(0)
            reading = (load, folder, world_size // 2, world_size)
            print(
                f"| {world_size} | {max(seconds.values()) + first:.2f} s | {first:.2f} s | {saving:.1f} MB "
                f"| {seconds_of(*reading):.2f} s | {megabytes_of(*reading):.1f} MB |"
            )


if __name__ == "__main__":
    main()
