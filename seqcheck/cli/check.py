"""`seqcheck check`."""

import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from seqcheck.cli.common import (
    ReportOnDisk,
    count_option,
    deadline_option,
    device_option,
    json_option,
    known_option,
    launcher_option,
    open_session,
    pins_option,
    repeatable,
    require_option,
    set_option,
    strict_option,
)
from seqcheck.core import known_findings
from seqcheck.core.errors import CannotCheck
from seqcheck.core.layout import Layout, check_ranks
from seqcheck.core.report import RAN, Report, unfinished
from seqcheck.core.result import Result, error_result
from seqcheck.environments.pins import name_of
from seqcheck.report.replays import replay_command
from seqcheck.search import demands
from seqcheck.search.check import check_in
from seqcheck.search.searching import Request
from seqcheck.search.session import GivenTarget, Session
from seqcheck.targets import catalogue
from seqcheck.targets.target import KINDS


def _layout(text: str) -> Layout:
    layout = Layout.parse(text)
    check_ranks(layout)
    return layout


@click.command()
@click.argument("targets", nargs=-1, metavar="[TARGET]...")
@click.option("--kind", type=click.Choice(KINDS), help="What your code is. Default: sft.")
@set_option("settings", metavar="KEY=VALUE", help="Fix an option, or declare a policy.")
@repeatable("--layout", "layouts", type=_layout, metavar="tp=2,cp=2", help="Run on these ranks.")
@pins_option
@launcher_option
@device_option
@known_option
@click.option("--seed", default=0, metavar="N", help="Seed of the search. Default: 0.")
@count_option("--max-examples", help="Cases to generate for each layout.")
@click.option(
    "--budget",
    type=float,
    metavar="SECONDS",
    help="Draw cases for this long, shared among the targets and layouts.",
)
@require_option
@strict_option
@deadline_option
@json_option
def check(
    targets: Sequence[str],
    require: Sequence[str],
    strict: bool,
    device: str,
    deadline: float | None,
    json_path: Path | None,
    known: Path | None,
    **options: Any,
) -> int:
    """Search for faults in each TARGET: a collator, a loader or a library's trainer.

    A TARGET is your own file.py:name or module:name, or one from `seqcheck list`. With none, it
    checks every built-in target whose libraries are installed.
    """
    request = Request(known=known_findings.load(known), **options)
    names = target_names(targets, request)
    parts = {name: unfinished(name) for name in names}
    recording = ReportOnDisk(parts, json_path, seed=request.seed, strict=strict)
    shown = recording.shown(hint=lambda report: _replay_hint(report, json_path))
    with recording, shown, open_session(deadline, device) as session:
        for name, results in check_each(session, names, request, named=bool(targets)):
            recording.add(name, demands.apply(results, require, strict))
    return recording.report.exit_code


def _replay_hint(report: Report, path: Path | None) -> str:
    findings = [r for r in report.results if r.is_finding and r.witness and not r.known]
    if not findings:
        return ""
    if path:
        return f"Replay: {replay_command(path, findings[-1])}"
    return "To replay these findings or accept them, write a report with --json FILE."


def check_each(
    session: Session, names: Sequence[str], request: Request, *, named: bool
) -> Iterator[tuple[str, list[Result]]]:
    """Search the targets in turn, and yield each name with its results.

    Among several targets, one's exception becomes its result, so that the others still run. If the
    user `named` them, a target on which nothing ran is an error too, and cannot hide behind a pass.
    """
    request = request.shared_by(len(names))
    several = len(names) > 1
    for name in names:
        try:
            results = check_in(session, GivenTarget(name), request)
        except Exception as error:
            if not several:
                raise
            results = [error_result(name, message_of(error), pins=request.pins)]
        if several and named and not any(r.status in (*RAN, "error") for r in results):
            message = "Nothing was checked: no rule applied to any case."
            results.append(error_result(name, message, pins=request.pins))
        yield name, results


def message_of(error: Exception) -> str:
    if isinstance(error, CannotCheck):
        return str(error)
    where = "".join(traceback.format_exception(error))
    return f"That is a fault in seqcheck itself; please report it.\n{where}"


def target_names(targets: Sequence[str], request: Request) -> list[str]:
    """Return the targets that the user named, or else the built-in ones that suit the request.

    A built-in target suits it if it has the layouts' axes, and uses one of the pins. With no pins,
    its libraries must be installed.
    """
    if targets:
        return list(dict.fromkeys(targets))
    pinned = set(map(name_of, request.pins))
    names = []
    for target in catalogue.built_ins().values():
        layouts = request.layouts or target.layouts
        axes = {axis for layout in layouts for axis, size in vars(layout).items() if size > 1}
        if pinned:
            can_run = any(pinned.intersection(target.needs(layout)) for layout in layouts)
        else:
            can_run = not any(catalogue.missing_libraries(target, layout) for layout in layouts)
        if can_run and axes.issubset(target.axes):
            names.append(target.name)
    if not names:
        raise CannotCheck("No built-in target uses those pins or layouts. Name a TARGET.")
    return names
