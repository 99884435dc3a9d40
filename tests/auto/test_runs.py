import json
import re
from functools import partial

import pytest
import torch

import accel
from accel.testing.bench import SGD, Bench
from accel.testing.task import Reference
from tests.auto import jobs  # noqa: F401
from tests.support import ROWS, assert_as_one_process, logged, make_config, on_ranks, placement, weights

UNSIZED = {"batch_size": None}


def log_of(run):
    return (run / "out.log").read_text()


def test_one_process_chooses_and_its_run_can_be_evaluated(tmp_path, cli):
    run = tmp_path / "run"
    metrics = accel.train(make_config(tmp_path, "auto", loader=UNSIZED), run)
    assert metrics["accelerator"] == "torch" and "Chose 'torch' (1 rank)" in log_of(run)
    assert_as_one_process(run)
    assert cli("evaluate", run, tmp_path / "train.jsonl")[0] == 0


def test_a_job_that_cannot_fit_is_refused_before_anything_is_written(tmp_path):
    config = make_config(tmp_path, {"type": "auto", "memory_limit_gb": 1e-6}, loader=UNSIZED)
    with pytest.raises(accel.ConfigurationError, match=r"ddp_accelerator: no layout fits in .* on each of 1 rank"):
        accel.train(config, tmp_path / "run")
    assert not (tmp_path / "run" / "config.json").exists()


@pytest.mark.slow
def test_after_a_refusal_the_runner_up_trains_and_is_kept_on_the_same_ranks_alone(tmp_path):
    run = tmp_path / "run"
    config = partial(make_config, tmp_path, "auto", loader=UNSIZED, model={"type": "tempts_auto"})
    chosen = accel.train(config(2, max_steps=2), run)["accelerator"]
    assert chosen != "boastful"
    assert re.search(r"Going on to .*, since 'boastful' \(2 replicas\) refused: model: is not to my taste", log_of(run))

    assert accel.train(config(2, max_steps=4), run, recover=True)["accelerator"] == chosen
    assert log_of(run).count("Keeping the choice") == 1 and log_of(run).count("Going on to") == 1

    accel.train(config(1), run, recover=True)
    assert log_of(run).count("Keeping the choice") == 1 and "Chose 'torch' (1 rank)" in log_of(run)
    assert_as_one_process(run)


@accel.TrainerCallback.register("notes_layout")
class NotesLayout(accel.TrainerCallback):
    only_reports = True

    def on_batch(self, trainer, batch_inputs, **kwargs):
        seen = {
            "mesh": repr(trainer.wrapped.arrange_ranks()),
            "held": [[shard.name, shard.region.numel] for shard in trainer.wrapped.shards()],
            "microbatches": [list(batch["tokens"].shape) for batch in batch_inputs],
            "recomputes": trainer.wrapped.options.activation_checkpointing,
        }
        with open(f"{self.serialization_dir}/layout-{trainer.ranks.rank}", "a") as notes:
            print(json.dumps(seen), file=notes)


def language_config(backend, processes, width=32, **trainer):
    return {
        "dataset_reader": {"type": "text", "sequence_length": 24, "mode": "lines", "max_instances": 64},
        "train_data_path": "pydoc:validation",
        "model": {"type": "transformer_lm", "hidden_size": width, "num_layers": 4},
        "data_loader": {"global_batch_size": 6, "shuffle": True},
        "trainer": {"optimizer": SGD, **trainer},
        "distributed": {"num_processes": processes, "ddp_accelerator": backend, **placement(processes)},
    }


@pytest.mark.slow
def test_the_config_that_it_prints_gives_the_same_layout(tmp_path):
    # The weights, their gradients and the momentum take 9.6 MB, so no rank can hold them all.
    auto = {"type": "auto", "memory_limit_gb": 9.5 / 1024}
    config = language_config(auto, 2, width=128, max_steps=2, callbacks=["notes_layout"])
    chosen = accel.train(config, tmp_path / "auto")["accelerator"]
    overrides = re.search(r"--overrides '(.*)'", log_of(tmp_path / "auto"))[1]

    assert accel.train(config, tmp_path / "pinned", overrides)["accelerator"] == chosen != "torch"
    assert "To pin this choice" not in log_of(tmp_path / "pinned")
    for name in ("layout-0", "layout-1"):
        assert (tmp_path / "pinned" / name).read_text() == (tmp_path / "auto" / name).read_text()
    assert logged(tmp_path / "pinned", "loss") == logged(tmp_path / "auto", "loss")


@pytest.mark.slow
def test_a_run_passes_through_mesh_pipeline_fairscale_and_auto_and_ends_as_one_process_does(tmp_path):
    backends = [{"type": "mesh", "tensor_parallel": 2}, "pipeline", "fairscale_fsdp", "auto"]
    for number, backend in enumerate(backends, 1):
        accel.train(language_config(backend, 2, max_steps=2 * number), tmp_path / "run", recover=True)
    accel.train(language_config("torch", 1, max_steps=8), tmp_path / "alone")

    assert log_of(tmp_path / "run").count("Resumed from") == 3
    assert logged(tmp_path / "run", "loss") == pytest.approx(logged(tmp_path / "alone", "loss"), abs=1e-5)
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "alone"), atol=1e-5, rtol=1e-5)


def train_by_hand(folder, job):
    bench = Bench("auto", job, folder)
    trainer = bench.trainer(ROWS, loader={"global_batch_size": 7, "batch_size": 2})
    name = trainer.train()["accelerator"]
    bench.expect_trained_as(trainer, Reference().train(ROWS, 7))
    return name, bench.faults, bench.wrap().data_parallel_size


@pytest.mark.slow
def test_a_program_that_builds_its_own_trainer_or_loop_gets_one_choice_on_all_ranks(tmp_path):
    first, second = on_ranks(partial(train_by_hand, tmp_path))
    name, faults, ranks_with_own_rows = first
    assert first == second and name != "auto" and not faults and ranks_with_own_rows == 2
