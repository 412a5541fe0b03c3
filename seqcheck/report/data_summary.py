"""Preflight's summary of a dataset, for the terminal. `templates/data.html` is the HTML form."""

import json
import textwrap
from collections.abc import Sequence

from seqcheck.core.data_summary import DataSummary, View
from seqcheck.core.explain import grouped, listed
from seqcheck.core.report import Report
from seqcheck.report import terminal
from seqcheck.report.console import Styled, echo, wrapped

WIDTH = 100
MOST_LISTED = 8
_BAR = 40
_COLOURS = {"trained": "green", "cut": "red", "padding": "bright_black"}


def show(report: Report, data: DataSummary) -> None:
    """Print a preflight's verdict, its data, its findings and what to change.

    The output is long, so it both opens and ends with the verdict.
    """
    _show_verdict(report, data)
    if data.records:
        part = "" if data.seen in (None, data.records) else f"{data.seen:,} of "
        echo(Styled(f"{part}{data.records:,} records from {data.source}", bold=True))
    if data.tokens:
        _show_tokens(data)
        _show_histogram(data)
    show_views(data.views)
    echo()
    terminal.show_findings(report.results)
    for suggestion in data.suggestions:
        echo(Styled("SUGGESTED", "cyan", bold=True), f" for {', '.join(suggestion.mends)}")
        for name, value in suggestion.changes.items():
            echo(f"  {name}: {json.dumps(value)}")
        echo(f"That was checked on {suggestion.checked}.\n")
    echo("Not checked:")
    for line in data.unchecked:
        echo(f"  - {line}")
    echo()
    terminal.show_tallies(report.results)
    terminal.show_gaps(report, None)
    terminal.show_verdict(report)


def _show_verdict(report: Report, data: DataSummary) -> None:
    """Print whether to launch, the suggested changes, a line for each finding, and the notes."""
    groups = grouped(r for r in report.results if r.is_finding or r.status == "error")
    findings = sorted((group[0] for group in groups), key=lambda r: r.status == "warned")
    terminal.show_verdict(report)
    for suggestion in data.suggestions:
        changes = (f"{name}: {json.dumps(value)}" for name, value in suggestion.changes.items())
        wrapped(f"  - Set {', '.join(changes)} to mend {', '.join(suggestion.mends)}.")
    for finding in findings[:MOST_LISTED]:
        summary = finding.message.partition("\n")[0]
        wrapped(f"  - {finding.status} in {finding.target}: {summary}")
    if more := findings[MOST_LISTED:]:
        echo(f"  - And {len(more)} more, below.")
    for note in filter(None, (data.role_shares, *data.notes)):
        wrapped(f"  Note: {note}")
    echo()


def _show_tokens(data: DataSummary) -> None:
    size = len(f"{max(data.tokens, data.padding):,}")
    echo(f"\n  tokens      {data.tokens:>{size},}")
    counts = {"trained on": data.trained, "context": data.context, "cut": data.cut}
    for label, count in counts.items():
        echo(f"  {label:<12}{count:>{size},}  {count / data.tokens:6.1%}")
    if places := data.trained + data.context + data.padding:
        share = f"{data.padding / places:6.1%} of {data.batches:,} batches"
        echo(f"  padding     {data.padding:>{size},}  {share}")
    if largest := data.largest_batch:
        held = f", with records {listed(largest.records)}" if largest.records else ""
        echo(f"  The largest batch is {largest.rows} x {largest.width:,}{held}")


def _show_histogram(data: DataSummary) -> None:
    most = max(bin.sequences for bin in data.lengths)
    size = len(f"{data.lengths[-1].most:,}")
    echo("\n  Tokens in a sequence, before truncation")
    for bin in data.lengths:
        over = data.max_length is not None and bin.most > data.max_length
        bar = Styled("#" * -(-_BAR * bin.sequences // most), "red" if over else None)
        count = f" {bin.sequences:,}" if bin.sequences else "0"
        echo(f"  {bin.least:>{size},} to {bin.most:>{size},}  ", bar, count)
        if bin.most == data.max_length:
            echo("  ", " max_length ".center(2 * size + 6 + _BAR, "-"))


def show_views(views: Sequence[View]) -> None:
    """Print decoded text. Each span has its role beside it, to be read without colour."""
    for view in views:
        echo("\n", Styled(view.title, bold=True))
        weights = [span.weight and f"x {span.weight}  " for span in view.spans]
        for span, weight in zip(view.spans, weights, strict=True):
            margin = f"  {span.role:<8}{span.tokens:>6,}  {weight:<{max(map(len, weights))}}"
            text = _escaped(span.text)
            if span.target is not None:
                text += f"  <- its label is {_escaped(span.target) or 'another token'}"
            for line in textwrap.wrap(text, WIDTH - len(margin), drop_whitespace=False) or [""]:
                echo(margin, Styled(line, _COLOURS.get(span.role)))
                margin = " " * len(margin)


def _escaped(text: str) -> str:
    """Return the text with every unprintable character spelt out, since each may be a token."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
