"""The commands that only show something: `preview`, `compare` and `list`."""

import argparse
import json
import shutil
import sys
import unicodedata
from typing import TYPE_CHECKING

from accel.commands.arguments import (
    add_config_arguments,
    add_package_argument,
    config_from,
    positive_int,
)

if TYPE_CHECKING:
    from accel.tools.preview import Example, Preview

_OPEN = "⟦"
_CLOSE = "⟧"
_REORDERING = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


def add_preview_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("-n", type=positive_int, default=3, dest="count", metavar="N", help="examples (default: 3)")
    parser.add_argument("--json", action="store_true", help="print a line for each example, with its fields")


def run_preview(arguments: argparse.Namespace) -> None:
    """Show the first training examples as the model gets them: their targets, their lengths, and what is cut off."""
    from accel.common.streams import say
    from accel.tools.preview import preview

    result = preview(config_from(arguments), arguments.count)
    if arguments.json:
        for example in result.examples:
            print(json.dumps(example.fields))
        say(_summary(result))
        return
    for number, example in enumerate(result.examples, 1):
        _show(number, example)
    print(_summary(result))


def _show(number: int, example: "Example") -> None:
    from rich.console import Console
    from rich.text import Text

    console = Console(soft_wrap=True)
    # Not every terminal's encoding has the brackets.
    opening, closing = (_OPEN, _CLOSE) if console.encoding.startswith("utf") else ("[[", "]]")
    # A `Text` is never read as markup.
    page = Text()
    page.append(f"Example {number}, of length {example.length:,}\n", "bold")
    for name, spans in example.readable.items():
        page.append(f"  {_escaped(name, console.encoding)}:\n    ", "dim")
        for span in spans:
            text = _escaped(span.text, console.encoding)
            page.append(opening + text + closing if span.is_target else text, "green" if span.is_target else None)
        page.append("\n")
    console.print(page)


def _escaped(text: str, encoding: str) -> str:
    """Data must not move the cursor, turn a line round, or pass for a mark or a heading."""

    def escape(character: str) -> str:
        if character == "\n":
            return "\n    "
        is_control = unicodedata.category(character) in ("Cc", "Cs", "Zl", "Zp")
        is_unsafe = is_control or unicodedata.bidirectional(character) in _REORDERING or character in _OPEN + _CLOSE
        return character.encode("unicode_escape").decode() if is_unsafe else character

    return "".join(map(escape, text)).encode(encoding, "backslashreplace").decode(encoding)


def _summary(result: "Preview") -> str:
    import numpy as np

    from accel.common.data_warnings import counted

    lengths = result.lengths
    scope = counted(len(lengths), "example") if result.is_whole else f"The first {len(lengths):,} examples"
    lines = [
        f"{scope}. Lengths: shortest {lengths.min():,}, median {np.median(lengths):,.0f}, "
        f"longest {lengths.max():,}, in all {lengths.sum():,}."
    ]
    if result.tokens_cut:
        lines.append(f"{counted(result.tokens_cut, 'token')} cut off, from {counted(result.examples_cut, 'example')}.")
    else:
        lines.append("The reader reports nothing cut off.")
    for what, records in result.notes.items():
        note = what.replace("{}", counted(records, "record"))
        lines.append(f"{note[:1].upper()}{note[1:]}.")
    if result.unread_fields:
        lines.append(f"Fields that are not read: {', '.join(map(repr, result.unread_fields))}.")
    return "\n".join(lines)


_WIDEST_PLOT = 120


def add_compare_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", metavar="RUN", help="a run's folder")
    parser.add_argument("--plot", metavar="FILE", help="draw the curves into this .png or .svg file")


def run_compare(arguments: argparse.Namespace) -> None:
    """Show runs side by side: the config keys that differ, the metrics, and the loss curves."""
    from accel.tools.compare import describe_runs, read_runs, write_figure

    runs = read_runs(arguments.folders)
    if arguments.plot is None:
        report = describe_runs(runs, plot_width=min(shutil.get_terminal_size().columns, _WIDEST_PLOT))
    else:
        write_figure(runs, arguments.plot)
        report = describe_runs(runs, plot_width=None)
    encoding = sys.stdout.encoding or "utf-8"
    print(report.encode(encoding, "backslashreplace").decode(encoding))


def add_list_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kind", nargs="?", metavar="KIND", help="such as accelerators, models, optimizers or trainer")
    parser.add_argument("--markdown", action="store_true", help="print the reference page of the config")
    add_package_argument(parser)


def run_list(arguments: argparse.Namespace) -> None:
    """List the registered names, with their options and defaults."""
    from accel.common.config.registrable import import_plugins
    from accel.tools.reference import as_markdown, as_text

    import_plugins(arguments.include_package)
    print(as_markdown() if arguments.markdown else as_text(arguments.kind))
