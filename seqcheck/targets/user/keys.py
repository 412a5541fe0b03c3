"""Works out what a user's own key names mean, from their spelling and from what they hold."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from seqcheck.core.fields import BY_KEY, FIELDS, LOSS_MASK, TOKENS, split_side, unnamed
from seqcheck.core.observation import Array, Snapshot
from seqcheck.core.spec import PerTokenKey
from seqcheck.targets.user import outputs
from seqcheck.targets.user.rows import LENGTH, SPELLINGS
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import IGNORE

_LABELS = {"labels", "shift_labels"}
_LENGTHS = {
    outputs.PROMPT_LENGTHS: SPELLINGS["prompt_length"],
    outputs.COMPLETION_LENGTHS: SPELLINGS["completion_length"],
    outputs.LENGTHS: rf"((seq|sequence|doc|document|sample|segment|input|valid)_?)?{LENGTH}",
}


def learn(snapshot: Snapshot, source: Source) -> dict[str, str]:
    """Return the usual name of each key that has another, given a batch of traced tokens."""
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    by_place = _sides_by_place(snapshot.arrays, source) if source.case.kind == "preference" else {}
    for key in [*snapshot.arrays, *snapshot.unreadable]:
        is_shared = source.case.kind != "preference" or re.fullmatch(
            SPELLINGS["prompt_length"], key
        )
        side, rest = ("", key) if is_shared else split_side(key)
        groups[by_place.get(key, side)][rest] = key
    names: dict[str, str] = {}
    for side, keys in groups.items():
        arrays = {rest: snapshot.arrays.get(key, np.empty(0)) for rest, key in keys.items()}
        names |= {keys[rest]: side + role for role, rest in _roles(arrays, source).items()}
    return {key: name for key, name in names.items() if key != name or name.endswith(outputs.MASKS)}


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

    def ends(flags: Array) -> list[int]:
        return [flags.shape[1], *flags.cumsum(axis=1).argmax(axis=1).tolist()]

    real = {key: ends(source.origin(members[key]) >= 0) for key in inputs}
    for key, array in members.items():
        near = min(inputs, key=lambda k: _distance(ends(array > 0), real[k]))
        sides.setdefault(key, sides[near])
    return sides


def _distance(these: Sequence[int], those: Sequence[int]) -> int:
    return sum(abs(one - other) for one, other in zip(these, those, strict=False))


def per_token(snapshots: Sequence[Snapshot], fewer: int) -> list[PerTokenKey]:
    """Return the keys of unknown meaning that have an axis which grows as the tokens do.

    The second batch's rows are `fewer` tokens shorter than the first's. Any other batch has more
    rows, of another length. Lists beside tensors are left out: they are the rows themselves, passed
    on unpadded.
    """
    shared = set.intersection(*({*snapshot.arrays} for snapshot in snapshots))
    first = snapshots[0]
    found = []
    for name in sorted(key for key in shared if key.endswith(TOKENS.keys) and not unnamed([key])):
        if name.startswith("prompt_"):
            continue
        widths = [snapshot.arrays[name].shape[-1] for snapshot in snapshots]
        for key in unnamed(shared):
            if name in first.storage and key not in first.storage:
                continue
            shapes = [snapshot.arrays[key].shape for snapshot in snapshots]
            same_rows = shapes[0][:1] == first.arrays[name].shape[:1]
            rows = [snapshot.arrays[name].shape[:1] for snapshot in snapshots]
            has_rows = len({*rows}) > 1 and rows == [shape[:1] for shape in shapes]
            for axis, sizes in enumerate(zip(*shapes, strict=False)):
                # The tokens may be padded to a multiple or a limit, while this key is not.
                unpadded = widths[0] == widths[1] and sizes[0] - sizes[1] == fewer and same_rows
                if unpadded or _follows(sizes, widths):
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
    others = [key for key in arrays if key not in roles]
    spelt = {
        key: f for f in FIELDS[::-1] for key in others if f.spelling and re.search(f.spelling, key)
    }
    holders = [key for key in others if key not in spelt and _holds_tokens(arrays[key], source)]
    if not roles.keys() & TOKENS.keys:
        inputs = [key for key in holders if IGNORE not in arrays[key]]
        if not inputs:
            shared = {key: arrays[key] for key in others if source.case.kind == "preference"}
            return roles | _lengths(shared, None, source)
        # Inputs start a token earlier than shifted labels do.
        roles["input_ids"] = min(inputs, key=lambda key: _first_origin(arrays[key], source))
    tokens = arrays[roles["input_ids" if "input_ids" in roles else "tokens"]]
    if tokens.dtype.kind not in "iu" or not tokens.size:
        return roles
    masks = []
    for key in others:
        array = arrays[key]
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
    left = {key: arrays[key] for key in others if key not in roles.values()}
    for role, key in _lengths(left, tokens, source).items():
        if role == outputs.DOCUMENT_LENGTHS:
            said = any(name.startswith("cu_") for name in roles)
        elif role in (outputs.LENGTHS, outputs.LEFT_LENGTHS):
            # Beside shifted labels, a length may count the last token or not.
            said = bool(roles.keys() & {"attention_mask", "shift_labels", "tokens"})
        else:
            said = bool(roles.keys() & {*_LABELS, *LOSS_MASK.keys})
        if not said:
            roles[role] = key
    if "attention_mask" in roles:
        roles.pop(outputs.PADDING_MASK, None)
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


def _lengths(arrays: Mapping[str, Array], tokens: Array | None, source: Source) -> dict[str, str]:
    """Map each kind of length to the key that holds it.

    Without `tokens`, look only for the prompt lengths, which a pair's sides share.
    """
    real = (
        np.atleast_2d(source.origin(tokens) >= 0) if tokens is not None else np.ones((1, 1), bool)
    )
    sizes = [(s.prompt_stop - s.start, s.stop - s.prompt_stop) for s in source.sequences]
    prompts, completions = (set(each) for each in zip(*sizes, strict=True))
    due = dict(zip(_LENGTHS, (prompts, completions, set(map(sum, sizes))), strict=True))
    found: dict[str, str] = {}
    for key, array in arrays.items():
        for role, spelling in _LENGTHS.items():
            is_named = re.fullmatch(spelling, key) and array.dtype.kind in "iu"
            if is_named or (key.isdigit() and due[role] == {*array.flat}):
                found.setdefault(role, key)
    if tokens is None:
        return {role: key for role, key in found.items() if role == outputs.PROMPT_LENGTHS}
    if named := found.pop(outputs.LENGTHS, None):
        if arrays[named].size == len(real):
            found[outputs.LENGTHS if real[:, 0].all() else outputs.LEFT_LENGTHS] = named
        elif arrays[named].ndim:
            found[outputs.DOCUMENT_LENGTHS] = named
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
    return "position_ids" if np.mean(steps > 0) > 0.5 else "seq_idx" if steps.any() else ""


def _holds_tokens(array: Array, source: Source) -> bool:
    """Return whether the array's values, padding aside, are mostly traced ids.

    Positions and lengths may reach such values too, but they start lower.
    """
    if array.dtype.kind not in "iu" or array.ndim not in (1, 2):
        return False
    values = np.unique(array)
    traced = np.count_nonzero(source.origin(values) >= 0)
    return bool(traced > max(len(values) / 2, len(values) - 5, 1) and 3 not in values)


def _first_origin(array: Array, source: Source) -> int:
    origins = source.origin(array)
    return int(origins[origins >= 0].min())


def _mask_role(mask: Array, tokens: Array, source: Source) -> str:
    """Return the role of an array of zeros and ones, from which tokens it covers, or ""."""
    origins = source.origin(tokens)
    on_tokens = mask[origins >= 0]
    supervised = source.supervised[origins[origins >= 0]]
    if on_tokens.all():
        return "attention_mask"
    if not on_tokens.any():
        return outputs.PADDING_MASK if mask.any() else ""
    return "loss_mask" if on_tokens[supervised].mean() > 0.5 > on_tokens[~supervised].mean() else ""
