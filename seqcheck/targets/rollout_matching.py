"""Matches scored rows with the samples that they hold, and works out what each should weigh."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import get_args

import numpy as np

from seqcheck.core.observation import Markup
from seqcheck.core.rollouts import ESTIMATE, Sample, ScoredRow
from seqcheck.reference.rollouts import Divisor, rollout_weights
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import FIRST_TRACED, SPECIAL_WORDS, example_name, markup_names


def matched(rows: Iterable[ScoredRow], samples: Sequence[Sample]) -> list[ScoredRow]:
    """Return the rows, each with the index of the sample that it holds.

    Identical samples are matched in turn. A row that equals no sample is matched with the sample
    that shares the most tokens with it.
    """
    equal: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for index, sample in enumerate(samples):
        equal[sample.prompt + sample.tokens].append(index)
        if sample.is_masked:  # A trainer may hide such a completion from the model too.
            equal[sample.prompt].append(index)
    uses = Counter[int]()
    found = []
    for row in rows:
        if candidates := equal.get(tuple(row.tokens[row.visible].tolist())):
            best: int | None = min(candidates, key=uses.__getitem__)
        else:
            held = {token for token in row.tokens.tolist() if token >= FIRST_TRACED}
            shared = [(len(held & {*s.tokens}), len(held & {*s.prompt})) for s in samples]
            best = shared.index(max(shared)) if any(map(any, shared)) else None
        if best is not None:
            uses[best] += 1
        found.append(replace(row, sample=best))
    return found


def with_shares(
    rows: Iterable[ScoredRow], samples: Sequence[Sample], constant: int
) -> list[ScoredRow]:
    """Return the rows, each with its sample and with its tokens' due weight under every divisor.

    `constant` is the longest that a completion may be.
    """
    steps: dict[int, dict[int, list[ScoredRow]]] = defaultdict(lambda: defaultdict(list))
    for row in matched(rows, samples):
        steps[row.step][row.batch].append(row)
    trained: dict[int | None, int] = dict(enumerate(map(_trained_tokens, samples)))
    found = []
    for step in steps.values():
        counts = [[trained.get(row.sample, 0) for row in batch] for batch in step.values()]
        masks = [{"completion_mask": np.arange(max(n) + 1) < np.c_[n]} for n in counts]
        weights = {
            divisor: rollout_weights(masks, divisor=divisor, constant=constant)
            for divisor in get_args(Divisor)
        }
        for number, batch in enumerate(step.values()):
            for index, row in enumerate(batch):
                shares = {divisor: float(w[number][index, 0]) for divisor, w in weights.items()}
                found.append(replace(row, shares=shares))
    return found


def with_estimate(
    rows: Sequence[ScoredRow], batches: Sequence[Sequence[Sample]]
) -> list[ScoredRow]:
    """Return the rows with one more share, whose divisor is an estimate of the step's tokens.

    The estimate takes each completion to have the mean length of its generation batch. `batches`
    are the generation batches, with the samples in their order.
    """
    means = [
        max(sum(map(_trained_tokens, batch)), 1) / len(batch) for batch in batches for _ in batch
    ] or [1.0]
    sizes = Counter(row.step for row in rows)
    return [
        replace(row, shares=row.shares | {ESTIMATE: 1 / sizes[row.step] / means[row.sample or 0]})
        for row in rows
    ]


def prompts_of(source: Source) -> list[tuple[int, ...]]:
    """Return the ids of each example's prompt."""
    return [tuple(side.tokens[: side.prompt].tolist()) for side, *_ in source.given]


def with_cues(source: Source, prompts: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """Return the prompts as generation should get them, with all of the generation prompt."""
    cues = [side.cue for side, *_ in source.encoding.rendered] or [()] * len(prompts)
    return [prompt + cue for prompt, cue in zip(prompts, cues, strict=True)]


def _trained_tokens(sample: Sample) -> int:
    return 0 if sample.is_masked else sum(sample.sampled)


def completion_name(example: int, number: int) -> str:
    """Return a name such as `completion b2`, the second completion of prompt b."""
    return f"completion {example_name(example)}{number}"


def token_names(
    prompts: Sequence[Sequence[int]],
    samples: Iterable[Sample],
    pad_token_id: int,
    markup: Markup | None = None,
) -> dict[int, str]:
    """Name each token id. `b.1` is at offset 1 of prompt b, and `b2.1` of its completion 2."""
    names = {
        token: f"{sample.name.removeprefix('completion ')}.{offset}"
        for sample in samples
        for offset, token in enumerate(sample.tokens)
    }
    for example, prompt in enumerate(prompts):
        names |= {token: f"{example_name(example)}.{at}" for at, token in enumerate(prompt)}
    special = {token: word.strip("<>") for token, word in SPECIAL_WORDS.items()}
    return names | {pad_token_id: "pad"} | special | (markup_names(markup) if markup else {})
