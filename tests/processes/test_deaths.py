"""A target that dies or hangs fails, and the report is not lost."""

import os
import time
from pathlib import Path

import pytest
from isolation import QUICK, causes, write
from isolation import no_process_outlives_the_check as no_process_outlives_the_check
from verdicts import finding, rules

import seqcheck
from seqcheck import Report
from seqcheck.reference import collate_sft
from seqcheck.targets.user.rows import RowForm


@pytest.mark.parametrize(
    ("code", "cause", "says"),
    [
        ("os._exit(0)", "died", "exited with code 0"),
        ("sys.exit(0)", "SystemExit in collate", "SystemExit: 0"),
        ("raise KeyboardInterrupt", "died", "KeyboardInterrupt"),
        ("raise GeneratorExit", "GeneratorExit in collate", "GeneratorExit"),
        ("os.execv('/bin/sh', ['sh', '-c', ':'])", "died", "The target's process"),
        ("os.killpg(0, signal.SIGTERM)", "died", "SIGTERM"),
        ("leave_a_child(); ctypes.string_at(0)", "died", "SIGSEGV"),
        ("hang_in_c()", "hung", "in hang_in_c"),
        ("swallow_everything()", "hung", "in swallow_everything"),
    ],
)
def test_a_call_that_does_not_return_fails(cli, code, cause, says):
    target = write(on_call=f"if len(rows) == 3:\n    {code}")
    deadline = "--deadline=0.5" if cause == "hung" else "--deadline=60"
    done = cli("check", target, *QUICK, deadline)
    assert (done.exit_code, causes()) == (1, {("no-crash", cause)}), done.output
    assert says in done.output
    assert "tokens-conserved" in rules(Report.load("report.json"), "passed")


@pytest.mark.long
@pytest.mark.parametrize(("when", "rule"), [("len(rows) == 3", "no-crash"), ("calls", "pure")])
def test_a_death_after_other_calls_is_blamed_on_them_only_if_it_needs_them(when, rule):
    def make():
        calls = []

        def collate(rows):
            if eval(when, {"rows": rows, "calls": calls}):
                os._exit(0)
            calls.append(rows)
            return collate_sft(rows)

        return collate

    report = seqcheck.check(make, max_examples=20, settings={"container": "list"})
    assert rules(report, "failed") == {rule}


def test_a_death_in_the_drivers_first_calls_is_a_failure_and_no_error(cli):
    done = cli("check", write(on_call="os._exit(0)"), *QUICK)
    assert (done.exit_code, causes()) == (1, {("no-crash", "died")})


@pytest.mark.parametrize(
    ("code", "cause"),
    [("os._exit(0)", "died"), ("hang_in_c()", "hung"), ("1 / 0", "ZeroDivisionError in collate")],
)
def test_a_crash_in_the_very_first_call_alone_is_not_swallowed(cli, code, cause):
    target = write(on_call=f"if not os.path.exists('called'):\n    os.mkdir('called'); {code}")
    done = cli("check", target, *QUICK, "--deadline=0.5" if cause == "hung" else "--deadline=60")
    assert (done.exit_code, causes()) == (1, {("no-crash", cause)}), done.output
    assert cause == "hung" or finding(Report.load("report.json"), "no-crash").flaky


def test_first_calls_on_input_that_was_ruled_out_are_not_blamed():
    def needs_its_end_token(rows, eos_token_id):
        assert all(row["input_ids"][-1] == eos_token_id for row in rows if len(row["input_ids"]))
        return collate_sft(rows)

    def has_two_limits(rows, max_length):
        assert max_length in (64, 9)
        return collate_sft(rows, max_length=max_length)

    quick = {"max_examples": 4, "settings": {"container": "list"}}
    assert seqcheck.check(needs_its_end_token, **quick).exit_code == 0
    quick["settings"] |= {"max_length": 9}
    assert seqcheck.check(has_two_limits, **quick).exit_code == 0


@pytest.mark.parametrize(("code", "cause"), [("os._exit(0)", "died"), ("hang_in_c()", "hung")])
def test_a_replay_is_isolated_too(cli, code, cause):
    target = write(on_call="rows = rows[:1]")
    assert cli("check", target, *QUICK).exit_code == 1
    write(on_call=f"if len(rows) > 1 and len(rows[0]['labels']) < 3:\n    {code}")
    done = cli("replay", "report.json", "--target", target, "--deadline=0.5", "--json=again.json")
    assert done.exit_code == 1, done.output
    assert {r.status for r in Report.load("again.json").results} == {"failed"}


@pytest.mark.long
def test_the_pytest_helper_survives_a_target_that_exits():
    mark = seqcheck.parametrize(
        lambda rows: os._exit(0) if len(rows) == 3 else collate_sft(rows),
        max_examples=6,
        settings={"container": "list"},
    )
    tests = {param.id.rpartition("<lambda>-")[2]: param.values[0] for param in mark.args[1]}
    tests["tokens-conserved"]()
    with pytest.raises(pytest.fail.Exception, match="exited with code 0"):
        tests["no-crash"]()


@pytest.mark.long
def test_a_death_in_a_constructor_fails():
    class Collator:
        def __init__(self):
            os._exit(0)

    assert (
        finding(
            seqcheck.check(Collator, max_examples=2, settings={"container": "list"}), "no-crash"
        ).cause
        == "died"
    )


def test_a_deadline_does_not_count_seqchecks_own_work(cli, monkeypatch):
    rows_of = RowForm.rows

    def slowly(*args, **kwargs):
        if not os.path.exists("slept"):
            os.mkdir("slept")
            time.sleep(1.5)
        return rows_of(*args, **kwargs)

    monkeypatch.setattr(RowForm, "rows", slowly)
    assert (cli("check", write(), *QUICK, "--deadline=1").exit_code, Path("slept").exists()) == (
        0,
        True,
    )


def test_a_slow_case_shows_progress(cli, monkeypatch, capsys):
    monkeypatch.setattr("seqcheck.processes.launch.FIRST_NOTICE_SECONDS", 0.2)
    target = write(on_call="os.path.exists('slept') or (time.sleep(0.6), os.mkdir('slept'))")
    done = cli("check", target, *QUICK)
    assert (done.exit_code, f"still waiting for a case of {target}" in done.output) == (0, True)
    os.rmdir("slept")
    seqcheck.check(target, max_examples=2, settings={"container": "list"})
    assert f"still waiting for a case of {target}" in capsys.readouterr().err
