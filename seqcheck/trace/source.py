"""The token sequences that a case stands for, and the part of each that should be trained on."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from seqcheck.core.case import Case, Example
from seqcheck.core.observation import Array, Encoding
from seqcheck.core.options import REUSED
from seqcheck.core.policy import Policy
from seqcheck.trace.vocabulary import (
    ASSISTANT,
    BOS,
    EOS,
    FIRST_TRACED,
    HEADERS,
    IGNORE,
    IMAGE,
    OPENS_IMAGE,
    UNK,
    example_name,
    markup_names,
)

SIGNS = {"chosen": "+", "rejected": "-", "": ""}
_GRIDS = ((1, 1), (1, 2), (2, 1), (2, 3))


class Message(NamedTuple):
    """A segment with its ids."""

    role: str
    tokens: Array
    trained: bool


class Side(NamedTuple):
    """A whole sequence before truncation: an example, or one side of a pair."""

    name: str
    tokens: Array
    supervised: Array
    prompt: int


@dataclass(frozen=True)
class Row:
    """An example's ordinary tokens."""

    messages: list[Message]
    rejected: list[Message]
    """The same, with a pair's rejected answer in place of the last message."""


@dataclass(frozen=True)
class Sequence:
    """An example, or one side of a pair, as a span of the source's flat arrays."""

    example: int
    side: str
    """`chosen`, `rejected`, or empty outside pairs."""
    start: int
    stop: int
    prompt_stop: int
    kept: range
    overlong: bool
    droppable: bool

    @property
    def span(self) -> slice:
        return slice(self.start, self.stop)

    @property
    def is_truncated(self) -> bool:
        return len(self.kept) < self.stop - self.start

    @property
    def name(self) -> str:
        letter = example_name(self.example)
        return f"the {self.side} side of example {letter}" if self.side else f"example {letter}"


def place_of(messages: list[Message], index: int) -> tuple[str, str, bool]:
    """Return a message's key among `Headers`."""
    before = messages[index - 1].role if index else ""
    return before, messages[index].role, index + 1 == len(messages)


def assign_ids(case: Case, reserved: tuple[int, ...] = ()) -> list[Row]:
    """Give every ordinary token of the case an id of its own."""
    avoid = [token for token in {*case.avoid, *reserved} if token >= FIRST_TRACED]
    # A repeated call gets other ids, so that a cached answer cannot pass for a fresh one.
    # An explicit `reused=False`, which no search draws, is a first call on those same ids.
    first = FIRST_TRACED + (REUSED.name in case.options)
    ids = np.arange(first, first + case.size + len(avoid))
    if avoid:
        ids = ids[~np.isin(ids, avoid)]
    used = 0

    def take(count: int) -> Array:
        nonlocal used
        used += count
        return ids[used - count : used]

    def row(example: Example) -> Row:
        messages = [Message(s.role, take(s.length), s.trained) for s in example.segments]
        other = messages.pop() if messages[-1].role == "rejected" else Message("", take(0), True)
        return Row(messages, [*messages[:-1], other._replace(role=messages[-1].role)])

    return [row(example) for example in case.examples for _ in range(example.copies)]


class Source:
    """Every sequence of a case, end to end. An index into these arrays is a token's origin."""

    def __init__(self, case: Case, encoding: Encoding, policy: Policy) -> None:
        self.case = case
        self.encoding = encoding
        self.policy = policy
        eos = encoding.eos_token_id or EOS  # The default is special, and reserved, in any case.
        self.rows = assign_ids(case, (*encoding.pad_ids, eos))
        self.sequences: list[Sequence] = []
        self.given: list[list[Side]] = []
        whole = [Side("", np.empty(0, np.int64), np.empty(0, bool), 0)]
        names = ("chosen", "rejected") if case.kind == "preference" else ("",)
        for index, row in enumerate(self.rows):
            self.given.append([self._encode(name, row, index) for name in names])
            sides = [self._keep_eos(side) for side in self.given[-1]]
            whole += sides
            self._add(index, sides)
        self.tokens = np.concatenate([side.tokens for side in whole])
        self.supervised = np.concatenate([side.supervised for side in whole])
        self.special = (self.tokens < FIRST_TRACED) | (self.tokens == eos)
        self._index()

    def images_of(self, example: int) -> list[tuple[int, int, int]]:
        """Return each image's number, and its rows and columns of tokens.

        Examples have one, two and no images in turn.
        """
        style = self.encoding.images
        if style in ("", "single"):
            return [(example + 1, 1, 1)] if style else []
        numbers = range(2 * example + 1, 2 * example + 1 + (example + 1) % 3)
        return [(n, *((2, 2) if style == "fixed" else _GRIDS[n % len(_GRIDS)])) for n in numbers]

    def image_tokens(self, example: int) -> list[int]:
        """Return the tokens that stand for an example's images."""
        opening = [] if self.encoding.images == "single" else [OPENS_IMAGE]
        return [t for _, r, c in self.images_of(example) for t in (*opening, *[IMAGE] * (r * c))]

    @cached_property
    def image_numbers(self) -> Array:
        """For each placeholder, its image's number."""
        numbers = np.zeros(len(self.tokens), int)
        images = (
            image for sequence in self.sequences for image in self.images_of(sequence.example)
        )
        numbers[self.tokens == IMAGE] = [
            n for n, rows, columns in images for _ in range(rows * columns)
        ]
        return numbers

    def _encode(self, name: str, row: Row, example: int) -> Side:
        """Return the tokens of an example, or of the named side of a pair."""
        if self.encoding.rendered:
            side = self.encoding.rendered[example][name == "rejected"]
            return Side(name, np.array(side.tokens), np.array(side.supervised), side.prompt)
        messages = row.rejected if name == "rejected" else row.messages
        encoding = self.encoding
        eos = encoding.eos_token_id
        # In a pre-tokenised row the end token takes the last place, so one-token rows stay so.
        in_place = self.case.kind == "sft" and not encoding.adds_eos
        parts: list[tuple[Array | list[int], bool]] = [([BOS] if encoding.bos else [], False)]
        images = self.image_tokens(example)
        for number, (role, ids, trained) in enumerate(messages, start=1):
            last = number == len(messages)
            live = trained and (last or encoding.supervise != "last_completion")
            if encoding.headers is not None:
                header = encoding.headers.get(place_of(messages, number - 1), ())
                parts += [([token], live and is_trained) for token, is_trained in header]
            elif encoding.chat:
                parts.append(([HEADERS[role]], False))
            if images and (role == "user" or not encoding.chat):
                parts.append((images, False))
                images = []
            before_last = len(parts)
            parts.append((ids, live))
            if (
                eos is not None
                and not in_place
                and (role == "assistant" if encoding.chat else last)
            ):
                parts.append(([eos], live))
        lengths = [len(part) for part, _ in parts]
        tokens = np.concatenate([part for part, _ in parts if len(part)] or [np.empty(0, np.int64)])
        supervised = np.repeat([live or encoding.supervise == "all" for _, live in parts], lengths)
        if encoding.images:
            supervised &= tokens != IMAGE
        if eos is not None and in_place:
            tokens[-1:] = eos
        return Side(name, tokens, supervised, sum(lengths[:before_last]))

    def _keep_eos(self, side: Side) -> Side:
        """Return the side as truncation leaves it, if the policy keeps EOS in the last place."""
        limit = self.policy.limit
        if not (self.policy.keeps_eos and limit and len(side.tokens) > limit):
            return side
        keep = np.r_[: limit - 1, -1]
        return Side(
            side.name, side.tokens[keep], side.supervised[keep], min(side.prompt, limit - 1)
        )

    def _add(self, example: int, sides: list[Side]) -> None:
        policy = self.policy
        longest = max(len(side.tokens) for side in sides)
        limit = policy.limit or longest
        windows = [range(len(side.tokens)) for side in sides]
        if longest > limit and not policy.splits:
            part = slice(-limit, None) if policy.truncation_mode == "keep_end" else slice(limit)
            windows = [range(0) if policy.drops_overlong else whole[part] for whole in windows]
        pairs = list(zip(sides, windows, strict=True))
        droppable = policy.drops_unsupervised and not all(
            side.supervised[window.start + 1 : window.stop].any() for side, window in pairs
        )
        for (name, tokens, _, prompt), window in pairs:
            start = self.sequences[-1].stop if self.sequences else 0
            stop = start + len(tokens)
            kept = range(start + window.start, start + window.stop)
            overlong = (longest if policy.drops_overlong else len(tokens)) > limit
            self.sequences.append(
                Sequence(example, name, start, stop, start + prompt, kept, overlong, droppable)
            )

    def _index(self) -> None:
        size = len(self.tokens)
        lengths = [sequence.stop - sequence.start for sequence in self.sequences]
        self.sequence_of = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
        # Whether each token is kept, starts a document, ends one, or is a pair's prompt.
        self.kept, self.opens, self.closes, self.shared = np.zeros((4, size), bool)
        self.next_target = np.full(size, IGNORE)
        np.copyto(self.next_target[:-1], self.tokens[1:], where=self.supervised[1:])
        chunk = self.policy.limit if self.policy.overflow == "split" else None
        for sequence in self.sequences:
            kept = sequence.kept
            self.next_target[sequence.span][-1:] = IGNORE
            self.shared[sequence.start : sequence.prompt_stop] = bool(sequence.side)
            if kept:
                step = chunk or len(kept)
                self.kept[kept.start : kept.stop] = True
                self.opens[kept.start : kept.stop : step] = True
                self.closes[kept.start + step - 1 : kept.stop : step] = True
                self.closes[kept.stop - 1] = True
        # Written back to front, so a prompt's ids lead to its chosen side. The last entry,
        # which every larger id is clipped to, leads nowhere.
        traced = np.flatnonzero(~self.special)[::-1]
        self._origin = np.full(int(self.tokens[traced].max(initial=0)) + 2, -1)
        self._origin[self.tokens[traced]] = traced

    def origin(self, tokens: Array) -> Array:
        """Return the origin of each id, or -1 for one that is special or unknown."""
        return self._origin.take(tokens, mode="clip")

    def sequence_at(self, origin: int) -> Sequence:
        return self.sequences[int(self.sequence_of[origin])]

    def ends_in_eos(self, sequence: Sequence) -> bool:
        """False if a chat template writes something else last, such as a newline after EOS."""
        return not self.encoding.markup or bool(self.tokens[sequence.stop - 1] == EOS)

    def name_at(self, origin: int) -> str:
        """Return a token's name: `b3` is example b's at offset 3, `b3+` chosen, `b3-` rejected."""
        if self.special[origin]:
            return self.name_of(int(self.tokens[origin]))
        sequence = self.sequence_at(origin)
        sign = "" if self.shared[origin] else SIGNS[sequence.side]
        return f"{example_name(sequence.example)}{origin - sequence.start}{sign}"

    def name_of(self, token: int) -> str:
        origin = int(self.origin(np.array(token)))
        if origin >= 0:
            return self.name_at(origin)
        encoding = self.encoding
        names = {IGNORE: "-"} | dict.fromkeys(encoding.pad_ids, "pad")
        if encoding.headers:
            names[UNK] = "other"
        if encoding.bos or encoding.headers:
            names[BOS] = "bos"
        if encoding.images:
            names |= {IMAGE: "image", OPENS_IMAGE: "vision"}
        if encoding.chat or encoding.headers:
            names |= {token: role for role, token in HEADERS.items()} | {ASSISTANT: "asst"}
        if encoding.markup:
            names |= markup_names(encoding.markup)
        return "eos" if token == encoding.eos_token_id else names.get(token, f"#{token}")
