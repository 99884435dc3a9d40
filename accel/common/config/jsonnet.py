"""Evaluating Jsonnet within limits of time and memory.

Jsonnet is a programming language, and its interpreter is native code that can't be interrupted and that aborts when
memory or the stack runs out. So it runs in a child process. This one reads the files for it, and waits.
"""

import importlib.util
import json
import logging
import os
import re
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from accel.common.config import jsonnet_process
from accel.common.config.jsonnet_process import MAIN, MESSAGE_MARK
from accel.common.errors import ConfigurationError, Preempted
from accel.common.processes import is_asked_to_stop
from accel.common.storage.text_files import read_text

logger = logging.getLogger(__name__)

MAX_CONFIG_CHARACTERS = 1 << 20
MAX_RESULT_CHARACTERS = 1 << 24
MAX_NESTING = 100
MAX_SECONDS = 10
"""Of processor time, so that a busy or suspended machine refuses no more than an idle one."""
MAX_MEMORY_BYTES = 1 << 30

_POLL_SECONDS = 0.1
_SECONDS_OF_GRACE = 2  # an ordinary config is done by then, and its run stops in the ordinary way
_MOST_TRACES = 100
_TOKENS = re.compile(
    r"""//[^\n]*|\#[^\n]*|/\*.*?(?:\*/|\Z)|\|\|\|.*?(?:\n\s*\|\|\||\Z)"""
    r"""|@"[^"]*"?|@'[^']*'?|"(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?|(?P<mark>[\[\]{}()\u00a0\u201c\u201d\u2018\u2019])""",
    re.DOTALL,
)


def evaluate(text: str, name: str, folder: Path) -> dict[str, Any]:
    """Evaluate Jsonnet that should give an object. Its imports are relative to `folder`."""
    if not text.strip():
        raise ConfigurationError(f"{name}: is empty; expected a JSON or Jsonnet object.")
    screened = _screen(text, name)

    def read_import(base: str, relative: str) -> tuple[str, str]:
        if relative == MAIN:
            return str(folder.resolve() / Path(name).name), screened
        path = Path(base, relative)
        other = read_text(path, MAX_CONFIG_CHARACTERS)
        is_code = path.suffix.endswith(("sonnet", "json"))
        return str(path.resolve()), _screen(other, str(path)) if is_code else other

    try:
        output = _run(read_import)
    except ConfigurationError as error:
        raise ConfigurationError(f"{name}: {error}") from None
    # A function can build what is deeper than its own text.
    value = json.loads(_screen(output, f"{name}: the result"))
    if not isinstance(value, dict):
        raise ConfigurationError(f"{name}: expected an object ({{...}}), got {output.strip()[:40]}.")
    return value


def _run(read_import: Callable[[str, str], tuple[str, str]]) -> str:
    """Run the interpreter, serve its imports, and return its JSON. Errors leave out the config's name."""
    with _child() as child:
        _send(child, _request())
        output_tail = ""
        traces = 0
        for line in _lines(child):
            if line.startswith("TRACE"):
                traces += 1
                if traces <= _MOST_TRACES:
                    logger.info("%s", line.rstrip()[:1000])
            elif not line.startswith(MESSAGE_MARK):
                output_tail = f"{output_tail}\n{line}"[-1000:]
            else:
                message = json.loads(line.removeprefix(MESSAGE_MARK))
                if "relative" not in message:
                    return _result(message)
                _send(child, read_import(message["base"], message["relative"]))
        raise ConfigurationError(_cause_of_death(child.wait(), output_tail))


@contextmanager
def _child() -> Iterator[subprocess.Popen[bytes]]:
    # Without `site`, which may run other packages' code, and without this folder on the path.
    command = [sys.executable, "-S", "-P", jsonnet_process.__file__]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    try:
        child = subprocess.Popen(command, **pipes)
    except OSError as error:
        raise ConfigurationError(f"can't be evaluated, since no process can be started: {error.strerror}.") from None
    with child:
        try:
            yield child
        finally:
            child.kill()


def _lines(child: subprocess.Popen[bytes]) -> Iterator[str]:
    """Yield the child's lines of output. Poll, so that a stop signal can end the wait."""
    assert child.stdout is not None
    started = time.monotonic()
    pending = bytearray()
    with selectors.DefaultSelector() as selector:
        selector.register(child.stdout, selectors.EVENT_READ)
        while True:
            if is_asked_to_stop() and time.monotonic() - started > _SECONDS_OF_GRACE:
                raise Preempted("Stopped by a signal while the config was being evaluated.")
            if not selector.select(_POLL_SECONDS):
                continue
            block = os.read(child.stdout.fileno(), 1 << 16)
            if not block:
                return
            pending += block
            if b"\n" in block:
                *lines, pending = pending.split(b"\n")
                yield from (line.decode(errors="replace") for line in lines)


def _request() -> dict[str, Any]:
    spec = importlib.util.find_spec("rjsonnet")
    if spec is None or spec.origin is None:
        raise ConfigurationError("can't be evaluated without the rjsonnet package: pip install rjsonnet.")
    module = Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)
    return {
        "library": str(module.parent),
        "variables": {key: value for key, value in os.environ.items() if _is_unicode(key + value)},
        "seconds": MAX_SECONDS,
        "memory": MAX_MEMORY_BYTES,
        "characters": MAX_RESULT_CHARACTERS,
    }


def _send(child: subprocess.Popen[bytes], message: object) -> None:
    """If the child has died, reading from it tells why."""
    assert child.stdin is not None
    try:
        child.stdin.write(json.dumps(message).encode() + b"\n")
        child.stdin.flush()
    except BrokenPipeError:
        with suppress(BrokenPipeError):
            child.stdin.close()


def _result(message: dict[str, str | None]) -> str:
    if error := message.get("error"):
        lines = [" ".join(line.split())[:300] for line in error.splitlines() if line.strip() and MAIN not in line]
        hint = " Set it in the environment." if "external variable" in error else ""
        raise ConfigurationError("; ".join(lines[:4]) + "." + hint)
    if (output := message.get("output")) is None:
        raise ConfigurationError(f"gives more JSON than the limit of {MAX_RESULT_CHARACTERS:,} characters.")
    return output


def _cause_of_death(status: int, output_tail: str) -> str:
    way_out = "Look for a recursion or a range that doesn't end."
    if status == -signal.SIGXCPU:
        return f"takes longer to evaluate than the limit of {MAX_SECONDS} seconds. {way_out}"
    if "memory" in output_tail.lower() or "capacity overflow" in output_tail:
        return f"takes more memory to evaluate than the limit of {MAX_MEMORY_BYTES >> 20:,} MiB. {way_out}"
    if status in (-signal.SIGSEGV, -signal.SIGBUS):
        return "is too deep to evaluate. Shorten its longest chain of operators or calls."
    ending = f"was killed ({signal.strsignal(-status)})" if status < 0 else "failed"
    last_line = output_tail.strip().rpartition("\n")[2]
    return f"can't be evaluated: the interpreter {ending}. {last_line}".strip()


def _screen(text: str, name: str) -> str:
    """Refuse nesting past the limit, and curly quotes outside strings. Turn no-break spaces there into spaces."""
    depth = 0

    def visit(token: re.Match[str]) -> str:
        nonlocal depth
        mark = token["mark"]
        if mark is None:  # a string or a comment
            return token[0]
        if mark == "\u00a0":
            return " "
        depth += (mark in "[{(") - (mark in "]})")
        if depth > MAX_NESTING or not mark.isascii():
            cause = f"is nested more than {MAX_NESTING} deep" if mark.isascii() else f"has a curly quote ({mark})"
            line = text.count("\n", 0, token.start()) + 1
            raise ConfigurationError(f"{name}: line {line} {cause}.")
        return mark

    return _TOKENS.sub(visit, text)


def _is_unicode(text: str) -> bool:
    return not any("\ud800" <= character <= "\udfff" for character in text)
