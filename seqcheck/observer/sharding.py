"""Whole tensors, from those that FSDP2 or ZeRO has split over ranks.

These issue collectives. A sharded model keeps its ranks in step, so every rank calls them together.
"""

from __future__ import annotations

from typing import Any

import torch


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "ds_id") or hasattr(tensor, "full_tensor")


def shape_of(tensor: Any) -> tuple[int, ...]:
    return tuple(getattr(tensor, "ds_shape", tensor.shape))


def whole(tensor: Any) -> Any:
    if hasattr(tensor, "ds_id"):
        # DeepSpeed's own gathering would disturb its record of which weights are in use.
        group, own = tensor.ds_process_group, tensor.ds_tensor.detach().to(tensor.device)
        parts = [torch.empty_like(own) for _ in range(torch.distributed.get_world_size(group))]
        torch.distributed.all_gather(parts, own, group=group)
        return torch.cat(parts)[: tensor.ds_numel].view(tensor.ds_shape)
    tensor = tensor.detach()
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
