"""Where a pipeline's deployment is saved and loaded, and whether a loaded one suits the config."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from torch import nn

from accel.common.errors import ConfigurationError
from accel.parallel.pipeline.plan.deployment import Deployment
from accel.parallel.pipeline.plan.planner import parameter_shapes

logger = logging.getLogger("accel.pipeline")


def deployment_paths(
    deployment_file: str | None, save: bool | str | None, load: bool | str | None
) -> tuple[str | None, str | None]:
    """The file to save to and the one to load from, as the options of these names mean them."""
    if deployment_file and save is None and load is None:
        load = os.path.exists(deployment_file) or "://" in str(deployment_file)
        save = not load
    return _path_of(save, deployment_file), _path_of(load, deployment_file)


def load_deployment_for(
    path: str, model: nn.Module, world_size: int, fixed: Mapping[str, Any], memory_limit: float
) -> Deployment:
    """`fixed` has what the config asks for, by the names of the deployment's fields."""
    deployment = Deployment.read(path)
    deployment.check_fits(parameter_shapes(model), world_size, path)
    for key, asked in fixed.items():
        planned = getattr(deployment, key)
        only_saves_memory = key == "shard_optimizer" and asked
        if asked is not None and asked != planned and not only_saves_memory:
            raise ConfigurationError(f"{path}: has {key} {planned}, but the config asks for {asked}.")

    logger.info("Loaded the deployment %s.", path)
    if deployment.memory > memory_limit:
        logger.warning(
            "%s: plans on %.3g GB for a rank, which has %.3g GB here. If it runs out, plan a new deployment.",
            path,
            deployment.memory / 2**30,
            memory_limit / 2**30,
        )
    return deployment


def _path_of(choice: bool | str | None, deployment_file: str | None) -> str | None:
    if choice is not True:
        return choice or None
    if not deployment_file:
        raise ConfigurationError(
            "save_deployment and load_deployment need a deployment_file, or must be paths themselves."
        )
    return deployment_file
