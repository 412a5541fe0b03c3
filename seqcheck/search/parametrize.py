"""One pytest test for each rule."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache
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
        report = _cached_check(target, options)
        name = GivenTarget(target).name.rpartition(":")[2]
        tests += [
            pytest.param(_test_of_rule(report, rule.id), id=f"{name}-{rule.id}")
            for rule in all_rules()
        ]
    return pytest.mark.parametrize("rule", tests)


def _cached_check(target: Any, options: dict[str, Any]) -> Callable[[], Report | CannotCheck]:
    @cache
    def report() -> Report | CannotCheck:
        try:
            return check(target, **options)
        except CannotCheck as error:
            return error

    return report


def _test_of_rule(get_report: Callable[[], Report | CannotCheck], rule: str) -> Callable[[], None]:
    def test() -> None:
        __tracebackhide__ = True
        import pytest

        report = get_report()
        if isinstance(report, CannotCheck):
            raise CannotCheck(visible(report))
        results = [r for r in report.results if r.rule == rule or r.status == "error"]
        if report.exit_code == 2:
            report.raise_for_failures()
        warned = [r for r in results if r.status == "warned" and not r.known]
        if warned := warned + [r for r in results if r.stale or r.cause == NOT_USED]:
            warnings.warn(explain_all(warned), stacklevel=2)
        if failures := replace(report, results=tuple(results)).failures:
            pytest.fail(explain_all(failures), pytrace=False)
        if any(r.status == "error" for r in results):
            replace(report, results=tuple(results)).raise_for_failures()
        if known := [r for r in results if r.status == "failed"]:
            pytest.xfail(one_line("; ".join(dict.fromkeys(r.reason or "known" for r in known))))
        if not any(r.status in ("passed", "warned") for r in results):
            why = f"It never applied. {results[0].message}" if results else _OTHER_KIND
            pytest.skip(one_line(" ".join([*why.split(), *_other_gaps(report)])))

    return test


def _other_gaps(report: Report) -> list[str]:
    """Return a sentence on the parameters never varied and one on the keys never read."""
    remedies = dict(coverage.remedies(report.results))
    return [
        f"Also {kind}: {', '.join(names)}. {remedies[kind]}"
        for kinds in coverage.gaps(report.results).values()
        for kind, names in kinds.items()
        if kind in remedies
    ]
