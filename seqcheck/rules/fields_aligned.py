"""The rule on the shapes and types of a batch's fields, and on its masks."""

import numpy as np

from seqcheck.core.fields import (
    ATTENTION_MASK,
    BOUNDARY_KEYS,
    IGNORE,
    IMAGE_KEYS,
    POSITIONS,
    SEQ_IDX,
    TOKEN_TYPES,
)
from seqcheck.core.observation import Crash
from seqcheck.core.rollouts import Rollouts
from seqcheck.core.spec import Observes
from seqcheck.rules.images_aligned import has_images
from seqcheck.rules.rollout_rows import NOTHING, TOLERANCE, has_whole_rows, in_row, whole_rows
from seqcheck.rules.rule import rule
from seqcheck.rules.violation import (
    Bound,
    Violation,
    Violations,
    at,
    first,
    first_of,
    in_batch,
    in_records,
)
from seqcheck.trace.batch import Batch
from seqcheck.trace.dataset import RecordFlag, Records
from seqcheck.trace.grid import Misaligned
from seqcheck.trace.run import OtherRows, Run
from seqcheck.trace.traced import TracedBatch
from seqcheck.trace.vocabulary import IMAGE

_IMAGE_FIELDS = {*IMAGE_KEYS, TOKEN_TYPES.name}
_STRUCTURE_KEYS = (*ATTENTION_MASK.keys, *POSITIONS.keys, *SEQ_IDX.keys, *BOUNDARY_KEYS)


@rule("fields-aligned", "batch", reads=Observes.BATCHES | Observes.ROLLOUTS)
def fields_aligned(batch: Batch) -> Violations:
    """Per-token fields share one shape and a sane dtype, and masks cover exactly the real tokens.

    A field of another shape is broadcast or rejected deep inside the model. A mask that hides a
    token, or shows padding, changes what every later token attends to.
    """
    for problem in batch.fields.problems:
        violation = in_batch(batch, problem.cause, problem.message, field=problem.key)
        yield violation.measuring(problem.cause, problem.expected, problem.found)
    for cell in first(batch.live & (batch.predicts < 0)):
        message = f"The target of {batch.name(cell)} is negative, and only {IGNORE} is ignored."
        if batch.predicts[cell] == -1 and isinstance(batch, TracedBatch):
            message += " If a collator's loss ignores -1, say so: --set ignore_index=-1."
        violation = at(batch, cell, "ignore index", message, show="predicts")
        yield violation.measuring("target", IGNORE, batch.predicts[cell])
    # A mask hides padding only from attention: the embedding looks it up all the same. Among real
    # tokens, other negative ids than -100 are how some models mark the place of an image.
    if batch.tokens.min(initial=0) < 0:
        for cell in first((batch.tokens == IGNORE) | (batch.padding & (batch.tokens < 0))):
            token = batch.tokens[cell]
            what = "are padded with" if batch.padding[cell] else "hold"
            message = f"The tokens {what} {token}, which no embedding has."
            violation = at(batch, cell, "negative id", message, show="mask")
            yield violation.measuring("count", 0, np.count_nonzero(batch.tokens == token))


@fields_aligned.also(when=lambda crash: crash.rule == "fields-aligned")
def _can_be_read(crash: Crash) -> Violations:
    yield Violation(crash.cause, crash.message)


@fields_aligned.also()
def _is_a_grid(problem: Misaligned) -> Violations:
    yield Violation("unreadable", f"The batch is not a grid of tokens. {problem}")


@fields_aligned.also()
def _mask_covers(batch: TracedBatch) -> Violations:
    def wrong(cell: int, cause: str, message: str) -> Violation:
        due = int(batch.real[cell])
        return at(batch, cell, cause, message, show="mask").measuring("mask", due, 1 - due)

    mask = batch.mask
    if mask is None:
        if batch.fields.dense_mask is None and not batch.declared_starts and batch.width:
            after_padding = np.flatnonzero(batch.real[1:] & ~batch.real[:-1]) + 1
            if (cell := first_of(after_padding[after_padding % batch.width > 0])) is not None:
                message = f"Padding precedes {batch.name(cell)}, and no mask hides it."
                yield wrong(cell - 1, "padding shown", message)
        return
    shown = mask != 0
    for cell in first(batch.real & ~shown):
        message = f"The attention mask hides {batch.name(cell)}, which is a real token."
        yield wrong(cell, "token hidden", message)
    # Segment numbers may give padding a segment; boundaries-consistent judges those.
    if mask.max(initial=0) <= 1:
        for cell in first(shown & ~batch.real):
            yield wrong(cell, "padding shown", "The attention mask marks padding as a real token.")


@fields_aligned.also(when=lambda batch: batch.fields.dense_mask is not None)
def _dense_mask_covers(batch: TracedBatch) -> Violations:
    causal = np.tri(batch.width, dtype=bool)
    for start, attends, real, documents in batch.attention():
        own = causal & real & (documents[:, None] == documents)
        faults = {
            "sees the future": (attends & ~causal, "attend to a later place, which holds"),
            "padding shown": (attends & causal & ~real, "attend to"),
            "token hidden": (own & ~attends, "not attend to"),
        }
        for cause, (wrong, verb) in faults.items():
            if wrong[real].any():
                query, key = np.argwhere(wrong & real[:, None])[0] + start
                message = f"The dense mask lets {batch.name(query)} {verb} {batch.name(key)}."
                yield at(batch, key, cause, message, show="mask")


@fields_aligned.also(when=lambda batch: batch.fields.dense_mask is not None)
def _float_mask_is_additive(batch: TracedBatch) -> Violations:
    dense = batch.fields.dense_mask
    assert dense is not None
    if dense.dtype.kind == "f" and batch.fields.token_key.endswith("input_ids"):
        for row, mask in zip(batch.attention(), dense, strict=False):
            # A score that is lowered by less than 10 keeps a share that bf16 can hold.
            weak = ~row.attends & (mask > -10)
            if weak.any():
                query, key = np.argwhere(weak)[0]
                cell = row.start + key
                message = (
                    f"The dense mask holds {mask[query, key]:g} where it should hide "
                    f"{batch.name(cell)}. transformers adds a float mask to the scores, so it "
                    "hides nothing. Use a boolean mask, or 0 and the dtype's minimum."
                )
                yield at(batch, cell, "float mask", message, warning=True)


@fields_aligned.also(when=lambda batch: batch.policy.padding_side != "any")
def _padded_on_declared_side(batch: TracedBatch) -> Violations:
    side = batch.policy.padding_side
    # Pairs under separate keys may have been joined for reading, which moves their padding.
    if batch.fields.mask is None or batch.fields.side or batch.shares_rows or not batch.width:
        return
    real = batch.real.reshape(batch.rows, batch.width)
    edge, other = (0, "left") if side == "right" else (batch.width - 1, "right")
    for row in first(real.any(axis=1) & ~real[:, edge]):
        message = f"Row {row} has padding on the {other}, and padding_side is {side}."
        cell = row * batch.width + edge
        violation = at(batch, cell, "side", message, show="mask", field="attention_mask")
        mask = batch.fields.mask.tolist()
        yield violation.measuring("value", Bound("not", mask), mask)


def _lost(batches: list[TracedBatch], others: list[TracedBatch]) -> Violations:
    """Yield a violation for each key that one of `batches` lacks and one of `others` has."""
    keys = {key for other in others if len(other.cells) for key in other.snapshot.keys}
    for batch in (batch for batch in batches if len(batch.cells)):
        # With one document a row and no padding, these fields would say only what is assumed.
        trivial = not (batch.padding.any() or batch.shares_rows)
        due = keys if IMAGE in batch.tokens else keys - _IMAGE_FIELDS
        for key in sorted(due - batch.snapshot.keys):
            if not (trivial and key.endswith(_STRUCTURE_KEYS)):
                rows = f"{batch.rows} row{'' if batch.rows == 1 else 's'}"
                message = f"A batch of {rows} has no {key}, which the batch of other rows has."
                yield in_batch(batch, "field lost", message).lacking(key)


@fields_aligned.also(when=lambda run: len(run.collated) > 1)
def _same_keys_in_every_batch(run: Run) -> Violations:
    yield from _lost(run.collated, run.collated)


@fields_aligned.also()
def _same_keys_on_other_rows(runs: OtherRows) -> Violations:
    yield from _lost(runs.run.collated, runs.other.collated)
    yield from _lost(runs.other.collated, runs.run.collated)


@fields_aligned.also(when=lambda run: run.per_token_keys and run.batches)
def _unnamed_fields_as_wide(run: Run) -> Violations:
    batches = run.collated
    shapes = [shape for batch in batches for shape in batch.fields.shapes.values()]
    rows = sorted({rows for rows, _ in shapes})
    widths = sorted({width for _, width in shapes})
    if batches and len(batches[0].cells):
        batch = batches[0]
        for key, axes, axis, has_rows in run.per_token_keys:
            shape: tuple[int, ...] = getattr(batch.snapshot.arrays.get(key), "shape", ())
            if len(shape) == axes and shape[axis] not in widths:
                message = (
                    f"{key} grows with the tokens, so it should be as wide. It has shape "
                    f"{list(shape)}, and the tokens are {' and '.join(map(str, widths))} wide."
                )
                violation = in_batch(batch, "unnamed field", message, field=key)
                yield violation.measuring("width", widths[-1], shape[axis])
            elif len(shape) == axes and has_rows and shape[0] not in rows:
                message = (
                    f"{key} grows with the tokens, so it should have as many rows. It has shape "
                    f"{list(shape)}, and the tokens have {rows[-1]} rows."
                )
                yield in_batch(batch, "unnamed field's rows", message)


@fields_aligned.also(when=lambda records: records.vocabulary)
def _ids_have_embeddings(records: Records) -> Violations:
    text = f"they hold an id that the model's {records.vocabulary:,} embeddings do not have."
    yield from in_records(records.having(RecordFlag.UNKNOWN_ID), "unknown id", text, warning=False)


@fields_aligned.also(when=has_images)
def _token_types_mark_the_images(batch: TracedBatch) -> Violations:
    if TOKEN_TYPES.name not in batch.fields.others:
        return
    types = batch.fields.others[TOKEN_TYPES.name].ravel()
    for cell in first(batch.real & ((types != 0) != (batch.tokens == IMAGE))):
        what = "text" if batch.tokens[cell] == IMAGE else "an image"
        message = f"{TOKEN_TYPES.name} marks {batch.name(cell)} as {what}."
        yield at(batch, cell, "token type", message, extra={"type": types})


@fields_aligned.also(when=lambda run: run.encoding.images and len(run.stages) > 1)
def _image_fields_reach_the_model(run: Run) -> Violations:
    if not run.final.keys:
        return
    for key in sorted(run.keys & _IMAGE_FIELDS - run.final.keys):
        message = f"The collator makes {key}, and the model is never given it."
        yield in_batch(run.final.batches[0], "field not passed on", message)


@fields_aligned.also(when=has_whole_rows)
def _fields_lie_at_their_tokens(rollouts: Rollouts) -> Violations:
    for row, sample, due in whole_rows(rollouts):
        if not due.any():
            continue
        for key in sample.values.keys() & row.values.keys():
            wanted = np.zeros(len(due))
            found = row.values[key]
            wanted[np.flatnonzero(row.visible)[len(sample.prompt) :]] = sample.values[key]
            for cell in first(due & ~np.isclose(found, wanted, rtol=1e-3)):
                message = f"At {rollouts.name(row.tokens[cell])}, {key} is not that token's own."
                spelt = {key: [f"{v:.4g}" for v in found], "expected": [f"{v:.4g}" for v in wanted]}
                yield in_row(rollouts, row, cell, f"{key} misplaced", message, spelt)
        offsets = row.teacher_offsets
        if offsets is None:
            continue
        for cell in first(due & (offsets != 0)):
            how = "none of the teacher's distributions"
            if np.isfinite(offsets[cell]):
                how = f"the teacher's distribution {offsets[cell]:+g} places from it"
            message = f"For {rollouts.name(row.tokens[cell])}, the student is held to {how}."
            yield in_row(rollouts, row, cell, "teacher misplaced", message)


@fields_aligned.also(when=lambda rollouts: rollouts.divisor and rollouts.has_advantages)
def _ratios_are_one(rollouts: Rollouts) -> Violations:
    for row, sample, due in whole_rows(rollouts):
        live = due & (np.abs(row.weights) > NOTHING)
        usual = np.median(row.weights[live]) if live.any() else 0
        for cell in first(live & ~np.isclose(row.weights, usual, TOLERANCE, 10 * NOTHING)):
            message = (
                f"The tokens of {sample.name} weigh unequally, though the policy has not changed. "
                "Its old or reference log-probabilities are not those of its tokens."
            )
            yield in_row(rollouts, row, cell, "log-probabilities misplaced", message)
