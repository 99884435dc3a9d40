"""Join a checkpoint's shards into one weights file.

Reads accel's checkpoints, AllenNLP's and FairScale's shards, and torch.distributed.checkpoint folders.
"""

import argparse
from pathlib import Path

_DTYPES = {name: name for name in ("float32", "bfloat16", "float16", "float64")}
_DTYPES |= {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources", nargs="+", metavar="SOURCE", help="a run folder, a checkpoint folder, or shard files"
    )
    parser.add_argument("--output", type=Path, required=True, metavar="OUT", help=".safetensors, .pt, .th, or a folder")
    parser.add_argument("--optimizer", action="store_true", help="add the optimizer's state, under 'optimizer/'")
    parser.add_argument("--dtype", choices=_DTYPES, help="convert the floating-point weights")


def run(arguments: argparse.Namespace) -> None:
    from accel.checkpoint.consolidate import consolidate
    from accel.checkpoint.sources import open_saved
    from accel.checkpoint.tensors import dtype_named
    from accel.common.terminal import byte_progress

    output = arguments.output
    saved = open_saved(arguments.sources)
    dtype = dtype_named(_DTYPES[arguments.dtype]) if arguments.dtype else None
    with byte_progress("consolidating") as progress:
        consolidate(saved, output, dtype, arguments.optimizer, progress, arguments.sources)
    print(f"Wrote {len(saved.weights.catalog.names())} tensors from {saved.weights.origin} to {output}.")
