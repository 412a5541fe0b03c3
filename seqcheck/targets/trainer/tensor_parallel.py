"""Splits the tiny model over TP ranks. These are plain, since `seqcheck script` pastes them."""

import os
from typing import Any

from seqcheck.tiny.models import save_on_this_rank


def split_over_tp(model: Any, folder: str, tp_size: int, fsdp_size: int | None = None) -> Any:
    """Return this rank's shard of the model. `fsdp_size` is None for a release whose
    `DistributedConfig` lacks that field."""
    import accelerate
    import transformers

    if fsdp_size is None and int(os.environ["WORLD_SIZE"]) > tp_size:
        mesh = accelerate.ParallelismConfig().build_device_mesh(
            accelerate.PartialState().device.type
        )
        return reloaded(model, folder, tp_plan="auto", device_mesh=mesh)
    if fsdp_size is None:
        return reloaded(model, folder, tp_plan="auto", tp_size=tp_size)
    sizes = transformers.distributed.DistributedConfig(tp_size=tp_size, fsdp_size=fsdp_size)
    return reloaded(model, folder, distributed_config=sizes)


def reloaded(model: Any, folder: str, **how: Any) -> Any:
    """Save the model and load it again, since transformers splits a model only as it loads one."""
    save_on_this_rank(model, folder)
    attention = model.config._attn_implementation
    return type(model).from_pretrained(folder, attn_implementation=attention, **how)


def can_shard_beside_tp() -> bool:
    """Return whether transformers can itself shard a model over the DP ranks beside TP."""
    import transformers

    config = getattr(getattr(transformers, "distributed", None), "DistributedConfig", None)
    return hasattr(config, "fsdp_size")
