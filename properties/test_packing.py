"""Packing: clauses 5 and 15, and the collation of packed rows in clause 3."""

from itertools import accumulate, combinations

import datasets
import trl
from hypothesis import given
from hypothesis import strategies as st

from seqcheck import reference
from seqcheck.strategies import sft_rows

from .batches import (
    documents,
    joined,
    lists,
    max_lengths,
    multiples,
    on,
    predictions,
    wanted_predictions,
    with_advantages,
)
from .collators import reference_sft, trl_sft


def reference_pack(rows, max_length, how):
    options = {"strategy": how} if how == "wrapped" else {"overflow": how}
    return [lists(row) for row in reference.pack(rows, max_length=max_length, **options)]


def trl_pack(rows, max_length, how):
    strategy = {"cut": "bfd", "split": "bfd_split", "wrapped": "wrapped"}[how]
    return trl.pack_dataset(datasets.Dataset.from_list(rows), max_length, strategy).to_list()


PACKERS = {"reference": reference_pack, "trl": trl_pack}


def pieces(packed, key="input_ids"):
    """The documents of all packed rows, by their `seq_lengths`."""
    return [
        piece
        for row in packed
        for piece in documents(row[key], [0, *accumulate(row["seq_lengths"])])
    ]


@on("pack", PACKERS)
@given(rows=sft_rows(), max_length=max_lengths)
def test_packing_keeps_the_start_of_each_example_as_one_document(pack, rows, max_length):
    packed = pack(rows, max_length, "cut")
    assert sorted(pieces(packed)) == sorted(row["input_ids"][:max_length] for row in rows)


@on("pack", PACKERS)
@given(rows=sft_rows(), max_length=max_lengths)
def test_splitting_keeps_every_token_with_its_label(pack, rows, max_length):
    packed = pack(rows, max_length, "split")
    assert sorted(zip(pieces(packed), pieces(packed, "labels"), strict=True)) == sorted(
        (row["input_ids"][at : at + max_length], row["labels"][at : at + max_length])
        for row in rows
        for at in range(0, len(row["input_ids"]), max_length)
    )


@given(rows=sft_rows(), max_length=max_lengths)
def test_dropping_loses_only_overlong_examples(rows, max_length):
    fitting = [row["input_ids"] for row in rows if len(row["input_ids"]) <= max_length]
    assert sorted(pieces(reference_pack(rows, max_length, "drop"))) == sorted(fitting)


@on("pack", PACKERS)
@given(rows=sft_rows(), max_length=st.integers(1, 20), how=st.sampled_from(["cut", "split"]))
def test_every_packed_row_fits_and_no_two_would_fit_in_one(pack, rows, max_length, how):
    lengths = [len(row["input_ids"]) for row in pack(rows, max_length, how)]
    assert max(lengths) <= max_length
    assert all(one + other > max_length for one, other in combinations(lengths, 2))


@on("pack", PACKERS)
@given(rows=sft_rows(), max_length=max_lengths)
def test_wrapping_cuts_one_stream_into_full_rows(pack, rows, max_length):
    packed = pack(rows, max_length, "wrapped")
    for key in ("input_ids", "labels"):
        stream = joined(rows, key)
        wanted = [stream[at : at + max_length] for at in range(0, len(stream), max_length)]
        assert [row[key] for row in packed] == wanted


@on("collate", {"reference": reference_sft, "trl": trl_sft})
@given(rows=sft_rows(), max_length=st.integers(8, 20), multiple=multiples, flat=st.booleans())
def test_packed_rows_train_what_their_examples_train(collate, rows, max_length, multiple, flat):
    batch = collate(reference_pack(rows, max_length, "cut"), multiple=multiple, padding_free=flat)
    trained = predictions(batch["input_ids"], batch["labels"])
    assert sorted(trained) == sorted(wanted_predictions(rows))


@on("pack", PACKERS)
@given(
    rows=sft_rows().map(with_advantages),
    max_length=max_lengths,
    how=st.sampled_from(["cut", "split", "wrapped"]),
)
def test_advantages_are_packed_with_their_tokens(pack, rows, max_length, how):
    packed = pack(rows, max_length, how)
    assert packed == with_advantages(packed)
