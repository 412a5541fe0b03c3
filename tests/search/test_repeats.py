"""Failures that do not repeat, and what their replays prove."""

import random
from pathlib import Path

import pytest
from small_checks import QUICK, masks_last
from verdicts import finding

import seqcheck
from seqcheck import Case, Example, Report, Result


def test_a_failure_that_does_not_repeat_is_flaky_and_its_replay_is_no_pass(cli, monkeypatch):
    Path("c.py").write_text(
        "import os, seqcheck\ncalls = []\n"
        "def collate(rows):\n    calls.append(rows)\n"
        "    assert len(calls) != int(os.environ['FAILS_AT'])\n"
        "    return seqcheck.reference.collate_sft(rows)"
    )
    monkeypatch.setenv("FAILS_AT", "5")
    words = ("c.py:collate", "--set", "container=list", "--set", "reused=false")
    assert "flaky" in cli("check", *words, "--max-examples", 20, "--json", "r.json").output
    assert finding(Report.load("r.json"), "no-crash").flaky
    monkeypatch.setenv("FAILS_AT", "-1")
    replayed = cli("replay", "r.json", "--target", "c.py:collate")
    assert replayed.exit_code == 2 and "does not prove it fixed" in replayed.output


def test_a_random_failure_is_flaky_and_a_steady_one_is_not():
    def sometimes(rows):
        return masks_last(rows, lambda *_: random.SystemRandom().random() < 0.3)

    assert finding(seqcheck.check(sometimes, **QUICK), "supervision-exact").flaky
    steady = seqcheck.check(lambda rows: masks_last(rows, lambda *_: True), **QUICK)
    assert not finding(steady, "supervision-exact").flaky


@pytest.mark.parametrize(("code", "status"), [("pack", "passed"), ("first", "inconclusive")])
def test_a_witness_passes_once_its_rule_has_nothing_left_to_judge(cli, code, status):
    Path("c.py").write_text(
        "from seqcheck import reference as r\n"
        "def pack(rows): return r.collate_sft(r.pack(rows, max_length=64))\n"
        "def first(rows): return r.collate_sft(rows[: 1 if len(rows[0]['labels']) == 2 else 9])\n"
    )
    witness = Case(examples=(Example(completion=2),) * 2, declared={"max_length": 64})
    old = Result(target="c.py:old", rule="packing-efficient", status="warned", witness=witness)
    Report(results=(old,)).save("r.json")
    cli("replay", "r.json", "--target", f"c.py:{code}", "--json", "again.json")
    assert [result.status for result in Report.load("again.json").results] == [status]
