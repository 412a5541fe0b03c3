"""Ways to earn a false pass from a run that is partial or unfinished. None of them works."""

import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
from processes import wait_for
from verdicts import rules

import seqcheck
from seqcheck import Layout, Report, Result

TARGETS = """
import pathlib, time
from seqcheck.reference import collate_sft

def good(rows, flavour="plain"):
    return collate_sft(rows)

def bad(rows):
    return collate_sft(rows) | {"labels": collate_sft(rows)["input_ids"]}

def warns(rows):
    rows[0]["labels"][0]
    return collate_sft(rows)

def one_row(rows):
    if len(rows) > 1:
        raise NotImplementedError("one row at a time")
    return collate_sft(rows)

def waits(rows):
    pathlib.Path("waiting").touch()
    time.sleep(100)
"""
QUICK = ("--set=container=list", "--max-examples=8")
PASSED = Result(target="t", rule="pure", status="passed", cases=1)
REPORT = "seqcheck-results/report.json"
PAGE = Path("seqcheck-results/report.html")


@pytest.fixture(autouse=True)
def targets(cli):
    Path("mine.py").write_text(TARGETS)


def cell(name, target="good", more=""):
    return (
        f'[[cell]]\nname = "{name}"\ntarget = "mine.py:{target}"\nmax_examples = 8\n'
        f'settings.container = "list"\n{more}\n'
    )


def write(*cells):
    Path("m.toml").write_text("".join(cells))
    return "m.toml"


def statuses(path, by="target"):
    found = {}
    for result in Report.load(path).results:
        found.setdefault(getattr(result, by), set()).add(result.status)
    return found


def stopped(how, *words):
    """Runs a command until `waits` is called, then sends it a signal."""
    with subprocess.Popen(
        [sys.executable, "-m", "seqcheck", *words],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            wait_for(Path("waiting").exists)
            process.send_signal(how)
            return process.communicate(timeout=60)[0], process.returncode
        finally:
            process.kill()


def every_format(cli, *reports):
    cli("report", *reports, "--html=r.html", "--markdown=r.md", "--junit=r.xml")
    written = (Path(f"r.{end}").read_text() for end in ("html", "md", "xml"))
    return [cli("report", *reports).output, *written]


def assert_unfinished(cli, *reports):
    assert cli("report", *reports).exit_code == 2
    for text in every_format(cli, *reports):
        assert "INCOMPLETE" in text and "Unfinished" in text and "PASSED" not in text
    assert ElementTree.parse("r.xml").getroot().get("errors") != "0"


@pytest.mark.parametrize(("last", "code", "status"), [("good", 2, "passed"), ("bad", 1, "failed")])
def test_a_target_that_does_not_load_drops_no_later_one(cli, last, code, status):
    done = cli("check", "absent.py:collate", f"mine.py:{last}", *QUICK, "--json=r.json")
    found = statuses("r.json")
    assert (done.exit_code, found["absent.py:collate"]) == (code, {"error"})
    assert status in found[f"mine.py:{last}"]


def test_bad_input_for_the_only_target_writes_no_report(cli):
    done = cli("check", "absent.py:collate", "--json=r.json")
    assert (done.exit_code, "Cannot check." in done.output) == (2, True)
    assert not Path("r.json").exists()


def test_a_layout_that_cannot_run_drops_no_later_one(cli):
    done = cli("check", "mine.py:bad", *QUICK, "--layout=tp=2", "--layout=dp=1", "--json=r.json")
    found = statuses("r.json", by="layout")
    assert (done.exit_code, found[Layout(tp=2)], "failed" in found[Layout()]) == (
        1,
        {"error"},
        True,
    )


def test_a_named_target_that_was_skipped_does_not_hide_behind_another(cli):
    Path("skips.py").write_text(
        "from seqcheck.core.errors import Unsupported\n"
        "def collate(rows):\n    raise Unsupported('Not on this machine.')"
    )
    done = cli("check", "skips.py:collate", "mine.py:good", *QUICK, "--json=r.json")
    assert (done.exit_code, statuses("r.json")["skips.py:collate"]) == (2, {"skipped", "error"})


def test_a_bad_setting_in_a_cell_drops_no_later_one(cli):
    each = "each = [{ flavour = [2] }, { nonsense = [1] }, { flavour = [4] }]"
    done = cli("matrix", write(cell("c", more=each)))
    found = {(r.settings.get("flavour"), r.status) for r in Report.load(REPORT).results}
    assert (done.exit_code, {(None, "error"), (4, "passed")} <= found) == (2, True)


def test_a_layouts_error_in_a_cell_loses_no_failure(cli):
    assert cli("matrix", write(cell("c", "bad", "layout = { tp = [1, 2] }"))).exit_code == 1
    assert {"error", "failed"} <= statuses(REPORT, by="cell")["c"]


@pytest.mark.parametrize(("refuses", "code"), [("one row at a time", 0), ("two rows", 2)])
def test_too_few_cases_is_no_error_where_the_cell_expects_that_refusal(cli, refuses, code):
    done = cli("matrix", write(cell("c", "one_row", f'refuses = "{refuses}"')))
    assert (done.exit_code, "really checked" in done.output) == (code, bool(code))


def test_a_matrix_names_each_unused_setting_and_takes_none_for_a_refusal(cli):
    text = (
        '[[cell]]\nname = "c"\ntarget = "reference"\nlayout = "cp=2"\nmax_examples = 2\n'
        'settings = { keeps_eos = true, pads_only = true }\nrefuses = "keeps_eos"'
    )
    done = cli("matrix", write(text))
    assert (done.exit_code, "expects a refusal" in done.output) == (1, True)
    assert all(f"{name}=True was not used" in done.output for name in ("keeps_eos", "pads_only"))


def test_a_replay_goes_on_after_a_target_that_cannot_run(cli):
    cli("check", "mine.py:bad", *QUICK, "--json=r.json")
    found = Report.load("r.json").failures[0]
    Report(
        results=(
            replace(
                found,
                target="trl.kto",
                layout=Layout(tp=2),
                witness=replace(found.witness, layout=Layout(tp=2)),
            ),
            found,
        )
    ).save("r.json")
    done = cli("replay", "r.json", "--target=mine.py:bad", "--json=again.json")
    assert done.exit_code == 1
    assert statuses("again.json") == {"trl.kto": {"error"}, "mine.py:bad": {"failed"}}


def test_ctrl_c_after_a_target_keeps_its_results_and_exits_130(cli):
    words = ("check", "mine.py:good", "mine.py:waits", "mine.py:bad", *QUICK, "--json=r.json")
    said, code = stopped(signal.SIGINT, *words)
    found = statuses("r.json")
    assert (code, "unfinished" in said, "passed" in found["mine.py:good"]) == (130, True, True)
    assert found["mine.py:waits"] == found["mine.py:bad"] == {"error"}
    assert_unfinished(cli, "r.json")


def test_a_killed_check_leaves_no_earlier_report_in_its_place(cli):
    Report(results=(PASSED,)).save("r.json")
    stopped(signal.SIGKILL, "check", "mine.py:waits", *QUICK, "--json=r.json")
    assert_unfinished(cli, "r.json")


def test_a_killed_matrix_is_unfinished_in_every_format_and_on_either_side_of_a_diff(cli):
    for path in (REPORT, "r.json"):
        Report(results=(PASSED,)).save(path)
    matrix = write(cell("first"), cell("second", "waits"), cell("third"))
    stopped(signal.SIGKILL, "matrix", matrix, "--jobs=1", "--json=r.json")
    found = statuses(REPORT, by="cell")
    assert ("passed" in found["first"], found["second"], found["third"]) == (True, *[{"error"}] * 2)
    assert_unfinished(cli, REPORT)
    assert_unfinished(cli, "r.json")
    assert "<h1>INCOMPLETE. <span>Unfinished" in PAGE.read_text()

    first = tuple(result for result in Report.load(REPORT).results if result.cell == "first")
    Report(results=first).save("whole.json")
    assert_unfinished(cli, "whole.json", REPORT)
    for side, reports in (("old", (REPORT, "whole.json")), ("new", ("whole.json", REPORT))):
        done = cli("diff", *reports, "--markdown=d.md")
        assert done.exit_code == 2
        assert f"the {side} run is unfinished" in done.output
        assert f"the {side} run is unfinished" in Path("d.md").read_text()


def test_a_matrix_that_never_starts_leaves_no_earlier_report_in_its_place(cli):
    Report(results=(PASSED,)).save(REPORT)
    assert cli("matrix", write(cell("c")), "--list").exit_code == 0
    assert cli("report", REPORT).exit_code == 0
    cli("report", REPORT, "--html", PAGE)
    assert cli("matrix", write("[[cell]")).exit_code == 2
    assert "<h1>INCOMPLETE. <span>Unfinished" in PAGE.read_text()
    assert_unfinished(cli, REPORT)


def test_a_missing_shard_is_unfinished(cli):
    matrix = write(cell("a"), cell("b"))
    assert [cli("matrix", matrix, f"--shard={n}/2", f"--json={n}").exit_code for n in "12"] == [
        0,
        0,
    ]
    assert_unfinished(cli, "1")
    assert_unfinished(cli, "1", "./1")
    assert "Nothing failed" in cli("report", "1", "2").output
    part = cli("report", "2", "--partial")
    assert (part.exit_code, "a part of the matrix" in part.output) == (0, True)


def test_chosen_cells_do_not_pass_for_the_whole_matrix(cli):
    done = cli("matrix", write(cell("fine"), cell("broken", "bad")), "--only=fine")
    assert (done.exit_code, "left out: broken" in done.output) == (0, True)
    assert cli("report", REPORT, "--markdown=r.md").exit_code == 0
    text = Path("r.md").read_text()
    assert "a part of the matrix" in text and "left out: broken" in text


def test_a_required_rule_must_apply(cli):
    check = ("check", "mine.py:good", *QUICK, "--json=r.json")
    assert cli(*check, "--require=no-crash").exit_code == 0
    unknown = cli(*check, "--require=pur")
    assert (unknown.exit_code, "Did you mean 'pure'?" in unknown.output) == (2, True)
    assert cli(*check, "--require=length-bounded", "--require=shards-reassemble").exit_code == 1
    assert rules(Report.load("r.json"), "failed") == {"length-bounded", "shards-reassemble"}
    accepted = cli("accept", "r.json", "--known=known.json", "--reason=no")
    assert "2 failures with no witness cannot be accepted" in accepted.output


def test_a_strict_failure_replays_as_one_until_it_is_accepted(cli):
    check = ("check", "mine.py:warns", "--set=container=list", "--max-examples=40")
    assert cli(*check).exit_code == 0
    assert cli(*check, "--strict", "--json=r.json").exit_code == 1
    assert cli("replay", "r.json", "--target=mine.py:warns").exit_code == 1
    assert cli("replay", "r.json", "--target=mine.py:good").exit_code == 0
    cli("accept", "r.json", "--known=known.json", "--reason=We have no empty rows.")
    assert cli(*check, "--strict", "--known=known.json").exit_code == 0


def test_python_takes_require_and_strict():
    options = {"settings": {"container": "list"}, "max_examples": 40}
    report = seqcheck.check("mine.py:warns", require=["length-bounded"], strict=True, **options)
    assert rules(report, "failed") == {"no-crash", "length-bounded"}
    with pytest.raises(seqcheck.CannotCheck, match="Unknown rule"):
        seqcheck.parametrize("mine.py:good", require=["pur"])
    with pytest.raises(seqcheck.CannotCheck, match="needs a target"):
        seqcheck.parametrize()


def test_a_matrix_takes_require_and_strict(cli):
    warns = cell("warns", "warns", "strict = true").replace("= 8", "= 40")
    requires = cell("requires", more='require = ["length-bounded"]')
    done = cli("matrix", write(warns, requires, cell("fine")), "--require=pairs-aligned")
    failed = {(result.cell, result.rule) for result in Report.load(REPORT).failures}
    assert done.exit_code == 1
    assert failed == {
        ("warns", "no-crash"),
        ("warns", "pairs-aligned"),
        ("requires", "length-bounded"),
        ("requires", "pairs-aligned"),
    }


def test_every_format_says_what_was_not_covered(cli):
    passed = replace(PASSED, unvaried=("flavour", "size"), unread=("weights",))
    never = replace(passed, rule="length-bounded", status="inconclusive", message="Set a limit.")
    elsewhere = replace(never, rule="pure", layout=Layout(tp=2), settings={"size": 2})
    Report(results=(passed, never, elsewhere)).save("r.json")
    for text in every_format(cli, "r.json"):
        for gap in ("never applied: length-bounded", "never varied: flavour", "not read: weights"):
            assert f"{gap}. " in text
        assert all(how in text for how in ("Set a limit.", "--set NAME=VALUE", "labels_key=NAME"))


def test_every_format_marks_flaky_and_grown_findings_beside_others_of_their_cause(cli):
    steady = replace(PASSED, status="failed", cause="changed", message="It changed its rows.")
    Report(results=(steady, replace(steady, flaky=True), replace(steady, grown=True))).save(
        "r.json"
    )
    for text in every_format(cli, "r.json"):
        assert "pure (flaky)" in text and "pure (grown)" in text
