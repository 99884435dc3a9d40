"""A GRPO step against TRL's, on two cores: `python -m benchmarks.grpo [--tiny] [CASE...]`.

Each side runs as one process with two threads and as two processes with one, and TRL at each microbatch size. TRL has
the settings that suit a CPU: float32, no activation checkpointing, fused AdamW, and its head only at the completions.
"""

import gc
import json
import logging
import os
import re
import subprocess
import sys
import tempfile
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
import transformers

import accel
from accel.common.storage.paths import local_path
from benchmarks.gpu.jobs import place_in_group
from benchmarks.harness import MAX_NORM, RATE, Accel, is_a_rank, parse_command
from benchmarks.packing.jobs import MODEL, TINY, save_small_model

PROMPTS = 2
SAMPLES = 8
NEW_TOKENS = 48
PROMPT_TOKENS = (60, 300)
TRL_ROWS_A_PASS = (1, 2, 4, 8)
ROUNDS = 2
"""Of accel's steps at each length. TRL's fastest of all its ways counts against their mean."""

_WARM_UP_TOKENS = 32
"""The first step makes the optimizer's state and DDP's buckets."""
_SHARED_FOLDER = "ACCEL_BENCHMARK_FOLDER"


@dataclass(frozen=True)
class Job:
    model_name: str
    folder: Path
    lengths: tuple[int, ...]
    """Of the prompts of each step."""
    rows = PROMPTS

    def records(self):
        """Stretches of Python's documentation, cut so that each has exactly its length in the chat template."""
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.model_name)
        words = iter(re.findall(r"[A-Za-z]+", local_path("pydoc:train").read_text()))

        def messages(text):
            return [{"role": "user", "content": text}]

        def prompt(length):
            text, size = "", 0
            while size != length:
                longer = f"{text} {next(words)}".strip()
                tokens = tokenizer.apply_chat_template(messages(longer), add_generation_prompt=True)["input_ids"]
                if len(tokens) <= length:
                    text, size = longer, len(tokens)
            return messages(text)

        return [{"prompt": prompt(length)} for length in self.lengths for _ in range(PROMPTS)]

    def config(self, accelerator):
        path = self.folder / f"prompts-{dist.get_rank() if dist.is_initialized() else 0}.jsonl"
        path.write_text("".join(json.dumps(record) + "\n" for record in self.records()))
        task = {"rewards": {"place_in_group": 1}, "num_generations": SAMPLES, "max_new_tokens": NEW_TOKENS}
        return {
            "dataset_reader": {"type": "prompts", "tokenizer": {"type": "huggingface", "model_name": self.model_name}},
            "train_data_path": str(path),
            "model": {"type": "huggingface", "model_name": self.model_name, "task": "grpo", **task},
            "data_loader": {"global_batch_size": PROMPTS, "shuffle": False, "quiet": True},
            "trainer": {
                "optimizer": {"type": "adamw", "lr": RATE / 100},
                "grad_norm": MAX_NORM,
                "enable_default_callbacks": False,
            },
            "distributed": {"ddp_accelerator": accelerator},
        }


def accel_steps(job):
    """Yield each step's seconds, and those of them spent generating."""
    ours = Accel(job)
    ours.trainer.model.stop_tokens = ours.trainer.data_loader.reader.stop_tokens = []
    clock = ours.trainer.clock
    for _ in job.lengths:
        before = clock.seconds.get("generation", 0.0)
        start = _together()
        ours.step()
        yield _together() - start, clock.seconds["generation"] - before
    if accel.init_distributed().rank == 0:
        steps = map(json.loads, ours.trainer.folder.steps.read_text().splitlines())
        assert all(step["completion_length"] == NEW_TOKENS and step["grad_norm"] > 0 for step in steps)


def trl_steps(job, rows_a_pass):
    """Return each step's seconds, and those of them spent generating."""
    import datasets
    import trl

    steps = []

    class Stopwatch(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            self.start = _together()

        def on_step_end(self, args, state, control, **kwargs):
            steps.append((_together() - self.start, trainer.generating_seconds))

    class Trainer(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *args):
            tokens = NEW_TOKENS if steps else 1
            self.generation_config.update(min_new_tokens=tokens, max_new_tokens=tokens)
            start = time.perf_counter()
            result = super()._generate_single_turn(prompt_ids, *args)
            self.generating_seconds = time.perf_counter() - start
            assert set(map(len, prompt_ids)) == {job.lengths[len(steps)]} and set(map(len, result[0])) == {tokens}
            return result

    settings = trl.GRPOConfig(
        output_dir=str(job.folder / "trl"),
        per_device_train_batch_size=rows_a_pass,
        gradient_accumulation_steps=PROMPTS * SAMPLES // _ranks() // rows_a_pass,
        num_generations=SAMPLES,
        max_completion_length=NEW_TOKENS,
        shuffle_dataset=False,
        num_train_epochs=1,
        optim="adamw_torch_fused",
        learning_rate=RATE / 100,
        max_grad_norm=MAX_NORM,
        bf16=False,
        gradient_checkpointing=False,
        ddp_find_unused_parameters=False,
        ddp_broadcast_buffers=False,
        use_cpu=True,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    policy = transformers.AutoModelForCausalLM.from_pretrained(job.model_name, dtype=torch.float32)
    records = datasets.Dataset.from_list(job.records())
    trainer = Trainer(policy, place_in_group, settings, records, callbacks=[Stopwatch()])
    trainer.remove_callback(transformers.PrinterCallback)
    # Without Triton, TRL runs its head on the prompts too. This flag only makes it pick the completions, as on a GPU.
    with patch("trl.trainer.utils._use_triton", return_value=True):
        trainer.train()
    trainer.accelerator.free_memory()
    return steps


def _ranks():
    return dist.get_world_size() if dist.is_initialized() else 1


def _together():
    if dist.is_initialized():
        dist.barrier()
    return time.perf_counter()


def measure(side, model_name, folder):
    """Collective. Print each way's figures, and append them to the folder's results."""
    job = accel.init_distributed(device="cpu")
    torch.set_num_threads(2 // job.world_size)
    layout = "1 process" if job.world_size == 1 else "2 processes"
    for rows in TRL_ROWS_A_PASS if side == "trl" else [None]:
        lengths = PROMPT_TOKENS if rows else PROMPT_TOKENS * ROUNDS
        work = Job(model_name, folder, (_WARM_UP_TOKENS, *lengths))
        _, *steps = trl_steps(work, rows) if rows else accel_steps(work)
        gc.collect()
        for length in PROMPT_TOKENS if job.rank == 0 else ():
            own = [step for step, its in zip(steps, lengths, strict=True) if its == length]
            seconds, generating = torch.tensor(own).mean(0).tolist()
            way = f"TRL, {layout}, {rows} rows a pass" if rows else f"accel, {layout}"
            parts = f"{generating:.1f} generating + {seconds - generating:.1f} training"
            print(f"prompts of {length:>3}  {way:<34}{seconds:>5.1f} s = {parts}", flush=True)
            with (folder / "results.jsonl").open("a") as results:
                print(json.dumps([side, length, seconds, generating]), file=results)


def report(folder):
    results = list(map(json.loads, (folder / "results.jsonl").read_text().splitlines()))
    for length in PROMPT_TOKENS:
        ours, theirs = ([each[2:] for each in results if each[:2] == [side, length]] for side in ("accel", "trl"))
        if ours and theirs:
            (own, own_generating), (other, generating) = min(ours), min(theirs)
            training = (other - generating) / (own - own_generating)
            parts = f"{generating / own_generating:.2f}x generating, {training:.2f}x training"
            print(f"prompts of {length}: accel is {other / own:.2f}x TRL, each at its best ({parts})")


def main():
    command = parse_command(__doc__, ["accel_1", "accel_2", "trl_1", "trl_2"])
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore", FutureWarning)
    logging.getLogger("trl").setLevel(logging.ERROR)
    if is_a_rank():
        folder = Path(os.environ[_SHARED_FOLDER])
        measure(command.cases[0].partition("_")[0], str(folder / "model") if command.tiny else MODEL, folder)
        return

    with tempfile.TemporaryDirectory() as folder:
        if command.tiny:
            save_small_model(Path(folder, "model"), **TINY)
        for case in command.cases:
            ranks = int(case.partition("_")[2])
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
            environment = os.environ | {"OMP_NUM_THREADS": str(2 // ranks), _SHARED_FOLDER: folder}
            arguments = ["-m", "benchmarks.grpo", case, *["--tiny"] * command.tiny]
            subprocess.run([*torchrun, *arguments], env=environment, check=True)
        report(Path(folder))


if __name__ == "__main__":
    main()
