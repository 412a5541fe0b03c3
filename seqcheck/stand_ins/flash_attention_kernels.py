"""flash-attn's two kernels in plain torch, under transformers' real flash-attention path.

transformers still unpads the batch and chooses the boundaries. `seqcheck script` pastes these.
"""

import sys
from itertools import pairwise
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch


def use_plain_flash_kernels() -> None:
    """Make transformers fetch these kernels in place of flash-attn's.

    The fake `flash_attn` module exists only during that fetch, so no other code finds it.
    """
    from transformers import modeling_flash_attention_utils as flash

    kernels: Any = SimpleNamespace(
        flash_attn_func=flash_attn_func,
        flash_attn_varlen_func=flash_attn_varlen_func,
        flash_attn_with_kvcache=None,
        pad_input=flash._pad_input,
        unpad_input=flash._unpad_input,
    )
    modules = {"flash_attn": kernels, "flash_attn.bert_padding": kernels}
    fetch = flash._lazy_imports

    def fetch_plain(*_: Any, **__: Any) -> Any:
        with (
            patch.dict(sys.modules, modules),
            patch.object(flash, "is_flash_attn_2_available", lambda: True),
        ):
            return fetch("flash_attention_2")

    flash._lazy_imports = fetch_plain


def flash_attn_func(
    q: Any,
    k: Any,
    v: Any,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
) -> Any:
    """Compute attention on tensors of shape [rows, tokens, heads, size].

    As in flash-attn, the causal mask and the window align the last query with the last key.
    """
    import torch

    with torch.autocast("cpu", enabled=False):
        k, v = (x.float().repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
        scale = softmax_scale or q.shape[-1] ** -0.5
        scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k) * scale
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        queries = q.shape[1]
        keys = k.shape[1]
        places = torch.arange(keys, device=q.device)
        ahead = places - places[keys - queries :, None]
        left, right = (side if side >= 0 else keys + queries for side in window_size)
        hidden = (ahead < -left) | (ahead > (0 if causal else right))
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1).nan_to_num()
        weights = torch.nn.functional.dropout(weights, dropout_p)
        return torch.einsum("bhqk,bkhd->bqhd", weights, v).to(q.dtype).contiguous()


def flash_attn_varlen_func(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
) -> Any:
    """Compute attention within each packed sequence, on tensors of shape [tokens, heads, size].

    The output is zero where the real kernel may write nothing: past the last boundary, and past
    `max_seqlen_q` tokens of a sequence.
    """
    import torch

    if {cu_seqlens_q.dtype, cu_seqlens_k.dtype} != {torch.int32}:
        raise RuntimeError("flash attention takes only int32 boundaries")
    out = q * 0
    how = (dropout_p, softmax_scale, causal, window_size, softcap)
    bounds = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    for (start, end), (first, last) in bounds:
        whole = flash_attn_func(q[None, start:end], k[None, first:last], v[None, first:last], *how)
        written = whole[0, : int(max_seqlen_q)]
        out[start : start + len(written)] = written
    return out
