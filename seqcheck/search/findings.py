"""Finds every distinct fault of a target.

When a case breaks a rule, it is shrunk to a witness. The options that the witness needs are the
finding's trigger. The search then goes on without that trigger, so one fault cannot hide another.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from seqcheck.core.case import Case, Value
from seqcheck.rules.rule import Rule
from seqcheck.rules.violation import Violation
from seqcheck.search.shrink import complexity, shrink
from seqcheck.search.trials import REFUSAL, UNEXPECTED, Runner, Trial, Trials, is_like

SHRINK_RUNS = 250
"""The most runs for shrinking one finding."""
SHRINK_HANGS = 2
"""The most of those runs that may hang, since each hang costs a whole deadline."""
MOST_PER_CAUSE = 6
"""Once a cause has this many new findings, they are taken to explain any more."""
Shown = Callable[[Case], Violation | None]
"""Returns the violation that is being shrunk, if a case shows it."""
Moved = tuple[Trials, Callable[[Case], Case | None]]
"""The trials of a smaller layout, and a function that moves a case there, or returns None."""


@dataclass(frozen=True)
class Finding:
    rule: str
    witness: Case
    violation: Violation
    trigger: dict[str, Value]
    reason: str | None = None
    """Why the user accepts it, if it is a known finding."""
    grown: bool = False
    """A known finding has this trigger, and did not show on this witness when it was accepted."""


class Search:
    """Examines cases, and collects the findings that they show."""

    def __init__(
        self,
        runner: Runner,
        rules: list[Rule],
        fixed: Mapping[str, Value],
        on_run: Callable[[], None] = lambda: None,
        on_fewer_ranks: Callable[[], Moved | None] = lambda: None,
    ) -> None:
        """`on_fewer_ranks` may open a smaller layout. A witness that shows there is shrunk there,
        and then confirmed on the real layout."""
        self.on_fewer_ranks = on_fewer_ranks
        self.spec = runner.spec
        self.fixed = fixed
        self.on_run = on_run
        self.trials = Trials(runner, rules, frozenset(fixed))
        self.findings: list[Finding] = []
        self.applied: Counter[str] = Counter()
        self.checked: dict[str, bool] = {}
        """For each examined case, whether it was really checked, as it is or without a trigger."""
        self._sizes = {
            option.name
            for option in self.spec.options
            if option.alike or (option.size and not option.neutral)
        }

    def examine(self, case: Case) -> Trial | None:
        """Judge a case. Where a finding explains what it shows, try again without that trigger.

        Return None for a case that is skipped because similar cases have hung.
        """
        if case.key not in self.trials.done and self.trials.hangs.likely(case):
            return None
        trial = self.trials.of(case)
        if case.key in self.checked:
            return trial
        self.checked[case.key] = trial.real
        self.applied.update(trial.verdicts.keys())
        for rule, violation in _violations(trial):
            if self.spec.inputs.cases:
                self._as_listed(case, rule, violation)
                continue
            finding = self._explaining(case, rule, violation) or self._isolate(
                case, rule, violation
            )
            names = [
                name for name in finding.trigger if name not in self.fixed and name in case.options
            ]
            # A warning hides no other fault, unless it stopped the run.
            may_hide_another = trial.crash or (
                not violation.warning
                and len(self._with_same_cause(rule, violation)) < MOST_PER_CAUSE
            )
            if names and may_hide_another:
                simpler = self.spec.normalise(case.without(names[len(self.checked) % len(names)]))
                self.examine(simpler)
                self.checked[case.key] |= self.checked.get(simpler.key, False)
        while self.trials.unexamined:
            self.examine(self.trials.unexamined.pop())
        return trial

    def _as_listed(self, case: Case, rule: str, violation: Violation) -> None:
        """Record a finding for a listed case, unless an earlier finding's trigger covers the case.

        Listed cases are small already and the simplest come first, so none is shrunk, and
        `MOST_PER_CAUSE` does not apply. If the violation names examples, they are the witness.
        """
        earlier = self._with_same_cause(rule, violation)
        if not any(self.covers(finding.trigger, case.options) for finding in earlier):
            at_fault = tuple(case.examples[index] for index in violation.place.records)
            witness = replace(case, examples=at_fault or case.examples)
            self.findings.append(Finding(rule, witness, violation, dict(case.options)))

    def _with_same_cause(self, rule: str, violation: Violation) -> list[Finding]:
        return [f for f in self.findings if f.rule == rule and is_like(f.violation, violation)]

    def covers(self, trigger: Mapping[str, Value], options: Mapping[str, Value]) -> bool:
        """True if `options` has each of the trigger's values. Any two sizes count as equal."""
        return all(
            name in options
            and (
                options[name] == value
                or (name in self._sizes and None not in (value, options[name]))
            )
            for name, value in trigger.items()
        )

    def _explaining(self, case: Case, rule: str, violation: Violation) -> Finding | None:
        """Return an earlier finding that accounts for this violation, if there is one."""
        same_cause = self._with_same_cause(rule, violation)
        explaining = [
            finding for finding in same_cause if self.covers(finding.trigger, case.options)
        ]
        new = [finding for finding in same_cause if finding.reason is None]
        return next(iter(explaining), new[0] if len(new) >= MOST_PER_CAUSE else None)

    def _isolate(self, case: Case, rule: str, violation: Violation) -> Finding:
        """Shrink the case, and record and return its finding."""
        shown = self._showing(self.trials, case, rule, violation)
        witness = needed = None
        if not self.trials.of(case).hung and (small := self.on_fewer_ranks()):
            trials, move = small
            there = self._showing(trials, case, rule, violation)

            def cheaply(case: Case) -> Violation | None:
                moved = move(case)
                return None if moved is None else there(moved)

            if cheaply(case):
                witness, needed = self._smallest(case, cheaply)
        if witness is None or needed is None or not shown(witness):
            witness, needed = self._smallest(case, shown)
        trigger = {name: value for name, value in needed.options.items() if self._is_varied(name)}
        violation = shown(witness) or violation
        finding = self._explaining(witness, rule, violation) or Finding(
            rule, witness, violation, trigger
        )
        if finding not in self.findings:
            self.findings.append(finding)
        return finding

    def _is_varied(self, name: str) -> bool:
        return name in self.spec.by_name and len(self.spec.by_name[name].choices) > 1

    def _showing(self, trials: Trials, case: Case, rule: str, violation: Violation) -> Shown:
        """Return a test of whether a case shows the violation, with one finding's budget of runs.

        Once the budget is spent, the test runs no new case and returns None.
        """
        hang = self.trials.of(case).hung
        most_runs = trials.runs + SHRINK_RUNS
        most_hangs = trials.hangs.count + SHRINK_HANGS

        def shown(case: Case) -> Violation | None:
            spent = trials.runs >= most_runs or trials.hangs.count >= most_hangs
            # While another fault is shrunk, a case that hangs would tell nothing about it.
            if case.key not in trials.done and (spent or (not hang and trials.hangs.likely(case))):
                return None
            self.on_run()
            return trials.of(case).shows(rule, violation)

        return shown

    def _smallest(self, case: Case, shown: Shown) -> tuple[Case, Case]:
        """Return the shrunk witness, and that witness without the fixed options it can spare."""
        # One fault often breaks several rules, and an earlier witness then saves most of the work.
        earlier = [f.witness for f in self.findings if self.covers(f.witness.options, case.options)]
        start = min((c for c in [case, *earlier] if shown(c)), key=complexity, default=case)
        witness = needed = shrink(start, lambda c: shown(c) is not None, self.spec, self.fixed)
        for name in filter(self._is_varied, self.fixed):
            if shown(simpler := self.spec.normalise(needed.without(name))):
                needed = simpler
        return witness, needed

    def distinct(self) -> list[Finding]:
        """Return the findings, less those that another with no larger a trigger accounts for."""
        kept: list[Finding] = []
        for finding in sorted(
            self.findings, key=lambda f: (f.reason is None, f.violation.warning, len(f.trigger))
        ):
            if (
                finding.reason is not None
                or finding.grown
                or not any(self._subsumes(other, finding) for other in kept)
            ):
                kept.append(finding)
        return kept

    def _subsumes(self, one: Finding, other: Finding) -> bool:
        if one.rule != other.rule or not self.covers(one.trigger, other.trigger):
            return False
        if one.violation.warning and not other.violation.warning:
            return False
        if one.rule == REFUSAL and other.violation.cause.startswith(UNEXPECTED):
            # An expected refusal must not hide an unexpected one.
            return one.violation.cause == other.violation.cause
        same = len(one.trigger) == len(other.trigger) and one.reason is None
        return same or one.violation.cause == other.violation.cause


def _violations(trial: Trial) -> Iterator[tuple[str, Violation]]:
    for rule in (*trial.verdicts, REFUSAL):
        for violation in trial.violations(rule):
            yield rule, violation
