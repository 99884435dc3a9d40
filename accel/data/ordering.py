"""Choosing the order for a data path."""

from collections.abc import Sequence
from functools import partial

from accel.common.errors import DataError, some_of
from accel.common.randomness import seeded
from accel.common.ranks import Ranks
from accel.data.corpus_reading import cached_stream, load_files, stream_files
from accel.data.mixing import IndexedSupply, MixedOrder, StreamedSupply, Supply
from accel.data.order import CachedStreamOrder, IndexedOrder, Order, StreamedOrder
from accel.data.reader import Dataset, DatasetReader
from accel.data.settings import LoaderSettings
from accel.data.sources.corpus import Corpus


def make_order(
    reader: DatasetReader, corpus: Corpus, settings: LoaderSettings, seed: int, ranks: Ranks | None
) -> Order:
    """With `ranks` it is collective."""

    def dataset_of(files: Sequence[str]) -> Dataset | None:
        if not settings.streaming:
            return load_files(reader, files, ranks)
        return cached_stream(reader, files, ranks) if settings.cache_stream else None

    def supply_of(files: Sequence[str]) -> Supply:
        name = some_of(files, 3)
        dataset = dataset_of(files)
        supply: Supply
        if dataset is None:
            supply = StreamedSupply(name, reader, partial(stream_files, reader, files), settings)
        else:
            supply = IndexedSupply(dataset, settings)
        if not supply.size:
            raise DataError(f"{name}: holds no examples, so it can't have a share of the mix.")
        return supply

    with seeded(seed):
        if corpus.weights:
            return MixedOrder(list(map(supply_of, corpus.parts)), corpus.weights, corpus.name, settings, seed)
        dataset = dataset_of(corpus.files)
    if dataset is None:
        return StreamedOrder(reader, partial(stream_files, reader, corpus.files), corpus.name, settings, seed)
    order_class = CachedStreamOrder if settings.streaming else IndexedOrder
    return order_class(dataset, corpus.name, settings, seed)
