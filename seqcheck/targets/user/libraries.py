"""The versions of the libraries behind a user's target, for its results to record."""

import sys
from collections.abc import Callable
from importlib import metadata
from types import ModuleType
from typing import Any

from seqcheck.targets.driver import versions

WATCHED = ("torch", "numpy", "transformers", "trl", "accelerate", "datasets", "deepspeed")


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


def _module_of(value: object) -> str:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    return name if isinstance(name, str) else ""


def _is_package(name: str) -> bool:
    return hasattr(sys.modules.get(name), "__path__")
