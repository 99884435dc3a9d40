"""Users' own plans: those that hold, and each way in which one may be wrong."""

import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import accel
from accel.common.errors import ConfigurationError
from accel.parallel.options import TrainingOptions
from accel.parallel.tensor import split
from accel.parallel.tensor.plan import TensorPlan
from accel.planning.offers import Prospect
from tests.mesh.jobs import as_arrays, assert_alike, each
from tests.models.architectures import Architecture
from tests.support import on_ranks

WIDTH = 12
WORDS = 11
PLAN = {
    "blocks.*.query": "colwise",
    "blocks.*.value": "colwise",
    "blocks.*.output": "rowwise",
    "blocks.*.head_norm": "replicated_with_grad_allreduce",
    "blocks.*.num_heads": "divided",
    "*.feedforward.0": "colwise",
    "*.feedforward.3": "rowwise",
}


class Block(nn.Module):
    def __init__(self, num_heads, dropout):
        super().__init__()
        self.num_heads = num_heads
        self.norm = nn.LayerNorm(WIDTH)
        self.query = nn.Linear(WIDTH, WIDTH)
        self.value = nn.Linear(WIDTH, WIDTH)
        self.head_norm = nn.RMSNorm(WIDTH // num_heads)
        self.output = nn.Linear(WIDTH, WIDTH)
        self.feedforward = nn.Sequential(nn.Linear(WIDTH, 24), nn.GELU(), nn.Identity(), nn.Linear(24, WIDTH))
        self.dropout = nn.Dropout(dropout)

    def forward(self, hidden):
        normed = self.norm(hidden.cumsum(1))  # a plan must not mind tokens that mix outside its pairs
        query, value = (layer(normed).unflatten(-1, (self.num_heads, -1)) for layer in (self.query, self.value))
        query = self.head_norm(query).transpose(1, 2)
        attended = F.scaled_dot_product_attention(query, query, value.transpose(1, 2), is_causal=True)
        hidden = hidden + self.dropout(self.output(attended.transpose(1, 2).flatten(2)))
        return hidden + self.feedforward(self.norm(hidden))


class Planned(accel.Model):
    def __init__(self, plan, num_heads=4, dropout=0.0, mixes_features=False):
        super().__init__()
        torch.manual_seed(0)
        self._plan = plan
        self.embed = nn.Embedding(WORDS, WIDTH, padding_idx=WORDS - 1)
        self.blocks = nn.ModuleList(Block(num_heads, dropout) for _ in range(2))
        self.head = nn.Linear(WIDTH, WORDS)
        self.head.weight = self.embed.weight
        if mixes_features:
            self.blocks[1].feedforward[2] = nn.Softmax(-1)

    def forward(self, tokens, labels):
        hidden = self.embed(tokens)
        for block in self.blocks:
            hidden = block(hidden)
        return {"loss": F.cross_entropy(self.head(hidden).flatten(0, 1), labels.flatten())}

    def tensor_parallel_plan(self):
        return self._plan


def without(*ends):
    return {pattern: style for pattern, style in PLAN.items() if not pattern.endswith(ends)}


def make_batch(length=5):
    tokens = torch.randint(WORDS, (2, length), generator=torch.Generator().manual_seed(1))
    return {"tokens": tokens, "labels": tokens.flip(1)}


# What is refused from the model's structure alone.


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({}, "Planned has no plan for tensor_parallel"),
        (PLAN | {"head": "colwize"}, "'head' has the style 'colwize', which is not known here. Did you mean 'colwise'"),
        (PLAN | {"head": "sequence_parallel"}, "not known here"),
        (PLAN | {"blocks.*.key": "colwise"}, r"'blocks.\*.key' matches no module or parameter"),
        (PLAN | {"blocks.*.heads": "divided"}, "matches no whole number"),
        (PLAN | {"blocks.0.query": "rowwise"}, "'blocks.0.query' is given both 'colwise' and 'rowwise'"),
        (PLAN | {"blocks.*.norm": "colwise"}, "it is a LayerNorm, and the style is for linear layers"),
        (PLAN | {"head.weight": "colwise"}, "Name the layer"),
        (PLAN | {"head": "colwise_gather_output", "embed": "colwise"}, "are one tensor, which it cuts in two ways"),
        ({"blocks.*.query": "colwise"}, "no 'rowwise' layer takes the part"),
        ({"blocks.*.output": "rowwise"}, "no 'colwise' layer gives the part"),
    ],
)
def test_malformed_plan_is_refused(plan, message):
    with pytest.raises(ConfigurationError, match=message):
        TensorPlan(Planned(plan))


def test_size_that_does_not_fit_is_refused_with_those_that_do():
    with pytest.raises(ConfigurationError, match=r"tensor_parallel is 3, but .*num_heads.* Sizes that fit: 1, 2, 4\."):
        TensorPlan(Planned(PLAN)).check_size(3)


def huggingface(folder, model_type, **options):
    Architecture(model_type, "causal_lm", options).config().save_pretrained(folder)
    section = {"type": "huggingface", "model_name": str(folder), "task": "causal_lm", "pretrained": False}
    return accel.Model.from_config(section)


def test_grouped_heads_limit_the_size(tmp_path):
    model = huggingface(tmp_path, "llama", num_attention_heads=4, num_key_value_heads=2)
    with pytest.raises(ConfigurationError, match=r"has 2 key and value heads.* Sizes that fit: 1, 2\."):
        TensorPlan(model).check_size(4)


def test_architecture_without_a_plan_is_refused(tmp_path):
    with pytest.raises(ConfigurationError, match=r"transformers has no plan .* 'bloom'"):
        TensorPlan(huggingface(tmp_path, "bloom"))


def test_auto_is_offered_only_meshes_that_fit(tmp_path):
    model = huggingface(tmp_path, "llama", num_attention_heads=4, num_key_value_heads=2)
    prospect = Prospect(model=model, world_size=8, ranks_per_host=8, is_on_host=True, options=TrainingOptions())
    offers = list(accel.DdpAccelerator.by_name("mesh").offer_layouts(prospect))
    assert {(offer.layout.tensor, offer.layout.context) for offer in offers} == {(1, 2), (1, 4), (2, 1), (2, 2)}
    for offer in offers:
        backend = accel.DdpAccelerator.from_config({"type": "mesh", **offer.options}, world_size=8, local_rank=0)
        assert (offer.layout.size, offer.layout.shards) == (8, backend.layout.shards)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel": 2, "context_parallel": 2}, r"must divide the number of processes \(6\)"),
        ({"tensor_parallel": 2, "shard_size": 2}, "must divide the 3 of the 6 processes"),
    ],
)
def test_sizes_must_divide_the_ranks(options, message):
    with pytest.raises(ConfigurationError, match=message):
        accel.DdpAccelerator.from_config({"type": "mesh", **options}, world_size=6, local_rank=0)


# What takes a pass to tell. All of this is in a hand-written loop, which gives no example.

RIGHT = {
    "pairs": partial(Planned, PLAN),
    "tied_by_words": partial(Planned, PLAN | {"embed": "rowwise"}),
    "tied_by_features": partial(Planned, PLAN | {"embed": "colwise"}),
}
WRONG = {
    "partial_gradient": (partial(Planned, without("head_norm")), r"gradient of 'blocks.\d.head_norm.weight' and of 1"),
    "mixed_features": (partial(Planned, PLAN, mixes_features=True), "changes the result"),
    "stored_heads": (partial(Planned, without("num_heads")), "fails under its plan .* the style 'divided'"),
    "odd_heads": (partial(Planned, without("num_heads"), 3), r"'blocks.0' has 3 heads.* Sizes that fit: 1, 3\."),
    "half_a_pair": (partial(Planned, without("output")), "fails under its plan"),
}


def step(model, batch):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loss = model(**batch)["loss"]
    loss.backward()
    norm = torch.nn.utils.get_total_norm([whole(parameter.grad) for parameter in model.parameters()])
    optimizer.step()
    return {"loss": loss.item(), "norm": norm.item()}


def whole(gradient):
    return gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient


def wrap(model, **options):
    return accel.DdpAccelerator.from_config({"type": "mesh", "tensor_parallel": 2, **options}).wrap_model(model)[1]


def batch_on(wrapped, length=5):
    return {name: value.to(wrapped.device) for name, value in make_batch(length).items()}


def step_on_mesh(build):
    wrapped = wrap(build())
    try:
        return step(wrapped.model, batch_on(wrapped)) | {"weights": as_arrays(wrapped.full_state_dict())}
    except ConfigurationError as error:
        return str(error)


def losses_under_different_seeds(rank):
    wrapped = wrap(Planned(PLAN, dropout=0.5))
    torch.manual_seed(rank)
    return [wrapped.model(**batch_on(wrapped))["loss"].item() for _ in range(2)]


def saved_bytes(model, batch):
    """Of the activations that a forward pass keeps."""
    sizes = {}

    def note(saved):
        if saved.numel() >= batch["tokens"].numel():  # no weight is that large
            sizes[saved.untyped_storage()._cdata] = saved.untyped_storage().nbytes()
        return saved

    with torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
        loss = model(**batch)["loss"]
    loss.backward()
    return sum(sizes.values())


def built_in():
    return accel.Model.by_name("transformer_lm")(hidden_size=16, num_layers=4, vocab_size=WORDS)


def shares_of_activations():
    shares = {}
    alone = saved_bytes(built_in(), make_batch(1024))
    for slices in (True, False):
        wrapped = wrap(built_in(), slice_activations=slices)
        wrapped.model(**batch_on(wrapped))["loss"].backward()  # the first pass checks the plan
        shares[slices] = saved_bytes(wrapped.model, batch_on(wrapped, 1024)) / alone
    return shares


def run_all(job):
    memory = each({"memory": shares_of_activations})
    split.SMALLEST_SLICED = 1
    builders = RIGHT | {name: build for name, (build, _) in WRONG.items()}
    cases = {name: partial(step_on_mesh, build) for name, build in builders.items()}
    return memory | each(cases | {"seeds": partial(losses_under_different_seeds, job.rank)})


@pytest.fixture(scope="module")
def results():
    return on_ranks(run_all)


@pytest.mark.parametrize("name", RIGHT)
def test_users_plan_gives_one_processes_step(results, name):
    model = RIGHT[name]()
    wanted = step(model, make_batch()) | {"weights": as_arrays(model.state_dict())}
    for theirs in results:
        assert_alike(theirs[name], wanted)


@pytest.mark.parametrize("name", WRONG)
def test_plan_that_changes_the_result_is_refused(results, name):
    for theirs in results:
        assert re.match(f"(model|tensor_parallel).*{WRONG[name][1]}", theirs[name])


def test_ranks_of_a_layer_draw_the_same_dropout(results):
    first, second = results[0]["seeds"]
    assert results[1]["seeds"] == [first, second]
    assert first != second


def test_slices_bring_activations_under_three_fifths(results):
    shares = results[0]["memory"]
    assert shares[True] < 0.55 < 0.6 < shares[False]
