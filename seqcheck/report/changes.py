"""The differences between two reports, for the terminal and as Markdown."""

from dataclasses import dataclass
from typing import Literal

from seqcheck.core.explain import explain, one_line, remark, subject
from seqcheck.core.options import spell
from seqcheck.core.result import Result
from seqcheck.report import markdown
from seqcheck.report.console import Styled, echo
from seqcheck.report.markdown import code

Kind = Literal[
    "broke", "changed", "coverage lost", "to note", "fixed", "still failing", "unconfirmed"
]
MEANINGS: dict[Kind, str] = {
    "broke": "These fail now, and did not before.",
    "changed": "What is trained differs.",
    "coverage lost": "These passed before, and are no longer checked.",
    "to note": "New warnings, known findings and errors.",
    "fixed": "These no longer show on the input that showed them.",
    "still failing": "These show on both sides.",
    "unconfirmed": "These were not found again, but their witnesses were not shown to pass.",
}
_ALWAYS_COUNTED = ("broke", "coverage lost", "fixed", "still failing")
EXPLAINED: tuple[Kind, ...] = ("broke", "changed", "to note")
_COLOURS = {"broke": "red", "changed": "red", "coverage lost": "red", "fixed": "green"}


@dataclass(frozen=True)
class Change:
    kind: Kind
    result: Result
    note: str = ""


@dataclass(frozen=True)
class Changes:
    changes: list[Change]
    versions: dict[str, tuple[str, str]]
    """The packages whose releases differ, with the old and the new."""
    checked: bool
    """The new report holds no error, and something in it ran."""
    unfinished: list[str]
    """The sides, "old" and "new", whose runs did not finish."""
    uncompared: str = ""
    """Why what is trained was not compared."""

    def of(self, kind: Kind) -> list[Change]:
        return [change for change in self.changes if change.kind == kind]

    @property
    def exit_code(self) -> int:
        if self.of("broke") or self.of("changed") or self.of("coverage lost"):
            return 1
        return 0 if self.checked and not self.unfinished else 2

    @property
    def verdict(self) -> str:
        shown = [kind for kind in MEANINGS if kind in _ALWAYS_COUNTED or self.of(kind)]
        tally = ", ".join(f"{len(self.of(kind))} {kind}" for kind in shown)
        parts = [*(f"the {side} run is unfinished" for side in self.unfinished), tally]
        if self.exit_code == 2 and not self.unfinished:
            parts.append("the new side could not be checked")
        return "; ".join(parts)


def heading(result: Result) -> str:
    """Return one line that names a finding: its rule, its target and its options."""
    when = spell(result.settings | result.trigger)
    named = f"{result.rule}{remark(result)}   {subject(result)}"
    return one_line(f"{named}   when {when}" if when else named)


def show(changes: Changes) -> None:
    """Print the changes and the verdict. The worst come last, where a terminal still shows them."""
    moved = [f"{name} {old} -> {new}" for name, (old, new) in changes.versions.items()]
    echo(f"Versions that differ: {', '.join(moved) or 'none'}\n")
    for kind in filter(changes.of, reversed(MEANINGS)):
        found = changes.of(kind)
        title = f"{kind.upper()} ({len(found)})   {MEANINGS[kind]}"
        echo(Styled(title, _COLOURS.get(kind), bold=True))
        for change in found:
            if kind in EXPLAINED:
                echo(f"{explain(change.result)}\n{change.note}".strip(), "\n")
            else:
                echo(f"  {heading(change.result)}\n    {change.note}".rstrip())
        if kind not in EXPLAINED:
            echo()
    if changes.uncompared:
        echo(changes.uncompared)
    echo(Styled(f"{changes.verdict}.", bold=True))


def as_markdown(changes: Changes) -> str:
    parts = [f"## seqcheck: {changes.verdict}"]
    moved = [(code(name), code(old), code(new)) for name, (old, new) in changes.versions.items()]
    parts.append(
        markdown.table(("Package", "Old", "New"), moved) if moved else "No version differs."
    )
    for kind in filter(changes.of, MEANINGS):
        found = changes.of(kind)
        rows = [
            (
                code(c.result.rule) + remark(c.result),
                code(subject(c.result)),
                code(spell(c.result.settings | c.result.trigger)),
                code(c.note or c.result.message.partition("\n")[0]),
            )
            for c in found
        ]
        parts.append(f"### {kind.capitalize()}\n\n{MEANINGS[kind]}")
        parts.append(markdown.table(("Rule", "Target", "When", "Note"), rows))
        if kind in EXPLAINED:
            parts += [markdown.block(explain(change.result)) for change in found]
    return markdown.within_limit([*parts, *filter(None, [changes.uncompared])])
