"""Rules that each position of a batch is trained to predict the next token of its own document."""

from dataclasses import replace

import numpy as np

from seqcheck.core.fields import IGNORE
from seqcheck.core.observation import Array
from seqcheck.core.rollouts import Rollouts
from seqcheck.core.spec import Observes
from seqcheck.rules.boundaries_consistent import run_together_hint
from seqcheck.rules.rollout_rows import NOTHING, in_row
from seqcheck.rules.rule import rule
from seqcheck.rules.violation import (
    Violation,
    Violations,
    at,
    first,
    first_of,
    in_batch,
    in_records,
)
from seqcheck.trace.dataset import RecordFlag, Records
from seqcheck.trace.traced import TracedBatch
from seqcheck.trace.untraced import UntracedBatch

_SHIFTED_ON_PURPOSE = " If `labels` is shifted on purpose, declare it: --set labels_shifted=true."


def wrong_target(batch: TracedBatch, cell: int | np.integer, cause: str, message: str) -> Violation:
    violation = at(batch, cell, cause, message, show="predicts")
    return violation.measuring("target", batch.expected[cell], batch.predicts[cell])


def _past_the_end(batch: TracedBatch) -> tuple[Array, Array, Array]:
    """Return the documents' last cells that have a label and should have none, in three groups.

    The label is a token of the same example, a token of another document, or padding.
    """
    cells = np.flatnonzero(
        batch.real & ~batch.continues & batch.live & (batch.predicts != batch.expected)
    )
    source = batch.source
    predicts = batch.predicts[cells]
    if not cells.size or not len(source.tokens):
        return cells[:0], cells[:0], cells
    origins = source.origin(predicts)
    next_cells = np.minimum(cells + 1, batch.tokens.size - 1)
    before_start = (
        batch.starts[next_cells] & (next_cells > cells) & (predicts == batch.tokens[next_cells])
    )
    traced = origins >= 0
    examples = np.array([sequence.example for sequence in source.sequences])[source.sequence_of]
    own = traced & ~before_start & (examples[origins] == examples[batch.origin[cells]])
    return cells[own], cells[~own & (traced | before_start)], cells[~traced & ~before_start]


@rule(
    "padding-unsupervised",
    "batch",
    needs="It needs a batch with padding and labels.",
    when=lambda batch: batch.has_targets and batch.padding.any(),
)
def padding_unsupervised(batch: TracedBatch) -> Violations:
    """Padding is never a target and never predicts one.

    A model that is trained on padding learns to emit it. With left padding, an example's first
    label must be masked, since the position before it is padding.
    """
    if (cell := first_of(_past_the_end(batch)[2])) is not None:
        message = f"{batch.name(cell)} is trained to predict the padding after it."
        if batch.source.encoding.eos_token_id is None:
            message += " If a collator adds its pad id as an end token, --set pad_token_id and"
            message += " eos_token_id to one id."
        yield wrong_target(batch, cell, "padding is a target", message)
    for cell in first(batch.live & batch.padding):
        if batch.starts[min(cell + 1, batch.tokens.size - 1)]:
            cause = "padding predicts"
            target = batch.name(cell + 1)
        else:
            cause = "padding is a target"
            target = batch.source.name_of(batch.predicts[cell])
        yield wrong_target(batch, cell, cause, f"Padding is trained to predict {target}.")


@padding_unsupervised.also(when=lambda batch: batch.has_targets)
def _masked_or_repeated_padding(batch: UntracedBatch) -> Violations:
    # A shifted row's last token may appear only as a label, with padding in its place.
    for cell in first(batch.live[:-1] & batch.padding[1:] & (not batch.fields.shifted)):
        message = f"The padding at {batch.name(cell + 1)} is a target."
        yield at(batch, cell, "padding is a target", message)
        return
    for cell in first(batch.live & batch.padding):
        message = f"The padding at {batch.name(cell)} is trained to predict a token."
        yield at(batch, cell, "padding predicts", message)
    if (pad := batch.context.pad_token_id) is not None and batch.width > 2:
        # One such target may be an end token that is also the pad id. So may two, if the mask
        # says that they are real.
        last, least = (3, 2) if batch.mask is None else (4, 3)
        ends = batch.predicts.reshape(batch.rows, -1)[:, -last:]
        for row in first((ends == pad).sum(axis=1) >= least):
            message = f"Row {row} ends in several pad tokens that are targets."
            yield in_batch(batch, "padding is a target", message)


@padding_unsupervised.also()
def _stored_padding(records: Records) -> Violations:
    text = "they come already padded, and that padding is trained on. Store them unpadded."
    yield from in_records(records.having(RecordFlag.PADDING_TRAINED), "padded records", text)


@rule(
    "no-cross-document-target",
    "batch",
    needs="It needs labels, and two examples in a batch.",
    when=lambda batch: batch.has_targets and len(batch.lengths) > 1,
)
def no_cross_document_target(batch: TracedBatch) -> Violations:
    """No token is predicted from another document's last token.

    The loss shifts labels along the whole row, so where documents share a row, the first label
    of each must be masked.
    """
    if (cell := first_of(_past_the_end(batch)[1])) is not None:
        target = batch.source.name_of(batch.predicts[cell])
        message = (
            f"{target} is trained to follow {batch.name(cell)}, the last token of another document."
        )
        yield wrong_target(batch, cell, "crosses", message + run_together_hint(batch))


@no_cross_document_target.also(when=lambda b: b.has_targets and len(b.segments) > b.rows)
def _at_declared_boundaries(batch: UntracedBatch) -> Violations:
    if batch.policy.cross_documents:
        return
    starts = batch.segments[batch.per_segment(batch.real) & (batch.segments % batch.width > 0)]
    starts = starts[batch.live[starts - 1] & batch.real[starts - 1]]
    # Shifted, a last cell may predict its own document's last token. By chance that can be the
    # next document's first token too, but not at every boundary.
    crosses = not batch.fields.shifted or (batch.predicts[starts - 1] == batch.tokens[starts]).all()
    if starts.size and crosses:
        message = (
            f"The token at {batch.name(starts[0])} starts a document, and is trained to follow the "
            "last token of the one before it."
        )
        yield at(batch, starts[0] - 1, "crosses", message)


def _should_have_targets(batch: TracedBatch) -> bool:
    return batch.has_targets and bool(batch.live.any() or (batch.expected != IGNORE).any())


@rule(
    "shift-exactly-once",
    "tokens",
    needs="If it returns labels, name their key: --set labels_key=NAME.",
    reads=Observes.BATCHES | Observes.ADVANTAGES,
    when=_should_have_targets,
)
def shift_exactly_once(batch: TracedBatch) -> Violations:
    """Position t is scored against token t+1.

    The loss shifts `labels` itself, and takes `shift_labels` as they are. Shifted twice, the model
    learns to skip a token; not shifted, it learns to copy its input.
    """
    inside = batch.continues & batch.live
    inside[:-1] &= batch.predicts[:-1] != batch.tokens[1:]
    if batch.policy.cross_documents and batch.fields.shifted:
        # In a document that was shifted before it joined the stream, EOS is a label only.
        inside &= batch.predicts != batch.expected
    if (cell := first_of(first(inside) or _past_the_end(batch)[0])) is not None:
        predicts = int(batch.predicts[cell])
        message = (
            f"{batch.name(cell)} is scored against {batch.source.name_of(predicts)}, not the "
            "token after it."
        )
        if not batch.fields.shifted and batch.tokens[cell + 2 : cell + 3].tolist() == [predicts]:
            message += _SHIFTED_ON_PURPOSE
        places = np.flatnonzero(batch.tokens == predicts)
        shift = int(places[0] - cell) if places.size == 1 else -1
        yield replace(wrong_target(batch, cell, "wrong target", message), size=shift)
        return
    # A model drops a row's first unshifted label, so one shift too many shows there at once.
    if batch.fields.first_labels is not None and batch.width:
        firsts = np.arange(batch.rows) * batch.width
        labels = batch.fields.first_labels.ravel()
        early = batch.in_order[firsts] & (labels == batch.tokens.take(firsts + 1, mode="clip"))
        if (cell := first_of(firsts[early & (labels != batch.tokens[firsts])])) is not None:
            message = (
                f"The label of {batch.name(cell)} is {batch.name(cell + 1)} already, and the "
                f"loss will shift it again.{_SHIFTED_ON_PURPOSE}"
            )
            yield wrong_target(batch, cell, "wrong target", message)


@shift_exactly_once.also(when=lambda batch: batch.has_targets)
def _target_is_next_cell(batch: UntracedBatch) -> Violations:
    judged = batch.live[:-1] & batch.real[1:]
    judged[batch.segments[1:] - 1] = False
    if batch.is_shard and batch.fields.positions is not None:
        judged &= np.diff(batch.fields.positions.ravel()) == 1
    wrong = judged & (batch.predicts[:-1] != batch.tokens[1:]) & (batch.predicts[:-1] >= 0)
    # Where a shard's pieces meet, neighbours were not neighbours in the batch.
    if batch.is_shard and wrong.sum() <= max(judged.sum() // 2, 1):
        return
    for cell in first(wrong):
        message = f"The target of {batch.name(cell)} is not the token after it."
        cells = np.flatnonzero(wrong)
        shift = -1
        for ahead, how in ((0, "not shifted"), (2, "shifted twice")):
            fits = batch.predicts[cells] == batch.tokens.take(cells + ahead, mode="clip")
            if 2 * fits.sum() > len(cells) > 1:
                message += f" Targets are {how}."
                shift = ahead
                break
        if not batch.fields.shifted:
            message += " If `labels` is shifted on purpose, declare labels_shifted."
        yield at(batch, cell, "wrong target", message, size=shift)


@shift_exactly_once.also(when=lambda rollouts: any((r.targets >= 0).any() for r in rollouts.rows))
def _each_place_is_scored_on_the_next_token(rollouts: Rollouts) -> Violations:
    for row in rollouts.rows:
        scored = (np.abs(row.weights) > NOTHING) & (row.targets >= 0)
        for cell in first(scored & (row.targets != row.tokens)):
            token = rollouts.name(row.tokens[cell])
            target = rollouts.name(row.targets[cell])
            message = f"The place that should be scored on {token} is scored on {target}."
            names = [rollouts.name(t) if t >= 0 else "-" for t in row.targets]
            yield in_row(rollouts, row, cell, "wrong target", message, {"scored on": names})
