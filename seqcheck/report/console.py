"""Writes to the terminal. All text passes through here, so no control character is written raw."""

import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from itertools import zip_longest

import click

from seqcheck.core.explain import one_line, visible, wrap

QUIET_SECONDS = 5.0
"""How long a log may stay silent before it says what is running. It doubles each time."""


@dataclass(frozen=True)
class Styled:
    text: str
    colour: str | None = None
    bold: bool | None = None


Text = str | Styled | Sequence["Text"]


def echo(*text: Text, err: bool = False) -> None:
    click.echo(_render(text), err=err)


def note(text: str) -> None:
    """Print one line on stderr."""
    echo(one_line(text), err=True)


def _render(text: Text) -> str:
    if isinstance(text, str):
        return visible(text)
    if isinstance(text, Styled):
        return click.style(visible(text.text), fg=text.colour, bold=text.bold)
    return "".join(map(_render, text))


def width() -> int:
    """Return the number of columns that text is fitted to."""
    return max(min(shutil.get_terminal_size((100, 0)).columns, 100), 40)


def wrapped(text: str) -> None:
    """Print a paragraph, wrapped to the terminal's width."""
    for line in wrap(one_line(text), width()):
        echo(line)


def table(rows: Sequence[Sequence[str | Styled]], *, fitted: bool = False) -> None:
    """Print rows in columns. With `fitted`, the widest columns wrap until the table fits."""
    styled = [[cell if isinstance(cell, Styled) else Styled(cell) for cell in row] for row in rows]
    # One very long name must not widen every row.
    widths = [
        min(max(len(one_line(cell.text)) for cell in column), 80)
        for column in zip(*styled, strict=True)
    ]
    while fitted and sum(widths) + 2 * (len(widths) - 1) > width():
        widths[widths.index(max(widths))] -= 1
    for row in styled:
        texts = [one_line(cell.text) for cell in row]
        columns = [
            wrap(text, most, hang=0) if fitted else [text]
            for text, most in zip(texts, widths, strict=True)
        ]
        for line in zip_longest(*columns, fillvalue=""):
            cells = (
                (_render(replace(cell, text=text)) if text else "") + " " * (most - len(text))
                for cell, text, most in zip(row, line, widths, strict=True)
            )
            click.echo("  ".join(cells).rstrip())


@dataclass(frozen=True)
class Activity:
    """A step that is under way, with its cases done and in all. The total is 0 if unknown."""

    text: str
    done: int = 0
    total: int = 0
    began: float = field(default_factory=time.monotonic)

    @property
    def count(self) -> str:
        return f"{self.done}/{self.total}" if self.total else ""

    @property
    def seconds(self) -> int:
        return round(time.monotonic() - self.began)


@contextmanager
def progress() -> Iterator[Callable[..., None]]:
    """Yield a function that shows the current step, with its cases done and in all.

    A log also gets a line for each step of unknown length.
    """
    stream = sys.stderr  # The real one: while a target runs, its own output is discarded.
    logged = set()
    current = Activity("starting")

    def update(step: str, done: int = 0, total: int = 0) -> None:
        nonlocal current
        current = Activity(step, done, total, current.began)
        if not (total or step in logged or stream.isatty()):
            logged.add(step)
            click.echo(f"{one_line(step)} ...", stream)

    with live(lambda: [current]):
        yield update


def live(
    steps: Callable[[], Sequence[Activity]], longest_pause: float = 60
) -> AbstractContextManager[object]:
    """Show the steps while the block runs: as bars on a terminal, or now and then in a log."""
    return _bars(steps) if sys.stderr.isatty() else _log(steps, longest_pause)


@contextmanager
def _log(steps: Callable[[], Sequence[Activity]], longest_pause: float) -> Iterator[None]:
    stream = sys.stderr
    ended = threading.Event()

    def break_silences() -> None:
        pause = QUIET_SECONDS
        while not ended.wait(pause):
            for step in steps():
                text = one_line(f"{step.text}: {step.count}" if step.total else step.text)
                click.echo("\n".join(wrap(f"{text}, after {step.seconds} s ...", width())), stream)
            pause = min(2 * pause, longest_pause)

    thread = threading.Thread(target=break_silences, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _bars(steps: Callable[[], Sequence[Activity]]) -> AbstractContextManager[object]:
    from rich import text
    from rich.console import Console
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table

    def draw() -> Table:
        grid = Table.grid(padding=(0, 1))
        for step in steps():
            label = text.Text(one_line(step.text))
            label.truncate(width() - 36, overflow="ellipsis")
            bar = ProgressBar(step.total or None, step.done, width=16)
            grid.add_row(label, bar, step.count, str(timedelta(seconds=step.seconds)))
        return grid

    return Live(console=Console(file=sys.stderr), transient=True, get_renderable=draw)
