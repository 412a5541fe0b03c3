"""Files that earlier releases wrote, or ran, mean the same today. Never regenerate them."""

import json
import os
import shutil
import sys

import pytest
from verdicts import ROOT

from seqcheck import Report

RELEASED = ROOT / "tests/data/release-0.1.0"
WITH_COMMANDS = ROOT / "tests/data/release-6b1902e"
STORED = Report.load(RELEASED / "report.json")
FINDINGS = [result for result in STORED.results if result.is_finding]
TARGETS = list(dict.fromkeys(result.target for result in FINDINGS))


@pytest.fixture(autouse=True)
def copies(tmp_path):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)


def contains(now, then):
    """A later release may add keys. It may not lose or change one."""
    if isinstance(then, dict):
        return all(key in now and contains(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(contains, now, then))
    return now == then


def same_content(path, name):
    return contains(json.loads(path.read_text()), json.loads((RELEASED / name).read_text()))


def test_the_report_opens_whole(tmp_path):
    STORED.save(tmp_path / "again.json")
    assert same_content(tmp_path / "again.json", "report.json")


def test_the_known_findings_open_whole(cli, tmp_path):
    done = cli("accept", "report.json", "--known", "known.json", "--reason", "Again.")
    assert "0 added, 0 stale" in done.output
    assert same_content(tmp_path / "known.json", "known.json")


@pytest.mark.parametrize("target", TARGETS)
def test_each_witness_shows_the_same_fault_at_the_same_token(cli, target):
    stored = [result for result in FINDINGS if result.target == target]
    Report(results=tuple(stored)).save("one.json")
    cli("replay", "one.json", "--target", target, "--json", "again.json")
    then, now = (
        [
            (r.rule, r.status, r.cause, r.witness, r.message.splitlines()[0], r.table)
            for r in results
        ]
        for results in (stored, Report.load("again.json").results)
    )
    assert now == then


@pytest.mark.parametrize("targets", [TARGETS[:2], pytest.param(TARGETS, marks=pytest.mark.long)])
def test_known_findings_are_still_known(cli, targets):
    done = cli("check", *targets, "--known", "known.json", "--max-examples", 20, "--json", "r.json")
    found = [result for result in Report.load("r.json").results if result.is_finding]
    assert done.exit_code == 0, done.output
    assert {(r.target, r.rule, r.known) for r in found} == {
        (r.target, r.rule, True) for r in FINDINGS if r.target in targets
    }


def test_the_matrix_file_still_runs_as_it_expects(cli):
    done = cli("matrix", "matrix.toml", "--json", "r.json")
    assert done.exit_code == 0, done.output
    assert len({result.cell for result in Report.load("r.json").results}) == 4


@pytest.mark.parametrize("name", ["run.json", "preflight.json"])
def test_the_reports_of_a_command_and_of_a_preflight_open_whole(cli, tmp_path, name):
    stored = Report.load(WITH_COMMANDS / name)
    stored.save(tmp_path / "again.json")
    then, now = (json.loads(p.read_text()) for p in (WITH_COMMANDS / name, tmp_path / "again.json"))
    assert contains(now, then)
    assert cli("report", WITH_COMMANDS / name, "--html", "r.html").exit_code == stored.exit_code


@pytest.mark.long
def test_a_commands_known_finding_is_still_known_to_its_matrix_file(cli, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    done = cli("matrix", WITH_COMMANDS / "matrix.toml", "--json", "r.json")
    found = [(r.cause, r.known) for r in Report.load("r.json").results if r.is_finding]
    assert (done.exit_code, found) == (0, [("rescaled", True)]), done.output
