"""The manual's examples are run: each page's `# file:` blocks are written, then its `console` commands, in order."""

import glob
import re
import shlex
import subprocess
import sys

import pytest

from tests.support import ACCEL, ROOT, environment
from tools import api_reference

PAGES = sorted([ROOT / "README.md", ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/*.md")])
RECIPES = ROOT / "docs" / "recipes.md"
RETRIEVAL = ROOT / "docs" / "retrieval.md"
EXPERIMENTS = ROOT / "docs" / "experiments.md"


def runnable_pages():
    for page in PAGES:
        text = page.read_text()
        if "```console" in text and page not in (RECIPES, RETRIEVAL, EXPERIMENTS):  # other tests run those
            downloads = "model_name" in text and page.stem != "README"  # whose recipe is run with the others
            yield pytest.param(page, id=page.stem, marks=pytest.mark.pretrained if downloads else pytest.mark.slow)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("page", list(runnable_pages()))
def test_examples_run(tmp_path, monkeypatch, cli, page):
    run_page(page, tmp_path, monkeypatch, cli)


def run_page(page, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("TUNE_BANK_PATH", str(tmp_path / "bank"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for name in ("configs", "tests", "examples"):
        (tmp_path / name).symlink_to(ROOT / name)
    text = page.read_text()
    for name, content in re.findall(r"```\w+\n(?:#|//) file: (\S+)\n(.*?)```", text, re.DOTALL):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    for line in re.findall(r"^\$ (.*)", "".join(re.findall(r"```console\n(.*?)```", text, re.DOTALL)), re.MULTILINE):
        words = shlex.split(line.partition(" > ")[0])
        program, *words = [name for word in words for name in ("*" in word and glob.glob(word)) or [word]]
        # The simulated device would stay installed for the tests that follow.
        if program == "accel" and "accel.testing.simulated_device" not in words:
            status, out, err = cli(*words)
            assert status == 0, f"{line}\n{out}\n{err}"
        else:
            start = ACCEL if program == "accel" else [sys.executable]
            subprocess.run([*start, *words], env=environment(), check=True, timeout=200)


def test_reference_is_current():
    written = subprocess.run([*ACCEL, "list", "--markdown"], capture_output=True, text=True, check=True).stdout
    assert (ROOT / "docs" / "config-reference.md").read_text() == written, "run `make reference`"


def test_api_reference_is_current():
    written = (ROOT / "docs" / "api.md").read_text()
    assert written == api_reference.page() + "\n", "run `make reference`"
    assert [name for name, _ in api_reference.public_objects() if f"### `{name}`" not in written] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
        assert (page.parent / target).exists(), target
        headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
