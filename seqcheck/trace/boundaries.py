"""The ways in which a batch can say where its documents start."""

import numpy as np

from seqcheck.core.fields import CU_SEQLENS, PADDED_CU_SEQLENS
from seqcheck.core.observation import Array
from seqcheck.core.policy import Policy
from seqcheck.trace.grid import Fields


def declared_starts(fields: Fields, policy: Policy) -> dict[str, Array]:
    """Return, for each field that marks boundaries, whether it starts a segment at each cell."""
    starts = {}
    for key, offsets in physical_offsets(fields).items():
        marks = np.zeros(fields.tokens.size, bool)
        marks[offsets[(offsets >= 0) & (offsets < marks.size)]] = True
        starts[key] = marks
    if fields.seq_idx is not None:
        starts["seq_idx"] = _changes(fields.seq_idx)
    if fields.mask is not None and fields.mask.max(initial=0) > 1:
        starts["attention_mask"] = _changes(fields.mask)
    if fields.positions is not None:
        resets = fields.positions == policy.first_position
        if policy.positions_run_on:
            resets[:, 1:] |= np.diff(fields.positions) > 1
        resets[:, 1:] |= fields.positions[:, 1:] <= fields.positions[:, :-1]
        starts["position_ids"] = resets.ravel()
    return starts


def physical_offsets(fields: Fields) -> dict[str, Array]:
    """Return each cu_seqlens that counts cells, as offsets into the flattened grid."""
    padded = [key for key in PADDED_CU_SEQLENS.keys if key in fields.metadata]
    keys = padded or [key for key in CU_SEQLENS.keys if key in fields.metadata]
    return {key: _flatten(fields.metadata[key], fields) for key in keys}


def _flatten(offsets: Array, fields: Fields) -> Array:
    rows, width = fields.tokens.shape
    if offsets.ndim == 2 and len(offsets) == rows:
        # One list a row, filled out with its last entry or with -1.
        return np.ravel(np.maximum.accumulate(offsets, axis=1) + width * np.arange(rows)[:, None])
    offsets = offsets.ravel()
    if fields.mask is not None and offsets.size:
        # Offsets that add up to the unmasked tokens count those alone, as unpadding does.
        cells = np.flatnonzero(fields.mask)
        if (
            0 < len(cells) == offsets[-1] < rows * width
            and offsets.min() >= 0
            and offsets.max() <= len(cells)
        ):
            return np.append(cells, cells[-1] + 1)[offsets]
    return offsets


def _changes(numbers: Array) -> Array:
    changes = np.ones(numbers.shape, bool)
    changes[:, 1:] = numbers[:, 1:] != numbers[:, :-1]
    return changes.ravel()
