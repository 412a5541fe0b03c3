"""Plain torch in place of mamba_ssm's kernels. `seqcheck script` pastes these."""

import sys
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn import functional

from seqcheck.stand_ins.gpu.patching import note_use
from seqcheck.targets.megatron.stand_ins import replace_thd_kernel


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


def plain_mamba_scan(projected: Any, *given: Any, seq_idx: Any = None, **named: Any) -> Any:
    """Run Mamba-2 over a row. The state is reset wherever `seq_idx` changes."""
    note_use("mamba_ssm's convolution, scan and gated norm are plain torch")
    changes = [] if seq_idx is None else (seq_idx[0].diff().nonzero()[:, 0] + 1).tolist()
    parameters = (*given[:4], named["D"], named["headdim"], named["ngroups"])
    parts = projected.tensor_split(changes, dim=1)
    return torch.cat([plain_mamba(part, *parameters) for part in parts], dim=1)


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


def use_plain_mamba() -> None:
    """Put the plain kernels in the place of mamba_ssm's. Call this before Megatron is imported."""
    scans = ("mamba_chunk_scan_combined", "mamba_split_conv1d_scan_combined")
    fakes: dict[str, Any] = {
        "layernorm_gated": SimpleNamespace(RMSNorm=PlainGatedNorm),
        "ssd_combined": SimpleNamespace(**dict.fromkeys(scans, plain_mamba_scan)),
    }
    sys.modules.update({f"mamba_ssm.ops.triton.{name}": fake for name, fake in fakes.items()})
    from megatron.core.ssm import mamba_context_parallel, mamba_mixer

    mamba_mixer._check_mamba_sequence_packing_support = lambda **_: (True, None)
    replace_thd_kernel(mamba_context_parallel)
