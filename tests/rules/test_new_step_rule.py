"""The rule about a step that docs/architecture.md adds runs wherever a step is measured."""

import re
import sys
from unittest.mock import patch

import pytest
from verdicts import ROOT, finding, rules

import seqcheck
from seqcheck.command.runner import run
from seqcheck.rules.rule import RULES

RULE = "weights-add-up"
LOOP = [sys.executable, ROOT / "examples/run/loop.py", "{model}", "{data}"]


@pytest.fixture(autouse=True)
def the_documented_rule_and_one_that_wants_2():
    _, code = re.findall(r"(?s)```py\n(.*?)```", (ROOT / "docs/architecture.md").read_text())
    with patch.dict(RULES):
        exec(code, {})
        exec(code.replace(RULE, "wrong").replace("total - 1", "total - 2"), {})
        yield


def assert_judged(report):
    assert RULE in rules(report, "passed")
    assert "add up to 1." in finding(report, "wrong").message


def test_on_a_trainer():
    assert_judged(seqcheck.check("trl.sft", max_examples=3))


@pytest.mark.long
def test_on_megatron():
    report = seqcheck.check(
        "megatron.train", layouts=["tp=2"], pins=["megatron-core==0.21.0"], max_examples=3
    )
    assert_judged(report)


@pytest.mark.long
def test_on_a_command():
    assert_judged(run(LOOP, steps=2, max_examples=1))
