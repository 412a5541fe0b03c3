"""Makes whole rows of the shards that CP or Ulysses gave to each rank."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from seqcheck.core.observation import Array
from seqcheck.trace.passes import Pass, rearranged

Steps = list[list[Pass]]
_AXES = {"contiguous": "sp", "zigzag": "cp", "striped": "cp"}
"""The ways to cut a row, and the axis that each is reported as."""


def with_rows_first(steps: Steps) -> Steps:
    """Return the passes transposed, if the model takes its tokens as [length, batch]."""
    passes = [each for step in steps for each in step]
    along = sum((p.targets[:, :-1] == p.tokens[:, 1:]).sum() for p in passes)
    down = sum((p.targets[:-1] == p.tokens[1:]).sum() for p in passes)
    if down > 2 * along + sum(p.live.sum() for p in passes) / 4:
        return [[rearranged([p], lambda grids: grids[0].T) for p in step] for step in steps]
    return steps


def joined_rows(
    steps: Steps, ranks: Sequence[int], consecutive_ids: bool
) -> tuple[Steps, dict[str, int]]:
    """Return the passes with their shards joined, and the axis along which they were cut, if any.

    `ranks` are those that hold data of their own. Each group size is tried with each cut. The one
    is kept under which most shard edges continue a sequence.
    `consecutive_ids` says that the ids of an example count up, as generated ones do.
    """
    best = 0.5
    found: tuple[Steps, dict[str, int]] = (steps, {})
    for size in (n for n in range(2, len(ranks) + 1) if len(ranks) % n == 0):
        groups = [ranks[start : start + size] for start in range(0, len(ranks), size)]
        for cut, axis in _AXES.items():
            seams: list[Array] = []
            joined = [list(_joined(s, groups, cut, consecutive_ids, seams)) for s in steps]
            # Interleaved, the positions of two unrelated rows go on at every second edge.
            least = max(best, 0.75) if cut == "striped" else best
            # A larger group that mends as large a share is the real one.
            if seams and (flags := np.concatenate(seams)).sum() > 1 and flags.mean() >= least:
                best = float(flags.mean()) - 0.05 * (cut == "zigzag")
                found = (joined, {axis: size})
    return found


def _joined(
    passes: list[Pass],
    groups: list[Sequence[int]],
    cut: str,
    consecutive_ids: bool,
    seams: list[Array],
) -> Iterator[Pass]:
    for group in groups:
        by_rank = [[each for each in passes if each.rank == rank] for rank in group]
        if len({tuple(len(p.tokens) for p in own) for own in by_rank}) > 1:
            seams.append(np.zeros(sum(map(len, by_rank)), bool))
            yield from (each for own in by_rank for each in own)
            continue
        for shards in zip(*by_rank, strict=True):
            owners, columns = _order([shard.tokens.shape[1] for shard in shards], cut)
            whole = rearranged(shards, partial(_in_order, columns=columns))
            at = np.flatnonzero(np.diff(owners)) + 1
            before = whole.tokens[:, at - 1]
            after = whole.tokens[:, at]
            is_next = whole.targets[:, at - 1] == after
            if cut == "zigzag" and any(shard.tokens.shape[1] % 2 for shard in shards):
                seams.append(np.zeros(before.size, bool))  # Its shards are two equal halves.
            elif whole.positions is not None:
                goes_on = whole.positions[:, at] == whole.positions[:, at - 1] + 1
                if cut == "contiguous":
                    # No row of its own begins so, while a real cut may fall between documents.
                    # So such an edge counts twice.
                    seams.append(goes_on[goes_on & (whole.positions[:, at] > 1)])
                # The positions may be what is wrong.
                goes_on |= is_next & whole.communicates & (len(before) > 1)
                seams.append(goes_on[goes_on | (after != before)])
            elif cut != "zigzag" and not whole.communicates:
                # DP ranks that read one stream hold its next tokens too, and exchange nothing.
                seams.append(np.zeros(len(before), bool))
            elif consecutive_ids:
                seams.append((is_next | (after == before + 1))[(after != before) & (before > 1)])
            else:
                seams.append(is_next[whole.live[:, at - 1] & (after != before)])
            if whole.positions is None and cut == "contiguous":
                whole.pieces = np.broadcast_to(owners, whole.tokens.shape)
            yield whole


def _in_order(grids: list[Array], columns: Array) -> Array:
    return np.hstack(grids)[:, columns]


def _order(widths: list[int], cut: str) -> tuple[Array, Array]:
    """Return each column of the whole row: its shard, and its place among the shards end to end."""
    owners = np.repeat(np.arange(len(widths)), widths)
    shards = np.split(np.arange(sum(widths)), np.cumsum(widths)[:-1])
    columns = np.concatenate(shards)
    if cut == "zigzag" and not any(width % 2 for width in widths):
        halves = [np.split(shard, 2) for shard in shards]
        columns = np.concatenate([early for early, _ in halves] + [x for _, x in halves[::-1]])
    elif cut == "striped" and len(set(widths)) == 1:
        columns = np.stack(shards, axis=1).ravel()
    return owners[columns], columns
