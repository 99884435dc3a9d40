"""What a verification found."""

import textwrap
from dataclasses import dataclass, field
from typing import Literal

from accel.tools.compare import printable  # a metric may be named after a label, and so after anything in the data

CauseKind = Literal[
    "randomness", "batch statistics", "padding", "loss_weight", "mixed rows", "counts", "backend", "optimizer"
]

_WIDTH = 110


@dataclass(frozen=True)
class Difference:
    """A difference in the loss, one parameter's gradient or update, or one metric, in one step."""

    name: str
    step: int
    size: float
    """Relative to the value."""
    tolerance: float | None
    """The largest size that rounding explains. `None` if the difference is only shown, and not judged."""

    @property
    def is_too_large(self) -> bool:
        return self.tolerance is not None and not self.size <= self.tolerance


@dataclass(frozen=True)
class Cause:
    kind: CauseKind
    explanation: str
    """The experiment, its result, and the fix."""


@dataclass(frozen=True)
class Verification:
    """True if the layout and its reference agree. As text, it is what `accel verify` prints."""

    layout: str
    reference: str
    precision: str
    steps: int
    """How many were compared. The first that differs is the last."""
    losses: list[Difference]
    gradients: list[Difference]
    """By step, and then in the order of the model's parameters."""
    metrics: list[Difference]
    causes: list[Cause] = field(default_factory=list)
    updates: list[Difference] = field(default_factory=list)
    """What the optimizer makes of one gradient. Empty if the reference is the layout's own model."""

    def __bool__(self) -> bool:
        return not any(each.is_too_large for each in (*self.losses, *self.gradients, *self.updates, *self.metrics))

    @property
    def first_parameter(self) -> str | None:
        """Whose gradient or update differs."""
        return next((each.name for each in (*self.gradients, *self.updates) if each.is_too_large), None)

    def __str__(self) -> str:
        lines = [
            f"Layout     {self.layout}",
            f"Reference  {self.reference}",
            f"Largest relative differences in {self.steps} step{'s' * (self.steps != 1)}, in {self.precision}:",
            _line("loss", self.losses, is_named=False),
            _line("gradient", self.gradients),
            _line("update", self.updates),
            _line("metrics", self.metrics),
            *self._verdict(),
        ]
        return "\n".join(lines)

    def _verdict(self) -> list[str]:
        if self:
            return ["Equal, to within rounding."]
        lines = [f"They differ in step {self.losses[-1].step}."]
        if names := [each.name for each in (*self.gradients, *self.updates) if each.is_too_large]:
            others = f" and {len(names) - 1} more" if len(names) > 1 else ""
            lines.append(f"First parameter that differs: {printable(names[0])}{others}")
        for number, cause in enumerate(self.causes):
            text = f"{'Also' if number else 'Likely cause'}: {printable(cause.explanation)}"
            lines += textwrap.wrap(text, _WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
        return lines


def _line(label: str, differences: list[Difference], is_named: bool = True) -> str:
    if not differences:
        return f"  {label:<9}none to compare"
    largest = max(differences, key=lambda each: (each.is_too_large, each.size))
    allowed = "not judged" if largest.tolerance is None else f"allowed {largest.tolerance:.1e}"
    name = f", {printable(largest.name)}" if is_named else ""
    return f"  {label:<9}{largest.size:.1e}  ({allowed})  step {largest.step}{name}"
