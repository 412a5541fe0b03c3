"""The `images` option of a trainer's search, and the rows that it gives."""

import numpy as np

from seqcheck.core.case import Value
from seqcheck.core.layout import Layout
from seqcheck.core.options import Option
from seqcheck.targets.driver import Job, at_least, versions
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
    """On one rank, in a plain loop. Qwen2-VL has read token types since transformers 5.3.0."""
    model = job.settings.get("engine", "ddp"), job.settings.get("model_type", "llama")
    is_plain = job.layout == Layout() and model == ("ddp", "llama")
    if not (styles and is_plain and versions("pillow") and at_least("transformers", "5.3.0")):
        return False
    choices = (None, None, None, *styles)
    needs |= _PLAIN_LOOP
    return Option("images", choices, needs=needs, alike=True, crossed_with=_SHAPES_A_BATCH)


def with_images(rows: list[Row], source: Source) -> list[Row]:
    """A chat's images are put before its first question by the trainer. A text must mark each."""
    mark = image_mark(source.encoding.images)
    for example, row in enumerate(rows):
        row["images"] = [list(image) for image in source.images_of(example)]
        for key in row.keys() & {"prompt", "text"} if not source.encoding.chat else ():
            row[key] = mark * len(row["images"]) + row[key]
        if source.encoding.images == "single":
            (row["image"],) = row.pop("images")
    return rows


def cuts_an_image(source: Source) -> bool:
    """The model would stop on such a batch, and so hide what is wrong with it."""
    return bool(np.any((source.tokens == IMAGE) & ~source.kept))
