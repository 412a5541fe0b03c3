"""Reads the records of a JSONL, JSON or CSV file as people save it, each with its line."""

import bz2
import codecs
import csv
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any

from seqcheck.core.errors import CannotCheck

LONGEST_RECORD = 32_000_000
"""Characters. A million tokens take about 4 million as text, and 17 with labels and a mask."""
DEEPEST_RECORD = 32
"""Levels of lists and objects. A conversation with the schemas of its tools has about 10."""

Numbered = Iterator[tuple[int, Any]]

_OPENERS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_LISTS_IN_CSV = (
    "messages", "conversations", "input_ids", "labels", "attention_mask", "completion_mask",
    "assistant_masks",
)  # fmt: skip
_SPACE = re.compile(r"[\s\ufeff]*")


class Broken(Exception):
    """A record cannot be used. Whoever knows where it stands adds that to the cause."""

    def __init__(self, cause: str, line: int = 0) -> None:
        super().__init__(cause)
        self.line = line


def too_long(line: int = 0) -> Broken:
    return Broken(f"It is longer than {LONGEST_RECORD:,} characters, the most that is read.", line)


def too_deep(line: int = 0) -> Broken:
    return Broken(f"It is nested more than {DEEPEST_RECORD} deep, the most that is read.", line)


def records(path: Path) -> Numbered:
    line = 0
    try:
        with _opened(path) as text:
            for line, record in _reader(path)(text):
                yield line, record
    except Broken as error:
        raise CannotCheck(f"Line {error.line} of {path} is broken. {error}") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, UnicodeError) as error:
        where = f" after line {line}" if line else ""
        cause = getattr(error, "strerror", None) or error
        raise CannotCheck(f"Cannot read the data file {path}{where}: {cause}.") from None


def _opened(path: Path) -> IO[str]:
    with path.open("rb") as file:
        start = file.read(8)
    if start.startswith(b"PK\x03\x04"):
        raise CannotCheck(f"{path} is a zip file or a workbook. Unpack it, or save it as CSV.")
    opener = next((o for magic, o in _OPENERS.items() if start.startswith(magic)), None)
    binary: Any = opener(path) if opener else path.open("rb")
    wide = binary.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # A byte that is no UTF-8 is kept as a surrogate, so that its line can be named.
    return io.TextIOWrapper(binary, "utf-16" if wide else "utf-8-sig", "surrogateescape")


def _reader(path: Path) -> Callable[[IO[str]], Numbered]:
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
    if suffixes & {".csv", ".tsv"}:
        return _csv
    with _opened(path) as text:
        start = text.read(1 << 16).lstrip()
    if not start.startswith(("[", "{")):
        return _lines if suffixes & {".json", ".jsonl", ".ndjson"} else _csv
    # An object that is spread over several lines has its brace on a line of its own.
    return _values if re.match(r"\[|\{[ \t]*\n", start) else _lines


def _limited(text: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(LONGEST_RECORD + 1), ""), start=1):
        if len(line) > LONGEST_RECORD:
            raise too_long(number)
        yield line


def _lines(text: IO[str]) -> Numbered:
    for number, line in enumerate(_limited(text), start=1):
        if content := line.lstrip("\ufeff").strip():
            try:
                yield number, json.loads(content)
            except RecursionError:
                raise too_deep(number) from None
            except ValueError as error:
                raise _not_json(error, number) from None


def _not_json(error: ValueError, line: int) -> Broken:
    if isinstance(error, json.JSONDecodeError):
        cause = error.msg.removesuffix(" at")
        return Broken(f"It is not valid JSON: {cause} at column {error.colno}.", line)
    return Broken(f"It is not valid JSON: {error}.", line)


def _values(text: IO[str]) -> Numbered:
    """The items of a JSON array, or objects one after another, without holding the whole file."""
    decode, buffer, at, line = json.JSONDecoder().raw_decode, "", 0, 1

    def refill() -> bool:
        nonlocal buffer, at
        more = text.read(max(1 << 16, len(buffer) - at))
        buffer, at = buffer[at:] + more, 0
        return bool(more)

    def advance(to: int) -> None:
        nonlocal at, line
        line, at = line + buffer.count("\n", at, to), to

    def peek() -> str:
        while True:
            space = _SPACE.match(buffer, at)
            advance(space.end() if space else at)
            if at < len(buffer) or not refill():
                return buffer[at : at + 1]

    def value() -> tuple[Any, int]:
        while True:
            try:
                return decode(buffer, at)
            except RecursionError:
                raise too_deep(line) from None
            except json.JSONDecodeError as error:
                where = line + buffer.count("\n", at, error.pos)
                ran_out = error.msg.startswith("Unterminated") or error.pos > len(buffer) - 16
                if ran_out and len(buffer) - at > LONGEST_RECORD:
                    raise too_long(line) from None
                if not (ran_out and refill()):
                    raise _not_json(error, where) from None
            except ValueError as error:
                raise _not_json(error, line) from None

    closer = "]" if peek() == "[" else ""
    advance(at + len(closer))
    while peek() != closer:
        if not peek():
            raise Broken("The file ends before its list does: it was cut short.", line)
        record, end = value()
        yield line, record
        advance(end)
        if peek() == ",":
            advance(at + 1)
    advance(at + len(closer))
    if peek():
        raise Broken("There is more after the end of the list of records.", line)


def _csv(text: IO[str]) -> Numbered:
    lines, skipped = _limited(text), 0
    for first in lines:
        # Excel announces its separator on a line of its own.
        if first.strip(" \t\n,;") and not first.startswith("sep="):
            break
        skipped += 1
    else:
        return
    reader = csv.reader(chain([first], lines), delimiter=max(",;\t|", key=first.count), strict=True)
    limit, line = csv.field_size_limit(LONGEST_RECORD), skipped + 1
    try:
        names = [name.strip() for name in next(reader)]
        if repeated := {name for name in names if name and names.count(name) > 1}:
            raise Broken(f"The header has the column {min(repeated)!r} twice.", line)
        while True:
            line = skipped + reader.line_num + 1
            if (cells := next(reader, None)) is None:
                return
            if any(cell.strip() for cell in cells):
                yield line, _csv_record(names, cells, line)
    except csv.Error as error:
        raise Broken(f"It is not valid CSV: {error}. Is a quote left open?", line) from None
    finally:
        csv.field_size_limit(limit)


def _csv_record(names: list[str], cells: list[str], line: int) -> dict[str, Any]:
    if any(cells[len(names) :]):
        raise Broken(f"It has {len(cells)} cells, and the header has {len(names)}.", line)
    # `datasets` reads an empty cell as null.
    record: dict[str, Any] = dict.fromkeys(filter(None, names))
    record |= {name: cell for name, cell in zip(names, cells, strict=False) if name and cell}
    for name in _LISTS_IN_CSV:
        if record.get(name):
            try:
                record[name] = json.loads(record[name])
            except (ValueError, RecursionError):
                raise Broken(f"Its {name} cell does not hold a JSON list.", line) from None
    return record
