"""Pipeline stages: clauses 12 and 15. An adapter lists what each stage holds, first to last."""

from functools import partial

from hypothesis import given
from hypothesis import strategies as st

from seqcheck import Layout, reference
from seqcheck.strategies import sft_rows

from .batches import lists, long, megatron_batch, on, with_advantages
from .ranks import MEGATRON
from .test_tp import megatron_broadcast

INPUTS, TARGETS = {"tokens", "position_ids"}, {"labels", "loss_mask"}
BOUNDARIES = {"cu_seqlens", "cu_seqlens_padded", "max_seqlen"}


def reference_stages(batch, pp, chunks, mtp_stage=None):
    return [
        reference.stage_fields(
            batch,
            Layout(pp=pp),
            rank,
            virtual_stage=chunk,
            virtual_stages=chunks,
            mtp=chunk * pp + rank == mtp_stage,
        )
        for chunk in range(chunks)
        for rank in range(pp)
    ]


def play_each_stage(group, batch, pp, chunks, mtp_stage):
    """Stages exchange no batches, so one TP group can take each stage's place in turn."""
    from megatron.core import parallel_state

    parallel_state.set_pipeline_model_parallel_world_size(pp)
    parallel_state.set_virtual_pipeline_model_parallel_world_size(chunks if chunks > 1 else None)
    stages = []
    for stage in range(chunks * pp):
        chunk, rank = divmod(stage, pp)
        parallel_state.set_pipeline_model_parallel_rank(rank)
        first = parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=chunk)
        last = parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=chunk)
        mtp = stage == mtp_stage
        stages.append(megatron_broadcast(group, batch, mtp=mtp, stages=pp, first=first, last=last))
    return stages


def megatron_stages(batch, pp, chunks, mtp_stage=None, *, tp_rank):
    return MEGATRON.run(play_each_stage, 2, batch, pp, chunks, mtp_stage)[tp_rank]


# Megatron's sender and its receivers choose their fields in separate code.
on_stages = on(
    "stages",
    {
        "reference": reference_stages,
        "megatron_sender": partial(megatron_stages, tp_rank=0),
        "megatron_receiver": partial(megatron_stages, tp_rank=1),
    },
    megatron_sender=long,
    megatron_receiver=long,
)

packs = sft_rows().map(partial(megatron_batch, padding_free=True, pad_documents_to_multiple_of=4))
# (PP ranks, virtual stages on each). Megatron takes virtual stages only with several ranks.
pipelines = st.just((1, 1)) | st.tuples(st.integers(2, 4), st.integers(1, 3))


def only(keys, batch):
    return lists({key: value for key, value in batch.items() if key in keys})


@on_stages
@given(batch=packs, pipeline=pipelines)
def test_only_the_first_stage_holds_the_inputs(stages, batch, pipeline):
    first, *others = stages(batch, *pipeline)
    assert only(INPUTS, first) == only(INPUTS, batch)
    assert not any(INPUTS & held.keys() for held in others)


@on_stages
@given(batch=packs, pipeline=pipelines)
def test_only_the_last_stage_holds_the_targets(stages, batch, pipeline):
    *others, last = stages(batch, *pipeline)
    assert only(TARGETS, last) == only(TARGETS, batch)
    assert not any(TARGETS & held.keys() for held in others)


@on_stages
@given(batch=packs, pipeline=pipelines)
def test_every_stage_holds_the_boundaries(stages, batch, pipeline):
    """A middle stage gets no tokens, yet its attention must keep the documents apart."""
    for held in stages(batch, *pipeline):
        assert only(BOUNDARIES, held) == only(BOUNDARIES, batch)


@on_stages
@given(batch=packs, pipeline=pipelines, data=st.data())
def test_a_stage_with_mtp_layers_holds_the_whole_batch(stages, batch, pipeline, data):
    pp, chunks = pipeline
    stage = data.draw(st.integers(0, pp * chunks - 1))
    assert lists(stages(batch, pp, chunks, stage)[stage]) == lists(batch)


@given(batch=sft_rows().map(with_advantages).map(megatron_batch), pipeline=pipelines)
def test_only_the_last_stage_holds_the_advantages(batch, pipeline):
    *others, last = reference_stages(batch, *pipeline)
    assert last["advantages"].tolist() == batch["advantages"].tolist()
    assert not any("advantages" in held for held in others)
