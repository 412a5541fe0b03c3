"""Reads a batch under any of the usual conventions into one form."""

from dataclasses import dataclass, field

import numpy as np

from seqcheck.core.observation import Array, Snapshot
from seqcheck.core.policy import Policy
from seqcheck.trace.vocabulary import IGNORE

TOKEN_KEYS = ("input_ids", "tokens")
LOSS_MASK_KEYS = ("loss_mask", "completion_mask")
PER_TOKEN_KEYS = (
    *TOKEN_KEYS, *LOSS_MASK_KEYS, "labels", "shift_labels", "position_ids", "seq_idx",
    "attention_mask", "token_type_ids",
)  # fmt: skip
CU_SEQLENS_KEYS = (
    "cu_seqlens",
    "cu_seq_lens_q",
    "cu_seq_lens_k",
    "cu_seqlens_q",
    "cu_seqlens_k",
    "cu_seqlens_kv",
)
PADDED_CU_SEQLENS_KEYS = ("cu_seqlens_padded", "cu_seqlens_q_padded", "cu_seqlens_kv_padded")
MAX_SEQLEN_KEYS = (
    "max_seqlen",
    "max_length_q",
    "max_length_k",
    "max_seqlen_q",
    "max_seqlen_k",
    "max_seqlen_kv",
)
KNOWN_KEYS = (*PER_TOKEN_KEYS, *CU_SEQLENS_KEYS, *PADDED_CU_SEQLENS_KEYS, *MAX_SEQLEN_KEYS)
SIDES = ("chosen", "rejected", "completion")


class Misaligned(Exception):
    """The batch's tokens cannot be laid out as rows and columns."""


@dataclass(kw_only=True)
class Fields:
    """One grid of tokens, with all that the batch says about it. Arrays are [rows, width]."""

    tokens: Array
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
    side: str = ""
    desirable: Array | None = None
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)

    @property
    def targets(self) -> Array:
        """`predicts`, or IGNORE throughout where the batch names no targets."""
        return np.full(self.tokens.shape, IGNORE) if self.predicts is None else self.predicts


def split_side(key: str) -> tuple[str, str]:
    """`input_ids_chosen` and `chosen_input_ids` both give ('chosen_', 'input_ids')."""
    words = key.split("_")
    for side in ("prompt", "chosen", "rejected"):
        if side in (words[0], words[-1]):
            words.remove(side)
            return f"{side}_", "_".join(words)
    return "", key


def read(snapshot: Snapshot, policy: Policy) -> list[Fields]:
    """The grids in a batch: one, or one for each side where pairs come under separate keys."""
    keys = {*snapshot.arrays, *snapshot.unreadable}
    if keys.intersection(TOKEN_KEYS):
        return [_Reader(snapshot, "").read(policy)]
    sides = [side for side in SIDES if any(f"{side}_{key}" in keys for key in TOKEN_KEYS)]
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
    shifted = np.empty_like(labels)
    shifted[:, :-1], shifted[:, -1:] = labels[:, 1:], IGNORE
    return shifted


class _Reader:
    def __init__(self, snapshot: Snapshot, side: str) -> None:
        self.snapshot, self.side = snapshot, side
        self.prefix = f"{side}_" if side else ""
        self.problems: list[str] = []
        self.shapes: dict[str, tuple[int, ...]] = {}
        present = {*snapshot.arrays, *snapshot.unreadable}
        self.token_key = next(key for key in TOKEN_KEYS if self.prefix + key in present)
        tokens = self._get(self.token_key)
        if tokens is None or tokens.ndim not in (1, 2):
            raise Misaligned(*self.problems or [f"{self.token_key} is not [rows, width]."])
        self.shape = np.atleast_2d(tokens).shape

    def read(self, policy: Policy) -> Fields:
        tokens = self._per_token(self.token_key)
        assert tokens is not None
        fields = Fields(
            tokens=tokens,
            positions=self._per_token("position_ids", broadcast=True),
            seq_idx=self._per_token("seq_idx"),
            side=self.side if self.side != "completion" else "",
            desirable=self.snapshot.arrays.get("label"),
            shapes=self.shapes,
            problems=self.problems,
        )
        self._per_token("token_type_ids")
        self._read_targets(fields, policy)
        self._read_mask(fields)
        for key in (*CU_SEQLENS_KEYS, *PADDED_CU_SEQLENS_KEYS, *MAX_SEQLEN_KEYS):
            if (array := self._get(key)) is not None:
                fields.metadata[key] = self._integers(key, array)
        return fields

    def _get(self, key: str) -> Array | None:
        key = self.prefix + key
        if key in self.snapshot.unreadable:
            self.problems.append(f"{key} is {self.snapshot.unreadable[key]}.")
        return self.snapshot.arrays.get(key)

    def _integers(self, key: str, array: Array) -> Array:
        if array.dtype.kind in "fb" and array.size:
            self.problems.append(f"{self.prefix}{key} holds {array.dtype}, not integers.")
            array = np.nan_to_num(array, posinf=-1, neginf=-1)
        return array.astype(np.int64, copy=False)

    def _per_token(self, key: str, *, mask: bool = False, broadcast: bool = False) -> Array | None:
        array = self._get(key)
        if array is None:
            return None
        grid = np.atleast_2d(array)
        if broadcast and grid.shape == (1, self.shape[1]):
            grid = np.broadcast_to(grid, self.shape)
        if grid.shape != self.shape:
            self.problems.append(
                f"{self.prefix}{key} has shape {list(array.shape)}, "
                f"but {self.prefix}{self.token_key} has {list(self.shape)}."
            )
            return None
        self.shapes[self.prefix + key] = grid.shape
        return grid if mask else self._integers(key, grid)

    def _read_targets(self, fields: Fields, policy: Policy) -> None:
        labels, ready = self._per_token("labels"), self._per_token("shift_labels")
        masks = [m for key in LOSS_MASK_KEYS if (m := self._per_token(key, mask=True)) is not None]
        named_shifted = self.token_key == "tokens" or policy.labels_shifted
        fields.shifted = ready is not None or (labels is not None and named_shifted)
        if ready is not None:
            labels = ready
        elif labels is None and masks:
            labels = fields.tokens
        if labels is None:
            return
        # Beside `shift_labels`, a completion mask still marks tokens, not the places before them.
        if ready is not None and self._get("completion_mask") is not None:
            masks = masks[:-1]
        for mask in masks:
            labels = np.where(mask != 0, labels, IGNORE)
        fields.predicts = labels if fields.shifted else shift(labels)
        fields.first_labels = None if fields.shifted else labels[:, :1]

    def _read_mask(self, fields: Fields) -> None:
        array = self.snapshot.arrays.get(self.prefix + "attention_mask")
        rows, width = self.shape
        if array is not None and array.ndim > 2:
            square = array.shape[-2:] == (width, width) and len(array) in (1, rows)
            if square:
                self.shapes[self.prefix + "attention_mask"] = (len(array), width)
                dense = array if array.ndim == 3 else array[:, 0]
                fields.dense_mask = np.broadcast_to(dense, (rows, width, width))
                return
            if array.shape == (rows, 1, 1, width):
                keys = array[:, 0, 0]
                additive = keys.dtype.kind == "f" and keys.max(initial=0) == 0
                fields.mask = (keys == 0 if additive else keys != 0).astype(np.int64)
                return
        mask = self._per_token("attention_mask", mask=True)
        if mask is not None:
            inverted = self.token_key == "tokens" and _is_inverted(mask, fields.tokens)
            fields.mask = (mask == 0 if inverted else mask).astype(np.int64, copy=False)


def _is_inverted(mask: Array, tokens: Array) -> bool:
    """Megatron's masks are true where nothing may attend, so they are true on padding alone."""
    marked, clear = np.unique(tokens[mask != 0]), np.unique(tokens[mask == 0])
    if len(marked) == len(clear) == 1:
        return bool(marked[0] < clear[0])  # one token beside padding, whose id is the lower
    return len(marked) <= 1 and len(marked) < len(clear)
