"""Short ways to ask what a report says."""

from pathlib import Path

ROOT = Path(__file__).parents[1]


def rules(report, status):
    return {result.rule for result in report.results if result.status == status}


def finding(report, rule):
    found = [result for result in report.results if result.rule == rule and result.is_finding]
    assert found, f"no finding of {rule}; failed: {rules(report, 'failed')}"
    return found[0]


def assert_clean(report, may_warn=()):
    report.raise_for_failures()
    warnings = [r for r in report.results if r.status == "warned" and r.rule not in may_warn]
    assert [(r.rule, r.message, r.witness) for r in warnings] == []
