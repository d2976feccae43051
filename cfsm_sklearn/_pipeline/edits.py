"""Notice that a user has set or fitted a transformer, or changed code that it runs.

Either shows as another object in some attribute, so objects are compared by identity alone.
"""

from __future__ import annotations

import dis
import operator
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from sklearn.base import BaseEstimator

from cfsm_sklearn._pipeline.steps import Steps

_NESTED = frozenset({"steps", "transformers", "transformers_", "transformer_list"})
#: Their code is the same from one call to the next. Any other package's counts as the user's own.
_LIBRARIES = frozenset(
    {"builtins", "cfsm_sklearn", "narwhals", "numpy", "pandas", "polars", "scipy", "sklearn"}
)
#: A dict of up to this many items is looked into, as a table of rates or of codes may be edited.
_MAX_ITEMS = 1000


class Snapshot(NamedTuple):
    #: The steps, their parameters, and all that scikit-learn's own have learnt.
    attributes: list[Any]
    #: The user's own functions and classes in them, and the values that those read.
    code: list[Any]

    @classmethod
    def take(cls, steps: Steps) -> Snapshot:
        attributes: list[Any] = []
        roots: list[Any] = []
        _collect_attributes([step for _, step in steps], attributes, roots)
        return cls(attributes, _collect_code(roots) if roots else [])


def are_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _collect_attributes(steps: list[Any], attributes: list[Any], roots: list[Any]) -> None:
    for step in steps:  # the list grows
        attributes.append(step)
        if step is None or isinstance(step, str):
            continue
        package, values = type(step).__module__.partition(".")[0], getattr(step, "__dict__", {})
        if package not in _LIBRARIES:
            roots.append(type(step))
        if package != "sklearn":  # it may change other attributes in ``transform``
            names = step.get_params(deep=False) if isinstance(step, BaseEstimator) else ()
            values = {name: values[name] for name in names if name in values}
        for name, value in values.items():
            if name in _NESTED and package == "sklearn":
                for part in value:
                    steps.append(part[1])
            elif isinstance(value, BaseEstimator):
                steps.append(value)
            elif name[0] != "_":
                attributes.append(value)
                if callable(value) and _is_own(value):
                    roots.append(value)


def _is_own(value: Any) -> bool:
    if isinstance(value, partial):
        return _is_own(value.func)
    module = getattr(value, "__module__", None) or type(value).__module__
    return str(module).partition(".")[0] not in _LIBRARIES


def _collect_code(roots: list[Any]) -> list[Any]:
    """Follow what the roots read, as far as it lies in the packages that they come from."""
    packages = {_name_package(root) for root in roots}
    found, seen = list(roots), set()
    for value in found:  # the list grows
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, partial | MethodType):
            found.append(value.func if isinstance(value, partial) else value.__func__)
        elif type(value) is dict and len(value) <= _MAX_ITEMS:
            found += value.values()
        elif isinstance(value, type) and _name_package(value) in packages:
            found += [one for one in vars(value).values() if isinstance(one, FunctionType)]
            found += value.__bases__
        elif isinstance(value, FunctionType) and _name_package(value) in packages:
            found += _list_referents(value, packages)
    return found


def _list_referents(function: FunctionType, packages: set[str]) -> list[Any]:
    names = _list_names_read(function.__code__)
    values = [function.__globals__.get(name) for name in names]
    for module in [one for one in values if isinstance(one, ModuleType)]:
        if module.__name__.partition(".")[0] in packages or module.__package__ == "":
            values += [vars(module).get(name) for name in names]
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # a variable that is not bound yet
            continue
    return [function.__code__, *(function.__defaults__ or ()), *values]


@lru_cache(256)
def _list_names_read(code: CodeType) -> tuple[str, ...]:
    """A global that the code itself sets, such as a counter, is its own state and not an edit."""
    written = {one.argval for one in dis.get_instructions(code) if one.opname == "STORE_GLOBAL"}
    inner = [_list_names_read(one) for one in code.co_consts if isinstance(one, CodeType)]
    return tuple(sorted(set(code.co_names).union(*inner) - written))


def _name_package(value: Any) -> str:
    value = value.func if isinstance(value, partial) else value
    return str(getattr(value, "__module__", "")).partition(".")[0]
