"""Reads a record of any usual format as one conversation, or as two for a preference pair."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from seqcheck.trace.pieces import Message

Record = Mapping[str, Any]
Columns = Mapping[str, str]
"""The role of each column of plain text that the trainer uses, in the order of use."""
_SPEAKERS = {
    "human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant",
    "observation": "tool", "tool_response": "tool", "function": "tool", "ipython": "tool",
}  # fmt: skip
_CALLERS = ("function_call", "tool_call")
_PROMPTS = ("prompt", "instruction", "query", "question")
_ANSWERS = ("completion", "output", "response", "answer")
_REJECTED = ("rejected", "rejected_response", "rejected_messages")


def is_chat(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and bool(first.keys() & {"role", "from"})


def named_columns(record: Record) -> Columns | None:
    """Return the text columns of a usual format, or None if the names tell nothing."""
    texts = [name for name, value in record.items() if not is_chat(value)]
    system = dict.fromkeys({"system"}.intersection(texts), "system")
    if len(texts) < len(record):
        return system
    prompt = next((name for name in _PROMPTS if name in texts), None)
    answer = next((name for name in ("chosen", *_ANSWERS) if name in texts), None)
    if answer and (prompt or answer == "chosen"):
        more = ["input"] if prompt == "instruction" and "input" in texts else []
        return system | dict.fromkeys(filter(None, [prompt, *more]), "user") | {answer: "assistant"}
    return None


def sides_of(record: Record, columns: Columns) -> list[list[Message]]:
    """Return the record's conversations. A message made of several columns has a list of texts."""
    messages: list[Message] = []
    for name, role in columns.items():
        text = "" if record.get(name) is None else str(record[name])
        if messages and messages[-1]["role"] == role:
            messages[-1]["content"] = [*_parts(messages[-1]["content"]), text]
        elif text or role != "system":
            messages.append({"role": role, "content": text})
    start = int(bool(messages) and messages[0]["role"] == "system")
    messages[start:start] = _history(record.get("history"))
    chats = {name: value for name, value in record.items() if is_chat(value)}
    if "chosen" in chats:  # A column of whole chats beside a pair repeats its chosen side.
        chats = {name: chats[name] for name in chats if name != "messages" or "prompt" in chats}
    for name in sorted(chats.keys() - {*_REJECTED}, key=lambda name: name in ("chosen", *_ANSWERS)):
        messages = _continued(messages, chats[name])
    rejected = next((record[name] for name in _REJECTED if record.get(name) is not None), None)
    if rejected is None:
        return [messages]
    other = rejected if is_chat(rejected) else {"role": "assistant", "content": str(rejected)}
    return [messages, _continued(messages[:-1], other)]


def has_own_loss(record: Record) -> bool:
    """True for a preference pair, a rated answer or a bare prompt: none is for a cross-entropy."""
    is_rated = any(isinstance(record.get(name), bool) for name in ("label", "kto_tag"))
    is_prompt = "prompt" in record and record.keys().isdisjoint((*_ANSWERS[:-1], "messages"))
    return is_rated or is_prompt or not record.keys().isdisjoint(_REJECTED)


def tools_of(record: Record) -> Any:
    tools = _parsed(record.get("tools"))
    return tools if isinstance(tools, list) and tools else None


def _parts(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [content]


def _history(pairs: Any) -> Iterator[Message]:
    for pair in _parts(pairs):
        if isinstance(pair, list):
            for role, text in zip(("user", "assistant"), pair, strict=False):
                yield {"role": role, "content": text}


def _continued(messages: list[Message], chat: Any) -> list[Message]:
    """Return the messages and then the chat's, or the chat's alone if it holds their prompt."""
    more = [_message(each) for each in _parts(chat) if isinstance(each, dict)]
    is_whole = bool(more) and more[0]["role"] in ("system", "user")
    if not is_whole:
        return [*messages, *more]
    return [m for m in messages[:1] if m["role"] == "system" != more[0]["role"]] + more


def _message(given: Message) -> Message:
    rest = {k: v for k, v in given.items() if k not in ("from", "value") and v is not None}
    role = str(given.get("role") or given.get("from"))
    content = given.get("content", given.get("value")) or ""
    if role not in _CALLERS:
        return rest | {"role": _SPEAKERS.get(role, role), "content": content}
    calls = _parts(_parsed(content))
    if not all(isinstance(call, dict) for call in calls):
        return rest | {"role": "assistant", "content": content}
    tool_calls = [{"type": "function", "function": call} for call in calls]
    return rest | {"role": "assistant", "content": "", "tool_calls": tool_calls}


def _parsed(value: Any) -> Any:
    with suppress(TypeError, ValueError):
        return json.loads(value)
    return value
