"""What an event says of its process: the rank, the device and the libraries."""

from __future__ import annotations

import os
import sys
from typing import Any

import torch

_LIBRARIES = ("torch", "transformers", "trl", "accelerate", "deepspeed", "peft")


def _is_distributed() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


def setting(device: Any) -> dict[str, Any]:
    loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    return {
        "versions": {name: str(version) for name, version in loaded.items() if version},
        "device": device.type,
        "backend": str(torch.distributed.get_backend()) if _is_distributed() else None,
    }


def place() -> dict[str, int]:
    if _is_distributed():
        return {"rank": torch.distributed.get_rank(), "world": torch.distributed.get_world_size()}
    return {"rank": int(os.environ.get("RANK", 0)), "world": int(os.environ.get("WORLD_SIZE", 1))}
