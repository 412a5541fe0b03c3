"""Decides whether a user can act on what a rule that never applied says it needs."""

import re

from seqcheck.core.case import Values
from seqcheck.core.policy import Policy
from seqcheck.core.spec import TargetSpec
from seqcheck.rules.rule import Rule
from seqcheck.targets import catalogue
from seqcheck.targets.driver import Job

_WAY = re.compile(r"(--set |--layout |Target\(\.\.\., )(\w+)=")


def remedy(rule: Rule, job: Job, spec: TargetSpec, fixed: Values) -> str:
    """Return how to make a rule apply to this job, or an empty string if the user cannot.

    A rule's `needs` is a remedy if it names a setting or an axis that the target takes, and that
    the job was not already given.
    """
    if rule.neutral and rule.neutral.name in job.settings:
        return f"Let {rule.neutral.name} vary, by not setting it."
    named = _WAY.search(rule.needs)
    if not named or named[2] in job.settings:
        return ""
    way, name = named.groups()
    built_in = catalogue.built_ins().get(job.target)
    if way == "--layout ":
        is_open = getattr(job.layout, name) == 1 and (not built_in or name in built_in.axes)
    elif option := spec.by_name.get(name):
        is_open = all(fixed[other] in ok for other, ok in option.needs.items() if other in fixed)
    else:  # A built-in target declares its own policy.
        is_open = not built_in and (way != "--set " or name in vars(Policy()))
    return rule.needs if is_open else ""
