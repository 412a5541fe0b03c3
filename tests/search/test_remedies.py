"""A rule that never applied gives a remedy only where the user can follow it."""

import pytest

import seqcheck
from seqcheck import Layout
from seqcheck.core.options import Option
from seqcheck.core.spec import TargetSpec
from seqcheck.rules.rule import RULES
from seqcheck.search.remedies import remedy
from seqcheck.targets.driver import Job

OWN = "my.py:collate"
SPEC = TargetSpec(
    options=(
        Option("format", ("text", "input_ids")),
        Option("images", (None, "grid"), needs={"format": ("text",)}),
    )
)


@pytest.mark.parametrize(
    ("rule", "target", "given", "says"),
    [
        ("length-bounded", OWN, {}, "--set max_length=N"),
        ("truncation-per-example", OWN, {"settings": {"max_length": 9}}, ""),
        ("length-bounded", "transformers.trainer", {}, ""),
        ("positions-correct", OWN, {}, ""),
        ("images-aligned", "trl.sft", {}, "--set images=grid"),
        ("images-aligned", "trl.sft", {"settings": {"format": "input_ids"}}, ""),
        ("resume-is-suffix", OWN, {}, ""),
        ("stage-fields", "megatron.batch", {}, "--layout pp=2"),
        ("stage-fields", "megatron.batch", {"layout": Layout(pp=2)}, ""),
        ("stage-fields", "transformers.trainer", {}, ""),
        ("layout-matches-metadata", OWN, {}, "cut="),
        ("layout-matches-metadata", "trl.sft", {}, ""),
        ("container-irrelevant", OWN, {"settings": {"container": "list"}}, "Let container vary"),
        ("container-irrelevant", OWN, {}, ""),
    ],
)
def test_a_remedy_names_what_the_target_takes_and_was_not_given(rule, target, given, says):
    job = Job(target=target, **given)
    found = remedy(RULES[rule], job, SPEC, job.settings)
    assert says in found and bool(found) == bool(says)


def test_no_setting_is_advised_for_a_target_that_never_ran():
    def collate(rows):
        raise ValueError("broken")

    report = seqcheck.check(collate, max_examples=3)
    assert {r.message for r in report.results if r.status == "inconclusive"} == {""}
