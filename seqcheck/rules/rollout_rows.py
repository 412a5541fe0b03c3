"""What several rules need of rollouts: the rows that are whole, their weights, and their tables."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from seqcheck.core.observation import Array
from seqcheck.core.result import Line
from seqcheck.core.rollouts import Rollouts, Sample, ScoredRow
from seqcheck.rules.violation import Violation
from seqcheck.trace.table import window

NOTHING = 1e-6
"""A smaller weight is rounding."""


def in_row(
    rollouts: Rollouts,
    row: ScoredRow,
    cell: int,
    cause: str,
    message: str,
    lines: Mapping[str, Sequence[str]] | None = None,
) -> Violation:
    shown = window(len(row.tokens), cell)
    columns = {
        "token": [rollouts.name(token) for token in row.tokens],
        "mask": [str(int(flag)) for flag in row.visible],
        "weight": [f"{weight:.3g}" if abs(weight) > NOTHING else "-" for weight in row.weights],
        **(lines or {}),
    }
    *table, last = (
        Line(label=label, cells=tuple(cells[at] for at in shown))
        for label, cells in columns.items()
    )
    marked = Line(label=last.label, cells=last.cells, marks=(shown.index(cell),))
    violation = Violation(cause, message, (*table, marked))
    return violation.placed(step=row.step + 1, ranks=(row.rank,), token=row.tokens[cell])


def is_whole(row: ScoredRow, sample: Sample) -> bool:
    shown = tuple(row.tokens[row.visible].tolist())
    return shown == sample.prompt + sample.tokens or (sample.is_masked and shown == sample.prompt)


def whole_rows(rollouts: Rollouts) -> Iterator[tuple[ScoredRow, Sample, Array]]:
    """Each row that holds a sample as it was, with whether each cell should weigh something."""
    for row in rollouts.rows:
        if row.sample is not None and is_whole(row, sample := rollouts.samples[row.sample]):
            due = np.zeros(len(row.tokens), bool)
            if not sample.is_masked:
                due[np.flatnonzero(row.visible)[len(sample.prompt) :]] = sample.sampled
            yield row, sample, due


def has_whole_rows(rollouts: Rollouts) -> bool:
    return next(whole_rows(rollouts), None) is not None


TOLERANCE = 3e-3


class Weighed(NamedTuple):
    row: ScoredRow
    sample: Sample
    weight: float
    """Of each of its sampled tokens."""

    def due(self, divisor: str) -> float:
        return self.sample.advantage * self.row.shares[divisor]


def is_close(one: object, other: object) -> bool:
    return bool(np.allclose(one, other, rtol=TOLERANCE, atol=10 * NOTHING))  # type: ignore[arg-type]


def weighed_rows(rollouts: Rollouts) -> list[list[Weighed]]:
    """The steps in which every row is whole, and weighs just its sampled tokens, all alike."""
    found, sound = defaultdict(list), defaultdict[int, int](int)
    for row, sample, due in whole_rows(rollouts) if rollouts.divisor else ():
        weights = row.weights[due]
        sound[row.step] += is_close(weights, weights[:1]) and is_close(row.weights[~due], 0)
        if due.any():
            found[row.step].append(Weighed(row, sample, float(weights.mean())))
    counts = np.bincount([row.step for row in rollouts.rows])
    return [rows for step, rows in found.items() if sound[step] == counts[step]]


def fitting_divisors(step: list[Weighed]) -> list[str]:
    """The usual divisors that give the step's weights."""
    weights = [each.weight for each in step]
    return [d for d in step[0].row.shares if is_close(weights, [each.due(d) for each in step])]


def is_of_the_divisor(rollouts: Rollouts, step: list[Weighed]) -> bool:
    assert rollouts.divisor
    factors = defaultdict(list)
    for each in step:
        if abs(due := each.due(rollouts.divisor)) > 10 * NOTHING:
            factors[each.row.batch].append(each.weight / due)
        elif not is_close(each.weight, 0):
            return False
    is_even = all(own[0] > 0 and is_close(own, own[0]) for own in factors.values())
    return is_even or bool(fitting_divisors(step)) or not rollouts.has_advantages


def weights_table(step: list[Weighed], divisor: str) -> tuple[Line, ...]:
    wrong = [each for each in step if not is_close(each.weight, each.due(divisor))]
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
