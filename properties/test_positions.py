"""Positions and the boundaries of documents: clauses 2, 3, 14 and 16."""

from functools import cache
from itertools import accumulate

import numpy as np
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from transformers.masking_utils import find_packed_sequence_indices
from transformers.modeling_flash_attention_utils import prepare_fa_kwargs_from_position_ids

from seqcheck import reference
from seqcheck.strategies import sft_rows

from .batches import documents, joined, long, multiples, on, unpadded
from .collators import FLAT, PADDED
from .ranks import MEGATRON

WITH_POSITIONS = {name: PADDED[name] for name in ("reference", "reference_left", "trl")}


def boundaries(batch):
    """The offsets and the longest length, under either name. TRL repeats its last offset."""
    if "cu_seqlens" in batch:
        return batch["cu_seqlens"].tolist(), batch["max_seqlen"]
    return list(dict.fromkeys(batch["cu_seq_lens_q"].tolist())), batch["max_length_q"]


@on("collate", WITH_POSITIONS)
@given(rows=sft_rows(), multiple=multiples)
def test_positions_count_only_real_tokens(collate, rows, multiple):
    positions = unpadded(collate(rows, multiple=multiple), "position_ids")
    assert positions == [list(range(len(row["input_ids"]))) for row in rows]


@cache
def qwen2_vl():
    with torch.device("meta"):  # Positions need no weights.
        layers = {"text_config": {"num_hidden_layers": 1}, "vision_config": {"depth": 1}}
        return transformers.Qwen2VLModel(transformers.Qwen2VLConfig(**layers))


@given(rows=sft_rows(), side=st.sampled_from(["right", "left"]))
def test_on_text_every_m_rope_axis_holds_the_plain_positions(rows, side):
    """Qwen2-VL's time, height and width, against the reference's one axis."""
    batch = reference.collate_sft(rows, padding_side=side, return_tensors="pt")
    ids, mask = batch["input_ids"], batch["attention_mask"]
    axes, _ = qwen2_vl().get_rope_index(ids, torch.zeros_like(ids), attention_mask=mask)
    assert axes.tolist() == [batch["position_ids"].tolist()] * 3


@on("collate", FLAT)
@given(rows=sft_rows())
def test_positions_restart_in_each_document(collate, rows):
    wanted = [position for row in rows for position in range(len(row["input_ids"]))]
    assert collate(rows)["position_ids"].tolist() == [wanted]


@on("collate", FLAT)
@given(rows=sft_rows(), multiple=multiples)
def test_boundaries_mark_each_document_and_then_the_padding(collate, rows, multiple):
    batch = collate(rows, multiple=multiple)
    (ids,), (offsets, longest) = batch["input_ids"].tolist(), boundaries(batch)
    padding = ids[len(joined(rows)) :]
    wanted = [row["input_ids"] for row in rows] + ([padding] if padding else [])
    assert documents(ids, offsets) == wanted
    assert type(longest) is int and longest == max(map(len, wanted))


@on("collate", FLAT)
@given(rows=sft_rows(), multiple=multiples)
def test_attention_finds_the_same_boundaries_in_the_positions(collate, rows, multiple):
    """transformers reads them from `position_ids`: one way for flash attention, one for sdpa."""
    batch = collate(rows, multiple=multiple)
    positions, (offsets, longest) = torch.as_tensor(batch["position_ids"]), boundaries(batch)
    (for_flash, _), (longest_for_flash, _) = prepare_fa_kwargs_from_position_ids(positions)
    assert (for_flash.tolist(), int(longest_for_flash)) == (offsets, longest)
    for_sdpa = find_packed_sequence_indices(positions)  # None stands for a single document.
    numbers = torch.zeros_like(positions) if for_sdpa is None else for_sdpa
    assert numbers.tolist() == reference.seq_idx(offsets, offsets[-1]).tolist()


@given(rows=sft_rows(), multiple=st.integers(1, 9))
def test_padded_documents_have_both_kinds_of_boundaries(rows, multiple):
    batch = reference.collate_sft(rows, padding_free=True, pad_documents_to_multiple_of=multiple)
    params = reference.packed_seq_params(batch)
    real = [row["input_ids"] for row in rows]
    padded = [ids + [0] * (-len(ids) % multiple) for ids in real]
    assert documents(batch["input_ids"][0].tolist(), params["cu_seqlens_q_padded"]) == padded
    assert params["cu_seqlens_q"].tolist() == [0, *accumulate(map(len, real))]
    assert params["cu_seqlens_q"].dtype == params["cu_seqlens_q_padded"].dtype == np.int32
    assert params["max_seqlen_q"] == max(map(len, padded))


def packed_seq_params(_, offsets, total):
    from megatron.core.packed_seq_params import PackedSeqParams

    offsets = torch.tensor(offsets, dtype=torch.int32)
    return PackedSeqParams(qkv_format="thd", cu_seqlens_q=offsets, total_tokens=total).seq_idx


def megatron_seq_idx(offsets, total):
    return MEGATRON.run(packed_seq_params, 1, offsets, total)[0]


@on("seq_idx", {"reference": reference.seq_idx, "megatron": megatron_seq_idx}, megatron=long)
@given(lengths=st.lists(st.integers(0, 5), min_size=1, max_size=6), tail=st.integers(0, 3))
def test_seq_idx_numbers_every_document_and_the_tail(seq_idx, lengths, tail):
    """An empty document uses up a number."""
    wanted = [number for number, length in enumerate([*lengths, tail]) for _ in range(length)]
    assert seq_idx([0, *accumulate(lengths)], len(wanted)).tolist() == [wanted]
