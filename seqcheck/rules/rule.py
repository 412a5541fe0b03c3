"""The registry of rules, which the search, the guard and preflight all use.

A rule is one or more checks. The type of a check's parameter says which evidence it needs, and the
check runs wherever that evidence exists. docs/architecture.md lists the kinds of evidence.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from inspect import cleandoc, signature
from typing import Any, Literal, get_args

from seqcheck.core.options import Option
from seqcheck.core.spec import Observes, TargetSpec
from seqcheck.core.step import Step
from seqcheck.rules.violation import Violations

Group = Literal["batch", "tokens", "chat", "rollouts", "ranks", "loader", "model", "contract"]
GROUPS = get_args(Group)
Function = Callable[[Any], Violations]
Condition = Callable[[Any], object]


def always(_: Any) -> bool:
    return True


@dataclass(frozen=True)
class Check:
    function: Function
    evidence: type
    when: Condition
    """Whether a piece of evidence puts the rule to the test. Only then does it count as a case."""
    can_pass: bool
    """If false, finding nothing does not show that the rule holds, and counts as no case."""


@dataclass
class Rule:
    """As a decorator, it registers itself, with the function as its first check."""

    id: str
    group: Group
    _: KW_ONLY
    when: Condition = always
    """The first check's condition."""
    needs: str = ""
    """What a search needs for it to apply. It is a remedy if it names a setting or a layout."""
    reads: Observes = Observes.BATCHES
    """The search applies it to each target that observes any of these, unless `concerns` says no.
    For a rule about a `Step`, the default stands for a model's output."""
    concerns: Callable[[TargetSpec], bool] = always
    warning: bool = False
    neutral: Option | None = None
    """It is given a `Comparison` of a run with this option and a run without."""
    text: str = ""
    """The function's docstring: a sentence that says what holds, then why it matters."""
    checks: list[Check] = field(default_factory=list)

    def __call__(self, function: Function) -> "Rule":
        if self.id in RULES or self.group not in GROUPS or not function.__doc__:
            raise ValueError(
                f"{self.id} needs an id of its own, a docstring, and a group of: "
                f"{', '.join(GROUPS)}."
            )
        self.text = cleandoc(function.__doc__)
        self.also(when=self.when)(function)
        if self.checks[0].evidence is Step and self.reads == Observes.BATCHES:
            self.reads = Observes.MODEL
        RULES[self.id] = self
        return self

    @property
    def summary(self) -> str:
        return " ".join(self.text.split("\n\n")[0].split())

    def also(
        self, *, when: Condition = always, can_pass: bool = True
    ) -> Callable[[Function], Function]:
        """Add a check: of another way in which the rule can break, or on other evidence."""

        def add(function: Function) -> Function:
            (parameter,) = signature(function, eval_str=True).parameters.values()
            if parameter.annotation is parameter.empty:
                raise TypeError(f"Annotate {function.__name__} with its evidence: `batch: Batch`.")
            self.checks.append(Check(function, parameter.annotation, when, can_pass))
            return function

        return add


rule = Rule
"""The name under which it is used as a decorator."""
RULES: dict[str, Rule] = {}


def all_rules() -> list[Rule]:
    return sorted(RULES.values(), key=lambda rule: (GROUPS.index(rule.group), rule.id))


def rules_for(spec: TargetSpec) -> list[Rule]:
    names = {option.name for option in spec.options}
    return [
        rule
        for rule in all_rules()
        if rule.reads & spec.observes
        and rule.concerns(spec)
        and (rule.neutral is None or rule.neutral.name in names)
    ]
