"""Show what a checkpoint or a weights file holds."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a run folder, a checkpoint folder, or files")
    parser.add_argument("--verify", action="store_true", help="read everything, and check every checksum")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> None:
    from accel.checkpoint.sources import open_saved
    from accel.checkpoint.summary import summarize, verify
    from accel.common.files import to_json
    from accel.common.terminal import byte_progress

    saved = open_saved(arguments.paths)
    if arguments.verify:
        with byte_progress("verifying") as progress:
            verify(saved, progress)
    summary = summarize(saved) | {"verified": arguments.verify}
    if arguments.json:
        print(to_json(summary, indent=2))
        return
    tensors = summary.pop("tensors")
    ties = summary.pop("ties")
    for key, value in summary.items():
        print(f"{key.replace('_', ' '):<18}{_show(value)}")
    width = max(map(len, [*tensors, *ties]), default=0) + 2
    print()
    for name, tensor in tensors.items():
        pieces = f"  {tensor['pieces']} pieces" if tensor["pieces"] > 1 else ""
        print(f"{name:<{width}}{tensor['dtype']} {tensor['shape']}{pieces}")
    for alias, name in ties.items():
        print(f"{alias:<{width}}tied to {name}")


def _show(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:,}" if isinstance(value, int) else str(value)
