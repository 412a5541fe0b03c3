"""`seqcheck compare`, `diff`, `bisect` and `calls`: what an upgrade changes."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
from packaging.version import InvalidVersion, Version

from seqcheck.cli.check import check, check_each, target_names
from seqcheck.cli.common import (
    allow_host_option,
    allow_write_option,
    check_outputs,
    code_option,
    command_option,
    deadline_option,
    flag,
    json_option,
    markdown_option,
    only_option,
    open_session,
    out_option,
    pins_option,
    repeatable,
    replace_earlier,
    target_option,
)
from seqcheck.cli.reports import replayable
from seqcheck.command import runner
from seqcheck.core import files, known_findings
from seqcheck.core.downstream import RULE
from seqcheck.core.errors import CannotCheck
from seqcheck.core.layout import Layout
from seqcheck.core.report import Report, unfinished
from seqcheck.core.result import Result
from seqcheck.environments import releases
from seqcheck.environments.building import environment
from seqcheck.environments.pins import Pins, name_of, parse_pins, versions_of
from seqcheck.report import changes, terminal
from seqcheck.report.console import Styled, echo, note
from seqcheck.search.request import Request
from seqcheck.search.session import GivenTarget, Session
from seqcheck.upgrades import bisecting, cross_replay, diffing

_OPTIONS_OF_CHECK = (
    "targets", "kind", "settings", "layouts", "launcher", "known", "seed", "max_examples",
    "device", "deadline",
)  # fmt: skip


@click.command()
@click.argument("old", type=Path, metavar="OLD.json")
@click.argument("new", type=Path, metavar="NEW.json")
@flag(
    "--replay",
    help="First run each side's witnesses on the other's releases, for built-in targets.",
)
@markdown_option
def diff(old: Path, new: Path, replay: bool, markdown_path: Path | None) -> int:
    """Say what broke between two reports, what was fixed, and what is no longer checked.

    Exits 1 if something broke or coverage was lost. A finding counts as fixed only when its own
    witness passes.
    """
    check_outputs([markdown_path], old, new)
    before = Report.load(old)
    after = Report.load(new)
    if replay:
        with open_session() as session:
            before, after = (
                cross_replay.with_witnesses_of(session, ours, theirs, cross_replay.recorded_pins)
                for ours, theirs in ((before, after), (after, before))
            )
    found = _show_diff(before, after, markdown_path)
    if not replay and (found.of("unconfirmed") or found.of("broke")):
        echo("To run each side's witnesses on the other, add --replay, or use `compare`.")
    return found.exit_code


def _show_diff(old: Report, new: Report, markdown_path: Path | None) -> changes.Changes:
    """Print what changed, and return that. The Markdown is of the reports as they are stored."""
    if markdown_path:
        stored = diffing.diff(old.as_stored(), new.as_stored())
        files.write_text(markdown_path, changes.as_markdown(stored))
    found = diffing.diff(old, new)
    changes.show(found)
    return found


@click.command(params=[p for p in check.params if p.name in _OPTIONS_OF_CHECK])
@repeatable("--old", metavar="PKG==VERSION", help="A release you use. Default: as installed.")
@repeatable("--new", metavar="PKG[==VERSION]", help="One to move to. Default: the newest.")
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
    known: Path | None,
    **options: Any,
) -> int:
    """Check each TARGET on two sets of releases, and say what the upgrade changes.

    It replays each side's witnesses on the other, and then prints what `diff` does.
    """
    allowed = _allowed(command, allow_write, allow_host)
    paths = (out / "old.json", out / "new.json")
    check_outputs([*paths, markdown_path])
    request = Request(known=known_findings.load(known) if known else (), **options)
    sides = [parse_pins(map(releases.pinned, given)) for given in (old, new)]
    if sides[0] == sides[1]:
        raise CannotCheck(
            "Both sides are the same. Name what changes: --new trl, or --new trl==1.0.0."
        )
    if command:
        unused = ("kind", "layouts", "launcher", "max_examples")
        if targets or device != "cpu" or any(options[name] for name in unused):
            raise CannotCheck("--command takes no target, kind, layout, launcher, device or size.")
        replace_earlier(paths, unfinished(runner.name_of(command)))
        reports = []
        for pins, path in zip(sides, paths, strict=True):
            report = runner.run(
                command,
                settings=request.settings,
                pins=pins,
                seed=request.seed,
                known=known,
                deadline=deadline,
                announce=note,
                **allowed,
            )
            report.save(path)
            reports.append(report)
    else:
        names = target_names(targets, replace(request, pins=sides[0] + sides[1]))
        replace_earlier(paths, *map(unfinished, names))
        with open_session(deadline, device) as session:
            reports = _search_both(session, names, request, sides, paths, named=bool(targets))
    echo(f"Reports: {paths[0]} and {paths[1]}")
    return _show_diff(reports[0], reports[1], markdown_path).exit_code


def _search_both(
    session: Session,
    names: Sequence[str],
    request: Request,
    sides: Sequence[Pins],
    paths: Sequence[Path],
    *,
    named: bool,
) -> list[Report]:
    """Search on each side's pins, add the other side's witnesses, and save both reports."""
    layout = next(iter(request.layouts), Layout())
    libraries = GivenTarget(names[0]).libraries(layout, request.settings)
    for pins in sides:  # A pin that does not exist is refused before any search.
        environment(pins, libraries, session.announce)
    searched = []
    for pins, path in zip(sides, paths, strict=True):
        checked = check_each(session, names, replace(request, pins=pins), named=named)
        results = tuple(result for _, found in checked for result in found)
        searched.append(Report(seed=request.seed, results=results))
        searched[-1].save(path)
    reports = list(searched)
    for side in (1, 0):  # The new side comes first, since its worker is still up.
        reports[side] = cross_replay.with_witnesses_of(
            session, searched[side], searched[1 - side], lambda r: r.pins, request.settings
        )
        reports[side].save(paths[side])
    return reports


def _allowed(
    command: Sequence[str] | None, paths: Sequence[str], hosts: Sequence[str]
) -> dict[str, Any]:
    """Return what a command may write and reach, as arguments of `runner.run`."""
    if (paths or hosts) and not command:
        raise CannotCheck("--allow-write and --allow-host are for a command. Give --command.")
    return {"allow_write": paths, "allow_host": hosts}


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
    command: list[str] | None,
    allow_write: Sequence[str],
    allow_host: Sequence[str],
    pins: Pins,
    deadline: float | None,
    **options: Any,
) -> None:
    """Name the release of a package in which each finding of REPORT appears, or disappears.

    Exits 0 if it names one, and 2 if no finding differs between the two releases.
    """
    allowed = _allowed(command, allow_write, allow_host)
    stored = Report.load(report)
    findings = replayable(stored, report, only, of_command=bool(command))
    ends = _version("--good", good), _version("--bad", bad)
    package = name_of(parse_pins([f"{package}=={bad}"])[0])
    if ends[0] == ends[1]:
        raise CannotCheck(f"--good and --bad are both {good}. Give two different releases.")
    if package in map(name_of, pins):
        raise CannotCheck(f"{package} is what is bisected, so --with cannot pin it.")
    with open_session(deadline) as session:
        histories = bisecting.Bisection(
            session=session,
            package=package,
            pins=pins,
            command=command,
            run_options={"seed": stored.seed, "deadline": deadline, **allowed},
            **options,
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


@click.command()
@click.argument("downstream", metavar="FOLDER|PKG==VERSION")
@repeatable(
    "--against",
    "upstreams",
    required=True,
    metavar="PKG[==VERSION]|FOLDER",
    help="An upstream release or checkout. Each one is checked separately.",
)
@json_option
def calls(downstream: str, upstreams: Sequence[str], json_path: Path | None) -> int:
    """List the imports of an upstream, and the calls into it, that do not bind.

    It reads the source of both, and runs neither.
    """
    # Imported late, so that other commands do not pay for importing griffe.
    from seqcheck.upgrades import binding

    parts = []
    if "==" not in downstream and not Path(downstream).exists():
        # A mistyped folder must not fetch a stranger's package of that name.
        raise CannotCheck(f"There is no folder {downstream}. Name a release as PKG==VERSION.")
    with ExitStack() as scratch:
        path, pins = _source(downstream, scratch)
        read = binding.Downstream.read(path, path if pins else Path())
        base = Result(
            target=name_of(pins[0]) if pins else downstream,
            rule=RULE,
            status="passed",
            versions=versions_of(pins),
        )
        for name, (root, pins) in [(name, _source(name, scratch)) for name in upstreams]:
            upstream = binding.upstream_in(root, read.imports)
            against = replace(base, pins=pins, versions=base.versions | versions_of(pins))
            found = binding.check(read, upstream, against if pins else replace(against, cell=name))
            parts.append((f"{downstream} against {pins[0] if pins else name}", found))
    report = Report(results=tuple(result for _, found in parts for result in found))
    if json_path:  # Save first, since a closed pipe ends the printing.
        report.save(json_path)
    for title, found in parts:
        _show_calls(title, found)
    return report.exit_code


def _source(name: str, scratch: ExitStack) -> tuple[Path, Pins]:
    """Return the path of the code, and its pin if it is a release."""
    if Path(name).exists():
        if Path(name).is_file() and not name.endswith(".py"):
            raise CannotCheck(f"{name} is no Python file. Unpack it, and name the folder.")
        return Path(name), ()
    if "/" in name or name.endswith(".py"):
        raise CannotCheck(f"There is no file or folder {name}.")
    pins = parse_pins([releases.pinned(name)])
    note(f"fetching {pins[0]} ...")
    folder = scratch.enter_context(tempfile.TemporaryDirectory())
    return releases.unpack(pins[0], Path(folder)), pins


def _show_calls(title: str, results: Sequence[Result]) -> None:
    for result in sorted(results, key=lambda result: result.status == "failed"):
        if result.message:
            colour = "yellow" if result.status == "warned" else "red"
            echo(Styled(result.status.upper(), colour, bold=True), f" {result.message}")
    judged = max(result.cases for result in results)
    echo(f"{title}: ", terminal.tally(results), f", in {judged} imports and uses\n")
