"""Scales a user's own job down to a laptop, inside its processes: its ranks and its steps.

Each change is reported through a `Note`. `tiny/copies.py` does the same for its models.
"""

from collections.abc import Callable

Note = Callable[[str], None]
"""It is given a phrase that says what was scaled down."""
