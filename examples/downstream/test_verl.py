"""verl's loss aggregation and GRPO advantages, beside the reference."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from verl.trainer.ppo.core_algos import agg_loss, compute_grpo_outcome_advantage

from seqcheck import reference

LIMIT = 6
DIVISORS = {
    "token-mean": "token",
    "seq-mean-token-mean": "sequence",
    "seq-mean-token-sum": "completion",
    "seq-mean-token-sum-norm": "constant",
}
steps = st.lists(st.lists(st.integers(1, LIMIT), min_size=1, max_size=3), min_size=2, max_size=4)
seeded = settings(derandomize=True, deadline=None)


def weights(lengths, mode, ranks, **given):
    """Of each token in the update, which is the mean of the ranks' gradients."""
    masks = [(torch.arange(max(batch)) < torch.tensor(batch)[:, None]).float() for batch in lengths]
    totals = {"batch_num_tokens": sum(map(sum, lengths)), "global_batch_size": sum(map(len, masks))}
    losses = [torch.zeros_like(mask, requires_grad=True) for mask in masks]
    for loss, mask in zip(losses, masks, strict=True):
        agg_loss(loss, mask, mode, ranks, **totals, **given).backward()
    step = [{"completion_mask": mask} for mask in masks]
    due = reference.rollout_weights(step, divisor=DIVISORS[mode], constant=LIMIT)
    return [loss.grad.numpy() / ranks for loss in losses], due


@pytest.mark.parametrize("mode", DIVISORS)
@seeded
@given(lengths=steps, ranks=st.integers(1, 2))
def test_a_step_weighs_its_tokens_as_documented_however_it_is_split(mode, lengths, ranks):
    for found, due in zip(*weights(lengths, mode, ranks, loss_scale_factor=LIMIT), strict=True):
        np.testing.assert_allclose(found, due, rtol=1e-5)


def test_without_loss_scale_factor_the_constant_is_each_masks_own_width():
    (short, long), (due, _) = weights([[2], [LIMIT]], "seq-mean-token-sum-norm", 1)
    assert (short[0, 0] / due[0, 0], long[0, 0] / due[0, 0]) == pytest.approx((3, 1))


@seeded
@given(
    rewards=st.lists(st.integers(0, 3), min_size=6, max_size=6), groups=st.permutations("aabbbb")
)
def test_advantages_are_by_group_in_any_order(rewards, groups):
    scores = torch.tensor(rewards, dtype=torch.float64)[:, None]
    found, _ = compute_grpo_outcome_advantage(scores, torch.ones(6, 1), np.array(groups), 1e-4)
    np.testing.assert_allclose(found[:, 0], reference.group_advantages(rewards, groups), atol=1e-6)
