"""Works out what a user's own key names mean, from their spelling and from what they hold."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from seqcheck.core.fields import BY_KEY, FIELDS, TOKENS, split_side, unnamed
from seqcheck.core.observation import Array, Snapshot
from seqcheck.core.spec import PerTokenKey
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import IGNORE


def learn(snapshot: Snapshot, source: Source) -> dict[str, str]:
    """The conventional name of each key that has another, given a batch of traced tokens."""
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for key in [*snapshot.arrays, *snapshot.unreadable]:
        side, rest = split_side(key) if source.case.kind == "preference" else ("", key)
        groups[side][rest] = key
    names: dict[str, str] = {}
    for side, keys in groups.items():
        arrays = {rest: snapshot.arrays.get(key, np.empty(0)) for rest, key in keys.items()}
        names |= {keys[rest]: side + role for role, rest in _roles(arrays, source).items()}
    return {key: name for key, name in names.items() if key != name}


def per_token(snapshots: Sequence[Snapshot], fewer: int) -> list[PerTokenKey]:
    """The unnamed keys with an axis that grows as the tokens do. The second batch's rows have
    `fewer` tokens less than the first's, and any other batch has more rows, of another length.

    Lists beside tensors are left out: they are the rows themselves, passed on unpadded.
    """
    shared = set.intersection(*({*snapshot.arrays} for snapshot in snapshots))
    first, found = snapshots[0], []
    for name in sorted(key for key in shared if key.endswith(TOKENS.keys) and not unnamed([key])):
        widths = [snapshot.arrays[name].shape[-1] for snapshot in snapshots]
        for key in unnamed(shared) if not name.startswith("prompt_") else ():
            if name in first.storage and key not in first.storage:
                continue
            shapes = [snapshot.arrays[key].shape for snapshot in snapshots]
            same_rows = shapes[0][:1] == first.arrays[name].shape[:1]
            rows = [snapshot.arrays[name].shape[:1] for snapshot in snapshots]
            has_rows = len({*rows}) > 1 and rows == [shape[:1] for shape in shapes]
            for axis, sizes in enumerate(zip(*shapes, strict=False)):
                # The tokens may be padded to a multiple or a limit, where it is not.
                unpadded = widths[0] == widths[1] and sizes[0] - sizes[1] == fewer and same_rows
                if unpadded or _follows(sizes, widths):
                    found.append(PerTokenKey(key, len(shapes[0]), axis, has_rows and axis > 0))
    return found


def _follows(sizes: Sequence[int], widths: Sequence[int]) -> bool:
    for size, width in zip(sizes, widths, strict=True):
        if width != widths[0]:
            return size - sizes[0] == width - widths[0]
    # A collator that pads to one width shows no growth, only an equal size.
    return {*sizes} == {widths[0]} and widths[0] > 8


def _roles(arrays: Mapping[str, Array], source: Source) -> dict[str, str]:
    roles = {key: key for key in arrays if key in BY_KEY}
    others = [key for key in arrays if key not in roles]
    holders = [key for key in others if _holds_tokens(arrays[key], source)]
    if not roles.keys() & TOKENS.keys:
        inputs = [key for key in holders if not (arrays[key] == IGNORE).any()]
        if not inputs:
            return roles
        # Inputs start a token earlier than shifted targets do.
        roles["input_ids"] = min(inputs, key=lambda key: _first_origin(arrays[key], source))
    tokens = arrays[roles.get("input_ids") or roles["tokens"]]
    masks = []
    for key in others:
        array = arrays[key]
        if key in holders and key not in roles.values() and array.shape == tokens.shape:
            if not roles.keys() & {"labels", "shift_labels"}:
                traced = source.origin(array) >= 0
                shifted = (array != tokens)[traced].all()
                roles["shift_labels" if shifted else "labels"] = key
        elif field := next((f for f in FIELDS if f.spelling and re.search(f.spelling, key)), None):
            if field.per == "batch" or array.size >= tokens.size:
                roles.setdefault(field.name, key)
        elif array.shape == tokens.shape and np.isin(array, (0, 1)).all() and "type" not in key:
            masks.append(key)
    for key in masks:
        roles.setdefault(_mask_role(arrays[key], tokens, source), key)
    roles.pop("", None)
    return roles


def _holds_tokens(array: Array, source: Source) -> bool:
    """Most of what it holds, fill aside, is traced ids. Positions and offsets start below those."""
    if array.dtype.kind not in "iu" or array.ndim not in (1, 2):
        return False
    values = np.unique(array)
    return bool((source.origin(values) >= 0).sum() > max(len(values) / 2, 1) and 3 not in values)


def _first_origin(array: Array, source: Source) -> int:
    origins = source.origin(array)
    return int(origins[origins >= 0].min())


def _mask_role(mask: Array, tokens: Array, source: Source) -> str:
    origins = source.origin(tokens)
    on_tokens, supervised = mask[origins >= 0], source.supervised[origins[origins >= 0]]
    if on_tokens.all():
        return "attention_mask"
    return "loss_mask" if on_tokens[supervised].mean() > 0.5 > on_tokens[~supervised].mean() else ""
