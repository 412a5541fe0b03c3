"""Turns whatever a user's collator or packer returns into batches with the usual fields."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from seqcheck.core.fields import CU_SEQLENS, LAST_STAGE_KEYS, TOKENS
from seqcheck.core.observation import Array, Snapshot
from seqcheck.core.policy import Policy
from seqcheck.trace.grid import Misaligned, read

LENGTHS = "lengths"
LEFT_LENGTHS = "left_lengths"
DOCUMENT_LENGTHS = "document_lengths"
PROMPT_LENGTHS = "prompt_lengths"
COMPLETION_LENGTHS = "completion_lengths"
PADDING_MASK = "padding_mask"
"""These roles give what a mask or `cu_seqlens` would. `LEFT_LENGTHS` goes with left padding."""
MASKS = (LENGTHS, LEFT_LENGTHS, PADDING_MASK, PROMPT_LENGTHS, COMPLETION_LENGTHS)


def members(output: Any, *, pairs: bool = False) -> dict[str, Any]:
    """Return a collator's output as one flat mapping. A tuple's members are named by index."""
    if type(output) is list and output and all(isinstance(row, Mapping) for row in output):
        output = {key: [row.get(key) for row in output] for key in output[0]}
    found: dict[str, Any] = {}
    for key, value in (_parts(output) or {"0": output}).items():
        inner = None if isinstance(value, list) else _parts(value)
        if inner is None or (isinstance(value, tuple) and not hasattr(value, "_asdict")):
            found[key] = value
            continue
        # A side of a pair may come as a batch of its own.
        if key.isdigit():
            key = {"0": "chosen", "1": "rejected"}.get(key, key) if pairs else ""
        found |= {f"{key}_{name}".removeprefix("_"): item for name, item in inner.items()}
    return {} if isinstance(output, Mapping) and not output else found


def _parts(value: Any) -> dict[str, Any] | None:
    """Return the named parts of a container or an object, or None if the value has none."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    elif is_dataclass(value) and not isinstance(value, type | Mapping):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    elif isinstance(value, list | tuple) and not all(np.isscalar(item) for item in value[:1]):
        value = dict(enumerate(value))
    elif not (isinstance(value, Mapping) or hasattr(value, "shape") or callable(value)):
        value = getattr(value, "__dict__", None)
    return {str(key): item for key, item in value.items()} if isinstance(value, Mapping) else None


def packed_rows(output: Any) -> Iterator[Any]:
    """Yield the rows of a generator, a list, a dataset, or a mapping of columns."""
    if isinstance(output, Mapping):
        columns = {key: value for key, value in output.items() if hasattr(value, "__len__")}
        for index in range(max(map(len, columns.values()), default=0)):
            yield {key: column[index] for key, column in columns.items() if index < len(column)}
    elif hasattr(output, "__iter__"):
        yield from output
    else:
        yield from (output[index] for index in range(len(output)))


def with_masks(
    batch: dict[str, Any], learned: Collection[str], pad_ids: Sequence[int]
) -> dict[str, Any]:
    """Return the batch with masks and boundaries in place of the `learned` keys of lengths."""
    if DOCUMENT_LENGTHS in learned and DOCUMENT_LENGTHS in batch:
        with suppress(TypeError, ValueError):  # On failure the lengths stay, as an unread key.
            batch[CU_SEQLENS.name] = _offsets(batch[DOCUMENT_LENGTHS])
            del batch[DOCUMENT_LENGTHS]
    given = Snapshot.of({key: batch.get(key) for key in learned if key.endswith(MASKS)}).arrays
    if not given:
        return batch
    used: set[str] = set()
    for key in [key for key in batch if key.endswith(TOKENS.keys)]:
        side = key.removesuffix("input_ids").removesuffix("tokens")
        own = {name.removeprefix(side): batch[name] for name in batch if name.startswith(side)}
        found = {n: side + n if side + n in given else n for n in MASKS}
        found = {name: key for name, key in found.items() if key in given}
        with suppress(Misaligned, ValueError):
            made = _masks(own, {name: given[key] for name, key in found.items()}, pad_ids)
            batch |= {side + name: mask for name, mask in made.items()}
            if made:
                used.update(found.values())
    return {key: value for key, value in batch.items() if key not in used}


def _offsets(lengths: Any) -> Array:
    """Return the `cu_seqlens` of one list of document lengths, or of a list for each row."""
    rows = [np.ravel(row) for row in lengths] if len(lengths) and np.ndim(lengths[0]) else None
    if rows is None:
        return np.array([0, *accumulate(map(int, lengths))])
    most = max(map(len, rows))
    return np.array([np.cumsum([0, *row, *[0] * (most - len(row))]) for row in rows])


def _masks(
    batch: dict[str, Any], given: dict[str, Array], pad_ids: Sequence[int]
) -> dict[str, Any]:
    """Return the attention and completion masks that the `given` lengths describe."""
    (grid,) = read(Snapshot.of(batch), Policy())
    rows, width = grid.tokens.shape
    columns = np.arange(width)
    made = {}
    if PADDING_MASK in given:
        made["attention_mask"] = given[PADDING_MASK] == 0
    for name, places in ((LENGTHS, columns), (LEFT_LENGTHS, columns[::-1])):
        if name in given:
            made["attention_mask"] = places < given[name].reshape(-1, 1)
    if batch.keys() & LAST_STAGE_KEYS or not given.keys() & {PROMPT_LENGTHS, COMPLETION_LENGTHS}:
        return made
    real = made.get("attention_mask", grid.mask)
    real = ~np.isin(grid.tokens, pad_ids) if real is None else real != 0
    lengths = given.get(PROMPT_LENGTHS, given.get(COMPLETION_LENGTHS, columns)).ravel()
    offsets = grid.positions if rows == 1 and grid.positions is not None else real.cumsum(1) - 1
    # One row may hold every document, and a pair's two rows share a prompt.
    document = np.arange(rows)[:, None] if rows > 1 else (real & (offsets == 0)).cumsum(1) - 1
    document = np.broadcast_to(document, real.shape).clip(0)
    least = lengths.take(document, mode="wrap")
    if PROMPT_LENGTHS not in given:
        least = np.bincount(document[real], minlength=document.max(initial=0) + 1)[document] - least
    return made | {"completion_mask": real & (offsets >= least.clip(1))}
