"""RL rollouts: clauses 17 to 19."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from seqcheck import reference
from seqcheck.strategies import preference_rows

from .batches import multiples, unpadded

EOS = 1
DIVISORS = ("token", "sequence", "constant", "completion")


@st.composite
def rollouts(draw):
    """Some end, some have tokens after their end, and some have a tool's output before it."""
    rows = []
    for index, pair in enumerate(draw(preference_rows())):
        sampled, other = pair["chosen_ids"], pair["rejected_ids"]
        tool = [EOS, *other, 9] if draw(st.booleans()) else []
        tail = draw(st.sampled_from([[], [EOS], [EOS, 8, EOS]]))
        ids = sampled + tool + tail
        mask = [int(not (tool and token in other)) for token in ids]
        row = {"prompt_ids": pair["prompt_ids"], "completion_ids": ids, "tool_mask": mask}
        row |= {"old_log_probs": [-token for token in ids], "advantages": index - 0.5}
        rows.append(row | {"kept": sampled + tool + tail[:1], "ends": bool(tail)})
    return rows


@given(rows=rollouts(), pad=st.sampled_from([0, EOS]), multiple=multiples)
def test_a_row_is_its_prompt_and_its_completion_up_to_the_end_token(rows, pad, multiple):
    batch = reference.collate_rollouts(
        rows, pad_token_id=pad, eos_token_id=EOS, pad_to_multiple_of=multiple
    )
    assert unpadded(batch) == [row["prompt_ids"] + row["kept"] for row in rows]
    assert unpadded(batch, "position_ids") == [list(range(len(ids))) for ids in unpadded(batch)]
    (split,) = set(batch["completion_mask"].argmax(axis=1))
    assert split % (multiple or 1) == batch["input_ids"].shape[1] % (multiple or 1) == 0


@given(rows=rollouts(), mask_truncated=st.booleans())
def test_only_sampled_tokens_are_marked_and_each_has_its_own_values(rows, mask_truncated):
    batch = reference.collate_rollouts(rows, eos_token_id=EOS, mask_truncated=mask_truncated)
    for row, ids, mask in zip(rows, batch["input_ids"], batch["completion_mask"] > 0, strict=True):
        sampled = [token for token, own in zip(row["kept"], row["tool_mask"], strict=False) if own]
        assert ids[mask].tolist() == (sampled if row["ends"] or not mask_truncated else [])
    marked = batch["completion_mask"] > 0
    assert (batch["old_log_probs"][marked] == -batch["input_ids"][marked]).all()
    assert batch["advantages"].tolist() == [row["advantages"] for row in rows]


@given(data=st.data(), size=st.integers(2, 4), count=st.integers(1, 3))
def test_an_advantage_depends_only_on_its_own_group(data, size, count):
    total = size * count
    rewards = np.array(data.draw(st.lists(st.integers(-3, 3), min_size=total, max_size=total)))
    grouped, order = (
        torch.tensor(rewards).double().view(count, size),
        data.draw(st.permutations(range(total))),
    )
    centred, groups = grouped - grouped.mean(1, keepdim=True), np.arange(total) // size
    others = (grouped.sum(1, keepdim=True) - grouped) / (size - 1)
    for options, due in (
        ({}, centred / (grouped.std(1, keepdim=True) + 1e-4)),
        ({"scale": "batch"}, centred / (grouped.std() + 1e-4)),
        ({"scale": "none", "baseline": "leave_one_out"}, grouped - others),
    ):
        found = reference.group_advantages(rewards[order], groups[order], **options)
        assert found == pytest.approx(due.flatten().numpy()[order], abs=1e-9)


def token_weights(rows, size, divisor):
    step = [
        reference.collate_rollouts(rows[at : at + size], eos_token_id=EOS)
        for at in range(0, len(rows), size)
    ]
    weights = reference.rollout_weights(step, divisor=divisor, constant=32)
    return [row[row != 0].tolist() for batch in weights for row in batch]


@pytest.mark.parametrize("divisor", DIVISORS)
@given(rows=rollouts(), size=st.integers(1, 3))
def test_weights_do_not_depend_on_the_split(divisor, rows, size):
    assert token_weights(rows, size, divisor) == token_weights(rows, len(rows), divisor)


@given(rows=rollouts())
def test_what_each_divisor_makes_equal(rows):
    rows = [row | {"advantages": 1.0} for row in rows]
    by_token, by_sequence, by_constant, by_completion = (
        token_weights(rows, 2, d) for d in DIVISORS
    )
    assert np.concatenate(by_token) == pytest.approx(1 / sum(map(len, by_token)))
    assert [sum(row) for row in by_sequence] == pytest.approx([1 / len(rows)] * len(rows))
    assert np.concatenate(by_constant) == pytest.approx(1 / 32 / len(rows))
    assert np.concatenate(by_completion) == pytest.approx(1 / len(rows))
    assert token_weights(rows, 1, "micro_batch") == [pytest.approx(row) for row in by_sequence]
