"""Makes whole rows of the shards that CP or Ulysses gave to each rank."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from seqcheck.core.observation import Array
from seqcheck.trace.passes import Pass, rearranged

Steps = list[list[Pass]]
_AXES = {"contiguous": "sp", "zigzag": "cp", "zigzag by document": "cp", "striped": "cp"}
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
    is kept under which most shard edges continue a sequence. Rows of balanced lengths are mostly
    cut between documents, where an edge shows nothing. So a cut is also kept if it mends more
    documents than any smaller group does, by their tokens and their positions alike.
    `consecutive_ids` says that the ids of an example count up, as generated ones do.
    """
    best = 0.5
    most_mended = 0
    found: tuple[Steps, dict[str, int]] = (steps, {})
    for size in (n for n in range(2, len(ranks) + 1) if len(ranks) % n == 0):
        groups = [ranks[start : start + size] for start in range(0, len(ranks), size)]
        for cut, axis in _AXES.items():
            seams: list[Array] = []
            proofs: list[bool] = []
            joined = [list(_joined(s, groups, cut, consecutive_ids, seams, proofs)) for s in steps]
            mended = proofs.count(True) - proofs.count(False)
            # Interleaved, the positions of two unrelated rows go on at every second edge.
            least = max(best, 0.75) if cut == "striped" else best
            if mended > most_mended:
                most_mended = mended
                best = 1.0
                found = (joined, {axis: size})
            # A larger group that mends as large a share is the real one.
            elif seams and (flags := np.concatenate(seams)).sum() > 1 and flags.mean() >= least:
                best = float(flags.mean()) - 0.05 * cut.startswith("zigzag")
                found = (joined, {axis: size})
    return found


def _joined(
    passes: list[Pass],
    groups: list[Sequence[int]],
    cut: str,
    consecutive_ids: bool,
    seams: list[Array],
    proofs: list[bool],
) -> Iterator[Pass]:
    for group in groups:
        by_rank = [[each for each in passes if each.rank == rank] for rank in group]
        if len({tuple(len(p.tokens) for p in own) for own in by_rank}) > 1:
            seams.append(np.zeros(sum(map(len, by_rank)), bool))
            yield from (each for own in by_rank for each in own)
            continue
        for shards in zip(*by_rank, strict=True):
            owners, columns, is_possible = _order(shards, cut)
            whole = rearranged(shards, partial(_in_order, columns=columns))
            at = np.flatnonzero(np.diff(owners)) + 1
            before = whole.tokens[:, at - 1]
            after = whole.tokens[:, at]
            is_next = whole.targets[:, at - 1] == after
            if not is_possible:
                seams.append(np.zeros(before.size, bool))
            elif whole.positions is not None:
                goes_on = whole.positions[:, at] == whole.positions[:, at - 1] + 1
                if cut == "contiguous":
                    # No row of its own begins so, while a real cut may fall between documents.
                    # So such an edge counts twice.
                    is_inside = whole.positions[:, at] > 1
                    seams.append(goes_on[goes_on & is_inside])
                    follows = is_next | (consecutive_ids & (after == before + 1))
                    is_proof = is_inside & (goes_on == follows) & whole.communicates
                    proofs += goes_on[is_proof].tolist()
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


def _order(shards: Sequence[Pass], cut: str) -> tuple[Array, Array, bool]:
    """Return each column of the whole row: its shard, and its place among the shards end to end.

    Also return whether the cut can give such shards. If it cannot, they are left end to end.
    """
    widths = [shard.tokens.shape[1] for shard in shards]
    owners = np.repeat(np.arange(len(widths)), widths)
    own = np.split(np.arange(sum(widths)), np.cumsum(widths)[:-1])
    columns: Array | None = np.concatenate(own)
    if cut == "zigzag":
        columns = _unzigzagged(own, [])
    elif cut == "zigzag by document":
        # The first rank has the start of every document, and all ranks have as much of each.
        positions = shards[0].positions
        columns = None
        if positions is not None and len(positions) == 1 and len(set(widths)) == 1:
            columns = _unzigzagged(own, (np.flatnonzero(positions[0, 1:] == 0) + 1).tolist())
    elif cut == "striped" and len(set(widths)) == 1:
        # Interleaved with itself, a row goes on wherever its token changes.
        is_one_row = np.array_equal(shards[0].tokens, shards[1].tokens)
        columns = None if is_one_row else np.stack(own, axis=1).ravel()
    if columns is None:
        return owners, np.concatenate(own), False
    return owners[columns], columns, True


def _unzigzagged(shards: list[Array], starts: list[int]) -> Array | None:
    """Put the shards' halves in order, anew from each of `starts`. None if one cannot be halved."""
    ordered = []
    for parts in zip(*(np.split(shard, starts) for shard in shards), strict=True):
        if any(len(part) % 2 for part in parts):
            return None
        halves = [np.split(part, 2) for part in parts]
        ordered += [early for early, _ in halves] + [late for _, late in halves[::-1]]
    return np.concatenate(ordered)
