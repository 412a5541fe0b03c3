"""The registry of rules, which the search, the guard and preflight all use.

A rule is one or more checks. The type of a check's parameter says which evidence it needs, and the
check runs wherever that evidence exists. docs/architecture.md lists the kinds of evidence.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from inspect import cleandoc, signature
from typing import Any, Literal, get_args

from seqcheck.core.options import Option
from seqcheck.core.spec import Observes, TargetSpec
from seqcheck.core.step import Step
from seqcheck.rules.violation import Violation

Group = Literal["batch", "tokens", "chat", "rollouts", "ranks", "loader", "model", "contract"]
Function = Callable[[Any], Iterator[Violation]]
Condition = Callable[[Any], object]


def always(_: Any) -> bool:
    return True


@dataclass(frozen=True)
class Check:
    function: Function
    evidence: type
    when: Condition
    """Whether a piece of evidence puts the rule to the test. Only then does it count as a case."""


@dataclass(frozen=True, kw_only=True)
class Rule:
    id: str
    group: Group
    text: str
    """One sentence that says what holds, then a paragraph on why it matters."""
    needs: str
    """For a search in which it never applied: how to make it."""
    reads: Observes
    concerns: Callable[[TargetSpec], bool]
    warning: bool
    neutral: Option | None
    checks: list[Check] = field(default_factory=list)

    @property
    def summary(self) -> str:
        return " ".join(self.text.split("\n\n")[0].split())

    def also(self, *, when: Condition = always) -> Callable[[Function], Function]:
        """Add a check: of another way in which the rule can break, or on other evidence."""

        def add(function: Function) -> Function:
            self.checks.append(Check(function, _evidence_of(function), when))
            return function

        return add


def _evidence_of(function: Function) -> type:
    (parameter,) = signature(function, eval_str=True).parameters.values()
    if parameter.annotation is parameter.empty:
        raise TypeError(f"Annotate {function.__name__} with its evidence: `batch: Batch`.")
    evidence: type = parameter.annotation
    return evidence


RULES: dict[str, Rule] = {}


def rule(
    id: str,
    group: Group,
    *,
    when: Condition = always,
    needs: str = "",
    reads: Observes | None = None,
    concerns: Callable[[TargetSpec], bool] = always,
    warning: bool = False,
    neutral: Option | None = None,
) -> Callable[[Function], Rule]:
    """Register a rule, with the function as its first check and its docstring as its text.

    The search applies it to each target that observes any of `reads`, unless `concerns` says no.
    By default that is a model's output for a rule about a `Step`, and otherwise batches.
    With `neutral`, it is given a `Comparison` of a run with that option and a run without.
    """

    def register(function: Function) -> Rule:
        if id in RULES or group not in get_args(Group) or not function.__doc__:
            groups = ", ".join(get_args(Group))
            raise ValueError(f"{id} needs an id of its own, a docstring, and a group of: {groups}.")
        usual = Observes.MODEL if _evidence_of(function) is Step else Observes.BATCHES
        RULES[id] = Rule(
            id=id,
            group=group,
            text=cleandoc(function.__doc__),
            needs=needs or (f"Let {neutral.name} vary: use fewer --set." if neutral else ""),
            reads=usual if reads is None else reads,
            concerns=concerns,
            warning=warning,
            neutral=neutral,
        )
        RULES[id].also(when=when)(function)
        return RULES[id]

    return register


def all_rules() -> list[Rule]:
    return sorted(RULES.values(), key=lambda rule: (get_args(Group).index(rule.group), rule.id))


def rules_for(spec: TargetSpec) -> list[Rule]:
    names = {option.name for option in spec.options}
    return [
        rule
        for rule in all_rules()
        if rule.reads & spec.observes
        and rule.concerns(spec)
        and (rule.neutral is None or rule.neutral.name in names)
    ]
