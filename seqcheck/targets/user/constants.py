"""The integers in a user's own code and arguments. A fault often lies at or beside one of them."""

import inspect
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

LARGEST = 16_384
MOST = 24
_MOST_VISITS = 5_000
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def constants_of(*roots: Any) -> tuple[int, ...]:
    """Those nearest to the target are kept."""
    found = (value for value in reachable(*roots) if type(value) is int and 8 < value <= LARGEST)
    return tuple(dict.fromkeys(found))[:MOST]


def reachable(*roots: Any) -> list[Any]:
    """What they refer to, breadth first. Installed code is not entered, unless it is a root."""
    values, visited = list(roots), set[int]()
    for value in values:
        if type(value) is not int and id(value) not in visited and len(visited) < _MOST_VISITS:
            visited.add(id(value))
            if any(value is root for root in roots) or not _is_installed(value):
                values += _parts(value)
    return values


def _is_installed(value: Any) -> bool:
    if isinstance(value, tuple | list | frozenset | dict | partial | MethodType | CodeType):
        return False
    named = inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value)
    module = inspect.getmodule(value if named else type(value))
    name, file = getattr(module, "__name__", ""), getattr(module, "__file__", None)
    return name.partition(".")[0] in ("builtins", "seqcheck") or str(file).startswith(_INSTALLED)


def _parts(value: Any) -> Iterator[Any]:
    match value:
        case tuple() | list() | frozenset():
            yield from list(value)[:100]
        case Mapping():
            yield from list(value.values())[:100]
        case partial():
            yield from (value.func, value.args, value.keywords)
        case MethodType():
            yield from (value.__func__, value.__self__)
        case CodeType():
            yield value.co_consts
        case FunctionType():
            yield from (value.__code__, value.__defaults__, value.__kwdefaults__)
            yield from _named_by(value)
        case _ if not inspect.ismodule(value):
            yield from getattr(value, "__dict__", {}).values()
            yield from value.__bases__ if inspect.isclass(value) else [type(value)]


def _named_by(function: FunctionType) -> Iterator[Any]:
    """Its closure, the globals that it names, and those attributes of the modules among them."""
    codes, names = [function.__code__], list[str]()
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
