"""Makes whole rows of the shards that CP or Ulysses gave to each rank."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from seqcheck.core.layout import Layout
from seqcheck.core.observation import Array
from seqcheck.trace.events import Pass, Window, passes_of, rearranged


def with_rows_first(windows: Sequence[Window]) -> None:
    """Transpose the passes if the model takes its tokens as [length, batch]."""
    passes = passes_of(windows)
    along = sum((p.targets[:, :-1] == p.tokens[:, 1:]).sum() for p in passes)
    down = sum((p.targets[:-1] == p.tokens[1:]).sum() for p in passes)
    if down > 2 * along + sum(p.live.sum() for p in passes) / 4:
        for window in windows:
            window.passes = [rearranged([p], lambda grids: grids[0].T) for p in window.passes]


def join_shards(windows: Sequence[Window], world: int, consecutive_ids: bool) -> Layout:
    """Join the shards into whole rows, and return the inferred layout.

    Each group size is tried with a zigzag cut (CP) and a contiguous one (SP). The one is kept under
    which most shard edges continue a sequence. `consecutive_ids` says that the ids of an example
    count up, as generated ones do.
    """
    best = 0.5
    layout = Layout(dp=world)
    whole = [window.passes for window in windows]
    for ranks in (n for n in range(2, world + 1) if world % n == 0):
        for zigzag in (False, True):
            seams: list[Array] = []
            joined = [list(_joined(w, ranks, zigzag, consecutive_ids, seams)) for w in windows]
            # A larger group that mends as large a share is the real one.
            if seams and (flags := np.concatenate(seams)).sum() > 1 and flags.mean() >= best:
                best = float(flags.mean()) - 0.05 * zigzag
                whole = joined
                layout = Layout(dp=world // ranks, **{"cp" if zigzag else "sp": ranks})
    for window, passes in zip(windows, whole, strict=True):
        window.passes = passes
    return layout


def _joined(
    window: Window, ranks: int, zigzag: bool, consecutive_ids: bool, seams: list[Array]
) -> Iterator[Pass]:
    for first in sorted({each.rank - each.rank % ranks for each in window.passes}):
        by_rank = [[p for p in window.passes if p.rank == first + n] for n in range(ranks)]
        if len({tuple(len(p.tokens) for p in passes) for passes in by_rank}) > 1:
            seams.append(np.zeros(sum(map(len, by_rank)), bool))
            yield from (each for passes in by_rank for each in passes)
            continue
        for shards in zip(*by_rank, strict=True):
            cut = partial(_pieces, zigzag=zigzag and not any(s.tokens.shape[1] % 2 for s in shards))
            whole = rearranged(shards, lambda grids, cut=cut: np.hstack(cut(grids)))
            at = np.cumsum([piece.shape[1] for piece in cut([s.tokens for s in shards])])[:-1]
            at = np.delete(at, len(at) // 2) if len(at) >= ranks else at  # One rank's own.
            before = whole.tokens[:, at - 1]
            after = whole.tokens[:, at]
            if whole.positions is not None:
                goes_on = whole.positions[:, at] == whole.positions[:, at - 1] + 1
                seams.append(goes_on[after != before])
            elif consecutive_ids:
                goes_on = (after == before + 1) | (whole.targets[:, at - 1] == after)
                seams.append(goes_on[(after != before) & (before > 1)])
            yield whole


def _pieces(grids: list[Array], zigzag: bool) -> list[Array]:
    """Return the shards' pieces, in the order of the whole row."""
    if not zigzag:
        return grids
    halves = [np.hsplit(grid, 2) for grid in grids]
    return [early for early, _ in halves] + [late for _, late in reversed(halves)]
