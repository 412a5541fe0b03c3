"""Judges a command that samples its own completions, as GRPO does."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product, zip_longest
from typing import Any

import numpy as np

from seqcheck.command import verdicts
from seqcheck.command.doubts import obstacle_in
from seqcheck.command.reward import reward_of
from seqcheck.command.verdicts import rules_named
from seqcheck.core.result import Result, group_by
from seqcheck.core.rollouts import Rollouts, Sample, ScoredRow
from seqcheck.reference.rollouts import group_advantages
from seqcheck.rules.judge import judge
from seqcheck.rules.rollout_rows import in_row, weighed_rows, whole_rows
from seqcheck.rules.tally import Tally, finding_of
from seqcheck.rules.violation import Violation, Violations
from seqcheck.targets.rollout_matching import (
    completion_name,
    prompts_of,
    token_names,
    with_estimate,
    with_shares,
)
from seqcheck.trace.source import Source
from seqcheck.trace.training import Training
from seqcheck.trace.vocabulary import BOS, EOS, FIRST_TRACED, PAD

ON_TOKENS = ("rollout-intact", "supervision-exact", "shift-exactly-once")
ON_WEIGHTS = ("fields-aligned", "advantage-own", "gradient-matches")
_DIVISORS = {"token_mean": "token", "example_mean": "sequence", "batch_mean": "micro_batch"}
_USUAL = (*_DIVISORS.values(), "constant", "completion")
_ADVANTAGES: tuple[dict[str, Any], ...] = (
    {"scale": "group"},
    {"scale": "none"},
    {"scale": "batch"},
    {"scale": "none", "baseline": "leave_one_out"},
)
_OFF_POLICY = (
    "In {} of {} steps only the weights' signs were judged, since the policy had moved. Lower the "
    "learning rate."
)
Call = dict[str, list[list[int]]]


def results_of(
    training: Training, source: Source, calls: Sequence[list[Call]], base: Result
) -> list[Result]:
    """Return a job's results. `calls` are each process's calls of seqcheck's reward function."""
    usual = verdicts.results_of(training, base)
    if obstacle_in(training) or not all(each.seen.is_decoded for each in training.batches):
        return usual
    rows = list(_rows(training))
    tally = Tally()
    start = (BOS,) if any(BOS in row.tokens for row in rows) else ()
    prompts = [start + prompt for prompt in prompts_of(source)]
    rounds = [[c for c in together if c] for together in zip_longest(*calls)]
    made = [_samples(each, prompts, rows) for each in rounds] or [_as_trained(rows, prompts)]
    # Only the first step is surely on policy, and level with the reference model.
    first = [row for row in rows if row.step == 0]
    loss = training.policy.loss
    divisors = [_DIVISORS[loss]] if loss in _DIVISORS else _USUAL
    masks = min(
        (False, True), key=lambda way: _faults(_evidence(rows, made, prompts, way, {}, None))
    )
    readings = product([masks], _ADVANTAGES, divisors if rounds else [None])
    best = min(readings, key=lambda way: _faults(_evidence(first, made, prompts, *way)))
    tally.judge(
        [_evidence(rows, made, prompts, *best)], rules_named(ON_TOKENS), len(training.batches)
    )
    uneven = 0
    if rounds and not training.steps[0].doubt:
        tally.judge([_evidence(first, made, prompts, *best)], rules_named(ON_WEIGHTS))
        later = [row for row in rows if row.step and not training.steps[row.step].doubt]
        uneven = _judge_later_steps(tally, _evidence(later, made, prompts, *best))
    doubt = _OFF_POLICY.format(uneven, len(training.steps)) if uneven else ""
    needs = (
        "It needs rewards that seqcheck knows: give the command {reward} as its reward function."
    )
    needs = training.steps[0].doubt if rounds else needs
    if rounds:
        _, advantage, divisor = best
        how = ", ".join(f"{name} {value}" for name, value in advantage.items())
        reading = f"the weights as advantages with {how}, over the divisor `{divisor}`"
        base = replace(base, readings=(*base.readings, reading))
    found = [
        r
        for rule in (*ON_TOKENS, *ON_WEIGHTS)
        for r in verdicts.results_for(tally, rule, base, doubt * (rule == ON_WEIGHTS[-1]), needs)
    ]
    for violation in _unread(training, rows, prompts):
        found.append(finding_of(replace(base, rule="dp-partition"), violation))
    # These know nothing of advantages, but see a leak, and a backward pass that is lost.
    kept = (
        r
        for r in usual
        if r.rule not in verdicts.OF_A_DATASET and (r.rule != "gradient-matches" or r.is_finding)
    )
    return [*found, *kept]


def _judge_later_steps(tally: Tally, rollouts: Rollouts) -> int:
    """Judge the steps after the first, and return in how many only the signs could be.

    A ratio, its clipping or a KL term gives each token a weight of its own. Even then, a completion
    with a large advantage is not pushed the other way.
    """
    sizes = Counter(row.step for row, _, due in whole_rows(rollouts) if due.sum() > 1)
    even = {step[0].row.step for step in weighed_rows(rollouts) if sizes[step[0].row.step] > 1}
    exact = replace(rollouts, rows=tuple(row for row in rollouts.rows if row.step in even))
    tally.judge([exact], rules_named(ON_WEIGHTS[1:]), len(even))
    largest = max((abs(sample.advantage) for sample in rollouts.samples), default=0)
    for row, sample, due in whole_rows(rollouts):
        is_large = row.step not in even and abs(sample.advantage) > largest / 3
        if is_large and due.any() and (row.weights[due] * sample.advantage < 0).all():
            message = (
                f"In step {row.step + 1}, {sample.name} has the advantage {sample.advantage:.3g}, "
                "and every one of its tokens is pushed the other way."
            )
            tally.note("advantage-own", in_row(rollouts, row, int(due.argmax()), "other", message))
    return len({row.step for row in rollouts.rows} - even)


def _faults(rollouts: Rollouts) -> tuple[int, int]:
    found = judge([rollouts], rules_named((*ON_TOKENS, *ON_WEIGHTS)))
    weights = (found.get(rule, ()) for rule in ON_WEIGHTS)
    # A reading under which only the divisor is wrong has the advantages right.
    wrong = sum(0.1 if v.warning else 1 for each in weights for v in each) + len(
        found.get("advantage-own", ())
    )
    return sum(len(found.get(rule, ())) for rule in ON_TOKENS), round(10 * wrong)


def _rows(training: Training) -> Iterator[ScoredRow]:
    for number, step in enumerate(training.steps):
        for batch, each in enumerate(step.batches):
            seen = each.seen
            weights = np.nan_to_num(each.weights(step.combination).reshape(seen.tokens.shape))
            mask = seen.tokens != PAD if seen.mask is None else seen.mask != 0
            place: dict[str, Any] = {"step": number, "batch": batch, "rank": seen.rank}
            for row, tokens in enumerate(seen.tokens):
                grids = (tokens, mask[row], np.roll(weights[row], 1), np.roll(seen.targets[row], 1))
                # A packed row holds several rollouts, each numbered from 0.
                starts = [] if seen.positions is None else mask[row] & (seen.positions[row] == 0)
                parts = (np.split(grid, np.flatnonzero(starts)[1:]) for grid in grids)
                for ids, visible, own, targets in zip(*parts, strict=True):
                    yield ScoredRow(
                        tokens=ids, visible=visible, weights=own, targets=targets, **place
                    )


def _unread(
    training: Training, rows: list[ScoredRow], prompts: list[tuple[int, ...]]
) -> Violations:
    """Warn if a job ends by itself with more prompts untrained than any of its steps took.

    That only warns, since a job may pass over the prompts whose rewards are all equal.
    """
    if training.may_stop or training.first_run:
        return
    by_step = group_by(rows, lambda row: row.step).values()
    taken = [{sample.prompt for sample in _as_trained(own, prompts)} for own in by_step]
    left = set(prompts).difference(*taken)
    if len(left) >= max(map(len, taken)) > 0:
        message = (
            f"{len(left)} of {len(prompts)} prompts are never trained on. If the command is meant "
            f"to end there, say so: --steps {len(training.steps)}."
        )
        yield Violation("unread", message, warning=True, size=len(left))


def _sample(prompts: list[tuple[int, ...]], example: int, number: int, tokens: list[int]) -> Sample:
    name = completion_name(example, number)
    sampled = (True,) * len(tokens)
    return Sample(name=name, prompt=prompts[example], tokens=tuple(tokens), sampled=sampled)


def _samples(
    calls: list[Call], prompts: list[tuple[int, ...]], rows: list[ScoredRow]
) -> list[Sample]:
    """Build one generation batch's samples.

    If the reward got only text, look in the trained rows to see which completions ended in EOS.
    """
    examples = {token: example for example, ids in enumerate(prompts) for token in ids}
    held = {tuple(row.tokens[row.visible].tolist()) for row in rows}
    found: list[Sample] = []
    for call in calls:
        for prompt, words, ids in zip_longest(call["prompts"], call["completions"], call["ids"]):
            example = examples.get(next(iter(prompt), 0), 0)
            ended = [*words, EOS]
            tokens = ids or (ended if (*prompts[example], *ended) in held else words)
            number = 1 + sum(sample.prompt == prompts[example] for sample in found)
            found.append(_sample(prompts, example, number, tokens))
    return found


def _as_trained(rows: list[ScoredRow], prompts: list[tuple[int, ...]]) -> list[Sample]:
    """Build samples from the trained rows, for a command that has a reward of its own.

    A completion is what follows a prompt, up to EOS.
    """
    found: list[Sample] = []
    for shown in (row.tokens[row.visible].tolist() for row in rows):
        for example, prompt in enumerate(prompts):
            if tuple(shown[: len(prompt)]) == prompt:
                rest = shown[len(prompt) :]
                tokens = rest[: rest.index(EOS) + 1] if EOS in rest else rest
                number = 1 + sum(sample.prompt == prompt for sample in found)
                found.append(_sample(prompts, example, number, tokens))
    return found


def _evidence(
    rows: list[ScoredRow],
    rounds: list[list[Sample]],
    prompts: list[tuple[int, ...]],
    masks_truncated: bool,
    advantage: dict[str, Any],
    divisor: str | None,
) -> Rollouts:
    made = []
    for own in rounds:
        rewards = [reward_of([t for t in s.tokens if t >= FIRST_TRACED]) for s in own]
        advantages = group_advantages(rewards, [sample.prompt for sample in own], **advantage)
        made.append(
            [
                replace(s, advantage=float(a), is_masked=masks_truncated and EOS not in s.tokens)
                for s, a in zip(own, advantages, strict=True)
            ]
        )
    samples = [sample for own in made for sample in own]
    longest = max((len(sample.tokens) for sample in samples), default=1)
    shared = with_shares(rows, samples, max(longest, 1))
    return Rollouts(
        samples=tuple(samples),
        rows=tuple(with_estimate(shared, made)),
        divisor=divisor,
        # The model samples ids that prompts have too, so no id has a name of its own.
        names=token_names((), (), PAD),
    )
