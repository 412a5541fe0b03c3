"""The fields that each pipeline stage holds."""

from collections.abc import Mapping
from typing import Any

from seqcheck.core.fields import BY_KEY, Field
from seqcheck.core.layout import Layout
from seqcheck.reference.arguments import Batch


def stage_fields(
    batch: Mapping[str, Any],
    layout: Layout,
    rank: int,
    *,
    virtual_stage: int = 0,
    virtual_stages: int = 1,
    mtp: bool = False,
) -> Batch:
    """Return the fields that a rank's stage reads (clause 12). With `mtp` it holds MTP layers.

    >>> batch = {"tokens": 1, "labels": 2, "cu_seqlens": 3}
    >>> [list(stage_fields(batch, Layout(pp=3), rank)) for rank in range(3)]
    [['tokens', 'cu_seqlens'], ['cu_seqlens'], ['labels', 'cu_seqlens']]
    """
    if not 0 <= virtual_stage < virtual_stages:
        raise ValueError(
            f"virtual_stage must be from 0 to {virtual_stages - 1}, not {virtual_stage}"
        )
    stage = virtual_stage * layout.pp + layout.coordinates(rank).pp
    holds = {"first": stage == 0, "last": stage == virtual_stages * layout.pp - 1, "mtp": mtp}
    roles = frozenset(role for role, held in holds.items() if held)
    return {
        key: value
        for key, value in batch.items()
        if value is not None and (BY_KEY.get(key) or Field(key)).is_read_by(roles)
    }
