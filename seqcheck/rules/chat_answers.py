"""Finds the answers of a conversation, their end tokens, and the markup that is trained."""

import re
from collections.abc import Iterator

import numpy as np

from seqcheck.core.chat import Chat, Turn
from seqcheck.rules.violation import Violation, Violations, excerpt, in_chat
from seqcheck.trace.pieces import REASONING_TAG, closes_reasoning

_TAG = REASONING_TAG.pattern
_EMPTY_REASONING = re.compile(rf"({_TAG})\s*(?:thought)?\s*({_TAG})", re.I)


def has_answers(chat: Chat) -> bool:
    return chat.is_aligned and any(turn.is_due and turn.own for turn in chat.turns)


def answers_of(chat: Chat) -> Iterator[tuple[Turn, int, int]]:
    """Yield each turn that should be trained on, with where its own text starts and stops."""
    return ((turn, *turn.own) for turn in chat.turns if turn.is_due and turn.own)


def trained_empty_reasoning(chat: Chat, turn: Turn, start: int) -> Violation | None:
    """Return a violation if the template adds an empty reasoning block, and it is trained on."""
    blocks = _EMPTY_REASONING.finditer(chat.text, turn.around[0], start)
    empty = [
        block for block in blocks if closes_reasoning(block[2]) and not closes_reasoning(block[1])
    ]
    has_reasoning = any(
        p.message == turn.message and p.kind == "reasoning" and p.count for p in chat.pieces
    )
    brought = sum(map(closes_reasoning, turn.tags)) > has_reasoning
    prompted = turn.prompt and REASONING_TAG.findall(turn.prompt[-30:])
    if not empty or brought or (prompted and closes_reasoning(prompted[-1])):
        return None
    block = empty[-1]
    if not chat.trained[chat.token_at(block.start(2))] or _ends_a_turn(chat, block.end(), start):
        return None
    message = _adds(block[0], turn)
    if has_reasoning:
        message += " The record's own reasoning then follows as if it were the answer."
        return in_chat(chat, block.start(), "reasoning after an empty block", message)
    message += " That teaches the model not to reason, which its makers may intend for such data."
    return in_chat(chat, block.start(), "empty reasoning trained", message, warning=True)


def _ends_a_turn(chat: Chat, start: int, stop: int) -> bool:
    return any(chat.ids[token] in chat.endings.turn for token in chat.inside(start, stop))


def trained_markup(chat: Chat, turn: Turn, start: int, stop: int) -> Violations:
    """Yield a warning if the template's own text around an answer is trained on.

    Reasoning and tool calls are spared, since the model must write their markup.
    """
    before = chat.inside(turn.around[0], start)
    ended = [token for token in before if chat.ids[token] in chat.endings.turn]
    given = len(turn.prompt) if turn.prompt and chat.text.startswith(turn.prompt) else 0
    suspects = [
        token
        for token in before
        if token > max(ended, default=0) and (turn.is_plain or chat.offsets[token, 1] <= given)
    ]
    ends = ends_of(chat, turn, stop)
    if turn.is_plain and ends:
        suspects += range(chat.inside(stop, len(chat.text)).start, ends[0])
    if turn.is_last and ends:
        suspects += range(ends[-1] + 1, len(chat.ids))
    trained = [token for token in suspects if chat.trained[token]]
    runs = np.split(trained, np.flatnonzero(np.diff(trained) > 1) + 1)
    texts = ["".join(map(chat.spelt, run.tolist())) for run in runs]
    text = " ... ".join(filter(str.strip, texts))
    for tag in turn.tags:
        text = text.replace(tag, "", 1)
    if not text.replace(" ... ", "").strip():
        return
    shown = next(token for token in trained if chat.spelt(token).strip())
    place = int(chat.offsets[shown, 0])
    cause = "header trained"
    why = "Inference gives it in the prompt, so it should be masked."
    if place >= given:
        cause = "markup trained"
        why = "The model's makers may intend that, as their format."
    yield in_chat(chat, place, cause, f"{_adds(text, turn)} {why}", warning=True)


def _adds(text: str, turn: Turn) -> str:
    return f"The template adds {excerpt(text)} to message {turn.message + 1}, and it is trained on."


def ends_of(chat: Chat, turn: Turn, stop: int) -> list[int]:
    """Return the end token after an answer, and any that follow with only whitespace between."""
    after = chat.inside(stop, turn.around[1])
    usual = chat.endings.turn
    special = [token for token in after if chat.ids[token] in chat.endings.special]
    known = [token for token in special if chat.ids[token] in usual]
    trained = [token for token in special if chat.trained[token]]
    # A tool call may end in a token of its own, and some templates end a turn with the next header.
    if not (known and (turn.is_plain or chat.trained[known[0]])):
        return trained[-1:] or known[:1]
    ends = known[:1]
    for token in range(known[0] + 1, after.stop):
        if chat.ids[token] in usual:
            ends.append(token)
        elif chat.spelt(token).strip():
            break
    return ends
