"""Show what a checkpoint or a weights file holds."""

import argparse
from typing import Any

_LABEL_WIDTH = 18


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a run folder, a checkpoint folder, or files")
    parser.add_argument("--verify", action="store_true", help="read everything, and check every checksum")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--base", metavar="DIR", help="where a LoRA run's base model is, if it has moved")


def run(arguments: argparse.Namespace) -> None:
    from accel.checkpoint.base import BasePlace
    from accel.checkpoint.sources import open_saved
    from accel.checkpoint.summary import summarize, verify
    from accel.common.files import to_json
    from accel.common.terminal import byte_progress

    saved = open_saved(arguments.paths, BasePlace.of_folder(arguments.base) if arguments.base else None)
    if arguments.verify:
        with byte_progress("verifying") as progress:
            verify(saved, progress)
    summary = summarize(saved) | {"verified": arguments.verify}
    if arguments.json:
        print(to_json(summary, indent=2))
        return

    tensors = summary.pop("tensors")
    ties = summary.pop("ties")
    base = summary.pop("base", None)
    for key, value in summary.items():
        _print_fact(key.replace("_", " "), value)
    if base:
        _print_base(base)
    print()
    _print_tensors(tensors, ties)


def _print_fact(label: str, value: object) -> None:
    if isinstance(value, bool):
        value = "yes" if value else "no"
    elif isinstance(value, int):
        value = f"{value:,}"
    print(f"{label:<{_LABEL_WIDTH}}{value}")


def _print_base(base: dict[str, Any]) -> None:
    _print_fact("base", base["name"])
    if base["revision"]:
        _print_fact("base revision", base["revision"])
    for name, digest in base["files"].items():
        _print_fact("base file", f"{name}, SHA-256 {digest}")
    _print_fact("left to the base", f"{base['tensors']:,} tensors, {base['bytes']:,} of the weight bytes")


def _print_tensors(tensors: dict[str, dict[str, Any]], ties: dict[str, str]) -> None:
    width = max(map(len, [*tensors, *ties]), default=0) + 2
    for name, tensor in tensors.items():
        facts = [f"{tensor['dtype']} {tensor['shape']}"]
        if tensor["pieces"] > 1:
            facts.append(f"{tensor['pieces']} pieces")
        if tensor.get("frozen"):
            facts.append("frozen")
        if tensor.get("in_base"):
            facts.append("in the base")
        print(f"{name:<{width}}{'  '.join(facts)}")
    for alias, name in ties.items():
        print(f"{alias:<{width}}tied to {name}")
