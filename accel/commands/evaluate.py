"""Print the metrics of a finished run's best weights on a data file, as JSON."""

import argparse
from pathlib import Path

from accel.commands.inference import add_run_and_data, warm_up_workers
from accel.common.errors import ConfigurationError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_and_data(parser)
    parser.add_argument("--output", type=Path, metavar="FILE", help="write the JSON here too")
    parser.add_argument("--generate", action="store_true", help="also score generated answers: exact_match, bleu, chrf")


def run(arguments: argparse.Namespace) -> None:
    if arguments.max_new_tokens and not arguments.generate:
        raise ConfigurationError("--max-new-tokens is for generated answers. Add --generate.")
    warm_up_workers(arguments)
    from accel.cluster.layout import detect_layout
    from accel.common import outputs
    from accel.common.files import to_json
    from accel.common.plugins import import_plugins
    from accel.data.sources.corpus import Corpus
    from accel.experiment.evaluation import evaluate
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
    )
    layout = detect_layout()
    if layout and layout.rank > 0:
        return
    try:
        if output:
            outputs.write_metrics(output, metrics)
    finally:  # either may fail, and the other still gives the result
        print(to_json(metrics, indent=2))
