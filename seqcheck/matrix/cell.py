"""Runs one cell, and compares its results with what the matrix file expects."""

from contextlib import chdir
from dataclasses import replace

from seqcheck.command import runner
from seqcheck.core import known_findings
from seqcheck.core.errors import CannotCheck
from seqcheck.core.layout import Layout
from seqcheck.core.result import NOT_USED, Result
from seqcheck.matrix.definition import Cell
from seqcheck.matrix.plan import Planned, Point
from seqcheck.search import demands
from seqcheck.search.check import check_in
from seqcheck.search.outcomes import TOO_FEW
from seqcheck.search.replay import replay_each
from seqcheck.search.searching import Request
from seqcheck.search.session import GivenTarget, Session

ToReplay = tuple[list[Result], Point]
"""The findings that a cell replays, and the settings of the cell that found them."""
_AS_IN_RUN = (
    "command", "pins", "seed", "steps", "reruns", "max_examples", "vary", "known", "allow_write",
    "allow_host",
)  # fmt: skip
"""The keys of a cell that are arguments of `runner.run`."""


def run(session: Session, planned: Planned, to_replay: ToReplay | None) -> list[Result]:
    """Run a cell's command, replay or search, and return its results as the matrix judges them."""
    cell = planned.cell
    session.accelerate_config = cell.accelerate
    try:
        if cell.command:
            results = _observe(session, planned)
        elif to_replay:
            results = _replay(session, cell, *to_replay)
        else:
            results = _search(session, planned)
    except CannotCheck as error:
        return [cell.result("error", str(error))]
    return _apply_expectations(cell, results)


def _observe(session: Session, planned: Planned) -> list[Result]:
    cell = planned.cell
    hardware = session.hardware
    if hardware.device == "cuda" and (cell.gpus or 1) > len(hardware.gpus):
        return [cell.result("skipped", f"It needs {cell.gpus} GPUs, of {len(hardware.gpus)}.")]
    options = {key: getattr(cell, key) for key in _AS_IN_RUN}
    options |= runner.device_options(hardware.device, cell.gpus)
    with chdir(cell.directory):
        reports = [
            runner.run(
                settings=cell.settings | point,
                deadline=session.given_deadline,
                _announce=session.progress,
                **options,
            )
            for _, points in planned.runs
            for point in points
        ]
    return [_if_expected_crash(cell, result) for report in reports for result in report.results]


def _if_expected_crash(cell: Cell, result: Result) -> Result:
    """Return a command's crash as a finding, if the cell quotes it. Any other is an error."""
    finding = replace(result, status="failed")
    is_quoted = any(expected.says and expected.matches(finding) for expected in cell.finds)
    return finding if result.status == "error" and is_quoted else result


def _replay(session: Session, cell: Cell, findings: list[Result], settings: Point) -> list[Result]:
    if not findings:
        raise CannotCheck(
            f"There is nothing to replay: {cell.replays} did not find what it should."
        )
    return replay_each(
        session,
        [replace(finding, known=False, reason=None) for finding in findings],
        target=cell.target,
        pins=cell.pins,
        launcher=cell.launcher,
        also=(*cell.passes, *cell.require),
        code=settings,
    )


def _search(session: Session, planned: Planned) -> list[Result]:
    cell = planned.cell
    given = GivenTarget(cell.target)

    def has_all(found: list[Result]) -> bool:
        return all(any(map(expected.matches, found)) for expected in cell.finds)

    request = Request(
        kind=cell.kind,
        settings=cell.settings,
        pins=cell.pins,
        launcher=cell.launcher,
        known=known_findings.load(cell.known),
        seed=cell.seed,
        max_examples=cell.max_examples,
        is_enough=has_all if cell.other_findings == "skip" and cell.finds else None,
    )
    results: list[Result] = []
    # Sorted, because consecutive layouts of one world size share a launch.
    for layout, points in sorted(planned.runs, key=lambda run: (run[0] or Layout()).world_size):
        one = replace(request, layouts=[layout] if layout else [], points=points)
        try:
            results += check_in(session, given, one)
        except CannotCheck as error:
            results.append(cell.result("error", str(error), layout))
    return results


def _apply_expectations(cell: Cell, results: list[Result]) -> list[Result]:
    """Mark expected findings as known, and add a failure for each expectation that is not met."""
    unsupported = all(r.status == "skipped" and not r.witness for r in results)
    if unsupported and cell.versions and not cell.finds and cell.refuses is None:
        return results  # This is one release of several, and the target cannot run on it.
    refused = {
        (r.layout, repr(r.settings))
        for r in results
        if r.status == "skipped" and r.cause != NOT_USED
        if cell.refuses is not None and cell.refuses in r.message
    }
    # Where a refusal is expected, it is no error that few cases ran.
    results = [
        r for r in results if r.cause != TOO_FEW or (r.layout, repr(r.settings)) not in refused
    ]
    judged = []
    for result in results:
        if cell.expects(result):
            result = replace(result, known=True, reason="The matrix expects it.")
        elif result.is_finding and cell.other_findings != "fail" and result.rule not in cell.passes:
            result = replace(result, known=True, reason="The matrix allows other findings here.")
        judged.append(result)
    if any(r.status == "error" for r in results):
        return judged  # What is expected might have shown in what could not run.
    for expected in cell.finds:
        if not any(map(expected.matches, results)):
            message = "The matrix expects this finding, and it did not show."
            judged.append(cell.result("failed", message, rule=expected.rule))
    expects = "The matrix expects this rule to pass"
    judged += demands.unmet(results, cell.passes, expects)
    for rule in cell.passes:
        statuses = {r.status for r in results if r.rule == rule}
        if "warned" in statuses and statuses.isdisjoint(("passed", "failed")):
            judged.append(cell.result("failed", f"{expects}, and it only warned.", rule=rule))
    if cell.refuses is not None and not refused:
        message = "The matrix expects a refusal, and there was none."
        judged.append(cell.result("failed", message))
    return judged
