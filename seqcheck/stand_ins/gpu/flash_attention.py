"""flash-attn 2's functions in plain torch. Unlike the kernels, they take fp32 too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .attention import attend, by_sequence, in_window, keys_ahead
from .patching import note_use, refuse

FLASH_KERNELS = "flash attention's kernels are plain torch"


def _flash(query: Any, key: Any, value: Any, slopes: Any, *how: Any) -> tuple[Any, Any]:
    """Attend over tensors of [..., heads, tokens, size], with flash-attn's options."""
    note_use(FLASH_KERNELS)
    dropout, scale, causal, window, softcap = how
    ahead = keys_ahead(query, key)

    def change(scores: Any) -> Any:
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        return scores if slopes is None else scores - slopes[..., None, None] * ahead.abs()

    allowed = in_window(ahead, (window[0], 0 if causal else window[1]))
    return attend(query, key, value, allowed, scale, change, dropout)


def flash_attn_func(
    q: Any,
    k: Any,
    v: Any,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attend over [rows, tokens, heads, size]. Masks align the last query with the last key."""
    how = (alibi_slopes, dropout_p, softmax_scale, causal, window_size, softcap)
    out, sums = _flash(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), *how)
    out = out.transpose(1, 2).contiguous()
    return (out, sums, None) if return_attn_probs else out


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
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Any = None,
) -> Any:
    """Attend within each packed sequence, over [tokens, heads, size]."""
    if block_table is not None:
        refuse("Attention over a paged cache", "Generate without one.")

    def one(number: int, query: Any, key: Any, value: Any) -> tuple[Any, Any]:
        has_rows = alibi_slopes is not None and alibi_slopes.dim() == 2
        slopes = alibi_slopes[number] if has_rows else alibi_slopes
        how = (dropout_p, softmax_scale, causal, window_size, softcap)
        return _flash(query, key, value, slopes, *how)

    out, sums = by_sequence(one, q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q)
    return (out, sums, None) if return_attn_probs else out


def flash_attn_qkvpacked_func(qkv: Any, *args: Any, **kwargs: Any) -> Any:
    return flash_attn_func(*qkv.unbind(2), *args, **kwargs)


def flash_attn_kvpacked_func(q: Any, kv: Any, *args: Any, **kwargs: Any) -> Any:
    return flash_attn_func(q, *kv.unbind(2), *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Any, cu_seqlens: Any, max_seqlen: int, *args: Any, **kwargs: Any
) -> Any:
    bounds = [cu_seqlens, cu_seqlens, max_seqlen, max_seqlen]
    return flash_attn_varlen_func(*qkv.unbind(1), *bounds, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(q: Any, kv: Any, *args: Any, **kwargs: Any) -> Any:
    return flash_attn_varlen_func(q, *kv.unbind(1), *args, **kwargs)


# Ring attention calls the next four on one block of keys at a time, and merges the blocks itself.
# It reads their parameters from the signatures.


def _flash_attn_forward(
    q: Any,
    k: Any,
    v: Any,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Any,
    return_softmax: bool,
) -> tuple[Any, ...]:
    window = (window_size_left, window_size_right)
    how = (dropout_p, softmax_scale, causal, window, softcap, alibi_slopes)
    return *flash_attn_func(q, k, v, *how, return_attn_probs=True), None


def _flash_attn_varlen_forward(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    return_softmax: bool = False,
) -> tuple[Any, ...]:
    window = (window_size_left, window_size_right)
    how = (dropout_p, softmax_scale, causal, window, softcap, alibi_slopes)
    found = flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        *how,
        return_attn_probs=True,
    )
    return *found, None


def _flash_attn_backward(
    dout: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    softmax_lse: Any,
    dq: Any,
    dk: Any,
    dv: Any,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Any,
    deterministic: bool,
    rng_state: Any = None,
) -> None:
    """Write one block's share of the gradients. `out` and `softmax_lse` are over all blocks."""
    if dropout_p or softcap or alibi_slopes is not None:
        refuse("Ring attention with dropout, a soft-cap or ALiBi", "Turn that off.")
    exact = torch.promote_types(q.dtype, torch.float32)
    dout, q, k, v, out = (each.transpose(-3, -2).to(exact) for each in (dout, q, k, v, out))
    repeats = q.shape[-3] // k.shape[-3]
    k, v = (each.repeat_interleave(repeats, -3) for each in (k, v))
    allowed = in_window(keys_ahead(q, k), (window_size_left, 0 if causal else window_size_right))
    with torch.autocast("cpu", enabled=False):
        weights = (q @ k.mT * softmax_scale - softmax_lse[..., None]).exp().masked_fill(~allowed, 0)
        of_scores = softmax_scale * weights * (dout @ v.mT - (dout * out).sum(-1, keepdim=True))
        dq.copy_((of_scores @ k).transpose(-3, -2))
        for buffer, of_heads in ((dk, of_scores.mT @ q), (dv, weights.mT @ dout)):
            buffer.copy_(of_heads.unflatten(-3, (-1, repeats)).sum(-3).transpose(-3, -2))


def _flash_attn_varlen_backward(
    dout: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    softmax_lse: Any,
    dq: Any,
    dk: Any,
    dv: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Any,
    deterministic: bool,
    rng_state: Any = None,
) -> None:
    how = (dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap)
    for number in range(len(cu_seqlens_q) - 1):
        own = slice(*cu_seqlens_q[number : number + 2].tolist())
        seen = slice(*cu_seqlens_k[number : number + 2].tolist())
        given = (dout[own], q[own], k[seen], v[seen], out[own], softmax_lse[:, own])
        _flash_attn_backward(*given, dq[own], dk[seen], dv[seen], *how, alibi_slopes, deterministic)


class _GatheredRows(torch.autograd.Function):  # type: ignore[misc]
    """All ranks' tensors, joined on the first axis. Each rank's gradient is summed over them."""

    @staticmethod
    def forward(context: Any, own: Any, group: Any) -> Any:
        context.group = group
        whole = own.new_empty(torch.distributed.get_world_size(group) * len(own), *own.shape[1:])
        torch.distributed.all_gather_into_tensor(whole, own.contiguous(), group=group)
        return whole

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Any, None]:
        whole = gradients[0].clone(memory_format=torch.contiguous_format)
        torch.distributed.all_reduce(whole, group=context.group)
        ranks = torch.distributed.get_world_size(context.group)
        return whole.chunk(ranks)[torch.distributed.get_rank(context.group)], None


def flash_attn_with_kvcache(*_: Any, **__: Any) -> Any:
    refuse("flash-attn's kernel for decoding", "Generate with another attention.")


def index_first_axis(tensor: Any, indices: Any) -> Any:
    return tensor[indices]


def index_put_first_axis(values: Any, indices: Any, first_axis_dim: int) -> Any:
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_copy(0, indices, values)


def pad_input(hidden_states: Any, indices: Any, batch: int, seqlen: int) -> Any:
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(
        0, (batch, seqlen)
    )


def _unpadded(hidden_states: Any, is_kept: Any, lengths: Any) -> tuple[Any, ...]:
    indices = is_kept.flatten().nonzero().flatten()
    bounds = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return hidden_states.flatten(0, 1)[indices], indices, bounds, int(lengths.max())


def unpad_input(hidden_states: Any, attention_mask: Any, unused_mask: Any = None) -> Any:
    """Return the kept tokens, their indices, their boundaries, the longest row and used lengths."""
    is_kept = attention_mask if unused_mask is None else attention_mask + unused_mask
    used = attention_mask.sum(-1, dtype=torch.int32)
    return *_unpadded(hidden_states, is_kept, is_kept.sum(-1)), used


def unpad_input_for_concatenated_sequences(hidden_states: Any, lengths: Any) -> Any:
    """As `unpad_input`, where each row of `lengths` lists its sequences' lengths and then zeros."""
    places = torch.arange(lengths.shape[1], device=lengths.device)
    return _unpadded(hidden_states, places < lengths.sum(-1, keepdim=True), lengths[lengths != 0])


def apply_rotary_emb(
    x: Any,
    cos: Any,
    sin: Any,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: Any = 0,
    cu_seqlens: Any = None,
    max_seqlen: int | None = None,
) -> Any:
    """Rotate the first features of [rows, tokens, heads, size], or of packed tokens."""
    note_use(FLASH_KERNELS)
    offsets = torch.as_tensor(seqlen_offsets, device=x.device)
    positions = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is None:
        positions = positions + offsets[..., None]
    else:
        sequence = torch.searchsorted(cu_seqlens[1:-1].long(), positions, right=True)
        positions = positions + (offsets - cu_seqlens[:-1])[sequence]
    cos, sin = (each[positions].unsqueeze(-2).float() for each in (cos, sin))
    half = cos.shape[-1]
    axis = -1 if interleaved else -2
    pairs = x[..., : 2 * half].unflatten(-1, (half, 2) if interleaved else (2, half))
    first, second = pairs.unbind(axis)
    turned = torch.stack([first * cos - second * sin, first * sin + second * cos], axis)
    out = torch.cat([turned.flatten(-2).to(x.dtype), x[..., 2 * half :]], -1)
    return x.copy_(out) if inplace else out


def cross_entropy_loss(
    logits: Any,
    labels: Any,
    precomputed_lse: Any = None,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    lse_square_scale: float = 0.0,
    ignore_index: int = -100,
    inplace_backward: bool = False,
    process_group: Any = None,
) -> tuple[Any, Any]:
    """Return each token's loss, with its z-loss added, and the z-loss alone."""
    if process_group is not None and process_group.size() > 1:
        refuse("flash-attn's cross-entropy over TP ranks", "Use the trainer's own loss.")
    note_use(FLASH_KERNELS)
    logits = logits.float() * logit_scale
    z_losses = lse_square_scale * logits.logsumexp(-1) ** 2 * (labels != ignore_index)
    losses = torch.nn.functional.cross_entropy(
        logits, labels, ignore_index=ignore_index, reduction="none", label_smoothing=label_smoothing
    )
    return losses + z_losses, z_losses.detach()


def _rearrange(*args: Any, **kwargs: Any) -> Any:
    """Call einops, whose function trainers import from flash-attn."""
    import einops

    return einops.rearrange(*args, **kwargs)


def flash_modules() -> dict[str, dict[str, Any]]:
    """Return the contents of each module of the package."""

    def named(*functions: Callable[..., Any]) -> dict[str, Any]:
        return {function.__name__: function for function in functions}

    kernels = named(
        flash_attn_func,
        flash_attn_qkvpacked_func,
        flash_attn_kvpacked_func,
        flash_attn_varlen_func,
        flash_attn_varlen_qkvpacked_func,
        flash_attn_varlen_kvpacked_func,
        flash_attn_with_kvcache,
    )
    padding = named(
        index_first_axis,
        index_put_first_axis,
        pad_input,
        unpad_input,
        unpad_input_for_concatenated_sequences,
    )
    on_blocks = named(
        _flash_attn_forward,
        _flash_attn_backward,
        _flash_attn_varlen_forward,
        _flash_attn_varlen_backward,
    )
    return {
        "flash_attn": kernels,
        "flash_attn.flash_attn_interface": kernels | on_blocks,
        "flash_attn.bert_padding": padding | {"rearrange": _rearrange},
        "flash_attn.layers": {},
        "flash_attn.layers.rotary": named(apply_rotary_emb),
        "flash_attn.ops": {},
        "flash_attn.ops.triton": {},
        "flash_attn.ops.triton.cross_entropy": named(cross_entropy_loss),
        "flash_attn.utils": {},
        "flash_attn.utils.distributed": {"all_gather": _GatheredRows.apply},
    }
