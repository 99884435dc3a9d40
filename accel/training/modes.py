"""Switching a model between training and evaluation, without undoing what its constructor chose."""

from collections.abc import Iterator

from torch import nn


class Modes:
    """Remembers the parts that were put in evaluation mode to stay there: a frozen teacher, a fixed batch norm.

    A large part that is in evaluation mode but has something to train is not one of them: `from_pretrained` returns
    every model so.
    """

    def __init__(self, model: nn.Module) -> None:
        """Take it from the model as built, before `no_grad` freezes more."""
        self._kept = [part for part in _outermost_in_evaluation(model) if _is_meant_to_stay(part)]

    def train(self, model: nn.Module) -> None:
        """`model` is the one given above, or a wrapper around it."""
        model.train()
        for part in self._kept:
            part.eval()


def _outermost_in_evaluation(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children() if module.training else ():
        if child.training:
            yield from _outermost_in_evaluation(child)
        else:
            yield child


def _is_meant_to_stay(part: nn.Module) -> bool:
    is_one_layer = next(part.children(), None) is None
    return is_one_layer or not any(parameter.requires_grad for parameter in part.parameters())
