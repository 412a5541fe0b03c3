"""Reads a record beside the tokens that a trainer made of it, for the rules on conversations."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from jinja2 import TemplateError

from seqcheck.core.chat import USUAL_ROLES, Chat, Endings, Masking, Piece, Turn
from seqcheck.trace.pieces import Message, Twin, tag_pattern

Render = Callable[..., str]
_NAMED_AS_AN_END = re.compile(r"end|eo[stm]|stop|return|turn|/s>|/assistant", re.I)
_ENDING_TAG = re.compile(r"[<\[].*(im_end|end_of|eo[st]|\|end\|)", re.I)


def after_an_answer(tokenizer: Any, template: str | None = None) -> str:
    """Return what the template writes after a plain last answer, or "" if it refuses one."""
    for content in (str, lambda text: [{"type": "text", "text": text}]):
        chat = [
            {"role": role, "content": content(f"{role} says")} for role in ("user", "assistant")
        ]
        # In turn: it wants other messages, it takes the other kind of content, or there is none.
        with suppress(TemplateError, TypeError, ValueError):
            text = tokenizer.apply_chat_template(chat, tokenize=False, chat_template=template)
            if "assistant says" in text:
                return str(text.rpartition("assistant says")[2])
    return ""


def likeliest_end(tokens: Sequence[str]) -> str | None:
    """Return the token that ends a turn, among the special tokens after an answer.

    The others close the answer's markup, or open another turn.
    """
    named = [
        t
        for t in tokens
        if _NAMED_AS_AN_END.search(t) and not re.search("header|start|response", t, re.I)
    ]
    return next(iter(named or tokens[-1:]), None)


def special_tokens(tokenizer: Any) -> dict[int, str]:
    added = tokenizer.added_tokens_decoder.items()
    return {
        id: token.content
        for id, token in added
        # A user who adds an end token may not mark it as special.
        if token.content.strip() and (token.special or _ENDING_TAG.match(token.content))
    }


def stop_ids(*holders: Any) -> frozenset[int]:
    """Return the `eos_token_id`s of tokenizers and configs. Each has one id or a list."""
    given = (getattr(holder, "eos_token_id", None) for holder in holders)
    return frozenset(int(id) for ids in given if ids is not None for id in np.ravel(ids))


def endings_of(tokenizer: Any, stops: frozenset[int], template: str | None = None) -> Endings:
    special = special_tokens(tokenizer)
    ids = tokenizer(after_an_answer(tokenizer, template), add_special_tokens=False)["input_ids"]
    end = likeliest_end([special[id] for id in ids if id in special])
    turn = stops | {id for id in ids if end and special.get(id) == end}
    return Endings(special=frozenset(special) | stops, turn=turn, stops=stops)


class ChatReader:
    """Makes a `Chat` of each record.

    `template` is one that the trainer uses in place of the tokenizer's. Inference uses the
    tokenizer's.
    """

    def __init__(
        self,
        tokenizer: Any,
        template: str | None,
        endings: Endings,
        masking: Masking,
        *,
        generates: bool = True,
    ) -> None:
        self.tokenizer = tokenizer
        self.template = template
        self.endings = endings
        self.masking = masking
        self.generates = generates
        own = tokenizer.chat_template or ""
        self.source = "".join([template or "", *(own.values() if isinstance(own, dict) else [own])])
        self.tags = tag_pattern([self.source], special_tokens(tokenizer).values())

    def read(
        self,
        number: int,
        record: Mapping[str, Any],
        prompt: list[Message] | str,
        answer: list[Message] | str,
        ids: list[int],
        trained: Sequence[bool],
    ) -> Chat:
        """Return the record as a `Chat`, or raise whatever the template raises.

        `record` holds the tools and the template's arguments.
        """
        is_templated = not isinstance(answer, str)
        tools = record.get("tools") if is_templated else None
        tools = (json.loads(tools) if isinstance(tools, str) else tools) or None
        if isinstance(answer, str):
            prompt = [{"role": "user", "content": prompt}] if prompt else []
            answer = [{"role": "assistant", "content": answer}]
            render = _joined
        else:
            render = self.renderer(record.get("chat_template_kwargs") or {})
        messages: list[Any] = [*prompt, *answer]
        twin = Twin(messages, tools, self.tags)
        text = render(messages, tools)
        pieces = twin.located(render(twin.messages, twin.tools), text)
        for index, piece in enumerate(pieces):
            if piece.kind == "reasoning" and not piece.count and piece.message < len(messages) - 1:
                # A template may refuse a chat that ends there. The piece is then reported as lost.
                with suppress(TemplateError):
                    shown = twin.written(render(twin.messages[: piece.message + 1], twin.tools))
                    pieces[index] = replace(piece, shows_when_last=index in shown)
        encoded = self.tokenizer(
            text, add_special_tokens=not is_templated, return_offsets_mapping=True
        )
        offsets = np.array(encoded["offset_mapping"], np.int64).reshape(-1, 2)
        roles = dict.fromkeys(message["role"] for message in messages)
        chat = Chat(
            record=number,
            text=text,
            ids=encoded["input_ids"],
            # A token that the tokenizer adds at the end has the offsets (0, 0).
            offsets=np.maximum.accumulate(offsets),
            trainer_ids=ids,
            trained=np.asarray(trained, bool),
            pieces=tuple(pieces),
            turns=(),
            masking=self.masking,
            prompt_messages=len(prompt),
            unknown_roles=tuple(role for role in roles if not self._knows(role)),
            ignored=tuple(_ignored(record, messages)),
            inner_markup=tuple(self._inner_markup(twin)) if is_templated else (),
            generates=self.generates,
            endings=self.endings,
            is_templated=is_templated,
        )
        if not self.generates:
            return chat
        turns = self.turns(chat, messages, twin.tags, lambda i: render(messages[:i], tools, True))
        return replace(chat, turns=tuple(turns))

    def _inner_markup(self, twin: Twin) -> Iterator[str]:
        for message in twin.messages:
            # An end token that comes last is one too many, which another rule says.
            for tag in self.tags.findall(str(message.get("content")).rstrip()[:-1]):
                id = self.tokenizer.convert_tokens_to_ids(tag)
                opens = id in self.endings.special and re.search("im_start|header|turn", tag)
                if opens or id in self.endings.turn:
                    yield tag

    def _knows(self, role: str) -> bool:
        return role in USUAL_ROLES or f"'{role}'" in self.source or f'"{role}"' in self.source

    def renderer(self, arguments: Mapping[str, Any]) -> Render:
        def render(messages: list[Message], tools: Any, for_inference: bool = False) -> str:
            template = None if for_inference else self.template
            options = {"chat_template": template, "tools": tools, **arguments, "tokenize": False}
            options.setdefault("add_generation_prompt", for_inference)
            return str(self.tokenizer.apply_chat_template(messages, **options))

        return render

    def turns(
        self,
        chat: Chat,
        messages: list[Message],
        tags: Mapping[int, list[str]],
        prompt_for: Callable[[int], str | None],
    ) -> Iterator[Turn]:
        """Yield the assistant's turns. `tags` are those in each message's own text."""
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            is_due = chat.masking == "nothing" or index >= chat.prompt_messages
            prompt = None
            mine = [piece for piece in chat.pieces if piece.message == index]
            prompt_error = ""
            if is_due and index and messages[index - 1]["role"] != "assistant":
                try:
                    prompt = prompt_for(index)
                except Exception as error:  # A template is a program, and may raise anything.
                    prompt_error = f"{type(error).__name__}: {error}"
            own = _extent(mine)
            if not mine and prompt is not None and chat.text.startswith(prompt):
                own = len(prompt), len(prompt)
            start, stop = own or (0, 0)
            others = [piece.span for piece in chat.pieces if piece.span and piece.message != index]
            before = max((b for _, b in others if b <= start), default=0)
            after = min((a for a, _ in others if a >= stop), default=len(chat.text))
            yield Turn(
                message=index,
                prompt=prompt,
                prompt_error=prompt_error,
                prompt_ids=self._prompt_ids(chat, prompt),
                own=own,
                around=(before, after),
                tags=tuple(tags.get(index, ())),
                is_last=index == len(messages) - 1,
                is_empty=not mine and not message.get("tool_calls"),
                is_null=message.get("content") is None,
                is_plain=all(piece.kind == "content" for piece in mine),
                is_due=is_due,
            )

    def _prompt_ids(self, chat: Chat, prompt: str | None) -> tuple[int, ...]:
        """Return the ids of a prompt when it is tokenised alone.

        Nothing merges across a special token, so only what follows the last one is tokenised again.
        """
        if prompt is None or not chat.text.startswith(prompt):
            return ()
        before = reversed(chat.inside(0, len(prompt)) if chat.is_templated else ())
        last = next((at for at in before if chat.ids[at] in chat.endings.special), None)
        tail = prompt if last is None else prompt[chat.offsets[last, 0] :]
        ids = self.tokenizer(tail, add_special_tokens=not chat.is_templated)["input_ids"]
        return (*chat.ids[: last or 0], *ids)


def _ignored(record: Mapping[str, Any], messages: list[Message]) -> Iterator[str]:
    if record.get("system") and messages and messages[0]["role"] != "system":
        yield "the `system` column, so make it the first message"
    if any(message.get(key) in (0, False) for message in messages for key in ("weight", "loss")):
        yield "a message's `weight` or `loss` of 0, so that message is not masked"


def _joined(messages: list[Message], *_: object) -> str:
    return "".join(message["content"] for message in messages)


def _extent(pieces: list[Piece]) -> tuple[int, int] | None:
    """Return the span of text that holds the pieces, or None if a written one was not found."""
    spans = [piece.span for piece in pieces if piece.span]
    if not spans or any(piece.count and not piece.span for piece in pieces):
        return None
    return min(start for start, _ in spans), max(stop for _, stop in spans)
