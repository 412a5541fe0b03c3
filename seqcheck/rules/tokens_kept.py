"""Rules on which tokens of each example reach the model."""

import numpy as np

from seqcheck.core.observation import Array
from seqcheck.core.spec import Observes
from seqcheck.rules.rule import rule
from seqcheck.rules.violation import (
    Bound,
    Violation,
    Violations,
    at,
    first,
    first_of,
    in_records,
    in_sequence,
)
from seqcheck.trace.dataset import EpochTotals, RecordFlag, Records
from seqcheck.trace.run import Run
from seqcheck.trace.source import Sequence


def _traced(run: Run) -> bool:
    return not run.final.unreadable


def _missing(run: Run) -> Array:
    """Return, for each source token, whether it should have reached the model and did not."""
    source = run.source
    stage = run.final
    missing: Array = source.kept & (stage.seen == 0)
    if stage.shifted:
        # Where an example goes on in another row, the token at the cut may be only a label.
        missing &= ~(source.closes | (stage.trained & run.policy.splits))
    if not missing.any():
        return missing
    # The rest of an example may be in another batch, or in a last pack that is dropped.
    if run.may_leave_parts or (run.policy.drops_last_pack and _could_be_last_pack(run, missing)):
        return np.zeros_like(missing)
    for sequence in source.sequences:
        span = sequence.span
        gone = not stage.seen[span].any()
        if (gone and (sequence.droppable or run.may_leave_rows)) or (
            run.policy.truncation_mode == "any" and sequence.overlong and not gone
        ):
            missing[span] = False
        elif run.encoding.adds_eos and not sequence.overlong and source.ends_in_eos(sequence):
            missing[sequence.stop - 1] = False  # one-terminator reports a missing end token
    return missing


def _could_be_last_pack(run: Run, missing: Array) -> bool:
    """True if the missing tokens fit one row, and are whole examples or ends of split ones."""
    source = run.source
    seen = run.final.seen > 0
    ordinary = missing & ~source.special  # A lone end token could be any example's.
    for sequence in source.sequences:
        span = sequence.span
        if ordinary[span].any():
            after = int(ordinary[span].argmax()) if run.policy.splits else 0
            if (seen[span] & ~source.special[span])[after:].any():
                return False
    return bool(missing.sum() <= (run.policy.limit or 0))


@rule("tokens-conserved", "tokens", when=_traced, reads=Observes.BATCHES | Observes.TOKENS)
def tokens_conserved(run: Run) -> Violations:
    """Each token appears once and in order, less what the policy removes.

    Lost and repeated data change what is learned, and raise no error.
    """
    source = run.source
    stage = run.final
    missing = _missing(run)
    if missing.any():
        is_whole = np.array([not sequence.is_truncated for sequence in source.sequences])
        for origin in first(missing & is_whole[source.sequence_of]):
            yield in_sequence(stage, origin, "lost", _loss_message(run, origin))
    may_repeat = run.policy.allows_tail("repeat") or run.first.is_excerpt
    for origin in _repeats_within(run) if may_repeat else first(stage.seen > 1):
        message = f"{source.name_at(origin)} appears {stage.seen[origin]} times."
        yield in_sequence(stage, origin, "repeated", message)
    eos = run.encoding.eos_token_id
    for batch in stage.batches:
        for cell in batch.strays:
            token = batch.tokens[cell]
            if not (run.encoding.adds_eos and token == eos):
                message = (
                    f"Token {batch.name(cell)} is in the batch, and was not in the data there."
                )
                if eos is None and not batch.continues[cell]:
                    message += f" If it is an end token, declare it: --set eos_token_id={token}."
                elif batch.snapshot.is_pack and token == eos:
                    message += (
                        " If examples are split to fill rows, declare it: --set overflow=wrap."
                    )
                times = np.count_nonzero(batch.tokens == token)
                fewer = Bound("at most", int(times) - 1)
                yield at(batch, cell, "foreign", message).measuring("count", fewer, times)
                break
        backward = batch.continues & ~batch.in_order & (batch.origin >= 0)
        for cell in np.flatnonzero(backward):
            here, after = batch.origin[cell : cell + 2]
            ordinary = 0 <= after < here and not source.special[[here, after]].any()
            if ordinary and source.sequence_of[here] == source.sequence_of[after]:
                message = f"{batch.name(cell + 1)} comes after {batch.name(cell)}."
                violation = at(batch, cell + 1, "out of order", message)
                wrong = batch.tokens[cell]
                yield violation.measuring("previous token", Bound("not", int(wrong)), wrong)
                break
    yield from _kept_together(run)


def _loss_message(run: Run, origin: int) -> str:
    sequence = run.source.sequence_at(origin)
    seen = run.final.seen
    if run.source.tokens[origin] in run.encoding.pad_ids:
        return f"{run.source.name_at(origin)} is lost, or was masked out for having the pad id."
    packs = all(batch.snapshot.is_pack or batch.shares_rows for batch in run.final.batches)
    if packs and not (seen[-1] or run.loading) and _could_be_last_pack(run, _missing(run)):
        hint = " If a last pack is dropped on purpose, declare it: --set drops_last_pack=true."
    else:
        hint = ""
    if not seen[sequence.span].any():
        return (
            f"All of {sequence.name} is lost. If that is meant, declare it: --set overflow=drop "
            "with max_length, or --set drops_unsupervised=true." + hint
        )
    message = f"{run.source.name_at(origin)} is lost."
    kept = int(np.count_nonzero(seen[sequence.span]))
    at_an_end = not seen[origin : sequence.stop].any() or origin == sequence.start
    if run.policy.max_length is None and at_an_end:
        mode = " --set truncation_mode=keep_end" if origin == sequence.start else ""
        message += f" If examples are cut on purpose, declare it: --set max_length={kept}{mode}."
    return message + (hint if run.policy.splits else "")


def _repeats_within(run: Run) -> list[int]:
    """Return the first token seen more often than its neighbour. No repeated example does that."""
    source = run.source
    seen = run.final.seen
    if run.policy.cross_documents:
        return []
    uneven = (seen[1:] != seen[:-1]) & (seen[1:] > 0) & (seen[:-1] > 0) & ~source.opens[1:]
    uneven &= source.sequence_of[1:] == source.sequence_of[:-1]
    return [int(at + (seen[at + 1] > seen[at])) for at in first(uneven)]


def _kept_together(run: Run) -> Violations:
    """Check that no document starts in the middle of an example, and so loses its context."""
    source = run.source
    seen = run.final.seen
    if run.policy.cross_documents:
        return
    for batch in run.final.batches:
        cells = np.flatnonzero(batch.starts & (batch.origin > 0))
        origins = batch.origin[cells]
        torn = (seen[origins - 1] > 0) & (
            source.sequence_of[origins - 1] == source.sequence_of[origins]
        )
        torn &= ~source.opens[origins] & ~source.shared[origins - 1]
        if run.policy.overflow == "wrap":
            torn &= (cells % batch.width > 0) & ~source.special[origins]
        if (cell := first_of(cells[torn])) is not None:
            message = (
                f"{batch.name(cell)} is parted from the token before it. If that is meant, "
                "declare it: --set overflow=split for parts of max_length, --set overflow=wrap "
                "for parts that fill a row, or --set cross_documents=true with no boundaries."
            )
            violation = at(batch, cell, "parted", message)
            before = batch.origin[cell] - 1
            yield violation.measuring("previous token", source.tokens[before], None)


@tokens_conserved.also()
def _one_start_token(records: Records) -> Violations:
    text = "they begin with two start tokens, as when both the text and the tokenizer give one."
    yield from in_records(records.having(RecordFlag.TWO_STARTS), "two start tokens", text)


@tokens_conserved.also(when=lambda totals: totals.packing)
def _packing_keeps_totals(totals: EpochTotals) -> Violations:
    assert totals.packing is not None
    given, packed = totals.packing
    if given != packed:
        message = (
            f"The packed batches hold {packed[0]:,} tokens, which are not the {given[0]:,} that "
            "packing was given."
        )
        yield Violation("lost", message)


def _some_are_truncated(run: Run) -> bool:
    return _traced(run) and any(sequence.is_truncated for sequence in run.source.sequences)


@rule(
    "truncation-per-example",
    "tokens",
    needs="If it has a limit, give it: --set max_length=N.",
    when=_some_are_truncated,
)
def truncation_per_example(run: Run) -> Violations:
    """An example keeps the declared part, whatever its neighbours, and is truncated as one.

    Slicing a padded batch truncates each row by the longest one's length. Truncating prompt and
    completion each to the limit keeps twice the limit, or joins tokens that were never adjacent.
    """
    source = run.source
    stage = run.final
    policy = run.policy
    missing = _missing(run)
    extra = ~source.kept & (stage.seen > 0)
    if policy.truncation_mode == "any":
        extra[:] = False
    promise = f"overflow={policy.overflow}" if policy.drops_overlong else policy.truncation_mode
    for sequence in source.sequences:
        span = sequence.span
        kept = sequence.kept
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
        yield in_sequence(stage, origin, fate, message)
        return


@truncation_per_example.also(when=lambda records: records.policy.limit)
def _records_that_are_truncated(records: Records) -> Violations:
    part = "start" if records.policy.truncation_mode == "keep_end" else "end"
    truncated = records.having(RecordFlag.OVERLONG | RecordFlag.TRAINED)
    text = f"the {part} is cut off by {records.limit}."
    yield from in_records(truncated, "cut", text)


def _other_policy(run: Run, sequence: Sequence) -> str | None:
    """Return the declaration under which an overlong sequence was treated rightly, if any."""
    seen = run.final.seen[sequence.span] > 0
    limit = run.policy.limit or 0
    if not seen.any():
        return "overflow=drop" + (", or drops_last_pack=true" if not run.batches else "")
    if seen.all():
        return "overflow=split"
    if seen.sum() == limit and (seen[:limit].all() or seen[-limit:].all()):
        return f"truncation_mode={'keep_start' if seen[0] else 'keep_end'}"
    return None
