"""Batch scripts for Slurm and PBS. The user's input is quoted or validated, so it never runs as shell code."""

import math
import os
import re
import shlex
import sys
from dataclasses import dataclass, field, replace

from accel.common.errors import EXIT_PREEMPTED, ConfigurationError
from accel.common.processes import current_umask

_SECONDS_TO_SAVE = 120
_BYTES = {"m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
_GADI_CPUS_PER_GPU = {"gpuvolta": 12, "dgxa100": 16}
"""These queues refuse a job with any other ratio."""


@dataclass(frozen=True, kw_only=True)
class Request:
    words: list[str]
    """The arguments of `accel`."""
    name: str
    nodes: int
    processes: int
    """On each node, as are `cpus`, `gpus` and `memory`."""
    cpus: int | None
    gpus: int
    time: str
    queue: str | None
    account: str | None
    max_restarts: int
    directives: list[str]
    memory: float | None = None
    """In bytes."""
    project: str | None = None
    storage: str | None = None
    site: str | None = None
    prediction: str = ""
    """What the planner expects of the job, for a comment."""
    tasks: list[list[str]] = field(default_factory=list)
    """For a job array: the arguments that each task adds to `words`."""


@dataclass(frozen=True, kw_only=True)
class _Dialect:
    """What differs between the schedulers' scripts."""

    prefix: str
    options: list[str]
    preamble: list[str] = field(default_factory=list)
    stopping: list[str] = field(default_factory=list)
    """Further lines on when to signal the launcher."""
    requeue: list[str]
    array: str
    """The option that makes the job an array."""
    task: str
    """The shell's expression for the task's index."""


def render(scheduler: str, request: Request) -> str:
    _check_text(request)
    if len(request.tasks) == 1:  # PBS refuses an array of one
        request = replace(request, words=[*request.words, *request.tasks[0]], tasks=[])
    dialect = _slurm(request) if scheduler == "slurm" else _pbs(request)
    launch = [sys.executable, "-m", "accel", "launch", "--nproc-per-node", str(request.processes)]
    if request.max_restarts:
        launch += ["--max-restarts", str(request.max_restarts)]
    lines = [
        "#!/bin/bash",
        *([f"{dialect.prefix} {dialect.array}"] if request.tasks else []),
        *(f"{dialect.prefix} {option}" for option in [*dialect.options, *request.directives]),
        "",
        *([f"# Sized by a plan: {request.prediction}."] if request.prediction else []),
        *dialect.preamble,
        f"cd {shlex.quote(os.getcwd())} || exit 1",
        *_choice_of_task(request.tasks, dialect.task),
        f"{shlex.join(launch)} -- \\",
        f"    {shlex.join(request.words)}" + (' "${own[@]}" &' if request.tasks else " &"),
        "launcher=$!",
        "",
        "# A signal makes training finish its step, save, and exit with status 75.",
        """trap 'kill -USR1 "$launcher"' USR1 TERM""",
        *dialect.stopping,
        'while wait "$launcher"; status=$?; kill -0 "$launcher" 2>/dev/null; do :; done',
        'if [ "$status" -gt 128 ]; then wait "$launcher"; status=$?; fi',
        f'if [ "$status" -eq {EXIT_PREEMPTED} ]; then',
        *(f"    {line}" for line in dialect.requeue),
        "fi",
        'exit "$status"',
    ]
    return "".join(f"{line}\n" for line in lines)


def _choice_of_task(tasks: list[list[str]], index: str) -> list[str]:
    if not tasks:
        return []
    return [
        f"task={index}",
        'case "$task" in',
        *(f"    {number}) own=({shlex.join(words)}) ;;" for number, words in enumerate(tasks)),
        f"""    *) echo "This is a job array of the tasks 0 to {len(tasks) - 1}, not '$task'." >&2; exit 2 ;;""",
        "esac",
    ]


def _check_text(request: Request) -> None:
    """A scheduler parses its directives itself, so nothing in them can be quoted."""
    names = {"--partition": request.queue, "--account": request.account, "--project": request.project}
    for option, value in names.items():
        if value is not None and not re.fullmatch(r"[\w.,@][\w.,@-]*", value):
            raise ConfigurationError(f"{option}: {value!r} is not a name that a scheduler takes.")
    if request.storage is not None and not re.fullmatch(r"\w+/\w+(\+\w+/\w+)*", request.storage):
        raise ConfigurationError(f"--storage: {request.storage!r} is not a list such as scratch/ab12+gdata/ab12.")
    for line in request.directives:
        if not line.isprintable() or not line.startswith("-"):
            raise ConfigurationError(f"--directive: {line!r} must be one line that starts with a dash.")


def _job_name(request: Request) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]", "_", request.name).lstrip("-")[:60] or "accel"


def _time_limit(request: Request) -> int:
    """Return the time limit in seconds."""
    time = re.fullmatch(r"(?:([0-9]{1,3})-)?([0-9]{1,4}):([0-5][0-9]):([0-5][0-9])", request.time)
    if not time:
        raise ConfigurationError(f"--time: {request.time!r} is not HH:MM:SS or D-HH:MM:SS.")
    days, hours, minutes, seconds = (int(part or 0) for part in time.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def _seconds_to_save(request: Request) -> int:
    return min(_SECONDS_TO_SAVE, _time_limit(request) // 4)


def parse_size(option: str, text: str | None) -> int | None:
    """Return the bytes that an option's value stands for, if it is given."""
    if text is None:
        return None
    size = re.fullmatch(r"([1-9][0-9]{0,8})([mgt])b?", text.lower())
    if not size:
        raise ConfigurationError(f"{option}: {text!r} is not a size such as 80GB.")
    return int(size[1]) * _BYTES[size[2]]


def _megabytes(request: Request) -> int | None:
    return math.ceil(request.memory / 2**20) if request.memory else None


def _slurm(request: Request) -> _Dialect:
    for option, value in {"--project": request.project, "--storage": request.storage, "--site": request.site}.items():
        if value:
            raise ConfigurationError(f"{option}: only PBS has that. Slurm bills a job to its --account.")
    megabytes = _megabytes(request)
    values = {
        "job-name": _job_name(request),
        "nodes": request.nodes,
        "ntasks-per-node": 1,
        "cpus-per-task": request.cpus or request.processes,
        "gres": request.gpus and f"gpu:{request.gpus}",
        "mem": megabytes and f"{megabytes}M",
        "partition": request.queue,
        "account": request.account,
        "time": request.time,
        "open-mode": "append",
        "signal": f"B:USR1@{_seconds_to_save(request)}",
    }
    # One task of an array has the array's own id as SLURM_JOB_ID, and would requeue all.
    job = '"${SLURM_ARRAY_JOB_ID}_$task"' if request.tasks else '"$SLURM_JOB_ID"'
    return _Dialect(
        prefix="#SBATCH",
        array=f"--array=0-{len(request.tasks) - 1}",
        task="$SLURM_ARRAY_TASK_ID",
        options=[*(f"--{key}={value}" for key, value in values.items() if value), "--requeue"],
        requeue=[
            "# A job that was cancelled, or that Slurm is requeueing itself, is no longer running.",
            f'if [ "$(squeue -h -j {job} -o %T)" = RUNNING ]; then scontrol requeue {job}; fi',
        ],
    )


def _pbs(request: Request) -> _Dialect:
    seconds = _time_limit(request)
    is_gadi = request.site == "gadi" or request.storage is not None
    resources = _gadi_resources(request) if is_gadi else _chunk_resources(request)
    names = {"-P": request.project, "-q": request.queue, "-A": request.account}
    options = [
        f"-N {_job_name(request)}",
        *(f"{flag} {value}" for flag, value in names.items() if value),
        *(f"-l {resource}" for resource in resources),
        f"-l walltime={seconds // 3600:02d}:{seconds // 60 % 60:02d}:{seconds % 60:02d}",
        f"-W umask={current_umask():04o}",  # PBS's own is 077, which hides the run from the rest of the project
        "-r y",
        "-j oe",
    ]
    successor = 'qsub -W "depend=afterany:$PBS_JOBID" "$script"'
    if request.tasks:  # a plain job for this task alone, without the second line. Nothing can depend on a subjob.
        successor = """sed '2s/^#PBS -J.*/#/' "$script" | qsub -v "ACCEL_TASK=$task\""""
    return _Dialect(
        prefix="#PBS",
        array=f"-J 0-{len(request.tasks) - 1}",
        task="${ACCEL_TASK:-$PBS_ARRAY_INDEX}",
        options=options,
        preamble=['script=$(readlink -f -- "$0")', "terminated="],
        stopping=[
            """trap 'terminated=1; kill -USR1 "$launcher"' TERM""",
            "# PBS gives no notice of the time limit.",
            f"stop_at={seconds - _seconds_to_save(request)}",
            '(while kill -0 "$launcher" && [ "$SECONDS" -lt "$stop_at" ]; do sleep 1; done',
            '    kill -USR1 "$launcher") >/dev/null 2>&1 &',
        ],
        requeue=[
            "# Only an operator may use qrerun, so submit a successor. Not after SIGTERM: then the job was deleted,",
            "# or pre-empted, and PBS reruns a pre-empted job by itself.",
            f'if [ -z "$terminated" ]; then {successor}; fi',
        ],
    )


def _chunk_resources(request: Request) -> list[str]:
    """PBS's own form: a chunk for each node."""
    chunk = f"select={request.nodes}:ncpus={request.cpus or request.processes}"
    if request.gpus:
        chunk += f":ngpus={request.gpus}"
    if megabytes := _megabytes(request):
        chunk += f":mem={megabytes}mb"
    return [chunk, "place=scatter"]


def _gadi_resources(request: Request) -> list[str]:
    """NCI's Gadi takes totals for the whole job, and mounts only the file systems that the job names."""
    megabytes = _megabytes(request)
    required = {
        "--project": request.project,
        "--queue": request.queue,
        "--memory-per-node": megabytes,
        "--storage": request.storage,
    }
    if missing := [option for option, value in required.items() if not value]:
        raise ConfigurationError(
            f"A job on Gadi also needs {', '.join(missing)}. For example: "
            "--project ab12 --queue gpuvolta --memory-per-node 380GB --storage scratch/ab12+gdata/ab12"
        )
    assert megabytes is not None
    cpus = request.cpus or request.gpus * _GADI_CPUS_PER_GPU.get(request.queue or "", 0) or request.processes
    resources = [f"ncpus={request.nodes * cpus}"]
    if request.gpus:
        resources.append(f"ngpus={request.nodes * request.gpus}")
    return [*resources, f"mem={request.nodes * megabytes}MB", f"storage={request.storage}"]
