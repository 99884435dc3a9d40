"""Arguments that several commands take."""

import argparse
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from accel.run.config import Config


def add_package_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--include-package",
        action="append",
        default=[],
        metavar="MODULE",
        help="import this first, for what it registers",
    )


def add_config_arguments(parser: argparse.ArgumentParser, with_path: bool = True) -> None:
    if with_path:
        parser.add_argument("config", metavar="CONFIG", help="a JSON or Jsonnet file")
    parser.add_argument(
        "-o",
        "--overrides",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="such as trainer.optimizer.lr=0.1, or a Jsonnet object with such keys; may be repeated",
    )
    add_package_argument(parser)


def config_from(arguments: argparse.Namespace) -> "Config":
    """Import the plugins and load the config that `add_config_arguments` asked for."""
    from accel.common.config.registrable import import_plugins
    from accel.run.config import Config

    import_plugins(arguments.include_package)
    return Config.load(arguments.config, arguments.overrides)


def add_node_rank_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--node-rank", type=natural_int, default=0, metavar="N", help="this node's index, from 0")


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number above 0")
    return int(text)


def natural_int(text: str) -> int:
    return 0 if text == "0" else positive_int(text)


def add_link_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--bandwidth", type=_bandwidth, metavar="RATE", help="such as 25gbit or 3GB/s; a bare number is Gbit/s"
    )
    parser.add_argument(
        "--latency", type=_latency, metavar="TIME", help="of one hop, such as 50us or 1ms; a bare number is us"
    )


def _bandwidth(text: str) -> float:
    """Parse a bandwidth into bytes a second."""
    is_bytes = "B" in text and "bit" not in text.lower()
    kinds = dict.fromkeys(["bit", "bit/s", "bps", "b/s", "b"], 1 if is_bytes else 1 / 8)
    prefixes = {"k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}
    units = {prefix + kind: scale * size for prefix, scale in prefixes.items() for kind, size in kinds.items()}
    if not (rate := _quantity(text, units | {"": 1e9 / 8})):
        raise argparse.ArgumentTypeError("a bandwidth must be above 0")
    return rate


def _latency(text: str) -> float:
    """Parse a latency into seconds."""
    return _quantity(text, {"": 1e-6, "ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1})


def _quantity(text: str, units: dict[str, float]) -> float:
    match = re.fullmatch(r"((?:\d{1,15}\.?\d*|\.\d+)(?:e-?\d{1,2})?)\s*(\D*)", text.strip().lower())
    if not match or match[2] not in units:
        raise argparse.ArgumentTypeError(f"'{text}' is not a number with a known unit")
    return float(match[1]) * units[match[2]]
