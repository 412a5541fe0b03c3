"""What is particular to the reference: its forms of rows, long rows and refusals.

The properties that it shares with other libraries are in properties/.
"""

from functools import partial

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from verdicts import assert_clean, rules

import seqcheck
from seqcheck import Layout, reference, strategies
from seqcheck.targets.megatron.stand_ins import thd_indices

sizes = st.none() | st.integers(1, 9)
# Rows of hundreds of tokens take the path that copies span by span.
sft_rows = strategies.sft_rows() | strategies.sft_rows(max_tokens=900)


def lists(batch):
    return {key: np.asarray(value).tolist() for key, value in batch.items()}


def forms(rows):
    table = pa.Table.from_pylist([rows[0], *rows])
    yield [{key: np.array(value) for key, value in row.items()} for row in rows]
    yield [{key: torch.tensor(value) for key, value in row.items()} for row in rows]
    yield {key: [row[key] for row in rows] for key in rows[0]}
    yield table.slice(1)
    yield pa.concat_tables([table.slice(1, 1), table.slice(2)])


@given(sft_rows, sizes, sizes, st.booleans(), st.sampled_from(["keep_start", "keep_end"]))
def test_every_form_of_sft_rows_gives_one_batch(rows, limit, multiple, flat, mode):
    options = {"max_length": limit, "pad_to_multiple_of": multiple, "truncation_mode": mode}
    collate = partial(reference.collate_sft, padding_free=flat, **options)
    assert all(lists(collate(form)) == lists(collate(rows)) for form in forms(rows))


@given(
    strategies.preference_rows(max_tokens=500), sizes, st.sampled_from(["keep_start", "keep_end"])
)
def test_long_pairs_are_cut_alike_in_every_form(rows, limit, mode):
    cut = slice(-limit, None) if limit and mode == "keep_end" else slice(limit)
    due = [
        (row["prompt_ids"] + row[side])[cut]
        for side in ("chosen_ids", "rejected_ids")
        for row in rows
    ]
    for form in (rows, *forms(rows)):
        batch = reference.collate_preference(form, max_length=limit, truncation_mode=mode)
        real = zip(batch["input_ids"], batch["attention_mask"] == 1, strict=True)
        assert [ids[mask].tolist() for ids, mask in real] == due


@given(sft_rows, st.integers(1, 12), st.sampled_from(["best_fit", "wrapped"]), sizes)
def test_packing_keeps_every_token_in_any_form(rows, limit, strategy, window):
    pack = partial(
        reference.pack, max_length=limit, strategy=strategy, overflow="split", window=window
    )
    packed = [lists(row) for row in pack(rows)]
    assert max(len(row["input_ids"]) for row in packed) <= limit
    assert sorted(t for row in packed for t in row["input_ids"]) == [
        t for row in rows for t in row["input_ids"]
    ]
    assert pack(list(forms(rows))[3]).to_pylist() == packed


def test_unshard_names_a_missing_shard():
    layout = Layout(cp=2)
    with pytest.raises(ValueError, match="pass all 2 shards"):
        reference.unshard({0: reference.shard({"tokens": [[5, 6, 7, 8]]}, layout, 0)}, layout)


@given(st.lists(st.integers(0, 4), min_size=1).filter(any), st.integers(2, 4))
def test_the_thd_stand_in_agrees_with_the_reference(chunks, size):
    offsets = np.cumsum([0, *chunks]) * 2 * size
    for rank in range(size):
        index = thd_indices(torch.tensor(offsets).int(), offsets[-1], size, rank)
        columns = reference.shard_columns(
            offsets[-1], Layout(cp=size), rank, cut="per_document", cu_seqlens=offsets
        )
        assert index.tolist() == columns.tolist()


def test_the_thd_stand_in_loses_tokens_as_the_kernel_does():
    offsets = torch.tensor([0, 2, 8]).int()
    held = [thd_indices(offsets, 8, 2, rank).tolist() for rank in (0, 1)]
    assert held == [[0, 2, 5, 6], [0, 3, 4, 5]]


@pytest.mark.parametrize("bad", [[5.5], [[5]], None, ["a"], np.array([0.5])])
def test_rows_that_are_not_integers_are_refused(bad):
    with pytest.raises(ValueError, match="'input_ids' must hold a list of integers"):
        reference.collate_sft([{"input_ids": bad}])


def test_arrow_columns_of_fixed_size_are_read_and_nulls_are_refused():
    fixed = pa.table({"input_ids": pa.array([[5, 6], [7, 8]], pa.list_(pa.int32(), 2))})
    holed = pa.table({"input_ids": [[None], [7, 8]]})
    for table in (fixed, holed):
        assert reference.collate_sft(table.slice(1))["input_ids"].tolist() == [[7, 8]]
    with pytest.raises(ValueError, match="null entries"):
        reference.collate_sft(holed)


def test_the_reference_passes_every_rule():
    report = seqcheck.check("reference")
    assert_clean(report)
    assert rules(report, "inconclusive") <= rules(report, "passed")


@pytest.mark.parametrize("flat", [False, True])
def test_it_is_the_data_collator_of_a_real_trainer(flat, tmp_path):
    import transformers

    from seqcheck.tiny.models import tiny_model

    rows = [{"input_ids": [20, 21, 22, 23]}, {"input_ids": [30, 31]}]
    model, ids = tiny_model(), [torch.tensor([row["input_ids"]]) for row in rows]
    alone = sum(model(input_ids=x, labels=x).loss.item() * (x.numel() - 1) for x in ids) / 4
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(
            tmp_path, max_steps=1, report_to=[], use_cpu=True, save_strategy="no"
        ),
        partial(reference.collate_sft, padding_free=flat, return_tensors="pt"),
        rows,
    )
    assert trainer.train().training_loss == pytest.approx(alone, rel=1e-5)
