"""Batch scripts for Slurm and PBS. Whatever the user wrote stays text in them."""

import os
import re
import shlex
import sys
from dataclasses import dataclass

from accel.common.errors import EXIT_PREEMPTED, ConfigurationError

_SECONDS_TO_SAVE = 120


@dataclass(frozen=True, kw_only=True)
class Request:
    words: list[str]
    """The arguments of `accel`."""
    name: str
    nodes: int
    processes: int
    """On each node, as are `cpus` and `gpus`."""
    cpus: int
    gpus: int
    time: str
    queue: str | None
    account: str | None
    max_restarts: int
    directives: list[str]


def render(scheduler: str, request: Request) -> str:
    for option, value in ("--partition", request.queue), ("--account", request.account):
        if value is not None and not re.fullmatch(r"[\w.,@][\w.,@-]*", value):
            raise ConfigurationError(f"{option}: {value!r} is not a name that a scheduler takes.")
    if odd := next((line for line in request.directives if not line.isprintable() or not line.startswith("-")), None):
        raise ConfigurationError(f"--directive: {odd!r} must be one line that starts with a dash.")
    time = re.fullmatch(r"(?:([0-9]{1,3})-)?([0-9]{1,4}):([0-5][0-9]):([0-5][0-9])", request.time)
    if not time:
        raise ConfigurationError(f"--time: {request.time!r} is not HH:MM:SS or D-HH:MM:SS.")
    seconds = sum(int(part or 0) * unit for part, unit in zip(time.groups(), (86400, 3600, 60, 1), strict=True))
    name = re.sub(r"[^A-Za-z0-9_.-]", "_", request.name).lstrip("-")[:60] or "accel"
    prefix, options, requeue = (_slurm if scheduler == "slurm" else _pbs)(request, name, seconds)
    launch = [sys.executable, "-m", "accel", "launch", "--nproc-per-node", str(request.processes)]
    if request.max_restarts:
        launch += ["--max-restarts", str(request.max_restarts)]
    lines = [
        "#!/bin/bash",
        *(f"{prefix} {option}" for option in [*options, *request.directives]),
        "",
        f"cd {shlex.quote(os.getcwd())} || exit 1",
        f"{shlex.join(launch)} -- \\",
        f"    {shlex.join(request.words)} &",
        "launcher=$!",
        "",
        "# A signal makes training finish its step, save, and exit with status 75.",
        """trap 'kill -USR1 "$launcher"' USR1 TERM""",
        'while wait "$launcher"; status=$?; kill -0 "$launcher" 2>/dev/null; do :; done',
        'if [ "$status" -gt 128 ]; then wait "$launcher"; status=$?; fi',
        f'if [ "$status" -eq {EXIT_PREEMPTED} ]; then',
        *(f"    {line}" for line in requeue),
        "fi",
        'exit "$status"',
    ]
    return "\n".join(lines) + "\n"


def _slurm(request: Request, name: str, seconds: int) -> tuple[str, list[str], list[str]]:
    values = {
        "job-name": name,
        "nodes": request.nodes,
        "ntasks-per-node": 1,
        "cpus-per-task": request.cpus,
        "gres": request.gpus and f"gpu:{request.gpus}",
        "partition": request.queue,
        "account": request.account,
        "time": request.time,
        "open-mode": "append",
        "signal": f"B:USR1@{min(_SECONDS_TO_SAVE, seconds // 4)}",
    }
    options = [*(f"--{key}={value}" for key, value in values.items() if value), "--requeue"]
    requeue = [
        "# A job that was cancelled, or that Slurm is requeueing itself, is no longer running.",
        'if [ "$(squeue -h -j "$SLURM_JOB_ID" -o %T)" = RUNNING ]; then scontrol requeue "$SLURM_JOB_ID"; fi',
    ]
    return "#SBATCH", options, requeue


def _pbs(request: Request, name: str, seconds: int) -> tuple[str, list[str], list[str]]:
    select = f"select={request.nodes}:ncpus={request.cpus}" + f":ngpus={request.gpus}" * bool(request.gpus)
    walltime = f"walltime={seconds // 3600:02d}:{seconds // 60 % 60:02d}:{seconds % 60:02d}"
    options = [f"-N {name}", f"-l {select}", "-l place=scatter", f"-l {walltime}", "-r y", "-j oe"]
    options += [f"{flag} {value}" for flag, value in (("-q", request.queue), ("-A", request.account)) if value]
    requeue = [
        "# PBS reruns a pre-empted job by itself (-r y). This covers `qsig`, where the site lets users rerun jobs.",
        'qrerun "$PBS_JOBID"',
    ]
    return "#PBS", options, requeue
