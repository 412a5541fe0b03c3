"""The forms of record that TRL takes, and what makes a record of each form broken."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from seqcheck.preflighting.data_files import (
    DEEPEST_RECORD,
    LONGEST_RECORD,
    Broken,
    too_deep,
    too_long,
)

PER_TOKEN = ("labels", "attention_mask", "completion_mask", "assistant_masks")
_NAMES = {str: "text", list: "a list", dict: "an object", bool: "true or false", type(None): "null"}


@dataclass(frozen=True)
class Form:
    """The first record sets it, as it does in TRL."""

    kind: str
    types: dict[str, type]
    """The columns that the trainer reads."""

    @property
    def tokenised(self) -> bool:
        return "input_ids" in self.types

    @property
    def chat(self) -> bool:
        return list in self.types.values() and not self.tokenised

    @classmethod
    def of(cls, record: Any, kind: str | None, text_field: str) -> "Form":
        _require_object(record)
        sft = [("input_ids",), ("prompt", "completion"), ("messages",), ("conversations",)]
        sft.append((text_field,))
        dpo = [("prompt", "chosen", "rejected"), ("chosen", "rejected")]
        candidates = {"sft": sft, "dpo": dpo, None: dpo + sft}[kind]
        for keys in candidates:
            if record.keys() >= set(keys):
                keys += tuple(key for key in PER_TOKEN if key in record and "input_ids" in keys)
                lists = {"input_ids", "messages", "conversations", *PER_TOKEN}
                types: dict[str, type] = {
                    key: list
                    if key != text_field and (key in lists or isinstance(record[key], list))
                    else str
                    for key in keys
                }
                return cls("dpo" if keys in dpo else "sft", types)
        wanted = {key for keys in candidates for key in keys}
        takes = "; ".join(" and ".join(keys) for keys in candidates)
        raise Broken(
            f"It has {_listed(record)}.{_guess(wanted, record)} "
            f"{(kind or 'TRL').upper()} takes one of: {takes}."
        )

    def check(self, record: Any) -> None:
        _require_object(record)
        for key, kind in self.types.items():
            value: Any = record.get(key)
            if key not in record:
                raise Broken(f"It has no {key}, only {_listed(record)}.{_guess([key], record)}")
            if value is None:
                raise Broken(f"Its {key} is null or left blank.")
            if not issubclass(type(value), kind):
                raise Broken(f"Its {key} is {_name(value)}, and should be {_NAMES[kind]}.")
            if self.tokenised:
                _check_numbers(key, value, len(record["input_ids"]))
            elif kind is list:
                _check_messages(key, value)
            elif len(value) > LONGEST_RECORD:
                raise too_long()


def check_depth(value: Any) -> None:
    level = [value]
    for _ in range(DEEPEST_RECORD):
        children = (c for v in level for c in (v.values() if isinstance(v, dict) else v))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return
    raise too_deep()


def _require_object(record: Any) -> None:
    if not isinstance(record, dict):
        raise Broken(f"It is {_name(record)}, and a record is an object with named columns.")


def _check_numbers(key: str, values: list[Any], tokens: int) -> None:
    if len(values) > LONGEST_RECORD // 4:
        raise too_long()
    if len(values) != tokens:
        raise Broken(f"It has {tokens} input_ids, and its {key} has {len(values)} entries.")
    if odd := set(map(type, values)) - ({int, bool} if "mask" in key else {int}):
        name = _NAMES.get(odd.pop(), "a fraction")
        raise Broken(f"Its {key} holds {name}, and should hold only whole numbers.")
    if key == "input_ids" and values and not 0 <= min(values) <= max(values) < 1 << 31:
        raise Broken("Its input_ids holds a number that is no token's id.")


def _check_messages(key: str, messages: list[Any]) -> None:
    if not messages:
        raise Broken(f"Its {key} is an empty list.")
    role, content = ("from", "value") if key == "conversations" else ("role", "content")
    size = 0
    for number, message in enumerate(messages, start=1):
        where = f"Message {number} of its {key}"
        if not isinstance(message, dict):
            raise Broken(f"{where} is {_name(message)}, not an object with {role} and {content}.")
        if not isinstance(message.get(role), str):
            raise Broken(f"{where} has no {role}.{_guess([role], message)}")
        text = message.get(content)
        if text is None and not message.get("tool_calls"):
            raise Broken(f"{where} has no {content}.{_guess([content], message)}")
        if not isinstance(text, str | list | dict | None):
            raise Broken(f"{where} has {_name(text)} as its {content}, and should have text.")
        size += len(text or "")
    if size > LONGEST_RECORD:
        raise too_long()


def _name(value: Any) -> str:
    return _NAMES.get(type(value), "a number" if isinstance(value, int | float) else "no text")


def _listed(record: Mapping[str, Any]) -> str:
    return ", ".join(f"{key!r:.40}" for key in list(record)[:12]) or "no columns"


def _guess(wanted: Iterable[str], record: Mapping[str, Any]) -> str:
    missing = sorted(set(wanted) - {key for key, value in record.items() if value is not None})
    for key, value in record.items():
        near = get_close_matches(key[:40].lower().strip(), missing, n=1, cutoff=0.75)
        if near and value is not None:
            return f" Should {key!r:.40} be {near[0]!r}?"
    return ""
