"""Results for the terminal: the findings, a tally for each target, and what was not covered."""

from collections.abc import Sequence

from seqcheck.core.explain import explain, grouped, listed, one_line, subject
from seqcheck.core.report import is_unfinished
from seqcheck.core.result import Result, group_by
from seqcheck.report import coverage
from seqcheck.report.console import Styled, Text, echo, wrapped
from seqcheck.report.overview import counts

_COLOURS = {
    "FAILED": "red",
    "ERROR": "red",
    "WARNED": "yellow",
    "STALE": "yellow",
    "KNOWN": "cyan",
    "PASSED": "green",
}


def show_results(results: Sequence[Result], *, everything: bool = False) -> None:
    show_findings(results, everything=everything)
    show_tallies(results)


def show_findings(results: Sequence[Result], *, everything: bool = False) -> None:
    """Print each finding, skip and error. With `everything`, print the passes too."""
    noteworthy = [
        r for r in results if everything or r.stale or r.status not in ("passed", "inconclusive")
    ]
    for first, *others in grouped(r for r in noteworthy if not is_unfinished(r)):
        text = explain(first, others)
        if first.known and not first.stale:
            text = text.splitlines()[0] + (f"\n{one_line(first.reason)}" if first.reason else "")
        show_explained(text)


def show_explained(text: str) -> None:
    """Print a result's explanation, with its first word, the status, in colour."""
    word, rest = text.split(" ", 1)
    echo(Styled(word, _COLOURS.get(word), bold=True), f" {rest}\n")


def tally(results: Sequence[Result]) -> Text:
    """Return the count of each status, in colour."""
    parts: list[Text] = []
    for word, number in counts(results).items():
        parts += [", ", Styled(f"{number} {word}", _COLOURS.get(word.upper()))]
    return parts[1:]


def show_tallies(results: Sequence[Result], *, with_remedies: bool = True) -> None:
    """Print each target's counts, notes and stand-ins, and then what was not covered.

    The remedies name flags of `seqcheck check`, so a command that lacks those leaves them out.
    """
    by_subject = group_by((r for r in results if not is_unfinished(r)), subject)
    earlier: tuple[str, ...] = ()
    for name, group in by_subject.items():
        cases = max(result.cases for result in group)
        echo(f"{one_line(name)}: ", tally(group), f", in {cases} cases" if cases > 1 else "")
        for line in coverage.notes(group):
            wrapped(f"  {line}")
        stand_ins = group[0].stand_ins
        if len(earlier) > 2 and {*earlier} <= {*stand_ins}:
            echo(f"  stand-ins: the {len(earlier)} of the last full list above")
            stand_ins = tuple(each for each in stand_ins if each not in earlier)
        else:
            earlier = stand_ins
        for stand_in in stand_ins:
            echo(f"  stand-in: {one_line(stand_in)}")
    show_coverage(results, with_remedies=with_remedies)


def show_coverage(results: Sequence[Result], *, with_remedies: bool = True) -> None:
    for line in coverage.gap_lines(results, with_remedies=with_remedies):
        wrapped(line)
    if unfinished := [r.cell or r.target for r in results if is_unfinished(r)]:
        wrapped(f"This run is unfinished. There is no verdict on {listed(unfinished)}.")
