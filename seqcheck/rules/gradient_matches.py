"""`gradient-matches`: each label weighs its share in the step, and the step is applied."""

from dataclasses import replace
from itertools import groupby
from math import isclose

import numpy as np

from seqcheck.core.explain import listed
from seqcheck.core.loss import Loss, due_weights
from seqcheck.core.observation import Array
from seqcheck.core.result import Line
from seqcheck.core.rollouts import ESTIMATE, Rollouts
from seqcheck.core.spec import Observes
from seqcheck.core.step import FULL_PRECISION, Gradient, LossProbe, Step
from seqcheck.rules.rollout_rows import (
    NOTHING,
    fitting_divisors,
    is_close,
    is_of_the_divisor,
    weighed_rows,
    weights_table,
)
from seqcheck.rules.rule import rule
from seqcheck.rules.violation import Bound, Violation, Violations, at, first
from seqcheck.trace.table import lines
from seqcheck.trace.training import (
    MicroBatch,
    ObservedStep,
    Training,
    as_share,
    is_dropped,
)


@rule(
    "gradient-matches",
    "model",
    needs="It needs a trained model, and a cross-entropy or sigmoid DPO loss.",
    reads=Observes.GRADIENTS,
    when=lambda step: isinstance(step.gradient, Gradient),
)
def gradient_matches(step: Step) -> Violations:
    """Loss and gradient equal those of each example run alone, for any split or layout.

    A wrong denominator shows in no batch. It rescales the step, or weights examples by the
    micro-batch that they happen to share.
    """
    gradient = step.gradient
    assert isinstance(gradient, Gradient)
    most = Bound("at most", step.tolerance.gradient)
    loss = ""
    if gradient.loss is not None:
        loss = f" The loss is {gradient.loss:.4f}, and should be {gradient.expected_loss:.4f}."
    if not gradient.error <= most.value:
        violation = _wrong_gradient(step, gradient, loss)
        yield violation.measuring("gradient error", most, gradient.error)
    elif gradient.loss is not None and not isclose(
        gradient.loss, gradient.expected_loss, rel_tol=most.value, abs_tol=2e-4
    ):
        violation = Violation("logged loss", f"In step {step.number} the gradient is right.{loss}")
        error = abs(gradient.loss - gradient.expected_loss) / max(gradient.expected_loss, 0.2)
        yield violation.measuring("loss error", most, error)


def _wrong_gradient(step: Step, gradient: Gradient, loss: str) -> Violation:
    tolerance = step.tolerance.gradient
    message = f"In step {step.number} the gradient is off by {gradient.error:.1%}.{loss}"
    if gradient.worst:
        message += f" Its largest error is in {gradient.worst}."
    wrong = [name for name, factor in gradient.factors.items() if abs(factor - 1) > tolerance]
    if not (gradient.unexplained <= tolerance and wrong):
        names = list(dict.fromkeys(each.name for each in step.documents))
        held = ", ".join(names[:8]).replace(", example", ",")
        message += f" The step holds {held}, and no weighting of them explains it."
        return Violation("other", message)
    names = list(gradient.factors)[:8]
    columns = {
        "document": [name.removeprefix("example ") for name in names],
        "weight": [f"{gradient.factors[name]:.3f}" for name in names],
        "expected": ["1"] * len(names),
    }
    table = lines(columns, marks=(at for at, name in enumerate(names) if name in wrong))
    uniform = np.ptp(list(gradient.factors.values())) <= 10 * tolerance
    message += f" Misweighted: {', '.join(wrong[:8])}."
    return Violation("rescaled" if uniform else "misweighted", message, table)


_SHIFTS = {0: "unshifted", 2: "shifted twice"}


@gradient_matches.also(when=lambda step: isinstance(step.gradient, LossProbe))
def _architecture_has_the_usual_loss(step: Step) -> Violations:
    probe = step.gradient
    assert isinstance(probe, LossProbe)
    if probe.gradient_error <= FULL_PRECISION.gradient:
        return
    table: tuple[Line, ...] = ()
    scaled = f"So the gradient is {probe.scale:.2f} times what it should be."
    if probe.shift in _SHIFTS:
        cause = _SHIFTS[probe.shift]
        label = "the label after next" if probe.shift else "its own label"
        message = f"scores each token against {label}, and not against the next one."
        table = lines({"token": ["b0"], "predicts": [f"b{probe.shift}"]}, [0])
        table += lines({"expected": ["b1"]})
    elif probe.shift and probe.counted and not probe.uses_count:
        cause = "count ignored"
        message = (
            "takes num_items_in_batch and ignores it, so the Trainer adds up the micro-batches' "
            f"mean losses. {scaled}"
        )
    elif probe.shift and probe.counted not in (None, probe.targets):
        cause = "miscounted"
        message = (
            f"has its loss divided by {probe.counted}, the Trainer's count of labels, but only "
            f"{probe.targets} of them are predicted. {scaled}"
        )
    else:
        cause = "other loss"
        message = (
            "does not train on the next-token cross-entropy of its logits. The gradient is off by "
            f"{probe.gradient_error:.1%}."
        )
    violation = Violation(cause, f"A tiny {probe.model_type} {message}", table)
    most = Bound("at most", FULL_PRECISION.gradient)
    yield violation.measuring("probed gradient error", most, probe.gradient_error)


_DIVIDES_BY = {
    "token": "the sampled tokens of the whole step",
    "sequence": "each completion's length, and the step's completions",
    "constant": "the longest that a completion may be, and the step's completions",
    "micro_batch": "each micro-batch's sampled tokens, and the micro-batches",
    "completion": "the step's completions",
    ESTIMATE: "an even share of the generation batch's tokens",
}


@gradient_matches.also(when=weighed_rows)
def _divided_as_documented(rollouts: Rollouts) -> Violations:
    divisor = str(rollouts.divisor)
    for step in weighed_rows(rollouts):
        fitting = fitting_divisors(step)
        number = step[0].row.step + 1
        if divisor in fitting or not is_of_the_divisor(rollouts, step):
            continue
        factors = [e.weight / e.due(divisor) for e in step if abs(e.due(divisor)) > 10 * NOTHING]
        message = f"In step {number}, the loss should divide by {_DIVIDES_BY[divisor]}."
        cause = "rescaled" if is_close(factors, factors[0]) else "misweighted"
        if cause == "rescaled":
            message += f" Its weights are {factors[0]:.3g} times what that gives."
        # The estimate is right on average, over the steps of a generation batch.
        only_warns = divisor == "token" and ESTIMATE in fitting
        if only_warns or (fitting and cause != "rescaled"):
            message += f" It divides by {_DIVIDES_BY[ESTIMATE if only_warns else fitting[0]]}."
        cause = "estimated divisor" if only_warns else cause
        yield Violation(cause, message, weights_table(step, divisor), only_warns)


_MEANS: dict[Loss, str] = {
    "batch_mean": "the mean of its micro-batches' means",
    "example_mean": "the mean of its examples' means",
    "rank_mean": "the mean of its ranks' means",
}


def weighed_steps(training: Training) -> list[ObservedStep]:
    if training.unknown_loss:
        return []
    return [step for step in training.steps if step.combination.factors and not step.doubt]


@gradient_matches.also(can_pass=False)
def _each_step_is_applied(training: Training) -> Violations:
    """Report the faults in applying a step. They are faults under any loss."""
    for step in training.steps:
        fault = step.combination.fault
        number = step.number
        count = len(step.batches)
        last = "micro-batch has" if count == 1 else f"{count} micro-batches have"
        unequal = training.replicas.copies_of(step.combination.unequal)
        messages = {
            "never applied": f"The last {last} a backward pass, and no optimizer step follows. "
            f"So {len(step.label_weights)} targets are never trained on.",
            "not finite": f"In step {number}, the optimizer is given a gradient with NaN or inf.",
            "not synchronised": f"In step {number}, the ranks apply different gradients to "
            f"{listed((copy.name for copy in unequal), 4)}, so their models drift apart.",
            "not cleared": f"The gradient of step {number - 1} is applied again in step {number}. "
            "It was not cleared between them.",
        }
        if idle := step.combination.idle:
            where = training.replicas.where(idle)
            message = f"In step {number}, no optimizer steps{where}, though the other ranks' do."
            yield Violation(fault, message)
        elif fault and (fault != "never applied" or step.label_weights.size):
            yield Violation(fault, messages[fault])
        elif dropped := _dropped(step):
            message = (
                f"In step {number}, the gradient of {len(dropped)} of {count} micro-batches never "
                "reaches the optimizer. It was cleared or overwritten before the step."
            )
            known = not step.doubt and not training.unknown_loss
            shown = _by_batch(step, _due(step, training.policy.loss)) if known else ()
            yield Violation("dropped", message, shown, size=len(dropped))


@gradient_matches.also(when=weighed_steps)
def _labels_weigh_their_share(training: Training) -> Violations:
    """Report steps whose labels weigh unevenly, or else those that are rescaled as a whole."""
    loss = training.policy.loss
    steps = weighed_steps(training)
    uneven = [step for step in steps if _is_uneven(step, loss)]
    for step in uneven:
        if not _dropped(step):
            fits = [mean for mean in _MEANS if not _is_uneven(step, mean)]
            warns = bool(fits) and training.intent.may_choose_its_mean
            yield replace(_misweighted(step, loss, fits), size=_worst(step, loss), warning=warns)
    # In a wrongly weighted run, a step of one micro-batch is even, and would be reported too.
    if not uneven:
        yield from _rescaled(training, [step for step in steps if not _dropped(step)])


def is_rescaled(training: Training, step: ObservedStep) -> bool:
    """True if a step's labels weigh less than is due, as they would after clipping."""
    if training.unknown_loss or step.doubt:
        return False
    return bool(np.nanmedian(_ratios(step, training.policy.loss)) < 1 - step.tolerance.gradient)


def _due(step: ObservedStep, loss: Loss) -> Array:
    """Return the weight that each label should have."""
    examples = [
        (each.seen.rank, number, len(list(labels)))
        for number, each in enumerate(step.batches)
        for _, labels in groupby(each.documents[each.live].tolist())
    ]
    return np.repeat(due_weights(examples, loss), [count for _, _, count in examples])


def _ratios(step: ObservedStep, loss: Loss) -> Array:
    """Return each label's weight as a multiple of the weight that it should have."""
    return np.asarray(step.label_weights / _due(step, loss))


def _out_of_proportion(step: ObservedStep, ratios: Array, errors: Array) -> Array:
    """Return whether each label's ratio of found to due weight differs from the others'."""
    usual = np.nanmedian(ratios)
    return np.asarray(abs(ratios - usual) > abs(usual) * (step.tolerance.gradient + 5 * errors))


def _is_uneven(step: ObservedStep, loss: Loss) -> bool:
    errors = np.concatenate([each.seen.errors.ravel()[each.live] for each in step.batches])
    return any(_out_of_proportion(step, _ratios(step, loss), errors))


def _worst(step: ObservedStep, loss: Loss) -> float:
    """Return the largest factor by which a weight is off, which is negative for a wrong sign."""
    ratios = _ratios(step, loss)
    ratios = ratios[np.isfinite(ratios) & (ratios != 0)]
    if (ratios < 0).any():
        return float(ratios.min())
    return float(np.maximum(ratios, 1 / ratios).max(initial=1))


def _by_micro_batch(step: ObservedStep, due: Array) -> list[tuple[MicroBatch, Array, Array]]:
    """Return each micro-batch with a known weight, with its labels' found and due weights."""
    cuts = np.cumsum([each.live.sum() for each in step.batches])[:-1]
    parts = zip(step.batches, np.split(step.label_weights, cuts), np.split(due, cuts), strict=True)
    return [part for part in parts if np.isfinite(part[1]).any()]


def _by_batch(step: ObservedStep, due: Array) -> tuple[Line, ...]:
    """Return a table with a column for each micro-batch."""
    shown = [
        (each, float(np.nanmedian(found)), float(np.median(wanted)))
        for each, found, wanted in _by_micro_batch(step, due)[:12]
    ]
    marks = [i for i, (_, a, b) in enumerate(shown) if abs(a / b - 1) > step.tolerance.gradient]
    return lines(
        {
            "micro-batch": range(1, len(shown) + 1),
            "rank": [each.seen.rank for each, _, _ in shown],
            "targets": [each.live.sum() for each, _, _ in shown],
            "each weighs": [as_share(found) for _, found, _ in shown],
            "expected": [as_share(wanted) for _, _, wanted in shown],
        },
        marks,
    )


def _misweighted(step: ObservedStep, loss: Loss, fits: list[Loss]) -> Violation:
    """`fits` are the usual means that explain the step's weights."""
    due = _due(step, loss)
    least, most = (as_share(float(f(step.label_weights))) for f in (np.nanmin, np.nanmax))
    message = f"In step {step.number}, the weights of targets range from {least} to {most}."
    if fits:
        message += f" The loss is {_MEANS[fits[0]]}."
    message += f" If that is meant, declare it: --set loss={fits[0] if fits else 'any'}."
    for each, found, wanted in _by_micro_batch(step, due):
        errors = each.seen.errors.ravel()[each.live]
        for label in first(_out_of_proportion(step, found / wanted, errors)):
            expected = np.zeros(each.live.size)
            expected[each.live] = wanted
            weights = {"weight": each.weights(step.combination), "expected weight": expected}
            extra = {
                name: np.where(each.live, list(map(as_share, values)), "-")
                for name, values in weights.items()
            }
            cell = np.flatnonzero(each.live)[label]
            if (violation := at(each.batch, cell, "misweighted", message, extra=extra)).table:
                return violation
    return Violation("misweighted", message, _by_batch(step, due))


def _dropped(step: ObservedStep) -> list[MicroBatch]:
    """Return the micro-batches whose gradient had gone by the time of the step."""
    return [b for b in step.batches if b.live.any() and is_dropped(b.seen, step.window)]


def _rescaled(training: Training, steps: list[ObservedStep]) -> Violations:
    if not steps:
        return
    loss = training.policy.loss
    scales = np.array([np.nanmedian(_ratios(s, loss)) for s in steps])
    weights = np.array([np.nanmedian(step.label_weights) for step in steps])
    tolerance = max(step.tolerance.gradient for step in steps)
    alike = np.ptp(weights) <= 2 * tolerance * weights.min()
    summed = alike and (
        np.ptp(scales) > 4 * tolerance * scales.min()
        or any(abs(weights[0] * ranks - 1) < tolerance for ranks in (1, training.data_ranks))
    )
    # A step by hand may scale the gradient as it likes, though alike in every step.
    by_hand = [step.window.is_by_hand for step in steps]
    usual = np.median(scales[by_hand]) if any(by_hand) and not summed else np.nan
    for step, scale, manual in zip(steps, scales, by_hand, strict=True):
        scale /= 1 if step.combination.knows_scale else abs(usual) if manual else np.nan
        unread = sum(each.seen.unread for each in step.batches)
        if abs(scale - 1) > tolerance + unread / len(step.label_weights):
            due = _due(step, loss)
            message = (
                f"In step {step.number}, each of {len(due)} targets weighs "
                f"{as_share(scale * np.median(due))}, not {as_share(np.median(due))}. "
                f"The gradient is {scale:.3g} times what it should be."
            )
            table = _by_batch(step, due)
            if not summed:
                yield Violation("rescaled", message, table, size=float(scale))
            elif loss != "sum":
                message += (
                    " The loss is a sum, so the size of an update follows its number of targets. "
                    "If that is meant, declare it: --set loss=sum."
                )
                yield Violation("summed", message, table, size=float(scale))
