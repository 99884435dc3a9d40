"""Seeding, saving and restoring the generators of Python, NumPy and torch together."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from accel.common import devices


def derive_seed(*parts: int) -> int:
    """A seed that depends on all the parts, and is unrelated to that of any other parts."""
    return int(np.random.SeedSequence([len(parts), *parts]).generate_state(1)[0])


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def random_state(device: torch.device) -> dict[str, Any]:
    version, words, gaussian = random.getstate()
    return {
        "python": (version, np.array(words), gaussian),
        "numpy": np.random.get_state(legacy=False),
        "torch": devices.rng_state(device),
    }


def set_random_state(device: torch.device, state: dict[str, Any]) -> None:
    version, words, gaussian = state["python"]
    random.setstate((version, tuple(words.tolist()), gaussian))
    np.random.set_state(state["numpy"])
    devices.set_rng_state(device, state["torch"])


def torch_generator_mark(device: torch.device) -> object:
    """Return a snapshot that equals a later one if nothing has drawn from torch's generators in between."""
    return [state.numpy().tobytes() for state in devices.rng_state(device).values()]


def plain_generators_mark() -> object:
    """Like `torch_generator_mark`, for the generators of Python and NumPy."""
    _, words, *position = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), position


@contextmanager
def preserved_randomness(device: torch.device) -> Iterator[None]:
    """Restore all RNG states after the block, so that later draws are as if it had not run."""
    state = random_state(device)
    try:
        yield
    finally:
        set_random_state(device, state)


@contextmanager
def seeded(*parts: int) -> Iterator[None]:
    """Seed the CPU's generators from `parts` for the block, and restore their states after it."""
    seed = derive_seed(*parts)
    with preserved_randomness(devices.HOST):
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        yield
