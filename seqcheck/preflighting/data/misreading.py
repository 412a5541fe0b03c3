"""Finds the ways in which `datasets` loads a CSV or JSON file wrongly, and raises no error.

`wanted` are the columns that the trainer can use. `load` repeats the call of `load_dataset` with
more options, and gives a stream. A function that says why returns "" if nothing is wrong.
"""

import csv
import re
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

from seqcheck.core.user_text import quoted
from seqcheck.preflighting.data.record_formats import LIST_COLUMNS, LONGEST_RECORD
from seqcheck.preflighting.inspection import BadData

MISREAD = "file misread"
FIRST_ROWS = 20
"""The records among which a header that is not on the first line is looked for."""
_SEPARATORS = {";": "a semicolon", "\t": "a tab", "|": "a bar"}
_INDEX = "__index_level_0__"
_SHIFTED = (
    "Its first record has more cells than its header, so every cell is read into the wrong column. "
    "Put each cell that holds a comma in quotes, and end no line in a comma."
)


def check_start(dataset: Any, wanted: set[str], name: str) -> None:
    """Raise `BadData` if the columns or the first records show that the file was misread."""
    if dataset.builder_name == "json" and len(dataset) == 1:
        _refuse(name, _in_nesting(dataset[0], wanted))
    elif dataset.builder_name == "csv" and len(dataset):
        _refuse(name, in_header(dataset, wanted) or _in_lists(dataset[0], wanted))


def _refuse(name: str, why: str) -> None:
    if why:
        raise BadData(MISREAD, f"misread {name}", why)


def _in_nesting(first: dict[str, Any], wanted: set[str]) -> str:
    """Say why a JSON file is read as a single record, `first`."""
    for key, value in first.items():
        inner = value[0] if isinstance(value, list) and value else None
        if isinstance(inner, dict) and wanted & inner.keys() and wanted.isdisjoint(first):
            return (
                f"Its records are inside the key {quoted(key)}, so it is read as one record. Save "
                "that list alone."
            )
    return ""


def in_header(dataset: Any, wanted: set[str]) -> str:
    """Say why the columns are not those that the file's author meant."""
    names = dataset.column_names
    for name in names:
        if name != name.strip() and name.strip() in wanted:
            return f"The column {name.strip()!r} has spaces around its name. Delete them."
    if not wanted.isdisjoint(names):
        return ""
    if names[0].startswith("sep="):
        return "Its first line, Excel's sep=, is read as the header. Delete it, and use commas."
    for separator, called in _SEPARATORS.items():
        if _any_wanted(names[0].split(separator), wanted):
            return f"Its separator is {called}, and only commas part cells. Save it with commas."
    for row in islice(dataset, FIRST_ROWS):
        cells = (part for cell in row.values() for part in re.split("[;\t|]", str(cell)))
        if _any_wanted(cells, wanted):
            return "A title row is read as its header. Delete all that stands above the header."
    return ""


def _in_lists(first: dict[str, Any], wanted: set[str]) -> str:
    """Say which column should hold lists, and is read as text."""
    for name in sorted(LIST_COLUMNS & wanted & first.keys()):
        if isinstance(first[name], str):
            return f"Its {name} cells are read as text, since CSV has no lists. Save it as JSONL."
    return ""


def check_csv_text(dataset: Any, wanted: set[str], name: str, load: Callable[..., Any]) -> None:
    """Raise `BadData` if any text differs in a load that guesses nothing and mends no quote."""
    names = dataset.column_names
    used = sorted(wanted.intersection(names))
    limit = csv.field_size_limit(LONGEST_RECORD)
    try:
        literal = load(converters=dict.fromkeys(names, str), engine="python", index_col=False)
        _refuse(name, _repeated_column(names, used, load) or _difference(dataset, literal, used))
    except (ValueError, TypeError, NotImplementedError) as error:
        # Any other error means that those options do not suit this file. TRL does not use them.
        if "expected after" in str(error):
            _refuse(
                name,
                "A cell goes on after its closing quote, so quotes are dropped or records are "
                "merged. Put each cell that holds a quote in quotes, and double the quotes inside "
                "it.",
            )
    finally:
        csv.field_size_limit(limit)


def _repeated_column(names: list[str], used: list[str], load: Callable[..., Any]) -> str:
    for name in used:
        if f"{name}.1" in names:  # That is what pandas calls a second column of the name.
            header = next(iter(load(names=names, nrows=1)))
            if header[f"{name}.1"] == name:
                return f"The header has the column {name!r} twice. Delete or rename one."
    return ""


def _difference(dataset: Any, literal: Any, used: list[str]) -> str:
    # pandas takes the cells that the header has no name for, from the left, as an index. That
    # shows as a further column, unless those cells count up evenly.
    if _INDEX in dataset.column_names and _INDEX not in next(iter(literal)):
        return _SHIFTED
    if not used:
        return ""
    written_rows = iter(literal)
    for number, read in enumerate(dataset.select_columns(used), start=1):
        if None in read.values():
            return ""  # The check of each record reports that.
        if dataset.num_columns == 1 and str(read[used[0]]).isspace():
            continue  # The literal load passes over such a line.
        written = next(written_rows, read)
        for name in used:
            if not isinstance(read[name], str) or read[name] == written[name]:
                continue
            if number == 1:
                return _SHIFTED
            # Types are guessed anew for each 10,000 records, so text may lose the 0s of 007.
            return (
                f"The {name} of record {number:,} is {quoted(written[name])}, and is read as "
                f"{quoted(read[name])}. Save it as JSONL."
            )
    return ""


def _any_wanted(cells: Iterable[str], wanted: set[str]) -> bool:
    return any(cell.strip(' "') in wanted for cell in cells)
