"""Known findings: witnesses that a user has accepted, each with the reason."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from pathlib import Path, PurePath
from typing import ClassVar

from seqcheck.core import files, secrets
from seqcheck.core.case import Case, Values, check_size
from seqcheck.core.errors import CannotCheck
from seqcheck.core.layout import Layout
from seqcheck.core.result import COMMAND, Extent, Result, group_by


@dataclass(frozen=True, kw_only=True)
class Known:
    """One entry of a known-findings file. Each field means what it does in a `Result`."""

    __pydantic_config__: ClassVar = files.STRICT

    target: str
    rule: str
    reason: str
    cause: str = ""
    layout: Layout = Layout()
    trigger: Values = field(default_factory=dict)
    witness: Case
    flaky: bool = False
    passed_cases: str | None = None
    extent: Extent | None = None
    definition: str = ""

    def is_about(self, result: Result) -> bool:
        """True if the entry and the result are about the same code, however each named it."""
        if result.kind == COMMAND:
            return (self.definition, self.trigger) == (result.definition, result.trigger)
        ours, theirs = ({each.target, each.definition} - {""} for each in (self, result))
        return any(same_code(one, other) for one in ours for other in theirs)

    def covers(self, finding: Result) -> bool:
        """True if a finding of this rule and trigger goes no further than what was accepted."""
        if self.cause not in ("", finding.cause):
            return False
        return not (self.extent and finding.extent) or self.extent.covers(finding.extent)

    def as_stale(self, base: Result) -> Result:
        """Return the result which says that this entry no longer shows."""
        return replace(
            base,
            rule=self.rule,
            cause=self.cause,
            trigger=self.trigger,
            known=True,
            stale=True,
            reason=self.reason,
            message="This known finding no longer shows. Remove it with `seqcheck accept`.",
        )


def marked(results: Iterable[Result], known: Iterable[Known]) -> list[Result]:
    """Mark the findings that were accepted, and add a stale result for each that is gone.

    A search does not use this function: it runs each entry's witness before it draws any case.
    """
    known = list(known)
    marked = []
    for result in results:
        entries = [
            entry
            for entry in known
            if (entry.rule, entry.trigger) == (result.rule, result.trigger)
            and entry.is_about(result)
        ]
        marked.append(_as_accepted(result, entries) if result.is_finding else result)
        if result.status == "passed":
            marked += [entry.as_stale(result) for entry in entries]
    return marked


def _as_accepted(finding: Result, entries: list[Known]) -> Result:
    """Mark the finding as known if an entry covers it, or as grown if it exceeds an entry."""
    for entry in entries:
        if entry.covers(finding):
            return replace(finding, known=True, reason=entry.reason)
    for entry in entries:
        if entry.cause == finding.cause:
            note = f"It was accepted {entry.extent}, and now shows {finding.extent}."
            return finding.as_grown(note)
    return finding


def same_code(stored: str, given: str) -> bool:
    """True if two names are of the same target.

    Tests and commands run from different folders, and name a file by its path or as a module. So it
    is enough that one name's parts are the last parts of the other.
    """
    if ":" not in stored or ":" not in given:
        return stored == given
    ours = _parts(stored)
    theirs = _parts(given)
    shared = min(len(ours), len(theirs))
    return ours[-shared:] == theirs[-shared:]


def _parts(address: str) -> list[str]:
    """Split `a/b.py:name` or `a.b:name` into `a`, `b` and `name`."""
    place, _, name = address.rpartition(":")
    if not place.endswith(".py"):
        return [*place.split("."), name]
    path = PurePath(place.replace("\\", "/")).with_suffix("")
    if path.is_absolute():
        # Outside the working folder, it may be a path on another machine.
        path = (
            path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else PurePath(path.name)
        )
    return [*(part for part in path.parts if part not in ("..", "__init__")), name]


@dataclass(frozen=True, kw_only=True)
class _File:
    __pydantic_config__: ClassVar = files.STRICT

    schema: int
    findings: tuple[Known, ...]


def load(path: files.PathLike | None) -> tuple[Known, ...]:
    """Return the findings in a known-findings file. With no file, there are none."""
    if not path:
        return ()
    data = files.read_json(path, "known-findings file")
    if "results" in data:
        raise CannotCheck(
            f"{path} is a report. Make a known-findings file of it with `seqcheck accept`."
        )
    findings = files.validate(_File, data, f"The known-findings file {path}").findings
    for known in findings:
        check_size(known.witness, known.rule)
    mask = secrets.masker()  # A command is known by its masked words.
    return tuple(replace(known, definition=mask(known.definition)) for known in findings)


def _fault(each: Known | Result) -> object:
    """Return a key that is equal for an entry and its result, given that they share a target."""
    witness = _witness(each)
    return each.rule, each.cause, witness and replace(witness, layout=each.layout).key


def _witness(each: Known | Result) -> Case | None:
    """Return the witness. A command has none, so its findings get an empty case with the cause."""
    if isinstance(each, Result) and each.kind == COMMAND:
        return Case(examples=(), options={"cause": each.cause})
    return each.witness


def _kind(each: Known | Result) -> object:
    """Return a key that is equal for findings of one rule, layout and trigger."""
    return each.rule, each.layout, frozenset(each.trigger.items())


def _entry(finding: Result, reason: str) -> Known:
    """Return the entry that accepts a finding. One that was known before keeps its reason."""
    if finding.known and finding.reason:
        reason = finding.reason
    finding = replace(finding, reason=reason, witness=_witness(finding))
    return Known(**{each.name: getattr(finding, each.name) for each in fields(Known)})


def accept(path: files.PathLike, results: Iterable[Result], reason: str) -> tuple[int, int]:
    """Add the new findings to the file and remove the stale ones. Return both counts."""
    before = load(path) if Path(path).exists() else ()
    mask = secrets.masker()
    results = [replace(result, definition=mask(result.definition)) for result in results]

    stale = group_by((r for r in results if r.stale), _fault)
    grown = group_by((r for r in results if r.grown and not r.known), _kind)
    measured = group_by((r for r in results if r.extent), _fault)

    def is_outdated(known: Known) -> bool:
        """True if the entry is stale, or its finding has grown and is about to be added anew."""
        fault = _fault(known)
        # An entry does not succeed itself, as it would when one report is accepted twice.
        successors = [
            r for r in grown[_kind(known)] if known.cause in ("", r.cause) and _fault(r) != fault
        ]
        # A measured extent replaces a smaller one, or none.
        resized = [r for r in measured[fault] if not (known.extent and known.covers(r))]
        return any(map(known.is_about, [*stale[fault], *successors, *resized]))

    kept = [known for known in before if not is_outdated(known)]
    stored = group_by(kept, _fault)
    replaced = group_by(filter(is_outdated, before), _fault)
    added = [
        _entry(r, reason)
        for r in results
        if r.is_finding and _witness(r)
        if not r.known or any(known.is_about(r) for known in replaced[_fault(r)] if r.extent)
        if not any(known.is_about(r) for known in stored[_fault(r)])
    ]
    files.write_json(path, files.stored(_File(schema=files.SCHEMA, findings=(*kept, *added))))
    return len(added), len(before) - len(kept)
