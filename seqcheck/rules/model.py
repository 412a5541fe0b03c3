"""Rules on what a tiny real model computes from the batches."""

from collections.abc import Iterator
from math import isclose

import numpy as np

from seqcheck.core.observation import Step
from seqcheck.core.result import Line
from seqcheck.rules.rule import rule
from seqcheck.rules.violation import Violation
from seqcheck.trace.run import Run
from seqcheck.trace.table import window


def _steps(run: Run) -> list[Step]:
    return [step for observation in run.observations for step in observation.steps]


@rule(
    "documents-isolated", "model", applies=lambda run: any(step.documents for step in _steps(run))
)
def documents_isolated(run: Run) -> Iterator[Violation]:
    """A packed document's logits are those it has alone.

    Correct boundaries help only if the attention backend reads them. In transformers, an attention
    mask or a cache beside packed `position_ids` makes sdpa and eager attention ignore them.
    """
    for step in _steps(run):
        leaking = [
            (name, errors)
            for name, errors in zip(step.documents, step.logit_errors, strict=True)
            if not (errors <= step.tolerance.logits).all()
        ]
        for name, errors in leaking[:1]:
            offset = int(np.argmin(errors <= step.tolerance.logits))
            shown = window(len(errors), offset)
            table = (
                Line(label="offset", cells=tuple(map(str, shown))),
                Line(
                    label="logits off by",
                    cells=tuple(f"{errors[i]:.2g}" for i in shown),
                    marks=(shown.index(offset),),
                ),
            )
            # A loader may repeat an example to fill its last batch.
            _, *rest = dict.fromkeys(other for other, _ in leaking)
            others = "".join(f" So do those of {other}." for other in rest[:3])
            message = f"In the batch, the logits of {name} differ from those it has alone.{others}"
            yield Violation("leak", message, table)


@rule(
    "gradient-matches",
    "model",
    applies=lambda run: any(s.gradient_error is not None for s in _steps(run)),
)
def gradient_matches(run: Run) -> Iterator[Violation]:
    """Loss and gradient equal those of each example run alone, for any split or layout.

    A wrong denominator shows in no batch. It rescales the step, or weights examples by the
    micro-batch that they happen to share.
    """
    for number, step in enumerate(_steps(run), start=1):
        if step.gradient_error is None or step.expected_loss is None:
            continue
        tolerance = step.tolerance.gradient
        loss = (
            ""
            if step.loss is None
            else f" The loss is {step.loss:.4f}, and should be {step.expected_loss:.4f}."
        )
        if step.gradient_error <= tolerance:
            if step.loss is not None and not isclose(
                step.loss, step.expected_loss, rel_tol=tolerance, abs_tol=2e-4
            ):
                yield Violation("logged loss", f"In step {number} the gradient is right.{loss}")
            continue
        message = f"In step {number} the gradient is off by {step.gradient_error:.1%}.{loss}"
        wrong = {name: w for name, w in step.weights.items() if abs(w - 1) > tolerance}
        if step.unexplained <= tolerance and wrong:
            names = list(step.weights)[:8]
            table = (
                Line(
                    label="document", cells=tuple(name.removeprefix("example ") for name in names)
                ),
                Line(label="weight", cells=tuple(f"{step.weights[name]:.3f}" for name in names)),
                Line(
                    label="expected",
                    cells=("1",) * len(names),
                    marks=tuple(i for i, n in enumerate(names) if n in wrong),
                ),
            )
            uniform = np.ptp(list(step.weights.values())) <= 10 * tolerance
            which = ", ".join(list(wrong)[:8])
            yield Violation(
                "rescaled" if uniform else "misweighted", f"{message} Misweighted: {which}.", table
            )
        else:
            yield Violation("other", f"{message} No weighting of the examples explains it.")
