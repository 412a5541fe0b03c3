"""Reads whole tensors out of a sharded model. These are plain: `seqcheck script` pastes them."""

from contextlib import nullcontext
from itertools import chain
from typing import Any


def whole_weights(trainer: Any, model: Any, shapes: dict[str, Any]) -> dict[str, Any]:
    """Every rank must call this. `shapes` are those of the model before it was sharded."""
    # FSDP1 shards flat buffers, so only it can give the weights their shapes back.
    summon = getattr(type(trainer.model_wrapped), "summon_full_params", nullcontext)
    full = fp32_copies(getattr(trainer.model_wrapped, "optimizer", None))
    with summon(trainer.model_wrapped):
        weights = {
            name.replace("_fsdp_wrapped_module.", ""): unsharded(full.get(weight, weight))
            for name, weight in model.named_parameters()
        }
    return {name: joined_over_tp(w, shapes.get(name, w.shape)) for name, w in weights.items()}


def fp32_copies(optimizer: Any) -> dict[Any, Any]:
    """In bf16, ZeRO-0 steps a copy of each weight. Most of a step is lost as that is rounded."""
    rounded, exact = (getattr(optimizer, f"fp{bits}_groups", ()) for bits in (16, 32))
    return dict(zip(chain(*rounded), chain(*exact), strict=False))


def unsharded(tensor: Any) -> Any:
    """An fp32 copy on the CPU, gathered if ZeRO or a device mesh has sharded the tensor."""
    if hasattr(tensor, "ds_id") or (hasattr(tensor, "_hp_mapping") and tensor.element_size() < 4):
        from deepspeed.utils import safe_get_full_fp32_param

        tensor = safe_get_full_fp32_param(tensor)
    elif hasattr(tensor, "full_tensor"):
        tensor = tensor.full_tensor()
    return tensor.detach().cpu().float().clone()


def joined_over_tp(weight: Any, shape: Any) -> Any:
    """Early releases of transformers 5 keep a TP shard as a plain tensor, which only its shape
    gives away. The ranks of a TP group are neighbours."""
    import torch
    import torch.distributed as dist

    for dim, (own, whole) in enumerate(zip(weight.shape, shape, strict=True)):
        if own != whole:
            shards: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(shards, weight)
            size = whole // own
            first = dist.get_rank() // size * size
            return torch.cat(shards[first : first + size], dim)
    return weight
