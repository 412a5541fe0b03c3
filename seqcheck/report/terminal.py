"""Results for the terminal: the findings, the tallies, what was not covered, and the verdict."""

from collections.abc import Sequence

from seqcheck.core.explain import explain, grouped, one_line, plural, subject
from seqcheck.core.report import Report, is_unfinished
from seqcheck.core.result import NOT_JUDGED, Result, group_by
from seqcheck.report import coverage
from seqcheck.report.console import Styled, Text, echo, wrapped
from seqcheck.report.overview import counts
from seqcheck.report.verdict import verdict_of

MOST_GAPS = 5
_COLOURS = {
    "FAILED": "red",
    "ERROR": "red",
    "WARNED": "yellow",
    "STALE": "yellow",
    "KNOWN": "cyan",
    "PASSED": "green",
}


def show_report(
    report: Report, *, everything: bool = False, every_gap: bool = False, hint: str = ""
) -> None:
    """Print a report, down to its verdict. `hint` says what to do with its findings."""
    show_findings(report.results, everything=everything)
    show_tallies(report.results)
    if hint:
        echo(one_line(hint))
    show_gaps(report, None if every_gap else "in `seqcheck report` of a --json FILE")
    show_verdict(report)


def show_findings(results: Sequence[Result], *, everything: bool = False) -> None:
    """Print each finding, skip and error. With `everything`, print the passes too."""
    noteworthy = [
        r for r in results if everything or r.stale or r.status not in ("passed", "inconclusive")
    ]
    for first, *others in grouped(
        r for r in noteworthy if not (is_unfinished(r) or coverage.is_gap(r))
    ):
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


def show_tallies(results: Sequence[Result]) -> None:
    """Print each target's counts, notes and stand-ins."""
    by_subject = group_by((r for r in results if not is_unfinished(r)), subject)
    earlier: tuple[str, ...] = ()
    for name, group in by_subject.items():
        cases = max(result.cases for result in group)
        echo(f"{one_line(name)}: ", tally(group), f", in {cases} cases" if cases > 1 else "")
        for line in coverage.notes(group):
            wrapped(f"  {line}")
        stand_ins = tuple(dict.fromkeys(each for result in group for each in result.stand_ins))
        if len(earlier) > 2 and {*earlier} <= {*stand_ins}:
            echo(f"  stand-ins: the {len(earlier)} of the last full list above")
            stand_ins = tuple(each for each in stand_ins if each not in earlier)
        else:
            earlier = stand_ins
        for stand_in in stand_ins:
            echo(f"  stand-in: {one_line(stand_in)}")


def show_gaps(report: Report, elsewhere: str | None, *, of_matrix: bool = False) -> None:
    """Print what was not covered: the worst few if the rest is `elsewhere`, or else all of it.

    A matrix's file has chosen its settings, so those that it left untried are only counted.
    """
    gaps = coverage.gaps(report)
    lines = []
    if elsewhere is None:
        for gap in gaps:
            lines += [f"  - {gap.line()}", *(f"      {detail}" for detail in gap.details)]
    else:
        worst = [gap for gap in gaps if not (of_matrix and gap.is_untried_setting)]
        if len(gaps) > MOST_GAPS:
            # The reason why a link was not judged is given nowhere else.
            needed = sum(gap.kind in (coverage.UNFINISHED, NOT_JUDGED) for gap in gaps)
            worst = worst[: max(MOST_GAPS - 1, needed)]
        lines = [f"  - {gap.line(most=5)}" for gap in worst]
        if rest := len(gaps) - len(worst):
            counted = (
                f"And {rest} more" if worst else f"{plural(rest, 'gap')} in the settings tried"
            )
            lines.append(f"  - {counted}, {elsewhere}.")
    if lines:
        echo("Not covered:")
    write = wrapped if of_matrix else echo
    for line in lines:
        write(one_line(line))


def show_verdict(report: Report, *, err: bool = False) -> None:
    verdict = verdict_of(report)
    word = Styled(f"{verdict.word}.", _COLOURS[verdict.status.upper()], bold=True)
    echo(word, f" {verdict.sentence}", err=err)
