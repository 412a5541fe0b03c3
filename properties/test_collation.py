"""Collation: clauses 2, 3, 4 and 15. Every token that a strategy draws has an id of its own."""

from copy import deepcopy

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from trl.trainer.dpo_trainer import DataCollatorForPreference
from trl.trainer.kto_trainer import DataCollatorForUnpairedPreference

from seqcheck import reference
from seqcheck.strategies import preference_rows, sft_rows

from .batches import (
    joined,
    known_fault,
    lists,
    max_lengths,
    multiples,
    on,
    predictions,
    unpadded,
    wanted_predictions,
    with_advantages,
)
from .collators import FLAT, PADDED

EOS = 1

PAIRS = {"reference": reference.collate_preference, "trl": DataCollatorForPreference(0)}
UNPAIRED = {"reference": reference.collate_unpaired, "trl": DataCollatorForUnpairedPreference(0)}


@on("collate", PADDED)
@given(rows=sft_rows(), multiple=multiples)
def test_the_mask_covers_exactly_the_real_tokens(collate, rows, multiple):
    assert unpadded(collate(rows, multiple=multiple)) == [row["input_ids"] for row in rows]


@on("collate", PADDED)
@given(rows=sft_rows(), multiple=st.integers(1, 9))
def test_every_field_is_as_wide_as_the_longest_row_rounded_up(collate, rows, multiple):
    longest = max(len(row["input_ids"]) for row in rows)
    shapes = {tuple(field.shape) for field in collate(rows, multiple=multiple).values()}
    assert shapes == {(len(rows), longest + -longest % multiple)}


@on(
    "collate",
    PADDED | FLAT,
    transformers_left=known_fault("Left padding is trained to predict a row's first token."),
)
@given(rows=sft_rows(), multiple=multiples)
def test_a_batch_trains_what_its_rows_train(collate, rows, multiple):
    """So padding predicts nothing, and no document predicts the next one's first token."""
    batch = collate(rows, multiple=multiple)
    assert predictions(batch["input_ids"], batch["labels"]) == wanted_predictions(rows)


@on("collate", PADDED | FLAT)
@given(rows=sft_rows(eos_token_id=EOS), multiple=multiples)
def test_padding_with_eos_changes_only_the_padding(collate, rows, multiple):
    """Masking by token id would hide each real EOS, and the model would never learn to stop."""
    usual, with_eos = (lists(collate(rows, pad, multiple)) for pad in (0, EOS))
    ids = np.array(usual["input_ids"])
    assert with_eos == usual | {"input_ids": np.where(ids == 0, EOS, ids).tolist()}


@on("collate", PADDED | FLAT)
@given(rows=sft_rows(), multiple=multiples)
def test_collating_leaves_the_rows_alone(collate, rows, multiple):
    before = deepcopy(rows)
    collate(rows, multiple=multiple)
    assert rows == before


@on("collate", FLAT)
@given(rows=sft_rows())
def test_a_flat_batch_is_its_rows_joined_with_no_mask(collate, rows):
    """With a mask of ones, transformers would let the documents attend to each other."""
    batch = collate(rows)
    assert batch["input_ids"].tolist() == [joined(rows)]
    assert "attention_mask" not in batch


@on("collate", PAIRS)
@given(rows=preference_rows())
def test_chosen_rows_come_first_and_only_completions_are_scored(collate, rows):
    batch = collate(rows)
    sides = [(r["prompt_ids"], r[side]) for side in ("chosen_ids", "rejected_ids") for r in rows]
    assert unpadded(batch) == [prompt + completion for prompt, completion in sides]
    scored = zip(batch["input_ids"], batch["completion_mask"] == 1, strict=True)
    assert [ids[mask].tolist() for ids, mask in scored] == [completion for _, completion in sides]


@on("collate", UNPAIRED)
@given(pairs=preference_rows(), data=st.data())
def test_an_unpaired_row_keeps_its_label(collate, pairs, data):
    labels = [data.draw(st.booleans()) for _ in pairs]
    batch = collate(
        [
            {"prompt_ids": pair["prompt_ids"], "completion_ids": pair["chosen_ids"], "label": label}
            for pair, label in zip(pairs, labels, strict=True)
        ]
    )
    assert unpadded(batch) == [pair["prompt_ids"] + pair["chosen_ids"] for pair in pairs]
    assert batch["label"].tolist() == labels


@given(
    rows=sft_rows().map(with_advantages),
    max_length=max_lengths,
    mode=st.sampled_from(["keep_start", "keep_end"]),
    options=st.sampled_from([{}, {"padding_side": "left"}, {"padding_free": True}]),
)
def test_advantages_are_cut_and_padded_with_their_tokens(rows, max_length, mode, options):
    batch = reference.collate_sft(rows, max_length=max_length, truncation_mode=mode, **options)
    assert batch["advantages"].tolist() == (batch["input_ids"] / 2).tolist()
