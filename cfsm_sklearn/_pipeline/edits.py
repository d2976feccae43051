"""Notice that a user has set or fitted a transformer, or changed what its code does or reads.

The first shows as another object in some attribute. For the second, each value that the user's
functions and classes can reach by name is hashed.
"""

from __future__ import annotations

import dis
import operator
import pickle
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, lru_cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from types import SimpleNamespace as Namespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from sklearn.base import BaseEstimator
from xxhash import xxh3_128

from cfsm_sklearn._pipeline.steps import Steps

_NESTED = frozenset({"steps", "transformers", "transformers_", "transformer_list"})
_DATA = frozenset({"dateutil", "numpy", "pandas", "polars", "pyarrow", "pytz", "scipy", "sklearn"})
#: Their code is the same from one call to the next. Any other package's counts as the user's own.
_LIBRARIES = _DATA | {"builtins", "cfsm_sklearn", "narwhals"}
#: So is theirs, which is too large to follow. Their objects, such as modules, are the user's.
_FRAMEWORKS = frozenset({"timm", "torch", "torchvision", "transformers"})
#: A longer table, such as one of word vectors, goes by its identity and its length.
_MAX_ITEMS = 100_000
#: The identity of a function, a class or an object, and the name of something that it has or reads.
Place: TypeAlias = tuple[int, str]


class Snapshot(NamedTuple):
    #: The steps, their parameters, and all that scikit-learn's own have learnt.
    attributes: list[Any]
    #: The digests of the user's own code in them, and of the values that it reads.
    code: Mapping[Place, bytes] = {}
    #: The places of the numbers and lists, and those of them that the code itself has changed.
    counters: frozenset[Place] = frozenset()
    ignored: frozenset[Place] = frozenset()
    #: What the digests know by identity. It is kept so that no other object can take its address.
    objects: Any = None

    @classmethod
    def take(cls, steps: Steps) -> Snapshot:
        attributes: list[Any] = []
        roots: list[Any] = []
        _collect_attributes([step for _, step in steps], attributes, roots)
        if not roots:
            return cls(attributes)
        code, counters, objects = _hash_code(roots)
        return cls(attributes, code, counters, objects=objects)

    def has_code_of(self, old: Snapshot) -> bool:
        return all(place in old.ignored for place, _ in self.code.items() ^ old.code.items())

    def ignore_counters(self, start: Snapshot, last: Snapshot | None) -> Snapshot:
        """A number or a list that has changed since the call's ``start`` is a counter or a log."""
        own = {at for at in self.counters & start.counters if self.code[at] != start.code[at]}
        return self._replace(ignored=self.counters & own.union(last.ignored if last else ()))


def are_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _collect_attributes(steps: list[Any], attributes: list[Any], roots: list[Any]) -> None:
    for step in steps:  # the list grows
        attributes.append(step)
        if step is None or isinstance(step, str):
            continue
        package, values = type(step).__module__.partition(".")[0], getattr(step, "__dict__", {})
        if package != "sklearn":  # it may change other attributes in ``transform``
            names = step.get_params(deep=False) if isinstance(step, BaseEstimator) else ()
            values = {name: values[name] for name in names if name in values}
        if package not in _LIBRARIES:
            roots += [type(step), *values.values()]
        for name, value in values.items():
            if name in _NESTED and package == "sklearn":
                for part in value:
                    steps.append(part[1])
            elif isinstance(value, BaseEstimator):
                steps.append(value)
            elif name[0] != "_":
                attributes.append(value)
                is_code = callable(value) and _name_package(value) not in _LIBRARIES
                if is_code or (name == "kw_args" and value):
                    roots.append(value)


def _hash_code(roots: list[Any]) -> tuple[dict[Place, bytes], frozenset[Place], Any]:
    """Follow what the roots read, as far as it lies in their packages or the user's files."""
    found: dict[int, Any] = {}
    code = {(0, str(number)): _hash(root, found) for number, root in enumerate(roots)}
    packages, counters, seen = set(map(_name_package, roots)) - _LIBRARIES, set(), set[int]()
    while unseen := found.keys() - seen:
        seen |= unseen
        for key in unseen:
            for name, value in _list_referents(found[key], packages):
                code[key, name] = _hash(value, found)
                if isinstance(value, int | float | list):
                    counters.add((key, name))
    return code, frozenset(counters), found


def _hash(value: Any, found: dict[int, Any]) -> bytes:
    """Hash data by their contents. Anything else goes by identity, and is added to ``found``."""
    size = len(value) if isinstance(value, dict | list | set | tuple) else 0
    with suppress(Exception):  # what cannot be pickled goes by identity too
        if _name_package(type(value)) in _DATA:
            size = max(getattr(value, "shape", ()), default=0)
        if size <= _MAX_ITEMS:
            digest = xxh3_128()
            _Hasher(digest, found).dump(value)
            return digest.digest()
    found[id(value)] = value
    return b"%d %d" % (id(value), size)


class _Hasher(pickle.Pickler):
    def __init__(self, digest: Any, found: dict[int, Any]) -> None:
        file = Namespace(write=lambda data: digest.update(pickle.PickleBuffer(data).raw()))
        super().__init__(file, 5)
        self.found = found

    def reducer_override(self, value: Any) -> Any:
        if value is int or isinstance(value, partial | MethodType | BuiltinFunctionType):
            return NotImplemented
        package = type(value).__module__.partition(".")[0]
        is_data = package in _DATA or package in sys.stdlib_module_names
        if is_data and not (
            callable(value) or isinstance(value, ModuleType | CodeType | np.memmap)
        ):
            return NotImplemented
        self.found[id(value)] = value
        return int, (id(value),)


def _list_referents(owner: Any, packages: set[str]) -> Iterator[tuple[str, Any]]:
    def is_own(package: str) -> bool:
        return package in packages or _is_local(package)

    package = _name_package(owner)
    if package in _FRAMEWORKS:
        if isinstance(owner, type | FunctionType):
            return
        with suppress(AttributeError, RuntimeError):  # a tensor counts its changes in place
            yield "version", owner._version
    elif not is_own(package):
        return
    if isinstance(owner, ModuleType):
        return
    for name, value in list(getattr(owner, "__dict__", {}).items()):
        if isinstance(value, property | classmethod | staticmethod):
            yield f".{name}", value.fget if isinstance(value, property) else value.__func__
        elif name[:2] != "__" or callable(value):
            yield f".{name}", value
    if not isinstance(owner, FunctionType):
        yield "class", owner.__bases__ if isinstance(owner, type) else type(owner)
        return
    yield "def", (owner.__code__, owner.__defaults__, owner.__kwdefaults__)
    for name in _list_globals(owner.__code__):
        yield name, (value := owner.__globals__.get(name))
        if isinstance(value, ModuleType) and is_own(value.__name__.partition(".")[0]):
            for inner in _list_globals(owner.__code__, "LOAD_"):
                yield f"{name}.{inner}", vars(value).get(inner)
    for name, cell in zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True):
        with suppress(ValueError):  # a variable that is not bound yet
            yield name, cell.cell_contents


@lru_cache(256)
def _list_globals(code: CodeType, operation: str = "LOAD_GLOBAL") -> frozenset[str]:
    """List the names that the code, or a function inside it, reads with such an operation."""
    steps = (one for one in dis.get_instructions(code) if one.opcode in dis.hasname)
    inner = [_list_globals(one, operation) for one in code.co_consts if isinstance(one, CodeType)]
    return frozenset(one.argval for one in steps if one.opname.startswith(operation)).union(*inner)


@cache
def _is_local(package: str) -> bool:
    """Whether it is the user's own script or module, and not an installed one."""
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    is_installed = package in sys.stdlib_module_names or "-packages" in path
    return not (is_installed or package in _LIBRARIES)


def _name_package(value: Any) -> str:
    value = value.func if isinstance(value, partial) else value
    return str(getattr(value, "__module__", None) or type(value).__module__).partition(".")[0]
