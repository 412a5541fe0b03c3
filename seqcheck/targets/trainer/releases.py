"""The table of Accelerate's and transformers' releases, and of what each one does differently."""

from seqcheck.targets.driver import Trait

LOADERS_SUPPORTED = Trait("accelerate", "1.0.0")
"""The first whose prepared loaders seqcheck drives."""
HAS_PARALLELISM_CONFIG = Trait("accelerate", "1.10.0")
"""Accelerate builds a device mesh from a `ParallelismConfig`."""
HAS_ULYSSES = Trait("accelerate", "1.12.0")

LOSS_ARGUMENTS = Trait("transformers", "4.46.0")
"""A model's forward takes arguments for its loss, such as `num_items_in_batch`."""
ONE_FLASH_LOADER = Trait("transformers", "4.56.0")
"""Flash attention's kernels are fetched through one function, which a stand-in can replace."""
TRAINS_WITH_CP_AND_TP = Trait("transformers", "4.56.0")
TRAINS_WITH_ULYSSES = Trait("transformers", "5.0.0")
IMAGE_TOKEN_TYPES = Trait("transformers", "5.3.0")
"""Qwen2-VL reads token types to find its images."""
