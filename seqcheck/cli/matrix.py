"""`seqcheck matrix`."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import click

from seqcheck.cli.common import deadline_option, device_option, finish, json_option
from seqcheck.cli.reports import out_option
from seqcheck.core.errors import CannotCheck
from seqcheck.core.report import Report
from seqcheck.environments.building import environment
from seqcheck.matrix import definition
from seqcheck.matrix.plan import Planned, plan, shard
from seqcheck.matrix.runner import Outcome, Runner
from seqcheck.matrix.store import Store
from seqcheck.ranks import channel, nodes
from seqcheck.ranks.hardware import Hardware
from seqcheck.report import terminal

_HEADER = ("CELL", "TARGET", "PINS", "LAYOUT", "EXPECTS")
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
@out_option("finished cells, logs and report.json")
@device_option
@click.option("--jobs", type=_COUNT, metavar="N", help="Cells at once. Default: 1, or 1 per GPU.")
@click.option("--nnodes", type=_COUNT, default=1, metavar="N", help="Nodes that run this command.")
@click.option("--node-rank", type=click.IntRange(0), metavar="I", help="Which of them this is.")
@click.option("--rdzv-endpoint", metavar="HOST:PORT", help="A free port on node 0.")
@click.option("--seed", type=int, metavar="N", help="Use this seed in every cell.")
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
    deadline: float | None,
    json_path: Path | None,
) -> None:
    """Run the cells of a matrix FILE, and compare each with what the file expects.

    With no FILE, it runs the built-in matrix: every kind of parallelism under torchrun,
    Accelerate's version gates, and three real faults before and after their fixes.
    """
    cluster = _cluster(nnodes, node_rank, rdzv_endpoint)
    if cluster and node_rank:
        nodes.serve(cluster, node_rank, lambda doing: click.echo(doing, err=True))
        return
    defined = definition.load(file)
    if seed is not None:
        defined = [replace(cell, seed=seed) for cell in defined]
    # Environments are built where there is a network, which may be where there is no GPU.
    hardware = Hardware() if build else Hardware.here(device, cluster)
    cells = plan(defined, hardware, *only)
    cells = shard(cells, part) if part else cells
    if only_list or build:
        _list(cells)
        _build(cells if build else [])
        if errors := [planned.error for planned in cells if planned.error]:
            raise CannotCheck(errors[0])
        return
    hardware.require_device()
    store = Store(out, cells, device)
    with terminal.progress() as progress:
        runner = Runner(
            hardware=hardware,
            store=store,
            progress=progress,
            jobs=1 if cluster else jobs or len(hardware.gpus) or 1,
            deadline=deadline,
            resume=resume,
        )
        outcomes = _run(runner, cells)
    click.echo()
    terminal.show_findings([result for outcome in outcomes for result in outcome.unexpected])
    rows = [(*_row(o.planned), terminal.tally(o.results), _time(o), _verdict(o)) for o in outcomes]
    terminal.show_table([(*_HEADER, "RESULTS", "TIME", "VERDICT"), *rows])
    click.echo(f"\nReport: {json_path or store.report}   Logs: {out / 'logs'}")
    finish(_report(outcomes), json_path)


def _cluster(count: int, rank: int | None, endpoint: str | None) -> nodes.Cluster | None:
    if count == 1 and not rank:
        return None
    if endpoint is None or rank is None or rank >= count:
        raise CannotCheck(
            "Several nodes need --nnodes N, a --node-rank from 0 to N-1, and --rdzv-endpoint."
        )
    channel.endpoint(endpoint)
    return nodes.Cluster(count, endpoint)


def _run(runner: Runner, cells: Sequence[Planned]) -> list[Outcome]:
    done: dict[str, Outcome] = {}
    outcomes: list[Outcome] = []
    try:
        with closing(runner.run(cells)) as running:
            for outcome in running:
                done[outcome.planned.name] = outcome
                outcomes = [done[planned.name] for planned in cells if planned.name in done]
                count = f"[{len(done)}/{len(cells)}]"
                click.echo(f"{count} {outcome.planned.name}: {_verdict(outcome)}", err=True)
                _report(outcomes).save(runner.store.report)
    except (CannotCheck, KeyboardInterrupt):
        if done:
            kept = f"{len(done)} of {len(cells)} cells are kept in {runner.store.report.parent}."
            click.echo(f"{kept} Add --resume to go on from there.", err=True)
        raise
    return outcomes


def _report(outcomes: Sequence[Outcome]) -> Report:
    results = tuple(result for outcome in outcomes for result in outcome.results)
    return Report(seed=outcomes[0].planned.cell.seed, results=results)


def _list(cells: Sequence[Planned]) -> None:
    terminal.show_table([(*_HEADER, "PLAN"), *((*_row(each), _plan_text(each)) for each in cells)])


def _build(cells: Sequence[Planned]) -> None:
    for planned in cells:
        for libraries in planned.libraries() if planned.runs else ():
            environment(planned.cell.pins, libraries, lambda doing: click.echo(doing, err=True))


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
        cell.target or "",
        " ".join(cell.pins) or "installed",
        " ".join(filter(None, (layouts, points, cell.launcher))) or "default",
        ", ".join(expects) or "passes",
    )


def _time(outcome: Outcome) -> str:
    if outcome.seconds is None:
        return "kept" if outcome.planned.runs else ""
    return f"{outcome.seconds:.0f} s"


def _verdict(outcome: Outcome) -> str:
    if outcome.unexpected:
        return click.style("UNEXPECTED", fg="red")
    if outcome.is_skipped:
        return (
            f"{click.style('skipped', fg='yellow')}: {outcome.results[0].message.splitlines()[0]}"
        )
    return click.style("as expected", fg="green")
