"""The model rules, on what a tiny model of one architecture does with a correct batch."""

from collections.abc import Iterator

from seqcheck.core.observation import FULL_PRECISION
from seqcheck.core.probes import LOGIT_SHARE, PADDED, LogitProbe, LossProbe
from seqcheck.core.result import Line
from seqcheck.rules.model import documents_isolated, gradient_matches
from seqcheck.rules.violation import Bound, Violation
from seqcheck.trace.vocabulary import example_name

_SHIFTS = {0: "unshifted", 2: "shifted twice"}


@documents_isolated.also()
def _architecture_isolates(probe: LogitProbe) -> Iterator[Violation]:
    tokens = [
        (f"{example_name(document)}{offset}", error)
        for document, errors in enumerate(probe.errors)
        for offset, error in enumerate(errors)
    ]
    wrong = [index for index, (_, error) in enumerate(tokens) if not error <= LOGIT_SHARE]
    if not wrong:
        return
    name, error = tokens[wrong[0]]
    cause, message = _how_it_differs(probe, name)
    table = (
        Line(label="token", cells=tuple(name for name, _ in tokens)),
        Line(
            label="logits off by",
            cells=tuple("0" if e <= LOGIT_SHARE else f"{e:.1g}" for _, e in tokens),
            marks=(wrong[0],),
        ),
    )
    violation = Violation(cause, f"A tiny {probe.model_type} {message}", table)
    yield violation.measuring("probed logit error", Bound("at most", LOGIT_SHARE), error)


def _how_it_differs(probe: LogitProbe, token: str) -> tuple[str, str]:
    given = ", ".join(probe.boundaries)
    if not given:
        return "sees ahead", f"is not causal: the logits of {token} change with later tokens."
    source = "the padding's ids" if given in PADDED else "the tokens of the document before"
    why = f"They change with {source}." if probe.reads_others else f"They ignore {source}."
    differ = f"the logits of {token} differ from those that it has alone. {why}"
    if given in PADDED:
        return "padding", f"is affected by {given.replace('_', ' ')}: despite the mask, {differ}"
    message = f"does not isolate packed documents: given {given}, with {probe.attention}, {differ}"
    return "leak" if probe.reads_others else "offset", message


@gradient_matches.also()
def _architecture_has_the_usual_loss(probe: LossProbe) -> Iterator[Violation]:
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
