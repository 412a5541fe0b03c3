"""Finds what a user's target depends on: the versions of its libraries, and its own modules."""

import hashlib
import os
import re
import sys
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

from seqcheck.targets.driver import versions

WATCHED = ("torch", "numpy", "transformers", "trl", "accelerate", "datasets", "deepspeed")
_IMPORTS_TORCH = re.compile(
    rb"^\s*(import|from)\s[^#\n]*\b(torch|transformers|trl|accelerate|deepspeed|megatron)\b", re.M
)
_NOT_THE_USERS = (os.path.dirname(os.__file__) + os.sep, str(Path(__file__).parents[2]) + os.sep)


def imported_versions(function: Callable[..., Any]) -> dict[str, str]:
    """Return the versions of the libraries that a function may depend on.

    They are the `WATCHED` ones that are loaded, the function's own, and those that its file uses.
    """
    home = sys.modules.get(_module_of(getattr(function, "func", function)))
    modules = [home, *vars(home).values()] if home else []
    packages = {_module_of(module).partition(".")[0] for module in modules}
    others = packages - {*WATCHED, *sys.stdlib_module_names, "seqcheck"}
    names = [name for name in WATCHED if name in sys.modules]
    # Mapping packages to distributions reads every installed file list, so do it only if needed.
    if installed := [name for name in sorted(others) if _is_package(name)]:
        owners = metadata.packages_distributions()
        names += [owner for name in installed for owner in owners.get(name, ())]
    return versions(*names)


def definition_of(function: Callable[..., Any]) -> str:
    """Return `file.py:name` for a top-level function or class, or "" for one made by a call."""
    name = getattr(function, "__qualname__", "<an instance or a partial>")
    file = getattr(sys.modules.get(getattr(function, "__module__", "")), "__file__", None)
    return f"{Path(os.path.relpath(file)).as_posix()}:{name}" if file and "<" not in name else ""


def uses_torch(function: Callable[..., Any]) -> bool:
    """Return whether the function's module imports torch or a trainer library.

    An import through another module of the same author counts. The source is read, so the answer
    does not depend on what else has been imported.
    """
    home = _module_of(getattr(function, "func", function))
    if not _file_of(home).endswith(".py"):
        return True
    modules = [home]
    for name in modules:
        if _IMPORTS_TORCH.search(Path(_file_of(name)).read_bytes()):
            return True
        for key, value in list(vars(sys.modules[name]).items()):
            used = _module_of(value)
            own = users_file(used) or used.partition(".")[0] == home.partition(".")[0]
            # A package holds its submodules, whoever imported them.
            if own and _file_of(used) and used not in (*modules, f"{name}.{key}"):
                modules.append(used)
    return False


def is_users(file: str) -> bool:
    """Return whether the file exists, and is neither installed, nor Python's, nor seqcheck's."""
    installed = "site-packages" in file or "dist-packages" in file
    return not installed and not file.startswith(_NOT_THE_USERS) and os.path.isfile(file)


def users_file(module: str) -> str | None:
    """Return the file of a loaded module, if it is the user's own."""
    return file if is_users(file := _file_of(module)) else None


def _file_of(name: str) -> str:
    if not issubclass(type(module := sys.modules.get(name)), ModuleType):
        return ""
    # A lazy module would import more on any ordinary attribute access.
    file = object.__getattribute__(module, "__dict__").get("__file__")
    return file if isinstance(file, str) and os.path.isfile(file) else ""


def file_digest(file: str) -> str:
    try:
        return hashlib.sha256(Path(file).read_bytes()).hexdigest()
    except OSError:
        return "missing"


def _module_of(value: object) -> str:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    return name if isinstance(name, str) else ""


def _is_package(name: str) -> bool:
    return hasattr(sys.modules.get(name), "__path__")
