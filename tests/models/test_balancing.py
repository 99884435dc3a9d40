"""The balancing loss of a mixture of experts, against transformers' own on one padded batch with a mask."""

import logging
from functools import partial

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import accel
from accel.data.collation import collate
from accel.testing.bench import Bench
from tests.models.architectures import Architecture
from tests.support import on_ranks

BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
MIXTRAL = Architecture("mixtral", "causal_lm", BALANCED | {"sliding_window": None})
OTHERS = [
    *(
        Architecture(name, "causal_lm", BALANCED)
        for name in ("qwen2_moe", "qwen3_moe", "olmoe", "gpt_oss", "granitemoe")
    ),
    Architecture("jetmoe", "causal_lm", {"output_router_logits": True, "aux_loss_coef": 0.5, "kv_channels": 8}),
]
# With room for every token, its experts take the same ones from any batch.
_NLLB = {"encoder_sparse_step": 1, "decoder_sparse_step": 2, "expert_capacity": 1000, "second_expert_policy": "all"}
_NO_NOISE = dict.fromkeys(
    ["dropout", "attention_dropout", "moe_token_dropout", "encoder_layerdrop", "decoder_layerdrop"], 0.0
)
NLLB = Architecture("nllb-moe", "seq2seq", BALANCED | _NLLB | _NO_NOISE)


def chat_rows():
    """Three of the five begin alike, and only the ends of all are targets."""
    generator = torch.Generator().manual_seed(2)
    words = lambda count: torch.randint(5, 40, [count], generator=generator).tolist()  # noqa: E731
    prefix = words(36)
    texts = [prefix + words(5), words(9), prefix + words(3), prefix + words(8), words(6)]
    return [{"tokens": ids[:-1], "labels": [-100] * (len(ids) - 4) + ids[-3:]} for ids in texts]


def transformers_step(architecture, folder, rows):
    """The loss, and the weights after a step of gradient descent at a rate of 1."""
    model = architecture.load(folder)
    tokens, labels, mask = (
        pad_sequence([torch.tensor(part(row)) for row in rows], True, fill)
        for part, fill in [
            (lambda row: row["tokens"], 1),
            (lambda row: row["labels"], -100),
            (lambda row: [1] * len(row["tokens"]), 0),
        ]
    )
    is_causal = architecture.task == "causal_lm"
    more = {"shift_labels": labels} if is_causal else {"decoder_attention_mask": (labels != -100).long()}
    loss = model(input_ids=tokens, attention_mask=mask, labels=labels, use_cache=False, **more).loss
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    return loss.item(), {f"pretrained.{name}": value for name, value in model.state_dict().items()}


def train(bench, architecture, folder, rows, packing="auto", batch_size=2, **settings):
    model = accel.Model.by_name("huggingface")(str(folder), architecture.task, packing=packing)
    loader = {"global_batch_size": len(rows), "batch_size": batch_size}
    settings |= {"optimizer": {"type": "sgd", "lr": 1}, "checkpointer": None}
    trainer = bench.trainer(rows, model=model, loader=loader, **settings)
    trainer.train()
    return trainer


def expect_as_transformers(bench, architecture, folder, rows, **options):
    trainer = train(bench, architecture, folder, rows, **options)
    loss, weights = transformers_step(architecture, folder, rows)
    bench.expect_close("loss", bench.logged("loss"), [loss])
    bench.expect_close("weights", trainer.wrapped.full_state_dict(), weights)
    return trainer


@pytest.fixture
def bench(tmp_path):
    job = type("Alone", (), {"rank": 0, "local_rank": 0, "world_size": 1, "device": torch.device("cpu")})
    bench = Bench("torch", job, tmp_path)
    yield bench
    assert bench.faults == []


def saved(architecture, folder):
    architecture.save(folder / "model")
    return folder / "model"


@pytest.mark.parametrize("packing", [False, True])
def test_a_shared_token_counts_once_for_each_row(bench, caplog, packing):
    rows = chat_rows()
    trainer = expect_as_transformers(bench, MIXTRAL, saved(MIXTRAL, bench.folder), rows, packing=packing, batch_size=4)
    assert "auxiliary" not in caplog.text
    if packing:
        alike = trainer.data_loader.reader.collate([rows[0], rows[2]])
        assert len(trainer.model.pack_microbatch(alike)["packed"]["joined"]["tokens"]["places"]) < 50


def test_tokens_of_a_mask_count_also_without_a_target_after_them(bench):
    rows = [row | {"mask": [1] * len(row["tokens"])} for row in chat_rows()]
    rows[0]["labels"][-2:] = [-100] * 2
    rows[1]["labels"] = [-100] * len(rows[1]["labels"])
    expect_as_transformers(bench, MIXTRAL, saved(MIXTRAL, bench.folder), rows, packing=True)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", OTHERS, ids=lambda entry: entry.model_type)
def test_other_families(bench, caplog, architecture):
    expect_as_transformers(bench, architecture, saved(architecture, bench.folder), chat_rows())
    assert "auxiliary" not in caplog.text


@pytest.mark.slow
def test_an_encoder_and_a_decoder(bench, caplog):
    expect_as_transformers(bench, NLLB, saved(NLLB, bench.folder), NLLB.rows())
    assert "capacity" in caplog.text and "auxiliary" not in caplog.text


@pytest.mark.slow
def test_with_another_kind_of_auxiliary_loss_each_row_goes_alone(tmp_path):
    switch = Architecture("switch_transformers", "seq2seq", {"output_router_logits": True})
    model = accel.Model.by_name("huggingface")(str(saved(switch, tmp_path)), "seq2seq")
    model.offer_step_loss(True)
    assert not model.has_step_loss
    assert model.find_batch_dependence({}) == (0, "its auxiliary loss is over a whole batch")


def test_a_loop_of_ones_own_gets_the_balance_of_its_batch(tmp_path):
    folder = saved(MIXTRAL, tmp_path)
    model = accel.Model.by_name("huggingface")(str(folder), "causal_lm")
    assert model.has_step_loss  # validation's steps are settled by this, before a trainer has made its offer
    loss = model(**collate(chat_rows()))["loss"]
    assert loss.item() == pytest.approx(transformers_step(MIXTRAL, folder, chat_rows())[0], rel=1e-5)


def loss_row_by_row(folder, rows):
    return sum(transformers_step(MIXTRAL, folder, [row])[0] for row in rows) / len(rows)


@pytest.mark.parametrize("backend", ["torch", pytest.param("pipeline", marks=pytest.mark.slow)])
def test_each_microbatch_is_balanced_on_its_own_if_that_is_asked_for(bench, backend):
    bench.config = backend
    folder = saved(MIXTRAL, bench.folder)
    rows = chat_rows()[:2]
    train(bench, MIXTRAL, folder, rows, batch_size=1, whole_step_statistics=False)
    assert bench.logged("loss") == pytest.approx([loss_row_by_row(folder, rows)], rel=1e-5)


def on_each_backend(backends, folder, job):
    logging.getLogger("accel").setLevel(logging.ERROR)
    faults = []
    for number, backend in enumerate(backends):
        bench = Bench(backend, job, folder / str(number))
        bench.folder.mkdir(exist_ok=True)
        expect_as_transformers(bench, MIXTRAL, folder / "model", chat_rows(), activation_checkpointing=True)
        faults += [(backend, fault) for fault in bench.faults[:2]]
    return faults


@pytest.mark.slow
def test_on_two_ranks(tmp_path):
    saved(MIXTRAL, tmp_path)
    backends = ["torch_fsdp", "fairscale_fsdp", "pipeline", {"type": "mesh", "context_parallel": 2}]
    assert on_ranks(partial(on_each_backend, backends, tmp_path)) == [[], []]
