"""What several rules need of rollouts: the rows that are whole, their weights, and their tables."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from seqcheck.core.observation import Array
from seqcheck.core.result import Line
from seqcheck.core.rollouts import Rollouts, Sample, ScoredRow
from seqcheck.rules.violation import Violation
from seqcheck.trace import table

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
    shown = table.window(len(row.tokens), cell)
    columns = {
        "token": [rollouts.name(token) for token in row.tokens],
        "mask": row.visible.astype(int).tolist(),
        "weight": [f"{weight:.3g}" if abs(weight) > NOTHING else "-" for weight in row.weights],
        **(lines or {}),
    }
    near = {label: cells[shown.start : shown.stop] for label, cells in columns.items()}
    return Violation(cause, message, table.lines(near, [shown.index(cell)]))


def is_whole(row: ScoredRow, sample: Sample) -> bool:
    shown = tuple(row.tokens[row.visible].tolist())
    return shown == sample.prompt + sample.tokens or (sample.is_masked and shown == sample.prompt)


def whole_rows(rollouts: Rollouts) -> Iterator[tuple[ScoredRow, Sample, Array]]:
    """Yield each row that holds a sample unchanged, the sample, and the cells due a weight."""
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
    """Return the steps in which every row is whole, and weighs its sampled tokens alike."""
    if not rollouts.divisor:
        return []
    found = defaultdict(list)
    sound: Counter[int] = Counter()
    for row, sample, due in whole_rows(rollouts):
        weights = row.weights[due]
        sound[row.step] += is_close(weights, weights[:1]) and is_close(row.weights[~due], 0)
        if due.any():
            found[row.step].append(Weighed(row, sample, float(weights.mean())))
    counts = np.bincount([row.step for row in rollouts.rows])
    return [rows for step, rows in found.items() if sound[step] == counts[step]]


def fitting_divisors(step: list[Weighed]) -> list[str]:
    """Return the usual divisors that give the step's weights."""
    weights = [each.weight for each in step]
    return [d for d in step[0].row.shares if is_close(weights, [each.due(d) for each in step])]


def is_of_the_divisor(rollouts: Rollouts, step: list[Weighed]) -> bool:
    """True if a wrong divisor, with the right advantages, could explain the step's weights."""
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
    columns: table.Columns = {
        "completion": [each.sample.name.removeprefix("completion ") for each in shown],
        "micro-batch": [each.row.batch + 1 for each in shown],
        "tokens": [sum(each.sample.sampled) for each in shown],
        "advantage": [f"{each.sample.advantage:.3g}" for each in shown],
        "each weighs": [f"{each.weight:.3g}" for each in shown],
        "expected": [f"{each.due(divisor):.3g}" for each in shown],
    }
    return table.lines(columns, marks)
