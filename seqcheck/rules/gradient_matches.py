"""`gradient-matches`: each label weighs its share in the step, and the step is applied."""

from collections.abc import Iterator
from dataclasses import replace
from math import isclose

import numpy as np

from seqcheck.core.result import Line
from seqcheck.core.rollouts import ESTIMATE, Rollouts
from seqcheck.core.spec import Observes
from seqcheck.core.step import (
    FULL_PRECISION,
    Gradient,
    LossProbe,
    Step,
)
from seqcheck.rules.observed_weights import (
    _broken_updates,
    _dropped,
    _misweighted,
    _rescaled,
    _uneven,
    _worst,
    weighed_steps,
)
from seqcheck.rules.rollout_rows import (
    NOTHING,
    fitting_divisors,
    is_close,
    is_of_the_divisor,
    weighed_rows,
    weights_table,
)
from seqcheck.rules.rule import rule
from seqcheck.rules.violation import Bound, Violation
from seqcheck.trace.table import lines
from seqcheck.trace.training import Training


@rule(
    "gradient-matches",
    "model",
    needs="It needs a trained model, and a cross-entropy or sigmoid DPO loss.",
    reads=Observes.GRADIENTS,
    when=lambda step: isinstance(step.gradient, Gradient),
)
def gradient_matches(step: Step) -> Iterator[Violation]:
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
        violation = _wrong_gradient(step, gradient, loss).placed(step=step.number)
        yield violation.measuring("gradient error", most, gradient.error)
    elif gradient.loss is not None and not isclose(
        gradient.loss, gradient.expected_loss, rel_tol=most.value, abs_tol=2e-4
    ):
        violation = Violation("logged loss", f"In step {step.number} the gradient is right.{loss}")
        error = abs(gradient.loss - gradient.expected_loss) / max(gradient.expected_loss, 0.2)
        yield violation.placed(step=step.number).measuring("loss error", most, error)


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
def _architecture_has_the_usual_loss(step: Step) -> Iterator[Violation]:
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
        table = (
            Line(label="token", cells=("b0",)),
            Line(label="predicts", cells=(f"b{probe.shift}",), marks=(0,)),
            Line(label="expected", cells=("b1",)),
        )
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
def _divided_as_documented(rollouts: Rollouts) -> Iterator[Violation]:
    divisor = str(rollouts.divisor)
    for step in weighed_rows(rollouts):
        fitting, number = fitting_divisors(step), step[0].row.step + 1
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
        yield Violation(cause, message, weights_table(step, divisor), only_warns).placed(
            step=number
        )


@gradient_matches.also(when=lambda job: weighed_steps(job) or any(_broken_updates(job)))
def _targets_weigh_their_share(training: Training) -> Iterator[Violation]:
    yield from _broken_updates(training)
    even = []
    for step in weighed_steps(training):
        if not _uneven(step, training.policy.loss).any():
            even.append(step)
        elif not _dropped(step):
            violation = replace(
                _misweighted(step, training.policy.loss), size=_worst(step, training.policy.loss)
            )
            yield violation.placed(step=step.number)
    # One micro-batch of a wrongly weighted run is even by itself, and would be reported twice.
    if len(even) == len(weighed_steps(training)):
        yield from _rescaled(training, [step for step in even if not _dropped(step)])
