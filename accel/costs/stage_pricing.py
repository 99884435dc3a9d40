"""The time of a step and the memory of a rank, for a pipeline that is cut between layers.

A step takes as long as its slowest rank works, plus the time for which that rank waits while the pipeline fills and
drains. The cuts are those for which the slowest chunk is fastest, of all under which every chunk fits; where none fit,
those that need least memory. All runs of layers are priced at once, as tables that are indexed [start, stop].
"""

import itertools
from dataclasses import replace

import numpy as np

from accel.costs.layers import least_largest, run_sums, tabulate_weights
from accel.costs.layouts import Layout, Price
from accel.costs.pricing import Situation, optimizer_seconds

_OPERATIONS_A_MICROBATCH = 100
_BUCKET_BYTES = 16 << 20


def price_with_stages(layout: Layout, situation: Situation) -> Price | None:
    """`None` if the model has too few layers."""
    pipeline = _Pipeline(layout, situation)
    chunks = range(layout.stages * layout.timetable.chunks_per_rank)
    can_cut = np.array([True, *map(bool, situation.workload.starts[1:]), True])
    if can_cut.sum() <= len(chunks):
        return None

    memory = [np.where(can_cut[:, None], pipeline.memory(chunk), np.inf) for chunk in chunks]
    allowed = situation.memory_limit / layout.timetable.chunks_per_rank
    fitting = (np.where(np.isfinite(table) & (table <= allowed), pipeline.seconds, np.inf) for table in memory)
    bounds = least_largest(fitting) or least_largest(memory)
    assert bounds is not None

    runs = list(itertools.pairwise(bounds))
    by_rank = np.zeros((3, layout.stages))
    for chunk, run in enumerate(runs):
        by_rank[:, _stage_of(chunk, layout)] += (pipeline.seconds[run], pipeline.microbatch[run], memory[chunk][run])
    seconds, microbatch, held = by_rank
    slowest = seconds.argmax()

    # With a single microbatch no schedule has anything to fill the wait with.
    timetable = layout.timetable
    filling = timetable.bubble / timetable.chunks_per_rank if pipeline.count >= layout.stages else 1.0
    waiting = filling * (microbatch.sum() - microbatch[slowest])
    cuts = tuple(str(situation.workload.starts[start]) for start in bounds[1:-1])
    return Price(float(seconds[slowest] + waiting), float(held.max()), situation.load.microbatches, cuts)


def _stage_of(chunk: int, layout: Layout) -> int:
    round_, stage = divmod(chunk, layout.stages)
    return layout.stages - 1 - stage if layout.timetable.is_folded and round_ % 2 else stage


class _Pipeline:
    def __init__(self, layout: Layout, situation: Situation) -> None:
        self._layout = layout
        self._situation = situation
        work = situation.workload
        load = situation.load
        rates = situation.hardware.rates
        self._weights = tabulate_weights(tuple(work.weights), work.num_layers)
        self._stages = situation.hardware.network.circle(layout.stages)
        self._replicas = situation.hardware.network.circle(layout.replicas, stride=layout.stages)

        # The replica with most work in each step sets the time.
        busiest = load.tokens.sum(2).argmax(1)
        steps = np.arange(len(busiest))
        tokens = load.tokens[steps, busiest]  # (steps, microbatches)
        forward, backward = work.pass_seconds(rates, tokens, load.pairs[steps, busiest])
        by_layer = forward * (2 if situation.recompute else 1) + backward * (1 + layout.timetable.extra_work)
        self.count = float((tokens > 0).sum(1).mean())

        crossing = _at_cuts(work.at(tokens[tokens > 0].mean()).output)
        sending = self._stages.send_seconds(crossing) * (crossing > 0)
        fixed = _OPERATIONS_A_MICROBATCH * rates.operation_seconds
        self.microbatch = run_sums(by_layer.sum(1).mean(0) / self.count) + fixed + sending[:, None] + sending[None, :]
        """The seconds of an average one."""
        self.seconds = self.count * self.microbatch + self._seconds_after_passes()
        """Of a step, without the waiting."""

        counts = work.at(load.most_tokens)
        self._kept = run_sums(counts.kept)
        self._working = _run_maxima(counts.working)
        crossing = _at_cuts(counts.output)
        self._messages = crossing[:, None] + crossing[None, :]

    def memory(self, chunk: int) -> np.ndarray:
        layout = self._layout
        load = self._situation.load
        weights = self._weights
        updated = weights.trainable / (layout.replicas if layout.shard_optimizer else 1)
        lasting = weights.held + self._situation.workload.optimizer_states * updated

        in_flight = layout.timetable.in_flight(layout.stages, load.microbatches, chunk)
        put_off = layout.timetable.put_off(layout.stages, load.microbatches, chunk)
        alive = min(1 + put_off, in_flight) if self._situation.recompute else in_flight
        # Each microbatch on its way has its ends, and one more message is arriving, and one leaving.
        passing = alive * self._kept + self._working + (in_flight + 2) * self._messages
        if load.can_accumulate:
            return np.asarray(lasting + weights.trainable + passing)
        return np.asarray(lasting + np.maximum(passing, weights.trainable + self._working))

    def _seconds_after_passes(self) -> np.ndarray:
        layout = self._layout
        trainable = self._weights.trainable
        tensors = run_sums(self._situation.workload.by_layer.trainable_tensors)
        buckets = np.ceil(trainable / _BUCKET_BYTES)

        seconds = self._replicas.seconds("all_reduce", trainable, buckets)
        tied = self._weights.shared
        seconds = seconds + replace(self._stages, size=2).seconds("all_reduce", tied, tied > 0)
        if layout.shard_optimizer:
            seconds = seconds + self._replicas.seconds("gather", trainable, buckets)
            trainable = trainable / layout.replicas
        return np.asarray(seconds + optimizer_seconds(self._situation, trainable, tensors))


def _at_cuts(output: np.ndarray) -> np.ndarray:
    """What crosses each place, from each layer's output. The model's ends are no cuts: (layers + 1,)"""
    return np.concatenate([[0], output[:-1], [0]])


def _run_maxima(by_layer: np.ndarray) -> np.ndarray:
    places = np.arange(len(by_layer) + 1)
    is_inside = places[:, None] < places[None, :]  # whether the layer before `stop` is in the run: (start, stop)
    return np.maximum.accumulate(np.where(is_inside, np.concatenate([[0], by_layer]), 0), axis=1)
