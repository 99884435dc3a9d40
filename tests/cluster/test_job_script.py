import json
import os
import re
import signal
import subprocess
from types import SimpleNamespace

import pytest

from accel.cluster import job_script
from tests.cluster.rigs import run
from tests.support import ROWS, wait_for, write_rows


@pytest.mark.parametrize(("scheduler", "requeue"), [("slurm", "scontrol"), ("pbs", "qsub")])
def test_job_script_keeps_the_users_text_as_text(tmp_path, cli, monkeypatch, scheduler, requeue):
    nasty = "a b'$(touch hacked)\n#SBATCH --x;`touch hacked`"
    (folder := tmp_path / nasty).mkdir()
    monkeypatch.chdir(folder)
    (folder / f"{nasty}.json").write_text("{}")
    fakes = {"python": 'printf "%s\\0" "$@" >words; exit 75', "squeue": "echo RUNNING", requeue: "touch requeued"}
    for name, body in fakes.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setattr(job_script, "sys", SimpleNamespace(executable=str(tmp_path / "python")))
    script = cli(
        "job-script",
        scheduler,
        f"{nasty}.json",
        "-s",
        nasty,
        "--gpus-per-node",
        4,
        "--time",
        "1-02:00:00",
        "--queue",
        "gpu",
    )[1]
    assert "\n#SBATCH --x" not in script.partition("\ncd ")[0]
    run(tmp_path, "bash", "-c", script, status=75, PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert (folder / "words").read_text().split("\0")[-4:-1] == [
        f"--serialization-dir={nasty}",
        "--recover",
        f"{nasty}.json",
    ]
    assert (folder / "requeued").exists() and not list(tmp_path.rglob("hacked"))
    for option in ("--account", "--time", "--directive", "--memory-per-node", "--project", "--storage"):
        assert cli("job-script", scheduler, f"{nasty}.json", option, nasty)[0] == 2


@pytest.fixture
def pbs_script(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lm.json").write_text("{}")
    umask = os.umask(0o027)
    yield lambda *options: cli("job-script", "pbs", "lm.json", *options)
    os.umask(umask)


def directives(script):
    return {line.removeprefix("#PBS ") for line in script.splitlines() if line.startswith("#PBS ")}


def test_pbs_asks_for_chunks_and_gadi_for_totals(pbs_script):
    size = ["--nodes", 2, "--gpus-per-node", 4, "--memory-per-node", "380GB", "--project", "ab12"]
    common = {"-N lm", "-P ab12", "-l walltime=01:00:00", "-W umask=0027", "-r y", "-j oe"}
    chunks = {"-l select=2:ncpus=4:ngpus=4:mem=389120mb", "-l place=scatter"}
    assert directives(pbs_script(*size)[1]) == common | chunks

    gadi = ["--queue", "gpuvolta", "--storage", "scratch/ab12+gdata/ab12"]
    totals = {"-q gpuvolta", "-l ncpus=96", "-l ngpus=8", "-l mem=778240MB", "-l storage=scratch/ab12+gdata/ab12"}
    assert directives(pbs_script(*size, *gadi)[1]) == common | totals

    status, _, message = pbs_script(*size, "--site", "gadi")
    assert status == 2 and "also needs --queue, --storage" in message


@pytest.mark.parametrize("cause", ["time limit", "qdel"])
def test_pbs_job_submits_a_successor_at_its_time_limit_but_not_when_deleted(tmp_path, pbs_script, monkeypatch, cause):
    fakes = {
        "python": "trap 'exit 75' USR1; sleep 0.2; touch started; while :; do sleep 0.05; done",
        "qsub": 'echo "$@" >submitted',
    }
    for name, body in fakes.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setattr(job_script, "sys", SimpleNamespace(executable=str(tmp_path / "python")))
    (tmp_path / "job.sh").write_text(pbs_script("--time", "00:00:02" if cause == "time limit" else "01:00:00")[1])
    variables = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PBS_JOBID": "7.pbs"}
    with subprocess.Popen(["bash", "job.sh"], env=variables) as job:
        wait_for((tmp_path / "started").exists)
        if cause == "qdel":
            job.send_signal(signal.SIGTERM)
        assert job.wait(30) == 75
    if cause == "qdel":
        assert not (tmp_path / "submitted").exists()
    else:
        assert (tmp_path / "submitted").read_text() == f"-W depend=afterany:7.pbs {tmp_path / 'job.sh'}\n"


# Sizes from the planner.


@pytest.fixture
def sized(tmp_path, cli):
    """A decoder of 1.1B parameters, whose weights, gradients and Adam's states take 16.4 GB."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22, "num_key_value_heads": 4}
    transformers.LlamaConfig(**sizes).save_pretrained(tmp_path)
    config = {
        "dataset_reader": "rows",
        "train_data_path": write_rows(tmp_path / "rows.jsonl", ROWS),
        "model": {"type": "huggingface", "model_name": str(tmp_path), "task": "causal_lm", "packing": False},
        "data_loader": {"global_batch_size": 8},
        "trainer": {"optimizer": "adamw", "compile": False},
        "distributed": {"ddp_accelerator": "torch_fsdp"},
    }
    (path := tmp_path / "lm.json").write_text(json.dumps(config))

    def sizes_of(*options):
        status, script, message = cli("job-script", "slurm", path, *options)
        found = re.findall(r"--(nodes|gres|mem|nproc-per-node)[= ](?:gpu:)?(\d+)", script)
        return {key: int(value) for key, value in found} if status == 0 else message

    return sizes_of


def test_a_job_gets_the_fewest_gpus_and_nodes_on_which_it_fits(sized):
    # Of 16 GB, a rank may use 13.6, which is too little for the whole state and enough for half.
    assert sized("--gpu-memory", "16GB").items() >= {"nodes": 1, "gres": 2, "nproc-per-node": 2}.items()
    on_single_gpus = sized("--gpu-memory", "16GB", "--gpus-per-node", 1, "-o", "distributed.ddp_accelerator=auto")
    assert (on_single_gpus["nodes"], on_single_gpus["gres"]) == (2, 1)
    assert "does not fit" in sized("--gpu-memory", "16GB", "-o", "distributed.ddp_accelerator=torch")


def test_a_job_on_cpus_asks_for_the_memory_of_its_state(sized):
    assert 16.4 < sized()["mem"] / 1024 < 2 * 16.4
    assert sized("--memory-per-node", "16GB") == {"nodes": 2, "mem": 16 * 1024, "nproc-per-node": 1}
