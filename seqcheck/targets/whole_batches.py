"""Correct unsharded batches, for the targets that only distribute them."""

from dataclasses import replace
from typing import Any

import numpy as np

from seqcheck import reference
from seqcheck.core.case import Case
from seqcheck.core.layout import Layout
from seqcheck.core.observation import Encoding
from seqcheck.core.policy import Policy
from seqcheck.reference.arguments import IGNORE, Batch
from seqcheck.trace.rows import Row, token_rows
from seqcheck.trace.source import Source


def dealt_rows(case: Case, replica: int, replicas: int) -> list[Row]:
    """A replica's share of the rows. One that would get none repeats a row."""
    rows = token_rows(Source(case, Encoding(), Policy()))
    return rows[replica::replicas] or rows[:1]


def cut_multiple(layout: Layout) -> int:
    """Every cut of this layout divides a multiple of this."""
    return 2 * layout.cp * layout.sp


def whole_batch(
    rows: list[Row], multiple: int, *, packed: bool, pad_documents: bool = False
) -> Batch:
    """`input_ids`, unshifted `labels` and `position_ids`, with boundaries if packed."""
    batch = reference.collate_sft(
        rows,
        padding_free=packed,
        pad_to_multiple_of=multiple,
        pad_documents_to_multiple_of=multiple if packed and pad_documents else None,
    )
    batch.pop("attention_mask", None)
    return batch


def model_inputs(rows: list[Row], multiple: int, *, packed: bool, shifted: bool = False) -> Batch:
    """Only the per-token fields that a transformers model takes."""
    batch = whole_batch(rows, multiple, packed=packed)
    batch = {key: batch[key] for key in ("input_ids", "labels", "position_ids")}
    return reference.shift_labels(batch) if shifted else batch


def megatron_style(batch: Batch) -> Batch:
    """`tokens`, shifted `labels` and a `loss_mask`, with boundaries as [1, n] and [1] arrays."""
    batch = reference.shift_labels(batch)
    tokens, labels = batch.pop("input_ids"), batch.pop("shift_labels")
    live = labels != IGNORE
    styled: dict[str, Any] = {
        "tokens": tokens,
        "labels": labels * live,
        "loss_mask": live.astype(np.float32),
    }
    for key, value in batch.items():
        styled[key] = value if key == "position_ids" else np.array([value], np.int32)
    return styled


def repeating(policy: Policy, replicas: int) -> Policy:
    return replace(policy, dp_tail="repeat") if replicas > 1 else policy
