"""What a user's target stands on: the versions of its libraries, and its own modules."""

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
    """Of the usual libraries, of the one that defines the function, and of those its file uses."""
    home = sys.modules.get(_module_of(getattr(function, "func", function)))
    modules = [home, *vars(home).values()] if home else []
    packages = {_module_of(module).partition(".")[0] for module in modules}
    others = packages - {*WATCHED, *sys.stdlib_module_names, "seqcheck"}
    names = [name for name in WATCHED if name in sys.modules]
    # Mapping packages to distributions reads every installed one's file list, so it can wait.
    if installed := [name for name in sorted(others) if _is_package(name)]:
        owners = metadata.packages_distributions()
        names += [owner for name in installed for owner in owners.get(name, ())]
    return versions(*names)


def definition_of(function: Callable[..., Any]) -> str:
    """`file.py:name` of a top-level function or class. One that is made by a call has none."""
    name = getattr(function, "__qualname__", "<an instance or a partial>")
    file = getattr(sys.modules.get(getattr(function, "__module__", "")), "__file__", None)
    return f"{Path(os.path.relpath(file)).as_posix()}:{name}" if file and "<" not in name else ""


def uses_torch(function: Callable[..., Any]) -> bool:
    """Whether its module imports torch or a trainer library, or uses another of its author's that
    does. The source is read, so the answer does not depend on what else has been imported."""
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
    """Whether it is a file, and neither installed, nor Python's, nor seqcheck's."""
    installed = "site-packages" in file or "dist-packages" in file
    return not installed and not file.startswith(_NOT_THE_USERS) and os.path.isfile(file)


def users_file(module: str) -> str | None:
    """The file of a loaded module, if it is the user's own."""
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
