"""Rules on a chat template: it writes all that a record holds, as inference will prompt it."""

import re

from seqcheck.core.chat import USUAL_ROLES, Chat, Piece, Turn
from seqcheck.core.spec import Observes
from seqcheck.rules.rule import rule
from seqcheck.rules.violation import (
    Violation,
    Violations,
    common_prefix,
    excerpt,
    first_of,
    in_chat,
)
from seqcheck.trace.pieces import REASONING_TAG

_ROLE_NAME = re.compile(r"(?<![a-z_])(assistant|model|chatbot)(?![a-z_])", re.I)
# Some templates name a channel in plain words, after its tag.
_REASONING_MARKUP = re.compile(rf"{REASONING_TAG.pattern}(thought|analysis|final)?|\s+", re.I)
_NAMES = {
    "content": "the text",
    "reasoning": "the reasoning",
    "call": "the call of",
    "argument": "the argument",
    "json arguments": "the arguments",
}
_NONE = re.compile(r"\bNone")
_KEY_OF_A_PART = re.compile(r"""['"]text['"]: ['"]\s*$""")


def named(piece: Piece) -> str:
    if piece.kind == "tool":
        return f"the definition of the tool {excerpt(piece.text)}"
    role = piece.role if piece.role in USUAL_ROLES else excerpt(piece.role)
    return f"{_NAMES[piece.kind]} {excerpt(piece.text)} in message {piece.message + 1} ({role})"


@rule(
    "record-rendered",
    "chat",
    needs="It needs a conversation that the template takes.",
    reads=Observes.CHATS,
    when=lambda chat: chat.is_templated,
)
def record_rendered(chat: Chat) -> Violations:
    """Everything in a record reaches the tokens, once.

    A chat template writes only the keys, roles and kinds of content that it knows, and says nothing
    of the rest. A lost message, part or tool call fails. Lost reasoning, lost tool definitions and
    arguments that are encoded twice warn.
    """
    for piece in chat.pieces:
        start = piece.span[0] if piece.span else None
        if not piece.count:
            yield _lost(chat, piece)
        elif piece.is_changed:
            message = f"The template cuts or changes {named(piece)}."
            yield in_chat(chat, None, "changed", message, warning=piece.kind == "reasoning")
        elif piece.is_respaced:
            message = f"The template changes whitespace or punctuation inside {named(piece)}."
            yield in_chat(chat, None, "respaced", message, warning=True)
        # A tool's name may stand in its definition, in each call, and above each result.
        elif piece.count > 1 and piece.kind not in ("tool", "call"):
            message = f"The template writes {named(piece)} {piece.count} times."
            yield in_chat(chat, start, "repeated", message)
        elif piece.kind == "json arguments" and piece.is_escaped:
            message = (
                f"The template encodes {named(piece)} as JSON, which they are already. The model "
                "learns to write a string where an object is due. Store them as an object."
            )
            yield in_chat(chat, start, "encoded twice", message, warning=True)
        elif is_in_a_printed_part(chat, piece):
            message = (
                f"The template prints the whole list of parts around {named(piece)}, brackets and "
                "keys too. Give the content as a string."
            )
            yield in_chat(chat, start, "parts printed", message)


def is_in_a_printed_part(chat: Chat, piece: Piece) -> bool:
    """True if the template printed the list of parts around a piece of content.

    A tool's result is exempt, since it is often meant to be written as JSON.
    """
    if piece.kind != "content" or piece.role == "tool" or not piece.span:
        return False
    return bool(_KEY_OF_A_PART.search(chat.text, max(piece.span[0] - 20, 0), piece.span[0]))


def _lost(chat: Chat, piece: Piece) -> Violation:
    message = f"The template leaves out {named(piece)}."
    if piece.shows_when_last:
        message += (
            " It keeps only the latest reasoning, as the model's makers intend. To train on all of "
            "it, make a record of each turn."
        )
        return in_chat(chat, None, "earlier reasoning dropped", message, warning=True)
    causes = {"content": "text", "reasoning": "reasoning", "tool": "tools"}
    cause = f"{causes.get(piece.kind, 'tool call')} lost"
    return in_chat(chat, None, cause, message, warning=piece.kind in ("reasoning", "tool"))


@record_rendered.also(when=lambda chat: chat.is_templated)
def _it_is_in_the_form_that_trl_reads(chat: Chat) -> Violations:
    for ignored in chat.ignored:
        yield in_chat(chat, None, "key ignored", f"The trainer ignores {ignored}.", warning=True)
    if (tag := first_of(chat.inner_markup)) is not None:
        message = (
            f"A message's own text holds {excerpt(tag)}, which the model will take for the edge of "
            "a turn. Was a template applied to it before?"
        )
        yield in_chat(chat, None, "markup in content", message, warning=True)
    if chat.unknown_roles:
        roles = " or ".join(map(excerpt, chat.unknown_roles[:4]))
        message = (
            f"The template does not know the role {roles}. Inference uses 'user' and 'assistant', "
            "so its prompts will not match what was trained. Rename the roles."
        )
        yield in_chat(chat, None, "unknown role", message, warning=True)


@record_rendered.also(when=lambda chat: chat.is_templated)
def _null_is_not_spelt_out(chat: Chat) -> Violations:
    for turn in chat.turns:
        found = turn.is_null and turn.own and _NONE.search(chat.text, turn.around[0], turn.own[0])
        # A template's own preamble may hold the word, but not right before the answer.
        if found and turn.prompt and found.start() >= len(turn.prompt):
            message = (
                f"The template writes the null content of message {turn.message + 1} as 'None'. "
                "Give it as an empty string."
            )
            yield in_chat(chat, found.start(), "null printed", message, warning=True)


@rule(
    "prompt-is-prefix",
    "chat",
    needs="It needs a conversation in which the assistant answers.",
    reads=Observes.CHATS,
    when=lambda chat: chat.is_templated and any(turn.prompt for turn in chat.turns),
)
def prompt_is_prefix(chat: Chat) -> Violations:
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
        place = common_prefix(turn.prompt, chat.text)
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


@prompt_is_prefix.also(can_pass=False)
def _inference_can_ask(chat: Chat) -> Violations:
    if turn := first_of(turn for turn in chat.turns if turn.prompt_error):
        message = (
            f"Inference cannot ask for message {turn.message + 1}. Given the messages before it, "
            f"the template stops with {excerpt(turn.prompt_error, 200)}."
        )
        yield in_chat(chat, None, "prompt refused", message, warning=True)


def _opens_the_turn(chat: Chat, given: int, turn: Turn) -> Violations:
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
        place = common_prefix(turn.prompt, chat.text)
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
def tokenised_as_whole(chat: Chat) -> Violations:
    """Tokenising a record in pieces gives the tokens of the whole.

    Inference tokenises the prompt alone. If its end merges with the answer's start, as a last space
    does, the model is prompted with a token that it never saw there in training.
    """
    if not chat.is_aligned and chat.ids:
        token = min(common_prefix(chat.ids, chat.trainer_ids), len(chat.ids) - 1)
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
