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
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import nn

from accel.checkpoint.adapter import PEFT_PREFIX, factors_by_expert
from accel.common import devices
from accel.common.config.blueprint import SectionError
from accel.common.config.registrable import Configurable
from accel.common.errors import did_you_mean, some_of
from accel.common.storage.kept_files import run_has_begun
from accel.transforms.frozen import put_weight, upcast
from accel.transforms.patching import replace_forward

ADAPTER = "default"
"""peft's name for the adapter that trains."""
REFERENCE_ADAPTER = "reference"
"""A frozen copy of it, for preferences that start from a trained adapter."""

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
    use_rslora: bool = False
    """Scale by `alpha / sqrt(r)`."""
    use_dora: bool = False
    """Train each output's magnitude apart from its direction."""
    rank_pattern: dict[str, PositiveInt] | None = None
    """Other ranks, by regular expressions for the ends of names."""
    alpha_pattern: dict[str, PositiveFloat] | None = None
    """The same for `alpha`."""
    modules_to_save: list[str] | None = None
    """The ends of the names of modules that train whole. Unset: the embeddings and the head, if tokens are new."""
    target_parameters: list[str] | None = None
    """The ends of the names of weights to adapt that are no layer's, such as a mixture's `experts.down_proj`."""


class Adapters:
    """The LoRA adapters of one model. The constructor injects them."""

    def __init__(self, model: Any, settings: LoraSettings, heads: Collection[str], fresh: Collection[str]) -> None:
        """`heads` are the modules, and `fresh` the parameters, that are fully fine-tuned."""
        try:
            import peft
        except ImportError:
            raise SectionError(("lora",), "needs the peft package: install accel's extra 'lora'.") from None

        self.settings = settings
        parameters = dict(model.named_parameters(remove_duplicate=False))
        uses = Counter(parameters.values())
        saved = _modules_to_save(model, settings.modules_to_save or [])
        whole = {parameters[name] for name in fresh if name in parameters}
        whole.update(parameter for name in (*heads, *saved) for parameter in model.get_submodule(name).parameters())
        whole = {parameter for parameter in whole if parameter.requires_grad}
        # peft would untie a module that its config lists. It loads any other tensor straight into the base.
        untied = [name for name in saved if all(uses[each] == 1 for each in model.get_submodule(name).parameters())]
        self.heads = sorted({*heads, *untied})
        self.trains_more = bool(whole)
        """Whether anything trains beside the adapters."""
        self.target_parameters = _find_parameters(model, settings.target_parameters or [], whole)
        self.targets = _find_targets(model, settings.target_modules, whole, may_be_none=bool(self.target_parameters))
        _check_patterns(settings, [*self.targets, *self.target_parameters])

        self.layers = self._inject(peft, model)
        """peft's LoRA layers, by name."""
        for layer in self.layers.values():
            # peft has rounded the first values to the type of the base's file.
            layer.lora_A.float()
            layer.lora_B.float()
            layer.reset_lora_parameters(ADAPTER, True)
            if settings.use_dora:
                layer.lora_magnitude_vector[ADAPTER].weight = nn.Parameter(_output_norms(layer, ADAPTER))
            replace_forward(layer, _with_adapted_parameter if hasattr(layer, "parameter_name") else _adapted)
        for parameter in whole:
            parameter.requires_grad_(True)

        state = model.state_dict(keep_vars=True)
        self.exported_names = [
            name for name, tensor in state.items() if tensor.requires_grad or _is_in(name, self.heads)
        ]
        """The tensors that the base lacks, including a head's buffers."""
        self._adapted_names = {plain_model_name(name): name for name in state if not is_adapter(name)}
        self._reference_adapters: list[str] = []

    def adapted_name(self, name: str) -> str:
        """The model's name for a tensor of the plain model, or of a file that peft wrote."""
        name = name.removeprefix(PEFT_PREFIX)
        if own := re.fullmatch(r"(.*\.lora_(A|B|magnitude_vector))(\.weight)?", name):
            return f"{own[1]}.{ADAPTER}.weight"
        return self._adapted_names.get(plain_model_name(name), name)

    def add_reference(self) -> None:
        """From now on, the reference is a frozen second adapter, which the caller fills."""
        if self._reference_adapters:
            return
        for layer in self.layers.values():
            for table in filter(len, (layer.lora_A, layer.lora_B, layer.lora_magnitude_vector)):
                table[REFERENCE_ADAPTER] = copy.deepcopy(table[ADAPTER]).requires_grad_(False)
            layer.lora_dropout[REFERENCE_ADAPTER] = nn.Identity()
            layer.scaling[REFERENCE_ADAPTER] = layer.scaling[ADAPTER]
        self._reference_adapters = [REFERENCE_ADAPTER]

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        """Turn off the adapter that trains."""
        # peft's own switches also change `requires_grad`, which must stay fixed once a backend has wrapped the model.
        before = {layer: layer._active_adapter for layer in self.layers.values()}
        for layer in before:
            layer._active_adapter = self._reference_adapters
        try:
            yield
        finally:
            for layer, active in before.items():
                layer._active_adapter = active

    def _inject(self, peft: Any, model: Any) -> dict[str, Any]:
        settings = self.settings
        if self.target_parameters and (settings.dropout or settings.use_dora):
            raise SectionError(("lora", "target_parameters"), "can't be combined with `dropout` or `use_dora`.")
        config = peft.LoraConfig(
            r=settings.r,
            lora_alpha=settings.alpha,
            lora_dropout=settings.dropout,
            target_modules=list(self.targets),
            target_parameters=list(self.target_parameters) or None,
            use_rslora=settings.use_rslora,
            use_dora=settings.use_dora,
            rank_pattern=dict(settings.rank_pattern or {}),
            alpha_pattern=dict(settings.alpha_pattern or {}),
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # it then sets that itself
            peft.inject_adapter_in_model(config, model, ADAPTER)
        if set(config.target_parameters or ()) != set(self.target_parameters):
            raise SectionError(
                ("lora", "target_modules"),
                "peft takes these names for the experts of a mixture. Name the layers of attention here, such as "
                "['q_proj', 'v_proj'], and the experts' weights in `target_parameters`.",
            )
        return {name: layer for name, layer in model.named_modules() if isinstance(layer, peft.tuners.lora.LoraLayer)}


# Replacements for peft's forward passes, which do less work on the large tensors, and which backends can trace.


def _adapted(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    if layer.disable_adapters or layer.merged or not layer.active_adapters:
        return type(layer).forward(layer, inputs)
    (name,) = layer.active_adapters
    if torch.is_autocast_enabled(inputs.device.type):
        # Autocast would make, and keep, a copy for each of the two products.
        inputs = inputs.to(torch.get_autocast_dtype(inputs.device.type))
    if name in layer.lora_magnitude_vector:
        return _with_magnitudes(layer, name, inputs)
    update = layer.lora_B[name](reduced_inputs(layer, name, inputs))
    # Recomputation stops at the last tensor that the gradient needs, which spares a block's last frozen product.
    return layer.base_layer(inputs) + update


def _with_magnitudes(layer: Any, name: str, inputs: torch.Tensor) -> torch.Tensor:
    """DoRA: Liu et al., 2024, https://arxiv.org/abs/2402.09353. The norms count as constants."""
    factors = layer.lora_magnitude_vector[name].weight / _output_norms(layer, name)  # (outputs,)
    dropped = layer.lora_dropout[name](inputs)
    update = layer.lora_B[name](layer.lora_A[name](dropped) * layer.scaling[name])
    result = layer.base_layer(inputs)
    product = layer.base_layer(dropped) if layer.training and getattr(layer.lora_dropout[name], "p", 0) else result
    if layer.base_layer.bias is not None:
        product = product - layer.base_layer.bias
    return (result + (factors - 1) * product + factors * update).to(result.dtype)


def _output_norms(layer: Any, name: str) -> torch.Tensor:
    weight = upcast(layer.base_layer.weight.detach(), torch.float32)
    update = layer.lora_B[name].weight.detach() @ layer.lora_A[name].weight.detach()  # (outputs, inputs)
    return ((weight.T if layer.fan_in_fan_out else weight) + update * layer.scaling[name]).norm(dim=1)


def _with_adapted_parameter(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not layer.active_adapters:
        return layer.base_layer(*args, **kwargs)
    (name,) = layer.active_adapters
    owner = layer.get_base_layer()
    weight = getattr(owner, layer.parameter_name)
    left, right = factors_by_expert(
        layer.lora_B[name].weight,
        layer.lora_A[name].weight * layer.scaling[name],
        layer.num_experts,
        is_transposed(layer),
    )
    own = getattr(owner, "own_experts", slice(None))  # under expert parallelism, the weight has only these
    values = upcast(weight, devices.autocast_dtype(weight.device) or left.dtype)
    stacked = values.view(-1, *values.shape[-2:])
    put_weight(owner, layer.parameter_name, torch.baddbmm(stacked, left[own], right[own]).view(values.shape))
    try:
        return layer.base_layer(*args, **kwargs)
    finally:
        put_weight(owner, layer.parameter_name, weight)


def is_transposed(layer: Any) -> bool:
    """Whether the adapted weight ends in (inputs, outputs), as GPT-2's and some experts' do."""
    if hasattr(layer, "parameter_name"):
        return layer.num_experts > 1 and not getattr(layer, "_did_swap_in_out_features", False)
    return bool(layer.fan_in_fan_out)


def reduced_inputs(layer: Any, name: str, inputs: torch.Tensor) -> torch.Tensor:
    """Return the input of `lora_B`: (..., rank). The scaling is applied here, where the tensor is smallest."""
    return layer.lora_A[name](layer.lora_dropout[name](inputs)) * layer.scaling[name]


def is_adapter(name: str) -> bool:
    return ".lora_A." in name or ".lora_B." in name or ".lora_magnitude_vector" in name


def plain_model_name(name: str) -> str:
    """Return the name of a non-adapter tensor in the model without adapters."""
    return re.sub(r"\.base_layer(?=\.)", "", name)


def _is_in(name: str, modules: Collection[str]) -> bool:
    return any(name.startswith(f"{module}.") for module in modules)


# Choosing what is adapted.


def _find_targets(model: Any, wanted: str | list[str], whole: set[nn.Parameter], may_be_none: bool) -> list[str]:
    """The full names of the layers to adapt."""
    from transformers.pytorch_utils import Conv1D

    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    # An update can't be merged into a weight that another layer shares.
    adaptable = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | Conv1D) and uses[layer.weight] == 1 and layer.weight not in whole
        if is_called_as_linear(model, name) or (run_has_begun() and wanted != _ALL_LINEAR)
    }
    if wanted == _ALL_LINEAR:
        output_layer = model.get_output_embeddings()
        targets = [name for name, layer in adaptable.items() if layer is not output_layer]
    else:
        kind = "linear layer that is neither tied, nor trained whole, nor a router"
        targets = _matching(wanted, adaptable, "target_modules", kind)
    if not targets and not may_be_none:
        raise SectionError(("lora", "target_modules"), "names no layer that can be adapted.")
    return targets


def is_called_as_linear(model: Any, name: str) -> bool:
    """Some routers are linear layers that return their choice too. Mamba's kernels take most weights themselves."""
    parent_name, _, own_name = name.rpartition(".")
    parent = model.get_submodule(parent_name)
    kind = type(getattr(parent, own_name))
    if kind.forward is not nn.Linear.forward and "Router" in kind.__name__:
        return False
    is_in_mixer = hasattr(parent, "A_log") and re.search("Mamba|Mixer", type(parent).__name__)
    return not is_in_mixer or own_name not in ("x_proj", "dt_proj", "out_proj")


def _find_parameters(model: Any, wanted: list[str], whole: set[nn.Parameter]) -> list[str]:
    adaptable = [
        f"{module_name}.{name}"
        for module_name, module in model.named_modules()
        if module_name and type(module).forward not in (nn.Linear.forward, nn.Embedding.forward)
        for name, weight in module.named_parameters(recurse=False)
        if weight.dim() in (2, 3) and weight not in whole and not isinstance(module, nn.modules.conv._ConvNd)
    ]
    return _matching(wanted, adaptable, "target_parameters", "matrix outside linear layers and embeddings")


def _modules_to_save(model: Any, wanted: list[str]) -> list[str]:
    names = [name for name, module in model.named_modules() if name and next(module.parameters(), None) is not None]
    return _matching(wanted, names, "modules_to_save", "module with weights")


def _check_patterns(settings: LoraSettings, targets: list[str]) -> None:
    for key, patterns in {"rank_pattern": settings.rank_pattern, "alpha_pattern": settings.alpha_pattern}.items():
        for pattern in patterns or ():
            try:
                re.compile(pattern)
            except re.error as error:
                raise SectionError(("lora", key), f"'{pattern}' is not a regular expression: {error}.") from None
        if patterns and not any(re.fullmatch(rf"(.*\.)?({each})", name) for each in patterns for name in targets):
            raise SectionError(("lora", key), f"matches none of the targets, such as {some_of(targets, 3)}.")


def _matching(wanted: str | list[str], names: Collection[str], key: str, kind: str) -> list[str]:
    """Return the `names` that match a regular expression, or end in one of a list. Each entry must match some."""
    patterns = {wanted: wanted} if isinstance(wanted, str) else {end: rf"(.*\.)?{re.escape(end)}" for end in wanted}
    chosen: set[str] = set()
    for label, pattern in patterns.items():
        try:
            found = [name for name in names if re.fullmatch(pattern, name)]
        except re.error as error:
            raise SectionError(("lora", key), f"'{label}' is not a regular expression: {error}.") from None
        if not found:
            ends = list(dict.fromkeys(name.rpartition(".")[2] for name in names))
            known = [*ends, _ALL_LINEAR] if key == "target_modules" else ends
            hint = f" Write it as a list: ['{label}']." if label in ends else did_you_mean(label, known)
            raise SectionError(
                ("lora", key), f"'{label}' matches no {kind}.{hint} It has {some_of(ends, 12) or 'none'}."
            )
        chosen.update(found)
    return [name for name in names if name in chosen]
