"""Tiny models and data for LoRA and preferences, and plain loops on transformers and peft to compare with."""

import json
import random
from dataclasses import dataclass, field

import peft
import torch
import torch.nn.functional as F
import transformers as hf

import accel

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnopqrs"]
SIZES = {"vocab_size": len(WORDS), "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
LORA = {"r": 2, "alpha": 6}
LEARNING_RATE = 0.3
BETA = 0.2
STEP_ROWS = 5
SEED = 3


def save_models(folder):
    torch.manual_seed(0)
    llama = {**SIZES, "intermediate_size": 24, "initializer_range": 0.2, "bos_token_id": 2, "eos_token_id": 3}
    t5 = {"d_model": 16, "d_kv": 8, "d_ff": 20, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
    models = {
        "llama": hf.LlamaForCausalLM(hf.LlamaConfig(**llama, tie_word_embeddings=True)),
        "gpt2": hf.GPT2LMHeadModel(
            hf.GPT2Config(**SIZES, n_positions=16, initializer_range=0.2, bos_token_id=2, eos_token_id=3)
        ),
        "bert": hf.BertForMaskedLM(hf.BertConfig(**SIZES, intermediate_size=20, initializer_range=0.2)).bfloat16(),
        "t5": hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=len(WORDS), **t5)),
    }
    for name, model in models.items():
        model.save_pretrained(folder / name)
        hf.BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)}).save_pretrained(folder / name)
    return folder


def make_pairs(count=13):
    """A prompt and two answers, each of its own length."""
    draws = random.Random(0)

    def text():
        return [draws.randrange(5, len(WORDS)) for _ in range(draws.randint(2, 5))]

    return [{"prompt": text(), "chosen": text(), "rejected": text()} for _ in range(count)]


PAIRS = make_pairs()


def shifted(prompt, answer):
    return {"tokens": (prompt + answer)[:-1], "labels": [-100] * (len(prompt) - 1) + answer}


class PairsReader(accel.DatasetReader):
    def __init__(self, task):
        super().__init__()
        self.task = task

    def read(self, path):
        for pair in PAIRS:
            sides = {side: shifted(pair["prompt"], pair[side]) for side in ("chosen", "rejected")}
            if self.task == "preference":
                yield {f"{side}_{key}": value for side, fields in sides.items() for key, value in fields.items()}
            else:
                yield sides["chosen"]


@dataclass(frozen=True)
class Case:
    task: str
    lora: dict | None = None
    frozen_dtype: str = "float32"
    trainer: dict = field(default_factory=dict)

    def build(self, base, accelerator=None, **options):
        torch.manual_seed(SEED)
        section = {"type": "huggingface", "model_name": str(base), "task": self.task, "lora": self.lora}
        section |= {"frozen_dtype": self.frozen_dtype, "beta": BETA if self.task == "preference" else None}
        return accel.Model.from_config(section | options, ddp_accelerator=accelerator)

    def train(self, base, folder, backend="torch", **settings):
        accelerator = accel.DdpAccelerator.from_config(two_stages_if_pipeline(backend))
        return train(self.build(base, accelerator), self.task, folder, accelerator, **self.trainer, **settings)


def two_stages_if_pipeline(backend):
    return {"type": backend, "num_stages": 2} if backend == "pipeline" else backend


def train(model, task, folder, accelerator=None, **settings):
    """One epoch of three steps. Returns the trainer."""
    loading = accel.LoaderSettings(global_batch_size=STEP_ROWS, batch_size=2)
    loader = accel.DataLoader(PairsReader(task), __file__, loading)
    section = {"optimizer": {"type": "sgd", "lr": LEARNING_RATE}, "num_epochs": 1, **settings}
    trainer = accel.GradientDescentTrainer(
        model, loader, folder, accel.TrainerSettings.from_config(section), ddp_accelerator=accelerator
    )
    trainer.train()
    return trainer


def losses_of(folder):
    return [json.loads(line)["loss"] for line in (folder / "steps.jsonl").read_text().splitlines()]


def load_plain(base, frozen_dtype="float32"):
    model = hf.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(getattr(torch, frozen_dtype)).float()
    return model


def plain_policy(case, base):
    """With LoRA, its adapters start as those of the `huggingface` model do."""
    if not case.lora:
        return load_plain(base)
    config = peft.LoraConfig(r=LORA["r"], lora_alpha=LORA["alpha"], target_modules="all-linear", task_type="CAUSAL_LM")
    policy = peft.get_peft_model(load_plain(base, case.frozen_dtype), config)
    first = case.build(base).pretrained.state_dict()
    policy.base_model.model.load_state_dict({name: first[name] for name in first if "lora_A" in name}, strict=False)
    return policy


def log_probability(model, prompt, answer):
    logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(answer)), answer].sum()


def margin(policy, reference, pair):
    def reward(side):
        with torch.no_grad():
            expected = log_probability(reference, pair["prompt"], pair[side])
        return BETA * (log_probability(policy, pair["prompt"], pair[side]) - expected)

    return reward("chosen") - reward("rejected")


def plain_loop(case, base, policy=None, reference=None):
    """A row at a time, so with no padding. Returns the losses, and the trained weights by accel's names."""
    policy = policy or plain_policy(case, base)
    reference = reference or load_plain(base, case.frozen_dtype)
    optimizer = torch.optim.SGD(policy.parameters(), lr=LEARNING_RATE)
    losses = []
    for start in range(0, len(PAIRS), STEP_ROWS):
        pairs = PAIRS[start : start + STEP_ROWS]
        if case.task == "preference":
            loss = sum(-F.logsigmoid(margin(policy, reference, pair)) for pair in pairs) / len(pairs)
        else:
            total = sum(log_probability(policy, pair["prompt"], pair["chosen"]) for pair in pairs)
            loss = -total / sum(len(pair["chosen"]) for pair in pairs)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, trained_weights(policy)


def trained_weights(policy):
    parameters = {name: parameter for name, parameter in policy.named_parameters() if parameter.requires_grad}
    return {"pretrained." + name.removeprefix("base_model.model."): p.detach() for name, p in parameters.items()}
