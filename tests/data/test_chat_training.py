import json
from functools import partial

import pytest
import torch
import transformers as hf

import accel
from tests.data.chat_styles import TEMPLATES, reader_config, save_tokenizer, turns, write_records
from tests.support import BACKENDS, logged, on_ranks, weights

pytestmark = pytest.mark.slow

CHATS = [
    turns("what " * size, "green " * (5 - size) + "kettle", "why", "a")[: 2 + size % 2 * 2] for size in range(1, 6)
]
RATE = 0.1
STEPS = 3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny model, whose own template is not the one that it is trained with."""
    folder = tmp_path_factory.mktemp("chat-model")
    tokenizer = save_tokenizer(folder / "model", TEMPLATES["llama2"])
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = hf.LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.2, bos_token_id=0, eos_token_id=1, **sizes)
    hf.LlamaForCausalLM(config).save_pretrained(folder / "model")
    write_records(folder / "chats.jsonl", [{"messages": chat} for chat in CHATS])
    return folder


def make_config(folder, **trainer):
    return {
        "dataset_reader": reader_config(folder / "model", chat_template=TEMPLATES["gemma"]),
        "train_data_path": str(folder / "chats.jsonl"),
        "model": {"type": "huggingface", "model_name": str(folder / "model"), "task": "causal_lm"},
        "data_loader": {"global_batch_size": len(CHATS), "batch_size": 2},
        "trainer": {"optimizer": {"type": "sgd", "lr": RATE}, "num_epochs": STEPS, **trainer},
    }


def written_out(folder):
    """The chats in the style of Gemma, without any template, and with labels as transformers takes them."""
    tokenizer = hf.AutoTokenizer.from_pretrained(folder / "model")
    rows = []
    for chat in CHATS:
        ids = []
        labels = []
        for place, (question, answer) in enumerate(zip(chat[::2], chat[1::2], strict=True)):
            lead = "\n" if place else "<s>"
            asked = f"{lead}<|open|>user\n{question['content'].strip()}<|close|>\n<|open|>model\n"
            context = tokenizer.encode(asked, add_special_tokens=False)
            targets = tokenizer.encode(answer["content"] + "<|close|>", add_special_tokens=False)
            ids += context + targets
            labels += [-100] * len(context) + targets
        rows.append({"input_ids": ids, "labels": labels})
    return rows


def train_on_each_backend(folder, runs, job):
    for backend in BACKENDS:
        distributed = {"ddp_accelerator": backend, "device": job.device.type}
        accel.train(make_config(folder) | {"distributed": distributed}, runs / backend)


def test_chat_matches_a_plain_loop_on_every_backend(tmp_path, folder):
    model = hf.AutoModelForCausalLM.from_pretrained(folder / "model")
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    rows = written_out(folder)
    ids = pad([torch.tensor(row["input_ids"]) for row in rows])
    labels = pad([torch.tensor(row["labels"]) for row in rows], padding_value=-100)
    losses = []
    for _ in range(STEPS):
        loss = model(ids, labels=labels).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    on_ranks(partial(train_on_each_backend, folder, tmp_path))
    wanted = {f"pretrained.{name}": value for name, value in model.state_dict().items()}
    for backend in BACKENDS:
        assert json.loads((tmp_path / backend / "metrics.json").read_text())["world_size"] == 2
        assert logged(tmp_path / backend, "loss") == pytest.approx(losses, abs=1e-5), backend
        torch.testing.assert_close(weights(tmp_path / backend), wanted, atol=1e-5, rtol=1e-5)


def test_first_loss_matches_trl(tmp_path, folder):
    trl = pytest.importorskip("trl")
    datasets = pytest.importorskip("datasets")
    rows = [
        {"input_ids": row["input_ids"], "completion_mask": [int(label != -100) for label in row["labels"]]}
        for row in written_out(folder)
    ]
    settings = trl.SFTConfig(
        output_dir=str(tmp_path / "trl"),
        max_steps=1,
        per_device_train_batch_size=len(CHATS),
        completion_only_loss=True,
        use_cpu=True,
        bf16=False,
        report_to=[],
        save_strategy="no",
    )
    peer = trl.SFTTrainer(
        hf.AutoModelForCausalLM.from_pretrained(folder / "model"),
        settings,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=hf.AutoTokenizer.from_pretrained(folder / "model"),
    )
    accel.train(make_config(folder, num_epochs=1), tmp_path / "run")
    assert logged(tmp_path / "run", "loss") == pytest.approx([peer.train().training_loss], abs=1e-5)


def test_export_keeps_the_template_and_stops_at_the_end_of_a_turn(tmp_path, folder, cli):
    accel.train(make_config(folder, num_epochs=60, optimizer={"type": "adam", "lr": 0.02}), tmp_path / "run")
    assert cli("consolidate", tmp_path / "run", "--output", tmp_path / "out")[0] == 0
    tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.chat_template == TEMPLATES["gemma"]

    question, answer = CHATS[3]
    inputs = tokenizer.apply_chat_template([question], add_generation_prompt=True, return_tensors="pt")
    generated = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out").generate(**inputs, max_new_tokens=30)
    assert tokenizer.decode(generated[0, inputs["input_ids"].shape[1] :]) == answer["content"] + "<|close|>"

    assert cli("predict", tmp_path / "run", folder / "chats.jsonl", "--output", tmp_path / "answers.jsonl")[0] == 0
    lines = (tmp_path / "answers.jsonl").read_text().splitlines()
    assert json.loads(lines[3])["prediction"] == answer["content"]


def test_a_resume_keeps_its_template_when_the_file_is_edited(folder, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text(TEMPLATES["gemma"])
    config = make_config(folder)
    config["dataset_reader"]["chat_template"] = str(template)
    accel.train(config, tmp_path / "run", {"trainer.max_steps": 1})
    accel.train(config, tmp_path / "unbroken", {"trainer.max_steps": 2})
    template.write_text(TEMPLATES["llama3"])
    accel.train(config, tmp_path / "run", {"trainer.max_steps": 2}, recover=True)
    assert logged(tmp_path / "run", "loss") == logged(tmp_path / "unbroken", "loss")
