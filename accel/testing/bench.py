"""What a conformance check works with: the backend, the ranks, a scratch folder, and ways to compare."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from accel.backends.accelerator import DdpAccelerator
from accel.cluster.job import Job
from accel.common import devices
from accel.common.ranks import Ranks
from accel.data.loader import DataLoader
from accel.data.settings import LoaderSettings
from accel.model import Model
from accel.parallel.wrapped_model import DdpWrappedModel
from accel.testing.task import SEED, SGD_OPTIONS, Reference, Row, RowsReader, build_model, make_rows, pad
from accel.training.settings import TrainerSettings
from accel.training.trainer import GradientDescentTrainer

TOLERANCE = 1e-5
SGD = {"type": "sgd", **SGD_OPTIONS}
# A large epsilon keeps Adam from blowing rounding errors up.
ADAM: dict[str, Any] = {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.05}

Check = Callable[["Bench"], None]
CHECKS: dict[str, Check] = {}


def check(function: Check) -> Check:
    """Add a check. Its docstring says what must hold."""
    CHECKS[function.__name__] = function
    return function


@dataclass
class Bench:
    """A mismatch is noted and not raised, so that every rank goes on to make the same collective calls."""

    config: Any
    job: Job
    folder: Path
    faults: list[str] = field(default_factory=list)

    def accelerator(self, **supplied: Any) -> DdpAccelerator:
        index = -1 if devices.is_host(self.job.device) else self.job.device.index
        placement = {"local_rank": self.job.local_rank, "world_size": self.job.world_size, "cuda_device": index}
        accelerator: DdpAccelerator = DdpAccelerator.from_config(self.config, **placement, **supplied)
        return accelerator

    def wrap(self, seed: int = SEED) -> DdpWrappedModel:
        """Build the model and wrap it, as a hand-written loop does."""
        accelerator = self.accelerator(example_batch=pad(make_rows(4, seed=99)))
        return accelerator.wrap_model(build_model(accelerator, seed))[1]

    def loader(self, rows: Sequence[Row], **settings: Any) -> DataLoader:
        earlier = list(self.folder.glob(f"rows-{self.job.rank}-*"))
        path = self.folder / f"rows-{self.job.rank}-{len(earlier)}.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        defaults = {"global_batch_size": 5, "batch_size": 2}
        return DataLoader(RowsReader(), path, LoaderSettings.from_config(defaults | settings))

    def trainer(
        self,
        rows: Sequence[Row],
        validation: Sequence[Row] = (),
        loader: Mapping[str, Any] | None = None,
        model: Model | Mapping[str, Any] | None = None,
        run: str = "run",
        decisions: dict[str, Any] | None = None,
        **settings: Any,
    ) -> GradientDescentTrainer:
        """Build a trainer on the backend. `model` is one of the check's own, or options for the usual one."""
        accelerator = self.accelerator()
        defaults: dict[str, Any] = {"optimizer": SGD, "num_epochs": 1, "enable_default_callbacks": False}
        defaults |= {"use_amp": False, "compile": False, "matmul_precision": "highest"}  # on a GPU too
        return GradientDescentTrainer(
            model if isinstance(model, Model) else build_model(accelerator, **model or {}),
            self.loader(rows, **loader or {}),
            self.folder / run,
            TrainerSettings.from_config(defaults | settings),
            ddp_accelerator=accelerator,
            validation_data_loader=self.loader(validation) if validation else None,
            decisions=decisions,
        )

    def logged(self, key: str, run: str = "run") -> list[Any]:
        Ranks().barrier()
        return [json.loads(line)[key] for line in (self.folder / run / "steps.jsonl").read_text().splitlines()]

    def expect(self, holds: object, fault: str) -> None:
        if not holds:
            self.faults.append(fault)

    def expect_close(self, what: str, got: Any, wanted: Any, tolerance: float = TOLERANCE) -> None:
        """Compare numbers, tensors, and lists and dicts of them. The tolerance is relative above 1."""
        if isinstance(wanted, Mapping):
            self.expect(got.keys() == wanted.keys(), f"{what}: keys differ: {sorted(got.keys() ^ wanted.keys())[:4]}")
            for key in sorted(got.keys() & wanted.keys()):
                self.expect_close(f"{what}, {key}", got[key], wanted[key], tolerance)
        elif isinstance(wanted, list):
            self.expect(len(got) == len(wanted), f"{what}: there are {len(got)}, not {len(wanted)}")
            for index, pair in enumerate(zip(got, wanted, strict=False), 1):
                self.expect_close(f"{what} {index}", pair[0], pair[1], tolerance)
        elif got is None or wanted is None:
            self.expect(got is wanted, f"{what} is {got}, not {wanted}")
        else:
            error = _largest_error(got, wanted)
            self.expect(error <= tolerance, f"{what} is off by {error:.2g}")

    def expect_same_on_all_ranks(self, what: str, value: Any) -> None:
        values = Ranks().gather(value)
        self.expect(all(other == values[0] for other in values), f"{what} differs between ranks")

    def expect_trained_as(self, trainer: GradientDescentTrainer, reference: Reference, run: str = "run") -> None:
        self.expect_close("loss of step", self.logged("loss", run), reference.losses)
        self.expect_close("gradient norm of step", self.logged("grad_norm", run), reference.norms)
        self.expect_close("weights", trainer.wrapped.full_state_dict(), reference.model.state_dict())

    def expect_exact_resume(self, rows: Sequence[Row], stop_after: int, **settings: Any) -> None:
        """Train with shuffling, dropout and Adam, once in one go and once with a stop, and compare the bits."""
        settings = {
            "loader": {"shuffle": True},
            "model": {"dropout": 0.2},
            "optimizer": "adamw",
            "decisions": {},  # shared, so that a backend that plans by timing makes one plan for all three
            **settings,
        }
        whole = self.trainer(rows, run="whole", **settings)
        whole.train()
        self.trainer(rows, max_steps=stop_after, **settings).train()
        resumed = self.trainer(rows, **settings)
        resumed.train()
        self.expect_close("loss of step", self.logged("loss"), self.logged("loss", "whole"), tolerance=0)
        self.expect_close("weights", resumed.wrapped.full_state_dict(), whole.wrapped.full_state_dict(), tolerance=0)


def _largest_error(got: Any, wanted: Any) -> float:
    got = torch.as_tensor(got).detach().to(devices.HOST, torch.float64)
    wanted = torch.as_tensor(wanted).detach().to(devices.HOST, torch.float64)
    if got.shape != wanted.shape:
        return torch.inf
    return float(((got - wanted).abs() / wanted.abs().clamp(min=1)).max())
