"""A call that downstream code is known to make into a library."""

from dataclasses import dataclass

from packaging.version import Version

RULE = "call-compatible"
CALL = "call"
"""The key under which a trigger and a witness name the call."""
SETTING = "downstream"
"""Names the user's own downstream release, whose call then has to bind."""


@dataclass(frozen=True, kw_only=True)
class DownstreamCall:
    package: str
    first: str
    last: str
    """The first and last releases of the package that were seen to make this call."""
    function: str
    positional: tuple[str, ...]
    keywords: tuple[str, ...]
    problem: str | None = None
    """Why the call does not bind to the loaded library, if it does not."""

    @property
    def name(self) -> str:
        return f"{self.package} {' to '.join(dict.fromkeys((self.first, self.last)))}"

    def is_made_by(self, package: str, version: Version) -> bool:
        return package == self.package and Version(self.first) <= version <= Version(self.last)

    def __str__(self) -> str:
        arguments = (*self.positional, *(f"{keyword}=..." for keyword in self.keywords))
        return f"{self.function.rpartition('.')[2]}({', '.join(arguments)})"
