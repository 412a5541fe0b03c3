"""Checks a downstream's source against an upstream's, with a result for each use that breaks."""

import ast
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from seqcheck.core.errors import CannotCheck
from seqcheck.core.result import Result
from seqcheck.upgrades.upstream import Judgement, Upstream
from seqcheck.upgrades.uses import Use, uses_in

_NOT_SOURCE = ("site-packages", "node_modules", "__pycache__")


class Downstream:
    """The uses that a downstream's source makes of other packages."""

    def __init__(self, path: Path, shown_from: Path) -> None:
        self._uses = {}
        self._unread = []
        for file in _sources(path):
            name = os.path.relpath(file, shown_from)
            try:
                self._uses[name] = uses_in(ast.parse(file.read_bytes(), name))
            except (OSError, SyntaxError, ValueError, RecursionError) as error:
                self._unread.append(f"{name} was not read. {type(error).__name__}: {error}")
        if not self._uses and not self._unread:
            raise CannotCheck(f"{path} holds no Python file.")

    def check(self, root: Path, base: Result) -> list[Result]:
        """Return a finding for each use that does not bind to the upstream at `root`, or a pass."""
        imports = {use.path.partition(".")[0] for uses in self._uses.values() for use in uses}
        upstream = Upstream(root, imports)
        results = []
        judged = 0
        for file, uses in self._uses.items():
            reported = set()
            for use in sorted(uses, key=lambda use: (not use.imported, use.line)):
                verdict = upstream.judge(use)
                if verdict is None:
                    continue
                judged += 1
                # A name that cannot be imported is not reported again wherever it is used.
                if verdict.problem and (use.imported or verdict.missing not in reported):
                    results.append(_finding(base, file, use, verdict))
                    if verdict.missing:
                        reported.add(verdict.missing)
        results += [replace(base, status="error", message=why) for why in self._unread]
        if not judged:
            message = f"{base.target} imports nothing from it."
            results.append(replace(base, status="inconclusive", message=message))
        return [replace(result, cases=judged) for result in results or [base]]


def _sources(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    for folder, inner, files in os.walk(path):
        inner[:] = sorted(n for n in inner if not n.startswith(".") and n not in _NOT_SOURCE)
        yield from (Path(folder, name) for name in sorted(files) if name.endswith(".py"))


def _finding(base: Result, file: str, use: Use, verdict: Judgement) -> Result:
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
