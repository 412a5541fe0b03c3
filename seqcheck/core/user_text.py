"""Marks a user's own text in a message, so that a stored report can leave it out."""

import re

WITHHELD = "“…”"
_QUOTATION = re.compile("“[^”]*”?")


def quoted(text: object) -> str:
    """Return `text` in curly quotes. Use it for a record's text, and for any error or output of
    another program that could repeat a record."""
    plain = str(text).replace("“", '"').replace("”", '"')
    return f"“{plain}”"


def without_quotations(message: str) -> str:
    """Return `message` with all that `quoted` marked left out."""
    return _QUOTATION.sub(WITHHELD, message)
