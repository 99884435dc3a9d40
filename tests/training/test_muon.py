"""Muon against torch's own Muon and AdamW, on one process and on every layout."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import accel
from accel.checkpoint.tensors import Box, FlatRange
from accel.testing.task import Reference, build_model, make_rows, pad
from accel.training.optim.muon import WholeMatrices, hidden_matrices
from examples import simple_sharding  # noqa: F401
from tests.support import ROWS, assert_as_one_process, make_config, on_ranks

OPTIONS = {"lr": 0.01, "weight_decay": 0.05, "eps": 1e-3}
HIDDEN = {f"blocks.{number}.{layer}.weight" for number in range(3) for layer in ("up", "down")}


class TorchsOwn:
    """torch's two optimizers side by side. Its Muon is kept from rounding to bfloat16."""

    def __init__(self, model, hidden=HIDDEN, adjust_lr_fn="match_rms_adamw", **muon_options):
        matrices = [parameter for name, parameter in model.named_parameters() if name in hidden]
        others = [parameter for name, parameter in model.named_parameters() if name not in hidden]
        self.muon = torch.optim.Muon(matrices, lr=0.01, weight_decay=0.05, adjust_lr_fn=adjust_lr_fn, **muon_options)
        self.adam = torch.optim.AdamW(others, **OPTIONS)

    def step(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.Tensor, "bfloat16", torch.Tensor.double)
            self.muon.step()
        self.adam.step()

    def zero_grad(self):
        self.muon.zero_grad()
        self.adam.zero_grad()


def reference(**options):
    plain = Reference()
    plain.optimizer = TorchsOwn(plain.model, **options)
    return plain


def settings(**options):
    return accel.Optimizer.from_config({"type": "muon", **OPTIONS, **options})


def take_step(wrapped, optimizer, rows):
    mesh = wrapped.mesh
    mine = rows[mesh.data_parallel_rank :: mesh.data_parallel_size]
    wrapped.forward_backward([accel.Microbatch(pad(mine), 1 / mesh.data_parallel_size)])
    optimizer.step()
    optimizer.zero_grad()


def rows_of(step):
    return make_rows(0, step, lengths=[6] * 4)


@pytest.mark.parametrize(
    ("own", "torchs"),
    [
        ({}, {}),
        ({"adjust_lr_fn": "original", "nesterov": False, "momentum": 0.8, "ns_steps": 3},) * 2,
        (
            {"parameter_groups": [[["embed", "head"], {"hidden": True}], [["down"], {"hidden": False}]]},
            {"hidden": {"embed.weight", *(name for name in HIDDEN if "up" in name)}},
        ),
    ],
)
def test_one_process_makes_torchs_update(own, torchs):
    wrapped = accel.DdpWrappedModel(build_model())
    optimizer = wrapped.build_optimizer(settings(**own).build)
    plain = reference(**torchs)
    for step in range(3):
        take_step(wrapped, optimizer, rows_of(step))
        plain.step(rows_of(step))
    torch.testing.assert_close(wrapped.state_dict(), plain.model.state_dict(), atol=1e-5, rtol=1e-5)


def test_a_step_without_the_model_is_refused():
    with pytest.raises(accel.ConfigurationError, match="build_optimizer"):
        settings().build(list(build_model().named_parameters())).step()


def test_embeddings_and_heads_are_not_hidden():
    model = build_model()
    assert hidden_matrices(model) == HIDDEN
    model.head = nn.Linear(10, 19)
    model.heads = nn.ModuleList(nn.Linear(10, 2) for _ in range(2))
    model.blocks[0].positions = nn.Embedding(4, 10)
    assert hidden_matrices(model) == HIDDEN

    perceptron = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 2))
    assert hidden_matrices(perceptron) == {"1.weight", "3.weight"}
    pair = nn.Module()
    pair.student = perceptron
    pair.teacher = copy.deepcopy(perceptron).requires_grad_(False)
    assert hidden_matrices(pair) == {"student.1.weight", "student.3.weight"}


LAYOUTS = [
    "torch",
    "fairscale_fsdp",
    {"type": "torch", "shard_optimizer": True},
    "torch_fsdp",
    {"type": "pipeline", "num_stages": 2},
    {"type": "fairscale_fsdp", "flatten_parameters": False},
    {"type": "torch_fsdp", "shard_size": 2},
    "simple_sharding",
    "fairscale_fsdp",
]


def hand_on_from_layout_to_layout(job):
    """Each layout takes two steps from the state that the one before it left."""
    plain = reference()
    weights = build_model().state_dict()
    state = None
    for number, backend in enumerate(LAYOUTS):
        accelerator = accel.DdpAccelerator.from_config(backend, cuda_device=job.device)
        _, wrapped = accelerator.wrap_model(build_model(accelerator))
        wrapped.prepare(pad(rows_of(0)))
        optimizer = wrapped.build_optimizer(settings().build)
        wrapped.load_state_dict(weights)
        if state:
            wrapped.load_full_optimizer_state_dict(optimizer, state)
        for step in (2 * number, 2 * number + 1):
            take_step(wrapped, optimizer, rows_of(step))
            plain.step(rows_of(step))
        weights = wrapped.full_state_dict()
        state = wrapped.full_optimizer_state_dict(optimizer)
        complaint = partial("{}: {}".format, backend)
        torch.testing.assert_close(weights, plain.model.state_dict(), atol=1e-5, rtol=1e-5, msg=complaint)
    return transpose_matrices_held_in_boxes(job)


def transpose_matrices_held_in_boxes(job):
    """Two replicas of two ranks, which hold some columns each. Returns the matrices that this rank worked on."""
    mesh = accel.RankMesh(rank=job.rank, replicas=2, tensor=2)
    matrices = {name: torch.arange(16.0).view(4, 4) * scale for scale, name in enumerate("abcdefgh", 1)}
    start, stop = [(0, 1), (1, 4)][mesh.index("tensor")]
    held = dict.fromkeys(matrices, Box((0, start), (4, stop - start))) | {"empty": FlatRange(0, 0)}
    worked_on = []
    results = {}
    WholeMatrices(held, dict.fromkeys(matrices, (4, 4)), mesh, torch.device("cpu")).apply(
        read=lambda name: matrices[name][:, start:stop],
        change=lambda name, matrix: worked_on.append(name) or matrix.T,
        write=results.__setitem__,
    )
    torch.testing.assert_close(results, {name: matrix.T[:, start:stop].flatten() for name, matrix in matrices.items()})
    return worked_on


@pytest.mark.slow
def test_every_layout_makes_torchs_update_and_divides_the_work():
    worked_on = on_ranks(hand_on_from_layout_to_layout, 4, time_limit=300)
    assert [len(names) for names in worked_on] == [2] * 4
    assert sorted(name for names in worked_on for name in names) == list("abcdefgh")


@pytest.mark.slow
def test_a_run_resumes_from_flat_shards_on_one_process(tmp_path):
    for backend, processes, last in [("fairscale_fsdp", 2, 3), ("torch", 1, None)]:
        config = make_config(tmp_path, backend, processes, optimizer={"type": "muon", **OPTIONS}, max_steps=last)
        accel.train(config, tmp_path / "run", recover=True)
    assert_as_one_process(tmp_path / "run", reference().train(ROWS, 7, epochs=2))
