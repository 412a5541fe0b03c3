"""`seqcheck report`, `replay`, `accept` and `script`: the commands that use a stored report."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from seqcheck.cli.check import message_of
from seqcheck.cli.common import (
    ReportOnDisk,
    allow_host_option,
    allow_write_option,
    check_outputs,
    code_option,
    command_option,
    deadline_option,
    device_option,
    file_option,
    flag,
    gpus_option,
    html_option,
    json_option,
    launcher_option,
    markdown_option,
    only_option,
    open_session,
    out_option,
    pins_option,
    repeatable,
    target_option,
)
from seqcheck.command.verdicts import SPLIT
from seqcheck.core import files, known_findings
from seqcheck.core.errors import CannotCheck, SetupFailed, Unsupported
from seqcheck.core.explain import one_line, plural
from seqcheck.core.report import Report, unfinished
from seqcheck.core.result import COMMAND, Result
from seqcheck.core.trained import RULE
from seqcheck.environments.pins import Pins
from seqcheck.report import junit, markdown, terminal
from seqcheck.report.changes import heading
from seqcheck.report.console import echo, note
from seqcheck.report.overview import Overview
from seqcheck.report.replays import numbered
from seqcheck.search import demands
from seqcheck.search.replay import jobs_for
from seqcheck.stand_ins.device import REHEARSAL
from seqcheck.upgrades.rerunning import Rerunner


def replayable(
    report: Report, name: Path, only: Sequence[str], *, of_command: bool = False
) -> dict[int, Result]:
    """Return the findings that can be run again, by number.

    They are those with a witness, or with `of_command` those of a command that was run in one
    split. `only` chooses among them by number or by rule.
    """
    everything = numbered(report).items()
    commands = {n: r for n, r in everything if r.kind == COMMAND and r.rule != RULE}
    findings = {n: result for n, result in everything if result.witness and n not in commands}
    if of_command:
        is_varied = any(r.trigger and r.status == "passed" and not r.stale for r in report.results)
        findings = {n: r for n, r in commands.items() if not is_varied and r.rule != SPLIT}
        if not findings:
            raise CannotCheck(f"{name} has no finding of a command without --vary or --versus.")
    elif commands and not findings:
        raise CannotCheck(
            f"{name} is about a command, and a report alone never makes seqcheck run one. "
            "Give it again, to `seqcheck replay` or `seqcheck bisect`, as --command 'COMMAND'."
        )
    elif not findings:
        raise CannotCheck(
            f"{name} has no failed or warned result with a witness, so there is nothing to replay."
        )
    chosen: dict[int, Result] = {}
    for word in only:
        matching = {n: r for n, r in findings.items() if word in (str(n), r.rule)}
        if not matching:
            listed = ", ".join(f"{n} ({result.rule})" for n, result in findings.items())
            raise CannotCheck(f"{name} has no finding {word!r}. It has: {listed}.")
        chosen |= matching
    return dict(sorted(chosen.items())) or findings


def rerunner_for(report: Report, device: str = "cpu", **options: Any) -> Rerunner:
    """Return what runs a report's findings again. A command that was rehearsed is so again."""
    if device == "cpu" and any(result.device == REHEARSAL for result in report.results):
        device = REHEARSAL
    return Rerunner(seed=report.seed, device=device, **options)


@click.command()
@click.argument("reports", type=Path, nargs=-1, required=True, metavar="REPORT.json...")
@html_option
@markdown_option
@file_option("--junit", "junit_path", help="Write JUnit XML here.")
@flag("--partial", help="These are only some of a matrix's shards.")
def report(
    reports: Sequence[Path],
    html_path: Path | None,
    markdown_path: Path | None,
    junit_path: Path | None,
    partial: bool,
) -> int:
    """Merge reports, and write them for people and for CI. With no FILE, print their findings.

    The exit code is that of the merged report.
    """
    from seqcheck.report import html  # Imported late: other commands do not need jinja2.

    paths = (html_path, markdown_path, junit_path)
    check_outputs(paths, *reports)
    loaded = {str(path): Report.load(path).as_stored() for path in reports}
    shown = Overview(loaded, partial=partial)
    for path, render in zip(paths, (html.page, markdown.summary, junit.document), strict=True):
        if path:
            files.write_text(path, render(shown))
            note(f"Wrote {path}")
    if any(paths):  # One of them may be stdout.
        terminal.show_verdict(shown.merged, err=True)
    else:
        terminal.show_report(shown.merged, every_gap=True)
    return shown.merged.exit_code


@click.command()
@click.argument("report", type=Path)
@only_option
@target_option
@command_option("--command", "For a report of `seqcheck run`: its command.")
@allow_write_option
@allow_host_option
@gpus_option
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
    pins: Pins,
    json_path: Path | None,
    **options: Any,
) -> int:
    """Run the witness of each finding in REPORT again, here or on other releases."""
    old = Report.load(report)
    rerunner = rerunner_for(old, **options)
    findings = replayable(old, report, only, of_command=bool(rerunner.command))
    if not rerunner.command:  # It refuses code that was not named.
        jobs_for(list(findings.values()), target, rerunner.code)
    blanks = {
        number: unfinished(r.target, rule=r.rule, layout=r.layout, pins=pins)
        for number, r in findings.items()
    }
    # A replay's own input is replaced only at the end, so that an interruption cannot lose it.
    in_place = json_path and json_path.resolve() == report.resolve()
    output = None if in_place else json_path
    recording = ReportOnDisk(blanks, output, seed=old.seed, strict=old.strict)
    parts = [(None, list(findings))] if rerunner.command else _parts(findings, target)
    opened = open_session(rerunner.deadline, options["device"])
    with recording, recording.shown(everything=True), opened as session:
        for named, numbers in parts:
            try:
                results = rerunner.replay(session, [findings[n] for n in numbers], pins, named)
            except Exception as error:
                if len(parts) == 1:
                    raise
                results = [replace(blanks[n], cause="", message=message_of(error)) for n in numbers]
            for number, result in zip(numbers, results, strict=True):
                strict = old.strict and findings[number].status == "failed"
                recording.add(number, [demands.strictly(result) if strict else result])
    if in_place:
        recording.report.save(report)
    return recording.report.exit_code


def _parts(findings: dict[int, Result], target: str | None) -> list[tuple[str | None, list[int]]]:
    """Group the findings' numbers by target and layout, each with the `--target` that it takes."""
    names = {finding.target for finding in findings.values()}
    own = {name for name in names if ":" in name}
    parts: dict[object, tuple[str | None, list[int]]] = {}
    for number, finding in findings.items():
        # A user's targets stay together: `--target` is matched against all of their names.
        together = finding.target in own and len(own) > 1
        key = None if together else (finding.target, finding.layout)
        named = target if finding.target in own or len(names) == 1 else None
        parts.setdefault(key, (named, []))[1].append(number)
    return list(parts.values())


@click.command()
@click.argument("report", type=Path)
@file_option("--known", required=True, help="The file to create or add to.")
@click.option("--reason", default="", help="Why these findings are acceptable.")
@repeatable("--rule", "rules", metavar="RULE", help="Accept only this rule's findings.")
def accept(report: Path, known: Path, reason: str, rules: Sequence[str]) -> None:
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
    added, removed = known_findings.accept(known, results, reason)
    echo(f"{one_line(known)}: {added} added, {removed} stale removed.")
    if unmet := [r for r in results if r.is_finding and not r.witness and r.kind != COMMAND]:
        echo(
            f"{plural(len(unmet), 'failure')} with no witness cannot be accepted. "
            "Change what is required or expected instead."
        )


@click.command()
@click.argument("report", type=Path, metavar="REPORT.json")
@only_option
@pins_option
@out_option(help="Where the scripts are written. Default: seqcheck-results.")
@deadline_option
def script(report: Path, only: Sequence[str], pins: Pins, out: Path, deadline: float | None) -> int:
    """For each finding in a built-in target, write a script that shows it without seqcheck.

    Each script is run, here or on the releases given with --with, and must fail as the finding
    does. Exits 0 if all do, and 2 otherwise.
    """
    from seqcheck.scripts import making  # Imported late, so that other commands start sooner.

    findings = replayable(Report.load(report), report, only)
    files.check_writable(out / "finding.py")
    shown = 0
    with open_session(deadline) as session:
        for number, finding in findings.items():
            try:
                made = making.make(session, finding, pins)
            except (SetupFailed, Unsupported) as error:
                outcome = f"No script. {error}"
            else:
                path = out / f"finding_{number}_{finding.rule.replace('-', '_')}.py"
                files.write_text(path, made.text)
                session.progress(f"running {path}", 0, 0)
                shows, ending = making.failure_of(made, path)
                shown += shows
                outcome = f"{path} {'shows it' if shows else 'does NOT show it'}. {ending}"
            echo(f"{number}. {heading(finding)}\n   {outcome}")
    return 0 if shown == len(findings) else 2
