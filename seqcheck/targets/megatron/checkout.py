"""The functions of an entry script in a Megatron-LM checkout, in place of seqcheck's own."""

import ast
import sys
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from megatron.core.timers import Timers
from megatron.training import arguments, global_vars

from seqcheck.core.errors import CannotCheck
from seqcheck.targets.megatron.entry import Batch, GetBatch, with_packed_seq_params


@cache
def parser_defaults() -> dict[str, Any]:
    with patch.object(sys, "argv", sys.argv[:1]):
        return dict(vars(arguments.parse_args()))


def set_arguments(args: Any) -> None:
    """Make Megatron's `get_args()` return the job over the parser's defaults. Set its timers."""
    global_vars.set_args(SimpleNamespace(**parser_defaults() | vars(args)))
    global_vars._GLOBAL_TIMERS = Timers(0, "minmax")


class _CurrentArguments:
    def __getattr__(self, name: str) -> Any:
        return getattr(global_vars.get_args(), name)


def function_of(script: Path, name: str) -> Any:
    """Import an entry script, and return its function of that name."""
    if not script.is_file():
        raise CannotCheck(f"There is no {script}. Name the entry script: --set script=NAME.py.")
    module: Any = import_module(script.stem)
    if not hasattr(module, name):
        raise CannotCheck(f"{script} has no {name}. Name the entry script: --set script=NAME.py.")
    # Building a whole TransformerConfig takes a model's worth of settings; get_batch reads two.
    module.core_transformer_config_from_args = lambda args, *_: args
    parser_defaults()
    if not hasattr(module, "args"):  # Run as `__main__`, the script would have set this.
        module.args = _CurrentArguments()
    return getattr(module, name)


def models_of(script: Path) -> tuple[str, ...]:
    """Return the choices of the option `model`: the one kind that the script is written for."""
    module = vars(import_module(script.stem))
    return ("mamba",) if module.keys() & {"HybridModel", "MambaModel"} else ("gpt",)


def get_batch_of(script: Path) -> GetBatch:
    own = function_of(script, "get_batch")
    names = _result_names(script)

    def get_batch(loader: Iterator[Batch] | None, args: Any, vp_stage: int | None) -> Batch:
        set_arguments(args)
        return with_packed_seq_params(dict(zip(names, own(loader, vp_stage), strict=True)), args)

    return get_batch


def _result_names(script: Path) -> list[str]:
    """Return the names into which the script unpacks the tuple that its `get_batch` returns."""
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
