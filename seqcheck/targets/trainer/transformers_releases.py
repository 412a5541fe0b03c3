"""The table of transformers' releases, and of what each one does differently."""

from functools import partial

from seqcheck.targets.driver import Trait

since = partial(Trait, "transformers")

LOSS_ARGUMENTS = since("4.46.0")
"""A model's forward takes arguments for its loss, such as `num_items_in_batch`."""
ONE_FLASH_LOADER = since("4.56.0")
"""Flash attention's kernels are fetched through one function, which a stand-in can replace."""
TRAINS_WITH_CP_AND_TP = since("4.56.0")
TRAINS_WITH_ULYSSES = since("5.0.0")
IMAGE_TOKEN_TYPES = since("5.3.0")
"""Qwen2-VL reads token types to find its images."""
