"""Builds the results of a job: passed, from a violation, from a downstream call, or not run."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from packaging.version import InvalidVersion, Version

from seqcheck.core import known_findings
from seqcheck.core.case import Case, Value
from seqcheck.core.downstream import CALL, RULE, SETTING, DownstreamCall
from seqcheck.core.errors import CannotCheck
from seqcheck.core.known_findings import Known
from seqcheck.core.result import Result
from seqcheck.environments.pins import parse_pins
from seqcheck.rules.contract import call_compatible
from seqcheck.rules.judge import judge
from seqcheck.rules.tally import finding_of
from seqcheck.rules.violation import Violation
from seqcheck.search.findings import Finding
from seqcheck.search.trials import REFUSAL, Runner
from seqcheck.targets.driver import Job

NO_CRASH = "no-crash"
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
        stand_ins=spec.stand_ins,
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
