"""torch's process-wide switches for how arithmetic is done."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from accel.training.settings import TrainerSettings


@contextmanager
def numerics(settings: TrainerSettings) -> Iterator[None]:
    """Apply `matmul_precision` and `deterministic` during the block. What is unset stays as the program has it."""
    with ExitStack() as undo:
        if settings.matmul_precision:
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision(settings.matmul_precision)
        if settings.deterministic:
            _make_deterministic(undo)
        yield


def _make_deterministic(undo: ExitStack) -> None:
    # cuBLAS repeats its results only with a workspace of fixed size, which it reads at its first use.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    undo.callback(
        torch.use_deterministic_algorithms,
        torch.are_deterministic_algorithms_enabled(),
        warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    torch.use_deterministic_algorithms(True)
    # Choosing among kernels by timing them can end differently in each run.
    undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
    torch.backends.cudnn.benchmark = False
