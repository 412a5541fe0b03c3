"""Reads the records of a JSONL, JSON or CSV file as people save it, each with its line number.

`datasets` reads fewer of these files, and names no line when it stops.
"""

import csv
import io
import json
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from datasets.utils.extract import Extractor
from fsspec.compression import compr

from seqcheck.core.errors import CannotCheck
from seqcheck.preflighting.record_formats import (
    LIST_COLUMNS,
    LONGEST_RECORD,
    TOO_DEEP,
    TOO_LONG,
    BadRecord,
)

Numbered = Iterator[tuple[int, Any]]
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")


def broken(path: Path, line: int, cause: object) -> CannotCheck:
    return CannotCheck(f"Line {line} of {path} is broken. {cause}")


@contextmanager
def opened(path: Path) -> Iterator[io.TextIOWrapper]:
    try:
        compression = Extractor.infer_extractor_format(path)
        if compression == "zip" or compression not in compr:
            raise CannotCheck(f"{path} is an archive or a workbook. Unpack it, or save it as CSV.")
        with path.open("rb") as file:
            binary = io.BufferedReader(compr[compression](file, mode="rb"))
            # An invalid byte is kept as a surrogate, so that its line can be named later.
            yield io.TextIOWrapper(binary, json.detect_encoding(binary.peek(4)), "surrogateescape")
    except (OSError, EOFError, zlib.error, lzma.LZMAError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise CannotCheck(f"Cannot read the data file {path}: {cause}.") from None


def format_of(path: Path) -> str:
    """`parquet`, `json` or `csv`: the name of the `datasets` loader for this file."""
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
    start = _start(path)
    if start.startswith("PAR1") or path.suffix == ".parquet":
        return "parquet"
    is_json = start.startswith(("[", "{")) or suffixes & {".json", ".jsonl", ".ndjson"}
    return "json" if is_json and not suffixes & {".csv", ".tsv"} else "csv"


def records(path: Path) -> Numbered:
    with opened(path) as text:
        if format_of(path) == "csv":
            yield from _csv_rows(path, _lines(path, text))
        # A list, or an indented object, whose brace is on a line of its own.
        elif re.match(r"\[|\{[ \t]*\n", _start(path)):
            yield from _json_values(path, text)
        else:
            yield from _json_lines(path, _lines(path, text))


def _start(path: Path) -> str:
    with opened(path) as text:
        return text.read(1 << 16).lstrip()


def _lines(path: Path, text: io.TextIOWrapper) -> Numbered:
    for number, line in enumerate(iter(lambda: text.readline(LONGEST_RECORD + 1), ""), start=1):
        if len(line) > LONGEST_RECORD:
            raise broken(path, number, TOO_LONG)
        yield number, line


def _json_lines(path: Path, lines: Numbered) -> Numbered:
    for number, line in lines:
        # Files joined with `cat` have byte-order marks in the middle.
        if content := line.lstrip("\ufeff").strip():
            try:
                yield number, json.loads(content)
            except (ValueError, RecursionError) as error:
                raise broken(path, number, _json_cause(error)) from None


def _json_values(path: Path, text: io.TextIOWrapper) -> Numbered:
    """The items of a list, or objects one after another. The window always holds a whole record."""
    decode, window, line = json.JSONDecoder().raw_decode, text.read(LONGEST_RECORD), 1
    in_list = window.lstrip().startswith("[")
    window, start, end = window.replace("[", " ", 1) if in_list else window, 0, 0
    while True:
        if len(window) - end <= LONGEST_RECORD and (more := text.read(LONGEST_RECORD)):
            window, start, end = window[start:] + more, 0, end - start
        previous, start = start, _BETWEEN_RECORDS.match(window, end).end()  # type: ignore[union-attr]
        line += window.count("\n", previous, start)
        if start == len(window) or window[start] == "]":
            break
        try:
            record, end = decode(window, start)
        except (ValueError, RecursionError) as error:
            position = getattr(error, "pos", start)
            ran_out = "Unterminated" in str(error) or position > len(window) - 16
            if ran_out and len(window) - start > LONGEST_RECORD:
                raise broken(path, line, TOO_LONG) from None
            line += window.count("\n", start, position)
            raise broken(path, line, _json_cause(error)) from None
        yield line, record
    if (rest := window[start:].rstrip("\ufeff \t\n")) != ("]" if in_list else ""):
        raise broken(path, line, "More follows the records." if rest else "The file was cut short.")


def _json_cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"It is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}."
    return TOO_DEEP if isinstance(error, RecursionError) else f"It is not valid JSON: {error}."


def _csv_rows(path: Path, lines: Numbered) -> Numbered:
    # Excel may put empty rows, or a line such as `sep=;`, above the header.
    filled = ((n, text) for n, text in lines if text.strip(" \t\n,;") and text[:4] != "sep=")
    first, header = next(filled, (1, ""))
    texts = chain([header], (text for _, text in lines))
    reader = csv.reader(texts, delimiter=max(",;\t|", key=header.count), strict=True)
    limit, line = csv.field_size_limit(LONGEST_RECORD), first
    try:
        names = [name.strip() for name in next(reader)]
        if repeated := {name for name in names if name and names.count(name) > 1}:
            raise BadRecord(f"The header has the column {min(repeated)!r} twice.")
        line = first + reader.line_num
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, _csv_record(names, cells)
            line = first + reader.line_num
    except csv.Error as error:
        raise broken(path, line, f"It is not valid CSV: {error}. Is a quote left open?") from None
    except BadRecord as error:
        raise broken(path, line, error) from None
    finally:
        csv.field_size_limit(limit)


def _csv_record(names: list[str], cells: list[str]) -> dict[str, Any]:
    if any(cells[len(names) :]):
        raise BadRecord(f"It has {len(cells)} cells, and the header has {len(names)}.")
    # An empty cell is null, as in `datasets`.
    record = {name: cell or None for name, cell in zip_longest(names, cells) if name}
    if (label := str(record.get("label")).strip().lower()) in ("true", "false", "1", "0"):
        record["label"] = label in ("true", "1")
    for name in LIST_COLUMNS.intersection(record):
        try:
            record[name] = json.loads(record[name] or "null")
        except (ValueError, RecursionError):
            raise BadRecord(f"Its {name} cell does not hold a JSON list.") from None
    return record
