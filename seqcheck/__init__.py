"""Finds the token that went wrong between an LLM's dataset and its loss."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from seqcheck.version import __version__

if TYPE_CHECKING:
    from seqcheck import reference, strategies
    from seqcheck.case import Case, Example, Layout
    from seqcheck.checking.check import check
    from seqcheck.errors import CannotCheck
    from seqcheck.guarding.batch import check_batch
    from seqcheck.guarding.guard import Guard, guard
    from seqcheck.policy import Policy
    from seqcheck.preflighting.run import preflight
    from seqcheck.result import Report, Result
    from seqcheck.targets.target import Target
    from seqcheck.testing import parametrize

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
    "strategies",
]

# Names are imported on first use, so that `import seqcheck` loads neither torch nor Hypothesis.
_HOMES = {
    "CannotCheck": "errors",
    "Case": "case",
    "Example": "case",
    "Guard": "guarding.guard",
    "Layout": "case",
    "Policy": "policy",
    "Report": "result",
    "Result": "result",
    "Target": "targets.target",
    "check": "checking.check",
    "check_batch": "guarding.batch",
    "guard": "guarding.guard",
    "parametrize": "testing",
    "preflight": "preflighting.run",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"seqcheck.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"seqcheck.{name}")
    raise AttributeError(f"module 'seqcheck' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
