"""The rule that a chat template writes all that a record holds."""

import re
from collections.abc import Iterator

from seqcheck.core.chat import USUAL_ROLES, Chat, Piece
from seqcheck.core.spec import Observes
from seqcheck.rules.rule import rule
from seqcheck.rules.violation import Violation, excerpt, in_chat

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
def record_rendered(chat: Chat) -> Iterator[Violation]:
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
    """A tool's result is often meant to be written as JSON."""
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
def _it_is_in_the_form_that_trl_reads(chat: Chat) -> Iterator[Violation]:
    for ignored in chat.ignored:
        yield in_chat(chat, None, "key ignored", f"The trainer ignores {ignored}.", warning=True)
    for tag in chat.inner_markup[:1]:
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
def _null_is_not_spelt_out(chat: Chat) -> Iterator[Violation]:
    for turn in chat.turns:
        found = turn.is_null and turn.own and _NONE.search(chat.text, turn.around[0], turn.own[0])
        # A template's own preamble may hold the word, but not right before the answer.
        if found and turn.prompt and found.start() >= len(turn.prompt):
            message = (
                f"The template writes the null content of message {turn.message + 1} as 'None'. "
                "Give it as an empty string."
            )
            yield in_chat(chat, found.start(), "null printed", message, warning=True)
