"""Finds the token that went wrong between an LLM's dataset and its loss."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from seqcheck.core.version import __version__

if TYPE_CHECKING:
    from seqcheck import reference, strategies
    from seqcheck.command.runner import run
    from seqcheck.core.case import Case, Example
    from seqcheck.core.errors import CannotCheck
    from seqcheck.core.layout import Layout
    from seqcheck.core.policy import Policy
    from seqcheck.core.report import Report
    from seqcheck.core.result import Result
    from seqcheck.guarding.check_batch import check_batch
    from seqcheck.guarding.guard import Guard, guard
    from seqcheck.preflighting.preflight import preflight
    from seqcheck.search.check import check
    from seqcheck.search.parametrize import parametrize
    from seqcheck.targets.target import Target

__all__ = [
    "CannotCheck",
    "Case",
    "Example",
    "Guard",
    "Layout",
    "Policy",
    "Report",
    "Result",
    "Target",
    "__version__",
    "check",
    "check_batch",
    "guard",
    "parametrize",
    "preflight",
    "reference",
    "run",
    "strategies",
]

# Names are imported on first use, so that `import seqcheck` loads neither torch nor Hypothesis.
_HOMES = {
    "CannotCheck": "core.errors",
    "Case": "core.case",
    "Example": "core.case",
    "Guard": "guarding.guard",
    "Layout": "core.layout",
    "Policy": "core.policy",
    "Report": "core.report",
    "Result": "core.result",
    "Target": "targets.target",
    "check": "search.check",
    "check_batch": "guarding.check_batch",
    "guard": "guarding.guard",
    "parametrize": "search.parametrize",
    "preflight": "preflighting.preflight",
    "run": "command.runner",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"seqcheck.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"seqcheck.{name}")
    raise AttributeError(f"module 'seqcheck' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
