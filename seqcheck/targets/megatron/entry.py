"""seqcheck's version of pretrain_gpt.py, an entry script that no wheel ships.

It sets up each rank's process groups and micro-batches, and has the `get_batch`. `distribute_batch`
is the recipe of megatron.batch.
"""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from megatron.core import parallel_state, utils
from megatron.core.datasets.blended_dataset import BlendedDataset
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.multi_token_prediction import mtp_on_this_rank
from megatron.core.transformer.pipeline_parallel_layer_layout import PipelineParallelLayerLayout
from torch.utils.data import default_collate

from seqcheck.targets.megatron.dataset_recipes import (
    Messages,
    open_gpt_dataset,
    sft_dataset,
    write_after_filler,
)
from seqcheck.targets.megatron.megatron_releases import (
    BROADCAST_IN_CORE,
    DYNAMIC_CP,
    FLATTENED_PACKS,
    accepted,
    has_trait,
)
from seqcheck.targets.packed_params import with_params_as_fields
from seqcheck.targets.recipe import Record
from seqcheck.trace.vocabulary import PAD

Batch = dict[str, Any]
Loader = Iterator[Batch] | None
"""A data iterator. Usually only the first TP rank has one."""
GetBatch = Callable[[Loader, Any, int | None], Batch]
"""Takes a loader, the job's arguments and a virtual stage. Returns the model's input."""

BOUNDARY_KEYS = ("cu_seqlens", "cu_seqlens_padded", "max_seqlen")
BATCH_KEYS = (
    "tokens", "labels", "loss_mask", "position_ids", "attention_mask", "local_cp_size",
    *BOUNDARY_KEYS,
)  # fmt: skip


def stage_roles(args: Any, vp_stage: int | None) -> frozenset[str]:
    """Return which of the roles `first`, `last` and `mtp` this pipeline stage has."""
    place = {"ignore_virtual": False, "vp_stage": vp_stage}
    layers = accepted(
        mtp_on_this_rank,
        config=args,
        layout=args.pipeline_model_parallel_layout,
        mtp_num_layers=args.mtp_num_layers,
        pp_group=parallel_state.get_pipeline_model_parallel_group(),
    )
    roles = {
        "first": parallel_state.is_pipeline_first_stage(**place),
        "last": parallel_state.is_pipeline_last_stage(**place),
        "mtp": mtp_on_this_rank(**layers, **place),
    }
    return frozenset(name for name, held in roles.items() if held)


def get_batch(loader: Loader, args: Any, vp_stage: int | None) -> Batch:
    """Return the model's input on this rank, as the entry script would."""
    roles = stage_roles(args, vp_stage)
    if not roles and not args.sft:
        return {}
    fetch = batch_from_core if has_trait(BROADCAST_IN_CORE) else batch_before_0_18
    return fetch(loader, args, roles)


def with_packed_seq_params(batch: Batch, args: Any) -> Batch:
    """Return a packed batch with `packed_seq_params`, made as the entry scripts make them.

    The scripts read the first row of the boundaries, and prefer the padded ones.
    """
    if batch.get("cu_seqlens") is None or batch.get("packed_seq_params") is not None:
        return batch
    offsets = torch.atleast_2d(batch["cu_seqlens"])[0]
    if (padded := batch.get("cu_seqlens_padded")) is not None:
        offsets = padded = torch.atleast_2d(padded)[0]
    local = batch.get("local_cp_size")
    longest = int(torch.as_tensor(batch["max_seqlen"]).max())
    optional = accepted(
        PackedSeqParams,
        local_cp_size=None if local is None else int(local),
        cp_group=batch.get("dynamic_cp_group") or batch.get("hybrid_cp_group"),
        # Megatron derives `seq_idx` from this.
        total_tokens=int(offsets[-1]) if args.is_hybrid_model else None,
        tokens_per_sample=args.seq_length,
    )
    params = PackedSeqParams("thd", offsets, offsets, padded, padded, longest, longest, **optional)
    return batch | {"packed_seq_params": params}


def batch_from_core(loader: Loader, args: Any, roles: frozenset[str]) -> Batch:
    hybrid = args.hybrid_context_parallel
    loaded: Batch = dict.fromkeys(BATCH_KEYS) | next(loader) if loader else {}
    loaded |= {key: loaded[key].cuda() for key in BATCH_KEYS if loaded.get(key) is not None}
    # Some of these were renamed in 0.19 and in 0.21, but their order has stayed.
    batch: Batch = utils.get_batch_on_this_tp_rank(
        loaded,
        args.sft,
        hybrid,
        args.create_attention_mask_in_dataloader,
        parallel_state.get_tensor_model_parallel_src_rank(),
        parallel_state.get_tensor_model_parallel_group(),
        args.context_parallel_size,
        parallel_state.get_tensor_model_parallel_rank(),
        args.micro_batch_size,
        args.seq_length,
        "mtp" in roles,
        args.pipeline_model_parallel_size,
        parallel_state.is_pipeline_first_stage(),
        parallel_state.is_pipeline_last_stage(),
    )
    if has_trait(FLATTENED_PACKS):
        batch = utils.flatten_batch_for_packed_sequences(batch)
    # The padding cut moves the boundaries, so with that cut a middle stage must cut too.
    if not roles and not args.pad_in_cut:
        return {key: batch[key] for key in BOUNDARY_KEYS}
    if has_trait(DYNAMIC_CP):
        groups = parallel_state.get_dynamic_data_context_parallel_groups
    else:
        groups = parallel_state.get_hybrid_data_context_parallel_groups
    cp_group = parallel_state.get_context_parallel_group()
    if not args.pad_in_cut:
        batch = utils.get_batch_on_this_cp_rank(batch, hybrid, cp_group, groups)
        return batch
    from megatron.core.context_parallel import get_batches_on_this_cp_rank

    cut = get_batches_on_this_cp_rank(
        batch,
        "zigzag",
        hybrid,
        cp_group,
        (),
        groups,
        use_per_sequence_balancing=True,
        sequence_parallel=args.sequence_parallel,
        tp_group=parallel_state.get_tensor_model_parallel_group(),
        tokens_per_sample=args.seq_length,
    )
    return dict(cut.get_batch(), packed_seq_params=cut.get_packed_seq_params())


def batch_before_0_18(loader: Loader, args: Any, roles: frozenset[str]) -> Batch:
    from megatron.training import global_vars
    from megatron.training.utils import get_batch_on_this_tp_rank

    global_vars.set_args(args)
    batch: Batch = get_batch_on_this_tp_rank(loader, "mtp" in roles)
    metadata = {key: batch.pop(key, None) for key in (*BOUNDARY_KEYS, "local_cp_size")}
    if not roles:
        return metadata
    if metadata["cu_seqlens"] is None:
        batch = utils.get_batch_on_this_cp_rank(batch)
    else:
        batch, _ = utils.get_thd_batch_on_this_cp_rank(
            batch, metadata["cu_seqlens"][0], metadata["cu_seqlens_padded"], metadata["max_seqlen"]
        )
    return batch | metadata


def state_now() -> dict[str, Any]:
    return {name: value for name, value in vars(parallel_state).items() if name.isupper()}


UNSTARTED = state_now()
"""The globals of `parallel_state` before it has any process group."""


def start_job(arguments: dict[str, Any], *, hybrid: bool = False, for_model: bool = False) -> Any:
    """Put the job's process groups in force, and return Megatron's `args`.

    `for_model` also makes the groups of `on_one_rank`.
    """
    args = SimpleNamespace(**arguments, pipeline_model_parallel_layout=None)
    pp = args.pipeline_model_parallel_size
    virtual = args.virtual_pipeline_model_parallel_size
    embedding_stages = {0, pp - 1}
    if args.mtp_before_last_stage:
        layers = [["decoder"] for _ in range(pp * (virtual or 1))]
        layers[0] = ["embedding", "decoder"]
        layers[-2:] = [["decoder", "decoder", "mtp"], ["loss"]]
        args.pipeline_model_parallel_layout = PipelineParallelLayerLayout(layers, pp)
        if for_model:  # An MTP layer has a copy of the embedding, whose gradient joins the sum.
            embedding_stages.add(pp - 2)
    if for_model:
        groups_of(True)
    # Hybrid CP is called dynamic from 0.20.0.
    dynamic = accepted(parallel_state.initialize_model_parallel, dynamic_context_parallel=hybrid)
    state = groups_of(
        for_model,
        tuple(sorted(embedding_stages)),
        tensor_model_parallel_size=args.tensor_model_parallel_size,
        pipeline_model_parallel_size=pp,
        context_parallel_size=args.context_parallel_size,
        **(dynamic or {"hybrid_context_parallel": hybrid}),
    )
    vars(parallel_state).update(state)
    parallel_state.set_virtual_pipeline_model_parallel_world_size(virtual)
    return args


@cache
def groups_of(for_model: bool, embedding_stages: Sequence[int] = (0,), **layout: int) -> Any:
    """Make a layout's process groups, and return the globals of `parallel_state` that hold them."""
    vars(parallel_state).update(UNSTARTED)
    create = parallel_state.create_group
    with patch.object(parallel_state, "create_group", create if for_model else once(create)):
        parallel_state.initialize_model_parallel(
            create_gloo_process_groups=False,
            get_embedding_ranks=lambda ranks: [ranks[stage] for stage in embedding_stages],
            **layout,
        )
    return state_now()


def once(create_group: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `create_group`, so that groups of the same ranks are one group.

    Megatron makes some 20 groups for each rank, and gloo gives each a thread that polls. Sharing is
    safe with no model, since all collectives then block.
    """
    made: dict[tuple[int, ...], Any] = {}

    def shared(ranks: list[int], *args: Any, **kwargs: Any) -> Any:
        if tuple(ranks) not in made:
            made[tuple(ranks)] = create_group(ranks, *args, **kwargs)
        return made[tuple(ranks)]

    return shared


def on_one_rank() -> Any:
    """Return a context in which Megatron sees no TP, PP or CP."""
    return patch.multiple(parallel_state, **groups_of(True))


def indices_of_rank() -> tuple[int, int, int]:
    """Return this rank's pipeline stage, its index among the DP and CP ranks, and its TP rank."""
    return (
        parallel_state.get_pipeline_model_parallel_rank(),
        parallel_state.get_data_parallel_rank(with_context_parallel=True),
        parallel_state.get_tensor_model_parallel_rank(),
    )


def pretraining_samples(
    args: Any, documents: list[list[int]], count: int, blended: bool = False, **settings: Any
) -> list[Batch]:
    mask = args.create_attention_mask_in_dataloader
    with tempfile.TemporaryDirectory() as folder:
        prefix = f"{folder}/data"
        indices = range(write_after_filler(prefix, documents))
        data = open_gpt_dataset(
            prefix, indices, args.seq_length, count, create_attention_mask=mask, **settings
        )
        if blended:  # As with several data paths. Each sample then carries a `dataset_id`.
            data = BlendedDataset([data], [1.0], len(data), data.config)
        return [data[index] for index in range(count)]


def sft_samples(
    args: Any, packs: list[Messages], both: bool = False, **settings: Any
) -> list[Batch]:
    """Return SFTDataset's samples of the packs.

    With `both`, a sample has unpadded boundaries beside the padded ones, as a custom loader's may.
    """
    data = sft_dataset(packs, None, args.seq_length, **settings)
    samples = [data[index] for index in range(len(packs))]
    if both:
        for sample in samples:
            before = torch.nn.functional.pad(sample["tokens"].ne(PAD).cumsum(0), (1, 0))
            padded = sample["cu_seqlens_padded"] = sample["cu_seqlens"]
            sample["cu_seqlens"] = before[padded].int()
    return samples


def micro_batches(args: Any, data: dict[str, Any]) -> list[Batch]:
    """Return the micro-batches of all DP replicas."""
    samples = sft_samples(args, **data) if args.sft else pretraining_samples(args, **data)
    size = args.micro_batch_size
    return [default_collate(samples[at : at + size]) for at in range(0, len(samples), size)]


def distribute_batch(
    record: Record,
    data: dict[str, Any],
    arguments: dict[str, Any],
    hybrid_groups: bool,
    ranks_per_sample: int,
    as_int32: str | None,
    omit_mask: bool,
    get_batch: GetBatch = get_batch,
) -> None:
    """Record a replica's micro-batch, and what `get_batch` gives each of this rank's stages.

    `as_int32` and `omit_mask` imitate a custom loader.
    """
    # torch then fills each new buffer with a marker, so data that was never sent shows.
    torch.use_deterministic_algorithms(True)
    args = start_job(arguments, hybrid=hybrid_groups)
    virtual = args.virtual_pipeline_model_parallel_size
    vp_stages = range(virtual) if virtual else [None]
    roles = tuple(stage_roles(args, vp_stage) for vp_stage in vp_stages)
    stage, peer, tp_rank = indices_of_rank()
    replica = peer // ranks_per_sample
    record.place = (replica, roles)
    batch = None
    if tp_rank == 0 and (args.sft or any(roles)):
        batch = micro_batches(args, data)[replica]
        if args.hybrid_context_parallel:
            batch["local_cp_size"] = torch.tensor([ranks_per_sample], dtype=torch.int32)
        if stage == 0:
            record.add_collated(batch)
        if as_int32:
            batch[as_int32] = batch[as_int32].int()
        if omit_mask:
            del batch["attention_mask"]
    for vp_stage in vp_stages:
        loader = iter([dict(batch)]) if batch else None
        given = with_packed_seq_params(get_batch(loader, args, vp_stage), args)
        read = {key: given.get(key) for key in (*BATCH_KEYS, "packed_seq_params")}
        record.add_model_input(with_params_as_fields(read))
