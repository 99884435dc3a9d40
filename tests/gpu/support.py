"""For tests that need CUDA: `tests/rigs/cuda-stand-in/run PYTHON -m pytest tests/gpu`, or a real GPU."""

import ctypes
import re
from collections import defaultdict

import pytest
import torch

IS_STAND_IN = hasattr(ctypes.CDLL(None), "stand_in_mark")

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, or the CUDA stand-in")
needs_stand_in = pytest.mark.skipif(not IS_STAND_IN, reason="needs the CUDA stand-in")
needs_values = pytest.mark.skipif(IS_STAND_IN or not torch.cuda.is_available(), reason="needs a real GPU")

_NCCL_CALL = re.compile(r"nccl (\d+) (\d+)/\d+ (\w+) (.*) peer=(-?\d+)")


def rank_logs(folder):
    """The lines that each process has logged that called NCCL."""
    logs = [path.read_text().splitlines() for path in sorted(folder.glob("log.*"))]
    return [lines for lines in logs if any(line.startswith("nccl ") for line in lines)]


def sections(lines, prefix):
    """By each mark that begins with `prefix`, the lines since the one before it."""
    found = {}
    section = []
    for line in lines:
        if line.startswith(f"mark {prefix}"):
            found[line.removeprefix(f"mark {prefix}")] = section
            section = []
        else:
            section.append(line)
    return found


def nccl_calls(lines):
    """By communicator. A receive is listed as the send that it must meet, so two ranks' lists must be equal."""
    calls = defaultdict(list)
    for found in filter(None, map(_NCCL_CALL.match, lines)):
        communicator, rank, what, size, peer = found.groups()
        if what in ("send", "recv"):
            what, peer = "message", rank if what == "send" else peer
        calls[communicator].append((what, size, peer))
    return dict(calls)


def waits(lines):
    return sum(line.startswith("wait ") for line in lines)
