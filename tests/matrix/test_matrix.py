import json
from pathlib import Path

import pytest
from verdicts import ROOT

from seqcheck import Report
from seqcheck.core.explain import explain_all
from seqcheck.matrix import definition
from seqcheck.matrix.cell import run
from seqcheck.matrix.plan import plan
from seqcheck.processes.hardware import Hardware
from seqcheck.search.session import Session

BAD = f'target = "{ROOT}/examples/collators.py:padding_free"\nmax_examples = 20\n'
BAD += 'settings.container = "list"\n'  # Tensor rows would have each worker import torch.
GOOD = BAD.replace("padding_free", "Padded")
FINDS = 'finds = [{ rule = "no-cross-document-target", when = {} }]\n'


def write(*cells):
    Path("m.toml").write_text(
        "".join(f'[[cell]]\nname = "c{i}"\n{cell}\n' for i, cell in enumerate(cells))
    )
    return "m.toml"


def judged(text):
    """Return the report of one cell, which is run without a worker."""
    (planned,) = plan(definition.load(Path(write(text))), Hardware())
    with Session() as session:
        return Report(results=tuple(run(session, planned, None)))


@pytest.mark.parametrize(
    ("text", "code", "says"),
    [
        (GOOD + 'finds = [{ rule = "has-supervision", unless = ["max_length"] }]', 1, "not show"),
        (
            GOOD + 'finds = [{ rule = "has-supervision", unless = ["packing"] }]',
            0,
            "KNOWN has-supervision",
        ),
        (GOOD + 'refuses = "anything"', 1, "expects a refusal"),
        (BAD, 1, "b0 is trained to follow a0"),
        (BAD + 'other_findings = "allow"', 0, "KNOWN no-cross-document-target"),
        (GOOD + FINDS, 1, "expects this finding, and it did not show"),
        (GOOD + 'passes = ["pairs-aligned"]', 1, "expects this rule to pass"),
        (GOOD + "each = [{ max_length = [2, 3] }]", 0, "PASSED length-bounded"),
    ],
)
def test_a_cell_is_held_to_its_expectations(cli, text, code, says):
    report = judged(text)
    assert (report.exit_code, says in explain_all(report.results)) == (code, True)


@pytest.mark.parametrize(
    ("cells", "code", "says"),
    [
        ([BAD + FINDS, GOOD + 'passes = ["length-bounded"]'], 0, "as expected"),
        ([BAD + FINDS, 'replays = "c0"'], 1, "c1: UNEXPECTED"),
        ([GOOD + "settings.nonsense = 1", GOOD], 2, "c1: as expected"),
    ],
)
def test_the_exit_code_is_that_of_all_cells(cli, cells, code, says):
    done = cli("matrix", write(*cells), "--jobs=1")
    assert (done.exit_code, says in done.output) == (code, True)
    results = json.loads(Path("seqcheck-results/report.json").read_text())["results"]
    assert {result["cell"] for result in results} == {f"c{i}" for i in range(len(cells))}


def test_a_cell_that_skips_other_findings_ends_once_it_has_its_own(cli):
    reports = (judged(BAD + FINDS + f'other_findings = "{how}"') for how in ("allow", "skip"))
    allowing, skipping = (
        (report.exit_code, next(r.cases for r in report.results if r.rule == "no-crash"))
        for report in reports
    )
    assert skipping == (0, 1)
    assert allowing[0] == 0 and allowing[1] > 1


def test_a_finding_is_known_only_under_the_settings_that_it_was_accepted_in(cli):
    Path("mine.py").write_text(
        "def collate(rows, kept=None):\n"
        "    from seqcheck.reference import collate_sft\n"
        "    return collate_sft(rows[:kept])"
    )
    cell = 'target = "mine.py:collate"\nmax_examples = 10\nsettings.container = "list"\n'
    assert (
        "In cell c0, with container=list, kept=1."
        in cli("matrix", write(cell + "each = [{ kept = [1] }]")).output
    )
    cli("accept", "seqcheck-results/report.json", "--known=known.json", "--reason=meant")
    check = ("check", "mine.py:collate", "--known=known.json", "--max-examples=20")
    check += ("--set=container=list",)
    assert [cli(*check, f"--set=kept={kept}").exit_code for kept in (1, 2)] == [0, 1]
    assert "KNOWN" not in cli(*check).output


def test_listing_starts_nothing_and_brings_what_a_cell_replays(cli):
    done = cli("matrix", ROOT / "matrix/single-process.toml", "--list", "--only", "dpo-a*-fixed")
    assert [line.split()[0] for line in done.output.splitlines()] == [
        "CELL",
        "dpo-allocation",
        "dpo-allocation-fixed",
    ]
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    ("cell", "says"),
    [
        ('target = "reference"\nlayot = "tp=2"', "cell.0.layot: unknown key"),
        ('target = "referense"', "In cell 'c0' of m.toml: Unknown target"),
        ('target = "reference"\npasses = ["pur"]', "Did you mean 'pure'?"),
        ('replays = "later"', "Unknown earlier cell"),
        ('target = "reference"\nlayout = { tp = [] }', "tp has no values"),
        ("target = reference", "not valid TOML"),
        ("", "either a target"),
        ('target = "reference"\nmax_example = 2', "did you mean 'max_examples'?"),
        ('target = "reference"\npins = "six==1.16.0"', "cell.0.pins: must be a list."),
        ('target = "reference"\nlayout = { dp = 2 }\nexclude = [{ dp = "2" }]', "matches none"),
        ('target = "nowhere.py:collate"', "There is no file nowhere.py"),
        ('target = "reference"\nexclude = [{ tq = 2 }]', "Unknown axis to exclude by 'tq'"),
        ('target = "reference"\nfinds = [{ rule = "pure", on = "<1" }]', "Bad on="),
        ('target = "trl.sft"\naccelerate = "none.yaml"', "Cannot read the Accelerate config"),
    ],
)
def test_a_bad_file_is_refused_before_anything_runs(cli, cell, says):
    done = cli("matrix", write(cell))
    assert (done.exit_code, says in done.output) == (2, True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    original = ROOT / "matrix/single-process.toml"
    (tmp_path / "m.toml").write_text(original.read_text(), encoding, newline="\r\n")
    assert definition.load(tmp_path / "m.toml") == definition.load(original)


def test_the_shipped_files_load_and_the_grid_is_whole():
    files = {p.stem: definition.load(p) for p in (*ROOT.glob("matrix/*.toml"), definition.DEFAULT)}
    assert sum(len(cell.layouts) * len(cell.points) for cell in files["megatron-grid"]) == 279
