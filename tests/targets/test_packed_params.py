"""What each stage is told of a packed batch."""

from types import SimpleNamespace

import numpy as np
import pytest

from seqcheck import Case, Example, Layout
from seqcheck.core.observation import Observation, Sharding, Snapshot
from seqcheck.rules.judge import judge
from seqcheck.rules.rule import RULES
from seqcheck.targets.packed_params import with_params_as_fields
from seqcheck.targets.whole_batches import dealt_rows, megatron_style, whole_batch
from seqcheck.trace.run import Run

EXAMPLES = (Example(completion=3), Example(completion=5))
JUDGED = [RULES[rule] for rule in ("layout-matches-metadata", "stage-fields", "replicas-agree")]


def causes(layout, hold, loaded=(), **sharding):
    """`hold(rank, batch, params)` changes what a rank's model is given."""
    case, seen = Case(examples=EXAMPLES, layout=layout), []
    whole = megatron_style(whole_batch(dealt_rows(case, 0, 1), 1, packed=True)) | dict(loaded)
    for rank in range(layout.world_size):
        batch = dict(whole)
        params = SimpleNamespace(
            qkv_format="thd",
            cu_seqlens_q=np.array([0, 3, 8]),
            cu_seqlens_q_padded=None,
            max_seqlen_q=5,
            seq_idx=np.array([[0] * 3 + [1] * 5]),
            local_cp_size=1,
        )
        hold(rank, batch, params)
        given = Snapshot.of(with_params_as_fields(batch | {"packed_seq_params": params}))
        collated = [] if layout.coordinates(rank).pp else [Snapshot.of(whole)]
        seen.append(
            Observation(collated=collated, model_input=[given], sharding=Sharding(**sharding))
        )
    return {v.cause for found in judge(Run(case, seen), JUDGED).values() for v in found}


@pytest.mark.parametrize(
    ("change", "found"),
    [
        ({}, set()),
        ({"qkv_format": None}, {"qkv_format"}),
        ({"seq_idx": None}, {"no seq_idx"}),
        ({"seq_idx": np.array([[0] * 4 + [1] * 4])}, {"seq_idx"}),
        ({"local_cp_size": None}, {"no local_cp_size"}),
        ({"cu_seqlens_q": np.array([0, 3])}, {"not covered", "PP shape"}),
        ({"cu_seqlens_q_padded": np.array([0, 3, 8])}, {"PP missing"}),
    ],
    ids=lambda value: " ".join(sorted(value)),
)
def test_a_middle_stage_is_told_what_the_others_are(change, found):
    def hold(rank, _, params):
        vars(params).update(change if rank == 1 else {})

    loaded = {"local_cp_size": np.array([1])}
    assert causes(Layout(pp=3), hold, loaded, state_space=True) == found


@pytest.mark.parametrize(
    ("columns", "found"),
    [
        ([[0, -1, 3, 4, -1, -1], [1, 2, 5, 6, 7, -1]], set()),
        ([[0, 1, 3, 4, -1, -1], [2, -1, 5, 6, 7, -1]], {"misplaced"}),
    ],
)
def test_a_cut_that_pads_puts_each_token_where_its_boundaries_say(columns, found):
    def hold(rank, batch, params):
        for key in ("tokens", "labels", "loss_mask", "position_ids"):
            batch[key] = np.append(batch[key], 0)[None, columns[rank]]
        params.cu_seqlens_q_padded = np.array([0, 4, 12])
        params.seq_idx = params.local_cp_size = None

    assert causes(Layout(cp=2), hold, cut="per_document", pads=True) == found
