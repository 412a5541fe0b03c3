"""What `seqcheck matrix` shows, while it runs and at the end."""

import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from seqcheck import Result
from seqcheck.core.explain import explain
from seqcheck.core.result import Line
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
    assert "Skipped in c2. Not today." in lines
    assert lines[-5:] == [
        "No new failures.",
        "3 cells of 2 targets on cpu.",
        "Page: seqcheck-results/report.html",
        "Report: seqcheck-results/report.json",
        "Logs: seqcheck-results/logs",
    ]
    assert re.findall(r"(?m)^\[(.*)\] (\w+): (\w+)", done.stderr) == [
        ("1 done, 0 running, 2 left", "c2", "skipped"),
        ("1 done, 1 running, 1 left", "c0", "started"),
        ("2 done, 0 running, 1 left", "c0", "as"),
        ("2 done, 1 running, 0 left", "c1", "started"),
        ("3 done, 0 running, 0 left", "c1", "as"),
    ]
    page = Path("seqcheck-results/report.html").read_text()
    assert "<h1>No new failures" in page and page.count('class="tokens"') == 1
    assert "seqcheck replay seqcheck-results/report.json --only 1" in page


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
    assert wanted.search(seen) and b"started" not in seen
