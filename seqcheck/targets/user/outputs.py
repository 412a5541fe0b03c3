"""Turns whatever a user's collator or packer returns into batches with the usual fields.

The meaning of a user's own key names is worked out from their spelling and from what they hold.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from seqcheck.core.fields import (
    BY_KEY,
    CU_SEQLENS,
    FIELDS,
    IGNORE,
    LAST_STAGE_KEYS,
    LOSS_MASK,
    TOKENS,
    split_side,
    unnamed,
)
from seqcheck.core.observation import Array, Snapshot
from seqcheck.core.policy import Policy
from seqcheck.core.spec import PerTokenKey
from seqcheck.targets.user.rows import LENGTH, SPELLINGS
from seqcheck.trace.grid import Misaligned, read
from seqcheck.trace.source import Source

LENGTHS = "lengths"
LEFT_LENGTHS = "left_lengths"
DOCUMENT_LENGTHS = "document_lengths"
PROMPT_LENGTHS = "prompt_lengths"
COMPLETION_LENGTHS = "completion_lengths"
PADDING_MASK = "padding_mask"
"""These roles give what a mask or `cu_seqlens` would. `LEFT_LENGTHS` goes with left padding."""
MASKS = (LENGTHS, LEFT_LENGTHS, PADDING_MASK, PROMPT_LENGTHS, COMPLETION_LENGTHS)
_LABELS = {"labels", "shift_labels"}
_LENGTHS = {
    PROMPT_LENGTHS: SPELLINGS["prompt_length"],
    COMPLETION_LENGTHS: SPELLINGS["completion_length"],
    LENGTHS: rf"((seq|sequence|doc|document|sample|segment|input|valid)_?)?{LENGTH}",
}


def members(output: Any, *, pairs: bool = False) -> dict[str, Any]:
    """Return a collator's output as one flat mapping. A tuple's members are named by index."""
    if type(output) is list and output and all(isinstance(row, Mapping) for row in output):
        output = {key: [row.get(key) for row in output] for key in output[0]}
    found: dict[str, Any] = {}
    for key, value in (_parts(output) or {"0": output}).items():
        is_sequence = isinstance(value, list | tuple) and not hasattr(value, "_asdict")
        inner = None if is_sequence else _parts(value)
        if inner is None:
            found[key] = value
            continue
        # A side of a pair may come as a batch of its own.
        if key.isdigit():
            key = {"0": "chosen", "1": "rejected"}.get(key, key) if pairs else ""
        found |= {f"{key}_{name}".removeprefix("_"): item for name, item in inner.items()}
    return found


def _parts(value: Any) -> dict[str, Any] | None:
    """Return the named parts of a container or an object, or None if the value has none."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    elif is_dataclass(value) and not isinstance(value, type | Mapping):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    elif isinstance(value, list | tuple) and value and not np.isscalar(value[0]):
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
    used = set[str]()
    for key in [key for key in batch if key.endswith(TOKENS.keys)]:
        side = key.removesuffix("input_ids").removesuffix("tokens")
        own = {name.removeprefix(side): batch[name] for name in batch if name.startswith(side)}
        # A side's own lengths come before those that both sides share.
        found = {name: key for name in MASKS for key in (name, side + name) if key in given}
        with suppress(Misaligned, ValueError):
            if made := _masks(own, {name: given[key] for name, key in found.items()}, pad_ids):
                batch |= {side + name: mask for name, mask in made.items()}
                used.update(found.values())
    return {key: value for key, value in batch.items() if key not in used}


def _offsets(lengths: Any) -> Array:
    """Return the `cu_seqlens` of one list of document lengths, or of a list for each row."""
    if not (len(lengths) and np.ndim(lengths[0])):
        return np.array([0, *accumulate(map(int, lengths))])
    rows = [np.ravel(row) for row in lengths]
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
    # `least` is the offset in its document of the first token of a completion.
    least = lengths.take(document, mode="wrap")
    if PROMPT_LENGTHS not in given:
        least = np.bincount(document[real], minlength=document.max(initial=0) + 1)[document] - least
    return made | {"completion_mask": real & (offsets >= least.clip(1))}


def usual_names(snapshot: Snapshot, source: Source) -> dict[str, str]:
    """Return the usual name of each key that has another, given a batch of traced tokens."""
    pairs = source.case.kind == "preference"
    by_place = _sides_by_place(snapshot.arrays, source) if pairs else {}
    # Each side of a pair is read as a batch of its own, with the side taken off its keys' names.
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for key in [*snapshot.arrays, *snapshot.unreadable]:
        has_side = pairs and not re.fullmatch(SPELLINGS["prompt_length"], key)
        side, rest = split_side(key) if has_side else ("", key)
        groups[by_place.get(key, side)][rest] = key
    names: dict[str, str] = {}
    for side, keys in groups.items():
        arrays = {rest: snapshot.arrays.get(key, np.empty(0)) for rest, key in keys.items()}
        names |= {keys[rest]: side + role for role, rest in _roles(arrays, source).items()}
    return {key: name for key, name in names.items() if key != name or name.endswith(MASKS)}


def _sides_by_place(arrays: Mapping[str, Array], source: Source) -> dict[str, str]:
    """Return the side of a pair that each member of a plain tuple belongs to.

    The chosen tokens come before the rejected ones. A mask or labels belong to the side whose
    tokens end nearest to where they do.
    """
    members = {key: array for key, array in arrays.items() if key.isdigit() and array.ndim == 2}
    inputs = [k for k, a in members.items() if _holds_tokens(a, source) and IGNORE not in a]
    if len(inputs) not in (2, 3):
        return {}
    sides = dict(zip(inputs, ("prompt_", "chosen_", "rejected_")[-len(inputs) :], strict=True))
    real = {key: source.origin(members[key]) >= 0 for key in inputs}
    for key, array in members.items():
        near = min(inputs, key=lambda k: _distance(array > 0, real[k]))
        sides.setdefault(key, sides[near])
    return sides


def _distance(these: Array, those: Array) -> int:
    """Return how far two arrays of flags differ in width, and in where each row's last flag is."""
    ends = ([flags.shape[1], *flags.cumsum(1).argmax(1)] for flags in (these, those))
    return int(sum(abs(one - other) for one, other in zip(*ends, strict=False)))


def per_token(snapshots: Sequence[Snapshot], fewer: int) -> list[PerTokenKey]:
    """Return the keys of unknown meaning that have an axis which grows as the tokens do.

    The second batch's rows are `fewer` tokens shorter than the first's. Any other batch has more
    rows, of another length. Lists beside tensors are left out: they are the rows themselves, passed
    on unpadded.
    """
    shared = set.intersection(*({*snapshot.arrays} for snapshot in snapshots))
    first = snapshots[0]
    found = []
    for name in sorted(shared):
        if not name.endswith(TOKENS.keys) or unnamed([name]) or name.startswith("prompt_"):
            continue
        widths = [snapshot.arrays[name].shape[-1] for snapshot in snapshots]
        rows = [snapshot.arrays[name].shape[:1] for snapshot in snapshots]
        for key in unnamed(shared):
            if name in first.storage and key not in first.storage:
                continue
            shapes = [snapshot.arrays[key].shape for snapshot in snapshots]
            has_rows = len({*rows}) > 1 and rows == [shape[:1] for shape in shapes]
            # The tokens may be padded to a multiple or a limit, while this key is not.
            may_be_unpadded = widths[0] == widths[1] and shapes[0][:1] == rows[0]
            for axis, sizes in enumerate(zip(*shapes, strict=False)):
                if (may_be_unpadded and sizes[0] - sizes[1] == fewer) or _follows(sizes, widths):
                    found.append(PerTokenKey(key, len(shapes[0]), axis, has_rows and axis > 0))
    return found


def _follows(sizes: Sequence[int], widths: Sequence[int]) -> bool:
    """Return whether an axis of these sizes grows with tokens of these widths."""
    for size, width in zip(sizes, widths, strict=True):
        if width != widths[0]:
            return size - sizes[0] == width - widths[0]
    # A collator that pads to one width shows no growth, only an equal size.
    return {*sizes} == {widths[0]} and widths[0] > 8


def _roles(arrays: Mapping[str, Array], source: Source) -> dict[str, str]:
    """Map each role that the arrays fill, such as `labels`, to the key that fills it."""
    roles = {key: key for key in arrays if key in BY_KEY}
    others = {key: array for key, array in arrays.items() if key not in roles}
    spelt = {
        key: f for f in FIELDS[::-1] for key in others if f.spelling and re.search(f.spelling, key)
    }
    holders = [key for key in others if key not in spelt and _holds_tokens(arrays[key], source)]
    if not roles.keys() & TOKENS.keys:
        inputs = [key for key in holders if IGNORE not in arrays[key]]
        if not inputs:
            # The keys that belong to neither side of a pair may give the prompts' lengths.
            shared = _length_keys(others, source).get(PROMPT_LENGTHS)
            if shared and source.case.kind == "preference":
                roles[PROMPT_LENGTHS] = shared
            return roles
        # Inputs start a token earlier than shifted labels do.
        roles["input_ids"] = min(inputs, key=lambda key: _origins(arrays[key], source).min())
    tokens = arrays[roles.get("input_ids", "tokens")]
    if tokens.dtype.kind not in "iu" or not tokens.size:
        return roles
    masks = []
    for key, array in others.items():
        if key in holders:
            is_free = key not in roles.values() and not roles.keys() & _LABELS
            if is_free and array.shape == tokens.shape:
                roles["labels"] = key
        elif field := spelt.get(key):
            if field.per == "batch" or array.size >= tokens.size:
                roles.setdefault(field.name, key)
        elif array.shape == tokens.shape and np.isin(array, (0, 1)).all() and "type" not in key:
            masks.append(key)
        elif key.isdigit() or "mask" in key:
            roles.setdefault(_role_by_content(array, tokens, source), key)
    for key in masks:
        roles.setdefault(_mask_role(arrays[key], tokens, source), key)
    roles.pop("", None)
    roles = _with_shift(roles, arrays, source)
    left = {key: array for key, array in others.items() if key not in roles.values()}
    lengths = _length_keys(left, source)
    whole = lengths.pop(LENGTHS, None)
    # A key of lengths gets a role only if no other key says the same.
    if not roles.keys() & {*_LABELS, *LOSS_MASK.keys}:
        roles |= lengths
    if whole:
        real = np.atleast_2d(source.origin(tokens) >= 0)
        if arrays[whole].size == len(real):
            # Beside shifted labels, a length may count the last token or not.
            if not roles.keys() & {"attention_mask", "shift_labels", "tokens"}:
                roles[LENGTHS if real[:, 0].all() else LEFT_LENGTHS] = whole
        elif arrays[whole].ndim and not any(name.startswith("cu_") for name in roles):
            roles[DOCUMENT_LENGTHS] = whole
    if "attention_mask" in roles:
        roles.pop(PADDING_MASK, None)
    return roles


def _with_shift(
    roles: dict[str, str], arrays: Mapping[str, Array], source: Source
) -> dict[str, str]:
    """Return the roles, with the labels named for whether they are shifted.

    By convention, `labels` is unshifted beside `input_ids`, and shifted beside `tokens` and a
    `loss_mask`. Under any other names, the labels are compared with the tokens.
    """
    name = "input_ids" if "input_ids" in roles else "tokens"
    labels = arrays.get(roles.get("labels", ""), np.empty(0))
    tokens = arrays[roles[name]]
    is_usual = roles[name] == "input_ids" or {"tokens", "loss_mask"} <= arrays.keys()
    if "shift_labels" in roles or labels.shape != tokens.shape or labels.dtype.kind not in "iu":
        return roles
    if is_usual and roles["labels"] == "labels":
        return roles
    is_shifted = (labels != tokens)[source.origin(labels) >= 0].all()
    renamed = {name: "input_ids", "labels": "shift_labels" if is_shifted else "labels"}
    return {renamed.get(role, role): key for role, key in roles.items()}


def _length_keys(arrays: Mapping[str, Array], source: Source) -> dict[str, str]:
    """Map each kind of length to the key that holds it. A tuple's member is told by its values."""
    sizes = [(s.prompt_stop - s.start, s.stop - s.prompt_stop) for s in source.sequences]
    prompts, completions = (set(each) for each in zip(*sizes, strict=True))
    due = dict(zip(_LENGTHS, (prompts, completions, set(map(sum, sizes))), strict=True))
    found: dict[str, str] = {}
    for key, array in arrays.items():
        for role, spelling in _LENGTHS.items():
            is_named = re.fullmatch(spelling, key) and array.dtype.kind in "iu"
            if is_named or (key.isdigit() and due[role] == {*array.flat}):
                found.setdefault(role, key)
    return found


def _role_by_content(array: Array, tokens: Array, source: Source) -> str:
    """Return the role that an array's shape and values suggest, or "" if they suggest none."""
    width = tokens.shape[-1]
    if array.ndim > 2:
        return "attention_mask" if array.shape[-2:] == (width, width) else ""
    if array.dtype.kind not in "iu" or array.size < 2:
        return ""
    if array.shape != tokens.shape:
        return "cu_seqlens" if array.ndim == 1 and array[0] == 0 < np.diff(array).min() else ""
    steps = np.diff(array[source.origin(tokens) >= 0])
    if np.mean(steps > 0) > 0.5:
        return "position_ids"
    return "seq_idx" if steps.any() else ""


def _holds_tokens(array: Array, source: Source) -> bool:
    """Return whether the array's values, padding aside, are mostly traced ids.

    Positions and lengths may reach such values too, but they start lower.
    """
    if array.dtype.kind not in "iu" or array.ndim not in (1, 2):
        return False
    values = np.unique(array)
    traced = np.count_nonzero(source.origin(values) >= 0)
    return bool(traced > max(len(values) / 2, len(values) - 5, 1) and 3 not in values)


def _origins(array: Array, source: Source) -> Array:
    """Return the origin of each traced id in the array."""
    origins = source.origin(array)
    return origins[origins >= 0]


def _mask_role(mask: Array, tokens: Array, source: Source) -> str:
    """Return the role of an array of zeros and ones, from which tokens it covers, or ""."""
    on_tokens = mask[source.origin(tokens) >= 0]
    supervised = source.supervised[_origins(tokens, source)]
    if on_tokens.all():
        return "attention_mask"
    if not on_tokens.any():
        return PADDING_MASK if mask.any() else ""
    return "loss_mask" if on_tokens[supervised].mean() > 0.5 > on_tokens[~supervised].mean() else ""
