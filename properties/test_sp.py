"""The two things called sequence parallelism: Ulysses (clause 11), and Megatron's (clause 13)."""

from functools import partial

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from seqcheck import Layout, reference
from seqcheck.strategies import sft_rows

from .batches import IGNORE, group_sizes, known_fault, long, on, wanted_predictions, with_advantages
from .ranks import MEGATRON, RANKS, WORLD_SIZE

collate = partial(reference.collate_sft, return_tensors="pt")


def reference_ulysses(sp, batch):
    return [reference.shard(batch, Layout(sp=sp), rank) for rank in range(sp)]


def start_deepspeed(_):
    import deepspeed

    # Otherwise it compiles its shared-memory collectives, which takes minutes.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo")


def first_shard(group, batch):
    """The adapter works through every rank's batch in turn, starting with the first rank's."""
    from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPDataLoaderAdapter

    return next(UlyssesSPDataLoaderAdapter([batch], group.rank(), group, group.size(), "cpu"))


def deepspeed_ulysses(sp, batch):
    RANKS.run(start_deepspeed, WORLD_SIZE)
    return RANKS.run(first_shard, sp, batch)


ULYSSES = {"reference": reference_ulysses, "deepspeed": deepspeed_ulysses}


@on("cut", ULYSSES, deepspeed=long)
@given(rows=sft_rows().map(with_advantages), sp=group_sizes)
def test_ulysses_shards_are_equal_parts_in_the_order_of_their_ranks(cut, rows, sp):
    """Positions are cut with the tokens, and do not start again from 0 on each rank."""
    batch = collate(rows, pad_to_multiple_of=sp)
    for rank, shard in enumerate(cut(sp, batch)):
        for key in ("input_ids", "position_ids", "attention_mask", "advantages"):
            assert shard[key].tolist() == batch[key].chunk(sp, 1)[rank].tolist()


@on("cut", ULYSSES, deepspeed=long)
@given(rows=sft_rows(), sp=group_sizes)
def test_no_target_is_lost_where_two_ulysses_shards_meet(cut, rows, sp):
    trained = []
    for shard in cut(sp, collate(rows, pad_to_multiple_of=sp)):
        assert "labels" not in shard  # The model would shift them again.
        live = shard["shift_labels"] != IGNORE
        tokens, targets = shard["input_ids"][live], shard["shift_labels"][live]
        trained += zip(tokens.tolist(), targets.tolist(), strict=True)
    assert sorted(trained) == sorted(wanted_predictions(rows))


@on("cut", ULYSSES, deepspeed=long)
@given(rows=sft_rows(), sp=group_sizes)
def test_a_width_that_ulysses_cannot_divide_is_refused(cut, rows, sp):
    batch = collate(rows)
    assume(batch["input_ids"].shape[1] % sp)
    with pytest.raises(ValueError, match=r"would lose tokens|isn't divisible"):
        cut(sp, batch)


@on(
    "cut",
    ULYSSES,
    deepspeed=[long, known_fault("It reads a second axis of the 1-D boundaries.", IndexError)],
)
@given(rows=sft_rows(), sp=group_sizes)
def test_ulysses_leaves_the_boundaries_of_a_flat_batch_whole(cut, rows, sp):
    batch = collate(rows, padding_free=True, pad_to_multiple_of=sp)
    for shard in cut(sp, batch):
        assert shard["cu_seqlens"].tolist() == batch["cu_seqlens"].tolist()


@given(rows=sft_rows(), cp=group_sizes, sp=group_sizes)
def test_ulysses_divides_the_shard_of_its_cp_rank(rows, cp, sp):
    batch, layout = collate(rows, pad_to_multiple_of=2 * cp * sp), Layout(cp=cp, sp=sp)
    for rank in range(layout.world_size):
        here = layout.coordinates(rank)
        of_cp_rank = reference.shard(batch, Layout(cp=cp), here.cp)["input_ids"]
        held = reference.shard(batch, layout, rank)["input_ids"]
        assert held.tolist() == of_cp_rank.chunk(sp, 1)[here.sp].tolist()


def reference_split(tp, activations):
    """For each TP rank, its piece and the pieces gathered again."""
    pieces = [reference.split_activations(activations, Layout(tp=tp), rank) for rank in range(tp)]
    return [(piece, reference.gather_activations(pieces)) for piece in pieces]


def megatron_split(group, activations):
    from megatron.core import tensor_parallel

    piece = tensor_parallel.scatter_to_sequence_parallel_region(activations, group)
    return piece, tensor_parallel.gather_from_sequence_parallel_region(piece, group=group)


SPLITS = {"reference": reference_split, "megatron": partial(MEGATRON.run, megatron_split)}


def activations(length, rows=1):
    """[sequence, batch, hidden], as Megatron has them, with no value twice."""
    return torch.arange(length * rows * 2.0).view(length, rows, 2)


@on("split", SPLITS, megatron=long)
@given(tp=group_sizes, each=st.integers(1, 5), rows=st.integers(1, 3))
def test_tp_ranks_split_activations_in_order_and_gather_them_back(split, tp, each, rows):
    whole = activations(tp * each, rows)
    for rank, (piece, gathered) in enumerate(split(tp, whole)):
        assert piece.tolist() == whole[rank * each : (rank + 1) * each].tolist()
        assert gathered.tolist() == whole.tolist()


@on("split", SPLITS, megatron=long)
@given(tp=group_sizes, length=st.integers(1, 20))
def test_activations_that_tp_cannot_divide_are_refused(split, tp, length):
    assume(length % tp)
    with pytest.raises((ValueError, AssertionError), match=r"would lose tokens|be divisible"):
        split(tp, activations(length))
