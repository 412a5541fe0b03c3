"""`seqcheck check`, `replay` and `accept`."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from seqcheck.checking.check import check_in
from seqcheck.checking.replay import replay_in
from seqcheck.checking.request import Request
from seqcheck.checking.session import GivenTarget
from seqcheck.cli.common import (
    deadline_option,
    device_option,
    finish,
    json_option,
    launcher_option,
    open_session,
    pins_option,
)
from seqcheck.cli.reports import code_option, only_option, target_option
from seqcheck.core import known_findings
from seqcheck.core.errors import CannotCheck, unknown
from seqcheck.core.layout import Layout
from seqcheck.core.options import parse_setting
from seqcheck.core.report import Report
from seqcheck.core.result import Result
from seqcheck.environments.pins import name_of, parse_pins
from seqcheck.regressions.selection import replayable
from seqcheck.report import terminal
from seqcheck.rules.rule import RULES
from seqcheck.targets import catalogue
from seqcheck.targets.target import KINDS


@click.command()
@click.argument("targets", nargs=-1, metavar="[TARGET]...")
@click.option("--kind", type=click.Choice(KINDS), help="What your code is. Default: sft.")
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="KEY=VALUE",
    help="Fix an option, or declare a policy.",
)
@click.option("--layout", "layouts", multiple=True, metavar="tp=2,cp=2", help="Run on these ranks.")
@pins_option
@launcher_option
@device_option
@click.option(
    "--known", "known_path", type=Path, metavar="FILE", help="Findings that you have accepted."
)
@click.option("--seed", type=int, default=0, metavar="N", help="Seed of the search. Default: 0.")
@click.option(
    "--max-examples", type=click.IntRange(1), metavar="N", help="Cases to generate for each layout."
)
@deadline_option
@json_option
def check(
    targets: Sequence[str],
    device: str,
    deadline: float | None,
    json_path: Path | None,
    **options: Any,
) -> None:
    """Search for faults in each TARGET.

    A TARGET is your own file.py:name or module:name, or one from `seqcheck list`. With none, it
    checks every built-in target whose libraries are installed.
    """
    request = request_of(**options)
    given_targets = [GivenTarget(name) for name in dict.fromkeys(targets or installed(request))]
    results: list[Result] = []
    try:
        with open_session(deadline, device) as session:
            for given in given_targets:
                results += check_in(session, given, request)
    except (CannotCheck, KeyboardInterrupt) as error:
        if not results:
            raise
        # Keep the results of the targets that were already checked.
        message = str(error) or "Interrupted."
        results.append(Result(target=given.name, rule="no-crash", status="error", message=message))
    terminal.show_findings(results)
    terminal.show_tallies(results)
    if findings := [result for result in results if result.is_finding and not result.known]:
        click.echo(_replay_hint(findings[-1], json_path))
    finish(Report(seed=request.seed, results=tuple(results)), json_path)


def request_of(
    kind: str | None,
    settings: Sequence[str],
    layouts: Sequence[str],
    pins: Sequence[str],
    launcher: str | None,
    known_path: Path | None,
    seed: int,
    max_examples: int | None,
) -> Request:
    return Request(
        kind=kind,
        settings=dict(map(parse_setting, settings)),
        layouts=[Layout.parse(layout) for layout in layouts],
        pins=parse_pins(pins),
        launcher=launcher,
        known=known_findings.load(known_path) if known_path else (),
        seed=seed,
        max_examples=max_examples,
    )


def installed(request: Request) -> list[str]:
    """The built-in targets that can run here, in these layouts, and that use any pin given."""
    pinned, names = {name_of(pin) for pin in request.pins}, []
    for target in catalogue.built_ins().values():
        layouts = request.layouts or target.layouts
        fits = all(
            size == 1 or axis in target.axes
            for layout in layouts
            for axis, size in vars(layout).items()
        )
        needs = {name for layout in layouts for name in target.needs(layout)}
        if fits and (
            needs & pinned
            if pinned
            else not any(catalogue.missing_libraries(target, layout) for layout in layouts)
        ):
            names.append(target.name)
    if not names:
        raise CannotCheck("No built-in target uses those pins or layouts. Name a TARGET.")
    return names


def _replay_hint(finding: Result, json_path: Path | None) -> str:
    if json_path is None:
        return "To replay these findings or accept them, write a report with --json FILE."
    words = ["seqcheck", "replay", str(json_path)]
    words += ["--target", finding.target] if ":" in finding.target else []
    return "Replay: " + shlex.join(
        words + [word for pin in finding.pins for word in ("--with", pin)]
    )


@click.command()
@click.argument("report", type=Path)
@only_option
@target_option
@code_option
@pins_option
@launcher_option
@device_option
@deadline_option
@json_option
def replay(
    report: Path,
    only: Sequence[str],
    target: str | None,
    code: Sequence[str],
    pins: Sequence[str],
    launcher: str | None,
    device: str,
    deadline: float | None,
    json_path: Path | None,
) -> None:
    """Run the witness of each finding in REPORT again, here or on other releases."""
    old = Report.load(report)
    findings = replayable(old, report, only)
    with open_session(deadline, device) as session:
        results = replay_in(
            session,
            findings.values(),
            target=target,
            code=dict(map(parse_setting, code)),
            pins=parse_pins(pins),
            launcher=launcher,
        )
    terminal.show_findings(results, everything=True)
    terminal.show_tallies(results)
    finish(Report(seed=old.seed, results=tuple(results)), json_path)


@click.command()
@click.argument("report", type=Path)
@click.option(
    "--known",
    "known_path",
    type=Path,
    required=True,
    metavar="FILE",
    help="The file to create or add to.",
)
@click.option("--reason", default="", help="Why these findings are acceptable.")
@click.option(
    "--rule", "rules", multiple=True, metavar="RULE", help="Accept only this rule's findings."
)
def accept(report: Path, known_path: Path, reason: str, rules: Sequence[str]) -> None:
    """Record REPORT's findings as known, and forget those that it shows to be stale."""
    everything = Report.load(report).results
    for rule in rules:
        if rule not in RULES:
            raise unknown("rule", rule, RULES)
        if not any(result.rule == rule and result.is_finding for result in everything):
            raise CannotCheck(f"{report} has no finding of {rule}.")
    results = [result for result in everything if not rules or result.rule in rules]
    if not reason.strip() and any(result.is_finding and not result.known for result in results):
        raise CannotCheck("Say why these findings are acceptable: --reason TEXT.")
    if any(result.rows for result in results):
        raise CannotCheck(
            f"{report} is about a dataset's records, which cannot be accepted as known findings."
        )
    added, removed = known_findings.accept(known_path, results, reason)
    click.echo(f"{known_path}: {added} added, {removed} stale removed.")
