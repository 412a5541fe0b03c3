"""Known findings: witnesses that a user has accepted, each with the reason."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import ClassVar

from seqcheck.core import files
from seqcheck.core.case import Case, Value
from seqcheck.core.errors import CannotCheck
from seqcheck.core.layout import Layout
from seqcheck.core.result import Result


@dataclass(frozen=True, kw_only=True)
class Known:
    __pydantic_config__: ClassVar = files.STRICT

    target: str
    rule: str
    reason: str
    cause: str = ""
    layout: Layout = Layout()
    trigger: dict[str, Value] = field(default_factory=dict)
    witness: Case

    def is_about(self, target: str) -> bool:
        """A file is matched by its name, since tests and commands run from different folders."""
        return PurePath(self.target).name == PurePath(target).name


@dataclass(frozen=True, kw_only=True)
class _File:
    __pydantic_config__: ClassVar = files.STRICT

    schema: int
    findings: tuple[Known, ...]


def load(path: files.PathLike) -> tuple[Known, ...]:
    data = files.read_json(path, "known-findings file")
    if "results" in data:
        raise CannotCheck(
            f"{path} is a report. Make a known-findings file of it with `seqcheck accept`."
        )
    return files.validate(_File, data, f"The known-findings file {path}").findings


def accept(path: files.PathLike, results: Iterable[Result], reason: str) -> tuple[int, int]:
    """Add the new findings and remove the stale ones. Returns how many of each there were."""
    before = load(path) if Path(path).exists() else ()
    results = list(results)

    def same(known: Known, result: Result) -> bool:
        found = result.witness and (result.rule, replace(result.witness, layout=result.layout))
        stored = (known.rule, replace(known.witness, layout=known.layout))
        return known.is_about(result.target) and stored == found

    kept = [known for known in before if not any(r.stale and same(known, r) for r in results)]
    added = [
        Known(
            target=r.target,
            rule=r.rule,
            reason=reason,
            cause=r.cause,
            layout=r.layout,
            trigger=r.trigger,
            witness=r.witness,
        )
        for r in results
        if r.is_finding and r.witness and not r.known and not any(same(known, r) for known in kept)
    ]
    files.write_json(path, _File(schema=files.SCHEMA, findings=(*kept, *added)))
    return len(added), len(before) - len(kept)
