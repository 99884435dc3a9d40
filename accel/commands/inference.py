"""The commands that use a run, a checkpoint or an untrained model: `evaluate` and `predict`."""

import argparse
from pathlib import Path

from accel.commands.arguments import add_config_arguments, natural_int, positive_int
from accel.common.errors import ConfigurationError


def add_evaluate_arguments(parser: argparse.ArgumentParser) -> None:
    _add_run_and_data(parser)
    parser.add_argument("--output", type=Path, metavar="FILE", help="write the JSON here too")
    parser.add_argument("--generate", action="store_true", help="also score generated answers: exact_match, bleu, chrf")


def run_evaluate(arguments: argparse.Namespace) -> None:
    """Print the metrics of a run's best weights, a checkpoint or a config's untrained model on a data file, as JSON."""
    if arguments.max_new_tokens and not arguments.generate:
        raise ConfigurationError("--max-new-tokens is for generated answers. Add --generate.")
    _warm_up_for_inference(arguments)
    from accel.cluster.layout import is_first_rank
    from accel.common.config.registrable import import_plugins
    from accel.common.storage import outputs
    from accel.common.storage.files import to_json
    from accel.data.sources.corpus import Corpus
    from accel.run.evaluate import evaluate
    from accel.training.generation import DEFAULT_NEW_TOKENS

    inputs = Corpus.inputs_of(arguments.data_path)
    output = arguments.output and outputs.claim(arguments.output, outputs.METRICS, inputs)
    import_plugins(arguments.include_package)
    metrics = evaluate(
        arguments.folder,
        arguments.data_path,
        arguments.overrides,
        arguments.device,
        generate=arguments.generate,
        max_new_tokens=arguments.max_new_tokens or DEFAULT_NEW_TOKENS,
        num_processes=arguments.num_processes,
        accelerator=arguments.accelerator,
    )
    if not is_first_rank():
        return
    try:
        if output:
            outputs.write_metrics(output, metrics)
    finally:  # either may fail, and the other still gives the result
        print(to_json(metrics, indent=2))


def add_predict_arguments(parser: argparse.ArgumentParser) -> None:
    _add_run_and_data(parser)
    parser.add_argument("--output", required=True, metavar="FILE", help="gets a line for each record, in their order")
    parser.add_argument(
        "--batch-size",
        type=positive_int,
        metavar="N",
        help="rows in one pass (default: the run's, up to 16; 32 generated answers)",
    )
    sampling = parser.add_argument_group("sampling", "Without these flags, generated text is greedy.")
    sampling.add_argument(
        "--temperature", type=float, metavar="T", help="0 is greedy (default: 1 with --top-p, --top-k or --samples)"
    )
    sampling.add_argument("--top-p", type=float, metavar="P", help="keep the likeliest tokens that add up to P")
    sampling.add_argument("--top-k", type=natural_int, metavar="K", help="keep the K likeliest tokens; 0 keeps all")
    sampling.add_argument("--samples", type=positive_int, default=1, metavar="N", help="lines for each record")
    sampling.add_argument("--seed", type=natural_int, metavar="S", help="default: the config's random_seed")


def run_predict(arguments: argparse.Namespace) -> None:
    """Write a model's prediction for each record of a data file, as JSON Lines. The records need no labels."""
    _warm_up_for_inference(arguments)
    from accel.run.predict import predict
    from accel.training.generation import DEFAULT_NEW_TOKENS

    predict(
        arguments.folder,
        arguments.data_path,
        arguments.output,
        arguments.overrides,
        max_new_tokens=arguments.max_new_tokens or DEFAULT_NEW_TOKENS,
        temperature=arguments.temperature,
        top_p=arguments.top_p,
        top_k=arguments.top_k,
        samples=arguments.samples,
        seed=arguments.seed,
        batch_size=arguments.batch_size,
        num_processes=arguments.num_processes,
        device=arguments.device,
        accelerator=arguments.accelerator,
        include_package=arguments.include_package,
    )


def _add_run_and_data(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder",
        metavar="RUN",
        help="a run's folder, for its best weights; a checkpoint's folder; or a config, untrained",
    )
    parser.add_argument("data_path", metavar="DATA_PATH", help="a file, a folder, a glob or a URL")
    parser.add_argument(
        "--max-new-tokens", type=positive_int, metavar="N", help="cut a generated answer off after N tokens"
    )
    parser.add_argument(
        "-n", "--num-processes", type=positive_int, metavar="N", help="on this machine (default: 1, or a launcher's)"
    )
    parser.add_argument("--device", default="auto", help="a device type (default: an accelerator, if there is one)")
    parser.add_argument(
        "--accelerator",
        metavar="BACKEND",
        help="a backend's name, or its section in Jsonnet (default: a whole model on each process if that fits, "
        "and else torch_fsdp)",
    )
    add_config_arguments(parser, with_path=False)


def _warm_up_for_inference(arguments: argparse.Namespace) -> None:
    """If there will be workers, let their server import torch while this process does."""
    from accel.cluster.layout import detect_layout
    from accel.cluster.workers import warm_up

    if (arguments.num_processes or 1) > 1 and detect_layout() is None:
        warm_up()
