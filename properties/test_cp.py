"""Context parallelism: clauses 9, 10, 15 and 16. An adapter, `cut(cp, batch)`, lists the shards."""

from functools import cache, partial

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.experimental._attention import context_parallel_unshard

from seqcheck import Layout, reference
from seqcheck.strategies import layouts, sft_rows

from .batches import (
    IGNORE,
    documents,
    group_sizes,
    known_fault,
    lists,
    long,
    megatron_batch,
    on,
    wanted_predictions,
    with_advantages,
    with_causal_mask,
)
from .ranks import MEGATRON, RANKS, WORLD_SIZE


def reference_cut(cp, batch, cut="zigzag"):
    return [reference.shard(batch, Layout(cp=cp), rank, cut=cut) for rank in range(cp)]


def torch_cut(group, batch):
    """What Accelerate's `maybe_context_parallel` calls. It cuts its buffers in place."""
    axes = [2 if key == "attention_mask" else field.ndim - 1 for key, field in batch.items()]
    mesh = DeviceMesh.from_group(group, "cpu")
    with context_parallel(mesh, buffers=list(batch.values()), buffer_seq_dims=axes):
        return {key: field.clone() for key, field in batch.items()}


def megatron_cut(group, batch, **options):
    from megatron.core.utils import get_batch_on_this_cp_rank

    return get_batch_on_this_cp_rank(batch, False, group, **options)


def megatron_document_cut(group, batch):
    """The per-document cut in plain torch. Megatron's other one needs TransformerEngine."""
    from megatron.core.context_parallel.utils import get_batches_on_this_cp_rank

    views = get_batches_on_this_cp_rank(
        batch, "zigzag", False, group, use_per_sequence_balancing=True
    )
    return views.get_batch()


ZIGZAG = {
    "reference": reference_cut,
    "torch": partial(RANKS.run, torch_cut),
    "megatron": partial(MEGATRON.run, megatron_cut),
}
CONTIGUOUS = {
    "reference": partial(reference_cut, cut="contiguous"),
    "megatron": partial(MEGATRON.run, partial(megatron_cut, use_contiguous_cp=True)),
}
PER_DOCUMENT = {
    "reference": partial(reference_cut, cut="per_document"),
    "megatron": partial(MEGATRON.run, megatron_document_cut),
}


def zigzag(values, cp, rank):
    size = len(values) // (2 * cp)
    chunks = documents(values, range(0, len(values) + 1, size))
    return chunks[rank] + chunks[2 * cp - 1 - rank]


@on("cut", ZIGZAG, megatron=long)
@given(rows=sft_rows().map(with_advantages), cp=group_sizes)
def test_a_rank_holds_one_early_chunk_and_one_late_chunk_of_every_field(cut, rows, cp):
    batch = megatron_batch(rows, pad_to_multiple_of=2 * cp)
    for rank, shard in enumerate(cut(cp, batch)):
        for key, field in lists(batch).items():
            assert shard[key].tolist() == [zigzag(row, cp, rank) for row in field]


@on("cut", CONTIGUOUS, megatron=long)
@given(rows=sft_rows(), cp=group_sizes)
def test_contiguous_shards_join_to_the_batch(cut, rows, cp):
    batch = megatron_batch(rows, pad_to_multiple_of=2 * cp)
    shards = cut(cp, batch)
    assert lists({key: torch.cat([s[key] for s in shards], 1) for key in batch}) == lists(batch)


@on("cut", PER_DOCUMENT, megatron=long)
@given(rows=sft_rows(), cp=group_sizes)
def test_each_document_is_cut_alone_and_its_boundaries_stay_whole(cut, rows, cp):
    batch = megatron_batch(rows, padding_free=True, pad_documents_to_multiple_of=2 * cp)
    padded = documents(batch["tokens"][0].tolist(), batch["cu_seqlens_padded"][0])
    for rank, shard in enumerate(cut(cp, batch)):
        assert shard["tokens"].tolist() == [[t for ids in padded for t in zigzag(ids, cp, rank)]]
        for key in ("cu_seqlens", "cu_seqlens_padded", "max_seqlen"):
            assert shard[key].tolist() == batch[key].tolist()


@given(rows=sft_rows(), cp=group_sizes, cut=st.sampled_from(["zigzag", "contiguous"]))
def test_labels_are_shifted_before_the_cut(rows, cp, cut):
    """Shifting a shard would lose the target at each chunk's end, or take it from another chunk."""
    batch = reference.collate_sft(rows, pad_to_multiple_of=2 * cp)
    trained = [
        (token, label)
        for shard in reference_cut(cp, batch, cut)
        for token, label in zip(shard["input_ids"].flat, shard["shift_labels"].flat, strict=True)
        if label != IGNORE
    ]
    assert sorted(trained) == sorted(wanted_predictions(rows))


@on("cut", ZIGZAG, megatron=long)
@given(rows=sft_rows(), cp=group_sizes)
def test_a_dense_mask_is_cut_by_its_queries_and_keeps_every_key(cut, rows, cp):
    batch = with_causal_mask(megatron_batch(rows, pad_to_multiple_of=2 * cp))
    queries = batch["attention_mask"][0, 0].tolist()
    for rank, shard in enumerate(cut(cp, batch)):
        assert shard["attention_mask"].tolist() == [[zigzag(queries, cp, rank)]] * len(rows)


@on("cut", {name: ZIGZAG[name] for name in ("reference", "torch")})
@given(rows=sft_rows(), cp=group_sizes, axes=st.sampled_from([3, 4]), axes_at=st.integers(0, 1))
def test_every_axis_of_the_positions_is_cut_with_the_tokens(cut, rows, cp, axes, axes_at):
    """M-RoPE's positions are [axes, rows, width] or [rows, axes, width]."""

    def positions(tokens):
        return torch.stack([tokens * axes + axis for axis in range(axes)], axes_at)

    batch = megatron_batch(rows, pad_to_multiple_of=2 * cp)
    for shard in cut(cp, batch | {"position_ids": positions(batch["tokens"])}):
        assert shard["position_ids"].tolist() == positions(shard["tokens"]).tolist()


@on(
    "cut",
    ZIGZAG,
    torch=known_fault("By design, it makes a contiguous cut instead.", pytest.fail.Exception),
    megatron=long,
)
@given(rows=sft_rows(), cp=group_sizes)
def test_a_width_that_the_chunks_do_not_divide_is_refused(cut, rows, cp):
    batch = megatron_batch(rows)
    assume(batch["tokens"].shape[1] % (2 * cp))
    with pytest.raises((ValueError, RuntimeError), match=r"would lose tokens|invalid for input"):
        cut(cp, batch)


@given(
    rows=sft_rows(),
    layout=layouts(),
    cut=st.sampled_from(["zigzag", "per_document", "contiguous"]),
)
def test_unshard_undoes_every_cut_in_every_layout(rows, layout, cut):
    multiple = 2 * layout.cp * layout.sp
    batch = reference.collate_sft(rows, padding_free=True, pad_documents_to_multiple_of=multiple)
    group = layout.group(layout.world_size - 1, "cp", "sp")
    shards = {rank: reference.shard(batch, layout, rank, cut=cut) for rank in group}
    assert lists(reference.unshard(shards, layout, cut=cut)) == lists(reference.shift_labels(batch))


def reference_unshard(cp, shards):
    return [reference.unshard(dict(enumerate(shards)), Layout(cp=cp))]


def torch_unshard(group, shards):
    mine, mesh = shards[group.rank()], DeviceMesh.from_group(group, "cpu")
    fields = context_parallel_unshard(mesh, list(mine.values()), [1] * len(mine))
    return dict(zip(mine, fields, strict=True))


@on(
    "unshard",
    {"reference": reference_unshard, "torch": partial(RANKS.run, torch_unshard)},
)
@given(rows=sft_rows(), cp=group_sizes)
def test_zigzag_shards_are_put_back_in_order(unshard, rows, cp):
    batch = megatron_batch(rows, pad_to_multiple_of=2 * cp)
    for whole in unshard(cp, reference_cut(cp, batch)):
        assert lists(whole) == lists(batch)


def reference_hybrid_cut(size, batch):
    return [reference.shard(batch, Layout(dp=size // 2, cp=2), rank) for rank in range(size)]


@cache
def megatron_hybrid_groups():
    from megatron.core import parallel_state

    parallel_state.initialize_model_parallel(
        context_parallel_size=2, dynamic_context_parallel=True, create_gloo_process_groups=False
    )
    return parallel_state.get_dynamic_data_context_parallel_groups


def megatron_hybrid_cut(_, batch):
    from megatron.core.utils import get_batch_on_this_cp_rank

    shard = get_batch_on_this_cp_rank(batch, True, None, megatron_hybrid_groups())
    return {"tokens": shard["tokens"]}


@on(
    "cut",
    {"reference": reference_hybrid_cut, "megatron": partial(MEGATRON.run, megatron_hybrid_cut)},
    megatron=long,
)
@given(rows=sft_rows(max_rows=1, max_tokens=20), local=st.sampled_from([1, 2, 4]))
def test_hybrid_cp_cuts_a_sample_over_its_own_number_of_neighbours(cut, rows, local):
    batch = megatron_batch(rows, pad_to_multiple_of=2 * local)
    (tokens,) = batch["tokens"].tolist()
    shards = cut(WORLD_SIZE, batch | {"local_cp_size": torch.tensor([local], dtype=torch.int32)})
    for rank, shard in enumerate(shards):
        assert shard["tokens"].tolist() == [zigzag(tokens, local, rank % local)]
