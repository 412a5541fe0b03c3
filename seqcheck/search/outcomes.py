"""Builds the results of a job: passed, from a violation, or not run."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from seqcheck.core.case import Case, Value
from seqcheck.core.errors import SetupFailed, Unsupported
from seqcheck.core.result import Result
from seqcheck.rules.tally import finding_of
from seqcheck.rules.violation import Violation
from seqcheck.search.trials import REFUSAL, UNEXPECTED, Runner
from seqcheck.targets.driver import Job

NO_CRASH = "no-crash"
_UNEXPECTED_REFUSAL = (
    "This release refuses input that seqcheck takes to be valid. If it is right to, accept this as "
    "a known finding."
)


def blank(job: Job, pins: tuple[str, ...], runner: Runner | None = None) -> Result:
    """A passed result, with the fields that all the results of this job share."""
    result = Result(
        target=job.target,
        rule=NO_CRASH,
        status="passed",
        layout=job.layout,
        pins=pins,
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


def of_violation(
    base: Result, rule: str, violation: Violation, witness: Case, trigger: dict[str, Value]
) -> Result:
    """Return the finding for a violation. A refusal is a finding only if it is unexpected."""
    if rule == REFUSAL:
        rule = NO_CRASH
        violation = replace(violation, message=f"{_UNEXPECTED_REFUSAL}\n{violation.message}")
    return finding_of(replace(base, rule=rule, trigger=trigger, witness=witness), violation)


def refused(base: Result, refusal: Violation, witness: Case, trigger: dict[str, Value]) -> Result:
    """Return the result which says that these options were not judged, rightly refused or not."""
    return replace(
        base,
        rule=NO_CRASH,
        status="skipped",
        trigger=trigger,
        witness=witness,
        message=f"Refused. {refusal.message}",
        cause=refusal.cause.removeprefix(UNEXPECTED),
    )


def flaky(result: Result) -> Result:
    note = "It is flaky: the same input does not always show it, or not in a new process."
    return replace(result, flaky=True, message=f"{result.message}\n{note}")


@contextmanager
def unless_set_up_fails(results: list[Result], instead: list[Result]) -> Iterator[None]:
    """If the job cannot run, for a reason other than bad input, add `instead` with that reason."""
    try:
        yield
    except SetupFailed as error:
        results += [replace(result, status="error", message=str(error)) for result in instead]
    except Unsupported as error:
        results += [replace(result, status="skipped", message=str(error)) for result in instead]
