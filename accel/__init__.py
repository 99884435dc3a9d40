"""Train a PyTorch model on many processes: change one word in the config, and get the same training.

Names are imported on first use, so that the command line answers without loading torch.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_MODULES = {
    "backends.accelerator": ["DdpAccelerator"],
    "backends.auto": ["AutoAccelerator"],
    "backends.fairscale": ["FairScaleFsdpAccelerator"],
    "backends.layouts": ["PipelineAccelerator", "TorchDdpAccelerator", "TorchFsdpAccelerator"],
    "checkpoint.state": ["CheckpointState", "StateReader"],
    "checkpoint.tensors": ["Box", "FlatRange", "even_share"],
    "cluster.job": ["Job", "init_distributed"],
    "cluster.layout": ["Launcher", "Layout"],
    "common.config.registrable": ["Registrable"],
    "common.errors": ["AccelError", "CheckpointError", "ConfigurationError", "DataError", "Preempted", "TrainingError"],
    "data.loader": ["DataLoader"],
    "data.microbatches": ["Microbatch", "StepResult", "running", "running_keys"],
    "data.reader": ["DatasetReader", "Prompt", "Query"],
    "data.settings": ["LoaderSettings"],
    "data.tokenizers": ["Tokenizer"],
    "model": ["Model"],
    "models.rewards": ["reward"],
    "parallel.options": ["TrainingOptions"],
    "parallel.rank_mesh": ["RankMesh"],
    "parallel.sharded_model": ["ShardedWrappedModel"],
    "parallel.state.shards": ["ModelOutline", "Shard"],
    "parallel.wrapped_model": ["DdpWrappedModel", "LoadStateDictReturnType", "ShardedModuleMixin", "StateDictType"],
    "planning.deployment": ["show_deployment"],
    "planning.offers": ["Offer", "Prospect", "Unfit"],
    "run.evaluate": ["evaluate"],
    "run.predict": ["predict"],
    "run.train": ["train"],
    "run.trained": ["load"],
    "tools.verify.report": ["Verification"],
    "tools.verify.run": ["verify"],
    "training.callbacks.base": ["TrainerCallback", "TrainerView"],
    "training.optim.optimizers": ["Optimizer"],
    "training.optim.schedulers": ["LearningRateScheduler"],
    "training.settings": ["TrainerSettings"],
    "training.trainer": ["GradientDescentTrainer"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "testing":
        return import_module("accel.testing")
    if name not in _HOMES:
        raise AttributeError(f"module 'accel' has no attribute '{name}'")
    return getattr(import_module(f"accel.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *_HOMES]
