"""`seqcheck compare`, `diff`, `bisect` and `calls`: what an upgrade changes."""

import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click
from packaging.version import Version

from seqcheck.cli.check import check, check_each, target_names
from seqcheck.cli.common import (
    allow_host_option,
    allow_write_option,
    check_outputs,
    code_option,
    command_option,
    count_option,
    deadline_option,
    flag,
    gpus_option,
    html_option,
    json_option,
    markdown_option,
    only_option,
    open_session,
    out_option,
    pins_option,
    repeatable,
    replace_earlier,
    target_option,
)
from seqcheck.cli.reports import replayable, rerunner_for
from seqcheck.command import runner, variants
from seqcheck.core import files, known_findings
from seqcheck.core.downstream import RULE
from seqcheck.core.errors import CannotCheck
from seqcheck.core.layout import Layout
from seqcheck.core.report import Report, unfinished
from seqcheck.core.result import Result
from seqcheck.core.trained import RULE as CHANGES
from seqcheck.core.trained import Trained
from seqcheck.environments import releases
from seqcheck.environments.building import environment
from seqcheck.environments.pins import Pins, name_of, parse_pins, versions_of
from seqcheck.report import changes, terminal
from seqcheck.report.console import Styled, echo, note
from seqcheck.search.searching import Request
from seqcheck.search.session import GivenTarget
from seqcheck.upgrades import bisecting, diffing, what_changed
from seqcheck.upgrades.rerunning import Rerunner

_OF_A_SEARCH = (
    "targets", "kind", "settings", "layouts", "launcher", "known", "seed", "max_examples",
    "device", "deadline",
)  # fmt: skip
_OF_A_RERUN = ("command", "steps", "allow_write", "allow_host", "gpus", "device", "deadline")


@click.command()
@click.argument("old", type=Path, metavar="OLD.json")
@click.argument("new", type=Path, metavar="NEW.json")
@flag(
    "--replay",
    help="First run each side's witnesses on the other's releases, for built-in targets.",
)
@markdown_option
@html_option
def diff(
    old: Path, new: Path, replay: bool, markdown_path: Path | None, html_path: Path | None
) -> int:
    """Say what broke between two reports, what is trained otherwise, and what was fixed.

    Exits 1 if something broke or changed, or coverage was lost. A finding counts as fixed only when
    its own witness passes.
    """
    check_outputs([markdown_path, html_path], old, new)
    before = Report.load(old)
    after = Report.load(new)
    if replay:
        with open_session() as session:
            before, after = (
                diffing.with_witnesses_of(session, ours, theirs, diffing.recorded_pins)
                for ours, theirs in ((before, after), (after, before))
            )
    found = _show_diff(before, after, markdown_path, html_path)
    if not replay and (found.of("unconfirmed") or found.of("broke")):
        echo("To run each side's witnesses on the other, add --replay, or use `compare`.")
    return found.exit_code


def _show_diff(
    old: Report, new: Report, markdown_path: Path | None, html_path: Path | None
) -> changes.Changes:
    """Print what changed, and return that. The files are of the reports as they are stored."""
    if markdown_path or html_path:
        stored = diffing.diff(old.as_stored(), new.as_stored())
    if markdown_path:
        files.write_text(markdown_path, changes.as_markdown(stored))
    if html_path:
        from seqcheck.report import html  # Imported late: other commands do not need jinja2.

        files.write_text(html_path, html.page_of_changes(stored))
    found = diffing.diff(old, new)
    changes.show(found)
    return found


@click.command(params=[p for p in check.params if p.name in _OF_A_SEARCH])
@repeatable("--old", metavar="PKG==VERSION", help="A release you use. Default: as installed.")
@repeatable("--new", metavar="PKG[==VERSION]", help="One to move to. Default: the newest.")
@command_option("--command", "In place of targets: a command, as `seqcheck run` takes it.")
@count_option("--steps", help="End that command after N optimizer steps.")
@allow_write_option
@allow_host_option
@gpus_option
@out_option(help="Where old.json and new.json are written. Default: seqcheck-results.")
@markdown_option
@html_option
def compare(
    targets: Sequence[str],
    old: Sequence[str],
    new: Sequence[str],
    out: Path,
    markdown_path: Path | None,
    html_path: Path | None,
    known: Path | None,
    **options: Any,
) -> int:
    """Check each TARGET on two sets of releases, and say what the upgrade changes.

    It replays each side's witnesses on the other, and then prints what `diff` does.
    """
    given = {name: options.pop(name) for name in _OF_A_RERUN}
    request = Request(known=known_findings.load(known), **options)
    rerunner = Rerunner(seed=request.seed, code=request.settings, **given)
    command = rerunner.command
    old_path = out / "old.json"
    new_path = out / "new.json"
    paths = (old_path, new_path)
    check_outputs([*paths, markdown_path, html_path])
    if rerunner.steps and not command:
        raise CannotCheck("--steps is for a command. Give --command.")
    if command and (targets or request.kind or request.layouts or request.launcher):
        raise CannotCheck("--command takes no target, kind, layout or launcher.")
    old_pins = releases.pins_from(old)
    new_pins = releases.pins_from(new)
    if old_pins == new_pins:
        raise CannotCheck(
            "Both sides are the same. Name what changes: --new trl, or --new trl==1.0.0."
        )
    both = replace(request, pins=old_pins + new_pins)
    names = [variants.name_of(command)] if command else target_names(targets, both)
    replace_earlier(paths, *map(unfinished, names))

    def search(pins: Pins, like: Report | None) -> Report:
        if command:
            same = rerunner.run_options(session)
            most = request.max_examples
            return runner.run(
                pins=pins, settings=request.settings, max_examples=most, known=known, **same
            )
        results: list[Result] = []
        trained: list[Trained] = []
        for _, own in check_each(session, names, replace(request, pins=pins), named=bool(targets)):
            results += own
            trained += what_changed.beside_a_search(session, own, like, request.seed)
        return Report(seed=request.seed, results=tuple(results), trained=tuple(trained))

    def with_witnesses_of(ours: Report, theirs: Report, pins: Pins) -> Report:
        if not command:
            return diffing.with_witnesses_of(session, ours, theirs, lambda _: pins, rerunner.code)
        # A finding with no trigger is one of the first run, which both sides have made.
        found = [(r.rule, r.cause, r.trigger) for r in ours.results]
        others = [
            r
            for r in theirs.results
            if r.is_finding and r.witness and r.trigger
            if (r.rule, r.cause, r.trigger) not in found
        ]
        return replace(ours, results=(*ours.results, *rerunner.replay(session, others, pins)))

    with open_session(rerunner.deadline, rerunner.device) as session:
        if not command:
            layout = next(iter(request.layouts), Layout())
            libraries = GivenTarget(names[0]).libraries(layout, request.settings)
            for pins in (old_pins, new_pins):  # Refuse a pin that does not exist before any search.
                environment(pins, libraries, session.announce)
        old_search = _saved(search(old_pins, None), old_path)
        new_search = _saved(search(new_pins, old_search), new_path)
        # The new side comes first, since its worker is still up.
        after = _saved(with_witnesses_of(new_search, old_search, new_pins), new_path)
        before = _saved(with_witnesses_of(old_search, new_search, old_pins), old_path)
    echo(f"Reports: {old_path} and {new_path}")
    return _show_diff(before, after, markdown_path, html_path).exit_code


def _saved(report: Report, path: Path) -> Report:
    report.save(path)
    return report


_version_option = partial(click.option, type=Version, required=True, metavar="VERSION")


@click.command()
@click.argument("report", type=Path, metavar="REPORT.json")
@click.option(
    "--package", required=True, metavar="PKG", help="The package whose releases are tried."
)
@_version_option("--good", help="A release without the finding.")
@_version_option("--bad", help="One with it, earlier or later.")
@only_option
@target_option
@command_option("--command", "For a report of `seqcheck run`: its command.")
@allow_write_option
@allow_host_option
@gpus_option
@code_option
@pins_option
@deadline_option
def bisect(
    report: Path,
    package: str,
    good: Version,
    bad: Version,
    only: Sequence[str],
    target: str | None,
    pins: Pins,
    **options: Any,
) -> None:
    """Name the release of a package in which each finding of REPORT appears, or disappears.

    It also names the release of each change in what is trained. Exits 0 if it names one, and 2 if
    nothing differs between the two releases.
    """
    stored = Report.load(report)
    steps = next((each.stopped_after for each in stored.trained), None)
    rerunner = rerunner_for(stored, steps=steps, **options)
    of_command = bool(rerunner.command)
    # A report of `check` holds nothing of what is trained, and a preflight cannot be run again.
    holds_training = any(of_command != bool(each.case) for each in stored.trained)
    wants_changes = holds_training and not stored.data and (not only or CHANGES in only)
    others = [word for word in only if word != CHANGES or not wants_changes]
    has_findings = any(r.is_finding and r.rule != CHANGES for r in stored.results)
    findings = {}
    if others or not wants_changes or (has_findings and not only):
        findings = replayable(stored, report, others, of_command=of_command)
    package = name_of(parse_pins([f"{package}=={bad}"])[0])
    if good == bad:
        raise CannotCheck(f"--good and --bad are both {good}. Give two different releases.")
    if package in map(name_of, pins):
        raise CannotCheck(f"{package} is what is bisected, so --with cannot pin it.")
    with open_session(rerunner.deadline) as session:
        like = stored if wants_changes else None
        bisection = bisecting.Bisection(session, rerunner, package, pins, target, like)
        histories = bisection.run(findings, good, bad)
    for history in sorted(histories, key=lambda history: history.boundary is not None):
        echo(Styled(f"\n{history.number}. {changes.heading(history.finding)}", bold=True))
        if history.finding.rule == CHANGES:
            echo(f"   {history.finding.message.splitlines()[0]}")
        for line in bisecting.explain(history, package, good, bad):
            echo(f"   {line}")
    if not any(history.boundary for history in histories):
        raise CannotCheck(f"No finding is seen to differ between {package} {good} and {bad}.")


@click.command()
@click.argument("downstream", metavar="FOLDER|PKG==VERSION")
@repeatable(
    "--against",
    "upstreams",
    required=True,
    metavar="PKG[==VERSION]|FOLDER",
    help="An upstream release or checkout. Each one is checked separately.",
)
@json_option
def calls(downstream: str, upstreams: Sequence[str], json_path: Path | None) -> int:
    """List the imports of an upstream, and the calls into it, that do not bind.

    It reads the source of both, and runs neither.
    """
    # Imported late, so that other commands do not pay for importing griffe.
    from seqcheck.upgrades import binding

    parts = []
    if "==" not in downstream and not Path(downstream).exists():
        # A mistyped folder must not fetch a stranger's package of that name.
        raise CannotCheck(f"There is no folder {downstream}. Name a release as PKG==VERSION.")
    # Parsing another project's source may give warnings, such as for an invalid escape.
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        path, pins = _source(downstream, scratch)
        read = binding.Downstream(path, path if pins else Path())
        base = Result(
            target=name_of(pins[0]) if pins else downstream,
            rule=RULE,
            status="passed",
            versions=versions_of(pins),
        )
        for name, (root, pins) in [(name, _source(name, scratch)) for name in upstreams]:
            against = replace(base, pins=pins, versions=base.versions | versions_of(pins))
            found = read.check(root, against if pins else replace(against, cell=name))
            parts.append((f"{downstream} against {pins[0] if pins else name}", found))
    report = Report(results=tuple(result for _, found in parts for result in found))
    if json_path:  # Save first, since a closed pipe ends the printing.
        report.save(json_path)
    for title, found in parts:
        _show_calls(title, found)
    return report.exit_code


def _source(name: str, scratch: str) -> tuple[Path, Pins]:
    """Return the path of the code, and its pin if it is a release."""
    if Path(name).exists():
        if Path(name).is_file() and not name.endswith(".py"):
            raise CannotCheck(f"{name} is no Python file. Unpack it, and name the folder.")
        return Path(name), ()
    if "/" in name or name.endswith(".py"):
        raise CannotCheck(f"There is no file or folder {name}.")
    pins = parse_pins([releases.pinned(name)])
    note(f"fetching {pins[0]} ...")
    return releases.unpack(pins[0], Path(scratch, pins[0])), pins


def _show_calls(title: str, results: Sequence[Result]) -> None:
    for result in sorted(results, key=lambda result: result.status == "failed"):
        if result.message:
            colour = "yellow" if result.status == "warned" else "red"
            echo(Styled(result.status.upper(), colour, bold=True), f" {result.message}")
    judged = max(result.cases for result in results)
    echo(f"{title}: ", terminal.tally(results), f", in {judged} imports and uses\n")
