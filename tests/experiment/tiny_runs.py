"""Runs of tiny random models on a vocabulary of a few words, and what transformers makes of their exports."""

import json

import torch
import transformers as hf

import accel
from accel.commands import main
from tests.models.architectures import AUTO_CLASSES, tiny_options

WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] user assistant the a film plot was good great bad dull ##s .".split()  # noqa: SIM905
TEXTS = [
    f"{article} {noun} was {verdict}" + " ." * (len(verdict) - 3)
    for article in ("the", "a")
    for noun in ("film", "plots")
    for verdict in ("good", "great", "bad")
]
CHAT_TEMPLATE = (
    "{% for message in messages %}[CLS] {{ message.role }} {{ message.content }} [SEP] {% endfor %}"
    "{% if add_generation_prompt %}[CLS] assistant {% endif %}"
)
CHATS = [[{"role": "user", "content": text}, {"role": "assistant", "content": text.split()[3]}] for text in TEXTS]
END = WORDS.index("[SEP]")


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def read_records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def config_for(folder, model, reader, records):
    return {
        "dataset_reader": reader,
        "train_data_path": write_records(folder / "train.jsonl", records),
        "model": model,
        "data_loader": {"global_batch_size": 6, "batch_size": 3},
        "trainer": {"optimizer": {"type": "sgd", "lr": 0.02}, "max_steps": 3, "enable_default_callbacks": False},
    }


def huggingface_config(folder, model_type, task, reader, records, **model):
    base = folder / "base"
    special = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": END}
    if task == "seq2seq":
        special |= {"decoder_start_token_id": 0, "init_std": 0.7}  # or every source would get the same answer
    options = tiny_options(model_type, vocab_size=len(WORDS), **special)
    torch.manual_seed(0)
    auto_class = AUTO_CLASSES["masked_lm" if model_type == "bert" else task]
    auto_class.from_config(hf.AutoConfig.for_model(model_type, **options)).save_pretrained(base)
    tokenizer = hf.BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)}, eos_token="[SEP]")
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(base)

    reader = {"tokenizer": {"type": "huggingface", "model_name": str(base)}, "sequence_length": 32, **reader}
    model = {"type": "huggingface", "model_name": str(base), "task": task, "dropout": 0, **model}
    return config_for(folder, model, reader, records)


def exported(run, task):
    """The model and the tokenizer, as transformers loads them."""
    export = run.with_name(f"{run.name}-export")
    assert main(["consolidate", str(run), "--output", str(export)]) == 0
    return AUTO_CLASSES[task].from_pretrained(export).requires_grad_(False), hf.AutoTokenizer.from_pretrained(export)


def train_and_export(folder, model_type, task, reader, records, **model):
    accel.train(huggingface_config(folder, model_type, task, reader, records, **model), folder / "run")
    return exported(folder / "run", task)


def greedy(model, tokenizer, ids, max_new_tokens):
    """transformers' answer to one prompt, alone in its batch."""
    tokens = torch.tensor([ids])
    output = model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=max_new_tokens)[0]
    return tokenizer.decode(output[1 if model.config.is_encoder_decoder else len(ids) :], skip_special_tokens=True)


def greedy_reply(model, tokenizer, messages, max_new_tokens):
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    return greedy(model, tokenizer, ids, max_new_tokens)
