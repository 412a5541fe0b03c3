"""A report as GitHub's Markdown, for a pull request or a job summary.

Whatever comes from a report goes in code spans and blocks, where it makes no link, mention or tag.
"""

import re
from collections.abc import Iterable, Sequence

from seqcheck.core.explain import explain, listed, one_line, remark, status_word, subject, visible
from seqcheck.core.result import Result
from seqcheck.report import coverage
from seqcheck.report.overview import Overview, plural, spell_counts

MAX_LENGTH = 60_000
"""GitHub takes no comment of more than 65,536 characters."""
MAX_BLOCK_LENGTH = 6_000
MAX_COLUMNS = 6
MAX_ROWS = 80


def code(text: object) -> str:
    line = one_line(text)[:300]
    if not line.strip():
        return ""
    ticks = _ticks(line, 1)
    space = " " if "`" in line else ""
    return f"{ticks}{space}{line}{space}{ticks}"


def block(text: str, language: str = "text") -> str:
    text = visible(text)
    if len(text) > MAX_BLOCK_LENGTH:
        text = f"{text[:MAX_BLOCK_LENGTH]}\n[{len(text) - MAX_BLOCK_LENGTH:,} more characters]"
    return f"{_ticks(text, 3)}{language}\n{text}\n{_ticks(text, 3)}"


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        # Parsers differ on a backslash before an escaped pipe, so put a space between the two.
        bars = (cell.replace("\\|", "\\ |").replace("|", "\\|") for cell in cells)
        return f"| {' | '.join(bars)} |"

    lines = [line(header), "|---" * len(header) + "|", *map(line, rows[:MAX_ROWS])]
    if len(rows) > MAX_ROWS:
        lines.append(f"\nAnd {plural(len(rows) - MAX_ROWS, 'more row')}.")
    return "\n".join(lines)


def within_limit(parts: Iterable[str]) -> str:
    """The parts that fit, in order. They are whole blocks, so none is left open."""
    kept, room, left_out = [], MAX_LENGTH, 0
    for part in parts:
        if len(part) + 2 <= room:
            kept.append(part)
            room -= len(part) + 2
        else:
            left_out += 1
    if left_out:
        kept.append(f"{plural(left_out, 'more section')} did not fit. See the JSON report.")
    return "\n\n".join(kept) + "\n"


def explained(result: Result, others: Sequence[Result] = ()) -> str:
    return block(explain(result, others))


def summary(shown: Overview) -> str:
    parts = [f"## seqcheck: {shown.verdict}"]
    if shown.results:
        parts += [f"{spell_counts(shown.results)}.", _grid(shown)]
    if gone := [(found, result) for found, result in shown.replayed if found]:
        rows = [
            (code(r.rule), code(subject(found)), code(subject(r)), r.status) for found, r in gone
        ]
        parts.append(table(("Witness of", "Found in", "Gone in", "There it is"), rows))
    for first, *others in shown.findings:
        word = status_word(first)
        body = [explained(first, others)]
        body += [f"- Stand-in: {code(stand_in)}" for stand_in in first.stand_ins]
        if replay := shown.replays.get(id(first)):
            body.append(block(replay, "sh"))
        if word not in ("FAILED", "ERROR"):
            body = ["<details><summary>Details</summary>", *body, "</details>"]
        heading = (
            f"### {word.capitalize()}{remark(first)}: {code(first.rule)} in {code(subject(first))}"
        )
        parts.append("\n\n".join([heading, *body]))
    if shown.skips:
        skips = (f"- {code(listed(at))}. {code(reason)}" for reason, at in shown.skips.items())
        parts.append("### Skipped\n\n" + "\n".join(skips))
    if stand_ins := dict.fromkeys(name for result in shown.results for name in result.stand_ins):
        parts.append("### Stand-ins in force\n\n" + "\n".join(f"- {code(s)}" for s in stand_ins))
    return within_limit([*parts, *_not_covered(shown)])


def _not_covered(shown: Overview) -> list[str]:
    lines = coverage.lines(shown)
    return ["### Not covered\n\n" + block("\n".join(lines))] if lines else []


def _grid(shown: Overview) -> str:
    named = [
        (
            f"{code(row.target)} {code(listed(row.cells))}".strip(),
            code(row.releases) or "as installed",
        )
        for row in shown.grid
    ]
    if len(shown.layouts) > MAX_COLUMNS:
        return table(
            ("Target", "Versions", "Layout", "Results"),
            [
                (*names, str(layout), spell_counts(results))
                for names, row in zip(named, shown.grid, strict=True)
                for layout, results in row.by_layout.items()
            ],
        )
    layouts = [str(layout) if layout.world_size > 1 else "One rank" for layout in shown.layouts]
    return table(
        ("Target", "Versions", *layouts),
        [
            (*names, *(spell_counts(row.by_layout.get(layout, ())) for layout in shown.layouts))
            for names, row in zip(named, shown.grid, strict=True)
        ],
    )
