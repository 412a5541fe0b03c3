"""Rules that hold a trained conversation against the prompts that inference will build."""

import re
from collections.abc import Iterator, Sequence

from seqcheck.core.chat import Chat, Turn
from seqcheck.core.spec import Observes
from seqcheck.rules.rule import rule
from seqcheck.rules.violation import Violation, excerpt, in_chat
from seqcheck.trace.pieces import REASONING_TAG

_ROLE_NAME = re.compile(r"(?<![a-z_])(assistant|model|chatbot)(?![a-z_])", re.I)
# Some templates name a channel in plain words, after its tag.
_REASONING_MARKUP = re.compile(rf"{REASONING_TAG.pattern}(thought|analysis|final)?|\s+", re.I)


def _shared(one: Sequence[object], other: Sequence[object]) -> int:
    """Return the length of the common prefix."""
    differing = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


@rule(
    "prompt-is-prefix",
    "chat",
    needs="It needs a conversation in which the assistant answers.",
    reads=Observes.CHATS,
    when=lambda chat: chat.is_templated and any(turn.prompt for turn in chat.turns),
)
def prompt_is_prefix(chat: Chat) -> Iterator[Violation]:
    """At every turn, the prompt that inference will build is a prefix of what was trained.

    Otherwise the model answers prompts of a form that it has never seen. A difference in reasoning
    only warns, since makers intend it. So does one at an earlier turn alone: where a template
    rewrites the history, no single sequence can hold every turn's prompt.
    """
    for turn in chat.turns:
        if turn.prompt is None or not turn.own:
            continue
        if chat.text.startswith(turn.prompt):
            yield from _opens_the_turn(chat, len(turn.prompt), turn)
            continue
        place = _shared(turn.prompt, chat.text)
        place = min(place, int(chat.offsets[chat.token_at(place), 0]))  # Whole tags read better.
        message = (
            f"Before message {turn.message + 1}, inference has {excerpt(turn.prompt[place:])} "
            f"where training has {excerpt(chat.text[place:])}."
        )
        if _differs_in_reasoning(chat, turn):
            message += " Only reasoning and its tags differ, as the template's makers intend."
            yield in_chat(chat, place, "reasoning differs", message, warning=True)
        elif not turn.is_last:
            message += " The template writes that turn otherwise once later messages follow it."
            yield in_chat(chat, place, "history rewritten", message, warning=True)
        else:
            yield in_chat(chat, place, "other prompt", message)


@prompt_is_prefix.also(when=lambda chat: any(turn.prompt_error for turn in chat.turns))
def _inference_can_ask(chat: Chat) -> Iterator[Violation]:
    turn = next(turn for turn in chat.turns if turn.prompt_error)
    message = (
        f"Inference cannot ask for message {turn.message + 1}. Given the messages before it, the "
        f"template stops with {excerpt(turn.prompt_error, 200)}."
    )
    yield in_chat(chat, None, "prompt refused", message, warning=True)


def _opens_the_turn(chat: Chat, given: int, turn: Turn) -> Iterator[Violation]:
    left = chat.text[given : turn.own[0]] if turn.own and turn.is_plain and not turn.tags else ""
    if _ROLE_NAME.search(left):
        message = (
            f"With add_generation_prompt, the template does not write {excerpt(left)}. So "
            "inference never tells the model that it is the assistant's turn."
        )
        yield in_chat(chat, given, "no generation prompt", message, warning=True)


def _differs_in_reasoning(chat: Chat, turn: Turn) -> bool:
    assert turn.prompt is not None
    texts = [turn.prompt, chat.text]
    if "".join(chat.text.split()).startswith("".join(turn.prompt.split())):
        # Only whitespace differs, which counts if it lies beside a tag.
        place = _shared(turn.prompt, chat.text)
        return any(REASONING_TAG.search(text[max(place - 20, 0) : place + 20]) for text in texts)
    for piece in chat.pieces:
        if piece.kind == "reasoning":
            texts = [text.replace(piece.text, "") for text in texts]
    prompt, trained = (_REASONING_MARKUP.sub("", text) for text in texts)
    return trained.startswith(prompt)


@rule(
    "tokenised-as-whole",
    "chat",
    needs="It needs a conversation that the template takes, or a prompt and a completion.",
    reads=Observes.CHATS,
    warning=True,
)
def tokenised_as_whole(chat: Chat) -> Iterator[Violation]:
    """Tokenising a record in pieces gives the tokens of the whole.

    Inference tokenises the prompt alone. If its end merges with the answer's start, as a last space
    does, the model is prompted with a token that it never saw there in training.
    """
    if not chat.is_aligned and chat.ids:
        token = min(_shared(chat.ids, chat.trainer_ids), len(chat.ids) - 1)
        message = (
            f"From {excerpt(chat.text[chat.offsets[token, 0] :])} on, the trainer has other tokens "
            "than the whole text gives."
        )
        yield in_chat(chat, int(chat.offsets[token, 0]), "pieces differ", message)
    for turn in chat.turns:
        if turn.prompt and merges(chat, turn):
            message = (
                f"The prompt ends in {excerpt(turn.prompt[-20:])}, which is tokenised otherwise "
                f"once {excerpt(chat.text[len(turn.prompt) :][:20])} follows. So inference ends "
                "the prompt with a token that training does not have there."
            )
            if turn.prompt[-1] == " " and not chat.is_templated:
                message += " Move the space to the start of the completion."
            yield in_chat(chat, len(turn.prompt) - 1, "merged", message)


def merges(chat: Chat, turn: Turn) -> bool:
    """Whether the prompt's last tokens change when the answer follows."""
    ids = turn.prompt_ids
    # Some tokenizers end every text with a token of their own, and so the prompt too.
    if not chat.is_templated and ids and ids[-1] in chat.endings.special:
        ids = ids[:-1]
    return tuple(chat.ids[: len(ids)]) != ids
