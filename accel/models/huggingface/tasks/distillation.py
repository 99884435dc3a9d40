"""Knowledge distillation: Hinton et al., 2015, https://arxiv.org/abs/1503.02531.

On the student's own samples: Agarwal et al., 2023, https://arxiv.org/abs/2306.13649.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from accel.common.errors import ConfigurationError
from accel.data.collation import IGNORED_LABEL
from accel.data.reader import DatasetReader
from accel.data.rollouts import Rollout
from accel.kernels.chunked_divergence import Divergence
from accel.models.huggingface.packing.interface import one_text_a_row
from accel.models.huggingface.packing.passes import PackedPass
from accel.models.huggingface.tasks.language_models import CausalLm
from accel.models.huggingface.tasks.objective import StepModels
from accel.parallel.head import sum_divergences


class Distillation(CausalLm):
    """The model learns to predict as a frozen `teacher` does: a name on the hub, at `teacher_revision`, or a folder.

    The loss is the mean over targets of the `divergence`, with both models' logits divided by `temperature`. With
    `on_policy`, the targets are the model's own answers to `prompts`: `num_generations` to each (unset: 1), of up to
    `max_new_tokens` (unset: 256). With `teacher: false` none is loaded, and the loss is that of `causal_lm`.
    """

    name = "distillation"
    reader_names = ("text", "chat", "prompts")
    words: int
    """How many of the first words both models have rows for. It is set when the teacher is loaded."""

    def __init__(
        self,
        teacher: str | Literal[False],
        teacher_revision: str | None = None,
        divergence: Literal["forward_kl", "reverse_kl"] = "forward_kl",
        temperature: PositiveFloat = 1.0,
        on_policy: bool = False,
        num_generations: PositiveInt | None = None,
        max_new_tokens: PositiveInt | None = None,
        samples_every: PositiveInt | None = None,
    ) -> None:
        super().__init__()
        if teacher == "":
            raise ConfigurationError("`teacher` is empty. Give a model's name on the hub, or its folder.")
        self.teacher_name = teacher
        self.teacher_revision = teacher_revision
        self.temperature = temperature
        self._is_reverse = divergence == "reverse_kl"
        limits = {"samples": num_generations, "max_new_tokens": max_new_tokens, "samples_every": samples_every}
        given: dict[str, Any] = {key: value for key, value in limits.items() if value is not None}
        if on_policy:
            self.rollout = Rollout(temperature=temperature, **given)
        elif given:
            raise ConfigurationError(
                "`num_generations`, `max_new_tokens` and `samples_every` are for sampling. Set `on_policy: true`."
            )

    def configure(self, config: Any, reader: DatasetReader | None, pretrained: bool) -> None:
        super().configure(config, reader, pretrained)
        kind = reader.registered_name() if reader else None
        if kind == "prompts" and self.rollout is None:
            raise ConfigurationError(
                "the reader 'prompts' gives no answers to distil on. Set `on_policy: true`, or use 'chat' or 'text'."
            )
        if kind in CausalLm.reader_names and self.rollout is not None:
            raise ConfigurationError(f"`on_policy` needs the reader 'prompts', not '{kind}'.")

    def step(self, models: StepModels, batch: dict[str, Tensor], packed: PackedPass | None) -> dict[str, Any]:
        if "labels" not in batch or models.teacher is None:
            return super().step(models, batch, packed)
        labels = batch["labels"]
        source = self.source(batch)
        inputs = self._for_auxiliary_loss(self.inputs(source.tokens, source.mask, source.token_types), labels)
        packed = packed or PackedPass()
        outputs: list[Any] = []
        with one_text_a_row(labels.device):
            compare = partial(self._compare, models, packed, inputs, outputs.append)
            total, surprisal, agreed = packed.at_targets(labels, compare)

        targets = (labels != IGNORED_LABEL).sum()
        counts = {"targets": targets, "surprisal": surprisal, "agreed": agreed}
        # The student's own auxiliary loss is added, as for `causal_lm`.
        return self._result(total / targets, outputs[0], inputs, labels, packed) | {"counts": counts}

    def summarize(self, counts: dict[str, Any]) -> dict[str, float]:
        metrics = super().summarize(counts) if self.rollout is None else self.rollout.summarize(counts)
        return metrics | ({"agreement": counts["agreed"] / max(counts["targets"], 1)} if "agreed" in counts else {})

    def _compare(
        self,
        models: StepModels,
        packed: PackedPass,
        inputs: dict[str, Any],
        keep_output: Callable[[Any], None],
        places: Tensor | None,
        labels: Tensor,
    ) -> tuple[Tensor, ...]:
        """Run the teacher and then the student. Return the sums of `sum_divergences` for the targets at `places`."""
        student, teacher, teacher_pass = models.policy, models.teacher, models.teacher_pass or PackedPass()
        teacher_inputs = {name: value for name, value in inputs.items() if name not in ("labels", "use_cache")}
        divergence = Divergence(self.temperature, self._is_reverse, self.words)
        head, teacher_head = packed.head, teacher_pass.head

        if head is None or teacher_head is None:  # packing is off, or a model makes its logits in a way of its own
            with torch.no_grad(), teacher_pass.calling(teacher, teacher_inputs, places) as given:
                taught = _at(teacher(**given).logits, places)
            with packed.calling(student, inputs, places) as given:
                keep_output(output := student(**given))
            return _plain_sums(_at(output.logits, places), taught, labels, divergence)

        # The teacher stops at its hidden states. Both output layers are applied together, in the student's.
        with (
            torch.no_grad(),
            teacher_pass.calling(teacher, teacher_inputs, places) as given,
            teacher_head.replaced(teacher, places, lambda hidden: (hidden,)) as states,
        ):
            teacher(**given)

        def compare(hidden: Tensor) -> tuple[Tensor, ...]:
            both = head.logits(student, hidden), teacher_head.logits(teacher, states[0])
            return sum_divergences(*both, labels, divergence)

        with packed.calling(student, inputs, places) as given, head.replaced(student, places, compare) as sums:
            keep_output(student(**given))
        return tuple(sums)


def _at(logits: Tensor, places: Tensor | None) -> Tensor:
    """From (rows, length, vocabulary) to (targets, vocabulary), in float32."""
    logits = logits.flatten(0, 1)
    return (logits if places is None else logits.index_select(0, places)).float()


def _plain_sums(logits: Tensor, taught: Tensor, labels: Tensor, divergence: Divergence) -> tuple[Tensor, ...]:
    """`sum_divergences`, from whole logits."""
    student, teacher = (
        F.log_softmax(each[:, : divergence.words] / divergence.temperature, -1) for each in (logits, taught)
    )
    first, second = (student, teacher) if divergence.is_reverse else (teacher, student)
    is_target = labels != IGNORED_LABEL
    total = ((first.exp() * (first - second)).sum(-1) * is_target).sum()
    nll = F.cross_entropy(logits.detach(), labels, reduction="sum")
    return total, nll, ((student.argmax(-1) == teacher.argmax(-1)) & is_target).sum()
