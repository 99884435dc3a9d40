"""Running a step whose loss is over all its rows, in the memory of one microbatch.

A rank first runs all its microbatches but the last without gradients, and keeps their features. The last one *closes*
the step: within its forward pass the ranks gather all features, and each computes the whole `step_loss`. Its backward
pass leaves the gradient of every row's features. The earlier microbatches then run again, from the random state and
the buffers of their first pass, and are given their rows of that gradient. So a single microbatch is computed once.

The idea is that of Gao et al., 2021, "Scaling Deep Contrastive Learning Batch Size under Memory Limited Setup".

Every microbatch goes to the backend with a share of 1, and its loss is already its part of the step's: its own loss
times its true share, and, if it closes, the step loss divided by the number of ranks that have rows.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from accel.common.errors import ConfigurationError
from accel.common.randomness import derive_seed, preserved_randomness, random_state, seed_all, set_random_state
from accel.models.model import Model
from accel.parallel.groups import Group
from accel.parallel.microbatches import Microbatch, StepResult, add_counts, loss_of, running
from accel.parallel.state.buffers import BufferValues
from accel.parallel.wrapped_model import DdpWrappedModel
from accel.training.whole_step.gathering import Part, corner, gather_features
from accel.training.whole_step.graphs import Injected, Intercepted, parameters_behind, silenced
from accel.training.whole_step.hook import Listener, StepHook
from accel.training.whole_step.outputs import Features, call_step_loss, features_of


@dataclass
class Turn:
    """A microbatch, and what is known of it so far."""

    microbatch: Microbatch
    random_state: dict[str, Any] = field(default_factory=dict)
    """Before its first pass."""
    features: Features = field(default_factory=dict)
    """Without gradients."""
    places: torch.Tensor | None = None
    """Where its rows stand in the step. A filler's stand nowhere."""
    own_loss: torch.Tensor | float = 0.0

    @property
    def is_real(self) -> bool:
        return not self.microbatch.is_filler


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
        self._turns = [Turn(microbatch) for microbatch in sorted(microbatches, key=lambda one: not one.is_filler)]
        *self._early, self._closing = self._turns

        self._waiting: Iterator[Turn] = iter(())
        self._current = self._closing
        self._is_closed = False
        self._step_loss: torch.Tensor | float = 0.0
        self._gradients: dict[str, torch.Tensor | None] = {}
        """Of the whole step's features that have one, as the backend would have scaled them."""
        self._parameters: list[torch.Tensor] = []
        """Those that `step_loss` uses itself."""

        self._buffers_before_filler: BufferValues | None = None
        self._buffers_at_start: BufferValues | None = None
        self._state_at_close: tuple[dict[str, Any], BufferValues] | None = None

    def evaluate(self) -> StepResult:
        return self._with_plain_losses(self._run(self._turns, self._wrapped.evaluate), self._turns)

    def forward_backward(self, scaler: torch.amp.GradScaler | None, has_early: bool) -> StepResult:
        """`has_early` says whether any rank has more than one microbatch."""
        if has_early:
            self._wrapped.sync_buffers()
            self._buffers_at_start = BufferValues(self._model)
            self._run(self._early, self._wrapped.evaluate)

        turns = [self._closing, *self._early]
        result = self._run(turns, partial(self._wrapped.forward_backward, scaler=scaler))
        if self._state_at_close:
            draws, buffers = self._state_at_close
            set_random_state(self._wrapped.device, draws)
            buffers.restore()
        result.outputs = result.outputs[1:] + result.outputs[:1]
        return self._with_plain_losses(result, self._turns)

    def _run(self, turns: list[Turn], run: Callable[[list[Microbatch]], StepResult]) -> StepResult:
        self._waiting = iter(turns)
        with self._hook.telling(self):
            result = run([replace(turn.microbatch, share=float(turn.is_real)) for turn in turns])
        if next(self._waiting, None):
            raise self._miscounted("fewer")
        return result

    def _with_plain_losses(self, result: StepResult, turns: list[Turn]) -> StepResult:
        """Callbacks get each microbatch's own mean, plus the whole step loss."""
        for output, turn in zip(result.outputs, (turn for turn in turns if turn.is_real), strict=False):
            output["loss"] = turn.own_loss + self._step_loss
        return result

    def _miscounted(self, how: str) -> ConfigurationError:
        return ConfigurationError(
            f"{type(self._wrapped).__name__} made {how} calls of the model than there are microbatches, so it can't "
            "run a step loss. Its accelerator should set runs_whole_microbatches to False."
        )

    # Around each call of the model.

    def before(self) -> None:
        turn = next(self._waiting, None)
        if turn is None:
            raise self._miscounted("more")
        self._current = turn
        if self._is_closed:
            self._rewind(turn)
        elif turn is not self._closing and self._buffers_at_start:
            turn.random_state = random_state(self._wrapped.device)
            self._buffers_before_filler = None if turn.is_real else BufferValues(self._model)

    def after(self, model: Model, output: Any) -> Any:
        turn = self._current
        features = features_of(output, len(turn.microbatch.keys) or None)
        # A feature may be a view of a whole activation, which it would keep alive.
        turn.features = {name: feature.detach().clone() for name, feature in features.items()}
        loss = self._own_part(turn, output, features)
        output = {**output, "features": turn.features}

        if self._is_closed:
            return output | {"loss": self._with_gradients(loss, turn, features)}
        if turn is not self._closing:
            if self._buffers_before_filler:
                self._buffers_before_filler.restore()
            return output | {"loss": loss}

        part_of_step_loss, step_counts = self._close(features)
        counts: dict[str, torch.Tensor] = {}
        add_counts(counts, output.get("counts") or {})
        add_counts(counts, step_counts)
        return output | {"loss": loss + part_of_step_loss, "counts": counts}

    def _own_part(self, turn: Turn, output: Mapping[str, Any], features: Features) -> torch.Tensor:
        if "loss" not in output:
            # The backend runs a backward pass even if only `step_loss` has weights that train.
            return torch.zeros((), device=self._wrapped.device, requires_grad=torch.is_grad_enabled())
        loss = loss_of(output)
        turn.own_loss = loss.detach()
        if turn.is_real and not turn.microbatch.share:
            return silenced(loss, features.values())
        return loss * turn.microbatch.share

    def _close(self, own: Features) -> tuple[torch.Tensor, Mapping[str, Any]]:
        """Collective. This rank's part of the step's loss, and of its counts."""
        real = [turn for turn in self._turns if turn.is_real]
        parts = [Part(turn.features, turn.microbatch.keys) for turn in real]
        step = gather_features(parts, self._closing.features, self._peers, self._wrapped.device)
        for turn, places in zip(real, step.places, strict=True):
            turn.places = places

        features = dict(step.features)
        for name, feature in own.items():
            if feature.requires_grad:
                self._gradients[name] = None
                take = partial(self._take_gradient, name, step.ranks_with_rows)
                features[name] = Intercepted.apply(feature, features[name], take)

        with running(step.keys), self._same_draws(step.keys):
            loss, counts = call_step_loss(self._model, dict(features))
        if self._early and self._wrapped.reduces_once_a_step:
            self._parameters = parameters_behind(loss, features.values())
        self._step_loss = loss.detach()
        self._is_closed = True
        return loss.float() / step.ranks_with_rows, counts if step.is_first_with_rows else {}

    @contextmanager
    def _same_draws(self, keys: Sequence[Sequence[int]]) -> Iterator[None]:
        """All ranks must compute the same function, also if it draws random numbers."""
        with preserved_randomness(self._wrapped.device):
            seed_all(derive_seed(self._seed, *(keys[0] if keys else ())))
            yield

    def _take_gradient(self, name: str, ranks_with_rows: int, gradient: torch.Tensor) -> torch.Tensor:
        # Each rank has a part of the step loss, but all of the gradient of its own rows.
        self._gradients[name] = gradient * ranks_with_rows
        return self._gradient_for(self._closing, name)

    def _gradient_for(self, turn: Turn, name: str) -> torch.Tensor:
        feature = turn.features[name]
        whole = self._gradients[name]
        if turn.places is None or whole is None:
            return torch.zeros_like(feature)
        return corner(whole.index_select(0, turn.places), feature.shape).to(feature.device)

    # The second pass.

    def _rewind(self, turn: Turn) -> None:
        if self._state_at_close is None:
            self._state_at_close = (random_state(self._wrapped.device), BufferValues(self._model))
        set_random_state(self._wrapped.device, turn.random_state)
        # From there the real microbatches change the buffers as they did before. A backend undoes what a filler does.
        if turn.is_real and self._buffers_at_start:
            self._buffers_at_start.restore()
            self._buffers_at_start = None

    def _with_gradients(self, loss: torch.Tensor, turn: Turn, features: Features) -> torch.Tensor:
        trained = [name for name, feature in features.items() if feature.requires_grad]
        if lost := [name for name in trained if name not in self._gradients]:
            raise ConfigurationError(
                f"model: the feature '{lost[0]}' has a gradient in one microbatch and none in another. "
                "Compute it from the weights for every batch, or detach it for all."
            )
        names = [name for name in trained if self._gradients[name] is not None]
        tensors = [features[name] for name in names]
        gradients = [self._gradient_for(turn, name) for name in names]

        # DDP sends the gradients in a step's last backward pass, and waits there for every parameter.
        if turn is self._early[-1]:
            tensors += self._parameters
            gradients += [torch.zeros_like(parameter) for parameter in self._parameters]
        injected: torch.Tensor = Injected.apply(loss, gradients, *tensors)
        return injected
