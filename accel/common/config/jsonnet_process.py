"""The program that evaluates Jsonnet, in a process of its own, where it can be limited and may crash.

It is run by its path and imports nothing of accel, so that it starts in a few hundredths of a second. Messages are
lines of JSON on its standard streams: it reads a request, asks for the text of each import, and gives the result.
"""

import ctypes
import json
import resource
import signal
import sys
import threading
from contextlib import suppress
from typing import Any

MAIN = "<config>"
"""The config's text is imported under this name, so that its own imports are relative to its folder."""
MESSAGE_MARK = "\x1e"
"""Starts a message. Other output is Jsonnet's `std.trace`, or the last words of a crash."""

_STACK_BYTES = 1 << 28  # the parser recurses once for each operator in a chain
_PR_SET_PDEATHSIG = 1


def main() -> None:
    # A signal for the whole job reaches the parent too, which decides what becomes of this process.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    request = json.loads(sys.stdin.readline())
    _limit(resource.RLIMIT_CORE, 0, 0)
    _limit(resource.RLIMIT_CPU, request["seconds"], request["seconds"] + 1)
    _limit(resource.RLIMIT_AS, request["memory"] + _STACK_BYTES, request["memory"] + _STACK_BYTES)
    sys.path.append(request["library"])
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_evaluate, args=[request]).start()


def _evaluate(request: dict[str, Any]) -> None:
    import rjsonnet

    options: dict[str, Any] = {"ext_vars": request["variables"], "import_callback": _import, "preserve_order": True}
    try:
        output = rjsonnet.evaluate_snippet(MAIN, f"import '{MAIN}'", **options)
    except RuntimeError as error:
        _send(error=str(error)[: request["characters"]])
    else:
        _send(output=output if len(output) <= request["characters"] else None)


def _import(base: str, relative: str) -> tuple[str, str]:
    _send(base=str(base), relative=relative)
    path, text = json.loads(sys.stdin.readline())
    return path, text


def _send(**message: str | None) -> None:
    print(f"\n{MESSAGE_MARK}{json.dumps(message)}", flush=True)


def _limit(kind: int, soft: int, hard: int) -> None:
    """A limit that is lower already stays."""
    _, ceiling = resource.getrlimit(kind)
    if ceiling != resource.RLIM_INFINITY:
        soft = min(soft, ceiling)
        hard = min(hard, ceiling)
    with suppress(ValueError, OSError):  # macOS has no limit on address space
        resource.setrlimit(kind, (soft, hard))


if __name__ == "__main__":
    main()
