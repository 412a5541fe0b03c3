"""The traceable records behind `{data}`."""

import random
from pathlib import Path
from typing import Any

from seqcheck.command import data_files
from seqcheck.command.settings import CHATS, Settings
from seqcheck.core.case import Case, Example, Kind
from seqcheck.core.errors import CannotCheck
from seqcheck.core.observation import Encoding
from seqcheck.trace.source import Message, Row, Source
from seqcheck.trace.vocabulary import EOS, is_desirable, word

_SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt", "tool": "observation"}


def first_case(settings: Settings, seed: int) -> Case:
    kinds: dict[str, Kind] = {"preference": "preference", "unpaired": "unpaired"}
    examples = examples_of(settings, settings.records, random.Random(seed))
    return Case(examples=tuple(examples), kind=kinds.get(settings.format, "sft"))


def examples_of(settings: Settings, count: int, generator: random.Random) -> list[Example]:
    """Completions vary in length, so micro-batches differ in their labels."""
    draw = generator.randint
    form = settings.format
    examples = []
    for index in range(count):
        lengths = {"prompt": draw(2, 6), "completion": draw(1, 10)}
        if form == "preference":
            lengths["rejected"] = draw(1, 10)
        elif form in ("messages", "sharegpt") and settings.turns > 1 and index % 4 == 1:
            lengths |= {"second_prompt": draw(1, 3), "second_completion": draw(1, 3)}
        examples.append(Example(**lengths))  # type: ignore[arg-type]
    return examples


def source_of(case: Case, settings: Settings) -> Source:
    chat = settings.format in (*CHATS, "conversational_prompt")
    supervise = settings.supervise
    if (settings.format, supervise) == ("conversational_prompt_completion", "completions"):
        supervise = "last_completion"  # The earlier answers are part of the prompt.
    encoding = Encoding(eos_token_id=EOS, adds_eos=True, chat=chat, supervise=supervise)
    return Source(case, encoding, settings.policy)


def write(source: Source, settings: Settings, form: str, path: Path) -> None:
    if form in data_files.OF_TEXT and settings.format != "text":
        raise CannotCheck(f"{{data:{form}}} holds plain text. Give --set format=text.")
    records = [_record(row, index, settings) for index, row in enumerate(source.rows)]
    documents = [sides[0].tokens for sides in source.given]
    data_files.WRITERS[form](path, records, documents)


def _text(message: Message) -> str:
    return " ".join(map(word, message.tokens.tolist()))


def _record(row: Row, index: int, settings: Settings) -> dict[str, Any]:
    chat = [{"role": message.role, "content": _text(message)} for message in row.messages]
    # The space lets a prompt and its completion be joined as they are.
    prompt = chat[0]["content"]
    completion = f" {chat[1]['content']}".rstrip()
    records: dict[str, dict[str, Any]] = {
        "prompt_completion": {"prompt": prompt, "completion": completion},
        "prompt": {"prompt": prompt},
        "conversational_prompt": {"prompt": chat[:1]},
        "text": {"text": prompt + completion},
        "messages": {"messages": chat},
        "conversational_prompt_completion": {"prompt": chat[:-1], "completion": chat[-1:]},
        "alpaca": {"instruction": prompt, "input": "", "output": completion.strip()},
        "sharegpt": {
            "conversations": [{"from": _SPEAKERS[m["role"]], "value": m["content"]} for m in chat]
        },
        "preference": {
            "prompt": prompt,
            "chosen": completion,
            "rejected": f" {_text(row.rejected[-1])}",
        },
        "unpaired": {"prompt": prompt, "completion": completion, "label": is_desirable(index)},
    }
    return records[settings.format]
