"""The conversations that a chat template is tried on, as examples and as records."""

import json
from collections.abc import Iterator
from itertools import count, product
from typing import Any

from seqcheck.core.case import Example, Form, Role, Segment
from seqcheck.trace.pieces import Message


def _says(role: Role, form: Form = "text", length: int = 2) -> Segment:
    return Segment(role, length, role == "assistant", form)


USER = _says("user")
ANSWER = _says("assistant")
RESULT = _says("tool")
_OPENINGS = [(), (_says("system"),), (_says("system", "parts"),), (_says("system", length=0),)]
_QUESTIONS = [USER, _says("user", "parts"), _says("user", "spaced"), _says("user", length=0)]
_FORMS: tuple[Form, ...] = ("text", "parts", "spaced", "reasoning", "think block", "think end")
_ANSWERS = [(_says("assistant", form),) for form in _FORMS] + [(_says("assistant", length=0),)]
_CALLS = [
    (_says("assistant", "call", 0), RESULT),
    (_says("assistant", "call"), RESULT),
    (_says("assistant", "null call", 0), RESULT),
    (_says("assistant", "json call", 0), RESULT),
    (_says("assistant", "two calls", 0), RESULT, RESULT),
    (_says("assistant", "reasoned call", 0), RESULT),
    (_says("assistant", "call", 0), _says("tool", "parts")),
]


def _each_alone() -> Iterator[tuple[Segment, ...]]:
    """Yield one conversation for each feature.

    Templates treat the last turn differently, so each kind of answer is also tried in an earlier
    turn.
    """
    yield from ((USER, *answer) for answer in _ANSWERS)
    yield from ((*opening, USER, ANSWER) for opening in _OPENINGS)
    yield from ((question, ANSWER) for question in _QUESTIONS)
    yield from ((USER, call[0]) for call in _CALLS)
    yield from ((USER, *answer, USER, ANSWER) for answer in _ANSWERS)
    yield from ((USER, *call, ANSWER) for call in _CALLS)
    yield (*_OPENINGS[1], USER, ANSWER, USER, ANSWER, USER, ANSWER)
    yield (*_OPENINGS[1], USER, *_CALLS[0], ANSWER, USER, *_CALLS[1], ANSWER)


def _crossed() -> Iterator[tuple[Segment, ...]]:
    replies = _ANSWERS + [(*call, ANSWER) for call in _CALLS]
    for opening, question, reply in product(_OPENINGS, _QUESTIONS, replies):
        yield (*opening, question, *reply)
    for first, second in product(replies, replies):
        yield (USER, *first, USER, *second)
    yield (USER, ANSWER) * 20
    yield _says("user", length=2000), _says("assistant", length=2000)


def conversations(*, crossed: bool) -> tuple[Example, ...]:
    """Return the conversations, simplest first. `crossed` adds combinations of their features."""
    shapes = [*_each_alone(), *(_crossed() if crossed else ())]
    examples = (Example.of(*segments) for segments in dict.fromkeys(shapes))
    return tuple(example for example in examples if example.length)


def as_record(example: Example, reasoning_key: str, *, all_parts: bool) -> dict[str, Any]:
    """Return the example as a record: `messages` that use no word twice, and any `tools`."""
    numbers = count()
    names = list[str]()
    waiting = list[dict[str, str]]()

    def words(length: int) -> str:
        return " ".join(f"w{next(numbers)}" for _ in range(length))

    def call(as_json: bool) -> dict[str, Any]:
        names.append(f"tool{len(names)}")
        waiting.append({"name": names[-1], "tool_call_id": f"call{len(names):05}"})
        arguments = {"query": words(1)}
        function = {"name": names[-1], "arguments": json.dumps(arguments) if as_json else arguments}
        return {"id": waiting[-1]["tool_call_id"], "type": "function", "function": function}

    def message(segment: Segment) -> Message:
        form = segment.form
        made = dict[str, Any](role=segment.role)
        if form in ("reasoning", "reasoned call"):
            made[reasoning_key] = words(2)
        opening = {"think block": "<think>\n", "think end": ""}.get(form)
        text = "" if opening is None else f"{opening}{words(2)}\n</think>\n\n"
        text += f"\n{words(segment.length)} " if form == "spaced" else words(segment.length)
        texts = text.rsplit(" ", 1) if form == "parts" else [text]
        parts = [{"type": "text", "text": text} for text in texts]
        made["content"] = parts if all_parts or form == "parts" else text
        if form == "null call":
            made["content"] = None
        if "call" in form:
            made["tool_calls"] = [call(form == "json call") for _ in range(1 + ("two" in form))]
        return made | (waiting.pop(0) if segment.role == "tool" and waiting else {})

    messages = [message(segment) for segment in example.segments]
    return {"messages": messages, "tools": [_definition(name) for name in names] or None}


def _definition(name: str) -> dict[str, Any]:
    query = {"type": "string", "description": "What to look up."}
    parameters = {"type": "object", "properties": {"query": query}, "required": ["query"]}
    function = {"name": name, "description": "Looks something up.", "parameters": parameters}
    return {"type": "function", "function": function}
