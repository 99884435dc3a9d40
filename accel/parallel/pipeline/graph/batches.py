"""A batch as a graph takes it, and taking a batch apart by rows."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.utils import _pytree as pytree

Rows = list[int]


class _Text:
    """Stands for a list of strings, which differs in every batch and so can't be a constant of the graph."""

    def __iter__(self) -> Any:
        raise TypeError("a list of strings in the batch can be passed along, but not read")

    __len__ = __getitem__ = __iter__


_TEXT = _Text()


@dataclass(frozen=True)
class FlatBatch:
    tensors: list[torch.Tensor]
    constants: list[Any]
    """The batch's leaves, with `torch.Tensor` standing where a tensor was."""
    structure: pytree.TreeSpec

    @staticmethod
    def of(batch: Mapping[str, Any]) -> "FlatBatch":
        leaves, structure = pytree.tree_flatten(dict(sorted(batch.items())), is_leaf=_is_text)
        tensors = []
        constants: list[Any] = []
        for leaf in leaves:
            if torch.is_tensor(leaf):
                tensors.append(leaf)
                constants.append(torch.Tensor)
            else:
                constants.append(_TEXT if _is_text(leaf) else leaf)
        return FlatBatch(tensors, constants, structure)

    @cached_property
    def signature(self) -> str:
        """Batches with the same signature differ only in the sizes and values of their tensors."""
        kinds = [(tensor.dtype, tensor.dim(), tensor.requires_grad) for tensor in self.tensors]
        return repr([self.structure, self.constants, kinds])

    def with_tensors(self, tensors: Iterable[torch.Tensor]) -> dict[str, Any]:
        """The batch as a model takes it, with these tensors in the places of its own."""
        given = iter(tensors)
        leaves = [next(given) if leaf is torch.Tensor else leaf for leaf in self.constants]
        return dict(pytree.tree_unflatten(leaves, self.structure))


def count_rows(batch: Mapping[str, Any]) -> int | None:
    """The size of the first dimension, if every tensor agrees on it. Only then can a batch be cut by rows."""
    sizes = {len(tensor) for tensor in _tensors_with_rows(batch)}
    return sizes.pop() if len(sizes) == 1 else None


def row_size(batch: Mapping[str, Any]) -> int:
    """The elements in one row of the batch's widest tensor: for text, the padded length."""
    sizes = [tensor.shape[1:].numel() for tensor in _tensors_with_rows(batch)]
    return max([1, *sizes])


def take_rows(batch: Mapping[str, Any], selections: Iterable[Rows]) -> list[dict[str, Any]]:
    """A batch for each selection of rows. A list with an item for each row is cut along with the tensors."""
    count = count_rows(batch)

    def is_list_by_row(value: Any) -> bool:
        if not isinstance(value, list) or len(value) != count:
            return False
        return not any(torch.is_tensor(leaf) for leaf in pytree.tree_leaves(value))

    def take(leaf: Any, rows: Rows) -> Any:
        if torch.is_tensor(leaf):
            return _rows_of(leaf, rows) if leaf.dim() else leaf
        if not isinstance(leaf, list):
            return leaf
        return [leaf[row] for row in rows]

    leaves, structure = pytree.tree_flatten(dict(batch), is_leaf=is_list_by_row)
    return [pytree.tree_unflatten([take(leaf, rows) for leaf in leaves], structure) for rows in selections]


def _rows_of(tensor: torch.Tensor, rows: Rows) -> torch.Tensor:
    """A run of rows is a view, so it stays in pinned memory, and needs no index on the device."""
    is_run = rows == list(range(rows[0], rows[0] + len(rows)))
    return tensor[rows[0] : rows[-1] + 1] if is_run else tensor[rows]


def _is_text(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(leaf, str) for leaf in pytree.tree_leaves(value))


def _tensors_with_rows(batch: Mapping[str, Any]) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(batch) if torch.is_tensor(leaf) and leaf.dim()]
