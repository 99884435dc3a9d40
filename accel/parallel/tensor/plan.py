"""Resolving a model's `tensor_parallel_plan()` into a style for each module that it names, or refusing it."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from accel.common.errors import ConfigurationError, did_you_mean, some_of
from accel.parallel.tensor.styles import (
    MODULE_STYLES,
    PARAMETER_STYLES,
    Count,
    DividedNumber,
    LatentKeys,
    Misfit,
    Style,
    is_linear,
)
from accel.transforms.module_state import Place
from accel.transforms.patching import is_callable

_DIVIDED = "divided"
_LATENT_KEYS = "mla_kv_a_proj"
_IDLE_STYLES = ("replicate", "local_params")
"""transformers' styles that need no action here."""
_OF_EXPERTS = ("colwise", "rowwise", "packed_colwise", "packed_rowwise")
"""transformers' styles for the experts' matrices, which the style of their module handles."""
STYLE_NAMES = (*MODULE_STYLES, _LATENT_KEYS, _DIVIDED, *_IDLE_STYLES)

_HEAD_COUNTS = ("num_heads", "n_heads", "n_head", "nhead", "heads", "num_attention_heads")
_LARGEST_SIZE = 256


class TensorPlan:
    """Reads the model, and changes nothing."""

    def __init__(self, model: nn.Module, divided_otherwise: Collection[str] = ()) -> None:
        """`divided_otherwise` names the modules that expert parallelism divides among the same ranks."""
        self._model = model
        self._modules = dict(model.named_modules())
        self._places = {
            f"{path}.{key}".removeprefix("."): (module, key)
            for path, module in self._modules.items()
            for key, _ in module.named_parameters(recurse=False, remove_duplicate=False)
        }
        self.holders: dict[nn.Parameter, list[str]] = defaultdict(list)
        """All the names of each parameter."""
        for name, place in self._places.items():
            self.holders[getattr(*place)].append(name)

        self._wanted = {
            name: style_name
            for name, style_name in self._expand(_stated_plan(model)).items()
            if not any(outer in divided_otherwise for outer in (name, *names_around(name)))
        }
        # The plain style changes nothing, but says that the ranks have different activations within the module.
        self.styles: dict[str, Style] = {name: Style(self._modules[name]) for name in divided_otherwise}
        """By the name of a module, a parameter or a number."""
        for name, style_name in self._wanted.items():
            self._add(name, style_name)
        self.cuts = self._resolve_cuts()
        """The dimension along which each split parameter is cut."""
        self.owners = self._find_owners()
        """The names of the innermost modules that run both layers of a pair."""

    def place_of(self, name: str) -> Place:
        return self._places[name]

    # Sizes.

    def sizes_that_fit(self) -> list[int]:
        return _sizes_for(self._counts())

    def check_size(self, size: int, guessed: dict[str, Count] | None = None) -> None:
        counts = self._counts() | (guessed or {})
        for words, count in counts.items():
            if not count.fits(size):
                raise ConfigurationError(
                    f"tensor_parallel is {size}, but {words}, which {size} ranks can't divide among them. "
                    f"Sizes that fit: {some_of(_sizes_for(counts), 12)}."
                )

    def check_likely_heads(self, size: int) -> None:
        """After a plan has failed, check `size` against likely head counts, which the model may not have stated."""
        guessed = {
            f"'{name or 'the model'}' has {value} heads": Count(value, "heads", must_be_even=True)
            for name in self.owners
            for key, value in vars(self._modules[name]).items()
            if key in _HEAD_COUNTS and isinstance(value, int)
        }
        self.check_size(size, guessed)

    def _counts(self) -> dict[str, Count]:
        """Return the quantities that the ranks must divide, keyed by their descriptions for error messages."""
        stated: Mapping[str, int] = getattr(self._model, "tensor_parallel_counts", dict)()
        counts = {f"the model has {total} {noun}": Count(total, noun, True) for noun, total in stated.items()}
        for name, style in self.styles.items():
            counts |= {f"'{name}' has {count.total} {count.noun}": count for count in style.counts}
        return counts

    # From patterns to styles.

    def _expand(self, plan: Mapping[str, str]) -> dict[str, str]:
        wanted: dict[str, str] = {}
        for pattern, style_name in plan.items():
            if style_name not in (*STYLE_NAMES, *_OF_EXPERTS):
                raise _refusal(
                    f"'{pattern}' has the style {style_name!r}, which is not known here."
                    f"{did_you_mean(str(style_name), STYLE_NAMES)} Known: {', '.join(STYLE_NAMES)}."
                )
            for name in self._matches(pattern, style_name):
                if wanted.setdefault(name, style_name) != style_name:
                    raise _refusal(f"'{name}' is given both '{wanted[name]}' and '{style_name}'. Keep one of them.")
        return wanted

    def _matches(self, pattern: str, style_name: str) -> list[str]:
        known: Mapping[str, Any] = dict(self._numbers()) if style_name == _DIVIDED else self._modules
        if pattern in known or (pattern in self._places and style_name != _DIVIDED):
            return [pattern]
        found = [name for name in known if name and fnmatchcase(name, pattern)]
        if not found and style_name != _DIVIDED:
            found = [name for name in self._places if fnmatchcase(name, pattern)]
        if not found:
            kind = "whole number among the modules' attributes" if style_name == _DIVIDED else "module or parameter"
            raise _refusal(
                f"'{pattern}' matches no {kind}.{did_you_mean(pattern, known)} "
                "A pattern is for whole names, and * stands for anything."
            )
        return found

    def _numbers(self) -> Iterator[tuple[str, int]]:
        for path, module in self._modules.items():
            for key, value in vars(module).items():
                if type(value) is int:
                    yield f"{path}.{key}".removeprefix("."), value

    def _add(self, name: str, style_name: str) -> None:
        try:
            style = self._style_of(name, style_name)
        except Misfit as misfit:
            raise _refusal(f"'{name}' can't be '{style_name}': it {misfit}.") from None
        if style is not None:
            self.styles[name] = style

    def _style_of(self, name: str, style_name: str) -> Style | None:
        parent_name, _, key = name.rpartition(".")
        parent = self._modules[parent_name]
        if style_name in _IDLE_STYLES:
            return None
        if style_name == _DIVIDED:
            return DividedNumber(parent, key)

        if name in self._places:
            if self._wanted.get(parent_name) == "moe_tp_experts":
                return None
            if style_name not in PARAMETER_STYLES:
                raise Misfit("is a parameter, and the style is for a module")
            return PARAMETER_STYLES[style_name](parent, key)

        module = self._modules[name]
        if style_name == _LATENT_KEYS:
            if not isinstance(width := getattr(parent, "qk_rope_head_dim", None), int):
                raise Misfit("is not in a module that has a `qk_rope_head_dim`")
            return LatentKeys(module, width)
        if isinstance(module, nn.Embedding) and style_name in ("colwise", "rowwise"):
            style_name = f"embedding_{style_name}"
        if style_name not in MODULE_STYLES:
            raise Misfit("is a module, and the style is for the matrices of experts")
        return MODULE_STYLES[style_name](module)

    # Ties.

    def _resolve_cuts(self) -> dict[nn.Parameter, int]:
        """A weight that is split for one layer is split for all that share it, so those get a style too."""
        for parameter, dimension in self._cut_parameters().items():
            if len(self.holders[parameter]) > 1:
                self._follow_tie(parameter, dimension)
        return self._cut_parameters()

    def _cut_parameters(self) -> dict[nn.Parameter, int]:
        cuts: dict[nn.Parameter, int] = {}
        seen: set[Place] = set()
        for name, style in self.styles.items():
            if not seen.isdisjoint(style.cuts):
                raise _refusal(f"'{name}' is split twice, as itself and as a part of another. Narrow the patterns.")
            seen.update(style.cuts)
            for place, dimension in style.cuts.items():
                parameter = getattr(*place)
                if cuts.setdefault(parameter, dimension) != dimension:
                    raise _refusal(
                        f"{some_of(self.holders[parameter])} are one tensor, which it cuts in two ways. "
                        "Leave one of them out, and it follows the other."
                    )
        return cuts

    def _follow_tie(self, parameter: nn.Parameter, dimension: int) -> None:
        covered = {place for style in self.styles.values() for place in style.cuts}
        for name in self.holders[parameter]:
            module, key = self._places[name]
            if (module, key) in covered:
                continue
            layer_name = name.rpartition(".")[0]
            if key == "weight" and isinstance(module, nn.Embedding):
                self._add(layer_name, ("embedding_rowwise", "embedding_colwise")[dimension])
            elif key == "weight" and isinstance(module, nn.Linear) and is_linear(module):
                self._add(layer_name, ("colwise_gather_output", "rowwise_split_input")[dimension])
            else:
                raise _refusal(f"it splits the tensor that '{name}' is tied to, which can't be split. Leave that out.")

    # Pairs.

    def _find_owners(self) -> list[str]:
        openers = [name for name, style in self.styles.items() if style.opens_pair]
        closers = [name for name, style in self.styles.items() if style.closes_pair]
        if openers and not closers:
            raise _refusal(
                f"no 'rowwise' layer takes the part that '{openers[0]}' gives. "
                "Add one, or make it 'colwise_gather_output'."
            )
        if closers and not openers:
            raise _refusal(
                f"no 'colwise' layer gives the part that '{closers[0]}' takes. "
                "Add one, or make it 'rowwise_split_input'."
            )
        around_closers = {outer for name in closers for outer in names_around(name)}
        callable_names = {name for name in around_closers if is_callable(self._modules[name])}
        owners = [next((outer for outer in names_around(name) if outer in callable_names), "") for name in openers]
        return list(dict.fromkeys(owners))


def names_around(name: str) -> Iterator[str]:
    """Yield the names of a module's ancestors, from its parent out to the model, whose name is empty."""
    while name:
        name = name.rpartition(".")[0]
        yield name


def _stated_plan(model: nn.Module) -> Mapping[str, str]:
    plan: Mapping[str, str] = getattr(model, "tensor_parallel_plan", dict)()
    if not plan:
        raise ConfigurationError(
            f"model: {type(model).__name__} has no plan for tensor_parallel. Give it a method tensor_parallel_plan() "
            "that maps patterns of module names to 'colwise' or 'rowwise', or leave tensor_parallel at 1."
        )
    if not isinstance(plan, Mapping) or not all(isinstance(pattern, str) for pattern in plan):
        raise _refusal("it must be a dict from patterns of module names to styles.")
    return plan


def _sizes_for(counts: Mapping[str, Count]) -> list[int]:
    distinct = set(counts.values())
    return [size for size in range(1, _LARGEST_SIZE + 1) if all(count.fits(size) for count in distinct)]


def _refusal(reason: str) -> ConfigurationError:
    return ConfigurationError(f"model: in its plan for tensor_parallel, {reason}")
