"""Traces observed passes back to the generated records, through any padding and template."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from seqcheck.core.case import Case
from seqcheck.core.observation import Array, Encoding, Headers, Observation, Snapshot
from seqcheck.core.policy import Policy
from seqcheck.trace.passes import UNKNOWN, Pass
from seqcheck.trace.run import Run
from seqcheck.trace.source import Source, place_of
from seqcheck.trace.untraced import Context, UntracedBatch, read_untraced
from seqcheck.trace.vocabulary import BOS, EOS, FIRST_TRACED, IGNORE, PAD, UNK

_Header = tuple[tuple[int, bool], ...]


def holds_records(passes: Sequence[Pass], source: Source, *, named: bool) -> bool:
    """True if the tokens are those of the generated records.

    A command that has not `named` them may still have read them from its environment. It may also
    have small ids of its own, so more evidence is then needed.
    """
    tokens = np.concatenate([np.zeros(0, int), *(each.tokens.ravel() for each in passes)])
    origins = source.origin(tokens[tokens >= FIRST_TRACED])
    follows = np.diff(origins) == 1
    if not origins.size or (origins >= 0).mean() < 0.5 or follows.sum() < len(origins) / 3:
        return False
    breaks = np.flatnonzero(~follows)
    at_edges = np.roll(source.closes, -1)[origins[breaks]] | source.opens[origins[breaks + 1]]
    return named or bool(at_edges.sum() > 0.75 * max(len(breaks), 2))


def tidied(passes: Sequence[Pass], source: Source) -> None:
    """Replace all padding with the pad id, and every token of a template with the unknown id."""
    fillers = {
        int(row[-1])
        for each in passes
        for row in each.tokens
        if len(row) > 1 and row[-1] == row[-2] != EOS
    }
    for each in passes:
        tokens = each.tokens
        foreign = source.origin(tokens) < 0
        trailing = np.logical_and.accumulate((tokens == tokens[:, -1:])[:, ::-1], axis=1)[:, ::-1]
        padding = (tokens == PAD) | (trailing & np.isin(tokens, list(fillers)))
        # A single pad token of the command's own shows only by coming last, after an EOS.
        if tokens.shape[1] > 1:
            is_unlabelled = (tokens[:, -2] == EOS) & ~each.live[:, -2]
            padding[:, -1] |= foreign[:, -1] & is_unlabelled & (tokens[:, -1] != BOS)
        if each.mask is not None:
            padding |= foreign & (each.mask == 0) & (tokens != EOS)
        # Treat EOS as padding if it follows padding or another EOS.
        after_text = np.zeros_like(padding)
        after_text[:, 1:] = ~padding[:, :-1] & (tokens[:, :-1] != EOS)
        if source.policy.limit:
            # It is padding too if it follows a truncated example and is not a label.
            cut = ~source.kept.take(source.origin(tokens[:, :-2]) + 1, mode="clip")
            after_text[:, 1:-1] &= ~(cut & ~each.live[:, :-2] & (tokens[:, 2:] == EOS))
        if source.policy.splits:
            after_text[:, 0] = True
        padding |= (tokens == EOS) & ~after_text
        others = np.unique(tokens[foreign & ~padding & (tokens >= FIRST_TRACED)])
        each.targets = np.where(np.isin(each.targets, others), UNK, each.targets)
        each.tokens = np.where(padding, PAD, np.where(np.isin(tokens, others), UNK, tokens))


def headers_in(passes: Sequence[Pass], source: Source, *, in_answers: bool) -> Headers:
    """Return the tokens that the command usually puts before each kind of message.

    With `in_answers`, those after the first that opens an answer may be trained on.
    """
    places = {
        int(message.tokens[0]): place_of(row.messages, index)
        for row in source.rows
        for index, message in enumerate(row.messages)
        if len(message.tokens) and (not index or len(row.messages[index - 1].tokens))
    }
    seen: dict[tuple[str, str, bool], Counter[_Header]] = defaultdict(Counter)
    for each in passes:
        for tokens, live in zip(each.tokens.tolist(), np.roll(each.live, 1).tolist(), strict=True):
            header: list[tuple[int, bool]] = []
            for token, is_trained in zip(tokens, live, strict=True):
                if place := places.get(token):
                    seen[place][_allowed(header, place[0], source, in_answers)] += 1
                header = [*header, (token, is_trained)] if PAD != token < FIRST_TRACED else []
    return {place: counts.most_common(1)[0][0] for place, counts in seen.items()}


def _allowed(
    header: list[tuple[int, bool]], before: str, source: Source, in_answers: bool
) -> _Header:
    """Return what a template may have put there. The rest will count as foreign.

    BOS may come once, at the very start. EOS may end any turn, and an answer has its own.
    """
    tokens = [token for token, _ in header]
    is_bare = not source.encoding.chat and tokens[-1:] == [EOS]
    is_after_an_end = before in ("", "assistant") or is_bare
    if is_after_an_end and EOS in tokens and (before or not in_answers or tokens[0] == EOS):
        header = header[tokens.index(EOS) + 1 :]
    start = [(BOS, False)] if not before and any(token == BOS for token, _ in header) else []
    kept = [(token, is_trained) for token, is_trained in header if token != BOS]
    opener = next((at for at, (token, _) in enumerate(kept) if token != EOS), 0)
    return (*start, *((t, on and in_answers and at > opener) for at, (t, on) in enumerate(kept)))


def without_fillers(passes: Sequence[Pass], source: Source) -> None:
    """Turn into padding the untrained rows that only keep ranks in step: copies, or dummies."""
    trained = [each.tokens[each.live.any(axis=1)].ravel() for each in passes]
    elsewhere = np.unique(np.concatenate(trained))
    for each in passes:
        own = (source.origin(each.tokens) >= 0) & ~np.isin(each.tokens, elsewhere)
        each.tokens = np.where(~(each.live | own).any(axis=1, keepdims=True), PAD, each.tokens)


def excerpts(passes: Sequence[Pass], source: Source) -> Iterator[list[Pass]]:
    """Split the run into stretches, such as epochs, in which no pass repeats another's tokens."""
    stretch: list[Pass] = []
    seen: set[int] = set()
    for each in passes:
        origins = source.origin(each.tokens)
        own = set(origins[(origins >= 0) & ~source.shared[origins]].tolist())
        if own & seen:
            yield stretch
            stretch = []
            seen = set()
        stretch.append(each)
        seen |= own
    yield stretch


def as_batch(each: Pass) -> dict[str, Array]:
    """Return the batch that would train what the pass was seen to train."""
    fields = {
        "input_ids": each.tokens,
        "shift_labels": np.where(each.targets == UNKNOWN, IGNORE, each.targets),
        "position_ids": each.positions,
        "attention_mask": each.mask,
    }
    return {name: grid for name, grid in fields.items() if grid is not None}


def untraced(each: Pass, context: Context) -> UntracedBatch:
    """Return a pass over the user's own data as a batch."""
    fields = as_batch(each)
    if each.mask is None and each.positions is None:
        targets = fields["shift_labels"][:, :-1]
        following = each.tokens[:, 1:]
        odd = (targets != IGNORE) & (targets != following)
        targets[_ends_documents(each, odd)] = IGNORE
        unread = each.targets[:, :-1] == UNKNOWN
        targets[unread] = following[unread]
    (batch,) = read_untraced(fields, context)
    return batch


def _ends_documents(each: Pass, odd: Array) -> Array:
    """Return which of the labels that are not the next token may each be a document's last token.

    Where inputs were shifted, that token is a label and no input. So it is its row's last label,
    or else it is the one token that ends every document: an EOS, which is nowhere an input.
    """
    labels = each.targets[:, :-1]
    is_right = each.live[:, :-1] & ~odd
    is_last = ~np.logical_or.accumulate(each.live[:, ::-1], axis=1)[:, ::-1][:, 1:]
    is_own_input = labels == each.tokens[:, :-1]
    inner = np.unique(labels[odd & ~is_last])
    is_eos = len(inner) == 1 and not (each.tokens[each.live] == inner[0]).any()
    return np.asarray(odd & (is_last | is_eos) & ~is_own_input & is_right.any())


def traced(passes: Sequence[Pass], case: Case, encoding: Encoding, policy: Policy) -> Run:
    snapshots = [Snapshot.of(as_batch(each)) for each in passes]
    seen = Observation(policy=policy, encoding=encoding, model_input=snapshots, is_excerpt=True)
    run = Run(case, [seen])
    for each, batch in zip(passes, run.final.batches, strict=True):
        # The rules pass over what could not be read, and the verdict says how much that was.
        unread = each.targets.ravel() == UNKNOWN
        batch.predicts[unread] = batch.expected[unread]
        if policy.splits:  # What follows a row's last token may be in a remainder that is dropped.
            lasts = np.flatnonzero(~batch.continues & ~each.live.ravel())
            batch.expected[lasts] = IGNORE
        if (positions := batch.fields.positions) is not None:
            idle = (batch.tokens == EOS) & batch.real & ~batch.continues & ~each.live.ravel()
            positions.flat[idle] = batch.due_positions[idle]
    return run
