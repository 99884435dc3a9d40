"""The mesh, the keys of a microbatch, and the whole model on every rank."""

import itertools
import re

import pytest
import torch
import torch.distributed as dist

import accel
from accel.data.order import ExampleKey
from accel.parallel.rank_mesh import AXES
from accel.testing.task import Block, Reference, build_model, make_rows, pad
from examples import simple_sharding  # noqa: F401
from tests.support import BACKENDS, ROOT, on_ranks

LENGTHS = {"replicas": 2, "shards": 3, "stages": 2, "context": 1, "tensor": 4}
PLACES = [dict(zip(AXES, place, strict=True)) for place in itertools.product(*map(range, LENGTHS.values()))]


def test_ranks_fill_the_mesh_in_order():
    for rank, place in enumerate(PLACES):
        mesh = accel.RankMesh(rank=rank, **LENGTHS)
        assert {axis: mesh.index(axis) for axis in AXES} == place
        assert mesh.data_parallel_rank == place["replicas"] * 3 + place["shards"]
        assert (mesh.size, mesh.data_parallel_size, mesh.ranks_with_same_rows) == (48, 6, 8)
        assert mesh.is_first_replica == (rank < 24)


@pytest.mark.parametrize("axes", [("replicas",), ("stages",), ("context",), ("shards", "tensor")])
def test_a_group_is_the_ranks_that_differ_only_along_its_axes(axes):
    wanted = {}
    for rank, place in enumerate(PLACES):
        wanted.setdefault(tuple(place[axis] for axis in AXES if axis not in axes), []).append(rank)
    assert accel.RankMesh(**LENGTHS).members(*axes) == list(wanted.values())


def test_a_mesh_without_room_for_the_rank_is_refused():
    with pytest.raises(accel.ConfigurationError, match="has no rank 4"):
        accel.RankMesh(rank=4, replicas=2, stages=2)


def test_a_backend_may_state_only_its_data_parallel_rank_and_size():
    class Strided(accel.DdpWrappedModel):
        data_parallel_rank = 1
        data_parallel_size = 2

    mesh = Strided(build_model(), world_size=6).mesh
    assert (mesh.data_parallel_rank, mesh.data_parallel_size, mesh.ranks_with_same_rows) == (1, 2, 3)


def test_the_manual_has_each_member_in_a_table():
    manual = (ROOT / "docs" / "writing-a-backend.md").read_text()
    listed = set(re.findall(r"`(\w+)", manual.partition("## What a backend may override")[2]))
    assert {name for name in vars(accel.DdpWrappedModel) if not name.startswith("_")} <= listed


def test_a_pass_and_its_recomputation_see_their_microbatchs_keys(monkeypatch):
    seen = []
    forward = Block.forward
    monkeypatch.setattr(Block, "forward", lambda *args: seen.append(accel.running_keys()) or forward(*args))
    accelerator = accel.TorchDdpAccelerator(cuda_device=-1)
    model = build_model()
    accelerator.configure(model, accel.TrainingOptions(activation_checkpointing=True))
    _, wrapped = accelerator.wrap_model(model)
    batch = pad(make_rows(1))
    first = (ExampleKey(0, 7),)
    second = (ExampleKey(1, 2),)
    microbatches = [accel.Microbatch(batch, 0.5, keys=first), accel.Microbatch(batch, 0.5, keys=second)]

    wrapped.forward_backward(microbatches)
    wrapped.evaluate(microbatches)
    with accel.running(first):
        loss = model(**batch)["loss"]
    loss.backward()  # outside the context, as on a device's own thread

    assert seen == [first] * 6 + [second] * 6 + [first] * 3 + [second] * 3 + [first] * 6
    assert accel.running_keys() == ()


def use_whole_model_between_steps(job):
    rows = make_rows(0, lengths=[6] * 4)
    layouts = [*BACKENDS, {"type": "fairscale_fsdp", "flatten_parameters": False}, "simple_sharding"]
    meshes = []
    for backend in [*layouts, {"type": "torch_fsdp", "shard_size": 1}]:
        accelerator = accel.DdpAccelerator.from_config(backend, cuda_device=job.device)
        _, wrapped = accelerator.wrap_model(build_model(accelerator))
        wrapped.prepare(pad(rows))
        reference = Reference()
        optimizer = torch.optim.SGD(wrapped.model.parameters(), **reference.optimizer_options)
        mesh = wrapped.mesh
        mine = rows[mesh.data_parallel_rank :: mesh.data_parallel_size]
        for _ in range(2):
            wrapped.forward_backward([accel.Microbatch(pad(mine), 1 / mesh.data_parallel_size)])
            optimizer.step()
            optimizer.zero_grad()
            reference.step(rows)
            with wrapped.whole_model() as model:
                assert not model.training
                torch.testing.assert_close(model.state_dict(), reference.model.state_dict(), check_device=False)
                for seed in range(1 + 2 * job.rank):  # a collective would hang here
                    loss = model(**pad(make_rows(2, seed), job.device))["loss"]
                    assert loss.item() == pytest.approx(reference.metrics(make_rows(2, seed))["loss"], abs=1e-5)
            assert model.training
        meshes.append((mesh.replicas, mesh.shards))
    assert dist.get_process_group_ranks(accel.RankMesh(rank=job.rank, stages=2).group("stages").device) == [0, 1]
    return meshes


@pytest.mark.slow
def test_every_rank_can_have_the_whole_model_between_steps():
    meshes = on_ranks(use_whole_model_between_steps)[0]
    assert (meshes[0], meshes[2], meshes[-1]) == ((2, 1), (1, 2), (2, 1))
