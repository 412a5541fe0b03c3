"""`documents-isolated`: each position sees its own document's past, and nothing else."""

import numpy as np

from seqcheck.core.spec import Observes
from seqcheck.core.step import LOGIT_SHARE, PADDED, Isolation, LogitProbe, Step
from seqcheck.rules.rule import rule
from seqcheck.rules.violation import Bound, Violation, Violations, in_batch
from seqcheck.trace.table import lines, window
from seqcheck.trace.untraced import UntracedBatch
from seqcheck.trace.vocabulary import example_name


@rule(
    "documents-isolated",
    "model",
    needs="It needs a case in which the model is run.",
    reads=Observes.LOGITS,
    when=lambda step: isinstance(step.attention, Isolation) and step.attention.errors,
)
def documents_isolated(step: Step) -> Violations:
    """A packed document's logits are those it has alone.

    Correct boundaries help only if the attention backend reads them. In transformers, an attention
    mask or a cache beside packed `position_ids` makes sdpa and eager attention ignore them.
    """
    assert isinstance(step.attention, Isolation)
    most = step.tolerance.logits
    leaking = [each for each in step.attention.errors if not (each[1] <= most).all()]
    if not leaking:
        return
    name, errors = leaking[0]
    offset = int(np.argmin(errors <= most))
    shown = window(len(errors), offset)
    table = lines(
        {"offset": shown, "logits off by": (f"{errors[i]:.2g}" for i in shown)},
        marks=[shown.index(offset)],
    )
    # A loader may repeat an example to fill its last batch.
    _, *rest = dict.fromkeys(other for other, _ in leaking)
    others = "".join(f" So do those of {other}." for other in rest[:3])
    message = f"In the batch, the logits of {name} differ from those it has alone.{others}"
    places = zip(step.attention.errors, step.attention.departures, strict=False)
    if place := next((place for (other, _), place in places if other == name and place), ""):
        message += f" The difference is first seen {place}."
    violation = Violation("leak", message, table)
    yield violation.measuring("logit error", Bound("at most", most), errors[offset])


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
def _attention_reads_positions(batch: UntracedBatch) -> Violations:
    """With no model to run, check the known ways to make transformers ignore `position_ids`."""
    mask = batch.mask
    attention = batch.context.attention or ""
    flash = "flash" in attention
    # Segment numbers are for a model that was patched to read them. Flash attention drops a
    # mask of all ones, and reads the boundaries whether or not there is a cache.
    if mask is not None and mask.max() <= 1 and not (flash and batch.real.all()):
        cause = "mask"
        when = "given an attention_mask"
        remedy = "Leave the mask out."
    elif mask is None and batch.context.cache and not flash:
        cause = "cache"
        when = "with the cache on"
        remedy = "Pass use_cache=False."
    # Flash attention reads documents from the positions of one row only.
    elif flash and batch.rows > 1 and not batch.fields.metadata.keys() >= _FLASH_KEYS:
        cause = "several rows"
        when = "given several rows"
        remedy = f"Flatten the batch into one row, or pass {', '.join(sorted(_FLASH_KEYS))}."
    else:
        return
    message = (
        f"position_ids packs several documents in a row, but {when} {attention} attention ignores "
        f"that, so each document attends to those before it. {remedy}"
    )
    yield in_batch(batch, cause, message)


@documents_isolated.also(when=lambda step: isinstance(step.attention, LogitProbe))
def _architecture_isolates(step: Step) -> Violations:
    probe = step.attention
    assert isinstance(probe, LogitProbe)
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
    errors = ["0" if e <= LOGIT_SHARE else f"{e:.1g}" for _, e in tokens]
    table = lines({"token": [name for name, _ in tokens], "logits off by": errors}, wrong[:1])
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
