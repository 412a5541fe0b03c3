"""Measures of batches, their fields and their tokens."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from seqcheck.targets.recipe import Record

Batches = list[dict[str, Any]]
Cell = tuple[int, int] | None


def batches_of(ranks: list[Record], stage: str, of: list[int], index: int | None = None) -> Any:
    """The batches of these ranks, or each one's batch of that index."""
    found = [
        b for rank in of for i, b in enumerate(getattr(ranks[rank], stage)) if index in (None, i)
    ]
    return [{key: value for key, value in b.items() if value is not None} for b in found]


def across_pipelines(ranks: list[Record], ends: list[tuple[int, int]]) -> Batches:
    """The tokens of each pipeline's first stage, with the labels of its last."""
    joined = []
    for pair in ends:
        first, *_, last = batches_of(ranks, "model_input", list(pair))
        joined.append(last | {k: first[k] for k in first.keys() - {"labels", "loss_mask"}})
    return joined


def grids(batches: Batches) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Each grid of token ids, with its fields. The sides of a pair may have a grid each."""
    megatron = ("tokens", "chosen_tokens", "rejected_tokens")
    for batch in batches:
        for key in (key for key in batch if key.endswith("input_ids") or key in megatron):
            side = key.removesuffix("input_ids").removesuffix("tokens")
            fields = {k.removeprefix(side): v for k, v in batch.items() if k.startswith(side)}
            yield np.atleast_2d(batch[key]), fields


def at_token(read: Callable[..., Any], batches: Batches, token: int, cell: Cell = None) -> Any:
    """What `read` gives for each cell that holds the token, or only for this one."""
    found = []
    for ids, fields in grids(batches):
        values = np.broadcast_to(read(ids, fields), ids.shape).tolist()
        found += [values[r][c] for r, c in np.argwhere(ids == token) if cell in (None, (r, c))]
    return found


def target(ids: Any, fields: dict[str, Any]) -> Any:
    """The id that each token is trained to predict, or -100."""
    labels = np.atleast_2d(fields.get("shift_labels", fields.get("labels", ids)))
    for key in fields.keys() & {"loss_mask", "completion_mask"}:
        if key == "loss_mask" or "shift_labels" not in fields:
            labels = np.where(np.asarray(fields[key]) != 0, labels, -100)
    if "shift_labels" in fields or "tokens" in fields:  # Megatron's labels come shifted too.
        return labels
    return np.pad(labels[:, 1:], [(0, 0), (0, 1)], constant_values=-100)


def position(ids: Any, fields: dict[str, Any]) -> Any:
    """A model that is given no positions counts from 0."""
    return fields.get("position_ids", np.arange(ids.shape[1]))


def previous_token(ids: Any, fields: dict[str, Any]) -> Any:
    return np.hstack([np.full((len(ids), 1), None), ids[:, :-1]])


def next_token(ids: Any, fields: dict[str, Any]) -> Any:
    return np.hstack([ids[:, 1:], np.full((len(ids), 1), None)])


def mask(ids: Any, fields: dict[str, Any]) -> Any:
    """1 for each token that attention sees."""
    given = np.asarray(fields.get("attention_mask", []))
    return (given != 0).astype(int) if given.shape == ids.shape else np.ones_like(ids)


def count(batches: Batches, token: int) -> list[int]:
    """How often the token is held. An id that no embedding has counts even under a mask."""
    return [sum(seen or token < 0 for seen in at_token(mask, batches, token))]


def targets(batches: Batches, document: tuple[int, ...]) -> list[int]:
    """The number of the document's tokens that are trained on, wherever a row holds it."""
    found = []
    size = len(document)
    for ids, fields in grids(batches):
        trained = target(ids, fields) != -100
        for row, start in np.argwhere(ids == document[0]):
            if tuple(ids[row, start : start + size]) == document:
                found.append(int(trained[row, start : start + size - 1].sum()))
    return found


def shape(batches: Batches, field: str) -> list[Any]:
    return [list(np.shape(batch[field])) for batch in batches]


def dtype(batches: Batches, field: str) -> list[str]:
    return ["int" if np.asarray(b[field]).dtype.kind in "iu" else "float" for b in batches]


def width(batches: Batches, field: str) -> list[int]:
    return [np.shape(batch[field])[-1] for batch in batches]


def allocation(batches: Batches, field: str) -> list[int]:
    """The number of elements in the storage behind the tensor."""
    return [b[field].untyped_storage().nbytes() // b[field].element_size() for b in batches]


def value(batches: Batches, field: str) -> list[Any]:
    arrays = [np.asarray(batch[field]) for batch in batches]
    return [(array.max() if field.startswith("max_") else array).tolist() for array in arrays]


def presence(batches: Batches, field: str) -> list[bool]:
    return [field in batch for batch in batches]


def document_start(batches: Batches, field: str, row: int, column: int) -> list[bool]:
    """Whether the field starts a document at that cell."""
    found = []
    for ids, fields in grids(batches):
        values = np.atleast_2d(fields[field]).tolist()
        own = values[row % len(values)]
        if field.startswith("cu_"):  # One list of offsets may run through all rows.
            found.append(column + (row * ids.shape[1] if len(values) == 1 else 0) in own)
        else:
            step = 1 if field == "position_ids" else 0
            found.append(column == 0 or own[column] != own[column - 1] + step)
    return found


def real_rows(batch: dict[str, Any], pad: int) -> list[list[int]]:
    rows = []
    for ids, fields in grids([batch]):
        masked = np.shape(fields.get("attention_mask", [])) == ids.shape
        real = mask(ids, fields) == 1 if masked else ids != pad
        rows += [row[kept].tolist() for row, kept in zip(ids, real, strict=True)]
    return rows


def pair(batches: Batches, row: int, pad: int) -> list[Any]:
    """A chosen row, and the rejected row half the batch below it."""
    return [rows[row :: len(rows) // 2] for rows in (real_rows(batch, pad) for batch in batches)]


def label(batches: Batches, row: int) -> list[bool]:
    return [bool(batch["label"][row]) for batch in batches]


def emptiest_rows(batches: Batches, pad: int) -> list[int]:
    """The number of tokens in the two emptiest rows together."""
    lengths = [sorted(map(len, real_rows(batch, pad))) for batch in batches]
    return [sum(rows[:2]) for rows in lengths if len(rows) > 1]


def contents(batch: dict[str, Any]) -> dict[str, Any]:
    return {key: np.asarray(array).tolist() for key, array in batch.items()}


def peer_value(ranks: list[Record], stage: str, peers: list[Any], field: str) -> list[Any]:
    """What each of two peers holds of the field, or of every field that both have."""
    found = []
    for pair in peers:
        ours, theirs = (map(contents, batches_of(ranks, stage, [rank])) for rank in pair)
        for a, b in zip(ours, theirs, strict=True):
            found += [(a.get(key), b.get(key)) for key in ([field] if field else a.keys() & b)]
    return found


def repeatability(ranks: list[Record], unused: list[Record]) -> list[Any]:
    """The batches and side effects after other calls, beside those of a first call."""
    used = ranks[0]
    first = [contents(batch) for batch in unused[0].collated]
    found = [([contents(batch) for batch in used.collated], first), (used.side_effect, None)]
    return found + [([contents(batch)], first) for batch in used.collated_later]
