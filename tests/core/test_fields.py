"""A row of the field table is all that a per-token field needs."""

import numpy as np
import pyarrow as pa
import pytest
from batches import padded
from verdicts import assert_clean, finding, rules

import seqcheck
from seqcheck import Layout, reference
from seqcheck.core.observation import Observation, Sharding, Snapshot
from seqcheck.rules.judge import judge
from seqcheck.rules.rule import RULES
from seqcheck.trace.run import Run

ROWS = [
    {"input_ids": [5, 6, 7], "advantages": [0.5, 1.5, 2.5]},
    {"input_ids": [8], "advantages": [-1.0]},
]


def with_field(key, make):
    def collate(rows):
        batch = {name: np.array(value) for name, value in padded(rows).items()}
        return batch | {key: make(*batch["input_ids"].shape)}

    return collate


@pytest.mark.parametrize("shape", [lambda b, t: (b, t), lambda b, t: (b,), lambda b, t: (b, 1)])
def test_advantages_may_be_per_token_or_per_row(shape):
    collate = with_field("advantages", lambda *size: np.full(shape(*size), 0.5))
    assert_clean(seqcheck.check(collate, max_examples=20), may_warn=["no-crash"])


def test_advantages_of_another_width_fail_in_the_search_and_the_guard():
    collate = with_field("advantages", lambda rows, width: np.ones((rows, width + 1)))
    found = finding(seqcheck.check(collate, max_examples=20), "fields-aligned")
    assert found.message.startswith("advantages has shape")
    batch = collate([{"input_ids": [5, 6], "labels": [5, 6]}])
    assert rules(seqcheck.check_batch(batch), "failed") == {"fields-aligned"}


@pytest.mark.parametrize("form", [list, pa.Table.from_pylist])
def test_the_reference_keeps_advantages_with_their_tokens(form):
    cut = reference.collate_sft(
        form(ROWS), max_length=2, truncation_mode="keep_end", padding_side="left"
    )
    assert cut["advantages"].tolist() == [[1.5, 2.5], [0, -1]]
    batch = reference.collate_sft(reference.pack(form(ROWS[::-1]), max_length=4))
    assert batch["advantages"].tolist() == [[0.5, 1.5, 2.5, -1]]
    assert reference.shard(batch, Layout(cp=2), 0)["advantages"].tolist() == [[0.5, -1]]
    stages = [reference.stage_fields(batch, Layout(pp=2), rank) for rank in (0, 1)]
    assert ["advantages" in stage for stage in stages] == [False, True]


def test_one_advantage_for_a_row_is_given_to_each_of_its_tokens():
    rows = [row | {"advantages": row["advantages"][0]} for row in ROWS]
    assert reference.collate_sft(rows)["advantages"].tolist() == [[0.5] * 3, [-1, 0, 0]]
    with pytest.raises(ValueError, match="row 0 needs one number as its advantages"):
        reference.collate_sft([{"input_ids": [5, 6, 7], "advantages": [1.0, 2.0]}])


@pytest.mark.parametrize(("cut", "causes"), [("zigzag", []), ("contiguous", ["advantages moved"])])
def test_advantages_must_be_sharded_as_their_tokens_are(cut, causes):

    layout = Layout(cp=2)
    batch = reference.collate_sft([{"input_ids": [16, 17, 18, 19], "advantages": [1, 2, 3, 4]}])
    seen = []
    for rank in range(2):
        shard = reference.shard(batch, layout, rank)
        shard["advantages"] = reference.shard(batch, layout, rank, cut=cut)["advantages"]
        whole, part = [Snapshot.of(batch)], [Snapshot.of(shard)]
        seen.append(Observation(collated=whole, model_input=part, sharding=Sharding()))
    case = seqcheck.Case(examples=(seqcheck.Example(completion=4),), layout=layout)
    found = judge(Run(case, seen), [RULES["shards-reassemble"]])["shards-reassemble"]
    assert [violation.cause for violation in found] == causes


def m_rope(axes, *, rows_first=False, wrong_axis=None, **options):
    def collate(rows):
        batch = reference.collate_sft(rows, **options)
        positions = np.stack([batch["position_ids"]] * axes)
        if wrong_axis is not None:
            positions[wrong_axis] = np.arange(positions.shape[-1])
        kept = {key: batch[key] for key in batch.keys() & {"input_ids", "labels", "attention_mask"}}
        return kept | {"position_ids": positions.swapaxes(0, 1) if rows_first else positions}

    return collate


@pytest.mark.parametrize("axes", [3, 4])
@pytest.mark.parametrize("rows_first", [False, True])
@pytest.mark.parametrize("options", [{"padding_side": "left"}, {"padding_free": True}])
def test_positions_may_have_several_axes(axes, rows_first, options):
    report = seqcheck.check(m_rope(axes, rows_first=rows_first, **options), max_examples=25)
    assert_clean(report, may_warn=["no-crash"])
    assert "positions-correct" in rules(report, "passed")


@pytest.mark.parametrize(("axes", "wrong"), [(3, 0), (3, 2), (4, 0), (4, 3)])
def test_each_axis_must_restart_with_each_document(axes, wrong):
    report = seqcheck.check(m_rope(axes, wrong_axis=wrong, padding_free=True), max_examples=25)
    message = finding(report, "positions-correct").message
    assert message == f"b0 is at position 1 on axis {wrong}, not 0."


def test_the_guard_reads_the_text_axis_and_lets_an_image_have_its_own_positions():
    image = [[0, 1, 1, 1, 1, 3], [0, 1, 1, 2, 2, 3], [0, 1, 2, 1, 2, 3]]

    def failures(*positions):
        ids = np.arange(5, 11)[None]
        batch = {"input_ids": ids, "labels": ids, "position_ids": np.array(positions)[:, None]}
        return rules(seqcheck.check_batch(batch), "failed")

    assert failures(*image) == failures([0, 1, 2, 3, 4, 5], *image) == set()
    assert failures([0, 1, 2, 4, 5, 6], *image) == {"positions-correct"}


def test_the_reference_shards_every_axis():
    positions = np.arange(12).reshape(3, 1, 4)
    batch, layout = {"tokens": [[5, 6, 7, 8]], "position_ids": positions}, Layout(cp=2)
    shards = {rank: reference.shard(batch, layout, rank) for rank in range(2)}
    assert shards[0]["position_ids"].tolist() == [[[0, 3]], [[4, 7]], [[8, 11]]]
    assert reference.unshard(shards, layout)["position_ids"].tolist() == positions.tolist()
