"""A run keeps what it needs, hands over its best weights, and gives nothing away."""

import json
import os
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf

import accel
from accel.checkpoint import consolidate
from accel.checkpoint.sources import open_saved
from accel.common.credentials import without_secrets, without_secrets_in
from accel.common.storage.files import staging_folder
from accel.data.tokenizers import HuggingfaceTokenizer
from accel.training import data_fingerprints
from tests.defaults.support import (
    CHATS,
    LEARNING,
    PREFERENCES,
    TEMPLATE,
    VOCABULARY,
    Regressor,
    figures,
    on,
    points,
    predictions,
    regression,
    save_base,
    tokenizer,
    tuning,
)
from tests.support import environment, write_rows

HUB_TOKEN = "hf_" + "aB3" * 12


@pytest.mark.parametrize("fate", ["changed", "gone", "another model"])
def test_a_run_outlives_its_base(fate):
    save_base()
    config = tuning("causal_lm", CHATS, **LEARNING)
    wanted = figures(config, "whole")
    answers = predictions("whole", "causal_lm.jsonl", max_new_tokens=4)
    accel.train(config, "run", {"trainer.max_steps": 1})
    if fate == "changed":
        tokenizer([*VOCABULARY[:6], *VOCABULARY[:5:-1]], "t9 " + TEMPLATE).save_pretrained("base")
        hf.AutoConfig.from_pretrained("base", rms_norm_eps=0.5).save_pretrained("base")
    else:
        shutil.rmtree("base")
        if fate == "another model":
            save_base("gpt2")
    assert figures(config, recover=True) == wanted
    assert predictions("run", "causal_lm.jsonl", max_new_tokens=4) == answers


def test_a_forced_run_reads_the_base_anew():
    save_base()
    before = figures(tuning("causal_lm", CHATS))
    tokenizer(template="t9 " + TEMPLATE).save_pretrained("base")
    assert figures(tuning("causal_lm", CHATS), force=True) == figures(tuning("causal_lm", CHATS), "new") != before


@pytest.mark.pretrained
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small", "FacebookAI/roberta-base"]
)
def test_a_kept_tokenizer_finds_the_same_cache(name):
    (first := HuggingfaceTokenizer(name)).inner.save_pretrained("kept")
    assert HuggingfaceTokenizer("./kept").fingerprint() == first.fingerprint()


@pytest.mark.parametrize("layout", [{}, on("torch")], ids=["one process", "two"])
def test_an_edit_anywhere_in_large_data_is_noticed(layout):
    sizes = (
        "import accel.training.data_fingerprints as marks; marks.MOST_DIGESTED_BYTES = 2048; marks._PART_BYTES = 512"
    )
    Path("small_budget.py").write_text(sizes)
    config = regression(rows=points(300), max_steps=1) | layout
    Path("config.json").write_text(json.dumps(config))
    plugins = ["--include-package", "tests.defaults.support", "--include-package", "small_budget"]
    command = [sys.executable, "-m", "accel", "train", "config.json", "-s", "run", "--recover", *plugins]
    subprocess.run(command, env=environment(), check=True)
    content = bytearray(Path("points.jsonl").read_bytes())
    place = content.index(b"7", len(content) // 2)
    content[place] = ord("8")
    Path("points.jsonl").write_bytes(content)
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.returncode == 2 and "its content has changed" in done.stderr


def test_the_digest_is_the_same_however_the_work_is_divided(monkeypatch):
    config = regression(rows=points(300), max_steps=1)
    monkeypatch.setattr(data_fingerprints, "_PART_BYTES", 512)
    accel.train(config, "run")
    monkeypatch.setattr(data_fingerprints, "MOST_DIGESTED_BYTES", 2048)
    assert accel.train(config, "run", {"trainer.max_steps": 2}, recover=True)["steps"] == 2


def test_rows_that_a_living_process_reads_stay_in_the_cache(monkeypatch):
    monkeypatch.setenv("ACCEL_CACHE_DIR", "cache")
    Path("a.txt").write_text("first " * 100)
    load = "import accel; accel.DatasetReader.from_config('text').load('a.txt'); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", load], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        (theirs,) = Path("cache").rglob("*.rows")
        Path("a.txt").write_text("second " * 100)
        accel.DatasetReader.from_config("text").load("a.txt")
        assert theirs.exists()
        other.communicate(b"\n")
    Path("a.txt").write_text("third " * 100)
    accel.DatasetReader.from_config("text").load("a.txt")
    assert len(list(Path("cache").rglob("*.rows"))) == 1


# What it hands over.


@accel.Model.register("counting")
class Counting(Regressor):
    def __init__(self):
        super().__init__()
        self.seen = torch.zeros(20)
        self.tied = self.outer

    def forward(self, x, y):
        self.seen = self.seen + self.training * len(x)
        return super().forward(x, y)

    def get_extra_state(self):
        return {"seen": self.seen, "unit": ("rows", 1)}

    def set_extra_state(self, state):
        self.seen = state["seen"]


def test_all_that_takes_a_run_takes_its_best_weights_and_their_extra_state(cli):
    held_out = write_rows(Path("held.jsonl"), [row | {"y": -5 * row["y"]} for row in points()])
    config = regression(num_epochs=3) | {"model": "counting", "validation_data_path": held_out}
    assert accel.train(config, "run")["best_step"] == 3
    best = accel.load("run")
    assert best.seen[0] == 12

    for output in ("best.safetensors", "best.pt", "folder"):
        assert cli("consolidate", "run", "--output", output)[0] == 0
        saved = open_saved([output])
        assert torch.equal(saved.weights.read("inner.weight"), best.inner.weight)
        assert saved.extra_state["_extra_state"]["seen"][0] == 12
    assert open_saved(["best.pt"]).weights.catalog.ties
    cli("consolidate", "run", "--last", "--output", "last.pt")
    assert open_saved(["last.pt"]).extra_state["_extra_state"]["seen"][0] == 36

    still = {"optimizer": {"type": "sgd", "lr": 0.0}, "initial_weights": "run", "max_steps": 1}
    accel.train(regression(**still) | {"model": "counting"}, "next")
    assert torch.equal(accel.load("next").inner.weight, best.inner.weight) and accel.load("next").seen[0] == 16


def test_an_export_finds_its_files_through_a_link_and_spares_its_base(cli):
    save_base()
    accel.train(tuning("causal_lm", CHATS), "first")
    cli("consolidate", "first", "--output", "tuned")
    accel.train(tuning("preference", PREFERENCES, model={"model_name": "./tuned"}), "run")
    Path("run/checkpoints").symlink_to(Path(shutil.move("run/checkpoints", "elsewhere")).resolve())
    for flags in ([], ["--last"]):
        status, _, message = cli("consolidate", "run", *flags, "--output", "tuned")
        assert status == 2 and "one of the sources" in message
    assert cli("consolidate", "run", "--last", "--output", "export")[0] == 0
    assert not hf.AutoModelForCausalLM.from_pretrained("export", output_loading_info=True)[1]["missing_keys"]


def test_an_export_that_is_ended_leaves_nothing(cli, monkeypatch):
    accel.train(regression(), "run")
    write = consolidate.write_huggingface
    monkeypatch.setattr(
        consolidate, "write_huggingface", lambda *args: (write(*args), os.kill(os.getpid(), signal.SIGTERM))
    )
    with pytest.raises(SystemExit):
        cli("consolidate", "run", "--output", "out/export")
    assert not list(Path("out").iterdir())


def test_what_a_killed_export_left_is_deleted_but_not_a_living_ones():
    killed = "from accel.common.storage.files import *\nwith staging_folder(Path('export')): os.kill(os.getpid(), 9)"
    with staging_folder(Path("export")) as living:
        subprocess.run([sys.executable, "-c", killed])
        assert len(list(Path().glob(".export*"))) == 2
        with staging_folder(Path("export")) as new:
            assert {path.resolve() for path in Path().glob(".export*")} == {living, new}


# What it keeps to itself.


def test_private_files_stay_private(cli, monkeypatch):
    monkeypatch.setenv("ACCEL_CACHE_DIR", "cache")
    save_base()
    config = tuning("causal_lm", CHATS)
    Path("causal_lm.jsonl").chmod(0o600)
    accel.train(config, "run")
    for name in ("answers.jsonl", "weights.safetensors"):
        Path(name).touch(0o600)
    cli("predict", "run", "causal_lm.jsonl", "--max-new-tokens", 1, "--output", "answers.jsonl")
    cli("consolidate", "run", "--output", "weights.safetensors")
    tokens = [*Path("cache").rglob("*.rows"), *Path("cache").glob("pieces/*/*")]
    files = [Path("answers.jsonl"), Path("weights.safetensors"), *tokens]
    assert len(tokens) >= 2 and all(
        path.stat().st_size and stat.S_IMODE(path.stat().st_mode) == 0o600 for path in files
    )


def test_a_hub_token_is_in_no_file_and_may_be_renewed():
    save_base()
    for steps, token in enumerate([HUB_TOKEN, HUB_TOKEN + "x"], 1):
        reader = {"tokenizer": {"type": "huggingface", "model_name": "./base", "options": {"token": token}}}
        accel.train(tuning("causal_lm", CHATS, reader, max_steps=steps), "run", recover=True)
    assert not [path for path in Path("run").rglob("*") if path.is_file() and HUB_TOKEN.encode() in path.read_bytes()]
    assert len(predictions("run", "causal_lm.jsonl", max_new_tokens=1)) == 4


def test_only_secrets_are_left_out():
    url = "https://ann:sesame@example.org/a.csv?X-Amz-Signature=abc&part=2"
    config = {"paths": [url], "reader": {"token": "[MASK]", "fields": {"password": "column"}, "api_key": "k"}}
    reader = {"token": "[MASK]", "fields": {"password": "column"}, "api_key": "***"}
    assert without_secrets(config) == {"paths": ["https://example.org/a.csv?part=2"], "reader": reader}
    message = without_secrets_in(f"{url}: refused {HUB_TOKEN}. Why?token=1")
    assert message == "https://example.org/a.csv?part=2: refused ***. Why?token=1"
