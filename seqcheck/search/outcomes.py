"""Builds the results of a job: its passes and findings, and what its search did not cover."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from packaging.version import InvalidVersion, Version

from seqcheck.core import known_findings
from seqcheck.core.case import Case, Value, Values
from seqcheck.core.downstream import CALL, RULE, SETTING, DownstreamCall
from seqcheck.core.errors import CannotCheck
from seqcheck.core.fields import IMAGE_KEYS, unnamed
from seqcheck.core.known_findings import Known
from seqcheck.core.result import NOT_USED, Result
from seqcheck.environments.pins import parse_pins
from seqcheck.rules.contract import call_compatible
from seqcheck.rules.judge import judge
from seqcheck.rules.tally import finding_of
from seqcheck.rules.violation import Violation
from seqcheck.search.findings import Finding, Search
from seqcheck.search.trials import REFUSAL, UNEXPECTED, Runner
from seqcheck.targets.driver import Job

NO_CRASH = "no-crash"
TOO_FEW = "too few cases"
LEFT_OUT = "left out"
_NEED_A_LIMIT = ("truncation_mode", "overflow", "keeps_eos", "pads_only")
_UNEXPECTED_REFUSAL = (
    "This release refuses input that seqcheck takes to be valid. If it is right to, accept this as "
    "a known finding."
)


def blank(job: Job, runner: Runner | None = None) -> Result:
    """Return a passed result, with the fields that all the results of this job share."""
    result = Result(
        target=job.target,
        rule=NO_CRASH,
        status="passed",
        layout=job.layout,
        pins=job.pins,
        kind=job.kind,
        settings=job.settings,
    )
    if runner is None:
        return result
    spec = runner.spec
    return replace(
        result,
        launcher=runner.launcher,
        backend=runner.backend,
        device=runner.device,
        versions=spec.versions,
        stand_ins=runner.stand_ins,
        definition=spec.definition,
        readings=spec.readings,
    )


def about(base: Result, finding: Finding | Result) -> Result:
    """Return `base` with the finding's rule, trigger and witness."""
    return replace(base, rule=finding.rule, trigger=finding.trigger, witness=finding.witness)


def of_violation(base: Result, violation: Violation) -> Result:
    """Return the finding for a violation. An unexpected refusal is filed under `no-crash`."""
    if base.rule == REFUSAL:
        base = replace(base, rule=NO_CRASH)
        violation = replace(violation, message=f"{_UNEXPECTED_REFUSAL}\n{violation.message}")
    return finding_of(base, violation)


def flaky(result: Result) -> Result:
    """Return the result, marked as a finding that does not always show."""
    note = "It is flaky: the same input does not always show it, or not in a new process."
    return replace(result, flaky=True, message=f"{result.message}\n{note}")


def judge_calls(
    base: Result, calls: Sequence[DownstreamCall], known: Iterable[Known] = ()
) -> list[Result]:
    """Return a result for each call that downstream code makes into the target's library.

    A call that does not bind only warns, unless the user has named the release that makes it.
    """
    needed = _made_by(base.settings[SETTING], calls) if calls and SETTING in base.settings else []
    results = []
    for call in calls:
        witness = Case(examples=(), options={CALL: call.name}, layout=base.layout)
        result = replace(
            base,
            rule=RULE,
            cases=1,
            trigger=witness.options,
            witness=witness,
            message=f"{call} binds.",
        )
        for violation in judge([call], [call_compatible])[RULE]:
            result = finding_of(result, replace(violation, warning=call not in needed))
        results.append(result)
    return known_findings.marked(results, known)


def _made_by(release: Value, calls: Sequence[DownstreamCall]) -> list[DownstreamCall]:
    """Return the calls that the release in `--set downstream=PKG==VERSION` makes."""
    try:
        package, _, version = parse_pins([str(release)])[0].partition("==")
        made = [call for call in calls if call.is_made_by(package, Version(version))]
    except (CannotCheck, InvalidVersion):
        raise CannotCheck(
            f"Cannot set {SETTING}={release}. Name a release: "
            f"--set {SETTING}={calls[-1].package}=={calls[-1].last}."
        ) from None
    if not made:
        raise CannotCheck(
            f"No call of {release} is recorded, only those of "
            f"{'; '.join(call.name for call in calls)}. "
            f"Read its source instead: seqcheck calls {release} --against PKG==VERSION."
        )
    return made


def with_blind_spots(base: Result, search: Search) -> Result:
    """Return `base` with the parameters never varied, and the keys and config fields never read."""
    # An option whose only choice is None names a key or a file, and is no parameter.
    unvaried = [
        option.name
        for option in search.spec.options
        if option.open
        and len(set(option.choices)) == 1
        and option.default is not None
        and not option.neutral
        and option.name not in {*search.fixed, *search.spec.unclassified}
    ]
    unread = [key for key in unnamed(search.trials.keys) if key not in ("label", *IMAGE_KEYS)]
    unknown = tuple(name for name in search.spec.unclassified if name not in search.fixed)
    return replace(base, unvaried=tuple(unvaried), unread=tuple(unread), unclassified=unknown)


def unused_settings(base: Result, search: Search, declared: Values) -> Iterator[Result]:
    """Yield a skipped result for each setting of the user's that had no effect."""
    spec = search.spec
    trials = search.trials
    used = {name for trial in trials.done.values() for name in trial.case.options}
    reasons = {}
    for option in spec.changed(search.fixed):
        if option.name not in used:
            needs = (f"{name}={' or '.join(map(str, ok))}" for name, ok in option.needs.items())
            setting = f"{option.name}={search.fixed[option.name]}"
            reasons[setting] = f"here it needs {', and '.join(needs)}"
    if any(not trial.crash for trial in trials.done.values()):
        for name, value in declared.items():
            if name not in trials.obeyed:
                reasons[f"{name}={value}"] = "this target sets that policy itself"
            elif name in _NEED_A_LIMIT and not trials.had_limit:
                reasons[f"{name}={value}"] = "it needs a limit, --set max_length=N"
    if base.kind and ":" not in base.target and base.kind not in spec.inputs.kinds:
        reasons[f"--kind {base.kind}"] = (
            f"this target takes {' or '.join(set(spec.inputs.kinds))} rows"
        )
    for setting, reason in sorted(reasons.items()):
        message = f"{setting} was not used: {reason}."
        yield replace(base, status="skipped", cause=NOT_USED, message=message)


def left_out(base: Result, search: Search) -> Iterator[Result]:
    """Yield a skipped result that counts the conversations which a chat template raised on."""
    trials = [search.trials.done[key] for key in search.checked]
    errors = Counter(error for trial in trials for error in trial.stopped)
    if errors:
        given = sum(len(trial.case.examples) for trial in trials if not trial.crash)
        lines = [
            f"{errors.total():,} of {given:,} conversations were not judged, since the template "
            "raised on them. A job would stop there too.",
            *(f"{count:,} with {error}" for error, count in errors.most_common(5)),
        ]
        yield replace(base, status="skipped", cause=LEFT_OUT, message="\n".join(lines))


def too_few_cases(base: Result, search: Search, drawn: Sequence[Case]) -> Iterator[Result]:
    """Yield an error if too few of the drawn cases were really checked.

    There is no error if the target rightly refused every case, which is a skip, or if there is a
    new failure, which has an exit code of its own.
    """
    done = search.trials.done
    is_skipped = all(REFUSAL in trial.verdicts for trial in done.values()) and not any(
        finding.violation.cause.startswith(UNEXPECTED) for finding in search.findings
    )
    if is_skipped or any(
        not (finding.known or finding.violation.warning) for finding in search.findings
    ):
        return
    cases = [case for case in drawn if not case.has_empty_rows]
    unchecked = [case for case in cases if not search.checked.get(case.key)]
    stopped = [case for case in unchecked if case.key not in done or done[case.key].crash]
    if len(unchecked) == len(cases) or 2 * len(stopped) > len(cases):
        message = (
            f"Only {len(cases) - len(unchecked)} of {len(cases)} cases were really checked. "
            f"{len(stopped)} were refused, or stopped at a known crash or hang, and in "
            f"{len(unchecked) - len(stopped)} no more than one token came through. "
            "Use --set to fix options that the target can run."
        )
        yield replace(base, status="error", cause=TOO_FEW, message=message)
