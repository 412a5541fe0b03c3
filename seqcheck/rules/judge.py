"""Applies rules to a run."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from seqcheck.rules.rule import Rule
from seqcheck.rules.violation import Violation
from seqcheck.trace.run import Run

Verdicts = dict[str, list[Violation]]
"""For each rule that applied, its first violation of each cause."""


def judge(run: Run, rules: Iterable[Rule]) -> Verdicts:
    """A crashed run stopped half way, so only the rules about crashes can judge it."""
    return {
        rule.id: distinct(rule, rule.check(run))
        for rule in rules
        if rule.neutral is None and (rule.on_crash or not run.crash) and rule.applies(run)
    }


def distinct(rule: Rule, violations: Iterator[Violation]) -> list[Violation]:
    first: dict[str, Violation] = {}
    for violation in violations:
        if violation.cause not in first:
            first[violation.cause] = replace(violation, warning=violation.warning or rule.warning)
    return list(first.values())
