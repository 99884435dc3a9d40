"""Prints docs/api.md: every public name, with the signatures and docstrings of the code."""

import ast
import inspect
import itertools
import textwrap

import accel
import accel.testing

TOPICS = {
    "Running": ("run", "tools", "cluster"),
    "Data": ("data",),
    "Models": ("model", "models"),
    "Training": ("training",),
    "Backends": ("backends", "planning", "costs", "parallel", "checkpoint"),
    "Errors and the registry": ("common",),
    "Testing": ("testing",),
}


def page():
    lines = ["# Python API", "", "`make reference` writes this page from the code. Other names may change."]
    entries = list(public_objects())
    for topic, packages in TOPICS.items():
        lines += ["", f"## {topic}"]
        for name, value in entries:
            if value.__module__.split(".")[1] in packages:
                lines += describe(name, value)
    return "\n".join(lines)


def public_objects():
    for module in (accel, accel.testing):
        for name in sorted(module.__all__):
            value = getattr(module, name)
            if value.__module__.startswith("accel."):  # not a mere alias of a built-in type
                yield f"{module.__name__}.{name}", value


def describe(name, value):
    definition = parse(value)
    lines = ["", f"### `{name}`", ""]
    if isinstance(definition, ast.FunctionDef):
        return [*lines, f"`{signature(definition)}`", "", ast.get_docstring(definition) or ""]
    public_bases = [base.__name__ for base in value.__mro__[1:] if base.__name__ in accel.__all__]
    if public_bases:
        lines += [f"Extends `{public_bases[0]}`.", ""]
    lines.append(ast.get_docstring(definition) or "")
    members = [member for kind in own_classes(value) for member in members_of(parse(kind))]
    return [*lines, "", *members] if members else lines


def own_classes(kind):
    """The class, and those of its bases that have no entry of their own."""
    yield kind
    for base in kind.__bases__:
        if base.__module__.startswith("accel.") and base.__name__ not in accel.__all__:
            yield from own_classes(base)


def members_of(definition):
    for statement, following in itertools.zip_longest(definition.body, definition.body[1:]):
        if isinstance(statement, ast.FunctionDef):
            if is_public(statement.name) and not is_setter(statement):
                yield item(signature(statement), ast.get_docstring(statement))
        elif isinstance(statement, ast.AnnAssign | ast.Assign):
            note = following.value.value if is_note(following) else None
            name = ast.unparse(statement.target if isinstance(statement, ast.AnnAssign) else statement.targets[0])
            if is_public(name) and (note or isinstance(statement, ast.AnnAssign)):
                yield item(name, note)


def signature(function):
    if any(ast.unparse(decorator).endswith("property") for decorator in function.decorator_list):
        return function.name
    arguments = ast.unparse(function.args)
    for first in ("self", "cls"):
        arguments = "" if arguments == first else arguments.removeprefix(f"{first}, ")
    result = f" -> {ast.unparse(function.returns)}" if function.name != "__init__" else ""
    return f"{function.name}({arguments}){result}"


def item(code, note):
    return f"- `{code}`" + (f": {' '.join(note.split())}" if note else "")


def parse(value):
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def is_public(name):
    return name == "__init__" or not name.startswith("_")


def is_setter(function):
    return any(ast.unparse(decorator).endswith(".setter") for decorator in function.decorator_list)


def is_note(statement):
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


if __name__ == "__main__":
    print(page())
