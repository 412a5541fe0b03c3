"""Makes whole rows of the shards that CP or Ulysses gave to each rank."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from seqcheck.core.observation import Array
from seqcheck.trace.passes import Pass, rearranged

Steps = list[list[Pass]]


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

    `ranks` are those that hold data of their own. Each group size is tried with a zigzag cut (CP)
    and a contiguous one (SP). The one is kept under which most shard edges continue a sequence.
    `consecutive_ids` says that the ids of an example count up, as generated ones do.
    """
    best = 0.5
    found: tuple[Steps, dict[str, int]] = (steps, {})
    for size in (n for n in range(2, len(ranks) + 1) if len(ranks) % n == 0):
        groups = [ranks[start : start + size] for start in range(0, len(ranks), size)]
        for zigzag in (False, True):
            seams: list[Array] = []
            joined = [list(_joined(s, groups, zigzag, consecutive_ids, seams)) for s in steps]
            # A larger group that mends as large a share is the real one.
            if seams and (flags := np.concatenate(seams)).sum() > 1 and flags.mean() >= best:
                best = float(flags.mean()) - 0.05 * zigzag
                found = (joined, {"cp" if zigzag else "sp": size})
    return found


def _joined(
    passes: list[Pass],
    groups: list[Sequence[int]],
    zigzag: bool,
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
            is_halved = zigzag and not any(s.tokens.shape[1] % 2 for s in shards)
            whole = rearranged(shards, partial(_end_to_end, zigzag=is_halved))
            pieces = _pieces([shard.tokens for shard in shards], is_halved)
            at = np.cumsum([piece.shape[1] for piece in pieces])[:-1]
            at = np.delete(at, len(at) // 2) if len(at) >= len(group) else at  # One rank's own.
            before = whole.tokens[:, at - 1]
            after = whole.tokens[:, at]
            is_next = whole.targets[:, at - 1] == after
            if whole.positions is not None:
                goes_on = whole.positions[:, at] == whole.positions[:, at - 1] + 1
                seams.append(goes_on[goes_on | (after != before)])
            elif not zigzag and not whole.communicates:
                # DP ranks that read one stream hold its next tokens too, and exchange nothing.
                seams.append(np.zeros(len(before), bool))
            elif consecutive_ids:
                seams.append((is_next | (after == before + 1))[(after != before) & (before > 1)])
            else:
                seams.append(is_next[whole.live[:, at - 1] & (after != before)])
            if whole.positions is None and not zigzag:
                whole.pieces = np.hstack([np.full(s.tokens.shape, s.rank) for s in shards])
            yield whole


def _end_to_end(grids: list[Array], zigzag: bool) -> Array:
    return np.hstack(_pieces(grids, zigzag))


def _pieces(grids: list[Array], zigzag: bool) -> list[Array]:
    """Return the shards' pieces, in the order of the whole row."""
    if not zigzag:
        return grids
    halves = [np.hsplit(grid, 2) for grid in grids]
    return [early for early, _ in halves] + [late for _, late in reversed(halves)]
