"""`seqcheck calls`."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import click

from seqcheck.cli.common import finishing, json_option
from seqcheck.core.downstream import RULE
from seqcheck.core.errors import CannotCheck
from seqcheck.core.report import Report
from seqcheck.core.result import Result
from seqcheck.environments import releases
from seqcheck.environments.pins import name_of, parse_pins, versions_of
from seqcheck.report import terminal
from seqcheck.report.console import Styled, echo, note


@click.command()
@click.argument("downstream", metavar="FOLDER|PKG==VERSION")
@click.option(
    "--against",
    "upstreams",
    multiple=True,
    required=True,
    metavar="PKG[==VERSION]|FOLDER",
    help="An upstream release or checkout. Each one is checked separately.",
)
@json_option
def calls(downstream: str, upstreams: Sequence[str], json_path: Path | None) -> None:
    """List the imports of an upstream, and the calls into it, that do not bind.

    It reads the source of both, and runs neither.
    """
    # Imported late, so that other commands do not pay for importing griffe.
    from seqcheck.upgrades import binding

    parts: list[tuple[str, list[Result]]] = []
    if "==" not in downstream and not Path(downstream).exists():
        # A mistyped folder must not fetch a stranger's package of that name.
        raise CannotCheck(f"There is no folder {downstream}. Name a release as PKG==VERSION.")
    with ExitStack() as scratch:
        path, pins = _source(downstream, scratch)
        read = binding.Downstream.read(path, path if pins else Path())
        base = Result(
            target=name_of(pins[0]) if pins else downstream,
            rule=RULE,
            status="passed",
            versions=versions_of(pins),
        )
        for name, (root, pins) in [(name, _source(name, scratch)) for name in upstreams]:
            upstream = binding.upstream_in(root, read.imports)
            against = replace(base, pins=pins, versions=base.versions | versions_of(pins))
            found = binding.check(read, upstream, against if pins else replace(against, cell=name))
            parts.append((f"{downstream} against {pins[0] if pins else name}", found))
    results = tuple(result for _, found in parts for result in found)
    with finishing(Report(results=results), json_path):
        for title, found in parts:
            _show(title, found)


def _source(name: str, scratch: ExitStack) -> tuple[Path, tuple[str, ...]]:
    """The path of the code, and its pin if it is a release."""
    if Path(name).exists():
        if Path(name).is_file() and not name.endswith(".py"):
            raise CannotCheck(f"{name} is no Python file. Unpack it, and name the folder.")
        return Path(name), ()
    if "/" in name or name.endswith(".py"):
        raise CannotCheck(f"There is no file or folder {name}.")
    pins = parse_pins([releases.pinned(name)])
    note(f"fetching {pins[0]} ...")
    folder = scratch.enter_context(tempfile.TemporaryDirectory())
    return releases.unpack(pins[0], Path(folder)), pins


def _show(title: str, results: Sequence[Result]) -> None:
    for result in sorted(results, key=lambda result: result.status == "failed"):
        if result.message:
            colour = "yellow" if result.status == "warned" else "red"
            echo(Styled(result.status.upper(), colour, bold=True), f" {result.message}")
    judged = max(result.cases for result in results)
    echo(f"{title}: ", terminal.tally(results), f", in {judged} imports and uses\n")
