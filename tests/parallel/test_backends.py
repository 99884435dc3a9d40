import copy
import sys
from functools import partial

import pytest
import torch
from torch import nn

import accel
from accel.parallel.state.gradients import squared_norm
from accel.testing.task import SEED, Reference, TiedModel, build_model, make_rows, pad
from accel.transforms.patching import find_blocks
from tests.support import (
    BACKENDS,
    ROOT,
    ROWS,
    SHARDED,
    assert_as_one_process,
    assert_same_bits,
    logged,
    make_config,
    on_ranks,
    weights,
)

sys.path.append(str(ROOT / "plugins" / "powersgd"))
import accel_powersgd  # noqa: F401


@accel.Model.register("odd")
class Odd(TiedModel):
    """Never calls wrap_module, has parameters and a whole block that it never uses, and state that is no tensor."""

    def __init__(self):
        super().__init__()
        self.blocks[1].spare = nn.Linear(3, 3)
        self.spares = nn.ModuleList(nn.Linear(2, 2) for _ in range(2))
        self.note = {"made": "here"}

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


class Placeless(accel.DdpAccelerator):
    def __init__(self):
        pass


def test_one_run_goes_through_every_backend_and_process_count(tmp_path):
    options = {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.05}
    chain = [
        ("torch", 2),
        ("fairscale_fsdp", 3),
        ("pipeline", 2),
        ({"shard_optimizer": True}, 2),
        ("torch_fsdp", 3),
        ("torch", 1),
    ]
    for (backend, processes), last in zip(chain, [1, 3, 4, 5, 7, None], strict=True):
        config = make_config(tmp_path, backend, processes, optimizer={"type": "adamw", **options}, max_steps=last)
        accel.train(config, tmp_path / "run", recover=True)
    assert_as_one_process(tmp_path / "run", Reference(options, adam=True).train(ROWS, 7, epochs=2))


@pytest.mark.parametrize("backend", BACKENDS)
def test_unused_parameters_stay_as_in_one_process(tmp_path, backend):
    accel.train(make_config(tmp_path, backend, 2, model={"type": "odd"}, num_epochs=1), tmp_path / "run")
    reference = Reference()
    torch.manual_seed(SEED)
    reference.model = Odd()
    reference.optimizer = torch.optim.SGD(reference.model.parameters(), **reference.optimizer_options)
    wanted = reference.train(ROWS, 7).model.state_dict()
    got = accel.DdpWrappedModel.consolidate_sharded_state([tmp_path / "run"])
    assert got.pop("_extra_state") == wanted.pop("_extra_state")
    torch.testing.assert_close(got, wanted, atol=1e-5, rtol=1e-5)


def losses_row_by_row(batch_norm):
    """An epoch in float32, in plain PyTorch."""
    model = build_model(batch_norm=batch_norm)
    optimizer = torch.optim.SGD(model.parameters(), **Reference().optimizer_options)
    losses = []
    for start in range(0, len(ROWS), 7):
        rows = ROWS[start : start + 7]
        targets = sum(len(row["labels"]) for row in rows)
        loss = sum(model(**pad([row]))["loss"] * len(row["labels"]) for row in rows) / targets
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("backend", SHARDED)
@pytest.mark.parametrize(("dtype", "batch_norm"), [("bfloat16", True), ("float16", False)])
def test_weights_gathered_in_half_precision_keep_float32_masters(tmp_path, backend, dtype, batch_norm):
    config = make_config(
        tmp_path,
        {"type": backend, "mixed_precision": True},
        2,
        loader={"batch_size": 1},  # so that the batch statistics are a row's own, on any layout
        model={"batch_norm": batch_norm},
        amp_dtype=dtype,
        num_epochs=1,
        whole_step_statistics=False,
    )
    accel.train(config | {"validation_data_path": config["train_data_path"]}, tmp_path / "run")
    saved = weights(tmp_path / "run")["blocks.0.up.weight"]
    assert saved.dtype == torch.float32 and not torch.equal(saved, saved.to(getattr(torch, dtype)).float())
    # A few roundings to the half type lie between the weights and the loss.
    tolerance = 2 * torch.finfo(getattr(torch, dtype)).eps
    assert logged(tmp_path / "run", "loss") == pytest.approx(losses_row_by_row(batch_norm), rel=tolerance)


def sharding_facts(backend, job):
    def accelerator(**options):
        return accel.DdpAccelerator.from_config({"type": backend, **options}, cuda_device=job.device)

    early = accelerator()
    block = early.wrap_module(nn.Linear(50, 50))
    with pytest.raises(accel.ConfigurationError, match="after its module went through wrap_module"):
        copy.deepcopy(block)
    facts = {"held early": sum(share.numel() for share in early.sharding.deferred._shares.values())}
    for auto_wrap in (True, False):
        _, wrapped = accelerator(auto_wrap=auto_wrap).wrap_model(build_model())
        facts[auto_wrap] = sum(
            hasattr(m, "reshard") or isinstance(m, accel.ShardedModuleMixin) for m in wrapped.model.modules()
        )
    shard = wrapped.state_dict()
    del shard["head.bias" if job.rank else "order"]
    facts["keys"] = tuple(wrapped.load_state_dict(shard, strict=False))
    with pytest.raises(RuntimeError, match="size mismatch"):
        wrapped.load_state_dict({"head.bias": torch.zeros(2)}, strict=False)
    return facts | {"held": sum(piece.region.numel for piece in wrapped.parameter_shards())}


@pytest.mark.parametrize("backend", SHARDED)
def test_blocks_are_sharded_as_they_are_built_or_found(backend):
    first, second = on_ranks(partial(sharding_facts, backend))
    assert first["held early"] == 1275 and (first[True], first[False]) == (4, 1)
    assert first["keys"] == second["keys"] == (["order", "head.bias"], [])
    assert first["held"] + second["held"] == sum(parameter.numel() for parameter in build_model().parameters())


def fairscales_own_view(job):
    from fairscale.nn import FullyShardedDataParallel

    _, wrapped = accel.FairScaleFsdpAccelerator(cuda_device=job.device).wrap_model(build_model())
    for _ in range(3):
        wrapped.model(**pad(make_rows(2, job.rank), job.device))["loss"].backward()
    assert isinstance(wrapped.model, FullyShardedDataParallel) and not wrapped.model._hooks
    torch.testing.assert_close(wrapped.grad_norm(), wrapped.model.clip_grad_norm_(1e9))
    torch.testing.assert_close(wrapped.full_state_dict(), dict(wrapped.model.state_dict()), check_device=False)
    return torch.cuda.is_available()


def fairscales_buckets(job):
    counts = {}
    for flatten in (True, False):
        accelerator = accel.FairScaleFsdpAccelerator(flatten_parameters=flatten, cuda_device=job.device)
        _, wrapped = accelerator.wrap_model(build_model())
        wrapped.model(**pad(make_rows(2, job.rank), job.device))["loss"].backward()
        counts[flatten] = len(wrapped.model._reducer.buckets)
    return counts


def test_fairscale_allocates_a_bucket_only_for_parameters_that_are_apart():
    assert on_ranks(fairscales_buckets) == [{True: 0, False: 1}] * 2


def test_fairscale_agrees_with_itself_and_torch_stays_unpatched():
    assert on_ranks(fairscales_own_view) == [torch.cuda.is_available()] * 2


@pytest.mark.parametrize(
    ("backend", "trainer", "message"),
    [
        (
            {"type": "fairscale_fsdp", "flatten_parameters": True},
            {"no_grad": ["bias"]},
            "frozen parameters must keep apart",
        ),
        ({"type": "torch_fsdp", "shard_size": 3}, {}, "must divide the number of processes"),
        ({"type": "pipeline", "num_stages": 3}, {}, "must divide the number of processes"),
        (f"{__name__}.Placeless", {}, r"pass them to super\(\)"),
        ("torch", {"no_grad": ["."]}, "all are frozen"),
    ],
)
def test_impossible_options_are_refused(tmp_path, backend, trainer, message):
    with pytest.raises(accel.ConfigurationError, match=message):
        accel.train(make_config(tmp_path, backend, 2, **trainer), tmp_path / "run")


def train_compiled(config, folder, job):
    from torch._dynamo.utils import counters

    with torch.compiler.set_stance(force_backend="aot_eager"):  # generating C++ would take a minute
        accel.train(config, folder)
    return counters["stats"]["unique_graphs"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.slow
def test_compiled_model_trains_the_same_under_plain_names(tmp_path, backend):
    rows = make_rows(0, lengths=[6] * 16)
    backend = {"type": backend, "num_microbatches": 4} if backend == "pipeline" else backend
    config = make_config(tmp_path, backend, 2, rows=rows, loader={"global_batch_size": 8}, compile=True, num_epochs=1)
    assert all(on_ranks(partial(train_compiled, config, tmp_path / "run")))
    assert_as_one_process(tmp_path / "run", Reference().train(rows, 8))
    model = build_model()
    model.blocks[0] = torch.compile(model.blocks[0])
    wrapped = accel.DdpWrappedModel(torch.compile(model))
    assert (
        not any(wrapped.load_state_dict(weights(tmp_path / "run")))
        and wrapped.state_dict().keys() == build_model().state_dict().keys()
    )


@pytest.mark.slow
def test_powersgd_is_lossy_yet_resumes_exactly(tmp_path):
    backend = {"type": "powersgd", "matrix_rank": 1, "start_step": 2}
    accel.train(make_config(tmp_path, backend, 2), tmp_path / "whole")
    for last in (5, None):
        accel.train(make_config(tmp_path, backend, 2, max_steps=last), tmp_path / "run", recover=True)
    assert_same_bits(tmp_path / "run", tmp_path / "whole")
    exact = Reference().train(ROWS, 7, epochs=2).losses
    losses = logged(tmp_path / "run", "loss")
    assert losses[:3] == pytest.approx(exact[:3], abs=1e-5) and losses[3:] != pytest.approx(exact[3:], abs=1e-4)


def test_norm_of_millions_of_elements_is_exact():
    gradient = torch.randn(5_000_003, generator=torch.Generator().manual_seed(0))
    assert squared_norm([gradient], gradient.device) == pytest.approx(gradient.double().square().sum().item(), rel=1e-6)


def test_blocks_are_the_outermost_repeated_modules():
    def block():
        return nn.Sequential(nn.Linear(1, 1), nn.ReLU(), nn.Linear(1, 1))

    model = nn.ModuleDict(
        {"stages": nn.ModuleList([nn.ModuleList([block(), block()]) for _ in range(2)]), "head": nn.Linear(1, 1)}
    )
    assert find_blocks(model) == [inner for stage in model["stages"] for inner in stage]
