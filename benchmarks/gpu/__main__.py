"""`python -m benchmarks.gpu [--device cuda]`. On the CPU everything is scaled down, and the figures mean nothing."""

import argparse
import sys
import time

import torch

from accel.common import devices
from benchmarks.gpu import checks, speed

PARTS = ("checks", "speed")
COLUMNS = ("part", "what", "result")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--job", default="", help="a regular expression for the names of the jobs to time")
    arguments = parser.parse_args()
    device = torch.device(arguments.device)
    if not devices.is_host(device) and devices.accelerator_type() != device.type:
        sys.exit(f"torch {torch.__version__} sees no {device.type} device here. To try the target, pass DEVICE=cpu.")
    start = time.monotonic()
    # The checks run side by side, and each benchmark alone.
    lines = []
    for part in [arguments.only] if arguments.only else PARTS:
        for line in checks.run_all(device) if part == "checks" else speed.run_all(device, arguments.job):
            print(f"{line.part}: {line.what}: {line.result}", file=sys.stderr, flush=True)
            lines.append(line)
    print(f"\n{devices.device_name(device)}, torch {torch.__version__}, {time.monotonic() - start:.0f} s\n")
    print_table([(line.part, line.what, line.result) for line in lines])
    return 0 if all(line.has_passed for line in lines) else 1


def print_table(rows):
    widths = [max(map(len, column)) for column in zip(COLUMNS, *rows, strict=True)]
    for row in [COLUMNS, ["-" * width for width in widths], *rows]:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |")


if __name__ == "__main__":
    sys.exit(main())
