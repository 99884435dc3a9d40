import argparse
import itertools
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import accel
from accel.commands.arguments import add_link_arguments
from accel.costs import bank
from accel.costs.network import Link
from accel.costs.splits import Gradient, best_splits, finish_time, trace_gradients
from accel.testing.task import build_model, make_rows, pad
from tests.support import DEVICE, assert_as_one_process, on_ranks, write_config


@pytest.fixture
def bank_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNE_BANK_PATH", str(tmp_path / "bank"))
    return tmp_path / "bank"


@given(st.lists(st.tuples(st.integers(1, 10**7), st.floats(0, 0.02)), min_size=1, max_size=8), st.floats(0, 0.01))
def test_search_equals_brute_force(pairs, latency):
    times = list(itertools.accumulate(gap for _, gap in pairs))
    gradients = [Gradient("", size, ready) for (size, _), ready in zip(pairs, times, strict=True)]
    link = Link(bandwidth=1e8, latency=latency, source="")

    def cost(nbytes):
        return 6 * (latency + nbytes / 4 / 1e8)  # a ring of four

    def finish(splits):
        clock = 0
        for before, last in itertools.pairwise([-1, *splits]):
            clock = max(clock, times[last]) + cost(sum(size for size, _ in pairs[before + 1 : last + 1]))
        return clock

    last = len(pairs) - 1
    every = (
        finish([*cuts, last]) for count in range(len(pairs)) for cuts in itertools.combinations(range(last), count)
    )
    best = best_splits(gradients, link, world_size=4)
    assert finish(best) == pytest.approx(min(every))
    assert finish_time(gradients, best, link, world_size=4) == pytest.approx(finish(best))


def real_buckets(job):
    batch, seen = pad(make_rows(2), job.device), []
    accelerator = accel.TorchDdpAccelerator(cuda_device=job.device)
    accelerator.set_split_strategy_by_idx([0, 7, 8, 20])
    model, wrapped = accelerator.wrap_model(build_model())
    names = {parameter: name for name, parameter in model.named_parameters()}

    def hook(state, bucket):
        seen.append([names[parameter] for parameter in bucket.parameters()])
        return allreduce_hook(None, bucket)

    wrapped.model.register_comm_hook(None, hook)
    for _ in range(2):
        seen.clear()
        wrapped.model(**batch)["loss"].backward()
    return seen


def test_splits_are_ddps_real_buckets():
    order = [gradient.name for gradient in trace_gradients(build_model(), (), pad(make_rows(2)))]
    assert on_ranks(real_buckets)[0] == [order[:1], order[1:8], order[8:9], order[9:21], order[21:]]


@pytest.mark.slow
def test_training_finds_what_tuning_banked(tmp_path, cli, bank_folder):
    config = write_config(tmp_path, "torch", 2)
    status, out, _ = cli("tune", config, "--world-size", 2, "--bandwidth", "10mbit", "--latency", "1us")
    (entry,) = bank_folder.iterdir()
    splits = json.loads(entry.read_text())["split_indices"]
    assert status == 0 and len(splits) > 1 and re.search(r"25  embed\.weight", out)
    assert "has this entry already" in cli("tune", config, "--world-size", 2)[2]

    def train(name, *flags):
        status, _, log = cli("train", config, "-s", tmp_path / name, *flags)
        assert status == 0
        return log

    assert f"Gradient splits from {entry}: {splits}" in train("run", "-o", '{"trainer.max_steps": 3}')
    assert "as given: [3]" in train("manual", "-o", '{"distributed.ddp_accelerator.split_indices": [3]}')
    assert "the default" in cli("tune", config, "--world-size", 2, "--force")[1]
    assert f"as when this run began: {splits}" in train("run", "-r")
    entry.write_text(entry.read_text().replace("embed.weight", "renamed"))
    assert "it is stale" in train("stale")
    entry.write_text("{")
    assert "corrupt entry" in train("corrupt")
    for name in ("run", "manual", "stale", "corrupt"):
        assert_as_one_process(tmp_path / name)


def test_calibration_is_kept_and_used(tmp_path, cli, bank_folder):
    config = write_config(tmp_path, "torch", 2)
    status, out, _ = cli("doctor", "--num-processes", 2, "--calibrate", "--device", DEVICE)
    assert status == 0 and "world size  2" in out and "all-reduce  correct" in out and str(bank_folder) in out
    assert "calibrated on 2 ranks" in cli("tune", config, "--world-size", 8)[1]
    assert cli("doctor", "--calibrate")[0] == 2


def test_writers_at_once_never_show_a_reader_half_an_entry(bank_folder):
    def write_and_read(number):
        bank.store(
            path := bank_folder / "link.json",
            bank.LinkEntry(link=Link(bandwidth=number + 1, latency=0, source="x" * 9999)),
        )
        return bank.read_entry(bank.LinkEntry, path)

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(write_and_read, range(40)))


@pytest.mark.parametrize(
    ("command", "backend", "message"),
    [
        ("tune", "torch_fsdp", "no splits to tune"),
        ("tune", "pipeline", "no splits to tune"),
        ("tune", {"find_unused_parameters": True}, "nothing to tune"),
        ("train", {"split_indices": [3, 3]}, "rising indices"),
        ("train", {"split_indices": [26]}, "26 gradients, numbered 0 to 25"),
        ("train", {"split_indices": [3], "find_unused_parameters": True}, "can't be combined"),
    ],
)
def test_what_cannot_be_split_is_refused(tmp_path, cli, command, backend, message):
    flags = ["--world-size", 2] if command == "tune" else ["-s", tmp_path / "run"]
    status, _, err = cli(command, write_config(tmp_path, backend), *flags)
    assert status == 2 and message in err


@pytest.mark.parametrize(
    ("text", "rate"), [("8", 1e9), ("8gbit", 1e9), ("8 Gb/s", 1e9), ("3GB/s", 3e9), ("80Mbps", 1e7)]
)
def test_bandwidth_units(text, rate):
    add_link_arguments(parser := argparse.ArgumentParser())
    assert vars(parser.parse_args(["--bandwidth", text, "--latency", "2ms"])) == {"bandwidth": rate, "latency": 0.002}
