"""A model as a table, for ``print``."""

from __future__ import annotations

import functools
import inspect
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from staticgraph.files.text import format_bytes, format_table, shortened
from staticgraph.nn.loadable import Loadable, is_module
from staticgraph.runtime.state import Variable

LONGEST_LABEL = 90


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, int | float | str)


def _defaults(kind: type) -> dict[str, Any]:
    """By argument of its constructor, and of those that it passes ``**options`` on to."""
    defaults: dict[str, Any] = {}
    for base in (base for base in kind.__mro__ if inspect.isfunction(vars(base).get("__init__"))):
        parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
        for parameter in parameters:
            defaults.setdefault(parameter.name, parameter.default)
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            break
    return defaults


def _module_label(module: Loadable) -> str:
    """Its class, and the arguments that it keeps under their own names, unless they are the defaults."""
    settings = [
        f"{name}={value!r}"
        for name, default in _defaults(type(module)).items()
        if _is_plain(value := vars(module).get(name)) and not (_is_plain(default) and value == default)
    ]
    return type(module).__name__ + (f"({', '.join(settings)})" if settings else "")


def _function_label(function: Any) -> str:
    if isinstance(function, functools.partial):
        return _function_label(function.func)
    return str(getattr(function, "__name__", type(function).__name__))


def _role(variable: Variable) -> str:
    return "state" if not variable.trainable else "frozen" if variable.frozen else "trainable"


def _enclosing(path: str) -> Iterator[str]:
    """The paths that ``path`` lies below, from the root's."""
    parts = path.split(".")
    return (".".join(parts[:count]) for count in range(len(parts)))


def _totals(variables: Iterable[Variable], waiting: int) -> str:
    counts, nbytes = Counter[str](), 0
    for variable in variables:
        counts[_role(variable)] += variable.count
        nbytes += variable.nbytes
    text = f"{counts['trainable'] + counts['frozen']:,} parameters"
    if counts["frozen"]:
        text += f" ({counts['trainable']:,} trainable, {counts['frozen']:,} frozen)"
    if counts["state"]:
        text += f" and {counts['state']:,} values of state"
    text += f", {format_bytes(nbytes)}"
    return f"{text}; the first input will add the weights of {waiting} layer{'s' * (waiting > 1)}" if waiting else text


def summary(members: Iterable[tuple[str, Any]]) -> str:
    """``members`` has the modules, variables and functions of a model in order, each under every path that it has."""
    listed = [(path, item) for path, item in members if _is_listed(path, item)]
    first_paths = {id(item): path for path, item in reversed(listed)}
    distinct = [(path, item) for path, item in listed if first_paths[id(item)] == path]
    variables = {path: item for path, item in distinct if isinstance(item, Variable)}
    waiting = [path for path, item in distinct if is_module(item) and not item.built]
    incomplete = {outer for path in waiting for outer in (path, *_enclosing(path))}
    below = Counter[str]()
    for path, variable in variables.items():
        below.update(dict.fromkeys(_enclosing(path), variable.count if variable.trainable else 0))

    def cells(path: str, item: Any) -> tuple[str, str, str]:
        if not isinstance(item, Variable) and not is_module(item):
            return _function_label(item), "", ""
        if first_paths[id(item)] != path:
            return f"the same as {first_paths[id(item)] or 'the model'}", "", ""
        if isinstance(item, Variable):
            return f"  {_role(item)} {item.dtype}", str(item.shape), f"{item.count:,}" if item.trainable else ""
        count = [f"{below[path]:,}"] * (below[path] > 0) + ["?"] * (path in incomplete)
        return shortened(_module_label(item), LONGEST_LABEL), "" if item.built else "not yet known", " + ".join(count)

    rows = [("name", "layer", "shape", "parameters"), *((path, *cells(path, item)) for path, item in listed)]
    return f"{format_table(rows, right=(3,))}\n{_totals(variables.values(), len(waiting))}"


def _is_listed(path: str, item: Any) -> bool:
    """A class, such as a dtype, is no part of the model. Nor is a private function, such as an initializer."""
    if isinstance(item, Variable) or is_module(item):
        return True
    return not isinstance(item, type) and not any(part.startswith("_") for part in path.split("."))
