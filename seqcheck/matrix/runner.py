"""Runs a matrix's cells, and holds each to what is expected of it."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from seqcheck import known
from seqcheck.case import Layout
from seqcheck.checking.check import Request, check_in
from seqcheck.checking.replay import replay_in
from seqcheck.checking.session import Session, Subject
from seqcheck.errors import CannotCheck
from seqcheck.matrix.definition import Cell
from seqcheck.result import Result, Status


@dataclass(frozen=True)
class Outcome:
    cell: Cell
    results: list[Result]
    seconds: float

    @property
    def surprises(self) -> list[Result]:
        return [
            r for r in self.results if r.status == "error" or (r.status == "failed" and not r.known)
        ]


def select(cells: Sequence[Cell], pattern: str | None) -> list[Cell]:
    """The cells whose names match, with the cells that those replay."""
    chosen = {
        c.name
        for c in cells
        if pattern is None or pattern in c.name or fnmatchcase(c.name, pattern)
    }
    if not chosen:
        raise CannotCheck(
            f"No cell matches {pattern!r}. The cells are: {', '.join(c.name for c in cells)}."
        )
    for cell in reversed(cells):
        if cell.name in chosen and cell.replays:
            chosen.add(cell.replays)
    return [cell for cell in cells if cell.name in chosen]


def run(session: Session, cells: Sequence[Cell]) -> Iterator[Outcome]:
    done: dict[str, Outcome] = {}
    for cell in cells:
        began = time.monotonic()
        try:
            results = _held_to(cell, _results(session, cell, done))
        except CannotCheck as error:
            results = [_note(cell, "no-crash", "error", str(error))]
        done[cell.name] = Outcome(
            cell, [replace(r, cell=cell.name) for r in results], time.monotonic() - began
        )
        yield done[cell.name]


def _results(session: Session, cell: Cell, done: dict[str, Outcome]) -> list[Result]:
    if cell.replays:
        source = done[cell.replays]
        witnesses = [
            replace(r, known=False, reason=None)
            for r in source.results
            if r.witness and any(e.matches(r) for e in source.cell.finds)
        ]
        if not witnesses:
            raise CannotCheck(
                f"There is nothing to replay: {cell.replays} did not find what it should."
            )
        return replay_in(
            session,
            witnesses,
            target=cell.target,
            pins=cell.pins,
            launcher=cell.launcher,
            also=cell.passes,
            code=source.cell.settings,
        )
    request = Request(
        kind=cell.kind,
        settings=cell.settings,
        points=cell.points,
        layouts=cell.layouts,
        pins=cell.pins,
        launcher=cell.launcher,
        known=known.load(cell.known) if cell.known else (),
        seed=cell.seed,
        max_examples=cell.max_examples,
    )
    return check_in(session, Subject(cell.target), request)


def _held_to(cell: Cell, results: list[Result]) -> list[Result]:
    """Expected findings become known ones. An expectation that is not met becomes a failure."""
    if any(result.status == "error" for result in results):
        return results
    held = []
    for result in results:
        if any(expected.matches(result) for expected in cell.finds):
            result = replace(result, known=True, reason="The matrix expects it.")
        elif (
            result.is_finding and cell.other_findings == "allow" and result.rule not in cell.passes
        ):
            result = replace(result, known=True, reason="The matrix allows other findings here.")
        held.append(result)
    for expected in cell.finds:
        if not any(map(expected.matches, results)):
            held.append(
                _note(
                    cell,
                    expected.rule,
                    "failed",
                    "The matrix expects this finding, and it did not show.",
                )
            )
    for rule in cell.passes:
        if not any(r.rule == rule and r.status in ("passed", "failed") for r in results):
            held.append(
                _note(cell, rule, "failed", "The matrix expects this rule to pass, and it did not.")
            )
    if not any(result.status in ("passed", "failed", "warned") for result in held):
        held.append(_note(cell, "no-crash", "error", "Nothing was checked in this cell."))
    return held


def _note(cell: Cell, rule: str, status: Status, message: str) -> Result:
    layout = next(iter(cell.layouts), Layout())
    return Result(
        target=cell.target or "",
        rule=rule,
        status=status,
        layout=layout,
        pins=cell.pins,
        message=message,
    )
