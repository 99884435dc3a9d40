"""The two ways of shuffling one pass through some examples: all at once, or through a buffer."""

import itertools
import random
from collections.abc import Iterator
from typing import TypeVar

import numpy as np

T = TypeVar("T")

_DRAWS_AT_ONCE = 1 << 18


def permutation(count: int, seed: int | None) -> np.ndarray:
    """Without a seed, the numbers stay in order."""
    order = np.arange(count, dtype=np.min_scalar_type(count))
    if seed is not None:  # NumPy promises that this generator's output never changes
        np.random.RandomState(seed).shuffle(order)
    return order


def through_buffer(items: Iterator[T], capacity: int, seed: int | None) -> Iterator[T]:
    """Each new item takes the place of a held one, drawn at random, which comes out."""
    if seed is None:
        yield from items
    else:
        yield from _exchange(list(itertools.islice(items, capacity)), items, random.Random(seed))


def numbers_through_buffer(count: int, capacity: int, seed: int | None, skip: int) -> Iterator[int]:
    """`through_buffer` of the numbers below `count`, without its first `skip`, which take next to no time."""
    if seed is None:
        return iter(range(skip, count))
    size = min(capacity, count)
    draws = min(skip, count - size)

    # Python and NumPy have the same generator, so NumPy can make the skipped draws and hand the state back.
    generator = random.Random(seed)
    version, words, _ = generator.getstate()
    twin = np.random.RandomState()
    twin.set_state(("MT19937", np.array(words[:-1], dtype=np.uint32), words[-1], 0, 0.0))
    held = np.arange(size)
    for start in range(0, draws, _DRAWS_AT_ONCE):
        arrivals = size + np.arange(start, min(start + _DRAWS_AT_ONCE, draws))
        places = (twin.random_sample(len(arrivals)) * size).astype(np.int64)
        np.maximum.at(held, places, arrivals)  # a place holds the last that arrived there
    state = twin.get_state(legacy=False)["state"]
    generator.setstate((version, (*state["key"].tolist(), int(state["pos"])), None))

    rest = _exchange(held.tolist(), iter(range(size + draws, count)), generator)
    return itertools.islice(rest, skip - draws, None)


def _exchange(held: list[T], items: Iterator[T], generator: random.Random) -> Iterator[T]:
    for item in items:
        index = int(generator.random() * len(held))
        yield held[index]
        held[index] = item
    yield from sorted(held, key=lambda _: generator.random())
