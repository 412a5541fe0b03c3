"""Rules on what a tiny real model computes from the batches."""

from collections.abc import Iterator
from math import isclose

import numpy as np

from seqcheck.core.observation import Step
from seqcheck.core.result import Line
from seqcheck.core.spec import Observes
from seqcheck.rules.rule import rule
from seqcheck.rules.violation import Bound, Violation, in_batch
from seqcheck.trace.run import Run
from seqcheck.trace.table import window
from seqcheck.trace.untraced import UntracedBatch


def _steps(run: Run) -> list[Step]:
    return [step for observation in run.observations for step in observation.steps]


@rule(
    "documents-isolated",
    "model",
    needs="It needs a case in which the model is run.",
    reads=Observes.LOGITS,
    when=lambda run: any(step.documents for step in _steps(run)),
)
def documents_isolated(run: Run) -> Iterator[Violation]:
    """A packed document's logits are those it has alone.

    Correct boundaries help only if the attention backend reads them. In transformers, an attention
    mask or a cache beside packed `position_ids` makes sdpa and eager attention ignore them.
    """
    for number, step in enumerate(_steps(run), start=1):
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
            places = zip(step.documents, step.departures, strict=False)
            for place in [place for other, place in places if other == name and place][:1]:
                message += f" The difference is first seen {place}."
            violation, most = Violation("leak", message, table), step.tolerance.logits
            yield violation.placed(step=number).measuring(
                "logit error", Bound("at most", most), errors[offset]
            )


_FLASH_KEYS = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}


def _is_packed_for_transformers(batch: UntracedBatch) -> bool:
    starts = batch.declared.get("position_ids")
    return (
        batch.context.attention is not None
        and not batch.policy.cross_documents
        and starts is not None
        and len(batch.segments) > batch.rows
        and bool(batch.splits_in_rows(starts).size)
    )


@documents_isolated.also(when=_is_packed_for_transformers)
def _attention_reads_positions(batch: UntracedBatch) -> Iterator[Violation]:
    """With no model to run, these are the known ways to make transformers ignore them."""
    mask, attention = batch.fields.mask, batch.context.attention or ""
    flash = "flash" in attention
    # Segment numbers are for a model that was patched to read them. Flash attention drops a
    # mask of all ones, and reads the boundaries whether or not there is a cache.
    if mask is not None and mask.max() <= 1 and not (flash and batch.real.all()):
        cause, when, remedy = "mask", "given an attention_mask", "Leave the mask out."
    elif mask is None and batch.context.cache and not flash:
        cause, when, remedy = "cache", "with the cache on", "Pass use_cache=False."
    # Flash attention reads documents from the positions of one row only.
    elif flash and batch.rows > 1 and not batch.fields.metadata.keys() >= _FLASH_KEYS:
        cause, when = "several rows", "given several rows"
        remedy = f"Flatten the batch into one row, or pass {', '.join(sorted(_FLASH_KEYS))}."
    else:
        return
    message = (
        f"position_ids packs several documents in a row, but {when} {attention} attention ignores "
        f"that, so each document attends to those before it. {remedy}"
    )
    yield in_batch(batch, cause, message)


@rule(
    "gradient-matches",
    "model",
    needs="It needs a trained model, and a cross-entropy or sigmoid DPO loss.",
    reads=Observes.GRADIENTS,
    when=lambda run: any(s.gradient_error is not None for s in _steps(run)),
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
                violation = Violation(
                    "logged loss", f"In step {number} the gradient is right.{loss}"
                )
                error = abs(step.loss - step.expected_loss) / max(step.expected_loss, 0.2)
                most = Bound("at most", tolerance)
                yield violation.placed(step=number).measuring("loss error", most, error)
            continue
        message = f"In step {number} the gradient is off by {step.gradient_error:.1%}.{loss}"
        if step.worst_gradient:
            message += f" Its largest error is in {step.worst_gradient}."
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
            violation = Violation(
                "rescaled" if uniform else "misweighted", f"{message} Misweighted: {which}.", table
            )
        else:
            held = ", ".join(list(dict.fromkeys(step.documents))[:8]).replace(", example", ",")
            message += f" The step holds {held}, and no weighting of them explains it."
            violation = Violation("other", message)
        yield violation.placed(step=number).measuring(
            "gradient error", Bound("at most", tolerance), step.gradient_error
        )
