"""How long a backend takes from a built model to the end of its first step: `python -m benchmarks.first_step CASE`.

Give one case at a time: a second would find imports done and caches filled.
"""

import tempfile
import time

import accel
from accel.run.config import Config
from benchmarks.harness import on_two_ranks, parse_command
from benchmarks.speed import STAGED

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
PIPELINE = {"type": "pipeline"}


def chats(backend):
    return {
        "dataset_reader": {"type": "chat", "tokenizer": {"type": "huggingface", "model_name": PRETRAINED}},
        "train_data_path": "configs/data/chats.jsonl",
        "model": {"type": "huggingface", "model_name": PRETRAINED, "task": "causal_lm"},
        "data_loader": {"global_batch_size": 8, "batch_size": 4},
        "trainer": {"optimizer": {"type": "adamw", "lr": 1e-5}, "max_steps": 1},
        "distributed": {"ddp_accelerator": backend},
    }


CASES = {
    "pipeline": STAGED.config(PIPELINE, max_steps=1),
    "torch": STAGED.config(max_steps=1),
    "pretrained-pipeline": chats(PIPELINE),
    "pretrained-torch": chats("torch"),
}


def seconds_to_first_step(config):
    job = accel.init_distributed()
    experiment = Config.load(config).parse()
    backend = experiment.build_accelerator(job.world_size, job.local_rank)
    reader = experiment.build_reader()
    model = experiment.build_model(reader, backend)
    loader = experiment.training_loader(reader, config["data_loader"]["global_batch_size"])
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        trainer = accel.GradientDescentTrainer(model, loader, folder, experiment.trainer, ddp_accelerator=backend)
        prepared = time.perf_counter()
        trainer._train_epoch()
        return prepared - start, time.perf_counter() - prepared


def main():
    command = parse_command(__doc__, CASES)
    on_two_ranks("benchmarks.first_step")
    for name in command.cases:
        preparing, stepping = seconds_to_first_step(CASES[name])
        if accel.init_distributed().rank == 0:
            print(f"{name}: {preparing:.1f} s to prepare, and {stepping:.1f} s for the first step")


if __name__ == "__main__":
    main()
