"""The code of seqcheck's own that feeds a library must be right, or it could earn it a pass."""

from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler

from seqcheck import reference
from seqcheck.targets.deepspeed.ulysses import deal_rows
from seqcheck.targets.megatron.jobs import fitting_packs, messages_of
from seqcheck.targets.whole_batches import collate_rows

TOKENS = st.lists(st.tuples(st.integers(16, 99), st.booleans()), min_size=1, max_size=6)
ROW = TOKENS.map(
    lambda pairs: {
        "input_ids": [token for token, _ in pairs],
        "labels": [token if trained else -100 for token, trained in pairs],
    }
)
ROWS = st.lists(ROW, min_size=1, max_size=5)


@settings(deadline=None)
@given(ROWS, st.integers(1, 4), st.booleans(), st.booleans())
def test_the_collator_for_the_cuts_agrees_with_the_reference(rows, multiple, packed, shifted):
    expected = reference.collate_sft(rows, padding_free=packed, pad_to_multiple_of=multiple)
    expected = reference.shift_labels(expected) if shifted else expected
    keys = ("input_ids", "position_ids", "shift_labels" if shifted else "labels")
    batch = collate_rows(rows, multiple, packed, shifted)
    assert {k: v.tolist() for k, v in batch.items()} == {k: expected[k].tolist() for k in keys}


@given(st.integers(1, 12), st.integers(1, 3), st.integers(1, 4))
def test_rows_are_dealt_as_by_distributed_sampler_and_then_fill_each_batch(rows, size, ranks):
    dealt = [deal_rows(rows, size, ranks, rank) for rank in range(ranks)]
    for rank, batches in enumerate(dealt):
        expected = list(DistributedSampler(range(rows), ranks, rank, shuffle=False))
        assert [row for batch in batches for row in batch][: len(expected)] == expected
        assert [len(batch) for batch in batches] == [size] * -(-rows // (size * ranks))


@given(ROWS)
def test_megatrons_messages_hold_each_token_under_the_role_of_its_label(rows):
    found = []
    for message in messages_of(rows):
        if message["role"] == "system":
            found.append({"input_ids": [], "labels": []})
        for token in map(int, message["content"].split()):
            found[-1]["input_ids"].append(token)
            found[-1]["labels"].append(token if message["role"] == "assistant" else -100)
    assert found == rows


def test_a_megatron_pack_leaves_room_for_the_padding_that_cp_adds():
    rows = [{"input_ids": [16] * length} for length in (3, 2, 2, 9)]
    assert [len(pack) for pack in fitting_packs(rows, 8, cp=1)] == [3, 1]
    assert [len(pack) for pack in fitting_packs(rows, 8, cp=2)] == [2, 1, 1]
