"""The commands that read checkpoints: `consolidate` and `inspect`."""

import argparse
from pathlib import Path
from typing import Any

from accel.common.errors import ConfigurationError

_DTYPES = {name: name for name in ("float32", "bfloat16", "float16", "float64")}
_DTYPES |= {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def add_consolidate_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources", nargs="+", metavar="SOURCE", help="a run folder, a checkpoint folder, or shard files"
    )
    parser.add_argument("--output", type=Path, required=True, metavar="OUT", help=".safetensors, .pt, .th, or a folder")
    parser.add_argument(
        "--optimizer", action="store_true", help="take a run's newest checkpoint, and add the optimizer's state"
    )
    parser.add_argument("--dtype", choices=_DTYPES, help="convert the floating-point weights")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--last", action="store_true", help="take a run's newest checkpoint, and not its best weights")
    which.add_argument("--best", action="store_true", help="refuse a run that has no best weights yet")
    parser.add_argument("--adapter", action="store_true", help="of a LoRA run, only the adapter, as a folder for peft")
    parser.add_argument("--base", metavar="DIR", help="where a LoRA run's base model is, if it has moved")


def run_consolidate(arguments: argparse.Namespace) -> None:
    """Join a checkpoint's shards into one weights file.

    Reads accel's checkpoints, AllenNLP's and FairScale's shards, and torch.distributed.checkpoint folders.
    A run's folder gives its best weights, and a LoRA run the merged model. An exported folder gets a model card.
    """
    from accel.checkpoint.base import BasePlace
    from accel.checkpoint.consolidate import consolidate
    from accel.checkpoint.sources import open_saved
    from accel.checkpoint.tensors import dtype_named
    from accel.common.logs import byte_progress
    from accel.common.processes import exiting_on_termination
    from accel.run.model_card import model_card

    saved = open_saved(_locations(arguments), BasePlace.of_folder(arguments.base) if arguments.base else None)
    dtype = dtype_named(_DTYPES[arguments.dtype]) if arguments.dtype else None
    with byte_progress("consolidating") as progress, exiting_on_termination():
        count = consolidate(
            saved,
            arguments.output,
            dtype,
            with_optimizer=arguments.optimizer,
            progress=progress,
            sources=arguments.sources,
            adapter_only=arguments.adapter,
            card=model_card(saved, arguments.adapter, dtype),
        )
    print(f"Wrote {count} tensors from {saved.weights.origin} to {arguments.output}.")


def _locations(arguments: argparse.Namespace) -> list[str | Path]:
    from accel.common.storage.paths import local_path
    from accel.training.best_weights import best_weights_at
    from accel.training.run_folder import RunFolder

    first, *others = arguments.sources
    folder = RunFolder(local_path(first))
    if arguments.best:
        if others or not (folder.record.exists() or folder.best.exists()):
            raise ConfigurationError(
                f"--best: takes one run's folder, the one with {folder.best.name}. Give that, or leave --best out."
            )
        folder.find_best()
    elif others or arguments.last or arguments.optimizer:
        return [first, *others]
    return [best_weights_at(first)]


_LABEL_WIDTH = 18


def add_inspect_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a run folder, a checkpoint folder, or files")
    parser.add_argument("--verify", action="store_true", help="read everything, and check every checksum")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--base", metavar="DIR", help="where a LoRA run's base model is, if it has moved")


def run_inspect(arguments: argparse.Namespace) -> None:
    """Show what a checkpoint or a weights file holds."""
    from accel.checkpoint.base import BasePlace
    from accel.checkpoint.sources import open_saved, summarize, verify
    from accel.common.logs import byte_progress
    from accel.common.storage.files import to_json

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
