"""One conversation as a trainer tokenised it, with the place of each thing that the record held."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

PieceKind = Literal["content", "reasoning", "call", "argument", "json arguments", "tool"]
Masking = Literal["nothing", "prompt", "all but answers"]
USUAL_ROLES = ("system", "user", "assistant", "tool")


@dataclass(frozen=True, kw_only=True)
class Piece:
    """A stretch of a record's own text, with no tag in it that the template could act on."""

    message: int
    """Counted from 0. A tool's definition has -1."""
    role: str
    kind: PieceKind
    text: str
    count: int = 0
    """How often the template writes this text."""
    span: tuple[int, int] | None = None
    """Where the text first stands in the rendered conversation, if that is known."""
    is_changed: bool = False
    """The template writes other words in its place."""
    is_respaced: bool = False
    """The template keeps the words, and changes whitespace or punctuation between them."""
    is_escaped: bool = False
    """The template writes the text as the inside of a string literal."""
    shows_when_last: bool = False
    """The text is lost, but would be written if its message ended the conversation."""


@dataclass(frozen=True, kw_only=True)
class Turn:
    """One of the assistant's messages."""

    message: int
    prompt: str | None
    """What inference gives the model before this turn. None if it would never build one."""
    prompt_error: str = ""
    """The error with which the template refuses to build that prompt."""
    prompt_ids: tuple[int, ...]
    """Empty unless the text starts with the prompt."""
    own: tuple[int, int] | None
    """The span from the turn's first piece to its last, in the rendered text."""
    around: tuple[int, int]
    """The span from the last piece before the turn to the first piece after it."""
    tags: tuple[str, ...]
    """The tags in its own content, such as `</think>`."""
    is_last: bool
    is_empty: bool
    is_null: bool
    """Its content is null, as that of a tool call may be."""
    is_plain: bool
    """It has no reasoning and no tool call, so it needs no markup."""
    is_due: bool
    """The turn should be trained on."""


@dataclass(frozen=True, kw_only=True)
class Endings:
    """The ids that may end an answer."""

    special: frozenset[int]
    turn: frozenset[int]
    """The ids that the template ends a plain answer with, and those that generation stops at."""
    stops: frozenset[int] | None
    """The ids that generation stops at, by the model's and the job's own settings, if known."""
    added: frozenset[int] = frozenset()
    """The ids that the trainer adds to the generation config."""
    learnable: frozenset[int] | None = None
    """If the embedding and the head are frozen, the ids that the model already ends with."""


@dataclass(frozen=True, kw_only=True)
class Chat:
    record: int
    """Counted from 0."""
    text: str
    ids: list[int]
    """The text, tokenised whole."""
    offsets: NDArray[np.int64]
    """Where each of those tokens starts and stops in the text."""
    trainer_ids: list[int]
    trained: NDArray[np.bool_]
    """Whether each of the trainer's ids is trained on."""
    pieces: tuple[Piece, ...]
    turns: tuple[Turn, ...]
    """Empty unless `generates`: a reward model only scores, and a prompt has no answer yet."""
    masking: Masking
    prompt_messages: int
    """How many messages the record's `prompt` has."""
    unknown_roles: tuple[str, ...]
    ignored: tuple[str, ...]
    """What the record has for other trainers, and TRL does not read."""
    inner_markup: tuple[str, ...]
    """The tokens that open or end a turn, and that stand inside a message's own text."""
    generates: bool
    endings: Endings
    is_templated: bool
    """False for plain text, which is read as a prompt and an answer with nothing around them."""

    @property
    def is_aligned(self) -> bool:
        """True if the trainer's tokens are those of the text, so each has a place in the text."""
        return self.ids == self.trainer_ids

    def inside(self, start: int, stop: int) -> range:
        """Return the indices of the tokens that lie wholly within this stretch of the text."""
        first = int(self.offsets[:, 0].searchsorted(start))
        return range(first, int(self.offsets[:, 1].searchsorted(stop, "right")))

    def token_at(self, place: int) -> int:
        return min(int(self.offsets[:, 1].searchsorted(place, "right")), len(self.ids) - 1)

    def spelt(self, token: int) -> str:
        start, stop = self.offsets[token].tolist()
        return self.text[start:stop]
