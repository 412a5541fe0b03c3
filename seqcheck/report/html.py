"""A report as one HTML page, which loads nothing and runs no script."""

import re
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, Template
from markupsafe import Markup

from seqcheck.core import downstream, explain
from seqcheck.core.options import spell
from seqcheck.core.result import Result
from seqcheck.core.version import __version__
from seqcheck.report import coverage, overview
from seqcheck.report.overview import Overview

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


def page(shown: Overview) -> str:
    anchors = {id(r): n for n, group in enumerate(shown.findings, start=1) for r in group}

    def anchor(results: list[Result]) -> int:
        """The number of the worst finding among these results, or 0."""
        return min(filter(None, (anchors.get(id(r), 0) for r in results)), default=0)

    return _template().render(
        shown=shown,
        anchor=anchor,
        gaps=coverage.gaps(shown.results),
        remedies=coverage.remedies(shown.results),
        notes=coverage.all_notes(shown.results),
        stand_ins=_stand_ins(shown),
        replay=lambda result: shown.replays.get(id(result)),
    )


@cache
def _template() -> Template:
    templates = Environment(
        loader=PackageLoader("seqcheck.report"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_as_text,
    )
    templates.globals.update(
        by_cell=overview.by_cell,
        colours=COLOURS,
        counts=overview.counts,
        describe=explain.describe,
        has_input=lambda result: result.witness and result.rule != downstream.RULE,
        listed=explain.listed,
        marks=MARKS,
        plural=overview.plural,
        records=explain.records,
        releases=explain.releases,
        remark=explain.remark,
        spell=spell,
        spell_counts=overview.spell_counts,
        status=_status,
        token_class=_token_class,
        version=__version__,
    )
    return templates.get_template("report.html")


def _stand_ins(shown: Overview) -> dict[str, dict[str, None]]:
    by_target: dict[str, dict[str, None]] = {}
    for result in shown.results:
        for stand_in in result.stand_ins:
            by_target.setdefault(result.target, {})[stand_in] = None
    return by_target


def _status(result: Result) -> str:
    return explain.status_word(result).lower()


def _as_text(value: Any) -> Any:
    return value if isinstance(value, Markup) else explain.visible(value)


def _token_class(cell: str) -> str:
    """All the tokens of one example have one colour."""
    if token := _TOKEN.fullmatch(cell):
        return f"token e{(ord(token[1][-1]) - ord('a')) % COLOURS}"
    if cell in ("eos", "bos", "user", "asst", "image", "vision") or cell.startswith("#"):
        return "token special"
    return "token pad" if cell == "pad" else "value"
