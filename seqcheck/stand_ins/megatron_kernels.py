"""Plain torch in place of the GPU kernels of a Megatron model. `seqcheck script` pastes these."""

import copy
import sys
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn import functional

from seqcheck.stand_ins.cpu_patches import thd_indices


class PlainAttention(torch.nn.Module):  # type: ignore[misc]
    """Causal attention that reads only the packing metadata that TransformerEngine's is given."""

    def __init__(self, *_: Any, **given: Any) -> None:
        super().__init__()
        self.cp_group = given["pg_collection"].cp

    def forward(self, *given: Any, packed_seq_params: Any = None, **_: Any) -> Any:
        from megatron.core.tensor_parallel import gather_from_sequence_parallel_region as gather

        # The query, key and value are [tokens, rows, heads, size]. Packed ones lack the row axis.
        query, key, value = (each[:, None] if each.ndim == 3 else each for each in given[:3])
        told = packed_seq_params
        ranks = self.cp_group.size()
        total = len(query) * ranks
        starts = lengths = torch.tensor([0, total], dtype=torch.int32, device=query.device)
        if told is not None and told.qkv_format == "thd":
            lengths = told.cu_seqlens_q
            padded = told.cu_seqlens_q_padded
            starts = lengths if padded is None else padded
        held = [torch.arange(total, device=query.device)]
        if ranks > 1:
            held = [thd_indices(starts, total, ranks, rank).long() for rank in range(ranks)]
            key, value = (gather(each, group=self.cp_group) for each in (key, value))
        queries = held[self.cp_group.rank()][:, None]
        keys = torch.cat(held)
        first = starts[torch.searchsorted(starts, queries, right=True) - 1]
        sees = (first <= keys) & (keys <= queries)
        document = torch.searchsorted(starts, queries, right=True).clamp(max=len(starts) - 1) - 1
        reach = lengths.diff()[document].clamp(max=total if told is None else told.max_seqlen_q)
        computed = (queries - first < reach) & (queries < starts[-1])
        by_head = (each.permute(1, 2, 0, 3) for each in (query, key, value))
        found = functional.scaled_dot_product_attention(*by_head, sees, enable_gqa=True)
        return (found * computed).permute(2, 0, 1, 3).flatten(2)


def mark_norms_for_sequence_parallel() -> None:
    """Let Megatron use torch's norm under sequence parallelism.

    Megatron refuses that norm, since nothing would sum its gradient over the TP ranks. Marking its
    weight, as TransformerEngine does, gets the gradient summed.
    """
    from megatron.core.transformer import multi_token_prediction
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    def marked(kind: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        unsplit = copy.copy(config)
        unsplit.sequence_parallel = False
        norm = make(kind, unsplit, *args, **kwargs)
        norm.weight.sequence_parallel = config.sequence_parallel
        return norm

    make = WrappedTorchNorm.__new__
    WrappedTorchNorm.__new__ = marked
    # Without TransformerEngine, 0.21.0's MTP layer asks whether a module is an instance of a mock.
    multi_token_prediction.is_inference_column_parallel_linear = lambda _: False


class PlainGatedNorm(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, size: int, eps: float, group_size: int, device: Any, **_: Any) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(size, device=device))
        self.eps = eps
        self.group_size = group_size

    def forward(self, gated: Any) -> Any:
        groups = gated.unflatten(-1, (-1, self.group_size))
        return (
            functional.rms_norm(groups, groups.shape[-1:], eps=self.eps).flatten(-2) * self.weight
        )


def plain_mamba_scan(*given: Any, seq_idx: Any = None, **named: Any) -> Any:
    """Run Mamba-2 over a row. The state is reset wherever `seq_idx` changes."""
    projected = given[0]
    length = given[0].shape[1]
    changes = [] if seq_idx is None else (seq_idx[0].diff().nonzero()[:, 0] + 1).tolist()
    parts = (projected[:, start:stop] for start, stop in pairwise([0, *changes, length]))
    sizes = (named["D"], named["headdim"], named["ngroups"])
    return torch.cat([plain_mamba(part, *given[1:5], *sizes) for part in parts], dim=1)


def plain_mamba(projected: Any, *parameters: Any) -> Any:
    """Run Mamba-2 on one document, in its quadratic form: attention whose scores decay."""
    taps, bias, step_bias, rate, skip, head_size, groups = parameters
    heads = len(rate)
    inner = heads * head_size
    gate, mixed, step = projected.split([inner, len(taps), heads], dim=-1)
    mixed = functional.conv1d(mixed.mT, taps[:, None], bias, 1, taps.shape[1] - 1, 1, len(taps))
    mixed = functional.silu(mixed[..., : projected.shape[1]]).mT
    values = mixed[..., :inner].unflatten(-1, (heads, head_size))
    keys, queries = mixed[..., inner:].unflatten(-1, (2, groups, -1)).unbind(2)
    step = functional.softplus(step + step_bias).mT
    elapsed = (step * rate[:, None]).cumsum(-1)
    decay = (elapsed[..., :, None] - elapsed[..., None, :]).clamp(max=0).exp().tril()
    scores = torch.einsum("bqgn,bkgn->bgqk", queries, keys).repeat_interleave(heads // groups, 1)
    found = torch.einsum("bhqk,bkhp->bqhp", scores * decay * step[..., None, :], values)
    return (found + skip[:, None] * values).flatten(2) * functional.silu(gate)


def use_plain_mamba_kernels() -> None:
    """Put the plain kernels in the place of mamba_ssm's. Call this before Megatron is imported."""
    scans = ("mamba_chunk_scan_combined", "mamba_split_conv1d_scan_combined")
    fakes: dict[str, Any] = {
        "layernorm_gated": SimpleNamespace(RMSNorm=PlainGatedNorm),
        "ssd_combined": SimpleNamespace(**dict.fromkeys(scans, plain_mamba_scan)),
    }
    sys.modules.update({f"mamba_ssm.ops.triton.{name}": fake for name, fake in fakes.items()})
    from megatron.core.ssm import mamba_context_parallel, mamba_mixer

    mamba_mixer._check_mamba_sequence_packing_support = lambda **_: (True, None)
    mamba_context_parallel.tex = SimpleNamespace(thd_get_partitioned_indices=thd_indices)
    mamba_context_parallel.is_te_min_version = lambda *_, **__: True
