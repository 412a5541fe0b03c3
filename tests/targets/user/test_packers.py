"""`--kind packer`: a whole dataset in, packed rows out."""

from functools import partial

import numpy as np
import pytest
from batches import X, counts, cut, lengths
from verdicts import assert_clean, finding, rules

import seqcheck

check = partial(seqcheck.check, kind="packer", isolate=False, max_examples=16)
MAY_WARN = ["has-supervision"]


def packed(rows, masks_first=True):
    labels = [[X, *row["labels"][1:]] if masks_first else row["labels"] for row in rows]
    return {
        "input_ids": [token for row in rows for token in row["input_ids"]],
        "labels": [label for each in labels for label in each],
        "position_ids": counts(lengths(rows)),
    }


def next_fit(rows, n, flushes=True, masks_first=True, slack=0):
    pack = []
    for row in filter(lambda row: len(row["labels"]), cut(rows, slice(n))):
        if sum(lengths([*pack, row])) > n + slack:
            yield packed(pack, masks_first)
            pack = []
        pack.append(row)
    if pack and flushes:
        yield packed(pack, masks_first)


class Wrapped:
    """A dataset whose rows are filled to the last token, with `seq_lens` as boundaries."""

    def __init__(self, ds, *, block_size, eos_id, counts_on=False, wraps_at=1 << 20):
        cells = [
            (token, label, offset % wraps_at)
            for row in ds
            for offset, (token, label) in enumerate(zip(row["tokens"], row["labels"], strict=True))
        ]
        self.packs = [cells[at : at + block_size] for at in range(0, len(cells), block_size)]
        self.counts_on = counts_on

    def __len__(self):
        return len(self.packs)

    def __getitem__(self, index):
        tokens, labels, offsets = zip(*self.packs[index], strict=True)
        starts = [at for at, offset in enumerate(offsets) if not (at and offset)]
        sizes = [stop - at for at, stop in zip(starts, [*starts[1:], len(tokens)], strict=True)]
        return {
            "tokens": tokens,
            "labels": [X if at in starts else label for at, label in enumerate(labels)],
            "input_pos": offsets if self.counts_on else counts(sizes),
            "seq_lens": sizes,
        }


def test_a_function_that_yields_its_packs():
    report = check(next_fit)
    assert_clean(report, MAY_WARN)
    assert rules(report, "passed") >= {"length-bounded", "boundaries-consistent", "pure"}


@pytest.mark.parametrize(
    ("settings", "rule"),
    [({"masks_first": False}, "no-cross-document-target"), ({"slack": 1}, "length-bounded")],
)
def test_a_wrong_one(settings, rule):
    assert rules(check(next_fit, settings=settings), "failed") == {rule}


def test_first_labels_may_be_left_to_the_dataset():
    settings = {"masks_first": False, "first_label_live": False}
    assert_clean(check(next_fit, settings=settings), MAY_WARN)


def test_only_a_packer_that_is_declared_to_is_held_to_full_bins():
    assert "packing-efficient" in rules(check(next_fit, settings={"packs": True, "n": 8}), "warned")


def test_a_last_pack_may_be_dropped_but_no_more():
    lost = finding(check(next_fit, settings={"flushes": False}), "tokens-conserved")
    assert "--set drops_last_pack=true" in lost.message
    assert_clean(check(next_fit, settings={"flushes": False, "drops_last_pack": True}), MAY_WARN)

    def drops_two(rows, max_length):
        return list(next_fit(rows, max_length))[:-2]

    assert "tokens-conserved" in rules(
        check(drops_two, settings={"drops_last_pack": True}), "failed"
    )


@pytest.mark.long
def test_a_class_that_splits_examples_to_fill_its_rows():
    assert "--set overflow=wrap" in finding(check(Wrapped), "tokens-conserved").message
    assert_clean(check(Wrapped, settings={"overflow": "wrap"}))


@pytest.mark.long
def test_positions_may_run_on_across_a_split_but_must_then_be_right():
    settings = {"overflow": "wrap", "counts_on": True}
    found = finding(check(Wrapped, settings=settings), "positions-correct")
    assert "--set positions_run_on=true" in found.message
    settings["positions_run_on"] = True
    assert_clean(check(Wrapped, settings=settings))
    assert "positions-correct" in rules(
        check(Wrapped, settings=settings | {"wraps_at": 6}), "failed"
    )


def test_columns_in_and_out_as_a_batched_map_has_them():
    def group(examples, max_seq_length):
        stream = [token for ids in examples["input_ids"] for token in ids]
        ends = range(max_seq_length, len(stream) + 1, max_seq_length)
        return {"input_ids": [stream[end - max_seq_length : end] for end in ends]}

    report = check(group, settings={"cross_documents": True, "drops_last_pack": True})
    assert_clean(report)
    assert "tokens-conserved" in rules(report, "passed")


def test_bare_ids_cut_into_shifted_views_of_one_stream():
    def chunks(documents, seq_len):
        stream = np.array([token for document in documents for token in document])
        for start in range(0, len(stream) - seq_len, seq_len + 1):
            yield stream[start : start + seq_len], stream[start + 1 : start + seq_len + 1]

    report = check(chunks, settings={"cross_documents": True, "drops_last_pack": True})
    assert_clean(report)
    assert rules(report, "passed") >= {"tokens-conserved", "shift-exactly-once"}


def test_a_packer_that_never_ends_is_refused():
    def for_ever(rows, max_length):
        while True:
            yield from next_fit(rows, max_length)

    with pytest.raises(seqcheck.CannotCheck, match="for ever"):
        check(for_ever)
