"""The rule that pairs each image placeholder with its image."""

import numpy as np

from seqcheck.core.observation import Array
from seqcheck.rules.rule import rule
from seqcheck.rules.violation import Violations, at, first, in_batch
from seqcheck.trace.traced import TracedBatch
from seqcheck.trace.vocabulary import IMAGE, SHADES


def has_images(batch: TracedBatch) -> bool:
    return bool(batch.source.encoding.images)


def _features(batch: TracedBatch) -> Array:
    """Return the shade of each feature that the model will make of the pixels, in order."""
    pixels = batch.snapshot.arrays.get("pixel_values", np.zeros((0, 1)))
    shades = (
        np.rint(255 * pixels.reshape(len(pixels), -1)[:, 0]).astype(int)
        if len(pixels)
        else np.zeros(0, int)
    )
    if pixels.ndim == 2:  # Patches, of which four are merged into a feature.
        return shades[::4]
    return np.repeat(shades, 1 if batch.source.encoding.images == "single" else 4)


@rule(
    "images-aligned",
    "tokens",
    needs="It needs a case with images: --set images=grid.",
    when=has_images,
    concerns=lambda spec: any(option.name == "images" for option in spec.options),
)
def images_aligned(batch: TracedBatch) -> Violations:
    """Each image placeholder meets its own image's features, and truncation never splits an image.

    The model deals features to placeholders in order, over the whole batch. With a placeholder too
    few it stops, at whichever step has the first long row. In another order it trains in silence.
    """
    source = batch.source
    features = _features(batch)
    cells = np.flatnonzero((batch.tokens == IMAGE) & batch.real)
    if len(features) != len(cells):
        is_cut = len(features) > len(cells) and any(s.overlong for s in source.sequences)
        message = f"The batch has {len(cells)} image placeholders, and pixels for {len(features)}."
        if is_cut:
            message += " Truncation has cut an image's placeholders, and kept the image."
        violation = in_batch(batch, "split" if is_cut else "count", message, token=IMAGE)
        yield violation.measuring("count", len(features), len(cells))
        return
    # Only a word of its own says for sure which example a row is.
    worded = np.flatnonzero(source.origin(batch.tokens) >= 0) // batch.width
    origins = batch.origin[cells]
    due = source.image_numbers[origins] % SHADES
    known = (origins >= 0) & np.isin(cells // batch.width, worded)
    for index in first(known & (features != due)):
        message = (
            f"A placeholder of image {due[index]} meets the features of image {features[index]}."
        )
        yield at(batch, cells[index], "other image", message)
