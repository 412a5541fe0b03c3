"""A report as one HTML page, which loads nothing and runs no script."""

import re

from jinja2 import Environment, PackageLoader
from markupsafe import Markup

from seqcheck.core import downstream, explain
from seqcheck.core.options import spell
from seqcheck.core.report import Report
from seqcheck.core.result import Result, Status, group_by
from seqcheck.core.version import __version__
from seqcheck.report import coverage, overview
from seqcheck.report.changes import EXPLAINED, Changes
from seqcheck.report.overview import Overview
from seqcheck.report.verdict import Verdict

COLOURS = 6
MARKS = {
    "failed": "\N{MULTIPLICATION X}",
    "error": "?",
    "warned": "!",
    "known": "\N{BLACK CIRCLE}",
    "stale": "\N{WHITE CIRCLE}",
    "passed": "\N{CHECK MARK}",
    "skipped": "\N{EN DASH}",
    "inconclusive": "\N{MIDDLE DOT}",
}
"""The grid's sign for each status, so that it does not rely on colour."""
_TOKEN = re.compile(r"([a-z]{1,3})\d+[+-]?")
_TEMPLATES = Environment(
    loader=PackageLoader("seqcheck.report"),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    finalize=lambda value: value if isinstance(value, Markup) else explain.visible(value),
)


def page_of_changes(changes: Changes) -> str:
    """Return the page of what broke, changed or is to note, under the diff's own verdict."""
    statuses: tuple[Status, ...] = ("passed", "failed", "error")
    word = ("UNCHANGED", "CHANGED", "INCOMPLETE")[changes.exit_code]
    sentence = f"{changes.verdict}. {changes.uncompared}".strip()
    results = tuple(change.result for kind in EXPLAINED for change in changes.of(kind))
    shown = Overview({"the diff": Report(results=results)}, partial=False)
    return page(shown, Verdict(word, sentence, statuses[changes.exit_code]))


def page(shown: Overview, verdict: Verdict | None = None) -> str:
    anchors = {id(r): n for n, group in enumerate(shown.findings, start=1) for r in group}

    def anchor(results: list[Result]) -> int:
        """Return the number of the worst finding among these results, or 0."""
        return min(filter(None, (anchors.get(id(r)) for r in results)), default=0)

    stood_in = coverage.by_target(r for r in shown.results if r.stand_ins)
    return _TEMPLATES.get_template("report.html").render(
        shown=shown,
        verdict=verdict or shown.verdict,
        anchor=anchor,
        gaps=coverage.gaps(shown.merged),
        notes=coverage.all_notes(shown.results),
        stand_ins={
            target: dict.fromkeys(name for result in own for name in result.stand_ins)
            for target, own in stood_in.items()
        },
        explain=explain,
        overview=overview,
        by_cell=lambda results: group_by(results, lambda result: result.cell),
        colours=COLOURS,
        has_input=lambda result: result.witness and result.rule != downstream.RULE,
        marks=MARKS,
        spell=spell,
        token_class=_token_class,
        version=__version__,
    )


def _token_class(cell: str) -> str:
    """Return the CSS classes of a token table's cell. An example's tokens share one colour."""
    if token := _TOKEN.fullmatch(cell):
        return f"token e{(ord(token[1][-1]) - ord('a')) % COLOURS}"
    if cell in ("eos", "bos", "user", "asst", "image", "vision") or cell.startswith("#"):
        return "token special"
    return "token pad" if cell == "pad" else "value"
