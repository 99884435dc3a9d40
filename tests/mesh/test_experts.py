"""Expert parallelism, against plain loops on transformers and peft."""

import contextvars
import random
from dataclasses import dataclass, field

import peft
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import accel
from accel.common.ranks import Ranks
from accel.costs.counts import count_pass
from accel.parallel.expert.split import ExpertSplit
from accel.testing.bench import Bench
from accel.testing.task import Experts, build_model, expert_count, pad
from accel.testing.task import make_rows as task_rows
from benchmarks import experts as benchmark
from tests.groups import RankGroup
from tests.models.architectures import Architecture

pytestmark = pytest.mark.slow

on_two = RankGroup(2)
on_four = RankGroup(4)

RATE = 0.3
STEP_ROWS = 5
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
LATENT = {"kv_lora_rank": 6, "q_lora_rank": 6, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4}
FAMILIES = {
    "mixtral": BALANCED | {"sliding_window": None},
    "qwen3_moe": BALANCED | {"num_experts": 8},
    "gpt_oss": BALANCED,
    "deepseek_v3": LATENT
    | {"head_dim": 4, "num_hidden_layers": 3, "first_k_dense_replace": 1, "n_group": 2, "topk_group": 1},
}
LORA = {
    "r": 2,
    "alpha": 6,
    "target_modules": ["o_proj"],
    "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
}
RECOMPUTED = {"activation_checkpointing": True}


def mesh(experts=2, **options):
    return {"type": "mesh", "expert_parallel": experts, **options}


def make_rows():
    """Two steps of five rows, and one of a single row, which leaves the other ranks none."""
    draws = random.Random(0)
    texts = [[draws.randrange(5, 40) for _ in range(draws.randint(4, 11))] for _ in range(2 * STEP_ROWS + 1)]
    return [{"tokens": ids[:-1], "labels": ids[1:]} for ids in texts]


ROWS = make_rows()


def plain_loss(model, rows):
    def padded(rows, fill):
        return pad_sequence(list(map(torch.tensor, rows)), True, fill)

    tokens = padded([row["tokens"] for row in rows], 1)
    labels = padded([row["labels"] for row in rows], -100)
    mask = (labels != -100).long()
    return model(input_ids=tokens, attention_mask=mask, labels=labels, shift_labels=labels, use_cache=False).loss


@dataclass
class Case:
    job: accel.Job
    folder: object
    family: str = "mixtral"
    lora: dict | None = None
    config: dict = field(default_factory=dict)
    """Entries of the saved config."""
    change: object = None
    """Called with the pretrained model before it is saved."""

    def __post_init__(self):
        self.bench = Bench("torch", self.job, self.folder)
        self.base = self.folder / "base"
        self.architecture = Architecture(self.family, "causal_lm", FAMILIES[self.family] | self.config)
        if self.job.rank == 0:
            self.architecture.save(self.base)
            model = self.architecture.load(self.base)
            for name, parameter in model.named_parameters():
                if name.endswith("bias"):  # so that a misplaced one shows
                    parameter.data.normal_(std=0.1)
            if self.change:
                self.change(model)
            model.save_pretrained(self.base)
        Ranks().barrier()

    def model(self, accelerator=None):
        torch.manual_seed(3)
        section = {"type": "huggingface", "model_name": str(self.base), "task": "causal_lm", "lora": self.lora}
        return accel.Model.from_config(section, ddp_accelerator=accelerator)

    def trainer(self, backend, run="run", validates=False, **settings):
        accelerator = accel.DdpAccelerator.from_config(backend)
        defaults = {"optimizer": {"type": "sgd", "lr": RATE}, "num_epochs": 1, "enable_default_callbacks": False}
        defaults |= {"use_amp": False, "compile": False, "matmul_precision": "highest"}
        return accel.GradientDescentTrainer(
            self.model(accelerator),
            self.bench.loader(ROWS),
            self.folder / run,
            accel.TrainerSettings.from_config(defaults | settings),
            ddp_accelerator=accelerator,
            validation_data_loader=self.bench.loader(ROWS[:3]) if validates else None,
        )

    def plain_model(self):
        model = self.architecture.load(self.base)
        if self.lora:
            targets = {key: self.lora[key] for key in ("target_modules", "target_parameters")}
            peft.inject_adapter_in_model(
                peft.LoraConfig(r=self.lora["r"], lora_alpha=self.lora["alpha"], **targets), model
            )
            first = self.model().pretrained.state_dict()
            model.load_state_dict({name: first[name] for name in first if "lora_A" in name}, strict=False)
        return model

    def expect_as_plain_loop(self, trainer, optimizer_of=None, max_norm=torch.inf, tolerance=1e-5):
        """Returns the plain loop's trained model."""
        model = self.plain_model()
        optimizer = optimizer_of(model) if optimizer_of else torch.optim.SGD(model.parameters(), lr=RATE)
        wanted = {"loss": [], "grad_norm": []}
        for start in range(0, len(ROWS), STEP_ROWS):
            loss = plain_loss(model, ROWS[start : start + STEP_ROWS])
            loss.backward()
            wanted["loss"].append(loss.item())
            wanted["grad_norm"].append(torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm).item())
            optimizer.step()
            optimizer.zero_grad()

        weights = {f"pretrained.{name}": value for name, value in model.state_dict().items()}
        self.bench.expect_close("steps", {key: self.bench.logged(key) for key in wanted}, wanted, tolerance)
        self.bench.expect_close("weights", trainer.wrapped.full_state_dict(), weights, tolerance)
        assert self.bench.faults == []
        return model


@on_four.tests(
    {
        "one_expert_each": {"backend": mesh(4), "family": "gpt_oss", "settings": RECOMPUTED},
        "lora_and_shards": {"backend": mesh(), "family": "gpt_oss", "lora": LORA},
        "replicas": {"backend": mesh(shard_size=2, reshard_after_forward=False), "family": "deepseek_v3"},
        "stages": {"backend": mesh(pipeline_parallel=2), "family": "qwen3_moe", "settings": RECOMPUTED},
        "tensor": {"backend": mesh(tensor_parallel=2), "settings": RECOMPUTED},
        "lora_and_tensor": {"backend": mesh(tensor_parallel=2), "family": "qwen3_moe", "lora": LORA},
        "context": {"backend": mesh(context_parallel=2)},
    }
)
def test_it_trains_as_a_plain_loop(job, folder, backend, family="mixtral", lora=None, settings=()):
    case = Case(job, folder, family, lora)
    trainer = case.trainer(backend, validates=True, grad_norm=2.0, **dict(settings))
    metrics = trainer.train()
    model = case.expect_as_plain_loop(trainer, max_norm=2.0)
    assert metrics["validation_loss"] == pytest.approx(plain_loss(model, ROWS[:3]).item(), rel=1e-5)


def favour_first_experts(model):
    for layer in model.model.layers:
        layer.mlp.router.bias.data[:2] += 30


@on_two.tests({name: {"implementation": name} for name in ("grouped_mm", "eager")})
def test_a_rank_that_gets_no_token_neither_hangs_nor_differs(job, folder, implementation):
    case = Case(job, folder, "gpt_oss", change=favour_first_experts)
    decaying = {"lr": 0.03, "weight_decay": 0.1}
    trainer = case.trainer(mesh(), optimizer={"type": "sgd", **decaying}, **RECOMPUTED)
    trainer.model.pretrained.config._experts_implementation = implementation
    trainer.train()
    case.expect_as_plain_loop(trainer, lambda model: torch.optim.SGD(model.parameters(), **decaying))

    [shard] = [each for each in trainer.wrapped.shards() if each.name.endswith("0.mlp.experts.down_proj")]
    first = case.plain_model().model.layers[0].mlp.experts.down_proj.chunk(2)[job.rank]
    has_only_decayed = torch.allclose(shard.view().cpu(), first * (1 - 0.03 * 0.1) ** 3, atol=1e-6)
    assert has_only_decayed == (job.rank == 1)


@on_four.test
def test_a_run_passes_between_layouts_with_and_without_it(job, folder):
    """With one expert for two shards, or two for four, each expert's rows are sharded."""
    case = Case(job, folder, config={"num_local_experts": 2})
    adam = {"lr": 0.01, "eps": 1e-2, "weight_decay": 0.05}
    for steps, backend in enumerate([mesh(), "torch_fsdp", mesh()], 1):
        trainer = case.trainer(backend, optimizer={"type": "adamw", **adam}, max_steps=steps)
        trainer.train()
        sizes = [shard.region.numel for shard in trainer.wrapped.shards() if "experts" in shard.name]
        assert Ranks().gather(sizes) == [sizes] * 4
    case.expect_as_plain_loop(trainer, lambda model: torch.optim.AdamW(model.parameters(), **adam))


@on_two.test
def test_muon_trains_as_on_replicas(job, folder):
    """gpt-oss's experts have biases, which Muon takes for one matrix."""
    case = Case(job, folder, "gpt_oss")
    muon = {"optimizer": {"type": "muon", "lr": 0.01, "eps": 1e-3}, "max_steps": 2}
    trainers = [case.trainer(backend, str(run), **muon) for run, backend in enumerate([mesh(), "torch"])]
    for trainer in trainers:
        trainer.train()
    case.bench.expect_close("weights", *(trainer.wrapped.full_state_dict() for trainer in trainers), 1e-4)
    assert case.bench.faults == []


@on_two.tests({"experts": {"backend": mesh()}, "stages": {"backend": "pipeline"}})
def test_the_logged_load_is_that_of_the_routers_choices(job, folder, backend):
    """Recomputation, the first pass of a step loss and the last step's dummy microbatch must not count."""
    case = Case(job, folder, "qwen3_moe")
    case.trainer(backend, optimizer={"type": "sgd", "lr": 0}, **RECOMPUTED).train()
    model = case.plain_model()

    def tokens_by_expert(row):
        choices = torch.stack(model(torch.tensor([row["tokens"]])).router_logits).topk(2).indices
        return torch.nn.functional.one_hot(choices, 8).sum((1, 2)).double()  # (layers, experts)

    steps = [sum(map(tokens_by_expert, ROWS[start : start + STEP_ROWS])) for start in range(0, len(ROWS), STEP_ROWS)]
    assert case.bench.logged("expert_load") == pytest.approx(
        [float(max(each.amax(1) / each.mean(1))) for each in steps]
    )
    assert case.bench.logged("idle_experts") == pytest.approx([float((each == 0).double().mean()) for each in steps])


@on_two.test
def test_it_generates_in_place_and_whole(job, folder):
    case = Case(job, folder, lora=LORA)
    prompts = [ROWS[job.rank]["tokens"][:3]]

    def answer(model):
        with torch.no_grad():
            return model(tokens=torch.tensor(prompts, device=job.device))["logits"].cpu()

    wanted = case.plain_model()(torch.tensor(prompts)).logits
    wrapped = case.trainer(mesh()).wrapped
    wrapped.model.eval()
    with torch.no_grad():
        torch.testing.assert_close(wrapped.call_module(answer), wanted, atol=1e-5, rtol=1e-5)
    with wrapped.whole_model() as model:
        if job.rank == 0:  # alone, so nothing may be sent
            torch.testing.assert_close(answer(model), wanted, atol=1e-5, rtol=1e-5)


@on_two.test
def test_it_sends_a_fraction_of_fsdps_bytes(job, folder):
    if job.rank == 0:
        benchmark.save_mixture(folder, benchmark.TINY_MIXTURE)
    Ranks().barrier()
    (fsdp, _), (experts, _) = benchmark.measure(str(folder), 16, job).values()
    assert 0 < experts["all-to-all"] < experts.total() <= fsdp.total() / 4


def with_experts(count, change=lambda experts: None):
    model = torch.nn.ModuleDict({"experts": Experts(count)})
    change(model["experts"])
    return model


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (build_model(), "TiedModel has no experts"),
        (with_experts(6), "4 doesn't divide the 6 experts of a layer. Sizes that fit: 1, 2, 3, 6"),
        (with_experts(4, lambda each: each.register_parameter("gain", torch.nn.Parameter(torch.ones(3)))), "first dim"),
        (with_experts(4, lambda each: each.register_buffer("seen", torch.zeros(4))), "'seen' in a buffer"),
        (with_experts(4, lambda each: each.add_module("dropout", torch.nn.Dropout())), "has dropout"),
    ],
)
def test_what_cant_be_divided_is_refused(model, message):
    with pytest.raises(accel.ConfigurationError, match=f"expert_parallel: .*{message}"):
        ExpertSplit(model, 4)


def test_a_configured_model_is_counted_as_a_dry_run_counts_it():
    """A pipeline is planned after its backend is configured, and must come to the memory that `auto` chose it for."""
    with_four = contextvars.copy_context()
    with_four.run(expert_count.set, 4)
    model = with_four.run(build_model)
    batch = pad(task_rows(2))

    def kept():
        return count_pass(model, batch, list(model.blocks), torch.bfloat16, False, True).layers.kept.tolist()

    before = kept()
    ExpertSplit(model, 2)
    assert kept() == before


def test_its_ranks_are_taken_from_the_shards():
    with pytest.raises(accel.ConfigurationError, match=r"expert_parallel \(4\) must divide the 2 ranks"):
        accel.DdpAccelerator.from_config(mesh(4, tensor_parallel=2), world_size=4)
    ranks = accel.RankMesh(rank=5, shards=4, stages=2, experts=2)
    assert ranks.members("experts") == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert ranks.members("shards") == [[0, 1, 4, 5], [2, 3, 6, 7]]
    assert (ranks.data_parallel_rank, ranks.data_parallel_size) == (3, 4)
