"""Runs of a few steps in the working directory, on a tiny `./base` or on a model of the test's own."""

import json
import random
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

import accel
from tests.models.architectures import tiny_options
from tests.support import logged, write_rows

VOCABULARY = ["<s>", "<pad>", "</s>", "<unk>", "user", "assistant", *(f"t{number}" for number in range(34))]
TEMPLATE = (
    "{% for turn in messages %}<s> {{ turn.role }} {{ turn.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}<s> assistant{% endif %}"
)
READERS = {
    "causal_lm": "chat",
    "preference": "preferences",
    "embedding": "text_pairs",
    "seq2seq": "text_pairs",
    "sequence_classification": "labelled_text",
}


def tokenizer(vocabulary=VOCABULARY, template=TEMPLATE):
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(vocabulary)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **special)


def save_base(model_type="llama", auto=hf.AutoModelForCausalLM, **options):
    torch.manual_seed(0)
    model = auto.from_config(hf.AutoConfig.for_model(model_type, **tiny_options(model_type, **options))).eval()
    model.save_pretrained("base")
    tokenizer().save_pretrained("base")
    return model


def text(length, seed=0):
    return " ".join(random.Random(f"{length} {seed}").choices(VOCABULARY[6:], k=length))


def chat(question, answer):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


TEXTS = [text(length) for length in (3, 27, 6, 14)]
CHATS = [chat(text(2, seed), answer) for seed, answer in enumerate(TEXTS)]
LABELLED = [{"text": each, "label": "xy"[number % 2]} for number, each in enumerate(TEXTS)]
PAIRS = [{"source": each, "target": text(4, seed)} for seed, each in enumerate(TEXTS)]
PREFERENCES = [{"prompt": "t1 t2", "chosen": pair["source"], "rejected": pair["target"]} for pair in PAIRS]


def tuning(task, records, reader=None, model=None, **trainer):
    """One step over all four records, which moves no weight unless `trainer` says so."""
    own = {"type": "huggingface", "model_name": "./base"}
    return {
        "dataset_reader": {"type": READERS[task], "tokenizer": own, **(reader or {})},
        "train_data_path": write_rows(Path(f"{task}.jsonl"), records),
        "model": {**own, "task": task, **(model or {})},
        "data_loader": {"global_batch_size": 4},
        "trainer": {"optimizer": {"type": "sgd", "lr": 0.0}, "max_steps": 1, **trainer},
    }


LEARNING = {"optimizer": {"type": "sgd", "lr": 0.3}, "max_steps": 3}


def figures(config, run="run", overrides=None, **options):
    """The loss and the gradient's norm of each step."""
    accel.train(config, run, overrides, **options)
    return logged(Path(run), "loss") + logged(Path(run), "grad_norm")


def predictions(run, data, **options):
    output = Path(f"predictions-{len(list(Path().iterdir()))}.jsonl")
    accel.predict(run, data, output, **options)
    return [json.loads(line) for line in output.read_text().splitlines()]


def chat_loss(model, records=CHATS):
    """By transformers, with each chat alone."""
    total = targets = 0
    for record in records:
        question, answer = (turn["content"] for turn in record["messages"])
        prompt, reply = (
            [VOCABULARY.index(word) for word in part.split()]
            for part in (f"<s> user {question} </s> <s> assistant", f"{answer} </s>")
        )
        logits = model(torch.tensor([prompt + reply[:-1]])).logits[0, len(prompt) - 1 :]
        total = total + F.cross_entropy(logits, torch.tensor(reply), reduction="sum")
        targets += len(reply)
    return total / targets


@accel.DatasetReader.register("points")
class Points(accel.DatasetReader):
    def read(self, path):
        return map(json.loads, Path(path).read_text().splitlines())


def points(count=12, lengths=(3,)):
    draws = random.Random(1)
    rows = ([draws.gauss(0, 1) for _ in range(lengths[number % len(lengths)])] for number in range(count))
    return [{"x": x, "y": x[0] + draws.gauss(0, 0.1)} for x in rows]


@accel.Model.register("regressor")
class Regressor(accel.Model):
    """Each `habit` is a way in which a row's result could depend on its batch."""

    def __init__(self, habit: str = "", width: int = 6):
        super().__init__()
        self.habit = habit
        self.inner = torch.nn.Linear(3, width)
        self.outer = torch.nn.Linear(width, 1)
        if habit == "spectral_norm":
            torch.nn.utils.parametrizations.spectral_norm(self.inner)
        self.norm = torch.nn.BatchNorm1d(width) if habit == "batch_norm" else torch.nn.Identity()
        self.recurrent = torch.nn.GRU(width, width, 2, dropout=0.5) if habit == "recurrent_dropout" else None
        self.seldom = torch.nn.Linear(width, 1) if habit == "seldom_used" else None
        self.register_buffer("average", torch.zeros(width))

    def forward(self, x, y):
        hidden = self.norm(self.inner(x[:, :3]))
        if self.habit == "mean_over_padding":
            hidden = hidden + x.mean(1, keepdim=True)
        elif self.habit == "centres_batch":
            hidden = hidden - hidden.mean(0)
        elif self.habit == "moving_average":
            self.average.lerp_(hidden.detach().mean(0), 0.5)
            hidden = hidden - self.average.clone()
        elif self.habit == "noise":
            hidden = hidden + torch.randn_like(hidden) + torch.rand(len(x), 1, device=x.device)
        elif self.habit == "python_noise":
            hidden = hidden * random.uniform(0.5, 2)
        elif self.habit == "mixup":
            hidden = hidden + hidden[torch.randperm(len(hidden))].roll(1, 0)
        elif self.recurrent:
            hidden = self.recurrent(hidden[None])[0][0]
        scores = self.outer(hidden.tanh()).float().squeeze(1)
        if self.seldom and (y > 5).any():
            scores = scores + (y > 5) * self.seldom(hidden).squeeze(1)
        return {"loss": F.mse_loss(scores, y), "prediction": scores}


def regression(habit="", rows=None, **trainer):
    return {
        "dataset_reader": "points",
        "train_data_path": write_rows(Path("points.jsonl"), rows or points()),
        "model": {"type": "regressor", "habit": habit},
        "data_loader": {"global_batch_size": 4},
        "trainer": {"optimizer": {"type": "sgd", "lr": 0.1}, "num_epochs": 1, **trainer},
    }


def on(backend, processes=2):
    return {"distributed": {"ddp_accelerator": backend, "num_processes": processes, "timeout": 60}}
