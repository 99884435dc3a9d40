"""One suite for every backend, and faulty backends that it must catch."""

import copy
import functools
import json

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from accel import DdpAccelerator, DdpWrappedModel
from accel.testing import check_accelerator
from accel.testing.bench import CHECKS
from examples.simple_sharding import SimpleShardedModel, SimpleSharding
from tests.support import BACKENDS, DEVICE, TWO_RANK_LAYOUTS, need_devices, placement

LOOP = [name for name, check in CHECKS.items() if check.__module__.endswith("loop_checks")]
SOME = ["global_norm", "accumulation", "local_state_dict", "optimizer_state", "uneven_data", "portable_checkpoints"]
STAGES = {"type": "mesh", "pipeline_parallel": 2}
EXPERTS = {"type": "mesh", "expert_parallel": 2}
LAYOUTS = {
    **{name: (layout, 3 if layout == name else 2, None) for name, layout in TWO_RANK_LAYOUTS.items()},
    "pipeline": ("pipeline", 2, None),
    "mesh_briefly": (TWO_RANK_LAYOUTS["mesh"], 2, ["global_norm", "portable_checkpoints"]),
    "sharded_tensor": ({"type": "mesh", "tensor_parallel": 2}, 4, ["global_norm", "optimizer_state", "uneven_data"]),
    "stages_shards": (STAGES, 4, None),
    "stages_tensor": (STAGES | {"tensor_parallel": 2}, 4, SOME),
    "stages_context": (STAGES | {"context_parallel": 2}, 4, SOME),
    "experts": (EXPERTS, 2, [*SOME, "groups_and_freezing", "mixed_precision", "step_loss"]),
    "experts_shards": (EXPERTS, 4, ["accumulation", "portable_checkpoints"]),
    "only_wrap_model": ("only_wrap_model", 3, None),
    "simple_sharding": ("simple_sharding", 2, None),
    "zero": (
        {"type": "torch", "shard_optimizer": True, "shared_memory": False},
        3,
        [*SOME, "exact_resume", "groups_and_freezing", "mixed_precision"],
    ),
    "hybrid": ({"type": "torch_fsdp", "shard_size": 2, "reshard_after_forward": False}, 4, SOME),
    "offloaded": ({"type": "torch_fsdp", "cpu_offload": True}, 2, [*SOME, "overflow"]),
    "unflattened": ({"type": "fairscale_fsdp", "flatten_parameters": False, "reshard_after_forward": False}, 2, LOOP),
    "pipeline_replicas": (
        {"type": "pipeline", "num_stages": 2},
        4,
        ["global_norm", "accumulation", "no_targets"],
    ),
    "fairscale_alone": ("fairscale_fsdp", 1, SOME),
    "torch_fsdp_alone": ("torch_fsdp", 1, SOME),
    "pipeline_alone": ("pipeline", 1, ["accumulation", "uneven_data"]),
}
QUICK = [f"{name}_briefly" if f"{name}_briefly" in LAYOUTS else name for name in BACKENDS]


@DdpAccelerator.register("only_wrap_model")
class OnlyWrapModel(DdpAccelerator):
    def wrap_model(self, model):
        return model, DdpWrappedModel(DistributedDataParallel(model.to(self.device)))


@functools.cache
def report(layout):
    config, processes, only = LAYOUTS[layout]
    return check_accelerator(config, processes, only=only, raise_on_failure=False, **placement(processes))


def cases():
    """Without --slow: the built-in backends, and of those that take long to start, a few checks."""
    for name, (_, _, only) in LAYOUTS.items():
        marks = [pytest.mark.built_in] if name in TWO_RANK_LAYOUTS else []
        marks += [] if name in QUICK else [pytest.mark.slow]
        yield from (pytest.param(name, check, marks=marks) for check in only or CHECKS)


@pytest.mark.timeout(400)
@pytest.mark.parametrize(("layout", "check"), list(cases()))
def test_backend_conforms(layout, check):
    assert report(layout).faults[check] == ""


@DdpAccelerator.register("faulty")
class Faulty(SimpleSharding):
    def __init__(self, fault: str, **placement):
        super().__init__(**placement)
        self.fault = fault
        self.kept = []

    def wrap_module(self, module):
        if self.fault == "keeps the first weights":
            self.kept.append((module, copy.deepcopy(module.state_dict())))
        return module

    def wrap_model(self, model):
        for module, state in self.kept:
            module.load_state_dict(state)
        if self.fault == "forgets a tie":
            model.head.weight = torch.nn.Parameter(model.embed.weight.detach().clone())
        model, wrapped = super().wrap_model(model)
        if self.fault == "clips by the local norm":
            wrapped.grad_norm = lambda: DdpWrappedModel.grad_norm(wrapped)
        if self.fault == "sums":
            for chunk in wrapped.model.chunks:
                chunk.register_hook(lambda gradient: gradient * self.world_size)
        if self.fault == "communicates in state_dict":
            wrapped.state_dict = lambda: SimpleShardedModel.full_state_dict(wrapped) if self.rank == 0 else 1 / 0
        return model, wrapped


@pytest.mark.parametrize(
    ("fault", "caught_by"),
    [
        ("clips by the local norm", "global_norm"),
        ("forgets a tie", "tied_weights"),
        ("keeps the first weights", "late_initialisation"),
        ("sums", "averaged_gradients"),
        ("communicates in state_dict", "local_state_dict"),
    ],
)
def test_suite_catches_a_faulty_backend(cli, fault, caught_by):
    need_devices(2)
    unharmed = "first_ranks_weights" if caught_by == "late_initialisation" else "late_initialisation"
    options = ["--only", caught_by, "--only", unharmed, "--num-processes", 2, "--device", DEVICE, "--timeout", 5]
    status, out, _ = cli("check-accelerator", json.dumps({"type": "faulty", "fault": fault}), *options)
    assert status == 1 and f"FAILS  {caught_by}" in out and f"holds  {unharmed}" in out


def test_failure_raises_by_default():
    need_devices(2)
    with pytest.raises(AssertionError, match="0 of 1 hold"):
        check_accelerator({"type": "faulty", "fault": "sums"}, 2, device=DEVICE, only=["averaged_gradients"])
