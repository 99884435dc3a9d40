"""MRR, nDCG and recall over a whole data set, which no sum of counts can give.

In evaluation, a model's output may have a `ranking`: a dict of tensors with an entry for each row, in one of two forms.

- A retriever gives `query_keys`, `queries` (rows, width), `document_keys` (rows, slots, key length) and `documents`
  (rows, slots, width). A row's first document is relevant to its query. Each query is scored against every document
  of the set, by the dot product.
- A reranker gives `query_keys`, and `scores` and `is_relevant` (rows,). Each query's own rows are ranked.

A key says which text a vector is of: integers from 0 up, such as its tokens, padded with -1. An empty slot's is all -1.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import fmean

import torch
from torch import Tensor

from accel.common.devices import HOST
from accel.common.ranks import Ranks

_CUTOFF = 10
_RECALL_CUTOFFS = (1, 10, 100)
_PAIRS_IN_BLOCK = 1024
_DOCUMENTS_IN_BLOCK = 4096
_TIE = 1e-12
"""Two float64 dot products of the same vectors may differ by this, if they are summed in different orders."""


class Rankings:
    """Collects this rank's `ranking`s on the host, each distinct text once."""

    def __init__(self) -> None:
        self._queries: dict[int, Tensor] = {}
        self._documents: dict[int, Tensor] = {}
        self._relevant: dict[tuple[int, int], float] = {}
        """The score of each pair of a query and a document that is relevant to it."""
        self._scored: list[tuple[int, float, bool]] = []
        """A reranker's rows: the query, the score, and whether the row is relevant."""
        self._device = HOST

    def add(self, ranking: Mapping[str, Tensor]) -> None:
        self._device = ranking["query_keys"].device
        own = {name: values.to(HOST) for name, values in ranking.items()}
        query_keys = list(map(_digest, own["query_keys"]))
        if "scores" in own:
            self._scored += zip(query_keys, own["scores"].tolist(), own["is_relevant"].tolist(), strict=True)
            return
        for key, query, keys, documents in zip(
            query_keys, own["queries"], own["document_keys"], own["documents"], strict=True
        ):
            # Copies, since a view would keep its whole batch alive.
            self._queries.setdefault(key, query.clone())
            for document_key, document in zip(keys, documents, strict=True):
                if document_key[0] >= 0:
                    self._documents.setdefault(_digest(document_key), document.clone())
            self._relevant.setdefault((key, _digest(keys[0])), float(query.double() @ documents[0].double()))

    def metrics(self) -> dict[str, float]:
        """Collective. Return the means over the distinct queries, or nothing if no rank has any."""
        ranks = Ranks()
        has_vectors, has_scores = ranks.sum([len(self._relevant), len(self._scored)])
        if has_vectors:
            places = self._retrieve(ranks)
            return {"accuracy": fmean(min(own) == 1 for own in places), **_measures(places)}
        return _measures(self._rerank(ranks)) if has_scores else {}

    def _rerank(self, ranks: Ranks) -> list[list[int]]:
        """Return the places of each query's relevant rows. A query with rows of only one kind has nothing to rank."""
        by_query: dict[int, list[tuple[float, bool]]] = defaultdict(list)
        for rows in ranks.gather(self._scored):
            for query, score, is_relevant in rows:
                by_query[query].append((score, is_relevant))
        places = [
            [sum(not other < score for other, _ in rows) for score, is_relevant in rows if is_relevant]
            for rows in by_query.values()
        ]
        return [own for own, rows in zip(places, by_query.values(), strict=True) if 0 < len(own) < len(rows)]

    def _retrieve(self, ranks: Ranks) -> list[list[int]]:
        """Return the places of each query's relevant documents among all documents.

        The queries are all-gathered, and the documents stay where they are. A place is one more than the number of
        documents ahead, which each rank counts among its own. So no scores are kept or sorted.
        """
        pairs: dict[tuple[int, int], float] = {}
        for theirs in ranks.gather(list(self._relevant.items())):
            pairs |= {(query, document): score for (query, document), score in theirs}
        queries: dict[int, Tensor] = {}
        own_vectors = torch.cat([torch.empty(0, dtype=torch.float32), *self._queries.values()]).float()
        for keys, vectors in zip(ranks.gather(list(self._queries)), ranks.gather_flat(own_vectors), strict=True):
            queries |= zip(keys, vectors.view(len(keys), -1), strict=True) if keys else ()

        # A document that several ranks have is counted by the first of them.
        own_keys = torch.tensor(list(self._documents), dtype=torch.long)
        of_earlier = torch.cat([own_keys[:0], *ranks.gather_flat(own_keys)[: ranks.rank]])
        ahead = self._count_ahead(pairs, queries, own_keys[~torch.isin(own_keys, of_earlier)])

        places: dict[int, list[int]] = defaultdict(list)
        for (query, _), count in zip(pairs, ranks.sum(ahead.tolist()), strict=True):
            places[query].append(1 + int(count))
        return list(places.values())

    def _count_ahead(self, pairs: dict[tuple[int, int], float], queries: dict[int, Tensor], keys: Tensor) -> Tensor:
        """Count, for each relevant pair, the other documents among `keys` that score no lower: (pairs,)."""
        device = self._device

        def block(vectors: dict[int, Tensor], some: Tensor) -> Tensor:
            # In float64, which neither autocast nor TF32 rounds.
            return torch.stack([vectors[key] for key in some.tolist()]).to(device).double()

        pair_keys = torch.tensor(list(pairs), dtype=torch.long)  # (pairs, 2)
        pair_scores = torch.tensor(list(pairs.values()), dtype=torch.float64, device=device)
        ahead = torch.zeros(len(pairs), dtype=torch.long, device=device)
        for some in keys.split(_DOCUMENTS_IN_BLOCK) if len(keys) else ():
            documents = block(self._documents, some)
            for start in range(0, len(pairs), _PAIRS_IN_BLOCK):
                rows = slice(start, start + _PAIRS_IN_BLOCK)
                scores = block(queries, pair_keys[rows, 0]) @ documents.T  # (pairs, documents)
                is_other = pair_keys[rows, 1:].to(device) != some.to(device)
                # A tie or a NaN counts against the model, or one that gives all texts one vector would be perfect.
                is_behind = scores < pair_scores[rows, None] - _TIE
                ahead[rows] += (is_other & ~is_behind).sum(1)
        return ahead


def _digest(key: Tensor) -> int:
    content = key[key >= 0].long().numpy().tobytes()
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little", signed=True)


def _measures(places_by_query: Iterable[list[int]]) -> dict[str, float]:
    """Average the measures of each query, from the places of its relevant documents, which count from 1."""
    by_query = [_measures_of_query(_untied(places)) for places in places_by_query]
    return {name: fmean(own[name] for own in by_query) for name in by_query[0]} if by_query else {}


def _untied(places: list[int]) -> list[int]:
    """Sort the places, and give one to each: relevant documents that tie have all been given the last of theirs."""
    places = sorted(places)
    for index in reversed(range(len(places) - 1)):
        places[index] = min(places[index], places[index + 1] - 1)
    return [max(place, least) for least, place in enumerate(places, 1)]


def _measures_of_query(places: list[int]) -> dict[str, float]:
    def gain(some: Iterable[int]) -> float:
        return sum(1 / math.log2(place + 1) for place in some if place <= _CUTOFF)

    return {
        "mrr": 1 / places[0],
        f"mrr_at_{_CUTOFF}": 1 / places[0] if places[0] <= _CUTOFF else 0.0,
        f"ndcg_at_{_CUTOFF}": gain(places) / gain(range(1, len(places) + 1)),
        **{f"recall_at_{cutoff}": fmean(place <= cutoff for place in places) for cutoff in _RECALL_CUTOFFS},
    }
