"""Keeps account of the calls by which a driver learns a collator's conventions."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from seqcheck.core.case import Case, Value
from seqcheck.core.observation import Crash, Observation
from seqcheck.core.options import Option
from seqcheck.targets.driver import Job
from seqcheck.targets.target import Target
from seqcheck.targets.user.collator import CollatorDriver

Probe = Callable[[Case, Callable[[], Observation]], Observation]
"""Makes one such call, or answers for it if it has already cost a process."""


class ProbedCollator(CollatorDriver):
    """Its spec names the probes that crashed, so that the search reports them."""

    def __init__(self, target: Target, job: Job, probe: Probe | None) -> None:
        self._through: Probe | None = probe or (lambda _, call: call())
        self._crashes: list[tuple[Case, Crash, bool]] = []
        super().__init__(target, job)
        self._through = None
        fixed, _ = self.spec.fix(job.settings)
        crashed = [
            (self.spec.normalise(case), crash)
            for case, crash, lacked_eos in self._crashes
            # Some probes try input that this collator turns out not to be meant for.
            if (self.adds_eos or not lacked_eos)
            and all(_allowed(option, case, fixed) for option in self.spec.options)
        ]
        self.spec = replace(self.spec, crashed_probes=tuple(crashed))

    def observe(self, case: Case, rank: int = 0) -> Observation:
        if self._through is None:
            return super().observe(case, rank)
        seen = self._through(case, partial(super().observe, case, rank))
        if seen.crash and not seen.crash.refusal:
            self._crashes.append((case, seen.crash, self.adds_eos))
        return seen


def _allowed(option: Option, case: Case, fixed: Mapping[str, Value]) -> bool:
    """Whether the search could have given the option the value that it has in the case."""
    value = case.options.get(option.name, option.default)
    if option.name in fixed:
        return value == fixed[option.name]
    return option.size or value in option.choices
