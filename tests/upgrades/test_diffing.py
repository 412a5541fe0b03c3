"""What `diff` makes of each pair of outcomes."""

from dataclasses import replace
from pathlib import Path

import pytest
from verdicts import ROOT

from seqcheck import Case, Example, Layout, Report, Result
from seqcheck.search.replay import GONE, NOT_OFFERED
from seqcheck.upgrades.diffing import diff

ONE, OTHER = (Case(examples=(Example(completion=n),)) for n in (1, 2))
PASSED = Result(target="trl.sft", rule="length-bounded", status="passed", cases=9)
FAILED = replace(PASSED, status="failed", trigger={"max_length": 2}, witness=ONE, cause="wide")
WARNED = replace(FAILED, status="warned")
REPLAYED = replace(FAILED, status="passed", cause="")
ALIKE = replace(FAILED, trigger={"max_length": 7}, witness=OTHER)
APART = replace(FAILED, trigger={"packing": True}, witness=OTHER)
UNLIKE = replace(ALIKE, cause="storage")
LEFT = replace(UNLIKE, witness=ONE, message=GONE)
REFUSED = replace(APART, status="skipped", cause="ValueError in __init__")
RECORDS = replace(FAILED, witness=None, rows=(3,))
QUICK = ("--max-examples=30", "--set=container=list")
BESIDE = replace(PASSED, rule="pure")


def on(release, results):
    return Report(results=tuple(replace(r, versions={"trl": release}) for r in (*results, BESIDE)))


@pytest.mark.parametrize(
    ("old", "new", "kinds", "code"),
    [
        ([PASSED], [PASSED], [], 0),
        ([PASSED], [FAILED], ["broke"], 1),
        ([], [FAILED], ["broke"], 1),
        ([WARNED], [FAILED], ["broke"], 1),
        ([PASSED], [WARNED], ["to note"], 0),
        ([PASSED], [replace(FAILED, known=True)], ["to note"], 0),
        ([FAILED], [ALIKE], ["still failing"], 0),
        (
            [FAILED],
            [ALIKE, replace(APART, witness=replace(OTHER, kind="unpaired"))],
            ["still failing", "broke"],
            1,
        ),
        ([FAILED], [FAILED, UNLIKE], ["still failing", "broke"], 1),
        ([FAILED, UNLIKE], [UNLIKE], ["still failing", "unconfirmed"], 0),
        ([FAILED, UNLIKE], [UNLIKE, LEFT], ["still failing", "fixed"], 0),
        ([UNLIKE, LEFT], [FAILED, UNLIKE], ["broke", "still failing"], 1),
        ([FAILED], [replace(LEFT, message="")], ["broke", "unconfirmed"], 1),
        ([FAILED], [PASSED], ["unconfirmed"], 0),
        ([FAILED], [], ["unconfirmed"], 0),
        ([FAILED], [PASSED, REPLAYED], ["fixed"], 0),
        ([FAILED], [replace(REPLAYED, status="skipped", cause=NOT_OFFERED)], ["fixed"], 0),
        ([FAILED], [PASSED, FAILED], ["still failing"], 0),
        ([ALIKE, REPLAYED], [FAILED], ["broke"], 1),
        ([PASSED], [], ["coverage lost"], 1),
        ([PASSED], [REPLAYED], ["coverage lost"], 1),
        ([PASSED], [replace(PASSED, status="skipped")], ["coverage lost"], 1),
        ([PASSED], [replace(PASSED, status="inconclusive")], ["coverage lost"], 1),
        ([PASSED], [replace(PASSED, status="error")], ["coverage lost", "to note"], 1),
        ([PASSED], [replace(PASSED, layout=Layout(sp=2))], ["coverage lost"], 1),
        ([replace(PASSED, device="cuda")], [PASSED], ["coverage lost"], 1),
        ([PASSED], [PASSED, REFUSED], ["coverage lost"], 1),
        ([PASSED, REFUSED], [PASSED, REFUSED], [], 0),
        ([], [replace(PASSED, status="error")], ["to note"], 2),
        ([RECORDS], [PASSED], ["fixed"], 0),
        ([RECORDS], [replace(RECORDS, rows=(3, 4))], ["broke"], 1),
    ],
)
def test_outcomes(old, new, kinds, code):
    changes = diff(on("1.0.0", old), on("1.1.0", new))
    assert ([change.kind for change in changes.changes], changes.exit_code) == (kinds, code)
    assert changes.versions == {"trl": ("1.0.0", "1.1.0")}


@pytest.mark.parametrize("sides", [([FAILED], [PASSED]), ([PASSED], [FAILED])])
def test_on_the_same_releases_only_luck_differs(sides):
    changes = diff(*(on("1.0.0", side) for side in sides))
    assert ([change.kind for change in changes.changes], changes.exit_code) == (
        ["still failing"],
        0,
    )


def test_a_search_that_misses_a_finding_is_no_fix(cli):
    target = f"{ROOT}/examples/collators.py:padding_free"
    assert cli("check", target, *QUICK, "--json", "old.json").exit_code == 1
    found = Report.load("old.json")
    missed = [
        replace(r, status="passed", witness=None) if r.is_finding else r for r in found.results
    ]
    Report(results=tuple(missed)).save("new.json")
    done = cli("diff", "old.json", "new.json", "--markdown", "diff.md")
    assert done.exit_code == 0 and "0 fixed" in done.output
    assert "### Unconfirmed" in Path("diff.md").read_text()


def test_a_users_collator_is_compared_across_a_change_of_its_code(cli):
    for name in ("Padded", "padding_free"):
        cli("check", f"{ROOT}/examples/collators.py:{name}", *QUICK, "--json", name)
    done = cli("diff", "Padded", "padding_free")
    assert done.exit_code == 1
    assert "b0 is trained to follow a0" in done.output.partition("BROKE (1)")[2]
    assert "length-bounded" in done.output.partition("COVERAGE LOST")[2]
