"""`gradient-matches` on an observed job: what each target weighs in its optimizer step."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

import numpy as np

from seqcheck.core.loss import Loss, due_weights
from seqcheck.core.observation import Array
from seqcheck.core.result import Line
from seqcheck.rules.violation import Violation, at
from seqcheck.trace.training import MicroBatch, ObservedStep, Training, as_share

_MEANS: dict[Loss, str] = {
    "batch_mean": "the mean of its micro-batches' means",
    "example_mean": "the mean of its examples' means",
    "rank_mean": "the mean of its ranks' means",
}


def weighed_steps(training: Training) -> list[ObservedStep]:
    if training.unknown_loss:
        return []
    return [step for step in training.steps if step.combination.factors and not step.doubt]


def _due(step: ObservedStep, loss: Loss) -> Array:
    """The weight that each target should have."""
    examples = [
        (each.seen.rank, number, len(list(labels)))
        for number, each in enumerate(step.batches)
        for _, labels in groupby(each.documents[each.live].tolist())
    ]
    return np.repeat(due_weights(examples, loss), [count for _, _, count in examples])


def _uneven(step: ObservedStep, loss: Loss) -> Array:
    """The targets whose weight is out of proportion to the others'."""
    ratios = step.label_weights / _due(step, loss)
    errors = np.concatenate([each.seen.errors.ravel()[each.live] for each in step.batches])
    usual = np.nanmedian(ratios)
    return np.asarray(abs(ratios - usual) > abs(usual) * (step.tolerance.gradient + 5 * errors))


def _worst(step: ObservedStep, loss: Loss) -> float:
    """Return how many times its due the weight is that is furthest from it, with its sign."""
    ratios = step.label_weights / _due(step, loss)
    ratios = ratios[np.isfinite(ratios) & (ratios != 0)]
    if (ratios < 0).any():
        return float(ratios.min())
    return float(np.maximum(ratios, 1 / ratios).max(initial=1))


def _by_batch(step: ObservedStep, due: Array) -> tuple[Line, ...]:
    """A column for each micro-batch."""
    cuts = np.cumsum([each.live.sum() for each in step.batches])[:-1]
    parts = zip(step.batches, np.split(step.label_weights, cuts), np.split(due, cuts), strict=True)
    shown = [
        (each, float(np.nanmedian(found)), float(np.median(wanted)))
        for each, found, wanted in parts
        if np.isfinite(found).any()
    ][:12]
    marks = tuple(
        i for i, (_, a, b) in enumerate(shown) if abs(a / b - 1) > step.tolerance.gradient
    )
    return (
        Line(label="micro-batch", cells=tuple(str(i + 1) for i in range(len(shown)))),
        Line(label="rank", cells=tuple(str(each.seen.rank) for each, _, _ in shown)),
        Line(label="targets", cells=tuple(str(each.live.sum()) for each, _, _ in shown)),
        Line(label="each weighs", cells=tuple(as_share(found) for _, found, _ in shown)),
        Line(
            label="expected", cells=tuple(as_share(wanted) for _, _, wanted in shown), marks=marks
        ),
    )


def _misweighted(step: ObservedStep, loss: Loss) -> Violation:
    due = _due(step, loss)
    least, most = (as_share(float(f(step.label_weights))) for f in (np.nanmin, np.nanmax))
    message = f"In step {step.number}, the weights of targets range from {least} to {most}."
    fits = [mean for mean in _MEANS if not _uneven(step, mean).any()]
    if fits:
        message += f" The loss is {_MEANS[fits[0]]}."
    message += f" If that is meant, declare it: --set loss={fits[0] if fits else 'any'}."
    start = 0
    for each in step.batches:
        weights, count = each.weights(step.combination), int(each.live.sum())
        wanted = np.zeros(len(weights))
        wanted[each.live], start = due[start : start + count], start + count
        if (cell := _odd_cell(each, weights, wanted, step.tolerance.gradient)) is not None:
            lines = {
                label: np.where(each.live, list(map(as_share, values)), "-")
                for label, values in (("weight", weights), ("expected weight", wanted))
            }
            if (violation := at(each.batch, cell, "misweighted", message, lines=lines)).table:
                return violation
    return Violation("misweighted", message, _by_batch(step, due))


def _odd_cell(each: MicroBatch, weights: Array, due: Array, tolerance: float) -> int | None:
    """A target that is out of proportion within its own micro-batch."""
    cells = np.flatnonzero(each.live & np.isfinite(weights))
    if not cells.size:
        return None
    ratios = weights[cells] / due[cells]
    usual, slack = np.median(ratios), tolerance + 5 * each.seen.errors.ravel()[cells]
    return next(iter(cells[abs(ratios - usual) > abs(usual) * slack].tolist()), None)


def _dropped(step: ObservedStep) -> list[MicroBatch]:
    """The micro-batches whose gradient had gone by the time of the step."""
    factors = step.combination.factors
    if not factors or any(each.seen.dtype == "float16" for each in step.batches):
        return []  # A loss scaler drops the steps that overflow.
    floor = 1e-3 * max(map(abs, factors.values()))
    return [
        each
        for each in step.batches
        if each.live.any() and all(abs(factors[key]) <= floor for key in each.seen.weights)
    ]


def _broken_updates(training: Training) -> Iterator[Violation]:
    """These hold for any loss."""
    for step in training.steps:
        fault, number, count = step.combination.fault, step.number, len(step.batches)
        last = "micro-batch has" if count == 1 else f"{count} micro-batches have"
        messages = {
            "never applied": f"The last {last} a backward pass, and no optimizer step follows. "
            f"So {sum(each.live.sum() for each in step.batches)} targets are never trained on.",
            "not finite": f"In step {number}, the optimizer is given a gradient with NaN or inf.",
            "not synchronised": f"In step {number}, the ranks apply different gradients to "
            f"{step.combination.parameter}, so their models drift apart.",
            "not cleared": f"The gradient of step {number - 1} is applied again in step {number}. "
            "It was not cleared between them.",
        }
        if fault and (fault != "never applied" or any(b.live.any() for b in step.batches)):
            yield Violation(fault, messages[fault]).placed(step=number)
        elif dropped := _dropped(step):
            message = (
                f"In step {number}, the gradient of {len(dropped)} of {count} micro-batches never "
                "reaches the optimizer. It was cleared or overwritten before the step."
            )
            known = not step.doubt and not training.unknown_loss
            table = _by_batch(step, _due(step, training.policy.loss)) if known else ()
            yield Violation("dropped", message, table, size=len(dropped)).placed(step=number)


def _rescaled(training: Training, steps: list[ObservedStep]) -> Iterator[Violation]:
    if not steps:
        return
    scales = np.array(
        [np.nanmedian(s.label_weights / _due(s, training.policy.loss)) for s in steps]
    )
    weights = np.array([np.nanmedian(step.label_weights) for step in steps])
    tolerance = max(step.tolerance.gradient for step in steps)
    alike = np.ptp(weights) <= 2 * tolerance * weights.min()
    summed = alike and (
        np.ptp(scales) > 4 * tolerance * scales.min()
        or any(abs(weights[0] * ranks - 1) < tolerance for ranks in (1, training.world))
    )
    # A step by hand may scale the gradient as it likes, though alike in every step.
    by_hand = [not any(a.exact for a in step.window.applied.values()) for step in steps]
    usual = np.median(scales[by_hand]) if any(by_hand) and not summed else np.nan
    for step, scale, manual in zip(steps, scales, by_hand, strict=True):
        scale /= 1 if step.combination.knows_scale else abs(usual) if manual else np.nan
        # In half precision, a model that has learned little cannot show its label smoothing.
        slack = 0.15 if step.is_half and not training.source else tolerance
        unread = sum((each.seen.targets == -1).sum() for each in step.batches)
        if abs(scale - 1) > slack + unread / len(step.label_weights):
            due = _due(step, training.policy.loss)
            message = (
                f"In step {step.number}, each of {len(due)} targets weighs "
                f"{as_share(scale * np.median(due))}, not {as_share(np.median(due))}. "
                f"The gradient is {scale:.3g} times what it should be."
            )
            violation = Violation("rescaled", message, _by_batch(step, due), size=float(scale))
            if summed:
                note = " The loss is a sum, so the size of an update follows its number of targets."
                violation = replace(
                    violation,
                    cause="summed",
                    message=f"{message}{note} If that is meant, declare it: --set loss=sum.",
                    warning=True,
                )
            if not (summed and training.policy.loss == "sum"):
                yield violation.placed(step=step.number)
