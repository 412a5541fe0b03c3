"""Loads the records that `--data` names, and chooses those that matter most."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from seqcheck.core.errors import CannotCheck
from seqcheck.core.result import group_by
from seqcheck.preflighting.data.data_loading import DataReader
from seqcheck.preflighting.data.record_formats import Formats
from seqcheck.preflighting.inspection import BadData, Inspection
from seqcheck.preflighting.matching.placing import Conversation

_SUFFIXES = (".jsonl", ".json", ".parquet", ".csv")


def load(name: str, inspection: Inspection) -> Any:
    """Return the records as a `Dataset`, in any format that has text."""
    try:
        dataset = DataReader(Formats([], "text"), inspection).by_name(name, name, {}, "train")
    except BadData as error:
        # The trainer may read the file in a way of its own, so this is no finding about the job.
        raise CannotCheck(f"Cannot load {name}. {error.why}") from None
    if not len(dataset):
        raise CannotCheck(f"{name} has no records.")
    if not any(isinstance(value, str) or _has_text(value) for value in dataset[0].values()):
        raise CannotCheck(
            f"The records of {name} hold no text, by which rows are matched to them. Leave --data "
            "out."
        )
    return dataset


def _has_text(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(each, dict) for each in value)


def most_telling(by_record: Sequence[Sequence[Conversation]], count: int) -> list[int]:
    """Return about so many records: the longest, the empty, some of every shape, and others."""
    sizes = np.array([max(side.size for side in sides) for sides in by_record])
    each = max(count // 16, 2)
    chosen = np.argsort(-sizes, kind="stable")[:each].tolist()
    empty = (at for at, sides in enumerate(by_record) if any(s.has_empty_answer for s in sides))
    chosen += list(empty)[: 2 * each]
    for own in group_by(range(len(by_record)), lambda at: _shape(by_record[at][0])).values():
        chosen += [own[0], own[-1]]
    others = np.linspace(0, len(sizes) - 1, max(count - len(chosen), 0)).astype(int)
    return sorted({*chosen, *others.tolist()})


def _shape(conversation: Conversation) -> object:
    kinds = frozenset((piece.role, piece.kind) for piece in conversation.pieces)
    roles = [message["role"] for message in conversation.messages]
    return kinds, *roles[:1], *roles[-1:], len(roles) > 3, bool(conversation.tags)


def can_be_replaced(name: str) -> bool:
    return Path(name).is_file() and Path(name).suffix.lower() in _SUFFIXES


def replacement(name: str, dataset: Any, records: Sequence[int], folder: Path) -> tuple[Path, Path]:
    """Return the user's file, and a new one of the same format that has only these records."""
    original = Path(name)
    path = folder / f"records{original.suffix.lower()}"
    if path.suffix == ".parquet":
        dataset.select(records).to_parquet(path)
    elif path.suffix == ".csv":
        dataset.select(records).to_csv(path)
    else:
        # Copied from the file, since `datasets` gives each record every other record's keys.
        with original.open(encoding="utf-8-sig") as file:
            is_list = file.read(4096).lstrip().startswith("[")
            file.seek(0)
            wanted = set(records)
            items = map(json.dumps, json.load(file)) if is_list else filter(str.strip, file)
            kept = [item.strip() for at, item in enumerate(items) if at in wanted]
        text = f"[{','.join(kept)}]" if is_list else "\n".join(kept)
        path.write_text(text + "\n", encoding="utf-8")
    return original.resolve(), path
