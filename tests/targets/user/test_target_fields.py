"""What a `Target` can say about code that does not take seqcheck's inputs as they come."""

from functools import partial

import pytest
from batches import padded
from torch.nn.functional import pad
from verdicts import ROOT, assert_clean, finding, rules

import seqcheck
from seqcheck import CannotCheck, Layout, Target


def needs_length(rows):
    assert all(row["length"] == len(row["input_ids"]) for row in rows)
    return padded(rows)


def with_length(row):
    return row | {"length": len(row["input_ids"])}


def test_a_usual_column_is_given_when_it_is_asked_for_or_can_be_prepared():
    assert_clean(seqcheck.check(needs_length, max_examples=15))
    assert_clean(seqcheck.check(Target(needs_length, prepare=with_length), max_examples=15))


def test_a_collator_that_changes_its_prepared_rows_is_impure():
    def pops(rows):
        return padded([row for row in rows if row.pop("length") >= 0])

    report = seqcheck.check(Target(pops, prepare=with_length), max_examples=25)
    assert "'length' of row 0" in finding(report, "pure").message


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prepare": lambda row: row["text"]}, "prepare= must take a row.*KeyError: 'text'"),
        ({"prepare": dict, "kind": "sharder"}, "prepare= changes a collator's rows"),
        ({"setup": print}, 'needs kind="sharder"'),
        ({"options": {"sides": [1]}}, "'sides' needs values, and must be a parameter"),
        ({"options": {"container": ["set"]}}, "'container' cannot be 'set'"),
    ],
)
def test_a_field_that_cannot_apply_is_refused(fields, message):
    with pytest.raises(CannotCheck, match=message):
        seqcheck.check(Target(padded, **fields))


def rolls(batch, rank, world_size, label_padding=-100):
    """It pads for itself, shifts `labels` in place, and also returns how much it padded."""
    spare = -batch["labels"].shape[1] % world_size
    fills = {"input_ids": 0, "position_ids": -1, "labels": label_padding}
    batch = {key: pad(value, (0, spare), value=fills[key]) for key, value in batch.items()}
    batch["labels"] = batch["labels"].roll(-1, dims=1)
    return {key: value.chunk(world_size, dim=1)[rank] for key, value in batch.items()}, spare


def check_rolls(**settings):
    options = {"first_label_live": [False], "any_width": [False, True]}
    target = Target(rolls, kind="sharder", options=options, layouts=["sp=3"])
    return seqcheck.check(target, settings=settings, max_examples=15)


def test_a_sharders_labels_are_read_as_shifted_only_if_that_is_declared():
    assert "labels_shifted=true" in finding(check_rolls(), "shards-reassemble").message
    assert_clean(check_rolls(labels_shifted=True))


def test_a_sharders_own_padding_is_reached_with_any_width():
    report = check_rolls(labels_shifted=True, label_padding=0)
    assert finding(report, "shards-reassemble").trigger == {"any_width": True}


def test_a_shard_may_keep_a_mask_and_a_seq_idx_of_the_whole_sequence():
    def sharder(batch, rank, world_size, spare=0):
        batch["seq_idx"] = (batch["position_ids"] == 0).cumsum(1)
        mask = pad(batch["input_ids"] >= 0, (0, spare))
        shard = seqcheck.reference.shard(batch, Layout(sp=world_size), rank)
        return shard | {"attention_mask": mask}

    check = partial(seqcheck.check, sharder, kind="sharder", layouts=["sp=2"], max_examples=5)
    assert_clean(check())
    assert "attention_mask" in finding(check(settings={"spare": 1}), "shards-reassemble").message


def test_a_sharder_with_a_setup_runs_on_real_ranks():
    report = seqcheck.check(f"{ROOT}/examples/sharders.py:from_a_group", max_examples=5)
    assert_clean(report)
    assert "shards-reassemble" in rules(report, "passed")
    assert {result.backend for result in report.results} == {"gloo"}


def test_results_record_the_libraries_that_the_targets_file_uses():
    report = seqcheck.check(Target(needs_length, prepare=with_length), max_examples=1)
    assert report.results[0].versions["pytest"] == pytest.__version__
