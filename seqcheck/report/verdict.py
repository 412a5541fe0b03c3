"""The lines that open a preflight's report: whether to launch, and what to do first."""

from seqcheck.core.explain import grouped, one_line
from seqcheck.core.report import Report
from seqcheck.core.result import Result
from seqcheck.report.overview import plural

MOST_LISTED = 8


def headline(report: Report) -> tuple[str, str]:
    """Return the verdict in a few words, and the sentence that follows it."""
    statuses = [group[0].status for group in _groups(report)]
    if failed := statuses.count("failed"):
        return "DO NOT LAUNCH", f"Fix {plural(failed, 'failure')}, then run this again."
    if report.exit_code:
        return "NOT CHECKED", "Part of the job could not be run here."
    if warned := statuses.count("warned"):
        return "REVIEW", f"Nothing failed. Read {plural(warned, 'warning')} before you launch."
    return "READY", "Nothing failed or warned. What was not checked is listed below."


def steps(report: Report) -> list[str]:
    """Return the suggested changes, and then each finding in one line, failures first."""
    lines = [
        f"Set {', '.join(f'{name}: {_as_yaml(value)}' for name, value in each.changes.items())} "
        f"to mend {', '.join(each.mends)}."
        for each in (report.data.suggestions if report.data else ())
    ]
    groups = sorted(_groups(report), key=lambda group: group[0].status == "warned")
    for first, *_ in groups[:MOST_LISTED]:
        summary = first.message.partition("\n")[0]
        lines.append(one_line(f"{first.status} in {first.target}: {summary}"))
    if more := groups[MOST_LISTED:]:
        lines.append(f"And {len(more)} more, below.")
    return lines


def _groups(report: Report) -> list[list[Result]]:
    return grouped(r for r in report.results if r.is_finding or r.status == "error")


def _as_yaml(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
