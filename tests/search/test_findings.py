"""Two faults of one rule and one trigger are two findings, and one fault is one."""

from pathlib import Path

import pytest
from batches import counts, cut, flat, lengths, padded

import seqcheck
from seqcheck import Report
from seqcheck.core.explain import explain_all
from seqcheck.search.replay import GONE

RULE = "tokens-conserved"
COLLATOR = """
from batches import padded

def collate(rows):
    if {loses} and len(rows) > 1:
        rows = rows[1:]
    if {repeats}:
        rows = [*rows, rows[-1]]
    return padded(rows)
"""


def found(collate, rule=RULE):
    report = seqcheck.check(collate, max_examples=20)
    return [r for r in report.results if r.rule == rule and r.status == "failed"]


def write(name, *, loses, repeats):
    Path(f"{name}.py").write_text(COLLATOR.format(loses=loses, repeats=repeats))
    return f"{name}.py:collate"


def test_a_fault_on_every_input_does_not_hide_one_of_another_cause():
    def collate(rows):
        return padded([*rows[len(rows) > 1 :], rows[-1]])

    assert sorted(r.cause for r in found(collate)) == ["lost", "repeated"]


def test_a_fault_of_long_rows_and_one_of_many_rows_are_both_printed():
    both = found(lambda rows: padded(cut(rows[:3], slice(100))))
    assert sorted((r.witness.row_count, r.witness.size) for r in both) == [(1, 101), (4, 4)]
    assert explain_all(both).count("Smallest input") == 2


@pytest.mark.parametrize("size", [sum, lambda each: len(each) * max(each)])
def test_one_limit_on_a_batch_is_one_finding_whatever_shape_meets_it(size):
    assert (
        len(found(lambda rows: padded(cut(rows, slice(int(size(lengths(rows)) > 24), None))))) == 1
    )


def test_two_lines_of_one_function_that_raise_the_same_error_are_two_findings():
    def collate(rows):
        assert len(rows) != 2
        assert len(rows) != 3
        return padded(rows)

    assert sorted(r.witness.row_count for r in found(collate, "no-crash")) == [2, 3]


def test_one_fault_under_several_causes_is_one_finding_that_names_them():
    def collate(rows):
        sizes = lengths(rows)
        ends = [0, sum(sizes)]
        keys = {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends, "seq_idx": [[0] * sum(sizes)]}
        return flat(rows) | keys | {"position_ids": [counts(sizes)]}

    (only,) = found(collate, "boundaries-consistent")
    assert "The same input also shows: " in only.message


def test_a_replay_and_a_diff_tell_a_fix_from_the_fault_that_is_left(cli):
    old = write("old", loses=True, repeats=True)
    new = write("new", loses=False, repeats=True)
    cli("check", old, "--max-examples", 20, "--json", "old.json")
    assert cli("replay", "old.json", "--target", new, "--json", "new.json").exit_code == 1
    left = [r for r in Report.load("new.json").failures if r.rule == RULE]
    assert sorted(r.message.startswith(GONE) for r in left) == [False, True]
    done = cli("diff", "old.json", "new.json")
    assert "1 fixed" in done.output and "BROKE" not in done.output
