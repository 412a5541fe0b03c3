"""Splits the tiny model over TP ranks."""

from typing import Any

import torch
import transformers

from seqcheck.core.errors import Unsupported
from seqcheck.targets.hf.engines import Engine


def split_over_tp(model: Any, engine: Engine, scratch: str) -> Any:
    """transformers splits a model only as it loads one."""
    layout = engine.layout
    config = getattr(getattr(transformers, "distributed", None), "DistributedConfig", None)
    split: dict[str, Any] = {"tp_plan": "auto", "tp_size": layout.tp}
    if config and hasattr(config, "fsdp_size"):
        split = {"distributed_config": config(tp_size=layout.tp, fsdp_size=layout.dp)}
    elif layout.world_size > layout.tp:
        raise Unsupported("seqcheck runs TP beside DP only where DistributedConfig has fsdp_size.")
    return reloaded(model, scratch, **split)


def reloaded(model: Any, scratch: str, **how: Any) -> Any:
    # `save_pretrained` would write the weights on the first rank alone.
    model.config.save_pretrained(scratch)
    torch.save(model.state_dict(), f"{scratch}/pytorch_model.bin")
    attention = model.config._attn_implementation
    return type(model).from_pretrained(scratch, attn_implementation=attention, **how)
