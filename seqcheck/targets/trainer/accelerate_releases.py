"""The table of Accelerate's releases, and of what each one does differently."""

from functools import partial

from seqcheck.targets.driver import Trait

since = partial(Trait, "accelerate")

LOADERS_SUPPORTED = since("1.0.0")
"""The first whose prepared loaders seqcheck drives."""
HAS_PARALLELISM_CONFIG = since("1.10.0")
"""Accelerate builds a device mesh from a `ParallelismConfig`."""
HAS_ULYSSES = since("1.12.0")
