"""Which of a model's blocks can be gathered on their own. The others are gathered with the module around them."""

import logging
from collections import Counter

from torch import nn
from torch.utils._pytree import tree_leaves

from accel.common.errors import some_of
from accel.parallel.habits.watch import Habits

logger = logging.getLogger("accel.parallel.units")


def possible_units(model: nn.Module, wanted: set[nn.Module]) -> dict[str, nn.Module]:
    """By their paths, those of `wanted` that can be units as far as the model's structure tells."""
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))

    def stands_alone(unit: nn.Module) -> bool:
        """A parameter that is tied to one outside must be gathered by a unit that holds both."""
        inside = Counter(parameter for _, parameter in unit.named_parameters(remove_duplicate=False))
        return type(unit).forward is not nn.Module.forward and all(uses[p] == count for p, count in inside.items())

    units = {path: unit for path, unit in model.named_modules() if path and unit in wanted and stands_alone(unit)}
    # FairScale puts a wrapper in a unit's place, which a call through a plain list would pass by.
    listed = {id(leaf) for module in model.modules() for leaf in tree_leaves(vars(module) | {"_modules": None})}
    return {path: unit for path, unit in units.items() if id(unit) not in listed}


def choose_units(possible: dict[str, nn.Module], habits: Habits) -> list[nn.Module]:
    """Those that the model also uses as a unit must be used, innermost first."""
    for obstacle in dict.fromkeys(habits.obstacles.values()):
        paths = [path for path in possible if habits.obstacles.get(path) == obstacle]
        logger.warning("Gathered with the module around them, since %s: %s.", obstacle, some_of(paths, 4))
    chosen = [path for path in possible if path not in habits.obstacles]
    return [possible[path] for path in sorted(chosen, key=lambda path: -path.count("."))]
