"""One rank's part of a step: which rows make up each of its microbatches, and how much each computes."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from accel.costs.microbatches import rounded_length
from accel.costs.packing import Packing, rounded_total
from accel.data.collation import Instance
from accel.data.dealing import Dealer
from accel.data.packed_dealing import PackedDealer
from accel.data.pools import pool_of
from accel.data.reader import DatasetReader
from accel.data.row_tree import RowTree, Text, joined_tokens, texts_of
from accel.data.shapes import with_rounding_row


@dataclass(frozen=True)
class Work:
    """How what is computed differs from the rows as they are read, in tokens."""

    padding: int = 0
    """Beyond what the rows' lengths tell: a joined total is rounded, and each side of a pair is padded by itself."""
    skipped: int = 0
    """Not computed, as they repeat a prefix, or no target depends on them."""
    headless: int = 0
    """Computed, less the targets, if the head runs only at those."""

    def __add__(self, other: "Work") -> "Work":
        return Work(self.padding + other.padding, self.skipped + other.skipped, self.headless + other.headless)


@dataclass(frozen=True)
class Hand:
    batches: list[list[int]]
    """Indices into the step's rows."""
    passes_needed: int
    """With fewer microbatches, the rank may have to run fillers."""
    padded_tokens: int
    """Of the whole step, as far as its lengths tell."""


@dataclass(frozen=True)
class Hands:
    """Deals as suits what the model packs."""

    dealer: Dealer
    reader: DatasetReader
    packing: Packing = field(default_factory=Packing)
    head_share: float = 0.0
    """The head's part of a token's arithmetic."""
    least_microbatches: int = 1

    def deal(self, rank: int, lengths: Sequence[int], read: Callable[[int], Instance], longest: int = 0) -> Hand:
        """`read` must give the same on every rank. If lengths are rounded, they are so up to `longest`."""
        if self.packing.joins_rows:
            batches = self._joined(rank, lengths, read) if self.dealer.balance else self.dealer.deal(lengths)[rank]
            # What other pools have is not known here.
            return Hand(batches, len(lengths) if self.dealer.lockstep else 1, sum(lengths))
        deal = self.dealer.deal(lengths)
        padded = sum(_padded([lengths[row] for row in batch], longest) for hand in deal for batch in hand)
        return Hand(deal[rank], max(map(len, deal)) if self.dealer.lockstep else 1, padded)

    def tokens(self, instances: Sequence[Instance], longest: Instance | None = None) -> int:
        """What a pass over these computes. With `longest`, their lengths are rounded."""
        if not self.packing.joins_rows:
            padded = with_rounding_row(instances, longest) if longest else instances
            return len(instances) * self.reader.padded_length(padded)
        return self._rounded(self._joined_tokens(instances, [texts_of(instance) for instance in instances]))

    def within_limit(self, instances: Sequence[Instance], longest: Instance | None = None) -> list[range]:
        """The rows in runs that keep to `max_tokens`: as a rule one, but a deal is made from estimates."""
        limit = self.dealer.max_tokens
        if limit is None or self.tokens(instances, longest) <= limit:
            return [range(len(instances))]
        runs = []
        start = 0
        while start < len(instances):
            size = self.rows_that_fit(instances[start:], longest)
            runs.append(range(start, start + size))
            start += size
        return runs

    def rows_that_fit(self, instances: Sequence[Instance], longest: Instance | None = None) -> int:
        """How many of the first rows keep to `max_tokens`, and at least 1."""
        limit = self.dealer.max_tokens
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
        """Of the rows that were dealt as one microbatch, with these `lengths`, and are run as `passes`."""
        packing = self.packing
        texts = [[texts_of(instance) for instance in each] for each in passes] if packing != Packing() else []
        if packing.joins_rows:
            totals = list(map(self._joined_tokens, passes, texts))
            computed = sum(totals)
            # The model leaves a batch as it is if rounding would make it no smaller.
            as_padded = [len(each) * self.reader.padded_length(each) for each in passes]
            padding = sum(map(min, map(self._rounded, totals), as_padded)) - computed
            work = Work(padding=max(padding, 0), skipped=max(sum(lengths) - computed, 0))
        else:
            computed = sum(lengths)
            foreseen = _padded(lengths, self.reader.length(longest) if longest else 0)
            has_sides = type(self.reader).padded_length is not DatasetReader.padded_length
            is_as_foreseen = len(passes) == 1 and not has_sides
            work = Work() if is_as_foreseen else Work(sum(self.tokens(each, longest) for each in passes) - foreseen)
        rows = [row for each in texts for row in each]
        if packing.chunks_head and all(rows):
            return replace(work, headless=computed - sum(text.targets for row in rows for text in row))
        return work

    def _joined(self, rank: int, lengths: Sequence[int], read: Callable[[int], Instance]) -> list[list[int]]:
        dealer = self.dealer
        pool = pool_of(rank, dealer.ranks, lengths)
        texts = [texts_of(read(row)) for row in pool.rows] if self._deals_by_tokens else []
        if texts and all(texts):
            tree = RowTree.of_texts(texts, self.packing, self.head_share)
        else:
            tree = RowTree.of_lengths([lengths[row] for row in pool.rows])
        deal = PackedDealer(
            ranks=len(pool.ranks),
            batch_size=dealer.batch_size,
            overhead=dealer.overhead,
            lockstep=dealer.lockstep and dealer.ranks > 1,
            max_tokens=dealer.max_tokens and self._most_before_rounding(dealer.max_tokens),
            least_microbatches=self.least_microbatches,
        ).deal(tree)
        return [[pool.rows[row] for row in batch] for batch in deal[rank - pool.ranks.start]]

    @property
    def _deals_by_tokens(self) -> bool:
        """Not if the reader changes each row as it is used, as masking does: what is stored then tells nothing."""
        is_kept_as_read = type(self.reader).randomize is DatasetReader.randomize
        return is_kept_as_read and (self.packing.shares_prefixes or self.packing.chunks_head)

    def _joined_tokens(self, instances: Sequence[Instance], texts: Sequence[Sequence[Text]]) -> int:
        return joined_tokens(texts, self.packing) if all(texts) else sum(map(self.reader.length, instances))

    def _rounded(self, total: int) -> int:
        return rounded_total(total) if self.packing.repeats_shapes else total

    def _most_before_rounding(self, limit: int) -> int:
        return max(bisect_right(range(1, limit + 1), limit, key=self._rounded), 1)


def _padded(lengths: Sequence[int], longest: int) -> int:
    return len(lengths) * (min(rounded_length(max(lengths)), longest) if longest else max(lengths))
