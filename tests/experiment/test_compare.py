import json
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests.support import ROOT, environment

ODD_NAME = "_$\\frac{$ [bold]<b>&\x1b[31m\n模型"
ODD_NAME_SHOWN = "_$\\frac{$ [bold]<b>&\\x1b[31m\\n模型"


def write_run(folder, losses, config=None, metrics=None, validations=()):
    folder.mkdir()
    (folder / "run.json").write_text('{"format_version": 2, "global_batch_size": 1}')
    (folder / "config.json").write_text(json.dumps(config or {}))
    if metrics:
        (folder / "metrics.json").write_text(json.dumps(metrics))
    for name, points in (("steps.jsonl", enumerate(losses, 1)), ("validations.jsonl", validations)):
        (folder / name).write_text("".join(json.dumps({"step": step, "loss": loss}) + "\n" for step, loss in points))
    return folder.name


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    first = {"model": "tied", "random_seed": 1, "trainer": {"optimizer": {"lr": 0.1}}}
    second = {"model": {"type": "tied"}, "random_seed": 1, "trainer": {"optimizer": {"lr": 0.2}, "note": ODD_NAME}}
    memory = {"peak_worker_0_memory_MB": 10.0, "peak_worker_1_memory_MB": 30.0}
    return [
        write_run(tmp_path / "falls", [4, 3, 2, 1], first, {"accuracy": 0.5, **memory}, [(2, 3.5), (4, 1.5)]),
        write_run(tmp_path / ODD_NAME, [1, None, 3, 4], second, {"accuracy": 0.75, "bleu": 12.0}),
    ]


def table_rows(out):
    return {cells[0]: cells[1:] for cells in (re.split(r"  +", line) for line in out.splitlines())}


def test_tables_show_what_differs_and_all_metrics(cli, runs):
    status, out, _ = cli("compare", *runs)
    rows = table_rows(out)
    assert status == 0
    assert rows["trainer.optimizer.lr"] == ["0.1", "0.2"]
    assert rows["trainer.note"][0] == "-"
    assert not {"model", "model.type", "random_seed"} & rows.keys()
    assert rows["accuracy"] == ["0.5", "0.75"]
    assert rows["bleu"] == ["-", "12"]
    assert rows["peak_worker_memory_MB"] == ["30", "-"]
    assert f"B: {ODD_NAME_SHOWN}\n" in out
    assert "\x1b" not in out


def test_terminal_plot_puts_each_run_where_its_losses_are(cli, runs):
    training, validation = cli("compare", *runs)[1].split("\n\n")[-2:]
    top, *_, bottom = [line for line in training.splitlines() if "|" in line]
    assert re.fullmatch(r" +4 \|A+ +B+", top)
    assert re.fullmatch(r" +1 \|B+ +A+", bottom)
    assert len(top) == 80
    assert validation.startswith("validation loss") and "B" not in validation


def test_svg_keeps_names_as_text_and_png_is_an_image(tmp_path, cli, runs):
    assert cli("compare", *runs, "--plot", "loss.svg")[0] == 0
    texts = [element.text for element in ElementTree.parse("loss.svg").iter("{http://www.w3.org/2000/svg}text")]
    assert {"A: falls", f"B: {ODD_NAME_SHOWN}", "training loss", "validation loss"} <= set(texts)

    status, _, err = cli("compare", *runs, "--plot", "new/loss.PNG")
    assert status == 0 and "font lacks" in err
    assert (tmp_path / "new" / "loss.PNG").read_bytes().startswith(b"\x89PNG")


def test_a_plot_replaces_only_an_earlier_plot(tmp_path, cli, runs):
    assert cli("compare", runs[0], "--plot", "loss.svg")[0] == 0
    assert cli("compare", *runs, "--plot", "loss.svg")[0] == 0
    (tmp_path / "loss.svg").write_text("a drawing of the user's")
    assert cli("compare", *runs, "--plot", "loss.svg")[0] == 2
    assert (tmp_path / "loss.svg").read_text() == "a drawing of the user's"
    assert ".png or .svg" in cli("compare", *runs, "--plot", "loss.pdf")[2]


def test_unfinished_and_damaged_runs(tmp_path, cli, runs):
    write_run(tmp_path / "new", [])
    write_run(tmp_path / "crashed", [2])
    with open(tmp_path / "crashed" / "steps.jsonl", "a") as file:
        file.write('\0\0\n{"step": 3, "loss": NaN}\n{"step": 4, "lo')
    status, out, err = cli("compare", "new", "crashed")
    assert status == 0
    assert "no metrics yet" in out and "2 |B" in out
    assert "1 damaged line, starting at line 2" in err
    assert "nothing to plot" in cli("compare", "new", "--plot", "loss.png")[2]
    assert "nowhere: is not the folder of an accel run" in cli("compare", "new", "nowhere")[2]


def test_a_run_of_version_1_is_compared_without_torch(runs):
    code = "import sys, accel.commands as c; assert c.main(sys.argv[1:]) == 0; assert 'torch' not in sys.modules"
    words = ["compare", ROOT / "tests" / "fixtures" / "v1" / "run", *runs]
    only_ascii = environment(PYTHONIOENCODING="ascii")
    result = subprocess.run([sys.executable, "-c", code, *words], env=only_ascii, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "4.644 |A" in result.stdout
