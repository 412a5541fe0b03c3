"""Correct unsharded batches, for the targets that only distribute them."""

from dataclasses import replace
from typing import Any

import numpy as np

from seqcheck import reference
from seqcheck.core.case import Case
from seqcheck.core.layout import Layout
from seqcheck.core.observation import Encoding
from seqcheck.core.policy import Policy
from seqcheck.reference.arguments import Batch
from seqcheck.trace.rows import Row, token_rows
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import IGNORE, PAD

COLLATOR = "seqcheck's own collator pads or packs the rows, and makes their position_ids"


def plain_rows(case: Case) -> list[Row]:
    """Return the case's tokenised rows, with no EOS and no length limit."""
    return token_rows(Source(case, Encoding(), Policy()))


def dealt_rows(case: Case, replica: int, replicas: int) -> list[Row]:
    """Return a replica's share of the rows. A replica that would get none repeats the first."""
    rows = plain_rows(case)
    return rows[replica::replicas] or rows[:1]


def cut_multiple(layout: Layout) -> int:
    """Return a number whose multiples are lengths that suit every CP and SP cut of the layout."""
    return 2 * layout.cp * layout.sp


def whole_batch(
    rows: list[Row], multiple: int, *, packed: bool, pad_documents: bool = False
) -> Batch:
    """Collate `input_ids`, unshifted `labels` and `position_ids`, and boundaries if packed."""
    batch = reference.collate_sft(
        rows,
        padding_free=packed,
        pad_to_multiple_of=multiple,
        pad_documents_to_multiple_of=multiple if packed and pad_documents else None,
    )
    batch.pop("attention_mask", None)
    return batch


def collate_rows(rows: list[Row], multiple: int, packed: bool, shifted: bool = False) -> Batch:
    """Collate padded rows or one packed row, as a transformers model takes them."""
    import torch

    lines: list[dict[str, list[int]]] = []
    for row in rows:
        if not (packed and lines):
            lines.append({"input_ids": [], "labels": [], "position_ids": []})
        length = len(row["input_ids"])
        lines[-1]["input_ids"] += row["input_ids"]
        lines[-1]["labels"] += [IGNORE, *row["labels"][1:]][:length]
        lines[-1]["position_ids"] += range(length)
    longest = max(len(line["input_ids"]) for line in lines)
    for line in lines:
        padding = longest + -longest % multiple - len(line["input_ids"])
        line["input_ids"] += [PAD] * padding
        line["labels"] += [IGNORE] * padding
        line["position_ids"] += range(padding) if packed else [0] * padding
        if shifted:
            line["shift_labels"] = [*line.pop("labels"), IGNORE][1:]
    return {key: torch.tensor([line[key] for line in lines], dtype=torch.long) for key in lines[0]}


def megatron_style(batch: Batch) -> Batch:
    """Convert a batch to Megatron's `tokens`, shifted `labels` and `loss_mask`.

    The boundaries become an array of shape [1, n], and the longest length one of shape [1].
    """
    batch = reference.shift_labels(batch)
    tokens = batch.pop("input_ids")
    labels = batch.pop("shift_labels")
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
    """Return the policy, changed to allow the row that `dealt_rows` may repeat."""
    return replace(policy, dp_tail="repeat") if replicas > 1 else policy
