"""What test_devices.py runs in a process of its own, since the simulated device can't be uninstalled.

Usage: python -m tests.parallel.on_a_device FOLDER COMMUNICATION_BACKEND. Prints a JSON object of the faults by case.
"""

import json
import sys
import traceback
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import accel
from accel.costs.splits import trace_gradients
from accel.data.microbatches import add_counts
from accel.parallel.blocks import recomputed
from accel.testing import run_distributed, simulated_device
from accel.testing.task import Reference, build_model, make_rows, pad
from tests.support import DATA_PARALLEL, ROWS, assert_as_one_process, logged, make_config, weights

OFFLOADING = {"type": "torch_fsdp", "cpu_offload": True}


@dataclass
class Boxed:
    hidden: torch.Tensor


def recomputation(job, folder):
    """However a block gets its tensors, the second pass has the first one's dropout and autocast."""
    layer = nn.Linear(8, 8).to(job.device)
    hidden = torch.randn(4, 8).to(job.device)

    def block(*args, **kwargs):
        return F.dropout(layer(hidden), 0.5).tanh()

    for args, kwargs in [((), {"hidden": hidden}), ((Boxed(hidden),), {}), ((), {})]:
        gradients = []
        for call in (block, partial(recomputed, layer, block)):
            torch.manual_seed(0)
            with torch.autocast(job.device.type, torch.bfloat16):
                loss = call(*args, **kwargs).float().sum()
            gradients.append(torch.autograd.grad(loss, layer.weight)[0].cpu())
        torch.testing.assert_close(*gradients, atol=0, rtol=0)


def placement(job, folder):
    accelerator = accel.DdpAccelerator.from_config("torch")
    assert (accelerator.cuda_device, accelerator.device) == (job.device.index, job.device)
    assert accelerator.wrap_model(build_model())[1].is_primary == (job.rank == 0)
    assert accel.TorchDdpAccelerator(cuda_device=-1).device.type == "cpu"


def steps_read_nothing(job, folder):
    for backend in DATA_PARALLEL:
        model = build_model()
        model.embed.sparse = True
        model.spare = nn.Linear(2, 2)
        batch = pad(make_rows(2, job.rank))
        accelerator = accel.DdpAccelerator.from_config(backend)
        accelerator.configure(model, accel.TrainingOptions(example_batch=batch, activation_checkpointing=True))
        _, wrapped = accelerator.wrap_model(model)
        wrapped.prepare(batch)
        optimizer = wrapped.build_optimizer(accel.Optimizer.from_config("sparse_adam").build)
        scaler = wrapped.init_grad_scaler()
        microbatches = [accel.Microbatch(batch, 0.25)] * 2
        for _ in range(2):
            with simulated_device.counting_reads() as reads:
                result = wrapped.forward_backward(microbatches, scaler)
                scaler.unscale_(optimizer)
                norm = wrapped.clip_grad_norm_(1.0)
                wrapped.clip_grad_value_(0.1)
                optimizer.step()
                scaler.update()
                optimizer.zero_grad()
                add_counts(result.counts, wrapped.evaluate(microbatches).counts | {"both": 1})
        assert not reads, (backend, reads)
        assert {norm.device.type, result.loss.device.type, result.counts["both"].device.type} == {job.device.type}


def readiness(job, folder):
    model = build_model().to(job.device)
    order = trace_gradients(model, (), pad(make_rows(2), job.device))
    moments = [gradient.ready for gradient in order]
    assert order[-1].name == "embed.weight"
    assert moments == sorted(moments) and 0 < moments[-1] < 60


def offloading(job, folder):
    """With clipping, and through a checkpoint that is written offloaded and one that is read so."""
    options = {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.05}
    for backend, last in [(OFFLOADING, 1), ("fairscale_fsdp", 2), (OFFLOADING, None)]:
        trainer = {"optimizer": {"type": "adamw", **options}, "grad_norm": 0.5, "num_epochs": 1, "max_steps": last}
        accel.train(config_on(job, folder, backend, **trainer), folder / "offloaded", recover=True)
    assert_as_one_process(folder / "offloaded", Reference(options, adam=True, max_norm=0.5).train(ROWS, 7))

    _, wrapped = accel.DdpAccelerator.from_config(OFFLOADING).wrap_model(build_model())
    wrapped.forward_backward([accel.Microbatch(pad(ROWS[:2]))])
    held = [shard.view() for shard in wrapped.parameter_shards()] + wrapped.local_gradients()
    assert {tensor.device.type for tensor in held} == {"cpu"}


def offloading_with_a_scaler(job, folder):
    runs = []
    for offloads in (False, True):
        backend = {"type": "torch_fsdp", "cpu_offload": offloads, "mixed_precision": True}
        runs.append(folder / f"scaled-{offloads}")
        accel.train(config_on(job, folder, backend, amp_dtype="float16", num_epochs=1), runs[-1])
    assert any(norm is not None and norm < float("inf") for norm in logged(runs[0], "grad_norm"))
    torch.testing.assert_close(*map(weights, runs))


def config_on(job, folder, backend, **trainer):
    own = folder / f"data-{job.rank}"
    own.mkdir(exist_ok=True)
    return make_config(own, backend, 2, distributed={"device": job.device.type, "backend": job.backend}, **trainer)


CASES = [recomputation, placement, steps_read_nothing, readiness, offloading, offloading_with_a_scaler]


def run_cases(folder, job):
    faults = {}
    for case in CASES:
        try:
            case(job, folder)
            faults[case.__name__] = ""
        except Exception:
            faults[case.__name__] = traceback.format_exc()
    return faults


if __name__ == "__main__":
    from tests.parallel import on_a_device  # under a name that the workers can import

    run = partial(on_a_device.run_cases, Path(sys.argv[1]))
    by_rank = run_distributed(run, time_limit=280, device=simulated_device.NAME, backend=sys.argv[2])
    print(json.dumps({name: by_rank[0][name] or by_rank[1][name] for name in by_rank[0]}))
