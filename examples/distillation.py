"""A model of your own that holds a frozen teacher: a language model learns to predict as a larger one does.

The teacher is a submodule whose parameters require no gradient, and that is in evaluation mode. Nothing else marks it.
It stays in that mode, gets no optimizer state, and is sharded or cut into stages as the student is.

    accel train CONFIG -s RUN --include-package examples.distillation

with the reader `text` or `chat`, and

    model: { type: 'distilled_lm', student_name: small, teacher_name: large }
"""

from typing import Any

import torch
import torch.nn.functional as F
import transformers

import accel

IGNORED_LABEL = -100


@accel.Model.register("distilled_lm")
class DistilledLanguageModel(accel.Model):
    """The loss is the divergence from the teacher at each target (Hinton et al., 2015). Both need one vocabulary."""

    def __init__(
        self,
        student_name: str,
        teacher_name: str,
        temperature: float = 2.0,
        ddp_accelerator: accel.DdpAccelerator | None = None,
    ) -> None:
        super().__init__()
        self.temperature = temperature
        accelerator = ddp_accelerator or accel.DdpAccelerator()
        self.teacher = load(teacher_name, accelerator).requires_grad_(False).eval()
        self.student = load(student_name, accelerator).train()
        if self.teacher.config.vocab_size != self.student.config.vocab_size:
            raise accel.ConfigurationError(f"{teacher_name} and {student_name} have different vocabularies.")

    def forward(self, tokens: torch.Tensor, labels: torch.Tensor | None = None) -> dict[str, Any]:
        logits = self.student(tokens, use_cache=False).logits  # (rows, length, vocabulary)
        if labels is None:
            return {"logits": logits}
        with torch.no_grad():
            taught = self.teacher(tokens, use_cache=False).logits

        divergences = F.kl_div(self._softened(logits), self._softened(taught), reduction="none", log_target=True)
        # A mask, and not an index, keeps every shape free of the batch's values, so a GPU is not waited for.
        is_target = labels != IGNORED_LABEL  # (rows, length)
        targets = is_target.sum()
        # A mean over the targets, which is what `loss_weight` counts by default.
        loss = (divergences.sum(-1) * is_target).sum() / targets * self.temperature**2
        agreed = ((logits.argmax(-1) == taught.argmax(-1)) & is_target).sum()
        return {"loss": loss, "counts": {"agreed": agreed, "targets": targets}}

    def summarize(self, counts: dict[str, Any]) -> dict[str, float]:
        return {"agreement": counts["agreed"] / max(counts["targets"], 1)}

    def _softened(self, logits: torch.Tensor) -> torch.Tensor:
        return (logits.float() / self.temperature).log_softmax(-1)


def load(name: str, accelerator: accel.DdpAccelerator) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    # Every rank has the same values, so a backend that shards takes its own part without sending any.
    return accelerator.adopt_pretrained(model)
