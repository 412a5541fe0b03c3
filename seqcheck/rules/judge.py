"""Applies rules to evidence."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from seqcheck.rules.rule import Rule
from seqcheck.rules.violation import Violation
from seqcheck.trace.run import Run

Verdicts = dict[str, list[Violation]]
"""For each rule that applied, its first violation of each cause."""


def judge(evidence: Run | Iterable[object], rules: Iterable[Rule]) -> Verdicts:
    """Apply the rules to the evidence.

    A run stands for itself, its batches and its steps. If it crashed, only the crash is judged.
    """
    if isinstance(evidence, Run):
        run = evidence
        rest: list[object] = [chat for seen in run.observations for chat in seen.chats]
        if rollouts := run.first.rollouts:
            rest.append(rollouts)
        evidence = (
            [run.crash] if run.crash else [*run.unreadable, *run.batches, *rest, *run.steps, run]
        )
    return first_of_each_cause(applied(list(evidence), rules))


def first_of_each_cause(checks: Iterable[tuple[str, list[Violation]]]) -> Verdicts:
    verdicts: dict[str, dict[str, Violation]] = {}
    for id, violations in checks:
        found = verdicts.setdefault(id, {})
        for violation in violations:
            found.setdefault(violation.cause, violation)
    return {id: list(found.values()) for id, found in verdicts.items()}


def applied(
    pieces: Sequence[object], rules: Iterable[Rule]
) -> Iterator[tuple[str, list[Violation]]]:
    """For each check that applies to a piece, yield its rule's id and all of its violations."""
    for rule in rules:
        for piece in pieces:
            for check in rule.checks:
                if isinstance(piece, check.evidence) and check.when(piece):
                    found = [
                        replace(violation, warning=True) if rule.warning else violation
                        for violation in check.function(piece)
                    ]
                    if found or check.can_pass:
                        yield rule.id, found
