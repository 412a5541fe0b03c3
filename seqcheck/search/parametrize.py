"""One pytest test for each rule."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

from seqcheck.core.errors import CannotCheck
from seqcheck.core.explain import explain_all, one_line, visible
from seqcheck.core.report import Report
from seqcheck.core.result import NOT_USED
from seqcheck.report import coverage
from seqcheck.rules.rule import all_rules
from seqcheck.search import demands
from seqcheck.search.check import check
from seqcheck.search.session import GivenTarget

_OTHER_KIND = "It does not concern this target."


def parametrize(*targets: Any, **options: Any) -> Any:
    """Give a test the argument `rule`, once for each target and rule. Call it to judge that rule.

        @seqcheck.parametrize(collate)
        def test_collator(rule):
            rule()

    `options` are those of `check`. Each target is checked once, when its first test runs. A rule
    that never applied is skipped, a known finding is an expected failure, and a warning, a stale
    known finding or an unused setting is a pytest warning.
    """
    import pytest

    if not targets:
        raise CannotCheck("parametrize needs a target. With none, pytest would skip the test.")
    options["require"] = demands.known_rules(options.get("require", ()))
    tests = []
    for target in targets:
        report = cache(partial(_checked, target, options))
        name = GivenTarget(target).name.rpartition(":")[2]
        tests += [
            pytest.param(partial(_test_rule, report, rule.id), id=f"{name}-{rule.id}")
            for rule in all_rules()
        ]
    return pytest.mark.parametrize("rule", tests)


def _checked(target: Any, options: dict[str, Any]) -> Report | CannotCheck:
    """Return the report or else the error, so that a cache keeps either."""
    try:
        return check(target, **options)
    except CannotCheck as error:
        return error


def _test_rule(get_report: Callable[[], Report | CannotCheck], rule: str) -> None:
    """End a pytest test as the results of one rule say."""
    __tracebackhide__ = True
    import pytest

    report = get_report()
    if isinstance(report, CannotCheck):
        raise CannotCheck(visible(report))
    if report.exit_code == 2:
        report.raise_for_failures()
    results = tuple(r for r in report.results if r.rule == rule or r.status == "error")
    own = replace(report, results=results)
    warned = [r for r in results if r.status == "warned" and not r.known]
    warned += [r for r in results if r.stale or r.cause == NOT_USED]
    if warned:
        warnings.warn(explain_all(warned), stacklevel=2)
    if own.failures:
        pytest.fail(explain_all(own.failures), pytrace=False)
    if any(r.status == "error" for r in results):
        own.raise_for_failures()
    if known := [r for r in results if r.status == "failed"]:
        pytest.xfail(one_line("; ".join(dict.fromkeys(r.reason or "known" for r in known))))
    if not any(r.status in ("passed", "warned") for r in results):
        why = f"It never applied. {demands.why_never(results[0])}" if results else _OTHER_KIND
        others = (f"Also {gap.line()}" for gap in coverage.blind_spots(report.results))
        pytest.skip(one_line(" ".join([*why.split(), *others])))
