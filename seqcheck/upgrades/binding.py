"""Checks a downstream's source against an upstream's, with a result for each use that breaks."""

import ast
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from seqcheck.core.downstream import RULE
from seqcheck.core.errors import CannotCheck
from seqcheck.core.result import Result
from seqcheck.upgrades.upstream import Upstream, Verdict
from seqcheck.upgrades.uses import Use, uses_in

_NOT_SOURCE = ("site-packages", "node_modules", "__pycache__")


@dataclass(frozen=True)
class Downstream:
    """The uses that a downstream's source makes of other packages."""

    uses: dict[str, list[Use]]
    """By file."""
    unread: dict[str, str]
    """The files that could not be read, with the reason."""

    @classmethod
    def read(cls, path: Path, shown_from: Path) -> "Downstream":
        uses = {}
        unread = {}
        for file in _sources(path):
            name = os.path.relpath(file, shown_from)
            try:
                with warnings.catch_warnings(action="ignore"):
                    uses[name] = uses_in(ast.parse(file.read_bytes(), name))
            except (OSError, SyntaxError, ValueError, RecursionError) as error:
                unread[name] = f"{type(error).__name__}: {error}"
        if not uses and not unread:
            raise CannotCheck(f"{path} holds no Python file.")
        return cls(uses, unread)

    @property
    def imports(self) -> set[str]:
        return {use.path.partition(".")[0] for uses in self.uses.values() for use in uses}


def _sources(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    for folder, inner, files in os.walk(path):
        inner[:] = sorted(n for n in inner if not n.startswith(".") and n not in _NOT_SOURCE)
        yield from (Path(folder, name) for name in sorted(files) if name.endswith(".py"))


def upstream_in(root: Path, wanted: set[str]) -> Upstream:
    """Load those of the wanted packages that a checkout, an install or a package's folder holds."""
    if root.is_file() or (root / "__init__.py").is_file():
        wanted = wanted & {root.resolve().stem}
        root = root.resolve().parent
    elif (root / "src").is_dir() and not any((root / name).is_dir() for name in wanted):
        root /= "src"
    present = [n for n in wanted if (root / f"{n}.py").is_file() or any((root / n).rglob("*.py"))]
    return Upstream(root, sorted(present))


def check(downstream: Downstream, upstream: Upstream, base: Result) -> list[Result]:
    """Return a finding for each use that does not bind, or else one passed result."""
    base = replace(base, rule=RULE)
    results = []
    judged = 0
    for file, uses in downstream.uses.items():
        reported: set[str | None] = set()
        for use in sorted(uses, key=lambda use: (not use.imported, use.line)):
            verdict = upstream.judge(use)
            if verdict is None:
                continue
            judged += 1
            # A name that cannot be imported is not reported again wherever it is used.
            if verdict.problem and (use.imported or verdict.missing not in reported):
                results.append(_finding(base, file, use, verdict))
                reported |= {verdict.missing} - {None}
    for file, reason in downstream.unread.items():
        results.append(replace(base, status="error", message=f"{file} was not read. {reason}"))
    if not judged:
        message = f"{base.target} imports nothing from it."
        return [*results, replace(base, status="inconclusive", message=message)]
    return [replace(result, cases=judged) for result in results or [base]]


def _finding(base: Result, file: str, use: Use, verdict: Verdict) -> Result:
    name = f"{use.path}.{use.method}" if use.method else use.path
    what = "import of" if use.imported else "call to" if use.arguments else "use of"
    guard = f" It is {use.guard}." if use.guard else ""
    return replace(
        base,
        status="failed" if verdict.sure and not use.guard else "warned",
        # The trigger has no line number, so that a diff of two reports survives edits to the file.
        trigger={"file": file, "name": name},
        cause="missing" if verdict.missing else "does not bind",
        message=f"{file}:{use.line}: {what} {name}. {verdict.problem}{guard}",
    )
