"""Rows with image placeholders: cutting them, and their positions on three axes."""

from collections.abc import Sequence

import numpy as np

from seqcheck.reference.arguments import positive
from seqcheck.reference.columns import Array

Grid = tuple[int, int]
"""An image's placeholders, as their rows and columns."""


def keep_whole_images(
    input_ids: Sequence[int], grids: Sequence[Grid], *, image_token_id: int, max_length: int
) -> tuple[int, int]:
    """Return how many tokens, and how many images, a row keeps from its start (clause 20).

    >>> keep_whole_images([5, 9, 9, 9, 9, 6], [(1, 2), (1, 2)], image_token_id=9, max_length=4)
    (3, 1)
    """
    positive(max_length=max_length)
    for number, (start, stop) in enumerate(_spans(input_ids, grids, image_token_id)):
        if stop > max_length:
            return min(start, max_length), number
    return min(len(input_ids), max_length), len(grids)


def image_positions(
    input_ids: Sequence[int], grids: Sequence[Grid], *, image_token_id: int
) -> Array:
    """Return one row's positions in time, height and width, as [3, tokens] (clause 21).

    >>> image_positions([5, 9, 9, 6], [(1, 2)], image_token_id=9).tolist()
    [[0, 1, 1, 3], [0, 1, 1, 3], [0, 1, 2, 3]]
    """
    positions = np.tile(np.arange(len(input_ids)), (3, 1))
    for (start, stop), grid in zip(_spans(input_ids, grids, image_token_id), grids, strict=True):
        positions[:, start:stop] = positions[0, start] + np.indices((1, *grid)).reshape(3, -1)
        positions[:, stop:] -= stop - start - max(grid)
    return positions


def _spans(input_ids: Sequence[int], grids: Sequence[Grid], token: int) -> list[tuple[int, int]]:
    """Return the start and the stop of each image's placeholders."""
    places = np.flatnonzero(np.asarray(input_ids) == token)
    sizes = [rows * columns for rows, columns in grids]
    if len(places) != sum(sizes) or 0 in sizes:
        raise ValueError(f"the row has {len(places)} placeholders, and its images need {sizes}")
    runs = np.split(places, np.cumsum(sizes)[:-1]) if sizes else []
    if any(run[-1] - run[0] >= len(run) for run in runs):
        raise ValueError("an image's placeholders must stand together")
    return [(int(run[0]), int(run[-1]) + 1) for run in runs]
