"""Fields that a collator loses, misshapes or names in its own way."""

import numpy as np
import pytest
from batches import X, padded
from small_checks import QUICK, arrays
from verdicts import assert_clean, finding, rules

import seqcheck
from seqcheck import Target, reference


@pytest.mark.parametrize("key", ["labels", "attention_mask", "position_ids", "weights"])
@pytest.mark.parametrize("lost_when", [lambda rows: rows > 3, lambda rows: rows == 3])
def test_a_field_that_some_batches_lose(key, lost_when):
    def collate(rows):
        batch = reference.collate_sft(rows)
        batch["weights"] = np.full(len(rows), 0.5)
        return {name: batch[name] for name in batch if name != key or not lost_when(len(rows))}

    found = finding(seqcheck.check(collate, **QUICK), "fields-aligned")
    assert (found.status, found.cause) == ("failed", "field lost") and key in found.message


def test_a_field_that_only_single_rows_keep():
    def collate(rows):
        return arrays(rows) | ({"weights": np.ones(1)} if len(rows) == 1 else {})

    assert finding(seqcheck.check(collate, **QUICK), "fields-aligned").cause == "field lost"


def test_a_field_that_an_option_adds_and_some_batches_lose():
    def collate(rows, weighted=False):
        kept = weighted and len(rows) < 3
        return arrays(rows) | ({"weights": np.ones(len(rows))} if kept else {})

    report = seqcheck.check(Target(collate, options={"weighted": (False, True)}), **QUICK)
    found = finding(report, "fields-aligned")
    assert (found.cause, found.trigger) == ("field lost", {"weighted": True})


def test_a_mask_may_be_left_out_where_nothing_is_padded_and_keys_may_follow_options():
    def collate(rows, positions=False):
        batch = reference.collate_sft(rows)
        if batch["attention_mask"].all():
            del batch["attention_mask"]
        return {key: value for key, value in batch.items() if positions or key != "position_ids"}

    assert_clean(seqcheck.check(Target(collate, options={"positions": (False, True)}), **QUICK))


@pytest.mark.parametrize(
    "width",
    [
        lambda lengths: max(max(lengths) - 1, 0),
        lambda lengths: max(lengths) + 1,
        lambda lengths: min(lengths),
        lambda lengths: lengths[0],
    ],
)
def test_an_unnamed_per_token_field_of_another_width(width):
    def collate(rows):
        lengths = [len(row["input_ids"]) for row in rows]
        return arrays(rows) | {"old_logprobs": np.full((len(rows), width(lengths)), 0.5)}

    found = finding(seqcheck.check(collate, **QUICK), "fields-aligned")
    assert found.status == "failed" and found.message.startswith("old_logprobs grows with")


@pytest.mark.parametrize("padded_too", [False, True])
def test_an_unnamed_field_beside_tokens_that_are_padded_to_a_multiple(padded_too):
    def collate(rows):
        batch = reference.collate_sft(rows, pad_to_multiple_of=16)
        shape = batch["labels"].shape if padded_too else np.shape(padded(rows)["labels"])
        # The features are as wide as a batch of short rows, by chance.
        return batch | {"values": np.full(shape, 0.5), "features": np.full((len(rows), 16), 0.5)}

    report = seqcheck.check(collate, **QUICK)
    failures = [result.message.split()[0] for result in report.failures]
    assert failures == ([] if padded_too else ["values"])


def test_an_unnamed_per_token_field_that_lacks_rows():
    def collate(rows):
        batch = arrays(rows)
        return batch | {"values": np.full(batch["labels"][:3].shape, 0.5)}

    assert "as many rows" in finding(seqcheck.check(collate, **QUICK), "fields-aligned").message


@pytest.mark.parametrize("missing", [0, 1])
def test_an_unnamed_field_is_judged_in_the_form_that_an_option_gives_it(missing):
    def collate(rows, flat=True):
        batch = reference.collate_sft(rows, padding_free=flat)
        values = np.full(batch["labels"].shape, 0.5)
        return batch | {"values": values[0] if flat else values[:, missing:]}

    report = seqcheck.check(Target(collate, options={"flat": (True, False)}), **QUICK)
    assert [result.trigger for result in report.failures] == [{"flat": False}] * missing


def test_unnamed_fields_that_are_not_per_token_raise_no_alarm_and_are_reported_unread():
    def collate(rows, scale=2.0):
        answer = max(sum(label != X for label in row["labels"]) for row in rows)
        return arrays(rows) | {
            "features": np.full((len(rows), 14), 0.5),
            "rewards": np.full((len(rows), answer), 0.5),
            "entropy": np.full(np.shape(padded(rows)["labels"]), 0.5),
            "lengths": [[0.5] * len(row["input_ids"]) for row in rows],
        }

    report = seqcheck.check(collate, **QUICK)
    assert_clean(report, may_warn=["no-crash"])
    assert {(result.unread, result.unvaried) for result in report.results} == {
        (("entropy", "features", "lengths", "rewards"), ("scale",))
    }


def test_a_declared_key_that_the_output_lacks_is_refused():
    with pytest.raises(seqcheck.CannotCheck, match="Unknown output key 'lables'"):
        seqcheck.check(padded, settings={"loss_mask_key": "lables"})


def test_packed_rows_leak_under_flash_attention_unless_their_offsets_are_given():
    from seqcheck.tiny.models import tiny_model

    model = tiny_model()
    model.config._attn_implementation = "flash_attention_2"
    batch = {"input_ids": [[5, 6, 7, 8]] * 2, "position_ids": [[0, 1, 0, 1]] * 2}
    batch["labels"] = [[X, 6, X, 8]] * 2
    offsets = {f"cu_seq_lens_{side}": [0, 2, 4, 6, 8] for side in "qk"}
    offsets |= {f"max_length_{side}": 2 for side in "qk"}
    assert rules(seqcheck.check_batch(batch, model=model), "failed") == {"documents-isolated"}
    assert seqcheck.check_batch(batch | offsets, model=model).exit_code == 0
