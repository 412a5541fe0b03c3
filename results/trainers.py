"""Writes trainers.md: each link's verdict in each cell of examples/run/trainers/matrix.toml.

It reads the reports that `seqcheck matrix` keeps of finished cells, and runs nothing.
"""

from collections.abc import Sequence
from pathlib import Path

from seqcheck import Report
from seqcheck.core.result import COMMAND, NOT_JUDGED, Result
from seqcheck.matrix import definition
from seqcheck.matrix.definition import Cell
from seqcheck.matrix.store import slug

MATRIX = Path("examples/run/trainers/matrix.toml")
REPORTS = Path("seqcheck-results/trainers/cells")
PAGE = Path(__file__).with_name("trainers.md")
MARK = "<!-- `make hunt` writes all that follows. -->\n"
LINKS = ("records", "targets", "attention", "gradient", "update")
OF_RULES = {
    "records": (
        "dp-partition", "resume-is-suffix", "tokens-conserved", "truncation-per-example",
        "positions-correct", "order-follows-seed", "evaluation-held-out",
    ),
    "attention": ("documents-isolated",),
    "gradient": ("gradient-matches", "split-irrelevant"),
    "update": ("replicas-agree",),
}  # fmt: skip
"""As docs/run.md lists them. Every other rule is about the targets."""
OF_CAUSES = {
    "targets": ("misweighted", "summed", "own weights", "both signs", "other loss"),
    "update": (
        "no gradient", "never moves", "never applied", "rounded away", "thawed", "uphill",
        "schedule spent", "state lost", "applied twice",
    ),
}  # fmt: skip
"""The findings of `gradient-matches` that are about another link than the gradient."""


def link_of(result: Result) -> str:
    if result.cause == NOT_JUDGED:
        return result.link
    by_rule = [link for link, rules in OF_RULES.items() if result.rule in rules]
    by_cause = [link for link, causes in OF_CAUSES.items() if result.cause in causes]
    return [*by_cause, *by_rule, "targets"][0]


def verdict(results: Sequence[Result]) -> str:
    for status, shown in (("failed", "**failed**"), ("warned", "warned")):
        if rules := sorted({f"`{each.rule}`" for each in results if each.status == status}):
            return f"{shown}: {', '.join(rules)}"
    return "not judged" if any(each.cause == NOT_JUDGED for each in results) else "passed"


def cause_of(crash: Result, cell: Cell) -> str:
    """A stored report lacks what the command printed, so prefer the words that the cell expects."""
    expected = [f"`{each.says}`" for each in cell.finds if each.rule == "no-crash"]
    return expected[0] if expected else " ".join(crash.message.splitlines()[:2]).rstrip(":.")


def entries(cell: Cell) -> list[str]:
    """Return the layout that the cell's ranks were found to have, and each link's verdict."""
    file = REPORTS / f"{slug(cell.name)}.json"
    if not file.exists():
        return ["", *["not run"] * len(LINKS)]
    stored = Report.load(file).results
    for each in stored:
        if each.rule == "no-crash" and each.status in ("error", "failed"):
            return ["", f"did not start: {cause_of(each, cell)}", *[""] * (len(LINKS) - 1)]
    results = [each for each in stored if each.kind == COMMAND]  # The rest are unmet expectations.
    by_link = ([each for each in results if link_of(each) == link] for link in LINKS)
    return [str(results[0].layout), *map(verdict, by_link)]


if __name__ == "__main__":
    rows = [["Trainer", "Layout", "Read as", *map(str.title, LINKS)]]
    rows += [[*cell.name.split("-", 1), *entries(cell)] for cell in definition.load(MATRIX)]
    lines = [f"| {' | '.join(row)} |\n" for row in rows]
    lines.insert(1, "|---" * len(rows[0]) + "|\n")
    PAGE.write_text(f"{PAGE.read_text().partition(MARK)[0]}{MARK}\n{''.join(lines)}")
