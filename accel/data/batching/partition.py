"""Planning one rank's part of a step: the rows of each of its microbatches, and how many tokens each computes."""

import heapq
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import pairwise
from typing import Any

from accel.common.arithmetic import ceil_div
from accel.data.batching.costs import Packing, rounded_length, rounded_total
from accel.data.batching.packed import PackedPartitioner
from accel.data.batching.padded import BatchPartitioner
from accel.data.batching.prefix_tree import PrefixTree, Text, joined_tokens, texts_of
from accel.data.collation import Batch, Instance, Sequences, is_sequence
from accel.data.reader import DatasetReader

ROWS_IN_GROUP = 1024
_BLOCKS_IN_GROUP = 32


# Padding a microbatch to rounded lengths, so that a device sees the same few shapes again and again.
#
# Only the reader knows what its fields are padded with, and which of them may be padded at all. So the rows are
# collated together with the data's longest example, cut down to the rounded lengths, and that extra row is then
# dropped. A field thus never grows past what ordinary batching could have made of it, and one of fixed size stays as it
# is.


def can_round(reader: DatasetReader) -> bool:
    """Return whether `collate` is built in. A user's own may not keep the rows apart along the first dimension."""
    return type(reader).collate.__module__.startswith("accel.")


def _cut_to_fit(value: Any, others: Sequence[Any]) -> Any:
    """Cut each sequence in `value` to the rounded length of the longest in its place among `others`."""
    if isinstance(value, Mapping) and all(isinstance(other, Mapping) for other in others):
        return {key: _cut_to_fit(inner, [other.get(key) for other in others]) for key, inner in value.items()}
    if isinstance(value, Sequences):
        lengths = [list(map(len, other or [])) for other in others]
        longest = rounded_length(max(max(own, default=0) for own in lengths))
        return Sequences(sequence[:longest] for sequence in value[: max(map(len, lengths))])
    if all(map(is_sequence, [value, *others])):
        return value[: rounded_length(max(map(len, others)))]
    return value


def _without_last_row(field: Any) -> Any:
    if isinstance(field, Mapping):
        return {key: _without_last_row(inner) for key, inner in field.items()}
    return field[:-1]


# Balancing groups: dividing a large step so that no rank has to read all of its rows.
#
# To know the rows' shared prefixes and targets, a rank must read them. A thousand rows are enough to balance well, so a
# larger step is first divided among groups of ranks by lengths alone. Each group then balances its own rows.


@dataclass(frozen=True)
class BalancingGroup:
    ranks: range
    rows: Sequence[int]


def balancing_group_of(rank: int, ranks: int, lengths: Sequence[int]) -> BalancingGroup:
    """Return the group that `rank` belongs to, with the group's rows.

    Groups get rows in proportion to their ranks, and tokens roughly so. Consecutive rows mostly stay together.
    """
    count = min(ranks, ceil_div(len(lengths), ROWS_IN_GROUP))
    if count == 1:
        return BalancingGroup(range(ranks), range(len(lengths)))
    members = [range(ranks * group // count, ranks * (group + 1) // count) for group in range(count)]
    # The proportion must be exact, or a step of `batch_size` rows per rank would need an extra microbatch somewhere.
    capacity = [len(lengths) * each.stop // ranks - len(lengths) * each.start // ranks for each in members]

    size = ceil_div(len(lengths), count * _BLOCKS_IN_GROUP)
    blocks = [range(start, min(start + size, len(lengths))) for start in range(0, len(lengths), size)]
    blocks.sort(key=lambda block: sum(lengths[block.start : block.stop]), reverse=True)

    own = next(group for group, each in enumerate(members) if rank in each)
    rows: list[int] = []
    loads = [(0.0, group) for group in range(count)]
    for block in blocks:
        while block:
            load, group = heapq.heappop(loads)
            taken = block[: capacity[group]]
            block = block[len(taken) :]
            capacity[group] -= len(taken)
            if group == own:
                rows += taken
            if capacity[group]:
                heapq.heappush(loads, (load + sum(lengths[taken.start : taken.stop]) / len(members[group]), group))
    return BalancingGroup(members[own], sorted(rows))


# Microbatch plans and their token counts.


@dataclass(frozen=True)
class Work:
    """Token counts by which the computation differs from the rows as they are read."""

    padding: int = 0
    """Padding that the lengths don't predict: a packed total is rounded up, and a pair's sides are padded apart."""
    skipped: int = 0
    """Tokens that are not computed, because they repeat a prefix or no target depends on them."""
    headless: int = 0
    """Computed tokens that skip the LM head, if the head runs only at the targets."""

    def __add__(self, other: "Work") -> "Work":
        return Work(self.padding + other.padding, self.skipped + other.skipped, self.headless + other.headless)


@dataclass(frozen=True)
class RankBatch:
    batches: list[list[int]]
    """The rank's microbatches, each a list of indices into the step's rows."""
    passes_needed: int
    """With fewer microbatches than this, the rank may have to run fillers (dummy microbatches, for the collectives)."""
    padded_tokens: int
    """The tokens of the whole step over all ranks, padding included, as estimated from the lengths."""


@dataclass(frozen=True)
class MicrobatchPlanner:
    """Plans a rank's microbatches with the padded or the packed partitioner, according to the model's `packing`."""

    partitioner: BatchPartitioner
    reader: DatasetReader
    packing: Packing = field(default_factory=Packing)
    head_share: float = 0.0
    """The LM head's fraction of the FLOPs per token."""
    least_microbatches: int = 1
    alone_above: int | None = None
    """A row of more tokens than this gets a microbatch of its own."""

    def partition(
        self, rank: int, lengths: Sequence[int], read: Callable[[int], Instance], longest: int = 0
    ) -> RankBatch:
        """Return the microbatches of `rank`.

        `read` must return the same instances on every rank. If lengths are rounded up, `longest` caps the result.
        """
        if self.packing.joins_rows:
            batches = (
                self._packed_batches(rank, lengths, read)
                if self.partitioner.balance
                else self.partitioner.partition(lengths)[rank]
            )
            # This rank doesn't know how many microbatches other balancing groups have.
            return RankBatch(batches, len(lengths) if self.partitioner.lockstep else 1, sum(lengths))
        partition = self.partitioner.partition(lengths)
        padded = sum(
            _padded([lengths[row] for row in batch], longest) for rank_batch in partition for batch in rank_batch
        )
        return RankBatch(partition[rank], max(map(len, partition)) if self.partitioner.lockstep else 1, padded)

    def collate(self, instances: Sequence[Instance], longest: Instance | None) -> Batch:
        """Collate one microbatch. With `longest`, lengths are rounded up."""
        if not longest:
            return self.reader.collate(instances)
        return _without_last_row(self.reader.collate([*instances, _cut_to_fit(longest, instances)]))

    def tokens(self, instances: Sequence[Instance], longest: Instance | None = None) -> int:
        """Count the tokens that one forward pass over `instances` computes. With `longest`, lengths are rounded up."""
        if not self.packing.joins_rows:
            padded = [*instances, _cut_to_fit(longest, instances)] if longest else instances
            return len(instances) * self.reader.padded_length(padded)
        return self._rounded(self._packed_tokens(instances, [texts_of(instance) for instance in instances]))

    def within_limit(self, instances: Sequence[Instance], longest: Instance | None = None) -> list[range]:
        """Cut the rows into runs that keep to the limits: usually one, but the partition rests on estimates."""
        limit = self.partitioner.max_tokens
        runs = []
        for together in self._around_lone_rows(instances):
            start = together.start
            fits = limit is None or self.tokens(instances[start : together.stop], longest) <= limit
            while start < together.stop:
                size = len(together) if fits else self.rows_that_fit(instances[start : together.stop], longest)
                runs.append(range(start, start + size))
                start += size
        return runs

    def _around_lone_rows(self, instances: Sequence[Instance]) -> list[range]:
        bounds = {0, len(instances)}
        if self.alone_above is not None:
            for row, instance in enumerate(instances):
                if max(self.reader.length(instance), 1) > self.alone_above:
                    bounds |= {row, row + 1}
        return [range(start, stop) for start, stop in pairwise(sorted(bounds))]

    def rows_that_fit(self, instances: Sequence[Instance], longest: Instance | None = None) -> int:
        """Return how many of the first rows fit in `max_tokens`, and at least 1."""
        limit = self.partitioner.max_tokens
        if limit is None:
            return len(instances)

        @cache
        def tokens(count: int) -> int:
            return self.tokens(instances[:count], longest)

        # Doubling first keeps the search to about as many rows as fit.
        bound = 2
        while bound < len(instances) and tokens(bound) <= limit:
            bound *= 2
        return 1 + bisect_right(range(2, min(bound, len(instances)) + 1), limit, key=tokens)

    def work(self, passes: Sequence[Sequence[Instance]], lengths: Sequence[int], longest: Instance | None) -> Work:
        """Count the `Work` of rows that were planned as one microbatch with these `lengths`, and run as `passes`."""
        packing = self.packing
        texts = [[texts_of(instance) for instance in each] for each in passes] if packing != Packing() else []
        if packing.joins_rows:
            totals = list(map(self._packed_tokens, passes, texts))
            computed = sum(totals)
            # The model leaves a batch as it is if rounding would make it no smaller.
            as_padded = [len(each) * self.reader.padded_length(each) for each in passes]
            padding = sum(map(min, map(self._rounded, totals), as_padded)) - computed
            work = Work(padding=max(padding, 0), skipped=max(sum(lengths) - computed, 0))
        else:
            computed = sum(lengths)
            estimated = _padded(lengths, self.reader.length(longest) if longest else 0)
            has_sides = type(self.reader).padded_length is not DatasetReader.padded_length
            is_as_estimated = len(passes) == 1 and not has_sides
            work = Work() if is_as_estimated else Work(sum(self.tokens(each, longest) for each in passes) - estimated)
        rows = [row for each in texts for row in each]
        if packing.chunks_head and all(rows):
            return replace(work, headless=computed - sum(text.targets for row in rows for text in row))
        return work

    def _packed_batches(self, rank: int, lengths: Sequence[int], read: Callable[[int], Instance]) -> list[list[int]]:
        partitioner = self.partitioner
        group = balancing_group_of(rank, partitioner.ranks, lengths)
        texts = [texts_of(read(row)) for row in group.rows] if self._balances_by_tokens else []
        if texts and all(texts):
            tree = PrefixTree.of_texts(texts, self.packing, self.head_share)
        else:
            tree = PrefixTree.of_lengths([lengths[row] for row in group.rows])
        partition = PackedPartitioner(
            ranks=len(group.ranks),
            batch_size=partitioner.batch_size,
            overhead=partitioner.overhead,
            lockstep=partitioner.lockstep and partitioner.ranks > 1,
            max_tokens=partitioner.max_tokens and self._most_before_rounding(partitioner.max_tokens),
            least_microbatches=self.least_microbatches,
        ).partition(tree)
        return [[group.rows[row] for row in batch] for batch in partition[rank - group.ranks.start]]

    @property
    def _balances_by_tokens(self) -> bool:
        """Whether to balance by the tokens themselves. Not if the reader changes them at each use, as masking does."""
        is_kept_as_read = type(self.reader).randomize is DatasetReader.randomize
        return is_kept_as_read and (self.packing.shares_prefixes or self.packing.chunks_head)

    def _packed_tokens(self, instances: Sequence[Instance], texts: Sequence[Sequence[Text]]) -> int:
        return joined_tokens(texts, self.packing) if all(texts) else sum(map(self.reader.length, instances))

    def _rounded(self, total: int) -> int:
        return rounded_total(total) if self.packing.repeats_shapes else total

    def _most_before_rounding(self, limit: int) -> int:
        return max(bisect_right(range(1, limit + 1), limit, key=self._rounded), 1)


def _padded(lengths: Sequence[int], longest: int) -> int:
    return len(lengths) * (min(rounded_length(max(lengths)), longest) if longest else max(lengths))
