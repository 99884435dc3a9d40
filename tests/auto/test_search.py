import json
import re
from dataclasses import replace

import pytest

import accel
from accel.common.flops import default_rates
from accel.costs.network import Link, Network
from accel.costs.pricing import Hardware
from accel.planning.survey import Pins, Sizing
from accel.run.auto_backend import search_for
from accel.run.config import Config
from accel.run.planned_run import PlannedRun
from accel.run.tune import tune
from tests.auto import jobs  # noqa: F401
from tests.support import make_config

MB = 2**20
STATE = 16 * 25.4e6
"""Of the model below: its weights, their gradients and Adam's two moments."""


def hardware(gbit=100.0, ranks_per_host=4):
    link = Link(bandwidth=gbit * 1e9 / 8, latency=50e-6, source="as given")
    return Hardware(default_rates(is_accelerator=False), Network.of_link(link, ranks_per_host, False, False))


def language_config(**changes):
    config = {
        "dataset_reader": {"type": "text", "sequence_length": 128, "max_instances": 64},
        "train_data_path": "pydoc:validation",
        "model": {"type": "transformer_lm", "hidden_size": 512, "num_layers": 8},
        "data_loader": {"global_batch_size": 16},
        "trainer": {"optimizer": "adamw"},
        "distributed": {"device": "cpu", "ddp_accelerator": "auto"},
    }
    return Config.load(config, changes)


def search_of(config, world_size=2, limit=None):
    return search_for(config, PlannedRun.build(config, world_size, allocate=False), hardware(), limit)


@pytest.fixture(scope="module")
def search():
    return search_of(language_config(), world_size=4)


def choice_of(search, **changes):
    return replace(search, **changes).ranking().candidates[0]


def test_with_room_and_a_fast_link_every_rank_holds_the_model_and_takes_its_share_at_once(search):
    choice = choice_of(search)
    assert (choice.backend, choice.options, choice.batch_size, choice.recompute) == ("torch", {}, 4, False)
    assert choice.memory > STATE


def test_a_slow_link_between_hosts_carries_activations_and_not_gradients(search):
    choice = choice_of(search, hardware=hardware(gbit=0.2, ranks_per_host=1))
    assert (choice.backend, choice.options["num_stages"]) == ("pipeline", 4)
    assert len(choice.options["split_points"]) in (3, 7)


def test_a_tighter_limit_is_kept_and_never_makes_a_step_faster(search):
    limits = [share * STATE for share in (2, 1, 0.7, 0.5, 0.4)]
    choices = [choice_of(search, memory_limit=limit) for limit in limits]
    assert all(choice.fits and choice.memory < limit for choice, limit in zip(choices, limits, strict=True))
    seconds = [choice.seconds for choice in choices]
    assert seconds == sorted(seconds) and seconds[0] < seconds[-1]


def test_if_nothing_fits_it_names_ranks_on_which_something_does(search):
    tight = replace(search, world_size=2, memory_limit=STATE / 3)
    ranking = tight.ranking()
    assert not ranking.fitting and f"It would fit on {ranking.ranks_needed} ranks" in ranking.explain_failure()
    assert choice_of(tight, world_size=ranking.ranks_needed).fits
    assert not choice_of(tight, world_size=ranking.ranks_needed - 1).fits
    assert "No number of ranks" in replace(search, memory_limit=MB).ranking().explain_failure()


@pytest.mark.parametrize("pins", [Pins(Sizing(batch_size=3), False), Pins(Sizing(max_tokens=300), True)])
def test_what_the_user_has_set_is_kept_by_every_candidate(search, pins):
    candidates = replace(search, survey=replace(search.survey, pins=pins)).all_candidates()
    assert {Pins(Sizing(each.batch_size, each.max_tokens), each.recompute) for each in candidates} == {pins}


def test_every_candidate_is_a_config_that_its_backend_takes(search):
    for candidate in search.ranking().candidates:
        experiment = language_config(**candidate.overrides()).parse()
        assert experiment.build_accelerator(4).registered_name() == candidate.backend
        assert experiment.global_batch_size(4) == 16


def test_batch_statistics_keep_a_ranks_share_in_one_microbatch(tmp_path):
    config = Config.load(make_config(tmp_path, "auto", 2, {"batch_size": None}, {"batch_norm": True}))
    ranking = search_of(config).ranking()
    assert {(each.batch_size, each.max_tokens) for each in ranking.candidates} == {(7, None)}
    assert "pipeline" not in {each.backend for each in ranking.candidates}


def test_a_users_backend_takes_part_only_by_an_offer_of_its_own(tmp_path):
    config = Config.load(make_config(tmp_path, "auto", 2, model={"type": "tempts_auto"}))
    candidates = search_of(config).ranking().candidates
    assert candidates[0].section == {"type": "boastful", "bucket_cap_mb": 3}
    assert "heir_of_torch" not in {each.backend for each in candidates}


def test_the_dry_run_plans_for_a_cluster_that_is_not_there(tmp_path, cli):
    changes = {
        "model.hidden_size": 4096,
        "model.num_layers": 16,
        "trainer.use_amp": True,
        "distributed": {
            "device": "xpu",
            "num_processes": 8,
            "ddp_accelerator": {"type": "auto", "memory_limit_gb": 24},
        },
    }
    (path := tmp_path / "config.json").write_text(json.dumps(language_config(**changes).data))
    command = ["train", path, "-s", tmp_path / "run", "--world-size", 16, "--bandwidth", "200gbit"]
    status, out, _ = cli(*command, "--dry-run")

    assert status == 0 and "16 on 2 nodes" in out and "(not allocated)" in out and "200 Gbit/s" in out
    assert float(re.search(r"\* .* ([\d.,]+) [MG]B", out)[1].replace(",", "")) > 0
    pinned = json.loads(re.search(r"--overrides '(.*)'", out)[1])
    assert pinned["distributed.ddp_accelerator"]["type"] in accel.DdpAccelerator.list_available()
    assert not (tmp_path / "run").exists()

    status, _, err = cli(*command)
    assert status == 2 and "--world-size describes a cluster to --dry-run" in err


def test_tune_says_what_auto_would_run_if_that_has_no_splits():
    config = language_config(**{"distributed.ddp_accelerator.memory_limit_gb": 0.4 * STATE / 2**30})
    with pytest.raises(accel.ConfigurationError, match=r"as 'auto' would run it.*has no splits to tune"):
        tune(config, world_size=4)
