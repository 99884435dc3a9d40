"""Chat and DPO, whole and with LoRA, against transformers' Trainer with its padding-free batches.

The Llama and the precision are those of `speed`. Tokens are random, and all count, shared or not.
"""

import copy
import tempfile
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
import transformers

import accel
from accel.common import devices
from accel.data.collation import IGNORED_LABEL
from benchmarks.gpu import contenders, speed
from benchmarks.gpu.checks import Line

LORA = {"r": 16, "alpha": 32}
BETA = 0.1


@dataclass(frozen=True)
class Chats:
    name: str
    llama: dict
    device: torch.device
    system_tokens: int
    median_tokens: int
    """Of a question, and of an answer."""
    step_rows: int
    batch_size: int
    """The Trainer's. accel chooses its own microbatches."""
    answers: int = 1
    """2 for DPO."""
    has_lora: bool = False
    warm_up_steps: int = 3
    timed_steps: int = 8

    def config(self):
        return transformers.LlamaConfig(**self.llama, max_position_embeddings=4096, use_cache=False)

    def rows(self):
        """Each is a list of texts with the same prompt. Labels are not shifted."""
        generator = np.random.RandomState(0)

        def draw(count=None):
            usual = self.median_tokens
            count = count or int(np.clip(generator.lognormal(np.log(usual), 0.8), 2, 8 * usual))
            return generator.randint(1, self.llama["vocab_size"], count).tolist()

        def text(prompt, answer):
            return {"input_ids": prompt + answer, "labels": [IGNORED_LABEL] * len(prompt) + answer}

        system = draw(self.system_tokens)
        prompts = [system + draw() for _ in range(self.step_rows * (self.warm_up_steps + self.timed_steps))]
        return [[text(prompt, draw()) for _ in range(self.answers)] for prompt in prompts]

    def timed_tokens(self):
        timed = self.rows()[self.step_rows * self.warm_up_steps :]
        return sum(len(text["input_ids"]) for row in timed for text in row)


class _Reader(accel.DatasetReader):
    def __init__(self, work):
        super().__init__()
        self.rows = work.rows()
        self.sides = ("chosen_", "rejected_") if work.answers == 2 else ("",)

    def read(self, path):
        for row in self.rows:
            instance = {}
            for side, text in zip(self.sides, row, strict=True):
                instance[f"{side}tokens"] = torch.tensor(text["input_ids"][:-1])
                instance[f"{side}labels"] = torch.tensor(text["labels"][1:])
            yield instance

    def length(self, instance):
        return sum(len(instance[f"{side}tokens"]) for side in self.sides)


def accel_trainer(work):
    options = {"task": "preference" if work.answers == 2 else "causal_lm", "lora": LORA if work.has_lora else None}
    return work.timed_tokens() / contenders.time_accel(work, _Reader(work), options, batch_size=None)


class _Clock(transformers.TrainerCallback):
    def __init__(self, work):
        self.work = work

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.work.warm_up_steps:
            self.start = contenders.now(self.work.device)
        if state.global_step == state.max_steps:
            self.seconds = contenders.now(self.work.device) - self.start


class _DpoTrainer(transformers.Trainer):
    """The texts of a batch are joined, each chosen one before its rejected one."""

    reference = None

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")[0, 1:]
        text_of_token = inputs.pop("seq_idx")[0, 1:].long()

        def scores(scorer):
            return -F.cross_entropy(scorer(**inputs).logits[0, :-1].float(), labels, reduction="none")

        with torch.no_grad(), self.accelerator.autocast():
            if self.reference is None:
                with self.model.disable_adapter():
                    reference_scores = scores(self.model)
            else:
                reference_scores = scores(self.reference)
        texts = 2 * self.args.per_device_train_batch_size
        rewards = reference_scores.new_zeros(texts).index_add(0, text_of_token, scores(model) - reference_scores)
        return -F.logsigmoid(BETA * (rewards[0::2] - rewards[1::2])).mean()


def padding_free_trainer(work, attention):
    model = contenders.build_llama(work)
    model.set_attn_implementation(attention)
    is_dpo = work.answers == 2
    reference = copy.deepcopy(model).eval() if is_dpo and not work.has_lora else None
    if work.has_lora:
        import peft

        adapters = peft.LoraConfig(r=LORA["r"], lora_alpha=LORA["alpha"], target_modules="all-linear")
        model = peft.get_peft_model(model, adapters)

    is_flash = attention.startswith("flash")
    flatten = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=is_flash, return_seq_idx=is_dpo)
    clock = _Clock(work)
    with tempfile.TemporaryDirectory() as folder:
        options = {"train_sampling_strategy": "sequential", "remove_unused_columns": False}
        trainer = (_DpoTrainer if is_dpo else transformers.Trainer)(
            model,
            contenders.trainer_arguments(work, folder, **options),
            data_collator=lambda rows: flatten([text for row in rows for text in row]),
            train_dataset=work.rows(),
            callbacks=[clock],
        )
        trainer.reference = reference
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return work.timed_tokens() / clock.seconds


def attentions(device):
    """transformers runs joined rows in linear time only through flash-attn's package, or flex attention."""
    if devices.is_host(device):
        return ["sdpa"]
    if transformers.utils.is_flash_attn_2_available():
        return ["flash_attention_2"]
    return ["sdpa", "flex_attention"]


def workloads(device):
    if devices.is_host(device):
        short = Chats("chat", speed.TOY_LLAMA, device, 4, 4, 4, 2, warm_up_steps=1, timed_steps=1)
    else:
        batch_size = 16 if devices.total_memory(device) >= speed.ROOMY_BYTES else 4
        short = Chats("chat", speed.LLAMA, device, 16, 96, 64, batch_size)
    long = replace(short, name="chat, long system prompt", system_tokens=16 * short.system_tokens)
    pairs = replace(short, name="DPO", answers=2, step_rows=short.step_rows // 2, batch_size=short.batch_size // 2)
    whole = [short, long, pairs]
    return whole + [replace(work, name=f"{work.name}, LoRA", has_lora=True) for work in whole]


def run_all(device):
    transformers.logging.set_verbosity_error()
    entrants = {"accel": accel_trainer}
    for attention in attentions(device):
        name = f"transformers' Trainer, padding-free, {attention}"
        entrants[name] = partial(padding_free_trainer, attention=attention)
    for work in workloads(device):
        # A share of the peak would count shared tokens that were never computed.
        yield from speed.race(work, entrants, shows_peak=False)
    if not devices.is_host(device):
        yield peak_memory(device)


def peak_memory(device):
    small = speed.TOY_LLAMA | {"vocab_size": 49152, "hidden_size": 256, "intermediate_size": 768}
    work = speed.Work("memory", small, device, 512, False, 8, 8, warm_up_steps=1, timed_steps=1)
    peaks = {}
    for packing in (False, "auto"):
        speed.free_memory(device)
        torch.accelerator.reset_peak_memory_stats()
        contenders.accel_trainer(work, packing=packing)
        peaks[packing] = devices.peak_memory(device)
    share = peaks["auto"] / peaks[False]
    return Line("8 rows of 512 tokens, 49,152 words", "peak memory", f"{share:.2f} of packing: false")
