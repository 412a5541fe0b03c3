"""Finds every distinct fault of a target.

When a case breaks a rule, it is shrunk to a witness. The options that the witness needs are the
finding's trigger. The search then goes on without that trigger, so one fault cannot hide another.
Faults of one rule and one trigger are told apart by their causes, by the lines that crash, and by
the shapes of their witnesses.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from math import prod

from seqcheck.core.case import Case, Values
from seqcheck.core.known_findings import Known
from seqcheck.rules.violation import Violation
from seqcheck.search.shrink import complexity, same_axes, shrink
from seqcheck.search.trials import Trial, Trials

SHRINK_HANGS = 2
"""The most runs that may hang while one finding is shrunk, since each costs a whole deadline."""
MOST_PER_CAUSE = 6
"""Once a cause has this many new findings, they are taken to explain any more."""
Shown = Callable[[Case], Violation | None]
"""Returns the violation that is being shrunk, if a case shows it."""


@dataclass(frozen=True)
class Finding:
    """A violation of a rule, with a case that shows it. Shrinking that case gives the trigger."""

    rule: str
    witness: Case
    violation: Violation
    trigger: Values = field(default_factory=dict)
    known: Known | None = None
    """The user's entry, if the finding is an accepted one."""
    grown: bool = False
    """A known finding has this trigger, and did not show on this witness when it was accepted."""

    def is_like(self, other: Violation) -> bool:
        """True if `other` is the same breach of the rule, and is at least as severe."""
        return self._is_same_breach(other) and other.warning <= self.violation.warning

    def stands_for(self, other: "Finding") -> bool:
        """True if `other` is the same breach of the same rule, and is no more severe."""
        return (
            self.rule == other.rule
            and self._is_same_breach(other.violation)
            and self.violation.warning <= other.violation.warning
        )

    def _is_same_breach(self, other: Violation) -> bool:
        # An entry stores no site, since lines move from release to release.
        is_here = self.known is not None or other.site == self.violation.site
        return other.cause == self.violation.cause and is_here

    def shown_by(self, trial: Trial) -> Violation | None:
        """Return the trial's violation that is like this finding's, if it has one."""
        return next(filter(self.is_like, trial.violations(self.rule)), None)


def _shape(case: Case) -> tuple[int, int]:
    """Return the number of rows and the length of the longest, each as 1 at least."""
    return max(case.row_count, 1), max([1, *(row.length for row in case.examples)])


def _falls_short(case: Case, witness: Case) -> bool:
    """True if a case has fewer rows than the witness, or rows under half as long.

    The witness could not be shrunk that far, so what the case shows may be another fault.
    """
    rows, longest = _shape(case)
    needed_rows, needed_length = _shape(witness)
    return rows < needed_rows or 2 * longest < needed_length


def _need_other_shapes(one: Case, other: Case) -> bool:
    """True if one witness needs many rows and the other long ones, and their areas differ too.

    A single limit on a batch's tokens would be met at about the same area by both.
    """
    smaller, larger = sorted(prod(_shape(case)) for case in (one, other))
    return _falls_short(one, other) and _falls_short(other, one) and 2 * smaller < larger


class Search:
    """Examines cases, and collects the findings that they show."""

    def __init__(
        self,
        trials: Trials,
        fixed: Values,
        progress: Callable[[str], None],
        on_fewer_ranks: Callable[[], Trials | None],
    ) -> None:
        """`on_fewer_ranks` may give the trials of a smaller layout with the same axes. A witness
        that shows there is shrunk there, and then confirmed on the real layout."""
        self.trials = trials
        self.spec = trials.spec
        self.fixed = fixed
        self.progress = progress
        self.on_fewer_ranks = on_fewer_ranks
        self.findings: list[Finding] = []
        self.applied: Counter[str] = Counter()
        self.checked: dict[str, bool] = {}
        """For each examined case, whether it was really checked, as it is or without a trigger."""
        self._varied = {option.name for option in self.spec.options if len(option.choices) > 1}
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
        for rule, violations in trial.verdicts.items():
            for violation in violations:
                found = Finding(rule, case, violation)
                if self.spec.inputs.cases:
                    self._as_listed(found)
                else:
                    self._look_behind(found, trial)
        while self.trials.unexamined:
            self.examine(self.trials.unexamined.pop())
        return trial

    def _look_behind(self, found: Finding, trial: Trial) -> None:
        """Find a violation's trigger, and examine its case again without one of those options."""
        case = found.witness
        trigger = (self._explaining(found) or self._isolate(found)).trigger
        names = [name for name in trigger if name not in self.fixed and name in case.options]
        # A warning hides no other fault, unless it stopped the run.
        may_hide_another = trial.crash or (
            not found.violation.warning and len(self._with_same_cause(found)) < MOST_PER_CAUSE
        )
        if names and may_hide_another:
            simpler = self.spec.normalise(case.without(names[len(self.checked) % len(names)]))
            self.examine(simpler)
            self.checked[case.key] |= self.checked.get(simpler.key, False)

    def _as_listed(self, found: Finding) -> None:
        """Record a finding for a listed case, unless an earlier finding's trigger covers the case.

        Listed cases are small already and the simplest come first, so none is shrunk, and
        `MOST_PER_CAUSE` does not apply. If the violation names examples, they are the witness.
        """
        case = found.witness
        if not any(self.covers(f.trigger, case.options) for f in self._with_same_cause(found)):
            at_fault = tuple(case.examples[index] for index in found.violation.records)
            witness = replace(case, examples=at_fault or case.examples)
            self.findings.append(replace(found, witness=witness, trigger=dict(case.options)))

    def _with_same_cause(self, found: Finding) -> list[Finding]:
        return [f for f in self.findings if f.stands_for(found)]

    def covers(self, trigger: Values, options: Values) -> bool:
        """True if `options` has each of the trigger's values. Any two sizes count as equal."""
        return all(
            name in options
            and (
                options[name] == value
                or (name in self._sizes and None not in (value, options[name]))
            )
            for name, value in trigger.items()
        )

    def _explaining(self, found: Finding) -> Finding | None:
        """Return an earlier finding that accounts for this one, if there is one."""
        same_cause = self._with_same_cause(found)
        for finding in same_cause:
            if self.covers(finding.trigger, found.witness.options) and (
                finding.known  # `repeats.add_grown` looks behind an accepted finding.
                or not _falls_short(found.witness, finding.witness)
                or self.trials.of(finding.witness).hung  # A hang is hardly shrunk.
            ):
                return finding
        new = [finding for finding in same_cause if not finding.known]
        return new[0] if len(new) >= MOST_PER_CAUSE else None

    def _isolate(self, found: Finding) -> Finding:
        """Shrink the witness, and record and return the finding with its trigger."""
        shown = self._showing(self.trials, found)
        smallest = self._smallest_on_fewer_ranks(found)
        if not (smallest and shown(smallest[0])):
            smallest = self._smallest(found, shown)
        witness, needed = smallest
        trigger = {name: value for name, value in needed.options.items() if name in self._varied}
        shrunk = Finding(found.rule, witness, shown(witness) or found.violation, trigger)
        finding = self._explaining(shrunk) or shrunk
        if finding not in self.findings:
            self.findings.append(finding)
        return finding

    def _smallest_on_fewer_ranks(self, found: Finding) -> tuple[Case, Case] | None:
        """Like `_smallest`, on a smaller layout. Return None if the finding does not show there."""
        if self.trials.of(found.witness).hung or not (small := self.on_fewer_ranks()):
            return None
        there = self._showing(small, found)

        def shown(case: Case) -> Violation | None:
            # The defaults of some options follow the layout.
            case = replace(case, layout=same_axes(case.layout), options=self.spec.values(case))
            case = small.spec.normalise(case)
            return None if small.spec.lacks(case) else there(case)

        return self._smallest(found, shown) if shown(found.witness) else None

    def _showing(self, trials: Trials, found: Finding) -> Shown:
        """Return a test of whether a case shows the finding, with one finding's budget of runs.

        Once the budget is spent, the test runs no new case and returns None.
        """
        hang = self.trials.of(found.witness).hung
        is_spent = trials.shrinking(found.rule, found.violation.cause, found.witness)
        most_hangs = trials.hangs.count + SHRINK_HANGS

        def shown(case: Case) -> Violation | None:
            spent = is_spent() or trials.hangs.count >= most_hangs
            # While another fault is shrunk, a case that hangs would tell nothing about it.
            if case.key not in trials.done and (spent or (not hang and trials.hangs.likely(case))):
                return None
            self.progress(": shrinking")
            return found.shown_by(trials.of(case))

        return shown

    def _smallest(self, found: Finding, shown: Shown) -> tuple[Case, Case]:
        """Return the shrunk witness, and that witness without the fixed options it can spare."""
        start = next(filter(shown, self._guesses(found)), found.witness)
        witness = needed = shrink(start, shown, self.spec, self.fixed)
        for name in self.fixed:
            if name in self._varied and shown(simpler := self.spec.normalise(needed.without(name))):
                needed = simpler
        return witness, needed

    def _guesses(self, found: Finding) -> Iterator[Case]:
        """Yield simpler cases that earlier findings suggest, since each may save most of the work.

        One fault often breaks several rules, or shows under several triggers.
        """
        case = found.witness
        earlier = [f.witness for f in self.findings if not _falls_short(case, f.witness)]
        within = (each for each in earlier if self.covers(each.options, case.options))
        yield from sorted((e for e in within if complexity(e) < complexity(case)), key=complexity)
        suspects = {name for each in self.findings for name in each.witness.options}
        others = case.options.keys() - suspects - self.fixed.keys()
        narrowed = self.spec.normalise(case.without(*others))
        like = [f.witness for f in self._with_same_cause(found) if f.witness in earlier]
        if like and like[-1].kind == case.kind:
            latest = like[-1]
            sizes = {name for name in case.options if type(latest.options.get(name)) is int}
            small = narrowed.with_options({name: latest.options[name] for name in sizes})
            yield self.spec.normalise(replace(small, examples=latest.examples))
        yield narrowed

    def distinct(self) -> list[Finding]:
        """Return the findings, less those that another with no larger a trigger accounts for.

        A fault that shows under several causes is one finding, whose message names them.
        """
        kept: list[Finding] = []
        twins: dict[int, list[str]] = {}
        for finding in sorted(
            self.findings, key=lambda f: (not f.known, f.violation.warning, len(f.trigger))
        ):
            if finding.known or finding.grown:
                kept.append(finding)
            elif any(self._subsumes(other, finding) for other in kept):
                continue
            elif twin := next((f for f in kept if self._go_together(f, finding)), None):
                twins.setdefault(id(twin), []).append(finding.violation.cause)
            else:
                kept.append(finding)
        return [_naming(finding, twins.get(id(finding), [])) for finding in kept]

    def _subsumes(self, one: Finding, other: Finding) -> bool:
        """True if `other` is the fault of `one` again, perhaps with more options."""
        if not (one.stands_for(other) and self.covers(one.trigger, other.trigger)):
            return False
        same_trigger = len(one.trigger) == len(other.trigger)
        return not (same_trigger and _need_other_shapes(one.witness, other.witness))

    def _go_together(self, one: Finding, other: Finding) -> bool:
        """True if two findings seem to be one fault under two causes.

        Each must show on the other's witness, and one of them never without the other. An accepted
        finding stands for its own cause alone.
        """
        if one.known or one.rule != other.rule or one.stands_for(other):
            return False
        if not self.covers(one.trigger, other.trigger):
            return False
        on_witnesses = (
            a.shown_by(self.trials.of(b.witness)) for a, b in ((one, other), (other, one))
        )
        if not all(on_witnesses):
            return False
        seen = {
            (bool(one.shown_by(trial)), bool(other.shown_by(trial)))
            for trial in self.trials.done.values()
            if self.covers(other.trigger, trial.case.options)
        }
        return not {(True, False), (False, True)} <= seen


def _naming(finding: Finding, causes: list[str]) -> Finding:
    """Return the finding with a line that names the other causes which its witness shows."""
    if not causes:
        return finding
    line = f"The same input also shows: {', '.join(dict.fromkeys(causes))}."
    violation = replace(finding.violation, message=f"{finding.violation.message}\n{line}")
    return replace(finding, violation=violation)
