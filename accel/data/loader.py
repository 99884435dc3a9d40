"""From a data path to this rank's microbatches of each step, made in this process or by loader workers."""

import copy
import itertools
import logging
import multiprocessing
import multiprocessing.util
import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
import torch.utils.data
from torch.utils._pytree import tree_map_only
from torch.utils.data._utils.signal_handling import _remove_worker_pids

from accel.common.arithmetic import ceil_div
from accel.common.errors import AccelError, ConfigurationError, TrainingError
from accel.common.processes import die_with_parent, ignore_stop_signals
from accel.common.randomness import seeded
from accel.common.ranks import Ranks
from accel.data.batching.costs import Packing
from accel.data.batching.padded import BatchPartitioner
from accel.data.batching.partition import MicrobatchPlanner, Work, can_round
from accel.data.cached_reader import corpus_for, load_files, load_stream
from accel.data.collation import Batch, Instance
from accel.data.locating import locate
from accel.data.mixing import MixedOrder, make_order
from accel.data.order import ExampleKey, Order, Position, Rows
from accel.data.reader import Dataset, DatasetReader
from accel.data.rollouts import Group, Rollout, RolloutOrder, StandIns
from accel.data.settings import LoaderSettings
from accel.data.sources.corpus import AnyDataPath

logger = logging.getLogger(__name__)

_DEATHS_AT_ONE_STEP = 2


class Example(NamedTuple):
    key: ExampleKey
    instance: Instance


@dataclass(frozen=True)
class Step:
    """This rank's part of one optimizer step. The counts are of the whole step."""

    batches: list[Batch]
    spare: Batch | None
    """Copies of the step's shortest row, to run as a filler (dummy microbatch) if another rank may have more."""
    rows: int
    tokens: int
    padded_tokens: int
    following: Position
    ends_epoch: bool
    keys: list[tuple[ExampleKey, ...]] = field(default_factory=list)
    """For each of `batches`, which examples its rows are."""
    work: Work = field(default_factory=Work)
    """Counts for this rank's `batches` alone, since it may not have read the other rows."""
    spare_keys: tuple[ExampleKey, ...] = ()
    position: Position = field(default_factory=Position)

    # For a model that trains on its own samples.
    groups: Sequence[Group] = ()
    """All of the step's prompts."""
    iteration: int = 0
    """How many steps before this one have had the same prompts."""
    loader: "DataLoader | None" = None
    """Set as long as the step has only prompts, and no `batches`. Its `with_rows` makes those."""
    examples: Sequence[Example] = ()
    """From then on, the rows of all ranks."""
    counts: dict[str, list[float]] = field(default_factory=dict)
    """Of the samples, on the first rank. They add to those of the passes."""

    def pin_memory(self) -> "Step":
        return replace(self, batches=tree_map_only(torch.Tensor, torch.Tensor.pin_memory, self.batches))


class DataLoader:
    """Gives one rank its part of each step. Which examples make up a step doesn't depend on the ranks."""

    def __init__(
        self,
        reader: DatasetReader,
        path: AnyDataPath,
        settings: LoaderSettings,
        seed: int = 0,
        *,
        ranks: Ranks | None = None,
    ) -> None:
        """`settings` should be `in_steps` or `resolved`; if not, a step is one batch.

        If all of `ranks` make the same loader at once, they divide the tokenising among them.
        """
        corpus = corpus_for(reader, path)
        self.reader = reader
        self.path = corpus.files[0] if len(corpus.files) == 1 else corpus.name
        self.settings = settings.resolved(1)
        self.goes_by_memory = settings.batch_size is None and settings.max_tokens is None
        """Whether the settings leave the size of a pass open, so that a trainer sets `max_tokens`."""
        self._max_tokens = settings.max_tokens
        self.memory_limit: int | None = None
        """A bound on `max_tokens`, whatever that is set to, since a larger pass has run out of memory."""
        self.alone_above: int | None = None
        """From the next `distribute` on, a row of more tokens than this is run alone, and is not padded."""

        def load(files: Sequence[str]) -> Dataset | None:
            if not settings.streaming:
                return load_files(reader, files, ranks)
            return load_stream(reader, files, ranks) if settings.cache_stream else None

        self.order = make_order(load, reader, corpus, self.settings, seed)
        self.row_order = self.order
        """The order of the rows that passes run on. After `roll_out` they are samples, and those of `order` prompts."""
        self.prompts_in_step: int | None = None
        self.iterations = 1
        """How many steps in a row have the same examples."""
        self._has_batch_size = settings.batch_size is not None
        self.files = corpus.files
        self._seed = seed
        self._workers: _Workers | None = None
        self.distribute(rank=0, ranks=1)
        if self.order.size is not None and not settings.quiet:
            logger.info("%s: %s examples.", corpus.name, f"{self.order.size:,}")

    @property
    def max_tokens(self) -> int | None:
        """The limit in force. A change holds for `samples` at once, and for `steps` from the next `distribute` on."""
        return min(filter(None, [self._max_tokens, self.memory_limit]), default=None)

    @max_tokens.setter
    def max_tokens(self, tokens: int | None) -> None:
        self._max_tokens = tokens

    @property
    def steps_per_epoch(self) -> int | None:
        """Unknown for a stream."""
        steps = self.settings.batches_per_epoch or self.order.steps
        return steps and steps * self.iterations

    def roll_out(self, rollout: Rollout | None, longest_input: int | None, is_training: bool) -> None:
        """Take the examples for prompts, of which a model with a `rollout` draws samples. The first call counts.

        From now on a row is a sample, in `settings` too.
        """
        if rollout is None or self.prompts_in_step:
            return
        kind = type(self.reader)
        if kind.collate is not DatasetReader.collate or kind.randomize is not DatasetReader.randomize:
            raise ConfigurationError(
                f"dataset_reader: the model trains on its own samples, so {kind.__name__} only gives it prompts, and "
                "can't have a `collate` or `randomize` of its own. Use the reader 'prompts', or take those out."
            )
        self.prompts_in_step = self.settings.global_batch_size or 1
        self.iterations = rollout.iterations if is_training else 1
        self.row_order = RolloutOrder(self.order, self.prompts_in_step, rollout, longest_input)
        rows = self.prompts_in_step * rollout.samples
        batch_size = self.settings.batch_size if self._has_batch_size else rows
        self.settings = replace(self.settings, global_batch_size=rows, batch_size=batch_size)
        vars(self).pop("longest_rows", None)
        self.distribute(rank=0, ranks=1)

    def with_rows(self, step: Step, rows: Sequence[Instance | None]) -> Step:
        """Return the step of prompts with a row for each of their samples. `None` leaves one out."""
        first = step.position.step * (self.settings.global_batch_size or 1)
        examples = [Example(ExampleKey(step.position.cycle, first + at), row) for at, row in enumerate(rows) if row]
        return self.planned_again(replace(step, loader=None, examples=examples))

    def distribute(
        self,
        rank: int,
        ranks: int,
        pin_by_default: bool = False,
        repeat_shapes: bool = False,
        *,
        packing: Packing | None = None,
        head_share: float = 0.0,
        least_microbatches: int = 1,
        **costs: Any,
    ) -> None:
        """From now on give the rows of one of several ranks. `costs` may give `overhead` and `lockstep`.

        `packing` is what the model leaves out of a padded batch, and `head_share` its head's part of a token's
        arithmetic. If it joins rows, each rank gets `least_microbatches`, as far as the rows go.
        """
        packing = packing or Packing()
        self.close()
        batch_size = 1 if self.alone_above == 0 else self.settings.batch_size or 1
        balance = self.settings.balance
        # Whoever asks for one row at a time may have a model that can't take padding.
        repeat_shapes = repeat_shapes and balance and batch_size > 1 and can_round(self.reader)
        # With packed sequences, the model rounds the total length instead.
        rounds_rows = repeat_shapes and not packing.joins_rows and self.alone_above is None
        partitioner = BatchPartitioner(
            ranks, batch_size, balance=balance, repeat_shapes=rounds_rows, max_tokens=self.max_tokens, **costs
        )
        planner = MicrobatchPlanner(partitioner, self.reader, packing, head_share, least_microbatches, self.alone_above)
        self._planner = planner
        self._source = _StepSource(self.row_order, planner, rank, self._seed, self.settings)
        wants_pinning = pin_by_default if self.settings.pin_memory is None else self.settings.pin_memory
        self._pins = wants_pinning and torch.accelerator.is_available()

    def redistribute(self) -> None:
        """Keep to a changed `max_tokens`, on the same ranks. An epoch that is being read does so from its next step."""
        self.close()
        partitioner = replace(self._planner.partitioner, max_tokens=self.max_tokens)
        self._planner = replace(self._planner, partitioner=partitioner)
        self._source = _StepSource(self.row_order, self._planner, self._source.rank, self._seed, self.settings)

    def samples(self, ranks: int = 1) -> Iterator[Batch]:
        """Microbatches from the start of the data, the same on every rank, and no larger than one of `ranks` runs."""
        # Tokens are counted with padding, since samples are also run before the model's packing is decided.
        planner = MicrobatchPlanner(
            BatchPartitioner(ranks, self.settings.batch_size or 1, max_tokens=self.max_tokens), self.reader
        )
        for instances in self.row_order.samples(self.sample_size(ranks)):
            with seeded(self._seed):
                rows = [self.reader.randomize(row, (self._seed, number)) for number, row in enumerate(instances)]
            for run in planner.within_limit(rows):
                with seeded(self._seed):
                    batch = self.reader.collate(rows[run.start : run.stop])
                yield batch

    def sample_size(self, ranks: int = 1) -> int:
        """The most rows of a microbatch from `samples`."""
        step_size = self.settings.global_batch_size or 1
        batch_size = self.settings.batch_size or 1
        rows = ceil_div(step_size, ranks)
        if batch_size >= step_size:
            # Nobody has said how many rows fit. The first sample is padded to the longest example, so it gets as
            # many rows as then make up a rank's usual tokens.
            rows = int(rows * self.row_order.mean_share_of_longest())
        rows = max(rows, 2)  # batch norm refuses one row
        if self.max_tokens:
            rows = min(rows, max(self.max_tokens // self.longest_length(), 1))
        return min(rows, batch_size, step_size, self.row_order.size or rows)

    def longest_length(self) -> int:
        """The tokens of the longest example; for a stream, of those in its first step."""
        return max([1, *(self.reader.padded_length([instance]) for instance in self.longest_rows)])

    def longest_batch(self, rows: int) -> Batch:
        """Return a batch of `rows` copies of the longest example, whatever the limits."""
        with seeded(self._seed):
            copies = [self.reader.randomize(self.longest_rows[0], (self._seed, number)) for number in range(rows)]
            return self.reader.collate(copies)

    def follow_limit(self, training: "DataLoader") -> None:
        """If the size of a pass is left open, keep to what training shows to fit."""
        if self.goes_by_memory and self is not training:
            self.max_tokens = training.max_tokens or (training.settings.batch_size or 1) * training.longest_length()

    def steps(self, start: Position = Position(), done_in_epoch: int = 0) -> Iterator[Step]:  # noqa: B008
        """The rest of an epoch."""
        done_in_epoch, first = divmod(done_in_epoch, self.iterations)
        for step in self._read_steps(start, done_in_epoch):
            step = replace(step, loader=self) if step.groups else step
            for iteration in range(first, self.iterations - 1):
                yield replace(step, iteration=iteration, following=step.position, ends_epoch=False)
            yield replace(step, iteration=self.iterations - 1)
            first = 0

    def _read_steps(self, start: Position, done_in_epoch: int) -> Iterator[Step]:
        source = None
        while source is not self._source:
            source = self._source
            source.start_at(start, done_in_epoch)
            for step in self._from_workers(start, done_in_epoch) if self.settings.num_workers else source.steps():
                yield step.pin_memory() if self._pins else step
                start = step.following
                done_in_epoch += 1
                if source is not self._source:  # the steps that were made ahead are of the old partition
                    if step.ends_epoch:
                        return
                    break

    def planned_again(self, step: Step) -> Step:
        """The same examples, in the microbatches that they get now."""
        if not step.examples:
            return self._source.step(next(self.row_order.rows_from(step.position)), step.ends_epoch)
        keys, instances = zip(*step.examples, strict=True)
        rows = Rows(step.position, list(map(self.reader.length, instances)), instances.__getitem__, ends_cycle=False)
        made = self._source.step(rows, step.ends_epoch)
        # It has numbered the rows without the gaps of those that are left out.
        own = {self._source.key(rows, row): key for row, key in enumerate(keys)}
        return replace(
            step,
            batches=(made.pin_memory() if self._pins else made).batches,
            spare=made.spare,
            rows=len(step.groups),
            tokens=made.tokens,
            padded_tokens=made.padded_tokens,
            work=made.work,
            keys=[tuple(own[key] for key in batch) for batch in made.keys],
            spare_keys=tuple(own[key] for key in made.spare_keys),
        )

    def tokens_of(self, instances: Sequence[Instance]) -> int:
        """What a microbatch of these rows counts towards `max_tokens`."""
        return self._planner.tokens(instances)

    def place_of(self, key: ExampleKey | None) -> str:
        """The file and line of an example, as far as they can be found. Without a key, of the longest."""
        if isinstance(self.row_order, RolloutOrder):
            return self.row_order.place_of(key)
        if key is None:
            return locate(self.reader, self.files, self.longest_rows[0]) or f"{self.path}: the longest example"
        step, row = divmod(key.place, self.settings.global_batch_size or 1)
        found = locate(self.reader, self.files, next(self.order.rows_from(Position(key.cycle, step))).instance(row))
        return found or f"{self.path}: example {key.place + 1} in the order of epoch {key.cycle}"

    def examples_at(self, position: Position, seed: int = 0) -> list[Example]:
        """All of a step's, whichever ranks they go to. `seed` is for what the reader draws though it shouldn't."""
        rows = next(self.row_order.rows_from(position))
        with seeded(seed):
            places = range(len(rows.lengths))
            return [Example(self._source.key(rows, row), self._source.instance(rows, row)) for row in places]

    def within_limit(self, instances: Sequence[Instance]) -> list[range]:
        """These rows in runs that keep to `max_tokens`."""
        return self._planner.within_limit(instances)

    def resized(self, batch_size: int | None, max_tokens: int | None) -> "DataLoader":
        """Another loader of the same steps, for which the data need not be read again."""
        other = copy.copy(self)
        other._workers = None
        other.resize(batch_size, max_tokens)
        other.distribute(rank=0, ranks=1)
        return other

    def resize(self, batch_size: int | None, max_tokens: int | None) -> None:
        """Set the limits of a microbatch, from the next `distribute` on."""
        self.settings = replace(self.settings, batch_size=batch_size, max_tokens=max_tokens).resolved(1)
        self._has_batch_size = batch_size is not None
        self.goes_by_memory = batch_size is None and max_tokens is None
        self.max_tokens = max_tokens

    def close(self) -> None:
        """End the workers."""
        if self._workers:
            self._workers.close()
        self._workers = None

    @cached_property
    def longest_rows(self) -> list[Instance]:
        """A list of the longest known example, which is empty for an empty stream."""
        with seeded(self._seed):
            longest = self.row_order.longest()
            known = [longest] if longest else next(self.row_order.samples(self.settings.global_batch_size or 1), [])
        return [max(known, key=self.reader.length)] if known else []

    def _from_workers(self, position: Position, done_in_epoch: int) -> Iterator[Step]:
        """Yield the workers' steps. A step depends only on its position, so new workers can resume if one dies."""
        deaths = 0
        is_epoch_read = False
        # New workers would read the stream from its top, to find where the last epoch ended.
        ends_midway = self.settings.batches_per_epoch is not None or isinstance(self.order, MixedOrder)
        must_persist = ends_midway and self.order.is_slow_to_restart
        while not is_epoch_read:
            self._workers = self._workers or _Workers(self._source, self.settings, must_persist)
            try:
                for step in self._workers.steps():
                    yield step
                    is_epoch_read = step.ends_epoch
                    position = step.following
                    done_in_epoch += 1
                    deaths = 0
                return
            except _WorkerDied as how:
                deaths += 1
                self.close()
                if deaths == _DEATHS_AT_ONE_STEP:
                    raise TrainingError(
                        f"{self.path}: a loader worker {how} before step {done_in_epoch + 1} of the epoch, and so had "
                        "the one before it. Set data_loader.num_workers to 0 to see why, and pass --recover."
                    ) from None
                logger.warning("A loader worker %s. New ones go on from there.", how)
                self._source.start_at(position, done_in_epoch)


class _StepSource(torch.utils.data.IterableDataset):
    """Makes the steps of an epoch. Each depends on its position alone, so any process can make any of them."""

    def __init__(
        self, order: Order, planner: MicrobatchPlanner, rank: int, seed: int, settings: LoaderSettings
    ) -> None:
        self._order = order
        self._planner = planner
        self._reader = planner.reader
        self._partitioner = planner.partitioner
        self.rank = rank
        self._seed = seed
        self._settings = settings
        self._start = multiprocessing.RawArray("q", 3)  # shared, so that persistent workers see each epoch's
        self._left_off: dict[Position, Iterator[Rows]] = {}
        """Where the last epoch ended, so that the next need not find that place again."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_left_off": {}}

    def __iter__(self) -> Iterator[Step | AccelError]:
        """Yield a loader worker's steps. Of n workers, each makes every n-th."""
        worker = torch.utils.data.get_worker_info()
        assert worker is not None
        try:
            yield from self.steps(worker.id, worker.num_workers)
        except AccelError as error:  # torch would bury the message in a traceback
            yield error

    def start_at(self, position: Position, done_in_epoch: int) -> None:
        self._start[:] = position.cycle, position.step, done_in_epoch

    def steps(self, first: int = 0, stride: int = 1) -> Iterator[Step]:
        for rows, ends_epoch in itertools.islice(self._epoch(), first, None, stride):
            yield self.step(rows, ends_epoch)

    def step(self, rows: Rows, ends_epoch: bool) -> Step:
        if isinstance(rows, StandIns):  # there is nothing to partition until it has been sampled
            return Step([], None, 0, 0, 0, rows.following, ends_epoch, position=rows.position, groups=rows.groups)
        with seeded(self._seed, rows.position.cycle, rows.position.step, self.rank):
            return self._make(rows, ends_epoch)

    def _epoch(self) -> Iterator[tuple[Rows, bool]]:
        cycle, step, done = self._start
        position = Position(cycle, step)
        limit = self._settings.batches_per_epoch
        all_rows = self._left_off.pop(position, None) or self._order.rows_from(position)
        self._left_off.clear()
        for rows in all_rows:
            done += 1
            ends_epoch = done >= limit if limit else rows.ends_cycle
            if ends_epoch:
                self._left_off = {rows.following: all_rows}
            yield rows, ends_epoch
            if ends_epoch:
                return

    def _make(self, rows: Rows, ends_epoch: bool) -> Step:
        lengths = rows.lengths
        position = rows.position
        rows = replace(rows, instance=cache(rows.instance))
        longest = self._row_to_round_by(rows)
        with seeded(self._seed, position.cycle, position.step):  # same reads on all ranks, so the same partition
            rank_batch = self._planner.partition(
                self.rank, lengths, rows.instance, self._reader.length(longest) if longest else 0
            )

        spare = None
        shortest = lengths.index(min(lengths))
        fitting = 0
        if len(rank_batch.batches) < rank_batch.passes_needed:
            pair = [self.instance(rows, shortest)] * min(2, self._partitioner.batch_size)
            fitting = self._planner.rows_that_fit(pair, longest)  # two if possible, since batch norm refuses one row
            spare = self._planner.collate(pair[:fitting], longest)

        batches: list[Batch] = []
        keys = []
        work = Work()
        for planned in rank_batch.batches:
            instances = [self.instance(rows, row) for row in planned]
            runs = self._planner.within_limit(instances, longest)
            passes = [instances[run.start : run.stop] for run in runs]
            work += self._planner.work(passes, [lengths[row] for row in planned], longest)
            batches += [self._planner.collate(each, longest) for each in passes]
            keys += [tuple(self.key(rows, planned[index]) for index in run) for run in runs]
        return Step(
            batches=batches,
            spare=spare,
            rows=len(lengths),
            tokens=sum(lengths),
            padded_tokens=rank_batch.padded_tokens,
            following=rows.following,
            ends_epoch=ends_epoch,
            keys=keys,
            work=work,
            spare_keys=(self.key(rows, shortest),) * fitting,
            position=position,
        )

    def _row_to_round_by(self, rows: Rows) -> Instance | None:
        """Return the example that caps length rounding, or None for no rounding.

        Rows that all have one length are never padded: the model may not expect it.
        """
        lengths = rows.lengths
        if not self._partitioner.repeat_shapes or min(lengths) == max(lengths):
            return None
        longest = self._order.longest() or rows.instance(lengths.index(max(lengths)))
        with seeded(self._seed):  # the real rows draw what they would without it
            return self._reader.randomize(longest, (self._seed,))

    def key(self, rows: Rows, row: int) -> ExampleKey:
        step_size = self._settings.global_batch_size or 1
        return ExampleKey(rows.position.cycle, rows.position.step * step_size + row)

    def instance(self, rows: Rows, row: int) -> Instance:
        return self._reader.randomize(rows.instance(row), (self._seed, *self.key(rows, row)))


# Worker processes that prefetch a rank's steps, by way of torch's DataLoader.


class _WorkerDied(Exception):
    """A loader worker exited or was killed. The message says how."""


class _Workers:
    def __init__(self, source: _StepSource, settings: LoaderSettings, must_persist: bool) -> None:
        self._loader = torch.utils.data.DataLoader(
            source,
            batch_size=None,
            num_workers=settings.num_workers,
            worker_init_fn=_set_up_worker,
            multiprocessing_context=settings.start_method,
            generator=torch.Generator(),  # or starting an epoch would draw from the model's generator
            persistent_workers=settings.persistent_workers or must_persist,
        )
        self._shutdown: Any = None

    def steps(self) -> Iterator[Step]:
        """Yield the source's steps, from the position last given to its `start_at`."""
        steps: Any = iter(self._loader)
        # torch's SIGCHLD check would raise at a worker's death, in the middle of the rank's work.
        if steps._worker_pids_set:
            _remove_worker_pids(id(steps))
            steps._worker_pids_set = False
        if self._shutdown:
            self._shutdown.cancel()
        # The workers ignore SIGTERM, with which multiprocessing would end them at exit, so they are asked first.
        self._shutdown = multiprocessing.util.Finalize(self, steps._shutdown_workers, exitpriority=100)
        while (step := _next_step(steps)) is not None:
            if isinstance(step, AccelError):
                raise step
            yield step

    def close(self) -> None:
        if self._shutdown:
            self._shutdown()


def _next_step(steps: Any) -> Step | AccelError | None:
    try:
        step: Step | AccelError | None = next(steps, None)
    except (RuntimeError, OSError, EOFError):
        for worker in steps._workers:
            worker.join(0.1)  # a broken connection can show before the death does
        codes = [worker.exitcode for worker in steps._workers if worker.exitcode]
        if not codes:  # the reader's own error
            raise
        for worker in steps._workers:
            worker.kill()  # the dead one may have held the lock of the queue that they share
        how = f"was killed by {signal.Signals(-codes[0]).name}" if codes[0] < 0 else f"exited with status {codes[0]}"
        raise _WorkerDied(how) from None
    return step


def _set_up_worker(index: int) -> None:
    """Ignore stop signals: a scheduler or a terminal signals the workers too, but the rank needs them for its step."""
    ignore_stop_signals()
    die_with_parent()
