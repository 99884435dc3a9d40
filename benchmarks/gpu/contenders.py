"""Three ways of training the same Llama on the same rows. Each returns real tokens a second, after a warm-up."""

import tempfile
import time
from dataclasses import replace

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import accel
from accel.common import devices

RATE = 1e-5
MAX_NORM = 1.0


def now(device):
    devices.synchronize(device)
    return time.perf_counter()


def timed_tokens(work):
    return sum(map(len, work.timed_rows()))


def build_llama(work):
    with work.device:
        return transformers.LlamaForCausalLM(work.config())


def pad(rows):
    """Padding is on the right, where causal attention never looks, so the fused kernel can run without a mask."""
    return {"input_ids": pad_sequence(rows, batch_first=True), "labels": pad_sequence(rows, True, padding_value=-100)}


class Rows(accel.DatasetReader):
    def __init__(self, rows):
        super().__init__()
        self.rows = rows

    def read(self, path):
        for row in self.rows:
            yield {"tokens": row, "labels": torch.cat([row[1:], torch.tensor([-100])])}


def accel_trainer(work, compile=False, packing="auto"):
    reader = Rows(work.rows())
    seconds = time_accel(work, reader, {"task": "causal_lm", "packing": packing}, work.batch_size, compile)
    return timed_tokens(work) / seconds


def time_accel(work, reader, model_options, batch_size, compile=False):
    """The seconds of the timed steps of the real trainer, with its loader and its log, on the `huggingface` model."""
    accel.init_distributed(device=work.device.type)
    settings = {
        "optimizer": {"type": "adamw", "lr": RATE},
        "grad_norm": MAX_NORM,
        "use_amp": True,
        "compile": compile,
        "max_steps": work.warm_up_steps,
    }
    batches = accel.LoaderSettings(global_batch_size=work.step_rows, batch_size=batch_size, quiet=True)
    with tempfile.TemporaryDirectory() as folder:
        work.config().save_pretrained(folder)
        with work.device:
            section = {"type": "huggingface", "model_name": folder, "pretrained": False}
            model = accel.Model.from_config(section | model_options)
        loader = accel.DataLoader(reader, folder, batches)
        trainer = accel.GradientDescentTrainer(model, loader, folder, accel.TrainerSettings.from_config(settings))
        # `train` would end by writing the weights, as no other contender does.
        trainer._train_epoch()
        start = now(work.device)
        trainer.settings = replace(trainer.settings, max_steps=work.warm_up_steps + work.timed_steps)
        trainer._train_epoch()
        return now(work.device) - start


def plain_loop(work, compile=False, sort=False):
    model = build_llama(work)
    for layer in model.model.layers if compile else []:
        layer.compile()
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    rows = work.rows()
    for step in range(work.warm_up_steps + work.timed_steps):
        if step == work.warm_up_steps:
            start = now(work.device)
        mine = rows[step * work.step_rows : (step + 1) * work.step_rows]
        mine = sorted(mine, key=len) if sort else mine
        targets = sum(len(row) - 1 for row in mine)
        for first in range(0, len(mine), work.batch_size):
            batch = pad(mine[first : first + work.batch_size])
            batch = {key: value.to(work.device, non_blocking=True) for key, value in batch.items()}
            with torch.autocast(work.device.type, torch.bfloat16):
                loss = model(**batch, num_items_in_batch=targets).loss
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
    return timed_tokens(work) / (now(work.device) - start)


class Stopwatch(transformers.TrainerCallback):
    """The Trainer has its own order of rows, so the tokens are counted as they reach the model."""

    def __init__(self, work):
        self.work = work
        self.tokens = 0

    def count(self, model, args, kwargs):
        self.tokens += (kwargs["labels"] != -100).sum()

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.work.warm_up_steps:
            self.start = now(self.work.device)
            self.tokens = 0
        if state.global_step == state.max_steps:
            self.speed = int(self.tokens) / (now(self.work.device) - self.start)


def trainer_arguments(work, folder, **options):
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=work.batch_size,
        gradient_accumulation_steps=work.step_rows // work.batch_size,
        max_steps=work.warm_up_steps + work.timed_steps,
        learning_rate=RATE,
        max_grad_norm=MAX_NORM,
        optim="adamw_torch_fused",
        bf16=True,
        use_cpu=devices.is_host(work.device),
        logging_nan_inf_filter=False,  # which reads the device after every microbatch
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # or it would spread over all of the machine's GPUs
    return arguments


def transformers_trainer(work, rebalance=False):
    model = build_llama(work)
    stopwatch = Stopwatch(work)
    model.register_forward_pre_hook(stopwatch.count, with_kwargs=True)
    with tempfile.TemporaryDirectory() as folder:
        options = {"train_sampling_strategy": "batch_rebalance"} if rebalance else {}
        arguments = trainer_arguments(work, folder, **options)
        trainer = transformers.Trainer(
            model,
            arguments,
            data_collator=lambda records: pad([record["input_ids"] for record in records]),
            train_dataset=[{"input_ids": row} for row in work.rows()],
            callbacks=[stopwatch],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return stopwatch.speed
