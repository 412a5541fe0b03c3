"""The one way from violations to results, for the search, a command, the guard and preflight."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from seqcheck.core.result import Extent, Result
from seqcheck.rules.judge import Verdicts, applied, first_of_each_cause
from seqcheck.rules.rule import Rule
from seqcheck.rules.violation import Violation


@dataclass
class Fault:
    """All the violations of one rule that share a cause."""

    violation: Violation
    """The first of them."""
    place: int
    """The tally's `place` at the first."""
    count: int = 0
    sizes: set[float] = field(default_factory=set)
    records: set[int] = field(default_factory=set)
    """In a preflight, the records of the dataset that are affected, counted from 0."""

    def extent(self, cases: int) -> Extent:
        return Extent(share=self.count / cases, least=min(self.sizes), most=max(self.sizes))


Describe = Callable[[Result, Fault], Result]
"""Adds to a finding what its caller knows of the fault."""


class Tally:
    """Counts the cases in which each rule applied, and gathers its violations by cause."""

    def __init__(self) -> None:
        self.cases: Counter[str] = Counter()
        self.faults: dict[str, dict[str, Fault]] = {}
        self.place = 0
        """Where its user has got to, such as the number of a batch."""

    def judge(self, pieces: Sequence[object], rules: Iterable[Rule], cases: int = 1) -> Verdicts:
        """Apply the rules to evidence that counts as so many cases, and return the verdicts."""
        checks = list(applied(pieces, rules))
        for rule, violations in checks:
            for violation in violations:
                self.note(rule, violation)
        verdicts = first_of_each_cause(checks)
        self.cases.update(dict.fromkeys(verdicts, cases))
        return verdicts

    def note(self, rule: str, violation: Violation) -> Fault:
        by_cause = self.faults.setdefault(rule, {})
        fault = by_cause.setdefault(violation.cause, Fault(violation, self.place))
        fault.count += 1
        fault.sizes.add(violation.size)
        return fault

    def results(self, base: Result, describe: Describe | None = None) -> list[Result]:
        """Return the results of each rule that applied."""
        return [each for rule in self.cases for each in self.results_of(rule, base, describe)]

    def results_of(
        self, rule: str, base: Result, describe: Describe | None = None, why_not: str = ""
    ) -> list[Result]:
        base = replace(base, rule=rule, cases=self.cases[rule])
        findings = []
        for fault in self.faults.get(rule, {}).values():
            finding = finding_of(base, fault.violation)
            findings.append(describe(finding, fault) if describe else finding)
        return outcome(base, findings, why_not)


def results_of(
    pieces: Sequence[object],
    rules: Iterable[Rule],
    base: Result,
    cases: int = 1,
    describe: Describe | None = None,
) -> list[Result]:
    """Return the results of the rules that apply to this evidence alone."""
    tally = Tally()
    tally.judge(pieces, rules, cases)
    return tally.results(base, describe)


def finding_of(base: Result, violation: Violation) -> Result:
    return replace(
        base,
        status="warned" if violation.warning else "failed",
        cause=violation.cause,
        message=violation.message,
        table=violation.table,
    )


def outcome(base: Result, findings: list[Result], why_not: str) -> list[Result]:
    """Return a rule's findings, or else its pass, or else the reason why it never applied."""
    if findings:
        return findings
    return [base if base.cases else replace(base, status="inconclusive", message=why_not)]
