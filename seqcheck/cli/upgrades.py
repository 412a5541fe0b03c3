"""`seqcheck diff`, `compare` and `bisect`: what an upgrade changes, and in which release."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import click
from packaging.version import InvalidVersion, Version

from seqcheck.cli import checks
from seqcheck.cli.common import (
    allow_host_option,
    allow_write_option,
    command_option,
    deadline_option,
    open_session,
    pins_option,
)
from seqcheck.cli.recording import holds_a_file
from seqcheck.cli.reports import (
    check_outputs,
    code_option,
    only_option,
    out_option,
    output_option,
    target_option,
)
from seqcheck.command import runner
from seqcheck.core import files
from seqcheck.core.errors import CannotCheck
from seqcheck.core.layout import Layout
from seqcheck.core.options import parse_setting
from seqcheck.core.report import Report, is_unfinished, unfinished
from seqcheck.core.result import Result
from seqcheck.environments import releases
from seqcheck.environments.building import environment
from seqcheck.environments.pins import name_of, parse_pins
from seqcheck.report import changes
from seqcheck.report.console import Styled, echo, note
from seqcheck.search.check import check_in
from seqcheck.search.request import Request
from seqcheck.search.session import GivenTarget
from seqcheck.upgrades import bisecting, cross_replay, diffing
from seqcheck.upgrades.selection import replayable

_COLOURS = {"broke": "red", "coverage lost": "red", "fixed": "green"}
_OPTIONS_OF_CHECK = (
    "targets", "kind", "settings", "layouts", "launcher", "known_path", "seed", "max_examples",
    "device", "deadline",
)  # fmt: skip
markdown_option = output_option("markdown", "a summary for a pull request or a job")


@click.command()
@click.argument("old", type=Path, metavar="OLD.json")
@click.argument("new", type=Path, metavar="NEW.json")
@click.option(
    "--replay",
    is_flag=True,
    help="First run each side's witnesses on the other's releases, for built-in targets.",
)
@markdown_option
def diff(old: Path, new: Path, replay: bool, markdown_path: Path | None) -> None:
    """Say what broke, what was fixed and what is no longer checked.

    Exits 1 if something broke or coverage was lost. A finding counts as fixed only when its own
    witness passes.
    """
    check_outputs([markdown_path], [old, new])
    before, after = Report.load(old), Report.load(new)
    if replay:
        with open_session() as session:
            before, after = (
                cross_replay.with_witnesses_of(session, ours, theirs, cross_replay.recorded_pins)
                for ours, theirs in ((before, after), (after, before))
            )
    _finish(before, after, markdown_path, replayed=replay)


def _finish(old: Report, new: Report, markdown_path: Path | None, *, replayed: bool) -> NoReturn:
    sides = {"old": old, "new": new}
    cut_short = [side for side, report in sides.items() if any(map(is_unfinished, report.results))]
    found = replace(diffing.diff(old, new), unfinished=tuple(cut_short))
    if markdown_path:
        stored = diffing.diff(old.as_stored(), new.as_stored())
        text = changes.as_markdown(replace(stored, unfinished=found.unfinished))
        files.write_text(markdown_path, text)
    for kind, paragraph in changes.as_text(found):
        text = paragraph if kind else f"{paragraph}\n"
        echo(Styled(text, _COLOURS.get(kind or ""), bold=bool(kind)))
    echo(Styled(f"{found.verdict}.", bold=True))
    if not replayed and (found.of("unconfirmed") or found.of("broke")):
        echo("To run each side's witnesses on the other, add --replay, or use `compare`.")
    click.get_current_context().exit(found.exit_code)


@click.command(params=[p for p in checks.check.params if p.name in _OPTIONS_OF_CHECK])
@click.option(
    "--old", multiple=True, metavar="PKG==VERSION", help="A release you use. Default: as installed."
)
@click.option(
    "--new", multiple=True, metavar="PKG[==VERSION]", help="One to move to. Default: the newest."
)
@command_option("--command", "In place of targets: a command, as `seqcheck run` takes it.")
@allow_write_option
@allow_host_option
@out_option("old.json and new.json")
@markdown_option
def compare(
    targets: Sequence[str],
    old: Sequence[str],
    new: Sequence[str],
    command: list[str] | None,
    allow_write: Sequence[str],
    allow_host: Sequence[str],
    out: Path,
    markdown_path: Path | None,
    device: str,
    deadline: float | None,
    **options: Any,
) -> None:
    """Check each TARGET on two sets of releases, replay each side's witnesses on the other, and
    say what the upgrade changes, as `diff` does."""
    allowed = _allowed(command, allow_write, allow_host)
    paths = (out / "old.json", out / "new.json")
    check_outputs([*paths, markdown_path], [])
    requests = [
        checks.request_of(pins=[*map(releases.pinned, pins)], **options) for pins in (old, new)
    ]
    if requests[0].pins == requests[1].pins:
        raise CannotCheck(
            "Both sides are the same. Name what changes: --new trl, or --new trl==1.0.0."
        )
    if command:
        unused = ("kind", "layouts", "launcher", "max_examples")
        if targets or device != "cpu" or any(options[name] for name in unused):
            raise CannotCheck("--command takes no target, kind, layout, launcher, device or size.")
        ran = _run_on_both(
            command, requests, paths, known=options["known_path"], deadline=deadline, **allowed
        )
        _finish(ran[0], ran[1], markdown_path, replayed=True)
    either = replace(requests[0], pins=(*requests[0].pins, *requests[1].pins))
    given_targets = [
        GivenTarget(name) for name in dict.fromkeys(targets or checks.installed(either))
    ]
    blanks = [Result(target=given.name, rule="no-crash", status="error") for given in given_targets]
    for path in filter(
        holds_a_file, paths
    ):  # An earlier run's report must not pass for this one's.
        Report(results=tuple(map(unfinished, blanks))).save(path)
    reports = []
    with open_session(deadline, device) as session:
        for request in requests:  # A pin that does not exist is refused before any search.
            libraries = given_targets[0].libraries(
                (*request.layouts, Layout())[0], request.settings
            )
            environment(request.pins, libraries, session.announce)
        for request, path in zip(requests, paths, strict=True):
            results: list[Result] = []
            for given in given_targets:
                results += (
                    checks.check_one_of_several(session, given.name, request, named=bool(targets))
                    if len(given_targets) > 1
                    else check_in(session, given, request)
                )
            reports.append(Report(seed=request.seed, results=tuple(results)))
            reports[-1].save(path)
        searched, code = tuple(reports), requests[0].settings
        for side in (1, 0):  # The new side's worker is still up.
            reports[side] = cross_replay.with_witnesses_of(
                session, searched[side], searched[1 - side], lambda result: result.pins, code
            )
            reports[side].save(paths[side])
    echo(f"Reports: {paths[0]} and {paths[1]}")
    _finish(reports[0], reports[1], markdown_path, replayed=True)


def _allowed(
    command: Sequence[str] | None, paths: Sequence[str], hosts: Sequence[str]
) -> dict[str, Sequence[str]]:
    if (paths or hosts) and not command:
        raise CannotCheck("--allow-write and --allow-host are for a command. Give --command.")
    return {"allow_write": paths, "allow_host": hosts}


def _run_on_both(
    command: Sequence[str],
    requests: Sequence[Request],
    paths: Sequence[Path],
    **options: Any,
) -> list[Report]:
    blank = Result(target=runner.name_of(command), rule="no-crash", status="error")
    for path in filter(holds_a_file, paths):
        Report(results=(unfinished(blank),)).save(path)
    reports = []
    for each, path in zip(requests, paths, strict=True):
        options |= {"settings": each.settings, "pins": each.pins, "seed": each.seed}
        reports.append(runner.run(command, announce=note, **options))
        reports[-1].save(path)
    echo(f"Reports: {paths[0]} and {paths[1]}")
    return reports


@click.command()
@click.argument("report", type=Path, metavar="REPORT.json")
@click.option(
    "--package", required=True, metavar="PKG", help="The package whose releases are tried."
)
@click.option("--good", required=True, metavar="VERSION", help="A release without the finding.")
@click.option("--bad", required=True, metavar="VERSION", help="One with it, earlier or later.")
@only_option
@target_option
@command_option("--command", "For a report of `seqcheck run`: its command.")
@allow_write_option
@allow_host_option
@code_option
@pins_option
@deadline_option
def bisect(
    report: Path,
    package: str,
    good: str,
    bad: str,
    only: Sequence[str],
    target: str | None,
    command: list[str] | None,
    allow_write: Sequence[str],
    allow_host: Sequence[str],
    code: Sequence[str],
    pins: Sequence[str],
    deadline: float | None,
) -> None:
    """Name the release of a package in which each finding of REPORT appears, or disappears.

    Exits 0 if it names one, and 2 if no finding differs between the two releases.
    """
    allowed = _allowed(command, allow_write, allow_host)
    stored = Report.load(report)
    findings = replayable(stored, report, only, of_command=bool(command))
    ends = _version("--good", good), _version("--bad", bad)
    package, held = name_of(parse_pins([f"{package}=={bad}"])[0]), parse_pins(pins)
    if ends[0] == ends[1]:
        raise CannotCheck(f"--good and --bad are both {good}. Give two different releases.")
    if package in map(name_of, held):
        raise CannotCheck(f"{package} is what is bisected, so --with cannot pin it.")
    with open_session(deadline) as session:
        bisection: Any = bisecting.Bisection
        if command:
            bisection = partial(
                bisecting.CommandBisection,
                command=command,
                options={"seed": stored.seed, **allowed},
            )
        histories = bisection(
            session=session,
            package=package,
            held=held,
            target=target,
            code=dict(map(parse_setting, code)),
            log=note,
        ).run(findings, *ends)
    for history in sorted(histories, key=lambda history: history.boundary is not None):
        echo(Styled(f"\n{history.number}. {changes.heading(history.finding)}", bold=True))
        for line in bisecting.explain(history, package, *ends):
            echo(f"   {line}")
    if not any(history.boundary for history in histories):
        raise CannotCheck(f"No finding is seen to differ between {package} {good} and {bad}.")


def _version(option: str, text: str) -> Version:
    try:
        return Version(text)
    except InvalidVersion:
        raise CannotCheck(f"{option} takes a version such as 1.0.0, not {text!r}.") from None
