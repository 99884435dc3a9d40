"""Models from the transformers library."""

from accel.models.huggingface.model import HuggingfaceModel, Task

__all__ = ["HuggingfaceModel", "Task"]
