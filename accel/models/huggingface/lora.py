"""Low-rank adapters, which peft puts into a transformers model in place.

An adapted layer `X` keeps its own weight as `X.base_layer.weight`, and adds `X.lora_B.default.weight` times
`X.lora_A.default.weight` to it. All else is frozen, but for what the pretrained model can't give: a task's head, and
tensors that start at random.
"""

import copy
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import nn

from accel.common.blueprint import SectionError
from accel.common.errors import did_you_mean, some_of
from accel.common.registrable import Configurable

ADAPTER = "default"
"""peft's name for the adapter that trains."""
REFERENCE_ADAPTER = "reference"
"""A frozen copy of it, for preferences that start from a trained adapter."""
PEFT_PREFIX = "base_model.model."
"""Of the names in peft's files."""

_ALL_LINEAR = "all-linear"


@dataclass(frozen=True, kw_only=True)
class LoraSettings(Configurable):
    """A `huggingface` model's `lora`."""

    key_aliases = {"lora_alpha": "alpha", "lora_dropout": "dropout"}

    r: PositiveInt = 16
    """The adapters' rank."""
    alpha: PositiveFloat = 32
    """An adapter's output is scaled by `alpha / r`."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """On an adapter's input."""
    target_modules: str | list[str] = _ALL_LINEAR
    """`all-linear`, a list of the ends of layers' names, or a regular expression for whole names."""


class Adapters:
    """The adapters of one model. Making this puts them in."""

    def __init__(self, model: Any, settings: LoraSettings, heads: Collection[str], fresh: Collection[str]) -> None:
        """`heads` are the modules, and `fresh` the parameters, that train whole."""
        try:
            import peft
        except ImportError:
            raise SectionError(("lora",), "needs the peft package: install accel's extra 'lora'.") from None

        self.settings = settings
        self.heads = sorted(heads)
        parameters = dict(model.named_parameters(remove_duplicate=False))
        whole = {parameters[name] for name in fresh if name in parameters}
        whole.update(parameter for head in heads for parameter in model.get_submodule(head).parameters())
        whole = {parameter for parameter in whole if parameter.requires_grad}
        self.trains_more = bool(whole)
        """Whether anything trains beside the adapters."""
        self.targets = _find_targets(model, settings.target_modules, whole)

        config = peft.LoraConfig(
            r=settings.r,
            lora_alpha=settings.alpha,  # type: ignore[arg-type]
            lora_dropout=settings.dropout,
            target_modules=list(self.targets),
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # it then sets that itself
            peft.inject_adapter_in_model(config, model, ADAPTER)
        self._layers = [model.get_submodule(target) for target in self.targets]
        if config.target_parameters or not all(isinstance(layer, peft.tuners.lora.Linear) for layer in self._layers):
            raise SectionError(
                ("lora", "target_modules"),
                "peft takes these names for the experts of a mixture, which can't be adapted here. "
                "Name the layers of attention alone, such as ['q_proj', 'v_proj'].",
            )

        for layer in self._layers:
            # peft has rounded the first values to the type of the base's file.
            layer.lora_A.float()
            layer.lora_B.float()
            layer.reset_lora_parameters(ADAPTER, True)
            layer.forward = partial(_adapted, layer)
        for parameter in whole:
            parameter.requires_grad_(True)

        self.transposed_targets = {target for target in self.targets if model.get_submodule(target).fan_in_fan_out}
        """Those whose weight is (in, out), as GPT-2's are."""
        state = model.state_dict(keep_vars=True)
        self.exported_names = [name for name, tensor in state.items() if tensor.requires_grad or _is_in(name, heads)]
        """What the base lacks. A head's buffers go with it."""
        self._reference_adapters: list[str] = []

    def adapted_name(self, name: str) -> str:
        """The model's name for a tensor of the plain model, or of a file that peft wrote."""
        name = name.removeprefix(PEFT_PREFIX)
        layer, _, key = name.rpartition(".")
        if layer.endswith((".lora_A", ".lora_B")):
            return f"{layer}.{ADAPTER}.{key}"
        return f"{layer}.base_layer.{key}" if layer in self.targets else name

    def add_reference(self) -> None:
        """From now on, the reference is a frozen second adapter, which the caller fills."""
        if self._reference_adapters:
            return
        for layer in self._layers:
            for table in (layer.lora_A, layer.lora_B):
                table[REFERENCE_ADAPTER] = copy.deepcopy(table[ADAPTER]).requires_grad_(False)
            layer.lora_dropout[REFERENCE_ADAPTER] = nn.Identity()
            layer.scaling[REFERENCE_ADAPTER] = layer.scaling[ADAPTER]
        self._reference_adapters = [REFERENCE_ADAPTER]

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        """Turn off the adapter that trains."""
        # peft's own switches also change `requires_grad`, which a backend has settled once and for all.
        before = [layer._active_adapter for layer in self._layers]
        for layer in self._layers:
            layer._active_adapter = self._reference_adapters
        try:
            yield
        finally:
            for layer, active in zip(self._layers, before, strict=True):
                layer._active_adapter = active


def _adapted(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    """What peft's layer computes, with less work on the wide tensors."""
    if layer.disable_adapters or layer.merged or not layer.active_adapters:
        return type(layer).forward(layer, inputs)
    (name,) = layer.active_adapters
    if torch.is_autocast_enabled(inputs.device.type):
        # Autocast would make, and keep, a copy for each of the two products.
        inputs = inputs.to(torch.get_autocast_dtype(inputs.device.type))
    update = layer.lora_B[name](reduced_inputs(layer, name, inputs))
    # Recomputation stops at the last tensor that the gradient needs, which spares a block's last frozen product.
    return layer.base_layer(inputs) + update


def reduced_inputs(layer: Any, name: str, inputs: torch.Tensor) -> torch.Tensor:
    """What the adapter's `lora_B` multiplies: (..., rank). It is scaled here, where it is narrow."""
    return layer.lora_A[name](layer.lora_dropout[name](inputs)) * layer.scaling[name]


def is_adapter(name: str) -> bool:
    return ".lora_A." in name or ".lora_B." in name


def plain_model_name(name: str) -> str:
    """What a tensor that is no adapter's is called in the model without adapters."""
    return name.replace(".base_layer.", ".")


def _is_in(name: str, modules: Collection[str]) -> bool:
    return any(name.startswith(f"{module}.") for module in modules)


def _find_targets(model: Any, wanted: str | list[str], whole: set[nn.Parameter]) -> list[str]:
    """The full names of the layers to adapt."""
    from transformers.pytorch_utils import Conv1D

    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    # An update can't be merged into a weight that another layer shares.
    adaptable = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | Conv1D) and uses[layer.weight] == 1 and layer.weight not in whole
    }
    if wanted == _ALL_LINEAR:
        output_layer = model.get_output_embeddings()
        targets = [name for name, layer in adaptable.items() if layer is not output_layer]
    else:
        patterns = [wanted] if isinstance(wanted, str) else [rf"(.*\.)?{re.escape(end)}" for end in wanted]
        labels = [wanted] if isinstance(wanted, str) else wanted
        chosen: set[str] = set()
        for pattern, label in zip(patterns, labels, strict=True):
            chosen.update(_matches(pattern, label, adaptable))
        targets = [name for name in adaptable if name in chosen]
    if not targets:
        raise SectionError(("lora", "target_modules"), "names no layer that can be adapted.")
    return targets


def _matches(pattern: str, label: str, adaptable: Collection[str]) -> list[str]:
    place = ("lora", "target_modules")
    try:
        found = [name for name in adaptable if re.fullmatch(pattern, name)]
    except re.error as error:
        raise SectionError(place, f"'{label}' is not a regular expression: {error}.") from None
    if not found:
        ends = list(dict.fromkeys(name.rpartition(".")[2] for name in adaptable))
        hint = f" Write it as a list: ['{label}']." if label in ends else did_you_mean(label, [*ends, _ALL_LINEAR])
        raise SectionError(
            place,
            f"'{label}' matches no layer that can be adapted.{hint} "
            f"Those are the linear layers that are neither tied nor trained whole: {some_of(ends, 12)}.",
        )
    return found
