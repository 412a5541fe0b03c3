"""`seqcheck list` and `explain`."""

import click

from seqcheck.core.errors import unknown
from seqcheck.report.console import Styled, echo, table
from seqcheck.rules.rule import RULES, all_rules
from seqcheck.targets import catalogue
from seqcheck.targets.driver import versions


@click.command("list")
def list_() -> None:
    """List the built-in targets and the rules."""
    rows = [("TARGET", "LIBRARY", "CHECKS")]
    for target in catalogue.built_ins().values():
        missing = catalogue.missing_libraries(target, target.layouts[0])
        found = " ".join(
            f"{name} {version}" for name, version in versions(*target.libraries[:1]).items()
        )
        rows.append((target.name, f"needs {missing[0]}" if missing else found, target.summary))
    table(rows)
    echo()
    rules = [
        (rule.id, rule.group + (" (warns)" if rule.warning else ""), rule.summary)
        for rule in all_rules()
    ]
    table([("RULE", "GROUP", "HOLDS WHEN"), *rules])


@click.command()
@click.argument("rule")
def explain(rule: str) -> None:
    """Say what RULE requires, and why."""
    if rule not in RULES:
        raise unknown("rule", rule, RULES)
    found = RULES[rule]
    warns = ", warns" if found.warning else ""
    echo(Styled(rule, bold=True), f"   {found.group} rule{warns}\n")
    echo(click.wrap_text(found.text, width=96, preserve_paragraphs=True))
