"""One class a task."""

import inspect
from typing import Any

from accel.common.errors import ConfigurationError, some_of
from accel.models.huggingface.loading import Origin
from accel.models.huggingface.tasks.classifiers import Regression, SequenceClassification, TokenClassification
from accel.models.huggingface.tasks.embedding import Embedding
from accel.models.huggingface.tasks.language_models import CausalLm, MaskedLm, Seq2Seq
from accel.models.huggingface.tasks.objective import Objective
from accel.models.huggingface.tasks.preference import Preference

_CLASSES = (CausalLm, MaskedLm, Seq2Seq, SequenceClassification, TokenClassification, Regression, Preference, Embedding)
TASKS: dict[str, type[Objective]] = {task.name: task for task in _CLASSES}


def build_task(name: str, **options: Any) -> Objective:
    """Build a task with those of the config's keys that are set, which must all be its own."""
    given = {key: value for key, value in options.items() if value is not None}
    for key in given:
        owners = [other for other, task in TASKS.items() if key in inspect.signature(task.__init__).parameters]
        if name not in owners:
            raise ConfigurationError(f"`{key}` is for the task {some_of(map(repr, owners))}, not '{name}'.")
    return TASKS[name](**given)


def check_ability(objective: Objective, config: Any, origin: Origin) -> None:
    if not objective.suits(config):
        others = [f"'{name}'" for name, task in TASKS.items() if task.suits(config)]
        raise ConfigurationError(
            f"{origin.name}, a model of type '{config.model_type}', can't do the task '{objective.name}'. "
            + (f"It can do {', '.join(others)}." if others else "Choose a model of text.")
        )
