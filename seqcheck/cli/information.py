"""`seqcheck list` and `explain`."""

import click

from seqcheck.cli.common import open_session
from seqcheck.core.errors import unknown
from seqcheck.core.result import group_by
from seqcheck.report.console import Styled, echo, table, wrapped
from seqcheck.rules.rule import RULES, all_rules
from seqcheck.targets import catalogue
from seqcheck.targets.driver import Job, versions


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
    """Say what RULE requires, and why. Of a built-in target, say which options are searched."""
    if rule in catalogue.built_ins():
        _explain_target(rule)
        return
    if rule not in RULES:
        raise unknown("rule", rule, RULES)
    found = RULES[rule]
    warns = ", warns" if found.warning else ""
    echo(Styled(rule, bold=True), f"   {found.group} rule{warns}\n")
    echo(click.wrap_text(found.text, width=96, preserve_paragraphs=True))


def _explain_target(name: str) -> None:
    job = Job(target=name, layout=catalogue.built_ins()[name].layouts[0])
    with open_session() as session, session.runner(job) as runner:
        spec = runner.spec
    echo(Styled(name, bold=True), f"   on {job.layout}\n")
    values = [
        (option.name, ", ".join(map(str, choices)))
        for option in spec.options
        if len(choices := dict.fromkeys(option.choices)) > 1
    ]
    table([("SEARCHED", "VALUES, THE DEFAULT FIRST"), *values], fitted=True)
    for reason, fields in group_by(spec.excluded, spec.excluded.get).items():
        echo()
        wrapped(f"Excluded, since {reason}:")
        wrapped(f"  {', '.join(fields)}")
    if spec.unclassified:
        echo()
        wrapped(f"Not classified: {', '.join(spec.unclassified)}")
