"""What a sentence-transformers model has beside its transformer: pooling, further layers, prompts and a length."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from accel.checkpoint.sources import open_saved
from accel.common.errors import ConfigurationError
from accel.common.storage.files import read_json, write_json

Pooling = Literal["mean", "cls", "max", "lasttoken", "weightedmean", "mean_sqrt_len_tokens"]
Find = Callable[[str], Path | str | None]
"""From a file's name within the model to its path, if it is there."""

# Every release reads these flags, and joins the vectors in this order.
_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_LAYERS = ("Dense", "LayerNorm", "Normalize")
_MODULES = "modules.json"
_TRANSFORMER_SETTINGS = "sentence_bert_config.json"
_MODEL_SETTINGS = "config_sentence_transformers.json"
_TOKENIZER_SETTINGS = "tokenizer_config.json"
_POOLING_FOLDER = "1_Pooling"


class Layer(NamedTuple):
    kind: str
    config: dict[str, Any]
    folder: str
    """Its folder in the pretrained model."""


@dataclass(frozen=True)
class SentenceModules:
    """The defaults are for a plain transformer. Vectors are always normalised at the end."""

    pooling: tuple[str, ...] = ("mean",)
    pools_prompt: bool = True
    layers: tuple[Layer, ...] = ()
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str | None = None
    longest: int | None = None
    lowercases: bool = False
    activation: str | None = None
    """The dotted name of the class that a cross-encoder applies to its score."""
    unknown: str | None = None
    """The first module that can't be computed here."""
    files: tuple[str, ...] = ()
    """The names of all files that were read."""

    @staticmethod
    def read(find: Find) -> "SentenceModules":
        if not (listing := find(_MODULES)):
            return SentenceModules()
        try:
            return _read(find)
        except (AttributeError, LookupError, TypeError) as error:
            raise ConfigurationError(f"{listing}: it or a module's config is malformed ({error!r}).") from None

    @staticmethod
    def read_cross_encoder(find: Find) -> "SentenceModules":
        """Read what a `CrossEncoder` goes by. Of any other model, that is only its tokenizer's length."""
        files = (_MODULES, _MODEL_SETTINGS, _TRANSFORMER_SETTINGS, _TOKENIZER_SETTINGS)
        contents: list[Any] = [read_json(Path(path)) if path else {} for path in map(find, files)]
        modules, settings, transformer, tokenizer = contents
        try:
            plain = SentenceModules(longest=tokenizer.get("model_max_length"), files=files)
            if not modules or settings.get("model_type") != "CrossEncoder":
                return plain
            default = settings.get("default_prompt_name")
            return replace(
                plain,
                prompts={default: settings["prompts"][default]} if default else {},
                default_prompt=default,
                longest=transformer.get("max_seq_length") or plain.longest,
                lowercases=bool(transformer.get("do_lower_case")),
                activation=settings.get("activation_fn"),
                unknown=next(iter([*(module["type"] for module in modules[1:]), *_templated(transformer)]), None),
            )
        except (AttributeError, LookupError, TypeError) as error:
            raise ConfigurationError(f"its sentence-transformers settings are malformed ({error!r}).") from None

    @property
    def source_prefix(self) -> str:
        return self.prompts.get("query") or self.prompts.get(self.default_prompt or "") or ""

    @property
    def target_prefix(self) -> str:
        names = ("document", "passage", "corpus", "" if self.default_prompt == "query" else self.default_prompt or "")
        return next(filter(None, map(self.prompts.get, names)), "")

    def with_pooling(self, pooling: Pooling) -> "SentenceModules":
        """Replace the pooling, and drop the layers after it, which were trained for the old one."""
        return replace(self, pooling=(pooling,), pools_prompt=True, layers=(), unknown=None)

    def with_prefixes(self, source: str, target: str) -> "SentenceModules":
        """As in `accel predict`, a text is then a source unless it is said to be a document."""
        if (source, target) == (self.source_prefix, self.target_prefix):
            return self
        return replace(self, prompts=self.prompts | {"query": source, "document": target}, default_prompt="query")

    def pool(self, hidden: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """From (rows, length, width) and a boolean (rows, length), padded on the right, to (rows, features)."""
        return torch.cat([_pool(mode, hidden, mask) for mode in self.pooling], dim=1)

    def build_layers(self, find_weights: Find | None) -> nn.ModuleDict:
        """Build the layers after the pooling, each named after its folder in an export."""
        built = nn.ModuleDict({name: _build(layer) for name, layer in self._exported_layers().items()})
        for module, layer in zip(built.values(), self.layers, strict=True):
            if find_weights and list(module.parameters()):
                names = [f"{layer.folder}/{name}" for name in ("model.safetensors", "pytorch_model.bin")]
                if not (file := next(filter(None, map(find_weights, names)), None)):
                    raise ConfigurationError(f"its module {layer.folder} has no weights. Copy or download it again.")
                module.load_state_dict(open_saved([file]).weights.state_dict())
        return built

    def save(self, folder: Path, width: int) -> None:
        """Write all that sentence-transformers needs to compute the same vectors, but for the layers' weights."""
        layers = self._exported_layers()
        kinds = {"": "Transformer", _POOLING_FOLDER: "Pooling"} | {name: layer.kind for name, layer in layers.items()}
        kinds[f"{len(kinds)}_Normalize"] = "Normalize"
        self._save_settings(folder, kinds, {}, {"similarity_fn_name": "cosine"})

        pooling: dict[str, Any] = {flag: mode in self.pooling for mode, flag in _FLAGS.items()}
        if self.pooling != tuple(mode for mode in _FLAGS if mode in self.pooling):
            pooling = {"pooling_mode": self.pooling}
        pooling |= {"word_embedding_dimension": width} | ({} if self.pools_prompt else {"include_prompt": False})
        configs = {_POOLING_FOLDER: pooling} | {name: layer.config for name, layer in layers.items() if layer.config}
        for name, config in configs.items():
            (folder / name).mkdir(exist_ok=True)
            write_json(folder / name / "config.json", config)

    def save_cross_encoder(self, folder: Path) -> None:
        """Write all that `CrossEncoder` needs to compute the same scores."""
        settings = {"model_type": "CrossEncoder", "activation_fn": self.activation}
        self._save_settings(folder, {"": "Transformer"}, {"transformer_task": "sequence-classification"}, settings)

    def _save_settings(
        self, folder: Path, kinds: dict[str, str], of_transformer: dict[str, Any], of_model: dict[str, Any]
    ) -> None:
        """`kinds` has the class of each module, by its folder."""
        modules = [
            {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for number, (path, kind) in enumerate(kinds.items())
        ]
        write_json(folder / _MODULES, modules)
        reading = {"max_seq_length": self.longest, "do_lower_case": self.lowercases}
        write_json(folder / _TRANSFORMER_SETTINGS, reading | of_transformer)
        prompts = {"prompts": self.prompts, "default_prompt_name": self.default_prompt} if self.prompts else {}
        write_json(folder / _MODEL_SETTINGS, of_model | prompts)

    def _exported_layers(self) -> dict[str, Layer]:
        return {f"{number}_{layer.kind}": layer for number, layer in enumerate(self.layers, 2)}


def pad_on_the_right(tokenizer: Any) -> None:
    """Let whoever uses the export pad, and on the side on which the model was trained."""
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.padding_side = "right"
    tokenizer.init_kwargs["padding_side"] = "right"


def activation_class(dotted_name: str, owner: str) -> Any:
    """Find one of torch's activations by its name. Nothing is imported, since the name comes from a model's files."""
    package, _, name = str(dotted_name).rpartition(".")
    if not package.startswith("torch.nn") or name not in ("Identity", *nn.modules.activation.__all__):
        raise ConfigurationError(f"{owner} has the activation {dotted_name}, which is none of torch's.")
    return getattr(nn, name)


def _read(find: Find) -> SentenceModules:
    files = []

    def load(name: str) -> Any:
        files.append(name)
        return read_json(Path(path)) if (path := find(name)) else {}

    pooling: dict[str, Any] | None = None
    layers = []
    unknown = []
    for module in load(_MODULES)[1:]:
        package, _, kind = module["type"].rpartition(".")
        is_known = package.startswith("sentence_transformers") and Path(module["path"]).name == module["path"] != ".."
        config = load(f"{module['path']}/config.json") if is_known else {}
        if is_known and kind == "Pooling" and pooling is None:
            pooling = config
        elif is_known and kind in _LAYERS and pooling is not None and _takes_sentences(config):
            layers.append(Layer(kind, config, module["path"]))
        elif kind != "Dropout":
            unknown.append(module["type"])
    while layers and layers[-1].kind == "Normalize":
        layers.pop()

    pooling = pooling or {}
    flagged = [mode for mode, flag in _FLAGS.items() if pooling.get(flag, mode == "mean")]
    named = pooling.get("pooling_mode") or flagged or "mean"
    modes = (named,) if isinstance(named, str) else tuple(named)
    transformer = load(_TRANSFORMER_SETTINGS)
    unknown += _templated(transformer)
    settings = load(_MODEL_SETTINGS)
    return SentenceModules(
        pooling=modes,
        pools_prompt=pooling.get("include_prompt", True),
        layers=tuple(layers),
        prompts=settings.get("prompts") or {},
        default_prompt=settings.get("default_prompt_name"),
        longest=transformer.get("max_seq_length") or load(_TOKENIZER_SETTINGS).get("model_max_length"),
        lowercases=bool(transformer.get("do_lower_case")),
        unknown=next(iter([*unknown, *(mode for mode in modes if mode not in _FLAGS)]), None),
        files=tuple(files),
    )


def _templated(transformer: dict[str, Any]) -> list[str]:
    is_templated = "message" in (transformer.get("modality_config") or {})
    return ["a Transformer that wraps each text in its chat template"] if is_templated else []


def _takes_sentences(config: dict[str, Any]) -> bool:
    return all(config.get(f"module_{end}_name") in (None, "sentence_embedding") for end in ("input", "output"))


def _pool(mode: str, hidden: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    numbers = torch.arange(1, mask.shape[1] + 1, device=mask.device) * mask  # (rows, length), from 1
    if mode in ("cls", "lasttoken"):
        place = (mask.long() if mode == "cls" else numbers).argmax(1)  # (rows,)
        return hidden.take_along_dim(place[:, None, None], dim=1).squeeze(1)
    if mode == "max":
        return hidden.masked_fill(~mask[..., None], -torch.inf).amax(1)
    hidden = hidden.masked_fill(~mask[..., None], 0)
    if mode == "weightedmean":
        return (hidden * numbers[..., None]).sum(1) / numbers.sum(1, keepdim=True).clamp(min=1)
    counts = mask.sum(1, keepdim=True).clamp(min=1)  # (rows, 1)
    return hidden.sum(1) / (counts if mode == "mean" else counts.sqrt())


def _build(layer: Layer) -> nn.Module:
    if layer.kind == "Dense":
        return _Dense(layer.config)
    if layer.kind == "LayerNorm":
        return nn.Sequential(OrderedDict(norm=nn.LayerNorm(layer.config["dimension"])))
    return _Normalize()


class _Dense(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        sizes = config["in_features"], config["out_features"]
        self.linear = nn.Linear(*sizes, bias=config.get("bias", True))
        activation = config.get("activation_function", "torch.nn.Tanh")
        self.activation_function = activation_class(activation, "its dense layer")()
        self.residual: nn.Module | None = None
        if config.get("use_residual"):
            self.residual = nn.Identity() if sizes[0] == sizes[1] else nn.Linear(*sizes, bias=False)

    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = self.activation_function(self.linear(vectors))
        return result if self.residual is None else result + self.residual(vectors)


class _Normalize(nn.Module):
    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        return F.normalize(vectors)
