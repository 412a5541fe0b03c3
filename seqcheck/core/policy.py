"""What a target promises, and what it is allowed to do that could otherwise be a bug."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args, get_type_hints

from seqcheck.core.loss import Loss


@dataclass(frozen=True, kw_only=True)
class Policy:
    """Declared behaviour. Every field can be given as `--set NAME=VALUE`."""

    max_length: int | None = None
    """No example, and no padded or packed row, is longer than this."""
    truncation_mode: Literal["keep_start", "keep_end", "any"] = "keep_start"
    """Which part of an overlong example stays. `any` promises only that it fits."""
    overflow: Literal["cut", "split", "wrap", "drop", "refuse"] = "cut"
    """An overlong example is cut, split into documents of `max_length`, dropped, or refused with
    an exception. With `wrap`, what does not fit the rest of a row is a document in another."""
    keeps_eos: bool = False
    """An example cut with `keep_start` gives its last place to its end token."""
    pads_only: bool = False
    """`max_length` is a width to pad to, and nothing is truncated."""
    pad_to_multiple_of: int | None = None
    """The width is a multiple of this, and may pass `max_length` to get there."""
    padding_side: Literal["any", "right", "left"] = "any"
    """The side of its row on which an example's masked padding stands."""
    packs: bool | None = None
    """The rows of a batch are bins that were packed together. None: if they look so."""
    cross_documents: bool = False
    """Examples are joined into one stream and cut anywhere, as in wrapped packing."""
    drops_unsupervised: bool = False
    """An example with no label left may be dropped."""
    drops_last_pack: bool = False
    """What is left over for a last packed row may be dropped."""
    labels_shifted: bool = False
    """`labels` beside `input_ids` already holds the next token."""
    first_position: int = 0
    """The position of a document's first token."""
    positions_run_on: bool = False
    """A later part of a split example goes on from the positions of the part before it."""
    dp_tail: Literal["exact", "repeat", "drop", "either"] = "exact"
    """Examples may be repeated or dropped to give every rank as many batches."""
    loss: Loss = "token_mean"
    """How a step's loss weighs its labels."""

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                allowed = ", ".join(str(choice).lower() for choice in choices)
                raise ValueError(f"{name} must be one of {allowed}, not {getattr(self, name)!r}")
        for name, least in (("max_length", 1), ("pad_to_multiple_of", 1), ("first_position", 0)):
            value = getattr(self, name)
            if (value is not None or not least) and (type(value) is not int or value < least):
                raise ValueError(f"{name} must be a whole number from {least} up, not {value!r}")

    def declaring(self, declared: Mapping[str, Any]) -> "Policy":
        """Return the policy with the fields that the user declared."""
        return replace(self, **declared)

    @property
    def limit(self) -> int | None:
        """The length at which examples overflow."""
        return None if self.pads_only else self.max_length

    @property
    def splits(self) -> bool:
        """Whether an example may go on in another row."""
        return self.cross_documents or self.overflow in ("split", "wrap")

    @property
    def drops_overlong(self) -> bool:
        """True if overlong examples are absent. A driver leaves out those that are refused."""
        return self.overflow in ("drop", "refuse")

    def allows_tail(self, how: Literal["repeat", "drop"]) -> bool:
        return self.dp_tail in (how, "either")

    def round_up(self, length: int) -> int:
        """Return the width to which a row of this length may be padded."""
        return length + -length % (self.pad_to_multiple_of or 1)


CHOICES: dict[str, tuple[object, ...]] = {
    name: {bool: (False, True), bool | None: (False, True, None)}.get(hint) or get_args(hint)
    for name, hint in get_type_hints(Policy).items()
    if hint not in (int, int | None)
}
