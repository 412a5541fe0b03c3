"""More of `gradient-matches`: each parameter is given the loss's gradient, and moves by it."""

from collections import defaultdict

import numpy as np

from seqcheck.core.explain import listed
from seqcheck.rules.gradient_matches import gradient_matches
from seqcheck.rules.violation import Violation, Violations, first_of
from seqcheck.trace.replicas import Copy
from seqcheck.trace.table import Columns, lines
from seqcheck.trace.training import Training
from seqcheck.trace.windows import LONGEST_IDLE

_USUAL_WEIGHT = 0.03
"""Many weights of a pretrained language model are larger than this."""


def _times(factors: list[float]) -> str:
    least, most = min(factors), max(factors)
    is_one = most - least <= 0.05 * max(abs(least), abs(most), 0.1)
    shown = [np.median(factors)] if is_one else [least, most]
    return " to ".join(f"{round(each, 3 if abs(each - 1) < 0.02 else 2) + 0:.4g}" for each in shown)


@gradient_matches.also(can_pass=False)
def _parameters_are_scaled_alike(training: Training) -> Violations:
    """Report parameters whose gradient is rescaled between the backward pass and the step."""
    for step in training.steps:
        if rescaled := step.combination.rescaled:
            copies = training.replicas.copies_of(rescaled)
            factors = list(rescaled.values())
            message = (
                f"In step {step.number}, the optimizer is given {_times(factors)} times the "
                f"gradient of {training.replicas.named(copies)}, against that of the other "
                "parameters. It changes after the backward pass, as when it is reduced over the "
                "wrong ranks."
            )
            yield Violation("parameters rescaled", message, size=float(np.median(factors)))


@gradient_matches.also(can_pass=False)
def _ranks_clip_by_one_norm(training: Training) -> Violations:
    for step in training.steps:
        if factors := step.combination.clipping:
            message = (
                f"In step {step.number}, each rank clips its part of the gradient by a norm of its "
                "own, which turns the update. Sum the squared norms over the ranks first."
            )
            table = lines({"rank": factors, "clipped to": (f"{f:.3g}" for f in factors.values())})
            yield Violation("clipped apart", message, table)


@gradient_matches.also(when=lambda job: not all(slope.is_right for slope in job.slopes))
def _loss_falls_as_the_gradient_promises(training: Training) -> Violations:
    """Report the smallest groups of parameters whose gradient was found not to be the loss's."""
    wrong = [slope for slope in training.slopes if not slope.is_right]
    fewest = min(len({copy.name for copy in slope.copies}) for slope in wrong)
    wrong = [s for s in wrong if len({copy.name for copy in s.copies}) <= max(2 * fewest - 1, 1)]
    # A wrong gradient spreads back through the model, so the last of them are nearest its cause.
    wrong.reverse()
    copies = [copy for slope in wrong for copy in slope.copies]
    factors = [slope.promised / slope.found if slope.found else np.inf for slope in wrong]
    which = ("" if fewest == 1 else "some of ") + training.replicas.named(copies)
    how = f"{_times(factors)} times" if np.isfinite(factors).all() else "no multiple of"
    message = (
        f"The gradient that the optimizer is given for {which} is not that of the loss. It is "
        f"{how} the true one, by how the loss changes when those weights are moved a little."
    )
    shown = sorted(wrong, key=lambda slope: -abs(slope.error))[:3]
    table: Columns = {
        "moved": [listed((copy.name for copy in slope.copies), 1) for slope in shown],
        "in step": [slope.step for slope in shown],
        "promised": [f"{slope.promised:.3g}" for slope in shown],
        "loss changed": [f"{slope.found:.3g}" for slope in shown],
    }
    size = float(np.median(np.nan_to_num(factors, posinf=1e9)))
    yield Violation("not the loss's", message, lines(table), size=size)


def _without_gradient(training: Training) -> list[Copy]:
    """Return what is called and stepped, in a model that trains, and never given a gradient."""
    replicas = training.replicas
    reached = {copy: facts for copy, facts in replicas.facts.items() if "largest_gradient" in facts}
    is_weighed = sum(step.label_weights.any() for step in training.steps) > LONGEST_IDLE
    if is_weighed and not any(facts["largest_gradient"] for facts in reached.values()):
        reached = {}  # All are zero, as when both of LoRA's matrices start so.
    names = {(replicas.places[copy.rank].stage, copy.name) for copy in reached}
    return [
        copy
        for copy, facts in replicas.facts.items()
        if facts.get("is_called") and copy in training.windows.history.held
        if (replicas.places[copy.rank].stage, copy.name) not in names
    ]


def _unmoved(training: Training) -> dict[str, list[Copy]]:
    """Return, by the reason, the parameters that had a gradient before a step and never moved."""
    replicas = training.replicas
    history = training.windows.history
    found: dict[str, list[Copy]] = defaultdict(list)
    for copies in replicas.copies.values():
        tested = [copy for copy in copies if history.steps[copy]]
        if not tested or not history.moved.isdisjoint(copies):
            continue
        rates = [history.rates[copy] for copy in tested if copy in history.rates]
        facts = replicas.facts[tested[0]]
        # Adam moves a weight by about the rate, and SGD by the rate times its gradient.
        least_move = max(rates, default=0) * min(facts["largest_gradient"], 1) / 100
        if not rates:
            found["No optimizer that steps holds them."] += tested
        elif not any(rates) and history.steps[tested[0]] > LONGEST_IDLE:
            found["Their learning rate is 0 in every step."] += tested
        elif least_move > facts.get("spacing", np.inf) and least_move:
            found["A step is taken, and leaves them as they were."] += tested
    return found


@gradient_matches.also(can_pass=False)
def _every_parameter_trains(training: Training) -> Violations:
    if copies := _without_gradient(training):
        message = (
            f"No gradient but zero ever reaches {training.replicas.named(copies)}, which the "
            "model uses and an optimizer holds. If that is meant, set requires_grad to False."
        )
        yield Violation("no gradient", message, size=len(copies))
    for reason, copies in _unmoved(training).items():
        message = (
            f"These weights get a gradient, and never move: {training.replicas.named(copies)}."
        )
        yield Violation("never moves", f"{message} {reason}", size=len(copies))


@gradient_matches.also(can_pass=False)
def _frozen_parameters_stay_frozen(training: Training) -> Violations:
    facts = training.replicas.facts.items()
    if copies := [c for c, f in facts if f.get("was_frozen") and f.get("largest_gradient")]:
        message = (
            f"Trainable weights took the place of frozen ones: {training.replicas.named(copies)}. "
            "A new nn.Parameter needs the old one's requires_grad."
        )
        yield Violation("thawed", message, warning=True, size=len(copies))


@gradient_matches.also(can_pass=False)
def _steps_outlast_rounding(training: Training) -> Violations:
    peaks = training.job[0].all("rounding")
    if peaks and (peak := peaks[-1])["largest"] < _USUAL_WEIGHT:
        message = (
            f"The optimizer steps weights in {peak['dtype']}, with no float32 copy. At a learning "
            f"rate of {peak['rate']:.2g}, every step of a weight over about {peak['largest']:.1g} "
            "is rounded away. Keep the weights in float32, under mixed precision."
        )
        yield Violation("rounded away", message, warning=True)


@gradient_matches.also(can_pass=False)
def _model_is_in_training_mode(training: Training) -> Violations:
    if step := first_of(each.step for each in training.batches if each.seen.dropout_is_off):
        message = (
            f"From step {step} on, the model trains in eval mode, so its dropout is off. "
            "Call train() on it, as after an evaluation."
        )
        yield Violation("eval mode", message, warning=True)
