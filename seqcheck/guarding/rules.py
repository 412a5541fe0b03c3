"""What each rule can still say about a batch that cannot be traced.

Each reports only what the batch's own fields prove, so it finds less than its namesake in
`seqcheck.properties`, which knows where every token came from.
"""

from collections.abc import Callable, Iterator

import numpy as np

from seqcheck.core.observation import Array
from seqcheck.rules.rule import always
from seqcheck.rules.violation import Violation
from seqcheck.trace.boundaries import physical_offsets
from seqcheck.trace.grid import MAX_SEQLEN_KEYS
from seqcheck.trace.untraced import Grid
from seqcheck.trace.vocabulary import IGNORE

Check = Callable[[Grid], Iterator[Violation]]
CHECKS: dict[str, tuple[Callable[[Grid], bool], Check]] = {}


def _check(rule: str, when: Callable[[Grid], bool] = always) -> Callable[[Check], Check]:
    def register(check: Check) -> Check:
        CHECKS[rule] = (when, check)
        return check

    return register


def _first(flags: Array) -> list[int]:
    return [int(flags.argmax())] if flags.any() else []


@_check("fields-aligned")
def fields_aligned(grid: Grid) -> Iterator[Violation]:
    for problem in grid.fields.problems:
        yield Violation("dtype" if "not integers" in problem else "shape", problem)
    for cell in _first(grid.live & (grid.predicts < 0)):
        message = f"The target of {grid.place(cell)} is negative, and only {IGNORE} is ignored."
        yield Violation("ignore index", message)
    # Other negative ids are how some models mark the place of an image.
    for cell in _first(grid.tokens == IGNORE):
        message = f"The token at {grid.place(cell)} is {IGNORE}, which belongs in labels alone."
        yield Violation("ignore index as a token", message)


@_check("length-bounded", lambda grid: grid.policy.limit is not None and not grid.sharded)
def length_bounded(grid: Grid) -> Iterator[Violation]:
    limit = grid.policy.limit or 0
    bound, promise = grid.policy.round_up(limit), f"max_length is {limit}"
    if grid.rows == 1 and len(grid.starts) > 1:
        longest = int(np.add.reduceat(grid.real, grid.starts, dtype=np.int64).max())
        if longest > bound:
            yield Violation("too long", f"A document has {longest} tokens, but {promise}.")
    elif grid.width > bound:
        yield Violation("too wide", f"The batch is {grid.width} wide, but {promise}.")
    elif grid.rows > 1 and grid.stride > bound + grid.fields.shifted:
        message = f"The batch was padded to {grid.stride} and sliced later, though {promise}."
        yield Violation("storage", message)


@_check("length-divisible", lambda g: (g.policy.pad_to_multiple_of or 1) > 1 and not g.sharded)
def length_divisible(grid: Grid) -> Iterator[Violation]:
    multiple = grid.policy.pad_to_multiple_of
    if grid.width != grid.policy.round_up(grid.width):
        message = f"The batch is {grid.width} wide, which is no multiple of {multiple}."
        yield Violation("remainder", message)


@_check("positions-correct", lambda grid: grid.fields.positions is not None and not grid.sharded)
def positions_correct(grid: Grid) -> Iterator[Violation]:
    assert grid.fields.positions is not None
    positions, origin = grid.fields.positions.ravel(), grid.policy.first_position
    # A run counts up by one. Each that holds a real token must begin at the origin.
    begins = positions == origin
    begins[1:] |= positions[1:] - 1 != positions[:-1]
    begins[grid.row_starts] = True
    if grid.fields.mask is not None:
        begins[1:] |= grid.real[1:] & ~grid.real[:-1] & (positions[1:] != origin)
    runs = np.flatnonzero(begins)
    for cell in runs[(positions[runs] != origin) & np.logical_or.reduceat(grid.real, runs)]:
        earlier = grid.cells[: np.searchsorted(grid.cells, cell)][-1:]
        earlier = earlier[earlier // grid.width == cell // grid.width]
        if earlier.size and positions[earlier[0]] + 1 == positions[cell]:
            continue  # The count steps over padding in mid-row.
        hint = "" if earlier.size else " Pass sharded=True for a shard, or declare first_position."
        yield Violation(
            "wrong position",
            f"The position at {grid.place(cell)} is {positions[cell]}, which neither follows the "
            f"one before it nor is {origin}.{hint}",
        )
        return


def _has_boundaries(grid: Grid) -> bool:
    return bool(len(grid.declared) > 1 or grid.fields.metadata) and not grid.sharded


@_check("boundaries-consistent", _has_boundaries)
def boundaries_consistent(grid: Grid) -> Iterator[Violation]:
    partings = {key: grid.partings(starts) for key, starts in grid.declared.items()}
    for key, cells in partings.items():
        for other, others in partings.items():
            for cell in np.setdiff1d(cells, others, assume_unique=True)[:1]:
                message = f"{key} starts a document by {grid.place(cell)}, and {other} does not."
                yield Violation("fields differ", message)
    if not grid.cells.size:
        return
    for key, offsets in physical_offsets(grid.fields).items():
        if len(offsets) < 2 or grid.fields.metadata[key].flat[0] or (np.diff(offsets) < 0).any():
            yield Violation("offsets", f"{key} must start at 0 and never fall.")
        elif not grid.cells[-1] < offsets[-1] <= grid.tokens.size:
            message = f"{key} ends at {offsets[-1]}, but the batch has {grid.tokens.size} places."
            yield Violation("last offset", message)
        elif grid.rows > 1 and _joins_rows(grid, offsets):
            yield Violation("rows joined", f"{key} runs one row of the batch into the next.")
    # From a segment's start to its last real cell, unless a mask shows padding before it.
    ends = np.searchsorted(grid.cells, np.append(grid.starts[1:], grid.tokens.size))
    lengths = np.diff(ends, prepend=0)
    if grid.fields.mask is None and grid.fields.positions is not None:
        lengths = (grid.cells[ends - 1] + 1 - grid.starts)[lengths > 0]
    for key in grid.fields.metadata.keys() & MAX_SEQLEN_KEYS if grid.declared else ():
        if (given := grid.fields.metadata[key].max(initial=0)) < lengths.max():
            message = f"{key} is {given}, but a document has at least {lengths.max()} tokens."
            yield Violation("max_seqlen too small", f"{message} Attention will skip the rest.")


def _joins_rows(grid: Grid, offsets: Array) -> bool:
    firsts = np.searchsorted(grid.cells, grid.row_starts)
    firsts = firsts[(firsts > 0) & (firsts < len(grid.cells))]
    return not np.isin(firsts, np.searchsorted(grid.cells, offsets)).all()


@_check("padding-unsupervised", lambda grid: grid.has_targets)
def padding_unsupervised(grid: Grid) -> Iterator[Violation]:
    if grid.fields.mask is not None:
        # A shifted row's last token may appear only as a label, with padding in its place.
        for cell in () if grid.fields.shifted else _first(grid.live[:-1] & ~grid.real[1:]):
            message = f"The padding at {grid.place(cell + 1)} is a target."
            yield Violation("padding is a target", message)
            return
        for cell in _first(grid.live & ~grid.real):
            message = f"The padding at {grid.place(cell)} is trained to predict a token."
            yield Violation("padding predicts", message)
    if (pad := grid.setting.pad_token_id) is not None and grid.width > 2:
        # Once may be an end token that doubles as the pad id. A mask's word is taken up to twice.
        last, least = (3, 2) if grid.fields.mask is None else (4, 3)
        ends = grid.predicts.reshape(grid.rows, -1)[:, -last:]
        for row in _first((ends == pad).sum(axis=1) >= least):
            message = f"Row {row} ends in several pad tokens that are targets."
            yield Violation("padding is a target", message)


@_check("no-cross-document-target", lambda g: g.has_targets and len(g.starts) > g.rows)
def no_cross_document_target(grid: Grid) -> Iterator[Violation]:
    if grid.policy.cross_documents:
        return
    starts = grid.starts[grid.per_segment(grid.real) & (grid.starts % grid.width > 0)]
    starts = starts[grid.live[starts - 1] & grid.real[starts - 1]]
    # Shifted, a last cell may predict its own document's last token. By chance that can be the
    # next document's first token too, but not at every boundary.
    if not grid.fields.shifted or (grid.predicts[starts - 1] == grid.tokens[starts]).all():
        for cell in starts[:1]:
            yield Violation(
                "crosses",
                f"The token at {grid.place(cell)} starts a document, and is trained to follow the "
                "last token of the one before it.",
            )


@_check("has-supervision", lambda g: g.has_targets and not (g.sharded or g.policy.cross_documents))
def has_supervision(grid: Grid) -> Iterator[Violation]:
    bare = ~grid.per_segment(grid.live)
    if not bare.any():
        return
    # A segment of one repeated id is padding, or a lone token that could never have a target.
    varied = np.append(grid.tokens[1:] != grid.tokens[:-1], False)
    varied[grid.starts[1:] - 1] = False
    if grid.fields.mask is not None:
        varied[:-1] &= grid.real[:-1] & grid.real[1:]
    for cell in grid.starts[bare & grid.per_segment(varied)][:1]:
        message = f"The example that starts at {grid.place(cell)} has no target."
        yield Violation("no target", message, warning=True)


@_check("shift-exactly-once", lambda grid: grid.has_targets)
def shift_exactly_once(grid: Grid) -> Iterator[Violation]:
    judged = grid.live[:-1] & grid.real[1:]
    judged[grid.starts[1:] - 1] = False
    if grid.sharded and grid.fields.positions is not None:
        judged &= np.diff(grid.fields.positions.ravel()) == 1
    wrong = judged & (grid.predicts[:-1] != grid.tokens[1:]) & (grid.predicts[:-1] >= 0)
    # Where a shard's pieces meet, neighbours were not neighbours in the batch.
    if grid.sharded and wrong.sum() <= max(judged.sum() // 2, 1):
        return
    for cell in _first(wrong):
        hint = " If `labels` is shifted on purpose, declare labels_shifted."
        message = f"The target of {grid.place(cell)} is not the token after it."
        yield Violation("wrong target", message + hint * (not grid.fields.shifted))


@_check("one-terminator", lambda g: g.has_targets and g.fields.mask is not None and g.width > 2)
def one_terminator(grid: Grid) -> Iterator[Violation]:
    if grid.fields.shifted or grid.sharded:
        return
    pads = grid.tokens[_first(~grid.real)].tolist() or [grid.setting.pad_token_id]
    real = grid.real.reshape(grid.rows, -1)
    lasts = grid.row_starts + grid.width - 1 - real[:, ::-1].argmax(axis=1)
    lasts = lasts[grid.real[lasts] & (lasts % grid.width > 1) & (grid.tokens[lasts] == pads[0])]
    masked = lasts[grid.live[lasts - 2] & ~grid.live[lasts - 1]]
    if masked.size and not (grid.predicts == pads[0]).any():
        yield Violation(
            "masked",
            f"The end token at {grid.place(masked[0])} has the pad id and is no target, nor is "
            "any other. The model will not learn to stop.",
            warning=True,
        )


def _is_packed_for_transformers(grid: Grid) -> bool:
    starts = grid.declared.get("position_ids")
    return (
        grid.setting.attention is not None
        and not grid.policy.cross_documents
        and starts is not None
        and len(grid.starts) > grid.rows
        and bool(grid.partings(starts).size)
    )


@_check("documents-isolated", _is_packed_for_transformers)
def documents_isolated(grid: Grid) -> Iterator[Violation]:
    mask, attention = grid.fields.mask, grid.setting.attention or ""
    flash = "flash" in attention
    leak = "so each document attends to those before it"
    # Segment numbers are for a model that was patched to read them. Flash attention drops a
    # mask of all ones, and reads the boundaries whether or not there is a cache.
    if mask is not None and mask.max() <= 1 and not (flash and grid.real.all()):
        yield Violation(
            "mask",
            f"position_ids packs several documents in a row, but given an attention_mask "
            f"{attention} attention ignores that, {leak}. Leave the mask out.",
        )
    elif mask is None and grid.setting.cache and not flash:
        yield Violation(
            "cache",
            f"position_ids packs several documents in a row, but with the cache on {attention} "
            f"attention ignores that, {leak}. Pass use_cache=False.",
        )
