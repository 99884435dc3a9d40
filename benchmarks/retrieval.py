"""MiniLM with hard negatives, beside sentence-transformers' trainer: `python -m benchmarks.retrieval [--tiny]`.

All train on the same steps of the same records, in float32, with AdamW, clipping and the model's own dropout. Each has
two cores, as one process and as two. The first step is not timed, and has no dropout, so that the losses can be
compared. sentence-transformers leaves out padding only with flash attention, which no CPU has; its cached loss cuts
each mini-batch to its longest text instead.
"""

import contextlib
import io
import json
import math
import os
import random
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

import accel
from accel.testing import run_distributed
from benchmarks.harness import MAX_NORM, RATE, parse_command
from benchmarks.step_loss import MODEL, TINY, WORDS

CORES = 2
RECORDS_IN_STEP = 16
NEGATIVES = 2  # in every record, since sentence-transformers needs a column for each
TIMED_STEPS = 3
MINI_BATCH_SIZES = (1, 2, 4)
# Lengths in words, of one token each, are log-normal: the median, and the deviation of the logarithm.
QUERY = (8, 0.4)
PASSAGE = (64, 0.6)
MOST_WORDS = 254


def make_records(count):
    generator = random.Random(0)

    def text(median, deviation):
        length = round(generator.lognormvariate(math.log(median), deviation))
        return " ".join(generator.choices(WORDS, k=min(max(length, 1), MOST_WORDS)))

    passages = ["target", *(f"negative_{number + 1}" for number in range(NEGATIVES))]
    return [{"source": text(*QUERY)} | {name: text(*PASSAGE) for name in passages} for _ in range(count)]


class Timer:
    """Times the steps after the first, and keeps dropout off until then."""

    def __init__(self, model):
        self._rates = {module: module.p for module in model.modules() if isinstance(module, torch.nn.Dropout)}
        for module in self._rates:
            module.p = 0.0
        self._ends = []

    def end_step(self):
        for module, rate in self._rates.items():
            module.p = rate
        self._ends.append(time.perf_counter())

    def seconds_a_step(self):
        return (self._ends[-1] - self._ends[0]) / (len(self._ends) - 1)


@accel.TrainerCallback.register("retrieval_timer")
class AccelTimer(accel.TrainerCallback):
    timer = None

    def on_start(self, trainer, **kwargs):
        AccelTimer.timer = Timer(trainer.model)

    def on_batch(self, trainer, **kwargs):
        AccelTimer.timer.end_step()


def with_accel(folder, model, job):
    config = {
        "dataset_reader": {"type": "text_pairs", "tokenizer": {"type": "huggingface", "model_name": model}},
        "train_data_path": str(folder / "records.jsonl"),
        "model": {"type": "huggingface", "model_name": model, "task": "embedding"},
        "data_loader": {"global_batch_size": RECORDS_IN_STEP},
        "trainer": {
            "optimizer": {"type": "adamw", "lr": RATE},
            "grad_norm": MAX_NORM,
            "num_epochs": 1,
            "checkpointer": None,
            "enable_default_callbacks": False,
            "callbacks": ["retrieval_timer"],
        },
    }
    run = folder / f"accel-{job.world_size}"
    accel.train(config, run)
    return AccelTimer.timer.seconds_a_step(), json.loads((run / "steps.jsonl").read_text().splitlines()[0])["loss"]


def with_sentence_transformers(mini_batch_size, folder, model, job):
    import datasets
    import sentence_transformers as st
    import transformers
    from sentence_transformers.sentence_transformer import losses

    def in_order(dataset, batch_size, **unused):
        return torch.utils.data.BatchSampler(range(len(dataset)), batch_size, drop_last=False)

    class Steps(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            timer.end_step()

    encoder = st.SentenceTransformer(model, device="cpu")
    timer = Timer(encoder)
    options = {"gather_across_devices": job.world_size > 1}
    if mini_batch_size:
        loss = losses.CachedMultipleNegativesRankingLoss(encoder, mini_batch_size=mini_batch_size, **options)
    else:
        loss = losses.MultipleNegativesRankingLoss(encoder, **options)
    arguments = st.SentenceTransformerTrainingArguments(
        output_dir=str(folder / "theirs"),
        per_device_train_batch_size=RECORDS_IN_STEP // job.world_size,
        batch_sampler=in_order,
        learning_rate=RATE,
        max_grad_norm=MAX_NORM,
        num_train_epochs=1,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        ddp_find_unused_parameters=False,
    )
    encoder[0].model.pooler.requires_grad_(False)  # unused, so that DDP need not search for it
    records = datasets.Dataset.from_list(list(map(json.loads, (folder / "records.jsonl").read_text().splitlines())))
    trainer = st.SentenceTransformerTrainer(encoder, arguments, records, loss=loss, callbacks=[Steps()])
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.train()
    return timer.seconds_a_step(), trainer.state.log_history[0]["loss"]


def measure(folder, model, mini_batch_sizes, job):
    """Print and return each contender's seconds a step."""
    torch.set_num_threads(CORES // job.world_size)
    if job.world_size > 1:  # what torchrun would have set, by which transformers' trainer knows of the other process
        os.environ.update(dict.fromkeys(["RANK", "LOCAL_RANK"], str(job.rank)), OMP_NUM_THREADS="1")
        os.environ.update(dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(job.world_size)))
    contenders = {"accel": with_accel}
    for size in (*mini_batch_sizes, None):
        name = f"cached loss, mini-batches of {size}" if size else "plain loss"
        contenders[name] = partial(with_sentence_transformers, size)

    seconds = {}
    losses = {}
    for name, train in contenders.items():
        seconds[name], losses[name] = train(folder, model, job)
        if job.rank == 0:
            print(f"  {name:<34}{seconds[name]:>7.2f} s a step   first loss {losses[name]:.5f}", flush=True)
        assert math.isclose(losses[name], losses["accel"], rel_tol=1e-4), "the first step's losses differ"
    return seconds


def tiny_model(folder):
    import transformers

    config = transformers.AutoConfig.from_pretrained(MODEL, **TINY)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return str(folder)


def main():
    command = parse_command(__doc__, ["one_process", "two_processes"])
    records = make_records(RECORDS_IN_STEP * (1 + TIMED_STEPS))
    tokens = sum(len(text.split()) + 2 for record in records[RECORDS_IN_STEP:] for text in record.values())
    print(
        f"{MODEL}, {RECORDS_IN_STEP} records with {NEGATIVES} negatives each: {tokens // TIMED_STEPS:,} tokens a step"
    )
    seconds = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "records.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        model = tiny_model(folder / "tiny") if command.tiny else MODEL
        run = partial(measure, folder, model, MINI_BATCH_SIZES[-1:] if command.tiny else MINI_BATCH_SIZES)
        for case in command.cases:
            print(case, flush=True)
            processes = 1 if case == "one_process" else CORES
            seconds += run_distributed(run, processes, time_limit=1800, device="cpu")[0].items()

    def best(kind):
        return min(step for name, step in seconds if name.startswith(kind))

    for kind in ("plain loss", "cached loss"):
        print(f"At the best of each, accel is {best(kind) / best('accel'):.2f}x as fast as their trainer's {kind}.")


if __name__ == "__main__":
    main()
