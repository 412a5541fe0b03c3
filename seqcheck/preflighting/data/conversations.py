"""Reads the conversations of a dataset that a TRL trainer has prepared."""

import re
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from seqcheck.core.chat import Chat, Endings, Masking
from seqcheck.preflighting.data.dataset_scan import DatasetScan
from seqcheck.preflighting.documents import RECORD
from seqcheck.preflighting.matching.matcher import Matcher, trained_by_role
from seqcheck.preflighting.matching.messages import named_columns
from seqcheck.preflighting.matching.spelling import Spelling
from seqcheck.trace.chats import ChatReader

ROLE_SAMPLE = 1000
"""The records on which the trained tokens of each role are counted."""
_COLUMNS = (
    "prompt", "completion", "chosen", "rejected", "messages", "tools", "chat_template_kwargs",
    "system",
)  # fmt: skip


class Conversations:
    """Reads a scan's conversations, and adds the verdicts to the scan."""

    def __init__(self, scan: DatasetScan, endings: Endings, kind: str) -> None:
        trainer = scan.trainer
        self.scan = scan
        self.kind = kind
        self.text_field = getattr(trainer.args, "dataset_text_field", "text")
        uncut = scan.prepared.uncut
        names = {RECORD, self.text_field, *_COLUMNS} & set(uncut.column_names)
        self.rows = uncut.select_columns(sorted(names)).with_format(None)
        has_answers = kind != "reward" and not scan.only_prompts
        self.masks_prompt = has_answers and getattr(trainer, "completion_only_loss", True)
        masking: Masking = "prompt" if self.masks_prompt and "prompt" in names else "nothing"
        if getattr(trainer.args, "assistant_only_loss", False):
            masking = "all but answers"
        template = getattr(trainer, "chat_template", None)
        self.reader = ChatReader(scan.tokenizer, template, endings, masking, generates=has_answers)

    def judge_all(self) -> None:
        numbers = self.scan.uncut[RECORD][:].to_numpy()
        self.scan.chats.judge(self._shapes(), numbers, self._read)

    def roles(self) -> tuple[dict[str, int], int]:
        """Return the trained tokens of each role, and on how many records they were counted."""
        scan = self.scan
        rows = np.unique(np.linspace(0, len(self.rows) - 1, ROLE_SAMPLE).astype(int)).tolist()
        records = self.rows.select(rows).to_list()
        documents = scan.documents_of(scan.uncut[rows]).packed(scan.policy)
        spelling = Spelling(scan.tokenizer)
        columns = named_columns(records[0])
        if columns is None or not self.reader.generates:
            return {}, 0
        matches = Matcher(records, columns, spelling, self.reader.endings.turn).matches(documents)
        return trained_by_role(matches, documents), len(rows)

    def _read(self, index: int) -> list[Chat]:
        scan = self.scan
        scan.progress("reading conversations", scan.chats.read + scan.chats.unread, len(self.rows))
        row = self.rows[index]
        made = scan.documents_of(scan.uncut[index : index + 1])
        return [
            self.reader.read(
                row[RECORD], row, *side, made.tokens[a:b].tolist(), made.labelled[a:b].tolist()
            )
            for side, a, b in zip(self._sides(row), made.starts, made.stops, strict=False)
        ]

    def _sides(self, row: Mapping[str, Any]) -> list[tuple[Any, Any]]:
        """Return the prompt and the answer of each sequence that the trainer makes of a row."""
        if self.scan.only_prompts:
            return [(row["prompt"][:0], row["prompt"])]
        if self.kind == "sft" and "prompt" not in row:
            whole = row.get("messages") or row.get(self.text_field)
            return [] if whole is None else [(whole[:0], whole)]
        names = ("chosen", "rejected") if self.scan.pairs else ("completion",)
        answers = [row[name] for name in names if name in row]
        prompt = row.get("prompt") or (answers and answers[0][:0])
        if self.kind == "reward":  # RewardTrainer has put the prompt before both sides.
            return [(answer[:0], answer) for answer in answers]
        if isinstance(prompt, list) and not self.masks_prompt:
            return [([], prompt + answer) for answer in answers]
        return [(prompt, answer) for answer in answers]

    def _shapes(self) -> Iterator[Hashable]:
        for index, row in enumerate(self.rows):
            if index % 1000 == 0:
                self.scan.progress("sorting conversations by shape", index, len(self.rows))
            sides = tuple(_shape(*side, self.reader.tags) for side in self._sides(row))
            yield (
                sides,
                bool(row.get("tools")),
                bool(row.get("system")),
                repr(row.get("chat_template_kwargs")),
            )


def _shape(prompt: Any, answer: Any, tags: re.Pattern[str]) -> Hashable:
    """Return the features of a sequence that may change how a template or tokenizer treats it."""
    if isinstance(answer, str):
        # Whether two words merge depends on the words.
        joined = prompt[-1:].isalnum() and answer[:1].isalnum()
        reach = 4 if joined else 1
        edges = (prompt[-reach:], answer[:reach]) if joined or prompt[-1:] == " " else ()
        return edges, _of_text(prompt[-1:], tags), _of_text(answer[:1] + answer[-40:], tags)
    messages = [*prompt, *answer]
    before = ""
    kinds = set()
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
        items = frozenset(
            (k, bool(v) if k == "arguments" and isinstance(v, dict) else _of_value(v, tags))
            for k, v in value.items()
        )
        return value.get("type") if isinstance(value.get("type"), str) else None, items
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
