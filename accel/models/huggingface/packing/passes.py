"""A packed microbatch: making its tables on the host, and calling a transformers model by them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel.data.batching.costs import SHORTEST_SHARED_PREFIX, Packing, rounded_total
from accel.data.collation import IGNORED_LABEL
from accel.kernels.spans import Order, Spans, lay_out
from accel.models.huggingface.head import Head
from accel.models.huggingface.packing.interface import joined
from accel.parallel.dropout.places import TokenPlaces, current_places, placed
from accel.parallel.spans.split import TokenSplit


@dataclass(frozen=True)
class Scores:
    nll: Tensor
    """The NLL of each target, or their sum."""
    correct: Tensor | None
    """How many targets were the argmax token, if that was asked for."""
    output: Any
    """The model's own, whose logits mean nothing."""


@dataclass(frozen=True)
class PackedPass:
    """A packed batch's index tables, and the facts about the model that are needed to run it."""

    texts: Mapping[str, Spans] = field(default_factory=dict)
    """The segments of each packed input, by its name."""
    targets: Tensor | None = None
    """The flat indices of the labels that count. `None` if all positions of the padded rows are scored."""
    head: Head | None = None
    """`None` if the model makes its own logits."""
    position_padding: int | None = None
    """A token that the model doesn't count in its positions, which then start after that token's id."""
    split: TokenSplit = field(default_factory=TokenSplit)
    own_targets: Tensor | None = None
    """Which of the `targets` are in this rank's slice."""
    temperature: float = 1.0
    """It divides the logits in `score`."""

    @staticmethod
    def of(
        tables: Mapping[str, Any], head: Head | None, position_padding: int | None, split: TokenSplit | None = None
    ) -> "PackedPass":
        """Read the `tables` that `make_tables` gave."""
        texts = {name: Spans(**spans) for name, spans in tables.get("joined", {}).items()}
        split = split or TokenSplit()
        return PackedPass(texts, tables.get("targets"), head, position_padding, split, tables.get("own_targets"))

    def score(
        self, model: Any, inputs: dict[str, Any], labels: Tensor, summed: bool = False, with_correct: bool = False
    ) -> Scores:
        """Run a model that predicts tokens. `inputs` and `labels` (rows, length) are the padded batch's."""
        outputs: list[Any] = []

        def run(places: Tensor | None, own_labels: Tensor) -> tuple[Tensor, ...]:
            with self.calling(model, inputs, places, labels) as given:
                output, *values = self._run(model, given, places, own_labels, summed, with_correct)
            outputs.append(output)
            return tuple(values)

        nll, *likeliest = self.at_targets(labels, run)
        correct = (likeliest[0] == self._wanted(labels)).sum() if with_correct else None
        return Scores(nll, correct, outputs[0])

    def at_targets(
        self, labels: Tensor, function: Callable[[Tensor | None, Tensor], tuple[Tensor, ...]]
    ) -> tuple[Tensor, ...]:
        """Call `function` with the places of this rank's targets among the computed tokens, and their labels.

        It runs its models under `calling`, and gives sums or values for each target. Return those of all targets.
        """
        spans = next(iter(self.texts.values()), None)
        if spans is None:
            return function(self.targets, self._wanted(labels))
        assert self.targets is not None
        places = spans.grid.flatten().index_select(0, self.targets)
        with self._joining(spans):
            return self.split.score(function, places, self._wanted(labels), spans.places.shape[0], self.own_targets)

    @contextmanager
    def calling(
        self, model: Any, inputs: dict[str, Any], places: Tensor | None, labels: Tensor | None = None
    ) -> Iterator[dict[str, Any]]:
        """Within `at_targets`: yield the arguments for one call of the model. An encoder-decoder needs `labels`."""
        spans = next(iter(self.texts.values()), None)
        given = inputs if spans is None else inputs | self._joined_inputs(inputs, spans)
        with self._placing_targets(
            model, labels if spans is None and labels is not None else given["input_ids"], places
        ):
            yield given

    def _wanted(self, labels: Tensor) -> Tensor:
        return labels.flatten() if self.targets is None else labels.flatten().index_select(0, self.targets)

    def padded(self, values: Tensor) -> Tensor:
        """Unpack the values of the computed tokens, (tokens, ...), to (rows * length, ...) of the padded batch."""
        spans = next(iter(self.texts.values()), None)
        return values if spans is None else self._padded(values[None], spans).flatten(0, 1)

    @contextmanager
    def joining_in_body(self, model: Any, names: Sequence[str]) -> Iterator[None]:
        """Have the body pack its inputs and pad its outputs, for a model whose head needs whole rows.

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

    def _run(
        self, model: Any, inputs: dict[str, Any], places: Tensor | None, labels: Tensor, summed: bool, with_argmax: bool
    ) -> tuple[Any, ...]:
        """Return the model's output, the NLL, and with `with_argmax` the argmax tokens."""
        if self.head is None:
            output = model(**inputs)
            logits = output.logits.flatten(0, 1)
            logits = (logits if places is None else logits.index_select(0, places)).float()  # (targets, vocabulary)
            logits = logits if self.temperature == 1 else logits / self.temperature
            nll = F.cross_entropy(logits, labels, reduction="sum" if summed else "none")
            return (output, nll, logits.argmax(-1)) if with_argmax else (output, nll)

        cap = self.head.cap and self.head.cap / self.temperature
        head = replace(self.head, scale=self.head.scale / self.temperature, cap=cap)
        with head.scoring(model, labels, places, summed, with_argmax) as scored:
            output = model(**inputs)
        return (output, scored.nll, scored.likeliest) if with_argmax else (output, scored.nll)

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
        own = {name: self.split.take(spans.join(values)) for name, values in padded.items() if values is not None}
        # Without a mask, transformers would read the positions back from the device to find the rows.
        return own | {"attention_mask": torch.ones_like(own["input_ids"])}

    @contextmanager
    def _joining(self, spans: Spans) -> Iterator[None]:
        own = self.split.take(spans.places[None])[0]
        with joined(spans, self.split), placed(_picked(_places_in(spans.grid), own)):
            yield

    def _padded(self, own: Tensor, spans: Spans) -> Tensor:
        return spans.pad(self.split.gather(own)[0])


def _places_in(padded: Tensor) -> TokenPlaces:
    """The example and the position of each token, both in the shape of `padded`."""
    outer = current_places() or TokenPlaces(torch.arange(padded.shape[0], device=padded.device)[:, None])
    positions = torch.arange(padded.shape[1], device=padded.device) if outer.positions is None else outer.positions
    return TokenPlaces(outer.rows.expand_as(padded), positions.expand_as(padded))


def _picked(tokens: TokenPlaces, places: Tensor | None) -> TokenPlaces:
    """Select the tokens at the flat indices `places`, or all of them, as one row."""
    assert tokens.positions is not None
    tables = (tokens.rows.flatten(), tokens.positions.flatten())
    rows, positions = tables if places is None else (table.index_select(0, places) for table in tables)
    return TokenPlaces(rows[None], positions[None])


def _with_first(values: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Apply `change` to the hidden states, which come first in whatever a part of the model takes or returns."""
    if isinstance(values, Tensor):
        return change(values)
    if isinstance(values, tuple):
        return change(values[0]), *values[1:]
    name = next(iter(values))
    values[name] = change(values[name])
    return values


# Packing a microbatch, on the host.
#
# A packed batch is the padded one with a field `packed`, which holds tables of indices into it: `targets`, the flat
# indices of the labels that count, and under `joined`, the `Spans` (segments) of each input whose rows are packed.


@dataclass(frozen=True)
class Text:
    """The inputs of one call of the model. Each tensor is (rows, length)."""

    tokens: Tensor
    mask: Tensor | None = None
    token_types: Tensor | None = None
    labels: Tensor | None = None
    """Only for a task that predicts tokens."""
    is_causal: bool = False
    """Whether no label depends on the tokens after it."""
    examples: int | None = None
    """The number of examples, if there are fewer than rows: row `n` then belongs to example `n % examples`."""
    needs_all_tokens: bool = False
    """Whether unmasked tokens that no label depends on must be computed too."""
    has_empty_rows: bool = False
    """Whether a row that is all padding is an empty slot, whose result is not used."""


@dataclass(frozen=True)
class Rules:
    parts: Packing
    always_joins: bool = False
    """Pack the rows even where that saves nothing."""
    split: TokenSplit | None = None
    shows_width: bool = False
    """Whether some token must stand at the last position of the padded rows."""
    shortest_shared: int = SHORTEST_SHARED_PREFIX


def make_tables(texts: Mapping[str, Text], rules: Rules) -> dict[str, Any]:
    """Build the index tables of the field `packed`. They are empty if packing gains nothing."""
    tables: dict[str, Any] = {}
    if rules.parts.joins_rows:
        laid_out = {name: _spans(text, rules) for name, text in texts.items()}
        if joined := {name: spans.as_dict() for name, spans in laid_out.items() if spans is not None}:
            tables["joined"] = joined
    for text in texts.values():
        if text.labels is not None and (tables or rules.parts.chunks_head):
            targets = (text.labels != IGNORED_LABEL).flatten().nonzero().flatten()
            if not len(targets):
                return {}
            tables["targets"] = targets
            if rules.split is not None and "joined" in tables:
                (joined_text,) = tables["joined"].values()
                own = rules.split.own_targets(joined_text["grid"].flatten()[targets], len(joined_text["places"]))
                tables |= {} if own is None else {"own_targets": own}
    return tables


def _spans(text: Text, rules: Rules) -> Spans | None:
    lengths = _needed_lengths(text)
    if lengths is None or not any(lengths):
        return None
    order = _sharing(text, lengths, rules) if text.is_causal and rules.parts.shares_prefixes else Order.apart(lengths)
    total = order.tokens + rules.shows_width
    if rules.parts.repeats_shapes:
        total = rounded_total(total)
    if rules.split is not None:
        total = rules.split.length(total)
    if total >= text.tokens.numel() and not rules.always_joins:
        return None  # the model's own batched attention is the fastest then
    return lay_out(order, text.tokens.shape, total)


def _needed_lengths(text: Text) -> list[int] | None:
    """Return how many tokens of each row must be computed, or `None` unless they are a prefix without padding.

    Models differ in how they count positions across padding, so other rows are left to the model.
    """
    rows, width = text.tokens.shape
    ends = torch.arange(1, width + 1, device=text.tokens.device)
    lengths = text.tokens.new_full((rows,), width)
    if text.mask is not None:
        lengths = (text.mask != 0).sum(1)
        if not torch.equal(text.mask != 0, ends <= lengths[:, None]):
            return None
    if text.labels is None or text.needs_all_tokens:
        return lengths.tolist() if text.has_empty_rows or lengths.all() else None
    if text.labels.shape != text.tokens.shape or not width:
        return None

    last_targets = ((text.labels != IGNORED_LABEL) * ends).amax(1)
    if (last_targets > lengths).any():
        return None
    return (last_targets if text.is_causal else lengths * (last_targets > 0)).tolist()


def _sharing(text: Text, lengths: list[int], rules: Rules) -> Order:
    marks = text.tokens.numpy()
    if text.token_types is not None:  # a token of another type is another token
        types = text.token_types.numpy().astype(np.int64)
        marks = marks * (types.max() + 1) + types
    rows = range(len(lengths))
    examples = text.examples or len(rows)
    groups = [rows] if rules.parts.shares_across_rows else [rows[example::examples] for example in range(examples)]
    return Order.sharing([marks[row, : lengths[row]] for row in rows], groups, rules.shortest_shared)


class PackableTask:
    """The interface that packing needs from a task. The defaults are for a task whose head reads whole rows."""

    fields: ClassVar[tuple[str, ...]] = ("tokens", "labels")
    """The fields that a batch must have for a loss."""
    predicts_tokens: ClassVar[bool] = False
    is_causal: bool = False
    has_texts_that_begin_alike: ClassVar[bool] = False
    """Whether the sequences of one example share a prefix."""

    def packable_parts(self) -> list[str]:
        """The parts of `Packing` that mean something for this task."""
        applies = {"joins_rows": True, "shares_prefixes": self.is_causal, "chunks_head": self.predicts_tokens}
        return [part for part, does_apply in applies.items() if does_apply]

    def why_not_packed(self, part: str) -> str | None:
        return None

    def texts(self, batch: Mapping[str, Any]) -> dict[str, Text]:
        """Return the inputs of each call of the model's body, in the order of the calls."""
        labels = batch["labels"] if self.predicts_tokens else None
        return {"tokens": Text(batch["tokens"], batch.get("mask"), batch.get("token_types"), labels, self.is_causal)}

    def texts_if_complete(self, batch: Mapping[str, Any]) -> dict[str, Text]:
        """Return `texts`, or nothing for a batch that lacks a field which the loss needs."""
        return self.texts(batch) if all(field in batch for field in self.fields) else {}

    def trial_values(self, model: Any, text: Text, packed: PackedPass | None) -> Tensor:
        """Return the values that the start-up check compares: the model's own, or those of the packed pass."""
        raise NotImplementedError
