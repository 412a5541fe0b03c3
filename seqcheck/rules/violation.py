"""A broken rule as data: what was measured, where, what was expected and what was found."""

import operator
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from itertools import takewhile
from typing import Any, Literal, TypeVar

import numpy as np

from seqcheck.core.chat import Chat
from seqcheck.core.observation import Array, Crash
from seqcheck.core.result import Line
from seqcheck.core.user_text import quoted
from seqcheck.trace.batch import Batch
from seqcheck.trace.shards import Shard, ShardedBatch
from seqcheck.trace.table import Columns, lines, window
from seqcheck.trace.traced import Stage, TracedBatch

T = TypeVar("T")
Shown = Literal["token", "predicts", "mask", "position"]
"""The field at fault, which decides the lines of a table."""
MOST_RANKS = 8
"""A table shows no more ranks than this."""


@dataclass(frozen=True)
class Bound:
    """An expectation that more than one value meets."""

    relation: Literal["at most", "at least", "a multiple of", "not"]
    value: Any

    def __str__(self) -> str:
        return f"{self.relation} {self.value}"


@dataclass(frozen=True)
class Violation:
    """One breach of a rule. `message` is for people, and code reads only the other fields."""

    cause: str
    """A short name for the way in which the rule broke. Known findings are stored under it."""
    message: str
    table: tuple[Line, ...] = ()
    warning: bool = False
    _: KW_ONLY
    site: str = ""
    """The line that crashed. It tells apart two faults of one cause, within one search."""
    size: float = 1.0
    """A factor, a count or a shift. A command's known finding covers a range of sizes."""
    records: tuple[int, ...] = ()
    """The records of a dataset, or the conversations of a case, counted from 0."""
    quantity: str = ""
    """What `expected` and `found` are values of. `scripts.measures` defines each by a function."""
    expected: Any = None
    found: Any = None

    # The rest says where a script is to measure the quantity.
    stage: str = ""
    """`collated` or `model_input`."""
    ranks: tuple[int, ...] = ()
    batch: int | None = None
    field: str = ""
    row: int | None = None
    column: int | None = None
    token: int | None = None
    """The id in that cell. A real batch's violations leave it out, since it is a user's text."""
    document: tuple[int, ...] = ()
    """The ids of the document at fault."""
    epoch: int | None = None

    def measuring(self, quantity: str, expected: Any, found: Any, **where: Any) -> "Violation":
        """Return it with a quantity that a script can measure, its values, and where it lies."""
        values = {"quantity": quantity, "expected": expected, "found": found, **where}
        return replace(self, **{name: _plain(value) for name, value in values.items()})

    def lacking(self, field: str) -> "Violation":
        """Return it as a violation by the absence of a field."""
        return self.measuring("presence", True, False, field=field)


Violations = Iterator[Violation]


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def first(flags: Array) -> list[int]:
    """Return the first flagged index in a list, which is empty if none is flagged.

    A rule reports one place for each cause.
    """
    return [int(flags.argmax())] if flags.any() else []


def first_of(items: Iterable[T]) -> T | None:
    """Return the first item, or None if there is none."""
    return next(iter(items), None)


def common_prefix(one: Iterable[object], other: Iterable[object]) -> int:
    """Return the number of items that both start with."""
    return len(list(takewhile(bool, map(operator.eq, one, other))))


def in_batch(batch: Batch, cause: str, message: str, **more: Any) -> Violation:
    """Return a violation by a whole batch. `more` gives other fields of it, such as `warning`."""
    if isinstance(batch, TracedBatch):
        stage, rank, index = batch.seen_at
        more |= {"stage": stage, "ranks": (rank,), "batch": index}
    return Violation(cause, message, **more)


def at(
    batch: Batch,
    cell: int | np.integer,
    cause: str,
    message: str,
    show: Shown = "token",
    extra: Mapping[str, Array] | None = None,
    **more: Any,
) -> Violation:
    """Return a violation at one cell.

    A traced batch gets a table of the row around that cell. `extra` adds lines to the table, each
    with a value for every cell of the batch.
    """
    row, column = divmod(int(cell), batch.width)
    found = in_batch(batch, cause, message, row=row, column=column, **more)
    if not isinstance(batch, TracedBatch):
        return found
    columns = window(batch.width, column)
    cells = [row * batch.width + c for c in columns]
    name_of = batch.source.name_of
    table: Columns = {"column": columns, "token": map(batch.name, cells)}
    for label, grid in (("mask", batch.fields.mask), ("position", batch.fields.positions)):
        if grid is not None:
            table[label] = grid[row, columns]
    if batch.has_targets and show in ("token", "predicts"):
        table["predicts"] = map(name_of, batch.predicts[cells])
    if show == "predicts":
        table["expected"] = map(name_of, batch.expected[cells])
    for label, values in (extra or {}).items():
        table[label] = [values[c] if batch.real[c] else "-" for c in cells]
    return replace(
        found, table=lines(table, [columns.index(column)]), token=batch.tokens.item(cell)
    )


def in_sequence(stage: Stage, origin: int, cause: str, message: str) -> Violation:
    """Return a violation by how often the source token at `origin` reached the stage."""
    source = stage.source
    sequence = source.sequence_at(origin)
    offsets = window(sequence.stop - sequence.start, origin - sequence.start)
    origins = [sequence.start + offset for offset in offsets]
    table: Columns = {
        "offset": offsets,
        "token": map(source.name_at, origins),
        "times seen": stage.seen[origins],
        "expected": source.kept[origins].astype(int),
    }
    violation = Violation(cause, message, lines(table, [origins.index(origin)]), stage=stage.name)
    token = source.tokens[origin]
    # A pair's prompt and the special tokens have one id in several sequences.
    same = source.tokens == token
    return violation.measuring(
        "count", source.kept[same].sum(), stage.seen[same].sum(), token=token
    )


def in_shards(
    sharded: ShardedBatch, cell: int | np.integer, cause: str, message: str, show: Shown = "token"
) -> Violation:
    """Return a violation by what the shards made of one cell of the whole batch.

    Its table has the batch's row around the cell, and each rank's shard of that row, with the
    cell's token marked. `show` adds a `position` or `predicts` line under each.
    """
    whole = sharded.whole
    name_of = whole.source.name_of
    token = whole.tokens.item(cell)
    row, column = divmod(int(cell), whole.width)

    def lines_of(
        label: str, held: TracedBatch | Shard, row: int, column: int, marked: Array
    ) -> tuple[Line, ...]:
        grid = held.fields.tokens
        shown = window(grid.shape[1], column)
        label += f" from column {shown.start}" if shown.start else ""
        table = {label: map(name_of, grid[row, shown])}
        if show == "position":
            table["  position"] = map(str, held.positions.reshape(grid.shape)[row, shown])
        elif show == "predicts":
            table["  predicts"] = map(name_of, held.fields.targets[row, shown])
        return lines(table, np.flatnonzero(marked[shown]).tolist())

    table = lines_of("batch", whole, row, column, np.arange(whole.width) == column)
    holders_first = sorted(sharded.shards, key=lambda shard: token not in shard.tokens)
    for shard in sorted(holders_first[:MOST_RANKS], key=lambda shard: shard.rank):
        marked = shard.tokens == token
        if marked.size:
            at_row, at_column = next(iter(np.argwhere(marked)), (min(row, len(marked) - 1), 0))
            table += lines_of(f"rank {shard.rank}", shard, at_row, at_column, marked[at_row])
    ranks = tuple(shard.rank for shard in sharded.shards)
    return Violation(cause, message, table, stage="model_input", ranks=ranks, token=token)


def in_records(
    flags: Array,
    cause: str,
    text: str,
    reasons: Mapping[str, Array] | None = None,
    *,
    warning: bool = True,
) -> Violations:
    """Yield a violation by the flagged records, if there are any. By default it only warns.

    `text` will follow "3 of 100 records (3.0%):", and each reason adds a line with its count.
    """
    for reason, these in (reasons or {}).items():
        if these.any():
            text += f"\n{reason}: {np.count_nonzero(these):,}"
    if flags.any():
        records = tuple(np.flatnonzero(flags).tolist())
        yield Violation(cause, text, warning=warning, records=records)


def excerpt(text: str, most: int = 48) -> str:
    """Return the start of a record's text, escaped and marked as the user's own."""
    return quoted(repr(text[:most])[1:-1]) + ("..." if len(text) > most else "")


def in_chat(
    chat: Chat, place: int | None, cause: str, message: str, *, warning: bool = False
) -> Violation:
    """Return a violation by one conversation, with the tokens around `place` in its text."""
    table: tuple[Line, ...] = ()
    if place is not None and chat.ids:
        token = chat.token_at(place)
        shown = range(max(token - 3, 0), min(token + 4, len(chat.ids)))
        cells = [repr(chat.spelt(at))[1:-1].replace(" ", "·") for at in shown]
        table = lines({"token": cells}, [token - shown.start])
        if chat.is_aligned and chat.turns:
            table += lines({"trained": ("yes" if chat.trained[at] else "-" for at in shown)})
    return Violation(cause, message, table, warning, records=(chat.record,))


def on_users_text(crash: Crash) -> Crash:
    """Return the crash with its error's text quoted, since that may repeat a record."""
    text = crash.message.removeprefix(f"{crash.error}: ")
    return replace(crash, message=f"{crash.error}: {quoted(text)}")


def of_crash(crash: Crash) -> Violation:
    message = "\n".join([crash.message, *crash.frames])
    # A hang or a death is caught at whichever line happens to be running.
    has_site = crash.frames and crash.error not in ("", "TimeoutError", "RecursionError")
    site = crash.frames[-1] if has_site else ""
    return Violation(crash.cause, message, site=site).measuring("crash", None, crash.message)
