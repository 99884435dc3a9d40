"""Two stages of two replicas that divide their optimizer. The model's first and last stage have a weight in common."""

from functools import partial

import pytest
import torch

from accel.testing.bench import SGD, Bench
from accel.testing.task import Reference, make_rows
from tests.support import on_ranks
from tests.training import test_muon

ROWS = make_rows(0, lengths=[5] * 24)
DIVIDED = {
    "type": "pipeline",
    "num_stages": 2,
    "num_microbatches": 2,
    "schedule": "zero_bubble",
    "split_points": ["blocks.1"],
    "shard_optimizer": True,
}
FIRST_STAGE = ["embed", r"blocks\.0"]
CASES = {
    "momentum": ({"optimizer": SGD}, Reference),
    "muon": ({"optimizer": {"type": "muon", **test_muon.OPTIONS}}, test_muon.reference),
    "frozen stage": ({"optimizer": SGD, "no_grad": FIRST_STAGE}, partial(Reference, frozen=FIRST_STAGE)),
}


def train_in_turns(folder, job):
    """Each case goes from the pipeline to `torch` and back, a step at a time, through its checkpoints."""
    with_state = {}
    for name, (settings, make_reference) in CASES.items():
        for step, backend in enumerate([DIVIDED, "torch", DIVIDED], 1):
            bench = Bench(backend, job, folder)
            loader = {"global_batch_size": 8, "batch_size": 2}
            trainer = bench.trainer(ROWS, loader=loader, run=name, max_steps=step, **settings)
            trainer.train()

        plain = make_reference().train(ROWS, 8)
        torch.testing.assert_close(trainer.wrapped.full_state_dict(), plain.model.state_dict(), atol=1e-5, rtol=1e-5)
        state = getattr(trainer.optimizer, "optim", trainer.optimizer).state
        held = dict(trainer.wrapped.model.named_parameters())
        trainable = {name for name, weight in held.items() if weight.requires_grad}
        with_state[name] = [sorted(name for name in held if held[name] in state), sorted(trainable)]
    return with_state


@pytest.mark.slow
def test_replicas_divide_the_state_and_train_and_resume_as_one_process(tmp_path):
    by_rank = on_ranks(partial(train_in_turns, tmp_path), 4, time_limit=400)
    for name in CASES:
        for stage in range(2):
            (first, trainable), (second, _) = by_rank[stage][name], by_rank[stage + 2][name]
            assert sorted(first + second) == trainable
            assert (first and second) or not trainable
