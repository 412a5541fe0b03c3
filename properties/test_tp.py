"""The grid of ranks and tensor parallelism: clause 8."""

from dataclasses import replace
from functools import cache, partial

import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader, IterableDataset

from seqcheck import Layout, reference
from seqcheck.strategies import layouts, sft_rows

from .batches import group_sizes, known_fault, lists, long, megatron_batch, on, with_causal_mask
from .ranks import MEGATRON, RANKS, WORLD_SIZE


def reference_groups(layout, axis):
    return sorted({tuple(layout.group(rank, axis)) for rank in range(layout.world_size)})


def rank_generator(_, layout, axis):
    from megatron.core.parallel_state import RankGenerator

    sizes = {"tp": layout.tp, "cp": layout.cp, "dp": layout.dp, "pp": layout.pp, "ep": 1}
    return sorted(map(tuple, RankGenerator(**sizes, order="tp-cp-ep-dp-pp").get_ranks(axis)))


def megatron_groups(layout, axis):
    return MEGATRON.run(rank_generator, 1, layout, axis)[0]


@given(layout=layouts(max_world_size=24), axis=st.sampled_from(["dp", "tp", "pp", "cp", "sp"]))
def test_the_groups_of_an_axis_partition_the_ranks(layout, axis):
    groups = reference_groups(layout, axis)
    assert sorted(rank for group in groups for rank in group) == list(range(layout.world_size))
    for group in groups:
        places = [getattr(layout.coordinates(rank), axis) for rank in group]
        assert places == list(range(getattr(layout, axis)))


@on("groups", {"reference": reference_groups, "megatron": megatron_groups}, megatron=long)
@given(layout=layouts(max_world_size=24), axis=st.sampled_from(["dp", "tp", "pp", "cp"]))
def test_ranks_are_numbered_by_tp_then_cp_then_dp_then_pp(groups, layout, axis):
    layout = replace(layout, sp=1)  # Megatron has no Ulysses axis.
    grid = torch.arange(layout.world_size).view(layout.pp, layout.dp, layout.cp, layout.tp)
    along = grid.movedim(["pp", "dp", "cp", "tp"].index(axis), -1).flatten(end_dim=-2)
    assert groups(layout, axis) == sorted(map(tuple, along.tolist()))


def reference_broadcast(group, batch):
    return reference.broadcast_batch(batch if group.rank() == 0 else None, group)


def megatron_broadcast(group, batch, *, mtp=False, stages=1, first=True, last=True):
    """Only the first rank passes the batch. The others know what a job's arguments would say."""
    from megatron.core.utils import get_batch_on_this_tp_rank

    rows, width = batch["tokens"].shape
    absent = dict.fromkeys(["attention_mask", "cu_seqlens", "cu_seqlens_padded", "max_seqlen"])
    held = get_batch_on_this_tp_rank(
        absent | batch if group.rank() == 0 else {},
        has_cu_seqlens="cu_seqlens" in batch,
        dynamic_cp=False,
        create_attention_mask_in_dataloader="attention_mask" in batch,
        broadcast_src_rank=0,
        broadcast_group=group,
        cp_size=2 if "cu_seqlens_padded" in batch else 1,
        tp_rank=group.rank(),
        micro_batch_size=rows,
        seq_length=width,
        mtp_on_this_rank=mtp,
        pipeline_model_parallel_size=stages,
        is_pipeline_first_stage=first,
        is_pipeline_last_stage=last,
    )
    return {key: value for key, value in held.items() if value is not None}


BROADCASTS = {
    "reference": partial(RANKS.run, reference_broadcast),
    "megatron": partial(MEGATRON.run, megatron_broadcast),
}

batches = st.one_of(
    sft_rows().map(megatron_batch),
    sft_rows().map(megatron_batch).map(with_causal_mask),
    sft_rows().map(partial(megatron_batch, padding_free=True)),
    sft_rows().map(partial(megatron_batch, padding_free=True, pad_documents_to_multiple_of=4)),
)


def dtypes(batch):
    return {key: value.dtype for key, value in batch.items()}


@on("broadcast", BROADCASTS, megatron=long)
@given(batch=batches, tp=group_sizes)
def test_every_tp_rank_gets_the_first_ranks_batch(broadcast, batch, tp):
    """The others cannot know how many documents a packed batch holds, and so must be told."""
    for held in broadcast(tp, batch):
        assert (lists(held), dtypes(held)) == (lists(batch), dtypes(batch))


@on(
    "broadcast",
    BROADCASTS,
    megatron=[long, known_fault("The other ranks read an int32 loss_mask as float32.")],
)
@given(rows=sft_rows(), dtype=st.sampled_from([torch.float32, torch.int32]))
def test_a_broadcast_keeps_the_loaders_dtype(broadcast, rows, dtype):
    batch = megatron_batch(rows)
    batch["loss_mask"] = batch["loss_mask"].to(dtype)
    for held in broadcast(2, batch):
        assert (lists(held), dtypes(held)) == (lists(batch), dtypes(batch))


@cache
def mesh(layout):
    return init_device_mesh("cpu", (layout.dp, layout.tp), mesh_dim_names=("dp_shard", "tp"))


def reference_loader(_, layout, examples):
    here = layout.coordinates(dist.get_rank())
    batch = {"examples": examples[here.dp :: layout.dp]} if here.tp == 0 else None
    return reference.broadcast_batch(batch, mesh(layout).get_group("tp"))["examples"].tolist()


class Stream(IterableDataset):
    def __init__(self, examples):
        self.examples = examples

    def __iter__(self):
        return iter(self.examples)


def accelerate_loader(_, layout, examples, stream=False):
    import accelerate

    accelerate.PartialState(cpu=True)
    loader = accelerate.data_loader.prepare_data_loader(
        DataLoader(Stream(examples) if stream else examples),
        torch.device("cpu"),
        put_on_device=True,
        torch_device_mesh=mesh(layout),
    )
    return [int(batch) for batch in loader]


@on(
    "loader",
    {
        "reference": reference_loader,
        "accelerate": accelerate_loader,
        "accelerate_stream": partial(accelerate_loader, stream=True),
    },
    accelerate=long,
    accelerate_stream=[long, known_fault("A dispatched stream gives every replica the same data.")],
)
@given(tp=st.sampled_from([2, 4, 1]), steps=st.integers(1, 5))
def test_tp_ranks_load_the_same_examples_and_replicas_share_them_out(loader, tp, steps):
    layout = Layout(dp=WORLD_SIZE // tp, tp=tp)
    examples = list(range(steps * layout.dp))
    loaded = RANKS.run(loader, WORLD_SIZE, layout, examples)
    assert loaded == [loaded[layout.group(rank, "tp")[0]] for rank in range(WORLD_SIZE)]
    assert sorted(i for rank in layout.group(0, "dp") for i in loaded[rank]) == examples
