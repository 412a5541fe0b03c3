"""Time and memory of a report and of a matrix, at a usual size and at ten times that."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import seqcheck

EXAMPLES = Path(__file__).parents[1] / "examples/collators.py"


# A child's peak memory starts at its parent's, so a small process stands between pytest and it.
MEASURE = """
import resource, subprocess, sys
code = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(code, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
"""


def cost(*words, exit_code):
    """CPU seconds of a command with its children, and the peak MB of the largest process."""
    command = [sys.executable, "-c", MEASURE, sys.executable, "-m", "seqcheck", *words]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    code, seconds, megabytes = map(float, done.stdout.split())
    assert code == exit_code, done.stderr
    return seconds, megabytes


def record_growth(benchmark, record, run, size):
    usual, large = run(size), benchmark.pedantic(run, (10 * size,), rounds=1)
    for unit, theirs, ours in zip(("s", "MB"), usual, large, strict=True):
        record("a tenth the size", theirs, ours, 1 / 10, unit=unit)


def test_report(benchmark, record, tmp_path):
    found = seqcheck.check(f"{EXAMPLES}:padding_free").results
    outputs = [f"--{kind}={tmp_path / kind}" for kind in ("html", "markdown", "junit")]

    def run(cells):
        results = (replace(result, cell=f"cell-{n}") for n in range(cells) for result in found)
        seqcheck.Report(results=tuple(results)).save(tmp_path / "report.json")
        return cost("report", tmp_path / "report.json", *outputs, exit_code=1)

    record_growth(benchmark, record, run, 100)


def test_matrix(benchmark, record, tmp_path):
    cell = '[[cell]]\nname = "c{0}"\ntarget = "reference"\nlayout = "dp=1"\nseed = {0}\n'
    cell += 'max_examples = 5\nsettings.container = "list"\n'

    def run(cells):
        (tmp_path / "m.toml").write_text("".join(map(cell.format, range(cells))))
        return cost("matrix", tmp_path / "m.toml", "--out", tmp_path / str(cells), exit_code=0)

    record_growth(benchmark, record, run, 20)
