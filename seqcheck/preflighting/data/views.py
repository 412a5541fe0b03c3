"""Records and batches as decoded text, in spans by what is trained on."""

from collections.abc import Iterator
from typing import Any, get_args

import numpy as np

from seqcheck.core.data_summary import Role, Span, View
from seqcheck.core.layout import Layout, width_multiple
from seqcheck.core.observation import Array
from seqcheck.core.result import Result
from seqcheck.preflighting.data.batches import Collated
from seqcheck.preflighting.data.dataset_scan import DatasetScan
from seqcheck.preflighting.documents import RECORD
from seqcheck.reference.cuts import shard_columns
from seqcheck.report.spans import BRIEF, span_of

ROLES: tuple[Role, ...] = get_args(Role)
TRAINED, CONTEXT, CUT, PADDING = range(4)
WHOLE = 20_000
"""The tokens that are shown at each end of a span, in a view that the user asked for."""


def first_of_each(results: list[Result], first: int) -> list[tuple[int, str]]:
    """Return the records to show unasked, each with the end of its title. They count from 1."""
    notes = {result.rows[0]: f" ({result.rule})" for result in results[::-1] if result.rows}
    return sorted(({first: ""} | notes).items())


def of_record(scan: DatasetScan, record: int, note: str = "", shown: int = BRIEF) -> Iterator[View]:
    """Yield a view of each side of a record, counted from 0. `note` ends the title."""
    whole = None
    kept = None
    is_unpaired = False
    if scan.prepared.uncut is not None:
        # KTO makes two rows of a pair, and its batches do not tell which is which.
        is_unpaired = len(scan.uncut) != scan.prepared.records
        rows = (
            np.flatnonzero(scan.uncut[RECORD][:].to_numpy() == record) if is_unpaired else [record]
        )
        whole = scan.documents_of(scan.uncut[rows])
    if not scan.by_batch or is_unpaired:
        kept = whole and whole.packed(scan.policy)
    elif own := np.flatnonzero(scan.prepared.numbers == record).tolist():
        kept = scan.epoch.collate(own[:1]).documents([record])
    if (whole := whole or kept) is None:
        return
    for index, tokens in enumerate(np.split(whole.tokens, whole.stops)[:-1]):
        spans: tuple[Span, ...] = ()
        if kept is not None:
            part = slice(kept.starts[index], kept.stops[index])
            roles = np.where(kept.labelled[part], TRAINED, CONTEXT)
            spans = spans_of(scan.tokenizer, kept.tokens[part], roles, shown)
        count = sum(span.tokens for span in spans)
        keeps_end = scan.policy.truncation_mode == "keep_end"
        lost = tokens[: max(len(tokens) - count, 0)] if keeps_end else tokens[count:]
        cut = spans_of(scan.tokenizer, lost, np.full(len(lost), CUT), shown)
        side = f", {('chosen', 'rejected')[index]}" if scan.pairs or is_unpaired else ""
        title = f"Record {record + 1}{side}{note}"
        yield View(title=title, spans=cut + spans if keeps_end else spans + cut)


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
