"""Writes to the terminal. All text passes through here, so no control character is written raw."""

import shutil
import sys
import textwrap
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import click

from seqcheck.core.explain import one_line, visible

QUIET_SECONDS = 5.0
"""How long a log may stay silent before it says what is running. It doubles, up to a minute."""


@dataclass(frozen=True)
class Styled:
    text: str
    colour: str | None = None
    bold: bool | None = None


Text = str | Styled | Sequence["Text"]


def echo(*text: Text, err: bool = False) -> None:
    click.echo(_render(text), err=err)


def note(text: str) -> None:
    """One line on stderr."""
    echo(one_line(text), err=True)


def _render(text: Text, escape: Callable[[str], str] = visible) -> str:
    if isinstance(text, str):
        return escape(text)
    if isinstance(text, Styled):
        return click.style(escape(text.text), fg=text.colour, bold=text.bold)
    return "".join(_render(part, escape) for part in text)


def wrapped(text: str, indent: int = 0) -> None:
    """A paragraph that fits the terminal. Names and flags are not broken."""
    echo(
        textwrap.fill(
            one_line(text),
            min(shutil.get_terminal_size((100, 0)).columns, 100),
            initial_indent=" " * indent,
            subsequent_indent=" " * (indent + 2),
            break_long_words=False,
            break_on_hyphens=False,
        )
    )


def table(rows: Sequence[Sequence[Text]]) -> None:
    lines = [[_render(cell, one_line) for cell in row] for row in rows]
    # One very long name must not widen every row.
    widths = [
        min(max(len(click.unstyle(text)) for text in column), 80)
        for column in zip(*lines, strict=True)
    ]
    for line in lines:
        cells = (
            text + " " * (width - len(click.unstyle(text)))
            for text, width in zip(line, widths, strict=True)
        )
        click.echo("  ".join(cells).rstrip())


@contextmanager
def progress() -> Iterator[Callable[[str, int, int], None]]:
    """A live bar on a terminal. In a log, a line for each slow step and after each long silence."""
    with _bar() if sys.stderr.isatty() else _log() as update:
        yield lambda step, done, total: update(one_line(step), done, total)


@contextmanager
def _log() -> Iterator[Callable[[str, int, int], None]]:
    # Keep the real stderr, since a target's own output is discarded as it runs.
    stream, logged, ended = sys.stderr, set(), threading.Event()
    current, began = "starting", time.monotonic()

    def update(step: str, done: int, total: int) -> None:
        nonlocal current
        current = f"{step}: {done}/{total}" if total else step
        if not total and step not in logged:
            logged.add(step)
            click.echo(f"{step} ...", stream)

    def break_silences() -> None:
        pause = QUIET_SECONDS
        while not ended.wait(pause):
            click.echo(f"{current}, after {time.monotonic() - began:.0f} s ...", stream)
            pause = min(2 * pause, 60)

    thread = threading.Thread(target=break_silences, daemon=True)
    thread.start()
    try:
        yield update
    finally:
        ended.set()
        thread.join()


@contextmanager
def _bar() -> Iterator[Callable[[str, int, int], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    text, count = TextColumn("{task.description}", markup=False), TextColumn("{task.fields[count]}")
    columns = (SpinnerColumn(), text, BarColumn(), count, TimeElapsedColumn())
    with Progress(*columns, console=Console(file=sys.stderr), transient=True) as bar:
        task = bar.add_task("starting", total=None, count="")

        def update(step: str, done: int, total: int) -> None:
            bar.update(
                task,
                description=step,
                completed=done,
                total=total + 1,
                count=f"{done}/{total}" if total else "",
            )

        yield update
