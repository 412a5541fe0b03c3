"""Results for the calls that downstream code makes into a target's library. They need no search."""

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
from seqcheck.search import outcomes


def judge_calls(
    base: Result, calls: Sequence[DownstreamCall], known: Iterable[Known] = ()
) -> list[Result]:
    """One result for each form of call."""
    needed = _made_by(base.settings[SETTING], calls) if calls and SETTING in base.settings else []
    results = []
    for call in calls:
        trigger: dict[str, Value] = {CALL: call.name}
        witness = Case(examples=(), options=trigger, layout=base.layout)
        result = replace(
            base, rule=RULE, cases=1, trigger=trigger, witness=witness, message=f"{call} binds."
        )
        for violation in judge([call], [call_compatible])[RULE]:
            violation = replace(violation, warning=call not in needed)
            result = outcomes.of_violation(result, RULE, violation, witness, trigger)
        results.append(result)
    return known_findings.marked(results, known)


def _made_by(release: Value, calls: Sequence[DownstreamCall]) -> list[DownstreamCall]:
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
