"""Join a checkpoint's shards into one weights file.

Reads accel's checkpoints, AllenNLP's and FairScale's shards, and torch.distributed.checkpoint folders.
A LoRA run gives the merged model.
"""

import argparse
from pathlib import Path

from accel.common.errors import ConfigurationError

_DTYPES = {name: name for name in ("float32", "bfloat16", "float16", "float64")}
_DTYPES |= {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources", nargs="+", metavar="SOURCE", help="a run folder, a checkpoint folder, or shard files"
    )
    parser.add_argument("--output", type=Path, required=True, metavar="OUT", help=".safetensors, .pt, .th, or a folder")
    parser.add_argument("--optimizer", action="store_true", help="add the optimizer's state, under 'optimizer/'")
    parser.add_argument("--dtype", choices=_DTYPES, help="convert the floating-point weights")
    parser.add_argument("--best", action="store_true", help="the run's best weights, and not its last checkpoint")
    parser.add_argument("--adapter", action="store_true", help="of a LoRA run, only the adapter, as a folder for peft")
    parser.add_argument("--base", metavar="DIR", help="where a LoRA run's base model is, if it has moved")


def run(arguments: argparse.Namespace) -> None:
    from accel.checkpoint.base import BasePlace
    from accel.checkpoint.consolidate import consolidate
    from accel.checkpoint.sources import open_saved
    from accel.checkpoint.tensors import dtype_named
    from accel.common.terminal import byte_progress

    locations = [_best_weights(arguments.sources)] if arguments.best else arguments.sources
    saved = open_saved(locations, BasePlace.of_folder(arguments.base) if arguments.base else None)
    dtype = dtype_named(_DTYPES[arguments.dtype]) if arguments.dtype else None
    with byte_progress("consolidating") as progress:
        count = consolidate(
            saved,
            arguments.output,
            dtype,
            with_optimizer=arguments.optimizer,
            progress=progress,
            sources=arguments.sources,
            adapter_only=arguments.adapter,
        )
    print(f"Wrote {count} tensors from {saved.weights.origin} to {arguments.output}.")


def _best_weights(sources: list[str]) -> Path:
    from accel.common.paths import local_path
    from accel.training.run_folder import RunFolder

    folder = RunFolder(local_path(sources[0]))
    if len(sources) > 1 or not (folder.record.exists() or folder.best.exists()):
        raise ConfigurationError(
            f"--best: takes one run's folder, the one with {folder.best.name}. Give that, or leave --best out."
        )
    return folder.find_best()
