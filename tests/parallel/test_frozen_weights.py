"""Frozen weights in half precision beside float32 ones that train: adapters, a second pass, and a teacher."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import accel
from tests.support import SHARDED, on_ranks

WIDTH = 7


class Adapted(nn.Module):
    """Two frozen layers, which it widens as it uses them, and an adapter that can be left out."""

    def __init__(self, has_adapter):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.second = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        if has_adapter:
            self.down = nn.Linear(WIDTH, 2, bias=False)
            self.up = nn.Linear(2, WIDTH, bias=False)

    def forward(self, hidden, adapts):
        assert self.first.weight.dtype != torch.float32
        inner = F.linear(hidden, self.first.weight.float(), self.first.bias.float())
        if adapts:
            inner = inner + self.up(self.down(hidden))
        # A product with a weight that isn't widened needs that weight again in the backward pass.
        return F.linear(inner.tanh(), self.second.weight.float()) * self.second.bias + hidden


class Tower(nn.Module):
    def __init__(self, has_adapters, wrap=lambda module: module):
        super().__init__()
        self.embed = nn.Embedding(11, WIDTH).requires_grad_(False).bfloat16()
        self.blocks = nn.ModuleList(wrap(narrowed(Adapted(has_adapters), torch.bfloat16)) for _ in range(3))

    def forward(self, tokens, adapts):
        hidden = self.embed(tokens).float()
        for block in self.blocks:
            hidden = block(hidden, adapts)
        return hidden


def narrowed(module, dtype):
    for parameter in module.parameters():
        if not parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)
    return module


class Student(accel.Model):
    """Runs its own blocks without adapters before and after the pass that trains, and a teacher."""

    def __init__(self, wrap=lambda module: module):
        super().__init__()
        torch.manual_seed(3)
        self.policy = Tower(True, wrap)
        self.teacher = narrowed(Tower(False), torch.float16)

    def forward(self, tokens):
        before = self.policy(tokens, adapts=False)  # with gradients on, though nothing needs one
        hidden = self.policy(tokens, adapts=True)
        with torch.no_grad():
            target = self.teacher(tokens, adapts=False) + self.policy(tokens.flip(1), adapts=False)
        return {"loss": (hidden + before - target).square().mean()}


def batch_of(step):
    return torch.randint(11, (4, 5), generator=torch.Generator().manual_seed(step))


def sgd(named):
    return torch.optim.SGD([parameter for _, parameter in named], lr=0.05, momentum=0.9)


def train_alone():
    model = Student()
    optimizer = sgd((name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad)
    for step in range(3):
        model(batch_of(step))["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def train_on(backend, job, recomputes=False):
    accelerator = accel.DdpAccelerator.from_config(backend, cuda_device=job.device)
    model = Student(accelerator.wrap_module)
    example = {"tokens": batch_of(0)}
    accelerator.configure(model, accel.TrainingOptions(activation_checkpointing=recomputes, example_batch=example))
    _, wrapped = accelerator.wrap_model(model)
    wrapped.prepare(example)
    optimizer = wrapped.build_optimizer(sgd)
    for step in range(3):
        rows = batch_of(step)[job.rank :: job.world_size].split(1)
        wrapped.forward_backward([accel.Microbatch({"tokens": row}, 1 / 4) for row in rows])
        optimizer.step()
        optimizer.zero_grad()

    assert all(holder.requires_grad for holder in getattr(optimizer, "optim", optimizer).state)
    for shard in wrapped.shards():
        assert (shard.holder.dtype == torch.float32) == shard.is_trainable
    return model, wrapped


def gathered_under_fairscale(job):
    """Whether each unit has its frozen weights gathered, when the backward pass comes to the first block."""
    model, wrapped = train_on("fairscale_fsdp", job)
    units = [*model.policy.blocks, *model.teacher.blocks]
    is_gathered = []

    def note(gradient):
        is_gathered.extend(unit.params[0]._full_param_padded.untyped_storage().nbytes() > 0 for unit in units)

    def watch(module, inputs, output):
        output.register_hook(note)

    model.policy.blocks[0].down.register_forward_hook(watch)
    wrapped.forward_backward([accel.Microbatch({"tokens": batch_of(0)}, 1 / 2)])
    return is_gathered


def gathers_in_backward_under_torch_fsdp(job):
    _, wrapped = train_on("torch_fsdp", job)
    loss = wrapped.model(batch_of(0).to(job.device))["loss"]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        loss.backward()
    return sum(event.name.startswith("FSDP::all_gather (") for event in profile.events())


def train_on_each_backend(job):
    wanted = train_alone()
    start = Student().state_dict()
    sharded = [
        {"type": kind, "reshard_after_forward": reshards}
        for kind, reshards in itertools.product(SHARDED, [True, False])
    ]
    for backend, recomputes in itertools.product(["torch", {"shard_optimizer": True}, *sharded], [False, True]):
        _, wrapped = train_on(backend, job, recomputes)
        complaint = partial("{}, recomputing {}: {}".format, backend, recomputes)
        torch.testing.assert_close(wrapped.full_state_dict(), wanted, atol=1e-6, rtol=1e-5, msg=complaint)

    for kind in SHARDED:
        _, wrapped = train_on({"type": kind, "mixed_precision": True}, job)
        for name, got in wrapped.full_state_dict().items():
            # Some 16 roundings to bfloat16 lie on a gradient's way, each of up to 2**-8. Frozen weights stay exact.
            assert (got - wanted[name]).norm() <= 16 * 2**-8 * (wanted[name] - start[name]).norm(), (kind, name)
    if job.world_size > 1:
        assert gathered_under_fairscale(job) == [True, False, False, False, False, False]
        assert gathers_in_backward_under_torch_fsdp(job) == 3  # the policy's blocks, and none of the teacher's


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2])
def test_each_backend_trains_as_one_process_and_keeps_the_types(count):
    on_ranks(train_on_each_backend, count)
