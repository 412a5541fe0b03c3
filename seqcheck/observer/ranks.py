"""The process's place in its job, and its own part of a tensor. Nothing here communicates."""

from __future__ import annotations

import base64
import ctypes
import os
import sys
from typing import Any

import torch

_LIBRARIES = ("torch", "transformers", "trl", "accelerate", "deepspeed", "peft")
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_distributed() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


def setting(device: Any) -> dict[str, Any]:
    """Return the process's library versions, device type and backend."""
    loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    return {
        "versions": {name: str(version) for name, version in loaded.items() if version},
        "device": device.type,
        "backend": _backend(device) if is_distributed() else None,
    }


def _backend(device: Any) -> str | None:
    """A job may name no backend, or one for each type of device."""
    pairs = torch.distributed.get_backend_config().split(",")
    return dict(pair.split(":") for pair in pairs).get(device.type)


def place() -> dict[str, int]:
    """Return the process's rank and world size."""
    if is_distributed():
        return {"rank": torch.distributed.get_rank(), "world": torch.distributed.get_world_size()}
    return {"rank": int(os.environ.get("RANK", 0)), "world": int(os.environ.get("WORLD_SIZE", 1))}


def messages_sent() -> int:
    """Return a count that grows whenever the process communicates with another rank."""
    if not is_distributed():
        return 0
    count = 0
    for group in torch.distributed.distributed_c10d._world.pg_map:
        if group.size() > 1 and group.name() in ("gloo", "nccl"):
            count += group._get_sequence_number_for_group()
    return count


def shape_of(tensor: Any) -> tuple[int, ...]:
    """Return the shape of the whole tensor, which ZeRO-3 keeps apart from that of its shard."""
    return tuple(getattr(tensor, "ds_shape", tensor.shape))


def local(tensor: Any) -> Any:
    """Return the elements of a tensor that this rank holds, outside the autograd graph."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        tensor = tensor.wait()
    return (tensor.to_dense() if tensor.is_sparse else tensor).detach()


def checksum(tensor: Any) -> Any:
    """Return the sum of a tensor's bits, which changes with any one element."""
    bits = tensor.contiguous().view(_INTEGERS[tensor.element_size()])
    return bits.sum(dtype=bits.dtype)


def fingerprints(activation: Any) -> Any:
    """Return a number for each position's vector, which a cast to half precision keeps."""
    bits = local(activation).to(torch.bfloat16).contiguous().view(torch.int16).flatten(0, -2)
    factors = torch.arange(bits.shape[-1], device=bits.device) * 2654435761 % (1 << 31) + 1
    return torch.cat([(part * factors).sum(-1) for part in bits.split(1024)])


def packed(tensor: Any) -> str:
    """Return a tensor's elements as base64 of float32, which is far quicker than a JSON list."""
    values = tensor.float().cpu().contiguous()
    return base64.b64encode(ctypes.string_at(values.data_ptr(), 4 * values.numel())).decode()
