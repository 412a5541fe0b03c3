"""A correct data path, in NumPy: collation, packing, rollouts, loss normalisation and sharding.

The numbered clauses in the docstrings are those of `reference/specification.md`.
"""

from seqcheck.reference.broadcast import broadcast_batch
from seqcheck.reference.collate import collate_preference, collate_sft, collate_unpaired
from seqcheck.reference.cuts import shard, shard_columns, unshard
from seqcheck.reference.images import image_positions, keep_whole_images
from seqcheck.reference.loss import loss_weights, shift_labels
from seqcheck.reference.packed import packed_seq_params, seq_idx
from seqcheck.reference.packing import pack
from seqcheck.reference.rollouts import collate_rollouts, group_advantages, rollout_weights
from seqcheck.reference.stages import stage_fields
from seqcheck.reference.tp_sequence_parallel import gather_activations, split_activations

__all__ = [
    "broadcast_batch",
    "collate_preference",
    "collate_rollouts",
    "collate_sft",
    "collate_unpaired",
    "gather_activations",
    "group_advantages",
    "image_positions",
    "keep_whole_images",
    "loss_weights",
    "pack",
    "packed_seq_params",
    "rollout_weights",
    "seq_idx",
    "shard",
    "shard_columns",
    "shift_labels",
    "split_activations",
    "stage_fields",
    "unshard",
]
