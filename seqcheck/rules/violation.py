"""A broken rule as data: what was measured, where, what was expected and what was found."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

import numpy as np

from seqcheck.core.chat import Chat
from seqcheck.core.observation import Array, Crash
from seqcheck.core.result import Line
from seqcheck.core.user_text import quoted
from seqcheck.trace.batch import Batch
from seqcheck.trace.shard_table import across_ranks
from seqcheck.trace.shards import ShardedBatch
from seqcheck.trace.stage import Stage
from seqcheck.trace.table import Shown, at_cell, lines, of_sequence
from seqcheck.trace.traced import TracedBatch

T = TypeVar("T")


@dataclass(frozen=True)
class Bound:
    """An expectation that more than one value meets."""

    relation: Literal["at most", "at least", "a multiple of", "not"]
    value: Any

    def __str__(self) -> str:
        return f"{self.relation} {self.value}"


@dataclass(frozen=True, kw_only=True)
class Place:
    """Where a rule broke, as closely as the rule can say."""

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
    step: int | None = None
    """The optimizer step, counted from 1."""
    records: tuple[int, ...] = ()
    """The records of a dataset, or the conversations of a case, counted from 0."""


@dataclass(frozen=True)
class Violation:
    """One breach of a rule. `message` is for people, and code reads only the other fields."""

    cause: str
    """A short name for the way in which the rule broke. Known findings are stored under it."""
    message: str
    table: tuple[Line, ...] = ()
    warning: bool = False
    place: Place = field(default=Place(), kw_only=True)
    quantity: str = field(default="", kw_only=True)
    """What `expected` and `found` are values of. `scripts.measures` defines each by a function."""
    expected: Any = field(default=None, kw_only=True)
    found: Any = field(default=None, kw_only=True)
    size: float = field(default=1.0, kw_only=True)
    """A factor, a count or a shift. A command's known finding covers a range of sizes."""

    def measuring(self, quantity: str, expected: Any, found: Any) -> "Violation":
        """Return it with a quantity that a script can measure, and that quantity's values."""
        return replace(self, quantity=quantity, expected=_plain(expected), found=_plain(found))

    def lacking(self) -> "Violation":
        """Return it as a violation by the absence of the field in its place."""
        return self.measuring("presence", True, False)

    def placed(self, **where: Any) -> "Violation":
        """Return it with more of its place. The keywords are the fields of `Place`."""
        plain = {name: _plain(value) for name, value in where.items()}
        return replace(self, place=replace(self.place, **plain))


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


def in_batch(
    batch: Batch, cause: str, message: str, *, warning: bool = False, **where: Any
) -> Violation:
    """Return a violation by a whole batch. `where` may name the `field` or `row` at fault."""
    if isinstance(batch, TracedBatch):
        stage, rank, index = batch.seen_at
        where |= {"stage": stage, "ranks": (rank,), "batch": index}
    return Violation(cause, message, warning=warning).placed(**where)


def at(
    batch: Batch,
    cell: int | np.integer,
    cause: str,
    message: str,
    *,
    show: Shown = "token",
    field: str = "",
    warning: bool = False,
    lines: Mapping[str, Array] | None = None,
) -> Violation:
    """Return a violation at one cell. A traced batch gets a token table, with `lines` added."""
    row, column = divmod(int(cell), batch.width)
    found = in_batch(batch, cause, message, warning=warning, field=field, row=row, column=column)
    if not isinstance(batch, TracedBatch):
        return found
    table = at_cell(batch, cell, show, **lines or {})
    return replace(found, table=table).placed(token=batch.tokens[cell])


def in_sequence(stage: Stage, origin: int, cause: str, message: str) -> Violation:
    """Return a violation by how often the source token at `origin` reached the stage."""
    source = stage.source
    table = of_sequence(source, source.sequence_at(origin), stage.seen, origin)
    token = source.tokens[origin]
    # A pair's prompt and the special tokens have one id in several sequences.
    same = source.tokens == token
    violation = Violation(cause, message, table).placed(stage=stage.name, token=token)
    return violation.measuring("count", source.kept[same].sum(), stage.seen[same].sum())


def in_shards(
    sharded: ShardedBatch, cell: int | np.integer, cause: str, message: str, show: Shown = "token"
) -> Violation:
    """Return a violation by what the shards made of one cell of the whole batch."""
    assert sharded.whole is not None
    violation = Violation(cause, message, across_ranks(sharded, int(cell), show))
    ranks = tuple(shard.rank for shard in sharded.shards)
    return violation.placed(stage="model_input", ranks=ranks, token=sharded.whole.tokens[cell])


def in_records(
    flags: Array,
    cause: str,
    text: str,
    reasons: Mapping[str, Array] | None = None,
    *,
    warning: bool = True,
) -> Iterator[Violation]:
    """Yield a violation by the flagged records, if there are any. By default it only warns.

    `text` will follow "3 of 100 records (3.0%):", and each reason adds a line with its count.
    """
    for reason, these in (reasons or {}).items():
        if these.any():
            text += f"\n{reason}: {np.count_nonzero(these):,}"
    if flags.any():
        records = tuple(np.flatnonzero(flags).tolist())
        yield Violation(cause, text, warning=warning).placed(records=records)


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
    return Violation(cause, message, table, warning).placed(records=(chat.record,))


def on_users_text(crash: Crash) -> Crash:
    """Return the crash with its error's text quoted, since that may repeat a record."""
    text = crash.message.removeprefix(f"{crash.error}: ")
    return replace(crash, message=f"{crash.error}: {quoted(text)}")


def of_crash(crash: Crash) -> Violation:
    message = "\n".join([crash.message, *crash.frames])
    return Violation(crash.cause, message).measuring("crash", None, crash.message)
