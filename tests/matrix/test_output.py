"""What `seqcheck matrix` shows, while it runs and at the end."""

import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
from processes import wait_for

from seqcheck import Result
from seqcheck.cli import matrix_output
from seqcheck.core.explain import explain
from seqcheck.core.result import Line
from seqcheck.matrix.runner import CellOutcome, CellRunner
from seqcheck.report import console
from tests.matrix.test_matrix import BAD, FINDS, GOOD, write


def test_the_summary_has_each_cell_then_each_finding_once_then_the_files(cli):
    skipped = 'target = "reference"\nlayout = "tp=2"\nexclude = [{ tp = 2, reason = "Not today." }]'
    done = cli("matrix", write(BAD + FINDS, BAD + FINDS, skipped), "--jobs=1")
    lines = [" ".join(re.sub(r"\d+ s$", "TIME", line).split()) for line in done.stdout.splitlines()]
    assert lines[1:5] == [
        "CELL LAYOUT RELEASES VERDICT FOUND TIME",
        "c0 dp=1 installed as expected 1 TIME",
        "c1 dp=1 installed as expected 1 TIME",
        "c2 tp=2 installed skipped",
    ]
    for once in ("token a0 b0", "In cell c0, with container=list.", "Also in cell c1."):
        assert lines.count(once) == 1
    assert {"Skipped in c2. Not today.", "3 cells of 2 targets on cpu."} <= {*lines}
    assert lines[-4:] == [
        "PASSED. No new failures.",
        "Page: seqcheck-results/report.html",
        "Report: seqcheck-results/report.json",
        "Logs: seqcheck-results/logs",
    ]
    assert re.findall(r"(?m)^\[(.*)\] (\w+): (\w+)", done.stderr) == [
        ("1 done, 0 running, 2 left", "c2", "skipped"),
        ("2 done, 0 running, 1 left", "c0", "as"),
        ("3 done, 0 running, 0 left", "c1", "as"),
    ]
    page = Path("seqcheck-results/report.html").read_text()
    assert "<h1>PASSED." in page and page.count('class="tokens"') == 1
    assert "seqcheck replay seqcheck-results/report.json --only 1" in page


def wordy_results(planned):
    """Return more findings, refusals, stand-ins and gaps than a real cell has."""
    cell = planned.cell
    base = replace(
        cell.result("passed", ""),
        cell=cell.name,
        cases=1,
        stand_ins=(f"a stand-in of {cell.name}",),
        unclassified=(f"a_new_field_of_{cell.target}",),
        unvaried=("bf16", "model_type", cell.name),
    )
    known = replace(base, status="failed", known=True, message=f"In {cell.name}" + "\nframe" * 9)
    return [
        base,
        *(replace(known, rule=f"a-rule-that-broke-{n}") for n in range(9)),
        replace(base, status="skipped", trigger={"packing": True}, message=f"Refused {cell.name}"),
        replace(base, rule=cell.name, status="inconclusive", message=f"Try {cell.name}. " * 5),
    ]


@pytest.mark.parametrize("is_expected", [True, False])
def test_the_built_in_matrix_prints_at_most_80_lines_unless_a_cell_surprises(
    cli, monkeypatch, is_expected
):
    failure = Result(target="t", rule="pure", status="failed", message="line\n" * 90)

    def run(_, cells):
        yield CellOutcome(cells[0], wordy_results(cells[0]) + [failure] * (not is_expected), 9.0)
        yield from (CellOutcome(each, wordy_results(each), 100.0) for each in cells[1:])

    monkeypatch.setattr(CellRunner, "run", run)
    monkeypatch.setenv("COLUMNS", "100")
    done = cli("matrix")
    lines = done.output.splitlines()
    if is_expected:
        # A log also gets a line after each pause, and `make` prints its command.
        pauses = [min(console.QUIET_SECONDS * 2**n, matrix_output.LONGEST_PAUSE) for n in range(8)]
        assert sum(pauses) > 15 * 60
        assert len(lines) + len(pauses) + 1 <= 80, done.output
        rows = done.stdout.split("\n\n")[0].splitlines()[2:]
        assert all("as expected" in row for row in rows), "Each cell has one line."
        assert lines[-4] == "PASSED. No new failures."
    else:
        assert "reference: UNEXPECTED" in lines[0] and lines.count("  line") == 89
        assert lines[-4] == "FAILED. Found 1 failure."


def test_a_log_gets_one_line_after_a_pause_however_many_cells_run(capsys, monkeypatch):
    monkeypatch.setattr(console, "QUIET_SECONDS", 0.01)
    progress = matrix_output.CellProgress(30)
    for number in range(16):
        progress.step(f"c{number}", "searching", 1, 9)
    said = []
    with progress.live():
        wait_for(lambda: said.extend(capsys.readouterr().err.splitlines()) or said, 10)
    assert all(line.startswith("[0 done, 16 running, 14 left] c0, c1 and 14 more") for line in said)


def test_long_names_and_messages_fit_100_columns_and_lose_nothing(cli):
    Path("mine.py").write_text("def collate(rows):\n    raise ValueError('~' * 150 + ' word' * 30)")
    cell = 'target = "mine.py:collate"\nmax_examples = 2\nsettings.container = "list"'
    Path("m.toml").write_text(f'[[cell]]\nname = "{"@" * 130}"\n{cell}')
    shown = cli("matrix", "m.toml").stdout
    table, finding = shown.split("\n\n")[:2]
    assert max(map(len, shown.splitlines())) <= 100
    assert (table.count("@"), "UNEXPECTED" in table) == (130, True)
    assert finding.count("~") >= 150 and finding.count("word") >= 30


def test_a_wide_token_table_goes_on_below_with_its_mark_in_place():
    tokens = Line(label="token", cells=tuple(f"a{n}" for n in range(30)), marks=(25,))
    result = Result(target="t", rule="pure", status="failed", table=(tokens,))
    *_, last, marks = lines = explain(result, width=100).splitlines()
    assert max(map(len, lines)) <= 100
    assert re.findall(r"a\d+", "".join(lines)) == list(tokens.cells)
    assert last[marks.index("^") :].startswith("a25")


def test_a_terminal_shows_the_running_cell_under_the_counts(cli):
    Path("mine.py").write_text("import time\ndef collate(rows):\n    time.sleep(60)")
    write(GOOD, 'target = "mine.py:collate"\nsettings.container = "list"', GOOD)
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "seqcheck", "matrix", "m.toml", "--jobs=1"]
    wanted = re.compile(rb"1 done, 1 running, 1 left [^\n]*1/3[^\n]*\n  c1: ")
    with subprocess.Popen(command, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        seen = b""
        with suppress(OSError):
            while not wanted.search(seen) and (more := os.read(ours, 4096)):
                seen += more
        process.terminate()
    os.close(ours)
    assert wanted.search(seen)
