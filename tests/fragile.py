"""The tests' model, on a machine that runs out of memory and loses processes."""

import os
import signal
import threading
from pathlib import Path

import torch
from torch import nn

import accel
from accel.testing.task import TiedModel
from tests.support import make_config


def run_out_of_memory(how):
    if how == "allocator":
        torch.empty(1 << 60, dtype=torch.uint8)
    raise torch.OutOfMemoryError("CUDA out of memory.") if how == "device" else MemoryError


class Faults:
    """Is told of each point of a pass: the middle of each block, forwards and backwards.

    A fault has `what` (`device`, `allocator`, `python` or `kill`), and may be narrowed by `rank`, by `step` (the steps
    done before it can strike) and by `when` (`forward`, `backward` or `validation`). With `above`, it strikes every
    pass of more tokens than that. Otherwise it strikes once in the run's life, after `skip` points; a kill comes
    `delay` seconds later, wherever the rank is by then.
    """

    def __init__(self, faults, marks):
        self.faults = faults
        self.marks = Path(marks)
        self.step = 0
        self.points_seen = [0] * len(faults)

    def in_block(self, module, inputs, hidden):
        if type(hidden) is not torch.Tensor:  # the pass is only being counted
            return
        tokens = hidden.shape[:2].numel()
        self.at_point("forward" if module.training else "validation", tokens)
        if hidden.requires_grad:
            hidden.register_hook(lambda gradient: self.at_point("backward", tokens))

    def at_point(self, when, tokens):
        rank = torch.distributed.get_rank()
        for number, fault in enumerate(self.faults):
            if fault.get("rank", rank) != rank or fault.get("when", when) != when or self.step < fault.get("step", 0):
                continue
            self.points_seen[number] += 1
            mark = self.marks / f"fault-{number}"
            is_due = self.points_seen[number] > fault.get("skip", 0) and not mark.exists()
            if tokens > fault["above"] if "above" in fault else is_due:
                with mark.open("a") as file:
                    print(fault["what"], file=file)
                if fault["what"] != "kill":
                    run_out_of_memory(fault["what"])
                threading.Timer(fault.get("delay", 0), os.kill, (os.getpid(), signal.SIGKILL)).start()


@accel.Model.register("fragile")
class Fragile(TiedModel):
    def __init__(
        self,
        faults: list[dict],
        marks: str,
        dropout: float = 0.0,
        batch_norm: bool = False,
        ddp_accelerator: accel.DdpAccelerator | None = None,
    ):
        super().__init__(dropout, batch_norm, ddp_accelerator)
        self.faults = Faults(faults, marks)
        for module in self.modules():
            if isinstance(module, nn.Dropout):
                module.register_forward_hook(self.faults.in_block)


@accel.TrainerCallback.register("tell_step")
class TellStep(accel.TrainerCallback):
    def on_start(self, trainer, **kwargs):
        trainer.model.faults.step = trainer.progress.step

    on_batch = on_start


def fragile_config(folder, faults, backend="torch", processes=1, loader=None, model=None, callbacks=(), **options):
    """As `make_config`, with whole steps as passes, and the training rows for validation too."""
    folder.mkdir(exist_ok=True)
    model = {"type": "fragile", "faults": faults, "marks": str(folder), **(model or {})}
    loader = {"batch_size": 7, **(loader or {})}
    config = make_config(folder, backend, processes, loader, model, callbacks=["tell_step", *callbacks], **options)
    return config | {"validation_data_path": config["train_data_path"]}


def struck(folder):
    """What has struck, once for each time."""
    return [what for mark in sorted(folder.glob("fault-*")) for what in mark.read_text().split()]
