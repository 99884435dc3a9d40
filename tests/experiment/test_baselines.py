"""`evaluate`, `predict` and `load` on a config, before any training, and on a checkpoint."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
import transformers as hf

import accel
from accel.common.ranks import Ranks
from accel.testing.task import Reference, make_rows, pad
from tests.experiment.test_predict import LABELLED
from tests.experiment.tiny_runs import CHATS, TEXTS, exported, greedy_reply, huggingface_config, read_records
from tests.groups import RankGroup
from tests.support import DEVICE, ROWS, TWO_RANK_LAYOUTS, make_config, write_rows

on_two = RankGroup(2)

HELD_OUT = make_rows(9, seed=1)
CHAT_RECORDS = [{"messages": chat} for chat in CHATS]


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_a_config_gives_the_loss_and_the_answers_of_its_base_and_writes_nothing(tmp_path, cli):
    pytest.importorskip("peft")
    config = huggingface_config(tmp_path, "llama", "causal_lm", {"type": "chat"}, CHAT_RECORDS, lora={"r": 2})
    (path := tmp_path / "config.jsonnet").write_text(json.dumps(config))
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base").requires_grad_(False)
    tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path / "base")
    rows = [torch.tensor(tokenizer.apply_chat_template(chat)["input_ids"]) for chat in CHATS]
    # An answer is one word, and the end of its turn.
    loss = torch.stack([F.cross_entropy(model(row[None]).logits[0, -3:-1], row[-2:]) for row in rows]).mean()

    before = files_in(tmp_path)
    status, out, err = cli("evaluate", path, tmp_path / "train.jsonl", "--device", DEVICE)
    assert status == 0, err
    assert json.loads(out)["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert files_in(tmp_path) == before

    accel.predict(config, tmp_path / "train.jsonl", tmp_path / "out.jsonl", max_new_tokens=3, device=DEVICE)
    answers = [greedy_reply(model, tokenizer, chat[:1], 3) for chat in CHATS]
    found = [line["prediction"].split() for line in read_records(tmp_path / "out.jsonl")]
    assert [" ".join(word for word in words if word not in tokenizer.all_special_tokens) for words in found] == answers


@on_two.tests({name: {"backend": TWO_RANK_LAYOUTS[name]} for name in ("torch_fsdp", "pipeline")})
def test_configs_and_checkpoints_score_as_a_plain_loops_weights(job, folder, backend):
    config = Ranks().on_first(lambda: make_config(folder, processes=2))
    data = Ranks().on_first(lambda: write_rows(folder / "held_out.jsonl", HELD_OUT))

    def assert_scores(source, epochs, overrides=None):
        metrics = accel.evaluate(source, data, overrides, DEVICE, accelerator=backend)
        assert metrics == pytest.approx(Reference().train(ROWS, 7, epochs).metrics(HELD_OUT), abs=1e-5)

    assert_scores(config, epochs=0)
    accel.train(config, folder / "run")
    first = folder / "run" / "checkpoints" / "step-00000004"
    assert_scores(first, epochs=1)
    assert_scores(first.parent, epochs=2)
    assert_scores(config, epochs=1, overrides={"trainer.initial_weights": str(first)})


@on_two.test
def test_a_new_head_is_the_one_that_training_starts_from(job, folder):
    reader = {"type": "labelled_text"}
    config = Ranks().on_first(lambda: huggingface_config(folder, "bert", "sequence_classification", reader, LABELLED))
    accel.train(config, folder / "run", {"trainer.optimizer.lr": 1e-20, "distributed": {"device": DEVICE}})
    for backend in ("torch", "torch_fsdp"):
        accel.predict(config, folder / "train.jsonl", folder / f"{backend}.jsonl", device=DEVICE, accelerator=backend)
    if job.rank == 0:
        model, tokenizer = exported(folder / "run", "sequence_classification")
        shares = [model(**tokenizer(text, return_tensors="pt")).logits[0].softmax(-1)[0].item() for text in TEXTS]
        for backend in ("torch", "torch_fsdp"):
            lines = read_records(folder / f"{backend}.jsonl")
            assert [line["probabilities"]["fine"] for line in lines] == pytest.approx(shares, abs=1e-6)


@accel.Model.register("reads_padding")
class ReadsPadding(accel.Model):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(19, 19)

    def loss_weight(self, batch):
        return len(batch["tokens"])

    def forward(self, tokens, labels):
        return {"loss": F.cross_entropy(self.embed(tokens).mean(1), labels[:, 0])}


def test_an_untrained_model_that_reads_padding_gets_each_row_alone(tmp_path):
    config = make_config(tmp_path, model={"type": "reads_padding"}, loader={"batch_size": 7})
    model = accel.load(config)
    loss = sum(model(**pad([row]))["loss"].item() for row in ROWS) / len(ROWS)
    assert accel.evaluate(config, config["train_data_path"], device=DEVICE)["loss"] == pytest.approx(loss, rel=1e-5)


def test_what_is_neither_a_run_nor_a_config_is_refused(tmp_path, cli):
    config = make_config(tmp_path, max_steps=1)
    accel.train(config, tmp_path / "run")
    shutil.copytree(tmp_path / "run" / "checkpoints" / "step-00000001", tmp_path / "copy")
    shutil.copy(tmp_path / "run" / "best.safetensors", tmp_path)
    (tmp_path / "run" / "checkpoints" / "step-00000001" / "rank-00000.safetensors").write_bytes(b"")
    for source, message in {
        "copy": "-o trainer.initial_weights=PATH",
        "best.safetensors": "-o trainer.initial_weights=PATH",
        "rum": "no such file or folder. Did you mean 'run'?",
        "run/checkpoints/step-00000001": "is truncated",
        "train.jsonl": "train.jsonl",
    }.items():
        status, _, err = cli("evaluate", tmp_path / source, config["train_data_path"])
        assert status == 2 and message in err, err
