"""Train a PyTorch model on many processes: change one word in the config, and get the same training.

Names are imported on first use, so that the command line answers without loading torch.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_MODULES = {
    "checkpoint.regions": ["Box", "FlatRange", "even_share"],
    "checkpoint.state": ["CheckpointState", "StateReader"],
    "cluster.job": ["Job", "init_distributed"],
    "cluster.layout": ["Launcher", "Layout"],
    "common.errors": ["AccelError", "CheckpointError", "ConfigurationError", "DataError", "Preempted", "TrainingError"],
    "common.registrable": ["Registrable"],
    "data.loader": ["DataLoader"],
    "data.queries": ["Prompt", "Query"],
    "data.reader": ["DatasetReader"],
    "data.settings": ["LoaderSettings"],
    "data.tokenizers": ["Tokenizer"],
    "models.model": ["Model"],
    "parallel.accelerator": ["DdpAccelerator"],
    "parallel.auto.accelerator": ["AutoAccelerator"],
    "parallel.offers": ["Offer", "Prospect", "Unfit"],
    "parallel.fsdp.fairscale_fsdp": ["FairScaleFsdpAccelerator"],
    "parallel.microbatches": ["Microbatch", "StepResult", "running", "running_keys"],
    "parallel.options": ["TrainingOptions"],
    "parallel.pipeline.accelerator": ["PipelineAccelerator"],
    "parallel.pipeline.plan.display": ["show_deployment"],
    "parallel.sharded_model": ["ShardedWrappedModel"],
    "parallel.state.shards": ["ModelOutline", "Shard"],
    "parallel.ddp.torch_ddp": ["TorchDdpAccelerator"],
    "parallel.fsdp.torch_fsdp": ["TorchFsdpAccelerator"],
    "parallel.rank_mesh": ["RankMesh"],
    "parallel.seam.layout": ["ShardedModuleMixin", "StateDictType"],
    "parallel.seam.saving": ["LoadStateDictReturnType"],
    "parallel.wrapped_model": ["DdpWrappedModel"],
    "training.callbacks.base": ["TrainerCallback", "TrainerView"],
    "training.optim.optimizers": ["Optimizer"],
    "experiment.run": ["train"],
    "experiment.verify.report": ["Verification"],
    "experiment.verify.run": ["verify"],
    "experiment.trained": ["load"],
    "experiment.predict.writing": ["predict"],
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
