"""TRL's trainers on accel's tokens, in the same steps, with the settings that suit a CPU.

Those are float32, no activation checkpointing, fused AdamW, and no search for unused parameters. What is left to choose
is how a step's rows are cut into passes.
"""

import tempfile
import time
from dataclasses import dataclass

import datasets
import peft
import torch
import torch.distributed as dist
import transformers
import trl

from accel.data.collation import IGNORED_LABEL
from benchmarks.harness import MAX_NORM, RATE
from benchmarks.packing.jobs import LORA, WARM_UP_STEPS

_LONG_PROMPT_WORDS = 100


@dataclass(frozen=True)
class Batching:
    name: str
    rows_a_pass: int
    strategy: str = "sequential"
    is_padding_free: bool = False


def batchings(job):
    """TRL's `packing` is not among them, as it would change what each step trains on."""
    rebalanced = [Batching(f"batch_rebalance, {rows} a pass", rows, "batch_rebalance") for rows in (1, 2, 4)]
    if job.task == "preference":
        # Its DPO has no padding-free batches, and fails when the ranks' batches differ in rows.
        return [rebalanced[0], Batching("2 a pass", 2)]
    # On a CPU a padding-free pass has a mask over all its tokens, so only short rows may gain by a large one.
    sizes = (2, 4, 8) if job.system_words < _LONG_PROMPT_WORDS else (2,)
    joined = [Batching(f"padding_free, {rows} a pass", rows, "batch_rebalance", is_padding_free=True) for rows in sizes]
    return [*rebalanced, *joined]


@dataclass(frozen=True)
class Timed:
    seconds: float
    tokens: int
    """That the slower rank's policy computed, padding included."""
    loss: float


class _Stopwatch(transformers.TrainerCallback):
    """A Trainer can't be stepped from outside, so whatever takes turns with it runs between its steps."""

    def __init__(self, between_steps):
        self.steps = []
        self._between_steps = between_steps
        self._tokens = 0
        self._start = 0.0

    def count(self, embeddings, arguments):
        if torch.is_grad_enabled():  # the reference runs the same tokens once more
            self._tokens += arguments[0].numel()

    def on_step_begin(self, args, state, control, **kwargs):
        self._tokens = 0
        dist.barrier()
        self._start = time.perf_counter()

    def on_step_end(self, args, state, control, **kwargs):
        dist.barrier()
        self._seconds = time.perf_counter() - self._start

    def on_log(self, args, state, control, logs, **kwargs):
        if "loss" not in logs:
            return
        tokens = torch.tensor(self._tokens)
        dist.all_reduce(tokens, dist.ReduceOp.MAX)
        self.steps.append(Timed(self._seconds, int(tokens), float(logs["loss"])))
        self._between_steps()


class _InOrder:
    def _prepare_dataset(self, dataset, *args, **kwargs):
        return dataset  # it is tokenised already

    def _get_train_sampler(self, train_dataset=None):
        sampler = super()._get_train_sampler(self.train_dataset)
        sampler.shuffle = False
        return sampler


class _Sft(_InOrder, trl.SFTTrainer):
    pass


class _Dpo(_InOrder, trl.DPOTrainer):
    pass


def train(job, steps, batching, between_steps=lambda: None):
    """Collective. Gives a `Timed` for each step after the warm-up."""
    policy = transformers.AutoModelForCausalLM.from_pretrained(job.model_name, dtype=torch.float32)
    stopwatch = _Stopwatch(between_steps)
    policy.get_input_embeddings().register_forward_pre_hook(stopwatch.count)
    adapters = peft.LoraConfig(r=LORA["r"], lora_alpha=LORA["alpha"], target_modules="all-linear")
    to_record = _pair if job.task == "preference" else _text
    parts = {
        "train_dataset": datasets.Dataset.from_list([to_record(row) for step in steps for row in step]),
        "processing_class": transformers.AutoTokenizer.from_pretrained(job.model_name),
        "peft_config": adapters if job.has_lora else None,
        "callbacks": [stopwatch],
    }

    with tempfile.TemporaryDirectory() as folder:
        options = _options(job, batching, folder)
        if job.task == "preference":
            load = transformers.AutoModelForCausalLM.from_pretrained
            reference = None if job.has_lora else load(job.model_name, dtype=torch.float32)
            trainer = _Dpo(policy, reference, args=trl.DPOConfig(**options), **parts)
        else:
            settings = trl.SFTConfig(padding_free=batching.is_padding_free, **options)
            trainer = _Sft(policy, args=settings, **parts)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    trainer.accelerator.free_memory()
    return stopwatch.steps[WARM_UP_STEPS:]


def _options(job, batching, folder):
    return {
        "output_dir": folder,
        "per_device_train_batch_size": batching.rows_a_pass,
        "gradient_accumulation_steps": job.rows // dist.get_world_size() // batching.rows_a_pass,
        "train_sampling_strategy": batching.strategy,
        "max_length": None,
        "num_train_epochs": 1,
        "optim": "adamw_torch_fused",
        "learning_rate": RATE,
        "weight_decay": 0.01,
        "lr_scheduler_type": "constant",
        "max_grad_norm": MAX_NORM,
        "bf16": False,
        "gradient_checkpointing": False,
        "ddp_find_unused_parameters": False,
        "ddp_broadcast_buffers": False,
        "use_cpu": True,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }


def _unshifted(tokens, labels):
    """accel's rows end before their last target, and each label is the next token."""
    labels = [int(label) for label in labels]
    last = max(place for place, label in enumerate(labels) if label != IGNORED_LABEL)
    ids = [int(token) for token in tokens[: last + 1]] + [labels[last]]
    return ids, [IGNORED_LABEL, *labels[: last + 1]]


def _text(row):
    ids, labels = _unshifted(row["tokens"], row["labels"])
    return {"input_ids": ids, "labels": labels, "length": len(ids)}


def _pair(row):
    chosen, labels = _unshifted(row["chosen_tokens"], row["chosen_labels"])
    rejected, _ = _unshifted(row["rejected_tokens"], row["rejected_labels"])
    prompt_length = labels.count(IGNORED_LABEL)
    return {
        "prompt_ids": chosen[:prompt_length],
        "chosen_ids": chosen[prompt_length:],
        "rejected_ids": rejected[prompt_length:],
        "length": 2 * max(len(chosen), len(rejected)),
    }
