"""More of `gradient-matches`, for a running job's loss that is no mean cross-entropy."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from seqcheck.rules.gradient_matches import gradient_matches
from seqcheck.rules.violation import Violation, Violations
from seqcheck.trace.passes import NO_CROSS_ENTROPY
from seqcheck.trace.table import lines
from seqcheck.trace.traced import TracedBatch
from seqcheck.trace.training import BOTH_SIGNS, OWN_WEIGHTS, ObservedStep, Training, as_share
from seqcheck.trace.vocabulary import example_name, is_desirable

_ALIKE = 1e-3
"""Two weights that differ by a smaller share come of one margin."""


@gradient_matches.also(when=lambda job: job.policy.loss != "any", can_pass=False)
def _odd_loss_is_declared(training: Training) -> Violations:
    doubts = [each.seen.doubt for each in training.batches]
    odd = "The loss is no mean cross-entropy:"
    declare = "If it is meant, declare it: --set loss=any."
    if training.unknown_loss == OWN_WEIGHTS:
        message = f"{odd} {OWN_WEIGHTS}. A softmax that is taken twice looks the same. {declare}"
        yield Violation("own weights", message)
    elif training.unknown_loss == BOTH_SIGNS:
        message = f"{odd} {BOTH_SIGNS}. {declare} For pairs, give --set format=preference."
        yield Violation("both signs", message)
    elif 2 * sum(doubt.startswith(NO_CROSS_ENTROPY) for doubt in doubts) > len(doubts):
        message = f"{odd} {max(doubts)}. {declare} For distillation, give the command {{teacher}}."
        yield Violation("other loss", message)


class _Answer(NamedTuple):
    example: int
    is_wanted: bool


def _answers(step: ObservedStep) -> dict[_Answer, list[float]]:
    """Return the weights of each answer's labels. A positive one makes its token likelier."""
    found: dict[_Answer, list[float]] = defaultdict(list)
    for each in step.batches:
        batch = each.batch
        assert isinstance(batch, TracedBatch)
        weights = each.weights(step.combination)
        # The first label of an answer is at its prompt's last token, which a pair's sides share.
        labels = batch.source.origin(each.seen.targets.ravel().clip(0))
        for cell in np.flatnonzero((labels >= 0) & np.isfinite(weights) & (weights != 0)):
            sequence = batch.source.sequence_at(labels[cell])
            if labels[cell] >= sequence.prompt_stop:
                is_wanted = sequence.side == "chosen" or (
                    not sequence.side and is_desirable(sequence.example)
                )
                found[_Answer(sequence.example, is_wanted)].append(float(weights[cell]))
    return found


def _has_preferences(training: Training) -> bool:
    source = training.source
    return bool(source and source.case.kind != "sft" and not training.intent.has_any_loss)


@gradient_matches.also(when=lambda job: _has_preferences(job) and any(map(_answers, job.steps)))
def _wanted_answers_are_made_likelier(training: Training) -> Violations:
    for step in training.steps:
        answers = _answers(step)
        for (example, is_wanted), weights in answers.items():
            if (sum(weights) > 0) != is_wanted:
                which, how = ("chosen", "less likely") if is_wanted else ("rejected", "likelier")
                message = (
                    f"In step {step.number}, the {which} answer of example {example_name(example)} "
                    f"is made {how}: each of its targets weighs {as_share(np.median(weights))}. "
                    "If that is meant, declare it: --set loss=any."
                )
                yield Violation("preference reversed", message)
        if not step.is_half:
            yield from _paired_with_others(step, answers)


def _paired_with_others(step: ObservedStep, answers: dict[_Answer, list[float]]) -> Violations:
    """A pair's sides weigh alike, by the token or in all, since one margin gives both weights."""
    for size_of in (np.median, np.sum):
        sizes = {answer: abs(float(size_of(weights))) for answer, weights in answers.items()}
        partners = {
            one.example: [
                other.example
                for other in sizes
                if not other.is_wanted and abs(sizes[other] - size) < _ALIKE * size / 10
            ]
            for one, size in sizes.items()
            if one.is_wanted and _Answer(one.example, False) in sizes
        }
        strangers = {one: others[0] for one, others in partners.items() if others}
        strangers = {one: other for one, other in strangers.items() if one not in partners[one]}
        if len(strangers) > 1 and all(partners.values()):
            message = (
                f"In step {step.number}, chosen answers are weighed against the rejected answers "
                "of other examples."
            )
            shown = list(strangers.items())[:8]
            chosen, rejected = (map(example_name, side) for side in zip(*shown, strict=True))
            yield Violation("mispaired", message, lines({"chosen": chosen, "against": rejected}))
            return


@dataclass(frozen=True)
class Lessons:
    """Two runs of a distillation, whose first steps share some records."""

    one: Training
    other: Training


def _pull(training: Training) -> dict[tuple[int, ...], tuple[float, int]]:
    """For each first-step document's context, return its first target's gradient, and all targets.

    The student and the teacher fix that gradient, but for the weight that the loss gives it.
    """
    step = training.steps[0]
    targets = len(step.label_weights)
    if not step.combination.knows_scale:
        return {}
    found = {}
    for each in step.batches:
        seen = each.seen
        # A loss on one token and the rest of the vocabulary is read as a weighted label.
        sizes = abs(each.own_weights) if seen.is_decoded else seen.sizes
        if sizes is None or seen.random or len(seen.weights) != 1:
            return {}
        factor = step.combination.factors[next(iter(seen.weights))]
        for document in np.unique(each.documents[each.live & (each.documents >= 0)]):
            cells = np.flatnonzero(each.documents == document)
            context = cells[: each.live[cells].argmax() + 1]
            key = (*each.batch.tokens[context].tolist(), int(seen.targets.flat[context[-1]]))
            if (size := float(factor * sizes.flat[context[-1]])) > 0:
                found[key] = (size, targets)
    return found


def _shared_pulls(lessons: Lessons) -> list[tuple[tuple[float, int], tuple[float, int]]]:
    ours = _pull(lessons.one)
    theirs = _pull(lessons.other)
    return [(ours[key], theirs[key]) for key in ours.keys() & theirs.keys()]


@gradient_matches.also(when=_shared_pulls)
def _distillation_divides_by_its_targets(lessons: Lessons) -> Violations:
    tolerance = 0.1 if lessons.other.steps[0].is_half else 0.01
    for (size, targets), (other_size, other_targets) in _shared_pulls(lessons):
        found = other_size / size
        due = targets / other_targets
        if abs(found / due - 1) > tolerance:
            message = (
                "The loss does not divide by the step's targets. With one record made longer, the "
                f"step has {other_targets} targets in place of {targets}. The weight of another "
                f"record's target changes by a factor of {found:.3g}, and should by {due:.3g}."
            )
            yield Violation("divisor", message, size=found / due)
