"""A run's verdict: the word and the short sentence that every format gives."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from seqcheck.core.explain import grouped, plural
from seqcheck.core.report import Report, is_unfinished
from seqcheck.core.result import NOT_JUDGED, Result, Status

LINKS = ("records", "targets", "attention", "gradient", "update")


@dataclass(frozen=True)
class Verdict:
    word: str
    sentence: str
    """It holds no text from the report, so it needs no escaping."""
    status: Status
    """The status whose colour it has."""

    def __str__(self) -> str:
        return f"{self.word}. {self.sentence}"


def verdict_of(report: Report) -> Verdict:
    said = _of_preflight(report) if report.data else _of_run(report)
    sentences = filter(None, (*said, _not_judged(report.results)))
    return Verdict(report.verdict, " ".join(sentences), report.status)


def _of_preflight(report: Report) -> Iterator[str]:
    if report.status == "failed":
        yield f"Fix {plural(len(grouped(report.failures)), 'failure')}, then run this again."
    elif report.status == "error":
        yield "Part of the job could not be checked here."
    elif report.status == "warned":
        yield f"Read {plural(len(grouped(report.warnings)), 'warning')} before you launch."
    else:
        yield "Nothing failed or warned."
    data = report.data
    if data and data.seen and data.seen < data.records:
        yield f"Only {data.seen:,} of {data.records:,} records were seen."


def _of_run(report: Report) -> Iterator[str]:
    errors = [r for r in report.results if r.status == "error"]
    if report.status == "failed":
        yield f"Found {plural(len(report.failures), 'failure')}."
    elif report.status == "warned":
        yield f"Read {plural(len(report.warnings), 'warning')}."
    elif report.status == "passed":
        has_known = any(r.status == "failed" for r in report.results)
        yield "No new failures." if has_known else "Nothing failed."
    elif not errors:
        yield "Could not check: nothing ran."
    if waiting := list(filter(is_unfinished, errors)):
        noun = "cell" if all(result.cell for result in waiting) else "check"
        yield f"Unfinished: {plural(len(waiting), noun)} with no result."
    if others := [r for r in errors if not (is_unfinished(r) or r.link in LINKS)]:
        yield f"Could not check: {plural(len(others), 'error')}."
    if report.left_out:
        yield f"This is a part of the matrix, without {plural(len(report.left_out), 'cell')}."


def _not_judged(results: Sequence[Result]) -> str:
    """Return the sentence that names the links which were not judged, or an empty string."""
    unjudged = [result for result in results if result.cause == NOT_JUDGED]
    links = links_of(unjudged)
    if not links:
        return ""
    verb = "were" if len(links) > 1 or links[0].endswith("s") else "was"
    names = " and ".join(filter(None, (", ".join(links[:-1]), links[-1])))
    where = ""
    if len({result.place for result in results} - {"data"}) > 1:
        noun = "cell" if all(result.cell for result in unjudged) else "command"
        where = f" in {plural(len({result.place for result in unjudged}), noun)}"
    return f"{names.capitalize()} {verb} not judged{where}."


def links_of(results: Iterable[Result]) -> list[str]:
    """Return the results' links, such as "the gradient", in order from the data to the update."""
    named = {result.link for result in results}
    return [f"the {link}" for link in LINKS if link in named]
