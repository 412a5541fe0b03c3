"""Rules on which tokens of a rollout are trained on, and what other rules need of its rows."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from seqcheck.core.observation import Array
from seqcheck.core.result import Line
from seqcheck.core.rollouts import Rollouts, Sample, ScoredRow
from seqcheck.core.spec import Observes
from seqcheck.rules.rule import rule
from seqcheck.rules.violation import Violation, Violations, common_prefix, first
from seqcheck.trace.table import Columns, lines, window
from seqcheck.trace.vocabulary import FIRST_TRACED

NOTHING = 1e-6
"""A smaller weight is rounding."""
TOLERANCE = 3e-3


def in_row(
    rollouts: Rollouts,
    row: ScoredRow,
    cell: int,
    cause: str,
    message: str,
    extra: Mapping[str, Sequence[str]] | None = None,
) -> Violation:
    shown = window(len(row.tokens), cell)
    columns = {
        "token": [rollouts.name(token) for token in row.tokens],
        "mask": row.visible.astype(int).tolist(),
        "weight": [f"{weight:.3g}" if abs(weight) > NOTHING else "-" for weight in row.weights],
        **(extra or {}),
    }
    near = {label: cells[shown.start : shown.stop] for label, cells in columns.items()}
    return Violation(cause, message, lines(near, [shown.index(cell)]))


def _is_whole(row: ScoredRow, sample: Sample) -> bool:
    shown = tuple(row.tokens[row.visible].tolist())
    return shown == sample.prompt + sample.tokens or (sample.is_masked and shown == sample.prompt)


def whole_rows(rollouts: Rollouts) -> Iterator[tuple[ScoredRow, Sample, Array]]:
    """Yield each row that holds a sample unchanged, the sample, and the cells due a weight."""
    for row in rollouts.rows:
        if row.sample is not None and _is_whole(row, sample := rollouts.samples[row.sample]):
            due = np.zeros(len(row.tokens), bool)
            if not sample.is_masked:
                due[np.flatnonzero(row.visible)[len(sample.prompt) :]] = sample.sampled
            yield row, sample, due


def has_whole_rows(rollouts: Rollouts) -> bool:
    return next(whole_rows(rollouts), None) is not None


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
    columns: Columns = {
        "completion": [each.sample.name.removeprefix("completion ") for each in shown],
        "micro-batch": [each.row.batch + 1 for each in shown],
        "tokens": [sum(each.sample.sampled) for each in shown],
        "advantage": [f"{each.sample.advantage:.3g}" for each in shown],
        "each weighs": [f"{each.weight:.3g}" for each in shown],
        "expected": [f"{each.due(divisor):.3g}" for each in shown],
    }
    return lines(columns, marks)


@rule(
    "rollout-intact",
    "rollouts",
    needs="It needs a case in which completions are sampled and trained on.",
    reads=Observes.ROLLOUTS,
    when=lambda rollouts: rollouts.samples,
)
def rollout_intact(rollouts: Rollouts) -> Violations:
    """The tokens trained on are the tokens sampled, after their own prompt.

    A policy gradient is right only for what the policy did. A completion that is cut, tokenised
    again or put after another prompt still gets a finite loss. After a tool call, the model must be
    given what the chat template writes there, as it will be at inference.
    """
    if rollouts.wrong_prompts:
        yield Violation("prompt", rollouts.wrong_prompts[0])
    for row in rollouts.rows:
        if row.sample is None:
            yield in_row(rollouts, row, 0, "not sampled", "A row holds nothing that was sampled.")
        elif not _is_whole(row, sample := rollouts.samples[row.sample]):
            yield _changed(rollouts, row, sample)
    uses = Counter(row.sample for row in rollouts.rows)
    for index, sample in enumerate(rollouts.samples):
        if sample.uses not in (None, uses[index]) and not sample.is_masked:
            message = f"{sample.name} is trained on {uses[index]} times, and not {sample.uses}."
            cause = "lost" if uses[index] < (sample.uses or 0) else "repeated"
            yield Violation(cause, message[0].upper() + message[1:])


@rollout_intact.also(when=lambda rollouts: rollouts.tool_turn)
def _tool_turns_follow_the_template(rollouts: Rollouts) -> Violations:
    assert rollouts.tool_turn
    for row, sample, due in whole_rows(rollouts):
        given = np.flatnonzero(row.visible & ~due)[len(sample.prompt) :]
        if sample.is_masked or not given.size:
            continue
        found = np.minimum(row.tokens[given], FIRST_TRACED).tolist()
        at = common_prefix(found, rollouts.tool_turn)
        # The limit on a completion's length may cut the turn.
        is_cut = at == len(found) and not sample.sampled[-1]
        if tuple(found) != rollouts.tool_turn and not is_cut:
            cell = int(given[0]) + at
            names = [
                "output" if t == FIRST_TRACED else rollouts.name(t) for t in rollouts.tool_turn
            ]
            message = (
                f"After the tool call of {sample.name}, the model is given "
                f"{' '.join(map(rollouts.name, row.tokens[given]))}, and the chat template writes "
                f"{' '.join(names)}."
            )
            yield in_row(rollouts, row, cell, "tool turn", message)


def _changed(rollouts: Rollouts, row: ScoredRow, sample: Sample) -> Violation:
    cells = np.flatnonzero(row.visible).tolist()
    due = (*sample.prompt, *sample.tokens)
    at = common_prefix(row.tokens[cells], due)
    cell = cells[at] if at < len(cells) else min(max(cells, default=-1) + 1, len(row.tokens) - 1)
    found = rollouts.name(row.tokens[cell]) if at < len(cells) else "nothing"
    wanted = rollouts.name(due[at]) if at < len(due) else "nothing"
    cause = "other prompt" if at < len(sample.prompt) else "changed"
    cause = "cut" if at == len(cells) else "runs on" if at == len(due) else cause
    message = f"In the row of {sample.name}, the model sees {found} where generation had {wanted}."
    return in_row(rollouts, row, cell, cause, message)


@rule(
    "advantage-own",
    "rollouts",
    needs="It needs completions with rewards, in rows that are otherwise right.",
    reads=Observes.ROLLOUTS,
    concerns=lambda spec: Observes.ADVANTAGES in spec.observes,
    when=lambda rollouts: (
        rollouts.has_advantages and (rollouts.wrong_rewards or weighed_rows(rollouts))
    ),
)
def advantage_own(rollouts: Rollouts) -> Violations:
    """Each completion gets its own reward, and its own group's advantage, across ranks too.

    Rewards are gathered, grouped by position and dealt out again. One that lands on another
    completion trains the model on noise, while the logged rewards look as they should.
    """
    if rollouts.wrong_rewards:
        yield Violation("reward", rollouts.wrong_rewards[0])
    for step in weighed_rows(rollouts):
        divisor = str(rollouts.divisor)
        if is_of_the_divisor(rollouts, step):
            continue
        each = next(each for each in step if not is_close(each.weight, each.due(divisor)))
        given = each.weight / each.row.shares[divisor]
        owners = [s.name for s in rollouts.samples if given and is_close(given, s.advantage)]
        message = (
            f"In step {each.row.step + 1}, {each.sample.name} is trained with an advantage of "
            f"{given:.3g}, and its group gives it {each.sample.advantage:.3g}."
        )
        message += f" That is the advantage of {owners[0]}." if owners else ""
        yield Violation("another's" if owners else "other", message, weights_table(step, divisor))


@advantage_own.also(when=lambda rollouts: any("advantages" in r.values for r in rollouts.rows))
def _advantages_stay_with_their_rows(rollouts: Rollouts) -> Violations:
    for row, sample, due in whole_rows(rollouts):
        found = row.values.get("advantages", np.full(len(due), sample.advantage))
        for cell in first(due & ~np.isclose(found, sample.advantage, TOLERANCE)):
            message = (
                f"{rollouts.name(row.tokens[cell])} has the advantage {found[cell]:.4g}, and that "
                f"of {sample.name} is {sample.advantage:.4g}."
            )
            spelt = [f"{value:.4g}" for value in found]
            yield in_row(rollouts, row, cell, "another's", message, {"advantage": spelt})
