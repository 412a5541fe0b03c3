"""Rules on what each position of a batch is trained to predict."""

from collections.abc import Iterator

import numpy as np

from seqcheck.core.observation import Array
from seqcheck.rules.batch_structure import run_together_hint
from seqcheck.rules.rule import batch_rule, rule
from seqcheck.rules.violation import Violation
from seqcheck.trace.batch import Batch
from seqcheck.trace.run import Run
from seqcheck.trace.table import at_cell
from seqcheck.trace.vocabulary import IGNORE


def has_targets(batch: Batch) -> bool:
    return batch.fields.predicts is not None


def _past_the_end(batch: Batch) -> tuple[Array, Array, Array]:
    """The documents' last cells that predict what they should not, by what they predict:
    a token of their own example, a token of another document, or padding."""
    cells = np.flatnonzero(
        batch.real & ~batch.continues & batch.live & (batch.predicts != batch.expected)
    )
    source, predicts = batch.source, batch.predicts[cells]
    if not cells.size or not len(source.tokens):
        return cells[:0], cells[:0], cells
    origins, next_cells = source.origin(predicts), np.minimum(cells + 1, batch.tokens.size - 1)
    before_start = (
        batch.starts[next_cells] & (next_cells > cells) & (predicts == batch.tokens[next_cells])
    )
    traced = origins >= 0
    examples = np.array([sequence.example for sequence in source.sequences])[source.sequence_of]
    own = traced & ~before_start & (examples[origins] == examples[batch.origin[cells]])
    return cells[own], cells[~own & (traced | before_start)], cells[~traced & ~before_start]


@batch_rule("padding-unsupervised", when=lambda batch: has_targets(batch) and not batch.real.all())
def padding_unsupervised(batch: Batch) -> Iterator[Violation]:
    """Padding is never a target and never predicts one.

    A model that is trained on padding learns to emit it. With left padding, an example's first
    label must be masked, since the position before it is padding.
    """
    for cell in _past_the_end(batch)[2][:1]:
        message = f"{batch.name(cell)} is trained to predict the padding after it."
        yield Violation("padding is a target", message, at_cell(batch, cell, "predicts"))
    for cell in np.flatnonzero(batch.live & ~batch.real)[:1]:
        if batch.starts[min(cell + 1, batch.tokens.size - 1)]:
            cause, message = (
                "padding predicts",
                f"Padding is trained to predict {batch.name(cell + 1)}.",
            )
        else:
            target = batch.source.name_of(int(batch.predicts[cell]))
            cause, message = "padding is a target", f"Padding is trained to predict {target}."
        yield Violation(cause, message, at_cell(batch, cell, "predicts"))


@batch_rule(
    "no-cross-document-target", when=lambda batch: has_targets(batch) and len(batch.lengths) > 1
)
def no_cross_document_target(batch: Batch) -> Iterator[Violation]:
    """No token is predicted from another document's last token.

    The loss shifts labels along the whole row, so where documents share a row, the first label
    of each must be masked.
    """
    for cell in _past_the_end(batch)[1][:1]:
        target = batch.source.name_of(int(batch.predicts[cell]))
        message = (
            f"{target} is trained to follow {batch.name(cell)}, the last token of another document."
        )
        message += run_together_hint(batch)
        yield Violation("crosses", message, at_cell(batch, cell, "predicts"))


@batch_rule(
    "shift-exactly-once",
    "tokens",
    when=lambda batch: (
        has_targets(batch) and bool(batch.live.any() or (batch.expected != IGNORE).any())
    ),
)
def shift_exactly_once(batch: Batch) -> Iterator[Violation]:
    """Position t is scored against token t+1.

    The loss shifts `labels` itself, and takes `shift_labels` as they are. Shifted twice, the model
    learns to skip a token; not shifted, it learns to copy its input.
    """
    inside = batch.continues & batch.live
    inside[:-1] &= batch.predicts[:-1] != batch.tokens[1:]
    cells = np.concatenate([np.flatnonzero(inside)[:1], _past_the_end(batch)[0][:1]])
    for cell in cells[:1]:
        predicts = int(batch.predicts[cell])
        message = (
            f"{batch.name(cell)} is scored against {batch.source.name_of(predicts)}, not the "
            "token after it."
        )
        if not batch.fields.shifted and batch.tokens[cell + 2 : cell + 3].tolist() == [predicts]:
            message += " If `labels` is shifted on purpose, declare it: --set labels_shifted=true."
        yield Violation("wrong target", message, at_cell(batch, cell, "predicts"))
    # A model drops a row's first unshifted label, so one shift too many shows there at once.
    if not cells.size and batch.fields.first_labels is not None and batch.width:
        firsts = np.arange(batch.rows) * batch.width
        labels = batch.fields.first_labels.ravel()
        early = batch.in_order[firsts] & (labels == batch.tokens.take(firsts + 1, mode="clip"))
        for cell in firsts[early & (labels != batch.tokens[firsts])][:1]:
            message = (
                f"The label of {batch.name(cell)} is {batch.name(cell + 1)} already, and the "
                "loss will shift it "
                "again. If `labels` is shifted on purpose, declare it: --set labels_shifted=true."
            )
            yield Violation("wrong target", message, at_cell(batch, cell, "predicts"))


@batch_rule("supervision-exact", "tokens", when=has_targets)
def supervision_exact(batch: Batch) -> Iterator[Violation]:
    """Exactly the intended tokens are targets.

    Prompts that are trained on, and completions that are not, leave the loss curve looking normal.
    """
    due = batch.expected != IGNORE
    for cell in np.flatnonzero(due & ~batch.live)[:1]:
        target = batch.source.name_of(int(batch.expected[cell]))
        yield Violation(
            "not trained",
            f"{target} should be a target, and is masked.",
            at_cell(batch, cell, "predicts"),
        )
    extra = batch.live & ~due
    extra[:-1] &= batch.predicts[:-1] == batch.tokens[1:]
    extra &= batch.in_order
    if batch.fields.shifted and len(batch.source.tokens):
        following = batch.source.tokens.take(batch.origin + 1, mode="clip")
        last = batch.live & ~due & ~batch.continues & (batch.origin >= 0)
        extra |= (
            last
            & (batch.predicts == following)
            & ~batch.source.opens.take(batch.origin + 1, mode="clip")
        )
    for cell in np.flatnonzero(extra)[:1]:
        target = batch.source.name_of(int(batch.predicts[cell]))
        yield Violation(
            "trained",
            f"{target} should be masked, and is a target.",
            at_cell(batch, cell, "predicts"),
        )


def _targets_known(run: Run) -> bool:
    if run.policy.cross_documents or run.policy.overflow == "split":
        return False  # Each cut costs one target, and it may be an example's only one.
    all_dropped = not run.batches and run.policy.drops_unsupervised and bool(run.source.sequences)
    return all_dropped or any(stage.has_targets for stage in run.stages)


@rule("has-supervision", "batch", warning=True, applies=_targets_known)
def has_supervision(run: Run) -> Iterator[Violation]:
    """Every example keeps at least one target.

    An example whose targets were all cut off costs compute and teaches nothing, and a batch of
    such examples has a loss of 0/0. One that never had a target is not held against the code.
    """
    source = run.source
    stage = next((stage for stage in reversed(run.stages) if stage.has_targets), run.final)
    for sequence in source.sequences:
        span = slice(sequence.start, sequence.stop)
        had = source.supervised[sequence.start + 1 : sequence.stop].any()
        if had and stage.seen[span].any() and not stage.trained[span].any():
            for batch in stage.batches:
                for cell in np.flatnonzero(
                    (batch.origin >= span.start) & (batch.origin < span.stop)
                )[-1:]:
                    message = f"No target is left of {sequence.name}."
                    yield Violation("no target", message, at_cell(batch, cell))
                    return
