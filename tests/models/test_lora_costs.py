"""What a step with LoRA computes and sends, counted on each backend and held against what its gradient needs."""

from collections import Counter
from functools import partial

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

import accel
from accel.common.ranks import Ranks
from tests.support import on_ranks

WORDS, WIDTH, INNER, RANK, TOKENS = 40, 16, 24, 2, 10
ATTENTION = WIDTH * WIDTH
BLOCK = 4 * ATTENTION + 3 * WIDTH * INNER
"""The elements of a block's matrices."""
NORMS = 2 * WIDTH
ADAPTERS = RANK * (4 * 2 * WIDTH + 3 * (WIDTH + INNER))
"""In a block that has them."""
HEAD = WORDS * WIDTH
LORA = {"r": RANK, "target_modules": r".*layers\.[12]\..*_proj"}
"""The first of three blocks has no adapter."""

FORWARD = 3 * BLOCK + 2 * ADAPTERS + HEAD
# The input of the first adapted layers, which make queries, keys and values, needs no gradient.
BACKWARD = HEAD + 2 * BLOCK - 3 * ATTENTION + 4 * ADAPTERS - 3 * RANK * WIDTH
# Nothing needs the output of a block's last frozen layer.
RECOMPUTED = 2 * (BLOCK + ADAPTERS - WIDTH * INNER)


class Counting(TorchDispatchMode):
    """The operations in products with weights, and the elements in each kind of collective."""

    def __init__(self):
        super().__init__()
        self.flops = 0
        self.sent = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        output = function(*args, **kwargs or {})
        name = function.overloadpacket.__name__
        if name in ("mm", "addmm", "upcast_linear", "head_forward", "head_backward"):
            self.flops += flop_registry[function.overloadpacket](*args, **kwargs or {}, out_val=output)
        if name == "addmm_":  # a deferred gradient of a weight, added to the last microbatch's
            self.flops += flop_registry[torch.ops.aten.addmm](*args, out_val=output)
        if function.namespace == "c10d":
            kind = next((kind for kind in ("gather", "reduce", "broadcast") if kind in name), name)
            sizes = [
                sum(leaf.numel() for leaf in tree_leaves(argument) if is_weight_like(leaf)) for argument in args[:2]
            ]
            self.sent[kind] += max(sizes)
        return output


def is_weight_like(leaf):
    """The ranks agree on small matters in float64 and in integers."""
    return torch.is_tensor(leaf) and leaf.dtype == torch.float32


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    sizes = {"vocab_size": WORDS, "hidden_size": WIDTH, "intermediate_size": INNER}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=3, num_attention_heads=2, tie_word_embeddings=True)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def batch_of(rows):
    tokens = torch.randint(WORDS, (rows, TOKENS + 1), generator=torch.Generator().manual_seed(0))
    tokens[:, 0] = torch.arange(rows)  # so that they share no prefix
    return {"tokens": tokens[:, :-1], "labels": tokens[:, 1:]}


def build(base, accelerator=None, **options):
    section = {"type": "huggingface", "model_name": str(base), "task": "causal_lm", "lora": LORA}
    return accel.Model.from_config(section | options, ddp_accelerator=accelerator)


@pytest.mark.parametrize(("frozen_dtype", "recomputes"), [("float32", False), ("bfloat16", False), ("float32", True)])
def test_one_process_multiplies_only_what_the_gradient_needs(base, frozen_dtype, recomputes):
    if recomputes:  # as in the files of many fine-tuned models
        model = transformers.AutoModelForCausalLM.from_pretrained(base)
        model.config.gradient_checkpointing = True
        model.save_pretrained(base := base / "recomputing")
    model = build(base, frozen_dtype=frozen_dtype)
    with Counting() as counted:
        model(**batch_of(1))["loss"].backward()
    assert counted.flops == 2 * TOKENS * (FORWARD + BACKWARD + recomputes * RECOMPUTED)


def test_the_reference_of_preferences_takes_one_pass_without_adapters(base):
    model = build(base, task="preference")
    model.settle_packing()
    rows = batch_of(2)
    pair = {f"{side}_{name}": rows[name][[row]] for row, side in enumerate(("chosen", "rejected")) for name in rows}
    with Counting() as counted:
        model(**model.pack_microbatch(pair))["loss"].backward()
    reference = FORWARD - 2 * ADAPTERS
    # A target's weight is known only after the pass, so the backward pass makes the logits again.
    assert counted.flops == 2 * 2 * TOKENS * (reference + FORWARD + HEAD + BACKWARD)


def test_an_adapted_layer_casts_its_input_once(base):
    layer = build(base).pretrained.model.layers[1].mlp.down_proj
    inputs = torch.randn(TOKENS, INNER, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16), torch.profiler.profile(record_shapes=True) as profile:
        layer(inputs)
    casts = [event.input_shapes[0] for event in profile.events() if event.name == "aten::_to_copy"]
    assert casts.count([TOKENS, INNER]) == 1


def count_a_step(base, job, backend, recomputes=False, rows=2):
    """A row a microbatch. Gives the products for each token, and what this rank sends."""
    accelerator = accel.DdpAccelerator.from_config(backend, cuda_device=job.device)
    model = build(base, accelerator)
    model.settle_packing(batch_of(2), job.device)
    accelerator.configure(model, accel.TrainingOptions(activation_checkpointing=recomputes, example_batch=batch_of(2)))
    _, wrapped = accelerator.wrap_model(model)
    wrapped.prepare(batch_of(2))
    step = [accel.Microbatch(batch_of(1), 1 / rows)] * (rows // wrapped.data_parallel_size)
    wrapped.forward_backward(step)
    wrapped.model.zero_grad()
    with Counting() as counted:
        wrapped.forward_backward(step)
    return Ranks().sum([counted.flops])[0] / (2 * rows * TOKENS), +counted.sent


def count_on_each_backend(base, job):
    # Each block is gathered for the forward pass, and those with adapters again for the backward pass.
    gathered = HEAD + WIDTH + 5 * (BLOCK + NORMS) + 4 * ADAPTERS
    found = {}
    expected = {}
    for name, backend, sent in [
        ("torch", {"shared_memory": False}, {"reduce": 2 * ADAPTERS}),
        ("torch_fsdp", "torch_fsdp", {"reduce": 2 * ADAPTERS, "gather": gathered}),
        ("fairscale_fsdp", "fairscale_fsdp", {"reduce": 2 * ADAPTERS, "gather": gathered}),
    ]:
        for recomputes in (False, True):
            found[name, recomputes] = count_a_step(base, job, backend, recomputes)
            expected[name, recomputes] = FORWARD + BACKWARD + recomputes * RECOMPUTED, sent

    # What stays gathered for a backward pass stays for the next microbatch too.
    own = HEAD + WIDTH
    for reshards, elements in [(True, 2 * gathered - own), (False, own + 3 * (BLOCK + NORMS) + 2 * ADAPTERS)]:
        _, sent = count_a_step(base, job, {"type": "torch_fsdp", "reshard_after_forward": reshards}, rows=4)
        found["two microbatches", reshards] = sent["gather"]
        expected["two microbatches", reshards] = elements

    # The ranks add up one number, the loss, beside the adapters' gradients.
    products, sent = count_a_step(base, job, {"type": "mesh", "context_parallel": 2}, rows=1)
    found["context"] = products, sent["gather"], sent["reduce"]
    expected["context"] = FORWARD + BACKWARD, gathered, 2 * ADAPTERS + 1

    # Both ranks compute the matrix of each adapter that is on the side that isn't split.
    products, sent = count_a_step(base, job, {"type": "mesh", "tensor_parallel": 2}, rows=1)
    found["tensor"] = products, sent["gather"]
    expected["tensor"] = FORWARD + BACKWARD + (2 * 7 * 3 - 3) * RANK * WIDTH, 0

    # The embeddings are tied across the stages, but have no gradient to add up.
    products, sent = count_a_step(base, job, {"type": "pipeline", "num_stages": 2, "num_microbatches": 2})
    found["pipeline"] = products, sent.keys() - {"send", "recv_"}
    expected["pipeline"] = FORWARD + BACKWARD, set()
    assert found == expected, found
    frozen_weights_are_sent_only_where_they_differ(base, job)


def frozen_weights_are_sent_only_where_they_differ(base, job):
    accelerator = accel.DdpAccelerator.from_config("torch", cuda_device=job.device)
    model = build(base, accelerator)
    norm = model.pretrained.model.norm.weight
    norm.data.fill_(job.rank + 2)
    with Counting() as counted:
        accelerator.wrap_model(model)
    buffers = sum(buffer.numel() for buffer in model.buffers())  # some releases of DDP send them
    assert counted.sent["broadcast"] - (2 * ADAPTERS + WIDTH) in (0, buffers)
    assert norm.eq(2).all()


@pytest.mark.slow
def test_no_backend_computes_or_sends_more_than_the_gradient_needs(base):
    on_ranks(partial(count_on_each_backend, base))
