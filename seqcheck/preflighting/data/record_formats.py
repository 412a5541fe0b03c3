"""The formats of record that TRL takes, and what makes a record of each format broken."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from difflib import get_close_matches
from functools import cached_property
from typing import Annotated, Any, NotRequired

from pydantic import AfterValidator, ConfigDict, Field, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict  # pydantic takes the standard one only from Python 3.12.

from seqcheck.core.user_text import quoted
from seqcheck.preflighting.problems import BadData

LONGEST_RECORD = 32_000_000
"""Characters. A million tokens take about 4 million as text, and 17 with labels and a mask."""
UNKNOWN_FORMAT = "unknown format"

_PER_TOKEN = ("labels", "attention_mask", "completion_mask", "assistant_masks")
LIST_COLUMNS = frozenset(
    {"messages", "conversations", "input_ids", "chosen_ids", "rejected_ids", *_PER_TOKEN}
)
_LABELS = ("true", "false", "1", "0", "-1", "1.0", "0.0")
"""Any of these beside a prompt and a completion is taken to be meant for KTO."""
_NAMES = {str: "text", list: "a list", dict: "an object", bool: "a boolean"}


class BadRecord(Exception):
    """Says what is wrong with a record. The caller adds its number."""


class TooLong(BadRecord):
    def __init__(self) -> None:
        super().__init__(f"It is longer than {LONGEST_RECORD:,} characters, the most that is read.")


@dataclass(frozen=True)
class Form:
    """The format of a dataset. Its first record sets it, as in TRL."""

    kind: str
    types: Mapping[str, type]
    """The columns that the trainer reads, each `str` or `list`."""
    has_stray_prompt: bool = False
    """The records have whole chats and a text `prompt`, which TRL would take for their
    beginning.
    """

    @property
    def tokenised(self) -> bool:
        return "input_ids" in self.types or "chosen_ids" in self.types

    @property
    def chat(self) -> bool:
        return list in self.types.values() and not self.tokenised

    @classmethod
    def of(cls, record: dict[str, Any], kinds: Sequence[str], text_field: str, name: str) -> "Form":
        """Return the format of the first record of the data `name`, for one of these trainers."""
        candidates = _candidates(kinds, text_field)
        for kind, keys in candidates:
            is_labelled = "label" not in keys or str(record.get("label")).lower() in _LABELS
            if record.keys() >= set(keys) and is_labelled:
                return cls._with(
                    record, kind, [key for key in keys if key != "label"], text_field, name
                )
        names = dict.fromkeys(" and ".join(keys) for _, keys in candidates)
        wanted = [key for _, keys in candidates for key in keys]
        who = kinds[0].upper() if len(kinds) == 1 else "TRL"
        raise BadData(
            UNKNOWN_FORMAT,
            f"TRL would stop on the columns of {name}. "
            f"{_has(record, wanted)} {_other_form(record)}{who} takes one of: {'; '.join(names)}. "
            "Name the columns so, which in CSV the first line does.",
        )

    @classmethod
    def _with(
        cls, record: dict[str, Any], kind: str, keys: list[str], text_field: str, name: str
    ) -> "Form":
        keys += [key for key in _PER_TOKEN if key in record and "input_ids" in keys]
        lists = LIST_COLUMNS.union(key for key in keys if isinstance(record[key], list))
        types: dict[str, type] = {key: list if key in lists - {text_field} else str for key in keys}
        chats = [record[key] for key in keys if types[key] is list and not key.endswith("_ids")]
        is_stray = False
        if chats and "input_ids" not in keys and isinstance(record.get("prompt"), str):
            first = next(iter(chats[0] or ()), None)
            is_stray = "prompt" not in keys or (
                "chosen" in keys and isinstance(first, dict) and first.get("role") != "assistant"
            )
        if is_stray:
            types.pop("prompt", None)
        if len({*types.values()}) > 1:
            texts, others = ([key for key in types if types[key] is t] for t in (str, list))
            raise BadData(
                UNKNOWN_FORMAT,
                f"TRL would stop on the columns of {name}. "
                f"Its {texts[0]} is text, and its {others[0]} is a list of messages. TRL needs "
                "both as text, or both as messages.",
            )
        return cls(kind, types, is_stray)

    @cached_property
    def _validator(self) -> Any:
        columns = {key: _schema(key, kind, self.tokenised) for key, kind in self.types.items()}
        return TypeAdapter(TypedDict("Record", columns)).validator  # type: ignore[operator]

    def check(self, record: dict[str, Any]) -> None:
        try:
            self._validator.validate_python(record, strict=True)
        except ValidationError as error:
            raise BadRecord(_cause(error.errors()[0])) from None
        if self.kind == "kto" and "completion" in self.types and record.get("label") not in (0, 1):
            raise BadRecord(f"Its label is {_described(record.get('label'))}. Use true or false.")
        if "input_ids" not in self.types:
            return
        for key in self.types:
            if len(record[key]) != (tokens := len(record["input_ids"])):
                raise BadRecord(f"It has {tokens} input_ids, and its {key} has {len(record[key])}.")


def columns_of(kinds: Sequence[str], text_field: str, names: Iterable[str]) -> set[str]:
    """Return the columns of the first format that `names` fit, spaces aside, or else of all."""
    meant = {name.strip() for name in names}
    formats = [set(keys) for _, keys in _candidates(kinds, text_field)]
    return next((keys for keys in formats if keys <= meant), set().union(*formats))


def _candidates(kinds: Sequence[str], text_field: str) -> list[tuple[str, tuple[str, ...]]]:
    """Return each trainer with the columns of each of its formats, in the order they are tried."""
    pairs = [("prompt", "chosen", "rejected"), ("chosen", "rejected")]
    sft = [("input_ids",), ("prompt", "completion"), ("messages",), ("conversations",)]
    takes: dict[str, Sequence[tuple[str, ...]]] = {
        "dpo": pairs,
        "reward": [("chosen_ids", "rejected_ids"), *pairs],
        "kto": [("prompt", "completion", "label"), *pairs],
        "sft": [*sft, (text_field,)],
        "grpo": [("prompt",)],
        "rloo": [("prompt",)],
    }
    return [(kind, keys) for kind in takes if kind in kinds for keys in takes[kind]]


def _described(value: Any) -> str:
    name = _NAMES.get(type(value), "a number" if isinstance(value, int | float) else "a value")
    if isinstance(value, date):
        name = "read as a date"
    return "null or missing" if value is None else f"{name}, {quoted(str(value)[:60])}"


def _schema(key: str, kind: type, tokenised: bool) -> Any:
    if kind is str:
        return Annotated[str, Field(max_length=LONGEST_RECORD)]
    if tokenised:
        token_id = Annotated[int, Field(ge=0, lt=1 << 31)]
        item: Any = token_id if key.endswith("_ids") else int | bool if "mask" in key else int
        return Annotated[list[item], Field(max_length=LONGEST_RECORD // 4, fail_fast=True)]
    role, content = ("from", "value") if key == "conversations" else ("role", "content")

    def have_content(messages: list[dict[str, Any]]) -> None:
        for number, message in enumerate(messages, start=1):
            if message.get(content) is None and not message.get("tool_calls"):
                raise BadRecord(f"Message {number} has no {content}. {_has(message, [content])}")
        if sum(len(message.get(content) or "") for message in messages) > LONGEST_RECORD:
            raise TooLong

    fields = {role: str, content: NotRequired[str | list[Any] | dict[str, Any] | None]}
    item = with_config(ConfigDict(extra="allow"))(TypedDict("Message", fields))  # type: ignore[operator]
    return Annotated[list[item], Field(min_length=1, fail_fast=True), AfterValidator(have_content)]


def _cause(problem: Any) -> str:
    """Put pydantic's error in words. Its location is a column, an index, and a message's key."""
    column, *inside = problem["loc"]
    value = problem["input"]
    place = f"Item {inside[0] + 1} of its {column}" if inside else f"Its {column}"
    if problem["type"] == "missing":
        key = problem["loc"][-1]
        return f"{place if inside else 'It'} has no {key}. {_has(value, [key])}"
    if problem["type"].endswith(("too_long", "too_short")):
        if value:
            raise TooLong
        return f"{place} is an empty list."
    if inside[1:] and inside[1] != "int":
        place += f" has a {inside[1]} that"
    return f"{place} is {_described(value)}. {problem['msg'].replace('Input', 'It')}."


def _other_form(record: dict[str, Any]) -> str:
    """If the record has a usual format that TRL cannot read, say how to convert it."""
    if record.keys() >= {"instruction", "output"}:
        return (
            "That is the Alpaca form. Convert it with dataset.map: the instruction and the input "
            'become prompt: [{"role": "user", "content": ...}], and the output becomes '
            'completion: [{"role": "assistant", "content": ...}]. '
        )
    if "prompt" in record and not record.keys() & {"completion", "chosen"}:
        return "Prompts alone are data for GRPO or RLOO, whose configs have reward_funcs. "
    return ""


def _has(record: dict[str, Any], wanted: Iterable[str]) -> str:
    """List the keys of a record, and point out one that looks like a misspelt wanted key."""
    listed = ", ".join(quoted(key[:40]) for key in list(record)[:12]) or "no keys"
    filled = [key for key, value in record.items() if value is not None]
    for key in filled:
        if near := get_close_matches(key[:40].lower().strip(), {*wanted} - {*filled}, 1, 0.75):
            return f"It has {listed}. Should {quoted(key[:40])} be {near[0]!r}?"
    return f"It has {listed}."
