"""Rules on which tokens of a rollout are trained on."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from seqcheck.core.observation import Array
from seqcheck.core.result import Line
from seqcheck.core.rollouts import Rollouts, Sample, ScoredRow
from seqcheck.core.spec import Observes
from seqcheck.rules.batch_fields import fields_aligned
from seqcheck.rules.batch_lengths import length_bounded
from seqcheck.rules.labels import shift_exactly_once
from seqcheck.rules.labels_supervised import supervision_exact
from seqcheck.rules.rule import rule
from seqcheck.rules.violation import Violation, first, in_records
from seqcheck.trace.dataset import Prompts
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


def _is_whole(row: ScoredRow, sample: Sample) -> bool:
    shown = tuple(row.tokens[row.visible].tolist())
    return shown == sample.prompt + sample.tokens or (sample.is_masked and shown == sample.prompt)


def whole_rows(rollouts: Rollouts) -> Iterator[tuple[ScoredRow, Sample, Array]]:
    """Each row that holds a sample as it was, with whether each cell should weigh something."""
    for row in rollouts.rows:
        if row.sample is not None and _is_whole(row, sample := rollouts.samples[row.sample]):
            due = np.zeros(len(row.tokens), bool)
            if not sample.is_masked:
                due[np.flatnonzero(row.visible)[len(sample.prompt) :]] = sample.sampled
            yield row, sample, due


def has_whole_rows(rollouts: Rollouts) -> bool:
    return next(whole_rows(rollouts), None) is not None


@rule(
    "rollout-intact",
    "rollouts",
    needs="It needs a case in which completions are sampled and trained on.",
    reads=Observes.ROLLOUTS,
    when=lambda rollouts: rollouts.samples,
)
def rollout_intact(rollouts: Rollouts) -> Iterator[Violation]:
    """The tokens trained on are the tokens sampled, after their own prompt.

    A policy gradient is right only for what the policy did. A completion that is cut, tokenised
    again or put after another prompt still gets a finite loss.
    """
    yield from (Violation("prompt", message) for message in rollouts.wrong_prompts[:1])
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


def _changed(rollouts: Rollouts, row: ScoredRow, sample: Sample) -> Violation:
    cells, due = np.flatnonzero(row.visible).tolist(), (*sample.prompt, *sample.tokens)
    pairs = enumerate(zip(row.tokens[cells], due, strict=False))
    at = next((at for at, (a, b) in pairs if a != b), min(len(cells), len(due)))
    cell = cells[at] if at < len(cells) else min(max(cells, default=-1) + 1, len(row.tokens) - 1)
    found = rollouts.name(row.tokens[cell]) if at < len(cells) else "nothing"
    wanted = rollouts.name(due[at]) if at < len(due) else "nothing"
    cause = "other prompt" if at < len(sample.prompt) else "changed"
    cause = "cut" if at == len(cells) else "runs on" if at == len(due) else cause
    message = f"In the row of {sample.name}, the model sees {found} where generation had {wanted}."
    return in_row(rollouts, row, cell, cause, message)


@supervision_exact.also(when=has_whole_rows)
def _only_sampled_tokens_weigh(rollouts: Rollouts) -> Iterator[Violation]:
    for row, sample, due in whole_rows(rollouts):
        live = np.abs(row.weights) > NOTHING
        for cell in first(live & ~due):
            what, cause = _what_is(row, sample, cell)
            message = f"{rollouts.name(row.tokens[cell])} {what}, and should weigh nothing."
            yield in_row(rollouts, row, cell, cause, message)
        # A row with no weight at all has the wrong advantage, if anything.
        is_weighed = live.any() or not rollouts.has_advantages
        for cell in first(due & ~live) if is_weighed else ():
            message = f"{rollouts.name(row.tokens[cell])} was sampled, and weighs nothing."
            yield in_row(rollouts, row, cell, "not trained", message)


def _what_is(row: ScoredRow, sample: Sample, cell: int) -> tuple[str, str]:
    if not row.visible[cell]:
        return "is padding, or follows the end token", "padding trained"
    if np.count_nonzero(row.visible[:cell]) < len(sample.prompt):
        return "is in the prompt", "prompt trained"
    if sample.is_masked:
        return "is in a truncated completion, which is to be masked", "truncated trained"
    return "is a tool's output", "tool output trained"


@shift_exactly_once.also(when=lambda rollouts: any((r.targets >= 0).any() for r in rollouts.rows))
def _each_place_is_scored_on_the_next_token(rollouts: Rollouts) -> Iterator[Violation]:
    for row in rollouts.rows:
        scored = (np.abs(row.weights) > NOTHING) & (row.targets >= 0)
        for cell in first(scored & (row.targets != row.tokens)):
            token, target = rollouts.name(row.tokens[cell]), rollouts.name(row.targets[cell])
            message = f"The place that should be scored on {token} is scored on {target}."
            names = [rollouts.name(t) if t >= 0 else "-" for t in row.targets]
            yield in_row(rollouts, row, cell, "wrong target", message, {"scored on": names})


@fields_aligned.also(when=has_whole_rows)
def _fields_lie_at_their_tokens(rollouts: Rollouts) -> Iterator[Violation]:
    for row, sample, due in whole_rows(rollouts):
        for key in sample.values.keys() & row.values.keys() if due.any() else ():
            wanted, found = np.zeros(len(due)), row.values[key]
            wanted[np.flatnonzero(row.visible)[len(sample.prompt) :]] = sample.values[key]
            for cell in first(due & ~np.isclose(found, wanted, rtol=1e-3)):
                message = f"At {rollouts.name(row.tokens[cell])}, {key} is not that token's own."
                lines = {key: found, "expected": wanted}
                spelt = {label: [f"{v:.4g}" for v in values] for label, values in lines.items()}
                yield in_row(rollouts, row, cell, f"{key} misplaced", message, spelt)
        offsets = row.teacher_offsets
        for cell in () if offsets is None else first(due & (offsets != 0)):
            assert offsets is not None
            how = "none of the teacher's distributions"
            if np.isfinite(offsets[cell]):
                how = f"the teacher's distribution {offsets[cell]:+g} places from it"
            message = f"For {rollouts.name(row.tokens[cell])}, the student is held to {how}."
            yield in_row(rollouts, row, cell, "teacher misplaced", message)


@length_bounded.also(when=lambda prompts: prompts.positions)
def _completions_have_room(prompts: Prompts) -> Iterator[Violation]:
    text = (
        f"with max_completion_length={prompts.longest_completion:,}, they may run past the "
        f"model's {prompts.positions:,} positions. TRL does not cut a prompt."
    )
    overlong = prompts.lengths + prompts.longest_completion > (prompts.positions or 0)
    yield from in_records(overlong, "no room to complete", text)
