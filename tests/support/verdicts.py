"""Short ways to ask what a report says."""

from pathlib import Path
from types import SimpleNamespace

from seqcheck.search.trials import Trials
from seqcheck.targets import catalogue
from seqcheck.targets.driver import Job

ROOT = Path(__file__).parents[2]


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


def found_in(trainer, case):
    """Each rule and cause that one case shows in a trainer, in this process."""
    driver = catalogue.user_driver(trainer, Job(target="twin"))
    runner = SimpleNamespace(spec=driver.spec, run=lambda case: [driver.observe(case)])
    trial = Trials(runner).of(case)
    assert trial.real, trial.crash
    return {f"{rule}: {v.cause}" for rule, each in trial.verdicts.items() for v in each}
