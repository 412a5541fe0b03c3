"""Results for the terminal: the findings, a tally for each target, and what was not covered."""

from collections.abc import Sequence

from seqcheck.core.explain import explain, grouped, listed, one_line, subject
from seqcheck.core.report import is_unfinished
from seqcheck.core.result import Result
from seqcheck.report import coverage
from seqcheck.report.console import Styled, Text, echo, progress, wrapped
from seqcheck.report.overview import counts

__all__ = ["progress", "show_coverage", "show_explained", "show_findings", "show_tallies", "tally"]

_COLOURS = {
    "FAILED": "red",
    "ERROR": "red",
    "WARNED": "yellow",
    "STALE": "yellow",
    "KNOWN": "cyan",
    "PASSED": "green",
}


def show_findings(results: Sequence[Result], *, everything: bool = False) -> None:
    noteworthy = [
        r for r in results if everything or r.stale or r.status not in ("passed", "inconclusive")
    ]
    for first, *others in grouped(r for r in noteworthy if not is_unfinished(r)):
        text = explain(first, others)
        if first.known and not first.stale:
            text = text.splitlines()[0] + (f"\n{one_line(first.reason)}" if first.reason else "")
        show_explained(text)


def show_explained(text: str) -> None:
    word, rest = text.split(" ", 1)
    echo(Styled(word, _COLOURS.get(word), bold=True), f" {rest}\n")


def tally(results: Sequence[Result]) -> Text:
    parts: list[Text] = []
    for word, number in counts(results).items():
        parts += [", ", Styled(f"{number} {word}", _COLOURS.get(word.upper()))]
    return parts[1:]


def show_tallies(results: Sequence[Result], *, with_remedies: bool = True) -> None:
    """The remedies are flags of `seqcheck check`."""
    by_subject: dict[str, list[Result]] = {}
    for result in results:
        if not is_unfinished(result):
            by_subject.setdefault(subject(result), []).append(result)
    earlier: tuple[str, ...] = ()
    for name, group in by_subject.items():
        cases = max(result.cases for result in group)
        echo(f"{one_line(name)}: ", tally(group), f", in {cases} cases" if cases > 1 else "")
        for line in coverage.notes(group):
            wrapped(line, indent=2)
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
    for target, kinds in coverage.gaps(results).items():
        wrapped(f"Not covered in {target}:")
        for kind, names in kinds.items():
            wrapped(f"{kind}: {', '.join(names)}", indent=2)
    if with_remedies and (remedies := coverage.remedies(results)):
        echo("To cover more:")
        for gap, how in remedies:
            wrapped(f"{gap}: {how}", indent=2)
    if unfinished := [r.cell or r.target for r in results if is_unfinished(r)]:
        wrapped(f"This run is unfinished. There is no verdict on {listed(unfinished)}.")
