"""The ways in which nothing can be checked."""

from collections.abc import Iterable
from difflib import get_close_matches


class CannotCheck(Exception):
    """Nothing could be checked. The message names the cause and the remedy."""


class BadSetting(CannotCheck):
    """The target has no such option, or no such value of it, in this layout."""


class SetupFailed(CannotCheck):
    """The input was good, but an import, a launch or seqcheck's own set-up failed."""


class Unsupported(CannotCheck):
    """The target cannot be run at these versions or in this layout, and says so clearly."""


def unknown(what: str, name: str, known: Iterable[str]) -> CannotCheck:
    """Return the error for an unknown name, which suggests the nearest known one."""
    names = sorted(known)
    near = get_close_matches(name, names, n=1)
    guess = f" Did you mean {near[0]!r}?" if near else ""
    return CannotCheck(f"Unknown {what} {name!r}.{guess} Choose from: {', '.join(names)}.")
