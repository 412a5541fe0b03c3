"""The rules on targets and on end tokens, for a conversation that went through a template."""

import re
from collections.abc import Iterator

import numpy as np

from seqcheck.core.chat import Chat, Turn
from seqcheck.rules.chat_content import is_in_a_printed_part, named
from seqcheck.rules.chat_prompts import merges
from seqcheck.rules.labels_supervised import supervision_exact
from seqcheck.rules.tokens_last import one_terminator
from seqcheck.rules.violation import Violation, excerpt, in_chat
from seqcheck.trace.pieces import REASONING_TAG, closes_reasoning

_TAG = REASONING_TAG.pattern
_EMPTY_REASONING = re.compile(rf"({_TAG})\s*(?:thought)?\s*({_TAG})", re.I)


def _has_answers(chat: Chat) -> bool:
    return chat.is_aligned and any(turn.is_due and turn.own for turn in chat.turns)


def _answers(chat: Chat) -> Iterator[tuple[Turn, int, int]]:
    """Each turn that should be trained on, with where its own text starts and stops."""
    return ((turn, *turn.own) for turn in chat.turns if turn.is_due and turn.own)


@supervision_exact.also(when=lambda chat: chat.is_templated and _has_answers(chat))
def _only_the_answers_are_trained(chat: Chat) -> Iterator[Violation]:
    # A merged token belongs to both sides, and has a rule of its own.
    merged = {chat.token_at(len(t.prompt)) for t in chat.turns if t.prompt and merges(chat, t)}
    for piece in chat.pieces:
        if not piece.span:
            continue
        in_prompt = chat.masking != "nothing" and piece.message < chat.prompt_messages
        tokens = [token for token in chat.inside(*piece.span) if token and token not in merged]
        trained = [token for token in tokens if chat.trained[token]]
        if piece.role == "assistant" and not in_prompt:
            for token in [token for token in tokens if not chat.trained[token]][:1]:
                message = f"The loss leaves out {named(piece)}, which is the assistant's."
                place, only_warns = int(chat.offsets[token, 0]), piece.kind == "reasoning"
                cause = "reasoning not trained" if only_warns else "answer not trained"
                yield in_chat(chat, place, cause, message, warning=only_warns)
        elif trained and (in_prompt or chat.masking == "all but answers"):
            message = f"The loss takes in {named(piece)}, which should be masked."
            yield in_chat(chat, int(chat.offsets[trained[0], 0]), "prompt trained", message)
        elif trained and chat.masking == "prompt":
            message = (
                f"The loss takes in {named(piece)}, since all of a completion is trained on. "
                "Keep only the assistant's messages there, and the rest in the prompt."
            )
            yield in_chat(chat, piece.span[0], "other roles trained", message, warning=True)


@supervision_exact.also(when=lambda chat: chat.is_templated and _has_answers(chat))
def _nothing_invented_is_trained(chat: Chat) -> Iterator[Violation]:
    for turn, start, stop in _answers(chat):
        if empty := _trained_empty_reasoning(chat, turn, start):
            yield empty
        elif any(is_in_a_printed_part(chat, piece) for piece in chat.pieces):
            return
        elif chat.masking == "all but answers" or (
            chat.masking == "prompt" and turn.message == chat.prompt_messages
        ):
            yield from _trained_markup(chat, turn, start, stop)


def _trained_empty_reasoning(chat: Chat, turn: Turn, start: int) -> Violation | None:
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


def _trained_markup(chat: Chat, turn: Turn, start: int, stop: int) -> Iterator[Violation]:
    """Reasoning and tool calls need markup that the model must write. A plain answer does not."""
    before = chat.inside(turn.around[0], start)
    ended = [token for token in before if chat.ids[token] in chat.endings.turn]
    given = len(turn.prompt) if turn.prompt and chat.text.startswith(turn.prompt) else 0
    suspects = [
        token
        for token in before
        if token > max(ended, default=0) and (turn.is_plain or chat.offsets[token, 1] <= given)
    ]
    ends = _ends(chat, turn, stop)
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
    place, cause = int(chat.offsets[shown, 0]), "header trained"
    why = "Inference gives it in the prompt, so it should be masked."
    if place >= given:
        cause, why = "markup trained", "The model's makers may intend that, as their format."
    yield in_chat(chat, place, cause, f"{_adds(text, turn)} {why}", warning=True)


def _adds(text: str, turn: Turn) -> str:
    return f"The template adds {excerpt(text)} to message {turn.message + 1}, and it is trained on."


def _ends(chat: Chat, turn: Turn, stop: int) -> list[int]:
    """The end token after an answer, and any more that follow with only whitespace between."""
    after, usual = chat.inside(stop, turn.around[1]), chat.endings.turn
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


@one_terminator.also(when=_has_answers)
def _each_answer_ends_once(chat: Chat) -> Iterator[Violation]:
    for turn, _, stop in _answers(chat):
        ends, which = _ends(chat, turn, stop), f"message {turn.message + 1}"
        trained = [token for token in ends if chat.trained[token]]
        if trained and (turn.is_last or chat.ids[trained[0]] in chat.endings.turn):
            yield from _stops_there(chat, trained)
        if not chat.is_templated and not trained[1:]:
            continue  # The records' own flags say whether plain text ends.
        if not ends:
            message = f"No end token follows {which}, so it does not teach the model to stop."
            yield in_chat(chat, max(stop - 1, 0), "no end token", message, warning=True)
        elif not trained:
            message = (
                f"The end token of {which}, {excerpt(chat.spelt(ends[0]))}, is not trained on, so "
                "the model does not learn to stop."
            )
            yield in_chat(chat, int(chat.offsets[ends[0], 0]), "masked", message)
        elif trained[1:]:
            message = f"Two end tokens follow {which}, and both are trained on."
            place = int(chat.offsets[trained[1], 0])
            yield in_chat(chat, place, "two end tokens", message, warning=True)


def _stops_there(chat: Chat, ends: list[int]) -> Iterator[Violation]:
    ids, endings = {chat.ids[token] for token in ends}, chat.endings
    name, place = excerpt(chat.spelt(ends[0])), int(chat.offsets[ends[0], 0])
    if endings.stops is not None and not ids & endings.stops:
        message = (
            f"Answers end in {name}, which is not a token that the model's generation stops at."
        )
        if ids & endings.added:
            message += (
                " TRL adds it to the saved generation config, but the tokenizer keeps its "
                "eos_token, and a server that reads only that will run on."
            )
        message += f" Make {name} the eos_token."
        yield in_chat(chat, place, "not a stop token", message, warning=True)
    if endings.learnable is not None and not ids & endings.learnable:
        message = (
            f"Answers end in {name}, which the model does not end with yet. LoRA leaves its rows "
            "of the embedding and the head frozen, so if they are untrained it is never learnt. "
            "Add embed_tokens and lm_head to lora_modules_to_save, or use the model's own token."
        )
        yield in_chat(chat, place, "frozen end token", message, warning=True)
