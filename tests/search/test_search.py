"""The search finds, tells apart and shrinks."""

import pytest
from batches import cut, padded
from collators import inverted_dense_mask
from drawing import drawn
from hypothesis import find, settings
from verdicts import finding, rules

import seqcheck
from seqcheck import Case, Example, strategies
from seqcheck.core.options import Option, flag
from seqcheck.core.spec import Inputs, TargetSpec
from seqcheck.rules.data_order import ENOUGH_TO_SHUFFLE


def triggers(report, rule):
    return sorted(sorted(r.trigger) for r in report.results if r.rule == rule and r.is_finding)


def test_one_fault_does_not_hide_another_of_the_same_rule():
    def factory(first=False, second=False, third=False, idle=False):
        return lambda rows: padded(
            cut(rows, slice(1, None)) if first or (second and third) else rows
        )

    options = dict.fromkeys(("first", "second", "third", "idle"), (False, True))
    report = seqcheck.check(seqcheck.Target(factory, options=options), max_examples=60)
    assert triggers(report, "tokens-conserved") == [["first"], ["second", "third"]]


def test_a_crash_does_not_hide_what_lies_behind_it():
    def factory(crashes=False, loses=False):
        return lambda rows: 1 / (not crashes) and padded(rows[loses:] or rows)

    options = {"crashes": (False, *[True] * 30), "loses": (False, True)}
    report = seqcheck.check(seqcheck.Target(factory, options=options), max_examples=30)
    assert (triggers(report, "no-crash"), triggers(report, "tokens-conserved")) == (
        [["crashes"]],
        [["loses"]],
    )


def test_an_option_that_only_lengthens_rows_is_no_part_of_a_trigger():
    def factory(longer=False):
        return lambda rows: 1 / (len(rows[0]["labels"]) + 2 * longer < 3) and padded(rows)

    target = seqcheck.Target(factory, options={"longer": (False, *[True] * 30)})
    assert finding(seqcheck.check(target, max_examples=4), "no-crash").trigger == {}


def test_a_refusal_is_skipped_with_its_message():
    def factory(truncation_mode, max_length):
        if truncation_mode == "keep_end":
            raise ValueError("only keep_start is supported")
        return lambda rows: padded(cut(rows, slice(max_length)))

    report = seqcheck.check(factory, max_examples=30)
    (skipped,) = [result for result in report.results if result.status == "skipped"]
    assert (report.exit_code, skipped.trigger) == (0, {"truncation_mode": "keep_end"})
    assert "only keep_start is supported" in skipped.message
    assert seqcheck.check(factory, settings={"truncation_mode": "keep_end"}).exit_code == 2


def test_a_crash_in_every_case_fails_and_passes_nothing():
    report = seqcheck.check(lambda rows: rows[99_999], max_examples=10)
    assert (rules(report, "failed"), rules(report, "passed")) == ({"no-crash"}, set())


@pytest.mark.parametrize("limit", [5, 256, 2048, 65_536])
def test_a_witness_shrinks_to_the_threshold(limit):
    report = seqcheck.check(lambda rows: padded(cut(rows, slice(limit))), max_examples=20)
    assert finding(report, "tokens-conserved").witness.examples == (Example(completion=limit + 1),)


def test_a_dense_mask_gets_rows_past_its_limit_and_none_that_would_exhaust_memory(tmp_path):

    def collate(rows):
        with (tmp_path / "sizes").open("a") as sizes:
            print(sum(len(row["labels"]) for row in rows), file=sizes)
        return inverted_dense_mask()(cut(rows, slice(100)))

    report = seqcheck.check(collate, settings={"max_length": 100}, max_examples=10)
    assert "truncation-per-example" in rules(report, "passed")
    assert 2048 < max(map(int, (tmp_path / "sizes").read_text().split())) < 3000


def test_a_fault_that_needs_many_rows_is_found():
    report = seqcheck.check(lambda rows: padded(rows[:256]), max_examples=10)
    assert finding(report, "tokens-conserved").witness.examples == (
        Example(completion=1, copies=257),
    )


def test_public_strategies_shrink_to_short_rows():
    rows = find(
        strategies.sft_rows(eos_token_id=1),
        lambda rows: len(rows) > 1 and len(rows[0]["labels"]) > 1,
        settings=settings(max_examples=200),
    )
    assert [row["input_ids"] for row in rows] == [[16, 1], [1]]


def test_parametrize_gives_a_test_for_each_rule(pytester):
    pytester.makepyfile(
        """
        import seqcheck
        from collators import position_resets

        def collate(rows):
            return position_resets(wrong=True)(rows)

        @seqcheck.parametrize(collate, max_examples=30)
        def test_collator(rule):
            rule()
        """
    )
    done = pytester.runpytest_inprocess("-rf", "-p", "no:benchmark")
    counts = done.parseoutcomes()
    assert counts["failed"] == 1 and counts["passed"] > 5 and counts["skipped"] > 5
    done.stdout.fnmatch_lines(
        ["*b0 is trained to follow a0*", "FAILED *collate-no-cross-document-target*"]
    )


def test_a_loader_is_tried_with_each_option_alone_on_enough_examples_to_shuffle():
    noise = [flag(f"other_{number}") for number in range(8)]
    own = Option("sampler", (None, "random", "grouped")), flag("seedable", sampler=("random",))
    spec = TargetSpec(
        options=(*own, *noise), inputs=Inputs(sampler_examples=20, empty_rows=False), slow=True
    )
    cases = drawn(spec, Case(examples=()), {"other_0": True}, 15, seed=0)
    tried = [case.without("other_0").options for case in cases if case.size >= ENOUGH_TO_SHUFFLE]
    alone = [{"sampler": "random"}, {"sampler": "grouped"}, {"sampler": "random", "seedable": True}]
    assert [options for options in alone if options not in tried] == []
    assert len(cases) == 15 and all(case.options["other_0"] for case in cases)
