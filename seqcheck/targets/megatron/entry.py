"""The `get_batch` of an entry script: a checkout's own, or else the little glue that stands for it.

No wheel ships pretrain_gpt.py. Both take a data iterator, the job's arguments and a virtual stage,
and return what the model would be given.
"""

import ast
import inspect
import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from megatron.core import parallel_state, utils
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.multi_token_prediction import mtp_on_this_rank

from seqcheck.core.errors import CannotCheck

Batch = dict[str, Any]
GetBatch = Callable[[Iterator[Batch] | None, Any, int | None], Batch]

GLUE = "the entry script's get_batch is seqcheck's own glue around Megatron-Core's functions"
_METADATA = ("cu_seqlens", "cu_seqlens_padded", "max_seqlen")
_KEYS = (
    "tokens",
    "labels",
    "loss_mask",
    "position_ids",
    "attention_mask",
    "local_cp_size",
    *_METADATA,
)

UNIFIED = hasattr(utils, "get_batch_on_this_tp_rank")
"""From 0.18.0 the broadcast is in Megatron-Core, and takes its settings as arguments."""


def accepted(function: Callable[..., Any], **arguments: Any) -> dict[str, Any]:
    """Those of the arguments that this release's function has."""
    return {k: v for k, v in arguments.items() if k in inspect.signature(function).parameters}


def role(args: Any, chunk: int | None) -> frozenset[str]:
    place = {"ignore_virtual": False, "vp_stage": chunk}
    layers = accepted(
        mtp_on_this_rank,
        config=args,
        layout=args.pipeline_model_parallel_layout,
        mtp_num_layers=args.mtp_num_layers,
        pp_group=parallel_state.get_pipeline_model_parallel_group(),
    )
    holds = {
        "first": parallel_state.is_pipeline_first_stage(**place),
        "last": parallel_state.is_pipeline_last_stage(**place),
        "mtp": mtp_on_this_rank(**layers, **place),
    }
    return frozenset(name for name, held in holds.items() if held)


def glue(loader: Iterator[Batch] | None, args: Any, chunk: int | None) -> Batch:
    holds = role(args, chunk)
    if not holds and not args.sft:
        return {}
    batch = (_unified if UNIFIED else _separate)(loader, args, holds)
    if batch.get("cu_seqlens") is None:
        return batch
    offsets = batch["cu_seqlens"].ravel()
    padded = None if batch.get("cu_seqlens_padded") is None else batch["cu_seqlens_padded"].ravel()
    longest = int(batch["max_seqlen"].max())
    params = PackedSeqParams(
        qkv_format="thd",
        **{f"cu_seqlens_{side}": offsets for side in ("q", "kv")},
        **{f"cu_seqlens_{side}_padded": padded for side in ("q", "kv")},
        **{f"max_seqlen_{side}": longest for side in ("q", "kv")},
    )
    return _unpacked({key: batch.get(key) for key in _KEYS} | {"packed_seq_params": params})


def _unified(loader: Iterator[Batch] | None, args: Any, holds: frozenset[str]) -> Batch:
    hybrid = args.hybrid_context_parallel
    # Some of these were renamed in 0.19 and in 0.21, but their order has stayed.
    batch: Batch = utils.get_batch_on_this_tp_rank(
        dict.fromkeys(_KEYS) | next(loader) if loader else {},
        args.sft,
        hybrid,
        args.create_attention_mask_in_dataloader,
        parallel_state.get_tensor_model_parallel_src_rank(),
        parallel_state.get_tensor_model_parallel_group(),
        args.context_parallel_size,
        parallel_state.get_tensor_model_parallel_rank(),
        args.micro_batch_size,
        args.seq_length,
        "mtp" in holds,
        args.pipeline_model_parallel_size,
        parallel_state.is_pipeline_first_stage(),
        parallel_state.is_pipeline_last_stage(),
    )
    if hasattr(utils, "flatten_batch_for_packed_sequences"):
        batch = utils.flatten_batch_for_packed_sequences(batch)
    if not holds:
        return {key: batch[key] for key in _METADATA}
    groups = getattr(parallel_state, "get_dynamic_data_context_parallel_groups", None)
    groups = groups or parallel_state.get_hybrid_data_context_parallel_groups
    batch = utils.get_batch_on_this_cp_rank(
        batch, hybrid, parallel_state.get_context_parallel_group(), groups
    )
    return {key: batch.get(key) for key in _KEYS}


def _separate(loader: Iterator[Batch] | None, args: Any, holds: frozenset[str]) -> Batch:
    from megatron.training import global_vars
    from megatron.training.utils import get_batch_on_this_tp_rank

    global_vars.set_args(args)
    batch: Batch = get_batch_on_this_tp_rank(loader, "mtp" in holds)
    metadata = {key: batch.pop(key, None) for key in (*_METADATA, "local_cp_size")}
    if not holds:
        return metadata
    if metadata["cu_seqlens"] is None:
        batch = utils.get_batch_on_this_cp_rank(batch)
    else:
        batch, _ = utils.get_thd_batch_on_this_cp_rank(
            batch, metadata["cu_seqlens"][0], metadata["cu_seqlens_padded"], metadata["max_seqlen"]
        )
    return batch | metadata


def _unpacked(batch: Batch) -> Batch:
    """The boundaries as attention will read them, out of the `PackedSeqParams`."""
    params = batch.pop("packed_seq_params", None)
    if params is None:
        return batch
    read = (params.cu_seqlens_q, params.cu_seqlens_q_padded, params.max_seqlen_q)
    return batch | dict(zip(_METADATA, read, strict=True))


def of_checkout(script: Path) -> GetBatch:
    """The script's own `get_batch`, under its own parser's defaults."""
    from megatron.training import arguments, global_vars

    names = _unpacked_names(script)
    module: Any = import_module(script.stem)
    # Building a whole TransformerConfig takes a model's worth of settings; get_batch reads two.
    module.core_transformer_config_from_args = lambda args, *_: args
    argv, sys.argv = sys.argv, [script.name]
    defaults = vars(arguments.parse_args())
    sys.argv = argv

    def get_batch(loader: Iterator[Batch] | None, args: Any, chunk: int | None) -> Batch:
        global_vars.set_args(SimpleNamespace(**defaults | vars(args)))
        batch = _unpacked(dict(zip(names, module.get_batch(loader, chunk), strict=True)))
        return {key: batch.get(key) for key in _KEYS}

    return get_batch


def _unpacked_names(script: Path) -> list[str]:
    """`get_batch` returns a tuple. The script's own caller says what is in it."""
    for node in ast.walk(ast.parse(script.read_bytes())):
        match node:
            case ast.Assign(
                targets=[ast.Tuple(elts=names)], value=ast.Call(func=ast.Name(id="get_batch"))
            ):
                return [ast.unparse(name) for name in names]
    raise CannotCheck(
        f"{script} never unpacks the result of a get_batch of its own. "
        "Name the script that does: --set script=pretrain_hybrid.py, for example."
    )
