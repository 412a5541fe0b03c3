"""The table of TRL's releases, and of what each one does differently."""

from functools import partial
from typing import Any

from seqcheck.stand_ins import device
from seqcheck.targets.driver import Trait
from seqcheck.targets.trainer.driver import NO_TRITON

TRL_LIBRARIES = ("trl", "transformers", "accelerate", "datasets")
DEFAULT_MAX_LENGTH = 1024
since = partial(Trait, "trl")

SFT_STREAMS = since("0.16.0")
PACKS_BEST_FIT = since("0.19.0")
"""Before, packing only wraps, and takes no strategy."""
BEST_FIT_IS_BFD = since("0.20.0")
"""Before, the strategy is called `ffd`."""
GRPO_AND_RLOO = since("0.22.0")
"""The first that seqcheck drives. Before, RLOO is another trainer, built as PPO is."""
SFT_RUNS_FLAT = since("0.23.1")
"""Before, flat batches are documented to need flash attention, and get no position_ids without
it."""
SFT_TAKES_IMAGES = since("0.24.0")
REWARD_REWRITTEN = since("0.24.0")
"""Before, RewardTrainer takes whole texts, adds nothing to them, and gives each side of a pair its
own forward pass."""
GKD_EXPERIMENTAL = since("0.26.0")
KTO_EXPERIMENTAL = since("0.27.0", until="1.8.0")
BFD_SPLITS = since("0.27.0", until="0.29.0")
"""Plain best fit is documented to split an overlong row."""
HAS_BFD_SPLIT = since("0.29.0")
DPO_REWRITTEN = since("0.29.0")
SPLIT_IS_BFD_SPLIT = since("1.0.0")
"""Before, the strategy is called `bfd-requeue`."""
DPO_TRUNCATES_IN_COLLATOR = since("1.0.0")
"""Before, DPO truncates text in its forward pass."""
TEMPLATES_SUPPORTED = since("1.0.0")
"""The first that the sweep of chat templates drives."""
KTO_REWRITTEN = since("1.8.0")
"""Before, KTO always adds BOS, and shares max_length between prompt, completion, BOS and EOS."""
DROPS_UNSUPERVISED = since("1.9.0")
"""A row that truncation leaves with no label is dropped."""
NEEDS_TRITON = since("1.15.0", until="1.16.0")
"""Losses are computed only with Triton, with no fallback."""


def triton_stand_ins() -> tuple[str, ...]:
    """Return the note that no model is run, if this release cannot compute a loss here."""
    return (NO_TRITON,) if NEEDS_TRITON.holds and device.on_cpu() else ()


def packing_strategies() -> dict[str, str | None]:
    """Map today's name of each packing strategy in this release to the release's own name."""
    names: dict[str, str | None] = {}
    if PACKS_BEST_FIT.holds:
        names["bfd"] = "bfd" if BEST_FIT_IS_BFD.holds else "ffd"
    if HAS_BFD_SPLIT.holds:
        names["bfd_split"] = "bfd_split" if SPLIT_IS_BFD_SPLIT.holds else "bfd-requeue"
    return names | {"wrapped": "wrapped" if names else None}


def packing_policy(strategy: str | None) -> dict[str, Any]:
    """Return the fields of `Policy` that a packing strategy decides."""
    splits = strategy == "bfd_split" or (strategy == "bfd" and BFD_SPLITS.holds)
    return {"cross_documents": strategy == "wrapped", "overflow": "split" if splits else "cut"}
