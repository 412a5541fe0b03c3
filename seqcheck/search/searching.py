"""One search on a loaded target: replays the known findings, then looks for new ones."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import islice, takewhile

from seqcheck.core.case import Case, Values
from seqcheck.core.errors import CannotCheck
from seqcheck.core.known_findings import Known, same_code
from seqcheck.core.layout import Layout
from seqcheck.core.result import Result
from seqcheck.environments.pins import Pins
from seqcheck.rules.rule import rules_for
from seqcheck.rules.tally import outcome
from seqcheck.rules.violation import Violation
from seqcheck.search import generate, outcomes, repeats, sizes
from seqcheck.search.findings import Finding, Search
from seqcheck.search.remedies import remedy
from seqcheck.search.session import Progress
from seqcheck.search.trials import REFUSAL, UNEXPECTED, Runner, Trials, rule_behind
from seqcheck.targets.driver import Job

MOST_EXAMPLES = 1_000_000
LONGEST_BUDGET = 1_000_000


@dataclass(frozen=True, kw_only=True)
class Request:
    """How to check a target."""

    kind: str | None = None
    settings: Values = field(default_factory=dict)
    points: Sequence[Values] = ({},)
    """More settings. Each set of them is searched in turn, on the same running ranks."""
    layouts: Sequence[Layout] = ()
    pins: Pins = ()
    launcher: str | None = None
    known: Sequence[Known] = ()
    seed: int = 0
    max_examples: int | None = None
    budget: float | None = None
    """Seconds in which to draw cases."""
    is_enough: Callable[[list[Result]], bool] | None = None
    """Whether a search may end with these findings."""

    def __post_init__(self) -> None:
        check_max_examples(self.max_examples)
        if self.budget is not None and not 0 < self.budget <= LONGEST_BUDGET:
            raise CannotCheck(
                f"budget must be over 0 and at most {LONGEST_BUDGET:,} seconds, not {self.budget}."
            )

    def shared_by(self, searches: int) -> "Request":
        """Return the request with its time budget divided among this many searches."""
        return replace(self, budget=self.budget and self.budget / max(searches, 1))


def check_max_examples(number: int | None) -> None:
    if number is not None and number < 1:
        raise CannotCheck(f"max_examples must be at least 1, not {number}.")
    if number is not None and number > MOST_EXAMPLES:
        raise CannotCheck(f"max_examples is {number:,}, and the limit is {MOST_EXAMPLES:,}.")


def search_results(
    runner: Runner,
    job: Job,
    request: Request,
    progress: Progress,
    open_smaller: Callable[[], Runner | None],
) -> list[Result]:
    """Search a loaded target, and return a result for each finding and for each rule without one.

    `open_smaller` may load the target on a layout with fewer ranks, to shrink witnesses on.
    """
    spec = runner.spec
    base = outcomes.blank(job, runner)
    fixed, declared = spec.fix(job.settings)
    if job.kind in spec.inputs.kinds:
        spec = replace(spec, inputs=replace(spec.inputs, kinds=(job.kind,)))
    template = Case(
        examples=(), declared=declared, layout=job.layout, avoid=spec.inputs.reserved_ids
    )
    count = request.max_examples or spec.max_examples
    end = time.monotonic() + (request.budget or math.inf)
    supply = generate.Cases(spec, template, fixed, count, request.seed)
    cases = list[Case]()
    pairs = supply.pairs
    noted = 0
    label = job.target + (f" on {job.layout}" if job.layout.world_size > 1 else "")

    def step(doing: str) -> None:
        progress(f"{label}{doing}", len(cases), max(count, len(cases) + 1))

    def has_enough() -> bool:
        if not request.is_enough:
            return False
        broken = [finding for finding in search.distinct() if finding.rule != REFUSAL]
        return request.is_enough([_as_found(base, finding) for finding in broken])

    def is_over() -> bool:
        return bool(cases and time.monotonic() > end) or has_enough()

    def examine_until(most: int, *, while_open: bool = False) -> None:
        """Examine drawn cases up to `most` in all, or only while some pair is open."""
        nonlocal noted
        while not is_over():
            coming = supply.next_round(most - len(cases), while_open=while_open)
            if not coming:
                return
            search.trials.expect(coming)
            for case in takewhile(lambda _: not is_over(), coming):
                step("")
                search.examine(case)
                cases.append(case)
            done = search.trials.done
            for trial in islice(reversed(done.values()), len(done) - noted):
                if trial.real:
                    pairs.cover(trial.case)
            noted = len(done)

    @cache
    def on_fewer_ranks() -> Trials | None:
        small = open_smaller()
        return Trials(small, fixed) if small else None

    rules = rules_for(spec)
    search = Search(Trials(runner, fixed, rules), fixed, step, on_fewer_ranks)
    stale = list(_replay_known(search, request.known, base))
    examine_until(count)
    if not spec.needs_ranks:
        examine_until(request.max_examples or 2 * count, while_open=True)
    if not has_enough():
        sizes.OtherSizes(search, end).examine(cases, request.seed)
    if request.budget:
        examine_until(request.max_examples or MOST_EXAMPLES)
    for case, _ in spec.crashed_probes:
        search.examine(case)
    repeats.add_grown(search)

    # Only now is it known where the tensors were, and which stand-ins were called.
    base = replace(outcomes.blank(job, runner), pairs=pairs.counts if pairs.counts[1] else None)
    base = outcomes.with_blind_spots(base, search)
    findings = search.distinct()
    has_run = any(search.checked.values())  # If not, no other setting would make a rule apply.
    results = []
    for rule in rules:
        counted = replace(base, rule=rule.id, cases=search.applied[rule.id])
        found = [_result(counted, search, f) for f in findings if f.rule == rule.id]
        results += outcome(counted, found, remedy(rule, job, spec, fixed) if has_run else "")
    for refusal in (finding for finding in findings if finding.rule == REFUSAL):
        # These options were not judged, whether they were rightly refused or not.
        results.append(
            replace(
                outcomes.about(base, refusal),
                rule=outcomes.NO_CRASH,
                status="skipped",
                message=f"Refused. {refusal.violation.message}",
                cause=refusal.violation.cause.removeprefix(UNEXPECTED),
            )
        )
        if refusal.violation.cause.startswith(UNEXPECTED):
            results.append(_result(base, search, refusal))
    return [
        *stale,
        *results,
        *outcomes.unused_settings(base, search, declared),
        *outcomes.left_out(base, search),
        *outcomes.too_few_cases(base, search, cases),
    ]


def _as_found(base: Result, finding: Finding) -> Result:
    return outcomes.of_violation(outcomes.about(base, finding), finding.violation)


def _result(base: Result, search: Search, finding: Finding) -> Result:
    """Return a finding's result, marked as known, flaky or grown."""
    result = _as_found(base, finding)
    if finding.known:
        return replace(result, known=True, reason=finding.known.reason)
    if repeats.is_flaky(search, finding):
        return outcomes.flaky(result)
    if finding.grown:
        result = result.as_grown("It did not show on this input when it was accepted.")
    return replace(result, passed_cases=repeats.passed_cases(search, finding))


def _replay_known(search: Search, known: Iterable[Known], base: Result) -> Iterator[Result]:
    """Run the witness of each known finding, and add those that still show to the search.

    Yield a result for each stale entry.
    """
    for entry in known:
        # The witness may have been moved to fewer ranks. It also fails on the entry's own layout.
        witness = replace(entry.witness, layout=entry.layout)
        if (
            not entry.is_about(base)
            or entry.layout != base.layout
            or search.spec.lacks(witness)
            or _under_other_settings(search, entry, witness)
        ):
            continue
        trial = search.trials.of(witness)
        rule = rule_behind(entry.rule, entry.cause)
        shown = [v for v in trial.violations(rule) if entry.cause in ("", v.cause)]
        if shown or entry.flaky:
            violation = shown[0] if shown else Violation(entry.cause, "It did not show this time.")
            search.findings.append(Finding(rule, witness, violation, entry.trigger, entry))
            search.applied[rule] += 1
        # Another `Target` over the same function may well lack the fault.
        elif not trial.crash and same_code(entry.target, base.target):
            yield entry.as_stale(replace(base, cases=1, witness=witness))


def _under_other_settings(search: Search, entry: Known, witness: Case) -> bool:
    """True if the entry was accepted under settings that this search does not have.

    An entry stands for its trigger, and for the values of the options that no search varies.
    """
    values = search.spec.values(witness)
    return any(
        values[option.name] != search.fixed.get(option.name, option.default)
        for option in search.spec.options
        if len(option.choices) == 1
        or (option.name in search.fixed and option.name in entry.trigger and not option.size)
    )
