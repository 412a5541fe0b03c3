"""Gives a trainer's cases another chat template, and works out the tokens that they should become.

The template is applied to each whole conversation, with no trainer. That is what a model sees at
inference, so it is what a trainer must arrive at, however it cuts and joins the pieces.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from seqcheck.core.case import Case
from seqcheck.core.errors import BadSetting
from seqcheck.core.observation import Encoding, Markup, Rendered
from seqcheck.core.options import Option
from seqcheck.core.policy import Policy
from seqcheck.rules.violation import common_prefix
from seqcheck.targets.driver import Job
from seqcheck.targets.named_templates import Template, bare, named, probe_with
from seqcheck.targets.trainer.options import Needs
from seqcheck.tiny.models import PIECES, TOOL_CALLS, tiny_tokenizer, with_content
from seqcheck.trace.rows import Row, text_rows
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import (
    BOS,
    EOS,
    FIRST_TRACED,
    HEADERS,
    IMAGE,
    MARKUP,
    NEWLINE,
    SPACE,
    word,
)

WORD_LEVEL = (
    "the template gets a tokenizer of whole words, in which its prose and its rarer tags share one "
    "id. Each image is written into its message as seqcheck's own placeholder"
)
_TURNS = (
    "{% for message in messages %}<{{ message.role }}>"
    "{% if message.role != 'assistant' %}{{ message.content ~ eos_token }}{% else %}"
    f"{{% generation %}}{TOOL_CALLS}"
    "{{ message.content ~ eos_token }}{% endgeneration %}"
    "{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>"
)
SHAPES = {"ends_turns": _TURNS + "{% endif %}", "opens_think": _TURNS + "<think>{% endif %}"}
"""Small templates with the shapes of real ones. As in ChatML, EOS and a newline follow every turn.
The second one's generation prompt opens a think block, so it is no prefix of most answers."""
_PLAIN = [{"role": role, "content": word(FIRST_TRACED)} for role in ("user", "assistant")]


def chosen_template(job: Job) -> Template | None:
    """Return the template that the user set, unless it is one of `SHAPES`."""
    name = job.settings.get("template")
    if name is None or name in SHAPES:
        return None
    markup_of(str(name))  # Refuse a bad one as the target loads.
    return named(str(name))


def template_option(job: Job, needs: Needs, searched_with: Needs | None) -> Option | bool:
    """Return the `template` option, which has an effect in the cases that meet `needs`.

    Unless the user sets it, `SHAPES` are searched on one rank, and only in cases that also meet
    `searched_with`. If that is None, they are not searched.
    """
    if job.settings.get("template") is None:
        if searched_with is None or job.layout.world_size > 1:
            return False
        needs = searched_with | needs
    return Option(
        "template",
        (None, None, None, *SHAPES),
        needs=needs,
        open=True,
        alike=True,
        at_load=True,
        crossed_with=("format", "images", "tools", "lmbda"),
    )


def with_images(images: Option | bool) -> Needs | None:
    """Return the options of a case with images, or None if the target is offered none."""
    if not isinstance(images, Option):
        return None
    return {**images.needs, "images": tuple(filter(None, images.choices))}


def formats_for(job: Job, formats: tuple[str, ...], chats: tuple[str, ...]) -> tuple[str, ...]:
    """Return the choices of `format`. If the user sets a template, most draws are chats."""
    return formats + chats * 2 * len(formats) if job.settings.get("template") else formats


@cache
def markup_of(name: str) -> Markup:
    """Return the named template, with ids for its end token, whitespace and first tags."""
    template = bare(name, SHAPES[name] if name in SHAPES else named(name).text)
    assert isinstance(template.source, dict)
    text = template.text
    if template.needs_parts:
        text = with_content("[{'type': 'text', 'text': message.content}]") + text
    probe = probe_with(text)
    try:
        asked = probe.apply_chat_template(_PLAIN[:1], tokenize=False, add_generation_prompt=True)
        whole = probe.apply_chat_template(_PLAIN, tokenize=False)
    except Exception as error:
        raise BadSetting(
            f"The template {name} raises on a question and an answer: {error}"
        ) from None
    if whole.count(word(FIRST_TRACED)) != len(_PLAIN):
        raise BadSetting(f"The template {name} does not write a question and an answer once each.")
    reasoning = "<think>\n</think>\n" if "<think>" in asked else ""
    with_tool = _written(probe, [*_PLAIN, {"role": "tool", "content": ""}])
    filler = "" if _written(probe, [message | {"content": ""} for message in _PLAIN]) else "."
    words = {EOS: template.source["end"], NEWLINE: "\n", SPACE: " "}
    pieces = dict.fromkeys(re.findall(PIECES, asked + whole + reasoning + with_tool))
    taken = {*words.values(), word(EOS), word(BOS)}
    tags = [piece for piece in pieces if piece[0] in "<[" and piece[1:] and piece not in taken]
    words |= zip(MARKUP, [*tags, *HEADERS, "model", "think"], strict=False)
    spelt = tuple(words.get(id) or word(id) for id in range(FIRST_TRACED))
    return Markup(text, spelt, reasoning, filler)


def _written(probe: Any, chat: list[Row]) -> str:
    """Return the chat as the probe's template writes it, or "" if the template raises."""
    try:
        return str(probe.apply_chat_template(chat, tokenize=False))
    except Exception:
        return ""


@cache
def tokenizer_of(markup: Markup, size: int = 0) -> Any:
    return tiny_tokenizer(size=size, template=markup.template, words=markup.words)


def under_template(
    name: str | None, case: Case, encoding: Encoding, tools: Sequence[Any] | None = None
) -> Encoding:
    """Return the encoding with the case's tokens under the named template, if there is one.

    `encoding` must already have its pad ids, since the examples' ids avoid them.
    """
    if name is None or not encoding.chat:
        return encoding
    markup = markup_of(str(name))
    source = Source(case, replace(encoding, markup=markup), Policy())
    tokenizer = tokenizer_of(markup, 1 << int(source.tokens.max(initial=0)).bit_length())
    rows = text_rows(source, split=True)
    rendered = tuple(_sides(tokenizer, source, *each, tools) for each in enumerate(rows))
    return replace(source.encoding, rendered=rendered)


def _sides(
    tokenizer: Any, source: Source, example: int, row: Row, tools: Sequence[Any] | None
) -> tuple[Rendered, ...]:
    """Return a row's sequences. The prompt is what the generation prompt shares with them all."""
    supervise = source.encoding.supervise if source.case.kind == "sft" else "last_completion"
    question = next(message for message in row["prompt"] if message["role"] == "user")
    question["content"] = "".join(map(word, source.image_tokens(example))) + question["content"]

    def encoded(messages: list[Row], **how: bool) -> Any:
        return tokenizer.apply_chat_template(messages, tools=tools, return_dict=True, **how)

    asked = encoded(row["prompt"], add_generation_prompt=True)["input_ids"]
    wholes = [
        encoded(row["prompt"] + row[key], return_assistant_tokens_mask=supervise == "completions")
        for key in ("completion", "chosen", "rejected")
        if key in row
    ]
    prompt = min(common_prefix(asked, whole["input_ids"]) for whole in wholes)
    sides = []
    for whole in wholes:
        tokens = whole["input_ids"]
        by_place = [supervise == "all" or place >= prompt for place in range(len(tokens))]
        marks = zip(tokens, whole.get("assistant_masks", by_place), strict=True)
        supervised = tuple(bool(mark) and token != IMAGE for token, mark in marks)
        sides.append(Rendered(tuple(tokens), supervised, prompt, tuple(asked[prompt:])))
    return tuple(sides)


def tool_turn(tokenizer: Any, tool: str) -> tuple[int, ...] | None:
    """Return what the template writes between the EOS of a call and the next sampled token.

    FIRST_TRACED stands for the tool's output. Return None if the template takes no such
    conversation, or ends a call with another token.
    """
    argument = FIRST_TRACED + 1
    function = {"name": tool, "arguments": {"key": f" {word(argument)} "}}
    chat = [
        _PLAIN[0],
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"type": "function", "function": function}],
        },
        {"role": "tool", "name": tool, "content": f" {word(FIRST_TRACED)}"},
    ]
    try:
        encoded = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)
        ids: list[int] = encoded["input_ids"]
        turn = ids[ids.index(EOS, ids.index(argument)) + 1 :]
    except Exception:
        return None
    return tuple(turn) if FIRST_TRACED in turn else None
