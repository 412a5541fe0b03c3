"""What a user's target stands on: the versions of its libraries, and its own modules."""

import hashlib
import os
import re
import sys
from collections.abc import Callable, Iterable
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


def uses_torch(function: Callable[..., Any]) -> bool:
    """Whether its module, or one of the user's that it uses, imports torch or a trainer library.

    The source is read, so that the answer does not depend on what else this process has imported.
    """
    home = _module_of(getattr(function, "func", function))
    if not user_modules([home]):
        return True  # It is a library's, or has no file to read.
    seen, waiting = {home}, [home]
    while waiting:
        for name, file in user_modules([waiting.pop()]).items():
            if _IMPORTS_TORCH.search(Path(file).read_bytes()):
                return True
            used = {_module_of(value) for value in list(vars(sys.modules[name]).values())} - seen
            seen |= used
            waiting += used
    return False


def user_modules(names: Iterable[str]) -> dict[str, str]:
    """The file of each of these modules that is neither installed, nor Python's, nor seqcheck's."""
    files = {}
    for name in names:
        module = sys.modules.get(name)
        # A lazy module would import more on any ordinary attribute access.
        is_module = issubclass(type(module), ModuleType)
        file = object.__getattribute__(module, "__dict__").get("__file__") if is_module else None
        if not isinstance(file, str) or file.startswith(_NOT_THE_USERS):
            continue
        if "site-packages" not in file and "dist-packages" not in file and os.path.isfile(file):
            files[name] = os.path.abspath(file)
    return files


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
