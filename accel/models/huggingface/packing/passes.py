"""Calling a transformers model on a microbatch that has been packed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel.models.huggingface.head import Head
from accel.models.huggingface.packing.interface import joined
from accel.parallel.dropout.places import TokenPlaces, current_places, placed
from accel.parallel.spans.split import TokenSplit
from accel.parallel.spans.tree import Spans

_NO_SPLIT = TokenSplit()


@dataclass(frozen=True)
class Scores:
    surprisal: Tensor
    """Of each target, or their sum."""
    correct: Tensor | None
    """How many targets were the likeliest word, if that was asked for."""
    output: Any
    """The model's own, whose logits mean nothing."""


@dataclass(frozen=True)
class PackedPass:
    """What a packed batch's tables say, and what the model has for using them."""

    texts: Mapping[str, Spans] = field(default_factory=dict)
    """Those whose rows are joined, by their names."""
    targets: Tensor | None = None
    """The places of the labels that count. `None` if all places are scored, as they stand in padded rows."""
    head: Head | None = None
    """`None` if the model makes its own logits."""
    position_padding: int | None = None
    """A token that the model doesn't count in its positions, which then start after that token's id."""
    split: TokenSplit | None = None
    own_targets: Tensor | None = None
    """Which of the `targets` are in this rank's slice."""

    def score(
        self, model: Any, inputs: dict[str, Any], labels: Tensor, summed: bool = False, with_correct: bool = False
    ) -> Scores:
        """Run a model that predicts tokens. `inputs` and `labels` (rows, length) are the padded batch's."""
        wanted = labels.flatten() if self.targets is None else labels.flatten().index_select(0, self.targets)
        spans = next(iter(self.texts.values()), None)
        outputs: list[Any] = []

        def run(places: Tensor | None, own_labels: Tensor) -> tuple[Tensor, ...]:
            with self._placing_targets(model, labels if spans is None else inputs["input_ids"], places):
                output, *values = self._run(model, inputs, places, own_labels, summed, with_correct)
            outputs.append(output)
            return tuple(values)

        if spans is None:
            surprisal, *likeliest = run(self.targets, wanted)
        else:
            assert self.targets is not None
            inputs = inputs | self._joined_inputs(inputs, spans)
            places = spans.grid.flatten().index_select(0, self.targets)
            with self._joining(spans):
                surprisal, *likeliest = self._split.score(run, places, wanted, spans.places.shape[0], self.own_targets)
        correct = (likeliest[0] == wanted).sum() if with_correct else None
        return Scores(surprisal, correct, outputs[0])

    def padded(self, values: Tensor) -> Tensor:
        """From a value for each token that the model saw, (tokens, ...), to one for each place of the padded batch."""
        spans = next(iter(self.texts.values()), None)
        return values if spans is None else self._padded(values[None], spans).flatten(0, 1)

    @contextmanager
    def joining_in_body(self, model: Any, names: Sequence[str]) -> Iterator[None]:
        """For a model whose head wants whole rows: its body joins the rows that it is given, and pads what it returns.

        The body must be called once for each of the texts' `names`, in their order.
        """
        body = model.base_model
        waiting = list(names)
        running: list[Spans] = []
        in_body = ExitStack()

        def join(module: nn.Module, args: tuple[Any, ...], inputs: dict[str, Any]) -> Any:
            spans = self.texts.get(waiting.pop(0))
            if spans is None:
                return None
            running.append(spans)
            in_body.enter_context(self._joining(spans))
            inputs = inputs | {"input_ids": args[0]} if args else inputs
            return (), inputs | self._joined_inputs(inputs, spans)

        def pad_input(module: nn.Module, values: Any) -> Any:
            return _with_first(values, lambda hidden: self._padded(hidden, running[-1])) if running else None

        def pad_output(module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
            output = pad_input(module, output)
            running.clear()
            in_body.close()
            return output

        # BERT and its kin read each row's first token while still in the body.
        pooler = getattr(body, "pooler", None)
        last = body if pooler is None else getattr(body, "encoder", body)
        with in_body, ExitStack() as hooks:
            hooks.enter_context(body.register_forward_pre_hook(join, with_kwargs=True))
            hooks.enter_context(last.register_forward_hook(pad_output))
            if pooler is not None:
                hooks.enter_context(pooler.register_forward_pre_hook(pad_input))
            yield

    @property
    def _split(self) -> TokenSplit:
        return self.split or _NO_SPLIT

    def _run(
        self, model: Any, inputs: dict[str, Any], places: Tensor | None, labels: Tensor, summed: bool, with_argmax: bool
    ) -> tuple[Any, ...]:
        """The model's output, the surprisal, and the likeliest words if they are wanted."""
        if self.head is None:
            output = model(**inputs)
            logits = output.logits.flatten(0, 1)
            logits = (logits if places is None else logits.index_select(0, places)).float()  # (targets, vocabulary)
            surprisal = F.cross_entropy(logits, labels, reduction="sum" if summed else "none")
            return (output, surprisal, logits.argmax(-1)) if with_argmax else (output, surprisal)

        with self.head.scoring(model, labels, places, summed, with_argmax) as scored:
            output = model(**inputs)
        return (output, scored.surprisal, scored.likeliest) if with_argmax else (output, scored.surprisal)

    @contextmanager
    def _placing_targets(self, model: Any, seen: Tensor, places: Tensor | None) -> Iterator[None]:
        """From the head's first layer on, dropout sees only the targets. `seen` has the shape of the tokens."""
        with ExitStack() as contexts:
            if self.head is not None:
                targets = _picked(_places_in(seen), places)
                entry = model.get_submodule(self.head.entry)
                hook = entry.register_forward_pre_hook(lambda *_: contexts.enter_context(placed(targets)))
                contexts.enter_context(hook)
            yield

    def _joined_inputs(self, inputs: dict[str, Any], spans: Spans) -> dict[str, Any]:
        tokens = inputs["input_ids"]
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        if self.position_padding is not None:
            is_counted = (tokens != self.position_padding).long()
            positions = is_counted.cumsum(1) * is_counted + self.position_padding
        padded = {"input_ids": tokens, "position_ids": positions, "token_type_ids": inputs.get("token_type_ids")}
        own = {name: self._split.take(spans.join(values)) for name, values in padded.items() if values is not None}
        # Without a mask, transformers would read the positions back from the device to find the rows.
        return own | {"attention_mask": torch.ones_like(own["input_ids"])}

    @contextmanager
    def _joining(self, spans: Spans) -> Iterator[None]:
        own = self._split.take(spans.places[None])[0]
        with joined(spans, self._split), placed(_picked(_places_in(spans.grid), own)):
            yield

    def _padded(self, own: Tensor, spans: Spans) -> Tensor:
        return spans.pad(self._split.gather(own)[0])


def _places_in(padded: Tensor) -> TokenPlaces:
    """The example and the position of each token, both in the shape of `padded`."""
    outer = current_places() or TokenPlaces(torch.arange(padded.shape[0], device=padded.device)[:, None])
    positions = torch.arange(padded.shape[1], device=padded.device) if outer.positions is None else outer.positions
    return TokenPlaces(outer.rows.expand_as(padded), positions.expand_as(padded))


def _picked(tokens: TokenPlaces, places: Tensor | None) -> TokenPlaces:
    """Those at `places`, or all, as one row."""
    assert tokens.positions is not None
    tables = (tokens.rows.flatten(), tokens.positions.flatten())
    rows, positions = tables if places is None else (table.index_select(0, places) for table in tables)
    return TokenPlaces(rows[None], positions[None])


def _with_first(values: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """The hidden states come first in whatever a part of the model takes or returns."""
    if isinstance(values, Tensor):
        return change(values)
    if isinstance(values, tuple):
        return change(values[0]), *values[1:]
    name = next(iter(values))
    values[name] = change(values[name])
    return values
