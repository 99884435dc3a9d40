"""Ranks that share each row train as one process does, or the model is refused."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

import accel
from accel.common.errors import ConfigurationError
from accel.parallel.context import ContextSplit
from accel.parallel.head import score_targets
from accel.testing.task import build_model, make_rows, pad
from tests.mesh.jobs import WORDS, Job, as_arrays, assert_alike, each, saved
from tests.models.architectures import Architecture
from tests.support import on_ranks

CONTEXT = {"type": "mesh", "context_parallel": 2}
RECOMPUTING = {"activation_checkpointing": True, "portable_dropout": True}
# Its frequencies change beyond the fourth position, which the first rank's slice may not reach.
STRETCHING = {
    "max_position_embeddings": 4,
    "rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 9.0},
}
JOBS = {
    "unpacked": Job("llama", {"packing": False}, validates=True),
    "one_key_head": Job("llama", {"pretrained": False, "config": {"num_key_value_heads": 1}}),
    "capped": Job("gemma2"),
    "sinks": Job("sinks"),
    "experts_and_narrow_values": Job("deepseek"),
    "preference": Job("llama", {"task": "preference"}, validates=True),
    "preference_lora": Job("qwen3", {"task": "preference", "lora": {"r": 2, "dropout": 0.2}}, RECOMPUTING),
    "dropout": Job("gpt2", {"dropout": 0.2}, RECOMPUTING, validates=True),
    "classifier": Job("llama", {"task": "sequence_classification", "config": {"num_labels": 3}}),
    "built_in": Job("transformer_lm", {"dropout": 0.2}, RECOMPUTING, validates=True),
    "built_in_classifier": Job("text_classifier", {"num_labels": 3, "dropout": 0.2}, validates=True),
}
OWN_LOOPS = {
    "own_loop": {},
    "stretched_positions": {"config": STRETCHING},
    "masked_lm": {"model_name": "bert", "task": "masked_lm"},
}


def one_row(length, targets):
    tokens = torch.randint(3, WORDS, (1, length + 1), generator=torch.Generator().manual_seed(0))
    return {
        "tokens": tokens[:, :-1],
        "labels": tokens[:, 1:].masked_fill(torch.arange(length) < length - targets, -100),
    }


def wrap(build, backend, example=None):
    accelerator = accel.DdpAccelerator.from_config(backend)
    model = build(accelerator)
    accelerator.configure(model, accel.TrainingOptions(example_batch=example))
    return accelerator.wrap_model(model)[1]


def own_loop(bases, backend, name):
    """The row's length is odd, and the first rank has no target."""
    options = OWN_LOOPS[name]
    if "model_name" in options:
        options = options | {"model_name": str(bases / options["model_name"])}
    wrapped = wrap(partial(Job("llama", options).build, bases), backend)
    batch = one_row(13, targets=2)
    loss = wrapped.model(batch["tokens"].to(wrapped.device), batch["labels"].to(wrapped.device))["loss"]
    loss.backward()
    torch.optim.SGD(wrapped.model.parameters(), lr=1).step()
    return {"loss": loss.item(), "weights": as_arrays(wrapped.full_state_dict())}


def kept_for_backward(bases, backend):
    """The bytes of activations that a pass over 4,096 tokens keeps."""
    wrapped = wrap(partial(Job("llama").build, bases), backend, one_row(9, 9))
    kept = {}

    def keep(tensor):
        if not isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        wrapped.forward_backward([accel.Microbatch(one_row(4096, 4096))])
    return sum(kept.values())


def mixing_unawares():
    def build(accelerator):
        model = build_model(accelerator)
        model.blocks[1].up.register_forward_hook(lambda layer, inputs, output: output + 0.1 * output.roll(1, 1))
        return model

    wrap(build, CONTEXT, pad(make_rows(3)))


def head_problem():
    torch.manual_seed(0)
    labels = torch.randint(WORDS, (30,))
    labels[::4] = -100
    return torch.randn(30, 8), torch.randn(WORDS, 8), torch.randn(WORDS), labels


def split_head(job, summed):
    hidden, weight, bias, labels = (tensor.to(job.device) for tensor in head_problem())
    mesh = DeviceMesh.from_group(dist.group.WORLD, job.device.type)
    weight, bias = (distribute_tensor(whole, mesh, [Shard(0)], src_data_rank=None) for whole in (weight, bias))
    leaves = [leaf.requires_grad_() for leaf in (hidden, weight, bias)]
    nll, likeliest = score_targets(*leaves, labels, scale=0.5, cap=4.0, summed=summed, with_argmax=True)
    nll.square().sum().backward()
    found = {"surprisal": nll.detach(), "likeliest": likeliest, "hidden": hidden.grad}
    found |= {"weight": weight.grad.full_tensor(), "bias": bias.grad.full_tensor()}
    return as_arrays({name: value.cpu() for name, value in found.items()})


def run_all(bases, runs, job):
    cases = {name: partial(work.train, bases, runs / name, CONTEXT) for name, work in JOBS.items()}
    cases |= {name: partial(own_loop, bases, CONTEXT, name) for name in OWN_LOOPS}
    cases |= {("head", summed): partial(split_head, job, summed) for summed in (False, True)}
    cases["memory"] = partial(kept_for_backward, bases, CONTEXT)
    cases["mixing"] = mixing_unawares
    return each(cases)


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    for name in ("llama", "qwen3", "gpt2", "gemma2", "sinks", "deepseek"):
        saved(folder, name)
    Architecture("bert", "masked_lm", {"vocab_size": WORDS}).save(folder / "bert")
    return folder


@pytest.fixture(scope="module")
def on_two(bases, tmp_path_factory):
    return on_ranks(partial(run_all, bases, tmp_path_factory.mktemp("runs")), 2, time_limit=400)


@pytest.mark.slow
@pytest.mark.timeout(500)
class TestOnTwoRanks:
    @pytest.mark.parametrize("name", JOBS)
    def test_training_is_that_of_one_process(self, on_two, bases, tmp_path, name):
        assert_alike(on_two[0][name], JOBS[name].train(bases, tmp_path / "run"))

    @pytest.mark.parametrize("name", OWN_LOOPS)
    def test_each_rank_of_a_hand_written_loop_gets_the_whole_loss(self, on_two, bases, name):
        wanted = own_loop(bases, "torch", name)
        assert_alike(on_two[0][name], wanted)
        assert_alike(on_two[1][name], {"loss": wanted["loss"]})

    def test_each_rank_keeps_little_more_than_half_the_activations(self, on_two, bases):
        assert max(results["memory"] for results in on_two) <= 0.6 * kept_for_backward(bases, "torch")

    def test_mixing_tokens_outside_attention_is_found_and_refused(self, on_two):
        for results in on_two:
            assert "computes something else on slices of a row" in results["mixing"]

    @pytest.mark.parametrize("summed", [False, True])
    def test_a_head_that_is_split_by_words_scores_as_a_whole_one(self, on_two, summed):
        *leaves, labels = head_problem()
        hidden, weight, bias = (leaf.requires_grad_() for leaf in leaves)
        logits = 4 * torch.tanh(0.5 * F.linear(hidden, weight, bias) / 4)
        nll = F.cross_entropy(logits, labels, reduction="sum" if summed else "none")
        nll.square().sum().backward()
        wanted = {"surprisal": nll.detach(), "likeliest": logits.argmax(-1), "hidden": hidden.grad}
        for results in on_two:
            assert_alike(results["head", summed], as_arrays(wanted | {"weight": weight.grad, "bias": bias.grad}), 1e-4)


def test_heads_that_do_not_divide_are_refused_with_the_sizes_that_do():
    model = accel.Model.from_config({"type": "transformer_lm", "hidden_size": 12, "num_heads": 12})
    with pytest.raises(ConfigurationError, match=r"4 doesn't divide the 6 attention heads .* These do: 1, 2, 3, 6\."):
        ContextSplit(model, 4, tensor_parallel=2)


def test_a_model_that_cannot_take_a_slice_is_refused():
    with pytest.raises(ConfigurationError, match="Give it a method `split_tokens`"):
        ContextSplit(nn.Linear(2, 2), 2)


@pytest.mark.parametrize("packing", ["auto", False])
def test_a_recurrent_model_is_refused(tmp_path, packing):
    transformers.MambaConfig(vocab_size=WORDS, hidden_size=8, num_hidden_layers=1).save_pretrained(tmp_path)
    section = {"type": "huggingface", "model_name": str(tmp_path), "task": "causal_lm", "pretrained": False}
    with pytest.raises(ConfigurationError, match="can't share a row of MambaForCausalLM"):
        ContextSplit(accel.Model.from_config(section | {"packing": packing}), 2)
