"""Group relative policy optimisation: Shao et al., 2024, https://arxiv.org/abs/2402.03300. The defaults are TRL's.

For each token of a sample with advantage A, where r is the token's probability over what it was when it was drawn:

    loss = -min(r A, clip(r, 1 - epsilon, 1 + epsilon_high) A) + beta r (exp(d) - d - 1),  d = log(reference / policy)

The tokens' losses are summed over the step, and divided by what `loss_type` says. Every rank knows all samples, so
that divisor goes into each row's `scale`, and a microbatch's loss is a plain mean over its rows.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveInt

from accel.common.config.blueprint import located
from accel.common.errors import ConfigurationError
from accel.common.storage.kept_files import Copy, next_copy
from accel.data.collation import IGNORED_LABEL, Instance
from accel.data.rollouts import MEAN, Group, Rollout, Sample, TrainerState, row_of
from accel.models.huggingface.packing.interface import one_text_a_row
from accel.models.huggingface.packing.passes import PackedPass, Text
from accel.models.huggingface.tasks.language_models import TextScoring
from accel.models.huggingface.tasks.objective import StepModels
from accel.models.rewards import RewardModel, find_reward, pin_reward_models, score_groups

LossType = Literal["dapo", "grpo", "dr_grpo"]
Scaling = Literal["group", "batch", "none"]
_Positive = Annotated[FiniteFloat, Field(gt=0)]
_NonNegative = Annotated[FiniteFloat, Field(ge=0)]

_SMALLEST_SPREAD = 1e-4
_LOGGED = frozenset({
    "step", "epoch", "loss", "grad_norm", "lr", "tokens", "seconds", "reward", "completion_length", "truncated_share",
    "tied_share", "entropy", "kl", "clipped_share",
})  # fmt: skip


class Grpo(TextScoring):
    """Reinforcement learning by GRPO: `num_generations` samples of each prompt, of which the better are made likelier.

    `rewards` maps names to weights; a name is registered by `accel.reward`, or is a reward model's folder. Samples have
    up to `max_new_tokens`, and are drawn with `temperature`, `top_p` and `top_k`. `beta` weighs the KL divergence from
    the model's start. Each step's samples are trained on for `num_iterations` steps, in which a token's probability
    counts down to 1 - `epsilon` of what it was, and up to 1 + `epsilon_high` (unset: `epsilon`). The tokens' losses
    are divided by the step's tokens (`dapo`), each sample's own (`grpo`), or `max_new_tokens` a sample (`dr_grpo`).
    `scale_rewards` says whose standard deviation divides the advantages. `mask_truncated_completions` doesn't train on
    samples that a limit has ended. Every `samples_every` steps, the samples are written to `samples.jsonl`.
    """

    name = "grpo"
    reader_names = ("prompts",)
    fields = ("tokens", "labels", "advantage", "scale")
    optional_fields = (*TextScoring.optional_fields, "is_reused", "sampled_log_probs")
    default_validation_metric = "+reward"

    def __init__(
        self,
        rewards: Annotated[dict[str, FiniteFloat], Field(min_length=1)],
        num_generations: Annotated[int, Field(ge=2)] = 8,
        max_new_tokens: PositiveInt = 256,
        temperature: _Positive = 1.0,
        top_p: Annotated[float, Field(gt=0, le=1)] = 1.0,
        top_k: NonNegativeInt | None = None,
        beta: _NonNegative = 0.0,
        epsilon: _NonNegative = 0.2,
        epsilon_high: _NonNegative | None = None,
        num_iterations: PositiveInt = 1,
        loss_type: LossType = "dapo",
        scale_rewards: Scaling = "group",
        mask_truncated_completions: bool = False,
        samples_every: PositiveInt | None = None,
    ) -> None:
        super().__init__()
        if top_k == 1:
            raise ConfigurationError("with `top_k` 1 a prompt's samples are all the same, so nothing would be learnt.")
        self.beta = beta
        self.needs_reference = beta > 0
        self._bounds = 1 - epsilon, 1 + (epsilon if epsilon_high is None else epsilon_high)
        self.rollout: RewardedRollout = RewardedRollout(
            samples=num_generations,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k or None,
            iterations=num_iterations,
            samples_every=samples_every,
            weights=dict(rewards),
            loss_type=loss_type,
            scale_rewards=scale_rewards,
            masks_truncated=mask_truncated_completions,
            needs_tied=beta > 0,
            kept=next_copy("rewards"),
        )

    def loss_weight(self, batch: dict[str, Any]) -> float:
        return len(batch["tokens"])

    def step(self, models: StepModels, batch: dict[str, torch.Tensor], packed: PackedPass | None) -> dict[str, Any]:
        """Return the `loss` and `counts` of samples. Plain `tokens`, as in generating, go to the language model."""
        if "advantage" not in batch:
            return super().step(models, batch, packed)
        packed = replace(packed or PackedPass(), temperature=self.rollout.temperature)
        is_target = batch["labels"] != IGNORED_LABEL  # (rows, length), as are the log-probabilities and the losses
        text = Text(batch["tokens"], labels=batch["labels"])
        with one_text_a_row(is_target.device):
            if self.beta:  # it goes first, so that its logits are freed before the policy's are made
                with models.reference() as model:
                    reference = self._log_probabilities(model, text, packed)
            policy = self._log_probabilities(models.policy, text, packed)

        def mean_of(values: torch.Tensor) -> torch.Tensor:
            return torch.stack([(values.detach() * is_target).sum(), is_target.sum()])

        # In a sample's first step the ratio is 1 exactly, whatever rounding sets generation apart from this pass.
        sampled = policy.detach()
        if "is_reused" in batch:
            sampled = torch.where(batch["is_reused"][:, None] > 0, batch["sampled_log_probs"], sampled)
        ratios = (policy - sampled).exp()
        advantages = batch["advantage"][:, None]
        gains, clipped_gains = ratios * advantages, ratios.clamp(*self._bounds) * advantages
        losses = -torch.minimum(gains, clipped_gains)
        counts = {MEAN + "clipped_share": mean_of((clipped_gains < gains).float())} if "is_reused" in batch else {}
        if self.beta:
            gaps = reference - policy
            divergences = gaps.expm1() - gaps
            losses = losses + self.beta * ratios * divergences
            counts[MEAN + "kl"] = mean_of(divergences)
        return {"loss": ((losses * is_target).sum(1) * batch["scale"]).mean(), "counts": counts}

    def summarize(self, counts: dict[str, Any]) -> dict[str, float]:
        return self.rollout.summarize(counts)


# From samples to rewards, advantages and rows. All of it is on the host, and in float64.


@dataclass(kw_only=True, eq=False)
class RewardedRollout(Rollout):
    weights: dict[str, float]
    loss_type: LossType
    scale_rewards: Scaling
    masks_truncated: bool
    needs_tied: bool
    """Whether a sample without an advantage has a gradient all the same."""
    kept: Copy
    """The run's record of its reward models."""
    _rewards: dict[str, Callable[..., Any]] = field(default_factory=dict, init=False)
    _is_loaded: bool = field(default=False, init=False)

    def check(self) -> None:
        with located("model", "rewards"):
            self._rewards = self._rewards or {name: find_reward(name) for name in self.weights}

    def load(self, device: torch.device) -> None:
        if self._is_loaded or not (models := self._reward_models()):
            return
        with located("model", "rewards"):
            pin_reward_models(models, self.kept)
            for model in models.values():
                model.load(device)
        self._is_loaded = True

    def scoring_bytes(self, is_on_host: bool) -> int:
        return sum(model.nbytes(is_on_host) for model in self._reward_models().values())

    def score(self, groups: Sequence[Group], reader: Any, state: TrainerState, seed: int) -> list[Any]:
        return score_groups(self._rewards, groups, reader, state, seed)

    def rows(self, groups: Sequence[Group], is_reused: bool, keeps_all: bool) -> list[Instance | None]:
        by_group = advantages_of([self._totals(group) for group in groups], self.scale_rewards)
        # Advantages sum to 0, and so may the loss. Shifted, it can be compared relative to its size, ties or not.
        advantages = [advantage + keeps_all for each in by_group for advantage in each]
        samples = [(group.prompt["tokens"], sample) for group in groups for sample in group.samples]
        counted = [at for at, (_, each) in enumerate(samples) if each.finished or keeps_all or not self.masks_truncated]
        trained = [at for at in counted if advantages[at] or self.needs_tied]
        tokens = sum(len(samples[at][1].tokens) for at in counted)

        rows: list[Instance | None] = [None] * len(samples)
        for at in trained:
            prompt, sample = samples[at]
            length = len(sample.tokens) if self.loss_type == "grpo" else self.max_new_tokens
            divisor = tokens if self.loss_type == "dapo" else len(samples) * length
            rows[at] = self._row(prompt, sample, advantages[at], len(trained) / divisor, is_reused)
        if not trained:
            # The optimizer still takes its step. A row of one token gives it zeros, wherever a backend keeps gradients.
            prompt, sample = samples[0]
            first = replace(sample, tokens=sample.tokens[:1], log_probs=sample.log_probs[:1])
            rows[0] = self._row(prompt[-1:], first, 0.0, 0.0, is_reused=False)
        return rows

    def stand_in_fields(self) -> tuple[dict[str, float], tuple[str, ...]]:
        numbers = {"advantage": 1.0, "scale": 1 / self.max_new_tokens}
        return (numbers | {"is_reused": 0.0}, ("sampled_log_probs",)) if self.iterations > 1 else (numbers, ())

    def figures(self, group: Group) -> Iterator[tuple[str, float | None]]:
        totals = self._totals(group)
        yield from (("reward", total) for total in totals)
        for name, values in group.scores["rewards"].items():
            yield from ((f"rewards/{name}" if name in _LOGGED else name, value) for value in values)
        yield "tied_share", _is_tied(totals)
        yield from super().figures(group)
        for name, value in group.scores["metrics"]:
            yield f"metrics/{name}" if name in _LOGGED or name in self.weights else name, value

    def describe(self, group: Group) -> list[dict[str, Any]]:
        lines = super().describe(group)
        for number, (line, total) in enumerate(zip(lines, self._totals(group), strict=True)):
            line |= {"reward": total, "rewards": _column(group.scores["rewards"], number)}
            line |= {
                name: value for name, value in _column(group.scores["columns"], number).items() if name not in line
            }
        return lines

    def _reward_models(self) -> dict[str, RewardModel]:
        self.check()
        return {name: each for name, each in self._rewards.items() if isinstance(each, RewardModel)}

    def _totals(self, group: Group) -> list[float | None]:
        """Return each sample's weighted sum over the rewards that have an opinion, or `None` if none has."""
        columns = (_column(group.scores["rewards"], number) for number in range(len(group.samples)))
        terms = ([self.weights[name] * value for name, value in each.items() if value is not None] for each in columns)
        return [sum(each) if each else None for each in terms]

    def _row(self, prompt: Sequence[int], sample: Sample, advantage: float, scale: float, is_reused: bool) -> Instance:
        row = row_of(prompt, sample.tokens) | {"advantage": float(advantage), "scale": scale}
        if self.iterations > 1:
            log_probs = np.array([0.0] * (len(prompt) - 1) + sample.log_probs, np.float32)
            row |= {"is_reused": float(is_reused), "sampled_log_probs": log_probs}
        return row


def advantages_of(rewards: Sequence[Sequence[float | None]], scaling: Scaling) -> list[list[float]]:
    """Return how far each reward is above its group's mean, in standard deviations. `None` is left out, with 0."""
    known = [[reward for reward in group if reward is not None] for group in rewards]
    everyone = [reward for group in known for reward in group]
    spread_of_step = np.std(everyone, ddof=1) if len(everyone) > 1 else 0.0
    advantages = []
    for group, values in zip(rewards, known, strict=True):
        if _is_tied(values):  # their mean may differ from them by rounding, which a spread of 0 would blow up
            advantages.append([0.0] * len(group))
            continue
        mean = np.mean(values)
        spread = np.std(values, ddof=1) if scaling == "group" else spread_of_step
        divisor = 1.0 if scaling == "none" else spread + _SMALLEST_SPREAD
        advantages.append([0.0 if reward is None else float((reward - mean) / divisor) for reward in group])
    return advantages


def _is_tied(rewards: Sequence[float | None]) -> bool:
    return len(set(rewards) - {None}) < 2


def _column(lists: Mapping[str, Sequence[Any]], index: int) -> dict[str, Any]:
    return {name: values[index] for name, values in lists.items()}
