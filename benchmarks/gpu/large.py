"""Models that fit no device. `--plans` prints the dry run of each large recipe, and needs no CUDA.

Without it, on the CUDA stand-in, one rank of each large job loads its part of the base, takes two steps and saves, on
the layout that `auto` picks. The peaks are those of torch's real allocator. The base's files have the published names
and shapes, and holes in the place of values, so they take no disk.
"""

import argparse
import json
import os
import re
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

import torch
import transformers

import accel
from accel.checkpoint.safetensors_file import plan_file
from accel.checkpoint.tensors import TensorInfo
from accel.common import devices
from accel.run.config import Config
from accel.run.dry_run import describe_plan
from benchmarks.gpu import jobs

GB = 2**30
ROW_TOKENS = 2048
RECIPES = Path(__file__).parents[2] / "configs" / "recipes"


@dataclass(frozen=True)
class Cluster:
    """Of GPUs with 80 GB. They have 200 GB/s within a node, and each has its own 400 Gbit/s to other nodes."""

    nodes: int
    gpus: int = 8

    @property
    def ranks(self):
        return self.nodes * self.gpus

    @property
    def bandwidth(self):
        """Of the job's slowest link, in bytes a second. Between nodes it is that of a whole node."""
        return 200e9 if self.nodes == 1 else self.gpus * 400e9 / 8

    @property
    def latency(self):
        return 5e-6 if self.nodes == 1 else 10e-6


@dataclass(frozen=True)
class LargeJob:
    recipe: str
    architecture: dict
    cluster: Cluster
    changes: dict | None = None

    def config(self, folder):
        """The recipe, on random rows of its greatest length and a folder with the model's config."""
        recipe = Config.load(RECIPES / f"{self.recipe}.jsonnet", self.changes)
        step_rows = recipe.parse().data_loader.global_batch_size
        rows = jobs.Job(self.recipe, self.architecture, step_rows, ROW_TOKENS, warm_up_steps=0, timed_steps=2)
        stand_in = rows.as_config(folder, devices.GPU)
        changes = {key: stand_in[key] for key in ("dataset_reader", "train_data_path")}
        changes |= {"distributed.num_nodes": self.cluster.nodes, "distributed.num_processes": self.cluster.gpus}
        return Config.load(recipe.data, changes | {"model.model_name": str(folder)})

    def plan(self, folder):
        cluster = self.cluster
        return describe_plan(self.config(folder), cluster.ranks, cluster.nodes, cluster.bandwidth, cluster.latency)


PLANNED = [
    LargeJob("qlora_70b", jobs.LLAMA_70B, Cluster(1, gpus=2)),
    LargeJob("mixture_30b", jobs.QWEN_30B, Cluster(2)),
    LargeJob("full_8b", jobs.LLAMA_8B, Cluster(1)),
]
RUN = {
    "70B, all weights": LargeJob("full_8b", jobs.LLAMA_70B, Cluster(8), {"data_loader.global_batch_size": 128}),
    "235B mixture, LoRA": LargeJob("mixture_30b", jobs.QWEN_235B, Cluster(4), {"model.lora": jobs.LORA}),
}


def write_base(folder):
    """Write sparse weights files for the folder's config: one for each block, and each expert's matrices apart."""
    with devices.META:
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    files = {}
    for name, weight in model.named_parameters():
        shapes = {name: weight.shape}
        if weight.dim() == 3:
            experts, rows, columns = weight.shape
            owner, _, fused = name.rpartition(".")
            parts = ["gate_proj", "up_proj"] if fused == "gate_up_proj" else [fused]
            shape = (rows // len(parts), columns)
            shapes = {f"{owner}.{expert}.{part}.weight": shape for expert in range(experts) for part in parts}
        block = re.search(r"\d+|$", name)[0]
        tensors = files.setdefault(f"model-{block or 'ends'}.safetensors", {})
        tensors |= {name: TensorInfo(tuple(shape), torch.bfloat16) for name, shape in shapes.items()}

    for name, tensors in files.items():
        header, _ = plan_file(tensors, {})
        with open(folder / name, "wb") as file:
            file.write(header)
            file.truncate(len(header) + sum(info.nbytes for info in tensors.values()))
    index = {"metadata": {}, "weight_map": {tensor: name for name, tensors in files.items() for tensor in tensors}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


@accel.TrainerCallback.register("large_peaks", exist_ok=True)
class Peaks(accel.TrainerCallback):
    """The device's peak bytes in each part of a run, and the process's peak of main memory without mapped files."""

    only_reports = True
    device = {}
    host = 0

    def on_start(self, trainer, **kwargs):
        self._note("load")

    def on_batch(self, trainer, **kwargs):
        self._note("step")

    def on_end(self, trainer, **kwargs):
        self._note("save")

    def _note(self, part):
        self.device[part] = max(self.device.get(part, 0), torch.cuda.max_memory_allocated())
        self.device["reserved"] = max(self.device.get("reserved", 0), torch.cuda.max_memory_reserved())
        torch.cuda.reset_peak_memory_stats()

    @staticmethod
    def watch_host():
        while True:
            kilobytes = re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]
            Peaks.host = max(Peaks.host, 1024 * int(kilobytes))
            if Peaks.host > devices.total_memory(devices.HOST) / 2:
                print("Stopped, since the rank takes half of this machine's memory.", flush=True)
                os._exit(1)
            time.sleep(0.02)


def show_rank(name):
    from benchmarks.gpu.one_of_many import stand_for

    job = RUN[name]
    stand_for(job.cluster)
    threading.Thread(target=Peaks.watch_host, daemon=True).start()
    with tempfile.TemporaryDirectory() as temporary:
        base, run = Path(temporary, "base"), Path(temporary, "run")
        config = job.config(base)
        write_base(base)
        accel.train(config.data, run, {"trainer.num_epochs": 1, "trainer.callbacks": ["large_peaks"]})
        choice = json.loads((run / "run.json").read_text())["decisions"]["auto"]["ranking"]["candidates"][0]
        written = sum(path.stat().st_size for path in (run / "checkpoints").rglob("*") if path.is_file())
    peaks = ", ".join(f"{part} {Peaks.device[part] / GB:.1f}" for part in ("load", "step", "save", "reserved"))
    print(
        f"{name} on {job.cluster.ranks} GPUs: '{choice['backend']}' ({choice['layout']}), "
        f"{'recomputing, ' * choice['recompute']}predicted {choice['memory'] / GB:.1f} GB; peaks in GB: {peaks}; "
        f"main memory {Peaks.host / GB:.1f} GB; wrote {written / GB:.2f} GB; "
        f"out of memory {torch.cuda.memory_stats()['num_ooms']} times",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plans", action="store_true")
    parser.add_argument("--job", default="", help="a regular expression for the recipes' or the jobs' names")
    arguments = parser.parse_args()
    if arguments.plans:
        for job in (job for job in PLANNED if re.search(arguments.job, job.recipe)):
            with tempfile.TemporaryDirectory() as folder:
                print(f"{job.recipe}\n{job.plan(folder)}\n", flush=True)
        return
    for name in (name for name in RUN if re.search(arguments.job, name)):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:  # each has a process group of its own size
            process.submit(show_rank, name).result()


if __name__ == "__main__":
    main()
