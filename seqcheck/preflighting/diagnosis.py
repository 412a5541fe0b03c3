"""Explains an error that `datasets` raised on a file, and gives the remedy.

`data/misreading.py` covers the files that load wrongly with no error.
"""

import json
import re
from collections.abc import Iterator

from seqcheck.core.user_text import quoted

_AS_UTF_8 = "Save it as UTF-8."
_BY_ERROR = {
    r"corresponds to no data|^StopIteration|^EmptyDataError": (
        "It has no records. Write it again, as JSONL, JSON, CSV or Parquet."
    ),
    r"\x00": f"Its encoding seems to be UTF-16. {_AS_UTF_8}",
    r"^UnicodeDecodeError|UTF-?8": f"Its encoding is not UTF-8. {_AS_UTF_8}",
    r"UNESCAPED_CHARS": (
        "It has a raw control character, or its encoding is UTF-16. Write each line break and tab "
        "inside a string as \\n and \\t, and save it as UTF-8."
    ),
    r"^EOFError|truncated": "It was cut short, or a bracket is left open. Write it again.",
    r"deeply nested|Recursion": "A record is nested too deeply. Store that part as a string.",
    r"CAPACITY": "A record is too long to be read from JSON. Split it, or save it as Parquet.",
    r"save_to_disk": "load_dataset cannot read what save_to_disk wrote. Write it with to_parquet.",
    r"Expected 1 fields in line (\d+)": (
        "Its first line has one cell, and line {} has more. If that is a title row, delete all "
        "that stands above the header. Otherwise put each cell that holds a comma in quotes."
    ),
    r"Expected (\d+) fields in line (\d+), saw (\d+)": (
        "Line {1} has {2} cells, and the first line has {0}. Put each cell that holds a comma in "
        "quotes, and delete any title row above the header."
    ),
    r"EOF inside string": "A quote is never closed. Double each quote inside a quoted cell.",
    r"^CastError|Couldn't cast|Failed to parse string|Float value": (
        "Its later records have other columns or types than its first. Give them all the same."
    ),
    r"JSON|when decoding|Trailing data": (
        "It is not valid JSON. Write one object on each line, or one list of objects, with no "
        "comment, NaN or trailing comma. `jq empty FILE` names the line of a syntax error."
    ),
    r"Parquet": "It is not a whole Parquet file. Write it again, or name its own format.",
}
"""A pattern in the library's errors, and what it means. The first that is found applies."""


def chain_of(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error` and the errors behind it. `datasets` wraps the one that names the cause."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def library_said(error: BaseException) -> str:
    """Return the error on one line. Its text is quoted, since it may repeat a record."""
    error = error.__cause__ or error
    return f"{type(error).__name__}: {quoted(' '.join(str(error).split())[:300])}"


def of_error(error: BaseException) -> str:
    """Return the cause of an error of `load_dataset`, and the remedy."""
    errors = list(chain_of(error))
    for each in errors:
        if isinstance(each, UnicodeDecodeError):
            encoding = json.detect_encoding(each.object).upper()
            if not encoding.startswith("UTF-8"):
                return f"Its encoding is {encoding}. {_AS_UTF_8}"
    text = "\n".join(f"{type(each).__name__}: {each}" for each in errors)
    for pattern, meaning in _BY_ERROR.items():
        if found := re.search(pattern, text, re.MULTILINE):
            return meaning.format(*found.groups())
    return "Mend what the error below names, or write the records again as JSONL in UTF-8."
