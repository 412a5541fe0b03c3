"""Where ranks run: on which device, on which GPUs, and on how many nodes."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

from seqcheck.core.errors import CannotCheck, unknown

if TYPE_CHECKING:
    from seqcheck.ranks.nodes import Cluster

DEVICES = ("cpu", "cuda")


@dataclass(frozen=True)
class Hardware:
    device: str = "cpu"
    gpus: tuple[str, ...] = ()
    """This node's GPUs, as CUDA_VISIBLE_DEVICES names them. Every node has as many."""
    cluster: "Cluster | None" = None

    @classmethod
    def here(cls, device: str, cluster: "Cluster | None" = None) -> "Hardware":
        if device not in DEVICES:
            raise unknown("device", device, DEVICES)
        if device == "cpu":
            return cls(cluster=cluster)
        import torch

        count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
        names = visible.split(",") if visible else [str(index) for index in range(count)]
        return cls(device, tuple(names[:count]), cluster)

    def require_device(self) -> None:
        if self.device == "cuda" and not self.gpus:
            raise CannotCheck(
                "--device cuda needs a GPU, and torch finds none here. Check that torch is a CUDA "
                "build, and CUDA_VISIBLE_DEVICES."
            )

    @property
    def forks_warm(self) -> bool:
        """Some libraries touch CUDA as they are imported, and no fork can use it after that."""
        return self.device == "cpu"

    def nodes_for(self, world_size: int, launcher: str | None) -> int:
        """Ranks that a launcher starts are spread over all the nodes, if those divide them."""
        spread = self.cluster and launcher not in (None, "fork")
        return (
            self.cluster.nodes
            if self.cluster and spread and not world_size % self.cluster.nodes
            else 1
        )

    def shortage(self, world_size: int, launcher: str | None) -> str | None:
        """Why so many ranks do not fit. NCCL takes one rank on each GPU."""
        needed = world_size // self.nodes_for(world_size, launcher)
        if self.device == "cpu" or needed <= len(self.gpus):
            return None
        return f"It needs {needed} GPU{'s' * (needed > 1)} on a node, which has {len(self.gpus)}."
