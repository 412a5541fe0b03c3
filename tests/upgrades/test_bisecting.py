"""`compare` and `bisect`, on releases that are really installed."""

from dataclasses import replace
from pathlib import Path

import pytest
from verdicts import ROOT

from seqcheck import Case, Example, Report, Result

MINE = "mine.py:collate"
QUICK = ("--set", "container=list", "--max-examples", 8)
TWO_ROWS = Case(examples=(Example(completion=2),) * 2)


def bisect(cli, rule, good, bad, *more, **fields):
    finding = Result(target=MINE, rule=rule, status="failed", witness=TWO_ROWS)
    Report(results=(replace(finding, **fields),)).save("r.json")
    return cli("bisect", "r.json", "--package", "ToyPack", "--good", good, "--bad", bad, *more)


def test_bisect_names_where_a_finding_appears(cli, toy):
    done = bisect(cli, "no-cross-document-target", "1.0", "1.3", "--target", MINE, pins=("x==1",))
    assert done.exit_code == 0
    assert "It appears in toypack 1.2. The last release without it is 1.1." in done.output
    assert "Confirmed with these dependencies held fixed: toybase 1 -> 2." in done.output
    assert "/x/" not in toy


def test_bisect_skips_releases_that_cannot_be_installed(cli, toy):
    done = bisect(cli, "no-cross-document-target", "1.10", "1.3", "--target", MINE)
    assert "It disappears in toypack 1.4 or 1.5 or 1.10." in done.output
    assert "Skipped 1.4. Cannot install" in done.output and "Skipped 1.5" in done.output
    assert "no dependency changed" in done.output


def test_bisect_does_not_blame_a_package_for_its_dependency(cli, toy):
    done = bisect(cli, "positions-correct", "1.10", "2.0", "--target", MINE)
    assert "it follows a dependency, not toypack. These changed: toybase 2 -> 3." in done.output


@pytest.mark.parametrize(
    ("good", "bad", "more", "says"),
    [
        ("1.2", "1.3", ["--target", MINE], "It shows in both toypack 1.2 and 1.3."),
        ("1.2", "1.7", ["--target", MINE], "There is no release toypack==1.7"),
        ("1.0", "1.3", [], f"name it: --target {MINE}"),
        ("1.0", "1.0.0", [], "two different releases"),
        ("main", "1.3", [], "Invalid value for '--good'"),
        ("1.0", "1.3", ["--only", 2], "It has: 1 (no-cross-document-target)"),
    ],
)
def test_bisect_says_why_it_names_no_release(cli, toy, good, bad, more, says):
    done = bisect(cli, "no-cross-document-target", good, bad, *more)
    assert (done.exit_code, says in done.output) == (2, True)


def test_compare_proves_what_broke_and_what_was_fixed(cli, toy):
    done = cli("compare", MINE, *QUICK, "--old", "toypack==1.3", "--new", "toypack", "--out", ".")
    assert done.exit_code == 1 and "toypack 1.3 -> 2.0" in done.output
    fixed, _, broke = done.output.partition("BROKE")
    assert "no-cross-document-target" in fixed.partition("FIXED")[2]
    assert "FAILED positions-correct" in broke and "Its witness passes on the old side." in broke
    verdict = done.output.splitlines()[-1]
    assert "unconfirmed" not in verdict and verdict in cli("diff", "old.json", "new.json").output
    ends = ("--good=1.1", "--bad=1.2", "--only=training-unchanged", "--target", MINE)
    done = cli("bisect", "new.json", "--package=toypack", *ends)
    assert "It appears in toypack 1.2." in done.output


def test_a_report_chooses_no_package_to_install(cli, toy):
    result = Result(target="trl.pack", rule="pure", status="failed", witness=TWO_ROWS)
    Report(results=(replace(result, pins=("toypack==1.0",)),)).save("old.json")
    Report(results=(replace(result, pins=("toypack==1.1",), status="passed", witness=None),)).save(
        "new.json"
    )
    assert "1 unconfirmed" in cli("diff", "old.json", "new.json", "--replay").output
    assert toy == []


def test_a_report_calls_nothing_else_in_the_file_that_is_named(cli):
    source = (ROOT / "examples/collators.py").read_text()
    Path("mine.py").write_text(f"{source}\ndef other(rows):\n    open('called', 'w')\n")
    findings = [
        Result(target=f"mine.py:{name}", rule="no-crash", status="failed", witness=TWO_ROWS)
        for name in ("other", "padding_free")
    ]
    Report(results=tuple(findings)).save("r.json")
    cli("replay", "r.json", "--target", "mine.py:padding_free", "--json", "again.json")
    assert [result.status for result in Report.load("again.json").results] == ["skipped", "passed"]
    assert not Path("called").exists()


@pytest.mark.long
def test_wrapped_packing_repeats_rows_from_trl_1_0_until_1_14(cli):
    check = ("check", "trl.pack", "--set", "strategy=wrapped", "--max-examples", 40)
    cli(*check, "--with", "trl==1.13.0", "--json", "old.json")
    search = (
        "bisect",
        "old.json",
        "--only",
        "tokens-conserved",
        "--package",
        "trl",
        "--bad",
        "1.13.0",
    )
    assert "It appears in trl 1.0.0." in cli(*search, "--good", "0.24.0").output
    assert "It disappears in trl 1.14.0." in cli(*search, "--good", "1.20.0").output


def test_one_launch_gives_each_cell_its_own_release(cli, toy):
    """Releases 1.1 and 1.3 have the same source as others, and so share their bytecode."""
    Path("m.toml").write_text(
        f'[[cell]]\nname = "c"\ntarget = "{MINE}"\nsettings.container = "list"\nmax_examples = 8\n'
        'versions = { toypack = ["1.0", "1.2", "1.3", "1.10"] }\n'
        'finds = [{ rule = "no-cross-document-target", on = "toypack>=1.2,<1.4" }]'
    )
    done = cli("matrix", "m.toml", "--jobs=1")
    results = Report.load("seqcheck-results/report.json").results
    assert done.exit_code == 0, done.output
    assert {result.pins for result in results if result.known} == {
        ("toypack==1.2.0",),
        ("toypack==1.3.0",),
    }
