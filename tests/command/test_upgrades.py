"""Commands in a matrix, and in `compare`, `diff` and `bisect`."""

import sys
from pathlib import Path

import pytest
from verdicts import ROOT

from seqcheck import Report, Result

TRAIN = """
import json, sys, torch, toypack
rows = [[int(w[1:-1]) for w in json.loads(x)["text"].split()] + [1] for x in open(sys.argv[1])]
model = torch.nn.Sequential(torch.nn.Embedding(999, 32), torch.nn.Linear(32, 999))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for start in range(0, len(rows), 10):
    chosen = rows[start : start + 10]
    labels = torch.tensor([t for row in chosen for t in toypack.masked(row)])
    logits = model(torch.tensor([[t for row in chosen for t in row]]))[0]
    torch.nn.functional.cross_entropy(logits[:-1], labels[1:]).backward()
    optimizer.step()
    optimizer.zero_grad()
"""
COMMAND = f"{sys.executable} train.py {{data}}"
CELLS = f"""
[[cell]]
name = "toy"
command = ["{sys.executable}", "train.py", "{{data}}"]
settings = {{ format = "text" }}
versions = {{ toypack = ["1.1", "1.2"] }}
finds = [{{ rule = "no-cross-document-target", on = "toypack==1.2" }}]
passes = ["no-cross-document-target"]
"""


@pytest.mark.long
def test_a_command_runs_on_each_release_in_its_files_folder(cli, toy):
    Path("job").mkdir()
    Path("job/train.py").write_text(TRAIN)
    Path("job/my.toml").write_text(CELLS)
    done = cli("matrix", "job/my.toml", "--jobs", 1)
    assert done.exit_code == 0, done.output
    found = [r for r in Report.load("seqcheck-results/report.json").results if r.is_finding]
    assert [(r.cell, r.known) for r in found] == [("toy[toypack=1.2.0]", True)]
    Path("job/train.py").write_text(TRAIN.replace("toypack.masked(row)", "row"))
    assert cli("matrix", "job/my.toml", "--jobs", 1, "--resume").exit_code == 1


@pytest.mark.long
def test_compare_diff_and_bisect_take_a_command(cli, toy):
    Path("train.py").write_text(TRAIN)
    sides = ("--old", "toypack==1.1", "--new", "toypack==1.3", "--out", ".")
    done = cli("compare", "--command", COMMAND, "--set", "format=text", *sides)
    assert (done.exit_code, "BROKE" in done.output) == (1, True), done.output
    back = cli("diff", "new.json", "old.json")
    # A fix also changes what is trained, and that exits 1.
    assert (back.exit_code, "FIXED" in back.output, "BROKE" in back.output) == (1, True, False)
    ends = ("--package", "toypack", "--good", "1.1", "--bad", "1.3")
    assert (
        "It appears in toypack 1.2."
        in cli("bisect", "new.json", "--command", COMMAND, *ends).output
    )


@pytest.mark.parametrize(
    "words", [["replay"], ["script"], ["bisect", "--package", "trl", "--good", "1", "--bad", "2"]]
)
def test_a_command_in_a_report_is_never_run(cli, words):
    stored = {"kind": "command", "definition": "touch ran", "cause": "crosses"}
    result = Result(target="touch ran", rule="no-cross-document-target", status="failed", **stored)
    Report(results=(result,)).save("run.json")
    done = cli(*words, "run.json")
    assert (done.exit_code, Path("ran").exists()) == (2, False)
    assert "a report alone never makes seqcheck run one" in done.output


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ('command = ["true"]\nlayout = "dp=2"', "Remove `layout`"),
        ('command = ["true"]\ntarget = "reference"', "either a target, a command"),
        ('command = ["true"]\nsettings = { format = "csv" }', "Cannot set format=csv"),
        ('target = "reference"\nsteps = 2', "Remove `steps`"),
    ],
)
def test_a_bad_command_cell_is_refused(cli, keys, message):
    Path("my.toml").write_text(f'[[cell]]\nname = "a"\n{keys}')
    done = cli("matrix", "my.toml", "--list")
    assert (done.exit_code, message in done.output) == (2, True), done.output


def test_building_gives_a_command_the_environment_that_it_runs_in(cli, toy):
    Path("m.toml").write_text('[[cell]]\nname = "a"\ncommand = ["true"]\npins = ["toypack==1.0"]')
    assert "installing toypack" in cli("matrix", "m.toml", "--build").output
    assert "installing" not in cli("run", "--with=toypack==1.0", "--", "true").output


@pytest.mark.long
def test_trl_sft_fails_two_released_faults_and_passes_their_fixes(cli):
    done = cli("matrix", ROOT / "matrix/commands.toml")
    assert done.exit_code == 0, done.output
