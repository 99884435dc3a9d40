"""Tiny chat models and data for reward models and distillation, and a comparison with a plain loop."""

import json
import random

import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

import accel
from accel.common.ranks import Ranks
from tests.support import logged, write_rows

LETTERS = list("abcdefghijklmnopqrst")
WORDS = ["<unk>", "<pad>", "<end>", "<user>", "<assistant>", ".", *LETTERS]
# Like most, it writes something after the token that ends a turn.
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end> . {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)
STEP_ROWS = 4
RATE = 0.1
SEED = 3
LORA = {"r": 2, "alpha": 6}


def save_tokenizer(folder, words=WORDS):
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"unk_token": "<unk>", "pad_token": "<pad>", "eos_token": "<end>", "extra_special_tokens": WORDS[3:5]}
    hf.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **special).save_pretrained(folder)


def save_model(folder, model_type="llama", seed=0, **options):
    """Collective. The config pads with the end token, and the tokenizer with another."""
    sizes = {"vocab_size": len(WORDS), "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"num_key_value_heads": 2, "intermediate_size": 24, "initializer_range": 0.2}
    config = hf.AutoConfig.for_model(model_type, **sizes | {"pad_token_id": 2, "eos_token_id": 2} | options)
    config.bos_token_id = None
    if Ranks().rank == 0:
        torch.manual_seed(seed)
        model = hf.AutoModelForCausalLM.from_config(config)
        model.get_input_embeddings().weight.data[2].normal_(std=0.2)  # at zero, it would count as not learnt
        model.save_pretrained(folder)
        save_tokenizer(folder)
    Ranks().barrier()
    return str(folder)


def make_pairs(count=7):
    """Some prompts are longer than the trial batches at start-up."""
    draws = random.Random(0)

    def text(most):
        return " ".join(draws.choices(LETTERS, k=draws.randint(most // 2, most)))

    return [
        {"prompt": "a " * 50 * (row < 2) + text(40), "chosen": text(4), "rejected": text(6)} for row in range(count)
    ]


PAIRS = make_pairs()


def chat_of(pair, side="chosen"):
    return [{"role": "user", "content": pair["prompt"]}, {"role": "assistant", "content": pair[side]}]


def config_of(folder, reader, name, model, records=PAIRS, **trainer):
    tokenizer = {"type": "huggingface", "model_name": name}
    return {
        "random_seed": SEED,
        "dataset_reader": {"type": reader, "tokenizer": tokenizer, "sequence_length": 128},
        "train_data_path": write_rows(folder / f"data-{Ranks().rank}.jsonl", records),
        "model": {"type": "huggingface", "model_name": name, **model},
        "data_loader": {"global_batch_size": STEP_ROWS, "batch_size": 2},
        "trainer": {"optimizer": {"type": "sgd", "lr": RATE}, "num_epochs": 1, **trainer},
    }


def build(config, accelerator=None):
    reader = accel.DatasetReader.from_config(config["dataset_reader"])
    reader.set_task(config["model"]["task"])
    torch.manual_seed(SEED)
    return reader, accel.Model.from_config(config["model"], dataset_reader=reader, ddp_accelerator=accelerator)


def train_on(backend, config, run, **settings):
    """Train on the ranks that are running already, and return the trainer."""
    accelerator = accel.DdpAccelerator.from_config(backend)
    reader, model = build(config, accelerator)
    loading = accel.LoaderSettings.from_config(config["data_loader"])
    loader = accel.DataLoader(reader, config["train_data_path"], loading)
    training = accel.TrainerSettings.from_config(config["trainer"] | settings)
    trainer = accel.GradientDescentTrainer(model, loader, run, training, ddp_accelerator=accelerator)
    trainer.train()
    Ranks().barrier()
    return trainer


def assert_as_plain_loop(run, weights, plain, losses_of, records=PAIRS):
    """Train `plain` a record at a time. With SGD, the same `weights` mean the same gradients."""
    trained = {name: weight for name, weight in plain.named_parameters() if weight.requires_grad}
    optimizer = torch.optim.SGD(trained.values(), lr=RATE)
    losses = []
    for start in range(0, len(records), STEP_ROWS):
        loss = torch.cat([losses_of(record) for record in records[start : start + STEP_ROWS]]).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert logged(run, "loss") == pytest.approx(losses, abs=1e-5)
    torch.testing.assert_close({name: weights[f"pretrained.{name}"] for name in trained}, trained, atol=1e-5, rtol=1e-4)


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
