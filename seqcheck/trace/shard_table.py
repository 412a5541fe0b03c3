"""The rank-by-token table: one row of a batch, and where each rank holds its tokens."""

import numpy as np

from seqcheck.core.observation import Array
from seqcheck.core.result import Line
from seqcheck.trace.shards import ShardedBatch
from seqcheck.trace.table import lines, window

MOST_RANKS = 8


def across_ranks(sharded: ShardedBatch, cell: int, field: str = "token") -> tuple[Line, ...]:
    """Return a table of the batch's row around a cell, and of each rank's shard of that row.

    `field` adds a `position` or `predicts` line under each. Marks follow the cell's token.
    """
    whole = sharded.whole
    assert whole is not None
    name_of = whole.source.name_of
    token = whole.tokens[cell]
    row, column = divmod(int(cell), whole.width)

    def lines_of(
        label: str, tokens: Array, values: Array, column: int, marked: Array
    ) -> tuple[Line, ...]:
        shown = window(len(tokens), column)
        label += f" from column {shown.start}" if shown.start else ""
        table = {label: map(name_of, tokens[shown])}
        if field != "token":
            table[f"  {field}"] = map(str if field == "position" else name_of, values[shown])
        return lines(table, np.flatnonzero(marked[shown]).tolist())

    values = (whole.positions if field == "position" else whole.predicts).reshape(whole.rows, -1)
    table = lines_of(
        "batch", whole.fields.tokens[row], values[row], column, np.arange(whole.width) == column
    )
    holders_first = sorted(sharded.shards, key=lambda shard: token not in shard.fields.tokens)
    for shard in sorted(holders_first[:MOST_RANKS], key=lambda shard: shard.rank):
        tokens = shard.fields.tokens
        if tokens.size:
            places = np.argwhere(tokens == token)
            at_row, at_column = places[0] if len(places) else (min(row, len(tokens) - 1), 0)
            values = shard.positions if field == "position" else shard.predicts
            table += lines_of(
                f"rank {shard.rank}",
                tokens[at_row],
                values[at_row],
                at_column,
                tokens[at_row] == token,
            )
    return table
