"""A report as GitHub's Markdown, for a pull request or a job summary.

Whatever comes from a report goes in code spans and blocks, where it makes no link, mention or tag.
"""

import re
from collections.abc import Iterable, Sequence

from seqcheck.core.explain import (
    explain,
    listed,
    one_line,
    plural,
    remark,
    status_word,
    subject,
    visible,
)
from seqcheck.report import coverage
from seqcheck.report.overview import Overview, spell_counts

MAX_LENGTH = 60_000
"""GitHub takes no comment of more than 65,536 characters."""
MAX_BLOCK_LENGTH = 6_000
MAX_COLUMNS = 6
MAX_ROWS = 80


def code(text: object) -> str:
    """Return the text as a code span, on one line."""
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
    """Return a run of backticks that is longer than any in the text."""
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
    """Join the parts that fit in a comment. Each is kept whole, so no code block is left open."""
    kept = []
    room = MAX_LENGTH
    left_out = 0
    for part in parts:
        if len(part) + 2 <= room:
            kept.append(part)
            room -= len(part) + 2
        else:
            left_out += 1
    if left_out:
        kept.append(f"{plural(left_out, 'more section')} did not fit. See the JSON report.")
    return "\n\n".join(kept) + "\n"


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
        body = [block(explain(first, others))]
        body += [f"- Stand-in: {code(stand_in)}" for stand_in in first.stand_ins]
        if replay := shown.replay(first):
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
    if gaps := coverage.as_text(shown.merged):
        parts.append(f"### Not covered\n\n{block(gaps)}")
    return within_limit(parts)


def _grid(shown: Overview) -> str:
    """Return the table of releases by layouts. With many layouts, each gets a row instead."""
    is_wide = len(shown.layouts) > MAX_COLUMNS
    rows = []
    for row in shown.grid:
        target = f"{code(row.target)} {code(listed(row.cells))}".strip()
        names = [target, code(row.releases) or "as installed"]
        counted = {layout: spell_counts(results) for layout, results in row.by_layout.items()}
        if is_wide:
            rows += [[*names, str(layout), text] for layout, text in counted.items()]
        else:
            rows.append(names + [counted.get(layout, "") for layout in shown.layouts])
    layouts = [str(layout) if layout.world_size > 1 else "One rank" for layout in shown.layouts]
    return table(["Target", "Versions", *(["Layout", "Results"] if is_wide else layouts)], rows)
