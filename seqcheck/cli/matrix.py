"""`seqcheck matrix`."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

import click

from seqcheck.cli.common import (
    deadline_option,
    device_option,
    json_option,
    require_option,
    strict_option,
)
from seqcheck.cli.matrix_output import CellProgress, show_summary
from seqcheck.cli.recording import ReportOnDisk, holds_a_file
from seqcheck.cli.reports import check_outputs, out_option
from seqcheck.core import files
from seqcheck.core.errors import CannotCheck
from seqcheck.core.report import Report, unfinished
from seqcheck.core.result import Result
from seqcheck.environments.building import environment
from seqcheck.matrix import definition
from seqcheck.matrix.cell import cell_result
from seqcheck.matrix.plan import Planned, plan, shard
from seqcheck.matrix.runner import CellOutcome, CellRunner, default_jobs
from seqcheck.matrix.store import Store
from seqcheck.processes import channel, nodes
from seqcheck.processes.hardware import Cluster, Hardware
from seqcheck.report import console
from seqcheck.report.console import note
from seqcheck.report.overview import Overview
from seqcheck.search import demands
from seqcheck.upgrades.selection import overview_of

_COUNT = click.IntRange(1)


@click.command()
@click.argument("file", type=Path, default=definition.DEFAULT)
@click.option("--list", "only_list", is_flag=True, help="Show the plan, and start nothing.")
@click.option("--build", is_flag=True, help="Install the pinned releases, and start nothing.")
@click.option(
    "--only",
    multiple=True,
    metavar="PATTERN",
    help="Run the cells whose names contain or match this.",
)
@click.option("--shard", "part", metavar="I/N", help="Run part I of N, as one of N CI jobs.")
@click.option("--resume", is_flag=True, help="Keep the cells that an earlier run finished.")
@out_option("the page, the report, finished cells and logs")
@device_option
@click.option("--jobs", type=_COUNT, metavar="N", help="Cells at once. Default: 1 per core or GPU.")
@click.option("--nnodes", type=_COUNT, default=1, metavar="N", help="Nodes that run this command.")
@click.option("--node-rank", type=click.IntRange(0), metavar="I", help="Which of them this is.")
@click.option("--rdzv-endpoint", metavar="HOST:PORT", help="A free port on node 0.")
@click.option("--seed", type=int, metavar="N", help="Use this seed in every cell.")
@require_option
@strict_option
@deadline_option
@json_option
def matrix(
    file: Path,
    only_list: bool,
    build: bool,
    only: Sequence[str],
    part: str | None,
    resume: bool,
    out: Path,
    device: str,
    jobs: int | None,
    nnodes: int,
    node_rank: int | None,
    rdzv_endpoint: str | None,
    seed: int | None,
    require: Sequence[str],
    strict: bool,
    deadline: float | None,
    json_path: Path | None,
) -> None:
    """Run the cells of a matrix FILE, and compare each with what the file expects.

    With no FILE, it runs the built-in matrix: every kind of parallelism under torchrun,
    Accelerate's version gates, and three real faults before and after their fixes.
    """
    cluster = _cluster(nnodes, node_rank, rdzv_endpoint)
    if cluster and node_rank:
        nodes.serve(cluster, node_rank, note)
        return
    page = out / "report.html"
    if not (only_list or build):
        _replace_earlier_reports(file, page, out / "report.json", json_path)
    defined = [replace(cell, strict=cell.strict or strict) for cell in definition.load(file)]
    if seed is not None:
        defined = [replace(cell, seed=seed) for cell in defined]
    # Environments are built where there is a network, which may be where there is no GPU.
    hardware = Hardware() if build else Hardware.here(device, cluster)
    chosen = plan(defined, hardware, *only)
    cells = shard(chosen, part) if part else chosen
    if only_list or build:
        _list(cells)
        _build(cells if build else [])
        if errors := [planned.error for planned in cells if planned.error]:
            raise CannotCheck(errors[0])
        return
    hardware.require_device()
    store = Store(out, cells, device)
    blank = Report(
        seed=cells[0].cell.seed,
        results=(),
        strict=any(planned.cell.strict for planned in cells),
        left_out=_left_out(defined, chosen, cells),
    )
    blanks = {p.name: replace(cell_result(p.cell, "error", ""), cell=p.name) for p in cells}
    recording = ReportOnDisk(blank, blanks, json_path, always=store.report)
    check_outputs((page, json_path), (file,))
    progress = CellProgress(len(cells))
    runner = CellRunner(
        hardware=hardware,
        store=store,
        progress=progress.step,
        jobs=1 if cluster else jobs or default_jobs(cells, hardware),
        deadline=deadline,
        resume=resume,
    )
    _write_page(recording.report, page)
    try:
        with console.live(progress.steps):
            outcomes = _run(runner, cells, recording, require, progress)
    except BaseException:
        with suppress(CannotCheck):  # The first error is the one to show.
            _write_page(recording.report, page)
        raise
    _write_page(recording.report, page)
    shown = _overview(recording.report, page)
    show_summary(outcomes, shown, Page=page, Report=json_path or store.report, Logs=out / "logs")
    click.get_current_context().exit(recording.report.exit_code)


def _write_page(report: Report, page: Path) -> None:
    from seqcheck.report import html  # Imported late: other commands do not need jinja2.

    files.write_text(page, html.page(_overview(report.as_stored(), page)))


def _overview(report: Report, page: Path) -> Overview:
    return replace(overview_of({str(page.with_suffix(".json")): report}), partial=True)


def _replace_earlier_reports(file: Path, page: Path, *paths: Path | None) -> None:
    """An earlier run's report must not pass for this one's, even if this one never starts."""
    blank = Result(target=str(file), rule="no-crash", status="error")
    report = Report(results=(unfinished(blank, "The matrix has not started."),))
    for path in paths:
        if path and holds_a_file(path) and path.resolve() != file.resolve():
            report.save(path)
    if holds_a_file(page):
        _write_page(report, page)


def _left_out(
    defined: Sequence[definition.Cell], chosen: Sequence[Planned], cells: Sequence[Planned]
) -> dict[str, Literal["shard", "only"]]:
    names, mine = {p.name for p in chosen}, {p.name for p in cells}
    names |= {p.name.rpartition("[")[0] for p in chosen if p.cell.versions}
    left_out: dict[str, Literal["shard", "only"]] = {
        cell.name: "only" for cell in defined if cell.name not in names
    }
    return left_out | {p.name: "shard" for p in chosen if p.name not in mine}


def _cluster(count: int, rank: int | None, endpoint: str | None) -> Cluster | None:
    if count == 1 and not rank:
        return None
    if endpoint is None or rank is None or rank >= count:
        raise CannotCheck(
            "Several nodes need --nnodes N, a --node-rank from 0 to N-1, and --rdzv-endpoint."
        )
    channel.endpoint(endpoint)
    return Cluster(count, endpoint)


def _run(
    runner: CellRunner,
    cells: Sequence[Planned],
    recording: ReportOnDisk,
    require: Sequence[str],
    progress: CellProgress,
) -> list[CellOutcome]:
    """In the file's order. A target's last cell fails for each required rule that never applied."""
    done: dict[str, CellOutcome] = {}
    cells_left = Counter(planned.cell.subject for planned in cells)
    try:
        with recording, closing(runner.run(cells)) as running:
            for outcome in running:
                name, target = outcome.planned.name, outcome.planned.cell.subject
                done[name] = outcome
                cells_left[target] -= 1
                if not cells_left[target]:
                    # In the file's order, so that timing does not decide which cell is named.
                    own = [done[each.name] for each in cells if each.cell.subject == target]
                    missed = demands.unmet([r for each in own for r in each.results], require)
                    done[name] = replace(outcome, results=[*outcome.results, *missed])
                recording.add(name, done[name].results)
                progress.finish(done[name])
    except (CannotCheck, KeyboardInterrupt):
        note(
            f"This run is unfinished, after {len(done)} of {len(cells)} cells. Finished cells are "
            f"kept in {runner.store.report.parent}. Add --resume to go on from there."
        )
        raise
    return [done[planned.name] for planned in cells]


def _list(cells: Sequence[Planned]) -> None:
    header = ("CELL", "TARGET", "PINS", "LAYOUT", "EXPECTS", "PLAN")
    console.table([header, *((*_row(each), _plan_text(each)) for each in cells)])


def _build(cells: Sequence[Planned]) -> None:
    for planned in cells:
        for libraries in planned.libraries() if planned.runs else ():
            environment(planned.cell.pins, libraries, note)


def _plan_text(planned: Planned) -> str:
    reasons = " ".join(dict.fromkeys(skip.reason for skip in planned.skips))
    if planned.error:
        return f"error: {planned.error}"
    if not planned.runs:
        return f"skipped: {reasons}"
    return f"runs, with {len(planned.skips)} skipped: {reasons}" if reasons else "runs"


def _row(planned: Planned) -> tuple[str, ...]:
    cell = planned.cell
    expects = list(dict.fromkeys(f"finds {expected.rule}" for expected in cell.finds))
    if cell.refuses is not None:
        expects.append("refuses")
    if cell.passes:
        more = f" and {len(cell.passes) - 1} more" if len(cell.passes) > 1 else ""
        expects.append(f"passes {cell.passes[0]}{more}")
    layouts = (
        f"{len(cell.layouts)} layouts" if len(cell.layouts) > 1 else "".join(map(str, cell.layouts))
    )
    points = f"x {len(cell.points)} settings" if len(cell.points) > 1 else ""
    return (
        cell.name,
        cell.subject,
        " ".join(cell.pins) or "installed",
        " ".join(filter(None, (layouts, points, cell.launcher))) or "default",
        ", ".join(expects) or "passes",
    )
