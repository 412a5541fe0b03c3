"""Reads a document that a job trained on beside its record, for the rules on conversations."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from seqcheck.core.chat import Chat, Endings, Masking, Piece
from seqcheck.preflighting.documents import Documents, sums_before
from seqcheck.preflighting.matching.matcher import Match
from seqcheck.report.spans import texts_of
from seqcheck.trace.chats import ChatReader
from seqcheck.trace.pieces import Message

_WEIGHTS = ("weight", "loss", "train", "training", "loss_scale")
"""The keys by which a message asks not to be trained on."""


class TrainedChats:
    """`are_chats` says that the records are conversations, and not prompts with answers."""

    def __init__(
        self,
        tokenizer: Any,
        endings: Endings,
        segments: Documents,
        matches: Sequence[Match],
        are_chats: bool,
        generates: bool,
    ) -> None:
        self._tokenizer = tokenizer
        self._segments = segments
        self._are_chats = are_chats
        self._trained = sums_before(segments.labelled).data
        is_end = np.isin(segments.tokens, list(endings.turn)) & segments.labelled
        self._ends = sums_before(is_end).data
        self.masking = self._masking(matches)
        self._reader = ChatReader(tokenizer, None, endings, self.masking, generates=generates)
        self.has_own_template = False
        """The trainer writes some conversation otherwise than the tokenizer's template does."""

    def _states(self, match: Match) -> Iterator[tuple[str, str, bool, str]]:
        """Yield each piece's role and kind, whether it is in the last answer, and its fate."""
        last = _last_answer(match.conversation.messages)
        for piece, found in match.pieces():
            fate = "lost"
            if found:
                start = max(found.start, match.start + 1)
                count = self._trained[found.stop] - self._trained[min(start, found.stop)]
                fate = (
                    "masked" if not count else "trained" if count == found.stop - start else "both"
                )
                fate = fate if found.is_whole else "changed"
            yield piece.role, piece.kind, piece.message >= last, fate

    def _masking(self, matches: Sequence[Match]) -> Masking:
        """Return the masking that most documents follow. The rules then name those that do not."""
        fates = defaultdict(list)
        for match in matches[:: len(matches) // 2000 + 1]:
            for role, kind, is_last, fate in self._states(match):
                if kind == "content" and not is_last and fate != "lost":
                    fates[role].append(fate != "masked")
        if 2 * sum(fates["user"]) > len(fates["user"]):
            return "nothing"
        return (
            "prompt" if 2 * sum(fates["assistant"]) < len(fates["assistant"]) else "all but answers"
        )

    def shape_of(self, match: Match) -> Hashable:
        conversation = match.conversation
        roles = [message["role"] for message in conversation.messages]
        ends = self._ends[match.stop] - self._ends[match.start]
        return (
            frozenset(self._states(match)),
            (roles[0], roles[-1], len(roles) > 3),
            conversation.has_empty_answer,
            frozenset(tag for tags in conversation.tags.values() for tag in tags),
            ends - roles.count("assistant") if self._reader.masking == "all but answers" else ends,
            int(self._segments.tokens[match.stop - 1]),
        )

    def read(self, match: Match) -> Chat:
        conversation = match.conversation
        ids = self._segments.tokens[match.start : match.stop].tolist()
        texts = texts_of(self._tokenizer, ids)
        edges = np.cumsum([0, *map(len, texts)])
        pieces = tuple(_pieces(match, edges.tolist()))
        text = "".join(texts)
        messages = [_as_written(m, at, pieces, text) for at, m in enumerate(conversation.messages)]
        reader = self._reader
        chat = Chat(
            record=match.record,
            text=text,
            ids=ids,
            offsets=np.stack([edges[:-1], edges[1:]], axis=1),
            trainer_ids=ids,
            trained=self._segments.labelled[match.start : match.stop],
            pieces=pieces,
            turns=(),
            masking=reader.masking,
            prompt_messages=_last_answer(messages) if reader.masking == "prompt" else 0,
            unknown_roles=(),
            ignored=(),
            inner_markup=(),
            generates=reader.generates,
            endings=reader.endings,
            is_templated=True,
        )
        if not chat.generates:
            return chat
        markup = reader.endings.special - reader.endings.turn - {self._tokenizer.bos_token_id}
        # An end token that closes the prompt too is a template's.
        has_template = self._are_chats or markup & {*ids} or reader.endings.turn & {*ids[1:-2]}
        render = reader.renderer({})

        def prompt_for(index: int) -> str | None:
            if not (has_template and self._tokenizer.chat_template):
                return None
            prompt = render(messages[:index], conversation.tools, True)
            return self._as_decoded(prompt, chat)

        turns = tuple(reader.turns(chat, messages, conversation.tags, prompt_for))
        if any(turn.prompt and not text.startswith(turn.prompt) for turn in turns):
            is_same = False
            with suppress(Exception):  # A template is a program, and may raise anything.
                whole = self._as_decoded(render(messages, conversation.tools).rstrip(), chat)
                is_same = whole.rstrip() == text.rstrip()
            self.has_own_template |= not is_same
        spared = {at for at, each in enumerate(messages) if _asks_for_no_loss(each)}
        return replace(
            chat,
            pieces=tuple(replace(p, span=None) if p.message in spared else p for p in pieces),
            turns=tuple(replace(t, is_due=False) if t.message in spared else t for t in turns),
        )

    def _as_decoded(self, text: str, chat: Chat) -> str:
        """Return the chat's own start if it has the text's tokens. Decoding may add spaces."""
        ids = self._tokenizer(text, add_special_tokens=False)["input_ids"]
        is_start = ids and ids == chat.ids[: len(ids)]
        return chat.text[: chat.offsets[len(ids) - 1, 1]] if is_start else text


def _last_answer(messages: Sequence[Message]) -> int:
    """Return the index of the first message after the user's last."""
    return 1 + max((at for at, each in enumerate(messages) if each["role"] == "user"), default=-1)


def _asks_for_no_loss(message: Message) -> bool:
    return any(message.get(key) == 0 for key in _WEIGHTS)


def _pieces(match: Match, edges: list[int]) -> Iterator[Piece]:
    last = len(match.conversation.messages) - 1
    for piece, found in match.pieces():
        if not found:
            yield replace(piece, shows_when_last=piece.kind == "reasoning" and piece.message < last)
            continue
        span = (edges[found.start - match.start], edges[min(found.stop, match.stop) - match.start])
        yield replace(piece, count=1, span=span, is_changed=not found.is_whole)


def _as_written(message: Message, index: int, pieces: Sequence[Piece], text: str) -> Message:
    """Return a message that is made of several columns with its text as the trainer joined them."""
    parts = message.get("content")
    if not isinstance(parts, list) or not all(isinstance(part, str) for part in parts):
        return message
    spans = [piece.span for piece in pieces if piece.message == index and piece.span]
    written = text[min(spans)[0] : max(spans)[1]].strip() if spans[1:] else "".join(parts)
    return message | {"content": written}
