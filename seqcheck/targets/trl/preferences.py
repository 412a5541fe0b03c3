"""What the trainers on preferences share: their refusals, and precomputed log-probabilities."""

from seqcheck.core.case import Case
from seqcheck.core.spec import Refusal
from seqcheck.targets.driver import Job
from seqcheck.targets.trainer.driver import fits_model
from seqcheck.targets.trainer.options import LoopOptions
from seqcheck.targets.trl.trl_releases import triton_stand_ins
from seqcheck.tiny.models import LARGEST_VOCABULARY

NOT_PRECOMPUTED = (
    f"a case that needs over {LARGEST_VOCABULARY:,} token ids is run without "
    "precompute_ref_log_probs, since no tiny model has so many"
)
PRECOMPUTES = {"precompute_ref_log_probs": (True,)}
_NO_LENGTHS = "Can only automatically infer lengths"

OF_PAIRED_ROWS = (
    Refusal(_NO_LENGTHS, {"train_sampling_strategy": ("group_by_length", "batch_rebalance")}),
    Refusal(_NO_LENGTHS, {"group_by_length": (True,)}),
)
"""A sampler measures a row by its `input_ids`, and a preference has two sequences instead."""
OF_PRECOMPUTING = (
    Refusal(
        "precompute_ref_log_probs.* not supported with IterableDataset",
        PRECOMPUTES | {"streaming": (True,)},
    ),
    Refusal(
        "needs to be a round multiple of the number of processes",
        PRECOMPUTES | {"split_batches": (True,)},
    ),
)
"""A stream has nowhere to keep the results, and ranks cannot split a batch that is uneven."""


def preference_stand_ins(job: Job) -> tuple[str, ...]:
    """Return the stand-ins of a trainer that can precompute its reference's log-probabilities."""
    may_precompute = job.settings.get("precompute_ref_log_probs", True)
    return triton_stand_ins() + ((NOT_PRECOMPUTED,) if may_precompute else ())


def can_precompute(case: Case, options: LoopOptions) -> bool:
    """Return whether any tiny model can give the case's reference log-probabilities."""
    return fits_model(case, options, LARGEST_VOCABULARY)
