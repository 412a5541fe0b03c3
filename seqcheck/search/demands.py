"""What a user can demand beyond no failures: that a rule applied, and that nothing warned."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from seqcheck.core.errors import unknown
from seqcheck.core.report import RAN
from seqcheck.core.result import COMMAND, Result
from seqcheck.rules.rule import RULES

NEVER_APPLIED = "never applied"


def known_rules(names: Iterable[str]) -> tuple[str, ...]:
    """Return the rule ids, each once. Raise `CannotCheck` for an unknown id."""
    rules = (names,) if isinstance(names, str) else tuple(dict.fromkeys(names))
    for rule in rules:
        if rule not in RULES:
            raise unknown("rule", rule, RULES)
    return rules


def apply(results: Sequence[Result], required: Iterable[str], strict: bool) -> tuple[Result, ...]:
    """Return one target's results with `--require` and `--strict` applied."""
    return (*(map(strictly, results) if strict else results), *unmet(results, required))


def unmet(
    results: Sequence[Result], required: Iterable[str], demand: str = "This rule is required"
) -> list[Result]:
    """Return a failure for each required rule that never applied, given one target's results.

    If any result is an error, return none: the rule might have applied in what could not run.
    """
    if not results or any(result.status == "error" for result in results):
        return []
    ran = {result.rule for result in results if result.status in RAN}
    failures = []
    for rule in required:
        if rule in ran:
            continue
        own = [result for result in results if result.rule == rule]
        first = (own or results)[0]
        why = why_never(first) if own or not ran else "It does not concern this target or layout."
        failures.append(
            Result(
                target=first.target,
                rule=rule,
                status="failed",
                layout=first.layout,
                device=first.device,
                versions=first.versions,
                pins=first.pins,
                cell=first.cell,
                cause=NEVER_APPLIED,
                message=f"{demand}, and it never applied.\n{why}".strip(),
            )
        )
    return failures


def why_never(result: Result) -> str:
    """Return why a result's rule never applied: its message, or else what a search needs for it."""
    is_of_search = result.status == "inconclusive" and result.kind != COMMAND
    return result.message or (RULES[result.rule].needs if is_of_search else "")


def strictly(result: Result) -> Result:
    """Return the result as a failure, if it is a warning that is not a known finding."""
    if result.status != "warned" or result.known:
        return result
    message = f"{result.message}\nThis is a warning, which fails because the run is strict."
    return replace(result, status="failed", message=message)
