"""Which of a model's blocks can be gathered on their own. The others are gathered with the module around them."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from accel.common.errors import some_of
from accel.common.randomness import preserved_randomness
from accel.common.ranks import Ranks
from accel.parallel.microbatches import tensors_in, to_device

logger = logging.getLogger(__name__)

# More calls than this are taken for a loop over the input. Ranks with other lengths would gather unequally often.
_MOST_CALLS = 4


def choose_units(
    model: nn.Module, wanted: set[nn.Module], example: dict[str, Any] | None, device: torch.device
) -> list[nn.Module]:
    """Collective. Those of `wanted` that can be units, innermost first. A pass over `example` shows their use."""
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))

    def stands_alone(unit: nn.Module) -> bool:
        """A parameter that is tied to one outside must be gathered by a unit that holds both."""
        inside = Counter(parameter for _, parameter in unit.named_parameters(remove_duplicate=False))
        return type(unit).forward is not nn.Module.forward and all(uses[p] == count for p, count in inside.items())

    units = {path: unit for path, unit in model.named_modules() if path and unit in wanted and stands_alone(unit)}
    # FairScale puts a wrapper in a unit's place, which a call through a plain list would pass by.
    listed = {id(leaf) for module in model.modules() for leaf in tree_leaves(vars(module) | {"_modules": None})}
    units = {path: unit for path, unit in units.items() if id(unit) not in listed}
    if units and example is not None:
        for obstacle, paths in Ranks().broadcast(_find_obstacles(model, units, example, device)).items():
            logger.warning("Gathered with the module around them, since %s: %s.", obstacle, some_of(paths, 4))
            units = {path: unit for path, unit in units.items() if path not in paths}
    return [units[path] for path in sorted(units, key=lambda path: -path.count("."))]


def _find_obstacles(
    model: nn.Module, units: dict[str, nn.Module], example: dict[str, Any], device: torch.device
) -> dict[str, list[str]]:
    watch = _Watch(list(units.values()), device)
    with ExitStack() as contexts:
        for unit in units.values():
            contexts.enter_context(unit.register_forward_pre_hook(watch.enter, prepend=True))
            contexts.enter_context(unit.register_forward_hook(watch.leave))
        for context in _attributes_kept(model), preserved_randomness(device), torch.no_grad():
            contexts.enter_context(context)
        try:
            with torch.compiler.set_stance("force_eager"), watch:
                model(**to_device(example, device))
        except Exception as error:  # stashed weights are zeros here; a real fault comes again in the first step
            logger.debug("The pass that watches the blocks ended early: %r", error)
    found = defaultdict(list)
    for path, unit in units.items():
        if unit in watch.obstacles:
            found[watch.obstacles[unit]].append(path)
    return found


class _Watch(TorchFunctionMode):
    """Sees every use of a parameter, and lends it to the device for that use alone."""

    def __init__(self, units: list[nn.Module], device: torch.device) -> None:
        super().__init__()
        self.obstacles: dict[nn.Module, str] = {}
        self._device = device
        self._running: set[nn.Module] = set()
        self._calls = Counter[nn.Module]()
        self._holders: dict[torch.Tensor, set[nn.Module]] = defaultdict(set)
        for unit in units:
            for parameter in unit.parameters():
                self._holders[parameter].add(unit)

    def enter(self, unit: nn.Module, inputs: Any) -> None:
        self._running.add(unit)
        self._calls[unit] += 1
        if self._calls[unit] > _MOST_CALLS:
            self.obstacles[unit] = "they are called in a loop"

    def leave(self, unit: nn.Module, inputs: Any, output: Any) -> None:
        self._running.discard(unit)
        if next(tensors_in(output), None) is None:
            self.obstacles[unit] = "they return no tensor, or hide it in an object"

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        parameters = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, nn.Parameter)]
        if any(parameter.device != self._device for parameter in parameters):
            args, kwargs = tree_map_only(nn.Parameter, lambda p: p.to(self._device), (args, kwargs))
        result = function(*args, **kwargs or {})
        if not isinstance(result, torch.dtype | torch.device | bool):  # a shard gives the same answers to these
            for parameter in parameters:
                for unit in self._holders[parameter] - self._running:
                    self.obstacles[unit] = "their parameters are used outside their own call"
        return result


@contextmanager
def _attributes_kept(model: nn.Module) -> Iterator[None]:
    """Whatever the modules cache or count during the block is forgotten."""
    tables = [(table, dict(table)) for module in model.modules() for table in (vars(module), module._buffers)]
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    yield
    for table, before in tables:
        table.clear()
        table.update(before)
    for buffer, values in buffers:
        buffer.data = values
