"""The `get_batch` of an entry script in a Megatron-LM checkout, in place of seqcheck's own."""

import ast
import sys
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from seqcheck.core.errors import CannotCheck
from seqcheck.targets.megatron.entry import BATCH_KEYS, BOUNDARY_KEYS, Batch, GetBatch


def get_batch_of(script: Path) -> GetBatch:
    """The script's own `get_batch`, under its own parser's defaults."""
    if not script.is_file():
        raise CannotCheck(f"There is no {script}. Name the entry script: --set script=NAME.py.")
    from megatron.training import arguments, global_vars

    names = _result_names(script)
    module: Any = import_module(script.stem)
    # Building a whole TransformerConfig takes a model's worth of settings; get_batch reads two.
    module.core_transformer_config_from_args = lambda args, *_: args
    argv, sys.argv = sys.argv, [script.name]
    defaults = vars(arguments.parse_args())
    sys.argv = argv

    def get_batch(loader: Iterator[Batch] | None, args: Any, vp_stage: int | None) -> Batch:
        global_vars.set_args(SimpleNamespace(**defaults | vars(args)))
        batch = dict(zip(names, module.get_batch(loader, vp_stage), strict=True))
        if (params := batch.get("packed_seq_params")) is not None:
            # These are the boundaries that attention will read.
            read = (params.cu_seqlens_q, params.cu_seqlens_q_padded, params.max_seqlen_q)
            batch |= dict(zip(BOUNDARY_KEYS, read, strict=True))
        return {key: batch.get(key) for key in BATCH_KEYS}

    return get_batch


def _result_names(script: Path) -> list[str]:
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
