"""What packing needs to know of a task."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from accel.models.huggingface.packing.passes import PackedPass
from accel.models.huggingface.packing.tables import Text


class PackableTask:
    """The defaults are for a task whose head reads whole rows."""

    fields: ClassVar[tuple[str, ...]] = ("tokens", "labels")
    """What a batch must have for a loss."""
    predicts_tokens: ClassVar[bool] = False
    is_causal: ClassVar[bool] = False
    has_texts_that_begin_alike: ClassVar[bool] = False
    """Within one example."""

    def packable_parts(self) -> list[str]:
        """The parts of `Packing` that mean something for this task."""
        applies = {"joins_rows": True, "shares_prefixes": self.is_causal, "chunks_head": self.predicts_tokens}
        return [part for part, does_apply in applies.items() if does_apply]

    def obstacle_to_packing(self, part: str) -> str | None:
        return None

    def texts(self, batch: Mapping[str, Any]) -> dict[str, Text]:
        """What each call of the model's body is given, in the order of the calls."""
        labels = batch["labels"] if self.predicts_tokens else None
        return {"tokens": Text(batch["tokens"], batch.get("mask"), batch.get("token_types"), labels, self.is_causal)}

    def trial_values(self, model: Any, text: Text, packed: PackedPass | None) -> Tensor:
        """What the start-up check compares: the model's own values, or those of the packed pass."""
        raise NotImplementedError
