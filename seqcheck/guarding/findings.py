"""What a guard has found and what it could not judge, and the warnings that say so."""

import sys
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch

from seqcheck.core.explain import explain
from seqcheck.core.report import RAN, Report
from seqcheck.core.result import Result

Gaps = Mapping[str, str]
"""For each rule that could not be applied, the reason."""


class Failure(AssertionError):
    """A finding that the user asked to have raised. Nothing else leaves the guard's hooks."""


class Findings:
    """It holds no reference to the model, so that it can wait for the end of the process."""

    def __init__(self, raises: bool) -> None:
        self._raises = raises
        self._results: dict[tuple[str, str], Result] = {}
        self._places: dict[tuple[str, str], set[str]] = {}
        self._gaps: dict[str, str] = {}
        self.awaited: Gaps = {}
        """The gaps that `settle` reports, unless one of their rules has a verdict by then."""

    @property
    def report(self) -> Report:
        broken = {result.rule for result in self._results.values() if result.is_finding}
        results = [
            r for r in self._results.values() if r.status != "passed" or r.rule not in broken
        ]
        for rule, why in (self._still_awaited() | self._gaps).items():
            message = _cannot_apply([rule], why)
            results.append(
                Result(target="the model", rule=rule, status="inconclusive", message=message)
            )
        return Report(results=tuple(results))

    def note(self, result: Result, where: str) -> None:
        key = (result.rule, result.cause or result.status)
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        rank = f" on rank {torch.distributed.get_rank()}" if distributed else ""
        result = replace(result, target=where + rank if result.status != "passed" else "batch")
        earlier = self._results.get(key)
        places = self._places.setdefault(key, set())
        places.add(where)  # A call's labels and its gradient are one case.
        self._results[key] = replace(earlier or result, cases=len(places) if result.cases else 0)
        if self._raises and result.status == "failed":
            raise Failure("\n" + explain(result))
        if not earlier and result.status != "passed":
            _warn(explain(result))

    def note_gaps(self, gaps: Gaps) -> None:
        """Warn once of each rule, in one warning for each reason."""
        new = {rule: why for rule, why in gaps.items() if rule not in self._gaps}
        self._gaps |= new
        for reason in dict.fromkeys(new.values()):
            _warn(_cannot_apply([rule for rule, why in new.items() if why == reason], reason))

    def settle(self) -> None:
        self.note_gaps(self._still_awaited())

    def _still_awaited(self) -> dict[str, str]:
        results = self._results.values()
        if any(result.rule in self.awaited and result.status in RAN for result in results):
            return {}
        return dict(self.awaited)


def _cannot_apply(rules: Iterable[str], why: str) -> str:
    return f"The guard cannot apply {', '.join(rules)}: {why}."


def _warn(text: str) -> None:
    try:
        warnings.warn(f"seqcheck: {text}", stacklevel=3)
    except UserWarning as warning:  # A job that turns warnings into errors must go on too.
        print(warning, file=sys.stderr)
