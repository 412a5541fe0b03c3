"""Finds a target by name, and loads its driver."""

import importlib
import pkgutil
from collections.abc import Mapping
from functools import cache

from seqcheck.core.case import Value
from seqcheck.core.errors import CannotCheck, unknown
from seqcheck.core.layout import Layout
from seqcheck.targets import builtin
from seqcheck.targets.driver import BuiltIn, Driver, Job, versions
from seqcheck.targets.user.loading import import_target, user_driver


@cache
def built_ins() -> dict[str, BuiltIn]:
    names = [module.name for module in pkgutil.iter_modules(builtin.__path__)]
    targets = [importlib.import_module(f"{builtin.__name__}.{name}").TARGET for name in names]
    return {
        target.name: target for target in sorted(targets, key=lambda t: (bool(t.libraries), t.name))
    }


def built_in(name: str) -> BuiltIn | None:
    """The built-in target of that name, or None for a user's `file.py:name` or `module:name`."""
    if ":" in name:
        return None
    if name.endswith(".py"):
        raise CannotCheck(f"Name what to check in {name}, as in {name}:collate.")
    if name not in built_ins():
        error = unknown("target", name, built_ins())
        raise CannotCheck(f"{error} Name your own code as file.py:name or module:name.")
    return built_ins()[name]


def missing_libraries(
    target: BuiltIn, layout: Layout, settings: Mapping[str, Value] | None = None
) -> list[str]:
    return [name for name in target.needs(layout, settings) if not versions(name)]


def require_libraries(target: BuiltIn, layout: Layout, settings: Mapping[str, Value]) -> None:
    if missing := missing_libraries(target, layout, settings):
        extra = "deepspeed" if missing == ["deepspeed"] else target.extra
        raise CannotCheck(
            f"{target.name} needs {', '.join(missing)}, which is not installed. Install seqcheck "
            f"with its [{extra}] extra, or pin a release: --with {missing[0]}==VERSION."
        )


def check_layout(target: BuiltIn, layout: Layout) -> None:
    for axis, size in vars(layout).items():
        if size > 1 and axis not in target.axes:
            axes = f"only {', '.join(target.axes)}" if target.axes else "none, and runs on one rank"
            raise CannotCheck(
                f"{target.name} has no {axis} axis: it has {axes}. Change the layout."
            )


def load(job: Job) -> Driver:
    target = built_in(job.target)
    return target.load(job) if target else user_driver(import_target(job.target), job)
