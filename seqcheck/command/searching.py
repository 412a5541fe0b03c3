"""The search of a command: after its first run, it is given further cases."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from seqcheck.command.cases import LONG, FurtherCases, spec_of
from seqcheck.command.observing import Runs
from seqcheck.command.trials import CommandTrials
from seqcheck.command.verdicts import ON_TOKENS
from seqcheck.core.case import Case, Values, check_size
from seqcheck.core.options import spell
from seqcheck.core.policy import Policy
from seqcheck.core.report import RAN
from seqcheck.core.result import NOT_TRIED, Result
from seqcheck.search.findings import Finding, Search
from seqcheck.search.replay import GONE, NOT_OFFERED
from seqcheck.search.shrink import complexity
from seqcheck.search.trials import REFUSAL, Trial
from seqcheck.trace.record_uses import RecordUses

USUAL_CASES = 20
_OTHER_RECORDS: Values = {"other_records": True}
"""The trigger of a finding that needs no option, and that the first run does not show."""
_IN_WORDS = {
    "pad_token": "no pad token",
    "bos": "a start token",
    "empty_answer": "an empty answer",
    "system_prompt": "a system prompt",
    "tool_turn": "a tool's turn",
}
_ONE_EPOCH = "It trained for one epoch. Give it two, so that the second and its order are judged."
_SLOW = "Only {} cases were tried, since each takes {:.0f} s. --max-examples {} tries more."


@dataclass(kw_only=True)
class CommandSearch:
    """Its `run` is given to `observe`. Afterwards `with_findings` adds to the first run's results.

    `witnesses` are findings from elsewhere, whose cases are run first.
    """

    base: Result
    seed: int
    max_examples: int | None
    budget: float | None
    witnesses: Sequence[Result]
    announce: Callable[[str, int, int], None]
    _search: Search | None = None
    _trials: CommandTrials | None = None
    _notes: list[str] = field(default_factory=list)
    _first: Case | None = None

    def run(self, runs: Runs) -> None:
        first = runs.first.trainings[0]
        is_traced = first.source or runs.first.prompts or runs.conditions.settings.teacher
        if not is_traced or (self.max_examples == 1 and not self.witnesses):
            return
        settings = runs.conditions.settings
        spec = spec_of(settings, runs.case)
        trials = self._trials = CommandTrials(runs, spec, self.base)
        trials.end = time.monotonic() + (self.budget or math.inf)
        trials.choose_way()
        self._first = runs.case
        most = self.max_examples or (1_000_000 if self.budget else USUAL_CASES)

        def step(doing: str = "") -> None:
            self.announce(f"searching {self.base.target}{doing}", len(search.checked), most)

        search = self._search = Search(trials, {}, step, lambda: None)
        self._replay(search, trials)
        if self.max_examples == 1:
            return
        search.examine(runs.case)
        cases = FurtherCases(spec, settings, runs.case, first, self.seed)

        def coming() -> Iterator[Case]:
            yield from cases.essential(lambda case: case.key in trials.results)
            if trials.is_quick or self.max_examples or self.budget:
                yield from cases.further(self._is_refused)

        for number, case in enumerate(coming(), start=1):
            if number >= most or time.monotonic() > trials.end:
                break
            step()
            search.examine(case)
            cases.limit = trials.cut.max_length if trials.cut else cases.limit
        else:
            self._notes.append(_SLOW.format(len(search.checked), trials.seconds_each, USUAL_CASES))
        self._notes += self._of_the_limit(cases, trials)
        last = runs.first.trainings[-1]
        if last.source and not last.may_stop and not RecordUses(last, resumed=True).epochs[1:]:
            self._notes.append(_ONE_EPOCH)

    def _replay(self, search: Search, trials: CommandTrials) -> None:
        """Run the witnesses. One that still shows its finding needs no shrinking again."""
        before = trials.probes_attention
        for each in self.witnesses:
            witness = each.witness
            if not (witness and witness.examples) or trials.spec.lacks(witness):
                continue
            check_size(witness, each.rule)
            trials.probes_attention = before or each.rule == "documents-isolated"
            shown = (v for v in trials.of(witness).violations(each.rule) if v.cause == each.cause)
            search.findings += [Finding(each.rule, witness, v, witness.options) for v in shown]
        trials.probes_attention = before

    def _is_refused(self, what: str | int) -> bool:
        """True if the command refuses an option, or plain records of some number."""
        assert self._search is not None
        triggers = [[*f.trigger] for f in self._search.findings if f.rule == REFUSAL]
        sizes = [[trial.case.row_count] for trial in self._refused_sizes()]
        return [what] in [*triggers, *sizes]

    def _refused_sizes(self) -> list[Trial]:
        assert self._search is not None
        trials = map(self._search.trials.done.__getitem__, self._search.checked)
        return [trial for trial in trials if trial.crash and not trial.case.options]

    def _of_the_limit(self, cases: FurtherCases, trials: CommandTrials) -> Iterator[str]:
        long = [t.case for t in trials.done.values() if t.real and LONG in t.case.options]
        is_stream = self.base.settings.get("cross_documents")
        if long and not (cases.limit or is_stream or self._is_refused(LONG)):
            longest = max(example.length for case in long for example in case.examples)
            yield (
                f"No record was cut, and the longest had {longest:,} tokens. If the command has a "
                "limit, declare it: --set max_length=N."
            )

    def with_findings(self, first: Sequence[Result], base: Result) -> list[Result]:
        """Return the first run's results, with witnesses, and with what the other cases add."""
        search = self._search
        trials = self._trials
        if not search or not trials or self.max_examples == 1:
            return list(first)
        found = [finding for finding in search.findings if finding.rule != REFUSAL]
        in_first = {(result.rule, result.cause) for result in first if result.is_finding}
        by_size = sorted(found, key=lambda f: complexity(f.witness), reverse=True)
        witnesses = {_kind(f): f.witness for f in by_size}
        results = [replace(r, witness=witnesses.get((r.rule, r.cause))) for r in first]
        later = [self._result(f, base) for f in _distinct(found) if _kind(f) not in in_first]
        # What only warns beside a failure of the same trigger is an echo of it.
        failing = [r.trigger.items() for r in later if r.status == "failed"]
        later = [
            r
            for r in later
            if r.status == "failed" or not any(t <= r.trigger.items() for t in failing)
        ]
        broken = {result.rule for result in later}
        results = [
            r for r in results if r.is_finding or r.status == "skipped" or r.rule not in broken
        ]
        results = [self._as_applied(result) for result in results]
        skips = [*self._refusals(), *self._notes]
        not_tried = replace(base, status="skipped", cause=NOT_TRIED)
        results += [*later, *(replace(not_tried, message=message) for message in skips)]
        most = max(trial.case.row_count for trial in trials.done.values() if trial.real)
        notes = (
            f"{sum(search.checked.values())} cases of up to {most:,} records",
            *_cut(trials.cut),
        )
        return [replace(r, readings=(*r.readings, *notes)) if r.readings else r for r in results]

    def _as_applied(self, result: Result) -> Result:
        """Return a pass in place of an inconclusive result, if the rule held in further cases."""
        assert self._search is not None
        count = self._search.applied[result.rule]
        if result.status != "inconclusive":
            return result
        if not count:  # The search's own notes say what it could not reach.
            return replace(result, message="") if result.rule in ON_TOKENS else result
        return replace(result, status="passed", cases=count, message="")

    def _result(self, finding: Finding, base: Result) -> Result:
        assert self._trials is not None
        own = self._trials.results[finding.witness.key]
        result = next(r for r in own if r.is_finding and (r.rule, r.cause) == _kind(finding))
        return replace(
            _rebased(result, base),
            rule=finding.rule,
            witness=finding.witness,
            trigger=base.trigger | (finding.trigger or _OTHER_RECORDS),
        )

    def _refusals(self) -> Iterator[str]:
        assert self._search is not None
        found = [f for f in self._search.findings if f.rule == REFUSAL]
        for each in _distinct(found):
            longest = max(example.length for example in each.witness.examples)
            words = _IN_WORDS | {LONG: f"a record of {longest:,} tokens"}
            alike = (t.case for t in self._refused_sizes() if each.shown_by(t))
            sizes = sorted({case.row_count for case in (each.witness, *alike)})
            what = " and ".join(words[name] for name in each.trigger)
            what = what or f"datasets of {' or '.join(map(str, sizes))}"
            yield f"Not judged with {what}. {each.violation.message}"

    def replayed(self, finding: Result, first: Sequence[Result], base: Result) -> Result:
        """Return the result of a finding's witness, or of the first run if it has none."""
        witness = finding.witness
        about = replace(base, rule=finding.rule, trigger=finding.trigger, witness=witness)
        results = first
        witness = witness if witness and witness.examples else None
        if witness and self._trials and witness.key != (self._first and self._first.key):
            if witness.key not in self._trials.results:
                trial = self._trials.done.get(witness.key)
                why = f"Refused. {trial.crash}" if trial else "These settings do not allow it."
                return replace(about, status="skipped", cause=NOT_OFFERED, message=why)
            results = self._trials.results[witness.key]
        elif errors := [r for r in first if r.status == "error" and not r.link]:
            results = [r for r in first if r.is_finding and r.cause == finding.cause] or errors
        elif witness and not self._trials:
            return replace(about, status="inconclusive", message="Only the first run was made.")
        own = [r for r in results if r.status == "error" or r.rule == finding.rule]
        own.sort(key=lambda r: (r.cause != finding.cause, not r.is_finding, r.status not in RAN))
        if not own:
            return replace(about, status="inconclusive", message="The rule no longer applies.")
        result = _rebased(own[0], about)
        if result.is_finding and result.cause != finding.cause:
            return replace(result, message=f"{GONE}\n{result.message}")
        return (
            replace(result, message="The witness passes.") if result.status == "passed" else result
        )


def _rebased(result: Result, base: Result) -> Result:
    """Return `base` with a case's outcome. The stand-ins are known only once all have run."""
    names = ("status", "cases", "cause", "message", "table", "extent")
    return replace(base, **{name: getattr(result, name) for name in names})


def _kind(finding: Finding) -> tuple[str, str]:
    return finding.rule, finding.violation.cause


def _distinct(findings: Sequence[Finding]) -> list[Finding]:
    """Leave out each finding that another of its cause, with a smaller trigger, accounts for."""
    kept: list[Finding] = []
    for each in sorted(findings, key=lambda finding: len(finding.trigger)):
        alike = (other for other in kept if _kind(other) == _kind(each))
        if not any(other.trigger.items() <= each.trigger.items() for other in alike):
            kept.append(each)
    return kept


def _cut(policy: Policy | None) -> list[str]:
    if not policy:
        return []
    if policy.drops_overlong:  # Only the length of what it keeps was seen, and not its limit.
        return ["long records as under overflow=drop"]
    usual = vars(Policy(loss=policy.loss))
    names = ("max_length", "truncation_mode", "overflow", "keeps_eos")
    how = {name: getattr(policy, name) for name in names if getattr(policy, name) != usual[name]}
    return [f"long records as under {spell(how)}"]
