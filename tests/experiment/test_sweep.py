import json
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import accel
from accel.cluster import job_script
from accel.common.config.loading import parse_override, split_choices
from accel.testing.task import SGD_OPTIONS, Reference, build_model, make_rows
from accel.tools.sweep.grid import read_grid
from accel.tools.sweep.table import Result, tabulate
from tests.cluster.rigs import RIGS, run, slurm
from tests.support import ROWS, assert_as_one_process, make_config, wait_for, write_rows

LR = "trainer.optimizer.lr"
HELD_OUT = make_rows(30)[23:]
SIZE = ["--nodes", 1, "--nproc-per-node", 1, "--mem", "1GB"]


@accel.TrainerCallback.register("signal_the_sweep")
class SignalTheSweep(accel.TrainerCallback):
    """Once, as a terminal or a scheduler would."""

    only_reports = True

    def __init__(self, serialization_dir: str, pid: int, name: str):
        super().__init__(serialization_dir)
        self.pid, self.name = pid, name

    def on_batch(self, trainer, is_training, **kwargs):
        mark = Path(self.serialization_dir).parent.with_name("signalled")
        if trainer.progress.step == 2 and not mark.exists():
            mark.touch()
            os.kill(self.pid, signal.Signals[self.name])
            wait_for(lambda: trainer._stop.signal.signal_number)


@pytest.fixture
def sweep(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = make_config(tmp_path) | {"validation_data_path": write_rows(tmp_path / "held_out.jsonl", HELD_OUT)}
    (tmp_path / "base.json").write_text(json.dumps(config))
    return partial(cli, "sweep", "base.json", "-s", "grid")


def plain_loop(lr, seed=None, epochs=2):
    build = build_model if seed is None else partial(build_model, seed=seed)
    return Reference(SGD_OPTIONS | {"lr": lr}, build=build).train(ROWS, 7, epochs)


def table():
    return json.loads(Path("grid/sweep.json").read_text())


def states():
    return {Path(each["folder"]).name: each["state"] for each in table()["runs"]}


def snapshot(folder="grid"):
    return {
        path: (path.stat().st_mtime_ns, path.read_bytes()) for path in Path(folder).glob("*/**/*") if path.is_file()
    }


@pytest.mark.parametrize(("backend", "processes"), [("torch", 1), ("torch_fsdp", 2)])
def test_runs_and_table_are_those_of_plain_loops(sweep, backend, processes):
    layout = ["-o", f"distributed.ddp_accelerator={backend}", "-o", f"distributed.num_processes={processes}"]
    status, out, _ = sweep(f"{LR}=1e-2,0.1,0.01", "random_seed=1,2", *layout)
    assert status == 0 and len(list(Path("grid").iterdir())) == 4 + 1

    losses = {}
    for lr in (0.01, 0.1):
        for seed in (1, 2):
            loops = [plain_loop(lr, seed, epochs) for epochs in (1, 2)]
            losses[lr, seed] = min(loop.metrics(HELD_OUT)["loss"] for loop in loops)
            assert_as_one_process(Path(f"grid/lr={lr},random_seed={seed}"), loops[-1], processes)
    by_rate = {lr: [losses[lr, 1], losses[lr, 2]] for lr in (0.01, 0.1)}
    assert [each["values"] for each in table()["settings"]] == [
        {LR: lr} for lr in sorted(by_rate, key=lambda lr: np.mean(by_rate[lr]))
    ]
    for setting in table()["settings"]:
        figures = by_rate[setting["values"][LR]]
        spread = setting["metrics"]["best_validation_loss"]
        assert spread == pytest.approx({"mean": np.mean(figures), "std": np.std(figures, ddof=1)}, abs=1e-5)
        assert f"2/2   {spread['mean']:.5g} +/- {spread['std']:.2g}" in out
    best = "grid/lr={},random_seed={}".format(*min(losses, key=losses.get))
    assert table()["best"]["folder"] == best and f"Best run: {best} (loss " in out


def test_again_it_does_only_what_is_left_and_never_mixes_configs(sweep):
    assert sweep(f"{LR}=0.1")[0] == 0
    before = snapshot()
    # Another spelling, another key, and changes that leave the results as they are.
    mechanics = ["-o", "data_loader.batch_size=3", "-o", "trainer.checkpointer.keep_most_recent_by_count=1"]
    assert sweep("trainer.num_epochs=2.0,1", f"{LR}=1e-1", *mechanics)[0] == 0
    assert states() == {"lr=0.1": "finished", "num_epochs=1,lr=0.1": "finished"}
    assert before.items() <= snapshot().items()

    before = snapshot(), table()
    for change, named in [
        ("model.dropout=0.1", "model.dropout (unset to 0.1)"),
        ("trainer.num_epochs=3", "trainer.num_epochs (2 to 3)"),  # which --recover would take
        ("data_loader.global_batch_size=6", "data_loader.global_batch_size (7 to 6)"),
        ("trainer.validation_metric=+f1", "trainer.validation_metric"),
    ]:
        status, _, message = sweep(f"{LR}=0.2,0.1", "-o", change)
        assert status == 2 and named in message and "new folder" in message
    write_rows(Path("held_out.jsonl"), HELD_OUT[1:])
    status, _, message = sweep(f"{LR}=0.2,0.1")
    assert status == 2 and "validation_data_path had other content" in message
    assert (snapshot(), table()) == before


def test_a_point_that_fails_leaves_the_others_and_is_tried_again(sweep):
    mishap = "trainer.callbacks=[{type: 'mishap', rank: 0, step: 6}]"
    words = ["trainer.callbacks.0.what=raise,SIGKILL,SIGCONT", "-o", mishap]
    status, out, _ = sweep(*words)
    assert status == 1 and "ZeroDivisionError" in out and "SIGKILL (out of memory?)" in out
    assert states() == {"what=raise": "failed", "what=SIGKILL": "failed", "what=SIGCONT": "finished"}
    assert table()["best"]["folder"] == "grid/what=SIGCONT"

    status, _, log = sweep(*words)
    assert status == 0 and log.count("Resumed from grid/what=") == 2 and "Run 3 of 3" not in log
    for name in states():
        assert_as_one_process(Path("grid", name))


def test_a_mistake_that_saved_nothing_can_be_corrected(sweep):
    status, _, message = sweep(f"{LR}=0.1", "-o", "trainer.validation_metric=+f2")
    assert status == 2 and "'f2'" in message
    assert sweep(f"{LR}=0.1", "-o", "trainer.validation_metric=+f1")[0] == 0
    assert table()["ranked_by"] == ["+best_validation_f1"]


@pytest.mark.parametrize("name", ["SIGINT", "SIGUSR1"])
def test_a_signal_stops_the_sweep_and_it_goes_on(sweep, name):
    if signal.getsignal(signal.Signals[name]) == signal.SIG_IGN:
        pytest.skip("the suite was started with this signal ignored")
    callbacks = json.dumps([{"type": "signal_the_sweep", "pid": os.getpid(), "name": name}])
    status, _, message = sweep(f"{LR}=0.1,0.2", "-o", f"trainer.callbacks={callbacks}")
    assert status == 75 and "checkpoint at step 2" in message
    assert states() == {"lr=0.1": "unfinished", "lr=0.2": "new"} and table()["best"] is None

    assert sweep(f"{LR}=0.1")[0] == 0
    assert_as_one_process(Path("grid/lr=0.1"), plain_loop(0.1))


def test_a_run_that_another_job_holds_is_left_to_it(sweep):
    assert sweep(f"{LR}=0.1,0.2", "--job-script", "slurm", *SIZE)[0] == 0
    Path("grid/lr=0.1").mkdir()
    hold = "import fcntl; fcntl.lockf(file := open('grid/lr=0.1/.lock', 'w'), fcntl.LOCK_EX); print(); input()"
    with subprocess.Popen([sys.executable, "-Suc", hold], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        assert sweep(f"{LR}=0.1,0.2")[0] == 75
        job.communicate(b"\n")
    assert states() == {"lr=0.1": "running", "lr=0.2": "finished"}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["trainer.optimizer.rl=1,2"], "trainer.optimizer.rl: unknown key"),
        ([f"{LR}=0.1,fast"], "(with lr=fast): trainer.optimizer.lr"),
        ([f"{LR}=0.1,"], "has no value"),
        ([f"{LR}=0.1", "0.2"], "is not KEY=A,B"),
        ([f"{LR}=0.1", f"{LR}=0.2"], "in the grid twice"),
        (["train_data_path=train.jsonl,gone.jsonl"], "gone.jsonl"),
        (["distributed.ddp_accelerator=torch,{type: 'mesh', tensor_parallel: 2}"], "tensor_parallel"),
        ([f"{key}={','.join(map(str, range(40)))}" for key in ("random_seed", LR)], "1,600 points"),
        (["distributed.num_nodes=1,2"], "--job-script"),
        (["distributed.num_processes=1,2", "--job-script", "pbs"], "tasks of a job array can't"),
        ([f"{LR}=0.1", "--time", "10:00:00"], "needs --job-script"),
        (["train_data_path=."], "within the data folder"),
    ],
)
def test_bad_input_is_refused_before_any_work(sweep, words, cause):
    status, _, message = sweep(*words)
    assert status == 2 and cause in message and not Path("grid").exists()


@pytest.mark.parametrize("name", ["notes.txt", "sweep.json", "run.json"])
def test_a_folder_that_holds_something_else_is_left_alone(sweep, name):
    Path("grid").mkdir()
    Path("grid", name).write_text("{}")
    status, _, message = sweep(f"{LR}=0.1")
    assert status == 2 and "is not an accel sweep" in message
    assert {path.name: path.read_text() for path in Path("grid").iterdir()} == {name: "{}"}


TEXTS = st.text("ab ,'\"\\[]{}=/", max_size=6)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=5,
)


@given(st.lists(VALUES.map(json.dumps) | st.sampled_from(["it's", "a[1", "{{x", "1e-3"]), min_size=1, max_size=4))
def test_values_are_split_only_between_them(texts):
    assert split_choices("a.b=" + ",".join(texts)) == ("a.b", texts)


def test_points_are_what_overrides_give_and_have_names_of_their_own(sweep):
    texts = ["'a/b'", "a_b", "'a,b'", "'1'", "../..", "x" * 300, "x" * 301, "'$(é)'", "https://u:pw@host/x"]
    grid = ["trainer.callbacks.0.what=" + ",".join(texts), f"{LR}=0.5", "trainer.optimizer='adamw',{type: 'adamw'}"]
    points = read_grid("base.json", grid, ["trainer.callbacks=['mishap']"])
    for point, text in zip(points, texts, strict=True):
        assert point.config.data["trainer"]["callbacks"][0]["what"] == parse_override(f"a={text}")["a"]
        assert point.config.data["trainer"]["optimizer"] == {"type": "adamw", "lr": 0.5}
        assert set(point.name).isdisjoint("/$( ") and len(point.name) < 200 and "pw" not in point.name
    assert len({point.name for point in points}) == len(points) and "pw" not in json.dumps(points[-1].values)


def test_a_runs_name_holds_no_folder_of_a_path(sweep):
    grid = ["trainer.callbacks.0.what=/home/al/a.csv,/home/al/b/a.csv,'/home/al/my data/','C:\\\\al\\\\a.csv'"]
    names = [point.name for point in read_grid("base.json", grid, ["trainer.callbacks=['mishap']"])]
    assert len(set(names)) == 4
    assert [name.rpartition("-")[0] for name in names] == ["what=a.csv", "what=a.csv", "what=my_data", "what=a.csv"]


def test_a_fork_in_the_folder_is_no_point(sweep):
    accel.train("base.json", "parent", {"trainer.max_steps": 1})
    assert sweep(f"{LR}=0.5", "--job-script", "slurm", *SIZE)[0] == 0
    accel.train("base.json", "grid/forked", {LR: 0.5}, fork_from="parent")
    sweep(f"{LR}=0.5", "--report")
    assert states() == {"lr=0.5": "new"}


def test_a_setting_gains_nothing_by_losing_a_seed():
    scores = {("steady", 1): 0.5, ("steady", 2): 0.7, ("nan", 1): 0.9, ("nan", 2): None, ("\x1b[2J", 1): 0.8}
    runs = [
        Result(f"{kind}{seed}", {"kind": kind, "random_seed": seed}, "finished", None, {"best_validation_f1": score})
        for (kind, seed), score in scores.items()
    ]
    runs.append(Result("lost", {"kind": "\x1b[2J", "random_seed": 2}, "failed", "NaN", {}))
    result = tabulate(runs, ["+f1"])
    assert [each.values["kind"] for each in result.settings] == ["steady", "nan", "\x1b[2J"]
    assert result.best.folder == "nan1" and "\x1b" not in result.as_text(80)


# Job arrays.


@pytest.fixture
def fake(tmp_path, monkeypatch):
    """Puts a shell script in a program's place. Job scripts take `python` from there."""
    (tmp_path / "bin").mkdir()
    monkeypatch.setattr(job_script, "sys", SimpleNamespace(executable=str(tmp_path / "bin" / "python")))
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")

    def write(name, body):
        (tmp_path / "bin" / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / "bin" / name).chmod(0o755)

    return write


def launched_words():
    words = Path("words").read_text().split("\0")[:-1]
    return words[words.index("--") + 1 :]


@pytest.mark.parametrize(
    ("scheduler", "directive", "variable"),
    [("slurm", "#SBATCH --array=0-1", "SLURM_ARRAY_TASK_ID"), ("pbs", "#PBS -J 0-1", "PBS_ARRAY_INDEX")],
)
def test_an_arrays_tasks_train_the_points_that_are_left(sweep, cli, fake, scheduler, directive, variable):
    nasty = "a b'$(touch hacked)\n#PBS -J 0-9;`touch hacked`,.jsonl"
    write_rows(Path(nasty), ROWS)
    grid = [f"train_data_path=train.jsonl,{json.dumps(nasty)}", f"{LR}=0.1"]
    fake("python", 'printf "%s\\0" "$@" >words')
    Path("job.sh").write_text(sweep(*grid, "--job-script", scheduler, *SIZE)[1])
    assert Path("job.sh").read_text().splitlines()[1] == directive and set(states().values()) == {"new"}
    run(".", "bash", "job.sh", status=2, **{variable: "2"})
    run(".", "bash", "job.sh", **{variable: "1"})
    assert cli(*launched_words())[0] == 0

    # One is left, and PBS has no arrays of one.
    Path("job.sh").write_text(sweep(*grid, "--job-script", scheduler, *SIZE)[1])
    assert directive[:-4] not in Path("job.sh").read_text()
    run(".", "bash", "job.sh")
    assert cli(*launched_words())[0] == 0

    before = snapshot()
    assert sweep(*grid, "--report")[0] == 0 and snapshot() == before and not Path("hacked").exists()
    assert [each["values"]["train_data_path"] for each in table()["runs"]] == ["train.jsonl", nasty]
    for each in table()["runs"]:
        assert each["state"] == "finished"
        assert_as_one_process(Path(each["folder"]), plain_loop(0.1))
    assert "no run is left" in sweep(*grid, "--job-script", scheduler, *SIZE)[2]


def test_an_array_may_not_change_the_size_of_a_step(sweep):
    by_process = ["-o", "data_loader.global_batch_size=null", "-o", "trainer.num_epochs=1"]
    assert sweep(f"{LR}=0.1", *by_process)[0] == 0
    words = [f"{LR}=0.1,0.2", *by_process, "--job-script", "slurm", *SIZE, "--nproc-per-node", 2]
    assert "Pass -o data_loader.global_batch_size=2." in sweep(*words)[2]
    assert sweep(*words, "-o", "data_loader.global_batch_size=2")[0] == 0


def test_a_pbs_task_that_is_stopped_submits_a_successor_for_itself_alone(sweep, fake):
    fake("python", 'printf "%s\\0" "$@" >words; exit 75')
    fake("qsub", 'echo "$@" >options; cat >successor.new; mv successor.new successor.sh')
    Path("job.sh").write_text(sweep(f"{LR}=0.1,0.2,0.3", "--job-script", "pbs", *SIZE)[1])
    for script, variable in ("job.sh", "PBS_ARRAY_INDEX"), ("successor.sh", "ACCEL_TASK"):
        run(".", "bash", script, status=75, **{variable: "1"})
        assert Path("options").read_text() == "-v ACCEL_TASK=1\n" and f"--overrides={LR}=0.2" in launched_words()
        assert "\n#PBS -J" not in (text := Path("successor.sh").read_text()) and "\n#PBS -r y" in text


@slurm
@pytest.mark.slow
def test_slurm_requeues_only_the_task_that_was_stopped(sweep, fake):
    # The last task is the one that has the array's own job id.
    fake("python", 'echo "${@: -1}" >>starts; [[ ${@: -1} != *0.2 || $SLURM_RESTART_COUNT ]] || exit 75; sleep 1')
    Path("job.sh").write_text(sweep(f"{LR}=0.1,0.2", "--job-script", "slurm", *SIZE)[1])
    run(".", RIGS / "slurm-sandbox", "bash", "-ec", 'sbatch job.sh; while [ -n "$(squeue -h)" ]; do sleep 0.2; done')
    assert sorted(Path("starts").read_text().split()) == [f"--overrides={LR}={lr}" for lr in (0.1, 0.2, 0.2)]
