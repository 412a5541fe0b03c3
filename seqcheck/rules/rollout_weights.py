"""Rules on what each completion weighs: its advantage, over the loss's divisor.

Only their product can be read off a gradient. So a wrong weight is put down to the divisor if
another usual divisor, or one factor for each micro-batch, explains it, and else to the advantage.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from seqcheck.core.result import Line
from seqcheck.core.rollouts import ESTIMATE, Rollouts, Sample, ScoredRow
from seqcheck.core.spec import Observes
from seqcheck.rules.batch_fields import fields_aligned
from seqcheck.rules.model import gradient_matches
from seqcheck.rules.rollout_tokens import NOTHING, in_row, whole_rows
from seqcheck.rules.rule import rule
from seqcheck.rules.training_splits import split_irrelevant
from seqcheck.rules.violation import Violation, first
from seqcheck.trace.run import Comparison

TOLERANCE = 3e-3
_DIVIDES_BY = {
    "token": "the sampled tokens of the whole step",
    "sequence": "each completion's length, and the step's completions",
    "constant": "the longest that a completion may be, and the step's completions",
    "micro_batch": "each micro-batch's sampled tokens, and the micro-batches",
    "completion": "the step's completions",
    ESTIMATE: "an even share of the generation batch's tokens",
}


class Weighed(NamedTuple):
    row: ScoredRow
    sample: Sample
    weight: float
    """Of each of its sampled tokens."""

    def due(self, divisor: str) -> float:
        return self.sample.advantage * self.row.shares[divisor]


def _close(one: object, other: object) -> bool:
    return bool(np.allclose(one, other, rtol=TOLERANCE, atol=10 * NOTHING))  # type: ignore[arg-type]


def _steps(rollouts: Rollouts) -> list[list[Weighed]]:
    """The steps in which every row is whole, and weighs just its sampled tokens, all alike."""
    found, sound = defaultdict(list), defaultdict[int, int](int)
    for row, sample, due in whole_rows(rollouts) if rollouts.divisor else ():
        weights = row.weights[due]
        sound[row.step] += _close(weights, weights[:1]) and _close(row.weights[~due], 0)
        if due.any():
            found[row.step].append(Weighed(row, sample, float(weights.mean())))
    counts = np.bincount([row.step for row in rollouts.rows])
    return [rows for step, rows in found.items() if sound[step] == counts[step]]


@fields_aligned.also(when=lambda rollouts: rollouts.divisor and rollouts.has_advantages)
def _ratios_are_one(rollouts: Rollouts) -> Iterator[Violation]:
    for row, sample, due in whole_rows(rollouts):
        live = due & (np.abs(row.weights) > NOTHING)
        usual = np.median(row.weights[live]) if live.any() else 0
        for cell in first(live & ~np.isclose(row.weights, usual, TOLERANCE, 10 * NOTHING)):
            message = (
                f"The tokens of {sample.name} weigh unequally, though the policy has not changed. "
                "Its old or reference log-probabilities are not those of its tokens."
            )
            yield in_row(rollouts, row, cell, "log-probabilities misplaced", message)


def _fitting(step: list[Weighed]) -> list[str]:
    """The usual divisors that give the step's weights."""
    weights = [each.weight for each in step]
    return [d for d in step[0].row.shares if _close(weights, [each.due(d) for each in step])]


def _is_of_the_divisor(rollouts: Rollouts, step: list[Weighed]) -> bool:
    assert rollouts.divisor
    factors = defaultdict(list)
    for each in step:
        if abs(due := each.due(rollouts.divisor)) > 10 * NOTHING:
            factors[each.row.batch].append(each.weight / due)
        elif not _close(each.weight, 0):
            return False
    is_even = all(own[0] > 0 and _close(own, own[0]) for own in factors.values())
    return is_even or bool(_fitting(step)) or not rollouts.has_advantages


def _table(step: list[Weighed], divisor: str) -> tuple[Line, ...]:
    wrong = [each for each in step if not _close(each.weight, each.due(divisor))]
    shown = sorted(
        (wrong[:4] + [e for e in step if not any(e is w for w in wrong[:4])])[:6],
        key=lambda e: e.row.batch,
    )
    marks = tuple(at for at, each in enumerate(shown) if any(each is w for w in wrong))
    columns = {
        "completion": [each.sample.name.removeprefix("completion ") for each in shown],
        "micro-batch": [str(each.row.batch + 1) for each in shown],
        "tokens": [str(sum(each.sample.sampled)) for each in shown],
        "advantage": [f"{each.sample.advantage:.3g}" for each in shown],
        "each weighs": [f"{each.weight:.3g}" for each in shown],
    }
    due = Line(label="expected", cells=tuple(f"{e.due(divisor):.3g}" for e in shown), marks=marks)
    return (*(Line(label=label, cells=tuple(cells)) for label, cells in columns.items()), due)


@gradient_matches.also(when=_steps)
def _divided_as_documented(rollouts: Rollouts) -> Iterator[Violation]:
    divisor = str(rollouts.divisor)
    for step in _steps(rollouts):
        fitting, number = _fitting(step), step[0].row.step + 1
        if divisor in fitting or not _is_of_the_divisor(rollouts, step):
            continue
        factors = [e.weight / e.due(divisor) for e in step if abs(e.due(divisor)) > 10 * NOTHING]
        message = f"In step {number}, the loss should divide by {_DIVIDES_BY[divisor]}."
        cause = "rescaled" if _close(factors, factors[0]) else "misweighted"
        if cause == "rescaled":
            message += f" Its weights are {factors[0]:.3g} times what that gives."
        # The estimate is right on average, over the steps of a generation batch.
        only_warns = divisor == "token" and ESTIMATE in fitting
        if only_warns or (fitting and cause != "rescaled"):
            message += f" It divides by {_DIVIDES_BY[ESTIMATE if only_warns else fitting[0]]}."
        cause = "estimated divisor" if only_warns else cause
        yield Violation(cause, message, _table(step, divisor), only_warns).placed(step=number)


@rule(
    "advantage-own",
    "rollouts",
    needs="It needs completions with rewards, in rows that are otherwise right.",
    reads=Observes.ROLLOUTS,
    concerns=lambda spec: Observes.ADVANTAGES in spec.observes,
    when=lambda rollouts: rollouts.has_advantages and (rollouts.wrong_rewards or _steps(rollouts)),
)
def advantage_own(rollouts: Rollouts) -> Iterator[Violation]:
    """Each completion gets its own reward, and its own group's advantage, across ranks too.

    Rewards are gathered, grouped by position and dealt out again. One that lands on another
    completion trains the model on noise, while the logged rewards look as they should.
    """
    yield from (Violation("reward", message) for message in rollouts.wrong_rewards[:1])
    for step in _steps(rollouts):
        divisor = str(rollouts.divisor)
        if _is_of_the_divisor(rollouts, step):
            continue
        each = next(each for each in step if not _close(each.weight, each.due(divisor)))
        given = each.weight / each.row.shares[divisor]
        owners = [s.name for s in rollouts.samples if given and _close(given, s.advantage)]
        message = (
            f"In step {each.row.step + 1}, {each.sample.name} is trained with an advantage of "
            f"{given:.3g}, and its group gives it {each.sample.advantage:.3g}."
        )
        message += f" That is the advantage of {owners[0]}." if owners else ""
        violation = Violation("another's" if owners else "other", message, _table(step, divisor))
        yield violation.placed(step=each.row.step + 1)


@advantage_own.also(when=lambda rollouts: any("advantages" in r.values for r in rollouts.rows))
def _advantages_stay_with_their_rows(rollouts: Rollouts) -> Iterator[Violation]:
    for row, sample, due in whole_rows(rollouts):
        found = row.values.get("advantages", np.full(len(due), sample.advantage))
        for cell in first(due & ~np.isclose(found, sample.advantage, TOLERANCE)):
            message = (
                f"{rollouts.name(row.tokens[cell])} has the advantage {found[cell]:.4g}, and that "
                f"of {sample.name} is {sample.advantage:.4g}."
            )
            spelt = [f"{value:.4g}" for value in found]
            yield in_row(rollouts, row, cell, "another's", message, {"advantage": spelt})


def _first_steps(runs: Comparison) -> list[list[Weighed]]:
    """The first step of both runs, in one order, if both hold the same completions."""
    both = [run.observations[0].rollouts for run in (runs.base, runs.variant)]
    firsts = [step for each in both if each for step in _steps(each) if step[0].row.step == 0]
    if len(firsts) < 2 or both[0] is None or both[0].divisor == "micro_batch":
        return []
    firsts = [sorted(step, key=lambda e: (e.sample.prompt, e.sample.tokens)) for step in firsts]
    held = ([(e.sample.prompt, e.sample.tokens, e.sample.advantage) for e in s] for s in firsts)
    return firsts if next(held) == next(held) else []


@split_irrelevant.also(when=_first_steps)
def _one_batch_weighs_the_same(runs: Comparison) -> Iterator[Violation]:
    for split, whole in zip(*_first_steps(runs), strict=True):
        if not _close(split.weight, whole.weight):
            message = (
                f"In step 1, each token of {split.sample.name} weighs {split.weight:.3g} with "
                f"accumulation, and {whole.weight:.3g} when the same completions are one batch."
            )
            yield Violation("differs", message).placed(step=1)
            return
