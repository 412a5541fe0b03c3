"""A batch of RL rollouts: its layout, its advantages, and the weight of each sampled token."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, get_args

import numpy as np

from seqcheck.reference.arguments import Batch, one_of, positive, returned
from seqcheck.reference.columns import Array

Divisor = Literal["token", "sequence", "constant", "micro_batch", "completion"]
_LOG_PROBABILITIES = ("old_log_probs", "ref_log_probs")
_EPSILON = 1e-4
"""Added to a standard deviation, as TRL does."""


def collate_rollouts(
    rows: Sequence[Mapping[str, Any]],
    *,
    pad_token_id: int = 0,
    eos_token_id: int | None = None,
    pad_to_multiple_of: int | None = None,
    mask_truncated: bool = False,
    return_tensors: str = "np",
) -> Batch:
    """Prompts padded on the left, and completions on the right (clause 17).

    A row has `prompt_ids` and `completion_ids`. It may have `advantages`, one number, and for each
    token of its completion `tool_mask`, `old_log_probs` and `ref_log_probs`.

    >>> rows = [{"prompt_ids": [5], "completion_ids": [6, 1, 9]}]
    >>> rows += [{"prompt_ids": [7, 8], "completion_ids": [1]}]
    >>> batch = collate_rollouts(rows, eos_token_id=1)
    >>> batch["input_ids"].tolist(), batch["completion_mask"].tolist()
    ([[0, 5, 6, 1], [7, 8, 1, 0]], [[0, 0, 1, 1], [0, 0, 1, 0]])
    """
    positive(pad_to_multiple_of=pad_to_multiple_of)
    if mask_truncated and eos_token_id is None:
        raise ValueError("mask_truncated needs eos_token_id, to tell which completions ended")
    ends = [_first_end(row, index, eos_token_id) for index, row in enumerate(rows)]
    lengths = [end or len(row["completion_ids"]) for row, end in zip(rows, ends, strict=True)]
    longest = max((len(row["prompt_ids"]) for row in rows), default=0), max(lengths, default=0)
    split, rest = (size + -size % (pad_to_multiple_of or 1) for size in longest)
    shape = (len(rows), split + rest)
    batch = {key: np.zeros(shape, np.int64) for key in ("attention_mask", "completion_mask")}
    batch = {"input_ids": np.full(shape, pad_token_id, np.int64), **batch}
    carried = [key for key in _LOG_PROBABILITIES if any(key in row for row in rows)]
    batch |= {key: np.zeros(shape, np.float32) for key in carried}
    for index, (row, end, length) in enumerate(zip(rows, ends, lengths, strict=True)):
        real = index, slice(split - len(row["prompt_ids"]), split + length)
        completion = index, slice(split, split + length)
        batch["input_ids"][real] = [*row["prompt_ids"], *row["completion_ids"][:length]]
        batch["attention_mask"][real] = 1
        if end or not mask_truncated:
            batch["completion_mask"][completion] = _sampled(row)[:length]
        for key in carried:
            batch[key][completion] = row[key][:length]
    batch["position_ids"] = (batch["attention_mask"].cumsum(axis=1) - 1).clip(0)
    if any("advantages" in row for row in rows):
        batch["advantages"] = np.array([row["advantages"] for row in rows], np.float32)
    return returned(batch, return_tensors)


def _sampled(row: Mapping[str, Any]) -> Array:
    return np.asarray(row.get("tool_mask", np.ones(len(row["completion_ids"]))), bool)


def _first_end(row: Mapping[str, Any], index: int, eos: int | None) -> int | None:
    """Return the completion's length up to and with its EOS, or None if it has none.

    A tool's output follows an EOS, so only an EOS in the last run of sampled tokens counts.
    """
    ids = np.asarray(row["completion_ids"])
    for key in ("tool_mask", *_LOG_PROBABILITIES):
        if key in row and len(row[key]) != len(ids):
            raise ValueError(f"row {index} has {len(ids)} completion_ids and {len(row[key])} {key}")
    if not len(row["prompt_ids"]):
        raise ValueError(f"row {index} has no prompt, so nothing predicts its first token")
    last_run = np.flatnonzero(~_sampled(row)).max(initial=-1) + 1
    ends = np.flatnonzero(ids[last_run:] == eos)
    return int(last_run + ends[0] + 1) if ends.size else None


def group_advantages(
    rewards: Sequence[float],
    groups: Sequence[Hashable],
    *,
    baseline: Literal["mean", "leave_one_out"] = "mean",
    scale: Literal["group", "batch", "none"] = "group",
) -> Array:
    """Each completion's reward, against those of its group, which share a prompt (clause 18).

    >>> group_advantages([1, 0, 3, 2], "abab", scale="none").tolist()
    [-1.0, -1.0, 1.0, 1.0]
    """
    one_of("baseline", baseline, "mean", "leave_one_out")
    one_of("scale", scale, "group", "batch", "none")
    values = np.asarray(rewards, np.float64)
    if len(values) != len(groups):
        raise ValueError(f"there are {len(values)} rewards and {len(groups)} groups")
    members: dict[Hashable, list[int]] = {}
    for index, group in enumerate(groups):
        members.setdefault(group, []).append(index)
    advantages = np.zeros(len(values))
    for own in (own for own in members.values() if len(own) > 1):
        advantages[own] = values[own] - values[own].mean()
        if baseline == "leave_one_out":
            advantages[own] *= len(own) / (len(own) - 1)
        if scale != "none":
            advantages[own] /= (values[own] if scale == "group" else values).std(ddof=1) + _EPSILON
    return advantages


def rollout_weights(
    batches: Sequence[Mapping[str, Any]], *, divisor: Divisor = "token", constant: int | None = None
) -> list[Array]:
    """For each micro-batch of one optimizer step, on all ranks, each token's weight (clause 19).

    The step's loss is minus the sum over all of them of weight times log-probability.

    >>> step = [{"completion_mask": [[0, 1, 1, 1], [0, 1, 0, 0]], "advantages": [1.0, -1.0]}]
    >>> rollout_weights(step)[0].tolist()
    [[0.0, 0.25, 0.25, 0.25], [0.0, -0.25, 0.0, 0.0]]
    """
    one_of("divisor", divisor, *get_args(Divisor))
    positive(constant=constant)
    if divisor == "constant" and constant is None:
        raise ValueError("divisor='constant' needs constant, the longest that a completion may be")
    masks = [np.asarray(batch["completion_mask"]) != 0 for batch in batches]
    rows = sum(map(len, masks))
    tokens = sum(mask.sum() for mask in masks)
    weights = []
    for batch, mask in zip(batches, masks, strict=True):
        divisors: dict[str, Any] = {
            "token": tokens,
            "sequence": mask.sum(axis=1, keepdims=True) * rows,
            "constant": rows * (constant or 1),
            "micro_batch": mask.sum() * len(masks),
            "completion": rows,
        }
        advantages = np.asarray(batch.get("advantages", 1.0))
        advantages = advantages[:, None] if advantages.ndim == 1 else advantages
        weights.append(np.where(mask, advantages / np.maximum(divisors[divisor], 1), 0.0))
    return weights
