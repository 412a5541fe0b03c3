"""The formats of record that TRL takes, and what makes a record of each format broken."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from difflib import get_close_matches
from functools import cached_property
from typing import Annotated, Any, NotRequired

from pydantic import AfterValidator, ConfigDict, Field, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict  # pydantic takes the standard one only from Python 3.12.

from seqcheck.core.user_text import quoted
from seqcheck.preflighting.inspection import BadData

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
    columns: tuple[str, ...] = ()
    """The columns that the trainer reads."""
    has_lists: bool = False
    """Those columns hold lists, of messages or of token ids. Otherwise they hold text."""
    has_stray_prompt: bool = False
    """The records have whole chats and a text `prompt`, which TRL would put before each chat."""

    @property
    def tokenised(self) -> bool:
        return "input_ids" in self.columns or "chosen_ids" in self.columns

    @property
    def chat(self) -> bool:
        return self.has_lists and not self.tokenised

    @cached_property
    def _validator(self) -> Any:
        columns = {key: _schema(key, self) for key in self.columns}
        return TypeAdapter(TypedDict("Record", columns)).validator  # type: ignore[operator]

    def check(self, record: dict[str, Any]) -> None:
        """Raise `BadRecord` if TRL would stop on the record or misread it."""
        try:
            self._validator.validate_python(record, strict=True)
        except ValidationError as error:
            raise BadRecord(_cause(error.errors()[0])) from None
        if (
            self.kind == "kto"
            and "completion" in self.columns
            and record.get("label") not in (0, 1)
        ):
            raise BadRecord(f"Its label is {_described(record.get('label'))}. Use true or false.")
        if "input_ids" not in self.columns:
            return
        for key in self.columns:
            if len(record[key]) != (tokens := len(record["input_ids"])):
                raise BadRecord(f"It has {tokens} input_ids, and its {key} has {len(record[key])}.")


class Formats:
    """The formats that some trainers take, in the order in which they are tried."""

    def __init__(self, kinds: Sequence[str], text_field: str) -> None:
        self.who = kinds[0].upper() if len(kinds) == 1 else "TRL"
        self.text_field = text_field
        pairs = [["prompt", "chosen", "rejected"], ["chosen", "rejected"]]
        sft = [["input_ids"], ["prompt", "completion"], ["messages"], ["conversations"]]
        takes = {
            "dpo": pairs,
            "reward": [["chosen_ids", "rejected_ids"], *pairs],
            "kto": [["prompt", "completion", "label"], *pairs],
            "sft": [*sft, [text_field]],
            "grpo": [["prompt"]],
            "rloo": [["prompt"]],
        }
        self.candidates = [(kind, keys) for kind in takes if kind in kinds for keys in takes[kind]]
        self.columns = {key for _, keys in self.candidates for key in keys}

    def columns_of(self, names: Iterable[str]) -> set[str]:
        """Return the columns of the first format that `names` fit, spaces aside, or else of all."""
        meant = {name.strip() for name in names}
        return next((set(keys) for _, keys in self.candidates if meant >= set(keys)), self.columns)

    def form_of(self, record: dict[str, Any], name: str) -> Form:
        """Return the format of the first record of the data `name`."""
        for kind, keys in self.candidates:
            is_labelled = "label" not in keys or str(record.get("label")).lower() in _LABELS
            if record.keys() >= set(keys) and is_labelled:
                return self._form(record, kind, [key for key in keys if key != "label"], name)
        names = dict.fromkeys(" and ".join(keys) for _, keys in self.candidates)
        raise BadData(
            UNKNOWN_FORMAT,
            f"stop on the columns of {name}",
            f"{_has(record, self.columns)} "
            f"{_other_form(record)}{self.who} takes one of: {'; '.join(names)}. "
            "Name the columns so, which in CSV the first line does.",
        )

    def _form(self, record: dict[str, Any], kind: str, keys: list[str], name: str) -> Form:
        if "input_ids" in keys:
            keys += [key for key in _PER_TOKEN if key in record]
        lists = [
            key
            for key in keys
            if key != self.text_field and (key in LIST_COLUMNS or isinstance(record[key], list))
        ]
        chats = [record[key] for key in lists if not key.endswith("_ids")]
        is_stray = False
        if chats and "input_ids" not in keys and isinstance(record.get("prompt"), str):
            first = next(iter(chats[0] or ()), None)
            is_stray = "prompt" not in keys or (
                "chosen" in keys and isinstance(first, dict) and first.get("role") != "assistant"
            )
        if is_stray and "prompt" in keys:
            keys.remove("prompt")
        if lists and (texts := [key for key in keys if key not in lists]):
            raise BadData(
                UNKNOWN_FORMAT,
                f"stop on the columns of {name}",
                f"Its {texts[0]} is text, and its "
                f"{lists[0]} is a list of messages. TRL needs both as text, or both as messages.",
            )
        return Form(kind, tuple(keys), bool(lists), is_stray)


def _described(value: Any) -> str:
    name = _NAMES.get(type(value), "a number" if isinstance(value, int | float) else "a value")
    if isinstance(value, date):
        name = "read as a date"
    return "null or missing" if value is None else f"{name}, {quoted(str(value)[:60])}"


def _schema(key: str, form: Form) -> Any:
    """Return the pydantic type of a column."""
    if not form.has_lists:
        return Annotated[str, Field(max_length=LONGEST_RECORD)]
    if form.tokenised:
        token_id = Annotated[int, Field(ge=0, lt=1 << 31)]
        item: Any = token_id if key.endswith("_ids") else int | bool if "mask" in key else int
        return Annotated[list[item], Field(max_length=LONGEST_RECORD // 4, fail_fast=True)]
    role, content = ("from", "value") if key == "conversations" else ("role", "content")

    def have_content(messages: list[dict[str, Any]]) -> None:
        for number, message in enumerate(messages, start=1):
            if message.get(content) is None and not message.get("tool_calls"):
                raise BadRecord(f"Message {number} has no {content}. {_has(message, {content})}")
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
        return f"{place if inside else 'It'} has no {key}. {_has(value, {key})}"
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


def _has(record: dict[str, Any], wanted: set[str]) -> str:
    """List the keys of a record, and point out one that looks like a misspelt wanted key."""
    listed = ", ".join(quoted(key[:40]) for key in list(record)[:12]) or "no keys"
    filled = [key for key, value in record.items() if value is not None]
    for key in filled:
        if near := get_close_matches(key[:40].lower().strip(), wanted.difference(filled), 1, 0.75):
            return f"It has {listed}. Should {quoted(key[:40])} be {near[0]!r}?"
    return f"It has {listed}."
