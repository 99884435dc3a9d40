"""The recipes for large models parse, and plan from their models' published shapes as the manual says."""

import re

import pytest

from accel.run.config import Config
from benchmarks.gpu.large import PLANNED, RECIPES
from tests.support import ROOT

PARAMETERS = {"qlora_70b": 70.55e9, "mixture_30b": 30.5e9, "full_8b": 8.03e9}


@pytest.mark.parametrize("job", PLANNED, ids=lambda job: job.recipe)
def test_a_recipe_names_the_cluster_that_it_is_planned_for(job):
    cluster = Config.load(RECIPES / f"{job.recipe}.jsonnet").parse().cluster
    assert (cluster.num_nodes, cluster.num_processes) == (job.cluster.nodes, job.cluster.gpus)


@pytest.mark.slow
@pytest.mark.parametrize("job", PLANNED, ids=lambda job: job.recipe)
def test_a_recipe_fits_on_the_layout_that_the_manual_shows(job, tmp_path):
    plan = job.plan(tmp_path)
    parameters = int(re.search(r"([\d,]+) parameters", plan)[1].replace(",", ""))
    assert parameters == pytest.approx(PARAMETERS[job.recipe], rel=0.01)
    assert "Verdict  fits" in plan

    def choice(text):
        return re.split(r"  +", re.search(r"^ *\*  (.*)", text, re.MULTILINE)[1])[:2]

    page = (ROOT / "docs" / "large-models.md").read_text()
    assert choice(plan) == choice(page.partition(f"accel train configs/recipes/{job.recipe}.jsonnet")[2])
