"""Runs cases on a target and judges them, each only once."""

from dataclasses import dataclass, field, replace
from typing import Protocol

from seqcheck.core.case import Case
from seqcheck.core.observation import Observation
from seqcheck.core.spec import TargetSpec
from seqcheck.rules.judge import Verdicts, judge
from seqcheck.rules.rule import Rule
from seqcheck.rules.violation import Violation
from seqcheck.trace.run import Comparison, Run

REFUSAL = "refusal"
"""Takes the place of a rule's id where the target refused the case."""


class Runner(Protocol):
    @property
    def spec(self) -> TargetSpec: ...
    @property
    def launcher(self) -> str | None: ...
    @property
    def backend(self) -> str | None: ...
    @property
    def device(self) -> str: ...
    def run(self, case: Case) -> list[Observation]: ...
    def stop(self) -> object: ...


@dataclass
class Trial:
    case: Case
    verdicts: Verdicts
    dense: bool = False
    """Some tensor grew with the square of the length."""
    crash: str | None = None
    error: str = ""
    """The type of the exception, if it raised one."""
    refusal: list[Violation] = field(default_factory=list)

    def violations(self, rule: str) -> list[Violation]:
        return self.refusal if rule == REFUSAL else self.verdicts.get(rule, [])


class Trials:
    def __init__(self, runner: Runner, rules: list[Rule], fixed: frozenset[str]) -> None:
        self.runner, self.rules = runner, rules
        self.neutral = {
            r.neutral.name: r for r in rules if r.neutral and r.neutral.name not in fixed
        }
        self.done: dict[str, Trial] = {}
        self.runs = 0
        self._recent: dict[str, Run] = {}

    def of(self, case: Case) -> Trial:
        """The case is judged without its neutral options, and then with each of them in turn."""
        key = case.key
        if key not in self.done:
            self.done[key] = self._judge(case)
        return self.done[key]

    def _judge(self, case: Case) -> Trial:
        varied = [name for name in case.options if name in self.neutral]
        plain = case.without(*varied)
        if len(varied) > 1:
            parts = [self.of(plain.with_options({name: case.options[name]})) for name in varied]
            return replace(
                parts[0], case=case, verdicts={k: v for p in parts for k, v in p.verdicts.items()}
            )
        if varied:
            base, rule = self.of(plain), self.neutral[varied[0]]
            if base.crash:
                return replace(base, case=case)
            run = self._run(plain)
            variant = self._run(case)
            found = self._softened(judge([Comparison(run, variant)], [rule])[rule.id], run)
            error = variant.crash.error if variant.crash else ""
            return replace(base, case=case, error=error, verdicts=base.verdicts | {rule.id: found})
        run = self._run(case)
        verdicts = {id: self._softened(found, run) for id, found in judge(run, self.rules).items()}
        trial = Trial(case, verdicts)
        if crash := run.crash:
            trial.crash, trial.error = crash.message, crash.error
            trial.refusal = (
                [Violation(crash.cause, crash.message, warning=True)] if crash.refusal else []
            )
        else:
            trial.dense = any(
                a.ndim > 2
                for seen in run.observations
                for s in seen.collated
                for a in s.arrays.values()
            )
        return trial

    def _run(self, case: Case) -> Run:
        """Traces are large, so only the latest few are kept."""
        key = case.key
        if key not in self._recent:
            self.runs += 1
            if len(self._recent) > 8:
                del self._recent[next(iter(self._recent))]
            self._recent[key] = Run(case, self.runner.run(case))
        return self._recent[key]

    def _softened(self, violations: list[Violation], run: Run) -> list[Violation]:
        """A violation on empty or unusual input only warns. A real fault shows in other cases."""
        unusual = any(o.unusual and o.name in run.case.options for o in self.runner.spec.options)
        if violations and (unusual or run.is_empty):
            return [replace(violation, warning=True) for violation in violations]
        return violations
