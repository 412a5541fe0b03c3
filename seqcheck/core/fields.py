"""The fields that a batch can have. The trace, the rules and the reference all read this table.

A new per-token field is one more row. It is then checked for its shape, compared between peers
and followed into shards, and the reference pads, packs, shards and routes it with its tokens.
"""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

IGNORE = -100
"""The label of a position that is trained to predict nothing."""

Stages = Literal["first", "last", "ends", "all"]


@dataclass(frozen=True)
class Field:
    name: str
    aliases: tuple[str, ...] = ()
    _: KW_ONLY
    per: Literal["token", "token or row", "token or column", "batch"] = "token"
    """What the field has one value for. A row's or a column's value holds for all its tokens."""
    axes: tuple[int, ...] = ()
    """The sizes of an extra axis that it may have: [axes, rows, width] or [rows, axes, width]."""
    holds: Literal["token ids", "integers", "flags", "floats"] = "integers"
    stages: Stages = "ends"
    """The pipeline stages that read it. An MTP stage counts as the first and as the last."""
    sharded: bool = True
    """CP and SP split it with the tokens. Otherwise every shard gets all of it."""
    pad: float | None = None
    """For a dataset column that the reference carries into the batch, the value that pads it."""
    spelling: str = ""
    """A pattern for the other names that users' collators give it."""

    @property
    def keys(self) -> tuple[str, ...]:
        return (self.name, *self.aliases)

    def fits(self, shape: tuple[int, ...], tokens: tuple[int, ...]) -> bool:
        """Whether an array of this shape can be the field, beside tokens of [rows, width]."""
        rows, width = tokens
        shapes = [tokens]
        if rows == 1 or self.per == "token or column":
            shapes += [(width,), (1, width)]
        if self.per == "token or row":
            shapes += [(rows,), (rows, 1)]
        for axes in self.axes:
            shapes += [(axes, rows, width), (axes, 1, width), (rows, axes, width)]
        return shape in shapes

    def by_axis(self, array: NDArray[Any], tokens: tuple[int, ...]) -> NDArray[Any]:
        """Return an array that `fits`, as [axes, rows, width].

        If it can be read in two ways, take the one in which the axes agree more, since they
        differ only on images.
        """
        stacks = (array, array.swapaxes(0, 1)) if array.ndim == 3 else ()
        fitting = [s for s in stacks if len(s) in self.axes and s.shape[1] in (1, tokens[0])]
        stack = min(fitting, key=lambda s: np.count_nonzero(s != s[0]), default=array[None])
        return np.broadcast_to(stack, (len(stack), *tokens))

    def as_grid(self, array: NDArray[Any], tokens: tuple[int, ...]) -> NDArray[Any] | None:
        """Return an array that `fits` as [rows, width], or None if its axes disagree.

        M-RoPE's three axes are time, height and width. A fourth, put first, counts the tokens.
        """
        if array.ndim == 3:
            first, *others = self.by_axis(array, tokens)
            return first if len(others) == 3 or (others == first).all() else None
        if self.per == "token or row" and array.shape == tokens[:1]:
            array = array[:, None]
        return array if array.shape == tokens else np.broadcast_to(array, tokens)

    def is_read_by(self, roles: frozenset[str]) -> bool:
        """True if a stage reads the field. `roles` holds any of `first`, `last` and `mtp`."""
        if self.stages in ("first", "last"):
            return bool(roles & {self.stages, "mtp"})
        return self.stages == "all" or bool(roles)


# Of two spellings that match a user's key, the earlier row wins.
FIELDS = (
    TOKENS := Field("input_ids", ("tokens",), holds="token ids", stages="first"),
    LABELS := Field("labels", holds="token ids", stages="last"),
    SHIFT_LABELS := Field("shift_labels", holds="token ids", stages="last"),
    PADDED_CU_SEQLENS := Field(
        "cu_seqlens_padded",
        ("cu_seqlens_q_padded", "cu_seqlens_kv_padded"),
        per="batch",
        stages="all",
        sharded=False,
        spelling=r"cu_?seq.*padded",
    ),
    CU_SEQLENS := Field(
        "cu_seqlens",
        ("cu_seq_lens_q", "cu_seq_lens_k", "cu_seqlens_q", "cu_seqlens_k", "cu_seqlens_kv"),
        per="batch",
        stages="all",
        sharded=False,
        spelling=r"cu_?(seq|len)|^(doc\w*_)?(offsets|boundaries)$",
    ),
    MAX_SEQLEN := Field(
        "max_seqlen",
        ("max_length_q", "max_length_k", "max_seqlen_q", "max_seqlen_k", "max_seqlen_kv"),
        per="batch",
        stages="all",
        sharded=False,
        spelling=r"^max_?seq_?len",
    ),
    POSITIONS := Field(
        "position_ids",
        per="token or column",
        axes=(3, 4),
        stages="first",
        spelling=r"^(input_)?pos(itions?)?(_ids?|_idx)?$",
    ),
    SEQ_IDX := Field(
        "seq_idx",
        stages="all",
        sharded=False,
        spelling=r"^(seg(ment)?|doc(ument)?|seq(uence)?)_?(ids?|idx|index)$",
    ),
    ATTENTION_MASK := Field("attention_mask", holds="flags", spelling=r"^att\w*mask"),
    LOSS_MASK := Field(
        "loss_mask",
        ("completion_mask",),
        holds="flags",
        stages="last",
        spelling=r"(loss|label|target|response|completion|assistant|answer)s?_?(mask|weight)",
    ),
    Field("advantages", per="token or row", holds="floats", stages="last", pad=0.0),
    Field("token_type_ids"),
    TOKEN_TYPES := Field("mm_token_type_ids"),
    Field("local_cp_size", per="batch", stages="all", sharded=False),
)
BY_KEY = {key: field for field in FIELDS for key in field.keys}
IMAGE_KEYS = ("pixel_values", "image_grid_thw")
"""The keys of images. They have no row in the table, since a real job's are too large to copy."""
SIDES = ("chosen", "rejected", "completion")
"""The prefixes of a batch that has a set of fields for each side of a pair."""


def keys_where(wanted: Callable[[Field], bool]) -> tuple[str, ...]:
    return tuple(key for key, field in BY_KEY.items() if wanted(field))


BOUNDARY_KEYS = (*CU_SEQLENS.keys, *PADDED_CU_SEQLENS.keys, *MAX_SEQLEN.keys)
CARRIED = tuple(field for field in FIELDS if field.pad is not None)
"""The fields that come from the dataset with the tokens, and only need to stay with them."""
LAST_STAGE_KEYS = keys_where(lambda field: field.stages == "last")


def unnamed(keys: Iterable[str]) -> list[str]:
    """Return the keys that are in no row of the table, with or without the prefix of a side."""
    prefixes = ("", "prompt_", *(f"{side}_" for side in SIDES))
    return sorted(k for k in keys if not any(k.removeprefix(p) in BY_KEY for p in prefixes))


def split_side(key: str) -> tuple[str, str]:
    """`input_ids_chosen` and `chosen_input_ids` both give ('chosen_', 'input_ids')."""
    words = key.split("_")
    for side in ("prompt", "chosen", "rejected"):
        if side in (words[0], words[-1]):
            words.remove(side)
            return f"{side}_", "_".join(words)
    return "", key
