"""Applies the rules on conversations to a dataset.

Reading a conversation takes several renderings, and the trainer takes one. But a template treats
records of one shape alike, so a few of each shape are read. If those differ in what they break,
every record of that shape is.
"""

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from seqcheck.core.chat import Endings, Masking
from seqcheck.preflighting.dataset_scan import DatasetScan
from seqcheck.preflighting.preparation import RECORD
from seqcheck.rules.judge import judge
from seqcheck.rules.rule import all_rules
from seqcheck.rules.tally import Tally
from seqcheck.rules.violation import Violation
from seqcheck.search.session import Progress
from seqcheck.trace.chats import ChatReader

SAMPLE = 4
"""Records of each shape that are read: the first, the last, and some between."""
_COLUMNS = (
    "prompt", "completion", "chosen", "rejected", "messages", "tools", "chat_template_kwargs",
    "system",
)  # fmt: skip
Found = dict[tuple[str, str], Violation]
"""By rule and cause."""


@dataclass(frozen=True)
class Reading:
    """What one row was found to break."""

    found: Found
    is_wordless: bool

    def is_like(self, other: "Reading") -> bool:
        return self.found.keys() == other.found.keys() and self.is_wordless == other.is_wordless


@dataclass
class Verdicts:
    tally: Tally = field(default_factory=Tally)
    """A fault's violation is that of the first record which has it."""
    wordless: list[int] = field(default_factory=list)
    """The records in which every answer that is trained on is empty."""
    read: int = 0
    unread: int = 0
    """Records that were judged by others of their shape."""


class Conversations:
    def __init__(self, scan: DatasetScan, endings: Endings, kind: str) -> None:
        trainer = scan.prepared.trainer
        self.scan, self.kind, self.rules = scan, kind, all_rules()
        self.text_field = getattr(trainer.args, "dataset_text_field", "text")
        names = {RECORD, self.text_field, *_COLUMNS} & set(scan.prepared.uncut.column_names)
        self.rows = scan.prepared.uncut.select_columns(sorted(names)).with_format(None)
        has_answers = kind != "reward" and not scan.only_prompts
        self.masks_prompt = has_answers and getattr(trainer, "completion_only_loss", True)
        masking: Masking = "prompt" if self.masks_prompt and "prompt" in names else "nothing"
        if getattr(trainer.args, "assistant_only_loss", False):
            masking = "all but answers"
        template = getattr(trainer, "chat_template", None)
        self.reader = ChatReader(scan.tokenizer, template, endings, masking, generates=has_answers)

    def judged(self, progress: Progress) -> Verdicts:
        verdicts, (shapes, numbers) = Verdicts(), self._shapes(progress)
        by_shape = np.argsort(shapes, kind="stable")
        for rows in np.split(by_shape, np.flatnonzero(np.diff(shapes[by_shape])) + 1):
            sample = np.unique(rows[np.linspace(0, len(rows) - 1, SAMPLE).astype(int)]).tolist()
            found = dict(self._each(sample, verdicts, progress))
            if all(each.is_like(found[sample[0]]) for each in found.values()):
                self._note(verdicts, found[sample[0]], numbers[rows].tolist())
                verdicts.unread += len(rows) - len(sample)
                continue
            verdicts.read -= len(sample)
            for row, each in self._each(rows.tolist(), verdicts, progress):
                self._note(verdicts, each, [int(numbers[row])])
        return verdicts

    def _note(self, verdicts: Verdicts, reading: Reading, records: list[int]) -> None:
        if reading.is_wordless:
            verdicts.wordless += records
        for (rule, _), violation in reading.found.items():
            fault = verdicts.tally.note(rule, violation)
            fault.records.update(records)
            fault.violation = min(fault.violation, violation, key=lambda one: one.place.records)

    def _each(
        self, rows: list[int], verdicts: Verdicts, progress: Progress
    ) -> Iterator[tuple[int, Reading]]:
        for index in rows:
            progress("reading conversations", verdicts.read + verdicts.unread, len(self.rows))
            row, made = self.rows[index], self.scan.documents_of(self.scan.uncut[index : index + 1])
            chats = [
                self.reader.read(
                    row[RECORD], row, *side, made.tokens[a:b].tolist(), made.targets[a:b].tolist()
                )
                for side, a, b in zip(self._sides(row), made.starts, made.stops, strict=False)
            ]
            judged = judge(chats, self.rules)
            verdicts.tally.cases |= Counter(dict.fromkeys(judged, self.scan.prepared.records))
            verdicts.read += 1
            found = {(rule, v.cause): v for rule, each in judged.items() for v in each}
            answers = [turn for chat in chats for turn in chat.turns if turn.is_due]
            yield index, Reading(found, bool(answers) and all(turn.is_empty for turn in answers))

    def _sides(self, row: Mapping[str, Any]) -> list[tuple[Any, Any]]:
        """The prompt and the answer of each sequence that the trainer makes of a row."""
        if self.scan.only_prompts:
            return [(row["prompt"][:0], row["prompt"])]
        if self.kind == "sft" and "prompt" not in row:
            whole = row.get("messages") or row.get(self.text_field)
            return [] if whole is None else [(whole[:0], whole)]
        names = ("chosen", "rejected") if self.scan.pairs else ("completion",)
        answers = [row[name] for name in names if name in row]
        prompt = row.get("prompt") or (answers and answers[0][:0])
        if self.kind == "reward":  # It has put the prompt before both sides.
            return [(answer[:0], answer) for answer in answers]
        if isinstance(prompt, list) and not self.masks_prompt:
            return [([], prompt + answer) for answer in answers]
        return [(prompt, answer) for answer in answers]

    def _shapes(self, progress: Progress) -> tuple[Any, Any]:
        """For each row, a number that it shares with the rows of its shape; and its record."""
        known: dict[Hashable, int] = {}
        shapes, numbers = np.empty((2, len(self.rows)), np.int32)
        for index, row in enumerate(self.rows):
            if index % 1000 == 0:
                progress("sorting conversations by shape", index, len(self.rows))
            sides = tuple(_shape(*side, self.reader.tags) for side in self._sides(row))
            shape = (
                sides,
                bool(row.get("tools")),
                bool(row.get("system")),
                repr(row.get("chat_template_kwargs")),
            )
            shapes[index], numbers[index] = known.setdefault(shape, len(known)), row[RECORD]
        return shapes, numbers


def _shape(prompt: Any, answer: Any, tags: re.Pattern[str]) -> Hashable:
    if isinstance(answer, str):
        # Whether two words merge depends on the words.
        joined = prompt[-1:].isalnum() and answer[:1].isalnum()
        reach = 4 if joined else 1
        edges = (prompt[-reach:], answer[:reach]) if joined or prompt[-1:] == " " else ()
        return edges, _of_text(prompt[-1:], tags), _of_text(answer[:1] + answer[-40:], tags)
    messages, before, kinds = [*prompt, *answer], "", set()
    for index, message in enumerate(messages):
        keys = tuple((k, _of_value(v, tags)) for k, v in message.items() if k != "role")
        where = index < len(prompt), min(len(messages) - index, 3)
        kinds.add((before, message["role"], where, keys))
        before = message["role"]
    longest = max(len(text) if isinstance(text := m.get("content"), str) else 0 for m in messages)
    return frozenset(kinds), len(messages).bit_length(), longest.bit_length() // 3


def _of_value(value: Any, tags: re.Pattern[str]) -> Hashable:
    if isinstance(value, str):
        return _of_text(value, tags)
    if isinstance(value, list):
        return min(len(value), 2), frozenset(_of_value(item, tags) for item in value)
    if isinstance(value, dict):
        # The names of a call's arguments do not matter to a template.
        return value.get("type") if isinstance(value.get("type"), str) else None, frozenset(
            (
                key,
                bool(item)
                if key == "arguments" and isinstance(item, dict)
                else _of_value(item, tags),
            )
            for key, item in value.items()
        )
    return value if value in (None, 0) else True


def _of_text(text: str, tags: re.Pattern[str]) -> Hashable:
    if not text or text.isspace():
        return text[:1]
    first = text[0] if text[0].isspace() or text[0] == "{" else text[0].isalnum()
    parts = tags.split(text)
    return (
        first,
        text[-1].isspace(),
        "\n" in text or "  " in text,
        *parts[1:8:2],
        *map(bool, map(str.strip, parts[:8:2])),
    )
