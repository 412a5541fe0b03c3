"""Rules on which tokens of each example reach the model."""

from collections.abc import Iterator

import numpy as np

from seqcheck.core.observation import Array
from seqcheck.rules.rule import rule
from seqcheck.rules.violation import Violation
from seqcheck.trace.run import Run
from seqcheck.trace.source import Sequence
from seqcheck.trace.table import at_cell, of_sequence


def _traced(run: Run) -> bool:
    return not run.final.unreadable


def _missing(run: Run) -> Array:
    """The tokens that should have reached the model and did not."""
    source, stage = run.source, run.final
    missing: Array = source.kept & (stage.seen == 0)
    if stage.shifted:
        missing &= ~source.closes
    if not missing.any():
        return missing
    whole_rows_may_go = run.policy.dp_tail == "drop"
    for sequence in source.sequences:
        span = slice(sequence.start, sequence.stop)
        gone = not stage.seen[span].any()
        if (gone and (sequence.droppable or whole_rows_may_go)) or (
            run.policy.truncation_mode == "any" and sequence.overlong and not gone
        ):
            missing[span] = False
        elif run.encoding.adds_eos and not sequence.overlong:
            missing[sequence.stop - 1] = False  # one-terminator's business
    return missing


def _is_cut(run: Run, sequence: Sequence) -> bool:
    return len(sequence.kept) < sequence.stop - sequence.start


@rule("tokens-conserved", "tokens", applies=_traced)
def tokens_conserved(run: Run) -> Iterator[Violation]:
    """Each token appears once and in order, less what the policy removes.

    Lost and repeated data change what is learned, and raise no error.
    """
    source, stage = run.source, run.final
    missing = _missing(run)
    for sequence in source.sequences if missing.any() else ():
        span = slice(sequence.start, sequence.stop)
        if missing[span].any() and not _is_cut(run, sequence):
            origin = sequence.start + int(missing[span].argmax())
            table = of_sequence(source, sequence, stage.seen, origin)
            yield Violation("lost", _loss_message(run, sequence, origin), table)
            break
    for origin in (
        np.flatnonzero(stage.seen > 1)[:1]
        if run.policy.dp_tail != "repeat"
        else _repeats_within(run)
    ):
        message = f"{source.name_at(origin)} appears {stage.seen[origin]} times."
        yield Violation(
            "repeated", message, of_sequence(source, source.sequence_at(origin), stage.seen, origin)
        )
    for batch in stage.batches:
        for cell in batch.strays:
            if not (run.encoding.adds_eos and batch.tokens[cell] == run.encoding.eos_token_id):
                message = (
                    f"Token {batch.name(cell)} is in the batch, and was not in the data there."
                )
                if run.encoding.eos_token_id is None and not batch.continues[cell]:
                    message += (
                        " If it is an end token, declare it: --set "
                        f"eos_token_id={batch.tokens[cell]}."
                    )
                yield Violation("foreign", message, at_cell(batch, cell))
                break
        backward = batch.continues & ~batch.in_order & (batch.origin >= 0)
        for cell in np.flatnonzero(backward):
            here, after = batch.origin[cell : cell + 2]
            ordinary = 0 <= after < here and not source.special[[here, after]].any()
            if ordinary and source.sequence_of[here] == source.sequence_of[after]:
                message = f"{batch.name(cell + 1)} comes after {batch.name(cell)}."
                yield Violation("out of order", message, at_cell(batch, cell + 1))
                break
    yield from _kept_together(run)


def _loss_message(run: Run, sequence: Sequence, origin: int) -> str:
    seen = run.final.seen
    if run.source.tokens[origin] in run.encoding.pad_ids:
        return f"{run.source.name_at(origin)} is lost, or was masked out for having the pad id."
    if not seen[sequence.start : sequence.stop].any():
        return (
            f"All of {sequence.name} is lost. If that is meant, declare it: --set overflow=drop "
            "with max_length, or --set drops_unsupervised=true."
        )
    message = f"{run.source.name_at(origin)} is lost."
    kept = int(np.count_nonzero(seen[sequence.start : sequence.stop]))
    at_an_end = not seen[origin : sequence.stop].any() or origin == sequence.start
    if run.policy.max_length is None and at_an_end:
        mode = " --set truncation_mode=keep_end" * (origin == sequence.start)
        message += f" If examples are cut on purpose, declare it: --set max_length={kept}{mode}."
    return message


def _repeats_within(run: Run) -> list[int]:
    """Where whole examples may repeat, the first token seen more often than its neighbour."""
    source, seen = run.source, run.final.seen
    if run.policy.cross_documents:
        return []
    uneven = (seen[1:] != seen[:-1]) & (seen[1:] > 0) & (seen[:-1] > 0) & ~source.opens[1:]
    uneven &= source.sequence_of[1:] == source.sequence_of[:-1]
    return [int(at + (seen[at + 1] > seen[at])) for at in np.flatnonzero(uneven)[:1]]


def _kept_together(run: Run) -> Iterator[Violation]:
    """A document that starts in the middle of an example has lost its context."""
    source, seen = run.source, run.final.seen
    for batch in run.final.batches if not run.policy.cross_documents else ():
        cells = batch.cells[batch.bounds[:-1]]
        origins = batch.origin[cells]
        cells, origins = cells[origins > 0], origins[origins > 0]
        torn = (seen[origins - 1] > 0) & (
            source.sequence_of[origins - 1] == source.sequence_of[origins]
        )
        torn &= ~source.opens[origins] & ~source.shared[origins - 1]
        for cell in cells[torn][:1]:
            message = (
                f"{batch.name(cell)} is parted from the token before it. If that is meant, "
                "declare it: "
                "--set overflow=split, or --set cross_documents=true for wrapped packing."
            )
            yield Violation("parted", message, at_cell(batch, cell))


def _some_are_cut(run: Run) -> bool:
    return _traced(run) and any(_is_cut(run, sequence) for sequence in run.source.sequences)


@rule("truncation-per-example", "tokens", applies=_some_are_cut)
def truncation_per_example(run: Run) -> Iterator[Violation]:
    """An example keeps the declared part, whatever its neighbours, and is cut as one piece.

    Slicing a padded batch cuts each row by the longest one's length. Cutting the prompt and the
    completion each to the limit keeps twice the limit, or joins tokens that were never adjacent.
    """
    source, stage, policy = run.source, run.final, run.policy
    missing = _missing(run)
    extra = ~source.kept & (stage.seen > 0)
    if policy.truncation_mode == "any":
        extra[:] = False
    promise = "overflow=drop" if policy.overflow == "drop" else policy.truncation_mode
    for sequence in source.sequences:
        span, kept = slice(sequence.start, sequence.stop), sequence.kept
        if stage.shifted and kept and kept.start > sequence.start and not stage.seen[kept.stop - 1]:
            extra[kept.start - 1] = False  # max_length inputs, and one more token as a label
        wrong = missing[span] | extra[span]
        if not wrong.any():
            continue
        origin = sequence.start + int(wrong.argmax())
        fate = "loses" if missing[origin] else "keeps"
        message = (
            f"With max_length={policy.limit} and {promise}, {sequence.name} {fate} "
            f"{source.name_at(origin)}."
        )
        if not sequence.overlong:
            message += " It fits the limit, so it should be whole."
        elif stage.seen[span].all() and max(b.lengths.max(initial=0) for b in stage.batches) > len(
            kept
        ):
            message += " If max_length is only a width to pad to, declare it: --set pads_only=true."
        elif hint := _other_policy(run, sequence):
            message += f" If that is meant, declare it: --set {hint}."
        yield Violation(fate, message, of_sequence(source, sequence, stage.seen, origin))
        return


def _other_policy(run: Run, sequence: Sequence) -> str | None:
    """The declaration under which what happened to an overlong sequence would be right."""
    seen, limit = run.final.seen[sequence.start : sequence.stop] > 0, run.policy.limit or 0
    if not seen.any():
        return "overflow=drop"
    if seen.all():
        return "overflow=split"
    if seen.sum() == limit and (seen[:limit].all() or seen[-limit:].all()):
        return f"truncation_mode={'keep_start' if seen[0] else 'keep_end'}"
    return None


@rule(
    "one-terminator",
    "tokens",
    applies=lambda run: _traced(run) and run.encoding.adds_eos,
    concerns=lambda spec: spec.inputs.adds_eos,
)
def one_terminator(run: Run) -> Iterator[Violation]:
    """An uncut text or chat example ends in exactly one supervised end token.

    A model that never sees an end token as a target never learns to stop.
    """
    source, stage = run.source, run.final
    for sequence in source.sequences:
        last = sequence.stop - 1
        if sequence.overlong or last == sequence.start or not stage.seen[last - 1]:
            continue
        if not stage.seen[last] and not stage.trained[last]:
            table = of_sequence(source, sequence, stage.seen, last)
            yield Violation("no end token", f"There is no end token after {sequence.name}.", table)
    for batch in stage.batches:
        ends = batch.tokens == run.encoding.eos_token_id
        for cell in batch.strays[ends[batch.strays] & ends[batch.strays - 1]][:1]:
            yield Violation(
                "two end tokens", "An example has an end token too many.", at_cell(batch, cell)
            )
        if batch.fields.predicts is not None:
            masked = (batch.expected == run.encoding.eos_token_id) & ~batch.live
            for cell in np.flatnonzero(masked)[:1]:
                yield Violation(
                    "masked", "An end token is not a target.", at_cell(batch, cell, "predicts")
                )
