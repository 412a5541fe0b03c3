"""The rank-by-token table: one row of a batch, and where each rank holds its tokens."""

import numpy as np

from seqcheck.core.observation import Array
from seqcheck.core.result import Line
from seqcheck.trace.shards import ShardedBatch
from seqcheck.trace.table import window

MOST_RANKS = 8


def across_ranks(sharded: ShardedBatch, cell: int, field: str = "token") -> tuple[Line, ...]:
    """The batch's row around a cell, then each rank's shard of that row.

    `field` adds a `position` or `predicts` line under each. Marks follow the cell's token.
    """
    whole = sharded.whole
    assert whole is not None
    name_of, token = whole.source.name_of, whole.tokens[cell]
    row, column = divmod(int(cell), whole.width)

    def lines(label: str, tokens: Array, values: Array, column: int, marked: Array) -> list[Line]:
        shown = window(len(tokens), column)
        marks = tuple(index for index, c in enumerate(shown) if marked[c])
        label += f" from column {shown.start}" if shown.start else ""
        names = tuple(name_of(int(tokens[c])) for c in shown)
        if field == "token":
            return [Line(label=label, cells=names, marks=marks)]
        texts = tuple((str if field == "position" else name_of)(int(values[c])) for c in shown)
        return [Line(label=label, cells=names), Line(label=f"  {field}", cells=texts, marks=marks)]

    given = whole.fields.positions
    positions = whole.due_positions if given is None else given.ravel()
    values = (positions if field == "position" else whole.predicts).reshape(whole.rows, -1)
    table = lines(
        "batch", whole.fields.tokens[row], values[row], column, np.arange(whole.width) == column
    )
    holders_first = sorted(sharded.shards, key=lambda shard: token not in shard.fields.tokens)
    for shard in sorted(holders_first[:MOST_RANKS], key=lambda shard: shard.rank):
        tokens = shard.fields.tokens
        if tokens.size:
            places = np.argwhere(tokens == token)
            at_row, at_column = places[0] if len(places) else (min(row, len(tokens) - 1), 0)
            values = shard.positions if field == "position" else shard.predicts
            table += lines(
                f"rank {shard.rank}",
                tokens[at_row],
                values[at_row],
                at_column,
                tokens[at_row] == token,
            )
    return tuple(table)
