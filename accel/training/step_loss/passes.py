"""Gradient caching: running a step whose loss couples all its rows, in the memory of one microbatch.

A rank first runs all its microbatches but the last without gradients, and keeps their features. The last one *closes*
the step: within its forward pass the ranks gather all features, and each computes the whole `step_loss`. Its backward
pass leaves the gradient of every row's features. The earlier microbatches then run again, from the random state and
the buffers of their first pass, and backpropagate their rows of that gradient. A lone microbatch runs only once.

The idea is that of Gao et al., 2021, "Scaling Deep Contrastive Learning Batch Size under Memory Limited Setup".

Every microbatch goes to the backend with a share of 1, and its loss is already its part of the step's: its own loss
times its true share, and, if it closes, the step loss divided by the number of ranks that have rows.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.graph import Node

from accel.checkpoint.tensors import dtype_name
from accel.common.errors import ConfigurationError, some_of
from accel.common.randomness import derive_seed, preserved_randomness, random_state, seed_all, set_random_state
from accel.common.ranks import Ranks
from accel.data.collation import padding_for
from accel.data.microbatches import Microbatch, StepResult, add_counts, loss_of, running
from accel.data.order import ExampleKey
from accel.model import Model
from accel.parallel.rank_mesh import Group
from accel.parallel.wrapped_model import DdpWrappedModel
from accel.training.step_loss.hook import Features, Listener, StepHook, call_step_loss, count_rows, features_of
from accel.transforms.module_state import BufferValues


@dataclass
class MicrobatchState:
    """A microbatch, and the state kept for it between its passes."""

    microbatch: Microbatch
    random_state: dict[str, Any] = field(default_factory=dict)
    """The RNG state before its first pass."""
    features: Features = field(default_factory=dict)
    """Without gradients."""
    places: torch.Tensor | None = None
    """The indices of its rows in the step; `None` for a filler."""
    own_loss: torch.Tensor | float = 0.0

    @property
    def is_real(self) -> bool:
        return not self.microbatch.is_filler


# All-gathering the features of all microbatches, on all ranks, in the step's row order.
#
# The ranks first exchange, on the host, which rows they have and in which shapes. Each then writes its own rows into
# zeros of the whole step's shape, and the bytes are all-reduced. That is one collective for features of any dtype and
# for any division of the rows, and the host never synchronises with the device.


@dataclass(frozen=True)
class Gathered:
    features: Features
    keys: tuple[ExampleKey, ...]
    """Empty for a manually built step, whose rows are then ordered by rank and microbatch."""
    ranks_with_rows: int
    is_first_with_rows: bool


def gather_features(
    parts: Sequence[MicrobatchState], like: Features, peers: Group | None, device: torch.device
) -> Gathered:
    """Collective over the data-parallel `peers`. Gather the step's features, and set the `places` of this rank's parts.

    `like` gives the names and dtypes, even if this rank has no parts.
    """
    own: dict[str, Any] = {
        "forms": [_spec_of(features) for features in (like, *(part.features for part in parts))],
        "keys": [list(part.microbatch.keys or [None] * count_rows(part.features)) for part in parts],
    }
    everyone = peers.ranks.gather(own) if peers else [own]
    rank = peers.ranks.rank if peers else 0
    _check_specs([spec for other in everyone for spec in other["forms"]])

    rows_by_rank = [list(itertools.chain.from_iterable(other["keys"])) for other in everyone]
    keys, place_of_row = _ordered(list(itertools.chain.from_iterable(rows_by_rank)))
    first_own = sum(map(len, rows_by_rank[:rank]))
    own_places = place_of_row[first_own : first_own + len(rows_by_rank[rank])].to(device, non_blocking=True)
    places = own_places.split([len(part_keys) for part_keys in own["keys"]]) if parts else ()
    for part, part_places in zip(parts, places, strict=True):
        part.places = part_places

    whole: Features = {}
    part_specs = [spec for other in everyone for spec in other["forms"][1:]]
    for name, feature in like.items():
        widest = [max(sizes) for sizes in zip(*(spec[name]["shape"] for spec in part_specs), strict=True)]
        whole[name] = torch.zeros(len(place_of_row), *widest, dtype=feature.dtype, device=device)
        for part, part_places in zip(parts, places, strict=True):
            whole[name].index_copy_(0, part_places, _padded(name, part.features[name].to(device), widest))
    if peers:
        _sum_bytes([whole[name] for name in sorted(whole)], peers)

    with_rows = [number for number, rows in enumerate(rows_by_rank) if rows]
    return Gathered(whole, keys, len(with_rows), is_first_with_rows=rank == with_rows[0])


def corner(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Return a view of the leading `shape` of a padded tensor."""
    return tensor[tuple(map(slice, shape))]


def _spec_of(features: Features) -> dict[str, Any]:
    return {name: {"type": dtype_name(value.dtype), "shape": list(value.shape[1:])} for name, value in features.items()}


def _check_specs(specs: list[dict[str, Any]]) -> None:
    """Check that names, dtypes and dimensions agree. All ranks see the same specs, and so raise together."""
    first = specs[0]
    for spec in specs:
        if spec.keys() != first.keys():
            raise ConfigurationError(
                f"model: forward gave the features {some_of(first)} for one microbatch, and {some_of(spec)} for "
                "another. Return the same ones for every batch."
            )
        for name in first:
            kinds = [f"{other[name]['type']} with {1 + len(other[name]['shape'])} axes" for other in (first, spec)]
            if kinds[0] != kinds[1]:
                raise ConfigurationError(
                    f"model: the feature '{name}' is {kinds[0]} in one microbatch, and {kinds[1]} in another. "
                    "Only the lengths of its axes may differ; a `squeeze()` drops the axis of a single row."
                )


def _ordered(keys: list[Any]) -> tuple[tuple[ExampleKey, ...], torch.Tensor]:
    """Return the keys in the step's order, and each given key's index in that order."""
    if None in keys:
        return (), torch.arange(len(keys))
    order = sorted(range(len(keys)), key=keys.__getitem__)
    return tuple(ExampleKey(*keys[row]) for row in order), torch.tensor(order).argsort()


def _padded(name: str, feature: torch.Tensor, widest: list[int]) -> torch.Tensor:
    """Pad the feature to (rows, *widest), as a batch's field of that name would be."""
    if list(feature.shape[1:]) == widest:
        return feature
    padded = feature.new_full([len(feature), *widest], padding_for(name, feature.dtype))
    corner(padded, feature.shape).copy_(feature)
    return padded


def _sum_bytes(tensors: list[torch.Tensor], peers: Group) -> None:
    """All-reduce the tensors' bytes in place. Each byte is zero on all ranks but one, so its sum is that rank's."""
    as_bytes = [tensor.view(-1).view(torch.uint8) for tensor in tensors if tensor.numel()]
    if not as_bytes:
        return
    joined = torch.cat(as_bytes)
    dist.all_reduce(joined, group=peers.device)
    for own, summed in zip(as_bytes, joined.split(list(map(len, as_bytes))), strict=True):
        own.copy_(summed)


def find_peers(data_parallel_rank: int) -> Group | None:
    """Collective. Return this rank's data-parallel group, or `None` if it has all of a step's rows."""
    sharing: dict[int, list[int]] = {}
    for rank, number in enumerate(Ranks().gather(data_parallel_rank)):
        sharing.setdefault(number, []).append(rank)
    return Group.among([sorted(ranks) for ranks in zip(*sharing.values(), strict=True)])


# Autograd helpers: carrying gradients from one backward pass to another, and keeping a loss's NaN out of them.


class Intercepted(torch.autograd.Function):
    """Returns the gathered feature `whole`, which includes `own`. In backward, `take` maps its gradient to `own`'s."""

    @staticmethod
    def forward(
        context: Any, own: torch.Tensor, whole: torch.Tensor, take: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        context.take = take
        return whole.clone()  # `step_loss` may change it in place

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return context.take(gradient), None, None


class Injected(torch.autograd.Function):
    """Returns `loss` unchanged, but gives `tensors` other gradients in backward, however the loss is later scaled.

    They are asked for only then: under GPipe, all forward passes come before the backward pass that finds them.
    """

    @staticmethod
    def forward(
        context: Any, loss: torch.Tensor, gradients: Callable[[], Sequence[torch.Tensor]], *tensors: torch.Tensor
    ) -> torch.Tensor:
        context.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return gradient, None, *context.gradients()


def zero_loss(loss: torch.Tensor, others: Iterable[torch.Tensor]) -> torch.Tensor:
    """Return zero in place of a mean over no targets. `others` are the tensors whose gradients do count.

    The backward pass still traverses the loss's whole graph, since the other ranks wait in the collectives along it.
    It carries zeros; where dividing them by zero targets gives NaN, hooks reset them to zero.
    """
    if loss.grad_fn is not None:
        shared = _nodes_behind(others)
        for node in _nodes_behind([loss], shared):
            if node.next_functions:  # a parameter's own node outlives this pass
                node.register_hook(_without_nan)
    return torch.where(torch.zeros_like(loss, dtype=torch.bool), loss, 0.0)


def parameters_behind(loss: torch.Tensor, features: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Return the parameters that the loss uses other than through the features."""
    ends = {feature.grad_fn for feature in features if feature.grad_fn is not None}
    leaves = [getattr(node, "variable", None) for node in _nodes_behind([loss], ends)]
    return [leaf for leaf in leaves if isinstance(leaf, torch.nn.Parameter)]


def _nodes_behind(tensors: Iterable[torch.Tensor], ends: Iterable[Node] = ()) -> list[Node]:
    seen = set(ends)
    found = []
    waiting = [tensor.grad_fn for tensor in tensors]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            found.append(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return found


def _without_nan(gradients: tuple[torch.Tensor | None, ...], incoming: Any) -> tuple[torch.Tensor | None, ...]:
    return tuple(
        gradient if gradient is None or gradient.is_sparse else gradient.masked_fill(gradient.isnan(), 0)
        for gradient in gradients
    )


# The passes of a step.


class StepPasses(Listener):
    """The passes of one step on this rank. Its two public methods are collective, and only one is called, once."""

    def __init__(
        self,
        model: Model,
        wrapped: DdpWrappedModel,
        hook: StepHook,
        peers: Group | None,
        microbatches: Sequence[Microbatch],
        seed: int,
    ) -> None:
        self._model = model
        self._wrapped = wrapped
        self._hook = hook
        self._peers = peers
        self._seed = seed
        # Fillers go first, so that one closes only on a rank that has no rows.
        in_order = sorted(wrapped.divide(microbatches), key=lambda microbatch: not microbatch.is_filler)
        self._entries = list(map(MicrobatchState, in_order))
        *self._early, self._closing = self._entries

        self._waiting: Iterator[MicrobatchState] = iter(())
        self._current = self._closing
        self._is_closed = False
        self._step_loss: torch.Tensor | float = 0.0
        self._gradients: dict[str, torch.Tensor | None] = {}
        """The gradient of each of the step's features that has one, scaled as the backend would have."""
        self._used: set[str] = set()
        """The features on which `step_loss` depends."""
        self._parameters: list[torch.Tensor] = []
        """The parameters that `step_loss` uses directly."""

        self._buffers_before_filler: BufferValues | None = None
        self._buffers_at_start: BufferValues | None = None
        self._state_at_close: tuple[dict[str, Any], BufferValues] | None = None

    def evaluate(self) -> StepResult:
        return self._with_plain_losses(self._run(self._entries, self._wrapped.evaluate))

    def forward_backward(self, scaler: torch.amp.GradScaler | None, has_early: bool) -> StepResult:
        """`has_early` says whether any rank may have more than one microbatch."""
        if has_early:
            self._wrapped.sync_buffers()
            self._buffers_at_start = BufferValues(self._model)
            self._run(self._early, self._wrapped.evaluate)
            if not self._wrapped.computes_loss:  # an earlier stage hears of no call
                self._buffers_at_start.restore()

        entries = [self._closing, *self._early]
        result = self._run(entries, partial(self._wrapped.forward_backward, scaler=scaler))
        if self._state_at_close:
            draws, buffers = self._state_at_close
            set_random_state(self._wrapped.device, draws)
            buffers.restore()
        result.outputs = result.outputs[1:] + result.outputs[:1]
        return self._with_plain_losses(result)

    def _run(self, entries: list[MicrobatchState], run: Callable[[list[Microbatch]], StepResult]) -> StepResult:
        self._waiting = iter(entries)
        with self._hook.telling(self):
            result = run([replace(entry.microbatch, share=float(entry.is_real), is_final=True) for entry in entries])
        if self._wrapped.computes_loss and next(self._waiting, None):
            raise self._miscounted("fewer")
        return result

    def _with_plain_losses(self, result: StepResult) -> StepResult:
        """Set each output's `loss`, for callbacks, to the microbatch's own mean plus the whole step loss."""
        for output, entry in zip(result.outputs, (entry for entry in self._entries if entry.is_real), strict=False):
            output["loss"] = entry.own_loss + self._step_loss
        return result

    def _miscounted(self, how: str) -> ConfigurationError:
        return ConfigurationError(
            f"{type(self._wrapped).__name__} made {how} calls of the model than there are microbatches, so it can't "
            "run a step loss. Its accelerator should set runs_whole_microbatches to False."
        )

    # Around each call of the model.

    def before(self) -> None:
        entry = next(self._waiting, None)
        if entry is None:
            raise self._miscounted("more")
        self._current = entry
        if self._is_closed:
            self._rewind(entry)
        elif entry is not self._closing and self._buffers_at_start:
            entry.random_state = random_state(self._wrapped.device)
            self._buffers_before_filler = None if entry.is_real else BufferValues(self._model)

    def after(self, model: Model, output: Any) -> Any:
        entry = self._current
        features = features_of(output, len(entry.microbatch.keys) or None)
        # A feature may be a view of a whole activation, which it would keep alive.
        entry.features = {name: feature.detach().clone() for name, feature in features.items()}
        loss = self._own_part(entry, output, features)
        output = {**output, "features": entry.features}

        if self._is_closed:
            return output | {"loss": self._with_gradients(loss, entry, features)}
        if entry is not self._closing:
            if self._buffers_before_filler:
                self._buffers_before_filler.restore()
            return output | {"loss": loss}

        part_of_step_loss, step_counts = self._close(features)
        counts: dict[str, torch.Tensor] = {}
        add_counts(counts, output.get("counts") or {})
        add_counts(counts, step_counts)
        return output | {"loss": loss + part_of_step_loss, "counts": counts}

    def _own_part(self, entry: MicrobatchState, output: Mapping[str, Any], features: Features) -> torch.Tensor:
        if "loss" not in output:
            # The backend runs a backward pass even if only `step_loss` has weights that train.
            return torch.zeros((), device=self._wrapped.device, requires_grad=torch.is_grad_enabled())
        loss = loss_of(output)
        entry.own_loss = loss.detach()
        if entry.is_real and not entry.microbatch.share:
            return zero_loss(loss, features.values())
        return loss * entry.microbatch.share

    def _close(self, own: Features) -> tuple[torch.Tensor, Mapping[str, Any]]:
        """Collective. Gather the features, compute `step_loss`, and return this rank's part of the loss and counts."""
        real = [entry for entry in self._entries if entry.is_real]
        step = gather_features(real, self._closing.features, self._peers, self._wrapped.device)

        features = dict(step.features)
        for name, feature in own.items():
            if feature.requires_grad:
                self._gradients[name] = None
                take = partial(self._take_gradient, name, step.ranks_with_rows)
                features[name] = Intercepted.apply(feature, features[name], take)

        with running(step.keys), preserved_randomness(self._wrapped.device):
            # All ranks must compute the same `step_loss`, even if it is random.
            seed_all(derive_seed(self._seed, *(step.keys[0] if step.keys else ())))
            loss, counts = call_step_loss(self._model, dict(features))
        if self._early:
            nodes = set(_nodes_behind([loss], filter(None, (feature.grad_fn for feature in own.values()))))
            self._used = {name for name in self._gradients if features[name].grad_fn in nodes}
        if self._early and self._wrapped.reduces_once_a_step:
            self._parameters = parameters_behind(loss, features.values())
        self._step_loss = loss.detach()
        self._is_closed = True
        return loss.float() / step.ranks_with_rows, counts if step.is_first_with_rows else {}

    def _take_gradient(self, name: str, ranks_with_rows: int, gradient: torch.Tensor) -> torch.Tensor:
        # Each rank has a part of the step loss, but all of the gradient of its own rows.
        self._gradients[name] = gradient * ranks_with_rows
        return self._gradient_for(self._closing, name)

    def _gradient_for(self, entry: MicrobatchState, name: str) -> torch.Tensor:
        feature = entry.features[name]
        whole = self._gradients[name]
        if entry.places is None or whole is None:
            return torch.zeros_like(feature)
        return corner(whole.index_select(0, entry.places), feature.shape).to(feature.device)

    # The second pass.

    def _rewind(self, entry: MicrobatchState) -> None:
        if self._state_at_close is None:
            self._state_at_close = (random_state(self._wrapped.device), BufferValues(self._model))
        set_random_state(self._wrapped.device, entry.random_state)
        # From there the real microbatches change the buffers as they did before. A backend undoes what a filler does.
        if entry.is_real and self._buffers_at_start:
            self._buffers_at_start.restore()
            self._buffers_at_start = None

    def _with_gradients(self, loss: torch.Tensor, entry: MicrobatchState, features: Features) -> torch.Tensor:
        trained = [name for name, feature in features.items() if feature.requires_grad]
        if lost := [name for name in trained if name not in self._gradients]:
            raise ConfigurationError(
                f"model: the feature '{lost[0]}' has a gradient in one microbatch and none in another. "
                "Compute it from the weights for every batch, or detach it for all."
            )
        names = [name for name in trained if name in self._used]
        # DDP sends the gradients in a step's last backward pass, and waits there for every parameter.
        parameters = self._parameters if entry is self._early[-1] else []

        def gradients() -> list[torch.Tensor]:
            return [*(self._gradient_for(entry, name) for name in names), *map(torch.zeros_like, parameters)]

        injected: torch.Tensor = Injected.apply(loss, gradients, *(features[name] for name in names), *parameters)
        return injected
