"""`seqcheck matrix`."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import click

from seqcheck.cli.common import (
    ReportOnDisk,
    check_outputs,
    count_option,
    deadline_option,
    device_option,
    flag,
    holds_a_file,
    json_option,
    out_option,
    repeatable,
    replace_earlier,
    require_option,
    strict_option,
)
from seqcheck.cli.matrix_output import CellProgress, show_plan, show_summary
from seqcheck.core import files
from seqcheck.core.errors import CannotCheck
from seqcheck.core.report import LeftOut, Report, unfinished
from seqcheck.environments.building import environment
from seqcheck.matrix import definition
from seqcheck.matrix.plan import Planned, plan, shard
from seqcheck.matrix.runner import CellOutcome, CellRunner, default_jobs
from seqcheck.matrix.store import Store
from seqcheck.processes import channel, nodes
from seqcheck.processes.hardware import Cluster, Hardware
from seqcheck.report import console
from seqcheck.report.overview import Overview
from seqcheck.search import demands


@click.command()
@click.argument("file", type=Path, default=definition.DEFAULT)
@flag("--list", "only_list", help="Show the plan, and start nothing.")
@flag("--build", help="Install the pinned releases, and start nothing.")
@repeatable("--only", metavar="PATTERN", help="Run the cells whose names contain or match this.")
@click.option("--shard", "part", metavar="I/N", help="Run part I of N, as one of N CI jobs.")
@flag("--resume", help="Keep the cells that an earlier run finished.")
@out_option(
    help="Where the page, the report, finished cells and logs are written. "
    "Default: seqcheck-results."
)
@device_option
@count_option("--jobs", help="Cells at once. Default: 1 per core or GPU.")
@count_option("--nnodes", default=1, help="Nodes that run this command.")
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
) -> int:
    """Run the cells of a matrix FILE, and compare each with what the file expects.

    With no FILE, it runs the built-in matrix: every kind of parallelism under torchrun,
    Accelerate's version gates, and three real faults before and after their fixes.
    """
    cluster = _cluster(nnodes, node_rank, rdzv_endpoint)
    if cluster and node_rank:
        nodes.serve(cluster, node_rank, console.note)
        return 0
    page = out / "report.html"
    if not (only_list or build):
        # An earlier run's report must not pass for this one's, even if this one never starts.
        not_started = unfinished(str(file), "The matrix has not started.")
        paths = (out / "report.json", json_path)
        replace_earlier((p for p in paths if p and p.resolve() != file.resolve()), not_started)
        if holds_a_file(page):
            _write_page(Report(results=(not_started,)), page)
    defined = [
        replace(cell, strict=cell.strict or strict, seed=cell.seed if seed is None else seed)
        for cell in definition.load(file)
    ]
    # Environments are built where there is a network, which may be where there is no GPU.
    hardware = Hardware() if build else Hardware.here(device, cluster)
    chosen = plan(defined, hardware, *only)
    cells = shard(chosen, part) if part else chosen
    if only_list or build:
        show_plan(cells)
        if build:
            _build(cells)
        if errors := [planned.error for planned in cells if planned.error]:
            raise CannotCheck(errors[0])
        return 0
    hardware.require_device()
    store = Store(out, cells, device)
    recording = ReportOnDisk(
        {
            p.name: unfinished(
                p.cell.subject, cell=p.name, layout=p.cell.first_layout, pins=p.cell.pins
            )
            for p in cells
        },
        store.report,
        json_path,
        seed=cells[0].cell.seed,
        strict=any(planned.cell.strict for planned in cells),
        left_out=_left_out(defined, chosen, cells),
    )
    check_outputs((page, json_path), file)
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
        with progress.live():
            outcomes = _run(runner, cells, recording, require, progress)
    except BaseException:
        with suppress(CannotCheck):  # The first error is the one to show.
            _write_page(recording.report, page)
        raise
    _write_page(recording.report, page)
    shown = Overview({str(store.report): recording.report}, partial=True)
    show_summary(outcomes, shown, Page=page, Report=json_path or store.report, Logs=out / "logs")
    return recording.report.exit_code


def _write_page(report: Report, page: Path) -> None:
    from seqcheck.report import html  # Imported late: other commands do not need jinja2.

    shown = Overview({str(page.with_suffix(".json")): report.as_stored()}, partial=True)
    files.write_text(page, html.page(shown))


def _left_out(
    defined: Sequence[definition.Cell], chosen: Sequence[Planned], cells: Sequence[Planned]
) -> LeftOut:
    """Return the cells that `--only` did not choose, and the chosen ones in other shards."""
    names = {planned.defined_name for planned in chosen}
    mine = {planned.name for planned in cells}
    left_out: LeftOut = {cell.name: "only" for cell in defined if cell.name not in names}
    return left_out | {planned.name: "shard" for planned in chosen if planned.name not in mine}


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
    """Run and record the cells, and return their outcomes in the file's order.

    A target's last cell to finish gets a failure for each required rule that never applied.
    """
    done = {}
    cells_left = Counter(planned.cell.subject for planned in cells)
    try:
        recording.report.save(runner.store.report)  # From here on it is kept up to date.
        with recording, closing(runner.run(cells)) as running:
            for outcome in running:
                name = outcome.planned.name
                target = outcome.planned.cell.subject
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
        console.note(
            f"This run is unfinished, after {len(done)} of {len(cells)} cells. Finished cells are "
            f"kept in {runner.store.report.parent}. Add --resume to go on from there."
        )
        raise
    return [done[planned.name] for planned in cells]


def _build(cells: Sequence[Planned]) -> None:
    for planned in cells:
        cell = planned.cell
        if planned.runs:
            for libraries in planned.libraries():
                environment(cell.pins, libraries, console.note, own_numpy=bool(cell.command))
