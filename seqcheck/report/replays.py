"""A report's findings by number, and the commands that rerun them."""

import shlex

from seqcheck.core.report import Report
from seqcheck.core.result import COMMAND, Result
from seqcheck.targets import catalogue


def numbered(report: Report) -> dict[int, Result]:
    """Return the findings by number, counted from 1 in the order of the file."""
    return dict(enumerate((result for result in report.results if result.is_finding), start=1))


def code_settings(result: Result) -> list[str]:
    """Return the names of a result's settings that name code to import."""
    built_in = catalogue.built_ins().get(result.target)
    return [name for name in built_in.code_settings if name in result.settings] if built_in else []


def replay_command(path: object, finding: Result, *flags: str) -> str:
    """Return the command that replays a report's finding where it was found."""
    words = ["seqcheck", "replay", str(path), *flags]
    if finding.kind == COMMAND:
        words += ["--command", finding.definition]
    elif ":" in finding.target:
        words += ["--target", finding.target]
    if finding.device != "cpu":
        words += ["--device", finding.device]
    for name in code_settings(finding):
        words += ["--set", f"{name}={finding.settings[name]}"]
    for pin in finding.pins:
        words += ["--with", pin]
    return shlex.join(words)
