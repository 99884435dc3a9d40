"""Putting a sharded model back together for a while.

Backends shard a model in place. They replace its parameters or take them off, put wrappers in the places of its parts,
and add hooks that gather. All of that is in a few tables of each module, so the tables are noted before sharding.
Swapping them in gives the user's own object back, whatever the backend, with no copy of anything else that it holds.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from torch import nn

from accel.checkpoint.tensors import plain_name

_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")


class Wiring:
    """A model's parts, the places of its parameters, and its hooks, as they are now."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        names = {parameter: plain_name(name) for name, parameter in model.named_parameters()}
        self._modules = [_ModuleWiring(module, names) for module in model.modules()]

    @contextmanager
    def restored(self, parameters: Mapping[str, nn.Parameter]) -> Iterator[nn.Module]:
        """The model as it was, with these parameters. A tied one is given once, under the first of its names."""
        with ExitStack() as contexts:
            for module in self._modules:
                contexts.enter_context(module.restored(parameters))
            yield self._model


class _ModuleWiring:
    def __init__(self, module: nn.Module, names: Mapping[nn.Parameter, str]) -> None:
        self._module = module
        self._children = dict(module._modules)
        self._names = {key: None if value is None else names[value] for key, value in module._parameters.items()}
        self._hook_ids = {table: set(getattr(module, table)) for table in _HOOK_TABLES}

    @contextmanager
    def restored(self, parameters: Mapping[str, nn.Parameter]) -> Iterator[None]:
        attributes = vars(self._module)
        tables: dict[str, object] = {
            "_modules": dict(self._children),
            "_parameters": {key: None if name is None else parameters[name] for key, name in self._names.items()},
        }
        for table, ids in self._hook_ids.items():
            hooks = attributes[table]
            tables[table] = type(hooks)((number, hook) for number, hook in hooks.items() if number in ids)

        # A backend may have left a plain attribute in a parameter's place, which would hide the parameter.
        replaced = [key for key in (*tables, *self._names) if key in attributes]
        as_sharded = {key: attributes.pop(key) for key in replaced}
        attributes.update(tables)
        try:
            yield
        finally:
            attributes.update(as_sharded)
