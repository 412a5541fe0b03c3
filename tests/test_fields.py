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
