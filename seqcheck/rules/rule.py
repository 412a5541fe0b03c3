"""What a rule is, and how one is registered."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from inspect import cleandoc
from typing import Any, TypeVar

from seqcheck.core.options import Option
from seqcheck.core.spec import Observes, TargetSpec
from seqcheck.rules.violation import Violation
from seqcheck.trace.batch import Batch
from seqcheck.trace.run import Run

GROUPS = ("batch", "tokens", "ranks", "loader", "model", "contract")


Check = TypeVar("Check", bound=Callable[..., Iterator[Violation]])


@dataclass(frozen=True, kw_only=True)
class Rule:
    id: str
    group: str
    text: str
    """One sentence that says what holds, then a paragraph on why it matters."""
    check: Callable[..., Iterator[Violation]]
    applies: Callable[[Run], bool]
    concerns: Callable[[TargetSpec], bool]
    warning: bool
    neutral: Option | None
    """If set, `check` compares a run with this option against a run without it."""
    on_crash: bool

    @property
    def summary(self) -> str:
        return " ".join(self.text.split("\n\n")[0].split())


RULES: dict[str, Rule] = {}


def always(_: Any) -> bool:
    return True


def rule(
    id: str,
    group: str,
    *,
    applies: Callable[[Run], bool] = always,
    concerns: Callable[[TargetSpec], bool] = always,
    warning: bool = False,
    neutral: Option | None = None,
    on_crash: bool = False,
) -> Callable[[Check], Check]:
    """Register a rule. `concerns` says if a target has it, and `applies` if a run tests it."""

    def register(check: Check) -> Check:
        RULES[id] = Rule(
            id=id,
            group=group,
            text=cleandoc(check.__doc__ or ""),
            check=check,
            applies=applies,
            concerns=concerns,
            warning=warning,
            neutral=neutral,
            on_crash=on_crash,
        )
        return check

    return register


def batch_rule(
    id: str, group: str = "batch", *, when: Callable[[Batch], bool] = always, **details: Any
) -> Callable[[Check], Check]:
    """Register a rule that judges each batch alone, at every stage."""

    def register(check: Check) -> Check:
        def each(run: Run) -> Iterator[Violation]:
            for batch in filter(when, run.batches):
                yield from check(batch)

        each.__doc__ = check.__doc__
        rule(id, group, applies=lambda run: any(map(when, run.batches)), **details)(each)
        return check

    return register


def all_rules() -> list[Rule]:
    return sorted(RULES.values(), key=lambda rule: GROUPS.index(rule.group))


_READS = {
    Observes.BATCHES: "batch tokens",
    Observes.TOKENS: "positions-correct tokens-conserved",
    Observes.BOUNDARIES: "boundaries-consistent extra-keys-irrelevant",
    Observes.SHARDS: "positions-correct ranks",
    Observes.COLLECTIVES: "collectives-match",
    Observes.FIRST_EPOCH: "dp-partition",
    Observes.EPOCHS: "epoch-complete",
    Observes.RERUNS: "order-follows-seed",
    Observes.RESUMING: "resume-is-suffix",
    Observes.LOGITS: "documents-isolated",
    Observes.GRADIENTS: "gradient-matches",
}


def rules_for(spec: TargetSpec) -> list[Rule]:
    groups = {"contract", *(n for seen in spec.observes for n in _READS.get(seen, "").split())}
    names = {option.name for option in spec.options}
    return [
        rule
        for rule in all_rules()
        if (rule.group in groups or rule.id in groups)
        and rule.concerns(spec)
        and (rule.neutral is None or rule.neutral.name in names)
    ]
