"""Preflight's summary of a dataset, for the terminal. `templates/data.html` is the HTML form."""

import json
import textwrap
from collections.abc import Iterator, Sequence

from seqcheck.core.data_summary import DataSummary, Role, View
from seqcheck.core.explain import one_line, wrap
from seqcheck.core.report import Report
from seqcheck.report import verdict
from seqcheck.report.console import Styled, Text, width

WIDTH = 100
_BAR = 40
_COLOURS: dict[Role, str | None] = {
    "trained": "green",
    "context": None,
    "cut": "red",
    "padding": "bright_black",
}


def opening(report: Report) -> Text:
    """Return the verdict, the steps to take and the notes."""
    word, sentence = verdict.headline(report)
    colour = "red" if report.exit_code else "yellow" if word == "REVIEW" else "green"
    lines = [f"  - {step}" for step in verdict.steps(report)]
    lines += [f"  Note: {one_line(note)}" for note in (report.data.notes if report.data else ())]
    wrapped = [f"{part}\n" for line in lines for part in wrap(line, width())]
    return [Styled(f"{word}.", colour, bold=True), f" {sentence}\n", *wrapped]


def overview(data: DataSummary) -> Text:
    """Return the counts of tokens, the histogram of lengths and the views."""
    if not data.records:
        return ""
    lines: list[Text] = [Styled(f"{data.records:,} records from {data.source}", bold=True)]
    if data.tokens:
        lines += ["", *_tokens(data), "", *_histogram(data)]
    return [*((line, "\n") for line in lines), views(data.views)]


def views(shown: Sequence[View]) -> Text:
    return [(line, "\n") for view in shown for line in ("", *_view(view))]


def advice(data: DataSummary) -> Text:
    """Return the suggested changes, and what was not checked."""
    lines: list[Text] = []
    for suggestion in data.suggestions:
        title = Styled("SUGGESTED", "cyan", bold=True)
        lines.append((title, f" for {', '.join(suggestion.mends)}"))
        lines += [f"  {name}: {json.dumps(value)}" for name, value in suggestion.changes.items()]
        lines += [f"That was checked on {suggestion.checked}.", ""]
    lines.append("Not checked:")
    lines += [f"  - {line}" for line in data.unchecked]
    return [(line, "\n") for line in lines]


def _tokens(data: DataSummary) -> Iterator[str]:
    size = len(f"{max(data.tokens, data.padding):,}")
    yield f"  tokens      {data.tokens:>{size},}"
    for label, count in (
        ("trained on", data.trained),
        ("context", data.context),
        ("cut", data.cut),
    ):
        yield f"  {label:<12}{count:>{size},}  {count / data.tokens:6.1%}"
    if places := data.trained + data.context + data.padding:
        share = f"{data.padding / places:6.1%} of {data.batches:,} batches"
        yield f"  padding     {data.padding:>{size},}  {share}"
    if largest := data.largest_batch:
        records = ", ".join(map(str, largest.records[:8]))
        records += ", ..." if len(largest.records) > 8 else ""
        yield (
            f"  The largest batch is {largest.rows} x {largest.width:,}"
            + (f", with records {records}" if records else "")
        )


def _histogram(data: DataSummary) -> Iterator[Text]:
    most = max(bin.sequences for bin in data.lengths)
    size = len(f"{data.lengths[-1].most:,}")
    yield "  Tokens in a sequence, before truncation"
    for bin in data.lengths:
        over = data.max_length is not None and bin.most > data.max_length
        bar = Styled("#" * -(-_BAR * bin.sequences // most), "red" if over else None)
        count = f" {bin.sequences:,}" if bin.sequences else "0"
        yield f"  {bin.least:>{size},} to {bin.most:>{size},}  ", bar, count
        if bin.most == data.max_length:
            yield "  " + " max_length ".center(2 * size + 6 + _BAR, "-")


def _view(view: View) -> Iterator[Text]:
    """Yield the lines of a view. Each span has its role beside it, to be read without colour."""
    yield Styled(view.title, bold=True)
    weights = [span.weight and f"x {span.weight}  " for span in view.spans]
    for span, weight in zip(view.spans, weights, strict=True):
        margin = f"  {span.role:<8}{span.tokens:>6,}  {weight:<{max(map(len, weights))}}"
        text = _escaped(span.text)
        for line in textwrap.wrap(text, WIDTH - len(margin), drop_whitespace=False) or [""]:
            yield margin, Styled(line, _COLOURS[span.role])
            margin = " " * len(margin)


def _escaped(text: str) -> str:
    """Return the text with every unprintable character spelt out, since each may be a token."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
