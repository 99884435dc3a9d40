"""One class a task."""

from typing import Any

from accel.common.config.blueprint import Variants
from accel.common.errors import ConfigurationError
from accel.models.huggingface.loading import Origin
from accel.models.huggingface.tasks.classifiers import Regression, SequenceClassification, TokenClassification
from accel.models.huggingface.tasks.distillation import Distillation
from accel.models.huggingface.tasks.embedding import Embedding
from accel.models.huggingface.tasks.grpo import Grpo
from accel.models.huggingface.tasks.language_models import CausalLm, MaskedLm, Seq2Seq
from accel.models.huggingface.tasks.objective import Objective
from accel.models.huggingface.tasks.preference import Preference, Reward
from accel.models.huggingface.tasks.reranking import Reranking

_CLASSES = (
    CausalLm,
    MaskedLm,
    Seq2Seq,
    SequenceClassification,
    TokenClassification,
    Regression,
    Preference,
    Grpo,
    Reward,
    Distillation,
    Embedding,
    Reranking,
)
TASKS: dict[str, type[Objective]] = {task.name: task for task in _CLASSES}
TASK_KEYS = Variants("task", TASKS)
"""The annotated arguments of a task's constructor are keys of the `huggingface` model."""


def build_task(name: str, **options: Any) -> Objective:
    return TASKS[name](**TASK_KEYS.check(name, options))


def check_ability(objective: Objective, config: Any, origin: Origin) -> None:
    if not objective.suits(config):
        others = [f"'{name}'" for name, task in TASKS.items() if task.suits(config)]
        raise ConfigurationError(
            f"{origin.name}, a model of type '{config.model_type}', can't do the task '{objective.name}'. "
            + (f"It can do {', '.join(others)}." if others else "Choose a model of text.")
        )
