"""Runs one cell, and holds it to what is expected of it."""

from collections.abc import Sequence
from dataclasses import replace

from seqcheck.checking.check import Request, check_in
from seqcheck.checking.replay import replay_in
from seqcheck.checking.session import GivenTarget, Session
from seqcheck.core import known_findings
from seqcheck.core.case import Value
from seqcheck.core.errors import CannotCheck
from seqcheck.core.layout import Layout
from seqcheck.core.result import Result, Status
from seqcheck.matrix.definition import Cell
from seqcheck.matrix.plan import Planned

Source = tuple[Sequence[Result], dict[str, Value]]
"""The findings that a cell replays, and the settings of the cell that found them."""


def run(session: Session, planned: Planned, source: Source | None) -> list[Result]:
    cell = planned.cell
    session.accelerate_config = cell.accelerate
    try:
        results = _replayed(session, cell, source) if source else _searched(session, planned)
    except CannotCheck as error:
        return [note(cell, "error", str(error))]
    return _held_to(cell, results)


def _replayed(session: Session, cell: Cell, source: Source) -> list[Result]:
    findings, settings = source
    if not findings:
        raise CannotCheck(
            f"There is nothing to replay: {cell.replays} did not find what it should."
        )
    return replay_in(
        session,
        [replace(finding, known=False, reason=None) for finding in findings],
        target=cell.target,
        pins=cell.pins,
        launcher=cell.launcher,
        also=cell.passes,
        code=settings,
    )


def _searched(session: Session, planned: Planned) -> list[Result]:
    cell, subject = planned.cell, GivenTarget(planned.cell.target)
    request = Request(
        kind=cell.kind,
        settings=cell.settings,
        pins=cell.pins,
        launcher=cell.launcher,
        known=known_findings.load(cell.known) if cell.known else (),
        seed=cell.seed,
        max_examples=cell.max_examples,
    )
    results: list[Result] = []
    # Layouts of one size, one after another, share a launch.
    for layout, points in sorted(planned.runs, key=lambda run: (run[0] or Layout()).world_size):
        one = replace(request, layouts=[layout] if layout else [], points=points)
        results += check_in(session, subject, one)
    return results


def _held_to(cell: Cell, results: list[Result]) -> list[Result]:
    """Expected findings become known ones. An expectation that is not met becomes a failure."""
    unsupported = all(r.status == "skipped" and not r.witness for r in results)
    if any(r.status == "error" for r in results) or (
        unsupported and cell.versions and not cell.finds
    ):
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
            message = "The matrix expects this finding, and it did not show."
            held.append(note(cell, "failed", message, expected.rule))
    for rule in cell.passes:
        if not any(r.rule == rule and r.status in ("passed", "failed") for r in results):
            how = (
                "only warned"
                if any(r.rule == rule and r.is_finding for r in results)
                else "never applied"
            )
            message = f"The matrix expects this rule to pass, and it {how}."
            held.append(note(cell, "failed", message, rule))
    refusals = [r.message for r in results if r.status == "skipped"]
    if cell.refuses is not None and not any(cell.refuses in message for message in refusals):
        held.append(note(cell, "failed", "The matrix expects a refusal, and there was none."))
    return held


def note(cell: Cell, status: Status, message: str, rule: str = "no-crash") -> Result:
    """A result about the cell itself."""
    return Result(
        target=cell.target or "",
        rule=rule,
        status=status,
        layout=next(iter(cell.layouts), Layout()),
        pins=cell.pins,
        message=message,
    )
