"""Attention kernels in plain torch: the formula that they share, and torch's own GPU kernels."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from ...observer.imports import after_import
from .patching import PRETENCE, do_nothing, note_use, put, refuse, wrapping
from .randomness import drawn_on_gpu

FLEX = "flex attention is plain torch"
VARLEN = "torch's variable-length attention is plain torch"
RING = "torch's ring attention calls the CPU's attention kernel, in place of a GPU's"


def attend(
    query: Any,
    key: Any,
    value: Any,
    allowed: Any,
    scale: float | None,
    change: Callable[[Any], Any] | None = None,
    dropout: float = 0.0,
) -> tuple[Any, Any]:
    """Return attention's output and log-sum-exp, for tensors of [..., heads, tokens, size].

    A query that may see no key gives zeros. `change` is applied to the scaled scores.
    """
    exact = torch.promote_types(query.dtype, torch.float32)
    with torch.autocast("cpu", enabled=False):
        repeats = query.shape[-3] // key.shape[-3]
        key, value = (each.to(exact).repeat_interleave(repeats, -3) for each in (key, value))
        scores = query.to(exact) @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
        scores = (change(scores) if change else scores).masked_fill(~allowed, -math.inf)
        is_blind = scores.isneginf().all(-1, keepdim=True)
        scores = scores.masked_fill(is_blind, 0)
        weights = scores.softmax(-1).masked_fill(is_blind, 0)
        weights = torch.nn.functional.dropout(weights, dropout)
        sums = scores.logsumexp(-1).masked_fill(is_blind[..., 0], -math.inf)
        return (weights @ value).to(query.dtype), sums


def keys_ahead(query: Any, key: Any) -> Any:
    """Return how far each key lies after each query, where the last of both are aligned."""
    queries = query.shape[-2]
    keys = key.shape[-2]
    on = query.device
    return torch.arange(keys, device=on) - torch.arange(keys - queries, keys, device=on)[:, None]


def in_window(ahead: Any, window: tuple[int, int]) -> Any:
    """Return which keys a window reaches. A negative side has no limit."""
    left, right = (math.inf if side < 0 else side for side in window)
    return (ahead >= -left) & (ahead <= right)


def by_sequence(
    one: Callable[..., tuple[Any, Any]], query: Any, key: Any, value: Any, *bounds: Any
) -> tuple[Any, Any]:
    """Apply `one(number, query, key, value)` to each sequence of [tokens, heads, size] tensors.

    `bounds` are the boundaries of the queries and of the keys, and the longest query. The output
    is zero where a real kernel may write nothing: past the last boundary, and past the longest.
    """
    of_queries, of_keys, longest = bounds
    if {of_queries.dtype, of_keys.dtype} != {torch.int32}:
        raise RuntimeError("variable-length attention takes only int32 boundaries")
    # The product keeps the output in the graph, even if no sequence has a token.
    out = query[..., :1] * 0 + query.new_zeros(value.shape[-1])
    sums = query.new_zeros(query.shape[1], len(query), dtype=torch.float32)
    starts = of_queries.tolist()
    firsts = of_keys.tolist()
    for number, (start, end) in enumerate(zip(starts, starts[1:])):
        seen = slice(firsts[number], firsts[number + 1])
        parts = (query[start:end], key[seen], value[seen])
        found, found_sums = one(number, *(part.transpose(0, 1) for part in parts))
        written = min(found.shape[1], int(longest))
        out[start : start + written] = found.transpose(0, 1)[:written]
        sums[:, start : start + written] = found_sums[:, :written]
    return out, sums


def varlen_attn(
    query: Any,
    key: Any,
    value: Any,
    cu_seq_q: Any,
    cu_seq_k: Any,
    max_q: int,
    max_k: int,
    is_causal: bool = False,
    *,
    return_aux: Any = None,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    enable_gqa: bool = False,
    num_splits: int | None = None,
    **paged: Any,
) -> Any:
    if any(each is not None for each in paged.values()):
        refuse("Attention over a paged cache", "Generate without one.")
    note_use(VARLEN)
    window = (window_size[0], 0 if is_causal else window_size[1])

    def one(_: int, *parts: Any) -> tuple[Any, Any]:
        allowed = in_window(keys_ahead(*parts[:2]), window)
        return attend(parts[0], parts[1], parts[2], allowed, scale)

    out, sums = by_sequence(one, query, key, value, cu_seq_q, cu_seq_k, max_q)
    return (out, sums) if return_aux and return_aux.lse else out


def _over_indices(
    function: Callable[..., Any], shape: tuple[int, ...], on: Any, *scores: Any
) -> Any:
    """Apply a function of one score, row, head, query and key to all of them."""
    for axis in reversed(range(4)):
        indices = [0 if each == axis else None for each in range(4)]
        function = torch.vmap(function, (*[0] * len(scores), *indices))
    # This lets the function index its own tensors with those scalars.
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    with TransformGetItemToIndex():
        return function(*scores, *(torch.arange(size, device=on) for size in shape))


def _listed(counts: Any, columns: Any, mask: Any, queries: int, keys: int) -> Any:
    """Return which pairs of a query and a key lie in the blocks that a mask lists."""
    on = columns.device
    is_listed = torch.arange(columns.shape[-1], device=on) < counts[..., None]
    key_blocks = torch.arange(keys, device=on) // mask.BLOCK_SIZE[1]
    by_key = ((columns[..., None] == key_blocks) & is_listed[..., None]).any(-2)
    return by_key[..., torch.arange(queries, device=on) // mask.BLOCK_SIZE[0], :]


def flex_attention(
    query: Any,
    key: Any,
    value: Any,
    score_mod: Callable[..., Any] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """As the kernel does, this skips unlisted blocks, and asks `mask_mod` only of partial ones."""
    note_use(FLEX)
    if query.shape[1] != key.shape[1] and not enable_gqa:
        raise ValueError("The query and the key differ in their heads, and enable_gqa is not set.")
    shape = (*query.shape[:3], key.shape[2])
    allowed = query.new_ones((), dtype=torch.bool)
    if block_mask is not None:
        mask = block_mask
        if tuple(mask.seq_lengths) != shape[2:]:
            raise ValueError(f"block_mask is for lengths {mask.seq_lengths}, and not {shape[2:]}.")
        allowed = _listed(mask.kv_num_blocks, mask.kv_indices, mask, *shape[2:])
        allowed = allowed & _over_indices(mask.mask_mod, shape, query.device)
        if mask.full_kv_num_blocks is not None:
            allowed |= _listed(mask.full_kv_num_blocks, mask.full_kv_indices, mask, *shape[2:])
    change = score_mod and (lambda scores: _over_indices(score_mod, shape, query.device, scores))
    out, sums = attend(query, key, value, allowed, scale, change)
    if return_aux is None:
        return (out, sums) if return_lse else out
    if return_aux.max_scores:
        refuse("Flex attention's max_scores", "Do not ask for them.")
    from torch.nn.attention.flex_attention import AuxOutput

    return out, AuxOutput(lse=sums if return_aux.lse else None)


def _pretend_ring(ring: Any) -> None:
    """Register the CPU's attention kernel with torch's ring attention, which knows only a GPU's."""
    from torch.distributed.tensor import DTensor, Shard

    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default

    def padded(query: Any, *args: Any, **kwargs: Any) -> Any:
        # In fp32 a GPU runs the memory-efficient kernel, which pads its log-sum-exp to 32 queries.
        out, sums = kernel(query, *args, **kwargs)
        is_padded = PRETENCE.has_limits and query.dtype == torch.float32
        return out, torch.nn.functional.pad(sums, (0, -sums.shape[2] % 32 if is_padded else 0))

    def handle(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        note_use(RING)
        mesh = args[0].device_mesh
        given = {**dict(zip((each.name for each in op._schema.arguments), args)), **kwargs}
        local = {k: v._local_tensor if isinstance(v, DTensor) else v for k, v in given.items()}
        if op is kernel:
            results = ring._templated_ring_attention(mesh.get_group(), 2, padded, **local)
        else:
            results = ring._templated_ring_attention_backward(
                mesh.get_group(), 2, op, grad_out_name="grad_out", **local
            )
        return tuple(DTensor.from_local(r, mesh, [Shard(2)], run_check=False) for r in results)

    ring.custom_ops.update({kernel: handle, backward: handle})


def pretend_attention() -> None:
    @wrapping(torch.nn.functional, "scaled_dot_product_attention")
    def sdpa(real: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dropout_p", args[4] if len(args) > 4 else 0):
            return drawn_on_gpu(real, *args, **kwargs)
        return real(*args, **kwargs)

    # Code that allows only a GPU's kernels would leave the CPU none.
    for kernel in ("math", "flash"):
        put(torch._C, f"_set_sdp_use_{kernel}", do_nothing)
    nn = "torch.nn.attention"
    after_import(f"{nn}.flex_attention", lambda m: put(m, "flex_attention", flex_attention))
    after_import(f"{nn}.varlen", lambda m: put(m, "varlen_attn", varlen_attn))
    after_import(
        "torch.distributed.tensor.experimental._context_parallel._attention", _pretend_ring
    )
