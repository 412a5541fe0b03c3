"""Applies rules to evidence."""

from collections.abc import Iterable
from dataclasses import replace

from seqcheck.rules.rule import Rule
from seqcheck.rules.violation import Violation
from seqcheck.trace.run import Run

Verdicts = dict[str, list[Violation]]
"""For each rule that applied, its first violation of each cause."""


def judge(evidence: Run | Iterable[object], rules: Iterable[Rule]) -> Verdicts:
    """A run stands for itself and its batches. If it crashed, only the crash can be judged."""
    if isinstance(evidence, Run):
        run = evidence
        probes: list[object] = [
            one for seen in run.observations for one in (seen.probe, *seen.chats) if one
        ]
        probes += [seen.rollouts for seen in run.observations[:1] if seen.rollouts]
        evidence = [run.crash] if run.crash else [*run.unreadable, *run.batches, *probes, run]
    pieces = list(evidence)
    verdicts: dict[str, dict[str, Violation]] = {}
    for rule in rules:
        for piece in pieces:
            for check in rule.checks:
                if isinstance(piece, check.evidence) and check.when(piece):
                    found = verdicts.setdefault(rule.id, {})
                    for violation in check.function(piece):
                        warned = replace(violation, warning=True) if rule.warning else violation
                        found.setdefault(violation.cause, warned)
    return {id: list(found.values()) for id, found in verdicts.items()}
