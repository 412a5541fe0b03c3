"""The `images` option of a trainer's search, and the rows that it gives."""

import numpy as np

from seqcheck.core.case import Value
from seqcheck.core.layout import Layout
from seqcheck.core.options import Option
from seqcheck.targets.driver import Job, versions
from seqcheck.targets.trainer import transformers_releases
from seqcheck.tiny.vision import image_mark
from seqcheck.trace.rows import Row
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import IMAGE

_SHAPES_A_BATCH = (
    "max_length", "pad_to_multiple_of", "assistant_only_loss", "gradient_accumulation_steps",
)  # fmt: skip
_PLAIN_LOOP: dict[str, tuple[Value, ...]] = {
    "streaming": (False,),
    "dataset_storage": ("memory",),
    "do_eval": (False,),
    "resume_from_checkpoint": (False,),
    "train_sampling_strategy": ("random", "sequential"),
    "group_by_length": (False,),
    "dataloader_num_workers": (0,),
    "attn_implementation": ("sdpa", "eager"),
}


def images_option(
    job: Job, styles: tuple[str, ...] = ("grid", "fixed"), /, **needs: tuple[Value, ...]
) -> Option | bool:
    """Return the `images` option, or False. Images are searched on one rank, in a plain loop."""
    model = job.settings.get("engine", "ddp"), job.settings.get("model_type", "llama")
    is_plain = job.layout == Layout() and model == ("ddp", "llama")
    has_libraries = versions("pillow") and transformers_releases.IMAGE_TOKEN_TYPES.holds
    if not (styles and is_plain and has_libraries):
        return False
    choices = (None, None, None, *styles)
    needs |= _PLAIN_LOOP
    return Option("images", choices, needs=needs, alike=True, crossed_with=_SHAPES_A_BATCH)


def with_images(rows: list[Row], source: Source) -> list[Row]:
    """Add each row's images. A text gets a mark for each image, and a chat needs none, since the
    trainer puts the images before its first question."""
    mark = image_mark(source.encoding.images)
    for example, row in enumerate(rows):
        row["images"] = [list(image) for image in source.images_of(example)]
        if not source.encoding.chat:
            for key in row.keys() & {"prompt", "text"}:
                row[key] = mark * len(row["images"]) + row[key]
        if source.encoding.images == "single":
            (row["image"],) = row.pop("images")
    return rows


def cuts_an_image(source: Source) -> bool:
    """Return whether truncation removes an image's token. The model would stop on such a batch,
    and so hide what is wrong with the batch."""
    return bool(np.any((source.tokens == IMAGE) & ~source.kept))
