"""What Megatron's local layers lack without TransformerEngine, in plain torch.

`seqcheck run --device rehearsal` applies these in a command's own environment, and
`seqcheck script` pastes them.
"""

import copy
import typing
import warnings
from types import SimpleNamespace
from typing import Any

from ...observer.imports import after_import
from ...stand_ins.gpu.patching import note_use, wrapping

NEWER_PYTHON = (
    "for Megatron, Python 3.11 is given typing.override, and a warnings.warn that ignores "
    "skip_file_prefixes"
)
THD_INDEX = "TransformerEngine's THD index is seqcheck's own, so that kernel itself is not tested"
PLAIN_ATTENTION = "for packed rows and under CP, TransformerEngine's attention is plain torch"
PLAIN_NORM = "torch's norm is marked for sequence parallelism, as TransformerEngine's is"


def add_typing_override() -> None:
    """Give Python 3.11 `typing.override`, and a `warnings.warn` that takes `skip_file_prefixes`.

    Both are new in Python 3.12. megatron-core has used `override` since 0.17.1.
    """
    if not hasattr(typing, "override"):
        typing.override = lambda method: method  # type: ignore[attr-defined]
        note_use(NEWER_PYTHON)
        real = warnings.warn

        def warn(text: Any, kind: Any = None, stacklevel: int = 1, *rest: Any, **more: Any) -> None:
            more.pop("skip_file_prefixes", None)
            real(text, more.pop("category", kind), stacklevel + 1, *rest, **more)

        warnings.warn = warn  # type: ignore[assignment]


def replace_thd_kernel(module: Any) -> None:
    """Replace, in a module of Megatron, the GPU kernel that cuts packed batches for CP."""

    def indices(*args: Any) -> Any:
        note_use(THD_INDEX)
        return thd_indices(*args)

    module.tex = SimpleNamespace(thd_get_partitioned_indices=indices)
    module.is_te_min_version = lambda *_, **__: True


def use_plain_thd_index() -> None:
    after_import("megatron.core", lambda core: replace_thd_kernel(core.utils))


def thd_indices(cu_seqlens: Any, total: int, size: int, rank: int) -> Any:
    """Return the indices of the tokens that a CP rank holds, when each document is cut in a zigzag.

    Like the real kernel, this does not check that the boundaries can be cut.
    """
    import torch

    if (
        cu_seqlens is None
        or cu_seqlens.dim() != 1
        or cu_seqlens.dtype != torch.int32
        or total % (2 * size)
    ):
        raise RuntimeError(
            "the THD index needs 1-D int32 boundaries, and a total that 2 * cp divides"
        )
    local = cu_seqlens.long() // size
    slots = torch.arange(total // size, device=cu_seqlens.device)
    # The kernel never compares a slot with the last boundary.
    document = torch.searchsorted(local[1:-1], slots, right=True)
    half = local.diff()[document] // 2
    offset = slots - local[document]
    chunk = torch.where(offset < half, rank, 2 * (size - 1) - rank)
    return (offset + local[document] * size + half * chunk).int()


def plain_attention(layer: Any, cp_group: Any, packed: Any, *given: Any) -> Any:
    """Attend causally, reading only the packing metadata that TransformerEngine is given."""
    import torch
    from megatron.core.tensor_parallel import gather_from_sequence_parallel_region as gather

    note_use(PLAIN_ATTENTION)
    # The query, key and value are [tokens, rows, heads, size]. Packed ones lack the row axis.
    query, key, value = (each[:, None] if each.ndim == 3 else each for each in given[:3])
    ranks = cp_group.size()
    total = len(query) * ranks
    starts = lengths = torch.tensor([0, total], dtype=torch.int32, device=query.device)
    if packed is not None and packed.qkv_format == "thd":
        lengths = packed.cu_seqlens_q
        padded = packed.cu_seqlens_q_padded
        starts = lengths if padded is None else padded
    held = [torch.arange(total, device=query.device)]
    if ranks > 1:
        held = [thd_indices(starts, total, ranks, rank).long() for rank in range(ranks)]
        key, value = (gather(each, group=cp_group) for each in (key, value))
    queries = held[cp_group.rank()][:, None]
    keys = torch.cat(held)
    document = torch.searchsorted(starts, queries, right=True) - 1
    first = starts[document]
    sees = (first <= keys) & (keys <= queries)
    softmax = layer.scale_mask_softmax
    if window := getattr(softmax, "window_size", None):
        sees &= queries - keys <= window[0]
    # The real kernel writes nothing for padding, past `max_seqlen_q` or past the last boundary.
    reach = lengths.diff()[document.clamp(max=len(starts) - 2)]
    reach = reach.clamp(max=total if packed is None else packed.max_seqlen_q)
    computed = (queries - first < reach) & (queries < starts[-1])
    found = torch.nn.functional.scaled_dot_product_attention(
        *(each.permute(1, 2, 0, 3) for each in (query, key, value)),
        sees,
        dropout_p=layer.attention_dropout.p if layer.training else 0.0,
        scale=layer.softmax_scale * (softmax.scale or 1),
        enable_gqa=True,
    )
    return (found * computed).permute(2, 0, 1, 3).flatten(2)


def _without(config: Any, **changes: Any) -> Any:
    changed = copy.copy(config)
    vars(changed).update(changes)
    return changed


def _complete_attention(module: Any) -> None:
    """Let the local attention take packed rows and CP, both of which it refuses."""

    @wrapping(module.DotProductAttention, "__init__")
    def build(real: Any, layer: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        real(layer, _without(config, context_parallel_size=1), *args, **kwargs)
        layer.config = config
        layer.groups = kwargs.get("pg_collection")

    @wrapping(module.DotProductAttention, "forward")
    def forward(real: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
        packed = kwargs.get("packed_seq_params")
        if packed is None and layer.config.context_parallel_size == 1:
            return real(layer, *args, **kwargs)
        return plain_attention(layer, layer.groups.cp, packed, *args)


def _complete_norm(_: Any) -> None:
    """Let Megatron use torch's norm under sequence parallelism.

    Megatron refuses that norm, since nothing would sum its gradient over the TP ranks. Marking its
    parameters, as TransformerEngine does, gets the gradient summed.
    """

    # The class has moved between releases, and this path reaches it in all of them.
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    @wrapping(WrappedTorchNorm, "__new__")
    def marked(real: Any, kind: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        norm = real(kind, _without(config, sequence_parallel=False), *args, **kwargs)
        for parameter in norm.parameters():
            parameter.sequence_parallel = config.sequence_parallel
        if config.sequence_parallel:
            note_use(PLAIN_NORM)
        return norm


def _complete_mtp(module: Any) -> None:
    # Without TransformerEngine, 0.21.0's MTP layer asks whether a module is an instance of a mock.
    module.is_inference_column_parallel_linear = lambda _: False


def complete_local_layers() -> None:
    after_import("megatron.core.transformer.dot_product_attention", _complete_attention)
    after_import("megatron.core.transformer.transformer_layer", _complete_norm)
    after_import("megatron.core.transformer.multi_token_prediction", _complete_mtp)
