"""The process's place in its job, and whole tensors from those that FSDP2 or ZeRO has sharded."""

from __future__ import annotations

import os
import sys
from typing import Any

import torch

_LIBRARIES = ("torch", "transformers", "trl", "accelerate", "deepspeed", "peft")


def _is_distributed() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


def setting(device: Any) -> dict[str, Any]:
    """Return the process's library versions, device type and backend."""
    loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    return {
        "versions": {name: str(version) for name, version in loaded.items() if version},
        "device": device.type,
        "backend": str(torch.distributed.get_backend()) if _is_distributed() else None,
    }


def place() -> dict[str, int]:
    """Return the process's rank and world size."""
    if _is_distributed():
        return {"rank": torch.distributed.get_rank(), "world": torch.distributed.get_world_size()}
    return {"rank": int(os.environ.get("RANK", 0)), "world": int(os.environ.get("WORLD_SIZE", 1))}


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "ds_id") or hasattr(tensor, "full_tensor")


def shape_of(tensor: Any) -> tuple[int, ...]:
    """Return the shape of the whole tensor, which ZeRO-3 keeps apart from that of its shard."""
    return tuple(getattr(tensor, "ds_shape", tensor.shape))


def whole(tensor: Any) -> Any:
    """Return the whole tensor, gathered from all ranks if it is sharded.

    Gathering is a collective. A sharded model keeps its ranks in step, so they all call this.
    """
    if hasattr(tensor, "ds_id"):
        # DeepSpeed's own gathering would disturb its record of which weights are in use.
        group = tensor.ds_process_group
        own = tensor.ds_tensor.detach().to(tensor.device)
        parts = [torch.empty_like(own) for _ in range(torch.distributed.get_world_size(group))]
        torch.distributed.all_gather(parts, own, group=group)
        return torch.cat(parts)[: tensor.ds_numel].view(tensor.ds_shape)
    tensor = tensor.detach()
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
