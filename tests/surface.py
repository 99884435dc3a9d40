"""All that a program can rely on, a line each. At a release: `python -m tests.surface >> tests/fixtures/surface.txt`.

An argument's line has its place, if it can be given by place, and its default. So what a later release adds after the
others leaves the earlier lines true.
"""

import argparse
import ast
import inspect
import re
from pathlib import Path

import accel
import accel.testing
from accel.commands import build_parser
from accel.common.blueprint import options_of
from accel.experiment.reference import KINDS, SECTIONS


def lines():
    found = {*python_names(), *flags(), *config_keys(), *loggers()}
    return sorted(found)


def python_names():
    for module in (accel, accel.testing):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))


def describe(path, value):
    yield f"name {path}"
    if not getattr(value, "__module__", "").startswith("accel."):
        return
    if inspect.isfunction(value):
        yield from arguments(path, value)
    elif inspect.isclass(value):
        yield from members(path, value)


def members(path, kind):
    own_bases = [base for base in kind.__mro__ if base.__module__.startswith("accel.")]
    for base in own_bases:
        for name in {*vars(base), *vars(base).get("__annotations__", {}), *attributes_set_by(base)}:
            if name == "__init__" or not name.startswith("_"):
                member = getattr(kind, name, None)
                yield from describe(f"{path}.{name}", getattr(member, "__func__", member) if callable(member) else None)


def attributes_set_by(kind):
    constructor = vars(kind).get("__init__")
    # Those of dataclasses and protocols are not ours.
    if not inspect.isfunction(constructor) or constructor.__code__.co_filename != inspect.getfile(kind):
        return
    for node in ast.walk(ast.parse("if True:\n" + inspect.getsource(constructor))):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def arguments(path, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            how = f"place {place}" if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else "keyword"
            yield f"argument {path} {parameter.name}, {how}, {default_of(parameter)}"


def default_of(parameter):
    if parameter.default is parameter.empty:
        return "required"
    is_plain = isinstance(parameter.default, bool | int | float | str | tuple | None)
    return f"default {parameter.default!r}" if is_plain else "optional"


def flags():
    (commands,) = (action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    for name, parser in commands.choices.items():
        for action in parser._actions:
            yield from (f"flag {name} {option}" for option in action.option_strings or [action.dest])


def config_keys():
    for title, section in SECTIONS.items():
        yield from keys_of(title, section, section)
    for title, base in KINDS.items():
        for name in base.list_available():
            kind = base.resolve_class_name(name)[0]
            if kind.__module__.startswith("accel.") and not kind.__module__.startswith("accel.testing"):
                yield f"type {title} {name}"
                yield from keys_of(f"{title} {name}", base.by_name(name), kind)


def keys_of(place, constructor, rules):
    for key, option in options_of(constructor, rules.supplied_arguments).items():
        yield f"key {place} {key}, {default_of(option)}"
    yield from (f"key {place} {alias}, alias" for alias in rules.key_aliases)


def loggers():
    root = Path(accel.__file__).parent
    for path in root.rglob("*.py"):
        module = ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__")
        for name in re.findall(r"^logger = logging\.getLogger\((.+?)\)", path.read_text(), re.MULTILINE):
            yield f"logger {module if name == '__name__' else ast.literal_eval(name)}"


if __name__ == "__main__":
    print("\n".join(lines()))
