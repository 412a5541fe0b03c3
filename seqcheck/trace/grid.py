"""Reads a batch under any of the usual conventions into one form."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from seqcheck.core.fields import (
    ATTENTION_MASK,
    BOUNDARY_KEYS,
    BY_KEY,
    CU_SEQLENS,
    FIELDS,
    IGNORE,
    LABELS,
    LOSS_MASK,
    PADDED_CU_SEQLENS,
    POSITIONS,
    SEQ_IDX,
    SHIFT_LABELS,
    SIDES,
    TOKENS,
)
from seqcheck.core.observation import Array, Snapshot
from seqcheck.core.policy import Policy


class Misaligned(Exception):
    """The batch's tokens cannot be laid out as rows and columns."""


class Problem(NamedTuple):
    """A field that cannot be read as what its name says."""

    cause: Literal["shape", "dtype"]
    key: str
    expected: Any
    found: Any
    message: str


@dataclass(kw_only=True)
class Fields:
    """One grid of tokens, with all that the batch says about it. Arrays are [rows, width]."""

    tokens: Array
    token_key: str = TOKENS.name
    predicts: Array | None = None
    """The id that each position is scored against, or IGNORE."""
    shifted: bool = False
    """The targets came already shifted, so a last token may appear only among them."""
    first_labels: Array | None = None
    """Each row's first unshifted label, which no position predicts."""
    mask: Array | None = None
    dense_mask: Array | None = None
    positions: Array | None = None
    seq_idx: Array | None = None
    metadata: dict[str, Array] = field(default_factory=dict)
    """cu_seqlens and max_seqlen, under the keys that they came with."""
    others: dict[str, Array] = field(default_factory=dict)
    """The other per-token fields of the field table, by name."""
    side: str = ""
    desirable: Array | None = None
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)

    @property
    def targets(self) -> Array:
        """`predicts`, or IGNORE throughout where the batch names no targets."""
        return np.full(self.tokens.shape, IGNORE) if self.predicts is None else self.predicts

    @property
    def offsets(self) -> dict[str, Array]:
        """Each cu_seqlens that counts cells, as offsets into the flattened grid."""
        padded = [key for key in PADDED_CU_SEQLENS.keys if key in self.metadata]
        keys = padded or [key for key in CU_SEQLENS.keys if key in self.metadata]
        return {key: self._flatten(self.metadata[key]) for key in keys}

    def _flatten(self, offsets: Array) -> Array:
        rows, width = self.tokens.shape
        if offsets.ndim == 2 and len(offsets) == rows:
            # One list a row, filled out with its last entry or with -1.
            starts = width * np.arange(rows)[:, None]
            return np.ravel(np.maximum.accumulate(offsets, axis=1) + starts)
        offsets = offsets.ravel()
        if self.mask is not None and offsets.size:
            # Offsets that add up to the unmasked tokens count those alone, as unpadding does.
            cells = np.flatnonzero(self.mask)
            is_unpadded = 0 < len(cells) == offsets[-1] == offsets.max() < rows * width
            if is_unpadded and offsets.min() >= 0:
                return np.append(cells, cells[-1] + 1)[offsets]
        return offsets


def read(snapshot: Snapshot, policy: Policy) -> list[Fields]:
    """Return the grids in a batch: one, or one for each side of pairs under separate keys."""
    keys = snapshot.keys
    if keys.intersection(TOKENS.keys):
        return [_Reader(snapshot, "").read(policy)]
    sides = [side for side in SIDES if any(f"{side}_{key}" in keys for key in TOKENS.keys)]
    if not sides:
        raise Misaligned(f"It has no input_ids, only {', '.join(sorted(keys)) or 'nothing'}.")
    grids = [_Reader(snapshot, side).read(policy) for side in sides]
    if "prompt_input_ids" not in keys:
        return grids
    prompt = _Reader(snapshot, "prompt").read(policy)
    if any(grid.predicts is not None or _repeats(prompt, grid) for grid in grids):
        return grids
    return [_join(prompt, grid) for grid in grids]


def _repeats(prompt: Fields, grid: Fields) -> bool:
    """Whether a side's rows begin with the prompt already."""
    if prompt.mask is None or grid.mask is None:
        return False
    return bool(np.isin(prompt.tokens[prompt.mask > 0], grid.tokens[grid.mask > 0]).any())


def _join(prompt: Fields, completion: Fields) -> Fields:
    """Put each completion after its prompt and close the gaps, as the trainer must."""
    if len(prompt.tokens) != len(completion.tokens):
        raise Misaligned(
            f"It has {len(prompt.tokens)} prompts for {len(completion.tokens)} completions."
        )
    parts = (prompt, completion)
    tokens = np.hstack([part.tokens for part in parts])
    mask = np.hstack(
        [np.ones(p.tokens.shape, bool) if p.mask is None else p.mask > 0 for p in parts]
    )
    live = mask & (np.arange(tokens.shape[1]) >= prompt.tokens.shape[1])
    order = np.argsort(~mask, axis=1, kind="stable")[:, : mask.sum(axis=1).max(initial=0)]
    tokens, mask, live = (np.take_along_axis(a, order, axis=1) for a in (tokens, mask, live))
    return Fields(
        tokens=tokens,
        predicts=shift(np.where(live, tokens, IGNORE)),
        mask=mask.astype(np.int64),
        side=completion.side,
        desirable=completion.desirable,
        shapes=prompt.shapes | completion.shapes,
        problems=prompt.problems + completion.problems,
    )


def shift(labels: Array) -> Array:
    shifted = np.full_like(labels, IGNORE)
    shifted[:, :-1] = labels[:, 1:]
    return shifted


_READ_BY_NAME = (TOKENS, LABELS, SHIFT_LABELS, LOSS_MASK, POSITIONS, SEQ_IDX, ATTENTION_MASK)
_OTHERS = [field for field in FIELDS if field.per != "batch" and field not in _READ_BY_NAME]


class _Reader:
    def __init__(self, snapshot: Snapshot, side: str) -> None:
        self.snapshot = snapshot
        self.side = side
        self.prefix = f"{side}_" if side else ""
        self.problems: list[Problem] = []
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.token_key = next(key for key in TOKENS.keys if self.prefix + key in snapshot.keys)
        tokens = self._get(self.token_key)
        if tokens is None or tokens.ndim not in (1, 2):
            messages = [problem.message for problem in self.problems]
            raise Misaligned(*messages or [f"{self.token_key} is not [rows, width]."])
        self.shape = np.atleast_2d(tokens).shape

    def read(self, policy: Policy) -> Fields:
        tokens = self._per_token(self.token_key)
        assert tokens is not None
        fields = Fields(
            tokens=tokens,
            token_key=self.prefix + self.token_key,
            positions=self._per_token("position_ids"),
            seq_idx=self._per_token("seq_idx"),
            side=self.side if self.side != "completion" else "",
            desirable=self.snapshot.arrays.get("label"),
            shapes=self.shapes,
            problems=self.problems,
        )
        for other in _OTHERS:
            for key in other.keys:
                if (grid := self._per_token(key)) is not None:
                    fields.others[other.name] = grid
        self._read_targets(fields, policy)
        self._read_mask(fields)
        for key in BOUNDARY_KEYS:
            if (array := self._get(key)) is not None:
                fields.metadata[key] = self._integers(key, array)
        return fields

    def _get(self, key: str) -> Array | None:
        key = self.prefix + key
        if key in self.snapshot.unreadable:
            found = self.snapshot.unreadable[key]
            self.problems.append(Problem("shape", key, "a grid", found, f"{key} is {found}."))
        return self.snapshot.arrays.get(key)

    def _integers(self, key: str, array: Array) -> Array:
        if array.dtype.kind in "fb" and array.size:
            key = self.prefix + key
            message = f"{key} holds {array.dtype}, not integers."
            self.problems.append(Problem("dtype", key, "int", str(array.dtype), message))
            array = np.nan_to_num(array, posinf=-1, neginf=-1)
        return array.astype(np.int64, copy=False)

    def _per_token(self, key: str) -> Array | None:
        array = self._get(key)
        known = BY_KEY[key]
        name = self.prefix + key
        if array is None:
            return None
        if not known.fits(array.shape, self.shape):
            found = list(array.shape)
            due = list(self.shape)
            message = f"{name} has shape {found}, but {self.prefix}{self.token_key} has {due}."
            self.problems.append(Problem("shape", name, due, found, message))
            return None
        if known.per != "token or row" or array.shape == self.shape:
            self.shapes[name] = self.shape
        if known.holds in ("token ids", "integers"):
            array = self._integers(key, array)
        return known.as_grid(array, self.shape)

    def _read_targets(self, fields: Fields, policy: Policy) -> None:
        labels = self._per_token("labels")
        ready = self._per_token("shift_labels")
        masks = [m for key in LOSS_MASK.keys if (m := self._per_token(key)) is not None]
        named_shifted = self.token_key == "tokens" or policy.labels_shifted
        fields.shifted = ready is not None or (labels is not None and named_shifted)
        if ready is not None:
            labels = ready
            # Beside `shift_labels`, a completion mask marks tokens, not the places before them.
            if self._get("completion_mask") is not None:
                masks = masks[:-1]
        elif labels is None:
            if not masks:
                return
            labels = fields.tokens
        for mask in masks:
            labels = np.where(mask != 0, labels, IGNORE)
        fields.predicts = labels if fields.shifted else shift(labels)
        fields.first_labels = None if fields.shifted else labels[:, :1]

    def _read_mask(self, fields: Fields) -> None:
        array = self.snapshot.arrays.get(self.prefix + "attention_mask")
        rows, width = self.shape
        if array is not None and array.ndim > 2:
            if array.shape[-2:] == (width, width) and len(array) in (1, rows):
                self.shapes[self.prefix + "attention_mask"] = (len(array), width)
                dense = array if array.ndim == 3 else array[:, 0]
                fields.dense_mask = np.broadcast_to(dense, (rows, width, width))
                return
            if array.shape == (rows, 1, 1, width):
                keys = array[:, 0, 0]
                additive = keys.dtype.kind == "f" and keys.max(initial=0) == 0
                fields.mask = (keys == 0 if additive else keys != 0).astype(np.int64)
                return
        mask = self._per_token("attention_mask")
        if mask is not None:
            inverted = self.token_key == "tokens" and _is_inverted(mask, fields.tokens)
            fields.mask = (mask == 0 if inverted else mask).astype(np.int64, copy=False)


def _is_inverted(mask: Array, tokens: Array) -> bool:
    """True if a mask marks only padding, as Megatron's do: they are true where none may attend."""
    marked = np.unique(tokens[mask != 0])
    clear = np.unique(tokens[mask == 0])
    if len(marked) == len(clear) == 1:
        return bool(marked[0] < clear[0])  # one token beside padding, whose id is the lower
    return len(marked) <= 1 and len(marked) < len(clear)
