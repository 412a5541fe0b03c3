"""How ranks cut their rows is inferred from the shards' edges, of which a short job has few."""

import numpy as np
import pytest

from seqcheck.core.fields import IGNORE
from seqcheck.trace.passes import Pass
from seqcheck.trace.sequence_shards import joined_rows


def shard(rank, positions, document=None):
    first = 100 * (rank if document is None else document) + 20
    tokens = np.array([[first + at if at else 2 for at in positions]])
    return Pass(
        rank=rank,
        tokens=tokens,
        targets=np.full_like(tokens, IGNORE),
        weights={},
        errors=np.zeros(tokens.shape),
        positions=np.array([positions]),
        communicates=True,
    )


INSIDE_A_DOCUMENT = ([0, 1, 2], [3, 4, 5])
BETWEEN_DOCUMENTS = ([0, 0, 1, 2], [0, 1, 2, 0])
"""Read as a zigzag, its padding seems to begin the second document."""


@pytest.mark.parametrize(
    ("steps", "found"),
    [
        ([INSIDE_A_DOCUMENT, BETWEEN_DOCUMENTS], {"sp": 2}),
        ([INSIDE_A_DOCUMENT] * 2, {"sp": 2}),
        ([([0, 1, 6, 7], [2, 3, 4, 5])] * 2, {"cp": 2}),
        ([BETWEEN_DOCUMENTS, ([0, 1, 2], [0, 1, 2])], {}),
    ],
)
def test_two_steps_show_the_cut(steps, found):
    passes = [[shard(*each) for each in enumerate(step)] for step in steps]
    assert joined_rows(passes, [0, 1], consecutive_ids=True)[1] == found


@pytest.mark.parametrize("others", [1, 40])
@pytest.mark.parametrize(("second_document", "found"), [(0, {"sp": 2}), (1, {})])
def test_one_cut_inside_a_document_outweighs_many_between_documents(second_document, found, others):
    between = [shard(rank, [0, 1, 2]) for rank in range(4)]
    inside = [shard(0, [0, 1, 2]), shard(1, [3, 4, 5], second_document), *between[2:]]
    assert joined_rows([inside, *[between] * others], range(4), consecutive_ids=True)[1] == found


def test_the_group_is_as_large_as_the_documents_that_it_mends_need():
    between = [shard(rank, [0, 1, 2]) for rank in range(4)]
    in_a_pair = [between[0], shard(1, [3, 4, 5], 0), *between[2:]]
    across_pairs = [*between[:2], shard(2, [3, 4, 5], 1), between[3]]
    steps = [in_a_pair, across_pairs, *[between] * 40]
    assert joined_rows(steps, range(4), consecutive_ids=True)[1] == {"sp": 4}


def test_a_packed_row_may_be_cut_in_a_zigzag_within_each_document():
    passes = [shard(0, [0, 3, 0, 1, 6, 7]), shard(1, [1, 2, 2, 3, 4, 5])]
    [[whole]], found = joined_rows([passes], [0, 1], consecutive_ids=True)
    assert found == {"cp": 2}
    assert whole.positions.tolist() == [[*range(4), *range(8)]]


def test_ranks_that_read_the_same_row_hold_no_stripes_of_one():
    passes = [shard(rank, range(6), document=0) for rank in range(2)]
    assert joined_rows([passes], [0, 1], consecutive_ids=True)[1] == {}
