"""The model as it was loaded, which preference tuning measures the policy against.

With LoRA that is the policy itself with its adapter turned off. Otherwise it is a frozen copy, which is a part of the
model like any other, so that a backend shards it or gives it stages.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from accel.checkpoint.pretrained_layout import REFERENCE_PREFIX
from accel.checkpoint.sources import HUGGINGFACE_PREFIX
from accel.checkpoint.tensors import TensorSource
from accel.models.huggingface.lora import ADAPTER, REFERENCE_ADAPTER, is_adapter


def frozen_copy(model: Any, shares_values: bool) -> Any:
    """With `shares_values`, nothing is read: both are views of a file until a backend adopts them."""
    twins: dict[int, Any] = {}
    if shares_values:
        twins = {id(parameter): nn.Parameter(parameter.data, requires_grad=False) for parameter in model.parameters()}
    return copy.deepcopy(model, twins).requires_grad_(False).eval()


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def for_copy(policy: TensorSource) -> TensorSource:
    """The policy's initial weights, under the names of its copy."""
    return policy.under(HUGGINGFACE_PREFIX).renamed(lambda name: REFERENCE_PREFIX + name)


def for_second_adapter(policy: TensorSource) -> TensorSource:
    """The policy's initial adapter, under the names of the frozen one."""
    ending = f".{ADAPTER}.weight"
    return policy.renamed(
        lambda name: f"{name.removesuffix(ending)}.{REFERENCE_ADAPTER}.weight" if is_adapter(name) else None
    )


def is_of_reference(name: str) -> bool:
    return name.startswith(REFERENCE_PREFIX) or (is_adapter(name) and name.endswith(f".{REFERENCE_ADAPTER}.weight"))
