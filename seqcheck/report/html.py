"""A report as one HTML page, which loads nothing and runs no script."""

import re
from typing import Any

from jinja2 import Environment, PackageLoader
from markupsafe import Markup

from seqcheck.core import downstream, explain
from seqcheck.core.options import spell
from seqcheck.core.result import Result
from seqcheck.core.version import __version__
from seqcheck.report import coverage, overview
from seqcheck.report.overview import Overview

COLOURS = 6
_TOKEN = re.compile(r"([a-z]{1,3})\d+[+-]?")


def page(shown: Overview) -> str:
    templates = Environment(
        loader=PackageLoader("seqcheck.report"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_as_text,
    )
    templates.globals.update(
        colours=COLOURS,
        counts=overview.counts,
        describe=explain.describe,
        listed=overview.listed,
        plural=overview.plural,
        records=explain.records,
        releases=explain.releases,
        remark=explain.remark,
        spell=spell,
        status=_status,
        token_class=_token_class,
    )
    anchors = {id(r): n for n, group in enumerate(shown.findings, start=1) for r in group}

    def anchor(results: list[Result], word: str) -> int:
        """The number of the first finding among those of the results that have this status."""
        numbers = (anchors.get(id(r), 0) for r in results if _status(r) == word)
        return min(filter(None, numbers), default=0)

    return templates.get_template("report.html").render(
        shown=shown,
        anchor=anchor,
        gaps=coverage.gaps(shown.results),
        remedies=coverage.remedies(shown.results),
        stand_ins=_stand_ins(shown),
        replay=lambda result: shown.replays.get(id(result)),
        has_input=lambda result: result.witness and result.rule != downstream.RULE,
        version=__version__,
    )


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
    if cell in ("eos", "bos", "user", "asst", "image") or cell.startswith("#"):
        return "token special"
    return "token pad" if cell == "pad" else "value"
