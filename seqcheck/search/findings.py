"""The search for every distinct finding. After each one, it goes on without that trigger."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from seqcheck.core.case import Case, Value
from seqcheck.rules.rule import Rule
from seqcheck.rules.violation import Violation
from seqcheck.search.shrink import complexity, shrink
from seqcheck.search.trials import REFUSAL, UNEXPECTED, Runner, Trial, Trials

SHRINK_RUNS = 250
"""The most runs for shrinking one finding."""
SHRINK_HANGS = 2
"""The most of those that may hang, since each takes a deadline."""
MOST_PER_CAUSE = 6
Shown = Callable[[Case], Violation | None]
Moved = tuple[Trials, Callable[[Case], Case | None]]
"""The trials of a layout with fewer ranks, and what a case becomes there, if it can run."""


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
    def __init__(
        self,
        runner: Runner,
        rules: list[Rule],
        fixed: Mapping[str, Value],
        on_run: Callable[[], None] = lambda: None,
        on_fewer_ranks: Callable[[], Moved | None] = lambda: None,
    ) -> None:
        """A witness is shrunk `on_fewer_ranks` where it shows there, and then confirmed."""
        self.on_fewer_ranks = on_fewer_ranks
        self.spec, self.fixed, self.on_run = runner.spec, fixed, on_run
        self.trials = Trials(runner, rules, frozenset(fixed))
        self.findings: list[Finding] = []
        self.applied: Counter[str] = Counter()
        self.checked: dict[str, bool] = {}
        """For each case examined, whether it was a real one, itself or without a trigger."""
        self._sizes = {
            option.name
            for option in self.spec.options
            if option.alike or (option.size and not option.neutral)
        }

    def examine(self, case: Case) -> Trial | None:
        """Judge a case. Where a finding explains what it shows, try again without that trigger.

        Returns None for a case that is skipped, because ones like it have hung.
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
            # A warning hides nothing but itself, unless it stopped the run.
            if (
                names
                and (trial.crash or not violation.warning)
                and self._worth_more(rule, violation, trial)
            ):
                simpler = self.spec.normalise(case.without(names[len(self.checked) % len(names)]))
                self.examine(simpler)
                self.checked[case.key] |= self.checked.get(simpler.key, False)
        while self.trials.unexamined:
            self.examine(self.trials.unexamined.pop())
        return trial

    def _as_listed(self, case: Case, rule: str, violation: Violation) -> None:
        """Listed cases are small already, and the simpler come first. So none is shrunk, and each
        that no earlier one accounts for is a finding, however many share its cause. Where examples
        are judged one by one, the witness is the one at fault."""
        earlier = self._with_same_cause(rule, violation)
        if not any(self.covers(finding.trigger, case.options) for finding in earlier):
            at_fault = tuple(case.examples[index] for index in violation.place.records)
            witness = replace(case, examples=at_fault or case.examples)
            self.findings.append(Finding(rule, witness, violation, dict(case.options)))

    def _worth_more(self, rule: str, violation: Violation, trial: Trial) -> bool:
        return bool(trial.crash) or len(self._with_same_cause(rule, violation)) < MOST_PER_CAUSE

    def _with_same_cause(self, rule: str, violation: Violation) -> list[Finding]:
        return [
            finding
            for finding in self.findings
            if (finding.rule, finding.violation.cause) == (rule, violation.cause)
            and finding.violation.warning <= violation.warning
        ]

    def covers(self, trigger: Mapping[str, Value], options: Mapping[str, Value]) -> bool:
        return all(
            name in options
            and (
                options[name] == value
                or (name in self._sizes and None not in (value, options[name]))
            )
            for name, value in trigger.items()
        )

    def _explaining(self, case: Case, rule: str, violation: Violation) -> Finding | None:
        same_cause = self._with_same_cause(rule, violation)
        explaining = [
            finding for finding in same_cause if self.covers(finding.trigger, case.options)
        ]
        new = [finding for finding in same_cause if finding.reason is None]
        return next(iter(explaining), new[0] if len(new) >= MOST_PER_CAUSE else None)

    def _isolate(self, case: Case, rule: str, violation: Violation) -> Finding:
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
        varied_names = {option.name for option in self.spec.options if len(option.choices) > 1}
        trigger = {name: value for name, value in needed.options.items() if name in varied_names}
        violation = shown(witness) or violation
        finding = self._explaining(witness, rule, violation) or Finding(
            rule, witness, violation, trigger
        )
        if finding not in self.findings:
            self.findings.append(finding)
        return finding

    def _showing(self, trials: Trials, case: Case, rule: str, violation: Violation) -> Shown:
        """What a case shows of the violation, for as long as one finding's budget lasts."""
        hang = self.trials.of(case).hung
        most_runs, most_hangs = trials.runs + SHRINK_RUNS, trials.hangs.count + SHRINK_HANGS

        def shown(case: Case) -> Violation | None:
            spent = trials.runs >= most_runs or trials.hangs.count >= most_hangs
            # While another fault is shrunk, a case that hangs would tell nothing about it.
            if case.key not in trials.done and (spent or (not hang and trials.hangs.likely(case))):
                return None
            self.on_run()
            found = trials.of(case).violations(rule)
            return next(
                (v for v in found if v.cause == violation.cause and v.warning <= violation.warning),
                None,
            )

        return shown

    def _smallest(self, case: Case, shown: Shown) -> tuple[Case, Case]:
        """The witness, and the same without the fixed options that it does not need."""
        # One fault often breaks several rules, and an earlier witness then saves most of the work.
        earlier = [f.witness for f in self.findings if self.covers(f.witness.options, case.options)]
        start = min((c for c in [case, *earlier] if shown(c)), key=complexity, default=case)
        witness = needed = shrink(start, lambda c: shown(c) is not None, self.spec, self.fixed)
        for name in self.fixed:
            varied = any(o.name == name and len(o.choices) > 1 for o in self.spec.options)
            if varied and shown(simpler := self.spec.normalise(needed.without(name))):
                needed = simpler
        return witness, needed

    def distinct(self) -> list[Finding]:
        """The findings, less those that one with the same or a smaller trigger accounts for."""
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
            return one.violation.cause == other.violation.cause  # No expected one stands for it.
        same = len(one.trigger) == len(other.trigger) and one.reason is None
        return same or one.violation.cause == other.violation.cause


def _violations(trial: Trial) -> Iterator[tuple[str, Violation]]:
    for rule in (*trial.verdicts, REFUSAL):
        for violation in trial.violations(rule):
            yield rule, violation
