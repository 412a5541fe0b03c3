"""A report's findings by number, and the commands that rerun them."""

import shlex
from collections.abc import Mapping, Sequence

from seqcheck.command.verdicts import SPLIT
from seqcheck.core.errors import CannotCheck
from seqcheck.core.report import Report
from seqcheck.core.result import COMMAND, Result
from seqcheck.report.overview import Overview
from seqcheck.targets import catalogue


def numbered(report: Report) -> dict[int, Result]:
    """Return the findings by number, counted from 1 in the order of the file."""
    return dict(enumerate((result for result in report.results if result.is_finding), start=1))


def replayable(
    report: Report, name: object, only: Sequence[str] = (), *, of_command: bool = False
) -> dict[int, Result]:
    """Return the findings that can be run again, by number.

    They are those with a witness, or with `of_command` those of a command that was run in one
    split. `only` chooses among them by number or by rule.
    """
    everything = numbered(report).items()
    commands = {n: r for n, r in everything if r.kind == COMMAND}
    findings = {n: result for n, result in everything if result.witness}
    if of_command:
        findings = {n: r for n, r in commands.items() if not r.trigger and r.rule != SPLIT}
        if not findings:
            raise CannotCheck(f"{name} has no finding of a command without --vary or --versus.")
    elif commands and not findings:
        raise CannotCheck(
            f"{name} is about a command, and a report alone never makes seqcheck run one. "
            "Give it again: to `seqcheck run`, or to `seqcheck bisect` as --command 'COMMAND'."
        )
    elif not findings:
        raise CannotCheck(
            f"{name} has no failed or warned result with a witness, so there is nothing to replay."
        )
    for word in only:
        if not any(word in (str(n), result.rule) for n, result in findings.items()):
            listed = ", ".join(f"{n} ({result.rule})" for n, result in findings.items())
            raise CannotCheck(f"{name} has no finding {word!r}. It has: {listed}.")
    return {n: r for n, r in findings.items() if not only or {str(n), r.rule} & {*only}}


def code_settings(result: Result) -> list[str]:
    """Return the names of a result's settings that name code to import."""
    built_in = catalogue.built_ins().get(result.target)
    return [name for name in built_in.code_settings if name in result.settings] if built_in else []


def replay_command(path: str, number: int, result: Result) -> str:
    words = ["seqcheck", "replay", path, "--only", str(number)]
    words += ["--target", result.target] if ":" in result.target else []
    words += ["--device", result.device] if result.device != "cpu" else []
    for name in code_settings(result):
        words += ["--set", f"{name}={result.settings[name]}"]
    return shlex.join(words + [word for pin in result.pins for word in ("--with", pin)])


def overview_of(reports: Mapping[str, Report]) -> Overview:
    replays = {
        id(result): replay_command(path, number, result)
        for path, report in reports.items()
        for number, result in numbered(report).items()
        if result.witness
    }
    return Overview(reports, replays)
