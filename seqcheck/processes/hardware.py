"""Where ranks run: on which device, on which GPUs, and on how many nodes."""

import os
from dataclasses import dataclass
from typing import Self

from seqcheck.core.errors import CannotCheck, unknown
from seqcheck.stand_ins.device import REHEARSAL

DEVICES = ("cpu", "cuda", REHEARSAL)
_REHEARSED_GPUS = 4


def cores() -> int:
    """Return how many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cores_for_cases() -> int:
    """Return how many cases may run at once. As for `nproc`, OMP_NUM_THREADS limits that."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return min(cores(), int(limit)) if limit.isdecimal() else cores()


@dataclass(frozen=True)
class Cluster:
    nodes: int
    endpoint: str
    """HOST:PORT on the first node."""


@dataclass(frozen=True)
class Hardware:
    device: str = "cpu"
    gpus: tuple[str, ...] = ()
    """This node's GPUs, as CUDA_VISIBLE_DEVICES names them. Every node has as many."""
    cluster: Cluster | None = None

    @classmethod
    def here(cls, device: str, cluster: Cluster | None = None) -> Self:
        """Return this machine's hardware, with the GPUs that are visible for this device."""
        if device not in DEVICES:
            raise unknown("device", device, DEVICES)
        if device == "cpu":
            return cls(cluster=cluster)
        count = _REHEARSED_GPUS
        most = None
        if device == "cuda":
            import torch

            most = count = torch.cuda.device_count()
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = visible.split(",") if visible else [str(index) for index in range(count)]
        return cls(device, tuple(names[:most]), cluster)

    def require_device(self) -> None:
        if self.device == "cuda" and not self.gpus:
            raise CannotCheck(
                "--device cuda needs a GPU, and torch finds none here. Check that torch is a CUDA "
                "build, and CUDA_VISIBLE_DEVICES. Or pretend GPUs with --device rehearsal."
            )

    def nodes_for(self, world_size: int, launcher: str | None) -> int:
        """Return how many nodes the ranks use: all under a launcher if they divide evenly, or 1."""
        if not self.cluster or launcher in (None, "fork") or world_size % self.cluster.nodes:
            return 1
        return self.cluster.nodes

    def gpu_shortage(self, world_size: int, launcher: str | None) -> str | None:
        """Return a message if there are too few GPUs. NCCL needs one for each rank."""
        needed = world_size // self.nodes_for(world_size, launcher)
        if self.device == "cpu" or needed <= len(self.gpus):
            return None
        gpus = "GPUs" if needed > 1 else "GPU"
        return f"It needs {needed} {gpus} on a node, which has {len(self.gpus)}."
