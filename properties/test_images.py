"""Image placeholders: clauses 20 and 21."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from seqcheck import reference
from seqcheck.tiny.vision import vision_prototype
from seqcheck.trace.vocabulary import IMAGE

grids = st.tuples(st.integers(1, 3), st.integers(1, 3))
rows = st.lists(st.tuples(st.integers(1, 3), grids), max_size=3)
"""For each image, the words before it and its grid."""


def tokens_of(parts):
    ids = [token for words, (h, w) in parts for token in [20] * words + [IMAGE] * (h * w)]
    return [*ids, 21], [grid for _, grid in parts]


@given(parts=rows, limit=st.integers(1, 30))
def test_a_cut_keeps_as_much_as_it_can_and_only_whole_images(parts, limit):
    ids, grids = tokens_of(parts)
    length, images = reference.keep_whole_images(ids, grids, image_token_id=IMAGE, max_length=limit)
    assert ids[:length].count(IMAGE) == sum(h * w for h, w in grids[:images])
    assert length <= limit and set(ids[length:limit]) <= {IMAGE}
    if length < min(limit, len(ids)):
        assert length + grids[images][0] * grids[images][1] > limit


@given(parts=rows)
def test_positions_on_three_axes_are_qwen2_vls(parts):
    ids, grids = tokens_of(parts)
    tokens = torch.tensor([ids])
    patches = torch.tensor([[1, 2 * h, 2 * w] for h, w in grids]).reshape(-1, 3)
    theirs, _ = vision_prototype("grid", "sdpa").model.get_rope_index(
        tokens, mm_token_type_ids=(tokens == IMAGE).long(), image_grid_thw=patches
    )
    ours = reference.image_positions(ids, grids, image_token_id=IMAGE)
    assert ours.tolist() == theirs[:, 0].tolist()
