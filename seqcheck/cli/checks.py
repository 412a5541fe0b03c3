"""`seqcheck check`, `replay` and `accept`."""

import shlex
import traceback
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from seqcheck.cli.common import (
    deadline_option,
    device_option,
    json_option,
    launcher_option,
    open_session,
    pins_option,
    require_option,
    strict_option,
)
from seqcheck.cli.recording import ReportOnDisk
from seqcheck.cli.reports import code_option, only_option, target_option
from seqcheck.core import known_findings
from seqcheck.core.errors import CannotCheck
from seqcheck.core.explain import one_line
from seqcheck.core.layout import Layout, check_ranks
from seqcheck.core.options import parse_setting
from seqcheck.core.report import RAN, Report
from seqcheck.core.result import COMMAND, Result
from seqcheck.environments.pins import name_of, parse_pins
from seqcheck.report.console import echo
from seqcheck.report.overview import plural
from seqcheck.search import demands
from seqcheck.search.check import check_in
from seqcheck.search.replay import jobs_for, replay_each
from seqcheck.search.request import Request
from seqcheck.search.session import GivenTarget, Session
from seqcheck.targets import catalogue
from seqcheck.targets.target import KINDS
from seqcheck.upgrades.selection import replayable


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
    **options: Any,
) -> None:
    """Search for faults in each TARGET.

    A TARGET is your own file.py:name or module:name, or one from `seqcheck list`. With none, it
    checks every built-in target whose libraries are installed.
    """
    request = request_of(**options)
    names = list(dict.fromkeys(targets or installed(request)))
    request = request.shared_by(len(names))
    blanks = {name: Result(target=name, rule="no-crash", status="error") for name in names}
    recording = ReportOnDisk(
        Report(seed=request.seed, results=(), strict=strict), blanks, json_path
    )
    with recording, recording.shown(), open_session(deadline, device) as session:
        for name in names:
            if len(names) == 1:
                results = check_in(session, GivenTarget(name), request)
            else:
                results = check_one_of_several(session, name, request, named=bool(targets))
            recording.add(name, demands.apply(results, require, strict))
    report = recording.report
    if findings := [r for r in report.results if r.is_finding and r.witness and not r.known]:
        echo(one_line(_replay_hint(findings[-1], json_path)))
    click.get_current_context().exit(report.exit_code)


def check_one_of_several(
    session: Session, name: str, request: Request, *, named: bool
) -> list[Result]:
    """The other targets neither suffer from this one's error, nor cover up for it."""
    error = Result(target=name, rule="no-crash", status="error", pins=request.pins)
    try:
        results = check_in(session, GivenTarget(name), request)
    except Exception as stop:
        return [replace(error, message=_message(stop))]
    if named and not any(result.status in (*RAN, "error") for result in results):
        results.append(replace(error, message="Nothing was checked: no rule applied to any case."))
    return results


def _message(error: Exception) -> str:
    if isinstance(error, CannotCheck):
        return str(error)
    where = "".join(traceback.format_exception(error))
    return f"That is a fault in seqcheck itself; please report it.\n{where}"


def request_of(
    kind: str | None,
    settings: Sequence[str],
    layouts: Sequence[str],
    pins: Sequence[str],
    launcher: str | None,
    known_path: Path | None,
    seed: int,
    max_examples: int | None,
    budget: float | None = None,
) -> Request:
    parsed = [Layout.parse(layout) for layout in layouts]
    for layout in parsed:
        check_ranks(layout)
    return Request(
        kind=kind,
        settings=dict(map(parse_setting, settings)),
        layouts=parsed,
        pins=parse_pins(pins),
        launcher=launcher,
        known=known_findings.load(known_path) if known_path else (),
        seed=seed,
        max_examples=max_examples,
        budget=budget,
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
    settings, pinned = dict(map(parse_setting, code)), parse_pins(pins)
    jobs_for(list(findings.values()), target, settings)  # Refuses code that was not named.
    blanks = {
        number: Result(target=r.target, rule=r.rule, status="error", layout=r.layout, pins=pinned)
        for number, r in findings.items()
    }
    # A replay's own input is replaced only at the end, so that an interruption cannot lose it.
    in_place = json_path is not None and json_path.resolve() == report.resolve()
    blank = Report(seed=old.seed, results=(), strict=old.strict)
    recording = ReportOnDisk(blank, blanks, None if in_place else json_path)
    parts = _parts(findings, target)
    with recording, recording.shown(everything=True), open_session(deadline, device) as session:
        for named, numbers in parts:
            try:
                results = replay_each(
                    session,
                    [findings[number] for number in numbers],
                    target=named,
                    code=settings,
                    pins=pinned,
                    launcher=launcher,
                )
            except Exception as error:
                if len(parts) == 1:
                    raise
                results = [replace(blanks[number], message=_message(error)) for number in numbers]
            for number, result in zip(numbers, results, strict=True):
                strict = old.strict and findings[number].status == "failed"
                recording.add(number, [demands.strictly(result) if strict else result])
    if in_place:
        recording.report.save(report)
    click.get_current_context().exit(recording.report.exit_code)


def _parts(findings: dict[int, Result], target: str | None) -> list[tuple[str | None, list[int]]]:
    """The findings' numbers by target and layout, each part with the `--target` that it takes."""
    names = {finding.target for finding in findings.values()}
    own = {name for name in names if ":" in name}
    parts: dict[object, tuple[str | None, list[int]]] = {}
    for number, finding in findings.items():
        # Which of several targets `--target` stands for can only be told with them all together.
        together = finding.target in own and len(own) > 1
        key = None if together else (finding.target, finding.layout)
        named = target if finding.target in own or len(names) == 1 else None
        parts.setdefault(key, (named, []))[1].append(number)
    return list(parts.values())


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
    for rule in demands.known_rules(rules):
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
    echo(f"{one_line(known_path)}: {added} added, {removed} stale removed.")
    if unmet := [r for r in results if r.is_finding and not r.witness and r.kind != COMMAND]:
        echo(
            f"{plural(len(unmet), 'failure')} with no witness cannot be accepted. "
            "Change what is required or expected instead."
        )
