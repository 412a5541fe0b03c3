"""What the Hugging Face libraries are right to refuse, for the targets that share a library."""

from seqcheck.core.spec import Refusal

_BY_LENGTH = {"train_sampling_strategy": ("group_by_length", "batch_rebalance")}
_NO_LENGTHS = "Can only automatically infer lengths"

OF_PAIRED_ROWS = (
    Refusal(_NO_LENGTHS, _BY_LENGTH),
    Refusal(_NO_LENGTHS, {"group_by_length": (True,)}),
)
"""A sampler measures a row by its `input_ids`, and a preference has two sequences instead."""
OF_PRECOMPUTING = (
    Refusal(
        "precompute_ref_log_probs.* not supported with IterableDataset",
        {"precompute_ref_log_probs": (True,), "streaming": (True,)},
    ),
    Refusal(
        "needs to be a round multiple of the number of processes",
        {"precompute_ref_log_probs": (True,), "split_batches": (True,)},
    ),
)
"""A stream has nowhere to keep the results, and ranks cannot split a batch that is uneven."""
