"""Rewrites the table in templates.md from the installed TRL. `make templates` runs this."""

from collections import defaultdict
from pathlib import Path

from seqcheck.core.case import Case
from seqcheck.rules.judge import judge
from seqcheck.rules.rule import rules_for
from seqcheck.targets.driver import Job
from seqcheck.targets.transformers.templates import Templates
from seqcheck.trace.run import Run

PAGE = Path(__file__).with_suffix(".md")
MARK = "<!-- `make templates` writes all that follows. -->\n"
COLUMNS = (
    "record-rendered", "supervision-exact", "prompt-is-prefix", "one-terminator",
    "tokenised-as-whole",
)  # fmt: skip


def cells(driver: Templates, case: Case) -> tuple[str, ...]:
    seen = driver.observe(case)
    if seen.crash:
        return ("not run",) * len(COLUMNS) + ("all",)
    verdicts = judge(Run(case, [seen]), rules_for(driver.spec))
    causes = (
        sorted(v.cause if v.warning else f"**{v.cause}**" for v in verdicts.get(rule, ()))
        for rule in COLUMNS
    )
    raising = [case.examples[index] for index in seen.stopped]
    forms = {"calls" if "call" in s.form else s.form for e in raising for s in e.segments}
    kinds = sorted(forms & {"calls", "parts"}) or ["others"]
    return *(", ".join(each) or "ok" for each in causes), ", ".join(kinds) if raising else "-"


def table(driver: Templates) -> str:
    alike, cases = defaultdict(list), driver.spec.inputs.cases
    for case in cases:
        alike[cells(driver, case)].append(str(case.options["template"]))
    versions = driver.spec.versions
    lines = [
        f"trl {versions['trl']} ships {len(cases)} templates. Each was given "
        f"{len(cases[0].examples)} conversations, with transformers {versions['transformers']}.",
        "",
        f"| Template | {' | '.join(f'`{rule}`' for rule in COLUMNS)} | Raises on some with |",
        "|---" * (len(COLUMNS) + 2) + "|",
        *(f"| {', '.join(names)} | {' | '.join(row)} |" for row, names in alike.items()),
    ]
    return "\n".join(lines) + "\n"


def page() -> str:
    prose = PAGE.read_text().partition(MARK)[0]
    return f"{prose}{MARK}\n{table(Templates(Job(target='transformers.templates')))}"


if __name__ == "__main__":
    PAGE.write_text(page())
