"""Losses over the whole step, against one batch in plain PyTorch."""

import traceback
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import accel
from accel.common.errors import ConfigurationError
from accel.run.config import Config
from accel.run.dry_run import describe_plan
from accel.run.evaluate import evaluate
from accel.run.tune import tune
from accel.testing.bench import Bench
from accel.testing.task import SEED, VOCAB, WIDTH, Block, Reference, make_rows, pad
from accel.testing.trainer_checks import MatchingModel, loss_over_step, step_loss
from tests.support import ROWS, assert_as_one_process, logged, make_config, on_ranks, weights, write_rows

accel.Model.register("matching")(MatchingModel)


class Towers(accel.Model):
    """Has no loss of its own. Its step loss calls one block, and takes the weight of another."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(SEED)
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.blocks = nn.ModuleList(Block(0.0, False) for _ in range(2))
        self.heads = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))

    def encode(self, tokens):
        hidden = self.embed(tokens)
        for block in self.blocks:
            hidden = block(hidden)
        return hidden

    def forward(self, tokens, labels):
        hidden = self.encode(tokens)
        return {"features": {"query": hidden[:, 0], "key": hidden[:, 2], "labels": labels, "unused": hidden[:, 1]}}

    def step_loss(self, features):
        scores = self.heads[0](features["query"]) @ F.linear(features["key"], self.heads[1].weight).T
        lengths = (features["labels"] != -100).sum(1)
        losses = F.cross_entropy(scores.float(), torch.arange(len(scores), device=scores.device), reduction="none")
        return {"loss": (losses / lengths).mean()}


def expect_as_one_batch(bench, build, rows, size, batch_size, frozen=(), **settings):
    loader = {"global_batch_size": size, "batch_size": batch_size}
    trainer = bench.trainer(rows, model=build(), loader=loader, no_grad=list(frozen), **settings)
    trainer.train()
    bench.expect_trained_as(trainer, Reference(build=build, loss_of=loss_over_step, frozen=frozen).train(rows, size))


def blocks_in_the_step_loss(bench):
    expect_as_one_batch(bench, Towers, make_rows(13), 11, 2, activation_checkpointing=True)


def only_the_step_loss_trains(bench):
    expect_as_one_batch(bench, Towers, make_rows(14), 7, 2, frozen=["embed", "blocks"])


def one_microbatch_runs_once(bench):
    model = MatchingModel()
    calls = []
    model.embed.register_forward_hook(lambda *unused: calls.append(torch.is_grad_enabled()))
    trainer = bench.trainer(
        make_rows(0, lengths=[5] * 6), model=model, loader={"global_batch_size": 6, "batch_size": 6}
    )
    calls.clear()
    trainer.train()
    bench.expect(calls == [True], f"the passes were {calls}")


def a_step_without_targets(bench):
    rows = make_rows(15)
    for row in rows[5:10]:
        row["labels"] = [-100] * len(row["labels"])
    expect_as_one_batch(bench, MatchingModel, rows, 5, 1)


def scaled_in_half_precision(bench):
    rows = make_rows(21)
    loader = {"global_batch_size": 7}
    trainer = bench.trainer(rows, model=MatchingModel(), loader=loader, use_amp=True, amp_dtype="float16")
    trainer.scaler._init_scale = 256.0  # so that no step is skipped
    trainer.train()
    reference = Reference(build=MatchingModel, loss_of=loss_over_step).train(rows, 7)
    bench.expect_close("loss of step", bench.logged("loss"), reference.losses, tolerance=0.01)
    bench.expect_close("norm of step", bench.logged("grad_norm"), reference.norms, tolerance=0.01)


class Noisy(accel.Model):
    """For given draws and buffers the loss is linear in each weight, so a weight times its gradient sums to it."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(SEED)
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.scale = nn.Parameter(torch.rand(WIDTH))
        self.register_buffer("rows_seen", torch.zeros(()))
        self.register_buffer("steps_seen", torch.zeros(()))

    def forward(self, tokens, labels):
        self.rows_seen += len(tokens)
        hidden = self.embed(tokens[:, 0]) * self.rows_seen.clone()
        return {"features": {"hidden": hidden * torch.rand_like(hidden)}}

    def step_loss(self, features):
        self.steps_seen += 1
        hidden = features["hidden"]
        return {"loss": (hidden * self.scale * torch.rand_like(hidden)).mean()}


class RowCounter(accel.TrainerCallback):
    def on_batch(self, trainer, batch_inputs, batch_outputs, **kwargs):
        self.given = [len(batch["tokens"]) for batch in batch_inputs]
        self.returned = [len(output["features"]["hidden"]) for output in batch_outputs]


def both_passes_agree(bench):
    before = dict(Noisy().named_parameters())
    counter = RowCounter()
    settings = {"optimizer": {"type": "sgd", "lr": 1}, "callbacks": [counter], "loader": {"global_batch_size": 13}}
    # Its count of rows makes it depend on the batching.
    trainer = bench.trainer(make_rows(13), model=Noisy(), whole_step_statistics=False, **settings)
    trainer.train()
    after = trainer.wrapped.full_state_dict()
    (loss,) = bench.logged("loss")
    for name, weight in before.items():
        bench.expect_close(f"{name} times its gradient", (weight * (weight - after[name])).sum(), loss)
    bench.expect_close("steps seen", after["steps_seen"], 1)
    bench.expect_close("rows of the outputs", counter.returned, counter.given)
    if bench.job.rank == 0:
        bench.expect_close("rows seen", after["rows_seen"], sum(counter.given))


CASES = [
    step_loss,
    blocks_in_the_step_loss,
    only_the_step_loss_trains,
    one_microbatch_runs_once,
    a_step_without_targets,
    scaled_in_half_precision,
    both_passes_agree,
]


class PlainDdp(accel.DdpAccelerator):
    def wrap_model(self, model):
        return model, accel.DdpWrappedModel(nn.parallel.DistributedDataParallel(model.to(self.device)))


class BenchOfAny(Bench):
    def accelerator(self):
        return super().accelerator() if isinstance(self.config, str) else self.config(cuda_device=self.job.device)


def run_cases(cases_by_backend, folder, job):
    faults = {}
    for backend, cases in cases_by_backend.items():
        for case in cases:
            name = f"{getattr(backend, '__name__', backend)}-{case.__name__}"
            bench = BenchOfAny(backend, job, folder / name)
            bench.folder.mkdir(exist_ok=True)
            try:
                case(bench)
            except Exception:
                raise RuntimeError(f"{name}: {traceback.format_exc()}") from None
            if bench.faults:
                faults[name] = bench.faults[:2]
    return faults


def test_one_process_trains_as_one_batch(tmp_path):
    assert on_ranks(partial(run_cases, {"torch": CASES}, tmp_path), 1) == [{}]


@pytest.mark.slow
def test_three_ranks_train_as_one_batch(tmp_path):
    """The conformance suite has the plain case on each backend."""
    cases = {
        "torch": [only_the_step_loss_trains, one_microbatch_runs_once, a_step_without_targets, both_passes_agree],
        "torch_fsdp": [blocks_in_the_step_loss, only_the_step_loss_trains, scaled_in_half_precision, both_passes_agree],
        "fairscale_fsdp": [blocks_in_the_step_loss, only_the_step_loss_trains],
    }
    assert on_ranks(partial(run_cases, cases, tmp_path), 3) == [{}] * 3


@pytest.mark.slow
def test_a_backend_that_knows_nothing_of_step_losses_runs_them(tmp_path):
    assert on_ranks(partial(run_cases, {PlainDdp: [both_passes_agree]}, tmp_path)) == [{}] * 2


def matching_config(folder, *args, **kwargs):
    return make_config(folder, *args, model={"type": "matching"}, **kwargs)


@pytest.mark.slow
def test_validation_and_evaluate_take_the_steps_of_training_on_any_layout(tmp_path):
    rows = make_rows(14, seed=3, lengths=[4, 8, 6, 5, 7, 3, 9] * 2)  # two steps of equal weight
    path = write_rows(tmp_path / "validation.jsonl", rows)
    config = matching_config(tmp_path, "torch", 2, num_epochs=1)
    config |= {"validation_data_path": path, "validation_data_loader": {"batch_size": 3}}
    metrics = accel.train(config, tmp_path / "run", include_package=[__name__])

    reference = Reference(build=MatchingModel, loss_of=loss_over_step).train(ROWS, 7)
    assert_as_one_process(tmp_path / "run", reference)
    wanted = (loss_over_step(reference.model, rows[:7]) + loss_over_step(reference.model, rows[7:])).item() / 2
    assert metrics["validation_loss"] == pytest.approx(wanted, abs=1e-5)
    for processes in (1, 3):
        evaluated = evaluate(tmp_path / "run", path, device="cpu", num_processes=processes)
        assert evaluated == pytest.approx({"loss": wanted, "rows": 14, "steps": 2, "pairs": 98}, abs=1e-5)


def test_a_loaded_model_is_as_its_author_wrote_it(tmp_path):
    accel.train(matching_config(tmp_path, max_steps=1), tmp_path / "run")
    plain = MatchingModel()
    plain.load_state_dict(weights(tmp_path / "run"))
    batch = pad(ROWS[:4])
    torch.testing.assert_close(accel.load(tmp_path / "run")(**batch), plain(**batch))


def test_the_dry_run_and_tune_take_a_step_loss(tmp_path):
    config = Config.load(matching_config(tmp_path, "torch", 2, distributed={"device": "cpu"}))
    assert "MatchingModel" in describe_plan(config, 2, 1)
    entry = tune(config, 2, bandwidth=1e9, latency=1e-5)
    assert "log_scale" in [gradient.name for gradient in entry.gradients]


@accel.DdpAccelerator.register("in_parts")
class InParts(accel.TorchDdpAccelerator):
    runs_whole_microbatches = False


def test_a_backend_that_cannot_gather_features_refuses_before_training(tmp_path):
    config = matching_config(tmp_path, "in_parts")
    with pytest.raises(ConfigurationError, match=r"step_loss.*'in_parts'"):
        accel.train(config, tmp_path / "run")
    assert not (tmp_path / "run" / "steps.jsonl").exists()
    with pytest.raises(ConfigurationError, match=r"step_loss.*'in_parts'"):
        describe_plan(Config.load(config), 2, 1)


def train_alone(folder, features, step_loss=lambda features: {"loss": features["x"].mean()}):
    """Two microbatches of two rows and one of one. `features` gets their (rows, width) hidden states."""

    class Given(accel.Model):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(VOCAB, WIDTH)

        def forward(self, tokens, labels):
            return features(self.embed(tokens[:, 0]))

    if step_loss:
        Given.step_loss = staticmethod(step_loss)
    path = write_rows(folder / "rows.jsonl", make_rows(0, lengths=[4] * 5))
    reader = accel.DatasetReader.by_name("rows")()
    loader = accel.DataLoader(reader, path, accel.LoaderSettings(global_batch_size=5, batch_size=2))
    settings = accel.TrainerSettings.from_config({"num_epochs": 1, "enable_default_callbacks": False})
    accel.GradientDescentTrainer(Given(), loader, folder / "run", settings).train()


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (lambda x: {"loss": x.mean()}, "has a step_loss, but forward gave a dict of loss"),
        (lambda x: {"features": x}, "features that are a Tensor"),
        (lambda x: {"features": {"x": x.mean()}}, "'x' is a single number"),
        (lambda x: {"features": {"x": x.T}}, r"'x' has the shape \(10, 2\).* 2 rows"),
        (lambda x: {"features": {"x": x, "ids": ["a"] * len(x)}}, "'ids' must be a dense tensor"),
        (lambda x: {"features": {"x": x} | ({"y": x} if len(x) == 1 else {})}, "Return the same ones"),
        (lambda x: {"features": {"x": x if len(x) == 1 else x[:, None]}}, "Only the lengths of its axes may differ"),
        (lambda x: {"features": {"x": x.detach() if len(x) == 1 else x}}, "has a gradient in one microbatch"),
    ],
)
def test_features_of_the_wrong_form_are_refused(tmp_path, features, message):
    with pytest.raises(ConfigurationError, match=message):
        train_alone(tmp_path, features)


@pytest.mark.parametrize(
    ("step_loss", "message"),
    [
        (None, "Define step_loss"),
        (lambda features: features["x"].mean(), "step_loss must return a dict.* a Tensor"),
        (lambda features: {"loss": features["x"].mean(1)}, r"a loss of shape \(5,\)"),
    ],
)
def test_a_missing_or_wrong_step_loss_is_refused(tmp_path, step_loss, message):
    with pytest.raises(ConfigurationError, match=message):
        train_alone(tmp_path, lambda x: {"features": {"x": x}}, step_loss)


def test_features_beside_a_loss_are_only_an_output_without_a_step_loss(tmp_path):
    train_alone(tmp_path, lambda x: {"loss": x.mean() * 0 + 3, "features": x}, step_loss=None)
    assert logged(tmp_path / "run", "loss") == pytest.approx([3])
