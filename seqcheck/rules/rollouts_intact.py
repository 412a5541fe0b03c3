"""Rules on which tokens of a rollout are trained on."""

from collections import Counter

import numpy as np

from seqcheck.core.rollouts import Rollouts, Sample, ScoredRow
from seqcheck.core.spec import Observes
from seqcheck.rules.rollout_rows import (
    TOLERANCE,
    in_row,
    is_close,
    is_of_the_divisor,
    is_whole,
    weighed_rows,
    weights_table,
    whole_rows,
)
from seqcheck.rules.rule import rule
from seqcheck.rules.violation import Violation, Violations, common_prefix, first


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
    again or put after another prompt still gets a finite loss.
    """
    if rollouts.wrong_prompts:
        yield Violation("prompt", rollouts.wrong_prompts[0])
    for row in rollouts.rows:
        if row.sample is None:
            yield in_row(rollouts, row, 0, "not sampled", "A row holds nothing that was sampled.")
        elif not is_whole(row, sample := rollouts.samples[row.sample]):
            yield _changed(rollouts, row, sample)
    uses = Counter(row.sample for row in rollouts.rows)
    for index, sample in enumerate(rollouts.samples):
        if sample.uses not in (None, uses[index]) and not sample.is_masked:
            message = f"{sample.name} is trained on {uses[index]} times, and not {sample.uses}."
            cause = "lost" if uses[index] < (sample.uses or 0) else "repeated"
            yield Violation(cause, message[0].upper() + message[1:])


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
