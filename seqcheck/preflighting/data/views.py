"""Records and batches as decoded text, in spans by what is trained on."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, get_args

import numpy as np

from seqcheck.core.data_summary import Role, Span, View
from seqcheck.core.errors import CannotCheck
from seqcheck.core.layout import Layout, width_multiple
from seqcheck.core.observation import Array
from seqcheck.core.result import Result
from seqcheck.preflighting.data.batches import Collated
from seqcheck.preflighting.data.dataset_scan import DatasetScan
from seqcheck.preflighting.documents import RECORD, Documents
from seqcheck.reference.cuts import shard_columns
from seqcheck.report.spans import BRIEF, span_of

ROLES: tuple[Role, ...] = get_args(Role)
TRAINED, CONTEXT, CUT, PADDING = range(4)
WHOLE = 20_000
"""The tokens that are shown at each end of a span, in a view that the user asked for."""


Stretch = tuple[Array, Array]
"""Some tokens, and the role of each."""


def require_rows(rows: Iterable[int], records: int) -> None:
    for row in rows:
        if not 1 <= row <= records:
            why = f"They count from 1 to {records:,}." if records else "Give --data."
            raise CannotCheck(f"There is no record {row}. {why}")


def of_records(
    views_of: Callable[[int, str, int], Iterable[View]],
    results: list[Result],
    rows: Sequence[int],
    *also: int,
) -> Iterator[View]:
    """Yield the `rows` that the user asked for, or else `also` and the first of each finding.

    They count from 1. `views_of` takes a record's index, the end of its title, and the number of
    tokens to show at each end of a span.
    """
    notes = {result.rows[0]: f" ({result.rule})" for result in results[::-1] if result.rows}
    wanted = [(row, "") for row in rows] or sorted((dict.fromkeys(also, "") | notes).items())
    for row, note in wanted:
        yield from views_of(row - 1, note, WHOLE if rows else BRIEF)


def kept(documents: Documents, start: int, stop: int) -> Stretch:
    return documents.tokens[start:stop], np.where(documents.labelled[start:stop], TRAINED, CONTEXT)


def cut(tokens: Array) -> Stretch:
    return tokens, np.full(len(tokens), CUT)


def of_side(
    tokenizer: Any, record: int, side: int | None, note: str, stretches: list[Stretch], shown: int
) -> View:
    """Return the view of a record, or of the chosen (0) or the rejected (1) side of a pair."""
    name = "" if side is None else (", chosen", ", rejected")[side]
    tokens, roles = map(np.concatenate, zip(cut(np.zeros(0, int)), *stretches, strict=True))
    spans = spans_of(tokenizer, tokens, roles, shown)
    return View(title=f"Record {record + 1}{name}{note}", spans=spans)


def of_record(scan: DatasetScan, record: int, note: str, shown: int) -> Iterator[View]:
    """Yield a view of each side of a record that a trainer has prepared."""
    whole = None
    left = None
    is_unpaired = False
    if scan.prepared.uncut is not None:
        # KTO makes two rows of a pair, and its batches do not tell which is which.
        is_unpaired = len(scan.uncut) != scan.prepared.records
        rows = (
            np.flatnonzero(scan.uncut[RECORD][:].to_numpy() == record) if is_unpaired else [record]
        )
        whole = scan.documents_of(scan.uncut[rows])
    if not scan.by_batch or is_unpaired:
        left = whole and whole.packed(scan.policy)
    elif own := np.flatnonzero(scan.prepared.numbers == record).tolist():
        left = scan.epoch.collate(own[:1]).documents([record])
    if (whole := whole or left) is None:
        return
    for index, tokens in enumerate(whole.apart()):
        count = left.lengths[index] if left else 0
        parts = [kept(left, left.starts[index], left.stops[index])] if left else []
        if scan.policy.truncation_mode == "keep_end":
            parts.insert(0, cut(tokens[: max(len(tokens) - count, 0)]))
        else:
            parts.append(cut(tokens[count:]))
        side = index if scan.pairs or is_unpaired else None
        yield of_side(scan.tokenizer, record, side, note, parts, shown)


def batch_index(layout: Layout, number: int, rank: int) -> int:
    """Return the index, among all ranks' batches, of a rank's forward call `number`, from 1.

    Accelerate gives batches to the ranks in turn. Each Ulysses rank loads one, and its group then
    works through them together.
    """
    turn, within = divmod(number - 1, layout.sp)
    return (turn * layout.dp + layout.coordinates(rank).dp) * layout.sp + within


def of_batch(
    scan: DatasetScan, batch: Collated, layout: Layout, number: int, rank: int
) -> Iterator[View]:
    """Yield a view of each row of a batch, as one rank gets it."""
    grid = batch.grid
    title = f"Batch {number} on rank {rank}"
    columns = np.arange(grid.width)
    if grid.width % width_multiple(layout):
        title += " before the cut, which its width does not allow"
    elif width_multiple(layout) > 1:
        columns = shard_columns(grid.width, layout, rank)
    roles = np.where(batch.real, np.where(batch.labelled, TRAINED, CONTEXT), PADDING)
    records = scan.records_of(batch.indices)
    for row in range(grid.rows):
        cells = row * grid.width + columns
        whose = ""
        if scan.epoch.keeps_order and 0 < len(records) <= grid.rows:
            whose = f" (record {records[row % len(records)] + 1})"
        breaks = np.isin(cells, grid.segments) & batch.real[cells]
        breaks[1:] |= np.diff(cells) != 1
        spans = spans_of(scan.tokenizer, grid.tokens[cells], roles[cells], WHOLE, breaks)
        yield View(title=f"{title}, row {row}{whose}", spans=spans)


def spans_of(
    tokenizer: Any, tokens: Array, roles: Array, shown: int, breaks: Array | bool = False
) -> tuple[Span, ...]:
    """Decode the tokens, with a new span at each change of role and at each of the `breaks`."""

    def decode(ids: Array) -> str:
        if tokenizer is None or (ids.size and not 0 <= ids.min() <= ids.max() < len(tokenizer)):
            return " ".join(map(str, ids.tolist()))
        return str(tokenizer.decode(ids.tolist(), clean_up_tokenization_spaces=False))

    starts = np.flatnonzero((np.diff(roles, prepend=-1) != 0) | breaks)
    runs = zip(roles[starts], np.split(tokens, starts[1:]), strict=False)
    return tuple(span_of(ROLES[role], ids, decode, shown) for role, ids in runs)
