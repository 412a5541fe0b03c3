"""Reads Megatron's `PackedSeqParams`, with no need of Megatron. `seqcheck script` pastes this."""

from collections.abc import Mapping
from typing import Any


def with_params_as_fields(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Return the batch with its `packed_seq_params` spread into the fields that layers read."""
    fields = dict(batch)
    if (params := fields.pop("packed_seq_params", None)) is not None:
        fields |= {
            "qkv_format": str(params.qkv_format),
            "cu_seqlens": params.cu_seqlens_q,
            "cu_seqlens_padded": params.cu_seqlens_q_padded,
            "max_seqlen": params.max_seqlen_q,
            "seq_idx": getattr(params, "seq_idx", None),
            "local_cp_size": getattr(params, "local_cp_size", None),
        }
    return fields
