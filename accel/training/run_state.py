"""What the trainer adds to a checkpoint beside the model and the optimizer, and taking it back."""

import logging
from dataclasses import asdict, dataclass

import torch

from accel.checkpoint.reader import Checkpoint
from accel.checkpoint.state import CheckpointState
from accel.common.errors import ConfigurationError
from accel.common.randomness import derive_seed, random_state, seed_all, set_random_state
from accel.common.ranks import Ranks
from accel.data.loader import DataLoader
from accel.parallel.wrapped_model import DdpWrappedModel
from accel.training.callback_list import CallbackList
from accel.training.optim.schedulers import LearningRateScheduler
from accel.training.progress import Progress
from accel.training.tally import Tally

logger = logging.getLogger("accel.training.trainer")


@dataclass(frozen=True, kw_only=True)
class RunState:
    """The parts of a run that have state. The value `trainer` is the job's, and `ranks/N` is each rank's own."""

    wrapped: DdpWrappedModel
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler | None
    scheduler: LearningRateScheduler
    callbacks: CallbackList
    loader: DataLoader
    total_steps: int | None
    accelerator_name: str
    seed: int

    def capture(self, progress: Progress, tally: Tally) -> CheckpointState:
        """Collective. This rank's part of a checkpoint."""
        state = self.wrapped.checkpoint_state(self.optimizer)
        shared = {
            "progress": asdict(progress),
            "tally": tally.state_dict(),
            "scheduler": self.scheduler.state_dict(),
            "scaler": self.scaler.state_dict() if self.scaler else None,
            "total_steps": self.total_steps,
            "examples": self.loader.order.size,
            "accelerator": self.accelerator_name,
        }
        rank = Ranks().rank
        if rank == 0:
            state.add_value("trainer", shared)
        own = {"random": random_state(self.wrapped.device), "callbacks": self.callbacks.state_dict()}
        state.add_value(f"ranks/{rank}", own)
        return state

    def restore(self, checkpoint: Checkpoint) -> tuple[Progress, Tally]:
        """Doesn't communicate, since another rank's read may fail."""
        with checkpoint.decoding("trainer"):
            shared = checkpoint.value("trainer")
            self._check_examples(shared["examples"])
            progress = Progress(**shared["progress"])
            tally = Tally.restored(shared["tally"])
            saved_total = shared["total_steps"]
        self.wrapped.load_checkpoint_state(checkpoint, self.optimizer)
        with checkpoint.decoding("trainer"):
            self.scheduler.load_state_dict(shared["scheduler"])
            if self.scaler and shared["scaler"]:
                self.scaler.load_state_dict(shared["scaler"])
        if self.scheduler.needs_total_steps and saved_total != self.total_steps:
            change = f"from {saved_total} to {self.total_steps} steps"
            logger.warning("The run's length changes %s, which stretches its learning-rate schedule.", change)
        self._restore_own(checkpoint, progress.step)
        return progress, tally

    def seed_generators(self, *when: int) -> None:
        """Ranks that have different rows, or different layers, draw different numbers."""
        seed_all(derive_seed(self.seed, self._drawing_rank(), *when))

    def _check_examples(self, saved: int | None) -> None:
        size = self.loader.order.size
        if None not in (size, saved) and size != saved:
            raise ConfigurationError(
                f"{self.loader.path}: has {size} examples, but had {saved} when the run was saved, "
                "so its place in the data is lost. To train on new data from these weights, "
                "use trainer.initial_weights."
            )

    def _restore_own(self, checkpoint: Checkpoint, step: int) -> None:
        """On another number of ranks, all take the first rank's callbacks, and draw new random numbers."""
        ranks = Ranks()
        is_same_count = checkpoint.manifest.world_size == ranks.size
        name = f"ranks/{ranks.rank if is_same_count else 0}"
        with checkpoint.decoding(name):
            callbacks = checkpoint.value(name)["callbacks"]
        self.callbacks.load_state_dict(callbacks)

        self.seed_generators(step)
        if is_same_count:
            name = f"ranks/{self._drawing_rank()}"
            with checkpoint.decoding(name):
                set_random_state(self.wrapped.device, checkpoint.value(name)["random"])

    def _drawing_rank(self) -> int:
        """Ranks that each compute a part of the same layers must draw the same numbers, or the parts would not fit."""
        return Ranks().rank - self.wrapped.arrange_ranks().index("context", "tensor")
