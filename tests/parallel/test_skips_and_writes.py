"""Models that skip parts, write their own weights, or want sparse gradients. Each is exact, or refused."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import accel
from accel.parallel.blocks import recomputed
from accel.testing.task import SEED, VOCAB, Reference, pad
from accel.transforms.probe import SKIPPED_AT_RANDOM, find_model_facts
from tests.support import DATA_PARALLEL, ROWS, SHARDED, assert_as_one_process, logged, make_config, on_ranks

WIDTH = 5  # so that a rank's flat range ends within a row
# Token 1 is rare: some steps lack it, and in the others only one rank has it.
TOKENS = [[1, 5], [2, 3], [4, 5], [6, 7], [8, 2], [3, 9], [5, 4], [7, 7], [9, 8], [2, 6], [3, 4], [6, 1]]
STEPS = [{"tokens": row, "labels": row[::-1]} for row in TOKENS]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.common = nn.Linear(WIDTH, WIDTH)
        self.expert = nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden, is_rare=None):
        hidden = hidden + self.common(hidden).tanh()
        if is_rare is None:
            return hidden + self.expert(hidden)
        return hidden + is_rare[..., None] * self.expert(hidden) if is_rare.any() else hidden


@accel.Model.register("quirk")
class Quirk(accel.Model):
    def __init__(self, quirk: str):
        super().__init__()
        self.quirk = quirk
        self.embed = nn.Embedding(
            VOCAB,
            WIDTH,
            sparse=quirk == "sparse",
            max_norm=1.0 if quirk == "max_norm" else None,
            scale_grad_by_freq=quirk == "frequency",
        )
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Linear(WIDTH, VOCAB)
        self.average = nn.Parameter(self.head.bias.detach().clone(), requires_grad=False)

    def forward(self, tokens, labels):
        self._write(tokens)
        is_functional = self.quirk == "sparse function"
        hidden = F.embedding(tokens, self.embed.weight, sparse=True) if is_functional else self.embed(tokens)
        is_rare = tokens == 1
        for block in self.blocks:
            if self.quirk == "expert":
                hidden = block(hidden, is_rare)
            elif self.quirk == "rare block" and block is self.blocks[1]:
                hidden = torch.where(is_rare[..., None], block(hidden), hidden) if is_rare.any() else hidden
            elif not self._skips():
                hidden = block(hidden)
        return {"loss": F.cross_entropy(self.head(hidden).flatten(0, 1), labels.flatten())}

    def _skips(self):
        if self.quirk == "python's layerdrop":
            return random.random() < 0.4
        rate = {"layerdrop": 0.4, "rare layerdrop": 0.001}.get(self.quirk, 0.0)
        return self.training and torch.rand([]) < rate

    def _write(self, tokens):
        if self.quirk == "clamp":
            self.head.weight.data.clamp_(-0.3, 0.3)
        elif self.quirk == "average":
            self.average.data = 0.9 * self.average.data + 0.1 * self.head.bias.data
        elif self.quirk == "write by batch":
            with torch.no_grad():
                self.head.bias[tokens.flatten()] = 0


class Both:
    """torch's SparseAdam for the embedding and its Adam for the rest, which add a tiny `eps` alike."""

    def __init__(self, model):
        others = [parameter for name, parameter in model.named_parameters() if name != "embed.weight"]
        self.optimizers = [
            torch.optim.SparseAdam([model.embed.weight], lr=0.05, eps=1e-12),
            torch.optim.Adam(others, lr=0.05, eps=1e-12),
        ]

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()

    def zero_grad(self):
        for optimizer in self.optimizers:
            optimizer.zero_grad()


def plain_loop(quirk, is_lazy=False):
    reference = Reference()
    torch.manual_seed(SEED)
    reference.model = model = Quirk(quirk)
    reference.optimizer = Both(model) if is_lazy else torch.optim.SGD(model.parameters(), **reference.optimizer_options)
    for start in range(0, len(STEPS), 4):
        loss = model(**pad(STEPS[start : start + 4]))["loss"]
        loss.backward()
        for parameter in model.parameters():
            if parameter.grad is not None and not is_lazy:
                parameter.grad = parameter.grad.to_dense()
        reference.optimizer.step()
        reference.optimizer.zero_grad()
        reference.losses.append(loss.item())
    return reference


def config_for(folder, backend, quirk, processes=2, **trainer):
    model = {"type": "quirk", "quirk": quirk}
    loader = {"global_batch_size": 4, "batch_size": 1}
    return make_config(folder, backend, processes, loader, model, rows=STEPS, num_epochs=1, **trainer)


def train_each(runs, job):
    """For each run, the message of its refusal, or `None`."""
    outcomes = {}
    for name, (config, folder) in runs.items():
        try:
            accel.train(config, folder, recover=True)
            outcomes[name] = None
        except accel.ConfigurationError as error:
            outcomes[name] = str(error)
    return outcomes


def outcomes_of(folder, configs):
    runs = {name: (config, folder / name.removesuffix(" resumed")) for name, config in configs.items()}
    return on_ranks(partial(train_each, runs))[0]


LAZY_ADAM = {"type": "dense_sparse_adam", "lr": 0.05, "eps": 1e-12}
EXACT = {
    "torch": ["sparse", "sparse function", "expert", "rare block", "clamp"],
    "torch_fsdp": ["sparse", "expert"],
    "fairscale_fsdp": ["sparse", "expert"],
}
ON_ANY = {"max_norm": "max_norm rescales", "write by batch": "depend on the batch", "frequency": "scale_grad_by_freq"}
ON_SHARDS = {"clamp": "the change would be lost", "average": "would be lost", "sparse function": "can't be scattered"}
REFUSED = {
    "torch": ON_ANY | {"average": "each forward pass changes 'average' further"},
    "torch_fsdp": ON_ANY | ON_SHARDS,
    "fairscale_fsdp": ON_ANY | ON_SHARDS | {"layerdrop": "at random (layerdrop)"},
}
for table in (EXACT, REFUSED):
    table["mesh"] = table["torch_fsdp"]


@pytest.mark.slow
@pytest.mark.parametrize("backend", DATA_PARALLEL)
def test_quirks_train_as_one_process_or_are_refused_before_the_first_step(tmp_path, backend):
    quirks = {*EXACT[backend], *REFUSED[backend], "layerdrop"}
    configs = {quirk: config_for(tmp_path, backend, quirk) for quirk in sorted(quirks)}
    configs["lazy"] = config_for(tmp_path, backend, "sparse", optimizer=LAZY_ADAM, max_steps=1)
    other = {"shard_optimizer": True} if backend == "torch" else backend
    configs["lazy resumed"] = config_for(tmp_path, other, "sparse", optimizer=LAZY_ADAM)
    outcomes = outcomes_of(tmp_path, configs)

    assert {name for name, refusal in outcomes.items() if refusal} == REFUSED[backend].keys(), outcomes
    for quirk, words in REFUSED[backend].items():
        assert words in outcomes[quirk]
        assert not (tmp_path / quirk / "steps.jsonl").exists()
    for quirk in EXACT[backend]:
        assert_as_one_process(tmp_path / quirk, plain_loop(quirk))
    assert_as_one_process(tmp_path / "lazy", plain_loop("sparse", is_lazy=True))
    if "layerdrop" not in REFUSED[backend]:
        assert logged(tmp_path / "layerdrop", "step") == [1, 2, 3]


@pytest.mark.slow
def test_stages_skip_the_layers_that_one_process_skips(tmp_path):
    stages = {"type": "pipeline", "split_points": ["blocks.1"]}
    quirks = ["layerdrop", "rare block", "expert"]
    outcomes = outcomes_of(tmp_path, {quirk: config_for(tmp_path, stages, quirk) for quirk in quirks})
    assert outcomes == dict.fromkeys(quirks)

    accel.train(config_for(tmp_path, "torch", "layerdrop", processes=1), tmp_path / "alone")
    assert logged(tmp_path / "layerdrop", "loss") == pytest.approx(logged(tmp_path / "alone", "loss"), rel=1e-5)
    for quirk in quirks[1:]:
        assert_as_one_process(tmp_path / quirk, plain_loop(quirk))


@pytest.mark.parametrize("quirk", ["max_norm", "sparse function"])
def test_one_process_takes_any_quirk_and_starts_without_a_trace(tmp_path, quirk):
    accel.train(config_for(tmp_path, "torch", quirk, processes=1), tmp_path / "run")
    assert_as_one_process(tmp_path / "run", plain_loop(quirk))


def test_rows_that_no_step_uses_keep_their_norm(tmp_path):
    """The passes before training run on an example, which here is in no step."""
    config = config_for(tmp_path, "torch", "max_norm", processes=1, max_steps=1, optimizer={"type": "sgd", "lr": 0})
    config["data_loader"] |= {"global_batch_size": 1, "shuffle": True}
    accel.train(config, tmp_path / "run")
    torch.manual_seed(SEED)
    saved = accel.DdpWrappedModel.consolidate_sharded_state([tmp_path / "run"])["embed.weight"]
    assert (saved != Quirk("max_norm").embed.weight).any(1).sum() <= 2


def take_ways(backend, job):
    """All ranks may change their way together. Returns what a rank says when it goes its own."""
    accelerator = accel.DdpAccelerator.from_config(backend)
    _, wrapped = accelerator.wrap_model(Quirk("rare block"))
    for tokens in ([2, 3], [1, 3], [2, 3]):
        wrapped.forward_backward([accel.Microbatch(pad([{"tokens": tokens, "labels": tokens}]))])
    wrapped.model.eval()
    with pytest.raises(accel.ConfigurationError) as refusal:
        wrapped.evaluate([accel.Microbatch(pad([{"tokens": [1 + job.rank], "labels": [1]}]))])
    return str(refusal.value)


@pytest.mark.slow
@pytest.mark.parametrize("backend", SHARDED)
def test_ranks_never_gather_different_blocks(backend):
    for message in on_ranks(partial(take_ways, backend)):
        assert "'blocks.1'" in message and "'blocks.2'" in message


@pytest.mark.slow
def test_a_rank_that_leaves_the_usual_way_alone_ends_the_run_with_the_reason(tmp_path):
    config = config_for(tmp_path, "torch_fsdp", "rare block")
    config["train_data_path"] = make_config(tmp_path, rows=STEPS[4:])["train_data_path"]
    config["distributed"]["timeout"] = 16
    with pytest.raises(accel.ConfigurationError, match="the ranks take different ways"):
        accel.train(config, tmp_path / "run")
    assert logged(tmp_path / "run", "step") == [1]


@pytest.mark.parametrize(
    ("quirk", "skips"), [("rare layerdrop", True), ("python's layerdrop", True), ("a rate of 0", False)]
)
def test_layerdrop_is_found_at_any_rate(quirk, skips):
    model = Quirk(quirk)
    blocks = {f"blocks.{number}": block for number, block in enumerate(model.blocks)}
    habits = find_model_facts(model, pad(ROWS[:2]), torch.device("cpu"), blocks)
    assert habits.obstacles == (dict.fromkeys(blocks, SKIPPED_AT_RANDOM) if skips else {})


def test_sparse_gradients_of_a_hand_written_loop_are_clipped_as_dense_ones():
    gradients = []
    for is_sparse in (False, True):
        torch.manual_seed(0)
        embedding = nn.Embedding(4, 3, sparse=is_sparse)
        wrapped = accel.DdpWrappedModel(embedding)
        embedding(torch.tensor([1, 1, 2])).square().sum().backward()
        norm = wrapped.clip_grad_norm_(2.0)
        wrapped.clip_grad_value_(0.5)
        gradients.append((norm, embedding.weight.grad.to_dense()))
    torch.testing.assert_close(*gradients)


class Jittered(nn.Linear):
    def forward(self, hidden):
        return (super().forward(hidden) * random.random()).tanh()


@pytest.mark.parametrize("build", [Jittered, lambda *sizes: nn.utils.spectral_norm(nn.Linear(*sizes))])
def test_recomputation_starts_from_the_draws_and_buffers_of_the_first_pass(build):
    states = []
    for recomputes in (False, True):
        torch.manual_seed(0)
        random.seed(0)
        layer = build(6, 6)
        hidden = torch.randn(3, 6)
        output = recomputed(layer, layer, hidden) if recomputes else layer(hidden)
        output.square().sum().backward()
        states.append(([parameter.grad for parameter in layer.parameters()], list(layer.buffers()), random.random()))
    torch.testing.assert_close(*states)
