"""Keeps what a guard has found and which rules it could not apply, and warns of both."""

import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import distributed

from seqcheck.core.explain import explain
from seqcheck.core.report import RAN, Report
from seqcheck.core.result import Result, error_result
from seqcheck.rules.rule import all_rules
from seqcheck.trace.untraced import UntracedBatch

_NEVER_CALLED = "the model was never called with gradients on, or only from inside a compiled graph"
ON_TARGETS = (
    "shift-exactly-once", "padding-unsupervised", "no-cross-document-target", "one-terminator",
)  # fmt: skip
"""The rules that a gradient can be judged by. `has-supervision` is left out: in RL, a row with no
advantage rightly has no gradient."""
Gap = tuple[Sequence[str], str]
"""Rules that cannot be applied, and the reason."""


class Failure(AssertionError):
    """A finding that the user asked to have raised. Nothing else leaves the guard's hooks."""


class Findings:
    """A guard's results. They may last until the process ends, so they do not hold the model."""

    def __init__(self, raises: bool) -> None:
        self._raises = raises
        self._results: dict[tuple[str, str], Result] = {}
        self._places: dict[tuple[str, str], set[str]] = {}
        self._gaps: dict[str, str] = {}
        self.awaited: Gap = batch_rules(), _NEVER_CALLED
        """The gap that `settle` reports, unless one of its rules has a verdict by then."""

    @property
    def report(self) -> Report:
        broken = {result.rule for result in self._results.values() if result.is_finding}
        results = [
            r for r in self._results.values() if r.status != "passed" or r.rule not in broken
        ]
        for rule, why in (dict.fromkeys(*self._still_awaited()) | self._gaps).items():
            message = _cannot_apply([rule], why)
            results.append(
                Result(target="the model", rule=rule, status="inconclusive", message=message)
            )
        return Report(results=tuple(results))

    def note(self, result: Result, where: str) -> None:
        """Count a result, and warn of it or raise it if it is a new finding."""
        key = (result.rule, result.cause or result.status)
        has_ranks = distributed.is_available() and distributed.is_initialized()
        rank = f" on rank {distributed.get_rank()}" if has_ranks else ""
        result = replace(result, target=where + rank if result.status != "passed" else "batch")
        earlier = self._results.get(key)
        places = self._places.setdefault(key, set())
        places.add(where)  # A call's labels and its gradient are one case.
        self._results[key] = replace(earlier or result, cases=len(places) if result.cases else 0)
        if self._raises and result.status == "failed":
            raise Failure("\n" + explain(result))
        if not earlier and result.status != "passed":
            _warn(explain(result))

    def note_error(self, error: Exception) -> None:
        """Note an error of the guard's own, since the job must go on. A `Failure` is raised."""
        if isinstance(error, Failure):
            raise error
        message = f"The guard failed with {type(error).__name__}, so it applied no rule there."
        self.note(error_result("batch", message), "the guard")

    def note_gaps(self, rules: Iterable[str], why: str) -> None:
        """Note that these rules cannot be applied, and warn of those that are new."""
        if new := [rule for rule in rules if rule not in self._gaps]:
            self._gaps |= dict.fromkeys(new, why)
            _warn(_cannot_apply(new, why))

    def settle(self) -> None:
        """Give up on the awaited rules."""
        self.note_gaps(*self._still_awaited())

    def _still_awaited(self) -> Gap:
        rules, why = self.awaited
        ran = any(r.rule in rules and r.status in RAN for r in self._results.values())
        return () if ran else rules, why


def _cannot_apply(rules: Iterable[str], why: str) -> str:
    return f"The guard cannot apply {', '.join(rules)}: {why}."


def _warn(text: str) -> None:
    try:
        warnings.warn(f"seqcheck: {text}", stacklevel=3)
    except UserWarning as warning:  # A job that turns warnings into errors must go on too.
        print(warning, file=sys.stderr)


def batch_rules() -> list[str]:
    return [
        rule.id
        for rule in all_rules()
        if any(issubclass(UntracedBatch, check.evidence) for check in rule.checks)
    ]


def gaps_in(batch: UntracedBatch) -> Iterator[Gap]:
    """Yield the batch's gaps.

    A rule with nothing to judge, such as one on packed documents in a padded batch, is in none.
    """
    if batch.has_targets and batch.fields.mask is None:
        pad = batch.context.pad_token_id
        if pad is None:
            why = "the model is given no attention_mask, and the guard no pad_token_id"
            yield ["padding-unsupervised", "one-terminator"], why
        elif batch.fields.positions is None and (batch.tokens == pad).any():
            yield ["one-terminator"], "with no attention_mask, EOS cannot be told from padding"
    if batch.context.attention is None:
        why = "the batch packs documents, and the guard cannot tell how the model attends to them"
        yield _would_apply(batch, attention="sdpa"), why
    if batch.is_shard:
        why = "the batch may be one rank's CP or SP shard. If it is whole, pass sharded=False"
        yield _would_apply(batch, sharded=False), why


def _would_apply(batch: UntracedBatch, **known: Any) -> list[str]:
    """Return the rules that apply only once the batch's context has the `known` values."""
    other = UntracedBatch(batch.fields, replace(batch.context, **known))
    applied = _applying(batch)
    return [rule for rule in _applying(other) if rule not in applied]


def _applying(batch: UntracedBatch) -> list[str]:
    return [
        rule.id
        for rule in all_rules()
        if any(isinstance(batch, check.evidence) and check.when(batch) for check in rule.checks)
    ]
