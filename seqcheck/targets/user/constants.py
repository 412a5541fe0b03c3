"""Finds the integers in a user's code and arguments, since faults often lie at such sizes."""

import builtins
import gc
import inspect
import sysconfig
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

LARGEST = 16_384
MOST = 24
_MOST_VISITS = 5_000
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_HOLDERS = (
    tuple, list, set, frozenset, dict, range, Namespace, SimpleNamespace,
    partial, MethodType, staticmethod, classmethod, property, CodeType,
)  # fmt: skip
"""Containers and wrappers, which may hold the user's values wherever they were defined."""


def constants_of(*roots: Any) -> tuple[int, ...]:
    """Return the integers that the roots refer to and that could be sizes, nearest first."""
    found = (int(value) for value in reachable(*roots) if _is_integer(value))
    return tuple(dict.fromkeys(n for n in found if 8 < n <= LARGEST))[:MOST]


def reachable(*roots: Any) -> list[Any]:
    """Return the roots and every value that they refer to, breadth first.

    Installed code is entered only if it is in a root's own module.
    """
    values = list(roots)
    visited = set[int]()
    code = (root.func if isinstance(root, partial) else root for root in roots)
    homes = {_module_of(root) for root in code if not isinstance(root, dict)} - {None, builtins}
    for value in values:
        if not _is_integer(value) and id(value) not in visited and len(visited) < _MOST_VISITS:
            visited.add(id(value))
            is_holder = isinstance(value, _HOLDERS) or is_dataclass(type(value))
            if is_holder or _module_of(value) in homes or not _is_installed(value):
                values += _parts(value)
    return values


def _is_integer(value: Any) -> bool:
    return issubclass(type(value), int | np.integer)


def _module_of(value: Any) -> ModuleType | None:
    named = isinstance(value, ModuleType | type) or inspect.isroutine(value)
    return inspect.getmodule(value if named else type(value))


def _is_installed(value: Any) -> bool:
    module = _module_of(value)
    name = getattr(module, "__name__", "")
    file = getattr(module, "__file__", None)
    return name.partition(".")[0] in ("builtins", "seqcheck") or str(file).startswith(_INSTALLED)


def _parts(value: Any) -> Iterator[Any]:
    """Yield the values that a value refers to directly."""
    match value:
        case tuple() | list():
            yield from value[:100]
        case set() | frozenset():  # The order of anything else in a set changes from run to run.
            yield from sorted(filter(_is_integer, value))[:100]
        case Mapping():
            yield from list(value.values())[:100]
        case FunctionType():
            yield from (value.__code__, value.__defaults__, value.__kwdefaults__)
            yield from _named_by(value)
        case range():
            yield from (value.start, value.stop, value.step)
        case CodeType():
            yield value.co_consts
        case type():
            yield from (*vars(value).values(), *value.__bases__)
        case _ if not inspect.ismodule(value):
            yield from getattr(value, "__dict__", {}).values()
            yield from gc.get_referents(value)  # Its slots, its class, and whatever it wraps.


def _named_by(function: FunctionType) -> Iterator[Any]:
    """Yield a function's closure, the globals that it names, and the module attributes it names."""
    codes = [function.__code__]
    names = list[str]()
    for code in codes:
        names += code.co_names
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The cell is empty.
            yield cell.cell_contents
    for value in (function.__globals__[name] for name in names if name in function.__globals__):
        if inspect.ismodule(value) and not _is_installed(value):
            yield from (vars(value)[name] for name in names if name in vars(value))
        else:
            yield value
