"""Reads ragged columns from lists, arrays or Arrow, and copies only the spans that are kept."""

import struct
from array import array
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqcheck.core.fields import BY_KEY

Array = NDArray[Any]
Rows = Any
"""A sequence of dicts, a dict of columns, or an Arrow table or record batch."""

# Below this mean span length, one gather beats a slice for each span.
SHORT_SPAN = 96


def column_names(rows: Rows) -> list[str]:
    if is_arrow(rows):
        return list(rows.schema.names)
    if isinstance(rows, Mapping):
        return list(rows)
    return list(rows[0]) if len(rows) else []


def is_arrow(rows: Rows) -> bool:
    return hasattr(rows, "schema") and hasattr(rows, "column")


def cells(rows: Rows, name: str) -> Any:
    """Return one column, as an Arrow array or as a sequence with an entry for each row."""
    try:
        if is_arrow(rows):
            column = rows.column(name)
            if hasattr(column, "chunks"):
                return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
            return column
        return rows[name] if isinstance(rows, Mapping) else [row[name] for row in rows]
    except KeyError:
        raise ValueError(f"every row needs {name!r}; the first has {column_names(rows)}") from None


def offsets_of(lengths: Array) -> Array:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def spans(starts: Array, counts: Array) -> Array:
    """Return every index of every span, in order.

    >>> spans(np.array([5, 0]), np.array([2, 3])).tolist()
    [5, 6, 0, 1, 2]
    """
    offsets = offsets_of(counts)
    indices: Array = np.repeat(starts - offsets[:-1], counts)
    indices += np.arange(offsets[-1])
    return indices


def copy_spans(out: Array, at: Array, values: Array, starts: Array, counts: Array) -> None:
    """For each i, copy `counts[i]` values from `starts[i]` on to `out[at[i]:]`."""
    if counts.sum() < SHORT_SPAN * len(counts):
        out[spans(at, counts)] = values[spans(starts, counts)]
        return
    # A memoryview's slice costs a third of an array's, but it cannot convert between types.
    into: Any
    source: Any
    into, source = (out.data, values.data) if out.dtype == values.dtype else (out, values)
    for to, start, count in zip(at.tolist(), starts.tolist(), counts.tolist(), strict=True):
        into[to : to + count] = source[start : start + count]


def carried(rows: Rows, name: str, lengths: Array) -> Array:
    """Return a column's numbers end to end, one for each token. A row's one number is repeated."""
    column = cells(rows, name)
    parts = []
    entries = column.to_pylist() if hasattr(column, "to_pylist") else column
    for row, (entry, length) in enumerate(zip(entries, lengths.tolist(), strict=True)):
        values = np.asarray(entry)
        if values.dtype.kind not in "biuf" or values.shape not in ((), (length,)):
            raise ValueError(
                f"row {row} needs one number as its {name}, or one for each of its {length} ids"
            )
        parts.append(np.broadcast_to(values, length))
    integers = BY_KEY[name].holds != "floats"
    return np.concatenate([np.empty(0), *parts]).astype(np.int64 if integers else np.float32)


def _arrow_lengths(column: Any) -> Array:
    if hasattr(column, "offsets"):
        return np.asarray(np.diff(column.offsets.to_numpy()))
    return np.full(len(column), column.type.list_size)


class Column:
    """A column whose every entry is a run of integers."""

    def __init__(self, rows: Rows, name: str) -> None:
        self.name = name
        column = cells(rows, name)
        self._rows: Sequence[Any] | None = None
        if hasattr(column, "flatten") and hasattr(column, "null_count"):
            if column.null_count or (column.values.null_count and column.flatten().null_count):
                raise ValueError(f"{name!r} has null entries; fill or drop them")
            if hasattr(column, "offsets") and not column.values.null_count:
                # A slice's offsets point into its parent's values, which saves flattening.
                values = column.values
                offsets = column.offsets.to_numpy().astype(np.int64)
            else:
                values = column.flatten()
                offsets = offsets_of(_arrow_lengths(column))
            self._values = values.to_numpy(zero_copy_only=False)
            self._check_integers(self._values)
            self._firsts = offsets[:-1]
            self.lengths: Array = offsets[1:] - self._firsts
        else:
            self._rows = column
            try:
                self.lengths = np.fromiter(map(len, column), np.int64, len(column))
            except TypeError:
                raise self._not_integers() from None

    def _not_integers(self) -> ValueError:
        return ValueError(f"{self.name!r} must hold a list of integers in every row")

    def _check_integers(self, values: Array) -> None:
        if values.size and (values.dtype.kind not in "iub" or values.ndim != 1):
            raise self._not_integers()

    def copy(
        self, out: Array, at: Array, starts: Array, counts: Array, rows: Array | None = None
    ) -> None:
        """Write `counts[i]` entries of row `rows[i]`, from `starts[i]` on, to `out[at[i]:]`."""
        if self._rows is not None:
            chosen = self._rows if rows is None else [self._rows[row] for row in rows.tolist()]
            for row, to, start, count in zip(
                chosen, at.tolist(), starts.tolist(), counts.tolist(), strict=True
            ):
                self._copy_row(
                    row if count == len(row) else row[start : start + count], out[to : to + count]
                )
            return
        starts = starts + (self._firsts if rows is None else self._firsts[rows])
        copy_spans(out, at, self._values, starts, counts)

    def _copy_row(self, row: Any, out: Array) -> None:
        if not isinstance(row, list | tuple):
            row = np.asarray(row)
            self._check_integers(row)
            out[:] = row
            return
        # These read Python integers several times faster than NumPy or torch does. The first is
        # the faster, and stops at a negative label.
        with suppress(OverflowError, TypeError):
            ids = array("I")
            ids.fromlist(row)  # type: ignore[arg-type]
            out[:] = np.frombuffer(ids, np.uint32)
            return
        try:
            out[:] = np.frombuffer(struct.Struct(f"{len(row)}q").pack(*row), np.int64)
        except struct.error:
            raise self._not_integers() from None

    def flat(self) -> Array:
        """Return all the entries, end to end."""
        offsets = offsets_of(self.lengths)
        out = np.empty(offsets[-1], np.int64)
        self.copy(out, offsets[:-1], np.zeros_like(self.lengths), self.lengths)
        return out

    def must_match(self, other: "Column") -> "Column":
        if (differs := self.lengths != other.lengths).any():
            row = differs.argmax()
            raise ValueError(
                f"row {row} has {self.lengths[row]} {self.name} for {other.lengths[row]} "
                f"{other.name}"
            )
        return self
